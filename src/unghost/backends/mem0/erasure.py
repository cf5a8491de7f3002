"""Removing memories from all four places in which mem0 keeps them, and telling what stays."""

from collections import defaultdict
from collections.abc import Collection as Many
from collections.abc import Sequence
from dataclasses import dataclass

from unghost.backends.mem0 import messages, values
from unghost.backends.mem0.history import Change, History, Kept
from unghost.backends.mem0.messages import Origin
from unghost.backends.mem0.vectors import Collection, Point
from unghost.errors import BackendError


@dataclass(frozen=True)
class Parts:
    memories: Collection
    entities: Collection
    history: History
    trust_history: bool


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
    origins = {key: values.origin(point, changes) for key, (point, changes) in found.items() if point or changes}
    doomed, kept = _divide_messages(parts, origins, conversations)
    unlinked = _unlinked(parts, ids)
    for entity, others in unlinked:
        quoted = [key for key in entity.links if key in origins and messages.quotes(entity.text, origins[key].texts)]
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


def _divide_messages(parts: Parts, origins: dict[str, Origin], whole: Many[str]) -> tuple[set[str], list[Kept]]:
    conversations = parts.history.conversations()
    doomed = {message.id for scope in whole for message in conversations.pop(scope, [])}
    bystanders = _bystanders(parts, origins) if conversations and origins else {}
    kept = []
    for session_scope, said in conversations.items():
        scope = messages.parse_scope(session_scope)
        for key, origin in origins.items():
            going, staying = messages.divide(scope, said, origin, bystanders.get(frozenset(scope.items()), []))
            doomed |= going
            kept += [Kept(key, "message", message) for message in staying]
    return doomed, [note for note in kept if note.holder_id not in doomed]


def _bystanders(parts: Parts, forgotten: Many[str]) -> dict[frozenset[tuple[str, str]], list[Origin]]:
    staying = {point.id: point for point in parts.memories.all() if point.id not in forgotten}
    by_scope = defaultdict(list)
    for key, changes in parts.history.changes(staying).items():
        by_scope[frozenset(messages.scope_of(staying[key].payload).items())].append(
            values.origin(staying[key], changes)
        )
    return by_scope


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
