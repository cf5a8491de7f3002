"""What a record says, apart from the wrapping that an integration keeps it in.

An integration's own field names, counters and keys mention nobody, and a marker in their place
would leave it unable to read its records. Each is known by its namespace and its shape together.
"""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from unghost.rules.mentions import Matcher
from unghost.rules.redaction import texts_in, without_mentions
from unghost.store.crypto import Payload

FILES = "anthropic-memory"
SESSIONS = "openai-sessions"
THREADS = "langgraph"
LABELS = (FILES, SESSIONS, THREADS)

_SESSION_KEY = re.compile("head|[0-9]{12}")
_THREAD_KEY = re.compile("thread|(latest|checkpoint|writes|past|blob)/[0-9a-f]{32}(/[0-9]+)?")
_UUID = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_UUID_GROUP = 12


class Content(NamedTuple):
    key: str  # Empty if an integration chose it.
    texts: list[str]
    opaque: bool = False  # Part of it is serialized in a way that cannot be searched.


def in_thread(payload: Payload) -> bool:
    """A LangGraph thread's records refer to each other, so they go together or not at all."""
    return len(payload.namespace) == 2 and payload.namespace[0] == THREADS and bool(_THREAD_KEY.fullmatch(payload.key))


def content(payload: Payload, matcher: Matcher) -> Content:
    value = msgspec.json.decode(payload.value)
    if in_thread(payload):
        return _thread_content(payload, value, matcher)
    if _is_file(payload, value):
        return Content(payload.key, texts_in(value["text"]))
    if _in_session(payload, value):
        return Content("", texts_in(value.get("item")))
    return Content(payload.key, texts_in(value))


def redacted(payload: Payload, matcher: Matcher) -> bytes | None:
    """The value without its mentions, or None if its reader could then make no sense of it."""
    value = msgspec.json.decode(payload.value)
    if _is_file(payload, value):
        clean = value | {"text": without_mentions(value["text"], matcher)}
    elif _in_session(payload, value):
        clean = value | {"item": without_mentions(value["item"], matcher)}
        if _frame(clean["item"]) != _frame(value["item"]):
            return None
    else:
        clean = without_mentions(value, matcher)
    return msgspec.json.encode(clean)


def _is_file(payload: Payload, value: Any) -> bool:
    return FILES in payload.namespace and isinstance(value, dict) and value.keys() == {"v", "text"}


def _in_session(payload: Payload, value: Any) -> bool:
    if payload.namespace[-2:-1] != (SESSIONS,) or not _SESSION_KEY.fullmatch(payload.key):
        return False
    return isinstance(value, dict) and value.keys() in ({"v", "item"}, {"v", "length", "epoch"})


def _frame(item: Any) -> Any:
    """The parts of a session's item that the model's API wants exactly so."""
    if isinstance(item, dict):
        return {name: part if name in ("role", "type", "status") else _frame(part) for name, part in item.items()}
    return list(map(_frame, item)) if isinstance(item, list) else None


def _thread_content(payload: Payload, value: Any, matcher: Matcher) -> Content:
    texts: list[str] = []
    opaque = False
    for part, is_serialized in _thread_parts(payload.key.partition("/")[0], value):
        try:
            texts += texts_in(_deserialized(*part) if is_serialized else part)
        except (ValueError, TypeError, RecursionError):
            opaque = True
    if matcher.longest <= _LONGEST_UUID_GROUP:  # Each message has a random id, and some id will hold any four digits.
        texts = [_UUID.sub("", text) for text in texts]
    return Content("", texts, opaque)


def _thread_parts(kind: str, value: Any) -> Iterator[tuple[Any, bool]]:
    """Each with whether it is serialized. The layout is that of `saver_layout`."""
    match kind, value:
        case "thread", {"format": 1, "thread_id": thread_id}:
            yield thread_id, False
        case "blob", [str(), str()]:
            yield value, True
        case "checkpoint", {"ns": ns, "run_id": run_id, "metadata": metadata, "values": dict(values)}:
            yield [ns, run_id, *values], False
            yield from _in_place([metadata, *values.values()])
        case "writes", {"run_id": run_id, "writes": list(writes)}:
            yield run_id, False
            yield from _writes(writes)
        case "past", dict() if all(isinstance(each, dict) and "writes" in each for each in value.values()):
            for history in value.values():
                yield from _in_place([history.get("seed")])
                yield from _writes(history["writes"])
        case "latest", str():
            yield value, False
        case _:
            yield value, False
            yield ("a layout that this version does not know", ""), True


def _writes(writes: list[Any]) -> Iterator[tuple[Any, bool]]:
    yield [write[1] for write in writes], False
    yield from _in_place([write[2] for write in writes])


def _in_place(values: list[Any]) -> Iterator[tuple[Any, bool]]:
    """The others are keys of blobs, which are records of their own."""
    return ((value, True) for value in values if isinstance(value, list))


def _deserialized(kind: str, encoded: str) -> Any:
    """As plain data. Nothing is imported or called, whatever classes it names."""
    raw = b64decode(encoded)
    if kind == "msgpack":
        return _unpacked(raw)
    if kind in ("json", "bytes", "bytearray", "null"):
        return raw
    raise ValueError  # Pickled, encrypted, or from a serializer of the user's.


def _unpacked(raw: bytes | memoryview) -> Any:
    """LangGraph packs each object as an extension that holds msgpack again."""
    return msgspec.msgpack.decode(raw, ext_hook=lambda _, inner: _unpacked(inner))
