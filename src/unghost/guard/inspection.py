"""Scanning a back end's files and backups for traces: one pass, however many there are."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ahocorasick_rs import AhoCorasick

from unghost.errors import BackendError, InvalidInput, translated
from unghost.guard.backup_files import BackupFiles
from unghost.guard.case_store import Item, Witness
from unghost.guard.client import BackendClient, Nodes, sources
from unghost.guard.entry import Entry
from unghost.guard.protocol import Traces, words_in
from unghost.guard.witness import needles
from unghost.ledger.receipts import Check
from unghost.rules.identifiers import TELLING, is_identifying, is_slight
from unghost.rules.names import contains, plain_spelling
from unghost.rules.verdict import Places
from unghost.scan.model import FORM, UNFRAMED, Hit, Needle, RecordName, ScanResult, Source, Token
from unghost.wording import visible

_LIVE_CHUNK = 8 << 20
_PART = ", fragment"


class Found(NamedTuple):
    place: str  # A node and a form. With a stores file also a table or a file, unless that bears the person's name.
    whole: bool
    file: str = ""  # Only for a name, and never for a receipt.
    unframed: bool = False  # It may be part of a longer name.


Findings = dict[Needle, set[Found]]


@dataclass
class Inspection:
    residue: Findings = field(default_factory=dict)
    in_backups: Findings = field(default_factory=dict)
    shared: set[Needle] = field(default_factory=set)  # A live record holds all of it.
    overlapping: set[Needle] = field(default_factory=set)  # A live record holds a stretch of it, or mentions it.
    doubtful: set[Needle] = field(default_factory=set)  # It had finds that may be part of a live record's longer name.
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
        self._compare_with(client, found)
        for sibling in client.siblings:  # They may share its files or its backups.
            self._compare_with(sibling, list(filter(self._is_unexplained, found)))
        self._drop_cut_names([client, *client.siblings], [each for each in found if isinstance(each, Token)])

    def _drop_cut_names(self, clients: Sequence[BackendClient], names: list[Token]) -> None:
        """Set aside the finds of `u1041` that may be what compression made of `u10410`, if a live record has that."""
        both = (self.residue, self.in_backups)
        names = [
            n for n in names if self._is_unexplained(n) and any(f.unframed for each in both for f in each.get(n, ()))
        ]
        words = {name.parts[-1] for name in names}
        longer: set[str] = set()
        for client in clients if names else ():
            with suppress(BackendError, InvalidInput):
                longer |= _inside_words(words, (text for traces in client.live_traces() for text in traces.texts))
        for name in (name for name in names if name.parts[-1] in longer):
            self.doubtful.add(name)
            for findings in both:
                if left := {found for found in findings.pop(name, ()) if not found.unframed}:
                    findings[name] = left

    def search_other_tables(self, client: BackendClient, wanted: Iterable[Needle]) -> None:
        """Name the tables beside a store that have what was found. Without its files, they are all that can be seen."""
        if not (client.entry and client.has("other_tables")):
            return
        asked = [
            each for each in wanted if isinstance(each, str | Token) and (self.unreadable or self._is_unexplained(each))
        ]
        found: list[tuple[Needle, Found]] = []
        try:
            for table, traces in client.lazily("other_tables") if asked else ():
                if traces is None:
                    self.checks.append(
                        Check(client.label(), f"search of the table {table}", "not made: too large, or not readable")
                    )
                    continue
                here = Inspection()
                translated("read another table", here._compare, list(asked), iter(traces))
                for needle in here.shared | here.overlapping:
                    if isinstance(needle, str) and (
                        needle not in here.shared or _is_ordinary(needle, table, client.entry)
                    ):
                        (self.shared if needle in here.shared else self.overlapping).add(needle)
                    else:
                        found.append((needle, Found(uncovered(client, table), needle in here.shared)))
        except BackendError:
            self.skipped.append(f"the tables beside {client.label()} could not be searched")
        for needle, find in found:
            self.residue.setdefault(needle, set()).add(find)
        if self.unreadable:
            self.compare_with_live_records(client, [needle for needle, _ in found])

    def _is_unexplained(self, needle: Needle) -> bool:
        finds = (*self.residue.get(needle, ()), *self.in_backups.get(needle, ()))
        return any(found.whole not in self.excused(needle) for found in finds)

    def _compare_with(self, client: BackendClient, found: list[Needle]) -> None:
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


class Inquiry(NamedTuple):
    """What to look for in one store."""

    client: BackendClient
    nodes: Nodes
    wanted: Sequence[Needle]
    in_backups: Sequence[Needle] = ()  # Besides those.
    unsaid: Collection[str] = ()  # No place is named by a file whose name has one of these.


class _Copy(NamedTuple):
    label: str
    files: Sequence[Source] | None
    wanted: list[Needle]
    is_backup: bool


def inspect(inquiries: Sequence[Inquiry], *, before: bool = False) -> list[Inspection]:
    """Scan each store's nodes, and its backups unless it is `before` the forget. Shared files are read once."""
    copies = [list(_copies(each, before)) for each in inquiries]
    needles_in: dict[tuple[Source, ...], dict[Needle, None]] = defaultdict(dict)
    for copy in (copy for own in copies for copy in own if copy.files is not None):
        needles_in[tuple(copy.files or ())].update(dict.fromkeys(copy.wanted))
    scans = {files: _scanned(files, list(wanted)) for files, wanted in needles_in.items()}
    unsaid = {text for each in inquiries for text in each.unsaid}
    results = []
    for (client, nodes, wanted, in_backups, _), own in zip(inquiries, copies, strict=True):
        results.append(result := Inspection(has_backups=bool(nodes.backups)))
        for copy in own:
            if copy.files is None:
                result.unreadable.append(
                    f"the files of {copy.label} cannot be read from here, so run the guard where they can"
                )
                continue
            detail = partial(_file if copy.is_backup else partial(_detail, client), copy.files, unsaid)
            _note(copy, *scans[tuple(copy.files)], result, cache(detail) if client.entry and not before else None)
            result.ran |= not copy.is_backup
        if not before and (every := list(dict.fromkeys([*wanted, *in_backups]))):
            result.compare_with_live_records(client, every)
            result.search_other_tables(client, every)
    return results


def _copies(inquiry: Inquiry, before: bool) -> Iterator[_Copy]:
    client, nodes, wanted = inquiry.client, inquiry.nodes, list(dict.fromkeys(inquiry.wanted))
    yield from (_Copy(label, files, wanted, False) for label, files in (_node_files(client, nodes) if wanted else ()))
    if not before and (every := list(dict.fromkeys([*wanted, *inquiry.in_backups]))):
        for number, folder in enumerate(nodes.backups, 1):
            yield _Copy(f"backup {number} of {client.name}", [folder], every, True)


def _scanned(files: Sequence[Source], wanted: list[Needle]) -> tuple[ScanResult, list[Needle]]:
    from unghost.scan.scanner import scan  # It loads NumPy, which a store alone does not need.

    return scan(files, wanted), wanted


def uncovered(client: BackendClient, table: str) -> str:
    return f"{client.label()} (rows of the table {table}, which no entry covers)"


def _is_ordinary(text: str, table: str, entry: Entry) -> bool:
    """Whether another table may have this text without having copied it, as a list of products or time zones does."""
    return table in entry.ordinary_tables or not (len(text) >= TELLING or is_identifying(text))


def _detail(client: BackendClient, files: Sequence[Source], unsaid: Collection[str], hit: str) -> str:
    """Say which of a node's tables a hit is in, or for a store without tables which of its files."""
    if not client.has("table_at"):
        return _file(files, unsaid, hit)
    with suppress(BackendError):
        return f"the table {table}" if (table := client.ask("table_at", hit)) else ""
    return ""


def _file(tops: Sequence[Source], unsaid: Collection[str], hit: str) -> str:
    path = Path(hit)
    top = next((top for top in tops if isinstance(top, Path) and path != top and path.is_relative_to(top)), path.parent)
    name = visible(path.relative_to(top).as_posix())
    if any(contains(name, text) or (not is_slight(text) and _bare(text) in _bare(name)) for text in unsaid):
        return "a file that is named after the person"
    return f"the file {name}"


def _bare(text: str) -> str:
    return "".join(filter(str.isalnum, plain_spelling(unquote(text))))


def _seen(item: Item, witness: Witness | None) -> set[Needle]:
    return {needle for index, needle in enumerate(needles(witness or Witness())) if index in item.seen}


def _node_files(client: BackendClient, nodes: Nodes) -> Iterator[tuple[str, Sequence[Source] | None]]:
    try:
        yield client.label(), client.files()
    except BackendError:
        yield client.label(), None
    for replica in nodes.replicas:
        yield client.label(replica), None if replica.files is None else sources(replica.files)


def _note(
    copy: _Copy, scanned: ScanResult, sought: list[Needle], result: Inspection, detail: Callable[[str], str] | None
) -> None:
    """Take one store's share of a scan, which looked for all that is `sought` in those files."""
    label, wanted, found = copy.label, set(copy.wanted), result.in_backups if copy.is_backup else result.residue
    hits = [hit for hit in scanned.hits if sought[hit.needle] in wanted]
    for hit in hits:
        is_name = isinstance(needle := sought[hit.needle], Token | RecordName)
        form = hit.form.removesuffix(_PART).replace(UNFRAMED, FORM) if is_name else hit.form
        place = f"{form} in {label}"
        if detail:  # Among many stores, where it is says more than how it is spelled.
            forms = [form for form in hit.form.split(", ") if "table" in form or "WAL" in form]
            place = label + _within(detail(hit.path), *forms)
        found.setdefault(needle, set()).add(
            Found(place, _is_whole(hit), hit.path if is_name else "", UNFRAMED in hit.form)
        )
    skipped = ((_within(detail(each.path)) if detail else "", each.reason.rstrip(".")) for each in scanned.skipped)
    result.skipped += sorted({f"a file of {label}{which} was skipped ({why})" for which, why in skipped})
    if scanned.opaque and not copy.is_backup:
        result.opaque = True  # A record that matched shows whether the scan is blind. Nothing shows that for a backup.
    elif scanned.opaque:
        result.skipped.append(f"a file of {label} looks encrypted, so it may hold anything")
    parts = len({hit.needle for hit in hits})
    how = f"scan (files: {scanned.files:,}, bytes: {scanned.size:,}, texts, vectors and names: {len(wanted):,})"
    result.checks.append(Check(label, how, f"found: {parts:,}, files skipped: {len(scanned.skipped):,}"))


def _inside_words(words: set[str], texts: Iterable[str]) -> set[str]:
    """Return those of the words that a letter or a digit continues in one of the texts."""
    listed = [word.encode(errors="replace").decode() for word in words]
    search, found = AhoCorasick(listed).find_matches_as_indexes, set()
    for text in (each if each.isascii() else each.encode(errors="replace").decode() for each in texts):
        for index, start, end in search(text, overlapping=True):
            if text[start - 1 : start].isalnum() or text[end : end + 1].isalnum():
                found.add(listed[index])
    return found


def _within(*details: str) -> str:
    return f" ({', '.join(filter(None, details))})" if any(details) else ""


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
