"""SQLite's full-text indexes, with the entries that SQLite no longer shows.

A delete adds markers to a new segment and leaves the old one, which has every term's position. Once that one is
overwritten, the markers still name every term. So the texts can be put back together:

1. Leaves are read through their tables. Those that no table owns are carved from free space and old images of pages.
2. The leaves of FTS3, FTS4 and FTS5 segments are parsed into entries, as SQLite's fts3.c and fts5_index.c lay them
   out. A malformed leaf raises `ValueError` or `IndexError`, after the entries that came before the fault.
3. Each row's texts are rebuilt from its entries.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

from unghost.scan.formats.sqlite_pages import Database, Lookup, Pages, payload, rows, varint
from unghost.scan.model import IndexedTerms, IndexedText, Unreadable
from unghost.scan.spellings import as_indexed, folded, utf8, words

_MODULE = re.compile(r"\busing\s+\W?fts([345])\b(.*)", re.DOTALL)
_TOKENIZER = re.compile(r"\btokenize\b\W+(\w+)")
_NO_POSITIONS = re.compile(r"\bdetail\s*=\W*(?:none|col)")
_KNOWN_TOKENIZERS = ("unicode61", "ascii", "simple", "trigram")
_LEAF_BITS = 31  # An FTS5 rowid holds a segment, then six bits that are zero for a leaf, then the leaf's number.

# The end of a rowid that holds a segment and a leaf's number, then the header of a record (NULL, blob).
_FTS5 = re.compile(rb"\x80\x80(?:[\x80-\xff][\x00-\x7f])(?=\x03\x00[\x14-\x7e]|[\x04\x05]\x00[\x81-\xff])")
# A leaf's height, and its first term with that term's length.
_FTS3 = re.compile(rb"\x00(?=[\x01-\x1f][0-9a-z\xc2-\xf4])")

_SHARE = 12 << 20  # Bytes of index whose rows are held at once. A larger index is read several times.
_LONG_TERM = 64
_MOST_LONG = 64 << 20  # An index spells a term once, and rebuilding repeats it at each of its positions.
_PACKED = struct.Struct("IHI?")
_GAP = "\x00"

Layout = dict[tuple[int, int], str]  # The term at each column and position.

# A term, a rowid, its encoded positions there, and whether it marks the row's earlier entries as deleted.
Entry = tuple[bytes, int, bytes, bool]
_ROWIDS = (1 << 64) - 1


class Index(NamedTuple):
    form: str
    label: str
    version: int
    trigrams: bool
    size: int
    segments: Callable[[], Iterable[Iterable[Entry]]]


class _Table(NamedTuple):
    name: str
    version: int
    options: str
    tokenizer: str
    roots: dict[str, int]  # Of the tables behind it, by the end of their names.


class _Leaf(NamedTuple):
    segment: bytes  # Freeing a cell may overwrite this.
    number: int
    slot: int
    at: int


def of_database(database: Database, lookup: Lookup) -> Iterator[IndexedText | IndexedTerms]:
    tables = _tables(lookup)
    readable = [table for table in tables if not _NO_POSITIONS.search(table.options)]
    live, owned = _live(lookup, tables), set[int]()
    for table in readable:
        yield from _rebuild(_index(lookup, table, owned), live)
    for index in _carved_indexes(database, owned, fts3=any(table.version < 5 for table in tables)):
        yield from _rebuild(index, live)
    if readable != tables or any(table.tokenizer not in _KNOWN_TOKENIZERS for table in tables):
        raise Unreadable("It has a full-text index that stems its words or keeps no positions.")


def of_log(pages: Pages, lookup: Lookup | None) -> Iterator[IndexedText | IndexedTerms]:
    live, fts3 = set[int](), True
    if lookup:
        with suppress(Unreadable, IndexError):  # That is reported for the database. Without it, more is searched.
            tables = _tables(lookup)
            live, fts3 = _live(lookup, tables), any(table.version < 5 for table in tables)
    for index in _carved_indexes(pages, (), fts3=fts3):
        yield from _rebuild(index, live)


# 1. Finding leaves


def _tables(lookup: Lookup) -> list[_Table]:
    schema = [row for _, row in rows(lookup, 1) if row[0] == "table"]
    names = {str(row[1]).lower().rpartition("_"): int(row[3]) for row in schema}
    found = []
    for _, name, _, root, sql in schema:
        if not root and (module := _MODULE.search(str(sql).lower())):
            tokenizer = _TOKENIZER.search(module[2])
            roots = {end: page for (start, _, end), page in names.items() if start == str(name).lower()}
            found.append(_Table(str(name), int(module[1]), module[2], tokenizer[1] if tokenizer else "simple", roots))
    return found


def _live(lookup: Lookup, tables: list[_Table]) -> set[int]:
    return {
        _fingerprint(text, table.tokenizer == "trigram")
        for table in tables
        if "content" in table.roots
        for _, row in rows(lookup, table.roots["content"])
        for text in row
        if isinstance(text, str)
    }


def _index(lookup: Lookup, table: _Table, owned: set[int]) -> Index:
    if table.version == 5:
        stored = table.roots["data"]
        segments = partial(_fts5_segments, lookup, stored, owned)
    else:
        stored = table.roots["segments"]
        segments = partial(_fts3_segments, lookup, table.roots["segdir"], stored, table.options, owned)
    size = sum(len(row[1]) for _, row in rows(lookup, stored) if isinstance(row[1], bytes))
    trigrams = table.tokenizer == "trigram"
    form = f"SQLite FTS{table.version}{' trigram' if trigrams else ''} index"
    return Index(form, f"table {table.name}", table.version, trigrams, size, segments)


def _fts5_segments(lookup: Lookup, root: int, owned: set[int]) -> Iterator[Iterable[Entry]]:
    def leaves() -> Iterator[tuple[int, bytes]]:
        for rowid, row in rows(lookup, root):
            segment, kind = divmod(rowid >> _LEAF_BITS, 64)
            if 0 < segment < 1 << 16 and not kind and isinstance(row[1], bytes):
                owned.add(hash(row[1]))
                yield rowid, row[1]

    # A merge in progress removes a segment's first leaves, and secure-delete any of them.
    for _, run in groupby(enumerate(leaves()), lambda item: item[1][0] - item[0]):
        yield _fts5_entries(leaf for _, (_, leaf) in run)


def _fts3_segments(
    lookup: Lookup, directory: int, blocks: int, options: str, owned: set[int]
) -> Iterator[Iterable[Entry]]:
    descending = bool(re.search(r"\border\s*=\W*desc", options))
    prefixes = re.search(r"\bprefix\s*=\W*(\d[\d, ]*)", options)
    kinds = 1 + len(re.findall(r"\d+", prefixes[1] if prefixes else ""))

    def entries(leaf: object, wanted: bool) -> Iterable[Entry]:
        if not isinstance(leaf, bytes) or leaf[:1] != b"\0":
            return ()
        owned.add(_entries_hash(_fts3_entries(leaf)))
        return _fts3_entries(leaf, 0, descending) if wanted else ()

    spans = []
    for _, (level, _, first, last, _, top) in rows(lookup, directory):
        wanted = int(level) // 1024 % kinds == 0  # The other levels index prefixes of the same terms.
        spans.append((range(int(first), int(last) + 1), wanted))
        yield entries(top, wanted)
    by_span = groupby(rows(lookup, blocks), lambda row: next((span for span in spans if row[0] in span[0]), None))
    for span, run in by_span:
        yield chain.from_iterable(entries(row[1], not span or span[1]) for _, row in run)


def _carved_indexes(pages: Pages, owned: Container[int], *, fts3: bool) -> Iterator[Index]:
    """Yield the indexes made of the leaves that no table owns.

    `owned` has the hash of each leaf that was read through its table.
    """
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
            if (mark := _entries_hash(entries)) not in met and mark not in owned:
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
        lambda: (_until_fault(_fts3_entries(pages.at(slot), at)) for slot, at in older),
    )


def _fts3_leaves(page: bytes) -> Iterator[tuple[int, tuple[Entry, ...]]]:
    read: set[Entry] = set()  # Within a leaf, a term that shares nothing with the last looks like a start too.
    for found in _FTS3.finditer(page):
        parsed = _until_fault(_fts3_entries(page, found.start()))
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
    terms = groupby(entry[0] for entry in _until_fault(_fts5_entries([leaf])))
    return {len(term.decode(errors="replace")) for term, _ in terms}


def _fts5_runs(pages: Pages, leaves: list[_Leaf]) -> Iterator[Iterator[Entry]]:
    """Yield the entries of each run of carved leaves.

    Leaves are read together only where it is plain which follows which, since segment ids are used again.
    """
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
        yield _until_fault(_fts5_entries(_blob(pages, leaf.slot, pages.at(leaf.slot), leaf.at) for leaf in run))


# 2. Parsing leaves


def _fts3_entries(leaf: bytes, at: int = 0, descending: bool = False) -> Iterator[Entry]:
    """Parse an FTS3 or FTS4 leaf. The leaf's height, which is zero, serves as the first term's shared prefix."""
    term = b""
    while at < len(leaf):
        shared, at = _low_varint(leaf, at)
        size, at = _low_varint(leaf, at)
        previous, term = term, term[:shared] + leaf[at : at + size]
        length, at = _low_varint(leaf, at + size)
        end, rowid = at + length, None
        if shared > len(previous) or term <= previous or length < 2 or leaf[end - 1]:
            raise ValueError
        while at < end:
            step, at = _low_varint(leaf, at)
            rowid = step if rowid is None else (rowid + (-step if descending else step)) & _ROWIDS
            stop = leaf.index(0, at, end)
            yield term, rowid, leaf[at:stop], stop == at
            at = stop + 1


def _fts5_entries(leaves: Iterable[bytes]) -> Iterator[Entry]:
    """Parse leaves that follow one another in a segment. A term's rows, and a row's positions, run on over them."""
    term, rowid, deleted = b"", 0, False
    owed, gathered = 0, b""  # Of positions that began on an earlier leaf.
    for leaf in leaves:
        first_row, size = int.from_bytes(leaf[:2]), int.from_bytes(leaf[2:4])
        borders = [*_term_offsets(leaf, size), size]
        if owed:
            part = leaf[4 : min(first_row or size, borders[0], 4 + owed)]
            gathered += part
            owed = 0 if first_row or len(borders) > 1 else owed - len(part)
            if not owed and term[:1] == b"0":
                yield term[1:], rowid, gathered, deleted
        at = first_row if 0 < first_row < borders[0] else borders[0]
        for index, end in enumerate(borders):
            if index:
                shared, at = varint(leaf, borders[index - 1]) if index > 1 else (0, borders[0])
                length, at = varint(leaf, at)
                if shared > len(term) or at + length > end:
                    raise ValueError
                term, at = term[:shared] + leaf[at : at + length], at + length
            rowid = 0
            while at < end:
                step, at = varint(leaf, at)
                rowid = (rowid + step) & _ROWIDS
                header, at = varint(leaf, at)
                deleted, stop = bool(header & 1), at + (header >> 1)
                if stop > size == end:
                    owed, gathered = stop - size, leaf[at:size]
                elif stop > end:
                    raise ValueError
                elif term[:1] == b"0":  # Other first bytes mark prefix indexes, which repeat the terms.
                    yield term[1:], rowid, leaf[at:stop], deleted
                at = stop
    if owed and term[:1] == b"0":
        yield term[1:], rowid, gathered, deleted


def _term_offsets(leaf: bytes, size: int) -> Iterator[int]:
    if not 4 <= size <= len(leaf):
        raise ValueError
    at, offset = size, 0
    while at < len(leaf):
        step, at = varint(leaf, at)
        offset += step
        if not step or not 4 <= offset < size:
            raise ValueError
        yield offset


def _positions(encoded: bytes, version: int) -> Iterator[tuple[int, int]]:
    """Yield each column and position in an encoded list. A list that was cut short gives what it has."""
    read = varint if version == 5 else _low_varint
    at = column = position = 0
    try:
        while at < len(encoded):
            step, at = read(encoded, at)
            if step == 1:
                (column, at), position = read(encoded, at), 0
            else:
                position += step - 2
                yield column, position
    except (IndexError, ValueError):
        return


def _low_varint(data: bytes, at: int) -> tuple[int, int]:
    """Read an FTS3 or FTS4 varint, which has its low bits first, and return it with where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def _entries_hash(entries: Iterable[Entry]) -> int:
    """Hash all the entries without holding them, since terms that share a prefix are far longer than their leaf."""
    return hash(tuple(map(hash, entries)))


# 3. Rebuilding texts


def _rebuild(index: Index, live: Container[int]) -> Iterator[IndexedText | IndexedTerms]:
    """Yield the texts and terms of an index's rows, except live texts.

    `live` has the `_fingerprint` of each text that a table still has.
    """
    shares = index.size // _SHARE + 1
    for share in range(shares):
        by_row: dict[int, bytearray] = defaultdict(bytearray)
        spelled = 0
        for segment, entries in enumerate(index.segments()):
            for term, rowid, encoded, deleted in entries:
                if rowid % shares == share:
                    if len(term) > _LONG_TERM and (spelled := spelled + len(term) * (len(encoded) or 1)) > _MOST_LONG:
                        raise Unreadable("It has a full-text index with too many long terms to rebuild.")
                    by_row[rowid] += _PACKED.pack(segment, len(term), len(encoded), deleted) + term + encoded
        for rowid, packed in by_row.items():
            yield from _row(index, f"{index.label}, row {rowid}", bytes(packed), live)


def _fingerprint(text: str, trigrams: bool) -> int:
    return hash(as_indexed(text, trigrams))


def _row(index: Index, where: str, packed: bytes, live: Container[int]) -> Iterator[IndexedText | IndexedTerms]:
    layouts: dict[int, Layout] = defaultdict(dict)
    marked, at = set(), 0
    while at < len(packed):
        segment, term_size, size, deleted = _PACKED.unpack_from(packed, at)
        start = at + _PACKED.size + term_size
        term, at = packed[start - term_size : start].decode(errors="replace"), start + size
        if deleted:
            marked.add(term)
        for place in _positions(packed[start:at], index.version):
            layouts[segment][place] = term
    for text in {text for layout in _versions(list(layouts.values())) for text in _texts(layout, index.trigrams)}:
        # A live row is searched as it is written, so that one which differs only in case is not taken for a needle.
        if _fingerprint(text, index.trigrams) not in live:
            yield IndexedText(index.form, where, utf8(as_indexed(text, index.trigrams)), index.trigrams)
    if marked.difference(*(layout.values() for layout in layouts.values())):
        terms = map(folded, marked) if index.trigrams else words(" ".join(marked))
        yield IndexedTerms(f"{index.form}, terms of a deleted row", where, frozenset(terms), index.trigrams)


def _versions(layouts: list[Layout]) -> list[Layout]:
    """Merge the layouts of one row that agree into the versions of its text.

    An unfinished merge splits a text over segments, and an update puts another under the same rowid.
    """
    merged: list[Layout] = []
    for layout in layouts:
        fitting = [other for other in merged if all(other.get(place, term) == term for place, term in layout.items())]
        for other in fitting:
            other.update(layout)
        if not fitting:
            merged.append(dict(layout))
    return merged


def _texts(layout: Layout, trigrams: bool) -> Iterator[str]:
    """Yield a text for each column. One with gaps is given in parts, so that no match spans a gap."""
    parts: list[str] = []
    last = (-1, 0)
    for place in sorted(layout):
        step = place[1] - last[1] if place[0] == last[0] else None
        if step is None or step > (3 if trigrams else 1):
            parts += [_GAP, layout[place]]
        else:
            parts.append(layout[place][-step:] if trigrams else f" {layout[place]}")
        last = place
    yield from filter(None, "".join(parts).split(_GAP))
