"""The removal of memories from all four places in which mem0 keeps them, and the account of what stays."""

from collections import defaultdict
from collections.abc import Collection as Many
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unghost.backends.mem0 import messages, values
from unghost.backends.mem0.history import ENTITY, MESSAGE, OWNERLESS, SOURCE, Change, History, Kept
from unghost.backends.mem0.messages import Fate, Provenance
from unghost.backends.mem0.vectors import Collection, Point
from unghost.backends.vacuum import vacuum
from unghost.errors import BackendError


@dataclass(frozen=True)
class Parts:
    memories: Collection
    entities: Collection
    history: History
    trust_history: bool


def find(parts: Parts, ids: Many[str]) -> dict[str, tuple[Point | None, list[Change]]]:
    """Return each memory with its history, and raise if the two disagree.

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


def unstored(parts: Parts) -> tuple[set[str], set[str]]:
    """Return the memories whose texts only the history has: those that mem0 deleted, and those that it did not."""
    found = parts.history.ids_with_text() - {point.id for point in parts.memories.all()}
    live = parts.history.live_ids()
    return found - live, found & live


def forget(parts: Parts, ids: Many[str], conversations: Many[str]) -> None:
    """Remove these memories and conversations, with the history, messages and entities that go with them.

    The memory itself goes last: until then it can be listed, so an interrupted forget can be run again.
    """
    found, unlinked = find(parts, ids), _unlinked(parts, ids)
    users = {key: values.user_of(entity) for entity, _ in unlinked for key in entity.links}
    made = {key: messages.provenance(*found[key], users.get(key)) for key in found if any(found[key])}
    doomed, kept = _divide_messages(parts, made, conversations)
    for entity, others in unlinked:
        quoted = [key for key in entity.links if key in made and messages.quotes(entity.text, made[key].texts)]
        kept += [Kept(key, ENTITY, entity.id) for key in quoted if others]
    ownerless = (key for key, memory in made.items() if memory.texts and memory.scope is None and not memory.user)
    parts.history.begin_forget(made, doomed, [*kept, *(Kept(key, OWNERLESS, "") for key in ownerless)])
    _relink(parts, unlinked)
    for key, (point, _) in found.items():
        if point:
            parts.memories.delete(key)
    parts.history.end_forget(made)


def purge(parts: Parts, vector_files: Iterable[Path]) -> None:
    """Rewrite the files. A note outlives its message or entity until then, since their bytes do."""
    stale = [note for note in parts.history.kept() if holder_text(parts, note) is None]
    for path in (*vector_files, parts.history.path):
        vacuum(path)
    if stale:
        parts.history.release(stale)
        vacuum(parts.history.path)


def kept_for_others(parts: Parts, memory_id: str) -> list[tuple[str, str]]:
    """List the form and text of each message and entity that outlived this memory and has its text."""
    notes = (note for note in parts.history.kept(memory_id) if note.form in (MESSAGE, ENTITY))
    return [(note.form, text) for note in notes if (text := holder_text(parts, note)) is not None]


def holder_text(parts: Parts, note: Kept) -> str | None:
    """Return the text of the message or entity that a note is about, or None if it is gone."""
    if note.form != ENTITY:
        return parts.history.message(note.holder_id)
    entity = parts.entities.get(note.holder_id)
    return entity.text if entity else None


def _unlinked(parts: Parts, ids: Many[str]) -> list[tuple[Point, list[str]]]:
    """List each entity of these memories, with the links that it keeps: none, unless a stored memory needs it."""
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


def _divide_messages(parts: Parts, made: dict[str, Provenance], whole: Many[str]) -> tuple[set[str], list[Kept]]:
    """Return the messages that go, and a note for each that stays and may give a memory away."""
    conversations = parts.history.conversations()
    doomed = {message.id for scope in whole for message in conversations.pop(scope, [])}
    staying = _staying(parts, made) if conversations and made else {}
    kept = []
    for session_scope, said in conversations.items():
        scope = values.parse_scope(session_scope)
        neighbours = staying.get(frozenset(scope.items()), [])
        for key, memory in made.items():
            for message, fate in messages.fates(scope, said, memory, neighbours).items():
                if fate is Fate.GOES:
                    doomed.add(message)
                else:
                    kept.append(Kept(key, MESSAGE if fate is Fate.QUOTES else SOURCE, message))
    return doomed, [note for note in kept if note.holder_id not in doomed]


def _staying(parts: Parts, forgotten: Many[str]) -> dict[frozenset[tuple[str, str]], list[Provenance]]:
    points = {point.id: point for point in parts.memories.all() if point.id not in forgotten}
    by_scope = defaultdict(list)
    for key, changes in parts.history.changes(points).items():
        by_scope[frozenset(values.scope_of(points[key].payload).items())].append(
            messages.provenance(points[key], changes)
        )
    return by_scope
