"""The pages and records of PostgreSQL's WAL, and the compressed page images in them."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unghost import extras
from unghost.errors import MissingExtra
from unghost.scan.formats.postgres_compression import lz4, pglz
from unghost.scan.formats.postgres_values import PAGE
from unghost.scan.model import Unreadable

_HEADER = 24  # Of a record, and of a page other than a segment's first.
_LONGEST = 40 * PAGE  # A record has at most 33 page images, and they come before its other data.
_VERSION_15 = 0xD110  # Its magic number. It changed the flags of a page image.


class Page(NamedTuple):
    magic: int
    address: int
    continued: int  # How many bytes of an earlier page's record are still to come.
    body: bytes


def page(data: bytes) -> Page:
    magic, flags, _, address, continued = struct.unpack_from("<HHIQI", data.ljust(_HEADER, b"\0"))
    return Page(magic, address, continued if flags & 1 else 0, data[40 if flags & 2 else _HEADER :])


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
            if len(self._record) < _LONGEST:
                self._record += page.body[: self._lacking]
            self._lacking = max(0, self._lacking - len(page.body))
            if self._lacking:
                return
        if self._record:
            yield self._record
        self._record, self._lacking = b"", 0


def _layout(record: bytes, magic: int) -> tuple[int, list[tuple[int, str | None]]]:
    """Where the blocks' data starts, and each part's length and compression."""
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


def compressed_images(records: Iterable[bytes], magic: int) -> Iterator[bytes]:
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
