"""The records at or below one namespace, opened and held in memory.

Rows are only appended. A record that changes or goes leaves an erased row, until half of them are
erased. Keywords and vectors catch up with the rows when a search first needs them.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from unghost.errors import DamagedRecord
from unghost.store import lifetimes, read
from unghost.store.cache import Space
from unghost.store.crypto import Payload, Row
from unghost.store.search import words
from unghost.store.search.arrays import Growing, Mask, Scores
from unghost.store.search.keywords import Keywords
from unghost.store.search.vectors import Vectors
from unghost.store.storage import Sides
from unghost.store.vector_spaces import require_comparable, space_of

_EXPIRES, _UPDATED, _HAS_VECTOR = range(3)
_GONE = -np.inf  # As its expiry, so that one comparison finds the live rows.
_TEXTS_AT_ONCE = 20_000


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

    def add(self, sides: Sides, rows: Iterable[Row]) -> None:
        added = [document for row, key in read.with_keys(sides, rows) if (document := _open(sides, row, key))]
        for number, (row, payload) in enumerate(added, len(self.documents)):
            self.rows[row.slot] = number
            if space := space_of(payload):
                self._spaces[space] += 1
            elif payload.vector is None:
                self.unembedded.add(row.slot)
        self.documents += added
        policy = sides.policy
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


def _open(sides: Sides, row: Row, key: bytes | None) -> Document | None:
    try:
        opened = read.open_row(sides, row, key)
    except DamagedRecord as error:  # It must not stop every search of its neighbours.
        logging.getLogger("unghost").warning("%s Searches leave it out.", error)
        return None
    return Document(Row(*row[:-1], None), opened.payload) if opened and not opened.reserved else None


def _searchable(payload: Payload) -> str:
    return " ".join([payload.key, *words.texts(msgspec.json.decode(payload.value), fields=True)])
