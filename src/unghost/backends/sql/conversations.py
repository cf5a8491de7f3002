"""The rows of a thread or a session, read as one conversation.

They are decoded as plain data. Nothing is imported or called, whatever classes they name.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from unghost.backends.sql.database import Row
from unghost.guard.protocol import strings_in
from unghost.rules import messages

_RUN_FIELDS = re.compile("source|step|parents|run_id|thread_id|checkpoint_.*|(langgraph|ls|lc)_.*")
_OBJECTS = range(6)  # LangGraph's extensions that hold a module, a class and its arguments.
_UNREADABLE = "Part of it is pickled or encrypted."


class Conversation(NamedTuple):
    value: dict[str, Any]  # For a person to read, in the form of `export --readable`.
    texts: list[str]
    created_at: float | None
    serial: str


def thread(tables: Mapping[str, list[Row]]) -> Conversation:
    """Read every step, since an earlier one still has what a later one trimmed or summarised."""
    (_, steps), *others = tables.items()
    found, moments = _Gathered(), []
    for row in sorted(steps, key=lambda row: row["checkpoint_id"]):
        checkpoint = found.decoded(row["type"], row["checkpoint"])
        if isinstance(checkpoint, dict):
            moments.append(checkpoint.get("ts"))
            found.add(checkpoint.get("channel_values"), moments[-1])
        if isinstance(noted := found.decoded("json", row["metadata"]), dict):
            found.add([part for name, part in noted.items() if not _RUN_FIELDS.fullmatch(name)])
    for _, rows in others:
        for row in sorted(rows, key=lambda row: (row.get("version") or row.get("checkpoint_id"), row.get("idx"))):
            found.add(found.decoded(row["type"], row.get("blob", row.get("value"))))
    return found.conversation(moments[0] if moments else None, min((row["checkpoint_id"] for row in steps), default=""))


def session(tables: Mapping[str, list[Row]]) -> Conversation:
    heads, items, *_ = tables.values()
    found, ordered = _Gathered(), sorted(items, key=lambda row: row["id"])
    for row in ordered:
        if (item := found.decoded("json", row["message_data"])) is not None:
            found.add_message(item, row["created_at"], row["id"])
    # The table counts with AUTOINCREMENT, so no later session starts with this item.
    serial = f"{ordered[0]['id']} {ordered[0]['created_at']}" if ordered else ""
    return found.conversation(heads[0]["created_at"] if heads else None, serial)


class _Gathered:
    def __init__(self) -> None:
        self._messages: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._said: dict[str, None] = {}
        self._other: dict[str, None] = {}
        self._latest: dict[str, Any] = {}  # By id, the message that was last met, since every step repeats it.
        self._opaque = False

    def decoded(self, kind: str | None, raw: Any) -> Any:
        if not isinstance(raw, bytes | str) or kind in ("null", "empty"):
            return raw if isinstance(raw, dict) else None
        with suppress(ValueError, TypeError, RecursionError):
            if kind == "json":
                return msgspec.json.decode(raw)
            if isinstance(raw, bytes) and kind in ("msgpack", "bytes", "bytearray"):
                return _unpacked(raw) if kind == "msgpack" else raw.decode()
        self._opaque = True
        return None

    def add(self, value: Any, at: Any = None) -> None:
        if messages.is_message(value):
            if not isinstance(own := value.get("id"), str) or self._latest.get(own) != value:
                self._latest[str(own)] = value
                self.add_message(value, at, own if isinstance(own, str) else None)
        elif isinstance(value, list) and len(value) == 2 and messages.is_role(value[0]) and isinstance(value[1], str):
            self.add_message({"role": value[0], "content": value[1]}, at, None)
        elif isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                self.add(part, at)
        elif isinstance(value, str) or (type(value) is int and abs(value) >= 1000):
            self._other[str(value)] = None

    def add_message(self, item: Any, at: Any, identity: object) -> None:
        def said(part: Any) -> Any:
            self._said.update(dict.fromkeys(strings_in(part)))
            return part

        messages.message_with(item, said, [])
        said(messages.asides(item))
        role, text = messages.role_of(item), messages.text_of(item)
        self._messages.setdefault((role, text, identity), {"role": role, "text": text, "at": at and str(at)})

    def conversation(self, began: Any, serial: str) -> Conversation:
        state = [text for text in self._other if text not in self._said and not messages.is_encoded(text)]
        value = {"messages": list(self._once_each()), "state": state} | (
            {"unreadable": _UNREADABLE} if self._opaque else {}
        )
        texts = [text for text in (*self._said, *strings_in(state)) if not messages.is_encoded(text)]
        return Conversation(value, texts, _moment(began), serial)

    def _once_each(self) -> Iterator[dict[str, Any]]:
        """Yield each message once. A graph's input has no id yet, and the same message is in the next step with one."""
        numbered = {(role, text) for role, text, identity in self._messages if identity is not None}
        for (role, text, identity), message in self._messages.items():
            if text and (identity is not None or (role, text) not in numbered):
                yield message


def _unpacked(raw: bytes | memoryview) -> Any:
    def arguments(code: int, inner: memoryview) -> Any:
        body = _unpacked(inner)
        return body[2] if code in _OBJECTS and isinstance(body, list) and len(body) > 2 else body

    return msgspec.msgpack.decode(raw, ext_hook=arguments)


def _moment(written: Any) -> float | None:
    """Parse a time as UTC, which both frameworks write although only LangGraph says so."""
    with suppress(ValueError, TypeError):
        moment = datetime.fromisoformat(written)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
