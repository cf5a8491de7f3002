"""The key folder: the keyring, the signing key, and marks that keep both out of backups."""

import os
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from unghost import disk
from unghost.errors import StorageError
from unghost.keyring import file, mirror_list, signing_key
from unghost.keyring.file import KEYRING

_MARKS = {
    ".gitignore": "*\n",
    ".nobackup": "",
    # The first line is fixed by the Cache Directory Tagging standard.
    "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n"
    "# Not a cache: these are unghost's keys. A backup of them would undo later forgets.\n",
}
_CREATION_LOCK = "create.lock"


def create_folder(folder: Path) -> bool:
    """Make the keys unless they exist, and return whether it did. The keyring comes last, so it marks the end."""
    from filelock import FileLock  # Slow to import, and needed once in a home's life.

    disk.make_folder(folder, 0o700)
    refuse_shared(folder)
    with FileLock(folder / _CREATION_LOCK, mode=0o600):
        if (folder / KEYRING).exists():
            return False
        if (folder / mirror_list.ID).exists():
            raise StorageError(f"{folder} is or was a key mirror of another home. New keys need an empty folder.")
        mark(folder)
        signing_key.install(folder, Ed25519PrivateKey.generate())
        disk.create(folder / KEYRING, file.new_file(file.Identity(os.urandom(16), os.urandom(32))))
    return True


def mark(folder: Path) -> None:
    folder.chmod(0o700)
    for name, text in _MARKS.items():
        disk.create(folder / name, text.encode())


def refuse_shared(folder: Path) -> None:
    """Refuse a folder that holds other files, which the marks would hide from git and from backups."""
    if any(not (is_ours(entry) or entry.name in ("lost+found", ".DS_Store")) for entry in folder.iterdir()):
        raise StorageError(f"{folder} holds other files. The keys need a folder of their own.")


def is_ours(path: Path) -> bool:
    name = path.name.removesuffix(".new")
    ours = (
        KEYRING,
        f"{KEYRING}.lock",
        signing_key.SIGNING_KEY,
        mirror_list.LIST,
        mirror_list.ID,
        _CREATION_LOCK,
        *_MARKS,
    )
    return name in ours or (name.startswith(signing_key.PUBLIC) and name.endswith(".pem"))


def shred_keys(folder: Path) -> None:
    """Overwrite and remove the secrets. The keyring goes last, so while it is there the work is not done."""
    for name in (signing_key.SIGNING_KEY, KEYRING):
        disk.shred(folder / f"{name}.new")
        disk.shred(folder / name)
