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
from unghost.store.storage import KeyAllocation, Storage

_AREA, _KEY = ("retention",), "max-age"
_FORMAT = 1


class _Note(msgspec.Struct, frozen=True):
    format: int
    digest: str  # Keyed, since the settings name namespaces. Empty if the rows follow no one set of them.
    unread: tuple[int, ...] = ()  # Damaged records' slots, to try again.


_VOID = _Note(_FORMAT, "")


def run(storage: Storage) -> None:
    if is_due(storage):
        with storage.transaction() as allocation:
            note = _Note(_FORMAT, _digest(storage), clamp(storage))
            if note != _recall(storage):
                _remember(storage, allocation, note)


def is_due(storage: Storage) -> bool:
    return bool(storage.policy.ages) and _recall(storage) != _Note(_FORMAT, _digest(storage))


def clamp(storage: Storage, until: float = math.inf) -> tuple[int, ...]:
    """Write the maximum age into the rows that end by `until`. Returns the slots that could not be opened."""
    note, unread = _recall(storage), []
    rows = storage.tables.whole(note.unread) if note.digest == _digest(storage) else storage.tables.all_sealed()
    for row, key in read.with_keys(storage, rows):
        try:
            _clamp_row(storage, row, key, until)
        except DamagedRecord:
            unread.append(row.slot)
    return tuple(unread)


def void_if_outdated(storage: Storage) -> None:
    """Void the note if the settings changed, or changing them back would hide a write from every later pass."""
    if is_outdated(storage):
        with storage.transaction() as allocation:
            _remember(storage, allocation, _VOID)


def is_outdated(storage: Storage) -> bool:
    return bool(done := _recall(storage).digest) and done != _digest(storage)


def _clamp_row(storage: Storage, row: Row, key: bytes | None, until: float) -> None:
    if opened := read.open_row(storage, row, key):
        payload = opened.payload
        expiry = lifetimes.capped(storage.policy, payload.namespace, payload.created_at, row.expires_at)
        if expiry is not None and expiry != row.expires_at and expiry <= until:
            storage.tables.update(row._replace(expires_at=expiry).resealed(opened.keys, payload))


def _digest(storage: Storage) -> str:
    """Hash the settings with the last restore, which can bring together rows written under different ones."""
    ages = sorted(storage.policy.ages, key=lambda setting: setting[0])
    return token_tag(storage.keyring.root_key, [_KEY, ages, storage.journal.state().restored_at]).hex()


def _recall(storage: Storage) -> _Note:
    """Read the note. One that cannot be understood costs a pass, and no more."""
    with suppress(DamagedRecord, msgspec.DecodeError):
        raw = reserved.get(storage, _AREA, _KEY)
        if raw and (note := msgspec.json.decode(raw, type=_Note)).format == _FORMAT:
            return note
    return _VOID


def _remember(storage: Storage, allocation: KeyAllocation, note: _Note) -> None:
    with suppress(DamagedRecord):
        reserved.put(storage, allocation, {(_AREA, _KEY): msgspec.json.encode(note)})
