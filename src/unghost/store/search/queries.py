"""A search's arguments, checked."""

from typing import NamedTuple

from unghost.errors import InvalidInput
from unghost.rules import names
from unghost.rules.filters import Test, compile_filter
from unghost.store.drafts import encode_vector

MAX_QUERY = 100_000


class Query(NamedTuple):
    text: str | None
    vector: bytes | None
    namespace: names.Namespace
    subject: str | None
    test: Test | None
    limit: int | None
    model: bytes | None = None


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


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInput("The query must be text. Give a vector as vector=.")
    if len(text) > MAX_QUERY:
        raise InvalidInput(f"The query is longer than {MAX_QUERY:,} characters.")
    names.require_unicode(text, "The query")
    return text.strip()
