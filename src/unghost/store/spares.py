"""A pool of further connections, for reads that would otherwise wait for another thread's call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


class Spares(Generic[_C]):
    """Each is opened when it is first needed."""

    def __init__(self, make: Callable[[], _C], most: int) -> None:
        self._make, self._most = make, most
        self._idle: list[_C] = []
        self._count = 0
        self._closed = False
        self._counting = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[_C | None]:
        """None if all are in use."""
        with self._counting:
            granted = not self._closed and self._count < self._most
            spare = self._idle.pop() if granted and self._idle else None
            self._count += granted
        try:
            yield (spare := spare or self._make()) if granted else None
        finally:
            with self._counting:
                self._count -= granted
                self._idle += [spare] if spare else []
            if self._closed:
                self.close()

    def close(self) -> None:
        with self._counting:
            self._closed, idle, self._idle = True, self._idle, []
        for spare in idle:
            spare.close()
