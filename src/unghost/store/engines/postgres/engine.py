"""The store's queries on one connection to PostgreSQL's primary, directly or through a pooler.

Any error but `Overtaken` ends the connection, and with it the lock and the transaction. The next call opens another.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg

from unghost import grants
from unghost.errors import NO_HOME, StorageError
from unghost.ledger.receipts import Check
from unghost.store.engines.postgres import checks, schema, sessions, turns
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.pipeline import CONTENTION, Pipeline, Timeout
from unghost.store.engines.protocol import CHANGES, ConnectionLost, Overtaken, Query

STANDBY_WAIT = 2.0


_MOST_QUEUED = 512
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_COMMIT: Query = ("COMMIT", ())


class Missing(StorageError):
    """The database has no home."""


class PostgresEngine:
    """Its caller keeps threads apart. Only the heartbeat of a turn comes from another."""

    lanes = schema.LANES

    def __init__(self, address: PostgresAddress, *, create: bool = False) -> None:
        self.address, self.turns = address, turns.Turns(address)
        self._in_transaction = self._has_changes = self._has_turn = self._yields = self._closed = False
        self._awaited: dict[int, int] = {}  # By intent, a place in the WAL at or after its commit.
        self._standbys = (0.0, "")  # Until when a receipt may say this of them.
        self.unlocks_on_commit = self.opens_gate_on_commit = self._conditions_met = False
        self.before_yielding: list[list[Any]] = []
        self._expected: dict[str, Sequence[object]] = {}
        self._known: dict[tuple[object, ...], list[Any]] = {}
        self._sending, self._beating, self._answered = threading.RLock(), False, 0.0
        connection = sessions.connect(address)
        self._role: str = connection.info.user
        self._pipeline = Pipeline(connection, address.timeout)  # A pooler greets a client, and may then never answer.
        self._settings: list[Query] = []  # For the start of each transaction, where the session is not our own.
        try:
            self.name = f"data on the primary {connection.info.host}:{connection.info.port}"
            self.is_pooled = not sessions.is_own(connection, address, self.ask)
            if self.is_pooled:
                self._settings = [(sessions.settings(connection, address, local=True), ())]
            else:
                self.rows(sessions.settings(connection, address, local=False))
            found = schema.version(self.rows, address.schema)
            if not (found or create):
                raise Missing(NO_HOME.format(address))
            if found < schema.FORMAT:
                with closing(sessions.connect(address)) as other:
                    schema.upgrade(
                        other, address.schema, self.turns.turn, sessions.settings(other, address, local=True)
                    )
            self._pipeline.prepares = not self.is_pooled
        except BaseException as error:  # noqa: BLE001 - `_failure` passes the others on.
            self.close()
            raise self._failure(error) from None

    def close(self) -> None:
        with self._sending:
            if not self._closed:
                self._closed, self._has_turn = True, False
                self._pipeline.close()

    def was_replaced(self) -> bool:
        with self._sending:
            return self._closed or self._pipeline.is_broken()

    # Queries

    def rows(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]:
        if not sql.startswith(CHANGES):
            known = self._known.pop((sql, *arguments), None) if self._known else None
            return self.answers([(sql, arguments)])[0] if known is None else known
        self.many(sql, [arguments])
        return []

    def one(self, sql: str, arguments: Sequence[object] = ()) -> Any:
        rows = self.rows(sql, arguments)
        return rows[0] if rows else None

    def many(self, sql: str, arguments: Iterable[Sequence[object]]) -> None:
        """Run a statement once for each set of arguments. Inside a transaction, they are sent with the next query."""
        self._known.clear()
        if alone := not self._in_transaction:
            self.begin()
        for each in arguments:
            self._has_changes = True
            self._send([(sql, each)], int(self._pipeline.queued >= _MOST_QUEUED))
        if alone:
            self._end("COMMIT")

    def answers(self, queries: Sequence[Query]) -> list[list[Any]]:
        """Run queries in one round trip, each on the data as it is then."""
        if self._in_transaction or self._has_turn:
            return self._send(queries, len(queries))
        if len(queries) == 1 and queries[0][0].lstrip().startswith("SELECT"):
            return self._send([*self._settings, *queries], 1)
        return self._send([(_BEGIN, ()), *self._settings, *queries, _COMMIT], len(queries))

    def ask(self, sql: str) -> list[Any]:
        """Run a check. If the server refuses it, raise `Refusal`, and keep the transaction and the turn."""
        [(text,)] = self.answers(checks.asking(sql))[-1]
        return checks.answer(text, self._role)

    def expect(self, sql: str, arguments: Sequence[object] = ()) -> None:
        self._expected[sql] = arguments

    def with_expected(self, query: Query) -> list[Any]:
        """Run a query and then the expected ones. Each of their answers serves once, until anything is changed."""
        return self._keeping_expected(self.answers([query, *self._expected.items()]))

    def _keeping_expected(self, answers: list[list[Any]]) -> list[Any]:
        expected, self._expected = self._expected.items(), {}
        self._known = {(sql, *arguments): rows for (sql, arguments), rows in zip(expected, answers[1:], strict=True)}
        return answers[0]

    def _send(self, queries: Sequence[Query], answers: int = 0) -> list[list[Any]]:
        """Queue statements. For the answers of the last queries, send all that is queued and wait."""
        with self._sending:
            if self._closed:
                raise ConnectionLost(f"The connection to {self.address} was lost in the middle of a call. Try again.")
            try:
                for query in queries:
                    self._pipeline.queue(*query)
                if not answers:
                    return []
                found = self._pipeline.finish(answers)
                self._answered, self._conditions_met = time.monotonic(), True
                return found
            except BaseException as error:  # noqa: BLE001 - `_failure` passes the others on.
                if self._yields and isinstance(error, CONTENTION):
                    overtaken, self.before_yielding = Overtaken(), self._pipeline.before_failure
                    overtaken.after_changes = self._conditions_met or [("met",)] in self.before_yielding
                    self._end("ROLLBACK")
                    raise overtaken from None
                self.close()
                raise self._failure(error) from None

    # Transactions

    def begin(self, *, write: bool = True) -> None:
        if not self._has_turn:  # Or one is open, and nobody else changes anything.
            self._send([(_BEGIN if write else _SNAPSHOT, ()), *self._settings])
        self._in_transaction = True

    def begin_yielding(self, conditions: Sequence[Query], patience: float) -> None:
        """Begin a transaction that raises `Overtaken` if one of these statements, or a wait for a lock, fails."""
        self.begin()
        self._yields, self._conditions_met = True, False
        bounds = (self.turns.bound_silence, f"SET LOCAL lock_timeout = {round(1000 * patience)}")
        self._send([*((sql, ()) for sql in bounds), *conditions, ("SELECT 'met'::text", ())])

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        if self._in_transaction and self._has_turn and not self._has_changes:
            self._in_transaction = False
        elif self._in_transaction:
            self.unlocks_on_commit = self.opens_gate_on_commit = False
            with suppress(StorageError):
                self._end("ROLLBACK")

    def _end(self, how: str) -> None:
        following = [(turns.RELEASE, ())] if self.unlocks_on_commit else self._pinning() if self._has_turn else []
        following += [(self.turns.open_gate, ())] if self.opens_gate_on_commit else []
        if self.unlocks_on_commit:
            self._known.clear()
        with self._sending:
            self._has_turn &= not self.unlocks_on_commit
            self._in_transaction = self._has_changes = self.unlocks_on_commit = self.opens_gate_on_commit = False
            try:
                self._send([(how, ()), *following], 1)
            finally:
                self._yields = False

    # The turn

    def lock(self, *, wait: bool = True, first: Query = ("SELECT", ())) -> list[Any] | None:
        """Take the turn, and run a query and the expected ones in it. Returns None if another client has it."""
        expected = self._expected.items()
        taking = [*self._pinning(), (self.turns.take(wait=wait), ()), (turns.GRANTED, ())]
        granted, *answers = self._send([*taking, first, *expected], 2 + len(expected))
        if granted != [(True,)]:
            self._end("COMMIT")
            return None
        with self._sending:
            self._has_turn = True
            if not self._beating:
                with suppress(RuntimeError):  # No thread starts once the program is ending.
                    threading.Thread(target=self._beat, name="unghost-heartbeat", daemon=True).start()
                    self._beating = True
        return self._keeping_expected(answers)

    def unlock(self, last: Query | None = None) -> list[Any]:
        """End the turn, and return the answer to the last query in it."""
        self._known.clear()
        with self._sending:
            self._has_turn = self._in_transaction = self.unlocks_on_commit = self.opens_gate_on_commit = False
            return self._send([*([last] if last else []), ("ROLLBACK", ()), (turns.RELEASE, ())], 1 + bool(last))[0]

    def _pinning(self) -> list[Query]:
        return [(_BEGIN, ()), *self._settings, (self.turns.bound_silence, ())]

    def _beat(self) -> None:
        """Show the server that this process lives, while its turn waits for Vault or for the caller's code."""
        while True:
            time.sleep(turns.HEARTBEAT)
            with self._sending:
                if not self._has_turn:
                    self._beating = False
                    return
                if time.monotonic() - self._answered >= turns.HEARTBEAT:
                    with suppress(StorageError):  # That has closed it, as the turn's next query finds.
                        self._send([("SELECT", ())], 1)

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        yield  # Readers lock nothing here, and writers have taken turns already.

    def index_ids(self) -> None:
        """Do nothing. The index is always there, since a client's role may not own the table."""

    def is_intact(self) -> bool:
        try:
            return not self.ask(checks.INVALID_INDEXES)
        except checks.Refusal:
            return True  # That is no sign of damage, and `doctor` names it.

    def standbys_lacking(self, intent: int, *, wait: bool) -> int:
        deadline, pause = time.monotonic() + (STANDBY_WAIT if wait else 0), 0.001
        try:
            while (behind := self._behind(intent)) and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, 0.1))
        except checks.Refusal:
            return 1  # One may lack it, for all that can be shown.
        if not behind:
            self._awaited.pop(intent, None)
        return behind

    def _behind(self, intent: int) -> int:
        standbys = checks.standbys(self.ask)
        if standbys and intent not in self._awaited:
            self._awaited[intent] = checks.wal_position(self.ask)
        return sum(each.flushed < self._awaited[intent] for each in standbys)

    def checks(self) -> list[Check]:
        if time.monotonic() >= self._standbys[0]:
            try:
                count = len(checks.standbys(self.ask))
                known = f"{count} known to the primary" if count else ""
            except checks.Refusal:
                known = "the primary refuses to list them, as `unghost doctor` explains"
            self._standbys = (time.monotonic() + 1, known)
        result = f"{self._standbys[1]}; one that lags holds only ciphertext that needs those keys"
        return [Check("standbys", "not read", result)] if self._standbys[1] else []

    def _failure(self, error: BaseException) -> BaseException:
        unsure = "A change that was under way may or may not have happened."
        if isinstance(error, Timeout):
            return StorageError(f"{self.address} did not answer within {self.address.timeout:g} s. {unsure}")
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return StorageError(f"Another client kept {self.address} busy for {self.address.timeout:g} s. Try again.")
        if isinstance(error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout):
            return ConnectionLost(f"Cannot use {self.address}: {sessions.first_line(error)}. {unsure}")
        if isinstance(error, psycopg.Error):
            return StorageError(
                f"Cannot use {self.address}: {grants.explained(sessions.first_line(error), self._role)}."
            )
        return error
