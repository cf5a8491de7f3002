"""The members of tar and zip archives. Python's readers pass over some damage in silence, which a scan must not."""

import bz2
import lzma
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from unghost.scan.model import Unreadable
from unghost.scan.search import CHUNK
from unghost.scan.streams import LZMA_MEMORY, chunks, gathered, streams

Members = Iterator[tuple[str, Iterator[bytes]]]

_DAMAGED_TAR = "It is a tar archive with a damaged header."
_EXTENSIONS = (b"x", b"g", b"X", b"L", b"K")  # Headers that only describe the next one, and are read whole.
_LONGEST_EXTENSION = 1 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")
_LONGEST_DESCRIPTOR = 24  # It may follow a zip member's data.


def members(kind: str, file: IO[bytes]) -> Members:
    """The name and bytes of each file in an archive. Links are left out: they hold nothing."""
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
                yield info.filename, gathered(_checked(_unpacked(file, start, info), info))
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
    """With these two methods `zipfile` unpacks in one call all that it reads, and a few kilobytes can be gigabytes."""
    packed = _stretch(file, start, info.compress_size)
    if info.compress_type == zipfile.ZIP_BZIP2:
        return streams(packed, bz2.BZ2Decompressor)
    # A .lzma file has the same five bytes of settings. Then comes its size, unless a marker ends it.
    first = next(packed, b"")
    size = b"\xff" * 8 if info.flag_bits & 2 else info.file_size.to_bytes(8, "little")
    alone = partial(lzma.LZMADecompressor, lzma.FORMAT_ALONE, LZMA_MEMORY)
    return streams(chain([first[4:9] + size + first[9:]], packed), alone)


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
