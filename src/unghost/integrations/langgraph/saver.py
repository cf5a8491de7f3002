"""A LangGraph checkpointer whose threads are forgotten for real."""

import builtins
import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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

from unghost import AsyncMemory, Memory, Ref, extension
from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Extension, in_thread
from unghost.integrations.langgraph import paused_calls, prune, steps, threads
from unghost.integrations.langgraph.config import (
    Address,
    Subjects,
    address,
    configurable,
    identifier,
    identifiers,
    subjects_of,
)
from unghost.integrations.langgraph.messages import Cache
from unghost.integrations.langgraph.runs import Run, Runs, announce
from unghost.integrations.langgraph.thread_format import Pending, Step
from unghost.integrations.langgraph.threads import Fetched, Thread, Threads
from unghost.rules import names

_CHECKPOINTER = "__pregel_checkpointer"  # Where LangGraph keeps it in a node's config.
_ADVICE = (
    'Give UnghostSaver subjects=lambda config: [config["configurable"]["user_id"]], '
    "or subjects=[] if its threads are nobody's."
)

_caches: WeakKeyDictionary[Memory, Cache] = WeakKeyDictionary()  # Shared, since a saver may be made for each request.


class UnghostSaver(BaseCheckpointSaver[str]):
    """Keeps each thread in a namespace of its own, below `namespace` and then "langgraph".

    `subjects` maps a run's config to the people whose conversation it is. Forgetting any of them
    forgets the whole thread, and a run still in flight on it fails with `WriteRefused`.
    """

    def __init__(
        self,
        memory: Memory | AsyncMemory,
        *,
        namespace: names.NamespaceLike = (),
        subjects: Subjects | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if not (callable(subjects) or subjects in (None, [], ())):
            raise InvalidInput("'subjects' must be a function from a run's config to a list, or [] for nobody.")
        self._home = Extension(memory)
        self._threads = Threads(self._home, names.namespace(namespace), _caches.setdefault(self._home.memory, Cache()))
        if subjects is None:
            self._home.without_subjects(_ADVICE)
        self._subjects = subjects if callable(subjects) else None
        self._runs = Runs()

    # Reading

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        at = address(config)
        announce(config)
        is_new, run = self._runs.is_new(config, at), self._runs.find(config, at)

        def read(thread: Thread) -> tuple[Run, Thread, Fetched | None]:
            reader = Run(self._home.begin_run()) if is_new else run
            thread.read_around(at.ns, at.checkpoint_id)
            return reader, thread, threads.fetch(thread, at) if thread.life() else None

        reader, thread, found = self._threads.atomically(at.thread_id, read)
        reader.has_read(thread.loaded)
        reader.has_met(found and found.saved.id)
        if is_new:
            reader.life = thread.life()
            self._runs.begin(config, at, reader)
        step = threads.to_tuple(self.serde, found) if found else None
        if step and reader.flight:
            written = (value for *_, value in step.pending_writes or ())
            paused_calls.cancel_edited([*step.checkpoint["channel_values"].values(), *written])
        return step

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        # Each is read as it is asked for, so a forget also ends a listing that has begun.
        matching = threads.matching(self._threads, self.serde, config, filter or {}, before, limit)
        found = (each for at in matching if (each := self.get_tuple(at.config())))
        return islice(found, None if limit is None else max(limit, 0))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        at = address(config)
        found = threads.delta_history(self._threads, self.serde, at, channels, self._runs.find(config, at))
        paused_calls.cancel_edited([value for each in found.values() for *_, value in each["writes"][-1:]])
        return found

    def refs(self, config: RunnableConfig, messages: Iterable[Any]) -> builtins.list[Ref]:
        """Return the records of these messages of a thread, as sources for what is derived from them.

        They are known by their ids, so take them from the graph's state, after the step that saved them.
        `WriteRefused` means that one was redacted since, so that what you would derive from it is forgotten already.
        """
        return threads.refs(self._thread(address(config).thread_id), messages)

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
        subjects, channels = subjects_of(config, self._subjects), checkpoint["channel_values"].keys()
        noted, fork = get_checkpoint_metadata(config, metadata), metadata.get("source") == "fork"
        new = set(new_versions if parent.checkpoint_id else channels)
        while True:
            run = self._runs.find(config, at)
            step = Step.of(self.serde, parent, checkpoint, noted, new, run.known)
            put = partial(steps.put_checkpoint, run=run, step=step, channels=channels, subjects=subjects, fork=fork)
            with self._saving(run, parent, at):
                if not (lacking := self._threads.atomically(at.thread_id, put)):
                    run.waiting.pop(at, None)
                    run.has_met(at.checkpoint_id)
                    break
            new |= lacking
        return at.config()

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        at = address(config)
        if at.checkpoint_id is None:
            raise InvalidInput("The checkpoint_id is missing.")
        if not writes:
            return
        noted, subjects = get_checkpoint_metadata(config, {}), subjects_of(config, self._subjects) or ()
        pending = Pending.of(self.serde, writes, (task_id, task_path), noted, subjects)
        run = self._runs.find(config, at)
        with self._saving(run):
            put = partial(steps.put_writes, run=run, at=at, pending=pending)
            if run.has_yet_to_save(at.checkpoint_id):
                run.wait(at, pending._replace(since=run.mark))
            elif early := self._threads.atomically(at.thread_id, put):
                run.wait(at, early)

    @contextmanager
    def _saving(self, run: Run, *checkpoints: Address) -> Iterator[None]:
        """Take a run's turn. The callers outside any run share what waits, so they lock the home."""
        with run.turn if run.flight else self._home.locked():
            run.learn()
            try:
                yield
            except WriteRefused:
                for at in builtins.list(run.waiting) if run.flight else checkpoints:
                    run.waiting.pop(at, None)
                raise

    def _node(self, config: RunnableConfig) -> "Node":
        def run(require_current: bool) -> extension.Run | None:
            subjects, at = subjects_of(config, self._subjects) or (), address(config)
            found = self._runs.find(config, at)
            if require_current:
                self._threads.atomically(at.thread_id, partial(steps.require_current, run=found, subjects=subjects))
            return found.flight

        return Node(self._home, run)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        with self._home.locked():
            steps.copy(self._thread(source_thread_id), self._thread(target_thread_id))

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
            for thread in map(self._thread, prune.threads_of_runs(self._threads.records(), wanted)):
                with self._home.locked():
                    prune.delete_runs(thread, wanted)

    def _thread(self, thread_id: object) -> Thread:
        return Thread(self._threads, identifier(thread_id, "thread_id"))

    # The same, off the event loop

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        announce(config)
        return await in_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = await in_thread(self.list, config, filter=filter, before=before, limit=limit)
        while each := await in_thread(next, found, None):
            yield each

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await in_thread(self.get_delta_channel_history, config=config, channels=channels)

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
        await in_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await in_thread(self.delete_thread, thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await in_thread(self.prune, thread_ids, strategy=strategy)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await in_thread(self.delete_for_runs, run_ids)


class Node(NamedTuple):
    """A node that is running, in a graph with an `UnghostSaver`."""

    home: Extension
    run: Callable[[bool], extension.Run | None]  # With True, it refuses a run whose thread was forgotten.


def calling_node() -> Node | None:
    config = var_child_runnable_config.get() or {}
    saver = configurable(config).get(_CHECKPOINTER)
    return saver._node(config) if isinstance(saver, UnghostSaver) else None  # noqa: SLF001
