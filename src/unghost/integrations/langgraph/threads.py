"""Reading one thread's records. Nothing here is cached, and the latest step needs no listing."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import count, takewhile
from typing import TypeVar

from langgraph.checkpoint.base import writes_sort_key

from unghost.errors import DamagedRecord
from unghost.integrations.langgraph import thread_format as layout
from unghost.integrations.langgraph.thread_format import Batch, History, Past, Saved, Serialized, Value, Write
from unghost.store.memory import Memory
from unghost.store.records import Record

_T = TypeVar("_T")


class Thread:
    """Hold the home around any calls whose answers must fit together."""

    def __init__(self, memory: Memory, thread_id: str) -> None:
        self.memory = memory
        self.id = thread_id
        self.namespace = layout.namespace(thread_id)

    def header(self) -> tuple[layout.Header, tuple[str, ...]] | None:
        """With the thread's subjects. Without a header there is no thread, whatever else is left."""
        record = self.memory.get(layout.HEADER, namespace=self.namespace)
        return (layout.parse_header(record.value), record.subjects) if record else None

    def life(self) -> str | None:
        found = self.header()
        return found[0].life if found else None

    def records(self) -> list[Record]:
        """Without any that somebody else put there."""
        found = self.memory.records(self.namespace)
        return [each for each in found if each.namespace == self.namespace and layout.kind(each.key) in layout.KINDS]

    def latest(self, ns: str) -> str | None:
        return self._read(layout.latest_key(ns), str)

    def checkpoint(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        return self._read(layout.checkpoint_key(ns, checkpoint_id), Saved) if checkpoint_id else None

    def past(self, ns: str, checkpoint_id: str) -> Past | None:
        return self._read(layout.past_key(ns, checkpoint_id), Past)

    def has(self, key: str) -> bool:
        return self.memory.read(key, namespace=self.namespace) is not None

    def batches(self, saved: Saved) -> list[Batch]:
        found = (self._read(layout.batch_key(saved.ns, saved.id, number), Batch) for number in count())
        return [batch for batch in takewhile(bool, found) if batch]

    def batch_count(self, ns: str, checkpoint_id: str) -> int:
        """Their numbers have no gaps. Counting one by one would be quadratic in a wide fan-out."""

        def free(number: int) -> bool:
            return not self.has(layout.batch_key(ns, checkpoint_id, number))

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
        return None if value is None else layout.parse(value, shape)


def checkpoints(records: Iterable[Record]) -> list[tuple[str, Saved]]:
    """With their threads' ids, newest first."""
    listed = [record for record in records if len(record.namespace) == 2]
    ids = {each.namespace: layout.parse_header(each.value).thread_id for each in listed if each.key == layout.HEADER}
    found = [
        (ids[record.namespace], layout.parse(record.value, Saved))
        for record in listed
        if record.namespace in ids and layout.kind(record.key) == "checkpoint"
    ]
    return sorted(found, key=lambda each: each[1].id, reverse=True)
