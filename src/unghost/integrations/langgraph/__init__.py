"""LangGraph's store and checkpointer on a memory, tools that forget, and a guard around another store."""

# ruff: noqa: E402
from unghost import extras

extras.require("langgraph.store.base", "langgraph")

from unghost.integrations.langgraph.guarded import GuardedStore
from unghost.integrations.langgraph.saver import UnghostSaver
from unghost.integrations.langgraph.store import UnghostStore
from unghost.integrations.langgraph.tools import forget_tools

__all__ = ["GuardedStore", "UnghostSaver", "UnghostStore", "forget_tools"]
