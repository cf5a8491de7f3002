"""Compressed values and TOAST chunks, in any bytes that PostgreSQL wrote.

They are found by their own headers, not through a catalog or a page's line pointers. So it makes no difference
whether a tuple is live, dead, left in free space, in an index or in the WAL. A false find only adds noise.

PostgreSQL's two compressions, pglz and LZ4, are decoded here as far as they go. What a delete leaves is often cut
short or partly overwritten, and a library returns nothing for that.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from unghost.scan.model import Piece, Unreadable

PAGE = 8192
WINDOW = 128 * PAGE
LIMIT = 32 << 20  # For one value, and for all the chunks that wait for the rest of theirs.

_CHUNK = 1996
_SIZE_BITS = (1 << 30) - 1
# A tuple of three columns without nulls, in a page or a WAL record: value id, sequence number, length.
_CHUNK_HEADER = re.compile(rb"\x03[\x00\x20](?=..\x18\x00.{6}[\x00-\x0f]\x00.[\x00-\x1f]\x00\x00)", re.DOTALL)

_LONGEST_GROUP = 25  # In pglz: a control byte, and the eight items that it describes.


class Values:
    """A decoder of one file's bytes, window by window, which joins TOAST chunks across the windows."""

    def __init__(self, form: str) -> None:
        self._form = form
        self._waiting: dict[int, dict[int, bytes]] = {}
        self._over_limit = False

    @property
    def unfinished(self) -> bool:
        return bool(self._waiting)

    def feed(self, data: bytes, end: int, where: str) -> Iterator[Piece]:
        """Decode what starts before `end`. The bytes after it only complete that."""
        yield from batched(f"{self._form}, compressed", where, _compressed_values(data, end))
        yield from self._toast(where, self._add(_chunks(data, end)))

    def extend(self, data: bytes, end: int, where: str) -> Iterator[Piece]:
        """Take from another file only the chunks that waiting values lack."""
        found = _chunks(data, end)
        lacking = (chunk for chunk in found if chunk[0] in self._waiting and chunk[1] not in self._waiting[chunk[0]])
        yield from self._toast(where, self._add(lacking))

    def waiting_chunks(self) -> int:
        return sum(map(len, self._waiting.values()))

    def finish(self) -> Iterator[Piece]:
        rest = (data for chunks in self._waiting.values() for data in self._decode(chunks))
        yield from self._toast("what is left of a value's chunks", rest)
        if self._over_limit:
            raise Unreadable(f"It holds PostgreSQL TOAST data that needs over {LIMIT >> 20} MB to put together.")

    def _toast(self, where: str, values: Iterable[bytes]) -> Iterator[Piece]:
        return batched(f"{self._form}, TOAST", where, values)

    def _add(self, found: Iterable[tuple[int, int, bytes]]) -> Iterator[bytes]:
        touched = set()
        for value, number, data in found:
            chunks = self._waiting.setdefault(value, {})
            if chunks.get(number, data) != data:  # One of the two is a stale copy, partly overwritten.
                yield from self._decode(chunks)
            chunks[number] = data
            touched.add(value)
        for value in touched:
            if _whole(self._waiting[value]):
                yield from self._decode(self._waiting.pop(value))
        excess = self.waiting_chunks() - LIMIT // _CHUNK
        while excess > 0:
            self._over_limit = True
            oldest = self._waiting.pop(next(iter(self._waiting)))
            excess -= len(oldest)
            yield from self._decode(oldest)

    def _decode(self, chunks: dict[int, bytes]) -> Iterator[bytes]:
        """Yield each run of a value's chunks, as it is and decompressed.

        Only the pointer to a value says whether it is compressed, and that is in another file.
        """
        for first, data in _runs(chunks):
            yield data
            info = int.from_bytes(data[:4], "little")
            size = info & _SIZE_BITS
            if first:
                yield from _pglz_without_start(data, min(len(data) * 128, LIMIT))
            elif _plausible(len(data) - 4, info) or (not _whole(chunks) and info >> 30 < len(_METHODS)):
                value = _decompress(data[4:], info)
                self._over_limit |= size > len(value) >= LIMIT
                yield value


def batched(form: str, where: str, values: Iterable[bytes]) -> Iterator[Piece]:
    """Join values into large pieces, since a few of those are searched faster than many small ones."""
    batch, size = [], 0
    for value in values:
        batch.append(value)
        size += len(value)
        if size >= WINDOW:
            yield Piece(form, where, b"\0".join(batch))
            batch, size = [], 0
    if size:
        yield Piece(form, where, b"\0".join(batch))


def _compressed_values(data: bytes, end: int) -> Iterator[bytes]:
    """Decompress the values that are stored inside a tuple and start before `end`."""
    octets = np.frombuffer(data, np.uint8)
    count = max(0, min(end, len(data) - 15))
    starts = np.flatnonzero((octets[:count] & 3 == 2) & (octets[2 : count + 2] | octets[3 : count + 3] == 0))
    if not len(starts):
        return
    words = np.ndarray(len(data) - 3, "<u4", data, strides=1)
    stored, info = (words[starts] >> 2).astype(np.int64) - 8, words[starts + 4]
    size = info & _SIZE_BITS
    likely = (stored > 4) & (stored < PAGE) & (info >> 30 < len(_METHODS)) & (stored < size) & (size <= stored * 256)
    # Both methods start with a literal, and neither would spell out a run of zeros.
    likely &= ((info >> 30 == 1) | (octets[starts + 8] & 1 == 0)) & (words[starts + 8] | words[starts + 12] != 0)
    for at, length, word in zip(starts[likely].tolist(), stored[likely].tolist(), info[likely].tolist(), strict=True):
        yield _decompress(data[at + 8 : at + 8 + length], word)


def _chunks(data: bytes, end: int) -> Iterator[tuple[int, int, bytes]]:
    for match in _CHUNK_HEADER.finditer(data):
        at = match.start()
        if at >= end:
            return
        value, number, header = struct.unpack_from("<III", data, at + 6)
        # One that is cut off by the end of a WAL segment would pass for its value's last.
        if not header & 3 and 0 < (length := (header >> 2) - 4) <= min(_CHUNK, len(data) - at - 18):
            yield value, number, data[at + 18 : at + 18 + length]


def _runs(chunks: dict[int, bytes]) -> Iterator[tuple[int, bytes]]:
    for first in chunks:
        if first - 1 not in chunks:
            last = first
            while last + 1 in chunks:
                last += 1
            yield first, b"".join(chunks[number] for number in range(first, last + 1))


def _whole(chunks: dict[int, bytes]) -> bool:
    last = max(chunks)
    return last == len(chunks) - 1 and len(chunks[last]) < _CHUNK


def _plausible(stored: int, info: int) -> bool:
    return info >> 30 < len(_METHODS) and stored < info & _SIZE_BITS <= stored * 256


def _decompress(data: bytes, info: int) -> bytes:
    method, size = _METHODS[info >> 30], min(info & _SIZE_BITS, LIMIT)
    # Most of a small cluster's compressed bytes define the system's views, alike in every database. Nothing
    # else is remembered, since it could be the very value that is being forgotten.
    if method is pglz and data.startswith(b"\0({QUERY") and size <= 128 << 10:
        return _view(data, size)
    return method(data, size)


def pglz(data: bytes, size: int) -> bytes:
    """Decompress pglz data, to about `size` bytes at most."""
    return _pglz(data, size, 0, None)


def _pglz_without_start(data: bytes, size: int) -> Iterator[bytes]:
    """Decompress pglz data whose start is lost.

    Any of the first bytes may begin a group, so each is tried until it falls into step with an earlier try. What refers
    to the lost start becomes zeros.
    """
    visited = bytearray(len(data))
    return (_pglz(data, size, at, visited) for at in range(_LONGEST_GROUP))


def _pglz(data: bytes, size: int, at: int, visited: bytearray | None) -> bytes:
    lost = 0 if visited is None else 4096
    out, end = bytearray(lost), len(data)
    while at < end and len(out) < size + lost:
        if visited is not None:
            if visited[at]:
                break
            visited[at] = True
        control = data[at]
        at += 1
        if not control:
            out += data[at : at + 8]
            at += 8
            continue
        for bit in (1, 2, 4, 8, 16, 32, 64, 128):
            if not control & bit:
                out += data[at : at + 1]
                at += 1
                continue
            if at + 2 > end:
                return bytes(out[lost:])
            length, distance = (data[at] & 15) + 3, (data[at] & 240) << 4 | data[at + 1]
            at += 2
            if length == 18 and at < end:
                length += data[at]
                at += 1
            if 0 < distance <= len(out):
                _repeat(out, distance, length)
            elif not lost:
                return bytes(out)
    return bytes(out[lost:])


def lz4(data: bytes, size: int) -> bytes:
    """Decompress an LZ4 block, to about `size` bytes at most."""
    out, at, end = bytearray(), 0, len(data)
    while at < end and len(out) < size:
        token = data[at]
        at, length = _extended(data, at + 1, token >> 4)
        out += data[at : at + length]
        at += length
        distance = int.from_bytes(data[at : at + 2], "little")
        if at + 2 > end or not 0 < distance <= len(out):
            break
        at, length = _extended(data, at + 2, token & 15)
        _repeat(out, distance, min(length + 4, size))
    return bytes(out)


def _extended(data: bytes, at: int, length: int) -> tuple[int, int]:
    more = length == 15
    while more and at < len(data):
        length += data[at]
        more = data[at] == 255
        at += 1
    return at, length


def _repeat(out: bytearray, distance: int, length: int) -> None:
    start = len(out) - distance
    out += out[start : start + length] if length <= distance else (out[start:] * (length // distance + 1))[:length]


_METHODS = (pglz, lz4)
_view = lru_cache(maxsize=256)(pglz)
