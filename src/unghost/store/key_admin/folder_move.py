"""Moving a home without leaving a second keyring behind.

1. Leave a move marker at both ends, and rename the old data folder. From here neither end opens.
2. Copy the data, the policy and the keys, and check the copies.
3. Record that they are whole. Remove the old data, and overwrite the old keyring last.
4. Remove the new home's marker, which lets it open.

The markers say where an interrupted move stopped. No forget can run while two keyrings exist.
"""

import filecmp
import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.keyring import folder, mirror_list
from unghost.keyring.file import FileKeyring
from unghost.store import move_markers, policy_source
from unghost.store.engines import sqlite
from unghost.store.home import Home
from unghost.store.key_admin import mirrors
from unghost.store.locations import Locations
from unghost.store.move_markers import ARRIVING, LEFT, LOCK, PARKED, Departure, Move


def move(where: Locations, target: Path, clock: Callable[[], float]) -> Move:
    from filelock import FileLock

    source, target = Path(os.path.realpath(where.home)), Path(os.path.realpath(target))
    if not (source / LEFT).exists():
        Home(where, clock, create=False).close()
    with FileLock(source / LOCK):
        begun = move_markers.read(source / LEFT)
        if isinstance(begun, Departure):
            raise move_markers.refusal(source, begun)
        if begun and begun.target != str(target):
            if begun.copied:
                move_markers.refuse_moved(source)
            _turn_back(begun, source, Path(begun.target))
            if target == source:
                return Move(str(source), str(source), begun.with_keys)
        if where.database.exists():
            _fence(where, _planned(where, source, target), clock)
        return _carry_on(source, target)


def _planned(where: Locations, source: Path, target: Path) -> Move:
    keys = Path(os.path.realpath(where.keys)) if isinstance(where.keys_at, Path) else None
    if target.is_relative_to(source) or source.is_relative_to(target) or (keys and target.is_relative_to(keys)):
        raise InvalidInput("The new home must lie apart from the old one and from its keys.")
    if (source / "data").is_symlink():
        raise InvalidInput(f"{source / 'data'} is a link. Move the folder that it names by hand; it holds no keys.")
    # A folder that a home once left is as good as empty, and so is one that this move has only just claimed.
    allowed = {LEFT, LOCK, ARRIVING, f"{ARRIVING}.new", "lost+found", ".DS_Store"}
    claimed = move_markers.read(target / ARRIVING)
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - allowed):
        raise InvalidInput(f"{target} is not an empty folder.")
    if claimed and claimed.source != str(source):
        raise InvalidInput(f"Another home is being moved to {target}.")
    return Move(str(source), str(target), with_keys=keys == source / "keys")


def _fence(where: Locations, plan: Move, clock: Callable[[], float]) -> None:
    """Leave the markers and park the data. Running processes miss their database at each call, and find the note."""
    source, target = Path(plan.source), Path(plan.target)
    (source / LEFT).unlink(missing_ok=True)  # From a try that got no further.
    with closing(Home(where, clock, create=False)) as home, home.exclusive() as storage:
        mirrors.refuse_move_with_stray(storage)
        try:
            disk.make_folder(target)
            move_markers.write(target / ARRIVING, plan)
        except OSError as error:
            raise disk.failure(f"write to {target}, so nothing was moved", error) from None
        (target / LEFT).unlink(missing_ok=True)
        move_markers.write(source / LEFT, plan)
        storage.engine.close()
        try:
            (source / "data").rename(source / PARKED)
        except OSError as error:
            (source / LEFT).unlink()
            (target / ARRIVING).unlink()
            raise disk.failure(f"rename {source / 'data'}, so nothing was moved", error) from None
        disk.sync_path(source)


def _carry_on(source: Path, target: Path) -> Move:
    plan = move_markers.read(source / LEFT)
    if not isinstance(plan, Move):
        raise StorageError(f"There is no unghost home at {source}.")
    if not plan.copied:
        _require_claimed(plan, target)
        _copy_home(source, target, with_keys=plan.with_keys)
        move_markers.write(source / LEFT, plan := msgspec.structs.replace(plan, copied=True))
    arriving = move_markers.read(target / ARRIVING)
    if arriving and arriving.source == plan.source:
        _remove_home(source, PARKED, with_keys=plan.with_keys)
        (target / ARRIVING).unlink()
        disk.sync_path(target)
    elif not (target / "data").exists():  # What is left here may be the only copy.
        raise StorageError(f"The home was moved to {target}, but is not there. Is that disk mounted?")
    return plan


def _turn_back(plan: Move, source: Path, target: Path) -> None:
    """Give up a move whose copy is not whole, as when the new disk is too small."""
    _require_claimed(plan, target)
    _remove_home(target, "data", with_keys=plan.with_keys)
    if (source / PARKED).exists():
        (source / PARKED).rename(source / "data")
    (source / LEFT).unlink()
    disk.sync_path(source)
    (target / ARRIVING).unlink()


def _require_claimed(plan: Move, target: Path) -> None:
    if move_markers.read(target / ARRIVING) != plan:
        raise StorageError(f"The move to {target} was begun, but its note is not there. Is that disk mounted?")


# Copying a home's files, and removing them, for a move. Both can be repeated. Other files are left alone.


def _copy_home(source: Path, target: Path, *, with_keys: bool) -> None:
    _copy_data(source / PARKED, target / "data")
    if with_keys:
        _copy_keys(source / "keys", target / "keys")
    elif (source / "keys").is_symlink() and not (target / "keys").is_symlink():
        (target / "keys").symlink_to(os.path.realpath(source / "keys"), target_is_directory=True)
    if (source / policy_source.FILE).exists():
        _copy_file(source / policy_source.FILE, target / policy_source.FILE)
    disk.sync_path(target)


def _copy_data(old: Path, new: Path) -> None:
    if new.exists():
        shutil.rmtree(new)
    live = [sqlite.FILE + suffix for suffix in ("", "-wal", "-shm")]
    shutil.copytree(old, new, symlinks=True, ignore=shutil.ignore_patterns(*live), copy_function=_copy_file)
    try:
        # Through SQLite, since the last commits may be only in its log.
        with (
            closing(sqlite3.connect(f"{(old / sqlite.FILE).as_uri()}?mode=rw", uri=True, timeout=30)) as original,
            closing(sqlite3.connect(new / sqlite.FILE)) as copy,
        ):
            copy.execute("PRAGMA fullfsync = ON")
            original.backup(copy)
    except sqlite3.Error as error:
        raise StorageError(f"Cannot copy the data to {new}: {error}. Nothing was lost; run the move again.") from None
    shutil.copymode(old / sqlite.FILE, new / sqlite.FILE)
    disk.sync_path(new)


def _copy_keys(old: Path, new: Path) -> None:
    disk.make_folder(new, 0o700)
    folder.mark(new)
    for path in filter(folder.is_ours, old.iterdir()):
        _copy_file(path, new / path.name)
    with closing(FileKeyring(new)) as keyring:
        copies = mirror_list.load(new, keyring.home)
        moved = [copy.now(path=str(new), birthmark=mirror_list.birthmark(new)) for copy in copies if copy.is_in(old)]
        mirror_list.save(new, keyring.home, mirror_list.merged(copies, moved))
        if moved:  # So that the mirrors get the new list.
            keyring.set_mirroring(keyring.mirroring()._replace(token=os.urandom(16)))
            keyring.sync()
    disk.sync_path(new)


def _copy_file(old: str | Path, new: str | Path) -> None:
    shutil.copyfile(old, new)
    with closing(disk.File(str(new))) as file:
        file.sync()
    shutil.copymode(old, new)
    filecmp.clear_cache()
    if not filecmp.cmp(old, new, shallow=False):
        raise StorageError(f"{new} does not read back as it was written. Nothing was lost; run the move again.")


def _remove_home(home: Path, data: str, *, with_keys: bool) -> None:
    for name in (data, "locks"):
        with suppress(FileNotFoundError):
            shutil.rmtree(home / name)
    (home / policy_source.FILE).unlink(missing_ok=True)
    keys = home / "keys"
    if keys.is_symlink():
        keys.unlink()
    elif with_keys and keys.exists():
        folder.shred_keys(keys)
        for path in list(filter(folder.is_ours, keys.iterdir())):
            path.unlink()
        with suppress(OSError):  # It may be a mount point, or hold someone's files.
            keys.rmdir()
