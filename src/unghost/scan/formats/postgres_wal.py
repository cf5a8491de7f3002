"""PostgreSQL's WAL segments: current, recycled or archived."""

import gzip
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

from unghost.scan.formats.postgres_records import Page, Records, compressed_images, page
from unghost.scan.formats.postgres_values import PAGE, WINDOW, Values, batched
from unghost.scan.model import Piece, Unreadable

_FORM = "PostgreSQL WAL"
_NAME = re.compile(r"[0-9A-F]{24}(-[0-9a-f]+)?(\.(gz|zstd?|lz4|bz2|xz|lzo|br|gpg|partial))*")
_ZEROS = bytes(PAGE)


def _is_segment(head: bytes) -> bool:
    if len(head) < 40:
        return False
    magic, flags, size, page_size = struct.unpack_from("<HH28xII", head)
    return bool(magic >> 9 == 0xD0 >> 1 and flags & 2 and size.bit_count() == 1 and page_size == PAGE)


def recognises(path: Path, head: bytes) -> bool:
    return _is_segment(head) or bool(_NAME.fullmatch(path.name))


def _pages(path: Path) -> Iterator[Page]:
    """A page that was never written has no body."""
    try:
        with gzip.open(path) if ".gz" in path.suffixes else path.open("rb") as file:
            data = file.read(PAGE)
            if any(data) and not _is_segment(data):
                raise Unreadable("It is named like PostgreSQL WAL, but is compressed, encrypted or of another layout.")
            while data:
                yield Page(0, 0, 0, b"") if data == _ZEROS else page(data)
                data = file.read(PAGE)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise Unreadable("It is PostgreSQL WAL in a damaged gzip file.") from None


def _windows(pages: Iterator[Page]) -> Iterator[tuple[list[Page], bytes, int]]:
    """Some pages; their bodies, followed by enough to complete any tuple; and where their own bytes end."""
    groups = iter(lambda: list(islice(pages, WINDOW // PAGE)), [])
    for group, following in pairwise(chain(groups, [[]])):
        own = b"".join(each.body for each in group)
        yield group, own + b"".join(each.body for each in following[:2]), len(own)


def _segment_at(address: int, beside: Path) -> Path | None:
    """Recycling renames a segment, so only its first page says where it belongs. Most often it is the next by name."""
    others = sorted(
        (other for other in beside.parent.iterdir() if _NAME.fullmatch(other.name)),
        key=lambda other: (other.name <= beside.name, other.name),
    )
    for other in others:
        with suppress(OSError, Unreadable, StopIteration):
            if next(_pages(other)).address == address:
                return other
    return None


def _pages_after(last: Page, path: Path) -> Iterator[Page]:
    """The log from where this file ends, as far as it is in the same folder."""
    while last.body and (following := _segment_at(last.address + PAGE, path)):
        address, path = last.address, following
        with suppress(OSError, Unreadable):  # That file's own scan says so.
            for last in _pages(following):
                yield last
        if last.address <= address:
            return


def _images(records: Iterable[bytes], magic: int, values: Values, where: str) -> Iterator[Piece]:
    for piece in batched(f"{_FORM}, compressed page image", where, compressed_images(records, magic)):
        yield piece
        yield from values.feed(piece.data, len(piece.data), where)


def _carry_on(tail: bytes, pages: Iterator[Page], records: Records, values: Values, magic: int) -> Iterator[Piece]:
    """Finish the record and the values that this segment began. The rest of the next is left to its own scan."""
    where = "across the end of the segment"
    first = list(islice(pages, WINDOW // PAGE))
    rest = b"".join(each.body for each in first)[: first[0].continued if first else 0]
    yield Piece(_FORM, where, tail + rest)
    yield from values.feed(tail + rest, len(tail), where)
    yield from _images(chain.from_iterable(map(records.complete, [*first, None])), magic, values, where)
    for group, data, end in _windows(chain(first, pages)) if values.unfinished else ():
        before = values.waiting_chunks()
        yield from values.extend(data, end, where)
        for image in compressed_images(chain.from_iterable(map(records.feed, group)), magic):
            yield from values.extend(image, len(image), where)
        if not values.unfinished or values.waiting_chunks() == before:
            return


def decode(path: Path) -> Iterator[Piece]:
    values, records = Values(_FORM), Records()
    magic, tail, last = 0, b"", Page(0, 0, 0, b"")
    for number, (group, data, end) in enumerate(_windows(_pages(path))):
        where = f"the megabyte from byte {number * WINDOW:,}"
        magic, last = magic or max(each.magic for each in group), group[-1]
        yield Piece(_FORM, where, data)
        yield from values.feed(data, end, where)
        yield from _images(chain.from_iterable(map(records.feed, group)), magic, values, where)
        tail = data[-2 * PAGE :] if last.body else b""
    yield from _carry_on(tail, _pages_after(last, path), records, values, magic)
    yield from values.finish()
