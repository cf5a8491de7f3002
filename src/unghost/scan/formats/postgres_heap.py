"""PostgreSQL's tables, indexes, TOAST tables and statistics, and the files that it spills tuples to."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unghost.scan.formats.postgres_values import PAGE, WINDOW, Values
from unghost.scan.model import Piece, Unreadable

_RELATION = re.compile(r"(t\d+_)?\d+(\.\d+)?")
_SPILLED = re.compile(r"pgsql_tmp\d+\.\d+|xid-\d+-lsn-.*\.spill")
_LAYOUT = 4  # The version of the page layout since PostgreSQL 8.3.


def _page_size(head: bytes, order: str = "<") -> int | None:
    if len(head) < 24:
        return None
    flags, lower, upper, special, word = struct.unpack_from(f"{order}5H", head, 10)
    size: int = word & 0xFF00
    valid = word & 0xFF == _LAYOUT and size.bit_count() == 1 and flags < 8 and 24 <= lower <= upper <= special <= size
    return size if valid else None


def recognises(path: Path, head: bytes) -> bool:
    if _page_size(head) or _page_size(head, ">") or _SPILLED.fullmatch(path.name):
        return True
    # A first page is zeros until it is flushed, which later ones may already be.
    return bool(_RELATION.fullmatch(path.name)) and path.parent.name.isdigit() and len(head) >= 24 and not any(head)


def _windows(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        at = 0
        while data := file.read(WINDOW + PAGE):
            if not at and _page_size(data) != PAGE and (_page_size(data) or _page_size(data, ">")):
                raise Unreadable("It is from a PostgreSQL that is big-endian, or whose pages are not 8 KB.")
            yield at, data
            at = file.seek(at + WINDOW)


def _other_segments(path: Path) -> list[Path]:
    """List the other files of the same table.

    A table is split into files of 1 GB, and a value's chunks can be in any of them.
    """
    if not _RELATION.fullmatch(path.name):
        return []
    segments = [path.with_name(path.stem)]
    while (following := path.with_name(f"{path.stem}.{len(segments)}")).exists():
        segments.append(following)
    return [segment for segment in segments if segment != path]


def decode(path: Path) -> Iterator[Piece]:
    values = Values("PostgreSQL pages")
    for at, data in _windows(path):
        yield from values.feed(data, WINDOW, f"the megabyte from byte {at:,}")
    for segment in _other_segments(path) if values.unfinished else ():
        with suppress(FileNotFoundError):
            for _, data in _windows(segment):
                yield from values.extend(data, WINDOW, "chunks shared with another file of the table")
    yield from values.finish()
