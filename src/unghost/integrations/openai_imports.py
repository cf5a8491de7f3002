"""A session of another store as the records that `UnghostSession` keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

from unghost.extension import Draft
from unghost.integrations import openai
from unghost.rules.names import Namespace


class ImportedSession:
    def __init__(self, session_id: str, items: Sequence[Any], within: Namespace) -> None:
        self.namespace, self._items = openai.namespace_of(session_id, within), items

    def is_in(self, stored: Mapping[str, Any]) -> bool:
        return self._shared(stored) == len(self._items)

    def lacking(self, stored: Mapping[str, Any]) -> list[Draft] | None:
        """Return the later items and the head, or None unless the home has just the session's beginning."""
        head, shared = stored.get(openai.HEAD), self._shared(stored)
        if stored and not (_field(head, "length") == shared == len(stored) - 1):
            return None
        later = list(enumerate(self._items))[shared:]
        items = [openai.draft(openai.item_key(number), {"item": item}, self.namespace) for number, item in later]
        return [*items, openai.head_draft(openai.Head(len(self._items), (), _field(head, "epoch")), self.namespace)]

    def _shared(self, stored: Mapping[str, Any]) -> int:
        """Count the items at the start that the home has too."""
        differing = (n for n, item in enumerate(self._items) if _field(stored.get(openai.item_key(n)), "item") != item)
        return next(differing, len(self._items))


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) and value.get("v") == openai.VERSION else None
