"""A PostgreSQL that refuses functions and views, as a hosted one may, and followers that are no standbys."""

import os
import re
import signal
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

import unghost
from unghost.backends.urls import connect

from support import codes, posix_only, problems
from support.stores.langgraph_postgres import cluster, programs, wait_for
from support.vault import TOKEN

psycopg = pytest.importorskip("psycopg")
pytestmark = posix_only

POSITIONS = ["pg_current_wal_flush_lsn()", "pg_current_wal_lsn()"]
DISPENSABLE = [
    *POSITIONS,
    "pg_backend_pid()",
    "pg_control_checkpoint()",
    "pg_control_system()",
    "pg_is_in_recovery()",
    "pg_last_wal_replay_lsn()",
    "pg_relation_filenode(regclass)",
    "pg_stat_clear_snapshot()",
    "pg_terminate_backend(integer, bigint)",
    "pg_database",
    "pg_index",
    "pg_locks",
    "pg_settings",
    "pg_stat_activity",
]
ALICE = ("users", "alice")


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("lone"), wal_level="logical") as made:
        made.primary.sql("CREATE ROLE app LOGIN")
        yield made


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("pair")) as made:
        made.primary.sql("CREATE ROLE app LOGIN")
        made.standby = made.add_standby()
        yield made


@pytest.fixture
def database(vault, monkeypatch):
    """Make a database that an ordinary role owns. What is revoked in it is revoked nowhere else."""
    monkeypatch.setattr("unghost.store.engines.postgres.engine.STANDBY_WAIT", 0.1)
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)

    def make(servers):
        name = f"db_{os.urandom(6).hex()}"
        servers.primary.sql(f"CREATE DATABASE {name} OWNER app")
        url = f"postgresql://app@{servers.primary.address}/{name}"

        def sql(statement):
            with psycopg.connect(url.replace("app@", "postgres@"), autocommit=True) as connection:
                connection.execute(statement)

        def revoke(*names):
            sql("; ".join(f"REVOKE ALL ON {'FUNCTION' * ('(' in each)} {each} FROM PUBLIC" for each in names))

        def opened(role="app"):
            return unghost.open(url.replace("app@", f"{role}@"), keys=vault.url(name))

        return SimpleNamespace(url=url, sql=sql, revoke=revoke, open=opened)

    return make


def redaction(memory):
    memory.write(key := os.urandom(4).hex(), {"name": "Ann", "phone": "1"})
    receipt = memory.redact(key, ["phone"])
    assert memory.read(key) == {"name": "Ann"}
    return receipt


def assert_usable(memory):
    memory.write("k", 1, subjects=["ann"])
    assert memory.read("k") == 1
    assert memory.forget_subject("ann").status == "erased"


def findings(memory):
    return {each.check: each.detail for each in memory.doctor()}


def grant_in(text):
    return re.search(r'GRANT .*? TO "app"', text)[0]


@contextmanager
def follower(server, program, name, *arguments):
    """Run one of PostgreSQL's programs until it streams. Only this user has to write its files."""
    command = [programs() / program, "-d", f"{server.dsn}?application_name={name}", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            server.await_follower(name)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # A base backup has a child that streams the WAL.
    wait_for(lambda: not server.sql("SELECT 1 FROM pg_stat_replication WHERE application_name = %s", name))


@contextmanager
def slot(server, name):
    server.sql("SELECT pg_create_physical_replication_slot(%s, true)", name)
    try:
        yield
    finally:
        wait_for(lambda: not server.sql("SELECT 1 FROM pg_replication_slots WHERE active AND slot_name = %s", name))
        server.sql("SELECT pg_drop_replication_slot(%s)", name)


# A home


def test_a_home_without_standbys_does_without_every_check(lone, database):
    (hosted := database(lone)).revoke(*DISPENSABLE)
    with hosted.open() as memory:
        assert redaction(memory).status == "erased"
        assert_usable(memory)
        assert problems(memory) == []
        told = findings(memory)
        assert "not checked" in told["database"]
        assert "GRANT SELECT ON pg_settings" in told["durability"]
        for grant in re.findall(r'GRANT .*? TO "app"', " ".join(told.values())):
            hosted.sql(grant)
        assert "GRANT" not in " ".join(findings(memory).values())
        assert "pg_terminate_backend" in told["stalled clients"]


def test_clients_with_and_without_the_stand_ins_see_the_same_database(lone, database):
    (hosted := database(lone)).revoke("pg_relation_filenode(regclass)", "pg_database")
    with hosted.open() as refused, hosted.open("postgres") as allowed:
        views = [each._home.read(lambda sides: sides.engine) for each in (refused, allowed)]
        lock = pytest.importorskip("unghost.store.engines.postgres.lock")
        assert lock.PostgresLock(views[0]).look() == lock.PostgresLock(views[1]).look()


@pytest.mark.parametrize("view", ["pg_stat_replication", "pg_replication_slots"])
def test_a_redaction_keeps_its_key_until_the_standbys_can_be_listed(lone, database, view):
    (hosted := database(lone)).revoke(view)
    with hosted.open() as memory:
        receipt = redaction(memory)
        assert (receipt.status, codes(receipt)[0]) == ("ghost", "key-retained")
        assert any("refuses to list them" in check.result for check in receipt.checked)
        assert_usable(memory)
        hosted.sql(grant_in(findings(memory)["standbys"]))
        assert_usable(memory)
        assert memory.cases() == []


def test_a_server_that_allows_no_standby_need_not_list_them(tmp_path, database):
    with cluster(tmp_path, max_wal_senders=0) as servers:
        servers.primary.sql("CREATE ROLE app LOGIN")
        (hosted := database(servers)).revoke("pg_stat_replication", "pg_replication_slots")
        with hosted.open() as memory:
            assert redaction(memory).status == "erased"


@pytest.mark.parametrize("how", ["revoked", "missing", "unsupported"])
def test_a_redaction_waits_for_a_standby_whose_position_cannot_be_compared(pair, database, how):
    hosted, raising = database(pair), "RETURNS pg_lsn LANGUAGE plpgsql AS 'BEGIN RAISE feature_not_supported; END'"
    for function in POSITIONS:
        if how == "revoked":
            hosted.revoke(function)
        else:
            hosted.sql(f"ALTER FUNCTION {function} RENAME TO was_{function[:-2]}")
        if how == "unsupported":
            hosted.sql(f"CREATE FUNCTION pg_catalog.{function} {raising}")
    with hosted.open() as memory:
        assert redaction(memory).status == "ghost"
        assert_usable(memory)
        told = findings(memory)["standbys"]
        assert "Redactions stay open cases" in told
        if how == "revoked":
            hosted.sql(grant_in(told))
            wait_for(lambda: not memory.cases())


def test_a_lagging_standby_is_awaited_without_the_flush_position_and_beside_an_archiver(pair, database, tmp_path):
    (hosted := database(pair)).revoke(POSITIONS[0])
    with hosted.open() as memory, follower(pair.primary, "pg_receivewal", "pg_receivewal", "-D", tmp_path):
        pair.standby.stop()
        try:
            assert redaction(memory).status == "ghost"
        finally:
            pair.standby.start()
        wait_for(lambda: not memory.cases())
        assert memory.receipts()[-1].status == "erased"


@pytest.mark.parametrize("required", ["pg_postmaster_start_time()", "pg_try_advisory_lock(bigint)", "pg_trigger"])
def test_what_a_home_requires_is_named_with_a_grant_that_mends_it(lone, database, required):
    hosted = database(lone)
    with hosted.open() as memory:
        memory.write("kept", 1)
    hosted.revoke(required)
    with pytest.raises(unghost.StorageError) as raised, hosted.open() as memory:
        assert_usable(memory)
    hosted.sql(grant_in(str(raised.value)))
    with hosted.open() as memory:
        assert_usable(memory)
        assert memory.read("kept") == 1


def test_archivers_backups_and_logical_consumers_delay_no_redaction(lone, database, tmp_path):
    hosted, server = database(lone), lone.primary
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    with (
        slot(server, "archive"),
        follower(server, "pg_receivewal", "pg_receivewal", "-D", folders[0]),
        follower(server, "pg_receivewal", "barman_receive_wal", "-D", folders[1], "-S", "archive"),
        follower(server, "pg_basebackup", "pg_basebackup", "-D", folders[2], "-c", "fast", "-r", "32k"),
        psycopg.connect(server.dsn, replication="database", autocommit=True),
        hosted.open() as memory,
    ):
        assert redaction(memory).status == "erased"
        assert findings(memory)["standbys"].startswith("None.")


def test_an_archiver_of_another_name_is_known_only_by_its_reports(lone, database, tmp_path):
    hosted, server = database(lone), lone.primary
    with follower(server, "pg_receivewal", "nightly", "-D", tmp_path), hosted.open() as memory:
        wait_for(lambda: server.sql("SELECT 1 FROM pg_stat_replication WHERE write_lsn IS NOT NULL"))
        assert redaction(memory).status == "ghost"
        assert "pg_read_all_stats" in findings(memory)["standbys"]
        with hosted.open("postgres") as privileged:
            assert redaction(privileged).status == "erased"
            assert privileged.cases() == []


# A guard


@contextmanager
def guarded(url, home):
    with pytest.importorskip("langgraph.store.postgres").PostgresStore.from_conn_string(url.split("?")[0]) as store:
        store.setup()
    with closing(connect(f"langgraph+{url}")) as backend, unghost.Guard(backend, home=home, backups=[]) as guard:
        for text in ("Alice had a red bicycle", "Alice keeps her bees on the roof"):
            backend.write("k", {"text": text}, namespace=ALICE)
        yield guard


def reasons(receipt):
    return " ".join(signal.reason for signal in receipt.signals)


def test_a_guard_forgets_and_says_which_checks_were_refused(lone, database, tmp_path):
    (hosted := database(lone)).revoke(*DISPENSABLE, "pg_stat_replication", "pg_postmaster_start_time()")
    with guarded(hosted.url, tmp_path / "guard") as guard:
        receipt = guard.forget("k", namespace=ALICE, purge=True)
        assert receipt.status == "unverified"
        assert "GRANT SELECT ON pg_stat_replication" in reasons(receipt)
        assert guard.read("k", namespace=ALICE) is None
        guard.write("k", {"text": "new"}, namespace=ALICE)
        assert guard.read("k", namespace=ALICE) == {"text": "new"}


def test_a_guard_reads_a_standby_whose_replay_it_may_not_ask_for(pair, database, tmp_path):
    (hosted := database(pair)).revoke(*POSITIONS, "pg_last_wal_replay_lsn()")
    pair.primary.sql("GRANT pg_monitor TO app")
    try:
        pair.catch_up(pair.standby)
        with guarded(f"{hosted.url}?replica={pair.standby.address}", tmp_path / "guard") as guard:
            receipt = guard.forget("k", namespace=ALICE, max_wait_ms=10_000)
    finally:
        pair.primary.sql("REVOKE pg_monitor FROM app")
    assert receipt.status == "unverified"
    assert "GRANT EXECUTE ON FUNCTION pg_current_wal_flush_lsn" in reasons(receipt)


def test_a_catalogue_that_a_guard_of_tables_requires_is_named_with_its_grant(lone, database):
    hosted = database(lone)
    hosted.sql("CREATE TABLE notes (id text PRIMARY KEY, body text); ALTER TABLE notes OWNER TO app")
    hosted.revoke("pg_index")
    with pytest.raises(unghost.BackendError) as raised:
        connect(url := f"sql+{hosted.url}?table=notes&subject=id")
    hosted.sql(grant_in(str(raised.value)))
    connect(url).close()


def test_a_superuser_who_cannot_list_the_standbys_gets_no_erasure(tmp_path):
    with cluster(tmp_path) as servers:
        servers.drop_templates("template0", "template1")
        servers.primary.sql("SET allow_system_table_mods = on; ALTER VIEW pg_stat_replication RENAME TO gone")
        with guarded(servers.primary.dsn, tmp_path / "guard") as guard:
            receipt = guard.forget("k", namespace=ALICE, purge=True)
            assert receipt.status == "unverified"
            assert "pg_stat_replication" in reasons(receipt)
            servers.primary.sql("SET allow_system_table_mods = on; ALTER VIEW gone RENAME TO pg_stat_replication")
            assert [each.status for each in guard.sweep()] == ["erased"]


def test_a_guard_takes_an_archiver_for_a_copy_also_once_it_has_gone(lone, tmp_path, monkeypatch):
    monkeypatch.setattr("unghost.backends.postgres.cluster.server_files", lambda *_: None)  # The scan takes seconds.
    server = lone.primary
    (archive := tmp_path / "archive").mkdir()
    with guarded(server.dsn, tmp_path / "guard") as guard:
        with (
            follower(server, "pg_receivewal", "pg_receivewal", "-D", archive),
            pytest.raises(unghost.ErasureRetentionViolation) as raised,
        ):
            guard.forget("k", namespace=ALICE, purge=True, max_wait_ms=50)
        assert "is a WAL archiver" in reasons(raised.value.verdict)
        guard.sweep()
        assert [case.status for case in guard.cases()] == ["quarantined"]
