"""For the OpenAI Agents SDK: a session whose items are kept in a `Memory`, and tools that forget."""

# ruff: noqa: E402
from unghost.extras import require

require("agents", "openai")

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote
from weakref import WeakSet

import msgspec
from agents import FunctionTool, RunContextWrapper, TResponseInputItem
from agents.memory import SessionSettings, await_session_mutation, coerce_session_settings, resolve_session_limit

from unghost import AsyncMemory, Memory, Record, extension
from unghost.errors import DamagedRecord, InvalidInput, StorageError, WriteRefused
from unghost.extension import UNTOLD, Draft, Extension, Person, Run, in_thread, warn_if_incomplete
from unghost.integrations import tools
from unghost.integrations.runs import run_in
from unghost.rules import names

__all__ = ["UnghostSession", "forget_tools"]

_sessions_runs: WeakSet[Run] = WeakSet()  # Those whose conversation an `UnghostSession` keeps.


_Run = RunContextWrapper[Any] | None
_ADVICE = "Give UnghostSession subjects=[user_id], or subjects=[] if the conversation is nobody's."
_STALE = (
    "The session was cleared or forgotten after this object read it, and a compaction may repeat what was "
    "forgotten, so it was not saved. Make a new UnghostSession, and a new compacting session around it."
)

LABEL = "openai-sessions"
VERSION = 1
HEAD = "head"
MAX_GAPS = 64  # Past this many misses, one listing is taken to be cheaper than asking for each number.

_PAGE = 1000
_NUMBER = re.compile("[0-9]{12}")
_TOO_LATE = (
    "The session was cleared or forgotten, or its data restored, after it was read. These items may repeat "
    "what was forgotten, so they were not saved. Start a new run, or read the session again."
)


# One conversation as records: a namespace with numbered items, and a head that counts them.
#
# Each item has a key of its own, so a pop destroys just that one. The head makes the end cheap to find,
# and carries the subjects. An item that was forgotten from outside leaves a gap in the numbers.


class Head(NamedTuple):
    length: int
    subjects: tuple[str, ...]
    epoch: int | None  # Random, and new after each clear or forget. None while no head is stored.


@dataclass
class ReadState:
    """The state in which a writer last knew the session. What it adds may repeat what it saw then."""

    mark: int
    epoch: int | None
    run: Run


def label(session_id: object) -> str:
    """Return a different label for every text, also one that is empty, too long, or equal to another after NFC."""
    if not isinstance(session_id, str):
        raise InvalidInput(f"The session id must be text, not {type(session_id).__name__}.")
    raw = session_id.encode(errors="surrogatepass")
    if 0 < len(raw) <= names.MAX_NAME_BYTES // 3:
        return quote(raw, safe="@:+=,")
    return "#" + hashlib.sha256(raw).hexdigest()


def namespace_of(session_id: object, within: names.NamespaceLike) -> names.Namespace:
    return names.namespace((*names.namespace(within), LABEL, label(session_id)))


@dataclass(frozen=True, repr=False)
class History:
    home: Extension
    namespace: tuple[str, ...]
    subjects: tuple[str, ...]

    def read_state(self, wrapper: _Run) -> ReadState:
        run = run_in(self.home, _runs(wrapper) if wrapper else [])
        _sessions_runs.add(run)
        return self.home.atomically(lambda: ReadState(self.home.memory.mark(), self._head().epoch, run))

    def read(self, limit: int | None) -> list[Any]:
        records = self._listed() if limit is None else self.home.atomically(lambda: self._last(self._head(), limit))
        return list(map(_item, records))

    def add(self, items: Sequence[object], seen: ReadState | None) -> None:
        """Append all of the items or none, in one transaction with the head."""
        checked = [draft(HEAD, {"item": item}, self.namespace) for item in items]  # Encoded before the lock is taken.
        self.home.atomically(lambda: self._append(checked, seen))

    def _append(self, items: list[Draft], seen: ReadState | None) -> None:
        old = self._head()
        if seen and seen.run.ended and (old.epoch is None or old.epoch != seen.epoch):
            return  # It forgot everything, and this conversation with that.
        if seen and seen.epoch not in (None, old.epoch):
            raise WriteRefused(_TOO_LATE)
        new = Head(old.length + len(items), names.subjects(old.subjects + self.subjects), old.epoch or _epoch())
        numbered = [each.changed(key=item_key(n), subjects=new.subjects) for n, each in enumerate(items, old.length)]
        writes = self.home.cleaned(seen.run if seen else None, numbered)
        if new.subjects != old.subjects:  # Whoever joins is in the whole conversation, so it goes as one.
            writes += [draft(record.key, {"item": _item(record)}, self.namespace) for record in self._listed()]
        # The mark is on the head alone: the number of a popped item is used again, which is no late write.
        writes.append(head_draft(new, self.namespace).changed(since=seen.mark if seen else None))
        self.home.put([each.changed(subjects=new.subjects) for each in writes])
        if seen:
            seen.epoch = new.epoch

    def pop(self) -> Any:
        with self.home.locked():
            head = self._head()
            for record in self._last(head, 1):
                item = _item(record)
                warn_if_incomplete(self.home.memory.forget(record.key, namespace=self.namespace))
                # A crash before this leaves a gap, and no more.
                self.home.put([head_draft(head._replace(length=int(record.key)), self.namespace)])
                return item
        return None

    def clear(self, seen: ReadState | None) -> None:
        """`seen` moves past this forget, but never past somebody else's."""
        with self.home.locked():
            head = self._head_despite_damage()
            current = seen is not None and seen.epoch in (None, head.epoch)
            epoch = _epoch() if head.subjects else None
            if head.subjects:  # Or what is added next, by a caller who names none, would be beyond their forget.
                warn_if_incomplete(
                    self.home.start_over(self.namespace, [head_draft(Head(0, head.subjects, epoch), self.namespace)])
                )
            else:
                warn_if_incomplete(self.home.memory.forget_namespace(self.namespace))
            if seen and current:
                seen.mark, seen.epoch = self.home.memory.mark(), epoch

    def _head(self) -> Head:
        if record := self.home.memory.get(HEAD, namespace=self.namespace):
            return Head(_field(record, "length", int), record.subjects, _field(record, "epoch", int))
        left = self._listed()  # None, unless the head alone was forgotten or has expired.
        return Head(int(left[-1].key) + 1, left[-1].subjects, None) if left else Head(0, (), None)

    def _head_despite_damage(self) -> Head:
        """Read the head, or make up an empty one: a damaged head must not stand in the way of a forget."""
        try:
            return self._head()
        except DamagedRecord as error:
            return Head(0, error.whole[-1].subjects if error.whole else self.subjects, None)

    def _last(self, head: Head, limit: int) -> list[Record]:
        found: dict[str, Record] = {}
        end = head.length
        while end and len(found) < limit:
            if head.length - end - len(found) > MAX_GAPS:
                return self._listed()[-limit:]
            numbers = range(max(end - min(limit - len(found), _PAGE), 0), end)
            found |= self.home.get_many(map(item_key, numbers), self.namespace)
            end = numbers.start
        return [found[key] for key in sorted(found)]

    def _listed(self) -> list[Record]:
        own = [record for record in self.home.memory.records(self.namespace) if record.namespace == self.namespace]
        for record in own:
            if record.key == HEAD:
                _field(record, "length", int)  # A newer layout may name its items otherwise.
        return [record for record in own if _NUMBER.fullmatch(record.key)]


def head_draft(head: Head, namespace: names.Namespace) -> Draft:
    fields = {"length": head.length, "epoch": head.epoch or _epoch()}
    return draft(HEAD, fields, namespace).changed(subjects=head.subjects)


def draft(key: str, fields: dict[str, Any], namespace: names.Namespace) -> Draft:
    # Unembedded, or the first search of a person's notes would send all their conversations to the embedder.
    return extension.draft(key, {"v": VERSION, **fields}, namespace, embed=False)


def item_key(number: int) -> str:
    return f"{number:012}"


def _epoch() -> int:
    return 1 + secrets.randbits(52)


def _item(record: Record) -> Any:
    return _field(record, "item", dict)


def _field(record: Record, name: str, kind: type) -> Any:
    value = record.value if isinstance(record.value, dict) else {}
    if isinstance(version := value.get("v"), int) and version > VERSION:
        raise StorageError("The session was written by a newer unghost. Upgrade to use it.")
    if version != VERSION or not isinstance(value.get(name), kind):
        raise StorageError(f"Record {record.ref.id} is among a session's records, but is not one.")
    return value[name]


class UnghostSession:
    """For `Runner.run(..., session=...)`. Items live below `namespace`, and belong to `subjects`.

    The runner passes its run as `wrapper` only if all four methods take it. That is how a run that
    began before a forget is told from one that began after it, also when they share this object.
    """

    def __init__(
        self,
        session_id: str,
        memory: Memory | AsyncMemory,
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = UNTOLD,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        own = namespace_of(session_id, namespace)
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(session_settings or SessionSettings())
        self._history = History(Extension(memory), own, names.subjects(subjects))
        if subjects is UNTOLD or subjects is None:
            self._history.home.without_subjects(_ADVICE)
        self._outside: ReadState | None = None  # The latest read, unless a run made it.
        self._overtaken = False  # Whether such a read ever found that somebody else had cleared or forgotten it.

    async def get_items(self, limit: int | None = None, *, wrapper: _Run = None) -> list[TResponseInputItem]:
        """Return the last `limit` items, oldest first. With None, the settings' limit applies."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int)):
            raise InvalidInput("The limit must be an integer or None.")
        return await in_thread(self._read, limit, wrapper)

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: _Run = None) -> None:
        """Append all or none. Raises `WriteRefused` if the session was forgotten since the caller read it."""
        if not isinstance(items, list | tuple) or not all(isinstance(item, dict) for item in items):
            raise InvalidInput("The items must be a list of dicts.")
        if items:
            await await_session_mutation(self._history.home.write_in_thread(partial(self._add, list(items), wrapper)))

    async def pop_item(self, *, wrapper: _Run = None) -> TResponseInputItem | None:
        """Forget the newest item, and return it."""
        item: TResponseInputItem | None = await await_session_mutation(in_thread(self._history.pop))
        return item

    async def clear_session(self, *, wrapper: _Run = None) -> None:
        """Forget every item. The session keeps its subjects."""
        await await_session_mutation(in_thread(self._clear, wrapper))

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
        earlier, self._outside = self._outside, self._history.read_state(None) if run is None else None
        if earlier and self._outside and earlier.epoch not in (None, self._outside.epoch):
            self._overtaken = True
        self._read_state(run)
        return self._history.read(limit)

    def _add(self, items: list[TResponseInputItem], run: _Run) -> None:
        self._history.add(items, self._read_state(run))

    def _clear(self, run: _Run) -> None:
        self._history.clear(self._read_state(run))

    def _read_state(self, run: _Run) -> ReadState | None:
        """Return the state in which a run first read the session.

        Reading again does not take the old history out of its context.
        """
        if run is None:
            return self._outside
        # Kept on the run, so that it goes along into the copy that a paused run resumes from.
        known: dict[object, ReadState] = vars(run).setdefault("_unghost_sightings", {})
        session = (self._history.home.memory.public_key(), self._history.namespace)
        return known.get(session) or known.setdefault(session, self._history.read_state(run))


def _runs(wrapper: RunContextWrapper[Any]) -> list[Run]:
    """Return the runs that this context has begun. They are kept on its `usage`, which a tool's own context shares."""
    begun: list[Run] = vars(wrapper.usage).setdefault("_unghost_runs", [])
    return begun


def forget_tools(
    memory: Memory | AsyncMemory, *, subjects: Iterable[str], needs_approval: bool = False, embed_messages: bool = False
) -> list[FunctionTool]:
    """Make the five tools. They reach the data of `subjects`, who must be that one user.

    With `needs_approval`, the run pauses for the SDK's approval before it forgets everything.
    """
    home, own = Extension(memory), names.subjects(subjects)
    if not own:
        raise InvalidInput("'subjects' must list the user's own ids.")

    def person(context: RunContextWrapper[Any]) -> Person:
        return Person(home, subjects=own, run=run_in(home, _runs(context)), embed_messages=embed_messages)

    def made(tool: tools.Tool) -> FunctionTool:
        async def call(context: RunContextWrapper[Any], given: str) -> str:
            arguments = None
            with suppress(ValueError, RecursionError):
                arguments = msgspec.json.decode(given or "{}")
            is_saved = any(home.has_run(run) and run in _sessions_runs for run in _runs(context))
            called = tool if is_saved else tools.outside_the_conversation(tool)
            return await in_thread(tools.as_text, called, partial(person, context), arguments)

        asks = needs_approval and tool.name == tools.EVERYTHING
        schema = tools.schema(tool.takes)
        return FunctionTool(tool.name, tool.description, schema, call, strict_json_schema=False, needs_approval=asks)

    return list(map(made, tools.FORGET_TOOLS))
