"""Opening a session on the primary."""

import math
import time
from hashlib import sha256
from typing import Any

from unghost import extras
from unghost.errors import StorageError
from unghost.store.engines.postgres.address import PostgresAddress

# Every query has an index. A plan made while the tables were small must not scan them once they are large.
# synchronous_commit is set even to what it is, or a reload could turn it off. A role's timeouts, of which older servers
# lack some, would end a session that holds a lock while Vault or a guarded store is at work.
_SETTINGS = """
SET search_path = "{schema}";
SET enable_seqscan = off;
SET jit = off;
SET plan_cache_mode = force_generic_plan;
SET default_transaction_isolation = 'read committed';
SET lock_timeout = {milliseconds};
SET tcp_keepalives_idle = 10;
SET tcp_keepalives_interval = 5;
SET tcp_keepalives_count = 3;
SELECT set_config(name, replace(setting, 'off', 'on'), false) FROM pg_settings WHERE name = 'synchronous_commit';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN
    ('statement_timeout', 'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout');
"""
_LASTING = ("authentication failed", "does not exist", "no password", "pg_hba.conf", "permission denied", "invalid ")
_POOLED = (
    "There is a pooler in front of {}. unghost takes turns on a session's advisory lock, so it does not work behind a "
    "transaction-mode pooler. Connect directly, or to a session-mode pool with ?pooler=session."
)


def lock_number(address: PostgresAddress, name: str = "") -> int:
    return int.from_bytes(sha256(f"unghost/{address.schema}/{name}".encode()).digest()[:8], "big", signed=True)


def connect(address: PostgresAddress) -> Any:
    """It keeps trying until the timeout, since a restart or a failover takes some seconds."""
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
    """The later lines can quote a row."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def _session(psycopg: Any, address: PostgresAddress) -> Any:
    given = psycopg.conninfo.conninfo_to_dict(address.url)
    usual = {"connect_timeout": min(math.ceil(address.timeout), 5), "application_name": "unghost"}
    fixed = {"target_session_attrs": "read-write", "client_encoding": "UTF8"}
    connection = psycopg.connect(**usual | given | fixed, autocommit=True, prepare_threshold=None)
    try:
        # A pooler makes up the process id that it greets a client with.
        (process,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        if process != connection.info.backend_pid and not address.session_pooler:
            raise StorageError(_POOLED.format(address))
        connection.execute(
            _SETTINGS.format(schema=address.schema, milliseconds=min(math.ceil(address.timeout * 1000), 1 << 30))
        )
    except BaseException:
        connection.close()
        raise
    return connection
