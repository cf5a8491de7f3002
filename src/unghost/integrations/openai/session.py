"""The SDK's `Session` protocol, and which read each write is judged against."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from agents import RunContextWrapper, TResponseInputItem
from agents.memory import SessionSettings, await_session_mutation, coerce_session_settings, resolve_session_limit

from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Extension
from unghost.integrations.openai.history import LABEL, History, ReadState, label
from unghost.rules import names

if TYPE_CHECKING:
    from unghost import AsyncMemory, Memory

_Run = RunContextWrapper[Any] | None
_STALE = (
    "The session was cleared or forgotten after this object read it, and a compaction may repeat what was "
    "forgotten, so it was not saved. Make a new UnghostSession, and a new compacting session around it."
)


class UnghostSession:
    """For `Runner.run(..., session=...)`. Items live below `namespace`, and belong to `subjects`.

    The runner passes its run as `wrapper` only if all four methods take it. That is how a run that
    began before a forget is told from one that began after it, also when they share this object.
    """

    def __init__(
        self,
        session_id: str,
        memory: "Memory | AsyncMemory",
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = (),
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        own = names.namespace((*names.namespace(namespace), LABEL, label(session_id)))
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or SessionSettings())
        self._history = History(Extension(memory), own, names.subjects(subjects))
        self._outside: ReadState | None = None  # The latest read, unless a run made it.
        self._overtaken = False  # Whether such a read ever found that somebody else had cleared or forgotten it.

    async def get_items(self, limit: int | None = None, *, wrapper: _Run = None) -> list[TResponseInputItem]:
        """The last `limit` items, oldest first. With None, the settings' limit applies."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int)):
            raise InvalidInput("The limit must be an integer or None.")
        return await asyncio.to_thread(self._read, limit, wrapper)

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: _Run = None) -> None:
        """Append all or none. Raises `WriteRefused` if the session was forgotten since the caller read it."""
        if not isinstance(items, list | tuple) or not all(isinstance(item, dict) for item in items):
            raise InvalidInput("The items must be a list of dicts.")
        if items:
            await await_session_mutation(asyncio.to_thread(self._add, list(items), wrapper))

    async def pop_item(self, *, wrapper: _Run = None) -> TResponseInputItem | None:
        """Forget the newest item, and return it."""
        item: TResponseInputItem | None = await await_session_mutation(asyncio.to_thread(self._history.pop))
        return item

    async def clear_session(self, *, wrapper: _Run = None) -> None:
        """Forget every item. The session keeps its subjects."""
        await await_session_mutation(asyncio.to_thread(self._clear, wrapper))

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """`OpenAIResponsesCompactionSession` asks this before it saves a summary. On False it clears, then adds.

        It reads again after the summary is made, and may have made it from a cache of any age. So the latest read,
        by which `add_items` is judged, says nothing of what the summary repeats.
        """
        if self._overtaken:
            raise WriteRefused(_STALE)
        return False

    def _read(self, limit: int | None, run: _Run) -> list[TResponseInputItem]:
        # Taken first, so that a forget between the two counts as after the read.
        earlier, self._outside = self._outside, self._history.read_state() if run is None else None
        if earlier and self._outside and earlier.epoch not in (None, self._outside.epoch):
            self._overtaken = True
        self._read_state(run)
        return self._history.read(limit)

    def _add(self, items: list[TResponseInputItem], run: _Run) -> None:
        self._history.add(items, self._read_state(run))

    def _clear(self, run: _Run) -> None:
        self._history.clear(self._read_state(run))

    def _read_state(self, run: _Run) -> ReadState | None:
        """A run keeps its first, because reading again does not take the old history out of its context."""
        if run is None:
            return self._outside
        # Kept on the run, so that it goes along into the copy that a paused run resumes from.
        known: dict[object, ReadState] = vars(run).setdefault("_unghost_sightings", {})
        session = (self._history.home.memory.public_key(), self._history.namespace)
        return known.get(session) or known.setdefault(session, self._history.read_state())
