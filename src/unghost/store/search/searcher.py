"""One search: bring the index up to date, score, filter, and check each hit's keys."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import compress, count, islice
from numbers import Integral, Real
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from unghost.errors import InvalidInput
from unghost.store import read, vector_spaces
from unghost.store.crypto import Payload
from unghost.store.home import Home
from unghost.store.records import Record
from unghost.store.search import keywords, pieces, ranking
from unghost.store.search.arrays import Mask, Scores
from unghost.store.search.embedder import BATCH, Embedder, Embedding
from unghost.store.search.index import Document, Index, rows_of
from unghost.store.search.indexes import Indexes, scope_of
from unghost.store.search.queries import Query
from unghost.store.storage import Space, Storage

_T = TypeVar("_T")
_TRIES = 3
_ROUNDING = 1e-5  # A vector's cosine with itself can fall short of 1 by less than this.
_RERANKED = 30  # The fewest hits that a reranker is given.
_WITH_A_PASSAGE = 50  # So many of the best hits.


class _Overtaken(Exception):
    """At each try a hit lost its key. A redaction may have kept it under a new one, so the search takes the lock."""


class Searcher:
    def __init__(self, home: Home, languages: tuple[str, ...] = ()) -> None:
        self._home = home
        self._indexes = Indexes(home.files, languages)
        self._refused: set[tuple[bytes, int]] = set()  # The ids and versions that the embedder did not take.

    def search(self, query: Query, embedder: Embedder | None) -> list[Record]:
        if embedder and query.text and query.vector is None:
            query = query._replace(vector=embedder.query(query.text), model=embedder.model)
        if query.min_similarity is not None and query.vector is None and not (embedder and query.text == ""):
            raise InvalidInput("'min_similarity' needs a vector, or a query and an embedder.")
        if embedder and query.vector:
            self._embed_the_rest(query, embedder, len(query.vector) // 4)
        if query.rerank is None or not query.limit:
            wide = query
        else:
            wide = query._replace(limit=max(_RERANKED, 3 * query.limit))
        hits = self._with_index(wide, lambda storage, index: _hits(storage, index, wide))
        if query.rerank is None or not hits:
            return hits
        ordered = _reordered(hits, query.rerank(query.text or "", list(hits)))
        return self._home.read(lambda storage: list(islice(_unchanged(storage, ordered), query.limit)))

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

        with suppress(_Overtaken):
            found = self._home.read(lambda storage: self._in_turn(storage, query, work, insist=False))
            return self._home.read_aside(after_loading) if found is None else found
        with self._home.exclusive() as storage:
            return self._in_turn(storage, query, work, insist=True, is_locked=True) or []

    def _in_turn(
        self,
        storage: Storage,
        query: Query,
        work: Callable[[Storage, Index], list[_T]],
        *,
        insist: bool,
        is_locked: bool = False,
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
                if is_locked or not overtaken or storage.tables.last_change() == indexes.seen:
                    return found
        raise _Overtaken

    def _embed_the_rest(self, query: Query, embedder: Embedder, dimensions: int) -> None:
        """Records that came without a vector get one now, and keep it. The embedder runs outside the lock."""
        model = embedder.model

        def lacking(storage: Storage, index: Index) -> list[Document]:
            index.require_space(Space(dimensions, model))
            rows = [index.rows[slot] for slot in sorted(index.unembedded)]
            return [index.document(row) for row in compress(rows, index.live(storage.clock())[rows])] if rows else []

        waiting = [each for each in self._with_index(query, lacking) if _version(each) not in self._refused]
        for start in range(0, len(waiting), BATCH):
            # Asked again for each batch, or a record that was forgotten meanwhile would still go to the embedder.
            batch = self._home.read(_still_current(waiting[start : start + BATCH]))
            made = embedder.embeddings([pieces.text_of(each.payload.key, each.payload.value) for each in batch])
            with self._home.exclusive() as storage, storage.transaction():
                for document, embedding in zip(batch, made, strict=True):
                    if embedding:
                        _seal_vector(storage, document, embedding, model)
                    else:
                        self._refused.add(_version(document))


def _version(document: Document) -> tuple[bytes, int]:
    return document.row.id, document.row.version


def _still_current(documents: list[Document]) -> Callable[[Storage], list[Document]]:
    return lambda storage: [document for document in documents if _reopened(storage, document)]


def _reopened(storage: Storage, document: Document) -> read.Opened | None:
    opened = read.live(storage, next(storage.tables.current_in([document.row.slot]), None), storage.clock())
    return opened if opened and opened.payload == document.payload else None


def _seal_vector(storage: Storage, document: Document, made: Embedding, model: bytes) -> None:
    if opened := _reopened(storage, document):
        vector_spaces.admit_space(storage, opened.payload.namespace, Space(len(made.vector) // 4, model))
        payload = replace(opened.payload, vector=made.vector, pieces=made.pieces, model=model)
        storage.tables.update(opened.row.resealed(opened.keys, payload))


def _hits(storage: Storage, index: Index, query: Query) -> list[Record]:
    scores, among = _score(index, query, index.live(storage.clock()))
    ranked, places = query.text is not None or query.vector is not None, count()

    def passing() -> Iterator[Record]:
        for row in ranking.best_first(scores, among, query.limit):
            document = index.document(row)
            if not _wanted(document, query):
                continue
            if read.has_keys(storage, document.row):
                hit = read.to_record(*document, float(scores[row]) if ranked else None)
                is_long = len(document.payload.value) > pieces.SHORT and ranked and next(places) < _WITH_A_PASSAGE
                yield dataclasses.replace(hit, passage=_passage(document.payload, index, query)) if is_long else hit
            else:
                index.overtaken = True

    return list(islice(passing(), query.limit))


def _score(index: Index, query: Query, live: Mask) -> tuple[Scores, Mask]:
    """Return each row's score, and whether it is a hit."""
    if query.vector is None and query.text is None:
        return index.recency(), live
    words = None if query.text is None else index.keyword_matches(query.text, live)
    if query.vector is None:
        assert words is not None
        scores = _with_neighbours(index, query, words.scores, live)
        return scores, scores > 0
    cosines, embedded = index.cosines(query.vector, query.model), index.embedded() & live
    near = embedded if query.min_similarity is None else embedded & (cosines >= query.min_similarity - _ROUNDING)
    if query.neighbours:
        cosines = ranking.without_small_talk(cosines, index.commonness(embedded), embedded)
    if words is None:
        return _with_neighbours(index, query, cosines, embedded), near
    scores = _with_neighbours(index, query, ranking.fuse(words, cosines, embedded), live)
    return scores, near | (~embedded & (words.scores > 0))


def _with_neighbours(index: Index, query: Query, scores: Scores, among: Mask) -> Scores:
    return ranking.with_neighbours(scores, *index.as_written(among)) if query.neighbours else scores


def _passage(payload: Payload, index: Index, query: Query) -> str | None:
    """Return the piece of a long text that matches best, ranked as records are."""
    if not (parts := pieces.of(pieces.text_of(payload.key, payload.value))):
        return None
    cosines, embedded = np.zeros(len(parts)), np.zeros(len(parts), bool)
    if query.vector and payload.pieces:
        own = rows_of(payload.pieces, len(query.vector) // 4) @ rows_of(query.vector, len(query.vector) // 4)[0]
        if len(own) == min(len(parts), pieces.MOST):  # An integration may have embedded some fields only.
            cosines[: len(own)], embedded[: len(own)] = own, True
    words = keywords.matches(query.text or "", parts if query.text else [""] * len(parts), index.languages)
    return parts[int(np.argmax(ranking.fuse(words, cosines, embedded)))]


def _reordered(hits: list[Record], answer: object) -> list[Record]:
    """Take a reranker's answer: a score for each hit, or those that it keeps, in its order."""
    given: list[Any] = list(answer) if isinstance(answer, Iterable) and not isinstance(answer, Mapping) else [None]
    if len(given) > 2 and all(isinstance(each, Integral) for each in given) and sorted(given) == [*range(len(hits))]:
        raise InvalidInput("'rerank' seems to return positions. Return the hits at those, or scores as floats.")
    if len(given) == len(hits) and all(isinstance(each, Real) and each == each for each in given):
        scored = (dataclasses.replace(hit, score=float(score)) for hit, score in zip(hits, given, strict=True))
        return sorted(scored, key=lambda hit: -(hit.score or 0.0))
    refs = {hit.ref for hit in hits}
    if all(isinstance(each, Record) and each.ref in refs for each in given):
        return list({each.ref: each for each in given}.values())
    raise InvalidInput("'rerank' must return a number for each hit, or some of the hits in its own order.")


def _unchanged(storage: Storage, hits: list[Record]) -> Iterator[Record]:
    """Leave out what was forgotten or rewritten while a reranker was at work."""
    for hit in hits:
        found = read.find(storage, hit.key, hit.namespace)
        if found and (found.row.id.hex(), found.row.version) == (hit.ref.id, hit.ref.version):
            yield hit


def _wanted(document: Document, query: Query) -> bool:
    if query.subject is not None and query.subject not in document.payload.subjects:
        return False
    return query.test is None or query.test(msgspec.json.decode(document.payload.value))
