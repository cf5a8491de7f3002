"""Putting the texts of a full-text index back together from its entries.

A delete adds markers to a new segment and leaves the old one, which has every term's position.
Once that one is overwritten, the markers still name every term.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from unghost.scan.formats.sqlite.postings import Entry, positions
from unghost.scan.model import IndexedTerms, IndexedText, Unreadable
from unghost.scan.spellings import as_indexed, folded, utf8, words

_SHARE = 12 << 20  # Bytes of index whose rows are held at once. A larger index is read several times.
_LONG_TERM = 64
_MOST_LONG = 64 << 20  # An index spells a term once, and rebuilding repeats it at each of its positions.
_PACKED = struct.Struct("IHI?")
_GAP = "\x00"

Layout = dict[tuple[int, int], str]  # The term at each column and position.


class Index(NamedTuple):
    form: str
    label: str
    version: int
    trigrams: bool
    size: int
    segments: Callable[[], Iterable[Iterable[Entry]]]


def fingerprint(text: str, trigrams: bool) -> int:
    return hash(as_indexed(text, trigrams))


def rebuild(index: Index, live: Container[int]) -> Iterator[IndexedText | IndexedTerms]:
    """`live` has the `fingerprint` of each text that a table still has."""
    shares = index.size // _SHARE + 1
    for share in range(shares):
        rows: dict[int, bytearray] = defaultdict(bytearray)
        spelled = 0
        for segment, entries in enumerate(index.segments()):
            for term, rowid, encoded, deleted in entries:
                if rowid % shares == share:
                    if len(term) > _LONG_TERM and (spelled := spelled + len(term) * (len(encoded) or 1)) > _MOST_LONG:
                        raise Unreadable("It has a full-text index with too many long terms to rebuild.")
                    rows[rowid] += _PACKED.pack(segment, len(term), len(encoded), deleted) + term + encoded
        for rowid, packed in rows.items():
            yield from _row(index, f"{index.label}, row {rowid}", bytes(packed), live)


def _row(index: Index, where: str, packed: bytes, live: Container[int]) -> Iterator[IndexedText | IndexedTerms]:
    layouts: dict[int, Layout] = defaultdict(dict)
    marked, at = set(), 0
    while at < len(packed):
        segment, term_size, size, deleted = _PACKED.unpack_from(packed, at)
        start = at + _PACKED.size + term_size
        term, at = packed[start - term_size : start].decode(errors="replace"), start + size
        if deleted:
            marked.add(term)
        for place in positions(packed[start:at], index.version):
            layouts[segment][place] = term
    for text in {text for layout in _versions(list(layouts.values())) for text in _texts(layout, index.trigrams)}:
        # A live row is searched as it is written, so that one which differs only in case is not taken for a needle.
        if fingerprint(text, index.trigrams) not in live:
            yield IndexedText(index.form, where, utf8(as_indexed(text, index.trigrams)), index.trigrams)
    if marked.difference(*(layout.values() for layout in layouts.values())):
        terms = map(folded, marked) if index.trigrams else words(" ".join(marked))
        yield IndexedTerms(f"{index.form}, terms of a deleted row", where, frozenset(terms), index.trigrams)


def _versions(layouts: list[Layout]) -> list[Layout]:
    """An unfinished merge splits a text over segments, and an update puts another under the same rowid."""
    merged: list[Layout] = []
    for layout in layouts:
        fitting = [other for other in merged if all(other.get(place, term) == term for place, term in layout.items())]
        for other in fitting:
            other.update(layout)
        if not fitting:
            merged.append(dict(layout))
    return merged


def _texts(layout: Layout, trigrams: bool) -> Iterator[str]:
    """A text for each column. One with gaps is given in parts, so that no match spans a gap."""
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
