"""Reading records. Every read fetches its row and its keys anew, so nothing stale is served."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Kind
from unghost.ledger.receipts import Ref
from unghost.rules.names import Namespace
from unghost.store import groups, lifetimes
from unghost.store.crypto import Payload, Row, unseal
from unghost.store.records import Record
from unghost.store.storage import Storage, keep

_PAGE = 256


class Opened(msgspec.Struct, frozen=True, gc=False):
    row: Row
    keys: list[bytes]
    payload: Payload

    @property
    def reserved(self) -> bool:
        return self.payload.namespace[:1] == ("",)


def with_keys(storage: Storage, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes | None]]:
    """Pair each row with its own key, for `open_row`. The keys are read a page at a time."""
    rest = iter(rows)
    while page := list(islice(rest, _PAGE)):
        yield from zip(page, storage.keyring.keys([row.slot for row in page]), strict=True)


def open_row(storage: Storage, row: Row, own: bytes | None = None) -> Opened | None:
    """Decrypt a row. Returns None if one of its keys was destroyed or is held: it was forgotten."""
    own, within = own or storage.keyring.key(row.slot), _group_keys(storage, row)
    if own and within is not None and (payload := unseal(row, keys := [own, *within])):
        return Opened(row, keys, payload)
    refs = [row.key_ref, *row.group_refs()]
    if any(storage.keyring.slot(ref.slot).is_forgotten(ref) for ref in refs):
        return None
    for ref in refs:
        groups.usable_key(storage.keyring, ref)  # Raises for the key at fault, if it is a key.
    raise _damaged(row)


def open_kept(storage: Storage, row: Row, own: bytes | None = None) -> Opened | None:
    """Decrypt a row, with held keys too. No read may use this."""
    if opened := open_row(storage, row, own):
        return opened
    refs = [row.key_ref, *row.group_refs()]
    if any(storage.keyring.slot(ref.slot).is_destroyed(ref) for ref in refs):
        return None
    keys = [groups.kept_key(storage.keyring, ref) or b"" for ref in refs]
    if payload := unseal(row, keys):
        return Opened(row, keys, payload)
    raise _damaged(row)


def _damaged(row: Row) -> DamagedRecord:
    return DamagedRecord(f"Record {row.id.hex()} is damaged in the data. It was not forgotten.")


def has_keys(storage: Storage, row: Row) -> bool:
    """Whether the keyring would still open a row that was opened earlier."""
    return storage.keyring.key(row.slot) is not None and _group_keys(storage, row) is not None


def live(storage: Storage, row: Row | None, now: float, own: bytes | None = None) -> Opened | None:
    opened = None if row is None or row.expired(now) else open_row(storage, row, own)
    return None if opened is None or lifetimes.too_old(storage.policy, opened.payload, now) else opened


def prefetch(storage: Storage, namespace: Namespace, key: str) -> None:
    """Announce the query that `find` will make. The cache may be stale, which costs a query."""
    if (path := storage.cache.paths.get((Kind.NAMESPACE, namespace))) or not namespace:
        storage.tables.prefetch_current(groups.tag_below(storage, path or [], Kind.RECORD, key))


def find(storage: Storage, key: str, namespace: Namespace) -> Opened | None:
    """Fetch and decrypt the live record of this name, or return None."""
    tag, tried = groups.record_tag(storage, namespace, key), None
    # Between a row and its key, another process can give the record a new key. That is no miss.
    while tag and (row := storage.tables.current(tag)) and row.slot != tried:
        if opened := live(storage, row, storage.clock()):
            return opened
        tried = row.slot
    return None


def find_many(storage: Storage, keys: Iterable[str], namespace: Namespace) -> list[Opened]:
    """Fetch the live records of these names together. Unlike `find`, it needs the lock to miss none."""
    path, now = groups.find(storage, Kind.NAMESPACE, namespace), storage.clock()
    tags = [groups.tag_below(storage, path, Kind.RECORD, key) for key in keys] if len(path) == len(namespace) else []
    rows = (row for row in storage.tables.current_of(tags) if not row.expired(now))
    found = (open_row(storage, row, key) for row, key in with_keys(storage, rows))
    return [each for each in found if each and not lifetimes.too_old(storage.policy, each.payload, now)]


def at_or_below(storage: Storage, namespace: Namespace, *, exactly: bool = False) -> list[Record]:
    """List records without the lock. One that gets a new key meanwhile is read again, so it is not missed."""
    if len(groups.find(storage, Kind.NAMESPACE, namespace)) < len(namespace):
        return []
    found: dict[int, Record] = {}
    damaged: dict[int, str] = {}
    below: set[bytes] = set()  # The groups of records that are not wanted.
    now, seen, missed = storage.clock(), None, True
    while missed:
        with storage.snapshot():
            changed = storage.tables.changed_since(seen) if seen else None
            seen, missed = storage.tables.last_change(), False
            slots = {*found, *damaged} if changed is None else {slot for slot, _ in changed}
            for slot in slots:
                found.pop(slot, None)
                damaged.pop(slot, None)
            rows = rows_below(storage, namespace, None if changed is None else sorted(slots))
            for row, key in with_keys(storage, (row for row in rows if row.groups not in below)):
                try:
                    opened = live(storage, row, now, key)
                except DamagedRecord:
                    damaged[row.slot] = row.id.hex()
                    continue
                if opened is None:
                    missed = missed or not (row.expired(now) or has_keys(storage, row))
                elif exactly and opened.payload.namespace != namespace:
                    below.add(row.groups)
                elif not opened.reserved:
                    found[row.slot] = to_record(opened.row, opened.payload)
    records = sorted(found.values(), key=lambda record: (record.namespace, record.key))
    if damaged:
        first = damaged[min(damaged)]
        raise DamagedRecord(f"{len(damaged):,} of the records cannot be read; the first is {first}.", records)
    return records


def to_record(row: Row, payload: Payload, score: float | None = None) -> Record:
    return Record(
        payload.key,
        payload.namespace,
        msgspec.json.decode(payload.value),
        payload.subjects,
        Ref(row.id.hex(), row.version),
        payload.created_at,
        payload.updated_at,
        row.expires_at,
        score,
    )


def _group_keys(storage: Storage, row: Row) -> list[bytes] | None:
    if (cached := storage.cache.keys.get(row.groups)) is not None:
        return cached
    refs = row.group_refs()
    keys = [key for ref in refs if (key := storage.keyring.key(ref.slot))]
    return keep(storage.cache.keys, row.groups, keys) if len(keys) == len(refs) else None


def rows_below(storage: Storage, namespace: Namespace, among: Sequence[int] | None = None) -> Iterator[Row]:
    path = groups.find(storage, Kind.NAMESPACE, namespace)
    if len(path) < len(namespace):
        return
    if among is None:
        yield from storage.tables.all_current(path[-1].row.slot if path else None)
    else:
        rows = storage.tables.current_in(among)
        yield from (row for row in rows if not path or path[-1].row.key_ref in row.group_refs())


def is_live(storage: Storage, each: Opened, now: float) -> bool:
    if each.row.expired(now) or lifetimes.too_old(storage.policy, each.payload, now):
        return False
    # A restore can bring back a record that was unknown when its namespace was forgotten. Only that key says so.
    if not has_keys(storage, each.row):
        return False
    # The row is asked too: a clock that was set back does not revive one that has been replaced.
    current = storage.tables.current(each.row.tag)
    return current is not None and current.slot == each.row.slot
