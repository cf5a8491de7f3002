"""The store's queries on one session of PostgreSQL's primary.

Any error ends the session, and with it the lock and the transaction. The home's next call opens another.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from unghost.errors import NO_HOME, StorageError
from unghost.ledger.receipts import Check
from unghost.store.engines.postgres import schema, sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.pipeline import Pipeline, Timeout
from unghost.store.engines.postgres.schema import STANDBYS
from unghost.store.engines.protocol import ConnectionLost

STANDBY_WAIT = 2.0

Query = tuple[str, Sequence[object]]

_CHANGES = ("INSERT", "UPDATE", "DELETE")
_BEHIND = f"SELECT count(*) {STANDBYS} AND coalesce(sender.flush_lsn, slot.restart_lsn, '0/0') < ?::text::pg_lsn"


class Missing(StorageError):
    """The database has no home."""


class PostgresEngine:
    def __init__(self, address: PostgresAddress, *, create: bool = False) -> None:
        self.address, self.lock_number = address, sessions.lock_number(address)
        self._in_transaction = self._closed = False
        self._awaited: dict[int, str] = {}  # By intent, a place in the WAL at or after its commit.
        self._standbys = (0.0, 0)
        self.unlocks_on_commit = False
        self._expected: dict[str, Sequence[object]] = {}
        self._known: dict[tuple[object, ...], list[Any]] = {}
        connection = sessions.connect(address)
        try:
            found = schema.version(connection, address.schema)
            if not (found or create):
                raise Missing(NO_HOME.format(address))
            if found < schema.FORMAT:
                schema.upgrade(connection, address.schema, self.lock_number)
            self.name = f"data on the primary {connection.info.host}:{connection.info.port}"
            self._pipeline = Pipeline(connection, address.timeout)
        except BaseException as error:  # noqa: BLE001 - `_failure` passes the others on.
            connection.close()
            raise self._failure(error) from None

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._pipeline.close()

    def was_replaced(self) -> bool:
        return self._closed or self._pipeline.is_broken()

    def rows(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        if not sql.startswith(_CHANGES):
            known = self._known.pop((sql, *arguments), None) if self._known else None
            return self.answers([(sql, arguments)])[0] if known is None else known
        self.many(sql, [arguments])
        return []

    def one(self, sql: str, arguments: Sequence[object] = ()) -> Any:
        rows = self.rows(sql, arguments)
        return rows[0] if rows else None

    def many(self, sql: str, arguments: Iterable[Sequence[object]]) -> None:
        self._known.clear()
        for each in arguments:
            self.queue(sql, each)
        if not self._in_transaction:
            self._finish()

    def answers(self, queries: Sequence[Query]) -> list[list[Any]]:
        """In one round trip."""
        for query in queries:
            self.queue(*query)
        return self._finish(len(queries)) or [[]]

    def expect(self, sql: str, arguments: Sequence[object] = ()) -> None:
        self._expected[sql] = arguments

    def with_expected(self, lock: Query, query: Query) -> list[Any] | None:
        """Ask for the lock, and with it for the first queries under it. Returns None if the lock was not granted.

        Each expected answer serves once, until anything is changed.
        """
        granted, first, *others = self.answers([lock, query, *self._expected.items()])
        if granted == [(False,)]:
            return None
        expected, self._expected = self._expected.items(), {}
        self._known = {(sql, *arguments): rows for (sql, arguments), rows in zip(expected, others, strict=True)}
        return first

    def unlock(self) -> None:
        self._known.clear()
        self.queue("SELECT pg_advisory_unlock(?)", (self.lock_number,))
        if self._finish() != [[(True,)]]:
            self.close()  # Only a pooler in transaction mode can have given us another session.

    def queue(self, sql: str, arguments: Sequence[object] = ()) -> None:
        """It goes with the next query."""
        if self._closed:
            raise ConnectionLost(f"The connection to {self.address} was lost in the middle of a call. Try again.")
        try:
            self._pipeline.queue(sql, arguments)
        except BaseException as error:  # noqa: BLE001 - `_failure` passes the others on.
            self.close()
            raise self._failure(error) from None

    def _finish(self, count: int = 1) -> list[list[Any]]:
        try:
            return self._pipeline.finish(count)
        except BaseException as error:  # noqa: BLE001 - `_failure` passes the others on.
            self.close()
            raise self._failure(error) from None

    def begin(self, *, write: bool = True) -> None:
        self.queue("BEGIN" if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        self._in_transaction = True

    def commit(self) -> None:
        self._in_transaction = False
        self.queue("COMMIT")
        if self.unlocks_on_commit:
            self.unlocks_on_commit = False
            self.unlock()
        else:
            self._finish()

    def rollback(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            with suppress(StorageError):
                self.rows("ROLLBACK")

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        yield  # Readers lock nothing here, and writers have taken turns already.

    def index_ids(self) -> None:
        """It is always there, since a client's role may not own the table."""

    def is_intact(self) -> bool:
        sql = "SELECT count(*) FROM pg_index JOIN pg_class ON oid = indexrelid WHERE NOT indisvalid AND relnamespace = "
        return self.rows(f"{sql} current_schema()::regnamespace") == [(0,)]

    def standbys_lacking(self, intent: int, *, wait: bool) -> int:
        if intent not in self._awaited:
            (self._awaited[intent],) = self.one("SELECT pg_current_wal_flush_lsn()::text")
        deadline, pause = time.monotonic() + (STANDBY_WAIT if wait else 0), 0.001
        while (behind := int(self.one(_BEHIND, (self._awaited[intent],))[0])) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.1))
        if not behind:
            del self._awaited[intent]
        return behind

    def checks(self) -> list[Check]:
        if time.monotonic() >= self._standbys[0]:
            self._standbys = (time.monotonic() + 1, self.one(f"SELECT count(*) {STANDBYS}")[0])
        result = f"{self._standbys[1]} known to the primary; one that lags holds only ciphertext that needs those keys"
        return [Check("standbys", "not read", result)] if self._standbys[1] else []

    def _failure(self, error: BaseException) -> BaseException:
        unsure = "A change that was under way may or may not have happened."
        if isinstance(error, Timeout):
            return StorageError(f"{self.address} did not answer within {self.address.timeout:g} s. {unsure}")
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return StorageError(f"Another client kept {self.address} busy for {self.address.timeout:g} s. Try again.")
        if isinstance(error, psycopg.OperationalError):
            return ConnectionLost(f"Cannot use {self.address}: {sessions.first_line(error)}. {unsure}")
        if isinstance(error, psycopg.Error):
            return StorageError(f"Cannot use {self.address}: {sessions.first_line(error)}.")
        return error
