"""A draft is a write that has passed every check that needs no store."""

import math
import re
import struct
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from unghost import times
from unghost.errors import InvalidInput
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.rules.durations import Duration, seconds
from unghost.rules.names import require_unicode
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word

LINE_FIELDS = ("key", "value", "namespace", "subjects", "ttl", "created_at", "expires_at", "vector")
NEVER_EMBEDDED = b""
ITEM_FIELDS = (*LINE_FIELDS, "if_version", "since", "derived_from")
MAX_SOURCES = 100_000

_ID = re.compile("[0-9a-f]{32}")

MAX_VALUE_BYTES = 16 << 20
MAX_DEPTH = 100
MAX_DIMENSIONS = 65_536

_LARGEST_INTEGER = 10**1000
_TOO_LARGE = f"The value is larger than {MAX_VALUE_BYTES >> 20} MiB as JSON."


class Draft(Struct, frozen=True, gc=False):
    """A checked write. An integration may read `key`, `namespace`, `value` (as JSON), `ttl` and `vector`."""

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
    pieces: bytes | None = None  # What it made of a long text's pieces. They count only with `model`.
    first_version: int = 1  # A record that gets a new key goes on counting, or an old `if_version` could match it.
    updated_at: float | None = None
    written_at: float | None = None
    lifetime: float | None = None
    rekeyed_after: int = 0
    held: bool = False  # An exported line that only a hold had kept. Importing it would undo a forget.
    sources: tuple[Ref, ...] = ()
    exact_expiry: bool = False  # No default of the policy applies, as to what remains of a durable record.
    layout: str | None = None  # The name of another package's record layout that owns it.

    def changed(
        self,
        *,
        key: str | None = None,
        subjects: Iterable[str] | None = None,
        ttl: Duration | None = None,
        since: int | None = None,
    ) -> "Draft":
        """Return a copy with the parts that are given. `since` is a `Memory.mark()`, as for a write."""
        return replace(
            self,
            key=self.key if key is None else names.name(key, "The key"),
            subjects=self.subjects if subjects is None else names.subjects(subjects),
            ttl=self.ttl if ttl is None else seconds(ttl, "The ttl"),
            since=self.since if since is None else _integer(since, "'since'"),
        )

    def unembedded(self) -> "Draft":
        """Return a copy that no embedder ever sees, for a record that nobody will look for by its meaning."""
        return replace(self, vector=NEVER_EMBEDDED)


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


def sliding(plain: Draft) -> Draft:
    """Seal the TTL's length with the record, so that a read can start it again."""
    return replace(plain, lifetime=plain.ttl)


def named_fields(item: Mapping[Any, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """Check an item's field names. A misspelt 'subjects' would put a record beyond its forget, so it is refused."""
    fields = {field if field in known else _known(field, known): value for field, value in item.items()}
    if len(fields) != len(item):
        raise InvalidInput("It names the same field twice.")
    for field in ("key", "value"):
        if field not in fields:
            raise InvalidInput(f"It has no '{field}'.")
    return fields


def from_item(item: object, shared: dict[str, Any]) -> Draft:
    """Draft one item of `write_many`. Its own fields win over the shared ones, but subjects add up."""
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


# Values and vectors: checked against the limits, then turned into bytes.


def _plain(value: Any) -> object:
    """Convert a subclass such as NumPy's float64 to its plain type. `_check` lets nothing else through."""
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def encode_value(value: object) -> bytes:
    if value is None:
        raise InvalidInput("The value must not be null, which is what a miss reads as.")
    _check(value, 0, MAX_VALUE_BYTES)
    encoded = _encode(value)
    if len(encoded) > MAX_VALUE_BYTES:
        raise InvalidInput(_TOO_LARGE)
    return encoded


def _check(value: object, depth: int, room: int) -> int:
    """Refuse what would not read back the same. Returns the room left, to stop early on a huge value."""
    if isinstance(value, str):
        require_unicode(value, "The value")
        room -= len(value) + 2
    elif isinstance(value, (dict, list, tuple)):
        room = _check_container(value, depth + 1, room - 1)
    else:
        _check_scalar(value)
        room -= 1
    if room < 0:
        raise InvalidInput(_TOO_LARGE)
    return room


def _check_container(value: Collection[object], depth: int, room: int) -> int:
    if depth > MAX_DEPTH:
        raise InvalidInput(f"The value is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    if 2 * len(value) > room:
        raise InvalidInput(_TOO_LARGE)
    room -= len(value)
    if isinstance(value, dict):
        for field in value:
            if not isinstance(field, str):
                raise InvalidInput("The value has a field whose name is not text.")
            require_unicode(field, "The value")
            room -= len(field) + 3
        value = value.values()
    for item in value:
        room = _check(item, depth, room)
    return room


def _check_scalar(value: object) -> None:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidInput("The value holds NaN or an infinity, which JSON cannot.")
    elif isinstance(value, int):
        if abs(value) >= _LARGEST_INTEGER:
            raise InvalidInput("The value holds an integer of more than 1,000 digits.")
    elif value is not None:
        raise InvalidInput(f"The value holds a {type(value).__name__}, which is not a JSON type.")


def encode_vector(vector: object) -> bytes:
    """Check a vector and pack it as little-endian float32."""
    if hasattr(vector, "tolist"):  # A NumPy array is slow to walk, and may have no dimension at all.
        vector = vector.tolist()
    if isinstance(vector, Collection) and not isinstance(vector, str | bytes | Mapping):
        if not 0 < len(vector) <= MAX_DIMENSIONS:
            raise InvalidInput(f"A vector has 1 to {MAX_DIMENSIONS:,} dimensions.")
        with suppress(struct.error, OverflowError, TypeError):
            if all(map(math.isfinite, vector)) and bool not in map(type, vector):
                return struct.pack(f"<{len(vector)}f", *vector)
    raise InvalidInput("A vector must be a list of finite numbers.")


def placed(draft: Draft, under: names.Namespace) -> Draft:
    """Put `under` in front of a draft's namespace."""
    if not under:
        return draft
    if draft.namespace[: len(under)] == under:
        # Whoever takes the option for a filter would put everybody's records into one person's namespace.
        raise InvalidInput(
            "The source already has the namespace to import into. --ns selects nothing: it goes in front of every"
            " record's own namespace. Leave it out, and select a part of a store with --only."
        )
    return replace(draft, namespace=names.namespace(under + draft.namespace))
