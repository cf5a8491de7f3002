"""Record layouts: which part of an integration's record is the user's, for a forget of mentions.

An integration's own field names, counters and keys mention nobody, and a marker in their place would leave it
unable to read its records. Ours are listed here, so that a process without their frameworks searches them alike.
"""

import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec

from unghost.errors import InvalidInput
from unghost.rules.names import Namespace

ENTRY_POINTS = "unghost.layouts"

_SESSION_KEY = re.compile("head|[0-9]{12}")
_THREAD_KEY = re.compile("thread|(latest|checkpoint|writes|past|blob)/[0-9a-f]{32}(/[0-9]+)?")


class Content(NamedTuple):
    """What a record says, as plain data in which every text, number and field name is searched."""

    parts: Sequence[Any]
    opaque: bool = False  # Some of it could not be decoded, which keeps the forget from `erased`.


class RecordLayout:
    """How an integration lays out its records. As it stands, it is that of a plain record: all of it is the user's."""

    label = ""  # The namespace label that the integration adds, which names nobody.
    own_keys = False  # The integration makes up the keys, so they are not searched.
    indivisible = False  # The records of a namespace refer to each other, so a mention in one forgets them all.
    random_ids = False  # The content is strewn with UUIDs, in which a short text would match by chance.
    opaque_reason = "an integration's record could not be searched; forget its namespace"  # It goes into receipts.

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        """Whether a record is the integration's. Go by its shape too: one that nobody owns is searched whole."""
        return False

    def content(self, key: str, value: Any) -> Content:
        return Content([value])

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        """Return the value with `clean` applied to the user's part, or None to have the record forgotten whole."""
        return clean(value)


PLAIN = RecordLayout()


@cache
def known() -> tuple[RecordLayout, ...]:
    """Return our layouts and those of installed packages. Without one of them a mention could be missed: refuse."""
    from importlib.metadata import entry_points

    found = [_Thread(), _MemoryFile(), _Session()]
    for point in entry_points(group=ENTRY_POINTS):
        try:
            layout = point.load()()
        except Exception as error:  # noqa: BLE001 - It is another package's code.
            layout = error
        if not isinstance(layout, RecordLayout):
            raise InvalidInput(
                f"The record layout {point.value} gives a {type(layout).__name__}, so its records cannot be "
                "searched. Nothing was changed. Mend or uninstall that package."
            )
        found.append(layout)
    return tuple(found)


class _MemoryFile(RecordLayout):
    """A file of Anthropic's memory tool."""

    label = "anthropic-memory"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        return self.label in namespace and isinstance(value, dict) and value.keys() == {"v", "text"}

    def content(self, key: str, value: Any) -> Content:
        return Content([value["text"]])

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        return value | {"text": clean(value["text"])}


class _Session(RecordLayout):
    """An item or the head of an OpenAI session."""

    label, own_keys = "openai-sessions", True

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        if namespace[-2:-1] != (self.label,) or not _SESSION_KEY.fullmatch(key):
            return False
        return isinstance(value, dict) and value.keys() in ({"v", "item"}, {"v", "length", "epoch"})

    def content(self, key: str, value: Any) -> Content:
        return Content([value.get("item")])

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        item = clean(value["item"])
        return value | {"item": item} if _frame(item) == _frame(value["item"]) else None


def _frame(item: Any) -> Any:
    """Keep of a session's item the parts that the model's API wants exactly so."""
    if isinstance(item, dict):
        return {name: part if name in ("role", "type", "status") else _frame(part) for name, part in item.items()}
    return list(map(_frame, item)) if isinstance(item, list) else None


class _Thread(RecordLayout):
    """A record of a LangGraph thread, as integrations/langgraph/thread_format.py writes it."""

    label, own_keys, indivisible, random_ids = "langgraph", True, True, True
    opaque_reason = "a LangGraph thread is pickled or encrypted, so it could not be searched; delete the thread"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        return len(namespace) == 2 and namespace[0] == self.label and bool(_THREAD_KEY.fullmatch(key))

    def content(self, key: str, value: Any) -> Content:
        parts, opaque = [], False
        for part, is_serialized in _thread_parts(key.partition("/")[0], value):
            try:
                parts.append(_deserialized(*part) if is_serialized else part)
            except (ValueError, TypeError, RecursionError):
                opaque = True
        return Content(parts, opaque)


def _thread_parts(kind: str, value: Any) -> Iterator[tuple[Any, bool]]:
    """Yield the user's parts of a thread's record, each with whether it is serialized."""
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
    """Yield the values that are stored in place. The others are keys of blobs, which are records of their own."""
    return ((value, True) for value in values if isinstance(value, list))


def _deserialized(kind: str, encoded: str) -> Any:
    """Decode a serialized value as plain data. Nothing is imported or called, whatever classes it names."""
    raw = b64decode(encoded)
    if kind == "msgpack":
        return _unpacked(raw)
    if kind in ("json", "bytes", "bytearray", "null"):
        return raw
    raise ValueError  # Pickled, encrypted, or from a serializer of the user's.


def _unpacked(raw: bytes | memoryview) -> Any:
    """Decode msgpack in which, as LangGraph writes it, each object is an extension that holds msgpack again."""
    return msgspec.msgpack.decode(raw, ext_hook=lambda _, inner: _unpacked(inner))
