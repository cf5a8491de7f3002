"""What is particular to data in PostgreSQL. The keys are in a folder, except where Vault matters."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import unghost
from unghost.extension import Extension
from unghost.store.engines.postgres.address import parse
from unghost.store.sql import dump

from support import codes, contents, everything_in, exit_code, posix_only, problems, start_child
from support.pooler import pgbouncer
from support.stores.langgraph_postgres import _run, cluster, free_port, own_folder, wait_for
from support.vault import TOKEN

psycopg = pytest.importorskip("psycopg")
schema = pytest.importorskip("unghost.store.engines.postgres.schema")
pytestmark = posix_only


def opened(urls):
    return unghost.open(urls.home, keys=urls.keys)


def test_clients_that_start_at_once_make_one_home_and_one_chain(cluster_home, postgres):
    def work():
        with opened(cluster_home) as memory:
            for number in range(8):
                memory.write(key := f"{os.getpid()}-{number}", number, subjects=["shared"])
                assert memory.forget(key).status == "erased"

    assert [exit_code(child) for child in [start_child(work) for _ in range(5)]] == [0] * 5
    positions = postgres.sql(f"SELECT position FROM {cluster_home.name}.ledger ORDER BY position")
    assert positions == [(number,) for number in range(1, 82)]
    with opened(cluster_home) as memory:
        assert (len(memory.receipts()), problems(memory)) == (40, [])


def test_clients_that_start_at_once_migrate_once_and_older_ones_are_told(cluster_home, postgres, monkeypatch):
    with opened(cluster_home) as memory:
        memory.write("k", 1)
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(schema, "STEPS", (*schema.STEPS, "CREATE TABLE later (); SELECT pg_sleep(0.2)"))
        patch.setattr(schema, "FORMAT", schema.FORMAT + 1)
        for memory in pool.map(opened, [cluster_home] * 4):
            with memory:
                assert memory.read("k") == 1
    assert len(postgres.sql(f"SELECT * FROM {cluster_home.name}.unghost_format")) == schema.FORMAT + 1
    with pytest.raises(unghost.StorageError, match="Upgrade unghost"):
        opened(cluster_home)


def test_a_read_takes_another_connection_while_a_thread_holds_the_lock(cluster_home):
    with opened(cluster_home) as memory, ThreadPoolExecutor() as pool:
        memory.write("k", 1)
        with Extension(memory).locked():
            assert pool.submit(memory.read, "k").result(30) == 1
            memory.forget("k")
            assert pool.submit(memory.read, "k").result(30) is None


def test_a_client_that_keeps_the_lock_costs_the_others_a_bounded_wait(cluster_home):
    with (
        opened(cluster_home) as holder,
        unghost.open(f"{cluster_home.home}&timeout=1s", keys=cluster_home.keys) as other,
    ):
        holder.write("k", 1)
        with Extension(holder).locked(), pytest.raises(unghost.StorageError, match="busy for 1 s"):
            other.write("k", 2)
        assert other.read("k") == 1


def test_the_roles_timeouts_do_not_end_a_session_that_holds_the_lock(cluster_home, postgres):
    name = cluster_home.name
    postgres.sql(f"CREATE ROLE {name} LOGIN; GRANT CREATE ON DATABASE postgres TO {name}")
    limits = postgres.sql("SELECT name FROM pg_settings WHERE name ~ '^(idle_.*session|statement|transaction)_timeout'")
    for (limit,) in limits:
        postgres.sql(f"ALTER ROLE {name} SET {limit} = '200ms'")
    with opened(cluster_home._replace(home=cluster_home.home.replace("postgres@", f"{name}@"))) as memory:
        with Extension(memory).locked():
            time.sleep(0.3)
            memory.write("k", 1)
        assert memory.forget("k").status == "erased"
        engine = memory._home.read(lambda sides: sides.engine)
        assert {engine.one("SELECT current_setting(?)", limit) for limit in limits} == {("0",)}


def test_a_reload_cannot_turn_a_sessions_synchronous_commit_off(cluster_home):
    with opened(cluster_home) as memory:
        query = "SELECT setting, source FROM pg_settings WHERE name = 'synchronous_commit'"
        assert memory._home.read(lambda sides: sides.engine.one(query)) == ("on", "session")


def test_a_publication_of_all_tables_stops_no_change(cluster_home, postgres):
    postgres.sql(f"CREATE DATABASE {(name := cluster_home.name)}")
    with psycopg.connect(url := f"postgresql://postgres@{postgres.address}/{name}") as connection:
        connection.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    with unghost.open(url, keys=cluster_home.keys) as memory:
        memory.write("k", 1)
        assert (memory.forget("k").status, problems(memory)) == ("erased", [])


def test_a_database_that_cannot_hold_every_reference_is_refused(cluster_home, postgres):
    postgres.sql(f"CREATE DATABASE {cluster_home.name} ENCODING LATIN1 TEMPLATE template0")
    url = f"postgresql://postgres@{postgres.address}/{cluster_home.name}"
    with pytest.raises(unghost.StorageError, match="ENCODING 'UTF8'"):
        unghost.open(url, keys=cluster_home.keys)


def test_two_clients_that_write_one_new_name_make_one_record(cluster_home):
    with opened(cluster_home) as one, opened(cluster_home) as other:
        refs = [memory.write(key, 1, namespace="a") for key in ("warm", "k") for memory in (one, other)]
        assert [ref.version for ref in refs] == [1, 2, 1, 2]
        other.forget_namespace("a")
        assert (one.write("k", 2, namespace="a").version, contents(other)) == (1, {"a/k": 2})


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db?timeout=1s", "Cannot connect"),
        ("postgresql://me:hunter2@x@127.0.0.1:{port}/db", "malformed"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db?shema=a", "unknown option"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db?schema=a;b", "'schema' must be"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db?pooler=statement", "'pooler' must be"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(tmp_path, url, told):
    with pytest.raises(unghost.Error, match=told) as raised:
        unghost.open(url.format(port=free_port()), keys=tmp_path / "keys")
    assert "hunter2" not in everything_in(raised.value)


@pytest.mark.parametrize(("mode", "said"), [("session", "&pooler=session"), ("session", ""), ("transaction", "")])
def test_two_homes_share_a_poolers_only_session(postgres, cluster_home, tmp_path, mode, said):
    homes = [(cluster_home.name, cluster_home.keys), (f"{cluster_home.name}_2", tmp_path / "keys")]
    with pgbouncer(postgres.folder.parent, postgres, mode, size=1 if mode == "transaction" else 9) as url:
        for _ in range(2):
            one, other = (unghost.open(f"{url}?schema={name}{said}", keys=keys) for name, keys in homes)
            with one, other:
                one.write("k", 1, subjects=["ann"])
                other.write("k", 2, subjects=["ann"])
                assert (one.read("k"), one.forget_subject("ann").status, other.read("k")) == (1, "erased", 2)
                assert problems(one) == problems(other) == []
        with psycopg.connect(url) as stranger:
            assert stranger.execute("SHOW search_path").fetchone() == ('"$user", public',)
            assert stranger.execute("SELECT FROM pg_locks WHERE locktype = 'advisory'").fetchall() == []


def test_a_home_of_format_1_is_migrated_whole_and_a_client_that_stayed_connected_fails(cluster_home, postgres):
    name, old = cluster_home.name, f"{cluster_home.name}_old"
    with opened(cluster_home) as memory:
        memory.write_many([("k", "tea"), ("gone", "tea")], namespace="a", subjects=["ann"])
        receipt = memory.forget("gone", namespace="a")
    with postgres.connect() as connection:
        connection.execute(f"CREATE SCHEMA {old}; SET search_path = {old}; {schema.STEPS[0]}")
        connection.execute("CREATE TABLE unghost_format (version integer PRIMARY KEY)")
        connection.execute(
            f"INSERT INTO unghost_format VALUES (1); UPDATE leases SET leased = l.slots FROM {name}.leases l"
        )
        for table in dump.TABLES:
            connection.execute(f"INSERT INTO {table.name} SELECT * FROM {name}.{table.name}")
        _run(
            "pg_dump", "-Fc", f"-n{old}", "-f", file := own_folder(postgres.folder.parent / old) / "dump", postgres.dsn
        )
        for _ in range(2):
            with unghost.open(cluster_home.home.replace(name, old), keys=cluster_home.keys) as memory:
                assert (contents(memory), memory.receipts(), len(memory.search("tea"))) == (
                    {"a/k": "tea"},
                    [receipt],
                    1,
                )
                memory.write("new", "tea")
                assert (len(memory.search("tea")), problems(memory)) == (2, [])
            with pytest.raises(psycopg.errors.UndefinedColumn):
                connection.execute("SELECT leased FROM leases")  # Each call of format 1 begins with this.
            _run("pg_restore", "--clean", "--single-transaction", "-d", postgres.dsn, file)


@pytest.fixture
def servers(tmp_path, vault, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    monkeypatch.setattr("unghost.store.engines.postgres.engine.STANDBY_WAIT", 0.1)
    with cluster(tmp_path) as made:
        made.standby, made.keys = made.add_standby(), vault.url(os.urandom(6).hex())
        yield made


def test_a_standby_that_lags_delays_no_forget_and_revives_nothing(servers):
    primary, standby = servers.primary, servers.standby
    with unghost.open(primary.dsn, keys=servers.keys) as memory:
        memory.write_many([("k", "secret"), ("card", {"name": "Ann", "phone": "1"})])
        servers.catch_up(standby)
        standby.stop()
        receipt, redaction = memory.forget("k"), memory.redact("card", ["phone"])
        checked = {check.copy: check.how for check in receipt.checked}
        assert (receipt.status, checked["standbys"]) == ("erased", "not read")
        assert f"data on the primary {primary.address}" in checked
        assert (redaction.status, codes(redaction)[0]) == ("ghost", "key-retained")
    primary.stop()
    standby.start()
    standby.sql("SELECT pg_promote()")
    with unghost.open(standby.dsn, keys=servers.keys) as memory:
        assert (contents(memory), problems(memory)) == ({"card": {"name": "Ann", "phone": "1"}}, ["restore"])


def test_a_redaction_completes_once_the_standby_has_the_remainder(servers):
    with unghost.open(servers.primary.dsn, keys=servers.keys) as memory:
        memory.write("card", {"name": "Ann", "phone": "1"})
        servers.standby.stop()
        assert not memory.redact("card", ["phone"]).complete
        servers.standby.start()
        wait_for(lambda: not memory.cases())
        assert (memory.receipts()[-1].status, memory.read("card")) == ("erased", {"name": "Ann"})


def test_a_client_of_a_deposed_primary_does_not_serve_what_the_new_one_forgot(servers):
    with unghost.open(servers.primary.dsn, keys=servers.keys) as stale:
        stale.write_many([("k", "secret"), ("other", 1)])
        servers.catch_up(servers.standby)
        servers.standby.sql("SELECT pg_promote()")
        with unghost.open(servers.standby.dsn, keys=servers.keys) as current:
            assert (stale.read("k"), current.read("k")) == ("secret", "secret")
            assert (current.forget("k").status, stale.read("k"), stale.read("other")) == ("erased", None, 1)


def test_doctor_says_what_the_role_makes_of_the_standbys(servers):
    def finding():
        with unghost.open(servers.primary.dsn.replace("postgres@", "app@"), keys=servers.keys) as memory:
            memory.write("card", {"name": "Ann", "phone": "1"})
            [found] = [each for each in memory.doctor() if each.check == "standbys"]
            return found.detail

    primary, standby = servers.primary, servers.standby
    primary.sql("CREATE ROLE app LOGIN; GRANT CREATE ON DATABASE postgres TO app")
    primary.sql("ALTER ROLE app SET synchronous_commit = local")
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.sql("SELECT pg_reload_conf()")
    wait_for(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    assert "is asynchronous" in finding()
    standby.sql("ALTER SYSTEM SET primary_slot_name = ''")
    standby.sql("SELECT pg_reload_conf()")
    wait_for(
        lambda: primary.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")
    )
    primary.await_follower("standby")
    assert "pg_read_all_stats" in finding()
    primary.sql("GRANT pg_read_all_stats TO app")
    assert "pg_read_all_stats" not in finding()


@pytest.mark.parametrize("servers", ["db", "db:5433", "a:1,b:2", "a,b:2", "[::1]:5433", "%2Frun%2Fpostgresql:5433"])
def test_a_url_in_a_message_names_the_same_servers_and_no_password(servers):
    pytest.importorskip("psycopg")
    assert str(parse(f"postgresql://me:hunter2@{servers}/agent")) == f"postgresql://{servers}/agent"
