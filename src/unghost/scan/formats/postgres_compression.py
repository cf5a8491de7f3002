"""PostgreSQL's two compressions, decoded as far as they go.

What a delete leaves is often cut short or partly overwritten, and a library returns nothing for that.
"""

from collections.abc import Iterator

_LONGEST_GROUP = 25  # In pglz: a control byte, and the eight items that it describes.


def _repeat(out: bytearray, distance: int, length: int) -> None:
    start = len(out) - distance
    out += out[start : start + length] if length <= distance else (out[start:] * (length // distance + 1))[:length]


def pglz(data: bytes, size: int) -> bytes:
    """About `size` bytes at most."""
    return _pglz(data, size, 0, None)


def pglz_without_start(data: bytes, size: int) -> Iterator[bytes]:
    """Any of the first bytes may begin a group, so each is tried until it falls into step with an earlier try.

    What refers to the lost start becomes zeros.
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


def _extended(data: bytes, at: int, length: int) -> tuple[int, int]:
    more = length == 15
    while more and at < len(data):
        length += data[at]
        more = data[at] == 255
        at += 1
    return at, length


def lz4(data: bytes, size: int) -> bytes:
    """An LZ4 block, about `size` bytes at most."""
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
