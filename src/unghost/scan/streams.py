"""Decompressing a little at a time, to the very end: what follows a stream is another one, padding or damage."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

from unghost import extras
from unghost.errors import MissingExtra
from unghost.scan.model import Unreadable
from unghost.scan.search import CHUNK

LZMA_MEMORY = 256 << 20  # A header names the size of its dictionary. `xz -9` needs a quarter of this.


def chunks(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


def decompressed(kind: str, file: IO[bytes]) -> Iterator[bytes]:
    if kind == "zlib":
        yield from gathered(_frames(file, zlib.decompressobj, 1 << 12))
    elif kind == "zstd":
        try:
            zstandard = extras.require("zstandard", "scan")
        except MissingExtra:
            raise Unreadable("It is compressed with zstd. Install unghost with the extra 'scan'.") from None
        yield from gathered(_frames(file, zstandard.ZstdDecompressor().decompressobj, 1 << 8))
    elif kind == "gzip":
        with gzip.open(file) as stream:
            yield from gathered(iter(partial(stream.read1, CHUNK), b""))
    else:
        start = bz2.BZ2Decompressor if kind == "bzip2" else partial(lzma.LZMADecompressor, memlimit=LZMA_MEMORY)
        yield from gathered(streams(chunks(file), start))


def _frames(file: IO[bytes], start: Callable[[], Any], step: int) -> Iterator[bytes]:
    """zstandard's own reader takes a cut-off frame for the end. A small step bounds what one call gives."""
    frame = start()
    while data := (frame.unused_data if frame.eof else b"") or file.read(step):
        frame = start() if frame.eof else frame
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError


def streams(packed: Iterable[bytes], start: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take a damaged later stream, and the zeros that xz allows before one, for the end."""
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


def gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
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
