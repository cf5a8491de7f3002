"""PgBouncer on loopback."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

from .stores import missing
from .stores.langgraph_postgres import _account, free_port, wait_for


@contextmanager
def pgbouncer(folder, server, mode, size=20):
    psycopg = pytest.importorskip("psycopg")
    program, port = (
        shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer") or missing("PgBouncer"),
        free_port(),
    )
    (settings := folder / f"{mode}-{port}.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=postgres\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
        # A client's next transaction gets another session, if there is one.
        f"default_pool_size = {size}\nserver_round_robin = 1\nserver_login_retry = 1\n"
    )
    url = f"postgresql://postgres@127.0.0.1:{port}/postgres"

    def answers():
        with suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    with subprocess.Popen([program, settings], stderr=subprocess.DEVNULL, cwd="/", **_account()) as process:
        try:
            wait_for(answers)
            yield url
        finally:
            process.kill()
