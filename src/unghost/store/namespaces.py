"""Going through the namespaces in order, without opening every record.

Only records have the names, so one is opened for each namespace. A connection keeps the list until the next forget, and
adds what the log of changes names.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Kind
from unghost.rules.names import Namespace
from unghost.store import groups, lifetimes, read
from unghost.store.crypto import Row
from unghost.store.home import Home
from unghost.store.read import Opened
from unghost.store.records import Record
from unghost.store.sql.tables import Counted
from unghost.store.storage import Listing, Storage, keep

_TOGETHER = 16  # So many namespaces' samples are read at once.


def having(
    home: Home, top: Namespace, among: Callable[[Namespace], bool], fits: Callable[[Record], bool]
) -> Iterator[Namespace]:
    """Yield in order the namespaces at or below `top` that have a live record which fits."""
    listing = home.read_aside(partial(_current, top=top))
    if not top and among(()) and home.read_aside(partial(_has_one, namespace=(), fits=fits)):
        yield ()
    sampled: dict[Namespace, bool] = {}
    for at in _places(listing, top):
        if among(name := listing.names[at]):
            if name not in sampled:
                slots = [listing.samples[each] for each in listing.names[at : at + _TOGETHER]]
                sampled = dict.fromkeys(listing.names[at : at + _TOGETHER], False)
                sampled |= {each.namespace: fits(each) for each in home.read(partial(_live_among, slots=slots))}
            if sampled[name] or home.read_aside(partial(_has_one, namespace=name, fits=fits)):
                yield name


def first_records(storage: Storage, top: Namespace, limit: int) -> list[Record]:
    """List the first records by namespace and key. Damage is reported if it may be among them."""
    with suppress(DamagedRecord):
        if (listing := _current(storage, top)).is_whole:
            found = [] if top or not _root_is_used(storage) else read.at_or_below(storage, (), exactly=True)
            for at in _places(listing, top):
                if len(found) >= limit:
                    break
                found += read.at_or_below(storage, listing.names[at], exactly=True)
            return found[:limit]
    return read.at_or_below(storage, top)[:limit]


def _places(listing: Listing, top: Namespace) -> range:
    def start(name: Namespace) -> Namespace:
        return name[: len(top)]

    return range(bisect_left(listing.names, top, key=start), bisect_right(listing.names, top, key=start))


def _root_is_used(storage: Storage) -> bool:
    """Whether any record may be in no namespace. One that a key scan found has no parent, and would count twice."""
    with storage.snapshot():
        tops = [each for each in storage.tables.namespaces(None) if each.parent is None]
        return any(each.orphan for each in tops) or storage.tables.count_sealed() > sum(each.size for each in tops)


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
            slots = sorted({packed: slot for slot, packed in changed if packed is not None}.values())
            if len(opened := list(_opened(storage, storage.tables.whole(slots)))) == len(slots):
                new = {each.payload.namespace: each.row.slot for each in opened if _is_listed(each.payload.namespace)}
                names = sorted(old.names + added) if (added := [n for n in new if n not in old.samples]) else old.names
                old.samples.update(new)
                return old._replace(names=names, seen=seen)
        found = _sampled(storage, top)
    samples = {name: slot for name, slot in found.items() if name and _is_listed(name)}
    return Listing(sorted(samples), samples, seen, None not in found)


def _is_listed(name: Namespace) -> bool:
    return bool(name and name[0])


def _sampled(storage: Storage, top: Namespace) -> dict[Namespace | None, int]:
    """Name the namespaces that have records of their own. None stands for those of which no record opens."""
    if len(path := groups.find(storage, Kind.NAMESPACE, top)) < len(top):
        return {}
    counted = storage.tables.namespaces(path[-1].row.slot if path else None)
    below: Counter[int | None] = Counter()
    for each in counted:
        below[each.parent] += each.size
    used = {each: each.sample for each in counted if each.sample is not None and each.size > below[each.slot]}
    known = _names(_opened(storage, storage.tables.whole(sorted(set(used.values())))))
    return {known.get(each.slot) or _searched(storage, each): sample for each, sample in used.items()}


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


def _live(storage: Storage, rows: Iterable[Row]) -> Iterator[Record]:
    now = storage.clock()
    for each in _opened(storage, (row for row in rows if not row.expired(now))):
        if not lifetimes.too_old(storage.policy, each.payload, now):
            yield read.to_record(each.row, each.payload)


def _live_among(storage: Storage, slots: list[int]) -> list[Record]:
    return list(_live(storage, storage.tables.current_in(slots)))


def _has_one(storage: Storage, namespace: Namespace, fits: Callable[[Record], bool]) -> bool:
    return any(
        each.namespace == namespace and fits(each) for each in _live(storage, read.rows_below(storage, namespace))
    )
