"""The signing key of a key folder, and the public halves of all that it has had.

A public key's file never changes, and its name starts with its turn. Of two folders' private
keys, the one with the later turn is the current one.
"""

import os
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from unghost import disk
from unghost.errors import KeyringError

SIGNING_KEY = "signing-key.pem"
PUBLIC = "public-"

_ADVICE = "Put it back, or make a new one with: unghost keys rotate"


def load(folder: Path) -> Ed25519PrivateKey:
    path = folder / SIGNING_KEY
    try:
        key = _parse(path.read_bytes()) or _parse(path.read_bytes())  # Twice: the first may have met a rotation.
    except OSError as error:
        raise KeyringError(f"Cannot read the signing key {path}: {error.strerror}. {_ADVICE}") from None
    if key is None:
        raise KeyringError(f"The signing key {path} is damaged. {_ADVICE}")
    return key


def edition(folder: str) -> object:
    """Return something that differs after a rotation, and is cheap to ask for."""
    try:
        key, listing = os.stat(f"{folder}/{SIGNING_KEY}"), os.stat(folder)
    except OSError:
        return None
    return key.st_ino, key.st_mtime_ns, listing.st_mtime_ns


def public_keys(folder: Path) -> dict[str, Ed25519PublicKey]:
    """Load the public keys by file name, oldest first."""
    found = {}
    for path in sorted(folder.glob(f"{PUBLIC}*.pem")):
        with suppress(OSError, ValueError, UnsupportedAlgorithm):  # `doctor` finds the receipts that need it.
            if isinstance(key := serialization.load_pem_public_key(path.read_bytes()), Ed25519PublicKey):
                found[path.name] = key
    return found


def publish(folder: Path, key: Ed25519PublicKey) -> None:
    """Trust a key from now on, as the latest."""
    known = public_keys(folder)
    if key not in known.values():
        turns = [int(turn) for name in known if (turn := name.removeprefix(PUBLIC)[:6]).isdecimal()]
        name = f"{PUBLIC}{max(turns, default=0) + 1:06}-{sha256(key.public_bytes_raw()).hexdigest()[:16]}.pem"
        _write_public(folder / name, key)


def install(folder: Path, key: Ed25519PrivateKey) -> None:
    """Sign with this key from now on, and overwrite the one before."""
    publish(folder, key.public_key())
    path = folder / SIGNING_KEY
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    if os.name == "nt" or not path.exists():  # Windows cannot replace a file that is open.
        disk.create(path, pem)
        return
    with closing(disk.File(str(path))) as old:
        disk.create(path, pem)
        old.blank()


def share(one: Path, other: Path) -> None:
    """Give both folders every public key, and the later of their private keys."""
    held = {folder: public_keys(folder) for folder in (one, other)}
    known = dict(sorted((held[one] | held[other]).items()))
    for folder, has in held.items():
        for name in known.keys() - has.keys():
            _write_public(folder / name, known[name])
    private = {folder: _load_or_none(folder) for folder in held}
    pairs = [key for public in known.values() for key in private.values() if key and key.public_key() == public]
    for folder, key in private.items():
        if pairs and (key is None or key.public_key() != pairs[-1].public_key()):
            install(folder, pairs[-1])


def _load_or_none(folder: Path) -> Ed25519PrivateKey | None:
    try:
        return load(folder)
    except KeyringError:
        return None


def _write_public(path: Path, key: Ed25519PublicKey) -> None:
    disk.create(path, key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo))


def _parse(pem: bytes) -> Ed25519PrivateKey | None:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, password=None), Ed25519PrivateKey):
            return key
    return None
