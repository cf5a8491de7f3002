"""Reading one thread's records. Nothing here is cached, and the latest step needs no listing."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from unghost import Record
from unghost.errors import DamagedRecord
from unghost.extension import Extension
from unghost.integrations.langgraph import thread_format
from unghost.integrations.langgraph.config import Address, address, configurable
from unghost.integrations.langgraph.thread_format import ROOT, Batch, History, Past, Saved, Serialized, Value, Write

_T = TypeVar("_T")

_Writes = list[tuple[str, str, Serialized]]


class Thread:
    """Hold the home around any calls whose answers must fit together."""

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


# From records to what LangGraph reads: fetched with the home held, and deserialized after it is let go.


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
