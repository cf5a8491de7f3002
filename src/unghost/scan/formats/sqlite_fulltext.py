"""The full-text indexes of a database, with the entries that SQLite no longer shows."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

from unghost.scan.formats.sqlite import carving, postings
from unghost.scan.formats.sqlite.postings import Entry
from unghost.scan.formats.sqlite.rebuilding import Index, fingerprint, rebuild
from unghost.scan.formats.sqlite.rows import rows
from unghost.scan.formats.sqlite_pages import Database, Lookup, Pages
from unghost.scan.model import IndexedTerms, IndexedText, Unreadable

_MODULE = re.compile(r"\busing\s+\W?fts([345])\b(.*)", re.DOTALL)
_TOKENIZER = re.compile(r"\btokenize\b\W+(\w+)")
_NO_POSITIONS = re.compile(r"\bdetail\s*=\W*(?:none|col)")
_KNOWN = ("unicode61", "ascii", "simple", "trigram")
_LEAF_BITS = 31  # An FTS5 rowid holds a segment, then six bits that are zero for a leaf, then the leaf's number.


class _Table(NamedTuple):
    name: str
    version: int
    options: str
    tokenizer: str
    roots: dict[str, int]  # Of the tables behind it, by the end of their names.


def of_database(database: Database, lookup: Lookup) -> Iterator[IndexedText | IndexedTerms]:
    tables = _tables(lookup)
    readable = [table for table in tables if not _NO_POSITIONS.search(table.options)]
    live, owned = _live(lookup, tables), set[int]()
    for table in readable:
        yield from rebuild(_index(lookup, table, owned), live)
    for index in carving.indexes(database, owned, fts3=any(table.version < 5 for table in tables)):
        yield from rebuild(index, live)
    if readable != tables or any(table.tokenizer not in _KNOWN for table in tables):
        raise Unreadable("It has a full-text index that stems its words or keeps no positions.")


def of_log(pages: Pages, lookup: Lookup | None) -> Iterator[IndexedText | IndexedTerms]:
    live, fts3 = set[int](), True
    if lookup:
        with suppress(Unreadable, IndexError):  # That is reported for the database. Without it, more is searched.
            tables = _tables(lookup)
            live, fts3 = _live(lookup, tables), any(table.version < 5 for table in tables)
    for index in carving.indexes(pages, (), fts3=fts3):
        yield from rebuild(index, live)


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
        fingerprint(text, table.tokenizer == "trigram")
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
        yield postings.fts5(leaf for _, (_, leaf) in run)


def _fts3_segments(
    lookup: Lookup, directory: int, blocks: int, options: str, owned: set[int]
) -> Iterator[Iterable[Entry]]:
    descending = bool(re.search(r"\border\s*=\W*desc", options))
    prefixes = re.search(r"\bprefix\s*=\W*(\d[\d, ]*)", options)
    kinds = 1 + len(re.findall(r"\d+", prefixes[1] if prefixes else ""))

    def entries(leaf: object, wanted: bool) -> Iterable[Entry]:
        if not isinstance(leaf, bytes) or leaf[:1] != b"\0":
            return ()
        owned.add(postings.mark(postings.fts3(leaf)))
        return postings.fts3(leaf, 0, descending) if wanted else ()

    spans = []
    for _, (level, _, first, last, _, top) in rows(lookup, directory):
        wanted = int(level) // 1024 % kinds == 0  # The other levels index prefixes of the same terms.
        spans.append((range(int(first), int(last) + 1), wanted))
        yield entries(top, wanted)
    by_span = groupby(rows(lookup, blocks), lambda row: next((span for span in spans if row[0] in span[0]), None))
    for span, run in by_span:
        yield chain.from_iterable(entries(row[1], not span or span[1]) for _, row in run)
