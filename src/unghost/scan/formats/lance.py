"""Lance data and index files, whose texts are compressed with FSST, LZ4 or zstd.

Each file is read by itself, with Lance's own reader. No manifest or deletion is applied, so deleted
rows, old versions, dropped columns and files that no version refers to are all decoded alike.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.errors import MissingExtra
from unghost.scan.model import Piece, Unreadable

DECODES_ALL = True

_FOOTER = struct.Struct("<HH4s")
_UNCOMPRESSED = {(0, 1), (0, 2)}  # The legacy format, and manifests. A search of their raw bytes misses nothing.
_ROWS = 1024
_BETWEEN = b"\xff"  # No UTF-8 has it, so the end of one value and the start of the next cannot make a match.


def recognises(path: Path, head: bytes) -> bool:
    if not head or ".manifest" in path.name:
        return False
    if _is_deletion_file(path):
        return head.startswith(b"ARROW1")
    version = _version(path) if path.is_file() else None  # A file inside a container has only a name and a head.
    if version is None:
        # Cut short or still being written. Its pages are there, and nothing can decode them.
        in_table = any((folder / "_versions").is_dir() for folder in path.absolute().parents[1:3])
        return path.suffix == ".lance" or (path.name.startswith(".tmp") and in_table)
    return version not in _UNCOMPRESSED


def decode(path: Path) -> Iterator[Piece]:
    try:
        yield from _pieces(_batches(path))
    except MissingExtra:
        raise Unreadable("Decoding a Lance file needs unghost's extra 'lancedb'.") from None
    except (KeyboardInterrupt, GeneratorExit, SystemExit):
        raise
    except BaseException:  # noqa: BLE001  A panic in Rust is not an `Exception`.
        raise Unreadable("A Lance file is damaged, unfinished, or too new for the installed pylance.") from None


def _version(path: Path) -> tuple[int, int] | None:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _FOOTER.size))
        major, minor, magic = _FOOTER.unpack(file.read(_FOOTER.size).rjust(_FOOTER.size))
    return (major, minor) if magic == b"LANC" else None


def _is_deletion_file(path: Path) -> bool:
    return path.suffix == ".arrow" and path.absolute().parent.name == "_deletions"


def _batches(path: Path) -> Iterator[Any]:
    if _is_deletion_file(path):  # It should hold only row numbers, but it is compressed, so look.
        with path.open("rb") as file:
            reader = extras.require("pyarrow.ipc", "lancedb").open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = extras.require("lance.file", "lancedb").LanceFileReader(str(path.absolute()))
        yield from reader.read_all(batch_size=_ROWS, batch_readahead=1).to_batches()


def _pieces(batches: Iterator[Any]) -> Iterator[Piece]:
    first = 0
    for batch in batches:
        for number, column in enumerate(batch.columns):
            where = f"column {number + 1}, rows {first + 1:,} to {first + len(batch):,}"
            yield from (Piece("Lance rows", where, data) for data in _leaves(column))
        first += len(batch)


def _leaves(array: Any) -> Iterator[bytes]:
    arrow = extras.require("pyarrow", "lancedb")
    kind, types = array.type, arrow.types
    if isinstance(array, arrow.ExtensionArray):
        yield from _leaves(array.storage)
    elif types.is_dictionary(kind):
        yield from _leaves(array.dictionary)  # It may hold entries that no row uses.
    elif types.is_struct(kind):
        for child in array.flatten():
            yield from _leaves(child)
    elif types.is_nested(kind):
        yield from _leaves(array.values)
    elif types.is_floating(kind):
        yield array.to_numpy(zero_copy_only=False).astype("<f8" if types.is_float64(kind) else "<f4").tobytes()
    elif types.is_integer(kind):
        if kind.bit_width >= 32:  # A customer or phone number is searched for as text.
            yield from _leaves(array.cast(arrow.large_string()))
    elif "string" in str(kind) or "binary" in str(kind):
        yield _BETWEEN.join([b"", *array.drop_null().cast(arrow.large_binary()).to_pylist(), b""])
