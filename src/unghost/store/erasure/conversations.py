"""Taking a stored conversation apart: what somebody may have said, and what a program noted about it.

Whatever is not known to be metadata or bookkeeping, by its name and by its shape, counts as said.
"""

import re
from base64 import b64decode
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

# An id, a blob's key, a channel's version or a time, as LangGraph and our checkpointer make them.
_BOOKKEEPING = (
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(blob/)?[0-9a-f]{32}(\.[0-9.e-]+)?|[0-9-]{10}T[0-9:.+]+|-?[0-9]{1,6}"
)
_RUN_FIELDS = (
    "source|step|parents|run_id|counters_since_delta_snapshot|(langgraph|ls|lc)_.*|(.*_)?(model|provider)(_name)?"
)
_OBJECTS = range(6)  # LangGraph's msgpack extensions that hold a module, a class, its arguments and maybe a method.

# The fields of a message, or of a part of one, as LangChain and the models' APIs have them.
_PARTS = frozenset(["content", "summary", "tool_calls", "invalid_tool_calls", "tool_call_chunks"])
_SAID = frozenset(["text", "args", "arguments", "input", "output", "artifact", "additional_kwargs", "annotations"])
_ABOUT = frozenset(
    """type role status id call_id tool_call_id tool_use_id index signature encrypted_content mime_type model
    response_metadata usage_metadata provider_data chunk_position""".split()  # noqa: SIM905
)


def message_with(item: Any, said: Callable[[Any], Any], about: list[Any]) -> Any:
    """Return a message with `said` applied to all that somebody may have said. Its metadata is added to `about`."""
    if isinstance(item, list):
        return [message_with(each, said, about) for each in item]
    if not (isinstance(item, dict) and item.keys() & {"type", "role"}):
        return said(item)
    # The name of a person is content. That of a tool or an agent is not.
    has_own_name = item.get("type", "message") not in ("human", "chat", "message") and item.get("role") != "user"
    fields: dict[str, Any] = {}
    for name, part in item.items():
        if name in _ABOUT or (name == "name" and has_own_name):
            about.append(fields.setdefault(name, part))
        elif name in _PARTS:
            fields[name] = message_with(part, said, about)
        elif name in _SAID or name == "name":
            fields[name] = said(part)
        else:
            fields |= said({name: part})
    return fields


class Parts:
    """The parts of one record, as plain data."""

    def __init__(self) -> None:
        self.said: list[Any] = []
        self.about: list[Any] = []
        self.opaque = False  # Some of it could not be decoded.

    def add_message(self, item: Any) -> None:
        message_with(item, self._say, self.about)

    def add_thread_record(self, kind: str, value: Any) -> None:
        """Take apart a record of a LangGraph thread, as integrations/langgraph/thread_format.py writes it."""
        match kind, value:
            case "thread", {"format": 1, "thread_id": thread_id, **rest}:
                self._say(thread_id)
                self._rest(rest, ids=["life"])
            case "blob", [str(), str()]:
                self._value(value)
            case "checkpoint", {"metadata": metadata, "values": dict(values), **rest}:
                self._run(self._deserialized(metadata))
                self._rest(
                    self._deserialized(rest.pop("rest", None)), ["v", "id", "ts"], ["versions_seen", "updated_channels"]
                )
                self._rest(rest, ["id", "parent"], ["ns", "run_id", "versions", "deltas"])
                for channel, each in values.items():
                    self._write(channel, each)
            case "writes", {"writes": list(writes), **rest}:
                self._rest(rest, ["task_id"], ["task_path", "run_id"])
                self._writes(writes)
            case "past", dict() if all(isinstance(each, dict) and "writes" in each for each in value.values()):
                for channel, history in value.items():
                    self._write(channel, history.get("seed"))
                    self._writes(history["writes"])
                    self._say({name: part for name, part in history.items() if name not in ("seed", "writes")})
            case "latest", str():
                self._id(value)
            case _:
                self._say(value)
                self.opaque = True

    def _say(self, part: Any) -> Any:
        self.said.append(part)
        return part

    def _id(self, part: Any) -> None:
        if not _is_bookkeeping(part):
            self._say(part)

    def _note(self, part: Any) -> None:
        """Add metadata, such as the names of channels, without the ids and versions in it."""
        if isinstance(part, dict):
            self.about += part
            for each in part.values():
                self._note(each)
        elif not _is_bookkeeping(part):
            self.about.append(part)

    def _rest(self, fields: Any, ids: Sequence[str], metadata: Sequence[str] = ()) -> None:
        if not isinstance(fields, dict):
            self._say(fields)
            return
        for name, part in fields.items():
            if name in ids:
                self._id(part)
            elif name == "run_id":  # The caller's to choose, and to ask for.
                self.about.append(part)
            elif name in metadata:
                self._note(part)
            else:
                self._say({name: part})

    def _run(self, metadata: Any) -> None:
        """Add a checkpoint's metadata, into which LangGraph copies the caller's config: a user's id, a model's name."""
        names = metadata if isinstance(metadata, dict) else ()
        self._rest(metadata, [], [name for name in names if re.fullmatch(_RUN_FIELDS, str(name))])

    def _writes(self, writes: Any) -> None:
        for write in writes if isinstance(writes, list) else [writes]:
            match write:
                case [task_or_index, channel, value]:
                    self._id(task_or_index)
                    self._write(channel, value)
                case _:
                    self._say(write)

    def _write(self, channel: Any, value: Any) -> None:
        self.about.append(channel)
        self._value(value)

    def _value(self, value: Any) -> None:
        """Add a value that is stored in place. The key of a blob is passed over, since that is a record of its own."""
        if not (isinstance(value, str) and _is_bookkeeping(value)):
            self._state(self._deserialized(value))

    def _state(self, value: Any) -> None:
        """Add a graph's own data, in which a message may be a plain dict."""
        waiting = [value]
        while waiting:
            match item := waiting.pop():
                case {"role": "user" | "assistant" | "system" | "developer" | "tool", "content": _}:
                    self.add_message(item)
                case dict():
                    self._say(list(item))
                    waiting += item.values()
                case list():
                    waiting += item
                case _:
                    self._say(item)

    def _deserialized(self, value: Any) -> Any:
        """Decode a serialized value as plain data. Nothing is imported or called, whatever classes it names."""
        match value:
            case [str(kind), str(encoded)]:
                try:
                    raw = b64decode(encoded, validate=True)
                except ValueError:
                    self.opaque = True
                    return value
                with suppress(ValueError, TypeError, RecursionError):
                    if kind == "msgpack":
                        return self._unpacked(raw)
                    if kind in ("json", "bytes", "bytearray", "null"):
                        return raw
                self.opaque = True  # Damaged, pickled, encrypted, or from a serializer of the user's.
                self.about.append(kind)
                return None
        return value

    def _unpacked(self, raw: bytes | memoryview) -> Any:
        """Decode msgpack in which, as LangGraph writes it, each object is an extension that holds msgpack again."""
        return msgspec.msgpack.decode(raw, ext_hook=self._object)

    def _object(self, code: int, raw: memoryview) -> Any:
        match self._unpacked(raw):
            case [str(module), str(name), arguments, *method] if code in _OBJECTS:
                self.about += [module, name, method]
                if not module.startswith("langchain_core.messages"):
                    return arguments
                self.add_message(arguments)
                return None
            case other:
                return other


def _is_bookkeeping(part: Any) -> bool:
    return isinstance(part, str | int) and bool(re.fullmatch(_BOOKKEEPING, str(part)))
