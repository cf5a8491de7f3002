"""One search: bring the index up to date, score, filter, and check each hit's keys."""

from collections.abc import Callable, Iterator
from itertools import compress, islice

import msgspec
import numpy as np
from msgspec.structs import replace

from unghost.keyring.slots import Kind
from unghost.store import groups, read, vector_spaces
from unghost.store.home import Home
from unghost.store.names import Namespace
from unghost.store.records import Record
from unghost.store.search.arrays import Mask, Scores
from unghost.store.search.embedder import BATCH, Embedder, text_of
from unghost.store.search.index import Document, Index, Indexes
from unghost.store.search.queries import Query
from unghost.store.storage import Sides, Space


class Searcher:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._indexes = Indexes()  # Touched only inside the home's calls, which keep threads apart.

    def search(self, query: Query, embedder: Embedder | None) -> list[Record]:
        if embedder and query.text and query.vector is None:
            query = query._replace(vector=embedder.vectors([query.text])[0], model=embedder.model)
        if embedder and query.vector:
            self._embed_the_rest(query.namespace, embedder, len(query.vector) // 4)
        return self._home.read(lambda sides: _hits(sides, self._index(sides, query.namespace), query))

    def drop_forgotten(self, sides: Sides) -> None:
        with sides.snapshot():
            self._indexes.follow(sides)

    def _index(self, sides: Sides, namespace: Namespace) -> Index:
        with sides.snapshot():
            path = groups.find(sides, Kind.NAMESPACE, namespace)
            if len(path) == len(namespace):
                return self._indexes.of(sides, path[-1].row.slot if path else None)
            self._indexes.follow(sides)
            return Index()

    def _embed_the_rest(self, namespace: Namespace, embedder: Embedder, dimensions: int) -> None:
        """Records that came without a vector get one now, and keep it. The embedder runs outside the lock."""
        model = embedder.model

        def lacking(sides: Sides) -> list[Document]:
            index = self._index(sides, namespace)
            index.require_space(Space(dimensions, model))
            rows = [index.rows[slot] for slot in sorted(index.unembedded)]
            return [index.document(row) for row in compress(rows, index.live(sides.clock())[rows])] if rows else []

        waiting = self._home.read(lacking)
        for start in range(0, len(waiting), BATCH):
            # Asked again for each batch, or a record that was forgotten meanwhile would still go to the embedder.
            batch = self._home.read(_still_current(waiting[start : start + BATCH]))
            vectors = embedder.vectors([text_of(each.payload.key, each.payload.value) for each in batch])
            with self._home.exclusive() as sides, sides.transaction():
                for document, vector in zip(batch, vectors, strict=True):
                    _seal_vector(sides, document, vector, model)


def _still_current(documents: list[Document]) -> Callable[[Sides], list[Document]]:
    return lambda sides: [document for document in documents if _reopened(sides, document)]


def _reopened(sides: Sides, document: Document) -> read.Opened | None:
    opened = read.live(sides, next(sides.tables.current_in([document.row.slot]), None), sides.clock())
    return opened if opened and opened.payload == document.payload else None


def _seal_vector(sides: Sides, document: Document, vector: bytes, model: bytes) -> None:
    if opened := _reopened(sides, document):
        vector_spaces.admit_space(sides, opened.payload.namespace, Space(len(vector) // 4, model))
        sides.tables.update(opened.row.resealed(opened.keys, replace(opened.payload, vector=vector, model=model)))


def _hits(sides: Sides, index: Index, query: Query) -> list[Record]:
    scores, among = _score(index, query, index.live(sides.clock()))
    ranked = query.text is not None or query.vector is not None

    def passing() -> Iterator[Record]:
        for row in best_first(scores, among, query.limit):
            document = index.document(row)
            if _wanted(document, query) and read.has_keys(sides, document.row):
                yield read.to_record(*document, float(scores[row]) if ranked else None)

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
