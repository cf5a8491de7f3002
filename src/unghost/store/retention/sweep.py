"""The sweep: destroying the keys of records that have expired, and judging open cases again."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Cause
from unghost.ledger.chain import Event, Operation
from unghost.ledger.receipts import Receipt
from unghost.store import read, replay, reserved
from unghost.store.crypto import Payload, Row
from unghost.store.erasure import cases, forget, holds, lineage
from unghost.store.erasure.holds import HELD_SUBJECTS, Keeper, was_placed
from unghost.store.erasure.select import terms_of
from unghost.store.names import Namespace
from unghost.store.records import SweepResult
from unghost.store.retention import max_age
from unghost.store.sql import journal
from unghost.store.sql.journal import CaseRow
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


def due_shadows(sides: Sides) -> Shadows:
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
            records=journal.logged_records(rows),
            **terms_of(sides, namespaces),
        )
    return forget.settle(sides, fresh=intent)[intent.position]


def sweep(sides: Sides) -> SweepResult:
    sides.policy_source.require_sound()
    max_age.run(sides)
    rejudged = forget.judge_open_cases(sides)
    done = run(sides)
    expired = sum(receipt.count for receipt in done.receipts)
    return SweepResult(expired, done.waiting, (*rejudged, *done.receipts), tuple(cases.open_cases(sides)), done.held)


def shadows(sides: Sides) -> Shadows:
    """What a sweep would find, past a new maximum age too. Under the lock, and it changes nothing."""
    if not max_age.is_due(sides):
        return due_shadows(sides)
    try:
        sides.engine.begin()
        max_age.clamp(sides, until=sides.clock())
        return due_shadows(sides)
    finally:
        sides.engine.rollback()


def release_hold(sides: Sides, hold_id: str) -> list[Receipt]:
    row = next((row for row in sides.tables.holds() if row.id.hex() == hold_id), None)
    if row is None and not was_placed(sides, hold_id):
        raise InvalidInput("No hold has this id. `unghost holds` lists those in force.")
    with sides.transaction():
        holds.free(sides, row)
        reserved.discard(sides, [(HELD_SUBJECTS, hold_id)])
        for position in sides.journal.open_cases():  # So that any later call finishes a release that is cut short.
            if sides.journal.entry(position).held:
                sides.journal.put_case(CaseRow(position, open=True, retry=True, interrupted=False))
    replay.advance(sides)
    finished = forget.judge_open_cases(sides)
    return [*finished, *(run(sides, kept_by=row).receipts if row else ())]
