"""What a store's own delete leaves: write canaries, delete them, and look."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unghost.errors import BackendError
from unghost.guard.case_store import Witness
from unghost.guard.client import BackendClient
from unghost.guard.inspection import Inquiry, Inspection, inspect
from unghost.guard.protocol import Name, Namespace, Replica
from unghost.guard.quarantine import Time
from unghost.guard.verification import MISSES_IN_A_ROW
from unghost.guard.witness import capture, needles

_POLL = 0.002

PREFIX = "unghost-probe"


@dataclass(frozen=True)
class ProbeResult:
    store: str
    namespace: str
    canaries: int
    seen_before: int  # By the scan. What it did not see then, it cannot call gone.
    left: int
    places: dict[str, int]
    lag_ms: dict[str, float | None]  # None for a node that was silent, or still had a canary at the end.
    contract: dict[str, str]
    gaps: list[str]
    undeleted: int  # Canaries that a query still finds after the clean-up.

    @property
    def looked(self) -> bool:
        """Whether the scan saw every canary and read every file. If not, `left` is only the least that may be left."""
        return self.seen_before == self.canaries and not self.gaps

    @property
    def clean(self) -> bool:
        return self.left == 0 and self.looked and None not in self.lag_ms.values()


# Random records in a scratch namespace, for seeing what a store does with a delete.


@dataclass(frozen=True)
class Canary:
    name: Name
    text: str
    value: Any


def scratch_namespace() -> Namespace:
    return PREFIX, os.urandom(8).hex()


def make_canaries(client: BackendClient, namespace: Namespace, count: int) -> list[Canary]:
    """Short, quoted, non-ASCII and long ones in turn, since each hides from a byte search in its own way."""
    canaries = []
    for number in range(count):
        text, key = _text(number % 4), f"canary-{number}"
        name = (
            client.name_of(key, namespace) if client.has_namespaces else client.name_of("-".join((*namespace, key)), ())
        )
        canaries.append(Canary(name, text, client.ask("canary", text) if client.has("canary") else text))
    return canaries


def _text(kind: int) -> str:
    one, two = os.urandom(8).hex(), os.urandom(8).hex()
    long = " ".join(os.urandom(4).hex() for _ in range(560))
    return (f"{one}{two}", f'{one} "said" \\ {two}', f"{one} Grüße 東京 {two}", long)[kind]


def probe(backend: Any, clock: Callable[[], float], count: int = 20, max_wait: float = 10.0) -> ProbeResult:
    client, time, namespace = BackendClient(backend), Time.of(clock), scratch_namespace()
    planted = make_canaries(client, namespace, count)
    try:
        for canary in planted:
            client.write(canary.name, canary.value)
        _lags(client, planted, time, max_wait, present=True)
        witnesses = [capture(client, client.nodes(), canary.name) or Witness() for canary in planted]
        wanted = [needle for witness in witnesses for needle in needles(witness)]
        [before] = inspect([Inquiry(client, client.nodes(), wanted)], before=True)
        read_own_delete = all([_delete(client, canary) for canary in planted])  # noqa: C419 - Every one is deleted.
        lags = _lags(client, planted, time, max_wait, present=False)
        [after] = inspect([Inquiry(client, client.nodes(), wanted)], before=True)
        places = [_places(client, *pair, after) for pair in zip(planted, witnesses, strict=True)]
    finally:
        client.forget({canary.name: f"{namespace[1]}-{number}" for number, canary in enumerate(planted)})
    seen = sum(bool(before.needles_seen(witness)) for witness in witnesses)
    return ProbeResult(
        store=client.name,
        namespace="/".join(namespace),
        canaries=count,
        seen_before=seen,
        left=sum(map(bool, places)),
        places=dict(Counter(place for found in places for place in found).most_common()),
        lag_ms=lags,
        contract=_contract(client, read_own_delete, any(places), looked=seen == count and not after.gaps),
        gaps=after.gaps,
        undeleted=sum(bool(_queried(client, canary)) for canary in planted),
    )


def _delete(client: BackendClient, canary: Canary) -> bool:
    """Returns whether the next read missed."""
    if client.has("native_forget"):
        client.ask("native_forget", canary.name[1], canary.name[0])
    else:
        client.forget({canary.name: canary.name[1] + canary.text[:16]})
    return client.read(canary.name) is None


def _lags(
    client: BackendClient, planted: list[Canary], time: Time, max_wait: float, *, present: bool
) -> dict[str, float | None]:
    """How long each node takes to show the last change. Changes are applied in order, so that canary tells."""
    began, nodes = time.now(), client.nodes()
    waiting = {client.label(node): node for node in (None, *nodes.replicas) if node is None or node.read}
    lags: dict[str, float | None] = {client.label(node): None for node in (None, *nodes.replicas)}
    while waiting and (elapsed := time.now() - began) <= max_wait:
        for label, node in list(waiting.items()):
            if _agrees(client, node, planted[-1], present):
                lags[label] = round(elapsed * 1000, 1)
                del waiting[label]
        time.sleep(_POLL)
    return lags


def _agrees(client: BackendClient, node: Replica | None, canary: Canary, present: bool) -> bool:
    reads = MISSES_IN_A_ROW if node is None else 1  # The back end's own read may be balanced.
    with suppress(BackendError):
        return all((client.read(canary.name, node) is not None) == present for _ in range(reads))
    return False


def _places(client: BackendClient, canary: Canary, witness: Witness, scan: Inspection) -> set[str]:
    return {*scan.places(witness, scan.residue), *_queried(client, canary)}


def _queried(client: BackendClient, canary: Canary) -> list[str]:
    forms = client.remains(canary.name)
    readable = ["readable record"] if client.read(canary.name) is not None else []
    return [f"{form} in {client.label()}, by query" for form in (*readable, *forms)]


def _contract(client: BackendClient, read_own_delete: bool, residue: bool, *, looked: bool) -> dict[str, str]:
    sweeper = "promised" if client.contract and client.contract.tombstone_aware_sweeper else "not promised"
    unfound = "nothing was found to purge" if looked else "not observed: the scan could not look"
    return {
        "async-tombstone": "met: each read after a delete missed" if read_own_delete else "not met: a read saw it",
        "blind-sweeper": f"not observed; {sweeper}",
        "slow-purge": "not met by the delete: it left the value" if residue else unfound,
    }
