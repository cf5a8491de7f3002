"""Going through a stored conversation, to read it or to edit it.

A thread's values are LangGraph's MessagePack. They are decoded as plain data: nothing is imported or called, whatever
classes they name. integrations/langgraph/thread_format.py writes these records.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import msgspec
from msgspec.msgpack import Ext

from unghost.rules.messages import MARKER, is_message, is_prose, is_role, leaves, message_with, with_edits_noted

# An id, a blob's key, a channel's version or a time, as LangGraph and our checkpointer make them.
_BOOKKEEPING = (
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(blob/)?[0-9a-f]{32}(\.[0-9.e-]+)?|[0-9-]{10}T[0-9:.+]+|-?[0-9]{1,6}"
)
_RUN_FIELDS = (
    "source|step|parents|run_id|counters_since_delta_snapshot|(langgraph|ls|lc)_.*|(.*_)?(model|provider)(_name)?"
)
_OBJECTS = range(6)  # LangGraph's extensions that hold a module, a class, its arguments and maybe a method.
_REFERENCES = range(100, 103)  # Ours, which hold the numbers of messages.
_BASE64 = re.compile("[A-Za-z0-9+/]*={0,2}")
_MEDIA = ("image/", "audio/", "video/")
_BARE: tuple[Any, ...] = (None, "", MARKER, [], {})  # With such a value, a field's name is all that it says.

BELOW = " > "  # Between the names of the fields on the way to a value.
GONE: Any = object()  # A hook's answer for a value that goes together with its field.


class Extended(NamedTuple):
    """A MessagePack extension, with its content decoded."""

    code: int
    body: Any


def is_reference(value: Any) -> bool:
    return isinstance(value, Extended) and value.code in _REFERENCES


def _is_object(value: Any) -> bool:
    return isinstance(value, Extended) and value.code in _OBJECTS and isinstance(value.body, list)


def is_bookkeeping(part: Any) -> bool:
    return isinstance(part, str | int) and bool(re.fullmatch(_BOOKKEEPING, str(part)))


def _kept(old: Any, new: Any) -> Any:
    """Return an edited value, or what stands in for it where a place cannot be left empty."""
    if new is not GONE:
        return new
    if isinstance(old, list):
        return [_kept(each, GONE) for each in old]
    return MARKER if isinstance(old, str) else {} if isinstance(old, dict) else None


def _below(name: str, field: Any) -> str:
    """LangGraph's own channels, such as `__start__`, only carry the state's fields."""
    return f"{name}{BELOW}{field}" if name and not name.startswith("__") else str(field)


class Walk:
    """Rebuilds a record, and calls a hook for each part. As it stands it changes nothing."""

    opaque = False  # Some of it could not be decoded.

    def leaf(self, value: Any, name: str) -> Any:
        """Meet a text, bytes, a number or a flag that is somebody's data. `name` has the fields on the way to it."""
        return value

    def field(self, name: Any) -> Any:
        """Meet the name of a field in somebody's data."""
        return name

    def message(self, item: Any) -> Any:
        self.files(item)
        noted: list[Any] = []
        edited = message_with(item, self._whole, noted)
        self.about(noted)
        return edited

    def about(self, part: Any) -> None:
        """Meet what a program noted, such as a model's name."""

    def files(self, part: Any) -> None:
        """Meet a part that may have an attached file somewhere in it."""

    def fixed(self, part: Any) -> None:
        """Meet what may be somebody's data, but cannot be edited."""

    def data(self, value: Any, name: str = "") -> Any:
        """Go through a graph's own data, in which a message may be an object, a dict or a pair."""
        match value:
            case None:
                return None
            case Extended():
                return self._object(value, name)
            case dict() if is_message(value) or value.get("type") == "tool_call":
                return self.message(value)
            case dict():
                return self._fields(value, name) or (GONE if value else {})
            case [role, content] if is_role(role) and (name.endswith("messages") or is_reference(content)):
                return [role, self.message({"role": role, "content": content})["content"]]
            case list():
                items = [self.data(each, name) for each in value]
                return GONE if items and all(each is GONE for each in items) else list(map(_kept, value, items))
        return self.leaf(value, name)

    def state(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        """Go through named values, which are no message whatever their names are."""
        self.files(fields)
        return self._fields(fields)

    def _whole(self, value: Any, name: str = "") -> Any:
        return _kept(value, self.data(value, name))

    def _fields(self, fields: dict[Any, Any], within: str = "", *, of_a_class: bool = False) -> dict[Any, Any]:
        """Number the names that would become the same, since one field would then replace the other."""
        edited: dict[Any, Any] = {}
        for name, part in fields.items():
            new = clean = self.field(name)
            for number in count(2):
                if clean == name or not (new in fields or new in edited):
                    break
                new = f"{clean} {number}"
            path = _below(within, name)
            is_bare = not (of_a_class or within.startswith("__")) and part in _BARE
            left = GONE if is_bare and self.leaf(None, path) is GONE else self.data(part, path)
            if left is not GONE or of_a_class:
                edited[new] = _kept(part, left)
        return edited

    def _object(self, found: Extended, name: str) -> Any:
        match found.body:
            case _ if is_reference(found):
                return found
            case ["langgraph.types", "Send", [node, *arguments]]:
                self.about(node)
                return found._replace(
                    body=[*found.body[:2], [node, *(self._whole(each, "__send__") for each in arguments)]]
                )
            case [str(module), str(kind), arguments, *method] if found.code in _OBJECTS:
                self.about([module, kind, method])
                if module.startswith("langchain_core.messages"):
                    edited = with_edits_noted(arguments, self.message(arguments))
                elif isinstance(arguments, dict) and not is_message(arguments):
                    edited = self._fields(arguments, name, of_a_class=True)
                else:
                    edited = self.data(arguments, name)
                return GONE if edited is GONE else found._replace(body=[module, kind, edited, *method])
        return found._replace(body=self._whole(found.body, name))

    def event_record(self, value: dict[str, Any]) -> dict[str, Any]:
        """Go through an event of an ADK session, as integrations/adk/events.py writes it."""
        self.about([each for each in leaves(value["about"]) if isinstance(each, str)])
        self.files(value["more"])
        items = [self.message(each) for each in value["item"]]
        # An agent's `output_key` repeats its answer in the state. That copy goes when the answer is emptied.
        gone = [_answer(old) for old, new in zip(value["item"], items, strict=True) if _answer(new) == MARKER]

        def without_copies(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: MARKER if part in gone else part for name, part in fields.items()}

        more = {name: self.data(part, name) for name, part in without_copies(value["more"]).items()}
        if items != value["item"]:
            more.pop("logprobs_result", None)  # It spells the old text in tokens, where no search finds it.
        return value | {
            "item": items,
            "state": {scope: self.state(without_copies(delta)) for scope, delta in value["state"].items()},
            "more": {name: part for name, part in more.items() if part is not GONE},
        }

    # The records of a thread

    def message_record(self, value: dict[str, Any]) -> dict[str, Any]:
        """Go through one message. The fields that JSON cannot hold are in `rest`."""
        self.about(value["form"])
        if "rest" not in value:
            return value | {"message": with_edits_noted(value["message"], self.message(value["message"]))}
        edited = dict(value)

        def together(rest: dict[str, Any]) -> dict[str, Any]:
            whole = with_edits_noted(old := value["message"] | rest, self.message(old))
            edited["message"] = {name: None if name in rest else part for name, part in whole.items()}
            return {name: whole[name] for name in rest if name in whole}

        edited["rest"] = self._serialized(value["rest"], together)
        return edited

    def thread_record(self, kind: str, value: Any) -> Any:
        match kind, value:
            case "thread", {"format": 1 | 2, "thread_id": thread_id, **rest}:
                self.fixed(thread_id)
                self._rest(rest, ids=["life"], metadata=["lined"])
            case "blob", [str(), str()]:
                return self._serialized(value, self._whole)
            case "checkpoint", {"metadata": metadata, "values": dict(values), **rest}:
                self._serialized(
                    rest.pop("rest", None),
                    lambda own: self._rest(own, ["v", "id", "ts"], ["versions_seen", "updated_channels"]),
                )
                self._rest(rest, ["id", "parent"], ["ns", "run_id", "versions", "deltas"])
                edited = ((channel, self._value(channel, each)) for channel, each in values.items())
                channels = {channel: each for channel, each in edited if each is not GONE}
                return value | {"metadata": self._serialized(metadata, self._run), "values": channels}
            case "writes", {"writes": list(writes), **rest}:
                self._rest(rest, ["task_id"], ["task_path", "run_id"])
                return value | {"writes": self._writes(writes)}
            case "past", dict() if all(map(_is_history, value.values())):
                return {channel: self._history(channel, history) for channel, history in value.items()}
            case "latest", str():
                self._id(value)
            case "tally", [int(), str(stamp)]:
                self._id(stamp)
            case _:
                self.fixed(value)
                self.opaque = True
        return value

    def _id(self, part: Any) -> None:
        if not is_bookkeeping(part):
            self.fixed(part)

    def _note(self, part: Any) -> None:
        """Meet metadata, such as the names of channels, without the ids and versions in it."""
        if isinstance(part, dict):
            self.about(list(part))
            for each in part.values():
                self._note(each)
        elif not is_bookkeeping(part):
            self.about(part)

    def _rest(self, fields: Any, ids: Sequence[str], metadata: Sequence[str] = ()) -> Any:
        for name, part in fields.items() if isinstance(fields, dict) else [(None, fields)]:
            if name in ids:
                self._id(part)
            elif name == "run_id":  # The caller's to choose, and to ask for.
                self.about(part)
            elif name in metadata:
                self._note(part)
            else:
                self.fixed([name, part])
        return fields

    def _run(self, metadata: Any) -> Any:
        """Go through a checkpoint's metadata, into which LangGraph copies the caller's config."""
        if not isinstance(metadata, dict):
            return self._whole(metadata)
        known = {name: part for name, part in metadata.items() if re.fullmatch(_RUN_FIELDS, str(name))}
        callers = self._fields({name: part for name, part in metadata.items() if name not in known})
        return self._rest(known, [], list(known)) | callers

    def _history(self, channel: str, history: dict[str, Any]) -> dict[str, Any]:
        self.fixed({name: part for name, part in history.items() if name not in ("seed", "writes")})
        seed = self._value(channel, history.get("seed"))
        return history | {"seed": None if seed is GONE else seed, "writes": self._writes(history["writes"])}

    def _writes(self, writes: list[Any]) -> list[Any]:
        return [each for each in map(self._write, writes) if each is not GONE]

    def _write(self, write: Any) -> Any:
        match write:
            case [task_or_index, channel, value]:
                self._id(task_or_index)
                return GONE if (left := self._value(channel, value)) is GONE else [task_or_index, channel, left]
        self.fixed(write)
        return write

    def _value(self, channel: Any, value: Any) -> Any:
        """Go through a value that is stored in place. A blob's key is passed over: that is a record of its own."""

        def edit(old: Any) -> Any:
            # No marker fits a flag, a number or a label. Without a value, the channel has its default again.
            is_scalar = not (isinstance(old, dict | list) or is_prose(old) or str(channel).startswith("__"))
            new = (self.data if is_scalar else self._whole)(old, str(channel))
            is_mistyped = not isinstance(old, str) and MARKER in (new.body[2:3] if _is_object(new) else [new])
            return GONE if is_scalar and is_mistyped else new

        self.about(channel)
        return value if isinstance(value, str) and is_bookkeeping(value) else self._serialized(value, edit)

    def _serialized(self, value: Any, edit: Callable[[Any], Any]) -> Any:
        """Apply `edit` to what LangGraph's serializer wrote. What does not change keeps its bytes."""
        match value:
            case [str(kind), str(encoded)] if _BASE64.fullmatch(encoded):
                with suppress(KeyError, ValueError, TypeError, RecursionError):
                    decode, encode = _CODECS[kind]
                    old = decode(b64decode(encoded, validate=True))
                    if (new := edit(old)) is GONE:
                        return GONE
                    return value if [new] == [old] else [kind, b64encode(encode(new)).decode()]
                self.opaque = True  # Damaged, pickled, encrypted, or from a serializer of the user's.
                self.about(kind)
            case _:
                self.fixed(value)
        return value


def _answer(item: Any) -> str:
    """Return the text of an ADK message, without the model's thoughts."""
    match item:
        case {"content": list(blocks)}:
            texts = [each.get("text") for each in blocks if isinstance(each, dict) and "text" in each]
            spoken = [each.get("text") for each in blocks if isinstance(each, dict) and each.get("type") == "text"]
            return "".join(map(str, spoken or texts))
    return ""


def _has_unread_file(value: Any) -> bool:
    """Whether some data has a document that is still in base64. Images, audio and video have no text to search."""
    match value:
        case {"inline_data": {"data": str(data), **rest}} if data not in ("", MARKER):
            return not str(rest.get("mime_type")).lower().startswith(_MEDIA)
        case {"type": "file" | "input_file" | "document" | "media"} if _has_file_data(value):
            return not str(value.get("mime_type")).lower().startswith(_MEDIA)
        case dict() | list():
            return any(map(_has_unread_file, value.values() if isinstance(value, dict) else value))
        case str() if '"inline_data"' in value:  # The data of a call or a response is one text.
            with suppress(ValueError, RecursionError):
                return _has_unread_file(msgspec.json.decode(value))
    return False


def _has_file_data(block: dict[str, Any]) -> bool:
    """Whether a block carries its file encoded, and not as text, a link or a provider's id."""
    if "text" in (block.get("type"), block.get("source_type")):
        return False
    is_here = any(block.get(name) not in (None, "", MARKER) for name in ("base64", "data", "file_data"))
    return is_here or any(
        isinstance(inner := block.get(name), dict) and _has_file_data(inner) for name in ("file", "source")
    )


def _is_history(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("writes"), list)


def _unpacked(raw: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(raw, ext_hook=lambda code, inner: Extended(code, _unpacked(inner)))


def _packed(value: Any) -> bytes:
    return msgspec.msgpack.encode(_packable(value))


def _packable(value: Any) -> Any:
    if isinstance(value, Extended):
        return Ext(value.code, _packed(value.body))
    if isinstance(value, dict):
        return {_packable(name): _packable(part) for name, part in value.items()}
    return list(map(_packable, value)) if isinstance(value, list) else value


def _as_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


_CODECS: dict[str, tuple[Callable[[bytes], Any], Callable[[Any], bytes]]] = {
    "msgpack": (_unpacked, _packed),
    "msgpack+messages": (_unpacked, _packed),
    "json": (msgspec.json.decode, msgspec.json.encode),
    "bytes": (bytes, _as_bytes),
    "bytearray": (bytes, _as_bytes),
    "null": (lambda raw: None, lambda value: b""),
}


class Parts(Walk):
    """The parts of one record, as plain data."""

    def __init__(self) -> None:
        self.said: list[Any] = []
        self.noted: list[Any] = []
        self.has_unread_file = False

    def files(self, part: Any) -> None:
        self.has_unread_file = self.has_unread_file or _has_unread_file(part)

    def leaf(self, value: Any, name: str) -> Any:
        self.said.append(value)
        return value

    def field(self, name: Any) -> Any:
        return self.leaf(name, "")

    def fixed(self, part: Any) -> None:
        self.said.append(part)

    def about(self, part: Any) -> None:
        self.noted.append(part)
