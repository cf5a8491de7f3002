"""A primary, and a standby that streams from it through a replication slot."""

import os
import pwd
import secrets
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psycopg
from processes import Problem, Server, find, from_conda, run, write_private
from psycopg import sql


def programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    advice = f"Get it with `apt-get install postgresql`, or `{from_conda('postgresql')}`."
    return find("postgres", *debian, advice=advice).resolve().parent


def server(folder, name):
    return Server(folder, name, folder / "postgres" / name, signal.SIGINT)  # A fast shutdown, which ends sessions.


def start(folder, ports):
    """Returns the home's URL."""
    primary, standby, superuser = server(folder, "primary"), server(folder, "standby"), folder / "postgres" / "password"
    if not primary.mark.exists():
        _make_primary(primary, superuser)
    login = {"host": "127.0.0.1", "user": "postgres", "password": superuser.read_text(), "connect_timeout": 5}
    _start(primary, ports["primary"], login)
    if not standby.mark.exists():
        with psycopg.connect(**login, port=ports["primary"], dbname="postgres", autocommit=True) as connection:
            _make_role(connection, folder / "pgpass", [ports["primary"], ports["standby"]])
        _make_standby(standby, ports["primary"], login["password"])
    _start(standby, ports["standby"], login)
    return f"postgresql://unghost@127.0.0.1:{ports['primary']},127.0.0.1:{ports['standby']}/unghost"


def _account():
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def _make_primary(primary, superuser):
    superuser.parent.mkdir(mode=0o700, exist_ok=True)
    write_private(superuser, secrets.token_hex(16))
    if account := _account():
        shutil.chown(superuser, account["user"], account["group"])
        shutil.chown(superuser.parent, account["user"], account["group"])
    options = ["-Upostgres", "-Ascram-sha-256", f"--pwfile={superuser}", "-EUTF8", "--locale=C", "--no-sync"]
    try:
        run(programs() / "initdb", "-D", primary.mark, *options, account=account)
    except (Problem, PermissionError) as error:
        hint = " For root, PostgreSQL runs under another account, which must reach its programs and this folder."
        raise Problem(f"{error}.{hint if account else ''}") from None


def _make_role(connection, passfile, ports):
    password = secrets.token_hex(16)
    for statement in (
        "CREATE ROLE unghost LOGIN",
        "CREATE DATABASE unghost OWNER unghost",
        "SELECT pg_create_physical_replication_slot('standby')",
    ):
        with suppress(psycopg.errors.DuplicateObject, psycopg.errors.DuplicateDatabase):  # From a start that failed.
            connection.execute(statement)
    connection.execute(sql.SQL("ALTER ROLE unghost PASSWORD {}").format(password))
    write_private(passfile, "".join(f"127.0.0.1:{port}:unghost:unghost:{password}\n" for port in ports))


def _make_standby(standby, port, password):
    source = ["-h127.0.0.1", f"-p{port}", "-Upostgres", "--slot=standby", "--checkpoint=fast"]
    target = ["-D", standby.mark, "--write-recovery-conf", "--no-sync"]
    run(programs() / "pg_basebackup", *source, *target, account=_account(), PGPASSWORD=password)


def _start(node, port, login):
    def is_ready():
        with suppress(psycopg.OperationalError), psycopg.connect(**login, port=port, dbname="postgres"):
            return True
        return False

    where = ["-h", "127.0.0.1", "-p", str(port), "-c", "unix_socket_directories="]
    node.start([programs() / "postgres", "-D", node.mark, *where], port, is_ready, _account())
