"""The sweep: destroying the keys of records that have expired, and judging open cases again."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Cause
from unghost.ledger.chain import Event, Operation
from unghost.ledger.receipts import Receipt
from unghost.rules.names import Namespace
from unghost.store import read, replay, reserved
from unghost.store.crypto import Payload, Row
from unghost.store.erasure import cases, forget, holds, lineage
from unghost.store.erasure.holds import HELD_SUBJECTS, ActiveHolds, was_placed
from unghost.store.erasure.select import terms_of
from unghost.store.records import SweepResult
from unghost.store.retention import max_age
from unghost.store.sql import journal
from unghost.store.sql.journal import CaseRow
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage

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


def run(storage: Storage, kept_by: GroupRow | None = None) -> Expiry:
    """All that is due, or only what a released hold had kept."""
    due, active_holds = storage.tables.expired_slots(storage.clock()), ActiveHolds(storage)
    # Restored data may lack a renewal, and a destroyed key cannot be brought back.
    slots = [] if storage.journal.state().restore_pending else due
    wanted = ActiveHolds(storage, [kept_by]) if kept_by else None
    receipts, held = [], 0
    for start in range(0, len(slots), _BATCH):
        rows, namespaces = [], set()
        for row, payload in _truly_expired(storage, slots[start : start + _BATCH]):
            if _covered(active_holds, payload):
                held += 1
            elif wanted is None or _covered(wanted, payload):
                rows.append(row._replace(sealed=None))
                namespaces.add(payload.namespace if payload else ())
        if rows:
            receipts.append(_expire(storage, rows, namespaces))
    return Expiry(tuple(receipts), len(due) - held - sum(receipt.count for receipt in receipts), held)


def due_shadows(storage: Storage) -> Shadows:
    active_holds, expiries, held = ActiveHolds(storage), [], 0
    for row, payload in _truly_expired(storage, storage.tables.expired_slots(storage.clock())):
        if _covered(active_holds, payload):
            held += 1
        elif payload and payload.namespace[:1] != ("",):
            expiries.append(row.expires_at or 0.0)
    return Shadows(len(expiries), held, min(expiries, default=None))


def _truly_expired(storage: Storage, slots: list[int]) -> Iterator[tuple[Row, Payload | None]]:
    """Opening a row proves its expiry, so a flipped bit cannot sweep a live record away."""
    for row in storage.tables.whole(slots):
        try:
            opened = read.open_kept(storage, row)
        except DamagedRecord:
            continue
        yield row, opened.payload if opened else None


def _covered(active_holds: ActiveHolds, payload: Payload | None) -> bool:
    return payload is not None and active_holds.covers(payload.namespace, payload.key, payload.subjects)


def _expire(storage: Storage, rows: list[Row], namespaces: set[Namespace]) -> Receipt:
    with storage.transaction():
        storage.tables.remove(rows)
        if storage.tables.features().edges:
            lineage.outlive(storage, rows)
            lineage.prune(storage, rows)
        intent, _ = storage.journal.append(
            Event.INTENT,
            transaction=os.urandom(16).hex(),
            operation=Operation.EXPIRE,
            matched=True,
            cause=Cause.EXPIRED,
            records=journal.logged_records(rows),
            **terms_of(storage, namespaces),
        )
    return forget.settle(storage, fresh=intent)[intent.position]


def sweep(storage: Storage) -> SweepResult:
    storage.policy_source.require_sound()
    max_age.run(storage)
    rejudged = forget.judge_open_cases(storage)
    done = run(storage)
    expired = sum(receipt.count for receipt in done.receipts)
    return SweepResult(expired, done.waiting, (*rejudged, *done.receipts), tuple(cases.open_cases(storage)), done.held)


def shadows(storage: Storage) -> Shadows:
    """What a sweep would find, past a new maximum age too. Under the lock, and it changes nothing."""
    if not max_age.is_due(storage):
        return due_shadows(storage)
    try:
        storage.engine.begin()
        max_age.clamp(storage, until=storage.clock())
        return due_shadows(storage)
    finally:
        storage.engine.rollback()


def release_hold(storage: Storage, hold_id: str) -> list[Receipt]:
    row = next((row for row in storage.tables.holds() if row.id.hex() == hold_id), None)
    if row is None and not was_placed(storage, hold_id):
        raise InvalidInput("No hold has this id. `unghost holds` lists those in force.")
    with storage.transaction():
        holds.free(storage, row)
        reserved.discard(storage, [(HELD_SUBJECTS, hold_id)])
        for position in storage.journal.open_cases():  # So that any later call finishes a release that is cut short.
            if storage.journal.entry(position).held:
                storage.journal.put_case(CaseRow(position, open=True, retry=True, interrupted=False))
    replay.advance(storage)
    finished = forget.judge_open_cases(storage)
    return [*finished, *(run(storage, kept_by=row).receipts if row else ())]
