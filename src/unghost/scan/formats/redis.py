"""Redis's snapshot (RDB), and its append-only file (AOF), which can start with a snapshot."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from unghost.scan.formats.redis_encodings import MAX_EXPANDED, Damaged
from unghost.scan.formats.redis_objects import CutShort, Found, Reader
from unghost.scan.model import Piece, Unreadable

_SNAPSHOT = re.compile(rb"REDIS\d{4}|VALKEY\d{3}")
_COMMANDS = re.compile(rb"(#TS:\d+\r\n)*\*\d+\r\n\$\d+\r\n")
_COUNT = re.compile(rb"([*$])(\d{1,10})\r\n")
_PIECE = 1 << 20
_SEPARATOR = b"\xff\xff"  # No UTF-8 text holds it, so none is found across two values.

_MODULE_DATA, _END = 247, 255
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
    254: (0, 1, 0),  # A database's number.
}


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
    """Many small values make one piece, which is much faster to search."""
    batches: dict[str, bytearray] = {}
    failure = None
    try:
        for form, data in _hidden(file):
            batch = batches.setdefault(form, bytearray())
            batch += data
            batch += _SEPARATOR
            if len(batch) >= _PIECE:
                yield Piece(form, f"before byte {file.tell():,}", bytes(batches.pop(form)))
    except Unreadable as error:
        failure = error
    yield from (Piece(form, f"before byte {file.tell():,}", bytes(batch)) for form, batch in batches.items())
    if failure:
        raise failure


def _hidden(file: BinaryIO) -> Found:
    magic = file.read(9)
    if _SNAPSHOT.match(magic):
        yield from _snapshot(Reader(file), magic)
    else:
        file.seek(0)
    # This also checks the walk above: only commands may follow a snapshot's end.
    while (count := _count(file, b"*")) is not None:
        yield from _command(file, count)


def _snapshot(reader: Reader, magic: bytes) -> Found:
    if magic.startswith(b"VALKEY"):
        raise Unreadable("The snapshot is in Valkey's own format, which this version cannot read.")
    while (kind := reader.byte()) != _END:
        if kind in _OPCODES:
            size, lengths, strings = _OPCODES[kind]
            reader.skip(size)
            reader.lengths(lengths)
            for _ in range(strings):
                yield from reader.string()
        elif kind == _MODULE_DATA:
            reader.length()
            yield from reader.module_fields()
        else:
            yield from reader.string()
            yield from reader.value(kind)
    reader.take(8 if int(magic[5:]) >= 5 else 0)  # The checksum.


def _command(file: BinaryIO, count: int) -> Found:
    """Arguments are plain bytes, except for the serialised object that RESTORE takes."""
    restores = False
    for position in range(count):
        size = _count(file, b"$")
        if size is None:
            return
        end = file.tell() + size + 2
        if position == 0:
            restores = file.read(min(size, 7)).upper() == b"RESTORE"
        elif position == 3 and restores:
            yield from _payload(file, size)
        file.seek(end)


def _payload(file: BinaryIO, size: int) -> Found:
    if size > MAX_EXPANDED:
        raise Unreadable(f"The Redis file has a RESTORE of over {MAX_EXPANDED >> 20} MiB.")
    payload = file.read(size)
    reader = Reader(io.BytesIO(payload))
    try:
        yield from reader.value(reader.byte())
    except CutShort:
        if len(payload) == size:
            raise


def _count(file: BinaryIO, mark: bytes) -> int | None:
    """None at the end, which may come anywhere: a running server is always in the middle of this file."""
    while (line := file.readline(64)).startswith(b"#"):
        pass
    if len(line) < 64 and not line.endswith(b"\n") and line[:1] in (b"", mark):
        return None
    match = _COUNT.fullmatch(line)
    if not match or match[1] != mark:
        raise Damaged
    return int(match[2])
