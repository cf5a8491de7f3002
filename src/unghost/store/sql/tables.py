"""The queries on records, groups, tombstones, lineage and held records, in SQL that every engine takes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeVar

from unghost.errors import RESTORE_ADVICE, StorageError
from unghost.keyring.slots import KeyRef, Kind
from unghost.store.crypto import Row, unpack_refs
from unghost.store.engines.protocol import LANE_BITS, Engine, marks

_T = TypeVar("_T")

ROW = "slot, id, tag, version, expires_at, scopes, sealed"
_BARE_ROW = "slot, id, tag, version, expires_at, scopes, NULL"  # Enough to remove a record.
GROUP = "slot, id, tag, kind, parent, stray"  # Stored names: a scope is a group, and a stray an orphan.
_ROW_TYPES = {
    (int, bytes, bytes, int, expiry, bytes, sealed) for expiry in (float, NoneType) for sealed in (bytes, NoneType)
}
PAGE = 256
_IS_HOLD = f"kind = {Kind.HOLD.value}"
_CURRENT = f"SELECT {ROW} FROM records WHERE tag = ? AND current = 1"
_IN_USE = "SELECT tag FROM records WHERE current = 1 AND tag IN"
FEATURES = f"""
SELECT EXISTS (SELECT 1 FROM scopes WHERE {_IS_HOLD}), EXISTS (SELECT 1 FROM waiting), EXISTS (SELECT 1 FROM edges)
"""

_EDGE_PAGE = 500


class GroupRow(NamedTuple):
    """A namespace, a subject, a block or a hold. An orphan was found in the keyring, not made in this data."""

    slot: int
    id: bytes
    tag: bytes
    kind: int
    parent: int | None
    orphan: int

    @property
    def key_ref(self) -> KeyRef:
        return KeyRef(self.slot, self.id)


class Alike(NamedTuple):
    """The records that have the same namespace and subjects, and one of them to open."""

    groups: bytes
    sample: int
    size: int


class Counted(NamedTuple):
    """A namespace, how many records are at or below it, and one of them."""

    slot: int
    parent: int | None
    orphan: int
    size: int
    sample: int | None


# A place in the log of changes: each lane's last number, with a nonce that tells it from the same after a rollback.
Change = frozenset[tuple[int, int]]


class Features(NamedTuple):
    """Whether there are any at all. Most homes have none, and their forgets skip that work."""

    holds: bool
    waiting: bool
    edges: bool


def checked_row(values: Sequence[Any]) -> Row:
    """Check a row's types. SQLite has no checksums, so damage can arrive as a value of the wrong one."""
    if tuple(map(type, values)) in _ROW_TYPES and len(values[5]) % 24 == 0:
        return Row(*values)
    raise StorageError(f"A row of the database is damaged. {RESTORE_ADVICE}")


def pages(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + PAGE] for start in range(0, len(items), PAGE))


class Tables:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.waiting = WaitingTable(engine)
        self.edges = EdgeTable(engine)

    def features(self) -> Features:
        return Features._make(self._engine.one(FEATURES))

    # Records

    def current(self, tag: bytes) -> Row | None:
        found = self._engine.rows(_CURRENT, (tag,))
        return checked_row(found[0]) if found else None

    def current_of(self, tags: Sequence[bytes]) -> Iterator[Row]:
        for page in pages(tags):
            yield from self._rows(f"SELECT {ROW} FROM records WHERE current = 1 AND tag IN ({marks(len(page))})", *page)

    def tagged(self, tag: bytes) -> list[Row]:
        """Return every record of this name: the current one, expired ones that it replaced, and orphans."""
        return self._rows(f"SELECT {_BARE_ROW} FROM records WHERE tag = ? ORDER BY slot", tag)

    def members(self, group: int) -> list[Row]:
        return self._rows(f"SELECT {_BARE_ROW} FROM members JOIN records ON slot = record WHERE scope = ?", group)

    def count_live(self, group: int | None, now: float) -> int:
        """Count a group's current records that have not expired, or the home's."""
        source, arguments = (
            ("records WHERE", [])
            if group is None
            else ("members JOIN records ON slot = record WHERE scope = ? AND", [group])
        )
        sql = f"SELECT count(*) FROM {source} current = 1 AND (expires_at IS NULL OR expires_at > ?)"
        return int(self._engine.one(sql, [*arguments, now])[0])

    def alike(self, groups: Sequence[int] | None) -> Iterator[Alike]:
        """Sort the current records of these groups, or all, by namespace and subjects. Damaged ones are left out."""
        sql = "SELECT scopes, max(slot), count(*) FROM records WHERE current = 1 {} GROUP BY scopes"
        among = "AND slot IN (SELECT record FROM members WHERE scope IN ({}))"
        for page in [()] if groups is None else pages(groups):
            found = self._engine.rows(sql.format(among.format(marks(len(page))) if page else ""), page)
            yield from (Alike(*row) for row in found if type(row[0]) is bytes and len(row[0]) % 24 == 0)

    def has_records(self, *, outside: int | None) -> bool:
        """Whether there is any record that is not in this group."""
        sql = "SELECT 1 FROM records WHERE NOT EXISTS (SELECT 1 FROM members WHERE scope = ? AND record = slot) LIMIT 1"
        return self._engine.one(sql, (-1 if outside is None else outside,)) is not None

    def has_more_than(self, count: int, group: int | None) -> bool:
        """Whether a group, or the home, has more records than this. It reads no more of them."""
        source, arguments = ("records", []) if group is None else ("members WHERE scope = ?", [group])
        return self._engine.one(f"SELECT 1 FROM {source} LIMIT 1 OFFSET ?", [*arguments, count]) is not None

    def has_members(self, group: int) -> bool:
        sql = "SELECT 1 FROM members JOIN records ON slot = record WHERE scope = ? AND current = 1 LIMIT 1"
        return self._engine.one(sql, (group,)) is not None

    def records_in(self, slots: range) -> list[Row]:
        return self._rows(f"SELECT {_BARE_ROW} FROM records WHERE slot >= ? AND slot < ?", slots.start, slots.stop)

    def all_current(self, group: int | None) -> Iterator[Row]:
        if group is None:
            return self._paged(f"SELECT {ROW} FROM records WHERE current = 1 AND slot > ? ORDER BY slot")
        return self._paged(
            f"SELECT {ROW} FROM members JOIN records ON slot = record "
            "WHERE scope = ? AND current = 1 AND record > ? ORDER BY record",
            group,
        )

    def newest(self, group: int | None, count: int) -> Iterator[Row]:
        """Yield the newest records one by one, since the caller seldom needs a second."""
        if group is None:
            sql, arguments = "SELECT slot FROM records ORDER BY slot DESC LIMIT ?", [count]
        else:
            sql, arguments = "SELECT record FROM members WHERE scope = ? ORDER BY record DESC LIMIT ?", [group, count]
        return (row for (slot,) in self._engine.rows(sql, arguments) for row in self.current_in([slot]))

    def current_in(self, slots: Sequence[int]) -> Iterator[Row]:
        return self._among(f"SELECT {ROW} FROM records WHERE current = 1 AND", slots)

    def whole(self, slots: Sequence[int]) -> Iterator[Row]:
        return self._among(f"SELECT {ROW} FROM records WHERE", slots)

    def bare(self, slots: Sequence[int]) -> Iterator[Row]:
        return self._among(f"SELECT {_BARE_ROW} FROM records WHERE", slots)

    def with_id(self, identity: bytes) -> Row | None:
        return next(iter(self._rows(f"SELECT {ROW} FROM records WHERE id = ?", identity)), None)

    def sealed_in(self, group: int | None) -> Iterator[Row]:
        """Yield a group's records, or all, with those that have expired or wait for a release."""
        if group is None:
            return self.all_sealed()
        return self._paged(
            f"SELECT {ROW} FROM members JOIN records ON slot = record "
            "WHERE scope = ? AND version > 0 AND record > ? ORDER BY record",
            group,
        )

    def slots_in(self, group: int | None) -> list[int]:
        if group is None:
            return [slot for (slot,) in self._engine.rows("SELECT slot FROM records")]
        return [slot for (slot,) in self._engine.rows("SELECT record FROM members WHERE scope = ?", (group,))]

    def all_sealed(self) -> Iterator[Row]:
        return self._paged(f"SELECT {ROW} FROM records WHERE version > 0 AND slot > ? ORDER BY slot")

    def expired_slots(self, now: float, among: Sequence[int] | None = None) -> list[int]:
        sql = "SELECT slot FROM records WHERE expires_at <= ? AND slot NOT IN (SELECT slot FROM waiting)"
        if among is None:
            return [slot for (slot,) in self._engine.rows(sql, (now,))]
        found = (self._engine.rows(f"{sql} AND slot IN ({marks(len(page))})", (now, *page)) for page in pages(among))
        return [slot for page in found for (slot,) in page]

    def next_expiry(self, now: float) -> float:
        return self._engine.one("SELECT min(expires_at) FROM records WHERE expires_at > ?", (now,))[0] or math.inf

    def record(self, slot: int) -> Row:
        return checked_row(self._engine.one(f"SELECT {ROW} FROM records WHERE slot = ?", (slot,)) or ())

    def has_orphans(self) -> bool:
        return self._engine.one("SELECT 1 FROM records WHERE version = 0 LIMIT 1") is not None

    def orphans(self) -> list[Row]:
        return self._rows(f"SELECT {_BARE_ROW} FROM records WHERE version = 0")

    def in_use(self, tags: list[bytes]) -> set[bytes]:
        """Return those of the tags that have a current record."""
        return {tag for (tag,) in self._engine.rows(f"{_IN_USE} ({marks(len(tags))})", tags)}

    def prefetch_current(self, tag: bytes) -> None:
        self._engine.expect(_CURRENT, (tag,))

    def insert(self, rows: Iterable[Row]) -> None:
        sql = f"INSERT INTO records ({ROW}, current) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        self._engine.many(sql, [(*row, int(not row.is_orphan)) for row in rows])

    def update(self, row: Row) -> None:
        sql = "UPDATE records SET version = ?, expires_at = ?, scopes = ?, sealed = ? WHERE slot = ?"
        self._engine.rows(sql, (row.version, row.expires_at, row.groups, row.sealed, row.slot))

    def retire(self, slot: int) -> None:
        self._engine.rows("UPDATE records SET current = 0 WHERE slot = ?", (slot,))

    def add_members(self, memberships: list[tuple[int, int]]) -> None:
        """Record memberships, each a group's slot and a record's."""
        self._engine.many("INSERT INTO members VALUES (?, ?) ON CONFLICT DO NOTHING", memberships)

    def former_memberships(self) -> list[tuple[bytes, int, int]]:
        """List a group's id and slot with each removed record that only a newer copy's row puts in it."""
        return self._engine.rows(
            "SELECT id, slot, record FROM members JOIN scopes ON slot = scope "
            "WHERE NOT EXISTS (SELECT 1 FROM records WHERE records.slot = record)"
        )

    def prune_members(self) -> None:
        """Drop memberships without a row. Those from the keyring outlast `remove`, and slots can be reused."""
        self._engine.rows(
            "DELETE FROM members "
            "WHERE record NOT IN (SELECT slot FROM records) OR scope NOT IN (SELECT slot FROM scopes)"
        )

    def remove(self, records: Sequence[Row], groups: Sequence[GroupRow] = ()) -> None:
        if len(records) < PAGE:
            memberships = ((group.slot, row.slot) for row in records for group in row.group_refs())
            self._engine.many("DELETE FROM members WHERE scope = ? AND record = ?", memberships)
            self._engine.many("DELETE FROM records WHERE slot = ?", ((row.slot,) for row in records))
        else:
            self._remove_many(records)
        if groups:
            self._engine.many("DELETE FROM scopes WHERE slot = ?", ((group.slot,) for group in groups))

    def _remove_many(self, records: Sequence[Row]) -> None:
        alike: dict[bytes, list[int]] = defaultdict(list)
        members: dict[int, list[int]] = defaultdict(list)
        for row in records:
            alike[row.groups].append(row.slot)
        for packed, slots in alike.items():
            for group in unpack_refs(packed):
                members[group.slot] += slots
        for scope, slots in members.items():
            for page in pages(
                sorted(slots)
            ):  # Without the bounds, PostgreSQL may go through the whole group each time.
                among = f"record BETWEEN ? AND ? AND record IN ({marks(len(page))})"
                self._engine.rows(f"DELETE FROM members WHERE scope = ? AND {among}", [scope, page[0], page[-1], *page])
        for page in pages([row.slot for row in records]):
            self._engine.rows(f"DELETE FROM records WHERE slot IN ({marks(len(page))})", page)

    # Namespaces, subjects, blocks and holds

    def groups(self, tag: bytes) -> list[GroupRow]:
        """Return the groups of a tag. There can be several after both sides were rolled back in turn."""
        return sorted(self._groups("tag = ?", tag), key=lambda group: group.orphan)

    def holds(self) -> list[GroupRow]:
        return self._groups(_IS_HOLD)

    def subjects_among(self, slots: Sequence[int]) -> set[int]:
        found = (self._groups(f"slot IN ({marks(len(page))})", *page) for page in pages(slots))
        return {group.slot for page in found for group in page if group.kind == Kind.SUBJECT}

    def namespaces(self, top: int | None) -> list[Counted]:
        """List a namespace and those below it, or all."""
        chosen = "" if top is None else "AND slot IN (SELECT slot FROM below)"
        sql = f"""
        WITH RECURSIVE below (slot) AS (
            SELECT slot FROM scopes WHERE slot = ?
            UNION SELECT scopes.slot FROM scopes JOIN below ON parent = below.slot
        )
        SELECT slot, parent, stray, (SELECT count(*) FROM members WHERE scope = slot),
            (SELECT max(record) FROM members WHERE scope = slot)
        FROM scopes WHERE kind = {Kind.NAMESPACE.value} {chosen}
        """
        return list(map(Counted._make, self._engine.rows(sql, (-1 if top is None else top,))))

    def in_no_namespace(self) -> int | None:
        """Return the slot of a current record that is in the root, if there is one."""
        tops = f"SELECT slot FROM scopes WHERE kind = {Kind.NAMESPACE.value} AND parent IS NULL"
        placed = f"SELECT record FROM members WHERE scope IN ({tops})"
        found = self._engine.one(f"SELECT slot FROM records WHERE current = 1 EXCEPT {placed} LIMIT 1")
        return int(found[0]) if found else None

    def groups_in(self, slots: range) -> list[GroupRow]:
        return self._groups("slot >= ? AND slot < ?", slots.start, slots.stop)

    def children(self, group: int) -> list[GroupRow]:
        return self._groups("parent = ?", group)

    def with_descendants(self, groups: Iterable[GroupRow]) -> list[GroupRow]:
        found = {group.slot: group for group in groups}
        level = list(found)
        while level:
            below = (self._groups(f"parent IN ({marks(len(page))})", *page) for page in pages(level))
            level = [child.slot for page in below for child in page if found.setdefault(child.slot, child) is child]
        return list(found.values())

    def has_any_in(self, groups: Sequence[int]) -> bool:
        """Whether any record or group is in one of these."""
        members = "SELECT 1 FROM members JOIN records ON slot = record WHERE scope IN ({0})"
        sql = members + " UNION ALL SELECT 1 FROM scopes WHERE parent IN ({0}) LIMIT 1"
        return any(self._engine.one(sql.format(marks(len(page))), [*page, *page]) for page in pages(groups))

    def add_group(self, group: GroupRow) -> None:
        self._engine.rows(f"INSERT INTO scopes ({GROUP}) VALUES (?, ?, ?, ?, ?, ?)", group)

    def set_parent(self, slot: int, parent: int) -> None:
        self._engine.rows("UPDATE scopes SET parent = ? WHERE slot = ?", (parent, slot))

    def slots_needed(self) -> int:
        """Return how long the keyring must be to hold the key of everything that was written to this data."""
        highest = self._engine.rows(
            "SELECT max(slot) FROM records WHERE version > 0 "
            "UNION ALL SELECT max(slot) FROM scopes WHERE stray = 0 AND kind NOT IN (?, ?)",
            (int(Kind.BLOCK), int(Kind.HOLD)),
        )
        return max((slot + 1 for (slot,) in highest if slot is not None), default=0)

    # Changes

    def last_change(self) -> Change:
        ends = (
            f"(SELECT max(number) FROM changes WHERE number < {n + 1 << LANE_BITS})" for n in range(self._engine.lanes)
        )
        return frozenset(self._engine.rows(f"SELECT number, nonce FROM changes WHERE number IN ({', '.join(ends)})"))

    def has_change(self, change: Change) -> bool:
        numbers = [number for number, _ in change]
        kept = self._engine.rows(f"SELECT number, nonce FROM changes WHERE number IN ({marks(len(numbers))})", numbers)
        return len(change) == self._engine.lanes and set(kept) == change

    def changed_since(self, change: Change) -> list[tuple[int, bytes | None]] | None:
        """List each slot that changed, with its row's groups. Returns None if the log does not go back so far."""
        if not self.has_change(change):
            return None
        numbers = [number for number, _ in change]
        seen = f"seen.number IN ({marks(len(numbers))})"
        later = f"changes.number > seen.number AND changes.number <= (seen.number | {(1 << LANE_BITS) - 1})"
        return self._engine.rows(
            f"SELECT changes.slot, scopes FROM changes seen JOIN changes ON {later} "
            f"LEFT JOIN records ON records.slot = changes.slot WHERE {seen}",
            numbers,
        )

    # Tombstones

    def forgotten_at(self, tags: list[bytes]) -> dict[bytes, int]:
        """Return the ledger position at which each of these names was last forgotten, if it was."""
        sql = "SELECT tag, position FROM tombstones WHERE tag IN ({})"
        return dict(row for page in pages(tags) for row in self._engine.rows(sql.format(marks(len(page))), page))

    def has_tombstones(self) -> bool:
        return self._engine.one("SELECT 1 FROM tombstones LIMIT 1") is not None

    def add_tombstones(self, tombstones: Iterable[tuple[bytes, int]]) -> None:
        self._engine.many(
            "INSERT INTO tombstones VALUES (?, ?) ON CONFLICT (tag) DO UPDATE "
            "SET position = excluded.position WHERE excluded.position > tombstones.position",
            tombstones,
        )

    def _rows(self, sql: str, *arguments: object) -> list[Row]:
        return [checked_row(values) for values in self._engine.rows(sql, arguments)]

    def _groups(self, where: str, *arguments: object) -> list[GroupRow]:
        return [GroupRow(*row) for row in self._engine.rows(f"SELECT {GROUP} FROM scopes WHERE {where}", arguments)]

    def _among(self, sql: str, slots: Sequence[int]) -> Iterator[Row]:
        for page in pages(slots):
            yield from self._rows(f"{sql} slot IN ({marks(len(page))})", *page)

    def _paged(self, sql: str, *arguments: object) -> Iterator[Row]:
        after = -1
        while page := self._rows(f"{sql} LIMIT {PAGE}", *arguments, after):
            yield from page
            if len(page) < PAGE:
                return
            after = page[-1].slot


class Waiting(NamedTuple):
    slot: int
    cause: int  # For its marker.
    names: bytes  # Hold tags that keep it, for a key whose own names cannot be read.


class WaitingTable:
    """The records and groups that were forgotten, and that wait for a hold's release."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def all(self) -> dict[int, Waiting]:
        return {row[0]: Waiting(*row) for row in self._engine.rows("SELECT slot, cause, names FROM waiting")}

    def get(self, slot: int) -> Waiting | None:
        found = self._engine.one("SELECT slot, cause, names FROM waiting WHERE slot = ?", (slot,))
        return Waiting(*found) if found else None

    def has_member_of(self, group: int) -> bool:
        sql = "SELECT 1 FROM members JOIN waiting ON slot = record WHERE scope = ? LIMIT 1"
        return self._engine.one(sql, (group,)) is not None

    def put(self, waiting: list[Waiting]) -> None:
        self._engine.many(
            "INSERT INTO waiting VALUES (?, ?, ?) "
            "ON CONFLICT (slot) DO UPDATE SET cause = excluded.cause, names = excluded.names",
            waiting,
        )
        self._engine.many("UPDATE records SET current = 0 WHERE slot = ?", [(each.slot,) for each in waiting])

    def remove(self, slots: Iterable[int]) -> None:
        self._engine.many("DELETE FROM waiting WHERE slot = ?", [(slot,) for slot in slots])

    def prune(self) -> None:
        self._engine.rows(
            "DELETE FROM waiting WHERE slot NOT IN (SELECT slot FROM records) AND slot NOT IN (SELECT slot FROM scopes)"
        )


class Edge(NamedTuple):
    """Forgetting the origin forgets the record. The origin is the id of a record or a group, or a record's tag."""

    origin: bytes
    origin_slot: int
    id: bytes
    slot: int


class EdgeTable:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def leaving(self, origins: Sequence[bytes]) -> list[Edge]:
        return self._where("origin", origins)

    def entering(self, ids: Sequence[bytes]) -> list[Edge]:
        return self._where("id", ids)

    def add(self, edges: Iterable[Edge]) -> None:
        self._engine.many("INSERT INTO edges VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", edges)

    def remove(self, edges: Iterable[Edge]) -> None:
        self._engine.many("DELETE FROM edges WHERE origin = ? AND id = ?", [(edge.origin, edge.id) for edge in edges])

    def _where(self, column: str, values: Sequence[bytes]) -> list[Edge]:
        found: list[Edge] = []
        for start in range(0, len(values), _EDGE_PAGE):
            page = values[start : start + _EDGE_PAGE]
            sql = f"SELECT origin, origin_slot, id, slot FROM edges WHERE {column} IN ({marks(len(page))})"
            found += map(Edge._make, self._engine.rows(sql, page))
        return found
