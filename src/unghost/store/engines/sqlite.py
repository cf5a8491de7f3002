"""The data side in one SQLite file, with a sync at every commit."""

import os
import sqlite3
import struct
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from unghost import disk
from unghost.errors import RESTORE_ADVICE, StorageError
from unghost.ledger.receipts import Check
from unghost.store.engines.sqlite_schema import STEPS

FILE = "memory.db"
FORMAT = len(STEPS)

_APPLICATION_ID = int.from_bytes(b"ungh", "big")
_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = FAST;
PRAGMA temp_store = MEMORY;
PRAGMA trusted_schema = OFF;
PRAGMA cache_size = -32768;
PRAGMA journal_size_limit = 16777216;
"""
_ADVICE = {
    sqlite3.SQLITE_FULL: "Free some space and try again; nothing acknowledged was lost.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space; nothing acknowledged was lost.",
    sqlite3.SQLITE_READONLY: "The data folder must be writable, also for reading.",
    sqlite3.SQLITE_CANTOPEN: "The data folder must exist and be writable, also for reading.",
    sqlite3.SQLITE_BUSY: "Another program keeps the file locked.",
    sqlite3.SQLITE_LOCKED: "Another program keeps the file locked.",
    sqlite3.SQLITE_PROTOCOL: "Another program keeps the file locked.",
    sqlite3.SQLITE_PERM: "The data folder must be writable, also for reading.",
    sqlite3.SQLITE_NOLFS: "The file system cannot hold a file of this size.",
    sqlite3.SQLITE_NOMEM: "Free some memory and try again; nothing acknowledged was lost.",
    sqlite3.SQLITE_TOOBIG: "It is more than SQLite takes at once, so do it in parts. Nothing was changed.",
}

# From SQLite's file format: the database's shared range, and the index's dead man's switch.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


# One pin a file, since closing a second one would drop the other connections' locks in just that way.
_pins: "weakref.WeakValueDictionary[object, Pin]" = weakref.WeakValueDictionary()
_turns = threading.Lock()


class Damaged(StorageError):
    """The file itself is at fault, not its disk, its permissions or another program."""


class SqliteEngine:
    name = "data"
    lanes = 1

    def __init__(self, path: Path, *, new: bool = False) -> None:
        self._path, self._wal = str(path), f"{path}-wal"
        uri = f"{path.as_uri()}?mode={'rwc' if new else 'rw'}"
        self._pin: Pin | None = None
        self._opened = disk.file_id(self._path)
        self._inherited_log = disk.file_id(self._wal) is not None
        try:
            self._db = sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._failure(error) from None
        try:
            self._prepare(new)
        except BaseException:
            self.close()
            raise
        self._opened_wal = disk.file_id(self._wal)

    def _prepare(self, new: bool) -> None:
        self._recognise(new)
        if not new:
            if self.one("PRAGMA journal_mode") != ("wal",):
                # A backup that was put in place by hand. Its checksum would not hold for later copies.
                self.rows("DROP TABLE IF EXISTS manifest")
            self.one("PRAGMA journal_mode = WAL")
            self.one("SELECT 1 FROM state")  # Opens the log, which `was_replaced` watches.
            self._pin = pin(self._path)

    def _recognise(self, new: bool) -> None:
        self._script(_SETTINGS + (f"PRAGMA application_id = {_APPLICATION_ID};" if new else ""))
        if self.one("PRAGMA application_id") != (_APPLICATION_ID,):
            raise Damaged(f"{self._path} is damaged, or is not an unghost database.")
        self._upgrade()

    def _upgrade(self) -> None:
        (version,) = self.one("PRAGMA user_version")
        if not 0 <= version <= FORMAT:
            raise StorageError(f"The data has format {version}. Upgrade unghost to open it.")
        if version < FORMAT:
            try:
                self._script(f"BEGIN IMMEDIATE; {''.join(STEPS[version:])} PRAGMA user_version = {FORMAT}; COMMIT;")
            except StorageError:
                self.rollback()
                if self.one("PRAGMA user_version") != (FORMAT,):  # Or another process was first.
                    raise

    def _script(self, sql: str) -> None:
        try:
            self._db.executescript(sql)
        except (sqlite3.Error, UnicodeError) as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._pin = None  # First, so that the last connection can fold the log into the file.
        with suppress(sqlite3.Error):
            self._db.close()

    def was_replaced(self) -> bool:
        """Whether a commit would now go to a file that nobody else will ever open."""
        return disk.file_id(self._wal) != self._opened_wal or disk.file_id(self._path) != self._opened

    def rows(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        try:
            return self._db.execute(sql, arguments).fetchall()
        except (sqlite3.Error, UnicodeError) as error:
            raise self._failure(error) from None

    def expect(self, sql: str, arguments: Sequence[object] = ()) -> None:
        """Do nothing, since asking later costs no more."""

    def one(self, sql: str, arguments: Sequence[object] = ()) -> Any:
        rows = self.rows(sql, arguments)
        return rows[0] if rows else None

    def many(self, sql: str, arguments: Iterable[Sequence[object]]) -> None:
        try:
            self._db.executemany(sql, arguments)
        except (sqlite3.Error, UnicodeError) as error:
            raise self._failure(error) from None

    def begin(self, *, write: bool = True) -> None:
        self.rows("BEGIN IMMEDIATE" if write else "BEGIN")
        if write and self._inherited_log:
            self._write_log_again()

    def _write_log_again(self) -> None:
        """Rewrite an inherited log. SQLite recovers a commit whose sync failed, though the disk has a gap there."""
        try:
            with suppress(FileNotFoundError), closing(disk.File(self._wal)) as log:
                log.write_again()
        except OSError as error:
            self.rollback()
            raise StorageError(f"Cannot use {self._wal}: {error.strerror}. {_ADVICE[sqlite3.SQLITE_IOERR]}") from None
        self._inherited_log = False

    def commit(self) -> None:
        self.rows("COMMIT")

    def rollback(self) -> None:
        with suppress(sqlite3.Error):
            self._db.rollback()

    def index_ids(self) -> None:
        self.rows("CREATE INDEX IF NOT EXISTS records_by_id ON records (id)")

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        (usual,) = self.one("PRAGMA busy_timeout")
        try:
            self.one(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
            yield
        finally:
            self.one(f"PRAGMA busy_timeout = {usual}")

    def standbys_lacking(self, intent: int, *, wait: bool) -> int:
        return 0

    def checks(self) -> list[Check]:
        return []

    def is_intact(self) -> bool:
        return self.rows("PRAGMA integrity_check(1)") == [("ok",)]

    def _failure(self, error: Exception) -> StorageError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _ADVICE:
            return StorageError(f"Cannot use {self._path}: {error}. {_ADVICE[code]}")
        return Damaged(f"{self._path} is damaged. {RESTORE_ADVICE}")


# Keeping SQLite's claim on its files when the same process copies them.
#
# POSIX drops all of a process's locks on a file when any one handle to it is closed, as
# `shutil.copytree` does. Another process then takes itself for the only user, and truncates or
# deletes the log under us. Linux has locks that belong to one handle, so there we hold SQLite's
# two "in use" locks a second time.


class Pin:
    """Holds the locks for as long as something refers to it."""

    def __init__(self, path: str) -> None:
        if sys.platform == "linux":
            import fcntl

            for suffix, (start, length) in _IN_USE.items():
                with suppress(OSError):  # Without them we are as safe as any other user of SQLite.
                    fd = os.open(path + suffix, os.O_RDONLY)
                    weakref.finalize(self, os.close, fd)
                    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, start, length, 0))


def pin(path: str) -> Pin:
    identity = tuple(disk.file_id(path + suffix) for suffix in _IN_USE)
    with _turns:
        held = _pins[identity] = _pins.get(identity) or Pin(path)
    return held
