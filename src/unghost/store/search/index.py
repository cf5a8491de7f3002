"""The records at or below a namespace, opened and held in memory, and kept in step with the log of changes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from unghost.errors import DamagedRecord
from unghost.rules import messages
from unghost.rules.policy import Ages
from unghost.store import lifetimes, read
from unghost.store.crypto import Payload, Row, unpack_refs
from unghost.store.erasure import layouts
from unghost.store.search import words
from unghost.store.search.arrays import Growing, Mask, Scores
from unghost.store.search.keywords import Keywords
from unghost.store.sql.tables import Change
from unghost.store.storage import Space, Storage
from unghost.store.vector_spaces import require_comparable, space_of

_EXPIRES, _UPDATED, _HAS_VECTOR = range(3)
_GONE = -np.inf  # As its expiry, so that one comparison finds the live rows.
_TEXTS_AT_ONCE = 20_000

_ROOT = -1
_MOST_INDEXES = 1000
_MOST_RECORDS = 500_000  # In all but the index that is being asked.

_BLOCK = 256  # Transposing this many at a time stays in the processor's cache.


class Document(NamedTuple):
    row: Row
    payload: Payload


class Index:
    def __init__(self) -> None:
        self.documents: list[Document | None] = []
        self.rows: dict[int, int] = {}  # By slot.
        self.pending: set[int] = set()  # Slots to open before the next search.
        self.unembedded: set[int] = set()
        self._spaces: Counter[Space] = Counter()
        self._facts = Growing(np.float64, 3)
        self._keywords = Keywords()
        self._vectors = Vectors(0)

    def add(self, storage: Storage, rows: Iterable[Row]) -> None:
        added = [document for row, key in read.with_keys(storage, rows) if (document := _open(storage, row, key))]
        for number, (row, payload) in enumerate(added, len(self.documents)):
            self.rows[row.slot] = number
            if space := space_of(payload):
                self._spaces[space] += 1
            elif payload.vector is None:
                self.unembedded.add(row.slot)
        self.documents += added
        policy = storage.policy
        facts = [(lifetimes.end(policy, p, r.expires_at), p.updated_at, bool(p.vector)) for r, p in added]
        self._facts.extend(np.array(facts, np.float64).reshape(-1, 3).T)

    def drop(self, slots: Iterable[int]) -> None:
        for slot in slots:
            row = self.rows.pop(slot)
            if space := space_of(self.document(row).payload):
                self._spaces -= {space: 1}
            self.unembedded.discard(slot)
            self.documents[row] = None
            self._facts.array[_EXPIRES, row] = _GONE
            for part in (self._keywords, self._vectors):
                if row < len(part):
                    part.erase(row)
        if 2 * len(self.rows) < len(self.documents):
            self._compact()

    def document(self, row: int) -> Document:
        found = self.documents[row]
        assert found is not None
        return found

    def live(self, now: float) -> Mask:
        return np.asarray(self._facts.array[_EXPIRES] > now)

    def embedded(self) -> Mask:
        return np.asarray(self._facts.array[_HAS_VECTOR] > 0)

    def recency(self) -> Scores:
        return np.asarray(self._facts.array[_UPDATED])

    def keyword_scores(self, query: str, live: Mask) -> Scores:
        while waiting := self.documents[len(self._keywords) : len(self._keywords) + _TEXTS_AT_ONCE]:
            self._keywords.extend([_searchable(each.payload) if each else "" for each in waiting])
        return self._keywords.scores(query, live)

    def require_space(self, space: Space) -> None:
        for stored in self._spaces:
            require_comparable(space, stored)

    def cosines(self, vector: bytes, model: bytes | None) -> Scores:
        space = Space(len(vector) // 4, model)
        self.require_space(space)
        if not self._spaces:
            return np.zeros(len(self.documents))
        if self._vectors.dimensions != space.dimensions:
            self._vectors = Vectors(space.dimensions)
        if waiting := self.documents[len(self._vectors) :]:
            self._vectors.extend([each.payload.vector if each else None for each in waiting])
        return self._vectors.scores(vector)

    def _compact(self) -> None:
        kept = np.array([each is not None for each in self.documents], bool)
        self._facts.keep(kept)
        for part in (self._keywords, self._vectors):
            part.keep(kept[: len(part)])
        self.documents = [each for each in self.documents if each]
        self.rows = {self.document(row).row.slot: row for row in range(len(self.documents))}


def _open(storage: Storage, row: Row, key: bytes | None) -> Document | None:
    try:
        opened = read.open_row(storage, row, key)
    except DamagedRecord as error:  # It must not stop every search of its neighbours.
        logging.getLogger("unghost").warning("%s Searches leave it out.", error)
        return None
    if opened is None or opened.reserved:
        return None
    payload = opened.payload
    is_memory = layouts.searchable(payload.namespace, payload.key, payload.value)
    return Document(Row(*row[:-1], None), payload) if is_memory else None


def _searchable(payload: Payload) -> str:
    value = msgspec.json.decode(payload.value)
    if (message := layouts.message_in(payload.namespace, payload.key, value)) is not None:
        return messages.text_of(message)
    return " ".join([payload.key, *words.texts(value, fields=True)])


class Indexes:
    def __init__(self) -> None:
        self._by_group: dict[int, Index] = {}  # By their namespace's slot, the least recently used first.
        self._seen = Change(0, 0)
        self._storage: Storage | None = None
        self._ages: Ages = frozenset()

    def of(self, storage: Storage, group: int | None) -> Index:
        """The index of a namespace as the data is now. Call it inside a snapshot."""
        self.follow(storage)
        name = _ROOT if group is None else group
        # Out of the table while it loads, so that a failure leaves no half of one behind.
        index = self._by_group.pop(name, None)
        if index is None:
            self._make_room()
            index = Index()
            index.add(storage, storage.tables.all_current(group))
        elif index.pending:
            index.add(storage, storage.tables.current_in(sorted(index.pending)))
            index.pending.clear()
        self._by_group[name] = index
        return index

    def follow(self, storage: Storage) -> None:
        """Drop what changed from every index, and note where it must be read again."""
        if storage.policy.ages != self._ages:  # An index holds each record's end, which these decide.
            self._by_group, self._ages = {}, storage.policy.ages
        latest = storage.tables.last_change()
        if latest == self._seen and storage is self._storage:
            return
        # Other files may have come with another keyring, which opens other rows.
        changed = storage.tables.changed_since(self._seen) if self._by_group and storage is self._storage else None
        indexes, self._by_group = self._by_group, {}
        if changed is not None:
            _apply(indexes, dict(changed))
            self._by_group = indexes
        self._seen, self._storage = latest, storage

    def _make_room(self) -> None:
        held = sum(len(index.documents) for index in self._by_group.values())
        while held > _MOST_RECORDS or len(self._by_group) >= _MOST_INDEXES:
            held -= len(self._by_group.pop(next(iter(self._by_group))).documents)


def _apply(indexes: dict[int, Index], changed: dict[int, bytes | None]) -> None:
    arrived: dict[int, set[int]] = defaultdict(set)
    gone = set()
    for slot, packed in changed.items():
        if packed is None:
            gone.add(slot)
            continue
        for group in (_ROOT, *(ref.slot for ref in unpack_refs(packed))):
            arrived[group].add(slot)
    for group, index in indexes.items():
        if stale := index.rows.keys() & changed.keys():
            index.drop(stale)
        if index.pending:
            index.pending -= index.pending & gone
        index.pending |= arrived.get(group, set())


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """A vector of zeroes stays so, and is like nothing. Squares are summed as doubles, which cannot overflow."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), np.float32)


class Vectors:
    """Exact cosine similarity. Each vector is a column, which is the order that BLAS multiplies fastest."""

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._columns = Growing(np.float32, dimensions)

    def __len__(self) -> int:
        return len(self._columns)

    def extend(self, packed: Sequence[bytes | None]) -> None:
        none = bytes(4 * self.dimensions)
        columns = np.empty((self.dimensions, len(packed)), np.float32)
        for start in range(0, len(packed), _BLOCK):
            block = [each if each and len(each) == len(none) else none for each in packed[start : start + _BLOCK]]
            columns[:, start : start + _BLOCK] = unit(np.frombuffer(b"".join(block), "<f4").reshape(len(block), -1)).T
        self._columns.extend(columns)

    def erase(self, row: int) -> None:
        self._columns.array[:, row] = 0

    def keep(self, rows: Mask) -> None:
        self._columns.keep(rows)

    def scores(self, packed: bytes) -> Scores:
        return unit(np.frombuffer(packed, "<f4")) @ self._columns.array
