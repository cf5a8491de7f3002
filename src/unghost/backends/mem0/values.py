"""A record's name and value, and the id and payload under which mem0 keeps them.

mem0 knows only UUIDs as memory ids, so any other name is hashed into one and kept in the payload.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any
from urllib.parse import unquote

from unghost.backends.mem0.history import Change, Message
from unghost.backends.mem0.vectors import Point
from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace, texts_in

NAME_FIELD = "unghost_name"
CONVERSATIONS = ("mem0-messages",)  # The namespace in which a key is a `session_scope` of the messages table.
# A forget of these namespaces takes the history of memories that are not stored, which names no owner.
DELETED, MISSING = ("mem0-deleted",), ("mem0-missing",)
TELLING = 8  # A shorter text turns up by chance.

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_DERIVED = "756e6768"
_OWNERS = ("user_id", "agent_id", "run_id")
_BOOKKEEPING = {*_OWNERS, "actor_id", "role", "attributed_to", "memory_type", "expiration_date", NAME_FIELD}
_BOOKKEEPING |= {"created_at", "updated_at"}
_SHAPE = "A mem0 value is a text, or an object with 'memory' and any of: vector, metadata, user_id, agent_id, run_id."

Scope = dict[str, str]


def is_id(key: str, namespace: Namespace) -> bool:
    return not namespace and _UUID.fullmatch(key) is not None


def is_derived(memory_id: str) -> bool:
    return memory_id.startswith(_DERIVED) and memory_id[14] == "8"


def encode_name(key: str, namespace: Namespace) -> str:
    return json.dumps([*namespace, key])


def id_of(key: str, namespace: Namespace) -> str:
    if is_id(key, namespace):
        return key.lower()
    digits = hashlib.sha256(encode_name(key, namespace).encode()).hexdigest()
    # Version 8, which mem0 never issues.
    return f"{_DERIVED}-{digits[:4]}-8{digits[4:7]}-8{digits[7:10]}-{digits[10:22]}"


def name_of(memory_id: str, payload: dict[str, Any]) -> Name:
    with suppress(KeyError, TypeError, ValueError):
        *labels, key = json.loads(payload[NAME_FIELD])
        # An application may copy one memory's metadata to another, and the name with it.
        if id_of(key, tuple(labels)) == memory_id:
            return tuple(labels), key
    return (), memory_id


def scope_of(payload: Mapping[str, Any]) -> Scope:
    return {field: str(payload[field]) for field in ("agent_id", "run_id", "user_id") if payload.get(field)}


def user_of(point: Point) -> str | None:
    return scope_of(point.payload).get("user_id")


def scope_field(field: str, value: str) -> str:
    """Spell one field of a `session_scope`, as mem0 does."""
    return f"{field}={value.replace('%', '%25').replace('&', '%26').replace('=', '%3D')}"


def parse_scope(session_scope: str) -> Scope:
    return {field: unquote(value) for field, _, value in (part.partition("=") for part in session_scope.split("&"))}


def unpack(value: Any, dimensions: int | None) -> tuple[dict[str, Any], list[float] | None]:
    """Check a value, and return the payload fields that it sets, and its vector if it has one."""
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
    """Return a memory as an import line, whose value has the shape that `unpack` takes."""
    times = {"created_at": _creation(point), "expiration_date": _expiry(point)}
    apart = {"data", "hash", "text_lemmatized", NAME_FIELD, *_OWNERS, *(field for field in times if times[field])}
    metadata = {field: part for field, part in point.payload.items() if field not in apart}
    (namespace, key), owners = name_of(*point), scope_of(point.payload)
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
    """Return when a memory expires, if it does. As in mem0, it lasts to the end of its day in UTC."""
    try:
        day = date.fromisoformat(str(point.payload.get("expiration_date")))
    except ValueError:
        return None
    return datetime.combine(day, time(23, 59, 59, 999_000), UTC)


def _creation(point: Point) -> datetime | None:
    """Return when a memory was made, or None if that is no usable time. An application can set it to anything."""
    try:
        moment = datetime.fromisoformat(str(point.payload.get("created_at")))
    except ValueError:
        return None
    return moment if moment.tzinfo and moment.year > 1970 else None


def versions(point: Point | None, changes: Iterable[Change]) -> list[str]:
    texts = [point.text if point else None, *(text for change in changes for text in (change.old, change.new))]
    return list(dict.fromkeys(str(text) for text in texts if text))


def texts(point: Point | None, changes: Iterable[Change]) -> list[str]:
    """List the texts by which a scan finds a memory.

    They are every version, its MD5, which confirms a guess, its lemmas, and metadata that is long enough to tell apart.
    """
    said = versions(point, changes)
    rest = {field: value for field, value in (point.payload if point else {}).items() if field not in _BOOKKEEPING}
    # A hash that is stored nowhere must not take the place of a short text as the thing to look for.
    hashes = [_md5(text) for text in said if len(text) >= TELLING]
    return list(dict.fromkeys([*said, *hashes, *(text for text in texts_in(rest) if len(text) >= TELLING)]))


def conversation_texts(scope: str, conversations: Mapping[str, Sequence[Message]]) -> list[str]:
    """Return a conversation's texts. Those that others have too, such as a greeting, are left out if any remain."""
    own = [str(message.content) for message in conversations.get(scope, []) if message.content]
    others = "\0".join(str(message.content) for key, said in conversations.items() if key != scope for message in said)
    return [text for text in own if text not in others] or own


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
