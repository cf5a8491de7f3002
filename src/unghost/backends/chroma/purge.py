"""The purge of a Chroma folder, which replaces its files with a copy. Nothing less clears its indexes.

The copy is built from the live records alone, and is proved to hold them all before anything is replaced.

The new vector indexes get new names and move in beside the old ones. One rename of the database then switches
from the old set to the new. So the folder is a whole store at every instant, and a kill leaves nothing to repair:
only spare files inside the folder, which a scan reads and the next purge removes.
"""

import os
import shutil
import sqlite3
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from unghost import disk
from unghost.backends.chroma import engine, layout
from unghost.backends.holders import holders, is_open_anywhere, refuse_if_held
from unghost.errors import BackendError

WORK = ".unghost-purge-"
_CLOSING_SECONDS = 2

_TEXT_INDEX = "embedding_fulltext_search"
_RECORD_TABLES = ("embedding_metadata_array", "embedding_metadata", "embeddings", "embeddings_queue", "max_seq_id")
# These are copied as rows: through the API, ids would change, and so would settings that it does not show.
_CATALOG = ("databases", "collections", "collection_metadata")


def purge(folder: Path) -> None:
    if (folder / layout.DATABASE).is_symlink():
        raise BackendError(f"Cannot purge while {layout.DATABASE} is a link: the file behind it would stay.")
    _refuse_if_open(folder)
    with _write_lock(folder):
        for leftover in folder.glob(f"{WORK}*"):
            shutil.rmtree(leftover)
        stamp, old = layout.stamp(folder), list(layout.indexes(folder))
        with tempfile.TemporaryDirectory(prefix=WORK, dir=folder) as work:
            draft = _verified_copy(folder, old, Path(work))
            refuse_if_held(folder / layout.DATABASE, extra="chroma")
            if layout.stamp(folder) != stamp:  # The lock does not stop another thread's client.
                raise BackendError("Cannot purge: the store was opened meanwhile. Nothing was replaced.")
            _switch(draft, folder)
    for index in old:
        layout.remove_index(index)
    disk.sync_path(folder)


def _refuse_if_open(folder: Path) -> None:
    _wait_for_closing(folder)
    refuse_if_held(folder / layout.DATABASE, *layout.indexes(folder), extra="chroma", by_this_process_too=True)
    if is_open_anywhere(folder / layout.DATABASE):  # It would go on reading and writing the old files.
        raise BackendError(
            "Cannot purge while a process of another user or container has the store open. Stop it, and purge again."
        )


def _wait_for_closing(folder: Path) -> None:
    """Wait briefly until this process has closed the database.

    A stopped engine closes it a moment later, on another thread.
    """
    deadline = time.monotonic() + _CLOSING_SECONDS
    while os.getpid() in holders(folder / layout.DATABASE, extra="chroma") and time.monotonic() < deadline:
        time.sleep(0.01)


@contextmanager
def _write_lock(folder: Path) -> Iterator[None]:
    """Hold the database's write lock.

    It keeps out other purges, and writers that cannot be seen from here, such as one in another container.
    """
    with closing(sqlite3.connect(folder / layout.DATABASE, timeout=1, isolation_level=None)) as database:
        try:
            # Chroma never sets WAL mode. If somebody did, the old log must not be applied to the new database.
            database.execute("PRAGMA journal_mode = DELETE")
            database.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            raise BackendError("Cannot purge: the store's database is locked or read-only.") from None
        yield


def _verified_copy(folder: Path, indexes: list[Path], work: Path) -> Path:
    """Build a copy of the live records in `work`, check it, and return its folder.

    Chroma writes even to read, so it reads a snapshot, and the store itself stays locked and untouched.
    """
    snapshot, draft = work / "old", work / "new"
    _copy_database(folder, snapshot)
    for index in indexes:
        shutil.copytree(index, snapshot / index.name, ignore=lambda _, names: set(names) - set(layout.INDEX_FILES))
    _build_copy(snapshot, draft)
    _verify_copy(snapshot, draft)
    _wait_for_closing(draft)
    shutil.rmtree(snapshot)
    return draft


def _copy_database(source: Path, target: Path) -> None:
    target.mkdir()
    with closing(layout.reader(source)) as reader, _writing(target) as writer:
        reader.backup(writer)


@contextmanager
def _writing(folder: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(folder / layout.DATABASE, timeout=30)) as database, database:
        yield database


def _build_copy(source: Path, draft: Path) -> None:
    _copy_database(source, draft)
    _empty(draft)
    with engine.opened(source) as old, engine.opened(draft) as new:
        for place in layout.collections(source):
            collection = engine.collection(new, *place)
            _fill(engine.collection(old, *place), collection)
            _scrub(collection)
    _restore_settings(source, draft)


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
    """Copy a collection's records, and leave the new index saved.

    An index that was never saved is written again, heap and all, by each process that opens it.
    """
    model = new.model
    new.api._modify(  # noqa: SLF001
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


def _verify_copy(source: Path, draft: Path) -> None:
    """Raise unless the copy has the store's records and settings.

    It starts new engines, so that it is the files that are compared.
    """
    with engine.opened(source) as old, engine.opened(draft) as new:
        for place in layout.collections(source):
            pages = zip_longest(engine.collection(old, *place).pages(), engine.collection(new, *place).pages())
            if not all(_same(before or {}, after or {}) for before, after in pages):
                raise BackendError("Cannot purge: the copy's records differ from the store's. Nothing was replaced.")
    for sql in (f"SELECT * FROM {table} ORDER BY 1, 2" for table in _CATALOG):
        if layout.query(source, sql) != layout.query(draft, sql):
            raise BackendError("Cannot purge: the copy's settings differ from the store's. Nothing was replaced.")


def _same(before: dict[str, engine.Record], after: dict[str, engine.Record]) -> bool:
    # A cosine index keeps a direction and a length, so a vector can come back off by a rounding error.
    return list(before) == list(after) and all(
        _exact_parts(record) == _exact_parts(after[flat])
        and np.allclose(record["embedding"], after[flat]["embedding"], rtol=1e-5, atol=1e-30, equal_nan=True)
        for flat, record in before.items()
    )


def _exact_parts(record: engine.Record) -> tuple[Any, ...]:
    """Return the parts of a record that a copy must keep exactly.

    The metadata is given by `repr`, since 1, 1.0 and True are equal here and not in Chroma.
    """
    return record.get("document"), record.get("uri"), repr(sorted(record.get("metadata", {}).items()))


def _switch(draft: Path, folder: Path) -> None:
    database, home = (folder / layout.DATABASE).stat(), folder.stat()
    for index in list(layout.indexes(draft)):
        for file in index.iterdir():
            _hand_over(file, database)
        _hand_over(index, home)
        disk.publish(index, folder / index.name)
    _hand_over(draft / layout.DATABASE, database)
    disk.publish(draft / layout.DATABASE, folder / layout.DATABASE)


def _hand_over(path: Path, like: os.stat_result) -> None:
    """Give a new file the owner and permissions of an old one, and sync it.

    The application must still be able to write after a purge by root, and nobody new may be able to read.
    """
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(path, -1, like.st_gid)
            os.chown(path, like.st_uid, -1)
    path.chmod(stat.S_IMODE(like.st_mode))
    disk.sync_path(path)
