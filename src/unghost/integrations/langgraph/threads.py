"""Reading one thread's records. The latest step needs no listing, and about four batches of reads."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from unghost import Record, Ref
from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Extension
from unghost.integrations.langgraph import messages, thread_format
from unghost.integrations.langgraph.config import Address, address, configurable, identifier
from unghost.integrations.langgraph.messages import Cache, Loaded, Message, Restored, Serialized, Stored
from unghost.integrations.langgraph.runs import Run
from unghost.integrations.langgraph.thread_format import (
    HEADER,
    ROOT,
    TALLY,
    Batch,
    History,
    Past,
    Saved,
    Tally,
    Value,
    Write,
)
from unghost.rules.messages import text_of
from unghost.rules.names import Namespace

_T = TypeVar("_T")

_Writes = list[tuple[str, str, Restored]]

_VALUE_GONE = (
    "A value of a checkpoint was forgotten, or redacted after this copy of the data was taken. It reads as empty."
)

_MOST_FOLLOWED = 100  # A longer history is listed.
USUAL_BATCHES = 4  # So many of a checkpoint's are asked for with it.


class Threads(NamedTuple):
    """Those of one checkpointer."""

    home: Extension
    within: Namespace
    cache: Cache

    def records(self) -> list[Record]:
        found = self.home.memory.records((*self.within, ROOT))
        return [record for record in found if len(record.namespace) == len(self.within) + 2]

    def atomically(self, thread_id: object, work: "Callable[[Thread], _T]") -> _T:
        """Run a function on one state of a thread. It may be run again."""
        name = identifier(thread_id, "thread_id")
        thread, result = self.home.atomically(lambda: (thread := Thread(self, name), work(thread)))
        if thread.lacks_a_value:
            logging.getLogger("unghost").warning(_VALUE_GONE)
        return result


class Thread:
    """One call's view of a thread. Use it `atomically` or with the home locked, and make a new one each time."""

    def __init__(self, threads: Threads, thread_id: str) -> None:
        self.home, self.memory, self.cache = threads.home, threads.home.memory, threads.cache
        self.id = thread_id
        self.namespace = thread_format.namespace(threads.within, thread_id)
        self._read_ahead: dict[str, Record | None] = {}
        self.lacks_a_value = False
        self.loaded: list[Loaded] = []  # For a run to learn of.

    def read_ahead(self, keys: Iterable[str]) -> None:
        """Fetch these records together, for the calls that follow."""
        if wanted := [key for key in keys if key not in self._read_ahead]:
            self._read_ahead |= dict.fromkeys(wanted) | self.home.get_many(wanted, self.namespace)

    def read_around(self, ns: str, *checkpoint_ids: str | None, besides: Iterable[str] = ()) -> None:
        """Read ahead the thread's own records, and these checkpoints with their writes."""
        keys = [HEADER, TALLY, thread_format.ASIDE, thread_format.latest_key(ns), *besides]
        for each in filter(None, checkpoint_ids):
            keys += [thread_format.checkpoint_key(ns, each)]
            keys += [thread_format.batch_key(ns, each, number) for number in range(USUAL_BATCHES)]
        self.read_ahead(keys)

    def record(self, key: str) -> Record | None:
        self.read_ahead([key])
        return self._read_ahead[key]

    def header(self) -> tuple[thread_format.Header, tuple[str, ...]] | None:
        """Return the header with the thread's subjects. Without a header there is no thread, whatever else is left."""
        record = self.record(HEADER)
        return (thread_format.parse_header(record.value), record.subjects) if record else None

    def tally(self) -> Tally:
        """Read the count of messages, or work it out from their records.

        A thread of format 1 has none. Nor may a number be used again where the record alone was lost.
        """
        if found := self._read(TALLY, Tally):
            return found
        keys = [record.key for record in self.records() if thread_format.kind(record.key) == "message"]
        return Tally(int(keys[-1].partition("/")[2]) + 1 if keys else 0, "")

    def message(self, number: int) -> Stored | None:
        return self._read(thread_format.message_key(number), Stored)

    def messages(self, values: Iterable[Serialized]) -> dict[int, Message]:
        """Load the messages that these values refer to, leaving out any that is gone."""
        numbers, by_content = messages.references(values)
        if not numbers:
            return {}
        stamp, mark = self.tally().stamp, self.memory.mark()
        cached = self.cache.get(stamp, mark)
        keys = {number: thread_format.message_key(number) for number in numbers - cached.keys()}
        self.read_ahead(keys.values())
        records = {number: record for number, key in keys.items() if (record := self.record(key))}
        read = {number: Message.of(thread_format.parse(each.value, Stored)) for number, each in records.items()}
        every = {**cached, **read}
        loaded = {number: every[number] for number in sorted(numbers & every.keys())}
        if stamp:  # One that can expire has to be read, so that the policy can renew it.
            lasting = {n: each for n, each in read.items() if each.is_whole and not records[n].expires_at}
            self.cache.add(stamp, mark, lasting)
        self.loaded.append((loaded, by_content))
        return loaded

    def life(self) -> str | None:
        found = self.header()
        return found[0].life if found else None

    def records(self) -> list[Record]:
        """List the thread's records, without any that somebody else put there."""
        found = self.memory.records(self.namespace)
        return [
            each
            for each in found
            if each.namespace == self.namespace and thread_format.kind(each.key) in thread_format.KINDS
        ]

    def latest(self, ns: str) -> str | None:
        return self._read(thread_format.latest_key(ns), str)

    def aside(self) -> str | None:
        return self._read(thread_format.ASIDE, str)

    def checkpoint(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        return self._read(thread_format.checkpoint_key(ns, checkpoint_id), Saved) if checkpoint_id else None

    def past(self, ns: str, checkpoint_id: str) -> Past | None:
        return self._read(thread_format.past_key(ns, checkpoint_id), Past)

    def has(self, key: str) -> bool:
        return self.record(key) is not None

    def batches(self, saved: Saved) -> list[Batch]:
        found: list[Batch] = []
        for number in count():
            if number == 0 or (number >= USUAL_BATCHES and not number & (number - 1)):
                following = range(number, max(2 * number, USUAL_BATCHES))
                self.read_ahead(thread_format.batch_key(saved.ns, saved.id, each) for each in following)
            if not (batch := self._read(thread_format.batch_key(saved.ns, saved.id, number), Batch)):
                break
            found.append(batch)
        return found

    def batch_count(self, ns: str, checkpoint_id: str) -> int:
        """Count a checkpoint's batches by bisection, since their numbers have no gaps.

        Counting one by one would be quadratic in a wide fan-out.
        """

        def free(number: int) -> bool:
            return not self.has(thread_format.batch_key(ns, checkpoint_id, number))

        bound = 1
        while not free(bound - 1):
            bound *= 2
        return bisect_left(range(bound - 1), True, lo=bound // 2, key=free)

    def writes(self, saved: Saved) -> list[Write]:
        """List a checkpoint's writes in order.

        A task's first word on an index stands, except for an error, interrupt or resume, whose last does.
        """
        found: dict[tuple[str, int], tuple[tuple[str, str, int], Write]] = {}
        for batch in self.batches(saved):
            for index, channel, value in batch.writes:
                if index < 0 or (batch.task_id, index) not in found:
                    order = writes_sort_key(batch.task_path, batch.task_id, index)
                    found[batch.task_id, index] = order, (batch.task_id, channel, value)
        return [write for _, write in sorted(found.values(), key=lambda each: each[0])]

    def history(self, ns: str, checkpoint_id: str | None, channels: Iterable[str]) -> Past:
        """Gather what rebuilds these channels in a child of this checkpoint."""
        found = {channel: History(None, []) for channel in channels}
        wanted, seen = dict(found), set()
        while wanted and checkpoint_id and checkpoint_id not in seen:
            seen.add(checkpoint_id)
            self.read_around(ns, checkpoint_id)
            saved = self.checkpoint(ns, checkpoint_id)
            step = self._step(saved, wanted) if saved else self.past(ns, checkpoint_id) or {}
            for channel in step.keys() & wanted.keys():
                found[channel].writes[:0] = step[channel].writes
                if step[channel].seed is not None:
                    wanted.pop(channel).seed = step[channel].seed
            checkpoint_id = saved.parent if saved else None
        return found

    def values(self, values: Sequence[Value]) -> list[Restored | None]:
        """Return these values with their messages put back, and None for one that is gone."""
        self.read_ahead(thread_format.blob_keys(values))
        stored = list(map(self.serialized, values))
        loaded = self.messages(filter(None, stored))
        self.lacks_a_value |= None in stored
        return [each and messages.restored(each, loaded) for each in stored]

    def serialized(self, value: Value) -> Serialized | None:
        return self._read(value, tuple[str, bytes]) if isinstance(value, str) else value

    def _step(self, saved: Saved, channels: Iterable[str]) -> Past:
        writes = self.writes(saved)
        return {name: History(saved.values.get(name), [w for w in writes if w[1] == name]) for name in channels}

    def _read(self, key: str, shape: type[_T]) -> _T | None:
        return thread_format.parse(record.value, shape) if (record := self.record(key)) else None


def checkpoints(records: Iterable[Record]) -> list[tuple[str, Saved]]:
    """List the checkpoints among these records with their threads' ids, newest first."""
    listed = list(records)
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


# From records to what LangGraph reads: fetched from one state of the thread, and deserialized after that.


class Fetched(NamedTuple):
    at: Address
    saved: Saved
    values: dict[str, Restored]
    writes: _Writes


def fetch(thread: Thread, at: Address) -> Fetched | None:
    """Read a checkpoint with its writes."""
    thread.read_around(at.ns, checkpoint_id := at.checkpoint_id or thread.latest(at.ns))
    saved = thread.checkpoint(at.ns, checkpoint_id)
    if saved is None:
        return None
    writes = thread.writes(saved)
    values = iter(thread.values([*saved.values.values(), *(value for *_, value in writes)]))
    channels = {name: value for name in saved.values if (value := next(values))}
    return Fetched(at._replace(checkpoint_id=saved.id), saved, channels, _with(writes, values))


def _with(writes: list[Write], values: Iterator[Restored | None]) -> _Writes:
    return [(task, channel, value) for task, channel, _ in writes if (value := next(values))]


def to_tuple(serde: SerializerProtocol, found: Fetched) -> CheckpointTuple:
    at, saved, values, writes = found
    checkpoint = serde.loads_typed(saved.rest)
    checkpoint["channel_versions"] = saved.versions
    checkpoint["channel_values"] = {name: messages.deserialized(serde, value) for name, value in values.items()}
    parent = at._replace(checkpoint_id=saved.parent).config() if saved.parent else None
    return CheckpointTuple(at.config(), checkpoint, serde.loads_typed(saved.metadata), parent, _loaded(serde, writes))


def matching(
    threads: Threads,
    serde: SerializerProtocol,
    config: RunnableConfig | None,
    wanted: Mapping[str, Any],
    before: RunnableConfig | None,
    limit: int | None,
) -> Iterator[Address]:
    """Yield the checkpoints that match, newest first.

    A config without a checkpoint_ns takes in the subgraphs, and no config every thread.
    """
    at = address(config) if config else None
    one_ns = configurable(config).get("checkpoint_ns") is not None
    bound = configurable(before).get("checkpoint_id")
    if at and not (at.ns or at.checkpoint_id or wanted or bound) and limit is not None and limit <= _MOST_FOLLOWED:
        for bound in threads.atomically(at.thread_id, partial(_newest, count=limit)):
            yield Address(at.thread_id, "", bound)
    for thread_id, saved in checkpoints(Thread(threads, at.thread_id).records() if at else threads.records()):
        if at and ((one_ns and saved.ns != at.ns) or at.checkpoint_id not in (None, saved.id)):
            continue
        if bound and saved.id >= str(bound):
            continue
        metadata = serde.loads_typed(saved.metadata) if wanted else {}
        if all(metadata.get(name) == value for name, value in wanted.items()):
            yield Address(thread_id, saved.ns, saved.id)


def _newest(thread: Thread, count: int) -> list[str]:
    """Follow the parents from the latest checkpoint, for as long as no other can come between."""
    thread.read_around("")
    found: list[str] = []
    header, checkpoint_id = thread.header(), thread.latest("")
    while header and header[0].lined and len(found) < count and (checkpoint_id or "") > (thread.aside() or ""):
        if (saved := thread.checkpoint("", checkpoint_id)) is None:
            break
        found.append(saved.id)
        checkpoint_id = saved.parent
    return found


def delta_history(
    threads: Threads, serde: SerializerProtocol, at: Address, channels: Sequence[str], run: Run
) -> dict[str, DeltaChannelHistory]:
    def read(thread: Thread) -> tuple[Past, Iterator[Restored | None], list[Loaded]]:
        saved = thread.checkpoint(at.ns, at.checkpoint_id or thread.latest(at.ns)) if thread.header() else None
        past = thread.history(at.ns, saved.parent if saved else None, channels)
        stored = [history.seed for history in past.values() if history.seed]
        stored += [value for history in past.values() for *_, value in history.writes]
        return past, iter(thread.values(stored)), thread.loaded

    past, values, loaded = threads.atomically(at.thread_id, read)
    run.has_read(loaded)
    seeded = [name for name, history in past.items() if history.seed]
    seeds = {name: messages.deserialized(serde, value) for name in seeded if (value := next(values))}
    writes = {name: _with(history.writes, values) for name, history in past.items()}
    found = {name: DeltaChannelHistory(writes=_loaded(serde, each)) for name, each in writes.items()}
    for name, seed in seeds.items():
        found[name]["seed"] = seed
    return found


def _loaded(serde: SerializerProtocol, writes: _Writes) -> list[tuple[str, str, Any]]:
    return [(task, channel, messages.deserialized(serde, value)) for task, channel, value in writes]


def refs(thread: Thread, wanted: Iterable[Any]) -> list[Ref]:
    """Find the records of messages, which must still say what the caller has read."""
    given = [dict(each) if isinstance(each, Mapping | BaseMessage) else {} for each in wanted]
    records = [each for each in thread.records() if thread_format.kind(each.key) == "message"]
    stored = [(thread_format.parse(each.value, Stored).fields, each.ref) for each in records]
    ids = [each.get("id") for each in given]
    found = [(fields["id"], text_of(fields), ref) for fields, ref in stored if fields.get("id") in ids]
    if not (all(ids) and set(ids) <= {identity for identity, *_ in found}):
        raise InvalidInput("A message has no id, or is not saved in this thread. Use those of a finished step.")
    if not {(each["id"], text_of(each)) for each in given} <= {each[:2] for each in found}:
        raise WriteRefused("A message was redacted or changed after you read it. Read the thread again.")
    return [ref for *_, ref in found]
