"""Comparing every slot of the keyring with what the data knows.

It runs when the stamps differ: after a rollback of either side, or a crash in the middle of a
write. A key that the data does not know is never destroyed here, since a newer backup may yet
be restored. It becomes an orphan, so that a forget of its name still finds it.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from unghost.keyring.paged import pages
from unghost.keyring.paged.keyring import OLDER_VERSION
from unghost.keyring.protocol import STAMP_SIZE, Keyring, Labelling
from unghost.keyring.slots import Cause, KeyRef, Kind, Slot, State, linked
from unghost.ledger.chain import Event, LoggedKey, Operation
from unghost.store import groups
from unghost.store.crypto import Row
from unghost.store.erasure import holds, lineage
from unghost.store.erasure.forget import Intent
from unghost.store.replay import undestroyed
from unghost.store.sql.journal import CaseRow, logged_groups, logged_records
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import KeyAllocation, Storage

JUST_RESTORED = b""  # As the data's stamp it equals no keyring's, so the key scan also follows a crash.

_CHUNK = 4096
_ENDLESS = 1 << 62
_MOST_DOUBTS = 1 / 8  # Of the slots. Reading more of them one by one is slower than reading all.


@dataclass
class _Leftovers:
    dead_groups: list[GroupRow] = field(default_factory=list)
    lost: list[GroupRow] = field(default_factory=list)  # Blocks and holds that an older keyring lacks.
    unsettled: list[LoggedKey] = field(default_factory=list)  # Of lost forgets, and perhaps still on the key server.
    held: list[int] = field(default_factory=list)
    lineage: list[tuple[int, ...]] = field(default_factory=list)
    links: list[tuple[int, ...]] = field(default_factory=list)


class Doubts(NamedTuple):
    """What a look without the lock leaves for a scan to do."""

    slots: list[int]
    seen: int  # How many it looked at.
    together: int = 1  # So many are read at once.

    def runs(self, count: int) -> list[range]:
        starts = sorted({number - number % self.together for number in (*self.slots, self.seen)})
        runs = [range(start, min(start + self.together, count)) for start in starts if start < count]
        return [*runs, *chunks(count, starts[-1] + self.together)]


def chunks(count: int, first: int = 0) -> Iterator[range]:
    return (range(start, min(start + _CHUNK, count)) for start in range(first, count, _CHUNK))


def all_slots(keyring: Keyring) -> Iterator[Slot]:
    return (slot for numbers in chunks(keyring.head().slots) for slot in keyring.slots(numbers))


def look_ahead(storage: Storage) -> Doubts | None:
    """Find the slots that a scan might act on, or None if it must read all and the whole ledger must be replayed."""
    keyring, found = storage.keyring, []
    keyring.drop_cache()
    head, on_server = keyring.head(), keyring.traits.on_server
    with storage.snapshot():
        if not storage.journal.reaches(head):
            return None
        for numbers in chunks(head.slots):
            known, slots = _known(storage, numbers), dict(zip(numbers, keyring.slots(numbers), strict=True))
            if on_server:  # Each write there is a check-and-set, so this needs no lock.
                _destroy_older_versions(storage, slots)
            dead = [slot.label.tag for slot in slots.values() if slot.state is State.DESTROYED and slot.label]
            buried = storage.tables.forgotten_at(dead)
            found += [n for n, slot in slots.items() if not _agree(known.get(n), slot, buried)]
        if any(key.position <= head.position for key in undestroyed(storage, 0, [], None)):
            return None
    return (
        Doubts(found, head.slots, pages.SLOTS if on_server else 1) if len(found) <= head.slots * _MOST_DOUBTS else None
    )


def sync_labels(storage: Storage) -> None:
    """Sync the records' labels, also those that their writer has not sent, or never will. This needs no lock."""
    may_lack = storage.keyring.traits.labelling is Labelling.SOON
    for numbers in chunks(storage.tables.slots_needed() if may_lack else 0):
        slots = dict(zip(numbers, storage.keyring.slots(numbers), strict=True))
        for row in storage.tables.records_in(numbers):
            _label_if_missing(storage, row, slots[row.slot])
    storage.keyring.sync()


def _label_if_missing(storage: Storage, row: Row | GroupRow, slot: Slot) -> None:
    if slot.id == row.id and slot.label is None:
        storage.keyring.label(row.slot, Kind.RECORD if isinstance(row, Row) else Kind(row.kind), [row.tag])


def _agree(row: Row | GroupRow | None, slot: Slot, buried: dict[bytes, int]) -> bool:
    """Whether `_compare` would do nothing."""
    if slot.state is State.LIVE:
        return slot.label is None if row is None else slot.id == row.id and slot.label is not None
    if row or slot.state is not State.DESTROYED:
        return False
    return slot.cause != Cause.FORGOTTEN or not slot.label or buried.get(slot.label.tag, -1) >= slot.position


def scan_keys(storage: Storage, doubts: Doubts | None = None) -> None:
    count, left = storage.keyring.head().slots, _Leftovers()
    logged = set(storage.journal.anchors_after(0)) if storage.journal.state().stamp == JUST_RESTORED else None
    # Labels are about to change, so data that matched the old stamp must no longer match.
    storage.keyring.set_stamp(stamp := os.urandom(STAMP_SIZE))
    with storage.transaction() as allocation:
        for numbers in doubts.runs(count) if doubts else chunks(count):
            slots = dict(zip(numbers, storage.keyring.slots(numbers), strict=True))
            is_clean = not storage.keyring.traits.on_server or _destroy_older_versions(storage, slots)
            _compare(storage, _known(storage, numbers), slots, left)
            if logged is not None:
                forgotten = _carry_over(storage, slots, logged)
                if not is_clean or storage.keyring.unread_settings() or storage.keyring.traits.snapshots != 0:
                    left.unsettled += forgotten
        for row in _known(storage, range(count, _ENDLESS)).values():
            _drop_if_keyless(storage, row, left)
        storage.tables.add_members([(s, r) for s, r in left.links if _is_ours(storage, s) and _is_ours(storage, r)])
        _remove_remains(storage, left.dead_groups)
        storage.tables.prune_members()
        storage.tables.waiting.prune()
        lineage.adopt(storage, left.lineage, left.links)
        storage.journal.set_stamp(stamp)
        for lost in left.lost:
            _make_again(storage, allocation, lost)
        _hold_over(storage, left.held, left.links)
        _open_again(storage, left.unsettled)
        storage.keyring.sync()


def _destroy_older_versions(storage: Storage, slots: dict[int, Slot]) -> bool:
    """Destroy old page versions that an interrupted forget left, and return whether all are gone."""
    marked = [KeyRef(number, slot.id) for number, slot in slots.items() if slot.state is State.DESTROYED]
    return OLDER_VERSION not in storage.keyring.unconfirmed(marked)


def _make_again(storage: Storage, allocation: KeyAllocation, lost: GroupRow) -> None:
    identity = groups.create(storage, allocation, Kind(lost.kind), lost.tag).row.id
    if lost.kind == Kind.HOLD and (placed := storage.journal.intent_of(lost.id)):
        fields = {"hold": identity.hex(), "covers": placed.covers, "reference": placed.reference}
        storage.journal.append(Event.HELD, token=identity, **fields)  # type: ignore[arg-type]


def _hold_over(storage: Storage, held: list[int], links: list[tuple[int, ...]]) -> None:
    """Open a case for the keys that a lost forget left to a hold, so that the release finishes it."""
    slots = [slot for slot in held if not storage.tables.waiting.get(slot)]
    above = [group for slot in slots for group in storage.tables.groups_in(range(slot, slot + 1))]
    members = {group.slot: storage.tables.members(group.slot) for group in above}
    within = (row for rows in members.values() for row in rows if not storage.tables.waiting.get(row.slot))
    rows = list({row.slot: row for row in (*storage.tables.bare(slots), *within)}.values())
    if not (rows or above):
        return
    unseen = _seen_in_part(rows, links)
    # An orphan may be sealed under any of these groups.
    nameless = [*unseen, *(slot for slot in members if unseen or not members[slot])]
    named = {slot: [holds.ANY_HOLD] for slot in nameless}
    holds.put_aside(
        storage, [(row, Cause.FORGOTTEN) for row in rows], above, named | {s: named.get(s, []) for s in members}
    )
    intent = Intent(
        Operation.HELD_OVER,
        matched=True,
        records=logged_records(rows),
        groups=logged_groups(above),
        held=(*(row.slot for row in rows), *members),
        scope=storage.policy.terms().scope,
    ).log(storage)
    storage.tables.add_tombstones((tag, intent.position) for tag in (*(r.tag for r in rows), *(s.tag for s in above)))
    storage.journal.put_case(CaseRow(intent.position, open=True, retry=True, interrupted=False))


def _seen_in_part(rows: list[Row], links: list[tuple[int, ...]]) -> set[int]:
    """Find orphans, and records that gained a subject in a version that this data lacks. Any hold may be theirs."""
    within = {row.slot: {group.slot for group in row.group_refs()} for row in rows}
    joined = {record for subject, record in links if record in within and subject not in within[record]}
    return joined | {row.slot for row in rows if row.is_orphan}


def _carry_over(storage: Storage, slots: dict[int, Slot], logged: set[int]) -> list[LoggedKey]:
    """Log what the lost entries had destroyed, in case the keyring is rolled back next. Returns the forgotten."""
    lost: dict[int, list[LoggedKey]] = {}
    for number, slot in slots.items():
        if slot.state is State.DESTROYED and slot.position and slot.position not in logged:
            lost.setdefault(slot.cause, []).append(LoggedKey(number, slot.id.hex()))
    for cause, keys in lost.items():
        storage.journal.append(Event.CARRIED_OVER, records=tuple(keys), cause=cause)
    return lost.get(Cause.FORGOTTEN, [])


def _open_again(storage: Storage, keys: list[LoggedKey]) -> None:
    """Open a case in the place of the lost ones that may have waited for a snapshot, or for an older page."""
    if keys:
        scope = storage.policy.terms().scope
        intent = Intent(Operation.HELD_OVER, matched=True, groups=tuple(keys), scope=scope).log(storage)
        labels = (storage.keyring.slot(key.slot).label for key in keys)
        storage.tables.add_tombstones((label.tag, intent.position) for label in labels if label)
        storage.journal.put_case(CaseRow(intent.position, open=True, retry=True, interrupted=False))


def _is_ours(storage: Storage, number: int) -> bool:
    row = _known(storage, range(number, number + 1)).get(number)
    return row is not None and storage.keyring.slot(number).id == row.id


def _known(storage: Storage, numbers: range) -> dict[int, Row | GroupRow]:
    rows: list[Row | GroupRow] = [*storage.tables.records_in(numbers), *storage.tables.groups_in(numbers)]
    return {row.slot: row for row in rows}


def _compare(storage: Storage, known: dict[int, Row | GroupRow], slots: dict[int, Slot], left: _Leftovers) -> None:
    for number, slot in slots.items():
        row = known.get(number)
        if row and slot.state is not State.DAMAGED and slot.id != row.id and _drop_if_keyless(storage, row, left):
            row = None
        if slot.state is State.DESTROYED and slot.cause == Cause.FORGOTTEN and slot.label:
            storage.tables.add_tombstones([(slot.label.tag, slot.position)])
        if slot.state is State.HELD and (row is None or row.id == slot.id):
            left.held.append(number)
        if row is None:
            _adopt(storage, number, slot, left)
        elif slot.is_destroyed(row.key_ref):
            _bury(storage, row, left)
        else:
            _label_if_missing(storage, row, slot)  # An older keyring has the key but no label.


def _adopt(storage: Storage, number: int, slot: Slot, left: _Leftovers) -> None:
    if slot.state not in (State.LIVE, State.HELD) or slot.label is None:
        return
    kind, tag = slot.label
    if kind is Kind.RECORD:
        storage.tables.insert([Row.orphan(number, slot.id, tag)])
    elif kind is Kind.LINK:
        left.links.append(linked(tag))
    elif kind is Kind.LINEAGE:
        left.lineage.append(linked(tag))
    else:
        storage.tables.add_group(GroupRow(number, slot.id, tag, int(kind), None, orphan=1))


def _bury(storage: Storage, row: Row | GroupRow, left: _Leftovers) -> None:
    if isinstance(row, Row):
        storage.tables.remove([row])
    else:
        left.dead_groups.append(row)


def _drop_if_keyless(storage: Storage, row: Row | GroupRow, left: _Leftovers) -> bool:
    """Drop a row whose key this keyring never had, but only if it holds none of the user's data."""
    if isinstance(row, Row):
        if row.is_orphan:
            storage.tables.remove([row])
        return row.is_orphan
    if row.kind in (Kind.BLOCK, Kind.HOLD):
        left.lost.append(row)
    elif not row.orphan or storage.tables.members(row.slot):
        return False
    storage.tables.remove((), [row])
    return True


def _remove_remains(storage: Storage, dead: list[GroupRow]) -> None:
    """Finish a forget for the records that the data did not know when it was made.

    They cannot be read as they are, but an earlier version may be sealed without the dead key.
    """
    rows = list({row.slot: row for group in dead for row in storage.tables.members(group.slot)}.values())
    family = storage.tables.with_descendants(dead)
    storage.tables.remove(rows, family)
    if rows or len(family) > len(dead):
        storage.journal.append(Event.REMAINS_REMOVED, records=logged_records(rows), groups=logged_groups(family))
