"""Opening a session on the primary."""

import math
import time
from hashlib import sha256
from typing import Any

from unghost import extras
from unghost.errors import StorageError
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.checks import Ask, Refusal

_LASTING = ("authentication failed", "does not exist", "no password", "pg_hba.conf", "permission denied", "invalid ")


def lock_number(address: PostgresAddress, name: str = "") -> int:
    return int.from_bytes(sha256(f"unghost/{address.schema}/{name}".encode()).digest()[:8], "big", signed=True)


def connect(address: PostgresAddress) -> Any:
    """Connect to the primary, trying until the timeout, since a restart or a failover takes some seconds."""
    psycopg = extras.require("psycopg", "postgres")
    deadline, pause = time.monotonic() + address.timeout, 0.02
    while True:
        try:
            return _session(psycopg, address)
        except psycopg.Error as error:
            problem = first_line(error)
        if time.monotonic() + pause >= deadline or any(phrase in problem for phrase in _LASTING):
            raise StorageError(f"Cannot connect to {address}: {problem}.")
        time.sleep(pause := min(2 * pause, 0.5))


def first_line(error: Exception) -> str:
    """Return an error's first line, since the later ones can quote a row."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def _session(psycopg: Any, address: PostgresAddress) -> Any:
    given = psycopg.conninfo.conninfo_to_dict(address.url)
    usual = {"connect_timeout": min(math.ceil(address.timeout), 5), "application_name": "unghost"}
    fixed = {"target_session_attrs": "read-write", "client_encoding": "UTF8"}
    return psycopg.connect(**usual | given | fixed, autocommit=True, prepare_threshold=None)


def is_own(connection: Any, address: PostgresAddress, ask: Ask) -> bool:
    """Whether each transaction will run in the same session. A pooler makes up the process id that it greets with."""
    if address.pooler:
        return address.pooler == "session"
    try:
        return ask("SELECT pg_backend_pid()") == [(connection.info.backend_pid,)]
    except Refusal:
        return False  # What works through a pooler works without one too.


def settings(connection: Any, address: PostgresAddress, *, local: bool) -> str:
    """Return a query without rows that applies our settings, to the session or to one transaction."""
    # A role's timeouts would end a session that holds a lock while Vault or a guarded store is at work.
    timeouts = ["statement", "idle_in_transaction_session"]
    timeouts += ["idle_session"] if connection.info.server_version >= 140000 else []
    timeouts += ["transaction"] if connection.info.server_version >= 170000 else []
    values = {f"{name}_timeout": "'0'" for name in timeouts} | {
        "search_path": f"'\"{address.schema}\"'",
        "lock_timeout": f"'{min(math.ceil(address.timeout * 1000), 1 << 30)}'",
        # Every query has an index. A plan made while the tables were small must not scan them once they are large.
        "enable_seqscan": "'off'",
        "jit": "'off'",
        "plan_cache_mode": "'force_generic_plan'",
        # It is set even to what it is, or a reload could turn it off.
        "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'on')",
    }
    if not local:
        values |= {"tcp_keepalives_idle": "'10'", "tcp_keepalives_interval": "'5'", "tcp_keepalives_count": "'3'"}
    calls = " || ".join(f"set_config('{name}', {value}, {local})" for name, value in values.items())
    return f"SELECT WHERE {calls} IS NULL"
