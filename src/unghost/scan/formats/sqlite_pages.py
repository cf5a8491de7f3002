"""The pages in SQLite's three kinds of file, and a table's rows in those pages.

See https://www.sqlite.org/fileformat2.html.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO

from unghost.scan.model import Unreadable
from unghost.scan.tokens import field_size

WAL = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
JOURNAL = b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"
_BLOCK = 1 << 16
_KEPT = 128
_SIZES = [1 << bits for bits in range(9, 17)]

Lookup = Callable[[int], bytes]  # A page by its number, or nothing.

_INTERIOR, _LEAF = b"\x05", b"\x0d"
_DAMAGED = "It is a SQLite database that is damaged, or was being written."

Value = int | bytes | str


def u32(data: bytes, at: int = 0) -> int:
    return int.from_bytes(data[at : at + 4])


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Read a variable-length integer, and return it with where the next thing starts."""
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    return value << 8 | data[at + 8], at + 9


class _Blocks:
    """A file read in large blocks, since each read may be a request to another process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._kept: dict[int, bytes] = {}
        self.length = file.seek(0, os.SEEK_END)

    def read(self, at: int, size: int) -> bytes:
        number, start = divmod(at, _BLOCK)
        block = self._kept.pop(number, None)
        if block is None:
            self._file.seek(number * _BLOCK)
            block = self._file.read(_BLOCK)
            if len(self._kept) >= _KEPT:
                del self._kept[next(iter(self._kept))]
        self._kept[number] = block
        rest = start + size - _BLOCK
        return block[start : start + size] + (self.read(at + size - rest, rest) if rest > 0 else b"")


class Pages:
    """A file's page images, each in a numbered slot. A log can hold several of one page."""

    form: str
    unit: str

    def __init__(self, blocks: _Blocks, size: int, behind: "Database | None") -> None:
        if size not in _SIZES:
            raise Unreadable("It is a SQLite file with a damaged header.")
        self._blocks, self.size, self.behind = blocks, size, behind
        self.length = blocks.length
        self.usable: int = behind.usable if behind else size
        self.offsets: range | list[int] = []
        self.numbers: range | list[int] = []

    def at(self, slot: int) -> bytes:
        return self._blocks.read(self.offsets[slot], self.usable)

    def all(self) -> Iterator[tuple[int, bytes]]:
        return ((slot, self.at(slot)) for slot in range(len(self.offsets)))

    def where(self, slot: int) -> str:
        return f"{self.unit} {slot + 1:,}"

    def slot_of(self, number: int, seen_from: int) -> int | None:
        """Return the slot of the page image in this file that a pointer in another slot means."""
        raise NotImplementedError

    def lookup(self, seen_from: int) -> Lookup:
        def page(number: int) -> bytes:
            slot = self.slot_of(number, seen_from)
            if slot is not None:
                return self.at(slot)
            return self.behind.page(number) if self.behind else b""

        return page


class Database(Pages):
    form, unit = "SQLite", "page"

    def __init__(self, file: BinaryIO) -> None:
        blocks = _Blocks(file)
        self.header = blocks.read(0, 100)
        size = int.from_bytes(self.header[16:18])
        super().__init__(blocks, 65536 if size == 1 else size, None)
        self.usable = self.size - self.header[20]
        self.offsets = range(0, self.length, self.size)
        self.numbers = range(1, len(self.offsets) + 1)

    def slot_of(self, number: int, seen_from: int) -> int | None:
        return number - 1 if number in self.numbers else None

    def page(self, number: int) -> bytes:
        return self.at(number - 1) if number in self.numbers else b""

    def trunks(self) -> Iterator[tuple[int, list[int]]]:
        """Yield each trunk of the free list, with the free pages that it names."""
        trunk, met = u32(self.header, 32), set()
        while trunk not in met and (page := self.page(trunk)):
            met.add(trunk)
            yield trunk, [u32(page, at) for at in range(8, min(8 + 4 * u32(page, 4), len(page)), 4)]
            trunk = u32(page)


class Log(Pages):
    """The pages of a write-ahead log. Every frame counts, also those from before the log last started over."""

    form, unit = "SQLite WAL", "frame"

    def __init__(self, file: BinaryIO, behind: Database | None) -> None:
        blocks = _Blocks(file)
        header = blocks.read(0, 32)
        super().__init__(blocks, u32(header, 8), behind)
        self.offsets = range(32 + 24, self.length, 24 + self.size)
        self.numbers = []
        self._salt = header[16:24]
        self._salts: list[bytes] = []
        self._commits: list[int] = []
        self._slots: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        for slot, offset in enumerate(self.offsets):
            number, commit, salt = struct.unpack(">II8s", blocks.read(offset - 24, 16).ljust(16))
            self.numbers.append(number)
            self._salts.append(salt)
            self._slots[salt, number].append(slot)
            if commit:
                self._commits.append(slot)

    def slot_of(self, number: int, seen_from: int) -> int | None:
        """Return the slot of the page's newest image, as of the commit that wrote the pointer."""
        later = bisect_left(self._commits, seen_from)
        commit = self._commits[later] if later < len(self._commits) else len(self.offsets)
        slots = self._slots.get((self._salts[seen_from], number), [])
        count = bisect_right(slots, commit)
        return slots[count - 1] if count else None

    def current(self) -> Lookup:
        """Return a lookup of the database's pages as a reader would see them."""
        assert self.behind
        commits = [slot for slot in self._commits if self._salts[slot] == self._salt]
        return self.lookup(commits[-1]) if commits else self.behind.page


class Journal(Pages):
    form, unit = "SQLite journal", "record"

    def __init__(self, file: BinaryIO, behind: Database | None) -> None:
        blocks = _Blocks(file)
        header = blocks.read(0, 28)
        super().__init__(blocks, u32(header, 24) or (behind.size if behind else 4096), behind)
        sector = u32(header, 20) or 512
        self.offsets, self.numbers = [], []
        at = sector
        while at + 4 < self.length:
            border = -(-at // sector) * sector
            # A transaction that spills from the cache starts another header, at the next sector.
            if (mark := blocks.read(border, 28))[:8] in (JOURNAL, bytes(8)) and u32(mark, 24) == self.size:
                at = border + sector
                continue
            self.numbers.append(u32(blocks.read(at, 4)))
            self.offsets.append(at + 4)
            at += self.size + 8
        self._slots: dict[int, list[int]] = defaultdict(list)
        for slot, number in enumerate(self.numbers):
            self._slots[number].append(slot)

    def slot_of(self, number: int, seen_from: int) -> int | None:
        slots = self._slots.get(number, [])
        later = bisect_left(slots, seen_from)
        return min(slots[max(later - 1, 0) : later + 1], key=lambda slot: abs(slot - seen_from), default=None)


def rows(lookup: Lookup, root: int) -> Iterator[tuple[int, list[Value]]]:
    """Yield each rowid of a table with its columns, in order. Null and floats are given as 0."""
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


def payload(page: bytes, at: int, size: int, lookup: Lookup) -> bytes:
    """Return the payload of a table's cell. It is shorter than `size` if the overflow chain is broken."""
    most, least = len(page) - 35, (len(page) - 12) * 32 // 255 - 23
    if size <= most:
        return page[at : at + size]
    local = least + (size - least) % (len(page) - 4)
    local = local if local <= most else least
    found = bytearray(page[at : at + local])
    for part in overflow_chain(lookup, u32(page, at + local)):
        found += part
        if len(found) >= size:
            break
    return bytes(found[:size])


def overflow_chain(lookup: Lookup, number: int) -> Iterator[bytes]:
    """Yield the contents of an overflow page and of those that follow it."""
    met = set()
    while number not in met and (page := lookup(number)):
        met.add(number)
        yield page[4:]
        number = u32(page)


def _columns(record: bytes, encoding: str) -> list[Value]:
    body, at = varint(record, 0)
    end = body
    found: list[Value] = []
    while at < end:
        kind, at = varint(record, at)
        size = field_size(kind)
        data, body = record[body : body + size], body + size
        if kind >= 12:
            found.append(data.decode(encoding, "replace") if kind % 2 else data)
        else:
            found.append(int.from_bytes(data, signed=True) if kind < 7 else int(kind == 9))
    return found
