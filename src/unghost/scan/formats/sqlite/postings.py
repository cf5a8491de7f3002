"""The leaves of FTS3, FTS4 and FTS5 segments, as SQLite's fts3.c and fts5_index.c lay them out.

A malformed leaf raises `ValueError` or `IndexError`, after the entries that came before the fault.
"""

from collections.abc import Iterable, Iterator

from unghost.scan.formats.sqlite.rows import varint

# A term, a rowid, its encoded positions there, and whether it marks the row's earlier entries as deleted.
Entry = tuple[bytes, int, bytes, bool]
_ROWIDS = (1 << 64) - 1


def mark(entries: Iterable[Entry]) -> int:
    """A hash of them all, without holding them: terms that share a prefix are far longer than their leaf."""
    return hash(tuple(map(hash, entries)))


def low_varint(data: bytes, at: int) -> tuple[int, int]:
    """FTS3 and FTS4 write the low bits first."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def positions(encoded: bytes, version: int) -> Iterator[tuple[int, int]]:
    """Each column and position. A list that was cut short gives what it has."""
    read = varint if version == 5 else low_varint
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


def fts3(leaf: bytes, at: int = 0, descending: bool = False) -> Iterator[Entry]:
    """The leaf's height, which is zero, serves as the first term's shared prefix."""
    term = b""
    while at < len(leaf):
        shared, at = low_varint(leaf, at)
        size, at = low_varint(leaf, at)
        previous, term = term, term[:shared] + leaf[at : at + size]
        length, at = low_varint(leaf, at + size)
        end, rowid = at + length, None
        if shared > len(previous) or term <= previous or length < 2 or leaf[end - 1]:
            raise ValueError
        while at < end:
            step, at = low_varint(leaf, at)
            rowid = step if rowid is None else (rowid + (-step if descending else step)) & _ROWIDS
            stop = leaf.index(0, at, end)
            yield term, rowid, leaf[at:stop], stop == at
            at = stop + 1


def fts5(leaves: Iterable[bytes]) -> Iterator[Entry]:
    """Leaves that follow one another in a segment. A term's rows, and a row's positions, run on over them."""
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
