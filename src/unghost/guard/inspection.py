"""Scanning a back end's files and backups for witnesses: one pass, however many there are."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from unghost.errors import BackendError
from unghost.guard.client import Nodes, Site, sources
from unghost.guard.state import Item, Witness
from unghost.guard.witness import needles
from unghost.ledger.receipts import Check
from unghost.rules.verdict import Places
from unghost.scan.model import Hit, Needle, Source

_LIVE_CHUNK = 8 << 20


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

    def sighted(self, witness: Witness) -> set[int]:
        return {index for index, needle in enumerate(needles(witness)) if needle in self.residue}

    def places(self, witness: Witness | None, findings: Findings) -> Places:
        """Where the value was found, leaving out what a live record can explain."""
        own = [needle for needle in needles(witness or Witness()) if needle not in self.shared]
        hits = ((needle, found) for needle in own for found in findings.get(needle, ()))
        return tuple(sorted({found.place for needle, found in hits if found.whole or needle not in self.overlapping}))

    def doubts(self, item: Item, witness: Witness | None) -> Places:
        """Why finding nothing would not show that this item's value is gone."""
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


def inspect(site: Site, nodes: Nodes, witnesses: Sequence[Witness], *, before: bool = False) -> Inspection:
    """`before` the forget, the point is only to see the value, so backups and live records are left out."""
    wanted = list(dict.fromkeys(needle for witness in witnesses for needle in needles(witness)))
    result = Inspection()
    if not wanted:
        return result
    for label, files in _node_files(site, nodes):
        if files is None:
            result.gaps.append(f"the files of {label} cannot be read from here, so run the guard where they can")
        else:
            _scan_copy(label, files, wanted, result, result.residue)
            result.ran = True
    if not before:
        for number, folder in enumerate(nodes.backups, 1):
            _scan_copy(f"backup {number} of {site.name}", [folder], wanted, result, result.in_backups)
        _compare_with_live_records(site, result)
    return result


def _node_files(site: Site, nodes: Nodes) -> Iterator[tuple[str, Sequence[Source] | None]]:
    try:
        yield site.label(), site.files()
    except BackendError:
        yield site.label(), None
    for replica in nodes.replicas:
        yield site.label(replica), None if replica.files is None else sources(replica.files)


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


def _compare_with_live_records(site: Site, result: Inspection) -> None:
    """The same scanner judges this, so that it notices whatever it would match in a bystander."""
    from unghost.scan.scanner import scan

    found = [*result.residue.keys() | result.in_backups.keys()]
    with suppress(BackendError):  # What could not be compared counts as residue.
        for chunk in _live_bytes(site) if found else ():
            for hit in scan([chunk], found).hits:
                (result.shared if _is_whole(hit) else result.overlapping).add(found[hit.needle])


def _live_bytes(site: Site) -> Iterator[bytes]:
    chunk = bytearray(b"\0")
    for traces in site.live_traces():
        for text in traces.texts:
            chunk += text.encode(errors="replace") + b"\0"
        for vector in traces.vectors:
            chunk += struct.pack(f"<{len(vector)}d", *vector) + bytes(8)
        if len(chunk) > _LIVE_CHUNK:
            yield bytes(chunk)
            chunk = bytearray(b"\0")
    yield bytes(chunk)
