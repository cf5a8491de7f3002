"""Compressed files and archives: those that can be opened, and those that can only be recognised."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from unghost import extras
from unghost.errors import MissingExtra
from unghost.scan.model import Unreadable
from unghost.scan.search import CHUNK

# What one file may unpack to, nested containers included: the larger of a size and a multiple of its own.
LIMIT = 1 << 30
RATIO = 200
DEPTH = 5

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))"
    rb"|(?P<xz>\xfd7zXZ\x00)|(?P<zip>PK\x03\x04)|(?P<tar>.{257}ustar(?:\x0000|  \x00))|(?P<zlib>x[\x01\x5e\x9c\xda])",
    re.DOTALL,
)
_OPAQUE = {
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "compressed with LZ4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|mozLz40\x00",
    "compressed with Snappy": rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY\x00",
    "compressed with lzip, lzop, LZMA or compress": rb"LZIP\x01|\x89LZO\x00|\x5d\x00\x00..\xff{8}|\x1f\x9d\x90",
    "a Parquet file": rb"PAR[1E][\x00-\x1f]",
    "an ORC file": rb"ORC[\x00-\x1f]",
    "an Avro file": rb"Obj\x01",
    "an Arrow file": rb"ARROW1\x00\x00",
    "a DuckDB database": rb".{8}DUCK.\x00\x00\x00",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a pg_dump archive": rb"PGDMP\x01",
    "a PDF": rb"%PDF-\d",
    "encrypted": rb"age-encryption\.org/|-----BEGIN (?:PGP MESSAGE|AGE ENCRYPTED)|Salted__|LUKS\xba\xbe",
}
_OPAQUE_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic in _OPAQUE.values()), re.DOTALL)
_OPAQUE_NAMES = {
    ".br": "compressed with Brotli",
    ".gpg": "encrypted",
    ".ldb": "a LevelDB table",
    ".sst": "a RocksDB table",
}
ARCHIVES = ("zip", "tar")


class Allowance:
    """How much more one file may unpack to."""

    def __init__(self, size: int) -> None:
        self._left = max(LIMIT, RATIO * size)

    def spend(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self._left -= len(chunk)
            if self._left < 0:
                raise Unreadable("It unpacks to more than the limit on decompression.")


def kind(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    if found and found.lastgroup == "zlib":  # Two bytes are too few to go by.
        try:
            return "zlib" if zlib.decompressobj().decompress(head) and len(head) > 8 else None
        except zlib.error:
            return None
    return found.lastgroup if found else None


def refuse_opaque(suffix: str, head: bytes) -> None:
    found = _OPAQUE_MAGIC.match(head)
    what = list(_OPAQUE)[found.lastindex - 1] if found and found.lastindex else _OPAQUE_NAMES.get(suffix)
    if what:
        raise Unreadable(f"It is {what}, which the scan cannot decode.")


def chunks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


def decompressed(kind: str, file: IO[bytes]) -> Iterator[bytes]:
    if kind == "zlib":
        yield from _frames(file, zlib.decompressobj, 1 << 12)
    elif kind == "zstd":
        try:
            zstandard = extras.require("zstandard", "scan")
        except MissingExtra:
            raise Unreadable("It is compressed with zstd. Install unghost with the extra 'scan'.") from None
        yield from _frames(file, zstandard.ZstdDecompressor().decompressobj, 1 << 8)
    else:
        readers: dict[str, Callable[[IO[bytes]], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        with readers[kind](file) as stream:
            yield from _gathered(iter(partial(stream.read1, CHUNK), b""))


def _frames(file: IO[bytes], start: Callable[[], Any], step: int) -> Iterator[bytes]:
    """zstandard's own reader takes a cut-off frame for the end. A small step bounds what one call gives."""

    def parts() -> Iterator[bytes]:
        frame = start()
        while data := (frame.unused_data if frame.eof else b"") or file.read(step):
            frame = start() if frame.eof else frame
            yield frame.decompress(data)
        if not frame.eof:
            raise EOFError

    return _gathered(parts())


def _gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
    """In full chunks. What came before any damage is still given."""
    waiting = bytearray()
    try:
        for part in parts:
            waiting += part
            while len(waiting) >= CHUNK:
                yield bytes(waiting[:CHUNK])
                del waiting[:CHUNK]
    except Exception:
        yield bytes(waiting)
        raise
    yield bytes(waiting)


def members(kind: str, file: IO[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """The name and bytes of each file in an archive. Links are left out: they hold nothing."""
    if kind == "tar":
        with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
            for entry in tar:
                if entry.isfile() and (content := tar.extractfile(entry)):
                    yield entry.name, chunks(content)
        return
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise Unreadable("It is encrypted, which the scan cannot decode.")
            if info.file_size:
                with archive.open(info) as content:
                    yield info.filename, chunks(content)
