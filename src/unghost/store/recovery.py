"""Bringing the two sides back into step after a crash, or after one was swapped for an older copy.

The keyring's head names a ledger entry. If the ledger lacks that entry, the data was rolled
back. If the ledger goes on past it, the keyring was, or a forget was cut short.
"""

from unghost.errors import InvalidInput, KeyringError
from unghost.keyring.protocol import Head
from unghost.keyring.slots import Cause
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt
from unghost.store.erasure import forget, holds, lineage
from unghost.store.key_scan import JUST_RESTORED, survey
from unghost.store.replay import advance, destroy, undestroyed
from unghost.store.sql import journal
from unghost.store.sql.journal import CaseRow, Standing
from unghost.store.storage import Sides


def reconcile(sides: Sides, *, thorough: bool = False) -> None:
    """Runs under the lock before anything else does. `thorough` replays the whole ledger."""
    head, standing = sides.keyring.head(), sides.journal.standing()
    unfinished = standing.has_retries or standing.tip_event == Event.INTENT
    in_step = (head.position, head.hash) == (standing.position, standing.hash)
    if in_step and not (unfinished or thorough) and standing.stamp == sides.keyring.stamp():
        return
    sides.cache.clear()
    if thorough:
        sides.keyring.drop_cache()
    # In this order: keys are destroyed again before any error, and nothing is signed on a short keyring.
    rolled_back = not sides.journal.reaches(head)
    _destroy_again(sides, head, standing, rolled_back, whole=thorough or rolled_back)
    _note_interruption(sides, standing)
    if rolled_back:
        _log_restore(sides, head)
    _require_long_enough(sides, head)
    forget.settle(sides)
    if thorough or sides.journal.standing().stamp != sides.keyring.stamp():
        survey(sides)
        forget.settle(sides)
        advance(sides)


def finish_restore(sides: Sides, *, discard_newer: bool = False) -> list[Receipt]:
    standing = sides.journal.standing()
    if standing.restore_pending:
        with sides.transaction():
            sides.journal.append(Event.RESTORE_FINISHED)
            sides.journal.set_restored(standing.restored_at, pending=False)
            holds.free(sides)  # The lost part of the ledger may end in a release that was cut short.
    if discard_newer:
        _discard_strays(sides)
    advance(sides)
    return forget.judge_open_cases(sides)


def _discard_strays(sides: Sides) -> None:
    if sides.tables.holds():
        raise InvalidInput("A legal hold is in force, and may cover records that only a newer copy has.")
    if strays := sides.tables.strays():
        with sides.transaction():
            sides.tables.remove(strays)
            lineage.outlive(sides, strays)
            sides.journal.append(Event.STRAYS_DISCARDED, records=journal.logged_records(strays), cause=Cause.DISCARDED)


def _destroy_again(sides: Sides, head: Head, standing: Standing, rolled_back: bool, whole: bool) -> None:
    # Unfinished forgets are left to `settle`, where a failure is an open case rather than an error.
    unfinished = set(sides.journal.retries())
    if standing.tip_event == Event.INTENT:
        unfinished.add(standing.position)
    if not whole and unfinished.issuperset(sides.journal.anchors_after(head.position)):
        return
    revived: list[int] = []
    found = undestroyed(sides, 0 if whole else head.position, revived, None if rolled_back else head.position)
    # Only `settle` knows whether the standbys have a redaction's remainders.
    entries = (chain.parse(link) for position in unfinished if (link := sides.journal.link(position)))
    redactions = {entry.position for entry in entries if entry and entry.remainders}
    doomed = (key for key in found if key.position not in redactions)
    # On rolled-back data the head is the only evidence, so it stays until the restore is logged.
    destroy(sides, doomed, None if rolled_back else standing)
    if not unfinished.issuperset(revived):
        _note_interruption(sides, standing)
        with sides.transaction():
            sides.journal.append(Event.KEYS_REVIVED, keyring_at=(head.position, head.hash.hex()))
        if not rolled_back:
            advance(sides)


def _note_interruption(sides: Sides, standing: Standing) -> None:
    """An intent at the tip has no outcome. Note it before another entry takes the tip."""
    if standing.tip_event == Event.INTENT:
        with sides.transaction():
            sides.journal.put_case(CaseRow(standing.position, open=True, retry=True, interrupted=True))


def _log_restore(sides: Sides, head: Head) -> None:
    with sides.transaction():
        # Skipping the lost positions keeps the order of marks and of the keyring's markers.
        keyring_at = (head.position, head.hash.hex())
        entry, _ = sides.journal.append(Event.RESTORED, beyond=head.position, keyring_at=keyring_at, slots=head.slots)
        sides.journal.set_restored(entry.position, pending=True)
        sides.journal.set_stamp(JUST_RESTORED)
    advance(sides)


def _require_long_enough(sides: Sides, head: Head) -> None:
    if sides.tables.slots_needed() > head.slots:
        raise KeyringError(
            "The keyring is older than the data and lacks some of its keys. Those records were not "
            "forgotten, and no forgotten key was revived. Put back the current keyring, or open a "
            "mirror with --keys. If neither is left, run: unghost keys accept-loss"
        )
