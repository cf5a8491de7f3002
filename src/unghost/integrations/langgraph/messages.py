"""Storing each message of a thread once. This is a stored format: see docs/how-to/langgraph-saver.md.

A step's values arrive as LangGraph's MessagePack. The messages in them become numbered records, and references take
their place. A list that only grows is then one range of numbers, however long it is.

A message usually comes first as an input or a write, without its id, and then joins the state in its final form. So
its record starts with only the content, to which the first form refers, and later gets the rest.
"""

import re
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any, NamedTuple

import msgspec
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from msgspec import Struct
from msgspec.msgpack import Ext

from unghost import extension
from unghost.errors import InvalidInput
from unghost.rules.messages import MARKER, is_message, is_role, role_of

Serialized = tuple[str, bytes]  # What LangGraph's serializer returns.

WITH_REFERENCES = "msgpack+messages"
# Our extensions: messages in a list; the same as plain dicts, as a Pydantic state dumps them; one message's content.
_RANGES, _PLAIN_RANGES, _CONTENT = 100, 101, 102
_PYDANTIC, _HOLDERS = (4, 5), (0, 1, 2, 3, 4, 5, 7)  # LangGraph's, of which these hold more MessagePack.
_LISTED = "messages"  # Under this name a pair or a bare text is a message too.
_MAY_HAVE_ONE = re.compile(b"content|messages")
_MOST_CACHED = 64 << 20

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


class Stored(Struct, frozen=True, omit_defaults=True):
    """A message's record. `form` is `part`, `dict`, `pair`, `text`, or an extension's code, module and class."""

    form: str | list[Any]
    message: dict[str, Any]
    rest: Serialized | None = None  # The fields that JSON cannot hold. They are null in `message`.

    @property
    def fields(self) -> dict[Any, Any]:
        return self.message | _decode(self.rest[1]) if self.rest else self.message


class Message(NamedTuple):
    """A message as a step has it."""

    node: Any
    spelling: bytes  # Equal for equal nodes.
    is_whole: bool
    kind: str = ""  # Of one of LangChain's: its module, its class and the names of its fields.
    attributes: dict[str, Any] | None = None  # Likewise.

    @classmethod
    def of(cls, stored: Stored) -> "Message":
        fields = stored.fields
        node: Any = fields
        kind, attributes = "", None
        match stored.form:
            case [code, module, name, *method]:
                node = Ext(code, _encode([module, name, fields, *method]))
                if str(module).startswith("langchain_core.messages.") and not stored.rest:
                    kind, attributes = " ".join([module, name, *fields]), fields
            case "pair":
                node = [fields.get("role"), fields.get("content")]
            case "text":
                node = fields.get("content")
        return cls(node, _spelling(node), stored.form != "part", kind, attributes)

    @property
    def fields(self) -> dict[Any, Any]:
        return (_parsed(self.node, listed=True) or ("", {"content": MARKER}))[1]


def _spelling(node: Any) -> bytes:
    return bytes(node.data) if isinstance(node, Ext) else _encode(node)


def _parsed(node: Any, *, listed: bool) -> tuple[str | list[Any], dict[Any, Any]] | None:
    """Return the form and the fields of a node that is a message."""
    if isinstance(node, Ext) and node.code in _PYDANTIC:
        match _decode(node.data):
            case [module, name, fields, *method] if is_message(fields):
                return [node.code, module, name, *method], fields
    match node:
        case dict() if is_message(node) and all(isinstance(name, str) for name in node):
            return "dict", node
        case [role, content] if listed and is_role(role):
            return "pair", {"role": role, "content": content}
        case str() if listed:
            return "text", {"role": "user", "content": node}
    return None


def _stored(form: str | list[Any], fields: dict[Any, Any]) -> Stored:
    rest = {} if _is_json(fields) else {name: part for name, part in fields.items() if not _is_json(part)}
    return Stored(form, fields | dict.fromkeys(rest), ("msgpack", _encode(rest)) if rest else None)


def _is_json(part: Any) -> bool:
    with suppress(InvalidInput):
        return bool(extension.draft("probe", [[part]]))
    return False


Loaded = tuple[Mapping[int, Message], Iterable[int]]  # What `Known.learn` takes.


@dataclass
class Known:
    """The messages that a run has read or saved, as it has them.

    It goes on referring to those records, so it never writes back what has since been redacted in them.
    """

    whole: dict[bytes, tuple[int, ...]] = field(default_factory=dict)  # By spelling. Several can be equal.
    spellings: dict[int, bytes] = field(default_factory=dict)  # The same, by number.
    contents: dict[bytes, int] = field(default_factory=dict)  # Of those that a step refers to by their content.
    parts: set[int] = field(default_factory=set)  # The records that have only that so far.
    read_first: list[Message] = field(default_factory=list)

    def learn(self, loaded: Mapping[int, Message], by_content: Iterable[int]) -> None:
        new = {
            n: each.spelling for n, each in loaded.items() if each.is_whole and self.spellings.get(n) != each.spelling
        }
        self.spellings |= new
        self.read_first = self.read_first or list(loaded.values())
        for number, spelling in new.items():
            self.whole[spelling] = (*self.whole[spelling], number) if spelling in self.whole else (number,)
        for number in filter(loaded.__contains__, by_content):
            self.contents[_encode(loaded[number].fields["content"])] = number
            self.parts.update(() if loaded[number].is_whole else [number])

    def copy(self) -> "Known":
        return Known(dict(self.whole), dict(self.spellings), dict(self.contents), set(self.parts), self.read_first)

    def serialized(self, serde: SerializerProtocol, value: Any) -> Serialized:
        """Serialize a value. The messages at the start of a list that are just as they were read need no work."""
        is_usual = type(value) is list and type(serde) is JsonPlusSerializer
        same = _unchanged(value, self.read_first) if is_usual else []
        if same and (rest := serde.dumps_typed(value[len(same) :]))[0] == "msgpack":
            return "msgpack", _encode([*same, *_decode(rest[1])])
        return serde.dumps_typed(value)


def _unchanged(items: list[Any], read: list[Message]) -> list[Any]:
    """Return the nodes of the messages at the start of a list whose objects still have their class and fields."""
    nodes, classes = [], {}
    with suppress(AttributeError, ValueError):  # It is no model, or a field now holds an array.
        for item, (node, _, _, kind, attributes) in zip(items, read, strict=False):
            own = type(item)
            if kind not in classes and kind.startswith(f"{own.__module__} {own.__name__} "):
                classes[kind] = own
            if classes.get(kind) is not own or item.__dict__ != attributes or item.__pydantic_extra__:
                break
            nodes.append(node)
    return nodes


class Extraction:
    """Takes the messages out of one step's values. `known` counts once the `new` records are stored."""

    def __init__(self, known: Known, count: int, stored: Callable[[int], Stored | None]) -> None:
        self.known, self.count, self._read = known.copy(), count, stored
        self.new: dict[int, Stored] = {}
        self._by_fields: dict[bytes, int] | None = None

    def value(self, serialized: Serialized, channel: str, *, is_state: bool) -> Serialized:
        if serialized[0] != "msgpack" or not (channel == _LISTED or _MAY_HAVE_ONE.search(serialized[1])):
            return serialized
        try:
            tree = _decode(serialized[1])
        except (ValueError, RecursionError):  # Another serializer's.
            return serialized
        new = self._node(tree, channel == _LISTED, is_state and not channel.startswith("__"))
        return serialized if new is tree else (WITH_REFERENCES, _encode(new))

    def _node(self, node: Any, listed: bool, final: bool) -> Any:
        """Return the node itself if it has no message."""
        if parsed := _parsed(node, listed=listed):
            return self._by_content(node, *parsed)
        if isinstance(node, list):
            return self._list(node, listed, final)
        if isinstance(node, dict):
            new = {name: self._node(part, name == _LISTED, final) for name, part in node.items()}
            return node if all(new[name] is part for name, part in node.items()) else new
        if isinstance(node, Ext) and node.code in _HOLDERS:
            inner = self._node(body := _decode(node.data), listed and node.code == _HOLDERS[-1], final)
            return node if inner is body else Ext(node.code, _encode(inner))
        return node

    def _list(self, items: list[Any], listed: bool, final: bool) -> list[Any]:
        found: list[Any] = []
        used: Counter[bytes] = Counter()
        at = 0
        while at < len(items):
            code, number = self._number(item := items[at], used, listed, final)
            end = 0 if number is None else number + 1 + self._following(items, at + 1, number + 1, used)
            at += 1 if number is None else end - number
            if number is None:
                found.append(self._node(item, listed, final))
            elif not (found and isinstance(found[-1], _Ranges) and found[-1].code == code):
                found.append(_Ranges(code, [number, end]))
            elif found[-1].bounds[-1] == number:
                found[-1].bounds[-1] = end
            else:
                found[-1].bounds.extend((number, end))
        if len(found) == len(items) and all(new is old for new, old in zip(found, items, strict=True)):
            return items
        return [Ext(each.code, _encode(each.bounds)) if isinstance(each, _Ranges) else each for each in found]

    def _following(self, items: list[Any], start: int, number: int, used: Counter[bytes]) -> int:
        """Count the items from here on that are the next messages in turn. Most of a conversation passes here."""
        passed = []
        for item, spelling in zip(
            islice(items, start, None), map(self.known.spellings.get, count(number)), strict=False
        ):
            if spelling is None or type(item) is not Ext or item.data != spelling:
                break
            passed.append(spelling)
        used.update(passed)
        return len(passed)

    def _number(self, item: Any, used: Counter[bytes], listed: bool, final: bool) -> tuple[int, int | None]:
        """Find or make the record that has all of a list's item, and say how to refer to it."""
        if not (isinstance(item, Ext) or listed or is_message(item)):
            return _RANGES, None
        same = self.known.whole.get(spelling := _spelling(item), ())
        used[spelling] += 1
        if used[spelling] <= len(same):
            return _RANGES, same[used[spelling] - 1]
        parsed = _parsed(item, listed=listed)
        if parsed is None or not (final or (parsed[1].get("id") and "type" in parsed[1])):  # A reducer may convert it.
            return _RANGES, None
        if parsed[0] == "dict" and "type" in item and (number := self._dumped(spelling)) is not None:
            return _PLAIN_RANGES, number
        if parsed[0] == "dict" and not final:  # A subgraph's input can be saved before the object that it dumps.
            return _RANGES, None
        self.known.whole[spelling] = (*same, number := self._store(*parsed))
        self.known.spellings[number] = spelling
        self._by_fields = None
        return _RANGES, number

    def _dumped(self, spelling: bytes) -> int | None:
        """Find the object of which a dict has the fields."""
        if self._by_fields is None:
            self._by_fields = {}
            for known, numbers in self.known.whole.items():
                match _decode(known):
                    case [str(), str(), dict(fields), *_]:
                        self._by_fields[_encode(fields)] = numbers[0]
        return self._by_fields.get(spelling)

    def _store(self, form: str | list[Any], fields: dict[Any, Any]) -> int:
        number = self.known.contents.get(content := _encode(fields["content"]))
        if number is None or number not in self.known.parts:
            number = self.known.contents[content] = self._next()
            self.new[number] = _stored(form, fields)
        elif part := self.new.get(number) or self._read(number):  # It may have been redacted, or forgotten.
            self.new[number] = _stored(form, fields | {"content": part.fields["content"]})
        self.known.parts.discard(number)
        return number

    def _by_content(self, node: Any, form: str | list[Any], fields: dict[Any, Any]) -> Any:
        """Return a message that keeps its own form in the step, with a reference for its content."""
        if not fields["content"]:
            return node
        same = self.known.whole.get(_spelling(node)) if fields.get("id") else None
        number = same[0] if same else self.known.contents.get(content := _encode(fields["content"]))
        if number is None:
            number = self.known.contents[content] = self._next()
            self.new[number] = _stored("part", {"role": role_of(fields), "content": fields["content"]})
            self.known.parts.add(number)
        shell = fields | {"content": Ext(_CONTENT, _encode(number))}
        if isinstance(form, list):
            return Ext(form[0], _encode([*form[1:3], shell, *form[3:]]))
        return {"dict": shell, "pair": [shell.get("role"), shell["content"]], "text": shell["content"]}[form]

    def _next(self) -> int:
        self.count += 1
        return self.count - 1


class _Ranges(NamedTuple):
    code: int
    bounds: list[int]  # A start and an end, again and again.


# Putting them back


def _numbers(reference: Ext) -> Iterator[int]:
    bounds = _decode(reference.data)
    return chain.from_iterable(map(range, bounds[::2], bounds[1::2]))


def references(values: Iterable[Serialized]) -> tuple[set[int], set[int]]:
    """Return the numbers of the messages that these values need, and of those that they need for their content."""
    found: dict[bool, set[int]] = defaultdict(set)
    waiting = [_decode(data) for kind, data in values if kind == WITH_REFERENCES]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict | list):
            waiting += node.values() if isinstance(node, dict) else node
        elif isinstance(node, Ext) and node.code in _HOLDERS:
            waiting.append(_decode(node.data))
        elif isinstance(node, Ext) and node.code in (_RANGES, _PLAIN_RANGES, _CONTENT):
            found[node.code == _CONTENT].update([_decode(node.data)] if node.code == _CONTENT else _numbers(node))
    return found[False] | found[True], found[True]


Restored = Serialized | list[Message]


def restored(serialized: Serialized, loaded: Mapping[int, Message]) -> Restored:
    """Return a value as LangGraph's serializer wrote it, or its messages if it is a list of nothing else."""
    if serialized[0] != WITH_REFERENCES:
        return serialized
    match tree := _decode(serialized[1]):
        case [Ext() as only] if only.code == _RANGES and loaded.keys() >= set(_numbers(only)):
            return list(map(loaded.__getitem__, _numbers(only)))
    return "msgpack", _encode(_restored(tree, loaded))


def deserialized(serde: SerializerProtocol, value: Restored) -> Any:
    """Make a value's objects. Validating a long conversation again would be most of a turn's time.

    So of each of LangChain's classes the serializer makes the first message, and the others are made as pickle would.
    """
    if not isinstance(value, list):
        return serde.loads_typed(value)
    if type(serde) is not JsonPlusSerializer:
        return serde.loads_typed(("msgpack", _encode([each.node for each in value])))
    made: list[Any] = []
    first: dict[str, tuple[Any, set[str]]] = {}
    for each in value:
        if each.kind in first:
            own, given = first[each.kind]
            made.append(item := own.__new__(own))
            item.__setstate__(
                {
                    "__dict__": _decode(each.spelling)[2],
                    "__pydantic_fields_set__": given.copy(),
                    "__pydantic_extra__": {},
                    "__pydantic_private__": None,
                }
            )
        else:
            made.append(item := serde.loads_typed(("msgpack", _encode(each.node))))
            if _unchanged([item], [each]) and (item.__pydantic_extra__, item.__pydantic_private__) == ({}, None):
                first[each.kind] = type(item), item.model_fields_set
    return made


def _restored(node: Any, loaded: Mapping[int, Message]) -> Any:
    if isinstance(node, dict):
        return {name: _restored(part, loaded) for name, part in node.items()}
    if isinstance(node, list):
        items = list(chain.from_iterable(_items(item, loaded) for item in node))
        return _mended(items) if _Missing in set(map(type, items)) else items
    if isinstance(node, Ext) and node.code == _CONTENT:
        return found.fields["content"] if (found := loaded.get(_decode(node.data))) else MARKER
    if isinstance(node, Ext) and node.code in _HOLDERS:
        return Ext(node.code, _encode(_restored(_decode(node.data), loaded)))
    return node


class _Missing:
    """In the place of a message that is gone."""


_MISSING = _Missing()


def _items(item: Any, loaded: Mapping[int, Message]) -> list[Any]:
    if not (isinstance(item, Ext) and item.code in (_RANGES, _PLAIN_RANGES)):
        return [_restored(item, loaded)]
    found = map(loaded.get, _numbers(item))
    return [_MISSING if each is None else each.node if item.code == _RANGES else each.fields for each in found]


def _mended(items: list[Any]) -> list[Any]:
    """Leave out the messages that are gone, as from an old backup, so that each tool call still has its result."""
    mended, called, open_ = [], set(), []
    for item, following in zip(items, [*items[1:], None], strict=True):
        fields = {} if item is _MISSING else (_parsed(item, listed=False) or ("", {}))[1]
        if (answered := fields.get("tool_call_id")) is None and item is not _MISSING:
            open_ = [call.get("id") for call in fields.get("tool_calls") or () if isinstance(call, dict)]
            called.update(open_)
        open_ = [each for each in open_ if each != answered]
        if item is not _MISSING and (answered is None or answered in called):
            mended.append(item)
        goes_on = following is _MISSING or "tool_call_id" in (_parsed(following, listed=False) or ("", {}))[1]
        if item is _MISSING and not goes_on:
            mended += [_result(each, like=mended[-1]) for each in open_]
            open_ = []
    return mended


def _result(call_id: Any, like: Any) -> Any:
    fields = {"content": MARKER, "tool_call_id": call_id}
    if isinstance(like, Ext):
        return Ext(like.code, _encode(["langchain_core.messages.tool", "ToolMessage", fields, "model_validate_json"]))
    return {"role": "tool"} | fields


class Cache:
    """The whole messages of the threads in use, so that a turn reads only the new ones.

    Only a forget, a redaction or a restore changes such a record, and each moves the ledger, which empties this.
    A thread's stamp tells whether its numbers were used again, in data that was put back.
    """

    def __init__(self) -> None:
        self._turn, self._mark = threading.Lock(), -1
        self._by_stamp: OrderedDict[str, dict[int, Message]] = OrderedDict()
        self._sizes: Counter[str] = Counter()

    def get(self, stamp: str, mark: int) -> Mapping[int, Message]:
        with self._turn:
            if mark != self._mark:
                self._mark, self._by_stamp, self._sizes = mark, OrderedDict(), Counter()
            return dict(self._by_stamp.get(stamp, {}))

    def add(self, stamp: str, mark: int, messages: Mapping[int, Message]) -> None:
        with self._turn:
            if mark != self._mark:  # Another thread has seen a forget since they were read.
                return
            self._by_stamp.setdefault(stamp, {}).update(messages)
            self._by_stamp.move_to_end(stamp)
            self._sizes[stamp] += sum(3 * len(each.spelling) + 1000 for each in messages.values())
            while self._sizes.total() > _MOST_CACHED:
                del self._sizes[self._by_stamp.popitem(last=False)[0]]

    def restamp(self, old: str, new: str) -> None:
        with self._turn:
            if old in self._by_stamp:
                self._by_stamp[new], self._sizes[new] = self._by_stamp.pop(old), self._sizes.pop(old, 0)
