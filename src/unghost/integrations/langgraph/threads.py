"""Reading one thread's records. Nothing here is cached, and the latest step needs no listing."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from unghost import Record
from unghost.errors import DamagedRecord, InvalidInput, WriteRefused
from unghost.extension import Draft, Extension, warn_if_incomplete
from unghost.integrations.langgraph import thread_format
from unghost.integrations.langgraph.config import Address, address, configurable
from unghost.integrations.langgraph.runs import Pending, Run
from unghost.integrations.langgraph.thread_format import ROOT, Batch, History, Past, Saved, Serialized, Value, Write
from unghost.rules import names

_T = TypeVar("_T")

_Writes = list[tuple[str, str, Serialized]]

_GONE = (
    "The step was not saved: the checkpoint that it follows was forgotten or deleted, or never stored. "
    "Start a new run, without a checkpoint_id."
)
_OVERTAKEN = "The item was not saved: this run's thread was forgotten, or the data restored, after the run began."
_NOBODYS = (
    "The subjects function found nobody in the config of a new thread, so no forget would reach it. "
    "Pass the field that it reads, or have it return [] for a thread that is nobody's."
)


class Thread:
    """Lock the home around any calls whose answers must fit together."""

    def __init__(self, home: Extension, thread_id: str) -> None:
        self.home, self.memory = home, home.memory
        self.id = thread_id
        self.namespace = thread_format.namespace(thread_id)

    def header(self) -> tuple[thread_format.Header, tuple[str, ...]] | None:
        """With the thread's subjects. Without a header there is no thread, whatever else is left."""
        record = self.memory.get(thread_format.HEADER, namespace=self.namespace)
        return (thread_format.parse_header(record.value), record.subjects) if record else None

    def life(self) -> str | None:
        found = self.header()
        return found[0].life if found else None

    def records(self) -> list[Record]:
        """Without any that somebody else put there."""
        found = self.memory.records(self.namespace)
        return [
            each
            for each in found
            if each.namespace == self.namespace and thread_format.kind(each.key) in thread_format.KINDS
        ]

    def latest(self, ns: str) -> str | None:
        return self._read(thread_format.latest_key(ns), str)

    def checkpoint(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        return self._read(thread_format.checkpoint_key(ns, checkpoint_id), Saved) if checkpoint_id else None

    def past(self, ns: str, checkpoint_id: str) -> Past | None:
        return self._read(thread_format.past_key(ns, checkpoint_id), Past)

    def has(self, key: str) -> bool:
        return self.memory.read(key, namespace=self.namespace) is not None

    def batches(self, saved: Saved) -> list[Batch]:
        found = (self._read(thread_format.batch_key(saved.ns, saved.id, number), Batch) for number in count())
        return [batch for batch in takewhile(bool, found) if batch]

    def batch_count(self, ns: str, checkpoint_id: str) -> int:
        """Their numbers have no gaps. Counting one by one would be quadratic in a wide fan-out."""

        def free(number: int) -> bool:
            return not self.has(thread_format.batch_key(ns, checkpoint_id, number))

        bound = 1
        while not free(bound - 1):
            bound *= 2
        return bisect_left(range(bound - 1), True, lo=bound // 2, key=free)

    def writes(self, saved: Saved) -> list[Write]:
        """A task's first word on an index stands, except for an error, interrupt or resume, whose last does."""
        found: dict[tuple[str, int], tuple[tuple[str, str, int], Write]] = {}
        for batch in self.batches(saved):
            for index, channel, value in batch.writes:
                if index < 0 or (batch.task_id, index) not in found:
                    order = writes_sort_key(batch.task_path, batch.task_id, index)
                    found[batch.task_id, index] = order, (batch.task_id, channel, value)
        return [write for _, write in sorted(found.values(), key=lambda each: each[0])]

    def history(self, ns: str, checkpoint_id: str | None, channels: Iterable[str]) -> Past:
        """What rebuilds these channels in a child of this checkpoint."""
        found = {channel: History(None, []) for channel in channels}
        wanted, seen = dict(found), set()
        while wanted and checkpoint_id and checkpoint_id not in seen:
            seen.add(checkpoint_id)
            saved = self.checkpoint(ns, checkpoint_id)
            step = self._step(saved, wanted) if saved else self.past(ns, checkpoint_id) or {}
            for channel in step.keys() & wanted.keys():
                found[channel].writes[:0] = step[channel].writes
                if step[channel].seed is not None:
                    wanted.pop(channel).seed = step[channel].seed
            checkpoint_id = saved.parent if saved else None
        return found

    def serialized(self, value: Value) -> Serialized:
        found = self._read(value, tuple[str, bytes]) if isinstance(value, str) else value
        if found is None:
            raise DamagedRecord("A value of this checkpoint was forgotten apart from its thread. Delete the thread.")
        return found

    def _step(self, saved: Saved, channels: Iterable[str]) -> Past:
        writes = self.writes(saved)
        return {name: History(saved.values.get(name), [w for w in writes if w[1] == name]) for name in channels}

    def _read(self, key: str, shape: type[_T]) -> _T | None:
        value = self.memory.read(key, namespace=self.namespace)
        return None if value is None else thread_format.parse(value, shape)


def checkpoints(records: Iterable[Record]) -> list[tuple[str, Saved]]:
    """With their threads' ids, newest first."""
    listed = [record for record in records if len(record.namespace) == 2]
    ids = {
        each.namespace: thread_format.parse_header(each.value).thread_id
        for each in listed
        if each.key == thread_format.HEADER
    }
    found = [
        (ids[record.namespace], thread_format.parse(record.value, Saved))
        for record in listed
        if record.namespace in ids and thread_format.kind(record.key) == "checkpoint"
    ]
    return sorted(found, key=lambda each: each[1].id, reverse=True)


# From records to what LangGraph reads: fetched with the home locked, and deserialized after that.


class Fetched(NamedTuple):
    at: Address
    saved: Saved
    values: dict[str, Serialized]
    writes: _Writes


def fetch(thread: Thread, at: Address) -> Fetched | None:
    saved = thread.checkpoint(at.ns, at.checkpoint_id or thread.latest(at.ns))
    if saved is None:
        return None
    values = {name: thread.serialized(value) for name, value in saved.values.items()}
    return Fetched(at._replace(checkpoint_id=saved.id), saved, values, _fetched(thread, thread.writes(saved)))


def to_tuple(serde: SerializerProtocol, found: Fetched) -> CheckpointTuple:
    at, saved, values, writes = found
    checkpoint = serde.loads_typed(saved.rest)
    checkpoint["channel_versions"] = saved.versions
    checkpoint["channel_values"] = {name: serde.loads_typed(value) for name, value in values.items()}
    parent = at._replace(checkpoint_id=saved.parent).config() if saved.parent else None
    return CheckpointTuple(at.config(), checkpoint, serde.loads_typed(saved.metadata), parent, _loaded(serde, writes))


def matching(
    home: Extension,
    serde: SerializerProtocol,
    config: RunnableConfig | None,
    wanted: Mapping[str, Any],
    before: RunnableConfig | None,
) -> Iterator[Address]:
    """Newest first. A config without a checkpoint_ns takes in the subgraphs, and no config every thread."""
    at = address(config) if config else None
    one_ns = configurable(config).get("checkpoint_ns") is not None
    bound = configurable(before).get("checkpoint_id")
    for thread_id, saved in checkpoints(Thread(home, at.thread_id).records() if at else home.memory.records(ROOT)):
        if at and ((one_ns and saved.ns != at.ns) or at.checkpoint_id not in (None, saved.id)):
            continue
        if bound and saved.id >= str(bound):
            continue
        metadata = serde.loads_typed(saved.metadata) if wanted else {}
        if all(metadata.get(name) == value for name, value in wanted.items()):
            yield Address(thread_id, saved.ns, saved.id)


def delta_history(
    home: Extension, serde: SerializerProtocol, at: Address, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    thread = Thread(home, at.thread_id)
    with home.locked():
        saved = thread.checkpoint(at.ns, at.checkpoint_id or thread.latest(at.ns)) if thread.header() else None
        past = thread.history(at.ns, saved.parent if saved else None, channels)
        writes = {name: _fetched(thread, history.writes) for name, history in past.items()}
        seeds = {name: thread.serialized(history.seed) for name, history in past.items() if history.seed}
    found = {name: DeltaChannelHistory(writes=_loaded(serde, each)) for name, each in writes.items()}
    for name, seed in seeds.items():
        found[name]["seed"] = serde.loads_typed(seed)
    return found


def _fetched(thread: Thread, writes: list[Write]) -> _Writes:
    return [(task, channel, thread.serialized(value)) for task, channel, value in writes]


def _loaded(serde: SerializerProtocol, writes: _Writes) -> list[tuple[str, str, Any]]:
    return [(task, channel, serde.loads_typed(value)) for task, channel, value in writes]


# Storing a step in one transaction, with the home locked.
#
# Every record of a thread names all of the thread's subjects, so a forget takes the thread whole or not at all.


def put_checkpoint(thread: Thread, run: Run, at: Address, step: list[Draft], subjects: tuple[str, ...] | None) -> None:
    """`step` is the checkpoint, then its blobs."""
    assert at.checkpoint_id
    early = run.waiting.pop(at, [])
    drafts = [step[0].changed(since=run.mark), *step[1:], *_numbered(thread, at, early)]
    newest = thread.latest(at.ns) if thread.has(thread_format.HEADER) else None
    if newest is None or newest < at.checkpoint_id:
        drafts.append(thread_format.draft(thread_format.latest_key(at.ns), at.checkpoint_id, thread.namespace))
    joining = tuple(subject for pending in early for subject in pending.subjects)
    _commit(thread, run, drafts, (joining or None) if subjects is None else subjects + joining)


def require_parent(thread: Thread, run: Run, parent: Address, *, fork: bool) -> None:
    """`update_state` forks by repeating a kept checkpoint, so what was kept of their parent is enough for that."""
    if parent.checkpoint_id is None:
        return
    keys = (
        [thread_format.checkpoint_key, thread_format.past_key]
        if fork and run.mark is None
        else [thread_format.checkpoint_key]
    )
    if not (thread.has(thread_format.HEADER) and any(thread.has(key(parent.ns, parent.checkpoint_id)) for key in keys)):
        run.waiting.pop(parent, None)
        raise WriteRefused(_GONE)


def put_writes(thread: Thread, run: Run, at: Address, pending: Pending) -> None:
    assert at.checkpoint_id
    life = thread.life()
    _require_life(run, life)
    if life and thread.has(thread_format.checkpoint_key(at.ns, at.checkpoint_id)):
        marked = pending._replace(batch=pending.batch.changed(since=run.mark))
        _commit(thread, run, _numbered(thread, at, [marked]), pending.subjects)
    else:
        mark = thread.memory.mark() if run.mark is None else run.mark
        run.wait(at, pending._replace(batch=pending.batch.changed(since=mark)))


def require_current(thread: Thread, run: Run, subjects: tuple[str, ...]) -> None:
    """What the run's next checkpoint will have to pass, without writing anything."""
    if run.mark is None:
        return
    if run.life not in (None, thread.life()):
        raise WriteRefused(_OVERTAKEN)
    probe = thread_format.draft(thread_format.HEADER, {}, thread.namespace).changed(subjects=subjects, since=run.mark)
    try:
        thread.home.admit(probe)
    except WriteRefused:
        raise WriteRefused(_OVERTAKEN) from None


def copy(source: Thread, target: Thread) -> None:
    found = source.header()
    if found is None:
        return
    if target.header():
        raise InvalidInput("The target thread already has checkpoints. Delete it first, or copy to a new one.")
    records = [record for record in source.records() if record.key != thread_format.HEADER]
    _commit(target, Run(), [thread_format.draft(each.key, each.value, target.namespace) for each in records], found[1])


def _numbered(thread: Thread, at: Address, batches: list[Pending]) -> list[Draft]:
    assert at.checkpoint_id
    first = thread.batch_count(at.ns, at.checkpoint_id) if batches and thread.has(thread_format.HEADER) else 0
    return [
        draft
        for number, (batch, blobs, _) in enumerate(batches, first)
        for draft in (batch.changed(key=thread_format.batch_key(at.ns, at.checkpoint_id, number)), *blobs)
    ]


def _require_life(run: Run, life: str | None) -> None:
    if run.life not in (None, life):
        run.waiting.clear()
        raise WriteRefused(_GONE)


def _commit(thread: Thread, run: Run, drafts: list[Draft], subjects: tuple[str, ...] | None) -> None:
    header, had = thread.header() or (None, ())
    _require_life(run, header.life if header else None)
    everyone = names.subjects(had + (subjects or ()))
    if header is None:
        if subjects is None:
            raise InvalidInput(_NOBODYS)
        _forget_remains(thread)
        header = thread_format.Header(thread_format.FORMAT, thread.id, os.urandom(16).hex())
        drafts = [thread_format.draft(thread_format.HEADER, header, thread.namespace), *drafts]
    elif len(everyone) > len(had):
        # An update keeps a record's key, so the newcomer's forget also reaches it in earlier backups.
        drafts = [
            thread_format.draft(record.key, record.value, thread.namespace) for record in thread.records()
        ] + drafts
    try:
        thread.home.put([draft.changed(subjects=everyone) for draft in drafts])
    except WriteRefused as error:
        raise WriteRefused(f"The step was not saved, because of a forget or a restore. {error}") from None
    run.saw(header.life)


def _forget_remains(thread: Thread) -> None:
    """Data restored from before somebody joined writes on without their name, and their forget leaves that."""
    if remains := thread.records():
        warn_if_incomplete(thread.home.revise(forget=[(record.namespace, record.key) for record in remains]))
