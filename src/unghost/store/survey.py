"""Comparing every slot of the keyring with what the data knows.

It runs when the stamps differ: after a rollback of either side, or a crash in the middle of a
write. A key that the data does not know is never destroyed here, since a newer backup may yet
be restored. It becomes a stray, so that a forget of its name still finds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from unghost.keyring.slots import Cause, Kind, Slot, State
from unghost.ledger.chain import Event
from unghost.store import scopes
from unghost.store.sealing import Row
from unghost.store.settling import logged_records, logged_scopes
from unghost.store.sides import Sides
from unghost.store.tables import ScopeRow

_CHUNK = 4096
_ENDLESS = 1 << 62


@dataclass
class _Leftovers:
    dead_scopes: list[ScopeRow] = field(default_factory=list)
    lost_blocks: list[bytes] = field(default_factory=list)


def chunks(count: int) -> Iterator[range]:
    return (range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))


def survey(sides: Sides) -> None:
    count = sides.keyring.head().slots
    left = _Leftovers()
    with sides.transaction() as claims:
        for numbers in chunks(count):
            _compare(sides, numbers, left)
        for row in _known(sides, range(count, _ENDLESS)).values():
            _drop_if_keyless(sides, row, left)
        _remove_remains(sides, left.dead_scopes)
        sides.journal.set_stamp(sides.keyring.stamp())
        for tag in left.lost_blocks:
            scopes.create(sides, claims, Kind.BLOCK, tag)
        sides.keyring.sync()


def _known(sides: Sides, numbers: range) -> dict[int, Row | ScopeRow]:
    rows: list[Row | ScopeRow] = [*sides.tables.records_in(numbers), *sides.tables.scopes_in(numbers)]
    return {row.slot: row for row in rows}


def _compare(sides: Sides, numbers: range, left: _Leftovers) -> None:
    known = _known(sides, numbers)
    for number, slot in zip(numbers, sides.keyring.slots(numbers), strict=True):
        row = known.get(number)
        if row and slot.state is not State.DAMAGED and slot.id != row.id and _drop_if_keyless(sides, row, left):
            row = None
        if slot.state is State.DESTROYED and slot.cause == Cause.FORGOTTEN and slot.label:
            sides.tables.add_tombstones([(slot.label.tag, slot.position)])
        if row is None:
            _adopt(sides, number, slot)
        elif slot.is_destroyed(row.key_ref):
            _bury(sides, row, left)
        elif slot.is_live(row.key_ref) and slot.label is None:
            kind = Kind.RECORD if isinstance(row, Row) else Kind(row.kind)
            sides.keyring.label(number, kind, [row.tag])  # An older keyring has the key but no label.


def _adopt(sides: Sides, number: int, slot: Slot) -> None:
    if slot.state is not State.LIVE or slot.label is None:
        return
    kind, tag = slot.label
    if kind is Kind.RECORD:
        sides.tables.insert([Row(number, slot.id, tag, 0, None, b"", None)])
    else:
        sides.tables.add_scope(ScopeRow(number, slot.id, tag, int(kind), None, stray=1))


def _bury(sides: Sides, row: Row | ScopeRow, left: _Leftovers) -> None:
    if isinstance(row, Row):
        sides.tables.remove([row])
    else:
        left.dead_scopes.append(row)


def _drop_if_keyless(sides: Sides, row: Row | ScopeRow, left: _Leftovers) -> bool:
    """This keyring never had the row's key. Drop the row only if it holds none of the user's data."""
    if isinstance(row, Row):
        if row.version == 0:
            sides.tables.remove([row])
        return row.version == 0
    if row.kind == Kind.BLOCK:
        left.lost_blocks.append(row.tag)
    elif not row.stray or sides.tables.members(row.slot):
        return False
    sides.tables.remove((), [row])
    return True


def _remove_remains(sides: Sides, dead: list[ScopeRow]) -> None:
    """Finish a forget for the records that the data did not know when it was made.

    They cannot be read as they are, but an earlier version may be sealed without the dead key.
    """
    rows = list({row.slot: row for scope in dead for row in sides.tables.members(scope.slot)}.values())
    family = sides.tables.with_descendants(dead)
    sides.tables.remove(rows, family)
    if rows or len(family) > len(dead):
        sides.journal.append(Event.REMAINS_REMOVED, records=logged_records(rows), scopes=logged_scopes(family))
