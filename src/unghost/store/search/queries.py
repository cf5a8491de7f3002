"""A search's arguments, checked."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

from unghost.errors import InvalidInput
from unghost.rules import names
from unghost.rules.filters import Test, compile_filter
from unghost.store.drafts import encode_vector
from unghost.store.records import Record

MAX_QUERY = 100_000


Rerank = Callable[[str, list[Record]], Iterable[Any]]


class Query(NamedTuple):
    text: str | None
    vector: bytes | None
    namespace: names.Namespace
    subject: str | None
    test: Test | None
    limit: int | None
    model: bytes | None = None
    min_similarity: float | None = None
    neighbours: bool = False
    rerank: Rerank | None = None


def query(text: object, vector: object, namespace: object, subject: object, fields: object, limit: object) -> Query:
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 0):
        raise InvalidInput("The limit must be a whole number, 0 or more, or None for all.")
    return Query(
        None if text is None else checked_text(text),
        None if vector is None else encode_vector(vector),
        names.namespace(namespace),
        names.optional_name(subject, "The subject"),
        None if fields is None else compile_filter(fields),
        None if limit is None else min(limit, 1 << 40),
    )


def ranked(asked: Query, min_similarity: object, neighbours: object, rerank: Rerank | None) -> Query:
    """Add the arguments that change how a query is ranked."""
    floor = float(min_similarity) if isinstance(min_similarity, Real) and not isinstance(min_similarity, bool) else None
    if min_similarity is not None and (floor is None or not -1 <= floor <= 1):
        raise InvalidInput("'min_similarity' is a floor on the cosine, so a number from -1 to 1.")
    if not isinstance(neighbours, bool) or (neighbours and asked.text is None and asked.vector is None):
        raise InvalidInput("'neighbours' is True or False, and needs a query or a vector.")
    if rerank is not None and not (callable(rerank) and asked.text is not None):
        raise InvalidInput("'rerank' is a function of the query and the hits, and needs a query.")
    return asked._replace(min_similarity=floor, neighbours=neighbours, rerank=rerank)


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInput("The query must be text. Give a vector as vector=.")
    if len(text) > MAX_QUERY:
        raise InvalidInput(f"The query is longer than {MAX_QUERY:,} characters.")
    names.require_unicode(text, "The query")
    return text.strip()
