"""Writing the maximum age into the rows that were written before it was set.

Only an opened record shows its namespace and its age, so this costs what is stored. A reserved note
therefore says for which settings it was done, and until they change a sweep goes by expiries alone.
"""

import math
from contextlib import suppress

import msgspec

from unghost.errors import DamagedRecord
from unghost.store import lifetimes, read, reserved
from unghost.store.crypto import Row, token_tag
from unghost.store.storage import Claims, Sides

_AREA, _KEY = ("retention",), "max-age"
_FORMAT = 1


class _Note(msgspec.Struct, frozen=True):
    format: int
    digest: str  # Keyed, since the settings name namespaces. Empty if the rows follow no one set of them.
    unread: tuple[int, ...] = ()  # Damaged records' slots, to try again.


_VOID = _Note(_FORMAT, "")


def run(sides: Sides) -> None:
    if is_due(sides):
        with sides.transaction() as claims:
            note = _Note(_FORMAT, _digest(sides), clamp(sides))
            if note != _recall(sides):
                _remember(sides, claims, note)


def is_due(sides: Sides) -> bool:
    return bool(sides.policy.ages) and _recall(sides) != _Note(_FORMAT, _digest(sides))


def clamp(sides: Sides, until: float = math.inf) -> tuple[int, ...]:
    """Inside a transaction, and for the records that end by `until`. Returns the slots that could not be opened."""
    note, unread = _recall(sides), []
    rows = sides.tables.whole(note.unread) if note.digest == _digest(sides) else sides.tables.all_sealed()
    for row, key in read.with_keys(sides, rows):
        try:
            _clamp_row(sides, row, key, until)
        except DamagedRecord:
            unread.append(row.slot)
    return tuple(unread)


def void_if_outdated(sides: Sides) -> None:
    """Before a write under other settings, or changing them back would hide that write from every later pass."""
    if (done := _recall(sides).digest) and done != _digest(sides):
        with sides.transaction() as claims:
            _remember(sides, claims, _VOID)


def _clamp_row(sides: Sides, row: Row, key: bytes | None, until: float) -> None:
    if opened := read.open_row(sides, row, key):
        payload = opened.payload
        expiry = lifetimes.capped(sides.policy, payload.namespace, payload.created_at, row.expires_at)
        if expiry is not None and expiry != row.expires_at and expiry <= until:
            sides.tables.update(row._replace(expires_at=expiry).resealed(opened.keys, payload))


def _digest(sides: Sides) -> str:
    """A restore changes it too, since that can bring together rows that were written under different settings."""
    ages = sorted(sides.policy.ages, key=lambda setting: setting[0])
    return token_tag(sides.keyring.root_key, [_KEY, ages, sides.journal.standing().restored_at]).hex()


def _recall(sides: Sides) -> _Note:
    """A note that cannot be understood costs a pass, and no more."""
    with suppress(DamagedRecord, msgspec.DecodeError):
        raw = reserved.get(sides, _AREA, _KEY)
        if raw and (note := msgspec.json.decode(raw, type=_Note)).format == _FORMAT:
            return note
    return _VOID


def _remember(sides: Sides, claims: Claims, note: _Note) -> None:
    with suppress(DamagedRecord):
        reserved.put(sides, claims, {(_AREA, _KEY): msgspec.json.encode(note)})
