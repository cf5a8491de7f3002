"""Going on with a keyring that lacks some of the data's keys, because the current one is lost.

A lost record was not erased: its key may survive wherever the lost keyring does. So nothing here
writes a marker, a tombstone or a receipt, and no key is destroyed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from unghost.errors import InvalidInput, KeyringError
from unghost.keyring.protocol import STAMP_SIZE, locked
from unghost.keyring.slots import KeyRef, Kind, State
from unghost.ledger import receipts
from unghost.ledger.chain import Event
from unghost.store import connections, recovery
from unghost.store.crypto import Row
from unghost.store.key_admin import rotation
from unghost.store.locations import Locations
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage

_EVERY_SLOT = range(1 << 62)


@dataclass(frozen=True)
class Loss:
    records: int
    other_keys: int  # Of namespaces and subjects.
    public_keys: int  # That verify receipts, and that only the ledger still has.
    mirrors_away: int  # Each may have what is missing here.

    def __bool__(self) -> bool:
        return bool(self.records or self.other_keys or self.public_keys)


def assess(where: Locations, clock: Callable[[], float]) -> Loss:
    with _locked(where, clock) as storage:
        return _loss(storage, *_keyless(storage))


def accept(where: Locations, clock: Callable[[], float], agreed: Loss) -> None:
    with _locked(where, clock) as storage:
        rows, groups = _keyless(storage)
        if _loss(storage, rows, groups) != agreed:
            raise InvalidInput("The home changed while you were asked, so nothing was removed. Try again.")
        for pem in rotation.missing_public_keys(storage):
            rotation.publish(where, storage, receipts.from_pem(pem)[0])
        # Backups still name those slots.
        storage.keyring.pass_over(storage.tables.slots_needed())
        with storage.transaction():
            storage.tables.remove(rows, groups)
            storage.journal.set_stamp(os.urandom(STAMP_SIZE))  # A key scan tidies up after them.
            storage.journal.append(Event.KEYS_LOST, lost=len(rows))
        recovery.recover(storage, thorough=True)


@contextmanager
def _locked(where: Locations, clock: Callable[[], float]) -> Iterator[Storage]:
    """Open and lock the storage without a `Home`, which would refuse a keyring that lacks keys."""
    with closing(connections.attach(where, clock)) as storage, locked(storage.keyring):
        if storage.was_replaced():
            raise KeyringError("The home's files were replaced just now. Try again.")
        try:
            recovery.recover(storage)  # It destroys again what was revived before it finds that keys are missing.
        except KeyringError:
            if storage.tables.slots_needed() <= storage.keyring.head().slots:
                raise
        yield storage


def _keyless(storage: Storage) -> tuple[list[Row], list[GroupRow]]:
    def is_lost(ref: KeyRef) -> bool:
        slot = storage.keyring.slot(ref.slot)
        return slot.state is not State.DAMAGED and slot.id != ref.id  # Damage may heal, and `forget` clears it.

    named = (row for row in storage.tables.groups_in(_EVERY_SLOT) if row.kind in (Kind.NAMESPACE, Kind.SUBJECT))
    groups = [row for row in named if is_lost(row.key_ref)]  # The key scan puts lost blocks and holds back.
    rows = (row for row in storage.tables.all_sealed() if any(map(is_lost, (row.key_ref, *row.group_refs()))))
    return [row._replace(sealed=None) for row in rows], groups


def _loss(storage: Storage, rows: list[Row], groups: list[GroupRow]) -> Loss:
    public_keys, away = rotation.missing_public_keys(storage), storage.keyring.unconfirmed([])
    return Loss(len(rows), len(groups), len(public_keys), len(away))
