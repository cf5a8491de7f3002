"""Reading a table's rows from its pages."""

from collections.abc import Iterator

from unghost.scan.formats.sqlite_pages import Lookup, u32
from unghost.scan.model import Unreadable

_INTERIOR, _LEAF = b"\x05", b"\x0d"
_INTEGER_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)
_DAMAGED = "It is a SQLite database that is damaged, or was being written."

Value = int | bytes | str


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where the next thing starts."""
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    return value << 8 | data[at + 8], at + 9


def chain(lookup: Lookup, number: int) -> Iterator[bytes]:
    """The contents of an overflow page and of those that follow it."""
    met = set()
    while number not in met and (page := lookup(number)):
        met.add(number)
        yield page[4:]
        number = u32(page)


def payload(page: bytes, at: int, size: int, lookup: Lookup) -> bytes:
    """Of a table's cell. It is shorter than `size` if the chain is broken."""
    most, least = len(page) - 35, (len(page) - 12) * 32 // 255 - 23
    if size <= most:
        return page[at : at + size]
    local = least + (size - least) % (len(page) - 4)
    local = local if local <= most else least
    found = bytearray(page[at : at + local])
    for part in chain(lookup, u32(page, at + local)):
        found += part
        if len(found) >= size:
            break
    return bytes(found[:size])


def rows(lookup: Lookup, root: int) -> Iterator[tuple[int, list[Value]]]:
    """Each rowid with its columns, in order. Null and floats are given as 0."""
    encoding = {2: "utf-16-le", 3: "utf-16-be"}.get(u32(lookup(1), 56), "utf-8")
    waiting, met = [root], set()
    room = 0  # Cells that overlap would make a page yield far more than it holds.

    def once(number: int) -> bytes:
        nonlocal room
        if number in met:
            raise Unreadable(_DAMAGED)
        met.add(number)
        room += len(page := lookup(number))
        return page

    while waiting:
        number = waiting.pop()
        page, start = once(number), 100 if number == 1 else 0
        kind = page[start : start + 1]
        first = start + (8 if kind == _LEAF else 12)
        end = first + 2 * int.from_bytes(page[start + 3 : start + 5])
        if kind not in (_INTERIOR, _LEAF) or end > len(page):
            raise Unreadable(_DAMAGED)
        cells = [int.from_bytes(page[at : at + 2]) for at in range(first, end, 2)]
        if kind == _INTERIOR:
            waiting += [u32(page, start + 8), *(u32(page, cell) for cell in reversed(cells))]
            continue
        for cell in cells:
            size, at = varint(page, cell)
            rowid, at = varint(page, at)
            record = payload(page, at, size, once)
            room -= len(record)
            if room < 0:
                raise Unreadable(_DAMAGED)
            yield rowid, _columns(record, encoding)


def _columns(record: bytes, encoding: str) -> list[Value]:
    body, at = varint(record, 0)
    end = body
    found: list[Value] = []
    while at < end:
        kind, at = varint(record, at)
        size = _INTEGER_SIZES[kind] if kind < 12 else (kind - 12) // 2
        data, body = record[body : body + size], body + size
        if kind >= 12:
            found.append(data.decode(encoding, "replace") if kind % 2 else data)
        else:
            found.append(int.from_bytes(data, signed=True) if kind < 7 else int(kind == 9))
    return found
