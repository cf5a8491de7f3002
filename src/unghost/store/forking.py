"""What a fork does to open homes.

A SQLite connection, a lock and a lease must not cross one. So every home closes its files just
before it, and parent and child each open their own on the next call.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol


class Pausing(Protocol):
    def paused(self) -> AbstractContextManager[None]: ...


_homes: "weakref.WeakSet[Pausing]" = weakref.WeakSet()
_registry = threading.RLock()
_paused = ExitStack()


@contextmanager
def registered(home: Pausing) -> Iterator[None]:
    """No other thread forks until the block ends."""
    with _registry:
        _homes.add(home)
        yield


def _before() -> None:
    _paused.enter_context(_registry)
    for home in list(_homes):
        _paused.enter_context(home.paused())


def _after() -> None:
    _paused.pop_all().close()  # Emptied first, since another thread may fork as soon as the registry is free.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
