"""A tool call that waits, as for an approval, must not run with other arguments than it was made with.

If a forget has edited it, a run that resumes reads it under a name that no tool has. The tool node then answers with
an error, and the model can ask again. Calls that have their results keep their names.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.types import Send

from unghost.rules.messages import EDITED_CALLS

_CANCELLED = "_cancelled_by_a_forget"
_MAX_NAME = 64  # Of a tool, for the providers.


def cancel_edited(values: Collection[Any]) -> None:
    """Rename such calls in place, in the values and writes of a step that were just loaded."""
    if waiting := {identity for value in values for identity in _waiting(value)}:
        for call in _calls(values):
            if call.get("id") in waiting and not call["name"].endswith(_CANCELLED):
                call["name"] = call["name"][: _MAX_NAME - len(_CANCELLED)] + _CANCELLED


def _waiting(value: Any) -> set[str | None]:
    """Return the ids of all the open calls of an edited message, since one approval may have covered them all."""
    answered: set[str | None] = set()
    for item in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(item, ToolMessage):
            is_edited = isinstance(item, AIMessage) and EDITED_CALLS in item.response_metadata
            return {call["id"] for call in item.tool_calls} - answered if is_edited else set()
        answered.add(item.tool_call_id)
    return set()


def _calls(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for value in values:
        match value:
            case {"type": "tool_call", "name": str()}:
                yield value
            case AIMessage(tool_calls=inner) | Send(arg=inner):
                yield from _calls([inner])
            case dict() | list():
                yield from _calls(value.values() if isinstance(value, dict) else value)
