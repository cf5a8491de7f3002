"""Legal holds: what they cover, what they keep from a forget, and their release.

A hold is a slot of the keyring, so no restore loses it. A record that is forgotten under one leaves its row in
place, unreadable, and *waits*. So do the namespaces and subjects whose keys it is sealed under.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Event
from unghost.rules.names import Namespace
from unghost.store import groups, read, replay, reserved
from unghost.store.crypto import Row, hold_tags
from unghost.store.erasure import lineage
from unghost.store.records import Hold
from unghost.store.sql.journal import CaseRow, logged_groups, logged_records
from unghost.store.sql.tables import GroupRow, Waiting
from unghost.store.storage import Storage

ANY_HOLD = bytes(16)  # As a tag, for a key of which nothing says why it was held.


HELD_SUBJECTS = ("held-subjects",)  # By hold. A guard needs the name, to ask its back end whose a record is.

_COVERS = {Kind.RECORD: "key", Kind.NAMESPACE: "namespace", Kind.SUBJECT: "subject"}


class ActiveHolds:
    """The holds in force, or just some of them."""

    def __init__(self, storage: Storage, holds: Iterable[GroupRow] | None = None) -> None:
        self._storage = storage
        self._tags = {hold.tag for hold in (storage.tables.holds() if holds is None else holds)}

    def __bool__(self) -> bool:
        return bool(self._tags)

    def matching(self, tags: Iterable[bytes]) -> bool:
        """Whether one of these hold tags is in force."""
        return bool(self) and any(tag in self._tags or tag == ANY_HOLD for tag in tags)

    def covers(self, namespace: Namespace, key: str | None = None, subjects: Iterable[str] = ()) -> bool:
        """Whether a hold covers a record with these names."""
        return bool(self) and self.matching(hold_tags(self._storage.keyring.root_key, namespace, key, subjects))

    def keeps(self, row: Row) -> bool:
        """Whether a hold covers this row, which is opened to learn its names."""
        if not self or row.is_orphan:
            return False
        try:
            opened = read.open_kept(self._storage, row)
        except DamagedRecord:
            return True  # It may be anybody's, and a whole copy may be restored.
        return bool(opened and self.covers(opened.payload.namespace, opened.payload.key, opened.payload.subjects))


def put_aside(
    storage: Storage,
    rows: Sequence[tuple[Row, Cause]],
    groups: Sequence[GroupRow],
    named: Mapping[int, Collection[bytes]],
) -> set[int]:
    """Make these rows wait, and those of the groups that they need or that are `named`. Returns the slots."""
    waiting = storage.tables.waiting
    waiting.put([_waiting(storage, row.slot, cause, named) for row, cause in rows])
    slots = [group.slot for group in groups]
    needed = [slot for slot in slots if slot in named or waiting.get(slot) or waiting.has_member_of(slot)]
    waiting.put([_waiting(storage, slot, Cause.FORGOTTEN, named) for slot in needed])
    return {*needed, *(row.slot for row, _ in rows)}


def _waiting(storage: Storage, slot: int, cause: Cause, named: Mapping[int, Collection[bytes]]) -> Waiting:
    before = storage.tables.waiting.get(slot) or Waiting(slot, cause, b"")
    tags = dict.fromkeys([*_tags(before), *named.get(slot, ())])
    return Waiting(slot, int(min(before.cause, cause)), b"".join(tags))


def _tags(waiting: Waiting) -> list[bytes]:
    return [waiting.names[start : start + 16] for start in range(0, len(waiting.names), 16)]


def free(storage: Storage, released: GroupRow | None = None) -> None:
    """Remove the waiting rows that no hold keeps any more, inside a transaction.

    `replay.advance` destroys their keys.
    """
    lifted = [released] if released else []
    storage.tables.remove((), lifted)
    active_holds, waiting = ActiveHolds(storage), storage.tables.waiting.all()
    loose = [slot for slot, each in waiting.items() if not active_holds.matching(_tags(each))]
    rows = [row for row in storage.tables.whole(loose) if not active_holds.keeps(row)]
    storage.tables.remove(rows)
    storage.tables.waiting.remove(row.slot for row in rows)
    found = (group for slot in loose for group in storage.tables.groups_in(range(slot, slot + 1)))
    groups = [group for group in found if not storage.tables.waiting.has_member_of(group.slot)]
    storage.tables.remove((), groups)
    storage.tables.waiting.remove(group.slot for group in groups)
    rekeyed = [row for row in rows if waiting[row.slot].cause != Cause.FORGOTTEN]
    lineage.prune(storage, rows)
    lineage.outlive(storage, rows)  # Another hold may still keep what was derived from a forgotten one.
    if rows or groups or lifted:
        storage.cache.clear()
        storage.journal.append(
            Event.RELEASED,
            hold=released.id.hex() if released else "",
            records=logged_records(row for row in rows if waiting[row.slot].cause == Cause.FORGOTTEN),
            rekeyed=logged_records(rekeyed),
            groups=logged_groups([*groups, *lifted]),
        )


def tags_of(storage: Storage, kind: Kind, parents: Namespace, name: str) -> list[bytes]:
    """Return the tags of the holds that would cover a name. The last is the name's own."""
    root = storage.keyring.root_key
    if kind is Kind.SUBJECT:
        return hold_tags(root, (), None, [name])
    return hold_tags(root, parents, name) if kind is Kind.RECORD else hold_tags(root, (*parents, name))


# Placing, listing and releasing


def place(storage: Storage, kind: Kind, parents: Namespace, name: str, reference: str | None) -> str:
    """Put a hold on a name, and return its id."""
    with storage.transaction() as allocation:
        identity = groups.create(storage, allocation, Kind.HOLD, tags_of(storage, kind, parents, name)[-1]).row.id
        if kind is Kind.SUBJECT:
            reserved.put(storage, allocation, {(HELD_SUBJECTS, identity.hex()): name.encode()})
        covers = _COVERS[kind]
        storage.journal.append(Event.HELD, token=identity, hold=identity.hex(), covers=covers, reference=reference)
    replay.advance(storage)
    return identity.hex()


def listed(storage: Storage) -> list[Hold]:
    return sorted((_hold(storage, row) for row in storage.tables.holds()), key=lambda hold: hold.placed_at or 0)


def _hold(storage: Storage, row: GroupRow) -> Hold:
    entry = storage.journal.intent_of(row.id)
    return Hold(row.id.hex(), *((entry.covers, entry.reference, entry.at) if entry else (None, None, None)))


def release(storage: Storage, hold_id: str) -> GroupRow | None:
    """End a hold, and destroy the keys that it alone had kept. Returns it, or None if it was released before."""
    row = next((row for row in storage.tables.holds() if row.id.hex() == hold_id), None)
    if row is None and not _was_placed(storage, hold_id):
        raise InvalidInput("No hold has this id. `unghost holds` lists those in force.")
    with storage.transaction():
        free(storage, row)
        reserved.discard(storage, [(HELD_SUBJECTS, hold_id)])
        for position in storage.journal.open_cases():  # So that any later call finishes a release that is cut short.
            if storage.journal.entry(position).held:
                storage.journal.put_case(CaseRow(position, open=True, retry=True, interrupted=False))
    replay.advance(storage)
    return row


def _was_placed(storage: Storage, hold_id: str) -> bool:
    """Whether the ledger knows this hold. Releasing again is no error, since the first call may have been cut short."""
    try:
        entry = storage.journal.intent_of(bytes.fromhex(hold_id))
    except ValueError:
        return False
    known = [entry] if entry else storage.journal.entries(Event.RELEASED)  # Restored data may lack the placing.
    return any(each.hold == hold_id for each in known)
