"""What the legal holds keep, and what they no longer do.

A record that is forgotten under a hold leaves its row in place, unreadable, and *waits*. So do
the namespaces and subjects whose keys it is sealed under.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Event
from unghost.store import groups, names, read, replay, reserved
from unghost.store.crypto import Row, hold_tags
from unghost.store.erasure import lineage
from unghost.store.names import Namespace, Target
from unghost.store.records import Hold
from unghost.store.sql.journal import logged_records, logged_scopes
from unghost.store.sql.tables import ScopeRow, Waiting
from unghost.store.storage import Sides

ANY_HOLD = bytes(16)  # As a tag, for a key of which nothing says why it was held.


HELD_SUBJECTS = ("held-subjects",)  # By hold. A guard needs the name, to ask its back end whose a record is.

_COVERS = {Kind.RECORD: "key", Kind.NAMESPACE: "namespace", Kind.SUBJECT: "subject"}


class Keeper:
    """The holds in force, or just some of them."""

    def __init__(self, sides: Sides, holds: Iterable[ScopeRow] | None = None) -> None:
        self._sides = sides
        self._tags = {hold.tag for hold in (sides.tables.holds() if holds is None else holds)}

    def __bool__(self) -> bool:
        return bool(self._tags)

    def matching(self, tags: Iterable[bytes]) -> bool:
        return bool(self) and any(tag in self._tags or tag == ANY_HOLD for tag in tags)

    def covers(self, namespace: Namespace, key: str | None = None, subjects: Iterable[str] = ()) -> bool:
        return bool(self) and self.matching(hold_tags(self._sides.keyring.root_key, namespace, key, subjects))

    def keeps(self, row: Row) -> bool:
        if not (self and row.version):
            return False
        try:
            opened = read.open_kept(self._sides, row)
        except DamagedRecord:
            return True  # It may be anybody's, and a whole copy may be restored.
        return bool(opened and self.covers(opened.payload.namespace, opened.payload.key, opened.payload.subjects))


def put_aside(
    sides: Sides, rows: Sequence[tuple[Row, Cause]], scopes: Sequence[ScopeRow], named: Mapping[int, Collection[bytes]]
) -> set[int]:
    """Make these rows wait, and those of the scopes that they need or that are `named`. Returns the slots."""
    waiting = sides.tables.waiting
    waiting.put([_waiting(sides, row.slot, cause, named) for row, cause in rows])
    slots = [scope.slot for scope in scopes]
    needed = [slot for slot in slots if slot in named or waiting.get(slot) or waiting.has_member_of(slot)]
    waiting.put([_waiting(sides, slot, Cause.FORGOTTEN, named) for slot in needed])
    return {*needed, *(row.slot for row, _ in rows)}


def _waiting(sides: Sides, slot: int, cause: Cause, named: Mapping[int, Collection[bytes]]) -> Waiting:
    before = sides.tables.waiting.get(slot) or Waiting(slot, cause, b"")
    tags = dict.fromkeys([*_tags(before), *named.get(slot, ())])
    return Waiting(slot, int(min(before.cause, cause)), b"".join(tags))


def _tags(waiting: Waiting) -> list[bytes]:
    return [waiting.names[start : start + 16] for start in range(0, len(waiting.names), 16)]


def free(sides: Sides, released: ScopeRow | None = None) -> None:
    """Inside a transaction: doom what no hold keeps any more. `recovery.advance` then destroys the keys."""
    lifted = [released] if released else []
    sides.tables.remove((), lifted)
    keeper, waiting = Keeper(sides), sides.tables.waiting.all()
    loose = [slot for slot, each in waiting.items() if not keeper.matching(_tags(each))]
    rows = [row for row in sides.tables.whole(loose) if not keeper.keeps(row)]
    sides.tables.remove(rows)
    sides.tables.waiting.remove(row.slot for row in rows)
    found = (scope for slot in loose for scope in sides.tables.scopes_in(range(slot, slot + 1)))
    scopes = [scope for scope in found if not sides.tables.waiting.has_member_of(scope.slot)]
    sides.tables.remove((), scopes)
    sides.tables.waiting.remove(scope.slot for scope in scopes)
    rekeyed = [row for row in rows if waiting[row.slot].cause != Cause.FORGOTTEN]
    lineage.prune(sides, rows)
    lineage.outlive(sides, rows)  # Another hold may still keep what was derived from a forgotten one.
    if rows or scopes or lifted:
        sides.cache.clear()
        sides.journal.append(
            Event.RELEASED,
            hold=released.id.hex() if released else "",
            records=logged_records(row for row in rows if waiting[row.slot].cause == Cause.FORGOTTEN),
            rekeyed=logged_records(rekeyed),
            scopes=logged_scopes([*scopes, *lifted]),
        )


def tags_of(sides: Sides, kind: Kind, parents: Namespace, name: str) -> list[bytes]:
    """Those of the holds that would cover a name. The last is the name's own."""
    root = sides.keyring.root_key
    if kind is Kind.SUBJECT:
        return hold_tags(root, (), None, [name])
    return hold_tags(root, parents, name) if kind is Kind.RECORD else hold_tags(root, (*parents, name))


# Placing, listing and releasing legal holds. A hold is a slot of the keyring, so no restore loses it.


def hold_target(subject: object, namespace: object, key: object) -> Target:
    if (subject is None) == (namespace is None and key is None):
        raise InvalidInput("Name what to hold: a subject, a namespace, or a key with its namespace.")
    if subject is not None:
        return names.subject_target(subject)
    if key is None and not names.namespace(namespace):
        raise InvalidInput("The namespace must not be empty: no hold covers everything at once.")
    return names.namespace_target(namespace) if key is None else names.key_target(key, namespace)


def place(sides: Sides, held: Target, reference: str | None) -> str:
    with sides.transaction() as claims:
        identity = groups.create(sides, claims, Kind.HOLD, tags_of(sides, *held)[-1]).row.id
        if held.kind is Kind.SUBJECT:
            reserved.put(sides, claims, {(HELD_SUBJECTS, identity.hex()): held.name.encode()})
        covers = _COVERS[held.kind]
        sides.journal.append(Event.HELD, token=identity, hold=identity.hex(), covers=covers, reference=reference)
    replay.advance(sides)
    return identity.hex()


def listed(sides: Sides) -> list[Hold]:
    return sorted((_hold(sides, row) for row in sides.tables.holds()), key=lambda hold: hold.placed_at or 0)


def _hold(sides: Sides, row: ScopeRow) -> Hold:
    entry = sides.journal.intent_of(row.id)
    return Hold(row.id.hex(), *((entry.covers, entry.reference, entry.at) if entry else (None, None, None)))


def was_placed(sides: Sides, hold_id: str) -> bool:
    """Releasing again is no error, since the first call may have been cut short."""
    try:
        entry = sides.journal.intent_of(bytes.fromhex(hold_id))
    except ValueError:
        return False
    known = [entry] if entry else sides.journal.entries(Event.RELEASED)  # Restored data may lack the placing.
    return any(each.hold == hold_id for each in known)
