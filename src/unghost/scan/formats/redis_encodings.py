"""What hides a text inside Redis's files: LZF compression, and digits that are stored as a binary integer."""

from collections.abc import Iterator

from unghost.scan.model import Unreadable

MAX_EXPANDED = 32 << 20

_LISTPACK_INTEGERS = {0xF1: 2, 0xF2: 3, 0xF3: 4, 0xF4: 8}
_ZIPLIST_INTEGERS = {0xC0: 2, 0xD0: 4, 0xE0: 8, 0xF0: 3, 0xFE: 1}
_END = 0xFF


class Damaged(Unreadable):
    def __init__(self) -> None:
        super().__init__("The Redis file is damaged.")


def lzf(packed: bytes) -> bytes:
    """As much as there is, since a file that is still being written can end anywhere."""
    out, at, end = bytearray(), 0, len(packed)
    while at < end:
        control = packed[at]
        if control < 32:
            out += packed[at + 1 : at + control + 2]
            at += control + 2
            continue
        length = control >> 5
        at += 3 if length == 7 else 2
        if at > end:
            break
        length += 2 + (packed[at - 2] if length == 7 else 0)
        distance = ((control & 31) << 8) + packed[at - 1] + 1
        start = len(out) - distance
        if start < 0 or len(out) > MAX_EXPANDED:
            raise Damaged
        out += out[start : start + length] if length <= distance else (out[start:] * (length // distance + 1))[:length]
    return bytes(out)


def signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def intset_integers(data: bytes) -> Iterator[int]:
    width = signed(data[:4])
    if width not in (2, 4, 8):
        raise Damaged
    return (signed(data[at : at + width]) for at in range(8, len(data), width))


def listpack_integers(data: bytes) -> Iterator[int]:
    at = 6
    while (head := _byte(data, at)) != _END:
        size, integer = _listpack_entry(data, at, head)
        if integer is not None:
            yield integer
        # Each entry ends with its own size, in seven bits a byte. The odd limits are Redis's.
        at += size + 1 + sum(size >= limit for limit in (128, 16_383, 2_097_151, 268_435_455))


def ziplist_integers(data: bytes) -> Iterator[int]:
    """The listpack's predecessor, up to Redis 6."""
    at = 10
    while (previous := _byte(data, at)) != _END:
        at += 5 if previous == 0xFE else 1
        size, integer = _ziplist_entry(data, at, _byte(data, at))
        if integer is not None:
            yield integer
        at += size


def _listpack_entry(data: bytes, at: int, head: int) -> tuple[int, int | None]:
    if head < 0x80:
        return 1, head
    if head < 0xC0:
        return 1 + (head & 0x3F), None
    if head < 0xE0:
        return 2, ((head & 0x0F) << 8 | _byte(data, at + 1)) - ((head & 0x10) << 8)
    if head < 0xF0:
        return 2 + ((head & 0x0F) << 8 | _byte(data, at + 1)), None
    if head == 0xF0:
        return 5 + int.from_bytes(data[at + 1 : at + 5], "little"), None
    return _integer_entry(data, at, _LISTPACK_INTEGERS.get(head))


def _ziplist_entry(data: bytes, at: int, head: int) -> tuple[int, int | None]:
    if head < 0x40:
        return 1 + head, None
    if head < 0x80:
        return 2 + ((head & 0x3F) << 8 | _byte(data, at + 1)), None
    if head == 0x80:
        return 5 + int.from_bytes(data[at + 1 : at + 5], "big"), None
    if 0xF1 <= head <= 0xFD:
        return 1, head - 0xF1
    return _integer_entry(data, at, _ZIPLIST_INTEGERS.get(head))


def _integer_entry(data: bytes, at: int, width: int | None) -> tuple[int, int]:
    if width is None:
        raise Damaged
    return 1 + width, signed(data[at + 1 : at + 1 + width])


def _byte(data: bytes, at: int) -> int:
    if at >= len(data):
        raise Damaged
    return data[at]
