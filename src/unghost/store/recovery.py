"""Bringing the two sides back into step after a crash, or after one was swapped for an older copy.

The keyring's head names a ledger entry. If the ledger lacks that entry, the data was rolled
back. If the ledger goes on past it, the keyring was, or a forget was cut short.
"""

import itertools
from collections.abc import Iterator

from unghost.errors import InvalidInput, KeyringError
from unghost.keyring.header import Head
from unghost.keyring.protocol import Doomed
from unghost.keyring.slots import Cause, State
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt
from unghost.store.erasing import settling
from unghost.store.erasure import holds, lineage
from unghost.store.key_scan import JUST_RESTORED, survey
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
    settling.settle(sides)
    if thorough or sides.journal.standing().stamp != sides.keyring.stamp():
        survey(sides)
        settling.settle(sides)
        advance(sides)


def advance(sides: Sides) -> None:
    """Carry out the entries past the keyring's head, and move the head to the last of them."""
    head, standing = sides.keyring.head(), sides.journal.standing()
    if standing.position > head.position:
        _destroy(sides, _still_there(sides, head.position, []), standing)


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
    return settling.judge_open_cases(sides)


def _discard_strays(sides: Sides) -> None:
    if sides.tables.holds():
        raise InvalidInput("A legal hold is in force, and may cover records that only a newer copy has.")
    if strays := sides.tables.strays():
        with sides.transaction():
            sides.tables.remove(strays)
            lineage.outlive(sides, strays)
            sides.journal.append(Event.STRAYS_DISCARDED, records=settling.logged_records(strays), cause=Cause.DISCARDED)


def _destroy_again(sides: Sides, head: Head, standing: Standing, rolled_back: bool, whole: bool) -> None:
    # Unfinished forgets are left to `settle`, where a failure is an open case rather than an error.
    unfinished = set(sides.journal.retries())
    if standing.tip_event == Event.INTENT:
        unfinished.add(standing.position)
    if not whole and unfinished.issuperset(sides.journal.anchors_after(head.position)):
        return
    revived: list[int] = []
    found = _still_there(sides, 0 if whole else head.position, revived, None if rolled_back else head.position)
    # Only `settle` knows whether the standbys have a redaction's remainders.
    entries = (chain.parse(link) for position in unfinished if (link := sides.journal.link(position)))
    redactions = {entry.position for entry in entries if entry and entry.remainders}
    doomed = (key for key in found if key.position not in redactions)
    # On rolled-back data the head is the only evidence, so it stays until the restore is logged.
    _destroy(sides, doomed, None if rolled_back else standing)
    if not unfinished.issuperset(revived):
        _note_interruption(sides, standing)
        with sides.transaction():
            sides.journal.append(Event.KEYS_REVIVED, keyring_at=(head.position, head.hash.hex()))
        if not rolled_back:
            advance(sides)


def _still_there(sides: Sides, after: int, revived: list[int], needed_after: int | None = 0) -> Iterator[Doomed]:
    """The keys that the ledger calls destroyed and the keyring does not.

    Adds to `revived` the forgets that have a live one. A damaged entry is an error only past
    `needed_after`; before that the keyring has carried it out, and `doctor` reports it.
    """
    for link in sides.journal.links(after):
        needed = needed_after is not None and link.position > needed_after
        entry = chain.require(link, link.position) if needed else chain.parse(link)
        if entry is None:
            continue
        for key in settling.doomed_by(entry):
            slot = sides.keyring.slot(key.ref.slot)
            if slot.is_live(key.ref) and entry.event in (Event.INTENT, Event.CARRIED_OVER):
                revived.append(entry.position)
            # Past the head, a marker may not be the whole of it: a key server also keeps older versions.
            if (
                (after and slot.id == key.ref.id)
                or slot.is_live(key.ref)
                or slot.state is State.DAMAGED
                or (key.cause is not Cause.HELD and slot.is_held(key.ref))
            ):
                yield key


def _destroy(sides: Sides, doomed: Iterator[Doomed], reached: Standing | None) -> None:
    """The keys first. A power cut could keep the head alone, and no intent would have them tried again."""
    try:
        if first := next(doomed, None):
            sides.keyring.destroy(itertools.chain([first], doomed))
        if reached:
            sides.keyring.destroy((), (reached.position, reached.hash))
    except OSError as error:
        raise KeyringError(f"Cannot bring the keyring up to date with the ledger: {error.strerror}.") from None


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
