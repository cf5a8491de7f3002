"""Finding leaves of full-text indexes that no table owns: in free space, and in old images of pages."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple

from unghost.scan.formats.sqlite import postings
from unghost.scan.formats.sqlite.postings import Entry
from unghost.scan.formats.sqlite.rebuilding import Index
from unghost.scan.formats.sqlite.rows import payload, varint
from unghost.scan.formats.sqlite_pages import Pages

# The end of a rowid that holds a segment and a leaf's number, then the header of a record (NULL, blob).
_FTS5 = re.compile(rb"\x80\x80(?:[\x80-\xff][\x00-\x7f])(?=\x03\x00[\x14-\x7e]|[\x04\x05]\x00[\x81-\xff])")
# A leaf's height, and its first term with that term's length.
_FTS3 = re.compile(rb"\x00(?=[\x01-\x1f][0-9a-z\xc2-\xf4])")


class _Leaf(NamedTuple):
    segment: bytes  # Freeing a cell may overwrite this.
    number: int
    slot: int
    at: int


def indexes(pages: Pages, owned: Container[int], *, fts3: bool) -> Iterator[Index]:
    """`owned` has the hash of each leaf that was read through its table."""
    leaves: dict[bool, list[_Leaf]] = {False: [], True: []}
    older: list[tuple[int, int]] = []
    sizes, met = {3: 0, 5: 0}, set()
    for slot, page in pages.all():
        for found in _FTS5.finditer(page):
            data = _blob(pages, slot, page, found.end())
            if (mark := hash(data)) not in met and mark not in owned and (lengths := _term_lengths(data)):
                met.add(mark)
                sizes[5] += len(data)
                segment, number = page[found.start() - 2 : found.start()], varint(page, found.start())[0]
                leaves[lengths == {3}].append(_Leaf(segment, number, slot, found.end()))
        for at, entries in _fts3_leaves(page) if fts3 else ():
            if (mark := postings.mark(entries)) not in met and mark not in owned:
                met.add(mark)
                sizes[3] += 8 * len(entries)
                older.append((slot, at))
    label = "a dropped segment"
    for trigrams, chosen in leaves.items():
        form = f"{pages.form} FTS5{' trigram' if trigrams else ''} index"
        yield Index(form, label, 5, trigrams, sizes[5], partial(_fts5_runs, pages, chosen))
    yield Index(
        f"{pages.form} FTS3/4 index",
        label,
        3,
        False,
        sizes[3],
        lambda: (_until_fault(postings.fts3(pages.at(slot), at)) for slot, at in older),
    )


def _fts3_leaves(page: bytes) -> Iterator[tuple[int, tuple[Entry, ...]]]:
    read: set[Entry] = set()  # Within a leaf, a term that shares nothing with the last looks like a start too.
    for found in _FTS3.finditer(page):
        parsed = _until_fault(postings.fts3(page, found.start()))
        if (first := next(parsed, None)) and first not in read:
            entries = (first, *parsed)
            read = set(entries)
            yield found.start(), entries


def _blob(pages: Pages, slot: int, page: bytes, at: int) -> bytes:
    with suppress(IndexError):
        header, kind = page[at], varint(page, at + 2)[0]
        if kind % 2 == 0 and kind < 1 << 19:
            return payload(page, at, header + (kind - 12) // 2, pages.lookup(slot))[header:]
    return b""


def _until_fault(entries: Iterable[Entry]) -> Iterator[Entry]:
    with suppress(IndexError, ValueError):
        yield from entries


def _term_lengths(leaf: bytes) -> set[int]:
    terms = groupby(entry[0] for entry in _until_fault(postings.fts5([leaf])))
    return {len(term.decode(errors="replace")) for term, _ in terms}


def _fts5_runs(pages: Pages, leaves: list[_Leaf]) -> Iterator[Iterator[Entry]]:
    """Leaves are read together only where it is plain which follows which, since segment ids are used again."""
    named: dict[tuple[bytes, int], list[_Leaf]] = defaultdict(list)
    for leaf in leaves:
        named[leaf.segment, leaf.number].append(leaf)
    runs: list[list[_Leaf]] = []
    for (segment, number), same in sorted(named.items()):
        if len(same) == 1 and len(named.get((segment, number - 1), ())) == 1:
            runs[-1] += same
        else:
            runs += ([leaf] for leaf in same)
    for run in runs:
        yield _until_fault(postings.fts5(_blob(pages, leaf.slot, pages.at(leaf.slot), leaf.at) for leaf in run))
