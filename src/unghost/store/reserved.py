"""Sealed records that unghost keeps for itself, such as a guard's witnesses.

Their namespace starts with an empty label, which no caller can name. So no listing shows them
and no forget reaches them.
"""

from collections.abc import Iterable, Mapping, Sequence

from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Event
from unghost.store import groups, read, write
from unghost.store.crypto import Payload
from unghost.store.drafts import Draft
from unghost.store.sql.journal import logged_groups, logged_records
from unghost.store.storage import KeyAllocation, Storage

Area = tuple[str, ...]


def get(storage: Storage, area: Area, key: str) -> bytes | None:
    opened = read.find(storage, key, ("", *area))
    return opened.payload.value if opened else None


def everything(storage: Storage, area: Area) -> list[bytes]:
    return [payload.value for payload in _payloads(storage, area)]


def names(storage: Storage, area: Area) -> list[str]:
    """List the keys of an area's records."""
    return [payload.key for payload in _payloads(storage, area)]


def _payloads(storage: Storage, area: Area) -> list[Payload]:
    with storage.snapshot():
        rows = read.rows_below(storage, ("", *area))
        return [opened.payload for row in rows if (opened := read.live(storage, row, storage.clock()))]


def put(
    storage: Storage, allocation: KeyAllocation, values: Mapping[tuple[Area, str], bytes], ttl: float | None = None
) -> None:
    drafts = [
        Draft(key, value, ("", *area), (), ttl, None, None, None, None, None) for (area, key), value in values.items()
    ]
    write.put_all(storage, allocation, drafts)


def discard(storage: Storage, names: Iterable[tuple[Area, str]], areas: Sequence[Area] = ()) -> None:
    """Remove records and whole areas, inside a transaction. `replay.advance` then destroys their keys."""
    tags = [groups.record_tag(storage, ("", *area), key) for area, key in names]
    paths = [groups.find(storage, Kind.NAMESPACE, ("", *area))[len(area) :] for area in areas]
    whole = [group.row for path in paths for group in path]
    found = [row for tag in tags if tag for row in storage.tables.tagged(tag)]
    found += [row for group in whole for row in storage.tables.members(group.slot)]
    rows = list({row.slot: row for row in found}.values())
    if rows or whole:
        storage.tables.remove(rows, whole)
        storage.cache.clear()
        storage.journal.append(
            Event.DISCARDED, records=logged_records(rows), groups=logged_groups(whole), cause=Cause.DISCARDED
        )
