"""A process's indexes, kept in step with the log of changes.

Threads take turns on them, each with its own connection. A large load is done outside that turn.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakValueDictionary

from unghost.keyring.slots import Kind
from unghost.rules.names import Namespace
from unghost.store import groups
from unghost.store.crypto import Row, unpack_refs
from unghost.store.search.index import Index
from unghost.store.sql.tables import Change
from unghost.store.storage import Storage

_MOST_INDEXES = 1000
_MOST_BYTES = 512 << 20  # In all but the index that is being asked.
_FEW = 500  # So many records load in a few milliseconds.

_ROOT = -1


class Scope(NamedTuple):
    """The records at or below a namespace, or only those of a subject there. Each is named by its slots."""

    namespace: int
    subject: frozenset[int] | None

    def rows(self, storage: Storage) -> Iterator[Row]:
        if self.subject is None:
            return storage.tables.all_current(None if self.namespace == _ROOT else self.namespace)
        rows = {row.slot: row for group in self.subject for row in storage.tables.all_current(group)}
        return (row for _, row in sorted(rows.items()) if self.namespace in _groups_of(row.groups))

    def is_large(self, storage: Storage) -> bool:
        within = [None if self.namespace == _ROOT else self.namespace] if self.subject is None else self.subject
        return any(storage.tables.has_more_than(_FEW, group) for group in within)


def scope_of(storage: Storage, namespace: Namespace, subject: str | None) -> Scope | None:
    path = groups.find(storage, Kind.NAMESPACE, namespace)
    slots = None if subject is None else frozenset(groups.slots_of(storage, Kind.SUBJECT, (subject,)))
    if len(path) < len(namespace) or slots == frozenset():
        return None
    return Scope(path[-1].row.slot if path else _ROOT, slots)


class Indexes:
    """`files` says which files a connection has. Others may have come with a keyring that opens other rows."""

    def __init__(self, files: Callable[[Storage], object], languages: tuple[str, ...] = ()) -> None:
        self._languages = languages
        self._by_scope: dict[Scope, Index] = {}  # The least recently used first.
        self._files, self._basis = files, object()
        self.seen = Change()
        self.turn = threading.Lock()  # All calls but `load` need it, and a snapshot that began after it was taken.
        self._loading: WeakValueDictionary[Scope, threading.Lock] = WeakValueDictionary()

    def is_ready(self, storage: Storage, scope: Scope) -> bool:
        """Whether `of` would be quick."""
        index = self._by_scope.get(scope)
        return len(index.pending) <= _FEW if index else not scope.is_large(storage)

    def of(self, storage: Storage, scope: Scope) -> Index:
        # Out of the table while it loads, so that a failure leaves no half of one behind.
        index = self._by_scope.pop(scope, None)
        if index is None:
            self._make_room()
        index = self._by_scope[scope] = _filled(storage, scope, index, self._languages)
        return index

    def load(self, storage: Storage, scope: Scope, prepare: Callable[[Index], object]) -> None:
        """Fill an index while the others are searched. Whoever needs the same one waits for it."""
        with self.turn:
            loading = self._loading.setdefault(scope, threading.Lock())
        with loading:
            with self.turn, storage.snapshot():
                self.follow(storage)
                if self.is_ready(storage, scope):
                    return
                index, seen, basis = self._by_scope.pop(scope, None), self.seen, self._basis
                self._make_room()
            with storage.snapshot():
                index = _filled(storage, scope, index, self._languages)
            prepare(index)
            with self.turn, storage.snapshot():
                self.follow(storage)
                if basis == self._basis and (changed := storage.tables.changed_since(seen)) is not None:
                    _apply({scope: index}, dict(changed))
                    self._by_scope[scope] = index

    def follow(self, storage: Storage) -> None:
        """Drop what changed from every index, and note where it must be read again."""
        # An index holds each record's end, which the policy's ages decide.
        latest, basis = storage.tables.last_change(), (self._files(storage), storage.policy.ages)
        if (latest, basis) == (self.seen, self._basis):
            return
        changed = storage.tables.changed_since(self.seen) if self._by_scope and basis == self._basis else None
        indexes, self._by_scope = self._by_scope, {}
        if changed is not None:
            _apply(indexes, dict(changed))
            self._by_scope = indexes
        self.seen, self._basis = latest, basis

    def _make_room(self) -> None:
        held = sum(index.size for index in self._by_scope.values())
        while held > _MOST_BYTES or len(self._by_scope) >= _MOST_INDEXES:
            held -= self._by_scope.pop(next(iter(self._by_scope))).size


def _filled(storage: Storage, scope: Scope, index: Index | None, languages: tuple[str, ...]) -> Index:
    if index is None:
        index = Index(languages)
        index.add(storage, scope.rows(storage))
    elif index.pending:
        index.add(storage, storage.tables.current_in(sorted(index.pending)))
        index.pending.clear()
    return index


def _groups_of(packed: bytes) -> list[int]:
    return [_ROOT, *(ref.slot for ref in unpack_refs(packed))]


def _apply(indexes: dict[Scope, Index], changed: dict[int, bytes | None]) -> None:
    arrived: dict[int, set[int]] = defaultdict(set)
    gone = set()
    for slot, packed in changed.items():
        if packed is None:
            gone.add(slot)
            continue
        for group in _groups_of(packed):
            arrived[group].add(slot)
    for scope, index in indexes.items():
        if stale := index.rows.keys() & changed.keys():
            index.drop(stale)
        if index.pending:
            index.pending -= index.pending & gone
        if new := arrived.get(scope.namespace):
            index.pending |= new if scope.subject is None else {s for g in scope.subject for s in arrived[g] & new}
