"""A LangGraph checkpointer whose threads are forgotten for real."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)

from unghost import AsyncMemory, Memory
from unghost.errors import InvalidInput
from unghost.extension import Extension
from unghost.integrations.langgraph import prune, threads
from unghost.integrations.langgraph.config import Subjects, address, configurable, identifier, identifiers, subjects_of
from unghost.integrations.langgraph.runs import Pending, Runs, announce
from unghost.integrations.langgraph.thread_format import ROOT, Packer
from unghost.integrations.langgraph.threads import Thread

_CHECKPOINTER = "__pregel_checkpointer"  # Where LangGraph keeps it in a node's config.
_ADVICE = (
    'Give UnghostSaver subjects=lambda config: [config["configurable"]["user_id"]], '
    "or subjects=[] if its threads are nobody's."
)


class UnghostSaver(BaseCheckpointSaver[str]):
    """Keeps each thread in a namespace under "langgraph".

    `subjects` maps a run's config to the people whose conversation it is. Forgetting any of them
    forgets the whole thread, and a run still in flight on it fails with `WriteRefused`.
    """

    def __init__(self, memory: Memory | AsyncMemory, *, subjects: Subjects | Sequence[str] | None = None) -> None:
        super().__init__()
        if not (callable(subjects) or subjects in (None, [], ())):
            raise InvalidInput("'subjects' must be a function from a run's config to a list, or [] for nobody.")
        self._home = Extension(memory)
        if subjects is None:
            self._home.without_subjects(_ADVICE)
        self._subjects = subjects if callable(subjects) else None
        self._runs = Runs()

    # Reading

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        at = address(config)
        thread = Thread(self._home, at.thread_id)
        announce(config)
        with self._home.locked():
            life = thread.life()
            if self._runs.is_new(config, at):
                self._runs.begin(config, at, self._home.memory.mark(), life)
            found = threads.fetch(thread, at) if life else None
        return threads.to_tuple(self.serde, found) if found else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        # Each is read as it is asked for, so a forget also ends a listing that has begun.
        matching = threads.matching(self._home, self.serde, config, filter or {}, before)
        found = (each for at in matching if (each := self.get_tuple(at.config())))
        return islice(found, None if limit is None else max(limit, 0))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return threads.delta_history(self._home, self.serde, address(config), channels)

    # Writing

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent = address(config)
        at = parent._replace(checkpoint_id=identifier(checkpoint.get("id") or None, "checkpoint's id"))
        thread, packer = Thread(self._home, at.thread_id), Packer(self.serde, parent)
        subjects = subjects_of(config, self._subjects)
        earlier = thread.checkpoint(parent.ns, parent.checkpoint_id) if thread.header() else None
        draft = packer.checkpoint(checkpoint, get_checkpoint_metadata(config, metadata), new_versions, earlier)
        with self._home.locked():
            run = self._runs.find(config, at)
            threads.require_parent(thread, run, parent, fork=earlier is None and metadata.get("source") == "fork")
            threads.put_checkpoint(thread, run, at, [draft, *packer.blobs], subjects)
        return at.config()

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        at = address(config)
        if at.checkpoint_id is None:
            raise InvalidInput("The checkpoint_id is missing.")
        if not writes:
            return
        packer = Packer(self.serde, at)
        batch = packer.batch(writes, task_id, task_path, get_checkpoint_metadata(config, {}))
        pending = Pending(batch, packer.blobs, subjects_of(config, self._subjects) or ())
        with self._home.locked():
            threads.put_writes(Thread(self._home, at.thread_id), self._runs.find(config, at), at, pending)

    @contextmanager
    def _while_current(self, config: RunnableConfig, memory: Memory | None) -> Iterator[None]:
        """Refuse a run whose thread was forgotten. If it is in `memory`, keep forgets out until the block ends."""
        subjects = subjects_of(config, self._subjects) or ()
        with self._home.locked():
            at = address(config)
            threads.require_current(Thread(self._home, at.thread_id), self._runs.find(config, at), subjects)
            if self._home.memory is memory:
                yield
                return
        yield  # Two memories are never both locked.

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        with self._home.locked():
            threads.copy(self._thread(source_thread_id), self._thread(target_thread_id))

    def get_next_version(self, current: str | int | float | None, channel: None) -> str:
        """In the form of LangGraph's own checkpointers, so that a thread can move between them."""
        number = 0 if current is None else int(str(current).partition(".")[0])
        return f"{number + 1:032}.{random.getrandbits(48):015}"

    # Forgetting

    def delete_thread(self, thread_id: str) -> None:
        prune.delete(self._thread(thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidInput("The strategy must be 'keep_latest' or 'delete'.")
        for thread in map(self._thread, identifiers(thread_ids, "thread_id")):
            with self._home.locked():
                (prune.delete if strategy == "delete" else prune.keep_latest)(thread)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        if wanted := set(identifiers(run_ids, "run_id")):
            for thread in map(self._thread, prune.threads_of_runs(self._home.memory.records(ROOT), wanted)):
                with self._home.locked():
                    prune.delete_runs(thread, wanted)

    def _thread(self, thread_id: object) -> Thread:
        return Thread(self._home, identifier(thread_id, "thread_id"))

    # The same, off the event loop

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        announce(config)
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = await asyncio.to_thread(self.list, config, filter=filter, before=before, limit=limit)
        while each := await asyncio.to_thread(next, found, None):
            yield each

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await asyncio.to_thread(self.get_delta_channel_history, config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._home.write_in_thread(partial(self.put, config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._home.write_in_thread(partial(self.put_writes, config, writes, task_id, task_path))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)


def unless_forgotten(memory: Memory | None) -> AbstractContextManager[None]:
    """Raise `WriteRefused` in a node of a run whose `UnghostSaver` will refuse its next step.

    That run still has the conversation in its state, and must not move it into a store.
    """
    config = var_child_runnable_config.get() or {}
    saver = configurable(config).get(_CHECKPOINTER)
    return saver._while_current(config, memory) if isinstance(saver, UnghostSaver) else nullcontext()  # noqa: SLF001
