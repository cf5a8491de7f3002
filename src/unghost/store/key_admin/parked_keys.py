"""Key folders on their way to a server: put out of use, read, and in the end overwritten or put back.

A parked keyring opens with no copy of the data, so no forget can reach it and miss the new one. Every step can be
repeated.
"""

from contextlib import closing, suppress
from pathlib import Path

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.keyring import enrolment, mirror_list, signing_key
from unghost.keyring import folder as key_folder
from unghost.keyring.file import KEYRING, FileKeyring
from unghost.keyring.mirror_list import MirrorState
from unghost.keyring.mirrors import MirroredKeyring
from unghost.keyring.paged.arrival import Contents

# The id first: other folders then take this one for away, and do not write its keyring anew.
_PARKED_FILES = {name: f"{name}.moving" for name in (mirror_list.ID, KEYRING)}
_KEYRING = _PARKED_FILES[KEYRING]
_SECRETS = (f"{signing_key.SIGNING_KEY}.new", signing_key.SIGNING_KEY, f"{KEYRING}.new", _KEYRING)


def all_folders(keyring: MirroredKeyring) -> list[Path]:
    """List the key folders, the one in use first, or refuse if one cannot be destroyed. The caller holds the lock."""
    mirrors = keyring.copies
    mirrors.compare()  # A mirror may have the last whole copy of a slot.
    for absent in mirrors.absences():
        raise InvalidInput(
            f"Key mirror {absent.number} {absent.why}, so its keys could not be destroyed, and nothing was moved. "
            "See: unghost keys list"
        )
    for copy in mirrors.copies:
        if copy.state is MirrorState.ABANDONED and enrolment.can_destroy(keyring, copy):
            raise InvalidInput(
                f"Key mirror {copy.number} was given up, but is back. Run: unghost keys drop {copy.number}"
            )
    return [folder.resolve() for folder in (keyring.folder, *(each.folder for each in mirrors.present.values()))]


def park(folders: list[Path]) -> None:
    for folder in filter(Path.is_dir, folders):
        _rename(folder, _PARKED_FILES)
    require_parked(folders)


def put_back(folders: list[Path]) -> list[Path]:
    """Returns the mirrors that are away. Those stay parked, and so count as away when they return."""
    away = [folder for folder in folders if not any((folder / name).exists() for name in (_KEYRING, KEYRING))]
    if folders and folders[0] in away:
        raise _away(folders[0])
    for folder in folders:
        if folder not in away:
            _rename(folder, {parked: name for name, parked in reversed(_PARKED_FILES.items())})
    return away


def _rename(folder: Path, names: dict[str, str]) -> None:
    for old, new in names.items():
        if (folder / old).exists():
            if (folder / new).exists():
                raise StorageError(f"{folder} has both {old} and {new}. A file was put there during the move.")
            disk.publish(folder / old, folder / new)


def require_parked(folders: list[Path]) -> None:
    for folder in folders:
        if not is_parked(folder):
            raise _away(folder)


def is_parked(folder: Path) -> bool:
    return (folder / _KEYRING).exists()


def _away(folder: Path) -> StorageError:
    return StorageError(f"The keys in {folder} are away. Is that disk mounted?")


def contents(folder: Path) -> Contents:
    with closing(FileKeyring(folder, disk.File(str(folder / _KEYRING)))) as keyring:
        keyring.lock.acquire(wait=True)  # For a call that began before it was parked.
        head, signer = keyring.head(), (signing_key.load(folder), tuple(signing_key.public_keys(folder).values()))
        return Contents(head, keyring.root_key, keyring.stamp(), signer, keyring.raw(range(head.slots)))


def overwrite(folders: list[Path]) -> None:
    """Overwrite the secrets in these folders, the one in use last.

    The files stay, full of zeroes, so that the next try can tell this folder from an empty mount point.
    """
    for folder in reversed(folders):
        require_parked([folder])
        for path in filter(Path.exists, (folder / name for name in _SECRETS)):
            with closing(disk.File(str(path))) as file:
                file.blank()


def clear(folders: list[Path]) -> None:
    """Remove the files that `overwrite` has left. Other files are left alone."""
    for folder in folders:
        with suppress(OSError):  # It may be a mount point, or hold someone's files.
            if (folder / _KEYRING).exists():
                for path in [path for path in folder.iterdir() if key_folder.is_ours(path)]:
                    path.unlink()
                for name in _PARKED_FILES.values():
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()
