"""The records of one scope, opened and held in memory."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from unghost.errors import DamagedRecord
from unghost.rules import messages
from unghost.rules.policy import Policy
from unghost.store import lifetimes, read
from unghost.store.crypto import Payload, Row
from unghost.store.erasure import layouts
from unghost.store.search import words
from unghost.store.search.arrays import Growing, Mask, Scores
from unghost.store.search.keywords import Keywords, Matches
from unghost.store.storage import Space, Storage
from unghost.store.vector_spaces import require_comparable, space_of

_EXPIRES, _UPDATED, _HAS_VECTOR, _CREATED, _SLOT, _NAMESPACE = _FACTS = range(6)
_GONE = -np.inf  # As its expiry, so that one comparison finds the live rows.
_TEXTS_AT_ONCE = 20_000

_BYTES_A_RECORD = 900  # Its objects and its row in the arrays.

_PIECE = 0.85  # A long text has many chances of a near piece, so each counts for less than a whole.
_BLOCK = 256  # Transposing this many at a time stays in the processor's cache.


class Document(NamedTuple):
    row: Row
    payload: Payload


class Index:
    def __init__(self, languages: Sequence[str] = ()) -> None:
        self.languages = languages
        self.documents: list[Document | None] = []
        self.rows: dict[int, int] = {}  # By slot.
        self.pending: set[int] = set()  # Slots to open before the next search.
        self.unembedded: set[int] = set()
        self.size = 0  # About the bytes that it takes, with its keywords and vectors.
        self.overtaken = False  # A record's key was gone, so it may be there under a new one.
        self._spaces: Counter[Space] = Counter()
        self._facts = Growing(np.float64, len(_FACTS))
        self._keywords = Keywords(languages)
        self._vectors = Vectors(0)

    def add(self, storage: Storage, rows: Iterable[Row]) -> None:
        added = [document for row, key in read.with_keys(storage, rows) if (document := self._open(storage, row, key))]
        self.size += sum(_size(each.payload) for each in added)
        for number, (row, payload) in enumerate(added, len(self.documents)):
            self.rows[row.slot] = number
            if space := space_of(payload):
                self._spaces[space] += 1
            elif payload.vector is None:
                self.unembedded.add(row.slot)
        self.documents += added
        facts = [_facts(storage.policy, *each) for each in added]
        self._facts.extend(np.array(facts, np.float64).reshape(-1, len(_FACTS)).T)

    def drop(self, slots: Iterable[int]) -> None:
        for slot in slots:
            row = self.rows.pop(slot)
            if space := space_of(self.document(row).payload):
                self._spaces -= {space: 1}
            self.unembedded.discard(slot)
            self.size -= _size(self.document(row).payload)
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

    def as_written(self, live: Mask) -> tuple[NDArray[np.intp], Mask]:
        """Return each namespace's live rows as they were first written, and whether each shares it with the next."""
        facts, rows = self._facts.array, np.flatnonzero(live)
        order = rows[np.lexsort(facts[[_SLOT, _CREATED, _NAMESPACE]][:, rows])]
        return order, np.diff(facts[_NAMESPACE, order]) == 0

    def keyword_matches(self, query: str, live: Mask) -> Matches:
        while waiting := self.documents[len(self._keywords) : len(self._keywords) + _TEXTS_AT_ONCE]:
            self._keywords.extend([_searchable(each.payload) if each else "" for each in waiting])
        return self._keywords.matches(query, live)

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
            self._vectors.extend([each.payload if each else None for each in waiting])
        return self._vectors.scores(vector)

    def commonness(self, among: Mask) -> Scores:
        """Return each row's mean cosine to these rows. It needs a call of `cosines` before it."""
        return self._vectors.commonness(among) if among.any() else np.zeros(len(among))

    def _compact(self) -> None:
        kept = np.array([each is not None for each in self.documents], bool)
        self._facts.keep(kept)
        for part in (self._keywords, self._vectors):
            part.keep(kept[: len(part)])
        self.documents = [each for each in self.documents if each]
        self.rows = {self.document(row).row.slot: row for row in range(len(self.documents))}

    def _open(self, storage: Storage, row: Row, key: bytes | None) -> Document | None:
        try:
            opened = read.open_row(storage, row, key)
        except DamagedRecord as error:  # It must not stop every search of its neighbours.
            logging.getLogger("unghost").warning("%s Searches leave it out.", error)
            return None
        self.overtaken |= opened is None
        if opened is None or opened.reserved:
            return None
        payload = opened.payload
        is_memory = layouts.searchable(payload.namespace, payload.key, payload.value)
        return Document(Row(*row[:-1], None), payload) if is_memory else None


def _facts(policy: Policy, row: Row, payload: Payload) -> tuple[float, ...]:
    end, namespace = lifetimes.end(policy, payload, row.expires_at), hash(payload.namespace) % (1 << 52)
    return end, payload.updated_at, bool(payload.vector), payload.created_at, row.slot, namespace


def _size(payload: Payload) -> int:
    return _BYTES_A_RECORD + 3 * len(payload.value) + 2 * (len(payload.vector or b"") + len(payload.pieces or b""))


def _searchable(payload: Payload) -> str:
    value = msgspec.json.decode(payload.value)
    if (message := layouts.message_in(payload.namespace, payload.key, value)) is not None:
        return messages.text_of(message)
    return " ".join([payload.key, *words.searchable(value)])


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """A vector of zeroes stays so, and is like nothing. Squares are summed as doubles, which cannot overflow."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), np.float32)


class Vectors:
    """Exact cosine similarity. Each vector is a column, which is the order that BLAS multiplies fastest.

    A record that was embedded in pieces is as near as the nearest of them, or as its whole.
    """

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._columns, self._pieces = Growing(np.float32, dimensions), Growing(np.float32, dimensions)
        self._owners = Growing(np.int64)  # The row of each piece.

    def __len__(self) -> int:
        return len(self._columns)

    def extend(self, payloads: Sequence[Payload | None]) -> None:
        none = bytes(4 * self.dimensions)
        fitting = [each if each and len(each.vector or b"") == len(none) else None for each in payloads]
        if long := {row: each.pieces for row, each in enumerate(fitting, len(self)) if each and each.pieces}:
            self._pieces.extend(rows_of(b"".join(long.values()), self.dimensions).T)
            self._owners.extend(np.repeat(list(long), [len(each) // len(none) for each in long.values()]))
        columns = np.empty((self.dimensions, len(fitting)), np.float32)
        for start in range(0, len(fitting), _BLOCK):
            block = b"".join([(each and each.vector) or none for each in fitting[start : start + _BLOCK]])
            columns[:, start : start + _BLOCK] = rows_of(block, self.dimensions).T
        self._columns.extend(columns)

    def erase(self, row: int) -> None:
        self._columns.array[:, row] = 0
        self._pieces.array[:, slice(*np.searchsorted(self._owners.array, (row, row + 1)))] = 0

    def keep(self, rows: Mask) -> None:
        self._columns.keep(rows)
        for part in (self._pieces, self._owners):
            part.keep(rows[self._owners.array])
        self._owners.array[:] = (np.cumsum(rows) - 1)[self._owners.array]

    def scores(self, packed: bytes) -> Scores:
        query = unit(np.frombuffer(packed, "<f4"))
        cosines = query @ self._columns.array
        if len(self._owners):
            np.maximum.at(cosines, self._owners.array, _PIECE * (query @ self._pieces.array))
        return np.asarray(cosines)

    def commonness(self, among: Mask) -> Scores:
        centre = self._columns.array @ (among / among.sum()).astype(np.float32)
        return np.asarray(centre @ self._columns.array)


def rows_of(packed: bytes, dimensions: int) -> NDArray[np.float32]:
    return unit(np.frombuffer(packed, "<f4").reshape(-1, dimensions))
