"""A process's indexes, kept in step with the database's log of changes."""

from collections import defaultdict

from unghost.rules.policy import Ages
from unghost.store.crypto import unpack_refs
from unghost.store.search.index import Index
from unghost.store.sql.tables import Change
from unghost.store.storage import Sides

_ROOT = -1
_MOST_INDEXES = 1000
_MOST_RECORDS = 500_000  # In all but the index that is being asked.


class Indexes:
    def __init__(self) -> None:
        self._by_scope: dict[int, Index] = {}  # By their namespace's slot, the least recently used first.
        self._seen = Change(0, 0)
        self._sides: Sides | None = None
        self._ages: Ages = frozenset()

    def of(self, sides: Sides, scope: int | None) -> Index:
        """The index of a namespace as the data is now. Call it inside a snapshot."""
        self.follow(sides)
        name = _ROOT if scope is None else scope
        # Out of the table while it loads, so that a failure leaves no half of one behind.
        index = self._by_scope.pop(name, None)
        if index is None:
            self._make_room()
            index = Index()
            index.add(sides, sides.tables.all_current(scope))
        elif index.pending:
            index.add(sides, sides.tables.current_in(sorted(index.pending)))
            index.pending.clear()
        self._by_scope[name] = index
        return index

    def follow(self, sides: Sides) -> None:
        """Drop what changed from every index, and note where it must be read again."""
        if sides.policy.ages != self._ages:  # An index holds each record's end, which these decide.
            self._by_scope, self._ages = {}, sides.policy.ages
        latest = sides.tables.last_change()
        if latest == self._seen and sides is self._sides:
            return
        # Other files may have come with another keyring, which opens other rows.
        changed = sides.tables.changed_since(self._seen) if self._by_scope and sides is self._sides else None
        indexes, self._by_scope = self._by_scope, {}
        if changed is not None:
            _apply(indexes, dict(changed))
            self._by_scope = indexes
        self._seen, self._sides = latest, sides

    def _make_room(self) -> None:
        held = sum(len(index.documents) for index in self._by_scope.values())
        while held > _MOST_RECORDS or len(self._by_scope) >= _MOST_INDEXES:
            held -= len(self._by_scope.pop(next(iter(self._by_scope))).documents)


def _apply(indexes: dict[int, Index], changed: dict[int, bytes | None]) -> None:
    arrived: dict[int, set[int]] = defaultdict(set)
    gone = set()
    for slot, packed in changed.items():
        if packed is None:
            gone.add(slot)
            continue
        for scope in (_ROOT, *(ref.slot for ref in unpack_refs(packed))):
            arrived[scope].add(slot)
    for scope, index in indexes.items():
        if stale := index.rows.keys() & changed.keys():
            index.drop(stale)
        if index.pending:
            index.pending -= index.pending & gone
        index.pending |= arrived.get(scope, set())
