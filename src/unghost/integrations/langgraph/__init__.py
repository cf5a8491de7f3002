"""LangGraph's store and checkpointer on a memory, and a wrapper that puts another store under the guard."""

# ruff: noqa: E402
from unghost import extras

extras.require("langgraph.store.base", "langgraph")

from unghost.integrations.langgraph.guarded import GuardedStore
from unghost.integrations.langgraph.saver import UnghostSaver
from unghost.integrations.langgraph.store import UnghostStore

__all__ = ["GuardedStore", "UnghostSaver", "UnghostStore"]
