"""What `pg_dump` writes: a custom archive (`-Fc`), a plain script, and the files of a directory or tar archive.

Rows are lines of COPY text, which escapes backslashes and line breaks and has bytes in hexadecimal. A custom archive
has a table of contents, and then each table's rows in compressed chunks.
"""

import binascii
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from unghost.scan import containers
from unghost.scan.model import Piece, Unreadable
from unghost.scan.search import CHUNK
from unghost.wording import visible

_MAGIC = b"PGDMP\x01"
_SCRIPT = re.compile(rb"--\r?\n-- PostgreSQL database (cluster )?dump")
_DATA_FILE = re.compile(r"\d+\.dat")
_OLDEST, _NEWEST = 12, 16  # Of the archive's minor version: PostgreSQL 9.0 to 18.
_CUSTOM, _ROWS, _LARGE_OBJECTS = 1, 1, 3
_COMPRESSIONS = {0: None, 1: "zlib", 3: "zstd"}
_LONGEST_LINE = 256 << 20
_ESCAPE = re.compile(rb"\\\\?x((?:[0-9a-f]{2})*+)|\\(.)", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"f": b"\f", b"v": b"\v"}
_CUT_SHORT = "It is a pg_dump archive that is damaged or cut short."


def recognises(path: Path, head: bytes) -> bool:
    if head.startswith(_MAGIC) or _SCRIPT.match(head):
        return True
    return bool(_DATA_FILE.fullmatch(path.name)) and not containers.looks_random(head)


def decode(path: Path) -> Iterator[Piece]:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            yield from _Archive(file).pieces()
        else:
            file.seek(0)
            yield from (_unescaped("pg_dump rows", "its text", lines) for lines in _lines(containers.chunks(file)))


class _Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._version, _, self._int_size, self._offset_size, self._format = self._read(5)
        if not _OLDEST <= self._version <= _NEWEST:
            raise Unreadable("It is a pg_dump archive of a version that the scan does not know.")
        self._compression = self._read(1)[0] if self._version >= 15 else int(self._int() != 0)

    def pieces(self) -> Iterator[Piece]:
        if self._format != _CUSTOM:
            return  # Its rows are in files of their own.
        if self._compression not in _COMPRESSIONS:
            raise Unreadable("It is a pg_dump archive compressed with LZ4, which the scan cannot decode.")
        awaited = self._contents()
        while block := self._file.read(1):
            if block[0] not in (_ROWS, _LARGE_OBJECTS) or (table := awaited.pop(self._int(), None)) is None:
                raise Unreadable(_CUT_SHORT)
            if block[0] == _ROWS:
                form = f"pg_dump rows of the table {table}"
                for lines in _lines(self._data()):
                    yield Piece(form, "its rows", b"\n" + lines)
                    yield _unescaped(form, "its rows", lines)
            while block[0] == _LARGE_OBJECTS and self._int():
                yield Piece("pg_dump large object", "its data", b"".join(_limited(self._data())))
        if awaited:
            raise Unreadable(_CUT_SHORT)

    def _contents(self) -> dict[int, str]:
        """Read the table of contents, and return the name of each entry that has data, by its number."""
        for _ in range(7):  # The time.
            self._int()
        for _ in range(3):  # The database, and two versions.
            self._text()
        found = {}
        for _ in range(self._int()):
            number, has_data = self._int(), self._int()
            _, _, name, _ = (self._text() for _ in range(4))
            self._int()
            for _ in range(5 + (self._version >= 14)):  # Its statements, schema, tablespace and access method.
                self._text()
            if self._version >= 16:
                self._int()
            for _ in range(2):  # Its owner, and a flag.
                self._text()
            while self._text() is not None:  # What it depends on.
                pass
            self._read(1 + self._offset_size)
            if has_data:
                found[number] = visible((name or b"").decode(errors="replace"))
        return found

    def _data(self) -> Iterator[bytes]:
        chunks = iter(lambda: self._read(self._int()), b"")
        if kind := _COMPRESSIONS[self._compression]:
            return containers.decompressed(kind, io.BufferedReader(_Stream(chunks)))
        return chunks

    def _int(self) -> int:
        sign, *digits = self._read(1 + self._int_size)
        return int.from_bytes(digits, "little") * (-1 if sign else 1)

    def _text(self) -> bytes | None:
        return None if (size := self._int()) < 0 else self._read(size)

    def _read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_LINE or len(data := self._file.read(size)) < size:
            raise Unreadable(_CUT_SHORT)
        return data


class _Stream(io.RawIOBase):
    """Chunks, as a file to read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def _limited(chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > _LONGEST_LINE:
            raise Unreadable("It has a value that is too large to decode.")
        yield chunk


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup chunks so that each ends with a line, since a row is decoded whole."""
    waiting = bytearray()
    for chunk in chunks:
        waiting += chunk
        if len(waiting) >= CHUNK and (end := waiting.rfind(b"\n", len(waiting) - len(chunk)) + 1):
            yield bytes(waiting[:end])
            del waiting[:end]
        elif len(waiting) > _LONGEST_LINE:
            raise Unreadable("It has a value that is too large to decode.")
    yield bytes(waiting)


def _unescaped(form: str, where: str, lines: bytes) -> Piece:
    def plain(found: re.Match[bytes]) -> bytes:
        return _ESCAPED.get(found[2], found[2]) if found[1] is None else binascii.unhexlify(found[1])

    return Piece(
        form, where, b"\n" + b"\n".join(_ESCAPE.sub(plain, each) for each in lines.split(b"\n") if b"\\" in each)
    )
