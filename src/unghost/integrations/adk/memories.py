"""ADK's long-term memory. A memory is made from the stored event, never from the caller's copy, and follows it."""

import logging
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai import types

from unghost import AsyncMemory, Memory, Record
from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Draft, draft, in_thread, warn_if_incomplete
from unghost.integrations.adk import events, runs
from unghost.integrations.adk.places import HEAD, VERSION, Places, Subjects, is_event, memory_key, name_of, value_of
from unghost.integrations.adk.runs import Reading
from unghost.rules.messages import MARKER
from unghost.rules.names import Namespace, NamespaceLike

_User = tuple[str, str]  # The app's name and the user's id.
_Said = tuple[Draft, float]  # A memory, and the time of its event.

_DELETED = "/deleted"  # After a memory's key, it makes a name that only `delete_memory` forgets.
_NOT_STORED = (
    "These events are not in a session of this memory, and may have been forgotten, so nothing was saved. "
    "If another service keeps your sessions, give UnghostMemoryService sessions_elsewhere=True."
)


class UnghostMemoryService(BaseMemoryService):
    """For `Runner(memory_service=...)`. Give it the same `namespace` and `subjects` as the session service.

    With `sessions_elsewhere` it takes events as they are given, and cannot tell whether they were forgotten.
    """

    def __init__(
        self,
        memory: Memory | AsyncMemory,
        *,
        namespace: NamespaceLike = (),
        subjects: Subjects | None = None,
        sessions_elsewhere: bool = False,
    ) -> None:
        self._places, self._elsewhere = Places(memory, namespace, subjects), sessions_elsewhere
        self._home = self._places.home

    async def add_session_to_memory(self, session: Session) -> None:
        """Remember each event of the session that has text, unless its memory was forgotten.

        Memories of rewound events are forgotten.
        """
        user, reading = (session.app_name, session.user_id), runs.of_session(self._home, session)
        add = partial(self._add_events, user, session.id, list(session.events), reading, is_whole=True)
        await self._home.write_in_thread(add)

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember these events. `custom_metadata` is ignored, as it is by ADK's own service."""
        reading = runs.of_task(self._home, app_name, user_id)
        add = partial(self._add_events, (app_name, user_id), session_id, list(events), reading, is_whole=False)
        await self._home.write_in_thread(add)

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Remember texts that belong to no session. An entry replaces an earlier one with the same id."""
        user = (app_name, user_id)
        if any(not _text(each.content) for each in memories):
            raise InvalidInput("Each memory must have text. Nothing was saved.")
        new = [self._given(user, each) for each in memories]
        put = partial(self._put, new, runs.of_task(self._home, *user))
        await self._home.write_in_thread(partial(self._home.atomically, put))

    async def search_memory(self, *, app_name: str, user_id: str, query: str) -> SearchMemoryResponse:
        """Return the user's ten best memories, by keywords, and by meaning too if the memory has an embedder."""
        namespace = self._places.memories(app_name, user_id)
        found = await in_thread(self._home.memory.search, query, namespace=namespace) if query.strip() else []
        return SearchMemoryResponse(memories=[_entry(each) for each in found if _fields(each).get("text")])

    async def delete_memory(self, *, app_name: str, user_id: str, memory_id: str | None = None) -> None:
        """Forget one memory. Its session keeps the event, which is not remembered again."""
        if not memory_id:
            raise InvalidInput("Give the id of the memory. Nothing was forgotten.")
        await in_thread(self._delete, (app_name, user_id), memory_id)

    def _add_events(
        self, user: _User, session_id: str | None, given: list[Event], reading: Reading | None, *, is_whole: bool
    ) -> None:
        rewound, namespace = _rewound(given), self._places.memories(*user)
        wanted = [each for each in given if each.id not in rewound and _text(each.content)]
        with self._home.locked():
            if self._elsewhere:
                new = [(self._given(user, _as_entry(each), session_id or ""), each.timestamp) for each in wanted]
            else:
                new = self._from_storage(user, session_id, {each.id for each in wanted}, reading, is_whole)
            self._put(self._unknown(new, namespace), reading if self._elsewhere else None)
            undone = self._home.get_many([memory_key(session_id or "", each) for each in rewound], namespace)
            if undone:
                warn_if_incomplete(self._home.revise([(namespace, key) for key in undone]))

    def _unknown(self, said: list[_Said], namespace: Namespace) -> list[Draft]:
        """Leave out the memories that are stored, and those that were forgotten."""
        known = self._home.get_many([each.key for each, _ in said], namespace)
        new = [(each, at) for each, at in said if each.key not in known]
        gone = self._home.forgotten([*new, *((each.changed(key=each.key + _DELETED), at) for each, at in new)])
        keys = {key.removesuffix(_DELETED) for _, key in gone}
        return [each for each, _ in new if each.key not in keys]

    def _from_storage(
        self, user: _User, session_id: str | None, ids: set[str], reading: Reading | None, is_whole: bool
    ) -> list[_Said]:
        """Draft memories of the stored events that have these ids. A forget may have taken some of a whole session."""
        where = self._places.session(*user, session_id) if session_id else self._places.user(*user)
        records = self._home.memory.records(where)
        found = [each for each in records if is_event(each) and events.stored(each)["about"]["id"] in ids]
        is_there = is_whole and any(each.key == HEAD for each in records)
        if len(found) < len(ids) and not is_there and not (reading and reading.run.ended):
            raise WriteRefused(_NOT_STORED)
        new = []
        for record in found:
            about = events.as_json(_as_entry(event := events.unpacked(record)))
            if (text := _text(event.content)) not in ("", MARKER):
                about["role"] = about.pop("content").get("role")
                value = {"v": VERSION, "said": {"text": text}, "about": about}
                key = memory_key(name_of(record.namespace[-1]), event.id)
                made = draft(key, value, self._places.memories(*user), derived_from=[record.ref])
                new.append((made, record.created_at))
        return new

    def _given(self, user: _User, entry: MemoryEntry, *within: str) -> Draft:
        """Draft a memory that has no stored event. All that the caller chose counts as said."""
        said = {name: part for name, part in events.as_json(entry).items() if part and name != "content"}
        about = {"role": entry.content.role} | ({} if entry.id else {"id": str(uuid.uuid4())})
        value = {"v": VERSION, "said": {"text": _text(entry.content)} | said, "about": about}
        key = memory_key(*within, entry.id or str(about["id"]))
        return draft(key, value, self._places.memories(*user), subjects=self._places.subjects(*user))

    def _put(self, new: list[Draft], reading: Reading | None) -> None:
        if new and reading and reading.run.ended:
            logging.getLogger("unghost").warning("A memory was not saved: its run has forgotten the user.")
        elif new and reading:
            self._home.put([each.changed(since=reading.mark) for each in self._home.cleaned(reading.run, new)])
        elif new:
            self._home.put(new)

    def _delete(self, user: _User, memory_id: str) -> None:
        namespace = self._places.memories(*user)
        with self._home.locked():
            found = [each for each in self._home.memory.records(namespace) if _fields(each).get("id") == memory_id]
            if found:
                # An empty record says that this event is not to be remembered again, in an exported copy too. It goes
                # when the event is redacted, and the forgotten name says so then.
                empty = {"v": VERSION, "said": {}, "about": {}}
                changes = [(each, draft(each.key, empty, namespace, embed=False)) for each in found]
                warn_if_incomplete(self._home.revise([(namespace, each.key + _DELETED) for each in found], changes))


def _text(content: types.Content | None) -> str:
    parts = content.parts if content and content.parts else []
    return "\n".join(part.text for part in parts if part.text and not part.thought)


def _as_entry(event: Event) -> MemoryEntry:
    at = datetime.fromtimestamp(event.timestamp).isoformat()  # In local time, as ADK's own service gives it.
    return MemoryEntry(id=event.id, content=event.content or types.Content(), author=event.author, timestamp=at)


def _fields(record: Record) -> dict[str, Any]:
    value = value_of(record, "said", "about")
    return dict(value["about"] | value["said"])


def _entry(record: Record) -> MemoryEntry:
    fields = _fields(record)
    content = types.Content(role=fields.pop("role", None), parts=[types.Part(text=fields.pop("text"))])
    return MemoryEntry(content=content, **fields)


def _rewound(history: Iterable[Event]) -> set[str]:
    """Return the ids of the events that a rewind has undone."""
    listed, undone = list(history), set[str]()
    while listed:
        if target := listed.pop().actions.rewind_before_invocation_id:
            start = next((at for at, each in enumerate(listed) if each.invocation_id == target), len(listed))
            undone.update(each.id for each in listed[start:])
            del listed[start:]
    return undone
