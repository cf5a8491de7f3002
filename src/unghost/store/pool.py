"""Further connections to a home, for reads that would otherwise wait for another thread's call, or hold it up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


class ConnectionPool(Generic[_C]):
    """Each is opened when it is first needed."""

    def __init__(self, make: Callable[[], _C], most: int) -> None:
        self._make, self._most = make, most
        self._idle: list[_C] = []
        self._count = 0
        self._closed = False
        self._counting = threading.Lock()

    @contextmanager
    def borrow(self, *, leave: int = 0) -> Iterator[_C | None]:
        """Lend a connection, or None if no more than so many are left."""
        with self._counting:
            granted = not self._closed and self._count < self._most - leave
            connection = self._idle.pop() if granted and self._idle else None
            self._count += granted
        try:
            yield (connection := connection or self._make()) if granted else None
        finally:
            with self._counting:
                self._count -= granted
                self._idle += [connection] if connection else []
            if self._closed:
                self.close()

    def after_fork(self) -> None:
        """Count none as lent, since the threads that had them are not in this process."""
        self._count, self._counting = 0, threading.Lock()

    def close(self) -> None:
        with self._counting:
            self._closed, idle, self._idle = True, self._idle, []
        for connection in idle:
            connection.close()
