"""One PostgreSQL server: a connection to it, and its files if they are on this machine.

Threads may share the connection, and it outlives the server's restarts.
"""

import ipaddress
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from unghost import grants
from unghost.backends.postgres.options import Address, driver

_T = TypeVar("_T")

_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "10000", "fallback_application_name": "unghost"}
# Row security would hide rows from a forget and from its check alike. Off, it makes such a query fail.
_SESSION = {"statement_timeout": "30s", "lock_timeout": "5s", "row_security": "off"}
_SET = """
    SELECT set_config(name, value, %s) FROM unnest(%s::text[], %s::text[]) AS s(name, value)
    WHERE current_setting(name, true) IS NOT NULL
"""
_REPLAYED = "SELECT pg_is_in_recovery() AND pg_last_wal_replay_lsn() >= %s::pg_lsn"

PID_FILE = "postmaster.pid"
PROCESSES = Path("/proc")


class Node:
    def __init__(self, libpq: dict[str, str], session: dict[str, str] | None = None) -> None:
        self._libpq, self._session = libpq, _SESSION | (session or {})
        self._connection: Any = None
        self._pooled = False
        self._lock = threading.RLock()
        self._refused: dict[str, str] = {}  # By query.

    def at(self, address: Address) -> "Node":
        """Return a node for another server of the cluster, with the same user, database and options."""
        same = {name: value for name, value in self._libpq.items() if name != "hostaddr"}
        return Node(same | {"host": address[0], "port": str(address[1]), "target_session_attrs": "any"})

    def twin(self, **session: str) -> "Node":
        return Node(self._libpq, session)

    def in_database(self, name: str) -> "closing[Node]":
        return closing(Node(self._libpq | {"dbname": name}, self._session))

    def run(self, work: Callable[[Any], _T]) -> _T:
        """Call `work` with the connection. It runs again if the connection had been lost, so it must be idempotent."""
        with self._lock:
            if self._connection is not None and not self._connection.closed:
                try:
                    return self._run(work)
                except driver().OperationalError:
                    if not self._connection.closed:
                        raise
            self._connection = self._connect()
            return self._run(work)

    def is_pooled(self) -> bool:
        return self.run(lambda _: self._pooled)

    def _run(self, work: Callable[[Any], _T]) -> _T:
        if not self._pooled:
            return work(self._connection)
        # A pooler hands its session on, so a setting that outlasted the transaction would be the application's too.
        with self._connection.transaction():
            self._set(self._connection)
            return work(self._connection)

    def _set(self, connection: Any) -> None:
        connection.execute(_SET, [self._pooled, list(self._session), list(self._session.values())])

    def _connect(self) -> Any:
        # A prepared statement would not survive a pooler.
        given = _DEFAULTS | self._libpq | {"client_encoding": "UTF8"}
        connection = driver().connect(**given, autocommit=True, prepare_threshold=None)
        try:
            # A pooler makes up the process id that it greets a client with.
            self._pooled = _backend_pid(connection) != connection.info.backend_pid
            if not self._pooled:
                self._set(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def execute(self, query: str, *values: Any) -> None:
        self.run(lambda connection: connection.execute(query, values or None))

    def rows(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        return self.run(lambda connection: list(connection.execute(query, values or None)))

    def one(self, query: str, *values: Any) -> Any:
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None

    def one_if_allowed(self, query: str, *values: Any) -> Any:
        """Return a query's first value, or None where a hosted server refuses the function.

        It is for what a verdict can do without.
        """
        with suppress(*refusals()):
            return self.one(query, *values)
        return None

    def check(self, query: str, *values: Any, or_else: str | None = None) -> list[tuple[Any, ...]] | None:
        """Return a query's rows, or None if the server refuses both it and its stand-in, `or_else`.

        The refusal is then among `refused` until the query is answered.
        """
        with self._lock:
            self._refused.pop(query, None)
            try:
                return self.rows(query, *values)
            except refusals() as error:
                with suppress(*refusals()):
                    if or_else:
                        return self.rows(or_else, *values)
                self._refused[query] = self.explained(error)
                return None

    def refused(self) -> list[str]:
        with self._lock:
            return list(self._refused.values())

    def explained(self, refusal: Any) -> str:
        """Return the server's words for a refused check, with the grant that would allow it."""
        role = self.run(lambda connection: connection.info.user)
        return grants.explained(str(refusal.diag.message_primary).rstrip("."), role)

    def stream(self, query: str) -> Iterator[tuple[Any, ...]]:
        """Yield the rows of a long query, on a connection of its own that ends with it."""
        with closing(self._connect()) as connection, connection.transaction(), connection.cursor("rows") as cursor:
            self._set(connection)
            yield from cursor.execute(query)

    def setting(self, name: str) -> Any:
        """Return a setting in its base unit, or None if this version lacks it or the user may not see it."""
        rows = self.check("SELECT setting FROM pg_settings WHERE name = %s", name)
        return rows[0][0] if rows else None

    def address(self) -> Address:
        return self.run(lambda connection: (connection.info.host, connection.info.port))

    def system(self) -> int:
        """Return the identifier that a primary shares with its standbys."""
        return int(self.one_if_allowed("SELECT system_identifier FROM pg_control_system()") or 0) % 2**64

    def started(self) -> str:
        """Return the moment of its start, which tells two addresses of one server from two servers.

        If that is refused, each address counts as a server of its own.
        """
        rows = self.check("SELECT extract(epoch FROM pg_postmaster_start_time())::text")
        return str(rows[0][0]) if rows else f"at {spelled(self.address())}"

    def is_standby(self) -> bool:
        recovering = self.one_if_allowed("SELECT pg_is_in_recovery()")
        return bool(self.one("SHOW transaction_read_only") == "on" if recovering is None else recovering)

    def flushed(self) -> str | None:
        """Return a place in the WAL at or after every commit so far, or None if the server refuses to name one."""
        if rows := self.check("SELECT pg_current_wal_flush_lsn()::text", or_else="SELECT pg_current_wal_lsn()::text"):
            return str(rows[0][0])
        return None

    def has_replayed(self, position: str) -> bool:
        return bool(self.one(_REPLAYED, position))

    def shows_replay(self) -> bool:
        return self.check(_REPLAYED, "0/0") is not None

    def is_superuser(self) -> bool:
        return bool(self.one("SELECT current_setting('is_superuser') = 'on'"))

    def flush_pages(self) -> None:
        """Make a checkpoint, if the user is a superuser.

        The WAL holds only the bytes that an update changed, so until a checkpoint no file need have the value.
        """
        if self.is_superuser():
            self.execute("CHECKPOINT")

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()


def refusals() -> tuple[Any, ...]:
    """Return the errors with which a server refuses a function or a view."""
    return tuple(map(driver().errors.lookup, grants.REFUSALS))


def _backend_pid(connection: Any) -> Any:
    """Return the session's process id, or None if that is refused.

    The connection then counts as pooled, and what works through a pooler works without one too.
    """
    with suppress(*refusals()):
        return connection.execute("SELECT pg_backend_pid()").fetchone()[0]
    return None


def data_folder(node: Node, declared: Sequence[Path]) -> Path | None:
    """Return the server's data folder, or None if it cannot be found on this machine.

    A folder is the server's if it has the very lock file that the server sees. A copy has another change time.
    """
    try:
        ((path, content, changed),) = node.rows(
            "SELECT current_setting('data_directory'), pg_read_binary_file(%s),"
            " extract(epoch FROM (pg_stat_file(%s)).change)::bigint",
            PID_FILE,
            PID_FILE,
        )
    except refusals():
        return None
    for folder in (Path(path), *declared):
        with suppress(OSError):
            if (folder / PID_FILE).read_bytes() == content and int((folder / PID_FILE).stat().st_ctime) == changed:
                return folder.resolve()
    return None


def server_files(node: Node, declared: Sequence[Path]) -> list[Path] | None:
    """List the data folder, and the WAL, tablespaces and logs that are outside it.

    It returns None unless all of them are on this machine.
    """
    folder = data_folder(node, declared)
    if folder is None or (own_path := node.setting("data_directory")) is None:
        return None
    parts = [folder / "pg_wal", *(folder / "pg_tblspc").iterdir()]
    if node.setting("logging_collector") == "on":
        parts.append(folder / node.setting("log_directory"))
    outside = [part.resolve() for part in parts if not part.resolve().is_relative_to(folder)]
    if folder != Path(own_path).resolve():
        return None if outside else [folder]  # Paths in a container mean something else here.
    outside += [log for log in _standard_error(folder) if not log.is_relative_to(folder)]
    return [folder, *outside] if all(part.exists() for part in outside) else None


def logs_values_out_of_sight(node: Node, declared: Sequence[Path]) -> bool:
    """Whether the server logs every write, and to a place that is no file of its own."""
    if node.setting("log_statement") not in ("mod", "all") and node.setting("log_min_duration_statement") != "0":
        return False
    destinations = {name.strip().lower() for name in node.setting("log_destination").split(",")}
    if destinations & {"syslog", "eventlog"}:
        return True
    folder = data_folder(node, declared)
    return node.setting("logging_collector") != "on" and not (folder and any(_standard_error(folder)))


def _standard_error(folder: Path) -> Iterator[Path]:
    """Yield the file that has the server's standard error, if there is one.

    That is the log of a server without a collector, and a failed statement's text goes there.
    """
    with suppress(OSError):
        process = PROCESSES / (folder / PID_FILE).read_text().partition("\n")[0]
        log = Path(os.readlink(process / "fd" / "2"))
        if (process / "cwd").samefile(folder) and log.is_file():
            yield log


def is_loopback(host: str | None) -> bool:
    """Whether a host is a loopback address or a Unix socket, which has a path or no address."""
    if not host or host == "localhost" or host[0] in "/@":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def spelled(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
