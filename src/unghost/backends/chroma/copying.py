"""Building a Chroma folder that holds only the live records of another, and proving that it holds them all."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from unghost.backends.chroma import engine, layout
from unghost.errors import BackendError

_TEXT_INDEX = "embedding_fulltext_search"
_RECORD_TABLES = ("embedding_metadata_array", "embedding_metadata", "embeddings", "embeddings_queue", "max_seq_id")
# These are copied as rows: through the API, ids would change, and so would settings that it does not show.
_CATALOG = ("databases", "collections", "collection_metadata")


def copy_database(source: Path, target: Path) -> None:
    target.mkdir()
    with closing(layout.reader(source)) as reader, _writing(target) as writer:
        reader.backup(writer)


def build(source: Path, draft: Path) -> None:
    copy_database(source, draft)
    _empty(draft)
    with engine.opened(source) as old, engine.opened(draft) as new:
        for place in layout.collections(source):
            collection = engine.collection(new, *place)
            _fill(engine.collection(old, *place), collection)
            _scrub(collection)
    _restore_settings(source, draft)


def verify(source: Path, draft: Path) -> None:
    """With new engines, so that it is the files that are compared."""
    with engine.opened(source) as old, engine.opened(draft) as new:
        for place in layout.collections(source):
            pages = zip_longest(engine.collection(old, *place).pages(), engine.collection(new, *place).pages())
            if not all(_same(before or {}, after or {}) for before, after in pages):
                raise BackendError("Cannot purge: the copy's records differ from the store's. Nothing was replaced.")
    for sql in (f"SELECT * FROM {table} ORDER BY 1, 2" for table in _CATALOG):
        if layout.query(source, sql) != layout.query(draft, sql):
            raise BackendError("Cannot purge: the copy's settings differ from the store's. Nothing was replaced.")


@contextmanager
def _writing(folder: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(folder / layout.DATABASE, timeout=30)) as database, database:
        yield database


def _empty(draft: Path) -> None:
    with _writing(draft) as database:
        tables = dict(database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
        for table in tables.keys() & _RECORD_TABLES:
            database.execute(f"DELETE FROM {table}")
        database.execute(f"DROP TABLE {_TEXT_INDEX}")  # Deleting its rows would only add to the index.
        database.execute(tables[_TEXT_INDEX])
        # An index's folder is named after its segment. New names let the old and the new stand side by side.
        for (old,) in database.execute("SELECT id FROM segments WHERE scope = 'VECTOR'").fetchall():
            new = str(uuid.uuid4())
            database.execute("UPDATE segments SET id = ? WHERE id = ?", (new, old))
            database.execute("UPDATE segment_metadata SET segment_id = ? WHERE segment_id = ?", (new, old))
        database.commit()
        database.execute("VACUUM")


def _fill(old: engine.Collection, new: engine.Collection) -> None:
    """Leave the index saved. One that never was is written again, heap and all, by each process that opens it."""
    model = new.model
    new.api._modify(
        model.id, new_configuration={"hnsw": {"sync_threshold": 1}}, tenant=model.tenant, database=model.database
    )
    for page in old.pages():
        new.upsert(page)


def _scrub(collection: engine.Collection) -> None:
    sql = "SELECT id FROM segments WHERE scope = 'VECTOR' AND collection = ?"
    [(segment,)] = layout.query(collection.folder, sql, str(collection.model.id))
    if not collection.blank():
        space = collection.model.configuration_json["hnsw"]["space"]
        layout.zero_unused(collection.folder / segment, normalised=space == "cosine")


def _restore_settings(source: Path, draft: Path) -> None:
    rows = layout.query(source, "SELECT config_json_str, schema_str, id FROM collections")
    with _writing(draft) as database:
        database.executemany("UPDATE collections SET config_json_str = ?, schema_str = ? WHERE id = ?", rows)


def _same(before: dict[str, engine.Record], after: dict[str, engine.Record]) -> bool:
    # A cosine index keeps a direction and a length, so a vector can come back off by a rounding error.
    return list(before) == list(after) and all(
        _exact_parts(record) == _exact_parts(after[flat])
        and np.allclose(record["embedding"], after[flat]["embedding"], rtol=1e-5, atol=1e-30, equal_nan=True)
        for flat, record in before.items()
    )


def _exact_parts(record: engine.Record) -> tuple[Any, ...]:
    """By `repr`, since 1, 1.0 and True are equal here and not in Chroma."""
    return record.get("document"), record.get("uri"), repr(sorted(record.get("metadata", {}).items()))
