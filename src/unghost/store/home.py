"""One process's use of a home: its open files, its locks, its further connections, and forks."""

import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from unghost import disk
from unghost.errors import Error, StorageError
from unghost.keyring.file import KEYRING, FileKeyring
from unghost.keyring.paged.freshness import Freshness
from unghost.keyring.protocol import NeedsTurn
from unghost.rules.names import Namespace
from unghost.rules.policy import Policy
from unghost.store import connections, folder_lock, read, recovery, snapshots, waits, write
from unghost.store.attempts.attempt import PATIENCE, Attempt, Attempts, adopt
from unghost.store.attempts.tables import Remembered
from unghost.store.crypto import Row
from unghost.store.drafts import Draft
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import ConnectionLost
from unghost.store.erasure import late_writes
from unghost.store.locations import Locations
from unghost.store.policy_source import LastGood
from unghost.store.pool import ConnectionPool
from unghost.store.retention import max_age
from unghost.store.storage import Storage

_T = TypeVar("_T")
_PATIENCE = 0.05  # Seconds that optional work waits for a lock.
_MOST_DRAFTS = 5000  # In an attempt, which keeps every sealed row in memory and may be made three times.
_GIVE_WAY = 0.003
_REST = 1.0  # After waiting in vain, it does not wait at all for this long.
INTERRUPTS = (KeyboardInterrupt, SystemExit, GeneratorExit)
_IN_A_FOLDER = 64  # Connections, each of a few open files. A server has its `pool`.


_homes: "weakref.WeakSet[Pausing]" = weakref.WeakSet()
_registry = threading.RLock()
_paused = ExitStack()


@dataclass
class _Shared:
    """What the connections of one memory have in common."""

    policy: LastGood = field(default_factory=LastGood)
    remembered: Remembered = field(default_factory=Remembered)
    unsure: list[Row] = field(default_factory=list)  # Of attempts whose commit got no answer.
    attempts: dict[int, Attempt] = field(default_factory=dict)  # By thread.
    closings: int = 0  # How often one has closed its files, which may have been others when it opened them again.


class Home:
    """Threads take turns on `_mutex`. Processes that change anything take turns on the keyring's lock.

    In a cluster an ordinary write is an attempt, which takes neither: it has a connection to itself.

    An interrupt can strike as any function begins or returns. So the mutex is taken inside the `try`, by `_try_turn`,
    and released with no call before it. The files are closed, which frees the keyring's lock.
    """

    def __init__(
        self, where: Locations, clock: Callable[[], float], *, create: bool, shared: _Shared | None = None
    ) -> None:
        self.where = where
        self.clock = clock
        self._mutex = threading.RLock()
        self._storage: Storage | None = None
        self._holder = 0  # The thread that took its turn last.
        self._head_seen = b""
        self.closed = False
        self._changing = False
        self._kept_locked = False
        self._policy_seen: Policy | None = None
        self._snapshots_seen: float | None = None
        self._snapshots_settled = False  # Whether the ledger and the head are known to agree on `_snapshots_seen`.
        self._patient_from = 0.0
        self._marking: threading.Thread | None = None
        self._on_server, self._shared = isinstance(where.data_at, PostgresAddress), shared or _Shared()
        self._is_cluster = self._on_server and not isinstance(where.keys_at, Path)
        self._attempts: Attempts | None = None
        most = where.data_at.pool if isinstance(where.data_at, PostgresAddress) else _IN_A_FOLDER
        self._pool = ConnectionPool(partial(Home, where, clock, create=False, shared=self._shared), most - 1)
        with registered(self):
            try:
                if create:
                    connections.create_if_new(where, clock)
            except OSError as error:
                raise disk.failure(f"make a home at {where.data_at}", error) from None
        try:
            self.read((lambda storage: None) if shared else connections.require_fit)
        except BaseException:
            self.close()
            raise

    @property
    def policy(self) -> Policy:
        """Return the policy as the latest call saw it. This takes no lock, so a change must ask again under one."""
        return self._shared.policy.policy or Policy()

    def close(self) -> None:
        with self._mutex:
            self.closed = True
            self._detach()
        self._pool.close()

    def files(self, storage: Storage) -> object:
        """Return what is equal for all of this home's connections until its files may have been swapped."""
        return self._shared.closings, storage.keyring.file_id if isinstance(storage.keyring, FileKeyring) else None

    def mark_writes(self) -> None:
        """Give the writes that are under way their marks, before they wait. This itself waits for no other call."""
        if (writes := late_writes.unmarked(self.where.data_at)) and not self._attempt():
            self.read(partial(late_writes.mark, writes))

    def mark_writes_soon(self) -> None:
        """Mark them from another thread, for an event loop, which must not wait for a disk or a server."""

        def work() -> None:
            with suppress(Error):  # The write will meet the same failure, and report it.
                while late_writes.unmarked(self.where.data_at):
                    self.mark_writes()

        if not (self._marking and self._marking.is_alive()):
            self._marking = threading.Thread(target=work, name="unghost-marks")
            self._marking.start()

    def read(self, work: Callable[[Storage], _T], name: tuple[Namespace, str] | None = None) -> _T:
        """Run a short read, which waits for no other thread or process. The row or the key can each refuse it.

        A server is asked for the record of this `name` in the call's first round trip.
        """
        if self._is_cluster and (attempt := self._attempt()):
            return work(attempt)
        held: list[bool] = []
        try:
            if self._try_turn(held):
                if self._on_server and name and self._storage and not (self._kept_locked or self._changing):
                    read.prefetch(self._storage, *name)
                return self._read_here(work)
        finally:
            if True in held:
                self._mutex.release()
        return self._read_in_pool(work)

    def read_aside(self, work: Callable[[Storage], _T]) -> _T:
        """Run a long read on another connection, so that this process's writers do not wait for it either."""
        if attempt := self._attempt():
            return work(attempt)
        held: list[bool] = []
        try:
            if self._try_turn(held) and (self._kept_locked or self._changing):  # By this thread, so they wait anyway.
                return self._read_here(work)
        finally:
            if True in held:
                self._mutex.release()
        return self._read_in_pool(work)

    def read_recovered(self, work: Callable[[Storage], _T]) -> _T:
        """Finish what a crash left, and then run a long read on one state of the data, without the lock."""
        self.still(lambda storage: None)
        return self.read_aside(partial(in_snapshot, work))

    def read_settled(self, work: Callable[[Storage], _T]) -> _T:
        """Run a long read that must see no forget halfway. It keeps the lock only if forgets overtake it twice."""
        for _ in range(2):
            with self.exclusive() as storage:
                before = storage.journal.tip()
            try:
                found = self.read_aside(partial(in_snapshot, work))
            except Error:
                break
            if self.read(lambda storage: storage.journal.tip()) == before:
                return found
        with self.exclusive() as storage:
            return work(storage)

    def _read_in_pool(self, work: Callable[[Storage], _T]) -> _T:
        with self._pool.borrow() as connection:
            return Home._read_here(connection or self, work)

    def _read_here(self, work: Callable[[Storage], _T]) -> _T:
        with self._mutex:
            try:
                try:
                    return self._read(work)
                except ConnectionLost:
                    return self._read(work)
            except OSError as error:
                raise self._failure(error) from None
            except INTERRUPTS as error:
                self._interrupted(error)
                raise

    def _read(self, work: Callable[[Storage], _T]) -> _T:
        storage = self._attached()
        head = storage.keyring.poll_head()
        storage.policy_source.follow()
        storage.cache.require(head)
        if head != self._head_seen and not self._kept_locked:
            self._catch_up(storage)
        return work(storage)

    def change(self, work: Callable[[Storage], _T], drafts: Sequence[Draft] = ()) -> _T:
        """Run work that writes records in one transaction, at its end. It may be run several times."""
        if self._is_cluster:

            def prepared(attempt: Attempt) -> _T:
                if len(drafts) > _MOST_DRAFTS:
                    raise NeedsTurn
                attempt.read_ahead(drafts)
                return work(attempt)

            if attempt := self._attempt():
                return prepared(attempt)
            with suppress(NeedsTurn):
                return self._without_turn(prepared)
        with self.exclusive(drafts=drafts) as storage:
            return work(storage)

    def atomically(self, work: Callable[[], _T]) -> _T:
        """Run calls of this home as if nobody else made any. A write among them must be the last."""
        if self._attempt() or (self._kept_locked and self._holder == threading.get_ident()):
            return work()
        if self._is_cluster:
            with suppress(NeedsTurn):
                return self._without_turn(lambda attempt: work(), guess=True)
        with self.keep_locked():
            return work()

    def _attempt(self) -> Attempt | None:
        """Return the attempt that this thread is making."""
        attempt = self._shared.attempts.get(threading.get_ident()) if self._is_cluster else None
        return None if attempt is None or attempt.is_sent else attempt

    def _without_turn(self, work: Callable[[Attempt], _T], *, guess: bool = False, patience: float = PATIENCE) -> _T:
        held: list[bool] = []
        try:
            if not self._try_turn(held):
                with self._pool.borrow(leave=1) as connection:  # For reads.
                    if connection:
                        return Home._attempt_here(connection, work, guess, patience)
                if patience < PATIENCE:
                    raise NeedsTurn
                self._take_turn(held)
            if self._kept_locked or self._changing:
                raise NeedsTurn
            return self._attempt_here(work, guess, patience)
        finally:
            if True in held:
                self._mutex.release()

    def _attempt_here(self, work: Callable[[Attempt], _T], guess: bool, patience: float) -> _T:
        def noted(attempt: Attempt) -> _T:
            if attempt.policy is not self._policy_seen:
                if max_age.is_outdated(storage):
                    raise NeedsTurn
                self._policy_seen = attempt.policy
            try:
                self._shared.attempts[thread] = attempt
                return work(attempt)
            finally:
                self._shared.attempts.pop(thread, None)

        thread = threading.get_ident()
        with self._mutex:
            try:
                storage = self._attached()
                if self._attempts is None or self._attempts.storage is not storage:
                    self._attempts = Attempts(storage, self.where.data_at, self._shared.remembered, self._shared.unsure)
                return self._attempts.run(noted, guess=guess, patience=patience)
            except OSError as error:
                raise self._failure(error) from None
            except INTERRUPTS as error:
                self._shared.attempts.pop(thread, None)
                self._interrupted(error)
                raise

    @contextmanager
    def exclusive(
        self, *, thorough: bool = False, admitting: bool = False, drafts: Sequence[Draft] = ()
    ) -> Iterator[Storage]:
        """Take the home's lock for a change, after recovering from any crash or rollback.

        One that is `admitting` may let a cluster's writers go on before it ends.
        """
        held: list[bool] = []
        try:
            self._take_turn(held)
            if self._on_server and (known := self._storage) and not self._kept_locked:
                known.journal.prefetch_state()
                write.prefetch(drafts, known)
            storage = self._locked()
            try:
                self._begin_change(storage, thorough)
                storage.may_admit_writers = admitting and not self._kept_locked
                yield storage
            except INTERRUPTS as error:
                end_blocks(error)
                raise
            finally:
                self._end_change(storage)
        except OSError as error:
            raise self._failure(error) from None
        except INTERRUPTS as error:
            if True in held:
                self._interrupted(error)
            raise
        finally:
            if True in held:
                self._mutex.release()

    def give_way(self) -> None:
        """Let those who waited for the lock have it, between two parts of a long job. A lock does not see to that."""
        if not self._kept_locked:
            time.sleep(_GIVE_WAY)

    def still(self, work: Callable[[Storage], _T]) -> _T:
        """Run a read that no change comes between. Inside `keep_locked` that needs no check, and so no round trip."""
        if attempt := self._attempt():
            return work(attempt)
        if self._is_cluster:
            with suppress(NeedsTurn):
                return self._without_turn(work)
        held: list[bool] = []
        try:
            self._take_turn(held)
            kept = self._storage if self._kept_locked and not self._changing else None
            with nullcontext(kept) if kept else self.exclusive() as storage:
                return work(storage)
        except OSError as error:
            raise self._failure(error) from None
        finally:
            if True in held:
                self._mutex.release()

    def _try_turn(self, held: list[bool], timeout: float = 0.0) -> bool:
        held.extend(map(self._mutex.acquire, (True,), (timeout,)))  # One call, so nothing comes between the two.
        if held[-1]:
            self._holder = threading.get_ident()
        return held[-1]

    def _take_turn(self, held: list[bool]) -> None:
        if self._is_cluster and self._attempt():
            raise NeedsTurn
        if not self._try_turn(held):
            self.mark_writes()
            if not self._try_turn(held, _PATIENCE):
                with waits.announced(self.where.data_at, lambda: waits.thread(self._holder)):
                    self._try_turn(held, -1)

    def _interrupted(self, error: BaseException) -> None:
        """Close the files, which ends the transaction and the lock in whatever state they were left."""
        end_blocks(error)
        self._changing = False
        self._detach()

    def release_on_commit(self, storage: Storage) -> None:
        """Let the lock go with the commit of a change's last transaction, which saves a server's round trip."""
        lock = storage.keyring.lock
        if isinstance(lock, Freshness) and lock.turn and not self._kept_locked:
            lock.release_on_commit()

    def if_free(self, work: Callable[[Storage], _T]) -> _T | None:
        """Make a change that is better skipped than waited for. Returns None if others keep the home busy."""
        patience = _PATIENCE if time.monotonic() >= self._patient_from else 0.0
        if self._attempt():
            raise NeedsTurn
        if self._is_cluster:
            with suppress(NeedsTurn):
                return self._without_turn(work, patience=max(patience / 3, 0.001))
        held: list[bool] = []
        try:
            if not self._try_turn(held, patience):
                return None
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
        except INTERRUPTS as error:
            if True in held:
                self._interrupted(error)
            raise
        finally:
            if True in held:
                self._mutex.release()

    @contextmanager
    def keep_locked(self) -> Iterator[None]:
        """Keep the lock from one call to the next, so that what was read still holds when it is written."""
        held: list[bool] = []
        outer = True
        try:
            self._take_turn(held)
            outer = self._kept_locked
            try:
                with self.exclusive() as storage:
                    self._kept_locked = True
                yield
            finally:
                if self._kept_locked and not outer:
                    self._kept_locked = False
                    if self._storage is storage:
                        storage.keyring.lock.release()
        except INTERRUPTS as error:
            if not outer:
                self._interrupted(error)
            raise
        finally:
            if True in held:
                self._mutex.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep other threads out during a fork, and close the files unless this thread is in a call."""
        with self._mutex:
            if not (self._changing or self._kept_locked):
                self._detach()
            parent = os.getpid()
            yield
            if os.getpid() != parent:
                self._pool.after_fork()

    def _begin_change(self, storage: Storage, thorough: bool) -> None:
        self._changing = True
        storage.policy_source.follow()
        storage.cache.require(storage.keyring.poll_head())
        if recovered := thorough or not storage.in_step():
            recovery.recover(storage, thorough=thorough)
        if recovered or not self._snapshots_settled or storage.keyring.traits.snapshots != self._snapshots_seen:
            snapshots.settle(storage)
            self._snapshots_seen = storage.keyring.traits.snapshots
            self._snapshots_settled = True
        if self._shared.unsure:
            adopt(storage, self._shared.unsure)
        if storage.policy is not self._policy_seen:
            with suppress(StorageError):  # On a full disk no write can follow, and the next call tries again.
                max_age.void_if_outdated(storage)
                self._policy_seen = storage.policy

    def _end_change(self, storage: Storage) -> None:
        self._changing = storage.may_admit_writers = False
        if not self._kept_locked:
            storage.keyring.lock.release()

    def _catch_up(self, storage: Storage) -> None:
        lock = storage.keyring.lock
        if self._is_cluster and isinstance(lock, Freshness) and lock.is_sound() and storage.in_step():
            self._head_seen = lock.edition()  # The turn would hold up every writer.
        # Whoever holds the lock has recovered the home, or is doing it.
        elif storage.keyring.lock.acquire(wait=False):
            try:
                with suppress(StorageError):  # A full disk should not stop reads.
                    if not storage.in_step():
                        recovery.recover(storage)
                        self._snapshots_settled = False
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
                with waits.announced(self.where.data_at, self._other_holder):
                    storage.keyring.lock.acquire(wait=True)
            if not storage.was_replaced():  # Asked under the lock, since it may happen while we wait.
                return storage
            storage.keyring.lock.release()
            self._detach()

    def _other_holder(self) -> str | None:
        data, keys = self.where.data_at, self.where.keys_at
        if isinstance(keys, Path):
            return waits.process(keys / KEYRING)
        if isinstance(data, Path):
            return waits.process(data / folder_lock.LOCK)
        return self._read_in_pool(lambda storage: waits.session(storage.engine, sessions.lock_number(data)))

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
            self._storage = connections.attach(self.where, self.clock, self._shared.policy)
        return self._storage

    def _detach(self) -> None:
        storage, self._storage, self._head_seen = self._storage, None, b""
        if storage:
            self._shared.closings += 1
            storage.close()

    def _failure(self, error: OSError) -> StorageError:
        return disk.failure(f"use the home at {self.where.data_at}", error)


def end_blocks(error: BaseException) -> None:
    """End the `with` blocks that an interrupt struck on their way in or out. Its traceback would keep them open."""
    traceback.clear_frames(error.__traceback__)


def in_snapshot(work: Callable[[Storage], _T], storage: Storage) -> _T:
    with storage.snapshot():
        return work(storage)


def _acquire_within(storage: Storage, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not storage.keyring.lock.acquire(wait=False):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True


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
