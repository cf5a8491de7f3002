"""The locks on a guard's keys: files in the home's folder, or advisory locks in its database.

Callers take back ends in the order of their identities, a back end's stripes in rising order, and the
home's own lock only after those. So no two can wait for each other.
"""

import os
import random
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from unghost import disk
from unghost.errors import StorageError
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine

if TYPE_CHECKING:
    from unghost.store.engines.postgres.engine import PostgresEngine

_LOST = (
    "The session on {} that held a key's lock was lost, so another client may have used the key meanwhile. "
    "A write may or may not have happened, and a forget that began is still an open case. Try again."
)


class FileLocks:
    """They cannot be lost while the process lives."""

    at_risk = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def taken(self, name: str, stripes: Iterable[int]) -> Iterator[None]:
        folder = self._folder / name
        with ExitStack() as held:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                for stripe in stripes:
                    file = held.enter_context(closing(disk.File(str(folder / str(stripe)), os.O_RDWR | os.O_CREAT)))
                    file.lock.acquire(wait=True)
                    held.callback(file.lock.release)
            except OSError as error:
                raise disk.failure(f"lock a key in {folder}", error) from None
            yield

    def require(self, data: Engine) -> None:
        pass

    def close(self) -> None:
        pass


class _Session(NamedTuple):
    engine: "PostgresEngine"
    token: int  # A lock that it holds with the others, by which another session sees that it is there.


class AdvisoryLocks:
    """Each holder has a transaction of its own, so threads exclude each other as machines do.

    One that stalls keeps its locks: nothing could stop it from writing to the guarded store when it wakes.
    """

    def __init__(self, address: PostgresAddress) -> None:
        self._address = address
        self._idle: list[_Session] = []
        self._held: dict[_Session, int] = {}  # With the thread of each.
        weakref.finalize(self, _close_all, self._idle)
        _in_use.add(self)

    @property
    def at_risk(self) -> bool:
        return threading.get_ident() in list(self._held.values())

    @contextmanager
    def taken(self, name: str, stripes: Iterable[int]) -> Iterator[None]:
        numbers = [(sessions.lock_number(self._address, f"guard/{name}/{stripe}"),) for stripe in stripes]
        with self._transaction() as engine:
            engine.answers([("SAVEPOINT keys", ()), *(("SELECT pg_advisory_xact_lock(?)::text", n) for n in numbers)])
            try:
                yield
            finally:
                with suppress(StorageError):  # It has closed the session.
                    engine.answers([("ROLLBACK TO keys", ()), ("RELEASE keys", ())])
            if engine.was_replaced():
                raise StorageError(_LOST.format(self._address))

    @contextmanager
    def _transaction(self) -> Iterator["PostgresEngine"]:
        """Yield the engine of this thread's transaction, which holds all of its locks."""
        thread = threading.get_ident()
        if outer := [session for session, owner in list(self._held.items()) if owner == thread]:
            yield outer[0].engine
            return
        session = self._session()
        try:
            self._begin(session)
            self._held[session] = thread
            yield session.engine
        finally:
            self._held.pop(session, None)
            with suppress(StorageError):
                session.engine.unlock()
                self._idle.append(session)

    def _begin(self, session: _Session) -> None:
        """Behind a pooler only a few hold locks at once: each keeps a session, and needs a second for the home."""
        engine, address = session.engine, self._address
        seats = [sessions.lock_number(address, f"guard/{seat}") for seat in range(max(address.pool // 2, 1))]
        seated = " OR ".join(f"pg_try_advisory_xact_lock({seat})" for seat in seats) if engine.is_pooled else "true"
        deadline, pause = time.monotonic() + address.timeout, 0.002
        while True:
            engine.begin()
            if engine.one(f"SELECT {seated}, pg_advisory_xact_lock(?)::text", (session.token,))[0]:
                return
            engine.rollback()
            if time.monotonic() >= deadline:
                raise StorageError(f"Other guarded calls kept {address} busy for {address.timeout:g} s. Try again.")
            time.sleep(random.uniform(0, pause := min(2 * pause, 0.1)))

    def require(self, data: Engine) -> None:
        """Raise if this thread has lost its locks. The data's own session is asked, since a primary may be deposed."""
        for session, thread in list(self._held.items()):
            mine = thread == threading.get_ident()
            if mine and data.one("SELECT pg_try_advisory_xact_lock(?)", (session.token,)) != (False,):
                session.engine.close()
                self.close()
                raise StorageError(_LOST.format(self._address))

    def close(self) -> None:
        _close_all(self._idle)

    def _session(self) -> _Session:
        from unghost.store.engines.postgres.engine import PostgresEngine

        with suppress(IndexError):
            while (session := self._idle.pop()).engine.was_replaced():
                session.engine.close()
            return session
        return _Session(PostgresEngine(self._address), int.from_bytes(os.urandom(8), signed=True))


def _close_all(idle: list[_Session]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().engine.close()


def _before_fork() -> None:
    """Close the idle sessions, since one that parent and child shared would give both the same lock."""
    for locks in list(_in_use):
        locks.close()


_in_use: "weakref.WeakSet[AdvisoryLocks]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
