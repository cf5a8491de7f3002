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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.keyring.file import FileKeyring
from unghost.ledger.chain import Event
from unghost.store import attaching, recovery
from unghost.store.aging.policy_file import PolicyFile
from unghost.store.backups import backing_up, reverting, salvaging, soundness
from unghost.store.custody import signposts
from unghost.store.engines import sqlite_files
from unghost.store.engines.sqlite import FILE, Damaged, SqliteEngine
from unghost.store.engines.sqlite_files import BackupFile, Wreck
from unghost.store.home import Home
from unghost.store.layout import Layout
from unghost.store.sides import Sides
from unghost.store.sql.journal import Journal
from unghost.store.sql.tables import Tables

REPLACED = "replaced"


class Found(StrEnum):
    WHOLE = "whole"
    MISSING = "missing"
    DAMAGED = "damaged"
    OLDER = "older"  # Than its keyring, or than the backup.


@dataclass(frozen=True)
class Outcome:
    found: Found
    counts: reverting.Counts
    ledger_lost: int  # Positions between the ledger's end and the keyring's head.
    pending: bool
    saved: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Source:
    """A backup that was checked, with the home's keyring for reading only."""

    where: Layout
    sides: Sides
    made_at: float | None
    scratch: Path


@contextmanager
def checked(where: Layout, file: Path, clock: Callable[[], float]) -> Iterator[Source]:
    signposts.refuse_moved(where.home)
    file = sqlite_files.database_in(file)
    if not file.is_file():
        raise InvalidInput(f"There is no backup at {file}.")
    if disk.file_id(str(file)) == disk.file_id(str(where.database)):
        raise InvalidInput("That is the home's own data. To accept it as it is, run: unghost restore --finish")
    with ExitStack() as stack:
        keyring, signer = stack.enter_context(closing(FileKeyring(where.keys))), attaching.signer_of(where)
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="unghost-restore-")))
        sqlite_files.copy_with_log(file, scratch / "backup")
        try:
            engine = stack.enter_context(closing(BackupFile(scratch / "backup")))
            journal = Journal(engine, clock, signer)
            sides = Sides(engine, Tables(engine), journal, keyring, signer, PolicyFile(where.home), clock)
            made_at = _require_restorable(sides, engine, file)
        except Damaged as error:
            reason = "" if str(scratch) in str(error) else f" {error}"
            raise InvalidInput(f"{file} is damaged, or is no unghost backup.{reason} Nothing was changed.") from None
        yield Source(where, sides, made_at, scratch)


def _require_restorable(sides: Sides, engine: BackupFile, file: Path) -> float | None:
    manifest = engine.manifest()
    if manifest and manifest.format != backing_up.FORMAT:
        raise InvalidInput(f"{file} has format {manifest.format}. Upgrade unghost to restore it.")
    if soundness.is_foreign(sides):
        raise InvalidInput(f"{file} is another home's backup: this home's keyring cannot open it.")
    digest = soundness.require_sound(sides)
    if manifest is None:
        soundness.require_whole_rows(sides)
    elif manifest.digest != digest:
        raise Damaged("Its rows do not match its checksum.")
    return manifest.made_at if manifest else None


def plan(source: Source) -> Outcome:
    """What `restore` would do."""
    with _locked(source):
        found = _examine(source)
        if found is not Found.WHOLE:
            lost = _rebuild(source, draft := source.scratch / "draft")
            with closing(SqliteEngine(draft)) as engine:
                return Outcome(found, _trial(soundness.beside(source.sides, engine), source), lost, pending=True)
    with closing(Home(source.where, source.sides.clock, create=False)) as home, home.exclusive(thorough=True) as sides:
        return Outcome(found, _trial(sides, source), 0, bool(sides.journal.standing().restore_pending))


def _trial(sides: Sides, source: Source) -> reverting.Counts:
    try:
        sides.engine.begin()
        return reverting.revert(sides, soundness.beside(sides, source.sides.engine))
    finally:
        sides.engine.rollback()


def restore(source: Source, *, may_undo: bool) -> Outcome:
    lost, saved = 0, []
    with _locked(source):
        if (found := _examine(source)) is not Found.WHOLE:
            lost = _replace_data(source, aside := _unused_name(source, "-data"))
            saved += [aside] if aside.exists() else []
    with closing(Home(source.where, source.sides.clock, create=False)) as home, home.exclusive(thorough=True) as sides:
        pending = bool(sides.journal.standing().restore_pending)
        with sides.transaction():
            counts = reverting.revert(sides, soundness.beside(sides, source.sides.engine))
            if counts.undone and not may_undo:
                raise InvalidInput("Somebody wrote to the home just now, so no record was set back. Try again.")
            saved += [_save(source)] if counts.undone else []
            _log(sides, pending)
        sides.cache.clear()
        recovery.reconcile(sides, thorough=True)
    return Outcome(found, counts, lost, pending, tuple(saved))


def _log(sides: Sides, pending: bool) -> None:
    entry, _ = sides.journal.append(Event.RESTORED)
    sides.journal.set_restored(entry.position, pending=pending)
    if not pending:
        sides.journal.append(Event.RESTORE_FINISHED)


def _save(source: Source) -> Path:
    """Another connection still sees the data as it was before the open transaction."""
    target = _unused_name(source, ".db")
    disk.make_folder(target.parent)
    with closing(attaching.attach(source.where, source.sides.clock)) as before:
        backing_up.write(before, target)
    return target


def _unused_name(source: Source, suffix: str) -> Path:
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(source.sides.clock()))
    names = (source.where.home / REPLACED / f"{moment}-{number}{suffix}" for number in count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def _locked(source: Source) -> Iterator[None]:
    keyring = source.sides.keyring
    keyring.lock.acquire(wait=True)
    try:
        signposts.refuse_moved(source.where.home)
        if keyring.was_replaced():
            raise StorageError("The keyring was replaced just now. Try again.")
        yield
    finally:
        keyring.lock.release()


def _examine(source: Source) -> Found:
    database = source.where.database
    if not database.exists():
        return Found.MISSING
    with suppress(Damaged), closing(SqliteEngine(database)) as engine:
        sides = soundness.beside(source.sides, engine)
        if soundness.is_foreign(sides):
            raise StorageError(f"{database} is the data of another home than this keyring's and this backup's.")
        soundness.require_sound(sides)
        position, digest = sides.journal.tip()
        same = source.sides.journal.link(position)
        overtaken = same and same.hash == digest and source.sides.journal.tip()[0] > position
        return Found.OLDER if overtaken or not soundness.reaches(sides, sides.keyring.head()) else Found.WHOLE
    return Found.DAMAGED


def _rebuild(source: Source, draft: Path) -> int:
    """Returns how much of the ledger is lost."""
    database = source.where.database
    # After a crash in the swap, the successor has all that was salvaged.
    newer = next((path for path in (database, sqlite_files.successor(database)) if path.exists()), None)
    draft.unlink(missing_ok=True)
    with ExitStack() as stack:
        sides = soundness.beside(source.sides, stack.enter_context(closing(SqliteEngine(draft, new=True))))
        salvaging.rebuild(sides, source.sides, stack.enter_context(closing(Wreck(newer))) if newer else None)
        head = sides.keyring.head()
        return 0 if soundness.reaches(sides, head) else max(head.position - sides.journal.tip()[0], 1)


def _replace_data(source: Source, aside: Path) -> int:
    database = source.where.database
    scratch = database.parent / "restoring"
    shutil.rmtree(scratch, ignore_errors=True)  # From a try that was cut short.
    disk.make_folder(scratch)
    try:
        lost = _rebuild(source, scratch / FILE)
        SqliteEngine(scratch / FILE).close()  # It gets its log now, while nobody else can open it.
        disk.publish(scratch / FILE, sqlite_files.successor(database))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    sqlite_files.swap(database, aside)
    return lost
