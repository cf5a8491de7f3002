import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from unghost.backends import sqlite_file
from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.guard.guard import Guard

from support.stores.langgraph_sqlite import application, embed, is_left, start, stored_bytes

ALICE, BOB = ("users", "alice"), ("users", "bob")
SECRET, KEPT = 'Alice said "I live in Tromsø" on Monday', "Bob would like to stay in the store"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd #name%20.db"


def backend_of(path):
    return connect(f"langgraph+sqlite://{path}?secure_delete=off")


@pytest.fixture
def app(path):
    with application(path, ttl={"refresh_on_read": True}) as store:
        store.put(ALICE, "home-address", {"text": SECRET})
        store.put(BOB, "note", {"text": KEPT})
        yield store


@pytest.fixture
def backend(app, path):
    return backend_of(path)


def test_it_and_the_store_read_each_other(app, backend):
    assert backend.read("note", namespace=BOB) == {"text": KEPT}
    for value in ({}, {"zero": 0, "empty": "", "no": False, "text": "é\0'"}):
        backend.write("it's", value, namespace=BOB)
        assert app.get(BOB, "it's").value == backend.read("it's", namespace=BOB) == value
    assert [item.key for item in app.search(BOB, filter={"zero": 0})] == ["it's"]
    assert backend.read("note", namespace=ALICE) is None


@pytest.mark.parametrize(
    ("value", "namespace"),
    [
        (None, BOB),
        ("text", BOB),
        ({"n": float("nan")}, BOB),
        ({"n": 2**70}, BOB),
        ({}, ()),
        ({}, ("users.bob",)),
        ({}, ("langgraph",)),
    ],
)
def test_what_the_store_could_not_hold_is_refused(app, backend, value, namespace):
    with pytest.raises(InvalidInput):
        backend.write("note", value, namespace=namespace)
    assert app.get(BOB, "note").value == {"text": KEPT}


def test_a_label_with_a_period_cannot_reach_another_namespace(backend):
    for call in (backend.keys, lambda at: backend.forget("note", namespace=at), lambda at: backend.canonical("k", at)):
        with pytest.raises(InvalidInput):
            call(("users.bob",))
    assert backend.read("note", namespace=BOB)


def test_keys_match_whole_labels_as_text(app, backend):
    labels = ["a_b", "a-b", "A_B", "%", "*", "[a]", "a'", "a/", "a", "acme", "acme-corp"]
    for label in labels:
        app.put((label,), "top", {})
        app.put((label, "below"), "deep.key", {})
    for label in labels:
        assert sorted(backend.keys((label,))) == [((label,), "top"), ((label, "below"), "deep.key")]
    assert len(backend.keys(())) == 2 * len(labels) + 2


def test_a_big_namespace_is_forgotten_to_the_end(app, backend):
    for number in range(1000):
        app.put(ALICE, str(number), {"text": str(number)})
    names = backend.keys(ALICE)
    assert len(names) == 1001
    backend.forget_many(names)
    assert backend.keys(()) == [(BOB, "note")]


def expiries(app):
    return app.conn.execute("SELECT expires_at FROM store WHERE key = 'timed'").fetchall()


def test_an_expired_item_misses_and_is_not_revived_but_can_be_forgotten(app, backend):
    app.put(ALICE, "timed", {"text": "expired a minute ago"}, ttl=-1)
    before = expiries(app)
    assert backend.read("timed", namespace=ALICE) is None
    assert backend.traces("timed", ALICE).texts == ["expired a minute ago"]
    assert (ALICE, "timed") in backend.keys(ALICE)
    assert expiries(app) == before
    assert app.get(ALICE, "timed", refresh_ttl=False)  # The store itself still answers.
    backend.write("timed", {"text": "new"}, namespace=ALICE)
    assert expiries(app) == [(None,)]


def test_a_write_keeps_the_expiry_and_drops_the_old_vector(app, backend):
    app.put(ALICE, "timed", {"text": "old"}, ttl=60)
    before = expiries(app)
    backend.write("timed", {"text": "new"}, namespace=ALICE)
    assert backend.read("timed", namespace=ALICE) == {"text": "new"}
    assert expiries(app) == before
    assert backend.remains("timed", ALICE) == ["row"]


def test_the_stores_own_delete_leaves_a_vector_that_can_still_be_found_and_forgotten(backend):
    backend.native_forget("home-address", ALICE)
    assert backend.remains("home-address", ALICE) == ["vector"]
    assert backend.keys(ALICE) == [(ALICE, "home-address")]
    assert backend.traces("home-address", ALICE).vectors == [pytest.approx(embed([SECRET])[0])]
    assert [traces.vectors for traces in backend.live_traces()] == [[pytest.approx(embed([KEPT])[0])]]
    backend.forget("home-address", namespace=ALICE)
    assert backend.remains("home-address", ALICE) == []
    assert backend.remains("note", BOB) == ["row", "vector"]


@pytest.mark.parametrize("journal", ["WAL", "DELETE", "PERSIST"])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_purge_leaves_no_text_version_vector_or_key(path, journal, indexed):
    texts = ["an earlier version of it", " ".join(f"word{number}" for number in range(900)), "deleted by the store"]
    with application(path, journal=journal, indexed=indexed) as app:
        app.put(BOB, "note", {"text": KEPT})
        for key, text in zip(["home-address", "home-address", "other"], texts, strict=True):
            app.put(ALICE, key, {"text": text})
        app.delete(ALICE, "other")
        backend = backend_of(path)
        backend.forget("home-address", namespace=ALICE)
        assert is_left(stored_bytes(path), texts[1])
        backend.purge()
        data = stored_bytes(path)
        assert not [text for text in texts if is_left(data, text, embed([text])[0])]
        assert b"home-address" not in data
        assert b"alice" not in data
        assert app.get(BOB, "note").value == {"text": KEPT}
        assert backend.remains("note", BOB) == ["row", "vector"][: 1 + indexed]


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_a_purge_refuses_while_a_reader_holds_a_snapshot(path, journal, monkeypatch):
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.05)
    with application(path, journal=journal) as app:
        app.put(ALICE, "k", {"text": SECRET})
        backend = backend_of(path)
        backend.forget("k", namespace=ALICE)
        app.conn.executescript("BEGIN; SELECT * FROM store")
        with pytest.raises(BackendError, match="transaction open"):
            backend.purge()
        app.conn.execute("COMMIT")
        backend.purge()
        assert not is_left(stored_bytes(path), SECRET)


KILLED_PURGE = """
import itertools, os, signal, sqlite3, sys
from unghost.backends.urls import connect
backend, real, steps = connect(sys.argv[1]), sqlite3.connect, itertools.count()
def doomed(*arguments, **options):
    db = real(*arguments, **options)
    db.execute("PRAGMA cache_size = 2")
    db.set_progress_handler(lambda: next(steps) == int(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL), 1)
    return db
sqlite3.connect = doomed
backend.purge()
print(next(steps))
"""


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_a_killed_purge_loses_nothing(path, journal):
    with application(path, journal=journal) as app:
        for number in range(100):
            app.put(BOB, str(number), {"text": f"{number} " * 500})

    def purge(step):
        command = [sys.executable, "-c", KILLED_PURGE, f"langgraph+sqlite://{path}", str(step)]
        return subprocess.run(command, capture_output=True, check=False)

    steps = int(purge(-1).stdout)
    for step in (steps * 9 // 10, steps - 3):
        assert purge(step).returncode == -signal.SIGKILL
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert db.execute("SELECT count(*) FROM store JOIN store_vectors USING (prefix, key)").fetchone() == (100,)


@pytest.mark.parametrize("text", [SECRET, " ".join(f"word{number}" for number in range(2000))], ids=["short", "long"])
def test_a_checkpoint_with_the_same_text_is_a_ghost_until_its_thread_goes(app, backend, tmp_path, text):
    from langgraph.checkpoint.base import empty_checkpoint
    from langgraph.checkpoint.sqlite import SqliteSaver

    saver, thread = SqliteSaver(app.conn), {"configurable": {"thread_id": "1", "checkpoint_ns": ""}}
    saver.put(thread, {**empty_checkpoint(), "channel_values": {"messages": [text]}}, {}, {})
    app.put(ALICE, "said", {"text": text})
    app.delete(ALICE, "home-address")
    with Guard(backend, home=tmp_path / "guard", backups=[]) as guard:
        receipt = guard.forget("said", namespace=ALICE, purge=True)
        assert (receipt.status, [signal.code for signal in receipt.signals]) == ("ghost", ["residue"])
        assert saver.get(thread)["channel_values"] == {"messages": [text]}
        saver.delete_thread("1")
        assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert app.get(BOB, "note").value == {"text": KEPT}


def test_a_canary_has_a_vector_like_the_applications(tmp_path):
    with start(tmp_path) as store:
        backend = connect(store.url)
        canary = backend.canary(SECRET)
        backend.write("k", canary, namespace=ALICE)
        assert backend.read("k", namespace=ALICE) == {"text": SECRET}
        sizes = store.handles.conn.execute("SELECT length(embedding) FROM store_vectors").fetchall()
        assert sizes == [(64,), (64,)]
        backend.native_forget("k", ALICE)
        assert store.count_left([("by its vector alone", canary)]) == 1
        backend.purge()
        assert store.count_left([(SECRET, canary)]) == 0


def test_a_wrong_url_is_refused_and_creates_nothing(tmp_path, path, app):
    (tmp_path / "empty.db").touch()
    for rest in (tmp_path / "missing.db", tmp_path / "empty.db", f"{path}?secure_delete=1", f"{path}?other=1"):
        with pytest.raises(InvalidInput):
            connect(f"langgraph+sqlite://{rest}")
    assert not (tmp_path / "missing.db").exists()
    assert (tmp_path / "empty.db").read_bytes() == b""


def test_a_purge_keeps_the_row_ids_of_the_applications_own_tables(app, backend):
    app.conn.executescript(
        """CREATE TABLE "my ""notes" (body); INSERT INTO "my ""notes" VALUES ('one'), ('two'), ('three');
        CREATE VIRTUAL TABLE words USING fts5(body); DELETE FROM "my ""notes" WHERE body = 'one'"""
    )
    schema = set(app.conn.execute("SELECT name, sql FROM sqlite_master"))
    backend.purge()
    assert app.conn.execute('SELECT rowid, body FROM "my ""notes"').fetchall() == [(2, "two"), (3, "three")]
    assert set(app.conn.execute("SELECT name, sql FROM sqlite_master")) == schema
