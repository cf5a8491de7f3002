"""Sealed records that unghost keeps for itself, such as a guard's witnesses.

Their namespace starts with an empty label, which no caller can name. So no listing shows them
and no forget reaches them.
"""

from collections.abc import Iterable, Mapping

from unghost.errors import KeyringError
from unghost.keyring.slots import Cause, KeyRef
from unghost.ledger.chain import Event
from unghost.store import reading, recovery, scopes, writing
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


def discard(sides: Sides, names: Iterable[tuple[Area, str]]) -> list[KeyRef]:
    """Inside a transaction. After it, pass the result to `destroy`."""
    tags = [scopes.record_tag(sides, ("", *area), key) for area, key in names]
    rows = [row for tag in tags if tag for row in sides.tables.tagged(tag)]
    if rows:
        sides.tables.remove(rows)
        sides.journal.append(Event.DISCARDED, records=logged_records(rows), cause=Cause.DISCARDED)
    return [row.key_ref for row in rows]


def destroy(sides: Sides, refs: list[KeyRef]) -> None:
    recovery.advance(sides)
    if not all(slot.is_destroyed(ref) for slot, ref in zip(sides.keyring.read_back(refs), refs, strict=True)):
        raise KeyringError("The keyring did not destroy a witness's key. Run: unghost doctor")
