"""The tables as an attempt sees them: it notes what it reads, and keeps its changes to itself until the commit."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

from unghost.keyring.protocol import NeedsTurn
from unghost.keyring.slots import Kind
from unghost.store.crypto import Row
from unghost.store.engines.protocol import Engine, Query, marks
from unghost.store.sql.tables import GROUP, PAGE, ROW, GroupRow, Tables, checked_row, pages
from unghost.store.storage import keep

Ask = Callable[[Sequence[Query]], list[list[Any]]]

_MOST_REMEMBERED = 32 << 20  # Bytes.
_STEADY = {"ledger", "state", "cases", "tombstones", "waiting"}  # Only the turn's holder changes these.


@dataclass
class Steady:
    """What holds for as long as the epoch does."""

    epoch: str
    has_waiting: bool
    answers: dict[tuple[object, ...], list[Any]]
    groups: dict[bytes, list[GroupRow]] = field(default_factory=dict)
    children: dict[int, list[GroupRow]] = field(default_factory=dict)  # One may be missing, and is then noted twice.


class Remembered:
    """The sealed rows that a memory's connections met lately. They are guesses, which the server has to confirm."""

    def __init__(self) -> None:
        self._epoch, self._size = "", 0
        self._rows: OrderedDict[bytes, Row] = OrderedDict()
        self._turn = threading.Lock()

    def among(self, epoch: str, tags: Iterable[bytes]) -> dict[bytes, Row]:
        with self._turn:
            return {tag: self._rows[tag] for tag in tags if tag in self._rows} if epoch == self._epoch else {}

    def keep(self, epoch: str, rows: Mapping[bytes, Row | None]) -> None:
        with self._turn:
            if epoch != self._epoch:
                self._epoch, self._size, self._rows = epoch, 0, OrderedDict()
            for tag, row in rows.items():
                self._size += _size(row) - _size(self._rows.pop(tag, None))
                if row:
                    self._rows[tag] = row
            while self._size > _MOST_REMEMBERED:
                self._size -= _size(self._rows.popitem(last=False)[1])


def _size(row: Row | None) -> int:
    return len(row.sealed or b"") + 500 if row else 0


class SteadyEngine:
    """Answers the queries that no ordinary write bears on, each once. All else needs the engine that has the turn."""

    def __init__(self, steady: Steady, ask: Ask, in_turn: Engine | None) -> None:
        self._steady, self._ask, self._in_turn = steady, ask, in_turn

    def rows(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        if (known := self._steady.answers.get(name := (sql, *arguments))) is not None:
            return known
        if not _is_steady(sql):
            return self._live().rows(sql, arguments)
        if "FROM waiting WHERE" in sql and not self._steady.has_waiting:
            return []
        return keep(self._steady.answers, name, self._ask([(sql, arguments)])[0])

    def one(self, sql: str, arguments: Sequence[object] = ()) -> Any:
        return next(iter(self.rows(sql, arguments)), None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._live(), name)

    def _live(self) -> Engine:
        if self._in_turn is None:
            raise NeedsTurn
        return self._in_turn


@lru_cache(maxsize=256)
def _is_steady(sql: str) -> bool:
    return sql.lstrip().startswith("SELECT") and _STEADY.issuperset(re.findall(r"(?:FROM|JOIN) (\w+)", sql))


class Changes(list[tuple[str, list[Sequence[object]]]]):
    """Takes the statements that `Tables` would send to an engine."""

    def many(self, sql: str, arguments: Iterable[Sequence[object]]) -> None:
        self.append((sql, list(arguments)))

    def rows(self, sql: str, arguments: Sequence[object]) -> None:
        self.many(sql, [arguments])

    def send(self, engine: Engine) -> None:
        for sql, arguments in self:
            engine.many(sql, arguments)


class AttemptTables(Tables):
    """Asked for records of which some are `remembered`, it guesses that the others do not exist."""

    def __init__(self, engine: Engine, steady: Steady, ask: Ask, live: Tables, remembered: Remembered | None) -> None:
        super().__init__(engine)
        self.locks_rows = False
        self._steady, self._ask, self._live, self._remembered = steady, ask, live, remembered
        self.guessed: set[bytes] = set()
        self.is_confirmed = True  # All that it has read came from the server, at one moment.
        self.read: dict[bytes, Row | None] = {}
        self.written: dict[bytes, Row | None] = {}
        self.groups_read: dict[bytes, list[GroupRow]] = {}
        self.groups_made: dict[int, GroupRow] = {}
        self._made_by_tag: dict[bytes, list[GroupRow]] = {}
        self._made_by_parent: dict[int | None, list[GroupRow]] = {}
        self._forgotten: dict[bytes, int] = {}
        self.changes = Changes()
        self._changing = Tables(cast(Engine, self.changes))

    def read_ahead(self, records: Sequence[bytes] = (), groups: Iterable[bytes] = ()) -> None:
        """Fetch in one round trip the records and groups of these tags, and the tombstones of the groups."""
        self._guess(records)
        wanted = [tag for tag in dict.fromkeys(records) if tag not in self.read]
        names = [tag for tag in dict.fromkeys(groups) if tag not in self.groups_read]
        if not (wanted or names):
            return
        queries = [
            (f"SELECT {ROW} FROM records WHERE current = 1 AND tag IN ({{}}){' FOR UPDATE' * self.locks_rows}", wanted),
            (f"SELECT {GROUP} FROM scopes WHERE tag IN ({{}})", names),
            ("SELECT tag, position FROM tombstones WHERE tag IN ({})", names),
        ]
        self.is_confirmed = not (self.read or self.groups_read or (wanted and names) or len(wanted) > PAGE)
        answers = iter(
            self._ask([(sql.format(marks(len(page))), page) for sql, tags in queries for page in pages(tags)])
        )
        rows, group_rows, tombstones = ([row for _ in pages(tags) for row in next(answers)] for _, tags in queries)
        self.read |= dict.fromkeys(wanted) | {row.tag: row for row in map(checked_row, rows)}
        self._forgotten |= dict.fromkeys(names, 0) | dict(tombstones)
        self.groups_read |= {tag: [] for tag in names}
        for group in sorted(map(GroupRow._make, group_rows), key=lambda group: group.orphan):
            self.groups_read[group.tag].append(group)
            keep(self._steady.groups, group.tag, self.groups_read[group.tag])

    def _guess(self, tags: Sequence[bytes]) -> None:
        if self._remembered is None or not (unread := [tag for tag in tags if tag not in self.read]):
            return
        known = self._remembered.among(self._steady.epoch, tags)
        in_new_namespace = not self.read and any(group.kind == Kind.NAMESPACE for group in self.groups_made.values())
        if known or in_new_namespace or not self.guessed.isdisjoint(tags):
            self.read |= {tag: known.get(tag) for tag in unread}
            self.guessed.update(unread)
            self.is_confirmed = False

    # Records

    def current(self, tag: bytes) -> Row | None:
        return next(self.current_of([tag]), None)

    def current_of(self, tags: Sequence[bytes]) -> Iterator[Row]:
        self.read_ahead(tags)
        return (row for tag in dict.fromkeys(tags) if (row := self.written.get(tag, self.read[tag])))

    def in_use(self, tags: list[bytes]) -> set[bytes]:
        return {row.tag for row in self.current_of(tags)}

    def newest(self, group: int | None, count: int) -> Iterator[Row]:
        """Read the newest rows without noting them, so two clients' first vectors in a namespace are not compared."""
        return iter(()) if group in self.groups_made else self._live.newest(group, count)

    def insert(self, rows: Iterable[Row]) -> None:
        self._changing.insert(listed := list(rows))
        self.written |= {row.tag: row for row in listed}

    def update(self, row: Row) -> None:
        self._changing.update(row)
        self.written[row.tag] = row

    def retire(self, slot: int) -> None:
        self._changing.retire(slot)
        self.written |= {tag: None for tag, row in (self.read | self.written).items() if row and row.slot == slot}

    def add_members(self, memberships: list[tuple[int, int]]) -> None:
        self._changing.add_members(memberships)

    # Groups

    def groups(self, tag: bytes) -> list[GroupRow]:
        if tag not in self.groups_read and (known := self._steady.groups.get(tag)):
            self.groups_read[tag], self.is_confirmed = known, False
        self.read_ahead(groups=[tag])
        return [*self._made_by_tag.get(tag, ()), *self.groups_read[tag]]

    def children(self, group: int) -> list[GroupRow]:
        made = list(self._made_by_parent.get(group, ()))
        if group in self.groups_made:
            return made
        if group not in self._steady.children:
            keep(self._steady.children, group, self._live.children(group))
        return [*self._steady.children[group], *made]

    def add_group(self, group: GroupRow) -> None:
        self.groups_made[group.slot] = group
        self._made_by_tag.setdefault(group.tag, []).append(group)
        self._made_by_parent.setdefault(group.parent, []).append(group)

    def groups_stored(self) -> None:
        """Take the groups that it made for read, now that they are committed."""
        for group in self.groups_made.values():
            if group.parent is not None:
                self._steady.children.pop(group.parent, None)
            if group.tag in self.groups_read:
                self.groups_read[group.tag] = [group, *self.groups_read[group.tag]]
            keep(self._steady.groups, group.tag, self.groups_read.get(group.tag, [group]))

    def forgotten_at(self, tags: list[bytes]) -> dict[bytes, int]:
        if any(tag not in self._forgotten for tag in tags):
            return super().forgotten_at(tags)
        return {tag: self._forgotten[tag] for tag in tags if self._forgotten[tag]}
