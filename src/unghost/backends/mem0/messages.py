"""Which messages a memory came from. mem0 records no link, so this goes by text and by time. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

# `add` saves its messages last, after it has stored the memories and embedded their entities.
_LONGEST_ADD_SECONDS = 300

Scope = dict[str, str]


class Message(NamedTuple):
    id: str
    content: str
    created_at: str | None  # The same for all messages of one `add`.


@dataclass(frozen=True)
class Origin:
    """What ties one memory to messages."""

    scope: Scope | None  # None after mem0's own delete, since its history does not say whose a memory was.
    texts: Sequence[str]
    inferred_at: str | None  # None if no LLM made it from messages.


def scope_of(payload: Mapping[str, Any]) -> Scope:
    return {field: str(payload[field]) for field in ("agent_id", "run_id", "user_id") if payload.get(field)}


def parse_scope(session_scope: str) -> Scope:
    return {field: unquote(value) for field, _, value in (part.partition("=") for part in session_scope.split("&"))}


def quotes(content: str, texts: Iterable[str]) -> bool:
    """As whole words and in any case, so that a memory 'tea' does not take a message about a team with it."""
    content = str(content).casefold()
    found = (text for text in (text.strip().casefold() for text in texts) if text and text in content)
    return any(re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", content) for text in found)


def telling(scope: str, conversations: Mapping[str, Sequence[Message]]) -> list[str]:
    """A conversation's texts. Those that others have too, such as a greeting, are left out if any remain."""
    own = [str(message.content) for message in conversations.get(scope, []) if message.content]
    others = "\0".join(str(message.content) for key, said in conversations.items() if key != scope for message in said)
    return [text for text in own if text not in others] or own


def divide(
    scope: Scope, messages: Sequence[Message], forgotten: Origin, bystanders: Sequence[Origin]
) -> tuple[set[str], set[str]]:
    """Of one conversation's messages that may give the memory away, the ids that go and those that must stay.

    `bystanders` are the memories of this conversation that stay.
    """
    if forgotten.scope is None or not _same_owner(scope, forgotten.scope):
        batch = _batch(messages, forgotten) if forgotten.scope is None else set()
        return set(), _quoting(messages, forgotten) | batch
    if forgotten.scope == scope:
        sources, batch = _sources(messages, forgotten), _batch(messages, forgotten)
    else:
        sources, batch = _quoting(messages, forgotten), set()
    needed = {source for bystander in bystanders if sources for source in _sources(messages, bystander)}
    return (sources | batch) - needed, sources & needed


def _same_owner(one: Scope, other: Scope) -> bool:
    return one == other or ("user_id" in one and one["user_id"] == other.get("user_id"))


def _sources(messages: Sequence[Message], origin: Origin) -> set[str]:
    """An LLM usually rewords, and then any message of that `add` may be the source."""
    quoting, batch = _quoting(messages, origin), _batch(messages, origin)
    return quoting if quoting & batch else quoting | batch


def _quoting(messages: Sequence[Message], origin: Origin) -> set[str]:
    return {message.id for message in messages if quotes(message.content, origin.texts)}


def _batch(messages: Sequence[Message], origin: Origin) -> set[str]:
    """The first messages that were saved after the memory was made."""
    delays = {message.id: _seconds(message.created_at) - _seconds(origin.inferred_at) for message in messages}
    first = min((delay for delay in delays.values() if 0 <= delay <= _LONGEST_ADD_SECONDS), default=None)
    return {message for message, delay in delays.items() if delay == first}


def _seconds(moment: str | None) -> float:
    try:
        return datetime.fromisoformat(str(moment)).timestamp()
    except ValueError:
        return float("nan")  # Which is in no window.
