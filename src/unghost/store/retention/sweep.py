"""The sweep: destroying the keys of records that have expired, and judging open cases again."""

from collections.abc import Iterator
from typing import NamedTuple

from unghost.errors import DamagedRecord
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt, without_parts
from unghost.store import read
from unghost.store.crypto import Payload, Row
from unghost.store.erasure import cases, forget, holds, select
from unghost.store.erasure.forget import Intent, erasing
from unghost.store.erasure.holds import ActiveHolds
from unghost.store.records import Shadows, SweepResult
from unghost.store.retention import max_age
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage

_BATCH = 10_000


class Expiry(NamedTuple):
    receipts: tuple[Receipt, ...]
    waiting: int  # Left in place: a restore is pending, or the record is damaged.
    held: int


def sweep(storage: Storage) -> SweepResult:
    """Apply a changed maximum age, judge the open cases again, and then destroy what has expired."""
    storage.policy_source.require_sound()
    max_age.run(storage)
    rejudged = without_parts(forget.judge_open_cases(storage))
    done = _expire(storage)
    expired = sum(receipt.count for receipt in done.receipts)
    return SweepResult(expired, done.waiting, (*rejudged, *done.receipts), tuple(cases.open_cases(storage)), done.held)


def release_hold(storage: Storage, hold_id: str) -> list[Receipt]:
    """End a hold, then finish the forgets and the expiries that waited for it."""
    released = holds.release(storage, hold_id)
    rejudged = without_parts(forget.judge_open_cases(storage))
    return [*rejudged, *(_expire(storage, kept_by=released).receipts if released else ())]


def _expire(storage: Storage, kept_by: GroupRow | None = None) -> Expiry:
    """Forget all that has expired and that no hold covers, or only what a released hold had kept."""
    due, active_holds = storage.tables.expired_slots(storage.clock()), ActiveHolds(storage)
    # Restored data may lack a renewal, and a destroyed key cannot be brought back.
    slots = [] if storage.journal.state().restore_pending else due
    wanted = ActiveHolds(storage, [kept_by]) if kept_by else None
    receipts, held = [], 0
    for start in range(0, len(slots), _BATCH):
        rows = []
        for row, payload in _truly_expired(storage, slots[start : start + _BATCH]):
            if _covered(active_holds, payload):
                held += 1
            elif wanted is None or _covered(wanted, payload):
                rows.append(row._replace(sealed=None))
        if rows:
            with erasing(storage, Intent(Operation.EXPIRE)) as erasure:
                erasure.remove(select.only(storage, rows))
            receipts.append(erasure.receipt)
    return Expiry(tuple(receipts), len(due) - held - sum(receipt.count for receipt in receipts), held)


def shadows(storage: Storage) -> Shadows:
    """Count what a sweep would find, past a new maximum age too. It changes nothing."""
    if not max_age.is_due(storage):
        return due_shadows(storage)
    try:
        storage.engine.begin()
        max_age.clamp(storage, until=storage.clock())
        return due_shadows(storage)
    finally:
        storage.engine.rollback()


def due_shadows(storage: Storage) -> Shadows:
    """Count the records that are past the expiry in their row, and whose keys still exist."""
    active_holds, expiries, held = ActiveHolds(storage), [], 0
    for row, payload in _truly_expired(storage, storage.tables.expired_slots(storage.clock())):
        if _covered(active_holds, payload):
            held += 1
        elif payload and payload.namespace[:1] != ("",):
            expiries.append(row.expires_at or 0.0)
    return Shadows(len(expiries), held, min(expiries, default=None))


def _truly_expired(storage: Storage, slots: list[int]) -> Iterator[tuple[Row, Payload | None]]:
    """Open these rows, skipping damaged ones. That proves each expiry, so a flipped bit cannot sweep a live record."""
    for row in storage.tables.whole(slots):
        try:
            opened = read.open_kept(storage, row)
        except DamagedRecord:
            continue
        yield row, opened.payload if opened else None


def _covered(active_holds: ActiveHolds, payload: Payload | None) -> bool:
    return payload is not None and active_holds.covers(payload.namespace, payload.key, payload.subjects)
