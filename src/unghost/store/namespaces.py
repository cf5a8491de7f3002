"""Listing and counting records, namespaces and subjects, without opening every record.

Only records have the names, so one is opened for each namespace or subject. A connection keeps the list until the next
forget, and adds what the log of changes names. It keeps the order of a large namespace's keys in the same way.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.rules import names
from unghost.rules.names import Namespace
from unghost.store import groups, lifetimes, read
from unghost.store.crypto import Payload, Row, unpack_refs
from unghost.store.home import Home
from unghost.store.read import Opened
from unghost.store.records import Record
from unghost.store.sql.tables import Counted
from unghost.store.storage import Listing, Order, Storage, keep

_TOGETHER = 16  # So many namespaces' samples are read at once.
_FEW = 64  # A namespace with no more records is opened whole for each page.

Place = tuple[Namespace, str]
_Named = Callable[[Payload], list[Namespace]]
_Sampled = Callable[[], dict[Namespace | None, int]]


def checked_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if type(limit) is not int or limit < 0:
        raise InvalidInput("'limit' must be a whole number, 0 or more.")
    return min(limit, 1 << 30)


def checked_place(after: object) -> Place | None:
    """Check the place at which a page of records ended. No record need be there any more."""
    if after is None:
        return None
    if isinstance(after, Record):
        return after.namespace, after.key
    if not isinstance(after, tuple | list) or len(after) != 2:
        raise InvalidInput("'after' must be the last record of a page, or a pair of its namespace and its key.")
    return names.namespace(after[0]), names.name(after[1], "The key")


def having(
    home: Home, top: Namespace, among: Callable[[Namespace], bool], fits: Callable[[Record], bool]
) -> Iterator[Namespace]:
    """Yield in order the namespaces at or below `top` that have a live record which fits."""
    listing = home.read_aside(partial(_current, top=top))
    sampled: dict[Namespace, bool] = {}
    for at in _places(listing, top):
        if among(name := listing.names[at]):
            if name not in sampled:
                slots = [listing.samples[each] for each in listing.names[at : at + _TOGETHER]]
                sampled = dict.fromkeys(listing.names[at : at + _TOGETHER], False)
                sampled |= {each.namespace: fits(each) for each in home.read(partial(_live_among, slots=slots))}
            if sampled[name] or home.read_aside(partial(_has_one, namespace=name, fits=fits)):
                yield name


def page(storage: Storage, top: Namespace, limit: int | None, after: Place | None) -> list[Record]:
    """List the next records by namespace and key. Damage is reported if it may be among them."""
    with suppress(DamagedRecord):
        if limit is not None and (listing := _current(storage, top)).is_whole:
            places, start = _places(listing, top), after[0] if after else ()
            later = range(max(places.start, bisect_left(listing.names, start)), places.stop)
            spaces = (listing.names[at] for at in later)
            own = (_own_records(storage, name, after[1] if after and name == start else "") for name in spaces)
            return list(islice(chain.from_iterable(own), limit))
    try:
        return _following(read.at_or_below(storage, top), after)[:limit]
    except DamagedRecord as error:
        raise DamagedRecord(str(error), _following(error.whole, after)) from None


def _following(records: list[Record], after: Place | None) -> list[Record]:
    return records if after is None else [each for each in records if (each.namespace, each.key) > after]


def _own_records(storage: Storage, namespace: Namespace, after: str) -> Iterator[Record]:
    """Yield in order a namespace's records whose keys follow this one. Only keys are kept: each record is read anew."""
    if order := _kept_order(storage, namespace):
        for at in range(bisect_right(order.keys, after), len(order.keys)):
            if opened := read.find(storage, order.keys[at], namespace):
                yield read.to_record(opened.row, opened.payload)
        return
    seen, policy = storage.tables.last_change(), storage.policy
    found = read.at_or_below(storage, namespace, exactly=True)
    if len(found) > _FEW:
        keep(storage.cache.orders, namespace, Order([each.key for each in found], seen, storage.clock(), policy))
    yield from (each for each in found if each.key > after)


def _kept_order(storage: Storage, namespace: Namespace) -> Order | None:
    """Bring the kept order of a namespace's keys up to date. Returns None if it must be made anew."""
    old = storage.cache.orders.pop(namespace, None)
    if old is None or old.policy != storage.policy or storage.clock() < old.since:
        return None
    with storage.snapshot():
        seen = storage.tables.last_change()
        if (changed := storage.tables.changed_since(old.seen)) is None:
            return None
        rows = list(read.rows_below(storage, namespace, sorted({slot for slot, _ in changed})))
        if len(opened := list(_opened(storage, rows))) < len(rows):  # One is damaged, or has just got a new key.
            return None
    for key in (each.payload.key for each in opened if each.payload.namespace == namespace):
        at = bisect_left(old.keys, key)
        if old.keys[at : at + 1] != [key]:
            old.keys.insert(at, key)
    return keep(storage.cache.orders, namespace, old._replace(seen=seen))


def count(storage: Storage, top: Namespace, subject: str | None) -> int:
    """Count the live records at or below a namespace, or those of them that name a subject."""
    if _must_open_all(storage):
        return sum(subject is None or subject in each.subjects for each in read.at_or_below(storage, top))
    with storage.snapshot():
        if len(path := groups.find(storage, Kind.NAMESPACE, top)) < len(top):
            return 0
        group, now = path[-1].row.slot if path else None, storage.clock()
        reserved = set() if path else groups.slots_of(storage, Kind.NAMESPACE, ("",))
        if subject is None:
            ours = sum(storage.tables.count_live(each, now) for each in reserved)
            return storage.tables.count_live(group, now) - ours
        own = groups.slots_of(storage, Kind.SUBJECT, (subject,))
        members = (row for slot in own for row in storage.tables.all_current(slot))
        rows = {row.slot: row.groups for row in members if not row.expired(now)}
    # After a restore, a subject's members include records that it joined only in a later version.
    sets = ({ref.slot for ref in unpack_refs(packed)} for packed in rows.values())
    return sum(bool(each & own) and not each & reserved and (group is None or group in each) for each in sets)


def subjects(storage: Storage, top: Namespace, limit: int | None, after: str) -> list[str]:
    """List in order the next subjects of the live records at or below a namespace."""
    if _must_open_all(storage) or not (listing := _kept_subjects(storage, top)).is_whole:
        named = {name for each in read.at_or_below(storage, top) for name in each.subjects}
        return sorted(name for name in named if name > after)[:limit]
    later = (listing.names[at] for at in range(bisect_right(listing.names, (after,)), len(listing.names)))
    found: list[str] = []
    while some := list(islice(later, None if limit is None else limit - len(found))):
        samples = _live_among(storage, sorted({listing.samples[each] for each in some}))
        shown = {name for each in samples if _is_under(top, each.namespace) for name in each.subjects}
        found += [name for (name,) in some if name in shown or count(storage, top, name)]
    return found


def _must_open_all(storage: Storage) -> bool:
    """Whether rows do not show what is live. Only a record tells its age, and only its keys that it was restored."""
    return bool(storage.policy.ages or storage.journal.state().restore_pending)


def _kept_subjects(storage: Storage, top: Namespace) -> Listing:
    def named(payload: Payload) -> list[Namespace]:
        return [(name,) for name in payload.subjects] if _is_under(top, payload.namespace) else []

    def sampled() -> dict[Namespace | None, int]:
        if len(path := groups.find(storage, Kind.NAMESPACE, top)) < len(top):
            return {}
        kinds = storage.tables.alike([path[-1].row.slot] if path else None)
        slots = sorted(set({ref: kind.sample for kind in kinds for ref in unpack_refs(kind.groups)}.values()))
        opened = list(_opened(storage, storage.tables.whole(slots)))
        found: dict[Namespace | None, int] = {name: each.row.slot for each in opened for name in named(each.payload)}
        return found if len(opened) == len(slots) else {None: 0}

    return _kept(storage, storage.cache.subjects, top, named, sampled)


def _is_under(top: Namespace, name: Namespace) -> bool:
    """Whether a namespace is at or below another, and is not one of unghost's own."""
    return name[: len(top)] == top and _is_listed(name)


def _places(listing: Listing, top: Namespace) -> range:
    def start(name: Namespace) -> Namespace:
        return name[: len(top)]

    return range(bisect_left(listing.names, top, key=start), bisect_right(listing.names, top, key=start))


def _current(storage: Storage, top: Namespace) -> Listing:
    kept = storage.cache.listings
    top = next((top[:depth] for depth in range(len(top)) if top[:depth] in kept), top)
    return _kept(storage, kept, top, lambda payload: [payload.namespace], partial(_sampled, storage, top))


def _kept(
    storage: Storage, kept: dict[Namespace, Listing], top: Namespace, named: _Named, sampled: _Sampled
) -> Listing:
    """Bring a kept listing up to date. `named` gives the names that a record adds, and `sampled` finds them all."""
    listing = _updated(storage, kept.get(top), named, sampled)
    if not listing.is_whole:  # A name's only record may have got a new key since the snapshot.
        listing = _updated(storage, None, named, sampled)
    return keep(kept, top, listing)


def _updated(storage: Storage, old: Listing | None, named: _Named, sampled: _Sampled) -> Listing:
    with storage.snapshot():
        seen = storage.tables.last_change()
        if old and old.seen == seen:
            return old
        if old and (changed := storage.tables.changed_since(old.seen)) is not None:
            slots = sorted({packed: slot for slot, packed in changed if packed is not None}.values())
            if len(opened := list(_opened(storage, storage.tables.whole(slots)))) == len(slots):
                new = {name: each.row.slot for each in opened for name in named(each.payload) if _is_listed(name)}
                listed = sorted(old.names + added) if (added := [n for n in new if n not in old.samples]) else old.names
                old.samples.update(new)
                return old._replace(names=listed, seen=seen)
        found = sampled()
    samples = {name: slot for name, slot in found.items() if name is not None and _is_listed(name)}
    return Listing(sorted(samples), samples, seen, None not in found)


def _is_listed(name: Namespace) -> bool:
    """Whether a namespace is not one of unghost's own."""
    return name[:1] != ("",)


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
    found = {known.get(each.slot) or _searched(storage, each): sample for each, sample in used.items()}
    # The sizes are quicker to ask, but orphans and what a restore leaves can swell them.
    is_swollen = storage.journal.state().restored_at or any(each.orphan for each in counted)
    if not top and (is_swollen or storage.tables.has_more_than(below[None], None)):
        found |= {(): slot} if (slot := storage.tables.in_no_namespace()) is not None else {}
    return found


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
        if not (each.reserved or lifetimes.too_old(storage.policy, each.payload, now)):
            yield read.to_record(each.row, each.payload)


def _live_among(storage: Storage, slots: list[int]) -> list[Record]:
    return list(_live(storage, storage.tables.current_in(slots)))


def _has_one(storage: Storage, namespace: Namespace, fits: Callable[[Record], bool]) -> bool:
    seen = storage.tables.last_change()
    if any(each.namespace == namespace and fits(each) for each in _live(storage, read.rows_below(storage, namespace))):
        return True
    if storage.tables.last_change() == seen:
        return False
    try:  # Its only record may have got a new key meanwhile.
        return any(map(fits, read.at_or_below(storage, namespace, exactly=True)))
    except DamagedRecord as error:
        return any(map(fits, error.whole))
