"""Restoring a backup.

1. Check a private copy of the file.
2. If the home's data is missing, damaged or behind, put a database in its place that has the
   backup and all that could be salvaged. It is a restored home like any other, and pending.
3. In one transaction, set the records back and log the restore. What that undoes is saved first.

A crash leaves the home before or after a step, and the same command goes on from there.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.keyring.protocol import locked
from unghost.ledger.chain import Event
from unghost.rules.policy import Policy
from unghost.store import connections, move_markers, recovery
from unghost.store.backups import backup, reversion, salvage, soundness
from unghost.store.engines import sqlite_files
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import FILE, Damaged, SqliteEngine
from unghost.store.engines.sqlite_files import BackupFile, Wreck
from unghost.store.erasure import last_backup
from unghost.store.home import Home
from unghost.store.locations import Locations
from unghost.store.policy_source import PolicyFile
from unghost.store.sql import dump
from unghost.store.storage import Storage

REPLACED = "replaced"


class Found(StrEnum):
    """The state in which a restore found the home's own data."""

    WHOLE = "whole"
    MISSING = "missing"
    DAMAGED = "damaged"
    OLDER = "older"  # Than its keyring, or than the backup.


@dataclass(frozen=True)
class Restore:
    """What a restore did, or would do."""

    found: Found
    counts: reversion.Counts
    ledger_lost: int  # Positions between the ledger's end and the keyring's head.
    pending: bool
    saved: tuple[Path, ...]  # What it replaced.
    made_at: float | None  # Of the backup. None for a copy of the data folder.


@dataclass(frozen=True)
class Source:
    """A backup that was checked, with the home's keyring for reading only."""

    where: Locations
    storage: Storage
    made_at: float | None
    scratch: Path
    save_in: Path  # The folder for what the restore replaces.


class _NoPolicy:
    """A database's own may be lost with it, and checking a backup needs none."""

    policy = Policy()

    def follow(self) -> None: ...
    def require_sound(self) -> None: ...


class SqliteTarget:
    """The data of a home in a folder, as a restore sees it."""

    aside_suffix = "-data"

    def __init__(self, database: Path) -> None:
        self._database = database

    def __str__(self) -> str:
        return str(self._database)

    def data(self) -> AbstractContextManager[Engine | None]:
        return closing(SqliteEngine(self._database)) if self._database.exists() else nullcontext()

    @contextmanager
    def wreck(self) -> Iterator[Engine | None]:
        # After a crash in the swap, the successor has all that was salvaged.
        newer = next((path for path in (self._database, sqlite_files.successor(self._database)) if path.exists()), None)
        with closing(Wreck(newer)) if newer else nullcontext() as engine:
            yield engine

    def replace(self, rebuild: Callable[[Path], int], aside: Path) -> int:
        scratch = self._database.parent / "restoring"
        shutil.rmtree(scratch, ignore_errors=True)  # From a try that was cut short.
        disk.make_folder(scratch)
        try:
            lost = rebuild(scratch / FILE)
            SqliteEngine(scratch / FILE).close()  # It gets its log now, while nobody else can open it.
            disk.publish(scratch / FILE, sqlite_files.successor(self._database))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        sqlite_files.swap(self._database, aside)
        return lost


class PostgresTarget:
    """The data of a home in PostgreSQL. A restore replaces its rows in one transaction."""

    aside_suffix = "-data.db"

    def __init__(self, address: PostgresAddress, engine: Engine | None, scratch: Path) -> None:
        self._address, self._engine, self._scratch = address, engine, scratch

    def __str__(self) -> str:
        return str(self._address)

    def data(self) -> AbstractContextManager[Engine | None]:
        """Give the engine, or None if no table has a row."""
        engine = self._engine
        return nullcontext(engine if engine and any(_has_rows(engine, table) for table in dump.TABLES) else None)

    wreck = data

    def replace(self, rebuild: Callable[[Path], int], aside: Path) -> int:
        if (engine := self._engine) is None:
            raise RuntimeError("Only a plan leaves a database without tables.")
        lost = rebuild(draft := self._scratch / "draft")
        with self.data() as old:
            if old:
                _set_aside(old, aside)
        with closing(BackupFile(draft)) as file:
            engine.begin()
            for table in dump.TABLES:
                engine.rows(f"DELETE FROM {table.name}")
            dump.digest(file, copy_to=engine)
            engine.commit()
        return lost


_Target = SqliteTarget | PostgresTarget


@contextmanager
def checked(where: Locations, file: Path, clock: Callable[[], float], save_in: Path | None = None) -> Iterator[Source]:
    """Check a private copy of a backup, and yield it as the source of a restore.

    What is replaced is saved under the home, or beside the backup if the home is no folder.
    """
    file, folder = _backup_at(where, file), where.data_at if isinstance(where.data_at, Path) else None
    with ExitStack() as stack:
        keyring, signer = connections.key_side(where, stack, None)
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="unghost-restore-")))
        sqlite_files.copy_with_log(file, scratch / "backup")
        try:
            engine = stack.enter_context(closing(BackupFile(scratch / "backup")))
            policy = PolicyFile(folder) if folder else _NoPolicy()
            storage = Storage(engine, keyring, signer, policy, clock)
            made_at = _require_restorable(storage, engine, file)
        except Damaged as error:
            reason = "" if str(scratch) in str(error) else f" {error}"
            raise InvalidInput(f"{file} is damaged, or is no unghost backup.{reason} Nothing was changed.") from None
        if save_in:
            backup.require_apart(where, save_in)
        yield Source(where, storage, made_at, scratch, save_in or (folder or file.parent) / REPLACED)


def _backup_at(where: Locations, named: Path) -> Path:
    if in_folder := isinstance(where.data_at, Path):
        move_markers.refuse_moved(where.home)
    file = sqlite_files.database_in(named)
    if not file.is_file():
        raise InvalidInput(f"There is no backup at {file}.")
    if in_folder and disk.file_id(str(file)) == disk.file_id(str(where.database)):
        raise InvalidInput("That is the home's own data. To accept it as it is, run: unghost restore --finish")
    return file


def _require_restorable(storage: Storage, engine: BackupFile, file: Path) -> float | None:
    manifest = engine.manifest()
    if manifest and manifest.format != backup.FORMAT:
        raise InvalidInput(f"{file} has format {manifest.format}. Upgrade unghost to restore it.")
    if soundness.is_foreign(storage):
        raise InvalidInput(f"{file} is another home's backup: this home's keyring cannot open it.")
    digest = soundness.require_sound(storage)
    if manifest is None:
        soundness.require_whole_rows(storage)
    elif manifest.digest != digest:
        raise Damaged("Its rows do not match its checksum.")
    return manifest.made_at if manifest else None


def plan(source: Source) -> Restore:
    """Say what `restore` would do."""
    with _locked(source, create=False) as target:
        found = _examine(source, target)
        if found is not Found.WHOLE:
            lost = _rebuild(source, target, draft := source.scratch / "draft")
            with closing(SqliteEngine(draft)) as engine:
                return Restore(found, _trial(source.storage.beside(engine), source), lost, True, (), source.made_at)
    with (
        closing(Home(source.where, source.storage.clock, create=False)) as home,
        home.exclusive(thorough=True) as storage,
    ):
        return Restore(
            found, _trial(storage, source), 0, bool(storage.journal.state().restore_pending), (), source.made_at
        )


def _trial(storage: Storage, source: Source) -> reversion.Counts:
    try:
        storage.engine.begin()
        return reversion.revert(storage, storage.beside(source.storage.engine))
    finally:
        storage.engine.rollback()


def restore(source: Source, *, may_undo: bool) -> Restore:
    lost, saved = 0, []
    with _locked(source, create=True) as target:
        if (found := _examine(source, target)) is not Found.WHOLE:
            aside = _unused_name(source, target.aside_suffix)
            lost = target.replace(partial(_rebuild, source, target), aside)
            saved += [aside] if aside.exists() else []
    with (
        closing(Home(source.where, source.storage.clock, create=False)) as home,
        home.exclusive(thorough=True) as storage,
    ):
        pending = bool(storage.journal.state().restore_pending)
        with storage.transaction():
            counts = reversion.revert(storage, storage.beside(source.storage.engine))
            if counts.undone and not may_undo:
                raise InvalidInput("Somebody wrote to the home just now, so no record was set back. Try again.")
            saved += [_save(source)] if counts.undone else []
            last_backup.note(storage, source.storage.journal.tip()[0])  # No backup has its own note.
            _log(storage, pending)
        storage.cache.clear()
        recovery.recover(storage, thorough=True)
    return Restore(found, counts, lost, pending, tuple(saved), source.made_at)


def _log(storage: Storage, pending: bool) -> None:
    entry, _ = storage.journal.append(Event.RESTORED)
    storage.journal.set_restored(entry.position, pending=pending)
    if not pending:
        storage.journal.append(Event.RESTORE_FINISHED)


def _save(source: Source) -> Path:
    """Back up the data as it was before the open transaction, which another connection still sees."""
    target = _unused_name(source, ".db")
    disk.make_folder(target.parent)
    with closing(connections.attach(source.where, source.storage.clock)) as before:
        backup.write(before, target)
    return target


def _unused_name(source: Source, suffix: str) -> Path:
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(source.storage.clock()))
    names = (source.save_in / f"{moment}-{number}{suffix}" for number in count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def _locked(source: Source, *, create: bool) -> Iterator[_Target]:
    where, keyring = source.where, source.storage.keyring
    with ExitStack() as stack:
        if isinstance(where.data_at, Path) or isinstance(where.keys_at, Path):  # A cluster's lock is its database's.
            stack.enter_context(locked(keyring))
        if isinstance(where.data_at, Path):
            move_markers.refuse_moved(where.home)
            target: _Target = SqliteTarget(where.database)
        else:
            target = stack.enter_context(_locked_database(where.data_at, source.scratch, create=create))
        if keyring.was_replaced():
            raise StorageError("The keyring was replaced just now. Try again.")
        keyring.poll_head()
        yield target


def _examine(source: Source, target: _Target) -> Found:
    with suppress(Damaged), target.data() as engine:
        if engine is None:
            return Found.MISSING
        storage = source.storage.beside(engine)
        if soundness.is_foreign(storage):
            raise StorageError(f"{target} is the data of another home than this keyring's and this backup's.")
        soundness.require_sound(storage)
        position, digest = storage.journal.tip()
        same = source.storage.journal.link(position)
        overtaken = same and same.hash == digest and source.storage.journal.tip()[0] > position
        return Found.OLDER if overtaken or not storage.journal.reaches(storage.keyring.head()) else Found.WHOLE
    return Found.DAMAGED


def _rebuild(source: Source, target: _Target, draft: Path) -> int:
    """Build a database from the backup and what is left of the data. Returns how much of the ledger is lost."""
    draft.unlink(missing_ok=True)
    with closing(SqliteEngine(draft, new=True)) as engine, target.wreck() as wreck:
        storage = source.storage.beside(engine)
        salvage.rebuild(storage, source.storage, wreck)
        head = storage.keyring.head()
        return 0 if storage.journal.reaches(head) else max(head.position - storage.journal.tip()[0], 1)


@contextmanager
def _locked_database(address: PostgresAddress, scratch: Path, *, create: bool) -> Iterator[PostgresTarget]:
    """Open the database under the lock that clients take turns on. With `create`, an empty one gets its tables."""
    from unghost.store.engines.postgres.engine import Missing, PostgresEngine

    try:
        engine = PostgresEngine(address, create=create)
    except Missing:
        engine = None
    with closing(engine) if engine else nullcontext():  # The lock, and any open transaction, go with the session.
        if engine:
            engine.lock()
        yield PostgresTarget(address, engine, scratch)
        if engine:
            engine.unlock()


def _has_rows(engine: Engine, table: dump.Table) -> bool:
    return engine.one(f"SELECT 1 FROM {table.name} LIMIT 1") is not None


def _set_aside(old: Engine, aside: Path) -> None:
    """Copy the rows to a file as they are, and so unchecked and without a manifest."""
    disk.make_folder(aside.parent)
    with closing(BackupFile(aside, new=True)) as file:
        file.begin()
        dump.digest(old, copy_to=file)
        file.commit()
    disk.sync_path(aside.parent)
