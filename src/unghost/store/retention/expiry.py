"""Destroying the keys of records that have expired."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Cause
from unghost.ledger.chain import Event, Operation
from unghost.ledger.receipts import Receipt
from unghost.store import read
from unghost.store.crypto import Payload, Row
from unghost.store.erasing import settling
from unghost.store.erasure import lineage
from unghost.store.erasure.holds import Keeper
from unghost.store.erasure.select import terms_of
from unghost.store.names import Namespace
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Sides

_BATCH = 10_000


class Expiry(NamedTuple):
    receipts: tuple[Receipt, ...]
    waiting: int  # Left in place: a restore is pending, or the record is damaged.
    held: int


@dataclass(frozen=True)
class Shadows:
    """Records that have expired and whose keys still exist."""

    count: int
    held: int  # Apart from those: kept by a legal hold.
    oldest: float | None  # The earliest expiry among `count`.


def run(sides: Sides, kept_by: ScopeRow | None = None) -> Expiry:
    """All that is due, or only what a released hold had kept."""
    due, keeper = sides.tables.expired_slots(sides.clock()), Keeper(sides)
    # Restored data may lack a renewal, and a destroyed key cannot be brought back.
    slots = [] if sides.journal.standing().restore_pending else due
    wanted = Keeper(sides, [kept_by]) if kept_by else None
    receipts, held = [], 0
    for start in range(0, len(slots), _BATCH):
        rows, namespaces = [], set()
        for row, payload in _truly_expired(sides, slots[start : start + _BATCH]):
            if _covered(keeper, payload):
                held += 1
            elif wanted is None or _covered(wanted, payload):
                rows.append(row._replace(sealed=None))
                namespaces.add(payload.namespace if payload else ())
        if rows:
            receipts.append(_expire(sides, rows, namespaces))
    return Expiry(tuple(receipts), len(due) - held - sum(receipt.count for receipt in receipts), held)


def shadows(sides: Sides) -> Shadows:
    keeper, expiries, held = Keeper(sides), [], 0
    for row, payload in _truly_expired(sides, sides.tables.expired_slots(sides.clock())):
        if _covered(keeper, payload):
            held += 1
        elif payload and payload.namespace[:1] != ("",):
            expiries.append(row.expires_at or 0.0)
    return Shadows(len(expiries), held, min(expiries, default=None))


def _truly_expired(sides: Sides, slots: list[int]) -> Iterator[tuple[Row, Payload | None]]:
    """Opening a row proves its expiry, so a flipped bit cannot sweep a live record away."""
    for row in sides.tables.whole(slots):
        try:
            opened = read.open_kept(sides, row)
        except DamagedRecord:
            continue
        yield row, opened.payload if opened else None


def _covered(keeper: Keeper, payload: Payload | None) -> bool:
    return payload is not None and keeper.covers(payload.namespace, payload.key, payload.subjects)


def _expire(sides: Sides, rows: list[Row], namespaces: set[Namespace]) -> Receipt:
    with sides.transaction():
        sides.tables.remove(rows)
        if sides.tables.ties().edges:
            lineage.outlive(sides, rows)
            lineage.prune(sides, rows)
        intent, _ = sides.journal.append(
            Event.INTENT,
            transaction=os.urandom(16).hex(),
            operation=Operation.EXPIRE,
            matched=True,
            cause=Cause.EXPIRED,
            records=settling.logged_records(rows),
            **terms_of(sides, namespaces),
        )
    return settling.settle(sides, fresh=intent)[intent.position]
