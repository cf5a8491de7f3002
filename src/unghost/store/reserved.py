"""Sealed records that unghost keeps for itself, such as a guard's witnesses.

Their namespace starts with an empty label, which no caller can name. So no listing shows them
and no forget reaches them.
"""

from collections.abc import Iterable, Mapping, Sequence

from unghost.keyring.file import Doomed
from unghost.keyring.slots import Cause, KeyRef
from unghost.ledger.chain import Event
from unghost.store import reading, scopes, writing
from unghost.store.drafts import Draft
from unghost.store.settling import logged_records
from unghost.store.sides import Claims, Sides

Area = tuple[str, ...]


def get(sides: Sides, area: Area, key: str) -> bytes | None:
    opened = reading.find(sides, key, ("", *area))
    return opened.payload.value if opened else None


def everything(sides: Sides, area: Area) -> list[bytes]:
    with sides.snapshot():
        rows = reading.rows_below(sides, ("", *area))
        return [opened.payload.value for row in rows if (opened := reading.live(sides, row, sides.clock()))]


def put(sides: Sides, claims: Claims, area: Area, values: Mapping[str, bytes], ttl: float | None = None) -> None:
    drafts = [Draft(key, value, ("", *area), (), ttl, None, None, None, None, None) for key, value in values.items()]
    writing.put_all(sides, claims, drafts)


def discard(sides: Sides, names: Iterable[tuple[Area, str]]) -> dict[tuple[Area, str], KeyRef]:
    """Inside a transaction. After it, `recovery.advance` destroys the keys that this returns."""
    tags = {name: scopes.record_tag(sides, ("", *name[0]), name[1]) for name in names}
    found = [(name, row) for name, tag in tags.items() if tag for row in sides.tables.tagged(tag)]
    if rows := [row for _, row in found]:
        sides.tables.remove(rows)
        sides.journal.append(Event.DISCARDED, records=logged_records(rows), cause=Cause.DISCARDED)
    return {name: row.key_ref for name, row in found}


def surviving(sides: Sides, refs: Sequence[KeyRef]) -> int:
    """How many of these discarded keys do not read back as destroyed, even after another try."""
    if left := _not_destroyed(sides, refs):
        position = sides.journal.standing().position
        sides.keyring.destroy(Doomed(ref, Cause.DISCARDED, position) for ref in left)
    return len(_not_destroyed(sides, left))


def _not_destroyed(sides: Sides, refs: Sequence[KeyRef]) -> list[KeyRef]:
    slots = sides.keyring.read_back(list(refs))
    return [ref for slot, ref in zip(slots, refs, strict=True) if not slot.is_destroyed(ref)]
