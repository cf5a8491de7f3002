"""The removal of memories from all four places in which mem0 keeps them, and the account of what stays.

mem0 records no link from a memory to the messages that it came from, so those are found by text and by time.
"""

import re
from collections import defaultdict
from collections.abc import Collection as Many
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from unghost.backends.mem0 import values
from unghost.backends.mem0.history import Change, History, Kept, Message
from unghost.backends.mem0.values import Scope
from unghost.backends.mem0.vectors import Collection, Point
from unghost.errors import BackendError

# `add` saves its messages last, after it has stored the memories and embedded their entities.
_LONGEST_ADD_SECONDS = 300


@dataclass(frozen=True)
class Parts:
    memories: Collection
    entities: Collection
    history: History
    trust_history: bool


@dataclass(frozen=True)
class Origin:
    """What ties one memory to messages."""

    scope: Scope | None  # None after mem0's own delete, since its history does not say whose a memory was.
    texts: Sequence[str]
    inferred_at: str | None  # None if no LLM made it from messages.


def find(parts: Parts, ids: Many[str]) -> dict[str, tuple[Point | None, list[Change]]]:
    """Each memory and its history, which must agree.

    Every configuration shares one history file by default, and each user of a machine has their own. With
    the wrong pair, a forget would clean one half, find nothing left, and call the other half erased.
    """
    found = {key: (parts.memories.get(key), changes) for key, changes in parts.history.changes(ids).items()}
    for point, changes in () if parts.trust_history else found.values():
        if (point and not changes) or (not point and changes and not changes[-1].deleted):
            raise BackendError(
                "Only one of mem0's history and its vector store knows this memory, so the configuration may pair "
                "the wrong two. Check history_db_path. If it is right, add ?trust_history=yes to the URL."
            )
    return found


def forget(parts: Parts, ids: Many[str], conversations: Many[str]) -> None:
    """The memory itself goes last: until then it can be listed, so an interrupted forget can be run again."""
    found = find(parts, ids)
    origins = {key: _origin(point, changes) for key, (point, changes) in found.items() if point or changes}
    doomed, kept = _divide_messages(parts, origins, conversations)
    unlinked = _unlinked(parts, ids)
    for entity, others in unlinked:
        quoted = [key for key in entity.links if key in origins and _quotes(entity.text, origins[key].texts)]
        kept += [Kept(key, "entity", entity.id) for key in quoted if others]
    parts.history.begin_forget(origins, doomed, kept)
    _relink(parts, unlinked)
    for key, (point, _) in found.items():
        if point:
            parts.memories.delete(key)
    parts.history.end_forget(origins)
    drop_stale_notes(parts)


def drop_stale_notes(parts: Parts) -> None:
    parts.history.release([note for note in parts.history.kept() if _held(parts, note) is None])


def kept_for_others(parts: Parts, memory_id: str) -> list[tuple[str, str]]:
    """The form and text of each message and entity that outlived this memory and may give it away."""
    return [(note.form, text) for note in parts.history.kept(memory_id) if (text := _held(parts, note)) is not None]


def _held(parts: Parts, note: Kept) -> str | None:
    if note.form == "message":
        return parts.history.message(note.holder_id)
    entity = parts.entities.get(note.holder_id)
    return entity.text if entity else None


def _unlinked(parts: Parts, ids: Many[str]) -> list[tuple[Point, list[str]]]:
    """Each entity of these memories, with the links that it keeps: none, unless a stored memory needs it."""
    found = []
    for entity in parts.entities.linked_to(list(ids)) if ids else ():
        others = [key for key in entity.links if key not in ids]
        found.append((entity, others if any(parts.memories.get(key) for key in others) else []))
    return found


def _relink(parts: Parts, unlinked: Sequence[tuple[Point, list[str]]]) -> None:
    for entity, others in unlinked:
        if others:
            parts.entities.relink(entity, others)
        else:
            parts.entities.delete(entity.id)


def _divide_messages(parts: Parts, origins: dict[str, Origin], whole: Many[str]) -> tuple[set[str], list[Kept]]:
    conversations = parts.history.conversations()
    doomed = {message.id for scope in whole for message in conversations.pop(scope, [])}
    bystanders = _bystanders(parts, origins) if conversations and origins else {}
    kept = []
    for session_scope, said in conversations.items():
        scope = values.parse_scope(session_scope)
        for key, origin in origins.items():
            going, staying = _divide(scope, said, origin, bystanders.get(frozenset(scope.items()), []))
            doomed |= going
            kept += [Kept(key, "message", message) for message in staying]
    return doomed, [note for note in kept if note.holder_id not in doomed]


def _bystanders(parts: Parts, forgotten: Many[str]) -> dict[frozenset[tuple[str, str]], list[Origin]]:
    staying = {point.id: point for point in parts.memories.all() if point.id not in forgotten}
    by_scope = defaultdict(list)
    for key, changes in parts.history.changes(staying).items():
        by_scope[frozenset(values.scope_of(staying[key].payload).items())].append(_origin(staying[key], changes))
    return by_scope


# Which messages a memory came from. Nothing below does I/O.


def _origin(point: Point | None, changes: Sequence[Change]) -> Origin:
    # mem0 notes a role only when it stores a message as it is, and then it saves no messages.
    inferred_at = changes[0].created_at if changes and changes[0].new and not changes[0].role else None
    if point and point.payload.get("memory_type") == "procedural_memory":  # Nor does it for one of these.
        inferred_at = None
    return Origin(values.scope_of(point.payload) if point else None, values.versions(point, changes), inferred_at)


def _divide(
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
    return {message.id for message in messages if _quotes(message.content, origin.texts)}


def _quotes(content: str, texts: Iterable[str]) -> bool:
    """As whole words and in any case, so that a memory 'tea' does not take a message about a team with it."""
    content = str(content).casefold()
    found = (text for text in (text.strip().casefold() for text in texts) if text and text in content)
    return any(re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", content) for text in found)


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
