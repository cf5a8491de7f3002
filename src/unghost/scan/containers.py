"""Compressed files and archives: those that can be opened, and those that can only be recognised.

A compressed file is read a little at a time, and to the very end: what follows a stream is another one, padding or
damage. Python's readers of tar and zip archives pass over some damage in silence, which a scan must not.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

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

_ENOUGH_TO_JUDGE = 512
_EVEN = 400  # Of the chi-squared statistic. Random bytes give 255, with a standard deviation of 23.
_LZMA_MEMORY = 256 << 20  # A header names the size of its dictionary. `xz -9` needs a quarter of this.

Members = Iterator[tuple[str, Iterator[bytes]]]

_DAMAGED_TAR = "It is a tar archive with a damaged header."
_EXTENSIONS = (b"x", b"g", b"X", b"L", b"K")  # Headers that only describe the next one, and are read whole.
_LONGEST_EXTENSION = 1 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")
_LONGEST_DESCRIPTOR = 24  # It may follow a zip member's data.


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


def looks_random(head: bytes) -> bool:
    """Whether every byte is about as frequent as any other, as in a file that is encrypted and has no header."""
    if len(head) < _ENOUGH_TO_JUDGE:
        return False
    expected = len(head) / 256
    return bool(((np.bincount(np.frombuffer(head, np.uint8), minlength=256) - expected) ** 2).sum() / expected < _EVEN)


class Allowance:
    """How much more one file may unpack to."""

    def __init__(self, size: int) -> None:
        self._left = max(LIMIT, RATIO * size)

    def grow(self, size: int) -> None:
        self._left += RATIO * size

    def charge(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Unreadable("It unpacks to more than the limit on decompression.")

    def spend(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self.charge(len(chunk))


def chunks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


def decompressed(kind: str, file: IO[bytes]) -> Iterator[bytes]:
    if kind == "zlib":
        yield from _gathered(_frames(file, zlib.decompressobj, 1 << 12))
    elif kind == "zstd":
        try:
            zstandard = extras.require("zstandard", "scan")
        except MissingExtra:
            raise Unreadable("It is compressed with zstd. Install unghost with the extra 'scan'.") from None
        yield from _gathered(_frames(file, zstandard.ZstdDecompressor().decompressobj, 1 << 8))
    elif kind == "gzip":
        with gzip.open(file) as stream:
            yield from _gathered(iter(partial(stream.read1, CHUNK), b""))
    else:
        start = bz2.BZ2Decompressor if kind == "bzip2" else partial(lzma.LZMADecompressor, memlimit=_LZMA_MEMORY)
        yield from _gathered(_streams(chunks(file), start))


def _frames(file: IO[bytes], start: Callable[[], Any], step: int) -> Iterator[bytes]:
    """Decompress one frame after another, and raise if the last is cut off.

    zstandard's own reader takes a cut-off frame for the end. A small step bounds what one call gives.
    """
    frame = start()
    while data := (frame.unused_data if frame.eof else b"") or file.read(step):
        frame = start() if frame.eof else frame
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError


def _streams(packed: Iterable[bytes], start: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress one bzip2 or xz stream after another, and raise if one is damaged or cut off.

    `bz2.open` and `lzma.open` take a damaged later stream, and the zeros that xz allows before one, for the end.
    """
    stream = start()
    for data in packed:
        while data := data.lstrip(b"\0") if stream.eof else data:
            stream = start() if stream.eof else stream
            yield stream.decompress(data, CHUNK)
            while not (stream.eof or stream.needs_input):
                yield stream.decompress(b"", CHUNK)
            data = stream.unused_data
    if not stream.eof:
        raise EOFError


def _gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Regroup parts into full chunks. What came before any damage is still given."""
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


def members(kind: str, file: IO[bytes]) -> Members:
    """Yield the name and bytes of each file in an archive. Links are left out: they hold nothing."""
    return _tar(file) if kind == "tar" else _zip(file)


def _tar(file: IO[bytes]) -> Members:
    damaged = False

    class Entry(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> "Entry":
            nonlocal damaged
            block = file.read(tarfile.BLOCKSIZE)
            try:
                _require_sound(tarfile.TarInfo.frombuf(block, "utf-8", "replace"))
                file.seek(-len(block), os.SEEK_CUR)  # Only now: a block that is no header must stay read.
                return super().fromtarfile(tar)
            except tarfile.HeaderError:  # The reader passes over such a block, as it does over zeros.
                damaged = damaged or any(block)
                raise

    with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True, tarinfo=Entry) as tar:
        for entry in tar:
            if entry.size < 0 or tar.offset <= entry.offset:  # The same headers would be read for ever.
                raise Unreadable(_DAMAGED_TAR)
            if not (entry.islnk() or entry.issym()) and (content := tar.extractfile(entry)):
                yield entry.name, chunks(content)
    if damaged:
        raise Unreadable(_DAMAGED_TAR)


def _require_sound(header: tarfile.TarInfo) -> None:
    if header.size < 0 or (header.type in _EXTENSIONS and header.size > _LONGEST_EXTENSION):
        raise Unreadable(_DAMAGED_TAR)


def _zip(file: IO[bytes]) -> Members:
    with zipfile.ZipFile(file) as archive:
        ends = {0}
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise Unreadable("It is encrypted, which the scan cannot decode.")
            start = _data_start(file, info)
            ends.add(start + info.compress_size)
            if not (info.file_size or info.CRC):
                continue
            if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
                yield info.filename, _gathered(_checked(_unpacked(file, start, info), info))
            else:
                with archive.open(info) as content:
                    yield info.filename, chunks(content)
        following = {_header_after(file, end, archive.start_dir) for end in ends}
        if following - {None, *(info.header_offset for info in archive.infolist())}:
            raise Unreadable("It is a zip archive with a member that its directory does not list.")


def _header_after(file: IO[bytes], end: int, directory: int) -> int | None:
    file.seek(end)
    found = file.read(max(0, min(_LONGEST_DESCRIPTOR + 4, directory - end))).find(b"PK\x03\x04")
    return end + found if found >= 0 else None


def _data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset)
    return info.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))))


def _unpacked(file: IO[bytes], start: int, info: zipfile.ZipInfo) -> Iterator[bytes]:
    """Decompress a zip member that is packed with bzip2 or LZMA, a little at a time.

    With these two methods `zipfile` unpacks in one call all that it reads, and a few kilobytes can be gigabytes.
    """
    packed = _stretch(file, start, info.compress_size)
    if info.compress_type == zipfile.ZIP_BZIP2:
        return _streams(packed, bz2.BZ2Decompressor)
    # A .lzma file has the same five bytes of settings. Then comes its size, unless a marker ends it.
    first = next(packed, b"")
    size = b"\xff" * 8 if info.flag_bits & 2 else info.file_size.to_bytes(8, "little")
    alone = partial(lzma.LZMADecompressor, lzma.FORMAT_ALONE, _LZMA_MEMORY)
    return _streams(chain([first[4:9] + size + first[9:]], packed), alone)


def _stretch(file: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    while size and (data := file.read(min(size, CHUNK))):
        size -= len(data)
        yield data


def _checked(parts: Iterator[bytes], info: zipfile.ZipInfo) -> Iterator[bytes]:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
        yield part
    if checksum != info.CRC:
        raise zipfile.BadZipFile
