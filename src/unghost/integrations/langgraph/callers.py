"""The run that a store or a tool is called in. It has the conversation in its state, whatever was forgotten since."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.runnables.config import var_child_runnable_config

from unghost.extension import Draft, Extension, Run
from unghost.integrations.langgraph import runs
from unghost.integrations.langgraph.saver import calling_node

_T = TypeVar("_T")


def current_run(home: Extension) -> Run | None:
    """Return the run of the graph whose node is calling, as this home knows it."""
    return saved_run(home) or runs.without_a_saver(home, var_child_runnable_config.get() or {})


def saved_run(home: Extension) -> Run | None:
    """Return the run of the graph whose node is calling, if this home keeps its thread."""
    run = node.run(False) if (node := calling_node()) else None
    return run if run and home.has_run(run) else None


def cleaned(home: Extension | None, drafts: list[Draft], store: Callable[[list[Draft]], _T]) -> _T:
    """Pass to `store` the items that a node may put in a store. With a `home`, that is done `atomically` on it.

    A run whose thread was forgotten gets `WriteRefused`. One that has itself forgotten everything stores nothing.
    """
    node = own = calling_node()
    if node and (home is None or home.memory is not node.home.memory):  # Two memories are never both locked.
        drafts, own = node.home.atomically(lambda: _cleaned(node.home, node.run(True), drafts)), None
    if home is None:
        return store(drafts)
    run = current_run(home)

    def checked() -> _T:
        if own:
            own.run(True)
        return store(_cleaned(home, run, drafts))

    return home.atomically(checked)


def _cleaned(home: Extension, run: Run | None, drafts: list[Draft]) -> list[Draft]:
    return [] if run and run.ended else home.cleaned(run, drafts)
