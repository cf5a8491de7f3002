"""From records to what LangGraph reads: fetched with the home held, and deserialized after it is let go."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory
from langgraph.checkpoint.serde.base import SerializerProtocol

from unghost.integrations.langgraph.config import Address, address, configurable
from unghost.integrations.langgraph.thread_format import ROOT, Saved, Serialized, Write
from unghost.integrations.langgraph.threads import Thread, checkpoints
from unghost.store.memory import Memory

_Writes = list[tuple[str, str, Serialized]]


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
    memory: Memory,
    serde: SerializerProtocol,
    config: RunnableConfig | None,
    wanted: Mapping[str, Any],
    before: RunnableConfig | None,
) -> Iterator[Address]:
    """Newest first. A config without a checkpoint_ns takes in the subgraphs, and no config every thread."""
    at = address(config) if config else None
    one_ns = configurable(config).get("checkpoint_ns") is not None
    bound = configurable(before).get("checkpoint_id")
    for thread_id, saved in checkpoints(Thread(memory, at.thread_id).records() if at else memory.records(ROOT)):
        if at and ((one_ns and saved.ns != at.ns) or at.checkpoint_id not in (None, saved.id)):
            continue
        if bound and saved.id >= str(bound):
            continue
        metadata = serde.loads_typed(saved.metadata) if wanted else {}
        if all(metadata.get(name) == value for name, value in wanted.items()):
            yield Address(thread_id, saved.ns, saved.id)


def delta_history(
    memory: Memory, serde: SerializerProtocol, at: Address, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    thread = Thread(memory, at.thread_id)
    with memory._held():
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
