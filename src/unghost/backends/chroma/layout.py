"""What is in a Chroma folder, and the few things that only its files can tell."""

import json
import re
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from unghost.errors import BackendError
from unghost.guard.protocol import Traces, texts_in

DATABASE = "chroma.sqlite3"
INDEX_FILES = ("header.bin", "data_level0.bin", "length.bin", "link_lists.bin", "index_metadata.pickle")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INDEX_HEADER = struct.Struct("=iQQQQ")  # Version, offset of level 0, capacity, elements, bytes for each.
_UPDATE, _DELETE = 1, 3  # Operations in the log.


def reader(folder: Path) -> sqlite3.Connection:
    """Open the database read-only.

    This SQLite cannot see the locks of Chroma's own, and might roll back a live journal.
    """
    return sqlite3.connect(f"{(folder / DATABASE).as_uri()}?mode=ro", uri=True)


def query(folder: Path, sql: str, *parameters: object) -> list[Any]:
    with closing(reader(folder)) as database:
        return database.execute(sql, parameters).fetchall()


def stamp(folder: Path) -> tuple[int, int, int]:
    """Return a value that changes whenever anyone writes to the database. Opening a client is a write."""
    status = (folder / DATABASE).stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def collections(folder: Path) -> list[tuple[str, str, str]]:
    """List the name, tenant and database of each collection. Chroma's API cannot list tenants."""
    sql = "SELECT c.name, d.tenant_id, d.name FROM collections c JOIN databases d ON d.id = c.database_id ORDER BY c.id"
    return query(folder, sql)


def is_blank(folder: Path, collection_id: object) -> bool:
    """Whether a collection has no record, and nothing in the write log that could become one."""
    sql = """SELECT EXISTS (SELECT 1 FROM segments s JOIN embeddings e ON e.segment_id = s.id WHERE s.collection = ?1)
                 OR EXISTS (SELECT 1 FROM embeddings_queue WHERE topic LIKE '%/' || ?1)"""
    return not query(folder, sql, str(collection_id))[0][0]


def logged(folder: Path, collection_id: object, flat: str) -> Traces:
    """Return the traces of a record's versions in the write log, with their vectors exactly as they were given."""
    sql = "SELECT metadata, vector FROM embeddings_queue WHERE topic LIKE ? AND id = ?"
    rows = query(folder, sql, f"%/{collection_id}", flat)
    texts = texts_in([json.loads(fields) for fields, _ in rows if fields])
    return Traces(texts, [np.frombuffer(vector, "<f4").tolist() for _, vector in rows if vector])


def logged_ids(folder: Path, collection_id: object) -> set[str]:
    sql = "SELECT id FROM embeddings_queue WHERE topic LIKE ?"
    return {flat for (flat,) in query(folder, sql, f"%/{collection_id}")}


def logged_metadata(folder: Path, collection_id: object) -> list[tuple[str, dict[str, Any]]]:
    """List the id and metadata of each write that the log still holds."""
    sql = "SELECT id, metadata FROM embeddings_queue WHERE topic LIKE ? AND metadata IS NOT NULL"
    return [(flat, json.loads(metadata)) for flat, metadata in query(folder, sql, f"%/{collection_id}")]


def has_nameless_remains(folder: Path, *, by_owner: bool) -> bool:
    """Whether a record was deleted or replaced since the last purge, and the log no longer says which or whose."""
    trimmed, untouched, changed, segments = _census(folder, stamp(folder))
    of_deleted_collection = any(index.name not in segments for index in indexes(folder))
    return of_deleted_collection or trimmed > untouched + (0 if by_owner else changed)


@lru_cache(maxsize=8)  # A forget asks once for each of its keys.
def _census(folder: Path, _stamp: object) -> tuple[int, int, int, set[str]]:
    """Count the writes that the log has trimmed and the records that account for one each, and list the segments.

    Each write takes the next sequence number. The records are those from before the log's start: the ones that it does
    not mention, and the ones that it updates or deletes.
    """
    sql = f"""WITH oldest AS (SELECT topic, id, operation, min(seq_id) FROM embeddings_queue GROUP BY topic, id)
        SELECT max((SELECT ifnull(max(seq_id), 0) FROM max_seq_id WHERE typeof(seq_id) = 'integer'),
                   (SELECT ifnull(max(seq_id), 0) FROM embeddings_queue))
             - (SELECT count(*) FROM embeddings_queue),
            (SELECT count(*) FROM embeddings e JOIN segments s ON s.id = e.segment_id
             WHERE (s.collection, e.embedding_id) NOT IN (SELECT substr(topic, -36), id FROM oldest)),
            (SELECT count(*) FROM oldest WHERE operation IN ({_UPDATE}, {_DELETE}))"""
    [(trimmed, untouched, changed)] = query(folder, sql)
    return trimmed, untouched, changed, {segment for (segment,) in query(folder, "SELECT id FROM segments")}


def fields(folder: Path, collection_id: object) -> set[str]:
    """Return the metadata fields that a collection has or had.

    The schema remembers them, but an old collection has no schema.
    """
    sql = """SELECT k.key FROM collections c, json_each(c.schema_str, '$.keys') k WHERE c.id = ?1
             UNION SELECT m.key FROM segments s JOIN embeddings e ON e.segment_id = s.id
                   JOIN embedding_metadata m ON m.id = e.id WHERE s.collection = ?1"""
    return {name for (name,) in query(folder, sql, str(collection_id)) if not name.startswith(("#", "chroma:"))}


def indexes(folder: Path) -> Iterator[Path]:
    """Yield the folders of the vector indexes, including those of deleted collections, which Chroma leaves behind."""
    for path in folder.iterdir():
        if _UUID.fullmatch(path.name) and any((path / name).is_file() for name in INDEX_FILES):
            yield path


def remove_index(index: Path) -> None:
    """Remove Chroma's own files from an index's folder, and then the folder if it is empty or a link."""
    for name in INDEX_FILES:
        (index / name).unlink(missing_ok=True)
    if index.is_symlink():
        index.unlink()
    elif not any(index.iterdir()):
        index.rmdir()


def zero_unused(index: Path, *, normalised: bool) -> None:
    """Fill the unused room in an index's files with zeros.

    hnswlib saves the room it has not used yet straight from the heap, which may hold what was just forgotten.
    """
    version, _, _, count, size = _INDEX_HEADER.unpack_from((index / "header.bin").read_bytes())
    if version != 1:
        raise BackendError("Cannot purge: this version of Chroma has an unknown index format.")
    _zero_from(index / "data_level0.bin", count * size)
    _zero_from(index / "length.bin", count * 4 if normalised else 0)  # Only normalised vectors have a length there.


def _zero_from(path: Path, offset: int) -> None:
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.truncate(min(offset, size))
        file.truncate(size)
