"""What a process knows of the runs in flight, so that none writes back what was forgotten under it.

Most late steps give themselves away by a parent that is gone. A subgraph's first checkpoint has no
parent, nor has the only one of a new thread with `durability="exit"`. So a run takes a mark when it
first reads its thread, and writes under that mark. A `Run` changes only in its `turn`.
"""

import threading
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from langchain_core.runnables import RunnableConfig

from unghost import extension
from unghost.integrations.langgraph.config import Address, configurable
from unghost.integrations.langgraph.messages import Known, Loaded
from unghost.integrations.langgraph.thread_format import Pending
from unghost.integrations.runs import run_in

_RUNTIME = "__pregel_runtime"  # Where LangGraph keeps a run's `Runtime`.
_MOST_WAITING = 1000

_root_writer: ContextVar[ref[object] | None] = ContextVar("unghost_root_writer", default=None)
_unsaved: WeakKeyDictionary[object, list[extension.Run]] = WeakKeyDictionary()


@dataclass(eq=False)
class Run:
    """`waiting` has writes that came before their checkpoint, or after it was forgotten.

    Nothing in such a write says which, and it cannot be loaded without its checkpoint. So it is stored
    with that checkpoint or never.
    """

    flight: extension.Run | None = None  # None outside a run.
    life: str | None = None  # Of the thread that it read or wrote.
    control: object = None  # Kept so that its id is not reused.
    waiting: dict[Address, list[Pending]] = field(default_factory=dict)
    known: Known = field(default_factory=Known)
    unlearned: deque[Loaded] = field(default_factory=deque)  # A read must not wait for the run's turn.
    met: deque[str] = field(default_factory=deque)  # Likewise, the ids of checkpoints that it has read or saved.
    newest: str = ""
    # Its steps queue here. A write that waits for the home first reads a mark, and a run has one already.
    turn: AbstractContextManager[object] = field(default_factory=nullcontext)

    @property
    def mark(self) -> int | None:
        return self.flight.mark if self.flight else None

    def has_ended(self, life: str | None) -> bool:
        """Whether it forgot everything, and this thread with that."""
        return bool(self.flight and self.flight.ended) and (life is None or life != self.life)

    def has_read(self, loaded: list[Loaded]) -> None:
        if self.flight:
            self.unlearned.extend(loaded)

    def learn(self) -> None:
        while self.unlearned:
            self.known.learn(*self.unlearned.popleft())
        while self.met:
            self.newest = max(self.newest, self.met.popleft())

    def has_yet_to_save(self, checkpoint_id: str) -> bool:
        """Whether it has made this checkpoint itself, and its `put` is still to come. Ids grow with time."""
        return self.flight is not None and "" < self.newest < checkpoint_id

    def has_met(self, checkpoint_id: str | None) -> None:
        if self.flight and checkpoint_id:
            self.met.append(checkpoint_id)

    def wait(self, at: Address, pending: Pending) -> None:
        self.waiting.setdefault(at, []).append(pending)
        if self.mark is None and len(self.waiting) > _MOST_WAITING:  # No end of a run will free these.
            del self.waiting[next(iter(self.waiting))]

    def saw(self, life: str, known: Known) -> None:
        if self.flight:
            self.life, self.known = life, known


class Runs:
    """A graph's stream writer is made for one run and dies with it. Its subgraphs have writers of their own."""

    def __init__(self) -> None:
        self._outside = Run()  # For `update_state`, and for those who call the checkpointer themselves.
        self._by_writer: WeakKeyDictionary[object, dict[str, Run]] = WeakKeyDictionary()
        self._by_control: WeakValueDictionary[tuple[int, str], Run] = WeakValueDictionary()

    def find(self, config: RunnableConfig, at: Address) -> Run:
        writer, control = _handles(config)
        if writer is None:
            return self._outside
        return self._of(writer, at) or (self._around(control, at) if at.ns else None) or self._outside

    def is_new(self, config: RunnableConfig, at: Address) -> bool:
        return _handles(config)[0] is not None and self.find(config, at) is self._outside

    def begin(self, config: RunnableConfig, at: Address, run: Run) -> None:
        writer, control = _handles(config)
        run.learn()
        run.control, run.turn = control, threading.RLock()
        self._by_writer.setdefault(writer, {})[at.thread_id] = run
        self._by_control[id(control), at.thread_id] = run

    def _of(self, writer: object, at: Address) -> Run | None:
        return None if writer is None else self._by_writer.get(writer, {}).get(at.thread_id)

    def _around(self, control: object, at: Address) -> Run | None:
        """Find the run that a subgraph is in.

        Two runs may share a control, or take turns in one context; seldom both.
        """
        root = _root_writer.get()
        run = self._of(root and root(), at)
        return run if run and run.control is control else self._by_control.get((id(control), at.thread_id))


def announce(config: RunnableConfig) -> None:
    """Call it in the run's own context, of which its nodes and subgraphs get copies."""
    writer, _ = _handles(config)
    if writer is not None and not configurable(config).get("checkpoint_ns"):
        _root_writer.set(ref(writer))


def without_a_saver(home: extension.Extension, config: RunnableConfig) -> extension.Run | None:
    """Return the run of a graph that does not keep its threads in this home. It begins with its first call here."""
    writer = _handles(config)[0]
    return None if writer is None else run_in(home, _unsaved.setdefault(writer, []))


def _handles(config: RunnableConfig) -> tuple[object, object]:
    runtime = configurable(config).get(_RUNTIME)
    writer, control = getattr(runtime, "stream_writer", None), getattr(runtime, "control", None)
    return (None, None) if control is None else (writer, control)
