"""LangGraph's PostgresStore on real servers, with real replication."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import unghost
from unghost.backends.postgres import standbys
from unghost.backends.postgres.purge import _SESSION as PURGE_SESSION
from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.scan.scanner import scan

from support.pooler import pgbouncer
from support.stores.langgraph_postgres import cluster, own_folder, start, wait_for

ALICE, BOB = ("users", "alice"), ("users", "bob")
BYSTANDER = {"text": "Bob keeps his bees on the roof"}
STANDBY = "standby on slot standby"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with start(tmp_path_factory.mktemp("postgres"), without=["template0"]) as started:
        yield started


@pytest.fixture
def pair(store):
    return store.handles


@pytest.fixture
def backend(store, pair):
    pair.primary.sql("DELETE FROM store")
    with closing(connect(store.url)) as connected:
        connected.write("note", BYSTANDER, namespace=BOB)
        yield connected
        assert connected.read("note", namespace=BOB) == BYSTANDER


@pytest.fixture
def guard(backend, tmp_path):
    with unghost.Guard(backend, home=tmp_path / "guard", backups=[]) as opened:
        yield opened


@contextmanager
def stopped_standby(pair):
    pair.standby.stop()
    try:
        yield
    finally:
        pair.standby.start()
        pair.primary.await_follower("standby")


@contextmanager
def setting(server, name, value):
    def change(statement, expected):
        server.sql(statement)
        server.sql("SELECT pg_reload_conf()")
        wait_for(lambda: (server.sql(f"SHOW {name}") == [(value,)]) == expected)

    change(f"ALTER SYSTEM SET {name} = '{value}'", True)
    try:
        yield
    finally:
        change(f"ALTER SYSTEM RESET {name}", False)


def replicas(url):
    with closing(connect(url)) as backend:
        return {replica.name: replica.read is not None for replica in backend.replicas()}


def purge(url):
    with closing(connect(url)) as backend:
        backend.purge()


def left(store, *texts):
    return store.count_left([(text, None) for text in texts])


def on_standby(pair, namespace):
    with pair.standby.store() as client:
        return [item.value for item in client.search(namespace, refresh_ttl=False)]


# The incident


def test_the_standby_answers_stale_unguarded_and_never_after_a_guarded_forget(backend, guard, pair):
    value = {"text": "America/Denver, as Alice told us"}
    with pair.primary.store() as client, pair.standby.store() as standby:

        def stale_after(forget):
            client.put(ALICE, "tz", value)
            pair.catch_up(pair.standby)
            forget()
            return [item.value for item in standby.search(ALICE, refresh_ttl=False)]

        # A busy machine may let the 240 ms pass once, but not every time.
        assert any(stale_after(lambda: client.delete(ALICE, "tz")) == [value] for _ in range(10))
        assert stale_after(lambda: guard.forget("tz", namespace=ALICE, max_wait_ms=20_000)) == []
    assert on_standby(pair, BOB) == [BYSTANDER]


def test_a_stopped_standby_keeps_the_case_open_until_it_is_back(store, backend, guard, pair):
    text = "Alice moved to Ouagadougou"
    backend.write("city", {"text": text}, namespace=ALICE)
    pair.catch_up(pair.standby)
    with stopped_standby(pair):
        with pytest.raises(unghost.ErasureRetentionViolation) as raised:
            guard.forget("city", namespace=ALICE, max_wait_ms=200)
        assert raised.value.verdict.status == "quarantined"
        assert any(STANDBY in signal.reason for signal in raised.value.verdict.signals)
        assert [case.status for case in guard.cases()] == ["quarantined"]
        with pytest.raises(unghost.Quarantined):
            guard.write("city", {"text": "Paris"}, namespace=ALICE)
        with pytest.raises(BackendError, match=STANDBY):
            backend.purge()
    assert [receipt.status for receipt in guard.sweep(max_wait_ms=20_000)] == ["ghost"]
    assert left(store, text) == 1
    assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert (guard.cases(), left(store, text)) == ([], 0)
    assert on_standby(pair, BOB) == [BYSTANDER]


# Records


def test_names_are_text_and_match_whole_labels(backend):
    labels = ["a", "a_b", "axb", "%", "a'b\\", "ab"]
    for label in labels:
        backend.write("k'%", {"n": 0}, namespace=(label, "below"))
    for label in labels:
        assert list(backend.keys((label,))) == [((label, "below"), "k'%")]
    backend.forget("k'%", namespace=("%", "below"))
    assert len(list(backend.keys(()))) == len(labels)
    with pytest.raises(InvalidInput):
        backend.forget("note", namespace=("users.bob",))


def test_many_records_are_listed_and_forgotten(backend, pair):
    pair.primary.sql(
        "INSERT INTO store SELECT 'many', n, jsonb_build_object('t', 'v' || n) FROM generate_series(1, 2001) n"
    )
    assert len({tuple(each.texts) for each in backend.live_traces() if each.texts[:1] == ["many"]}) == 2001
    backend.forget_many(list(backend.keys(("many",))))
    assert list(backend.keys(())) == [(BOB, "note")]


def test_an_expired_row_is_a_miss_that_can_still_be_forgotten(backend, pair):
    with pair.primary.store() as client:
        client.put(ALICE, "old", {"text": "expired text"}, ttl=-1)
        client.put(ALICE, "new", {}, ttl=5)
    expiries = pair.primary.sql("SELECT expires_at FROM store ORDER BY key")
    assert (backend.read("old", namespace=ALICE), backend.read("new", namespace=ALICE)) == (None, {})
    assert pair.primary.sql("SELECT expires_at FROM store ORDER BY key") == expiries
    assert (ALICE, "old") in backend.keys(ALICE)
    assert (backend.traces("old", ALICE).texts, backend.remains("old", ALICE)) == (["expired text"], ["row"])
    backend.native_forget("old", ALICE)
    assert backend.remains("old", ALICE) == []


def test_an_updated_value_can_be_seen_although_the_wal_has_only_the_change(backend):
    for day in ("Monday", "Friday"):
        backend.write("plan", {"text": f"Alice flies out on {day} at dawn"}, namespace=ALICE)
    (text,) = backend.traces("plan", ALICE).texts
    assert any(text.encode() in path.read_bytes() for path in backend.files()[0].glob("base/*/*"))


def test_vectors_are_traced_and_purged_even_without_their_row(backend, pair):
    vector = [0.1234567, -7.654321, 3.25, 1e-3, 9.87, 0.3, 0.7, 42.42]
    # An array stands in for pgvector's type, which Debian 12 lacks and which casts to the same.
    pair.primary.sql("CREATE TABLE store_vectors (prefix text, key text, field_name text, embedding real[])")
    try:
        pair.primary.sql("INSERT INTO store_vectors VALUES ('users.alice', 'k', 'text', %s)", vector)
        pair.primary.sql("INSERT INTO store_vectors VALUES ('users.bob', 'note', 'text', '{1, 2}')")
        (traced,) = backend.traces("k", ALICE).vectors
        assert traced == pytest.approx(vector)
        assert (list(backend.keys(ALICE)), backend.remains("k", ALICE)) == ([(ALICE, "k")], ["vector"])
        backend.forget("k", namespace=ALICE)
        logs = [server.folder / "pg_wal" for server in (pair.primary, pair.standby)]
        assert scan(logs[:1], [tuple(traced)]).hits
        backend.purge()
        ((table,),) = pair.primary.sql("SELECT pg_relation_filepath('store_vectors')")
        assert scan([*logs, pair.primary.folder / table], [tuple(traced)]).clean
        assert [vector for traces in backend.live_traces() for vector in traces.vectors] == [[1, 2]]
    finally:
        pair.primary.sql("DROP TABLE store_vectors")


# Standbys and files


def test_a_standby_has_one_name_whether_declared_discovered_or_stopped(store, pair):
    assert replicas(store.url) == {STANDBY: True}
    twice = f"{store.url}&replica=localhost:{pair.standby.port}"
    assert replicas(twice) == {STANDBY: True}
    if sys.platform == "linux":
        assert replicas(pair.primary.url) == {STANDBY: True}
    with stopped_standby(pair):
        assert replicas(store.url) == replicas(pair.primary.url) == {STANDBY: False}


def test_a_declared_standby_that_does_not_answer_is_down(store):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert replicas(f"{store.url}&replica={address}") == {STANDBY: True, f"standby at {address}": False}


def test_a_cascading_standby_without_a_slot_is_followed(store, pair, monkeypatch):
    monkeypatch.setattr(standbys, "_local_standbys", lambda *_: ())
    third = pair.add_standby("third", slot=False, upstream=pair.standby)
    name, declared = f"standby third behind {STANDBY}", f"{store.url}&replica={third.address}"
    try:
        assert replicas(store.url) == {STANDBY: True, name: False}
        assert replicas(declared) == {STANDBY: True, name: True, f"standby at {third.address}": True}
        third.sql("SELECT pg_promote()")
        assert replicas(declared)[f"standby at {third.address}"] is False
    finally:
        third.stop()


def test_applied_waits_for_replay(backend, pair):
    pair.standby.sql("SELECT pg_wal_replay_pause()")
    try:
        backend.write("k", {"n": 1}, namespace=ALICE)
        (replica,) = backend.replicas()
        assert replica.lag_ms >= 240
        assert (replica.applied(), replica.read("k", namespace=ALICE)) == (False, None)
    finally:
        pair.standby.sql("SELECT pg_wal_replay_resume()")
    wait_for(replica.applied)
    assert replica.read("k", namespace=ALICE) == {"n": 1}


def test_a_folder_counts_only_if_it_is_the_one_that_the_server_runs_on(backend, pair, tmp_path):
    assert backend.files()[0] == pair.primary.folder.resolve()
    assert backend.replicas()[0].files[0] == pair.standby.folder.resolve()
    lock, moved = pair.primary.folder / "postmaster.pid", pair.primary.folder.with_name("moved")
    wait_for(lambda: int(time.time()) > lock.stat().st_ctime)
    # The server keeps its working directory, so its path now leads to a look-alike, as on another machine.
    pair.primary.folder.rename(moved)
    try:
        pair.primary.folder.mkdir()
        (pair.primary.folder / "global").symlink_to(moved / "global")
        shutil.copy2(moved / lock.name, lock)
        assert backend.files() is None
        with closing(connect(f"{pair.primary.url}?data={moved}")) as mounted:
            assert mounted.files() == [moved.resolve()]
    finally:
        shutil.rmtree(pair.primary.folder)
        moved.rename(pair.primary.folder)


def test_a_user_without_rights_can_forget_but_not_erase(backend, pair, store, tmp_path):
    pair.primary.sql("CREATE USER app IN ROLE pg_monitor; GRANT ALL ON store TO app")
    backend.write("k", {"text": "a text of the application"}, namespace=ALICE)
    pair.catch_up(pair.standby)
    with closing(connect(store.url.replace("postgres@", "app@"))) as managed:
        with unghost.Guard(managed, home=tmp_path / "guard", backups=[]) as guard:
            assert guard.forget("k", namespace=ALICE, max_wait_ms=20_000).status == "unverified"
        with pytest.raises(BackendError, match="superuser"):
            managed.purge()


def test_writes_that_are_logged_where_no_scan_reads_are_a_doubt(backend, pair):
    with setting(pair.primary, "log_statement", "mod"):
        assert backend.doubts("note", BOB, "") == [] or sys.platform != "linux"
        with setting(pair.primary, "log_min_messages", "panic"), setting(pair.primary, "log_destination", "syslog"):
            wait_for(lambda: backend.doubts("note", BOB, ""))


def test_no_setting_stays_on_a_poolers_session(backend, pair):
    backend.write("k", {"text": "secret"}, namespace=ALICE)
    with pgbouncer(pair.root, pair.primary, "transaction") as url, closing(connect(f"langgraph+{url}")) as pooled:
        assert pooled._primary.setting("row_security") == "off"
        pooled.forget("k", namespace=ALICE)
        with pytest.raises(BackendError, match="pooler"):
            pooled.purge()
        with pytest.importorskip("psycopg").connect(url) as application:
            assert application.execute("SELECT name FROM pg_settings WHERE source = 'session'").fetchall() in (
                [],
                [("application_name",)],
            )
    assert backend.read("k", namespace=ALICE) is None


def test_text_is_text_whatever_encoding_the_environment_asks_for(backend, store, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    with closing(connect(store.url)) as other:
        assert list(other.keys(BOB)) == [(BOB, "note")]


def test_bad_urls_are_refused_and_libpq_options_pass(pair, tmp_path):
    url = pair.primary.url
    for bad in ("replica=nowhere", "sslmod=hunter2", f"archive={tmp_path}/hunter2", "options=-csearch_path%3Dhunter2"):
        with pytest.raises(InvalidInput) as raised:
            connect(f"{url}?{bad}")
        assert "hunter2" not in str(raised.value)
    with pytest.raises(InvalidInput, match="standby"):
        connect(pair.standby.url)
    with closing(connect(url.replace("postgres@", "postgres:hunter2@") + "?application_name=mine")) as backend:
        assert pair.primary.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = 'mine'")
        assert "hunter2" not in backend.name + backend.identity


# The purge


@pytest.mark.parametrize(("database", "hold"), [("postgres", "SELECT 1"), ("template1", "SELECT pg_current_xact_id()")])
def test_an_old_transaction_refuses_the_purge(backend, pair, store, database, hold):
    with pair.primary.connect(dbname=database) as other:
        other.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {hold}")
        with pytest.raises(BackendError, match="transaction is older"):
            purge(f"{store.url}&purge_timeout=100ms")


def test_a_lock_refuses_the_purge(backend, pair, monkeypatch):
    monkeypatch.setitem(PURGE_SESSION, "lock_timeout", "50ms")
    with pair.primary.connect() as other:
        other.execute("BEGIN; LOCK TABLE store IN ACCESS SHARE MODE")
        with pytest.raises(BackendError, match="holds a lock"):
            backend.purge()


def test_kept_wal_refuses_the_purge(backend, pair, store):
    with setting(pair.standby, "wal_keep_size", "8MB"), pytest.raises(BackendError, match="wal_keep_size"):
        backend.purge()
    with pair.primary.connect() as other:
        other.execute("SELECT pg_create_physical_replication_slot('for_a_backup', true, true)")
        with pytest.raises(BackendError, match="keeps old WAL"):
            purge(f"{store.url}&purge_timeout=1500ms")


def test_a_killed_purge_loses_nothing_and_the_next_one_finishes(backend, pair, store):
    text, key = "Alice's old door code", "a-key-that-names-alice"
    backend.write(key, {"text": text}, namespace=ALICE)
    pair.primary.sql("ANALYZE store")
    backend.forget(key, namespace=ALICE)
    program = "import sys, unghost; unghost.connect(sys.argv[1]).purge()"
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    with pair.primary.connect() as other:
        other.execute("BEGIN; LOCK TABLE pg_statistic_ext_data IN ACCESS SHARE MODE")  # The last that it rewrites.
        with subprocess.Popen([sys.executable, "-c", program, store.url]) as child:
            try:
                wait_for(lambda: other.execute(waiting).fetchall())
            finally:
                child.kill()
    assert left(store, text, key) == 2
    backend.purge()
    assert left(store, text, key) == 0
    assert on_standby(pair, BOB) == [BYSTANDER]


def test_an_archive_a_tablespace_and_the_statistics_of_an_emptied_table(store, tmp_path):
    texts = ["Alice is allergic to wasps", "Alice is afraid of geese"]
    with cluster(tmp_path, archive_mode="on", archive_command="cp %p ../archive/%f") as made:
        archive, space = own_folder(made.root / "archive"), own_folder(made.root / "space")
        primary, url = made.primary, f"{made.primary.url}?archive={archive}"
        with pytest.raises(InvalidInput, match="another cluster"):
            connect(f"{store.url}&replica={primary.address}")
        primary.sql(f"CREATE TABLESPACE space LOCATION '{space}'")
        primary.sql("ALTER TABLE store SET TABLESPACE space; CREATE STATISTICS s ON (value ->> 'text') FROM store")
        with closing(connect(url)) as backend:
            for text in texts:
                backend.write(text[-5:], {"text": text}, namespace=ALICE)
            primary.sql("ANALYZE store")
            backend.forget_many(list(backend.keys(ALICE)))
            with pytest.raises(BackendError, match="archives its WAL"):
                purge(primary.url)
            with pytest.raises(BackendError, match="not in the URL's 'archive'"):
                purge(f"{primary.url}?archive={space}")
            backend.purge()
            assert {space.resolve(), archive.resolve()} <= set(backend.files())
            result = scan(backend.files(), texts)
        assert ({Path(hit.path).parent.name for hit in result.hits}, result.skipped) == ({"archive"}, ())


def test_a_held_item_loses_its_ttl_and_is_erased_at_the_release(backend, guard, pair):
    backend.write("held", {"text": "Alice signed the lease in Tromso"}, namespace=ALICE)
    pair.primary.sql("UPDATE store SET expires_at = now() + interval '1 hour' WHERE key = 'held'")
    hold_id = guard.hold(namespace=ALICE)
    assert guard.forget_namespace(ALICE, purge=True).status == "held"
    assert [line["expires_at"] for line in backend.export_records(ALICE)] == [None]
    assert [receipt.status for receipt in guard.release(hold_id)] == ["erased"]
