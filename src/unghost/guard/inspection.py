"""Scanning a back end's files and backups for traces: one pass, however many there are."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard.backup_files import BackupFiles
from unghost.guard.case_store import Item, Witness
from unghost.guard.client import BackendClient, Nodes, sources
from unghost.guard.protocol import Traces, words_in
from unghost.guard.witness import needles
from unghost.ledger.receipts import Check
from unghost.rules.verdict import Places
from unghost.scan.model import Hit, Needle, RecordName, Source, Token

_LIVE_CHUNK = 8 << 20
_PART = ", fragment"


class Found(NamedTuple):
    place: str  # A node and a form, never a file: a path can hold a person's name.
    whole: bool
    file: str = ""  # Only for a name, and never for a receipt.


Findings = dict[Needle, set[Found]]


@dataclass
class Inspection:
    residue: Findings = field(default_factory=dict)
    in_backups: Findings = field(default_factory=dict)
    shared: set[Needle] = field(default_factory=set)  # A live record holds all of it.
    overlapping: set[Needle] = field(default_factory=set)  # A live record holds a stretch of it, or mentions it.
    unreadable: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    ran: bool = False
    opaque: bool = False  # A node has a file that looks encrypted.
    has_backups: bool = False
    files: BackupFiles = field(default_factory=BackupFiles)

    @property
    def gaps(self) -> list[str]:
        return self.unreadable + self.skipped

    def needles_seen(self, witness: Witness) -> set[int]:
        return {index for index, needle in enumerate(needles(witness)) if needle in self.residue}

    def excused(self, needle: Needle) -> set[bool]:
        """Return which finds of a needle a live record explains: the whole ones (True), and the others (False)."""
        return {True, False} if needle in self.shared else {False} if needle in self.overlapping else set()

    def places(self, witness: Witness | None, findings: Findings) -> Places:
        """List where the value was found, leaving out what a live record can explain."""
        hits = ((needle, found) for needle in needles(witness or Witness()) for found in findings.get(needle, ()))
        return tuple(sorted({found.place for needle, found in hits if found.whole not in self.excused(needle)}))

    def shows_rewrite(self, item: Item, witness: Witness | None) -> bool:
        """Whether a part of the value that no live record has any of was in the nodes' files, and is no longer."""
        return any(needle not in self.residue and not self.excused(needle) for needle in _seen(item, witness))

    def doubts(self, item: Item, witness: Witness | None, *, name_stands_in: bool) -> Places:
        """List why finding nothing would not show that this item's value is gone.

        One trace that is its alone must have been seen. Unless the back end knows that a text lies where its name
        does, a text that was never seen means that the scan may be blind to the store's values. So does a vector.
        """
        if witness is None:
            lost = "there is no witness to look for: it has passed the policy's limit, or could not be read"
            return tuple(self.gaps) if item.by_name else (lost,)
        named = item.name_gone if item.purged else bool(item.names_seen)
        seen, doubts = _seen(item, witness), []
        for kind, parts in (("text", witness.texts), ("vector", witness.vectors)):
            own = {part for part in parts if part not in self.shared}
            if own and self.ran and not own & seen and not (kind == "text" and named and name_stands_in):
                doubts.append(f"it never saw the {kind}, so it may be blind to this store")
        if not (doubts or named or any(not self.excused(needle) for needle in seen)) and not self.unreadable:
            why = "a live record has the same text or vector" if needles(witness) else "the value is too short"
            doubts.append(f"it saw no trace that is the record's alone: {why}, and its name shows nothing")
        return (*self.gaps, *doubts)

    def compare_with_live_records(self, client: BackendClient, wanted: Iterable[Needle]) -> None:
        """Note which finds a live record also has. The same scanner judges, so it matches whatever it would there."""
        found = [each for each in dict.fromkeys(wanted) if each in self.residue or each in self.in_backups]
        with suppress(BackendError, InvalidInput):  # What could not be compared counts as residue.
            self._compare([each for each in found if not isinstance(each, RecordName)], client.live_traces())
            # An adapter that does not spell names may leave them out of its live traces too.
            if client.has("keys") and not client.has("tokens", "subject"):
                self._compare([each for each in found if isinstance(each, Token)], _live_names(client))

    def _compare(self, found: list[Needle], live: Iterator[Traces]) -> None:
        from unghost.scan.scanner import scan

        chunks = _as_bytes(live)
        while (found := [each for each in found if each not in self.shared]) and (chunk := next(chunks, None)):
            for hit in scan([chunk], found).hits:
                (self.shared if _is_whole(hit) else self.overlapping).add(found[hit.needle])


def inspect(
    client: BackendClient,
    nodes: Nodes,
    wanted: Iterable[Needle],
    *,
    in_backups: Iterable[Needle] = (),
    before: bool = False,
) -> Inspection:
    """Scan for these needles, and the backups for some more. `before` the forget, only the nodes' files are read."""
    result = Inspection(has_backups=bool(nodes.backups))
    wanted = list(dict.fromkeys(wanted))
    for label, files in _node_files(client, nodes) if wanted else ():
        if files is None:
            result.unreadable.append(f"the files of {label} cannot be read from here, so run the guard where they can")
        else:
            _scan_copy(label, files, wanted, result, result.residue)
            result.ran = True
    if not before and (wanted := list(dict.fromkeys([*wanted, *in_backups]))):
        for number, folder in enumerate(nodes.backups, 1):
            _scan_copy(f"backup {number} of {client.name}", [folder], wanted, result, result.in_backups)
        result.compare_with_live_records(client, wanted)
    return result


def _seen(item: Item, witness: Witness | None) -> set[Needle]:
    return {needle for index, needle in enumerate(needles(witness or Witness())) if index in item.seen}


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
        if isinstance(needle := wanted[hit.needle], Token | RecordName):
            find = Found(f"{hit.form.removesuffix(_PART)} in {label}", _is_whole(hit), hit.path)
        else:
            find = Found(f"{hit.form} in {label}", _is_whole(hit))
        found.setdefault(needle, set()).add(find)
    result.skipped += sorted({f"a file of {label} was skipped ({each.reason.rstrip('.')})" for each in scanned.skipped})
    if scanned.opaque and found is result.residue:
        result.opaque = True  # A record that matched shows whether the scan is blind. Nothing shows that for a backup.
    elif scanned.opaque:
        result.skipped.append(f"a file of {label} looks encrypted, so it may hold anything")
    parts = len({hit.needle for hit in scanned.hits})
    how = f"scan (files: {scanned.files:,}, bytes: {scanned.size:,}, texts, vectors and names: {len(wanted):,})"
    result.checks.append(Check(label, how, f"found: {parts:,}, files skipped: {len(scanned.skipped):,}"))


def _is_whole(hit: Hit) -> bool:
    return not hit.form.endswith(_PART)


def _live_names(client: BackendClient) -> Iterator[Traces]:
    for namespace, key in client.names("keys", ()):
        if (value := client.read((namespace, key))) is not None:
            yield Traces([*namespace, key, *words_in(value)])


def _as_bytes(live: Iterator[Traces]) -> Iterator[bytes]:
    chunk = bytearray(b"\0")
    for traces in live:
        for text in traces.texts:
            chunk += text.encode(errors="replace") + b"\0"
        for vector in traces.vectors:
            chunk += struct.pack(f"<{len(vector)}d", *vector) + bytes(8)
        if len(chunk) > _LIVE_CHUNK:
            yield bytes(chunk)
            chunk = bytearray(b"\0")
    yield bytes(chunk)
