"""Writing the data side to one file. It takes no lock: the rows come from one snapshot."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.keyring import mirror_list
from unghost.store import key_scan
from unghost.store.backups import soundness
from unghost.store.engines.sqlite import Damaged
from unghost.store.engines.sqlite_files import BackupFile, Manifest
from unghost.store.erasure import last_backup
from unghost.store.locations import Locations
from unghost.store.sql import dump
from unghost.store.storage import Storage

FORMAT = 1


@dataclass(frozen=True)
class Backup:
    file: Path
    rows: int  # Sealed records, with the expired, the held and unghost's own.
    ledger_position: int
    size: int


def require_apart(where: Locations, target: Path) -> None:
    real = Path(os.path.realpath(target))
    in_keys = isinstance(where.keys_at, Path) and real.is_relative_to(os.path.realpath(where.keys))
    if in_keys or any((up / mirror_list.ID).exists() for up in real.parents):
        raise InvalidInput("A backup must lie apart from the keys: a copy of both would undo later forgets.")
    if isinstance(where.data_at, Path) and real.is_relative_to(os.path.realpath(where.database.parent)):
        raise InvalidInput("A backup must lie apart from the data folder, or it is lost with it.")


def require_place(where: Locations, target: Path) -> None:
    require_apart(where, target)
    if os.path.lexists(target):
        raise _taken(target)
    if not target.parent.is_dir():
        raise InvalidInput(f"The folder {target.parent} does not exist.")


def back_up(storage: Storage, target: Path) -> Backup:
    """Write a backup that the owner asked for, and note it in the home."""
    made = write(storage, target)
    last_backup.try_to_note(storage, made.ledger_position)
    return made


def write(storage: Storage, target: Path) -> Backup:
    try:
        with TemporaryDirectory(prefix=".unghost-backup-", dir=target.parent) as scratch:
            made = Backup(target, *_draft(storage, draft := Path(scratch) / "unfinished"))
            key_scan.sync_labels(storage)  # By them, older data finds the records that this copy has.
            _publish(draft, target)
    except OSError as error:
        raise disk.failure(f"write {target}", error) from None
    except Damaged as error:
        raise StorageError(f"No backup was written, because the data is damaged. {error}") from None
    return made


def _draft(storage: Storage, draft: Path) -> tuple[int, int, int]:
    with closing(BackupFile(draft, new=True)) as file, storage.snapshot():
        file.begin()
        digest = dump.digest(storage.engine, copy_to=file)
        file.add_manifest(Manifest(FORMAT, storage.clock(), digest))
        file.commit()
    with closing(BackupFile(draft)) as file:
        copy = storage.beside(file)
        if soundness.require_sound(copy) != digest:
            raise StorageError("The backup does not read back as it was written. Check its disk.")
        (rows,) = file.one("SELECT count(*) FROM records WHERE version > 0")
        return rows, copy.journal.tip()[0], draft.stat().st_size


def _publish(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)  # Unlike a rename, it fails if the name is taken.
    except OSError:
        if os.path.lexists(target):
            raise _taken(target) from None
        draft.rename(target)  # Some file systems have no links.
    disk.sync_path(target.parent)


def _taken(target: Path) -> InvalidInput:
    return InvalidInput(f"{target} exists already, and a backup replaces nothing. Give the name of a new file.")
