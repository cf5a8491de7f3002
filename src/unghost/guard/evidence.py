"""The evidence on a back end's open items: reads of every node, scans of its files, and its own account."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput, translated
from unghost.guard.case_store import CaseStore, Item, Witness, discover
from unghost.guard.client import NOTHING, BackendClient, Nodes, sources
from unghost.guard.protocol import Replica
from unghost.guard.witness import is_ghost_of, needles, shares_text
from unghost.ledger.receipts import Check
from unghost.rules.claims import claimed_evidence
from unghost.rules.verdict import Attestation, Evidence, Places, combine
from unghost.rules.vocabulary import Scope
from unghost.scan.model import Hit, Needle, Source

# Nothing was deleted, so there is nothing to attest yet.
_PARKED = Evidence(held=True, matched=False, converged=True, backups_declared=True)

_LIVE_CHUNK = 8 << 20


@dataclass(frozen=True)
class ReadCheck:
    """What reading one key on every node showed."""

    readable: Places = ()
    silent: Places = ()
    within_lag: bool = False
    replicas: frozenset[str] = frozenset()  # Those that were asked.

    @property
    def clear(self) -> bool:
        return not (self.readable or self.silent or self.within_lag)


def look(client: BackendClient, nodes: Nodes, item: Item, wrong: Callable[[Any], bool]) -> ReadCheck:
    """Read the key on every node. `wrong` says which answers count against the forget."""
    readable, silent = [], []
    for replica in (None, *nodes.replicas):
        try:
            if any(wrong(client.read(item.name, replica)) for _ in range(nodes.reads)):
                readable.append(client.label(replica))
        except BackendError:
            silent.append(f"{client.label(replica)} did not answer")
    return ReadCheck(tuple(readable), tuple(silent))


def is_behind(replica: Replica) -> bool:
    if replica.applied is None or replica.read is None:
        return False
    try:
        return not translated("ask a replica", replica.applied)
    except BackendError:
        return True


class Examination:
    """One scan of one back end, and the evidence that it and a read of each key give."""

    def __init__(
        self,
        store: CaseStore,
        client: BackendClient,
        items: list[Item],
        read_checks: dict[str, ReadCheck],
        refusal: str,
    ) -> None:
        self.client, self.items, self._read_checks, self._refusal = client, items, read_checks, refusal
        self._nodes = discover(store, client)
        self._witnesses = store.witnesses(client, (item for item in items if not item.parked))
        # A scan shows nothing about a purge that came after it, or about a witness that has since changed.
        self._basis = {item.id: (item.purged, item.token) for item in items}
        self._scan: Inspection = inspect(client, self._nodes, list(self._witnesses.values()))

    def covers(self, item: Item) -> bool:
        if item.parked:
            return True
        # A quarantined key that this run did not read keeps the evidence that it has.
        read = not item.quarantined or item.id in self._read_checks
        return read and self._basis.get(item.id) == (item.purged, item.token)

    def weigh(self, item: Item) -> Evidence:
        if item.parked:
            return _PARKED
        witness = self._witnesses.get(item.id)
        if witness and not item.purged:
            item.seen |= self._scan.needles_seen(witness)
        read_check = self._read_check(item, witness)
        claims, remains, unread = self._testimony(item, witness)
        item.matched |= bool(remains)
        return Evidence(
            matched=item.matched,
            held=item.held is not None,
            # Our attestation is the purge. The scan signals say whether it can be believed.
            attestation=Attestation.BOUND if item.purged else claims.attestation,
            backend_status="purged" if item.purged else claims.backend_status,
            converged=not item.quarantined and not read_check.silent,
            backups_declared=self.client.backups is not None,
            # Where only visibility counts, what a query still finds is not hidden.
            readable=bool(read_check.readable) or (bool(remains) and item.scope is Scope.VISIBILITY),
            within_lag=read_check.within_lag,
            silent_nodes=read_check.silent + (() if item.matched else unread),
            plaintext_replicas=tuple(node for node in read_check.readable if node != self.client.label()),
            # Until the lag has passed, a replica's bytes are the forget still on its way.
            residue=() if item.quarantined else self._scan.places(witness, self._scan.residue) + remains,
            retained_backups=self._scan.places(witness, self._scan.in_backups) + claims.retained_backups,
            scan_gaps=self._doubts(item, witness, claims) + unread if item.matched else (),
            tombstone_payload=claims.tombstone_payload,
            retained_keys=claims.retained_keys,
            ttl_shadow=claims.ttl_shadow,
        )

    def checks(self, items: Sequence[Item]) -> list[Check]:
        label, count = self.client.label(), len(items)
        nodes = "through its load balancer" if self._nodes.balanced else "on every node"
        forms = f" of {', '.join(self.client.forms)}" if self.client.forms else ""
        held = [item.held for item in items if item.held]
        kept = f"{sum(each.in_place for each in held):,} of {len(held):,} held are stored as they were"
        stopped = f"expiry stopped for {sum(each.expiry_stopped for each in held):,}"
        return [
            *([Check(label, "legal hold", f"{kept}; {stopped}")] if held else []),
            Check(
                label, f"read after the lag, {nodes}", f"{sum(not i.quarantined for i in items):,} of {count:,} missed"
            ),
            Check(label, f"purge{forms}", f"ran for {sum(item.purged for item in items):,} of {count:,}"),
            *self._scan.checks,
        ]

    def _read_check(self, item: Item, witness: Witness | None) -> ReadCheck:
        known = self._read_checks.get(item.id)
        if item.quarantined:
            return known if known and not known.clear else ReadCheck(within_lag=True)
        if known and known.clear and known.replicas >= self._nodes.names:
            return known
        # The key is free again, so another value there is a new record and no concern of this case.
        return look(self.client, self._nodes, item, partial(is_ghost_of, None if item.rewritten else witness))

    def _doubts(self, item: Item, witness: Witness | None, claims: Evidence) -> Places:
        doubts = self._scan.doubts(item, witness)
        if self._refusal and not item.purged:
            return (*doubts, f"the purge did not run ({self._refusal.rstrip('.')})")
        if claims.attestation is Attestation.BOUND and not item.purged:
            return (*doubts, "no purge has run, and the store's own word is not enough")
        return doubts

    def _testimony(self, item: Item, witness: Witness | None) -> tuple[Evidence, Places, Places]:
        """Ask the back end for its claims, the forms that it still has, and what it leaves in doubt."""
        stored = item.claims or Evidence()
        if item.name == NOTHING:
            return stored, (), ()
        try:
            return self._claims(item, stored), *self._remains(item, witness)
        except (BackendError, InvalidInput):
            return stored, (), (f"{self.client.label()} gave no readable account of the record",)

    def _claims(self, item: Item, stored: Evidence) -> Evidence:
        namespace, key = item.name
        trail = self.client.listed("audit_trail", key, namespace) if self.client.has("audit_trail") else []
        if self.client.has("forget_status"):
            return claimed_evidence(self.client.ask("forget_status", key, namespace), trail)
        # The answer to the forget cannot be had again, so what it admitted stands.
        admitted = claimed_evidence({"record_id": item.record_id}, trail)
        return replace(
            combine([stored, admitted]), attestation=stored.attestation, backend_status=stored.backend_status
        )

    def _remains(self, item: Item, witness: Witness | None) -> tuple[Places, Places]:
        just_missed = item.id in self._read_checks and self._read_checks[item.id].clear
        if item.rewritten or item.quarantined or (just_missed and not self.client.has("remains")):
            return (), ()
        if (value := self.client.read(item.name)) is None:
            return tuple(f"{form} in {self.client.label()}" for form in self.client.remains(item.name)), ()
        # As a live record it would excuse the very texts that came back.
        doubt = "the key has a record with some of the same text, which did not come through a guard"
        return (), (doubt,) if shares_text(witness, value) else ()


def scan_before_forget(store: CaseStore, client: BackendClient, nodes: Nodes, items: list[Item]) -> None:
    """Scan before the forget. A scanner that never saw the value has shown only that it is blind."""
    witnesses = store.witnesses(client, (item for item in items if item.sent_at is None and not item.seen))
    scan = inspect(client, nodes, list(witnesses.values()), before=True)
    if scan.residue:
        with store.locked(client, (item.name for item in items)):
            unsent = [item for item in store.reload(client, items) if item.id in witnesses and not item.purged]
            for item in unsent:
                item.seen |= scan.needles_seen(witnesses[item.id])
            store.save(client, unsent)


# Scanning a back end's files and backups for witnesses: one pass, however many there are.


class Found(NamedTuple):
    place: str  # A node and a form, never a file: a path can hold a person's name.
    whole: bool


Findings = dict[Needle, set[Found]]


@dataclass
class Inspection:
    residue: Findings = field(default_factory=dict)
    in_backups: Findings = field(default_factory=dict)
    shared: set[Needle] = field(default_factory=set)  # A live record holds all of it.
    overlapping: set[Needle] = field(default_factory=set)  # A live record holds a stretch of it.
    gaps: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    ran: bool = False

    def needles_seen(self, witness: Witness) -> set[int]:
        return {index for index, needle in enumerate(needles(witness)) if needle in self.residue}

    def places(self, witness: Witness | None, findings: Findings) -> Places:
        """List where the value was found, leaving out what a live record can explain."""
        own = [needle for needle in needles(witness or Witness()) if needle not in self.shared]
        hits = ((needle, found) for needle in own for found in findings.get(needle, ()))
        return tuple(sorted({found.place for needle, found in hits if found.whole or needle not in self.overlapping}))

    def doubts(self, item: Item, witness: Witness | None) -> Places:
        """List why finding nothing would not show that this item's value is gone."""
        if witness is None:
            return ("there is no witness to look for: it has passed the policy's limit, or could not be read",)
        if not needles(witness):
            return ("the value is too short to look for",)
        doubts = list(self.gaps)
        seen = {needle for index, needle in enumerate(needles(witness)) if index in item.seen}
        for kind, parts in (("text", witness.texts), ("vector", witness.vectors)):
            own = {part for part in parts if part not in self.shared}
            if parts and not own:
                doubts.append(f"a live record has the same {kind}")
            elif own & self.overlapping:  # The fragments that were found may be its, or the rest of the value.
                doubts.append(f"a live record has a long stretch of the same {kind}")
            elif own and self.ran and not own & seen:
                doubts.append(f"it never saw the {kind}, so it may be blind to this store")
        return tuple(doubts)


def inspect(client: BackendClient, nodes: Nodes, witnesses: Sequence[Witness], *, before: bool = False) -> Inspection:
    """Scan for these witnesses. `before` the forget, backups and live records are left out."""
    wanted = list(dict.fromkeys(needle for witness in witnesses for needle in needles(witness)))
    result = Inspection()
    if not wanted:
        return result
    for label, files in _node_files(client, nodes):
        if files is None:
            result.gaps.append(f"the files of {label} cannot be read from here, so run the guard where they can")
        else:
            _scan_copy(label, files, wanted, result, result.residue)
            result.ran = True
    if not before:
        for number, folder in enumerate(nodes.backups, 1):
            _scan_copy(f"backup {number} of {client.name}", [folder], wanted, result, result.in_backups)
        _compare_with_live_records(client, result)
    return result


def _node_files(client: BackendClient, nodes: Nodes) -> Iterator[tuple[str, Sequence[Source] | None]]:
    try:
        yield client.label(), client.files()
    except BackendError:
        yield client.label(), None
    for replica in nodes.replicas:
        yield client.label(replica), None if replica.files is None else sources(replica.files)


def _scan_copy(label: str, files: Sequence[Source], wanted: list[Needle], result: Inspection, found: Findings) -> None:
    from unghost.scan.scanner import scan  # It loads NumPy, which a store alone does not need.

    scanned = scan(files, wanted)
    for hit in scanned.hits:
        found.setdefault(wanted[hit.needle], set()).add(Found(f"{hit.form} in {label}", _is_whole(hit)))
    result.gaps += sorted({f"a file of {label} was skipped ({skip.reason.rstrip('.')})" for skip in scanned.skipped})
    parts = len({hit.needle for hit in scanned.hits})
    how = f"scan (files: {scanned.files:,}, bytes: {scanned.size:,}, texts and vectors: {len(wanted):,})"
    result.checks.append(Check(label, how, f"found: {parts:,}, files skipped: {len(scanned.skipped):,}"))


def _is_whole(hit: Hit) -> bool:
    return not hit.form.endswith("fragment")


def _compare_with_live_records(client: BackendClient, result: Inspection) -> None:
    """Note which finds a live record also has. The same scanner judges, so it matches whatever it would there."""
    from unghost.scan.scanner import scan

    found = [*result.residue.keys() | result.in_backups.keys()]
    with suppress(BackendError):  # What could not be compared counts as residue.
        for chunk in _live_bytes(client) if found else ():
            for hit in scan([chunk], found).hits:
                (result.shared if _is_whole(hit) else result.overlapping).add(found[hit.needle])


def _live_bytes(client: BackendClient) -> Iterator[bytes]:
    chunk = bytearray(b"\0")
    for traces in client.live_traces():
        for text in traces.texts:
            chunk += text.encode(errors="replace") + b"\0"
        for vector in traces.vectors:
            chunk += struct.pack(f"<{len(vector)}d", *vector) + bytes(8)
        if len(chunk) > _LIVE_CHUNK:
            yield bytes(chunk)
            chunk = bytearray(b"\0")
    yield bytes(chunk)
