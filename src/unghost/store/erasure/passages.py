"""A record as a person would read it: in passages, each of which can be forgotten without the others.

A passage is a plain record, a message, a line of a memory file, or one text in a thread's state.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from unghost.rules import messages
from unghost.rules.messages import MARKER
from unghost.store.erasure import layouts
from unghost.store.erasure.conversations import Parts, Walk, is_bookkeeping, is_reference
from unghost.store.erasure.layouts import Metadata, RecordLayout

_SENTENCE = 3  # Words. A shorter text in a thread's state means little without the name of its field.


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
        return layout.walked(key, value, _Removing(texts, copies))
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
    if (
        name == "__type"
        or value in ("", MARKER)
        or (isinstance(value, str) and is_bookkeeping(value) and len(value) > 6)
    ):
        return ""
    text = messages.rendered(value)
    return f"{name}: {text}" if name and len(text.split(maxsplit=_SENTENCE)) < _SENTENCE else text


class _Reading(Walk):
    def __init__(self) -> None:
        self.found: list[Passage] = []

    def message(self, item: Any) -> Any:
        if not _is_whole(item):
            return super().message(item)
        (parts := Parts()).message(item)
        self.found.append(Passage(messages.text_of(item), _strings(parts.said), item))
        return item

    def leaf(self, value: Any, name: str) -> Any:
        self.found.append(Passage(_text_of_leaf(value, name), _strings([value])))
        return value


class _Removing(Walk):
    def __init__(self, texts: Collection[str], copies: Collection[str]) -> None:
        self._texts, self._copies = texts, copies

    def message(self, item: Any) -> Any:
        if _is_whole(item) and messages.text_of(item) in self._texts:
            return messages.emptied(item)
        return super().message(item)

    def leaf(self, value: Any, name: str) -> Any:
        if (isinstance(value, str) and value in self._copies) or (_text_of_leaf(value, name) or None) in self._texts:
            return MARKER if isinstance(value, str) else None
        return value
