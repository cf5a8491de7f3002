"""The sweep: destroying the keys of records that have expired, and judging open cases again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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

_BATCH = 2000


class Expiry(NamedTuple):
    receipts: tuple[Receipt, ...]
    waiting: int  # Left in place: a restore is pending, or the record is damaged.
    held: int


def sweep(turn: Callable[[], AbstractContextManager[Storage]]) -> SweepResult:
    """Apply a changed maximum age, judge the open cases again, and then destroy what has expired, a batch a turn."""
    with turn() as storage:
        storage.policy_source.require_sound()
        max_age.run(storage)
        due = storage.tables.expired_slots(storage.clock())
        storage.admit_writers()
        receipts = without_parts(forget.judge_open_cases(storage))
        still_open = () if due else tuple(cases.open_cases(storage))
    done: list[Expiry] = []
    for start in range(0, len(due), _BATCH):
        with turn() as storage:
            storage.policy_source.require_sound()
            done.append(_expire(storage, due[start : start + _BATCH]))
            still_open = tuple(cases.open_cases(storage)) if start + _BATCH >= len(due) else ()
    expiries = [receipt for each in done for receipt in each.receipts]
    expired, waiting = sum(each.count for each in expiries), sum(each.waiting for each in done)
    return SweepResult(expired, waiting, (*receipts, *expiries), still_open, sum(each.held for each in done))


def release_hold(storage: Storage, hold_id: str) -> list[Receipt]:
    """End a hold, then finish the forgets and the expiries that waited for it."""
    released = holds.release(storage, hold_id)
    rejudged = without_parts(forget.judge_open_cases(storage))
    due = storage.tables.expired_slots(storage.clock()) if released else []
    batches = (due[start : start + _BATCH] for start in range(0, len(due), _BATCH))
    return [*rejudged, *(receipt for batch in batches for receipt in _expire(storage, batch, released).receipts)]


def _expire(storage: Storage, slots: list[int], kept_by: GroupRow | None = None) -> Expiry:
    """Forget those of the rows that have expired and that no hold covers, or only what a released hold had kept."""
    due = storage.tables.expired_slots(storage.clock(), among=slots)
    if storage.journal.state().restore_pending:  # Restored data may lack a renewal, and no key can be brought back.
        return Expiry((), len(due), 0)
    active_holds, wanted = ActiveHolds(storage), ActiveHolds(storage, [kept_by]) if kept_by else None
    rows, held = [], 0
    for row, payload in _truly_expired(storage, due):
        if _covered(active_holds, payload):
            held += 1
        elif wanted is None or _covered(wanted, payload):
            rows.append(row._replace(sealed=None))
    if not rows:
        return Expiry((), len(due) - held, held)
    with erasing(storage, Intent(Operation.EXPIRE)) as erasure:
        erasure.remove(select.only(storage, rows))
    return Expiry((erasure.receipt,), len(due) - held - erasure.receipt.count, held)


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
    for row, key in read.with_keys(storage, storage.tables.whole(slots)):
        try:
            opened = read.open_kept(storage, row, key)
        except DamagedRecord:
            continue
        yield row, opened.payload if opened else None


def _covered(active_holds: ActiveHolds, payload: Payload | None) -> bool:
    return payload is not None and active_holds.covers(payload.namespace, payload.key, payload.subjects)
