"""Statements in libpq's pipeline mode, through psycopg's low-level interface.

Its cursors would cost a round trip for each statement, and would wait for ever for a server that hangs.
"""

import itertools
import os
import re
import selectors
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGresult

_MOST_PREPARED_ARGUMENTS = 10  # Longer lists come in every length.
_BINARY = 1
_ROWS, _SYNC, _ERROR = map(int, (ExecStatus.TUPLES_OK, ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR))

# The errors after which the pipeline can go on.
CONTENTION = (psycopg.errors.SerializationFailure, psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)


class Timeout(Exception):
    pass


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any], timeout: float) -> None:
        self._connection, self._pg, self._timeout = connection, connection.pgconn, timeout
        self._loader = Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        self._preparing: list[str] = []
        self.prepares = False  # It may only if the session is its own.
        self.queued = 0
        self.before_failure: list[list[Any]] = []  # The answers that came before the last error.
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._pg.socket, selectors.EVENT_READ)
        self._pg.enter_pipeline_mode()

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def is_broken(self) -> bool:
        """Whether the connection is lost. An idle session has something to read only when the server is ending it."""
        return self._pg.status != ConnStatus.OK or (not self.queued and bool(self._selector.select(0)))

    def queue(self, sql: str, arguments: Sequence[object] = ()) -> None:
        values = [each if type(each) is bytes else _dumped(each) for each in arguments] if arguments else None
        formats = [isinstance(each, (bytes, str)) for each in arguments] if arguments else None
        if not self.prepares or len(arguments) > _MOST_PREPARED_ARGUMENTS:
            self._pg.send_query_params(_numbered(sql), values, None, formats, _BINARY)
        else:
            self._pg.send_query_prepared(self._name(sql), values, formats, _BINARY)
        self.queued += 1

    def finish(self, count: int = 1) -> list[list[Any]]:
        """Wait for all that is queued. Returns the rows of the last `count` queries, if there were so many.

        After an error the server skips the rest, and neither parses nor logs it.
        """
        pg, self.queued, preparing, self._preparing = self._pg, 0, self._preparing, []
        answers: list[PGresult] = []
        pg.pipeline_sync()
        while pg.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        failure = None
        while True:
            while pg.is_busy():
                self._wait(selectors.EVENT_READ)
            if (result := pg.get_result()) is None:
                if pg.status != ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif (status := result.status) == _ROWS:
                answers.append(result)
            elif status == _SYNC:
                break
            elif status == _ERROR:
                failure = psycopg.errors.error_from_result(result)
                if not isinstance(failure, CONTENTION):
                    raise failure
        if failure:
            self.before_failure = list(map(self._load, answers))
            for sql in preparing:
                del self._prepared[sql]
            raise failure
        return list(map(self._load, answers[-count:]))

    def _load(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def _name(self, sql: str) -> bytes:
        if sql not in self._prepared:
            self._prepared[sql] = os.urandom(8).hex().encode()  # A pooler's session may still have another client's.
            self._preparing.append(sql)
            self._pg.send_prepare(self._prepared[sql], _numbered(sql))
        return self._prepared[sql]

    def _wait(self, events: int) -> None:
        if events != selectors.EVENT_READ:
            self._selector.modify(self._pg.socket, events)
        try:
            # A little longer than the server's own limit on a lock, whose error says more.
            deadline = time.monotonic() + self._timeout + 1
            while not self._selector.select(min(self._timeout + 1, 3600)):
                if time.monotonic() >= deadline:
                    raise Timeout
        finally:
            if events != selectors.EVENT_READ:
                self._selector.modify(self._pg.socket, selectors.EVENT_READ)
        self._pg.consume_input()


def _dumped(value: object) -> bytes | None:
    """Encode an argument. The server knows its type from where it stands."""
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.replace("\0", "\ufffd").encode()  # Only a receipt's reference can have one, and only for look-ups.
    return repr(value if isinstance(value, float) else int(value)).encode()  # type: ignore[call-overload]


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
