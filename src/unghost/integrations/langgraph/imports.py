"""A thread of another checkpointer as the records that `UnghostSaver` keeps.

Its values are never deserialized, so none of the application's classes is needed or called.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, cast

import msgspec
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from unghost.backends.sql.originals import Checkpoint, Write
from unghost.errors import DamagedRecord, InvalidInput
from unghost.extension import Draft
from unghost.integrations.langgraph import messages, thread_format
from unghost.integrations.langgraph.config import Address
from unghost.integrations.langgraph.messages import Extraction, Known, Message, Serialized, Stored
from unghost.integrations.langgraph.thread_format import (
    FORMAT,
    HEADER,
    TALLY,
    Batch,
    Header,
    Packer,
    Pending,
    Saved,
    Step,
    Tally,
    Value,
)
from unghost.rules.names import Namespace

_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class ImportedThread:
    def __init__(self, thread_id: str, checkpoints: Sequence[Checkpoint], within: Namespace) -> None:
        self.namespace, self._id = thread_format.namespace(within, thread_id), thread_id
        self._checkpoints = {(each.ns, each.id): each for each in checkpoints}
        try:
            self._steps = {name: _step(thread_id, each) for name, each in self._checkpoints.items()}
        except _MALFORMED:
            raise InvalidInput("A checkpoint of it is in a form that unghost does not know.") from None

    def is_in(self, stored: Mapping[str, Any]) -> bool:
        """Whether the home has every checkpoint, value and write. It may have gone on from there."""
        try:
            copy = _Copy(stored)
            return copy.header is not None and all(
                copy.has(self._steps[name]) and not copy.lacking_writes(each)
                for name, each in self._checkpoints.items()
            )
        except DamagedRecord:
            return False

    def lacking(self, stored: Mapping[str, Any]) -> list[Draft] | None:
        """Return the later steps, or None unless the home has just the thread's beginning, unchanged."""
        try:
            copy = _Copy(stored)
            return self._drafts(copy) if not stored or self._begins_with(copy) else None
        except DamagedRecord:
            return None
        except InvalidInput:
            raise
        except _MALFORMED:
            raise InvalidInput("A value of it is in a form that unghost does not know.") from None

    def _begins_with(self, copy: "_Copy") -> bool:
        if not (copy.header and copy.tally and copy.checkpoints.keys() <= self._steps.keys()):
            return False
        for name in copy.checkpoints:
            theirs = self._checkpoints[name]
            kept = sum(len(batch.writes) for batch in copy.batches(*name))
            if not copy.has(self._steps[name]) or kept != len(theirs.writes) - len(copy.lacking_writes(theirs)):
                return False
        return True

    def _drafts(self, copy: "_Copy") -> list[Draft]:
        known = Known()
        known.learn(copy.messages, copy.messages)
        packer = Packer(self.namespace, Extraction(known, copy.tally.count if copy.tally else 0, copy.message))
        saved, drafts = dict(copy.checkpoints), []
        children = {(step.saved.ns, step.saved.parent): step.saved for step in reversed(self._steps.values())}
        for name, step in self._steps.items():
            if name not in saved:
                drafts.append(self._checkpoint(packer, step, saved))
                saved[name] = msgspec.json.decode(drafts[-1].value, type=Saved)
            batches = _batches(copy.lacking_writes(self._checkpoints[name]), step.saved, children.get(name))
            for number, batch in enumerate(batches, len(copy.batches(*name))):
                drafts.append(packer.batch(thread_format.batch_key(*name, number), Pending(batch, ())))
        own: dict[str, object] = {thread_format.latest_key(ns): newest for ns, newest in sorted(self._steps)}
        own[HEADER] = copy.header or Header(FORMAT, self._id, os.urandom(16).hex())
        own[TALLY] = Tally(packer.messages.count, os.urandom(16).hex())
        return [*(thread_format.draft(*each, self.namespace) for each in own.items()), *drafts, *packer.others()]

    def _checkpoint(self, packer: Packer, step: Step, saved: Mapping[tuple[str, str], Saved]) -> Draft:
        """Draft a checkpoint. A value that its parent has too is stored once."""
        parent = step.saved.ns, step.saved.parent or ""
        earlier = self._steps[parent].values if parent in saved else {}
        new = {name: value for name, value in step.values.items() if earlier.get(name) != value}
        inherited = {name: saved[parent].values[name] for name in step.values if name not in new}
        return packer.checkpoint(step._replace(values=new), inherited)


class _Copy:
    """What the home has of a thread."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored
        self.header = thread_format.parse_header(stored[HEADER]) if HEADER in stored else None
        self.tally = thread_format.parse(stored[TALLY], Tally) if TALLY in stored else None
        saved = (thread_format.parse(stored[key], Saved) for key in stored if thread_format.kind(key) == "checkpoint")
        self.checkpoints = {(each.ns, each.id): each for each in saved}
        numbers = range(self.tally.count if self.tally else 0)
        self.messages = {number: Message.of(found) for number in numbers if (found := self.message(number))}

    def message(self, number: int) -> Stored | None:
        found = self._stored.get(thread_format.message_key(number))
        return None if found is None else thread_format.parse(found, Stored)

    def batches(self, ns: str, checkpoint_id: str) -> list[Batch]:
        keys = (thread_format.batch_key(ns, checkpoint_id, number) for number in count())
        return [thread_format.parse(self._stored[key], Batch) for key in takewhile(self._stored.__contains__, keys)]

    def has(self, step: Step) -> bool:
        saved = self.checkpoints.get((step.saved.ns, step.saved.id))
        if saved is None or saved.values.keys() != step.values.keys():
            return False
        same_values = (self._equals(saved.values[name], value) for name, value in step.values.items())
        return msgspec.structs.replace(saved, values={}) == step.saved and all(same_values)

    def lacking_writes(self, checkpoint: Checkpoint) -> list[Write]:
        """List a checkpoint's writes that the home lacks.

        An interrupt that a later one has replaced is still in its batch, and counts.
        """
        kept = defaultdict(list)
        for batch in self.batches(checkpoint.ns, checkpoint.id):
            for number, channel, value in batch.writes:
                kept[batch.task_id, batch.task_path, number, channel].append(value)
        return [each for each in checkpoint.writes if not any(self._equals(own, each.value) for own in kept[each[:4]])]

    def _equals(self, value: Value, original: Serialized) -> bool:
        if isinstance(value, str):
            if value not in self._stored:
                return False
            value = thread_format.parse(self._stored[value], tuple[str, bytes])
        restored = messages.restored(value, self.messages)
        kind, data = _AS_DATA.dumps_typed([each.node for each in restored]) if isinstance(restored, list) else restored
        if (kind, data) == original:
            return True
        return kind == original[0] == "msgpack" and _respelled(data) == _respelled(original[1])


class _AsData:
    """The serializer for the parts of a checkpoint that are already plain data."""

    def dumps_typed(self, obj: Any) -> Serialized:
        return "msgpack", msgspec.msgpack.encode(obj)


_AS_DATA = _AsData()


def _step(thread_id: str, checkpoint: Checkpoint) -> Step:
    parent = Address(thread_id, checkpoint.ns, checkpoint.parent)
    fields: Any = checkpoint.fields | {"channel_values": {}}
    step = Step.of(cast(Any, _AS_DATA), parent, fields, checkpoint.metadata, set(), Known())
    if step.saved.id != checkpoint.id:
        raise ValueError
    msgspec.convert(step.saved.versions, dict[str, str | int | float])
    return step._replace(values=checkpoint.values)


def _batches(writes: list[Write], saved: Saved, child: Saved | None) -> Iterator[Batch]:
    """Group writes by their task and run.

    The source does not say which run made a write. It is taken for the run that went on from it, if one did.
    """
    found = defaultdict[tuple[str, str, str | None], list[tuple[int, str, Value]]](list)
    for each in writes:
        run_id = child.run_id if child and each.channel not in (INTERRUPT, ERROR) else saved.run_id
        found[each.task_id, each.task_path, run_id].append((each.number, each.channel, each.value))
    return (Batch(*task, own) for task, own in found.items())


def _respelled(data: bytes | memoryview) -> bytes:
    """Return MessagePack in one spelling, since two encoders may write the same value in different bytes."""

    def extension(code: int, inner: memoryview) -> msgspec.msgpack.Ext:
        return msgspec.msgpack.Ext(code, _respelled(inner))

    try:
        return msgspec.msgpack.encode(msgspec.msgpack.decode(data, ext_hook=extension))
    except _MALFORMED:
        return bytes(data)
