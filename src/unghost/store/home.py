"""One process's use of a home: its open files, its locks, its pool of connections, and forks."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

from unghost import disk
from unghost.errors import Error, StorageError
from unghost.keyring.vault.freshness import Freshness
from unghost.rules.policy import Policy
from unghost.store import connections, recovery
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import ConnectionLost
from unghost.store.erasure import late_writes
from unghost.store.locations import Locations
from unghost.store.retention import max_age
from unghost.store.storage import Storage

_T = TypeVar("_T")
_PATIENCE = 0.05  # Seconds that optional work waits for a lock.
_REST = 1.0  # After waiting in vain, it does not wait at all for this long.


_homes: "weakref.WeakSet[Pausing]" = weakref.WeakSet()
_registry = threading.RLock()
_paused = ExitStack()


class Home:
    """Threads take turns on `_mutex`. Processes that change anything take turns on the keyring's lock."""

    def __init__(self, where: Locations, clock: Callable[[], float], *, create: bool) -> None:
        self.where = where
        self.clock = clock
        self._mutex = threading.RLock()
        self._storage: Storage | None = None
        self._head_seen = b""
        self.closed = False
        self._changing = False
        self._kept_locked = False
        self._policy_seen: Policy | None = None
        self._patient_from = 0.0
        self._pool = None
        self._lookout: Home | None = None  # A second connection, which reads a mark while the first is busy.
        self._marking: threading.Thread | None = None
        if isinstance(where.data_at, PostgresAddress):
            self._pool = ConnectionPool(lambda: Home(where, clock, create=False), where.data_at.pool - 1)
        with registered(self):
            try:
                if create:
                    connections.create_if_new(where, clock)
            except OSError as error:
                raise disk.failure(f"make a home at {where.data_at}", error) from None
        try:
            self.read(lambda storage: None)
        except BaseException:
            self.close()
            raise

    @property
    def policy(self) -> Policy:
        """Return the policy as the latest call saw it. This takes no lock, so a change must ask again under one."""
        storage = self._storage
        return storage.policy if storage else Policy()

    def close(self) -> None:
        with self._mutex:
            self.closed = True
            self._detach()
        for other in (self._pool, self._lookout):
            if other:
                other.close()

    def mark_writes(self) -> None:
        """Give the writes that are under way their marks, before they wait. This itself waits for no other call."""
        if not (writes := late_writes.unmarked(self.where.data_at)):
            return
        work = partial(late_writes.mark, writes)
        if self._pool:
            self.peek(work)
        elif self._mutex.acquire(blocking=False):
            try:
                self.read(work)
            finally:
                self._mutex.release()
        else:
            with _registry:
                lookout = self._lookout = self._lookout or Home(self.where, self.clock, create=False)
            if self.closed:
                lookout.close()
            lookout.read(work)

    def mark_writes_soon(self) -> None:
        """Mark them from another thread, for an event loop, which must not wait for a disk or a server."""

        def work() -> None:
            with suppress(Error):  # The write will meet the same failure, and report it.
                while late_writes.unmarked(self.where.data_at):
                    self.mark_writes()

        if not (self._marking and self._marking.is_alive()):
            self._marking = threading.Thread(target=work, name="unghost-marks")
            self._marking.start()

    def peek(self, work: Callable[[Storage], _T]) -> _T:
        """Run a `read`, on another connection if this one is busy with another thread."""
        if self._pool is None:
            return self.read(work)
        if self._mutex.acquire(blocking=False):
            try:
                return self.read(work)
            finally:
                self._mutex.release()
        with self._pool.borrow() as connection:
            return (connection or self).read(work)

    def read(self, work: Callable[[Storage], _T]) -> _T:
        """Run a read without waiting for another process. It needs the row and the key, so either can refuse it."""
        with self._mutex:
            try:
                try:
                    return self._read(work)
                except ConnectionLost:
                    return self._read(work)
            except OSError as error:
                raise self._failure(error) from None

    def _read(self, work: Callable[[Storage], _T]) -> _T:
        storage = self._attached()
        head = storage.keyring.poll_head()
        storage.policy_source.follow()
        storage.cache.require(head)
        if head != self._head_seen and not self._kept_locked:
            self._catch_up(storage)
        return work(storage)

    @contextmanager
    def exclusive(
        self, *, thorough: bool = False, prefetch: Callable[[Storage], None] | None = None
    ) -> Iterator[Storage]:
        """Take the home's lock for a change, after recovering from any crash or rollback."""
        self._take_turn()
        try:
            if self._pool and (known := self._storage) and not self._kept_locked:
                known.journal.prefetch_state()
                if prefetch:
                    prefetch(known)
            storage = self._locked()
            try:
                self._begin_change(storage, thorough)
                yield storage
            finally:
                self._end_change(storage)
        except OSError as error:
            raise self._failure(error) from None
        finally:
            self._mutex.release()

    @contextmanager
    def still(self) -> Iterator[Storage]:
        """Keep changes out during a read. Inside `keep_locked` that needs no further check, and so no round trip."""
        self._take_turn()
        try:
            kept = self._storage if self._kept_locked and not self._changing else None
            with nullcontext(kept) if kept else self.exclusive() as storage:
                yield storage
        except OSError as error:
            raise self._failure(error) from None
        finally:
            self._mutex.release()

    def _take_turn(self) -> None:
        if not self._mutex.acquire(blocking=False):
            self.mark_writes()
            self._mutex.acquire()

    def release_on_commit(self, storage: Storage) -> None:
        """Let the lock go with the commit of a change's last transaction, which saves a server's round trip."""
        if isinstance(lock := storage.keyring.lock, Freshness) and not self._kept_locked:
            lock.release_on_commit()

    def if_free(self, work: Callable[[Storage], _T]) -> _T | None:
        """Make a change that is better skipped than waited for. Returns None if others keep the home busy."""
        patience = _PATIENCE if time.monotonic() >= self._patient_from else 0.0
        if not self._mutex.acquire(timeout=patience):
            return None
        try:
            storage = self._attached()
            if self._kept_locked or _acquire_within(storage, patience):
                try:
                    if storage.was_replaced():
                        return None
                    with storage.engine.impatient(patience):
                        self._begin_change(storage, thorough=False)
                        return work(storage)
                finally:
                    self._end_change(storage)
            self._patient_from = time.monotonic() + _REST
            return None
        except (OSError, StorageError) as error:
            self._patient_from = time.monotonic() + _REST
            raise self._failure(error) if isinstance(error, OSError) else error from None
        finally:
            self._mutex.release()

    @contextmanager
    def keep_locked(self) -> Iterator[None]:
        """Keep the lock from one call to the next, so that what was read still holds when it is written."""
        self._take_turn()
        outer = self._kept_locked
        try:
            with self.exclusive() as storage:
                self._kept_locked = True
            yield
        finally:
            try:
                if self._kept_locked and not outer:
                    self._kept_locked = False
                    if self._storage is storage:
                        storage.keyring.lock.release()
            finally:
                self._mutex.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep other threads out during a fork, and close the files unless this thread is in a call."""
        with self._mutex:
            if not (self._changing or self._kept_locked):
                self._detach()
            yield

    def _begin_change(self, storage: Storage, thorough: bool) -> None:
        self._changing = True
        storage.policy_source.follow()
        storage.cache.require(storage.keyring.poll_head())
        if thorough or not storage.in_step():
            recovery.recover(storage, thorough=thorough)
        if storage.policy is not self._policy_seen:
            with suppress(StorageError):  # On a full disk no write can follow, and the next call tries again.
                max_age.void_if_outdated(storage)
                self._policy_seen = storage.policy

    def _end_change(self, storage: Storage) -> None:
        self._changing = False
        if not self._kept_locked:
            storage.keyring.lock.release()

    def _catch_up(self, storage: Storage) -> None:
        # Whoever holds the lock has recovered the home, or is doing it.
        if storage.keyring.lock.acquire(wait=False):
            try:
                with suppress(StorageError):  # A full disk should not stop reads.
                    if not storage.in_step():
                        recovery.recover(storage)
                self._head_seen = storage.keyring.poll_head()
            finally:
                storage.keyring.lock.release()

    def _locked(self) -> Storage:
        try:
            return self._lock()
        except ConnectionLost:
            self._detach()
        return self._lock()

    def _lock(self) -> Storage:
        while True:
            storage = self._opened()
            if not storage.keyring.lock.acquire(wait=False):
                late_writes.mark(late_writes.unmarked(self.where.data_at), storage)
                storage.keyring.lock.acquire(wait=True)
            if not storage.was_replaced():  # Asked under the lock, since it may happen while we wait.
                return storage
            storage.keyring.lock.release()
            self._detach()

    def _attached(self) -> Storage:
        """Return the storage, opened anew if other files are at the home's paths now."""
        if not (storage := self._opened()).was_replaced():
            return storage
        self._detach()
        return self._opened()

    def _opened(self) -> Storage:
        if self.closed:
            raise StorageError("The memory is closed.")
        if self._changing:
            raise StorageError("The memory was called from inside one of its own calls.")
        if self._storage is None:
            if self._kept_locked:  # The lock went with the files.
                raise StorageError("The home's files were replaced in the middle of a change. Try again.")
            self._storage = connections.attach(self.where, self.clock)
        return self._storage

    def _detach(self) -> None:
        storage, self._storage, self._head_seen = self._storage, None, b""
        if storage:
            storage.close()

    def _failure(self, error: OSError) -> StorageError:
        return disk.failure(f"use the home at {self.where.data_at}", error)


def _acquire_within(storage: Storage, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not storage.keyring.lock.acquire(wait=False):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True


# A pool of further connections, for reads that would otherwise wait for another thread's call.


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
    def borrow(self) -> Iterator[_C | None]:
        """Lend a connection, or None if all are in use."""
        with self._counting:
            granted = not self._closed and self._count < self._most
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

    def close(self) -> None:
        with self._counting:
            self._closed, idle, self._idle = True, self._idle, []
        for connection in idle:
            connection.close()


# What a fork does to open homes.
#
# A SQLite connection, a lock and a lease must not cross one. So every home closes its files just
# before it, and parent and child each open their own on the next call.


class Pausing(Protocol):
    def paused(self) -> AbstractContextManager[None]: ...


@contextmanager
def registered(home: Pausing) -> Iterator[None]:
    """Have forks pause this home, and keep other threads from forking until the block ends."""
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
