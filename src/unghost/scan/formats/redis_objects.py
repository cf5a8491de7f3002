"""Walking Redis's serialised objects, as an RDB file and a DUMP payload hold them.

Only what the raw bytes hide comes out. An unknown type stops the walk, since nothing says where it ends.
"""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO

from unghost.scan.formats import redis_encodings as encodings
from unghost.scan.formats.redis_encodings import Damaged
from unghost.scan.model import Unreadable

COMPRESSED, INTEGER = "Redis LZF", "Redis integer"

Found = Iterator[tuple[str, bytes]]  # A form, and what was hidden in it.
Integers = Callable[[bytes], Iterator[int]]

_LZF = 0xC3
_INTEGER_WIDTHS = {0xC0: 1, 0xC1: 2, 0xC2: 4}
_BLOBS: dict[int, Integers | None] = {
    0: None,  # A string.
    9: None,  # A zipmap, which holds only text.
    11: encodings.intset_integers,
    **dict.fromkeys((10, 12, 13), encodings.ziplist_integers),
    **dict.fromkeys((16, 17, 20, 23), encodings.listpack_integers),
}
_STREAM_VERSIONS = {15: 1, 19: 2, 21: 3, 26: 4, 27: 5}


class CutShort(Unreadable):
    def __init__(self) -> None:
        super().__init__("The Redis file is cut short.")


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def take(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise CutShort
        return data

    def skip(self, count: int) -> None:
        if count >= 1 << 40:
            raise Damaged
        self._file.seek(count, io.SEEK_CUR)

    def byte(self) -> int:
        return self.take(1)[0]

    def length(self, head: int | None = None) -> int:
        head = self.byte() if head is None else head
        if head < 0x40:
            return head
        if head < 0x80:
            return (head & 0x3F) << 8 | self.byte()
        if head > 0x81:
            raise Damaged
        return int.from_bytes(self.take(4 if head == 0x80 else 8), "big")

    def lengths(self, count: int) -> None:
        for _ in range(count):
            self.length()

    def string(self, integers: Integers | None = None) -> Found:
        """`integers` reads the container that the string holds, if it holds one."""
        head = self.byte()
        if head in _INTEGER_WIDTHS:
            yield INTEGER, b"%d" % encodings.signed(self.take(_INTEGER_WIDTHS[head]))
            return
        if head == _LZF:
            size, expanded = _bounded(self.length()), _bounded(self.length())
            packed = self._file.read(size)
            yield COMPRESSED, (data := encodings.lzf(packed))
            if len(data) != expanded:
                raise CutShort if len(packed) < size else Damaged
        elif integers:
            data = self.take(_bounded(self.length(head)))
        else:
            self.skip(self.length(head))
        if integers:
            yield from ((INTEGER, b"%d" % integer) for integer in integers(data))

    def value(self, kind: int) -> Found:
        if kind in (24, 25):
            self.skip(8)  # A hash's earliest field expiry.
            kind -= 2
        if kind in _BLOBS:
            yield from self.string(_BLOBS[kind])
        elif kind in _STREAM_VERSIONS:
            yield from self._stream(_STREAM_VERSIONS[kind])
        elif kind == 7:
            self.length()  # The module's id.
            yield from self.module_fields()
        elif kind in (1, 2, 3, 4, 5, 14, 18, 22):
            for _ in range(self.length()):
                yield from self._element(kind)
        else:
            raise Unreadable(f"The Redis file has an entry of type {kind}, which this version cannot read.")

    def module_fields(self) -> Found:
        while code := self.length():
            if code in (1, 2):
                yield INTEGER, b"%d" % self.length()
            elif code in (3, 4):
                self.skip(4 if code == 3 else 8)
            elif code == 5:
                yield from self.string()
            else:
                raise Damaged

    def _element(self, kind: int) -> Found:
        if kind == 14:  # A list's node.
            yield from self.string(encodings.ziplist_integers)
        elif kind == 18:  # The same from Redis 7 on: either one big element or a listpack.
            yield from self.string(None if self.length() == 1 else encodings.listpack_integers)
        elif kind in (4, 22):  # A hash's field and value, perhaps after an expiry.
            self.lengths(1 if kind == 22 else 0)
            yield from self.string()
            yield from self.string()
        else:
            yield from self.string()
            if kind == 5:  # A sorted set's score.
                self.skip(8)
            elif kind == 3 and (size := self.byte()) < 253:  # The same as text. Higher sizes stand for NaN and so on.
                self.skip(size)

    def _stream(self, version: int) -> Found:
        for _ in range(self.length()):
            yield from self.string()
            yield from self.string(encodings.listpack_integers)
        self.lengths(3 if version == 1 else 8)  # Counts and ids.
        for _ in range(self.length()):
            yield from self._group(version)
        if version >= 4:
            yield from self._producers()

    def _group(self, version: int) -> Found:
        yield from self.string()
        self.lengths(2 if version == 1 else 3)
        for _ in range(self.length()):  # Pending entries: id, time and count.
            self.skip(24)
            self.length()
        for _ in range(self.length()):  # Consumers: name, times and pending ids.
            yield from self.string()
            self.skip(8 if version < 3 else 16)
            self.skip(16 * self.length())
        if version >= 5:
            self.skip(16 * self.length())  # Ids that were handed back.

    def _producers(self) -> Found:
        """A stream's idempotency ids, between its settings and its counters for them."""
        self.lengths(2)
        for _ in range(self.length()):
            yield from self.string()
            for _ in range(self.length()):
                yield from self.string()
                self.lengths(2)
        self.lengths(2)


def _bounded(size: int) -> int:
    if size > encodings.MAX_EXPANDED:
        raise Unreadable(f"The Redis file has an encoded value of over {encodings.MAX_EXPANDED >> 20} MiB.")
    return size
