"""A draft is a write that has passed every check that needs no store."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from unghost import times
from unghost.errors import InvalidInput
from unghost.ledger.receipts import Ref
from unghost.rules.durations import seconds
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word
from unghost.store import names
from unghost.store.values import encode_value, encode_vector

LINE_FIELDS = ("key", "value", "namespace", "subjects", "ttl", "created_at", "expires_at", "vector")
NEVER_EMBEDDED = b""
ITEM_FIELDS = (*LINE_FIELDS, "if_version", "since", "derived_from")
MAX_SOURCES = 100_000

_ID = re.compile("[0-9a-f]{32}")


class Draft(Struct, frozen=True, gc=False):
    key: str
    value: bytes
    namespace: names.Namespace
    subjects: tuple[str, ...]
    ttl: float | None
    created_at: float | None
    expires_at: float | None
    vector: bytes | None
    if_version: int | None
    since: int | None
    model: bytes | None = None  # Of the embedder that made the vector.
    first_version: int = 1  # A record that gets a new key goes on counting, or an old `if_version` could match it.
    updated_at: float | None = None
    lifetime: float | None = None
    rekeyed_after: int = 0
    held: bool = False  # An exported line that only a hold had kept. Importing it would undo a forget.
    sources: tuple[Ref, ...] = ()
    exact_expiry: bool = False  # No default of the policy applies, as to what remains of a durable record.


def draft(
    key: object,
    value: object,
    namespace: object = None,
    subjects: object = None,
    ttl: object = None,
    created_at: object = None,
    expires_at: object = None,
    vector: object = None,
    if_version: object = None,
    since: object = None,
    derived_from: object = None,
) -> Draft:
    if ttl is not None and expires_at is not None:
        raise InvalidInput("Give 'ttl' or 'expires_at', not both.")
    return Draft(
        names.name(key, "The key"),
        encode_value(value),
        names.namespace(namespace),
        names.subjects(subjects),
        None if ttl is None else seconds(ttl, "The ttl"),
        None if created_at is None else times.parse(created_at, "'created_at'"),
        None if expires_at is None else times.parse(expires_at, "'expires_at'"),
        None if vector is None else encode_vector(vector),
        None if if_version is None else _integer(if_version, "'if_version'"),
        None if since is None else _integer(since, "'since'"),
        sources=() if derived_from is None else _sources(derived_from),
    )


def unembedded(plain: Draft) -> Draft:
    """For a record that nobody will look for by its meaning."""
    return replace(plain, vector=NEVER_EMBEDDED)


def named_fields(item: Mapping[Any, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """An unknown field is an error: a misspelt 'subjects' would put a record beyond its forget."""
    fields = {field if field in known else _known(field, known): value for field, value in item.items()}
    if len(fields) != len(item):
        raise InvalidInput("It names the same field twice.")
    for field in ("key", "value"):
        if field not in fields:
            raise InvalidInput(f"It has no '{field}'.")
    return fields


def from_item(item: object, shared: dict[str, Any]) -> Draft:
    """One item of `write_many`. Its own fields win over the shared ones, but subjects add up."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return draft(*item, **shared)
    if not isinstance(item, Mapping):
        raise InvalidInput("It must be a dict with 'key' and 'value', or a (key, value) pair.")
    own = named_fields(item, ITEM_FIELDS)
    fields = shared | {field: value for field, value in own.items() if value is not None or field not in shared}
    fields["subjects"] = shared["subjects"] + names.subjects(own.get("subjects"))
    if own.get("expires_at") is not None:
        fields["ttl"] = own.get("ttl")
    return draft(**fields)


def _known(field: object, known: tuple[str, ...]) -> str:
    if word(field) not in known:
        raise InvalidInput(f"It has an unknown field. {suggest(word(field), known)}")
    return word(field)


def _sources(refs: object) -> tuple[Ref, ...]:
    listed = list(islice(refs, MAX_SOURCES + 1)) if isinstance(refs, Iterable) else [refs]
    if not all(isinstance(ref, Ref) and _ID.fullmatch(str(ref.id)) and type(ref.version) is int for ref in listed):
        raise InvalidInput("'derived_from' must be a list of Refs, as `write` returns and a record has in `ref`.")
    if len(listed) > MAX_SOURCES:
        raise InvalidInput(f"A write has at most {MAX_SOURCES:,} sources.")
    return tuple({ref: None for ref in listed if isinstance(ref, Ref)})


def _integer(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidInput(f"{what} must be an integer.")
    return value
