"""One search: bring the index up to date, score, filter, and check each hit's keys."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress, islice
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from unghost.errors import InvalidInput
from unghost.store import read, vector_spaces
from unghost.store.home import Home
from unghost.store.records import Record
from unghost.store.search.arrays import Mask, Scores
from unghost.store.search.embedder import BATCH, Embedder, text_of
from unghost.store.search.index import Document, Index
from unghost.store.search.indexes import Indexes, scope_of
from unghost.store.search.queries import Query
from unghost.store.storage import Space, Storage

_T = TypeVar("_T")
_TRIES = 3


class Searcher:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._indexes = Indexes(home.files)

    def search(self, query: Query, embedder: Embedder | None) -> list[Record]:
        if embedder and query.text and query.vector is None:
            query = query._replace(vector=embedder.vectors([query.text])[0], model=embedder.model)
        if embedder and query.vector:
            self._embed_the_rest(query, embedder, len(query.vector) // 4)
        return self._with_index(query, lambda storage, index: _hits(storage, index, query))

    def drop_forgotten(self, storage: Storage) -> None:
        with self._indexes.turn, storage.snapshot():
            self._indexes.follow(storage)

    def _with_index(self, query: Query, work: Callable[[Storage, Index], list[_T]]) -> list[_T]:
        """Run a function on the query's index as the data is now. A long load holds up no other call."""

        def prepare(index: Index) -> None:
            with suppress(InvalidInput):  # The search itself reports it, and the index is kept.
                _score(index, query, index.live(self._home.clock()))

        def after_loading(storage: Storage) -> list[_T]:
            if scope := scope_of(storage, query.namespace, query.subject):
                self._indexes.load(storage, scope, prepare)
            return self._in_turn(storage, query, work, insist=True) or []

        found = self._home.read(lambda storage: self._in_turn(storage, query, work, insist=False))
        return self._home.read_aside(after_loading) if found is None else found

    def _in_turn(
        self, storage: Storage, query: Query, work: Callable[[Storage, Index], list[_T]], *, insist: bool
    ) -> list[_T] | None:
        indexes = self._indexes
        with indexes.turn:
            for _ in range(_TRIES):
                with storage.snapshot():
                    indexes.follow(storage)
                    if (scope := scope_of(storage, query.namespace, query.subject)) is None:
                        return []
                    if not (insist or indexes.is_ready(storage, scope)):
                        return None
                    index = indexes.of(storage, scope)
                found, overtaken, index.overtaken = work(storage, index), index.overtaken, False
                if not overtaken or storage.tables.last_change() == indexes.seen:
                    break
            return found

    def _embed_the_rest(self, query: Query, embedder: Embedder, dimensions: int) -> None:
        """Records that came without a vector get one now, and keep it. The embedder runs outside the lock."""
        model = embedder.model

        def lacking(storage: Storage, index: Index) -> list[Document]:
            index.require_space(Space(dimensions, model))
            rows = [index.rows[slot] for slot in sorted(index.unembedded)]
            return [index.document(row) for row in compress(rows, index.live(storage.clock())[rows])] if rows else []

        waiting = self._with_index(query, lacking)
        for start in range(0, len(waiting), BATCH):
            # Asked again for each batch, or a record that was forgotten meanwhile would still go to the embedder.
            batch = self._home.read(_still_current(waiting[start : start + BATCH]))
            vectors = embedder.vectors([text_of(each.payload.key, each.payload.value) for each in batch])
            with self._home.exclusive() as storage, storage.transaction():
                for document, vector in zip(batch, vectors, strict=True):
                    _seal_vector(storage, document, vector, model)


def _still_current(documents: list[Document]) -> Callable[[Storage], list[Document]]:
    return lambda storage: [document for document in documents if _reopened(storage, document)]


def _reopened(storage: Storage, document: Document) -> read.Opened | None:
    opened = read.live(storage, next(storage.tables.current_in([document.row.slot]), None), storage.clock())
    return opened if opened and opened.payload == document.payload else None


def _seal_vector(storage: Storage, document: Document, vector: bytes, model: bytes) -> None:
    if opened := _reopened(storage, document):
        vector_spaces.admit_space(storage, opened.payload.namespace, Space(len(vector) // 4, model))
        storage.tables.update(opened.row.resealed(opened.keys, replace(opened.payload, vector=vector, model=model)))


def _hits(storage: Storage, index: Index, query: Query) -> list[Record]:
    scores, among = _score(index, query, index.live(storage.clock()))
    ranked = query.text is not None or query.vector is not None

    def passing() -> Iterator[Record]:
        for row in best_first(scores, among, query.limit):
            document = index.document(row)
            if not _wanted(document, query):
                continue
            if read.has_keys(storage, document.row):
                yield read.to_record(*document, float(scores[row]) if ranked else None)
            else:
                index.overtaken = True

    return list(islice(passing(), query.limit))


def _score(index: Index, query: Query, live: Mask) -> tuple[Scores, Mask]:
    if query.vector is None:
        if query.text is None:
            return index.recency(), live
        keywords = index.keyword_scores(query.text, live)
        return keywords, keywords > 0
    cosines, embedded = index.cosines(query.vector, query.model), index.embedded() & live
    if query.text is None:
        return cosines, embedded
    keywords = index.keyword_scores(query.text, live)
    return fuse(keywords, cosines, live, embedded), embedded | (keywords > 0)


def _wanted(document: Document, query: Query) -> bool:
    if query.subject is not None and query.subject not in document.payload.subjects:
        return False
    return query.test is None or query.test(msgspec.json.decode(document.payload.value))


def fuse(keywords: Scores, cosines: Scores, live: Mask, embedded: Mask) -> Scores:
    """The sum of standardised scores. A record without a vector counts as average in meaning."""
    return _standardised(keywords, live) + _standardised(cosines, embedded)


def best_first(scores: Scores, among: Mask, expected: int | None) -> Iterator[int]:
    """Rows by falling score, the later one first in a tie. Only as many are sorted as the caller takes."""
    rows = np.flatnonzero(among)
    while len(rows):
        own = scores[rows]
        floor = np.partition(own, -expected)[-expected] if expected and expected < len(rows) else -np.inf
        top = rows[own >= floor]
        yield from top[np.argsort(scores[top], kind="stable")[::-1]].tolist()
        rows, expected = rows[own < floor], 16 * (expected or 0)


def _standardised(scores: Scores, among: Mask) -> Scores:
    own = scores[among].astype(np.float64)
    spread = own.std() if len(own) else 0.0
    # Equal vectors differ in their last bits, and that must not be blown up into a ranking.
    return np.where(among, (scores - own.mean()) / spread, 0.0) if spread > 1e-6 else np.zeros(len(scores))
