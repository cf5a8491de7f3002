"""PostgreSQL's WAL segments, current, recycled or archived: their pages, records and compressed page images."""

import gzip
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from unghost import extras
from unghost.errors import MissingExtra
from unghost.scan.formats.postgres_values import PAGE, WINDOW, Values, batched, lz4, pglz
from unghost.scan.model import Piece, Unreadable

_FORM = "PostgreSQL WAL"
_NAME = re.compile(r"[0-9A-F]{24}(-[0-9a-f]+)?(\.(gz|zstd?|lz4|bz2|xz|lzo|br|gpg|partial))*")
_ZEROS = bytes(PAGE)

_HEADER = 24  # Of a record, and of a page other than a segment's first.
_LONGEST_RECORD = 40 * PAGE  # A record has at most 33 page images, and they come before its other data.
_VERSION_15 = 0xD110  # Its magic number. It changed the flags of a page image.


class Page(NamedTuple):
    magic: int
    address: int
    continued: int  # How many bytes of an earlier page's record are still to come.
    body: bytes


class Records:
    """Joins records across pages. Each page says where its first one starts, so a recycled segment, whose pages
    are of several ages, is read to its end. A record that is cut short is returned as far as it goes."""

    def __init__(self) -> None:
        self._record = b""
        self._lacking = 0

    def feed(self, page: Page) -> Iterator[bytes]:
        yield from self.complete(page)
        at = page.continued
        while (at := at + -at % 8) + 4 <= len(page.body):
            length = int.from_bytes(page.body[at : at + 4], "little")
            if length < _HEADER:
                return
            record = page.body[at : at + length]
            if len(record) < length:
                self._record, self._lacking = record, length - len(record)
                return
            yield record
            at += length

    def complete(self, page: Page | None) -> Iterator[bytes]:
        """Take from this page only the rest of an earlier one's record."""
        if page and self._lacking and page.continued == self._lacking:
            if len(self._record) < _LONGEST_RECORD:
                self._record += page.body[: self._lacking]
            self._lacking = max(0, self._lacking - len(page.body))
            if self._lacking:
                return
        if self._record:
            yield self._record
        self._record, self._lacking = b"", 0


def recognises(path: Path, head: bytes) -> bool:
    return _is_segment(head) or bool(_NAME.fullmatch(path.name))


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
        for image in _compressed_images(chain.from_iterable(map(records.feed, group)), magic):
            yield from values.extend(image, len(image), where)
        if not values.unfinished or values.waiting_chunks() == before:
            return


def _images(records: Iterable[bytes], magic: int, values: Values, where: str) -> Iterator[Piece]:
    for piece in batched(f"{_FORM}, compressed page image", where, _compressed_images(records, magic)):
        yield piece
        yield from values.feed(piece.data, len(piece.data), where)


def _is_segment(head: bytes) -> bool:
    if len(head) < 40:
        return False
    magic, flags, size, page_size = struct.unpack_from("<HH28xII", head)
    return bool(magic >> 9 == 0xD0 >> 1 and flags & 2 and size.bit_count() == 1 and page_size == PAGE)


def _pages(path: Path) -> Iterator[Page]:
    """Yield a segment's pages. One that was never written has no body."""
    try:
        with gzip.open(path) if ".gz" in path.suffixes else path.open("rb") as file:
            data = file.read(PAGE)
            if any(data) and not _is_segment(data):
                raise Unreadable("It is named like PostgreSQL WAL, but is compressed, encrypted or of another layout.")
            while data:
                yield Page(0, 0, 0, b"") if data == _ZEROS else _parse_page(data)
                data = file.read(PAGE)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise Unreadable("It is PostgreSQL WAL in a damaged gzip file.") from None


def _parse_page(data: bytes) -> Page:
    magic, flags, _, address, continued = struct.unpack_from("<HHIQI", data.ljust(_HEADER, b"\0"))
    return Page(magic, address, continued if flags & 1 else 0, data[40 if flags & 2 else _HEADER :])


def _windows(pages: Iterator[Page]) -> Iterator[tuple[list[Page], bytes, int]]:
    """Yield the pages in groups, each with its bytes and where its own bytes end.

    The bytes are the pages' bodies, followed by enough to complete any tuple.
    """
    groups = iter(lambda: list(islice(pages, WINDOW // PAGE)), [])
    for group, following in pairwise(chain(groups, [[]])):
        own = b"".join(each.body for each in group)
        yield group, own + b"".join(each.body for each in following[:2]), len(own)


def _pages_after(last: Page, path: Path) -> Iterator[Page]:
    """Yield the log's pages from where this file ends, as far as they are in the same folder."""
    while last.body and (following := _segment_at(last.address + PAGE, path)):
        address, path = last.address, following
        with suppress(OSError, Unreadable):  # That file's own scan says so.
            for last in _pages(following):
                yield last
        if last.address <= address:
            return


def _segment_at(address: int, beside: Path) -> Path | None:
    """Find the segment in the same folder that starts at this address.

    Recycling renames a segment, so only its first page says where it belongs. Most often it is the next by name.
    """
    others = sorted(
        (other for other in beside.parent.iterdir() if _NAME.fullmatch(other.name)),
        key=lambda other: (other.name <= beside.name, other.name),
    )
    for other in others:
        with suppress(OSError, Unreadable, StopIteration):
            if next(_pages(other)).address == address:
                return other
    return None


def _compressed_images(records: Iterable[bytes], magic: int) -> Iterator[bytes]:
    for record in records:
        try:
            at, parts = _layout(record, magic)
        except (IndexError, struct.error):
            continue  # No record: stale bytes after the end of the log.
        for size, method in parts:
            if method:
                data = record[at : at + size]
                yield _zstd(data) if method == "zstd" else (pglz if method == "pglz" else lz4)(data, PAGE)
            at += size


def _layout(record: bytes, magic: int) -> tuple[int, list[tuple[int, str | None]]]:
    """Return where a record's block data starts, and each part's length and compression."""
    total = int.from_bytes(record[:4], "little")
    methods = {4: "pglz", 8: "lz4", 16: "zstd"} if magic >= _VERSION_15 else {2: "pglz"}
    at, data = _HEADER, 0
    parts: list[tuple[int, str | None]] = []
    while at + data < total:
        kind = record[at]
        if kind >= 254:  # The length of the main data, which is the last header.
            return at + (2 if kind == 255 else 5), parts
        if kind >= 252:  # A replication origin, or a top-level transaction.
            at += 3 if kind == 253 else 5
            continue
        if kind > 32:
            return at, []
        flags, length = struct.unpack_from("<BH", record, at + 1)
        at += 4
        if flags & 0x10:
            size, _, info = struct.unpack_from("<HHB", record, at)
            method = methods.get(info & sum(methods))
            at += 7 if method and info & 1 else 5
            parts.append((size, method))
            data += size
        parts.append((length, None))
        data += length
        at += 4 if flags & 0x80 else 16
    return at, parts


def _zstd(data: bytes) -> bytes:
    if not data.startswith(b"\x28\xb5\x2f\xfd"):
        return b""
    try:
        zstandard = extras.require("zstandard", "scan")
    except MissingExtra:
        raise Unreadable("It is PostgreSQL WAL compressed with zstd, which needs the extra 'scan'.") from None
    try:
        return bytes(zstandard.ZstdDecompressor().stream_reader(data).read(PAGE))
    except zstandard.ZstdError:
        return b""  # Partly overwritten, in a recycled segment.
