"""A test for adapters: does a guard get from this back end what it relies on?"""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

from unghost.guard import probe
from unghost.guard.client import BackendClient
from unghost.guard.guard import Guard
from unghost.guard.probe import Canary
from unghost.guard.protocol import texts_in
from unghost.ledger.receipts import Case, Receipt
from unghost.rules.vocabulary import Status

_NEIGHBOURS = ("a_b", "a-b", "%", "*", "acme", "acme-corp", "it's")


def check_backend(backend: Any, *, records: int = 120) -> None:
    """Raise `AssertionError` unless the back end keeps what its methods promise.

    It writes to a scratch namespace and runs the purge, so give it a store that is there for testing.
    `records` should be more than one page of the store's listings.
    """
    client = BackendClient(backend)
    with (
        tempfile.TemporaryDirectory() as home,
        Guard(backend, home=home, backups=[], clock=getattr(backend, "clock", time.time)) as guard,
    ):
        *forgotten, bystander = _plant(client, probe.scratch_namespace(), 5)
        _check_reads(client, guard, [*forgotten, bystander])
        _check_forget(client, guard, forgotten)
        if client.has("keys") and client.has_namespaces:
            _check_namespaces(client, guard, records)
        if client.has("purge") and client.has("files"):
            _check_purge(guard)
        _check_reads(client, guard, [bystander])
        client.forget({bystander.name: "conformance"})


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def _plant(client: BackendClient, namespace: tuple[str, ...], count: int) -> list[Canary]:
    planted = probe.make_canaries(client, namespace, count)
    for canary in planted:
        client.write(canary.name, canary.value)
    return planted


def _check_reads(client: BackendClient, guard: Guard, planted: Sequence[Canary]) -> None:
    # Forgetting a key that was never written also waits for the replicas.
    namespace, key = planted[0].name
    missing = guard.forget(f"{key}-never-written", namespace=namespace)
    _require(missing.status in (Status.ABSENT, Status.HIDDEN), f"A key that was never written was {_told(missing)}")
    for canary in planted:
        for node in (None, *client.nodes().replicas):
            holds = canary.text in texts_in(client.read(canary.name, node))
            _require(holds, f"{client.label(node)} does not return a record that was written and not forgotten.")


def _check_forget(client: BackendClient, guard: Guard, planted: Sequence[Canary]) -> None:
    receipt = guard.forget_many([canary.name[1] for canary in planted], namespace=planted[0].name[0])
    _require(receipt.count == len(planted), f"A forget of {len(planted)} records counted {receipt.count}.")
    _require(client.forget({planted[0].name: "again"}), "Forgetting a key a second time fails.")
    for canary in planted:
        forms = client.remains(canary.name)
        _require(not forms, f"After a forget, a query still finds the record's {', '.join(forms)}.")


def _check_namespaces(client: BackendClient, guard: Guard, records: int) -> None:
    scratch = probe.scratch_namespace()
    counts = dict.fromkeys(_NEIGHBOURS, 1) | {"many": records}
    for label, count in counts.items():
        _plant(client, (*scratch, label, "below"), count)
    for label, count in counts.items():
        listed = len(client.names("keys", (*scratch, label)))
        _require(listed == count, f"'keys' lists {listed} records under {label!r}, which has {count}.")
    _require(guard.forget_namespace((*scratch, "%")).count == 1, "A forget of the namespace '%' is not exact.")
    left = sum(counts.values()) - 1
    _require(guard.forget_namespace(scratch).count >= left, "A forget of one namespace took another's records.")
    _require(not client.names("keys", scratch), "Records are still listed after their namespace was forgotten.")


def _check_purge(guard: Guard) -> None:
    guard.purge()
    for case in guard.cases():
        raise AssertionError(f"After a purge, a forget is still {_told(case)}")


def _told(outcome: Receipt | Case) -> str:
    return f"{outcome.status}: {' '.join(signal.reason for signal in outcome.signals)}"
