"""Bringing the two sides back into step after a crash, or after one was swapped for an older copy.

The keyring's head names a ledger entry. If the ledger lacks that entry, the data was rolled
back. If the ledger goes on past it, the keyring was, or a forget was cut short.
"""

from unghost.errors import InvalidInput, KeyringError
from unghost.keyring.paged.freshness import Freshness
from unghost.keyring.protocol import Head
from unghost.keyring.slots import Cause
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt
from unghost.store import snapshots
from unghost.store.erasure import forget, holds, lineage
from unghost.store.key_scan import JUST_RESTORED, Doubts, scan_keys
from unghost.store.replay import advance, destroy, undestroyed
from unghost.store.sql import journal
from unghost.store.sql.journal import CaseRow, LedgerState
from unghost.store.storage import Storage


def recover(storage: Storage, *, thorough: bool = False, doubts: Doubts | None = None) -> None:
    """Compare the data with the keyring, and mend what differs. `thorough` replays the whole ledger.

    `doubts` stands for that replay and shortens the key scan. It is only for sides that are in step.
    """
    if isinstance(lock := storage.keyring.lock, Freshness) and not storage.in_step():
        lock.confirm()
    head, state = storage.keyring.head(), storage.journal.state()
    storage.cache.clear()
    if thorough:
        storage.keyring.drop_cache()
    # In this order: keys are destroyed again before any error, and nothing is signed on a short keyring.
    rolled_back = not storage.journal.reaches(head)
    _destroy_again(storage, head, state, rolled_back, whole=(thorough and not doubts) or rolled_back)
    _note_interruption(storage, state)
    if rolled_back:
        _log_restore(storage, head)
    _require_long_enough(storage, head)
    snapshots.recall(storage)
    forget.finish(storage)
    if thorough or storage.journal.state().stamp != storage.keyring.stamp():
        scan_keys(storage, doubts)
        forget.finish(storage)
        advance(storage)


def finish_restore(storage: Storage, *, discard_newer: bool = False) -> list[Receipt]:
    state = storage.journal.state()
    if state.restore_pending:
        with storage.transaction():
            storage.journal.append(Event.RESTORE_FINISHED)
            storage.journal.set_restored(state.restored_at, pending=False)
            holds.free(storage)  # The lost part of the ledger may end in a release that was cut short.
    if discard_newer:
        _discard_orphans(storage)
    advance(storage)
    return forget.judge_open_cases(storage)


def _discard_orphans(storage: Storage) -> None:
    if storage.tables.holds():
        raise InvalidInput("A legal hold is in force, and may cover records that only a newer copy has.")
    if orphans := storage.tables.orphans():
        with storage.transaction():
            storage.tables.remove(orphans)
            lineage.outlive(storage, orphans)
            storage.journal.append(
                Event.ORPHANS_DISCARDED, records=journal.logged_records(orphans), cause=Cause.DISCARDED
            )


def _destroy_again(storage: Storage, head: Head, state: LedgerState, rolled_back: bool, whole: bool) -> None:
    # Unfinished forgets are left to `finish`, where a failure is an open case rather than an error.
    unfinished = set(storage.journal.retries())
    if state.tip_event == Event.INTENT:
        unfinished.add(state.position)
    if not whole and unfinished.issuperset(storage.journal.anchors_after(head.position)):
        return
    revived: list[int] = []
    found = undestroyed(storage, 0 if whole else head.position, revived, None if rolled_back else head.position)
    # Only `finish` knows whether the standbys have a redaction's remainders.
    entries = (chain.parse(link) for position in unfinished if (link := storage.journal.link(position)))
    redactions = {entry.position for entry in entries if entry and entry.remainders}
    to_destroy = (key for key in found if key.position not in redactions)
    # On rolled-back data the head is the only evidence, so it stays until the restore is logged.
    destroy(storage, to_destroy, None if rolled_back else state)
    if not unfinished.issuperset(revived):
        _note_interruption(storage, state)
        with storage.transaction():
            storage.journal.append(Event.KEYS_REVIVED, keyring_at=(head.position, head.hash.hex()))
        if not rolled_back:
            advance(storage)


def _note_interruption(storage: Storage, state: LedgerState) -> None:
    """Open a case for an intent at the tip, which has no outcome, before another entry takes the tip."""
    if state.tip_event == Event.INTENT:
        with storage.transaction():
            storage.journal.put_case(CaseRow(state.position, open=True, retry=True, interrupted=True))


def _log_restore(storage: Storage, head: Head) -> None:
    with storage.transaction():
        # Skipping the lost positions keeps the order of marks and of the keyring's markers.
        keyring_at = (head.position, head.hash.hex())
        entry, _ = storage.journal.append(Event.RESTORED, beyond=head.position, keyring_at=keyring_at, slots=head.slots)
        storage.journal.set_restored(entry.position, pending=True)
        storage.journal.set_stamp(JUST_RESTORED)
    advance(storage)


def _require_long_enough(storage: Storage, head: Head) -> None:
    if storage.tables.slots_needed() > head.slots:
        raise KeyringError(
            "The keyring is older than the data and lacks some of its keys. Those records were not "
            "forgotten, and no forgotten key was revived. Put back the current keyring, or open a "
            "mirror with --keys. If neither is left, run: unghost keys accept-loss"
        )
