"""The key folder: the keyring, the signing key, and marks that keep both out of backups."""

import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from unghost import disk
from unghost.errors import KeyringError, StorageError
from unghost.keyring import header

KEYRING = "keyring"
SIGNING_KEY = "signing-key.pem"

_MARKS = {
    ".gitignore": "*\n",
    ".nobackup": "",
    # The first line is fixed by the Cache Directory Tagging standard.
    "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n"
    "# Not a cache: these are unghost's keys. A backup of them would undo later forgets.\n",
}
_CREATION_LOCK = "create.lock"


def create_folder(folder: Path) -> None:
    """Make the keys unless they exist. The keyring comes last, so it marks a finished folder."""
    from filelock import FileLock  # Slow to import, and needed once in a home's life.

    disk.make_folder(folder, 0o700)
    _refuse_shared(folder)
    with FileLock(folder / _CREATION_LOCK, mode=0o600):
        if (folder / KEYRING).exists():
            return
        folder.chmod(0o700)
        for name, text in _MARKS.items():
            disk.create(folder / name, text.encode())
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        disk.create(folder / SIGNING_KEY, pem)
        disk.create(folder / KEYRING, header.new_file(header.Identity(os.urandom(16), os.urandom(32))))


def _refuse_shared(folder: Path) -> None:
    """The marks would hide a stranger's files from git and from backups."""
    ours = (KEYRING, SIGNING_KEY, _CREATION_LOCK, *_MARKS, "lost+found", ".DS_Store")
    if any(not entry.name.startswith(ours) for entry in folder.iterdir()):
        raise StorageError(f"{folder} holds other files. The keys need a folder of their own.")


def load_signing_key(folder: Path) -> Ed25519PrivateKey:
    path = folder / SIGNING_KEY
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise KeyringError(f"Cannot read the signing key {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise KeyringError(f"The signing key {path} is damaged.")
    return key
