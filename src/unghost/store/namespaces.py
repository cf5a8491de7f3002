"""Going through the namespaces in order, without opening every record.

Only records have the names, so one is opened for each namespace. A connection keeps the list until the next forget, and
adds what the log of changes names.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Kind
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.crypto import Row
from unghost.store.read import Opened
from unghost.store.records import Record
from unghost.store.sql.tables import Counted
from unghost.store.storage import Listing, Storage, keep


def in_order(storage: Storage, top: Namespace) -> Iterator[Namespace]:
    """Yield every namespace at or below this one that has records of its own, and perhaps some that have none left."""
    return _from(_current(storage, top).names, top)


def first_records(storage: Storage, top: Namespace, limit: int) -> list[Record]:
    """List the first records by namespace and key. Damage is reported if it may be among them."""
    found: list[Record] = []
    with suppress(DamagedRecord):
        if (listing := _current(storage, top)).is_whole:
            for name in _from(listing.names, top):
                if len(found) >= limit:
                    break
                found += read.at_or_below(storage, name, exactly=True)
            return found[:limit]
    return read.at_or_below(storage, top)[:limit]


def _from(names: list[Namespace], top: Namespace) -> Iterator[Namespace]:
    rest = map(names.__getitem__, range(bisect_left(names, top), len(names)))
    return takewhile(lambda name: name[: len(top)] == top, rest)


def _current(storage: Storage, top: Namespace) -> Listing:
    kept = storage.cache.listings
    top = next((top[:depth] for depth in range(len(top)) if top[:depth] in kept), top)
    listing = _updated(storage, top, kept.get(top))
    if not listing.is_whole:  # A namespace's only record may have got a new key since the snapshot.
        listing = _updated(storage, top, None)
    return keep(kept, top, listing)


def _updated(storage: Storage, top: Namespace, old: Listing | None) -> Listing:
    with storage.snapshot():
        seen = storage.tables.last_change()
        if old and old.seen == seen:
            return old
        if old and (changed := storage.tables.changed_since(old.seen)) is not None:
            samples = sorted({packed: slot for slot, packed in changed if packed is not None}.values())
            if len(opened := list(_opened(storage, storage.tables.whole(samples)))) == len(samples):
                names = list(old.names)
                for name in {each.payload.namespace for each in opened if not each.reserved}:
                    if names[(at := bisect_left(names, name)) : at + 1] != [name]:
                        names.insert(at, name)
                return Listing(names, seen, old.is_whole)
        found = _named(storage, top)
    return Listing(sorted(name for name in found if name is not None and name[:1] != ("",)), seen, None not in found)


def _named(storage: Storage, top: Namespace) -> set[Namespace | None]:
    """None stands for the namespaces of which no record opens."""
    if len(path := groups.find(storage, Kind.NAMESPACE, top)) < len(top):
        return set()
    counted = storage.tables.namespaces(path[-1].row.slot if path else None)
    below: Counter[int | None] = Counter()
    for each in counted:
        below[each.parent] += each.size
    used = [each for each in counted if each.size > below[each.slot]]
    samples = sorted({each.sample for each in used if each.sample is not None})
    known = _names(_opened(storage, storage.tables.whole(samples)))
    found = {known.get(each.slot) or _searched(storage, each) for each in used}
    in_any = sum(each.size for each in counted if len(known.get(each.slot, ())) == 1)
    return found | {()} if not top and storage.tables.count_sealed() > in_any else found


def _searched(storage: Storage, group: Counted) -> Namespace | None:
    named = (_names([each]).get(group.slot) for each in _opened(storage, storage.tables.sealed_in(group.slot)))
    return next(filter(None, named), None)


def _names(opened: Iterable[Opened]) -> dict[int, Namespace]:
    """Name the groups along these records' namespaces."""
    return {
        ref.slot: each.payload.namespace[:depth]
        for each in opened
        for depth, ref in enumerate(each.row.group_refs()[: len(each.payload.namespace)], 1)
    }


def _opened(storage: Storage, rows: Iterable[Row]) -> Iterator[Opened]:
    for row, key in read.with_keys(storage, (row for row in rows if not row.is_orphan)):
        with suppress(DamagedRecord):
            if opened := read.open_row(storage, row, key):
                yield opened


def own_records(storage: Storage, namespace: Namespace) -> Iterator[Record]:
    """Yield the live records of exactly this namespace, in no order, and fetch few for a caller that takes one."""
    path, now = groups.find(storage, Kind.NAMESPACE, namespace), storage.clock()
    if len(path) == len(namespace):
        group = path[-1].row.slot if path else None
        for rows in (storage.tables.newest(group, 1), storage.tables.all_current(group)):
            for each in _opened(storage, (row for row in rows if not row.expired(now))):
                if each.payload.namespace == namespace and read.live(storage, each.row, now):
                    yield read.to_record(each.row, each.payload)
