"""ADK's sessions. Each is a namespace with numbered events, its present state, and a head that counts the events."""

import secrets
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from unghost import AsyncMemory, Memory, Receipt, Record
from unghost.errors import WriteRefused
from unghost.extension import Draft, Run, draft, in_thread, warn_if_incomplete
from unghost.integrations.adk import events, runs
from unghost.integrations.adk.places import (
    HEAD,
    SESSIONS,
    STATE,
    VERSION,
    Places,
    Subjects,
    is_event,
    name_of,
    value_of,
)
from unghost.integrations.adk.runs import Reading, ReadSession
from unghost.rules.names import Namespace, NamespaceLike

_Ids = tuple[str, str, str]  # Of the app, the user and the session.

_REPLACED = (
    "The session was deleted or forgotten after it was read, and this event may repeat what was forgotten, "
    "so it was not saved. Start a new run, or get the session again."
)


class UnghostSessionService(BaseSessionService):
    """For `Runner(session_service=...)`. Sessions live below `namespace`.

    A user's sessions and state belong to `subjects(app_name, user_id)`, which by default is the user's id.
    """

    def __init__(
        self, memory: Memory | AsyncMemory, *, namespace: NamespaceLike = (), subjects: Subjects | None = None
    ) -> None:
        self._places = Places(memory, namespace, subjects)
        self._home = self._places.home

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        ids = (app_name, user_id, (session_id or "").strip() or str(uuid.uuid4()))
        subjects = self._places.subjects(app_name, user_id)
        return await self._home.write_in_thread(partial(self._create, ids, events.by_scope(state or {}), subjects))

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        return await in_thread(self._get, (app_name, user_id, session_id.strip()), config or GetSessionConfig())

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        """List sessions with their state and without their events, the least recently updated first."""
        found = await in_thread(list, self._listed(app_name, user_id))
        return ListSessionsResponse(sessions=sorted(found, key=lambda s: (s.last_update_time, s.user_id, s.id)))

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        return await in_thread(self._state, self._places.user(app_name, user_id))

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Do what `forget_session` does, and log a warning if that is not complete."""
        warn_if_incomplete(await self.forget_session(app_name=app_name, user_id=user_id, session_id=session_id))

    async def forget_session(
        self, *, app_name: str, user_id: str, session_id: str, reference: str | None = None
    ) -> Receipt:
        """Forget a session and the memories that were made from it. The user's state and the app's stay."""
        namespace = self._places.session(app_name, user_id, session_id.strip())
        return await in_thread(lambda: self._home.memory.forget_namespace(namespace, reference=reference))

    async def append_event(self, session: Session, event: Event) -> Event:
        """Save an event without what was forgotten since the session was read. The object gets it unchanged."""
        if event.partial or any(each.id == event.id and each == event for each in session.events):
            return event
        ids, reading = (session.app_name, session.user_id, session.id), runs.of_session(self._home, session)
        runs.enter(reading)
        value = events.packed(event, reading.edits if reading else events.UNEDITED)
        new = draft(HEAD, value, self._places.session(*ids), embed=False)
        is_summary = bool(event.actions.compaction and not (event.content or value["state"]))

        def append() -> None:
            if "app" in value["state"] and (head := self._home.peek(HEAD, new.namespace)):
                self._home.note_writers(STATE, self._places.app(ids[0]), head.subjects)
            self._home.atomically(partial(self._append, ids, new, event.timestamp, reading, is_summary))

        await self._home.write_in_thread(append)
        session.last_update_time = event.timestamp
        return await super().append_event(session, event)

    def _create(self, ids: _Ids, state: dict[str, Any], subjects: tuple[str, ...]) -> Session:
        namespace = self._places.session(*ids)
        fields = {"length": 0, "epoch": secrets.randbits(52), "updated": time.time()}
        with self._home.locked():
            if self._home.peek(HEAD, namespace):
                raise AlreadyExistsError("A session with this id already exists.")
            if self._home.memory.records(namespace, limit=1):  # Its head alone was forgotten, or has expired.
                warn_if_incomplete(self._home.memory.forget_namespace(namespace))
            head = _draft(HEAD, fields, namespace, subjects)
            if "app" in state:
                self._home.admit(head)
                self._home.note_writers(STATE, self._places.app(ids[0]), subjects)
            self._home.put([head, *self._changed_states(ids, state, subjects)])
            return self._session(ids, fields, *self._begin())

    def _append(self, ids: _Ids, event: Draft, at: float, reading: Reading | None, is_summary: bool) -> None:
        record = self._home.peek(HEAD, event.namespace)
        if record is None or (reading and reading.epoch != _head(record)["epoch"]):
            if reading and reading.run.ended:
                return  # It forgot everything, and this conversation with that.
            raise WriteRefused(_REPLACED) if record else SessionNotFoundError("The session was not found.")
        head, subjects = _head(record), record.subjects
        if is_summary and reading and reading.edits != _edits(self._home.memory.records(event.namespace), head):
            return  # It may have what was forgotten in other words. ADK summarizes again after the next turn.
        numbered = event.changed(key=f"{head['length']:012}", subjects=subjects)
        clean = self._home.cleaned(reading.run if reading else None, [numbered])
        # The state takes its changes from the cleaned event, so that it gets nothing that the event lost.
        deltas, length = _deltas(clean[0]) if clean else {}, head["length"] + 1
        if clean != [numbered]:
            length += 1  # A missing number shows that the stored conversation is not the one that the model saw.
            given = _deltas(event).get("app", {})  # The cleaning may have taken other users' words from these.
            deltas["app"] = {
                key: value for key, value in deltas.get("app", {}).items() if (key, value) in given.items()
            }
        new = _draft(HEAD, head | {"length": length, "updated": at}, event.namespace, subjects)
        marked = new.changed(since=reading.mark if reading else None)
        self._home.put([*clean, *self._changed_states(ids, deltas, subjects), marked])

    def _scopes(self, ids: _Ids) -> dict[str, Namespace]:
        places = self._places
        return {"session": places.session(*ids), "app": places.app(ids[0]), "user": places.user(*ids[:2])}

    def _changed_states(self, ids: _Ids, deltas: dict[str, Any], subjects: tuple[str, ...]) -> list[Draft]:
        """Draft each state that changes. The app's is nobody's, or forgetting one user would take it from all."""
        return [
            _draft(STATE, {"state": self._state(place) | deltas[scope]}, place, () if scope == "app" else subjects)
            for scope, place in self._scopes(ids).items()
            if deltas.get(scope)
        ]

    def _state(self, namespace: Namespace) -> dict[str, Any]:
        record = self._home.memory.get(STATE, namespace=namespace)
        return dict(value_of(record, "state")["state"]) if record else {}

    def _begin(self) -> tuple[Run, int]:
        """Begin a run. Call it before reading, so that a forget between the two counts as after the read."""
        return self._home.begin_run(), self._home.memory.mark()

    def _get(self, ids: _Ids, config: GetSessionConfig) -> Session | None:
        begun, records = self._begin(), self._home.memory.records(self._places.session(*ids))
        if (head := next((each for each in records if each.key == HEAD), None)) is None:
            return None
        own, edits = list(filter(is_event, records)), _edits(records, _head(head))
        session = self._session(ids, _head(head), *begun, edits)
        if config.after_timestamp is not None:
            own = [each for each in own if events.stored(each)["about"]["timestamp"] >= config.after_timestamp]
        if config.num_recent_events is not None:
            own = own[max(len(own) - config.num_recent_events, 0) :]
        session.events = [events.unpacked(each, edits) for each in own]
        return session

    def _listed(self, app_name: str, user_id: str | None) -> Iterator[Session]:
        begun, app = self._begin(), self._places.app(app_name)
        for namespace in self._home.namespaces(
            app if user_id is None else self._places.user(app_name, user_id),
            among=lambda each: each[len(app) + 1 : -1] == (SESSIONS,),
            having=lambda record: True,
        ):
            if head := self._home.peek(HEAD, namespace):
                yield self._session((app_name, name_of(namespace[-3]), name_of(namespace[-1])), _head(head), *begun)

    def _session(
        self, ids: _Ids, head: dict[str, Any], run: Run, mark: int, edits: events.Edits = events.UNEDITED
    ) -> Session:
        state = events.merged({scope: self._state(place) for scope, place in self._scopes(ids).items()})
        session = ReadSession(app_name=ids[0], user_id=ids[1], id=ids[2], state=state, last_update_time=head["updated"])
        return session.noting(Reading(run, mark, head["epoch"], ids[:2], edits))


def _head(record: Record) -> dict[str, Any]:
    return value_of(record, "length", "epoch", "updated")


def _edits(records: list[Record], head: dict[str, Any]) -> events.Edits:
    """Count what forgets have done to a session's events. Every further change gives another answer."""
    own = list(filter(is_event, records))
    return head["length"] - len(own), sum(each.ref.version - 1 for each in own)


def _deltas(event: Draft) -> dict[str, Any]:
    return dict(msgspec.json.decode(event.value)["state"])


def _draft(key: str, fields: dict[str, Any], namespace: Namespace, subjects: tuple[str, ...]) -> Draft:
    # Unembedded, or the first search of a person's notes would send all their conversations to the embedder.
    return draft(key, {"v": VERSION, **fields}, namespace, subjects=subjects, embed=False)
