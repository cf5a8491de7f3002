"""Placing, listing and releasing legal holds. A hold is a slot of the keyring, so no restore loses it."""

from unghost.errors import InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt
from unghost.store import groups, names, recovery, reserved
from unghost.store.erasing import matching, settling
from unghost.store.erasing.matching import Target
from unghost.store.erasure import holds
from unghost.store.records import Hold
from unghost.store.retention import expiry
from unghost.store.sql.journal import CaseRow
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Sides

HELD_SUBJECTS = ("held-subjects",)  # By hold. A guard needs the name, to ask its back end whose a record is.

_COVERS = {Kind.RECORD: "key", Kind.NAMESPACE: "namespace", Kind.SUBJECT: "subject"}


def target(subject: object, namespace: object, key: object) -> Target:
    if (subject is None) == (namespace is None and key is None):
        raise InvalidInput("Name what to hold: a subject, a namespace, or a key with its namespace.")
    if subject is not None:
        return matching.subject_target(subject)
    if key is None and not names.namespace(namespace):
        raise InvalidInput("The namespace must not be empty: no hold covers everything at once.")
    return matching.namespace_target(namespace) if key is None else matching.key_target(key, namespace)


def place(sides: Sides, held: Target, reference: str | None) -> str:
    with sides.transaction() as claims:
        identity = groups.create(sides, claims, Kind.HOLD, holds.tags_of(sides, *held)[-1]).row.id
        if held.kind is Kind.SUBJECT:
            reserved.put(sides, claims, {(HELD_SUBJECTS, identity.hex()): held.name.encode()})
        covers = _COVERS[held.kind]
        sides.journal.append(Event.HELD, token=identity, hold=identity.hex(), covers=covers, reference=reference)
    recovery.advance(sides)
    return identity.hex()


def listed(sides: Sides) -> list[Hold]:
    return sorted((_hold(sides, row) for row in sides.tables.holds()), key=lambda hold: hold.placed_at or 0)


def _hold(sides: Sides, row: ScopeRow) -> Hold:
    entry = sides.journal.intent_of(row.id)
    return Hold(row.id.hex(), *((entry.covers, entry.reference, entry.at) if entry else (None, None, None)))


def release(sides: Sides, hold_id: str) -> list[Receipt]:
    row = next((row for row in sides.tables.holds() if row.id.hex() == hold_id), None)
    if row is None and not _was_placed(sides, hold_id):
        raise InvalidInput("No hold has this id. `unghost holds` lists those in force.")
    with sides.transaction():
        holds.free(sides, row)
        reserved.discard(sides, [(HELD_SUBJECTS, hold_id)])
        for position in sides.journal.open_cases():  # So that any later call finishes a release that is cut short.
            if sides.journal.entry(position).held:
                sides.journal.put_case(CaseRow(position, open=True, retry=True, interrupted=False))
    recovery.advance(sides)
    finished = settling.judge_open_cases(sides)
    return [*finished, *(expiry.run(sides, kept_by=row).receipts if row else ())]


def _was_placed(sides: Sides, hold_id: str) -> bool:
    """Releasing again is no error, since the first call may have been cut short."""
    try:
        entry = sides.journal.intent_of(bytes.fromhex(hold_id))
    except ValueError:
        return False
    known = [entry] if entry else sides.journal.entries(Event.RELEASED)  # Restored data may lack the placing.
    return any(each.hold == hold_id for each in known)
