"""Between a value and the payload in which mem0 keeps it."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time
from typing import Any

from unghost.backends.mem0 import names
from unghost.backends.mem0.history import Change
from unghost.backends.mem0.messages import Origin, scope_of
from unghost.backends.mem0.vectors import Point
from unghost.errors import InvalidInput
from unghost.guard.protocol import texts_in

_OWNERS = ("user_id", "agent_id", "run_id")
_BOOKKEEPING = {*_OWNERS, "actor_id", "role", "attributed_to", "memory_type", "expiration_date", names.FIELD}
_BOOKKEEPING |= {"created_at", "updated_at"}
_TELLING = 8
_SHAPE = "A mem0 value is a text, or an object with 'memory' and any of: vector, metadata, user_id, agent_id, run_id."


def unpack(value: Any, dimensions: int | None) -> tuple[dict[str, Any], list[float] | None]:
    """The payload fields that a value sets, and its vector if it has one."""
    value = {"memory": value} if isinstance(value, str) else value
    if not isinstance(value, dict) or not value.keys() <= {"memory", "vector", "metadata", *_OWNERS}:
        raise InvalidInput(_SHAPE)
    text, metadata = value.get("memory"), value.get("metadata", {})
    owners = {field: value[field] for field in _OWNERS if field in value}
    if not isinstance(text, str) or not isinstance(metadata, dict):
        raise InvalidInput(_SHAPE)
    if any(not isinstance(owner, str) or owner.split() != [owner] for owner in owners.values()):
        raise InvalidInput("mem0 needs user_id, agent_id and run_id to be texts without spaces.")
    if not metadata.keys().isdisjoint(_OWNERS):
        raise InvalidInput("Give user_id, agent_id and run_id beside the metadata, not in it.")
    fields = {**metadata, **owners, "data": text, "hash": _md5(text), "text_lemmatized": text}
    return fields, checked(value["vector"], dimensions) if "vector" in value else None


def checked(vector: Any, dimensions: int | None) -> list[float]:
    try:
        numbers = [] if isinstance(vector, str) else [float(number) for number in vector]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or len(numbers) != (dimensions or len(numbers)) or not all(map(math.isfinite, numbers)):
        raise InvalidInput("The vector must be finite numbers, as many as the collection has dimensions.")
    return numbers


def canary(text: str, dimensions: int) -> dict[str, Any]:
    digest = hashlib.shake_256(text.encode()).digest(2 * dimensions)
    vector = [int.from_bytes(digest[at : at + 2]) / 32768 - 1 for at in range(0, len(digest), 2)]
    return {"memory": text, "vector": vector}


def expired(point: Point) -> bool:
    end = _expiry(point)
    return end is not None and end.date() < datetime.now(UTC).date()


def exported(point: Point, vector: list[float] | None) -> dict[str, Any]:
    """An import line, whose value has the shape that `unpack` takes."""
    times = {"created_at": _creation(point), "expiration_date": _expiry(point)}
    apart = {"data", "hash", "text_lemmatized", names.FIELD, *_OWNERS, *(field for field in times if times[field])}
    metadata = {field: part for field, part in point.payload.items() if field not in apart}
    (namespace, key), owners = names.name_of(*point), scope_of(point.payload)
    return {
        "namespace": namespace,
        "key": key,
        "value": {"memory": point.text, **owners, **({"metadata": metadata} if metadata else {})},
        "subjects": owners.get("user_id"),
        "created_at": times["created_at"],
        "expires_at": times["expiration_date"],
        "vector": vector,
    }


def _expiry(point: Point) -> datetime | None:
    """As in mem0, a memory lasts to the end of its day in UTC."""
    try:
        day = date.fromisoformat(str(point.payload.get("expiration_date")))
    except ValueError:
        return None
    return datetime.combine(day, time(23, 59, 59, 999_000), UTC)


def _creation(point: Point) -> datetime | None:
    """An application can set it to anything."""
    try:
        moment = datetime.fromisoformat(str(point.payload.get("created_at")))
    except ValueError:
        return None
    return moment if moment.tzinfo and moment.year > 1970 else None


def versions(point: Point | None, changes: Iterable[Change]) -> list[str]:
    texts = [point.text if point else None, *(text for change in changes for text in (change.old, change.new))]
    return list(dict.fromkeys(str(text) for text in texts if text))


def texts(point: Point | None, changes: Iterable[Change]) -> list[str]:
    """Every version, its MD5, which confirms a guess, its lemmas, and metadata that is long enough to tell apart."""
    said = versions(point, changes)
    rest = {field: value for field, value in (point.payload if point else {}).items() if field not in _BOOKKEEPING}
    # A hash that is stored nowhere must not take the place of a short text as the thing to look for.
    hashes = [_md5(text) for text in said if len(text) >= _TELLING]
    return list(dict.fromkeys([*said, *hashes, *(text for text in texts_in(rest) if len(text) >= _TELLING)]))


def origin(point: Point | None, changes: Sequence[Change]) -> Origin:
    # mem0 notes a role only when it stores a message as it is, and then it saves no messages.
    inferred_at = changes[0].created_at if changes and changes[0].new and not changes[0].role else None
    if point and point.payload.get("memory_type") == "procedural_memory":  # Nor does it for one of these.
        inferred_at = None
    return Origin(scope_of(point.payload) if point else None, versions(point, changes), inferred_at)


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
