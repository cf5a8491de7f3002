"""Copying a home's files, and removing them, for a move. Both can be repeated. Other files are left alone."""

import filecmp
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from unghost import disk
from unghost.errors import StorageError
from unghost.keyring import folder, mirror_list
from unghost.keyring.file import FileKeyring
from unghost.store import policy_source
from unghost.store.engines import sqlite


def copy_home(source: Path, data: str, target: Path, *, with_keys: bool) -> None:
    _copy_data(source / data, target / "data")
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


def remove_home(home: Path, data: str, *, with_keys: bool) -> None:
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


def remove_departed(home: Path, data: str) -> None:
    """A cluster takes only the database, so whatever else lies in the data folder stays."""
    for suffix in ("-wal", "-shm", ""):
        (home / data / f"{sqlite.FILE}{suffix}").unlink(missing_ok=True)
    with suppress(OSError):
        (home / data).rmdir()
    shutil.rmtree(home / "locks", ignore_errors=True)
    (home / policy_source.FILE).unlink(missing_ok=True)
    if (home / "keys").is_symlink():
        (home / "keys").unlink()
