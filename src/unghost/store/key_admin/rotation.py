"""Replacing the key that signs receipts.

The ledger names the new key before it is installed. So a crash in between leaves the old key in
use, as a key folder that was rolled back does, and `doctor` reports both.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from unghost.errors import KeyringError
from unghost.keyring import file, signing_key
from unghost.keyring.file import FileKeyring
from unghost.keyring.paged import signing_key as paged_signing
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.protocol import locked
from unghost.keyring.stray import STRAY
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event
from unghost.store import connections, replay
from unghost.store.home import Home
from unghost.store.key_admin.mirrors import mirrored
from unghost.store.locations import Locations
from unghost.store.storage import Storage


def rotate(where: Locations, clock: Callable[[], float]) -> tuple[str, tuple[str, ...]]:
    """Returns the new key's id, and the mirrors that still hold the old key. A folder's old key may be lost."""
    stand_in = _replace_if_lost(where) if isinstance(where.keys_at, Path) else None
    with closing(Home(where, clock, create=False)) as home, home.exclusive() as storage:
        key = stand_in or Ed25519PrivateKey.generate()
        identity = receipts.fingerprint(key.public_key())
        publish(where, storage, key.public_key())
        with storage.transaction():
            storage.journal.append(Event.SIGNER_CHANGED, signer=identity, public_key=receipts.to_pem(key.public_key()))
        replay.advance(storage)  # This also makes the mirrors that are away catch up later.
        _install(where, storage, key)
        has_stray = storage.keyring.stray_folder()
        return identity, storage.keyring.unconfirmed([]) + ((f"{STRAY} may have it",) if has_stray else ())


def publish(where: Locations, storage: Storage, key: Ed25519PublicKey) -> None:
    if isinstance(keyring := storage.keyring, PagedKeyring):
        paged_signing.publish(keyring.store, keyring.follower, key)
    else:
        signing_key.publish(where.keys, key)


def _install(where: Locations, storage: Storage, key: Ed25519PrivateKey) -> None:
    if isinstance(keyring := storage.keyring, PagedKeyring):
        paged_signing.install(keyring.store, keyring.follower, key)
        return
    mirrors = mirrored(storage).copies
    if mirrors.others:
        mirrors.touch()
    signing_key.install(where.keys, key)
    mirrors.compare()


def signers(storage: Storage) -> list[Entry]:
    """List the ledger's entries that name a signing key, oldest first."""
    sql = "SELECT position FROM ledger WHERE event IN (?, ?) ORDER BY position"
    positions = storage.engine.rows(sql, (Event.CREATED.value, Event.SIGNER_CHANGED.value))
    links = (storage.journal.link(position) for (position,) in positions)
    return [entry for link in links if link and (entry := chain.parse(link))]


def is_retired(storage: Storage) -> bool:
    """Whether the signing key in use was replaced. Older data does not know the current key, which is no fault."""
    return storage.signer.fingerprint in [entry.signer for entry in signers(storage)[:-1]]


def missing_public_keys(storage: Storage) -> list[str]:
    """List the public keys that the ledger has and the key folder lacks.

    The data cannot vouch for them; only the owner can.
    """
    known = set(map(receipts.fingerprint, storage.signer.trusted()))
    return [entry.public_key for entry in signers(storage) if entry.public_key and entry.signer not in known]


def _replace_if_lost(where: Locations) -> Ed25519PrivateKey | None:
    """Install and return a new signing key if the folder's is lost, since no home opens without one."""
    if not ((where.keys / file.KEYRING).exists() and connections.has_data(where)):
        return None
    with closing(FileKeyring(where.keys)) as keyring, locked(keyring):
        with suppress(KeyringError):
            signing_key.load(where.keys)
            return None
        signing_key.install(where.keys, key := Ed25519PrivateKey.generate())
        return key
