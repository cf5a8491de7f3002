"""A record as a person would read it: in passages, each of which can be forgotten without the others.

A passage is a plain record, a message, a line of a memory file, or one value in a thread's state.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from unghost.rules import messages
from unghost.rules.messages import MARKER
from unghost.store.erasure import layouts
from unghost.store.erasure.conversations import BELOW, GONE, Parts, Walk, is_bookkeeping, is_reference
from unghost.store.erasure.layouts import Metadata, RecordLayout


class Passage(NamedTuple):
    text: str
    strings: tuple[str, ...]  # The texts in it, as they are stored.
    message: Any = None

    @property
    def role(self) -> str | None:
        return None if self.message is None else messages.role_of(self.message)


def of(layout: RecordLayout, key: str, value: Any) -> list[Passage]:
    """Return a record's passages. What says nothing, or only that it was redacted, is none."""
    if isinstance(layout, layouts.Conversation):
        layout.walked(key, value, reading := _Reading())
        found = reading.found
    elif layout is layouts.MEMORY_FILE:
        found = [Passage(line.strip(), (line.strip(),)) for line in str(value["text"]).splitlines()]
    else:
        parts = [part for part in layout.content(key, value).parts if not isinstance(part, Metadata)]
        leaves = messages.leaves(parts)
        whole = leaves[0] if len(leaves) == 1 and isinstance(leaves[0], str) else parts[0] if len(parts) == 1 else parts
        return [Passage(messages.rendered(whole), _strings(leaves))]
    return [each for each in found if each.message is not None or each.text not in ("", MARKER)]


def without(layout: RecordLayout, key: str, value: Any, texts: Collection[str], copies: Collection[str]) -> Any:
    """Return a value without the passages that have these texts, or None if nothing of the record is left.

    A thread's steps repeat parts of its messages, such as a tool's arguments. Those that are `copies` go too.
    """
    if isinstance(layout, layouts.Conversation):
        return layout.walked(key, value, Removing(texts, copies))
    if layout is layouts.MEMORY_FILE:
        kept = "".join(line for line in str(value["text"]).splitlines(keepends=True) if line.strip() not in texts)
        return value | {"text": kept} if kept.strip() else None
    return None


def _strings(leaves: list[Any]) -> tuple[str, ...]:
    return tuple(leaf for leaf in leaves if isinstance(leaf, str) and leaf and not messages.is_encoded(leaf))


def _is_whole(item: Any) -> bool:
    """Whether a message is all here, and is not a step's note of one whose content is a record of its own."""
    return not (isinstance(item, dict) and (is_reference(item.get("content")) or item.get("type") == "tool_call"))


def _text_of_leaf(value: Any, name: str) -> str:
    """Show a value with the names of its fields, which may say more than it does."""
    is_an_id = isinstance(value, str) and is_bookkeeping(value) and len(value) > 6
    if name.endswith("__type") or value in ("", MARKER) or is_an_id:
        return ""
    text = messages.rendered(value)
    return f"{name}: {text}" if name and not name.startswith("__") else text


def _tails(text: str) -> set[str]:
    """Return the text of a value as it reads further in. A step may wrap the state, or lack the name of a channel."""
    path, colon, value = text.partition(": ")
    names = path.split(BELOW) if colon else [path]
    return {BELOW.join(names[at:]) + colon + value for at in range(len(names))}


class _Reading(Walk):
    def __init__(self) -> None:
        self.found: list[Passage] = []

    def message(self, item: Any) -> Any:
        if not _is_whole(item):
            return item if item.get("name") in messages.OUR_TOOLS else super().message(item)
        (parts := Parts()).message(item)
        self.found.append(Passage(messages.text_of(item), _strings(parts.said + messages.asides(item)), item))
        return item

    def leaf(self, value: Any, name: str) -> Any:
        self.found.append(Passage(_text_of_leaf(value, name), _strings([value])))
        return value


class Removing(Walk):
    """Empties the messages that have these texts, and takes out each value that has one, with its field."""

    def __init__(self, texts: Collection[str], copies: Collection[str] = ()) -> None:
        self._texts, self._copies = texts, copies
        self._tails = {tail for text in texts for tail in _tails(text)}

    def message(self, item: Any) -> Any:
        if _is_whole(item) and messages.text_of(item) in self._texts:
            return messages.emptied(item)
        return super().message(item)

    def leaf(self, value: Any, name: str) -> Any:
        text = _text_of_leaf(value, name)
        is_chosen = text and (text in self._tails or any(tail in self._texts for tail in _tails(text)))
        return GONE if is_chosen or (isinstance(value, str) and value in self._copies) else value
