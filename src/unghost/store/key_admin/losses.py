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
from unghost.store.locations import Layout
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Sides

_EVERY_SLOT = range(1 << 62)


@dataclass(frozen=True)
class Loss:
    records: int
    other_keys: int  # Of namespaces and subjects.
    public_keys: int  # That verify receipts, and that only the ledger still has.
    mirrors_away: int  # Each may have what is missing here.

    def __bool__(self) -> bool:
        return bool(self.records or self.other_keys or self.public_keys)


def assess(where: Layout, clock: Callable[[], float]) -> Loss:
    with _locked(where, clock) as sides:
        return _loss(sides, *_keyless(sides))


def accept(where: Layout, clock: Callable[[], float], agreed: Loss) -> None:
    with _locked(where, clock) as sides:
        rows, scopes = _keyless(sides)
        if _loss(sides, rows, scopes) != agreed:
            raise InvalidInput("The home changed while you were asked, so nothing was removed. Try again.")
        for pem in rotation.missing_public_keys(sides):
            rotation.publish(where, sides, receipts.from_pem(pem)[0])
        # Backups still name those slots.
        sides.keyring.pass_over(sides.tables.slots_needed())
        with sides.transaction():
            sides.tables.remove(rows, scopes)
            sides.journal.set_stamp(os.urandom(STAMP_SIZE))  # A survey tidies up after them.
            sides.journal.append(Event.KEYS_LOST, lost=len(rows))
        recovery.reconcile(sides, thorough=True)


@contextmanager
def _locked(where: Layout, clock: Callable[[], float]) -> Iterator[Sides]:
    """A `Home` would refuse to open."""
    with closing(connections.attach(where, clock)) as sides, locked(sides.keyring):
        if sides.was_replaced():
            raise KeyringError("The home's files were replaced just now. Try again.")
        try:
            recovery.reconcile(sides)  # It destroys again what was revived before it finds that keys are missing.
        except KeyringError:
            if sides.tables.slots_needed() <= sides.keyring.head().slots:
                raise
        yield sides


def _keyless(sides: Sides) -> tuple[list[Row], list[ScopeRow]]:
    def is_lost(ref: KeyRef) -> bool:
        slot = sides.keyring.slot(ref.slot)
        return slot.state is not State.DAMAGED and slot.id != ref.id  # Damage may heal, and `forget` clears it.

    named = (row for row in sides.tables.scopes_in(_EVERY_SLOT) if row.kind in (Kind.NAMESPACE, Kind.SUBJECT))
    scopes = [row for row in named if is_lost(row.key_ref)]  # The survey puts lost blocks and holds back.
    rows = (row for row in sides.tables.all_sealed() if any(map(is_lost, (row.key_ref, *row.scope_refs()))))
    return [row._replace(sealed=None) for row in rows], scopes


def _loss(sides: Sides, rows: list[Row], scopes: list[ScopeRow]) -> Loss:
    public_keys, away = rotation.missing_public_keys(sides), sides.keyring.unconfirmed([])
    return Loss(len(rows), len(scopes), len(public_keys), len(away))
