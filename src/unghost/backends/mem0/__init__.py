"""mem0: a vector store of memories and entities, and a SQLite file of their history and recent messages."""

from unghost.backends.mem0.configuration import connect, wrap

__all__ = ["connect", "wrap"]
