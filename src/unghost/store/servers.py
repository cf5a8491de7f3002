"""Opening the sides that are on servers. Their packages are extras, so each is imported when it is needed."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from unghost import disk
from unghost.keyring.protocol import Keyring
from unghost.keyring.vault import creating, head, signing_key
from unghost.keyring.vault.address import VaultAddress
from unghost.keyring.vault.client import Client
from unghost.keyring.vault.freshness import Data, View
from unghost.keyring.vault.keyring import VaultKeyring
from unghost.ledger import dsse
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine
from unghost.store.locations import Layout
from unghost.store.policy_row import PolicyRow
from unghost.store.sql.tables import Tables
from unghost.store.storage import PolicySource

LOCK = "lock"


class DataSide(NamedTuple):
    engine: Engine
    policy: PolicySource
    beacon: Data | None  # Only a server has one.


def has_data(address: PostgresAddress) -> bool:
    with ExitStack() as stack:
        return data_side(address, stack) is not None


def data_side(address: PostgresAddress, stack: ExitStack) -> DataSide | None:
    from unghost.store.engines.postgres.engine import Missing, PostgresEngine
    from unghost.store.engines.postgres.lock import Beacon

    try:
        engine = stack.enter_context(closing(PostgresEngine(address)))
    except Missing:
        return None
    if not engine.one("SELECT 1 FROM state"):  # Another client is making the home, or died while it did.
        return None
    beacon = Beacon(engine)
    return DataSide(engine, PolicyRow(engine, beacon.policy_edition), beacon)


def create_data(address: PostgresAddress, begin: Callable[[Engine], None]) -> None:
    from unghost.store.engines.postgres.engine import PostgresEngine

    with closing(PostgresEngine(address, create=True)) as engine:
        engine.one("SELECT pg_advisory_lock(?)::text", (engine.lock_number,))
        if not engine.one("SELECT 1 FROM state"):
            begin(engine)
        engine.one("SELECT pg_advisory_unlock(?)", (engine.lock_number,))


def has_keys(address: VaultAddress) -> bool:
    with closing(Client(address)) as client:
        return client.read(head.NAME) is not None


def create_keys(address: VaultAddress) -> None:
    with closing(Client(address)) as client:
        creating.create_if_new(client)


def key_side(
    where: Layout, address: VaultAddress, stack: ExitStack, data: DataSide | None
) -> tuple[Keyring, dsse.Signer]:
    client = stack.enter_context(closing(Client(address)))
    folder = where.data_at if isinstance(where.data_at, Path) else None
    keyring = VaultKeyring(client, (data and data.beacon) or _OneMachine(folder, data.engine if data else None))
    return keyring, dsse.Signer(
        lambda: dsse.SigningKeys(*signing_key.load(client)), lambda: keyring.follower.head.signer
    )


def signer_of(address: VaultAddress) -> dsse.Signer:
    with closing(Client(address)) as client:
        keys = dsse.SigningKeys(*signing_key.load(client))
    return dsse.Signer(lambda: keys)


class _OneMachine:
    """Data in a folder can be swapped without a trace, so every call reads Vault's head. The lock is a file's."""

    shared = False

    def __init__(self, home: Path | None, engine: Engine | None) -> None:
        self._home, self._engine = home, engine
        self._file: disk.File | None = None

    def look(self) -> View:
        return View(object(), b"folder", Tables(self._engine).slots_needed() if self._engine else 0)

    def acquire(self, wait: bool) -> View | None:
        if self._home is None:
            raise RuntimeError("A cluster's lock is its database's.")
        disk.make_folder(self._home)
        self._file = disk.File(str(self._home / LOCK), os.O_RDWR | os.O_CREAT)
        try:
            if self._file.lock.acquire(wait):
                return self.look()
        except BaseException:
            self.release()
            raise
        return self.release()

    def release_on_commit(self) -> None:
        """It would save nothing."""

    def release(self, *, look: bool = False) -> View | None:
        if self._file:
            self._file.close()
        self._file = None
        return None

    def note_leased(self, count: int) -> None:
        """The rows show it."""
