"""Compressed files and archives: those that can be opened, and those that can only be recognised."""

import re
import zlib
from collections.abc import Iterator

from unghost.scan.model import Unreadable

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
