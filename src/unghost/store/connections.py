"""Opening a home's data and keys together, and making a new home."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

from unghost import disk
from unghost.errors import NO_HOME, KeyringError, StorageError
from unghost.keyring import file, folder, places, servers, signing_key
from unghost.keyring.file import FileKeyring
from unghost.keyring.mirrors import MirroredKeyring
from unghost.keyring.paged import head
from unghost.keyring.paged import signing_key as paged_signing_key
from unghost.keyring.paged.freshness import Data, View
from unghost.keyring.paged.keyring import PagedKeyring, create_keyring
from unghost.keyring.paged.store import Address
from unghost.keyring.protocol import Keyring, locked
from unghost.ledger import chain, receipts
from unghost.store import move_markers
from unghost.store.engines import sqlite
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.folder_lock import LOCK, FolderLock
from unghost.store.locations import Locations
from unghost.store.policy_source import LastGood, PolicyFile, PolicyRow, PolicySource
from unghost.store.sql.journal import Journal
from unghost.store.storage import Storage


def create_if_new(where: Locations, clock: Callable[[], float]) -> None:
    """Make a home if there is none. Keys come first, so data without a keyring always means a lost one."""
    if has_data(where):
        return
    if isinstance(where.data_at, Path):
        move_markers.refuse_moved(where.home)
    if not _has_keys(where):
        _refuse_leftover_data(where)
        if not isinstance(where.keys_at, Path):
            _create_server_keys(where.keys_at)
        elif folder.create_folder(where.keys) and (risk := places.risk(where.keys, "The new home's key folder")):
            logging.getLogger("unghost").warning("%s Keep the keys elsewhere, with keys= or --keys.", risk)
    with ExitStack() as stack:
        keyring, signer = key_side(where, stack, None)
        if keyring.traits.on_server and keyring.head().position:  # Their data is elsewhere, or about to be restored.
            return
        if isinstance(where.data_at, Path):
            _create_folder_data(where, keyring, signer, clock)
        elif keyring.head().position == 0:
            create_server_data(where.data_at, lambda engine: _begin(engine, keyring, signer, clock))


def has_data(where: Locations) -> bool:
    return where.database.exists() if isinstance(where.data_at, Path) else _server_has_data(where.data_at)


def _has_keys(where: Locations) -> bool:
    if isinstance(where.keys_at, Path):
        move_markers.refuse_moved_keys(where.keys)
        return (where.keys / file.KEYRING).exists()
    return _server_has_keys(where.keys_at)


def _refuse_leftover_data(where: Locations) -> None:
    left = isinstance(where.data_at, Path) and any(where.database.parent.rglob(f"{sqlite.FILE}*"))
    # The keyring is asked about last, since another process may be making this home right now.
    if left and not _has_keys(where):
        raise KeyringError(f"{where.database.parent} holds part of a home, but there is no keyring in {where.keys_at}.")


def _create_folder_data(
    where: Locations, keyring: Keyring, signer: receipts.Signer, clock: Callable[[], float]
) -> None:
    with locked(keyring):
        move_markers.refuse_moved(where.home)  # A move may have held the lock.
        if where.database.exists() or keyring.head().position:
            return
        disk.make_folder(where.database.parent)
        draft = where.database.with_name(f"{sqlite.FILE}.new")
        for leftover in where.database.parent.glob(f"{draft.name}*"):
            leftover.unlink()
        with closing(SqliteEngine(draft, new=True)) as engine:
            _begin(engine, keyring, signer, clock)
            engine.one("PRAGMA journal_mode = WAL")
        disk.publish(draft, where.database)


def _begin(engine: Engine, keyring: Keyring, signer: receipts.Signer, clock: Callable[[], float]) -> None:
    engine.begin()
    Journal(engine, clock, signer).begin_home(keyring.home, keyring.stamp())
    engine.commit()


def attach(where: Locations, clock: Callable[[], float], policy: LastGood | None = None) -> Storage:
    """Open both sides, and check that they belong together."""
    with ExitStack() as on_failure:
        data = _data_side(where, on_failure, policy)
        keyring, signer = key_side(where, on_failure, data)
        storage = Storage(data.engine, keyring, signer, data.policy, clock)
        _require_same_home(where, storage)
        if isinstance(keyring, MirroredKeyring):
            keyring.copies.logged = storage.journal.highest_mirror
            _keep_public_key(where, signer)
        elif isinstance(keyring, PagedKeyring):
            with suppress(KeyringError):  # A client that may only read changes nothing, so it closes no case either.
                keyring.declare()
        on_failure.pop_all()
    return storage


def require_fit(storage: Storage) -> None:
    """Refuse a key server that would lose the keys. It is asked once, as a memory is opened."""
    if isinstance(keyring := storage.keyring, PagedKeyring):
        found = keyring.store.require_fit(new=False)
        with suppress(KeyringError):  # A client that may only read still opens. Each forget looks again.
            keyring.note_replica(found)


class DataSide(NamedTuple):
    engine: Engine
    policy: PolicySource
    lock: Data | None  # Only a server has one.


def _data_side(where: Locations, stack: ExitStack, policy: LastGood | None) -> DataSide:
    if not isinstance(where.data_at, Path):
        return _server_data_side(where.data_at, stack, policy) or _no_data(where)
    move_markers.refuse_moved(where.home)
    if not where.database.exists():
        _no_data(where)
    return DataSide(stack.enter_context(closing(SqliteEngine(where.database))), PolicyFile(where.home, policy), None)


def key_side(where: Locations, stack: ExitStack, data: DataSide | None) -> tuple[Keyring, receipts.Signer]:
    """Open the keyring and the signer. Without `data`, mirrors are left alone and a cluster cannot be locked."""
    if not isinstance(where.keys_at, Path):
        return _server_key_side(where, where.keys_at, stack, data)
    move_markers.refuse_moved_keys(where.keys)
    keyring = MirroredKeyring(where.keys, where.unused_key_folder) if data else FileKeyring(where.keys)
    return stack.enter_context(closing(keyring)), signer_of(where)


def signer_of(where: Locations) -> receipts.Signer:
    if not isinstance(where.keys_at, Path):
        return _server_signer(where.keys_at)
    if isinstance(where.data_at, Path) and not where.keys.exists():
        move_markers.refuse_moved(where.home)
        if not where.database.exists():
            _no_data(where)
    move_markers.refuse_moved_keys(keys := where.keys)
    return receipts.Signer(
        lambda: receipts.SigningKeys(signing_key.load(keys), tuple(signing_key.public_keys(keys).values())),
        partial(signing_key.edition, str(keys)),
    )


def _keep_public_key(where: Locations, signer: receipts.Signer) -> None:
    """Store the public key where an early home lacks it, or losing the private one would void its receipts."""
    if not signer.keys.published:
        with suppress(OSError):
            signing_key.publish(where.keys, signer.public_key)


def _no_data(where: Locations) -> NoReturn:
    if not _has_keys(where):
        raise StorageError(NO_HOME.format(where.data_at))
    missing = where.database if isinstance(where.data_at, Path) else f"The data in {where.data_at}"
    raise StorageError(
        f"{missing} is missing, but {where.keys_at} holds a home's keys. Run `unghost restore BACKUP`. "
        "To start anew, use another place for the keys."
    )


def _require_same_home(where: Locations, storage: Storage) -> None:
    if storage.journal.state().home != storage.keyring.home:
        raise KeyringError(f"The keyring in {where.keys_at} belongs to another home. Put this home's keyring back.")
    first = storage.journal.link(1)
    created = chain.parse(first) if first else None
    if created and created.signer != storage.signer.fingerprint and not _was_rotated(storage, created):
        raise KeyringError(f"The signing key in {where.keys_at} belongs to another home.")


def _was_rotated(storage: Storage, created: chain.Entry) -> bool:
    """Whether the signing key follows from this home's first. Older data does not know the current one."""
    if not storage.keyring.traits.on_server:
        return storage.signer.public_key in storage.signer.keys.published
    # There the public keys are in the same secret, so another home's would vouch for itself.
    named = {entry.signer for entry in (created, *storage.journal.entries(chain.Event.SIGNER_CHANGED))}
    return not named.isdisjoint(map(receipts.fingerprint, storage.signer.trusted()))


# The sides that are on servers. Their packages are extras, so each is imported when it is needed.


def _server_has_data(address: PostgresAddress) -> bool:
    with ExitStack() as stack:
        return _server_data_side(address, stack) is not None


def _server_data_side(address: PostgresAddress, stack: ExitStack, policy: LastGood | None = None) -> DataSide | None:
    from unghost.store.engines.postgres.engine import Missing, PostgresEngine
    from unghost.store.engines.postgres.lock import PostgresLock

    try:
        engine = stack.enter_context(closing(PostgresEngine(address)))
    except Missing:
        return None
    if not engine.one("SELECT 1 FROM state"):  # Another client is making the home, or died while it did.
        return None
    lock = PostgresLock(engine)
    return DataSide(engine, PolicyRow(engine, lock.policy_edition, policy), lock)


def create_server_data(address: PostgresAddress, begin: Callable[[Engine], None]) -> None:
    from unghost.store.engines.postgres.engine import PostgresEngine

    with closing(PostgresEngine(address, create=True)) as engine:
        engine.lock()
        if not engine.one("SELECT 1 FROM state"):
            begin(engine)
        engine.unlock()


@contextmanager
def data_locked(where: Locations) -> Iterator[None]:
    """Take the lock that lies with the data, without opening the keys."""
    if isinstance(where.data_at, Path):
        with closing(disk.File(str(where.home / LOCK), os.O_RDWR | os.O_CREAT)) as file:
            file.lock.acquire(wait=True)
            yield
        return
    from unghost.store.engines.postgres.engine import PostgresEngine

    with closing(PostgresEngine(where.data_at)) as engine:  # After a failure the lock goes with the session.
        engine.lock()
        yield
        engine.unlock()


def _server_has_keys(address: Address) -> bool:
    with closing(servers.connect(address)) as store:
        return store.read(head.NAME) is not None


def _create_server_keys(address: Address) -> None:
    with closing(servers.connect(address)) as store:
        create_keyring(store)


def _server_key_side(
    where: Locations, address: Address, stack: ExitStack, data: DataSide | None
) -> tuple[Keyring, receipts.Signer]:
    store = stack.enter_context(closing(servers.connect(address)))
    if isinstance(where.data_at, Path):
        lock: Data = FolderLock(where.home, data.engine if data else None)
    else:
        lock = (data and data.lock) or cast(Data, _NoLock())
    keyring = PagedKeyring(store, lock, where.unused_key_folder)
    stack.callback(keyring.lock.closed.set)
    return keyring, receipts.Signer(
        lambda: receipts.SigningKeys(*paged_signing_key.load(store)), lambda: keyring.follower.head.signer
    )


class _NoLock:
    """Stands in for a cluster's database while its keys are opened alone, which is only to read them.

    Its view never stays the same, so every call reads the head. Nothing takes the lock, so it has no methods for that.
    """

    shared = True

    def look(self) -> View:
        return View(object(), b"", 0)


def _server_signer(address: Address) -> receipts.Signer:
    with closing(servers.connect(address)) as store:
        keys = receipts.SigningKeys(*paged_signing_key.load(store))
    return receipts.Signer(lambda: keys)
