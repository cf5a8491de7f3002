"""Renewing records, and destroying the keys of those that have expired."""

import os

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Cause
from unghost.ledger.chain import Event, Operation
from unghost.ledger.receipts import Receipt
from unghost.store import issuing, reading, settling
from unghost.store.home import Home
from unghost.store.names import Namespace
from unghost.store.records import SweepResult
from unghost.store.sealing import Row
from unghost.store.sides import Sides

_BATCH = 10_000


def renew(sides: Sides, key: str, namespace: Namespace, ttl: float | None) -> bool:
    opened = reading.find(sides, key, namespace)
    if opened:
        row = opened.row._replace(expires_at=None if ttl is None else sides.clock() + ttl)
        with sides.transaction():
            sides.tables.update(row.resealed(opened.keys, opened.payload))
    return opened is not None


def note_read(home: Home, opened: reading.Opened) -> reading.Opened:
    return opened


def sweep(sides: Sides) -> SweepResult:
    rejudged = settling.judge_open_cases(sides)
    due = sides.tables.expired_slots(sides.clock())
    # Restored data may lack a renewal or a hold, and a destroyed key cannot be brought back.
    slots = [] if sides.journal.standing().restore_pending else due
    expiries = []
    for start in range(0, len(slots), _BATCH):
        if rows := [row for slot in slots[start : start + _BATCH] if (row := _truly_expired(sides, slot))]:
            expiries.append(_expire(sides, rows))
    expired = sum(receipt.count for receipt in expiries)
    return SweepResult(expired, len(due) - expired, (*rejudged, *expiries), tuple(issuing.open_cases(sides)))


def _truly_expired(sides: Sides, slot: int) -> Row | None:
    """Opening a row proves its expiry, so a flipped bit cannot sweep a live record away."""
    row = sides.tables.record(slot)
    try:
        reading.open_row(sides, row)
    except DamagedRecord:
        return None
    return row._replace(sealed=None)


def _expire(sides: Sides, rows: list[Row]) -> Receipt:
    with sides.transaction():
        sides.tables.remove(rows)
        intent, _ = sides.journal.append(
            Event.INTENT,
            transaction=os.urandom(16).hex(),
            operation=Operation.EXPIRE,
            matched=True,
            cause=Cause.EXPIRED,
            records=settling.logged_records(rows),
            scope=sides.policy.scope,
        )
    return settling.settle(sides, fresh=intent)[intent.position]
