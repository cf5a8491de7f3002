"""Which of mem0's saved messages go with a memory, and which may still give it away. Nothing here does I/O.

mem0 records no link between the two. Its LLM sees a session's last ten messages besides the new ones, it usually
rewords, and a fact that is said again makes no new memory. So any message of the session may be a source.

1. A message is deleted only if it is the owner's and quotes the memory.
2. Time is a guess. It can spare a message or put one in doubt, and never deletes one.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from unghost.backends.mem0 import values
from unghost.backends.mem0.history import Change, Message
from unghost.backends.mem0.values import Scope
from unghost.backends.mem0.vectors import Point

# `add` saves its messages last, after it has stored the memories and embedded their entities.
_LONGEST_ADD_SECONDS = 300
_OWN_STAMP = re.compile(r".{19}\.\d{6}\+00:00")
_SENTENCE_BYTES = 24


class Fate(Enum):
    GOES = auto()
    QUOTES = auto()  # It stays, with the memory's text in it.
    MAY_TELL = auto()  # It stays, and may say the same in other words.


@dataclass(frozen=True)
class Provenance:
    """What ties one memory to messages."""

    scope: Scope | None  # None after mem0's own delete, since its history does not say whose a memory was.
    user: str | None  # Which an entity may still tell.
    texts: Sequence[str]
    inferred: bool
    made_at: float | None  # None if the application set the time.


def provenance(point: Point | None, changes: Sequence[Change], entity_user: str | None = None) -> Provenance:
    texts, payload = values.versions(point, changes), point.payload if point else {}
    # mem0 notes a role only when it stores a message as it is. Then it saves no messages, nor for a procedure.
    role = changes[0].role if changes and changes[0].new else payload.get("role")
    inferred = bool(texts) and not role and payload.get("memory_type") != "procedural_memory"
    stamp = str(changes[0].created_at) if changes else ""
    scope = values.scope_of(payload) if point else None
    user = entity_user if scope is None else scope.get("user_id")
    return Provenance(scope, user, texts, inferred, _seconds(stamp) if _OWN_STAMP.fullmatch(stamp) else None)


def fates(
    scope: Scope, said: Sequence[Message], forgotten: Provenance, staying: Sequence[Provenance]
) -> dict[str, Fate]:
    """Decide on one session's messages, leaving out those that have nothing to do with the forgotten memory.

    `staying` are the session's memories that are not being forgotten.
    """
    found = dict.fromkeys((m.id for m in said), Fate.MAY_TELL) if _may_come_from(scope, said, forgotten) else {}
    if not _is_owner(scope, forgotten):
        return found | dict.fromkeys(_quoting(said, filter(_is_distinctive, forgotten.texts)), Fate.QUOTES)
    # A word such as 'en' or 'tea' is in many messages by chance.
    found |= dict.fromkeys(_quoting(said, forgotten.texts), Fate.MAY_TELL)
    whole = {text.strip().casefold() for text in forgotten.texts}
    quoting = {message.id for message in said if str(message.content).strip().casefold() in whole}
    quoting |= _quoting(said, (text for text in forgotten.texts if len(text.encode()) >= values.TELLING))
    needed = {source for other in staying if quoting for source in _likely_sources(said, other)}
    return found | {message: Fate.QUOTES if message in needed else Fate.GOES for message in quoting}


def quotes(content: str, texts: Iterable[str]) -> bool:
    """Look for the texts as whole words in any case, so that a message about a team does not quote 'tea'."""
    content = str(content).casefold()
    found = (text for text in (text.strip().casefold() for text in texts) if text and text in content)
    return any(re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", content) for text in found)


def _is_owner(scope: Scope, memory: Provenance) -> bool:
    return scope == memory.scope or (memory.user is not None and scope.get("user_id") == memory.user)


def _is_distinctive(text: str) -> bool:
    """Tell a sentence, a number or an address from what anybody may say, such as 'Thank you!'."""
    return len(text.encode()) >= (values.TELLING if re.search(r"[\d@]", text) else _SENTENCE_BYTES)


def _may_come_from(scope: Scope, said: Sequence[Message], memory: Provenance) -> bool:
    if not memory.inferred:
        return False
    if memory.scope is not None:
        return scope == memory.scope
    if memory.user is not None:
        return _is_owner(scope, memory)
    return memory.made_at is None or bool(_first_after(said, memory.made_at))


def _likely_sources(said: Sequence[Message], memory: Provenance) -> set[str]:
    quoting = _quoting(said, memory.texts)
    saved_with_it = _first_after(said, memory.made_at) if memory.inferred and memory.made_at else set()
    return quoting if quoting & saved_with_it else quoting | saved_with_it


def _quoting(said: Sequence[Message], texts: Iterable[str]) -> set[str]:
    wanted = list(texts)
    return {message.id for message in said if quotes(message.content, wanted)}


def _first_after(said: Sequence[Message], moment: float) -> set[str]:
    """Return the messages of the first `add` that ended soon after this moment."""
    delays = {message.id: _seconds(message.created_at) - moment for message in said}
    first = min((delay for delay in delays.values() if 0 <= delay <= _LONGEST_ADD_SECONDS), default=None)
    return {message for message, delay in delays.items() if delay == first}


def _seconds(moment: str | None) -> float:
    try:
        return datetime.fromisoformat(str(moment)).timestamp()
    except ValueError:
        return float("nan")  # Which is in no window.
