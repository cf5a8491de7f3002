"""Threads and sessions on their way into a home. Each is many records there, which arrive together or not at all.

The integrations know those records. This decides whether they may be written, and whose they are.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from unghost.guard.protocol import Namespace
from unghost.rules import names
from unghost.store import drafts
from unghost.store.drafts import Draft
from unghost.store.guard_port import HomeState


class Original(NamedTuple):
    """A conversation as its store has it. A back end's `export_originals` yields these."""

    key: str
    content: Sequence[Any] = ()  # Its checkpoints or its items, oldest first.
    metadata: Sequence[Any] = ()  # Of each checkpoint.
    owner_field: str = ""  # In the metadata, as the store's URL names it.
    problem: str = ""  # Why it cannot move.


class Conversation(Protocol):
    """An original in an integration's layout. `stored` has the values of the home's records in `namespace`, by key."""

    namespace: Namespace

    def is_in(self, stored: Mapping[str, Any]) -> bool:
        """Whether the home has all of it, and perhaps more."""

    def lacking(self, stored: Mapping[str, Any]) -> list[Draft] | None:
        """Return the drafts that complete it, or None if the home has something that the original does not."""


def layout_of(kind: str) -> Callable[[str, Any, Namespace], Conversation]:
    """Load the integration that keeps a `thread` or a `session`. It raises `MissingExtra` without its framework."""
    if kind == "thread":
        from unghost.integrations.langgraph.imports import ImportedThread

        return ImportedThread
    from unghost.integrations.openai_imports import ImportedSession

    return ImportedSession


class Standing(Enum):
    FORGOTTEN = auto()  # Its namespace or one of its subjects was.
    PRESENT = auto()
    LACKING = auto()  # The home has none of it, or just its beginning.
    DIVERGED = auto()  # The home lacks part of it, and has changed the rest or added to it.


class Plan(NamedTuple):
    standing: Standing
    writes: list[Draft]
    unattributed: bool  # Whether the home then has it without a subject.


class Arrival(NamedTuple):
    conversation: Conversation
    subjects: tuple[str, ...]

    def is_forgotten(self, home: HomeState) -> bool:
        """Whether its namespace or a subject was forgotten.

        A forget of one of its records does not count: that is a prune or a redaction, and the rest is wanted.
        """
        return home.was_forgotten(drafts.draft("(any)", True, self.conversation.namespace, self.subjects))

    def is_copied(self, home: HomeState) -> bool:
        stored = home.records_in(self.conversation.namespace)
        return self.conversation.is_in({record.key: record.value for record in stored})

    def plan(self, home: HomeState) -> Plan:
        """Work out what to write. Every record names all the subjects, so that a forget takes the whole."""
        records = home.records_in(self.conversation.namespace)
        had = [subject for record in records for subject in record.subjects]
        if self.is_forgotten(home):
            return Plan(Standing.FORGOTTEN, [], unattributed=bool(records) and not had)
        stored, everyone = {record.key: record.value for record in records}, names.subjects([*had, *self.subjects])
        new = [] if self.conversation.is_in(stored) else self.conversation.lacking(stored)
        joined = (record for record in records if len(record.subjects) < len(everyone))
        again = [drafts.draft(record.key, record.value, record.namespace).unembedded() for record in joined]
        writes = [each.changed(subjects=everyone) for each in {each.key: each for each in again + (new or [])}.values()]
        if new is None or any(map(home.was_forgotten, writes)):  # The import would pass over that one record.
            return Plan(Standing.DIVERGED, [], unattributed=bool(records) and not had)
        return Plan(Standing.LACKING if writes else Standing.PRESENT, writes, unattributed=not everyone)
