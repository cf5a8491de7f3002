"""A run whose thread was forgotten still has the conversation in its state, and must not move it into a store."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.runnables.config import var_child_runnable_config

from unghost.integrations.langgraph.config import configurable, subjects_of
from unghost.integrations.langgraph.saver import UnghostSaver
from unghost.store.memory import Memory

_CHECKPOINTER = "__pregel_checkpointer"  # Where LangGraph keeps it in a node's config.


def refuse() -> None:
    """Raise `WriteRefused` in a node of a run whose `UnghostSaver` will refuse its next step."""
    with refused(None):
        pass


@contextmanager
def refused(memory: Memory | None) -> Iterator[None]:
    """If the thread is in this memory, no forget gets in before the block ends. Two memories are never both held."""
    config = var_child_runnable_config.get() or {}
    saver = configurable(config).get(_CHECKPOINTER)
    if isinstance(saver, UnghostSaver):
        subjects = subjects_of(config, saver._subjects) or ()
        with saver._memory._held():
            saver._require_current(config, subjects)
            if saver._memory is memory:
                yield
                return
    yield
