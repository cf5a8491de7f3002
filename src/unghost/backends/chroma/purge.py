"""Replacing a Chroma folder's files with a copy of its live records. Nothing less clears its indexes.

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
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from unghost import disk
from unghost.backends.chroma import copying, layout
from unghost.backends.holders import holders, refuse_if_held
from unghost.errors import BackendError

WORK = ".unghost-purge-"
_CLOSING_SECONDS = 2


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


def _wait_for_closing(folder: Path) -> None:
    """A stopped engine closes its database a moment later, on another thread."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    while os.getpid() in holders(folder / layout.DATABASE, extra="chroma") and time.monotonic() < deadline:
        time.sleep(0.01)


@contextmanager
def _write_lock(folder: Path) -> Iterator[None]:
    """Keeps out other purges, and writers that cannot be seen from here, such as one in another container."""
    with closing(sqlite3.connect(folder / layout.DATABASE, timeout=1, isolation_level=None)) as database:
        try:
            # Chroma never sets WAL mode. If somebody did, the old log must not be applied to the new database.
            database.execute("PRAGMA journal_mode = DELETE")
            database.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            raise BackendError("Cannot purge: the store's database is locked or read-only.") from None
        yield


def _verified_copy(folder: Path, indexes: list[Path], work: Path) -> Path:
    """Chroma writes even to read, so it reads a snapshot, and the store itself stays locked and untouched."""
    snapshot, draft = work / "old", work / "new"
    copying.copy_database(folder, snapshot)
    for index in indexes:
        shutil.copytree(index, snapshot / index.name, ignore=lambda _, names: set(names) - set(layout.INDEX_FILES))
    copying.build(snapshot, draft)
    copying.verify(snapshot, draft)
    _wait_for_closing(draft)
    shutil.rmtree(snapshot)
    return draft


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
    """The application must still be able to write after a purge by root, and nobody new to read."""
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(path, -1, like.st_gid)
            os.chown(path, like.st_uid, -1)
    path.chmod(stat.S_IMODE(like.st_mode))
    disk.sync_path(path)
