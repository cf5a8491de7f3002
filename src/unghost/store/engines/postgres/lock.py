"""Where the database stands, in one query that every call begins with, and the lock that clients take turns on."""

from contextlib import suppress
from hashlib import sha256

from unghost.errors import StorageError
from unghost.keyring.vault.freshness import View
from unghost.store.engines.postgres.engine import PostgresEngine

# A restored row has a new xmin, and a restored table a new file, whatever their contents.
_LOOK = """
SELECT (SELECT ledger.xmin::text || '/' || position FROM ledger ORDER BY position DESC LIMIT 1),
    (SELECT xmin::text FROM state), (SELECT leased FROM leases), (SELECT xmin::text FROM policy),
    pg_relation_filenode('records')::bigint
"""
_LEASE = "UPDATE leases SET leased = greatest(leased, ?)"
_RUN = """
SELECT extract(epoch FROM pg_postmaster_start_time())::text, oid::bigint
FROM pg_database WHERE datname = current_database()
"""


class PostgresLock:
    shared = True

    def __init__(self, engine: PostgresEngine) -> None:
        self._engine = engine
        self._run = sha256(repr(engine.one(_RUN)).encode()).digest()[:12]
        self._policy: str | None = None
        self._leased = 0
        self._leaving = False

    def look(self) -> View:
        return self._view(self._engine.one(_LOOK))

    def acquire(self, wait: bool) -> View | None:
        self._leaving = False
        lock = "SELECT pg_advisory_lock(?)::text" if wait else "SELECT pg_try_advisory_lock(?)"
        try:
            # The look is a statement of its own, so that it sees all that the last holder did.
            found = self._engine.with_expected((lock, (self._engine.lock_number,)), (_LOOK, ()))
            return None if found is None else self._view(found[0])
        except BaseException:
            self._engine.close()
            raise

    def release_on_commit(self) -> None:
        self._leaving = self._engine.unlocks_on_commit = not self._leased

    def release(self, *, look: bool) -> View | None:
        gone = self._leaving and not self._engine.unlocks_on_commit
        self._leaving = self._engine.unlocks_on_commit = False
        with suppress(StorageError):  # The lock has gone with the session.
            if self._leased:  # Again, in case its transaction was rolled back.
                self._engine.rows(_LEASE, (self._leased,))
                self._leased = 0
            view = self.look() if look and not gone else None
            self._policy = None
            if not gone:
                self._engine.unlock()
            return view
        return None

    def note_leased(self, count: int) -> None:
        self._engine.rows(_LEASE, (count,))
        self._leased = count

    def policy_edition(self) -> str:
        """From this call's look, if it has had one."""
        if self._policy is None:
            self.look()
        edition, self._policy = self._policy, None
        return edition or ""

    def _view(self, found: list[object]) -> View:
        tip, state, leased, edition, file = found
        if not isinstance(leased, int):
            raise StorageError("The database is being restored, or its restore was cut short.")
        self._policy = f"{edition}/{file}"
        return View((tip, state, leased), self._run + str(file).encode(), leased)
