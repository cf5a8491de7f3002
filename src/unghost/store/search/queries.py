"""A search's arguments, checked."""

import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import msgspec

from unghost.errors import InvalidInput
from unghost.rules import names
from unghost.store.drafts import encode_value, encode_vector
from unghost.store.records import Record

MAX_QUERY = 100_000

Test = Callable[[Any], bool]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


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


# Conditions on the fields of a value, written as LangGraph writes them.


def compile_filter(conditions: object) -> Test:
    if not isinstance(conditions, Mapping):
        raise InvalidInput("The filter must be a dict of fields and what they must be.")
    try:
        plain = msgspec.json.decode(encode_value(dict(conditions)))
    except InvalidInput as error:
        raise InvalidInput(str(error).replace("The value", "The filter")) from None
    return _fields(plain) if plain else lambda value: True


def _fields(conditions: dict[str, Any]) -> Test:
    tests = [(field, _condition(wanted)) for field, wanted in conditions.items()]
    return lambda value: isinstance(value, dict) and all(test(value.get(field)) for field, test in tests)


def _condition(wanted: Any) -> Test:
    if not isinstance(wanted, dict):
        return _comparison("$eq", wanted)
    if not any(name.startswith("$") for name in wanted):
        return _fields(wanted)
    tests = [_comparison(name, operand) for name, operand in wanted.items()]
    return lambda value: all(test(value) for test in tests)


def _comparison(name: str, operand: Any) -> Test:
    if name in ("$eq", "$ne"):
        return lambda value: bool(value == operand) == (name == "$eq")
    if name not in _ORDERS:
        raise InvalidInput(f"The filter has an unknown operator. The known ones are: $eq, $ne, {', '.join(_ORDERS)}.")
    kinds = (str,) if isinstance(operand, str) else (int, float)
    if type(operand) not in kinds:
        raise InvalidInput(f"In a filter, {name} takes a number or a text.")
    return lambda value: type(value) in kinds and _ORDERS[name](value, operand)
