"""SQLite files that are not a live home's: a backup, a damaged database, and the one that takes its place."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unghost import disk
from unghost.store.engines.sqlite import FILE, Damaged, SqliteEngine

_LOGS = ("-wal", "-shm", "-journal")


class Manifest(NamedTuple):
    format: int
    made_at: float
    digest: bytes


class BackupFile(SqliteEngine):
    """The same tables in one plain file, whichever engine the rows came from. Opening upgrades an older format."""

    def _prepare(self, new: bool) -> None:
        self._recognise(new)

    def add_manifest(self, manifest: Manifest) -> None:
        self.rows("CREATE TABLE manifest (format INTEGER NOT NULL, made_at REAL NOT NULL, digest BLOB NOT NULL)")
        self.rows("INSERT INTO manifest VALUES (?, ?, ?)", manifest)

    def manifest(self) -> Manifest | None:
        """Return the manifest, or None for a copy of a data folder, which has none."""
        if not self.one("SELECT 1 FROM sqlite_master WHERE name = 'manifest'"):
            return None
        match self.rows("SELECT format, made_at, digest FROM manifest"):
            case [(int(), float(), bytes()) as row]:
                return Manifest._make(row)
        raise Damaged("Its manifest is damaged.")


class Wreck(SqliteEngine):
    """For reading what is left. Each query may fail."""

    def _prepare(self, new: bool) -> None:
        # Despite its name, this is also what lets SQLite read a file that was cut short.
        with suppress(Damaged):
            self._script("PRAGMA writable_schema = ON; PRAGMA query_only = ON;")


def database_in(path: Path) -> Path:
    """Find the database of a copy that is named by its file, its data folder or its home."""
    return next((each for each in (path / FILE, path / "data" / FILE) if each.is_file()), path)


def copy_with_log(source: Path, target: Path) -> None:
    """Copy a database with its log, in which alone the last commits of a copied data folder may be."""
    shutil.copyfile(source, target)
    for suffix in ("-wal", "-journal"):
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{source}{suffix}", f"{target}{suffix}")


def successor(database: Path) -> Path:
    """Return the path at which a whole database waits until the one that it replaces is out of the way."""
    return database.with_name(f"{FILE}.restored")


def swap(database: Path, aside: Path) -> None:
    """Move the database aside, and put its successor in its place.

    It can be repeated. Nobody can open the home in the middle, and so no log meets the wrong database.
    """
    for suffix in ("", *_LOGS):
        if (old := Path(f"{database}{suffix}")).exists():
            disk.make_folder(aside)
            shutil.move(old, aside / old.name)
            disk.sync_path(aside)
    disk.sync_path(database.parent)
    disk.publish(successor(database), database)
