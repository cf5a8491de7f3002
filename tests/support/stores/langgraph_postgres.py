"""LangGraph's PostgresStore on a primary, with a standby that applies each commit 240 ms late."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

from . import Store, missing

SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",
    "autovacuum": "off",
    "shared_buffers": "16MB",
    "max_connections": "20",
    "min_wal_size": "4MB",
    "max_wal_size": "16MB",
    "wal_retrieve_retry_interval": "100ms",
    "wal_receiver_status_interval": "1s",
}


_chosen = []


@contextmanager
def built_in(folder):
    """Use the programs in this folder meanwhile. The account that stands in for root must be able to run them."""
    _chosen.append(folder)
    try:
        yield
    finally:
        _chosen.pop()


def programs():
    """The folder of a server on the path, or else of Debian's newest."""
    if _chosen:
        return _chosen[-1]
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("postgres") or (debian and debian[-1]) or missing("PostgreSQL")
    return Path(found).resolve().parent


def _account():
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _run(program, *arguments, check=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    command = [programs() / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", env=environment, timeout=90, **_account())
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def own_folder(path):
    path.mkdir(mode=0o700, exist_ok=True)
    if account := _account():
        os.chown(path, account["user"], account["group"])
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.log, self.port = folder, folder.with_suffix(".log"), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dsn = f"postgresql://postgres@{self.address}/postgres"
        self.url = f"langgraph+{self.dsn}"

    def configure(self, **settings):
        """Takes effect at the next start."""
        with (self.folder / "postgresql.auto.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self):
        _run("pg_ctl", "start", "-w", "-D", self.folder, "-l", self.log)

    def stop(self, mode="fast"):
        _run("pg_ctl", "stop", "-w", "-D", self.folder, "-m", mode, check=False)

    def connect(self, **options):
        return pytest.importorskip("psycopg").connect(self.dsn, autocommit=True, **options)

    def sql(self, query, *values):
        with self.connect() as connection:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else None

    def await_follower(self, name):
        query = "SELECT 1 FROM pg_stat_replication WHERE application_name = %s AND state = 'streaming'"
        wait_for(lambda: self.sql(query, name))

    def store(self, **options):
        """LangGraph's own client, as a context manager."""
        return pytest.importorskip("langgraph.store.postgres").PostgresStore.from_conn_string(self.dsn, **options)


class Cluster:
    def __init__(self, root, stack, settings):
        self.root, self._stack = root, stack
        self.primary = Server(root / "primary")
        _run(
            "initdb",
            "-D",
            self.primary.folder,
            "-Upostgres",
            "-Atrust",
            "-EUTF8",
            "--locale=C",
            "--wal-segsize=1",
            "-N",
        )
        self._launch(self.primary, SETTINGS | settings)
        with self.primary.store() as store:
            store.setup()

    def add_standby(self, name="standby", *, slot=True, upstream=None, **settings):
        standby, upstream = Server(self.root / name), upstream or self.primary
        slots = ["-C", "-S", name] if slot else []
        _run("pg_basebackup", "-d", upstream.dsn, "-D", standby.folder, "-R", "-N", "-c", "fast", *slots)
        self._launch(standby, {"primary_slot_name": name if slot else "", "cluster_name": name, **settings})
        upstream.await_follower(name)
        return standby

    def drop_templates(self, *names):
        """They are most of what a scan has to read."""
        self.primary.sql("UPDATE pg_database SET datistemplate = false")
        for name in names:
            self.primary.sql(f"DROP DATABASE {name}")

    def clone(self, name):
        """A base backup, started as a server of its own."""
        clone = Server(self.root / name)
        _run("pg_basebackup", "-d", self.primary.dsn, "-D", clone.folder, "-N", "-c", "fast")
        self._launch(clone, {})
        return clone

    def rewind(self, old, primary):
        """Make a stopped primary the standby of its successor. Its files stay, but for what has diverged."""
        primary.sql("CHECKPOINT")
        _run("pg_rewind", "-D", old.folder, "--source-server", primary.dsn, "-R", "-N")
        old.configure(port=old.port, primary_slot_name="", cluster_name="rewound")
        old.start()
        primary.await_follower("rewound")

    def _launch(self, server, settings):
        server.configure(**settings, port=server.port)
        self._stack.callback(server.stop, "immediate")
        server.start()

    def catch_up(self, standby):
        ((position,),) = self.primary.sql("SELECT pg_current_wal_flush_lsn()::text")
        wait_for(lambda: standby.sql("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", position)[0][0])


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def cluster(folder, **settings):
    pytest.importorskip("langgraph.store.postgres")
    with ExitStack() as stack:
        # The account that stands in for root cannot enter pytest's folders.
        root = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="unghost-pg-", dir=None if _account() else folder)
        )
        yield Cluster(own_folder(Path(root)), stack, settings)


def _compressed(texts):
    """What a server makes of each text's item, read from the TOAST table or the page of a scratch server."""
    with tempfile.TemporaryDirectory() as folder, cluster(folder) as scratch, scratch.primary.connect() as connection:
        connection.execute("CREATE EXTENSION pageinspect")
        ((toast,),) = connection.execute("SELECT reltoastrelid::regclass::text FROM pg_class WHERE relname = 'store'")
        for text in texts:
            connection.execute("TRUNCATE store")
            connection.execute("INSERT INTO store VALUES ('', '', jsonb_build_object('text', %s::text))", [text])
            chunks = connection.execute(f"SELECT chunk_data FROM {toast} ORDER BY chunk_seq").fetchall()
            inline = "SELECT t_attrs[3] FROM heap_page_item_attrs(get_raw_page('store', 0), 'store')"
            yield text, b"".join(chunk for (chunk,) in chunks or connection.execute(inline))


def _contents(servers):
    for path in (path for server in servers for path in (*server.folder.rglob("*"), server.log)):
        with suppress(FileNotFoundError, IsADirectoryError):
            yield path.read_bytes()


def count_left(servers, canaries):
    """A plain search of every file, for a short text itself and for the start of a long one as it is stored.

    A page header in the WAL can split one copy, but hardly the copies in the tables and on both nodes too.
    """
    probes = {text: text.encode() for text, _ in canaries}
    if long := [text for text in probes if len(probes[text]) > 1500]:
        probes |= {text: stored[:160] for text, stored in _compressed(long)}
    left = set()
    for data in _contents(servers):
        left.update(text for text in probes.keys() - left if probes[text] in data)
    for server in servers:
        left.update(text for (text,) in server.sql("SELECT value->>'text' FROM store"))
    return sum(text in left for text, _ in canaries)


@contextmanager
def start(folder, without=("template0", "template1")):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with cluster(folder) as made:
        made.drop_templates(*without)
        made.standby = made.add_standby(recovery_min_apply_delay="240ms")
        ((version,),) = made.primary.sql("SELECT split_part(current_setting('server_version'), ' ', 1)")
        yield Store(
            f"{made.primary.url}?replica={made.standby.address}",
            f"LangGraph PostgresStore {metadata.version('langgraph-checkpoint-postgres')}"
            f" on PostgreSQL {version}, with a standby",
            partial(count_left, [made.primary, made.standby]),
            made,
        )
