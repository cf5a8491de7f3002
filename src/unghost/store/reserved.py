"""Sealed records that unghost keeps for itself, such as a guard's witnesses.

Their namespace starts with an empty label, which no caller can name. So no listing shows them
and no forget reaches them.
"""

from collections.abc import Iterable, Mapping, Sequence

from unghost.keyring.protocol import Doomed
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Event
from unghost.store import groups, read, write
from unghost.store.drafts import Draft
from unghost.store.sql.journal import doomed_by, logged_records, logged_scopes
from unghost.store.storage import Claims, Sides

Area = tuple[str, ...]


def get(sides: Sides, area: Area, key: str) -> bytes | None:
    opened = read.find(sides, key, ("", *area))
    return opened.payload.value if opened else None


def everything(sides: Sides, area: Area) -> list[bytes]:
    with sides.snapshot():
        rows = read.rows_below(sides, ("", *area))
        return [opened.payload.value for row in rows if (opened := read.live(sides, row, sides.clock()))]


def put(sides: Sides, claims: Claims, values: Mapping[tuple[Area, str], bytes], ttl: float | None = None) -> None:
    drafts = [
        Draft(key, value, ("", *area), (), ttl, None, None, None, None, None) for (area, key), value in values.items()
    ]
    write.put_all(sides, claims, drafts)


def discard(sides: Sides, names: Iterable[tuple[Area, str]], areas: Sequence[Area] = ()) -> None:
    """Records and whole areas, inside a transaction. After it, `recovery.advance` destroys their keys."""
    tags = [groups.record_tag(sides, ("", *area), key) for area, key in names]
    paths = [groups.find(sides, Kind.NAMESPACE, ("", *area))[len(area) :] for area in areas]
    whole = [scope.row for path in paths for scope in path]
    found = [row for tag in tags if tag for row in sides.tables.tagged(tag)]
    found += [row for scope in whole for row in sides.tables.members(scope.slot)]
    rows = list({row.slot: row for row in found}.values())
    if rows or whole:
        sides.tables.remove(rows, whole)
        sides.cache.clear()
        sides.journal.append(
            Event.DISCARDED, records=logged_records(rows), scopes=logged_scopes(whole), cause=Cause.DISCARDED
        )


def survives(sides: Sides, position: int) -> bool:
    """Whether a key that this ledger entry discards does not read back as destroyed, even after another try."""
    doomed = doomed_by(sides.journal.entry(position))
    if left := _not_destroyed(sides, doomed):
        sides.keyring.destroy(left)
    elif doomed:
        sides.keyring.sync()  # Whoever wrote the markers may have died or failed before that.
    return bool(_not_destroyed(sides, left) or (doomed and sides.keyring.unconfirmed([key.ref for key in doomed])))


def _not_destroyed(sides: Sides, doomed: list[Doomed]) -> list[Doomed]:
    slots = sides.keyring.read_back([key.ref for key in doomed])
    return [key for slot, key in zip(slots, doomed, strict=True) if not slot.is_destroyed(key.ref)]
