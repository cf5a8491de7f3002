"""Redis's snapshot (RDB), and its append-only file (AOF), which can start with a snapshot.

Two things hide a text in these files: LZF compression, and digits that are stored as a binary integer. The decoder
walks the serialised objects, as an RDB file and a DUMP payload hold them, and only what the raw bytes hide comes out.
That includes which strings are keys, and of which database.
An unknown type stops the walk, since nothing says where it ends.
"""

import io
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from unghost.scan.model import Names, Piece, Unreadable

_SNAPSHOT = re.compile(rb"REDIS\d{4}|VALKEY\d{3}")
_COMMANDS = re.compile(rb"(#TS:\d+\r\n)*\*\d+\r\n\$\d+\r\n")
_COUNT = re.compile(rb"([*$])(\d{1,10})\r\n")
_PIECE = 1 << 20
_SEPARATOR = b"\xff\xff"  # No UTF-8 text holds it, so none is found across two values.

_MODULE_DATA, _DATABASE, _END = 247, 254, 255
# What else can stand between keys, as so many bytes, lengths and strings.
_OPCODES = {
    244: (0, 3, 0),  # A cluster slot's sizes.
    245: (0, 0, 1),  # A library of functions.
    248: (0, 1, 0),  # Idle time.
    249: (1, 0, 0),  # Frequency of use.
    250: (0, 0, 2),  # A named fact about the file.
    251: (0, 2, 0),  # A database's sizes.
    252: (8, 0, 0),  # Expiry in milliseconds.
    253: (4, 0, 0),  # Expiry in seconds.
}

_COMPRESSED, _INTEGER, _KEY = "Redis LZF", "Redis integer", "Redis key"
# Which arguments of a command are keys that it writes, where that is not just the first.
_KEYS_OF = {
    **dict.fromkeys((b"DEL", b"UNLINK"), range(1, 1 << 40)),
    **dict.fromkeys((b"MSET", b"MSETNX"), range(1, 1 << 40, 2)),
    **dict.fromkeys((b"RENAME", b"RENAMENX", b"COPY", b"SMOVE", b"LMOVE", b"RPOPLPUSH"), range(1, 3)),
    **dict.fromkeys((b"BITOP", b"XGROUP"), range(2, 3)),
    **dict.fromkeys((b"EVAL", b"SCRIPT", b"FUNCTION", b"SWAPDB", b"FLUSHDB", b"FLUSHALL"), range(0)),
}
_LONGEST_KEY = 1 << 16  # Only so much of a key comes out. The raw bytes have the rest.

Found = Iterator[tuple[str, bytes]]  # A form, and what was hidden in it.
Integers = Callable[[bytes], Iterator[int]]

_LZF = 0xC3
_INTEGER_WIDTHS = {0xC0: 1, 0xC1: 2, 0xC2: 4}
_STREAM_VERSIONS = {15: 1, 19: 2, 21: 3, 26: 4, 27: 5}

_MAX_EXPANDED = 32 << 20

_LISTPACK_INTEGERS = {0xF1: 2, 0xF2: 3, 0xF3: 4, 0xF4: 8}
_ZIPLIST_INTEGERS = {0xC0: 2, 0xD0: 4, 0xE0: 8, 0xF0: 3, 0xFE: 1}
_LIST_END = 0xFF


class Damaged(Unreadable):
    def __init__(self) -> None:
        super().__init__("The Redis file is damaged.")


class CutShort(Unreadable):
    def __init__(self) -> None:
        super().__init__("The Redis file is cut short.")


def as_key(database: int, key: bytes, *, whole: bool = True) -> bytes:
    """Return a key, or the start of one, as the decoder marks it. No text has these bytes."""
    return b"\xffkey\xfe%d\xfe%s%s" % (database, key[:_LONGEST_KEY], b"\xfe" if whole else b"")


def recognises(path: Path, head: bytes) -> bool:
    return bool(_SNAPSHOT.match(head) or _COMMANDS.match(head))


def decode(path: Path) -> Iterator[Piece]:
    with path.open("rb") as file:
        try:
            yield from _pieces(file)
        except CutShort:
            # Redis is still writing such a file, or died while it did. All that is there has been read.
            if not path.name.startswith("temp-"):
                raise


def _pieces(file: BinaryIO) -> Iterator[Piece]:
    """Join what the file hides into large pieces, which are much faster to search than many small values."""
    batches: dict[str, bytearray] = {}
    failure = None
    try:
        for form, data in _hidden(file):
            batch = batches.setdefault(form, bytearray())
            batch += data
            batch += _SEPARATOR
            if len(batch) >= _PIECE:
                yield _piece(form, file.tell(), batches.pop(form))
    except Unreadable as error:
        failure = error
    yield from (_piece(form, file.tell(), batch) for form, batch in batches.items())
    if failure:
        raise failure


def _piece(form: str, end: int, batch: bytearray) -> Piece:
    return (Names if form == _KEY else Piece)(form, f"before byte {end:,}", bytes(batch))


def _hidden(file: BinaryIO) -> Found:
    magic = file.read(9)
    if _SNAPSHOT.match(magic):
        yield from _snapshot(Reader(file), magic)
    else:
        file.seek(0)
    # This also checks the walk above: only commands may follow a snapshot's end.
    database = 0
    while (count := _count(file, b"*")) is not None:
        database = yield from _command(file, count, database)


def _snapshot(reader: "Reader", magic: bytes) -> Found:
    if magic.startswith(b"VALKEY"):
        raise Unreadable("The snapshot is in Valkey's own format, which this version cannot read.")
    database = 0
    while (kind := reader.byte()) != _END:
        if kind == _DATABASE:
            database = reader.length()
        elif kind in _OPCODES:
            size, lengths, strings = _OPCODES[kind]
            reader.skip(size)
            reader.lengths(lengths)
            for _ in range(strings):
                yield from reader.string()
        elif kind == _MODULE_DATA:
            reader.length()
            yield from reader.module_fields()
        else:
            yield from reader.key(database)
            yield from reader.value(kind)
    reader.take(8 if int(magic[5:]) >= 5 else 0)  # The checksum.


def _command(file: BinaryIO, count: int, database: int) -> Generator[tuple[str, bytes], None, int]:
    """Yield a command's keys and what the object in a RESTORE hides. Returns the database that is then selected."""
    name = b""
    for position in range(count):
        size = _count(file, b"$")
        if size is None:
            break
        end = file.tell() + size + 2
        if position == 0:
            name = file.read(min(size, 16)).upper()
        elif name == b"SELECT":
            database = int(number) if (number := file.read(min(size, 10))).isdigit() else database
        elif position in _KEYS_OF.get(name, (1,)):
            yield _KEY, as_key(database, file.read(min(size, _LONGEST_KEY)))
        elif position == 3 and name.startswith(b"RESTORE"):
            yield from _payload(file, size)
        file.seek(end)
    return database


def _payload(file: BinaryIO, size: int) -> Found:
    if size > _MAX_EXPANDED:
        raise Unreadable(f"The Redis file has a RESTORE of over {_MAX_EXPANDED >> 20} MiB.")
    payload = file.read(size)
    reader = Reader(io.BytesIO(payload))
    try:
        yield from reader.value(reader.byte())
    except CutShort:
        if len(payload) == size:
            raise


def _count(file: BinaryIO, mark: bytes) -> int | None:
    """Read the count on a `*` or `$` line, or return None at the end.

    The end may come anywhere: a running server is always in the middle of this file.
    """
    while (line := file.readline(64)).startswith(b"#"):
        pass
    if len(line) < 64 and not line.endswith(b"\n") and line[:1] in (b"", mark):
        return None
    match = _COUNT.fullmatch(line)
    if not match or match[1] != mark:
        raise Damaged
    return int(match[2])


class Reader:
    """A reader that walks serialised objects, and yields what they hide."""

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

    def key(self, database: int) -> Found:
        head = self.byte()
        if head == _LZF or head in _INTEGER_WIDTHS:
            for form, key in self.string(head=head):
                yield form, key
                yield _KEY, as_key(database, key)
        else:
            size = self.length(head)
            yield _KEY, as_key(database, self.take(min(size, _LONGEST_KEY)))
            self.skip(max(size - _LONGEST_KEY, 0))

    def string(self, integers: Integers | None = None, *, head: int | None = None) -> Found:
        """Yield what the next string hides. `integers` reads the container that the string holds, if it holds one."""
        head = self.byte() if head is None else head
        if head in _INTEGER_WIDTHS:
            yield _INTEGER, b"%d" % _signed(self.take(_INTEGER_WIDTHS[head]))
            return
        if head == _LZF:
            size, expanded = _bounded(self.length()), _bounded(self.length())
            packed = self._file.read(size)
            yield _COMPRESSED, (data := _lzf(packed))
            if len(data) != expanded:
                raise CutShort if len(packed) < size else Damaged
        elif integers:
            data = self.take(_bounded(self.length(head)))
        else:
            self.skip(self.length(head))
        if integers:
            yield from ((_INTEGER, b"%d" % integer) for integer in integers(data))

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
                yield _INTEGER, b"%d" % self.length()
            elif code in (3, 4):
                self.skip(4 if code == 3 else 8)
            elif code == 5:
                yield from self.string()
            else:
                raise Damaged

    def _element(self, kind: int) -> Found:
        if kind == 14:  # A list's node.
            yield from self.string(_ziplist_integers)
        elif kind == 18:  # The same from Redis 7 on: either one big element or a listpack.
            yield from self.string(None if self.length() == 1 else _listpack_integers)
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
            yield from self.string(_listpack_integers)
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
        """Yield what a stream's idempotency ids hide. They lie between its settings and its counters for them."""
        self.lengths(2)
        for _ in range(self.length()):
            yield from self.string()
            for _ in range(self.length()):
                yield from self.string()
                self.lengths(2)
        self.lengths(2)


def _bounded(size: int) -> int:
    if size > _MAX_EXPANDED:
        raise Unreadable(f"The Redis file has an encoded value of over {_MAX_EXPANDED >> 20} MiB.")
    return size


def _lzf(packed: bytes) -> bytes:
    """Decompress as much LZF data as there is, since a file that is still being written can end anywhere."""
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
        if start < 0 or len(out) > _MAX_EXPANDED:
            raise Damaged
        out += out[start : start + length] if length <= distance else (out[start:] * (length // distance + 1))[:length]
    return bytes(out)


def _intset_integers(data: bytes) -> Iterator[int]:
    width = _signed(data[:4])
    if width not in (2, 4, 8):
        raise Damaged
    return (_signed(data[at : at + width]) for at in range(8, len(data), width))


def _listpack_integers(data: bytes) -> Iterator[int]:
    at = 6
    while (head := _byte(data, at)) != _LIST_END:
        size, integer = _listpack_entry(data, at, head)
        if integer is not None:
            yield integer
        # Each entry ends with its own size, in seven bits a byte. The odd limits are Redis's.
        at += size + 1 + sum(size >= limit for limit in (128, 16_383, 2_097_151, 268_435_455))


def _ziplist_integers(data: bytes) -> Iterator[int]:
    """Yield the integers in a ziplist, which is the listpack's predecessor, up to Redis 6."""
    at = 10
    while (previous := _byte(data, at)) != _LIST_END:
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
    return 1 + width, _signed(data[at + 1 : at + 1 + width])


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _byte(data: bytes, at: int) -> int:
    if at >= len(data):
        raise Damaged
    return data[at]


# The types of object that are stored as one string, with the reader of the integers in it.
_BLOBS: dict[int, Integers | None] = {
    0: None,  # A string.
    9: None,  # A zipmap, which holds only text.
    11: _intset_integers,
    **dict.fromkeys((10, 12, 13), _ziplist_integers),
    **dict.fromkeys((16, 17, 20, 23), _listpack_integers),
}
