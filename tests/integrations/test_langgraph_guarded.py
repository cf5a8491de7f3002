"""GuardedStore around LangGraph's own stores, and around one that the guard knows nothing of."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

import unghost
from unghost.testing import FakeClock

from support import codes, everything_in, exists
from support.stores.langgraph_postgres import cluster
from support.stores.langgraph_sqlite import application, embed, is_left, stored_bytes

pytest.importorskip("langgraph.store.base")

from langgraph.store.base import BaseStore, GetOp, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from unghost.integrations.langgraph import GuardedStore

ALICE, BOB = ("users", "alice"), ("users", "bob")
HOME, BEES = {"text": "Lives on Alder Lane in Denver"}, {"text": "Keeps bees on the roof"}
REFUSE_DELETES = "CREATE TRIGGER busy BEFORE DELETE ON store BEGIN SELECT RAISE(ABORT, 'busy'); END"


class Foreign(BaseStore):
    """A store with pages of at most five, whose deletes can be made to lag."""

    supports_ttl = True

    def __init__(self):
        self.inner, self.lagging, self.renewed, self.puts = InMemoryStore(), False, [], []

    def batch(self, ops):
        return [self.run(op) for op in ops]

    async def abatch(self, ops):
        return self.batch(ops)

    def run(self, op):
        if isinstance(op, PutOp):
            self.puts.append(op)
            if op.value is None and self.lagging:
                return None
        [result] = self.inner.batch([op._replace(limit=min(op.limit, 5)) if hasattr(op, "limit") else op])
        if isinstance(op, GetOp | SearchOp) and op.refresh_ttl and result:
            self.renewed += [item.key for item in (result if isinstance(op, SearchOp) else [result])]
        return result


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def inner(path):
    with application(path, ttl={"refresh_on_read": True}) as store:
        store.put(BOB, "hobby", BEES)
        yield store
        assert store.get(BOB, "hobby").value == BEES


@pytest.fixture
def store(inner, home):
    with GuardedStore(inner, home=home, backups=[], max_wait_ms=50) as guarded:
        yield guarded


def keys(items):
    return [item.key for item in items]


def expiries(inner):
    return dict(inner.conn.execute("SELECT key, expires_at FROM store"))


def expire(inner, key, offset):
    inner.conn.execute("UPDATE store SET expires_at = datetime('now', ?) WHERE key = ?", [offset, key])


def assert_only_bob(store):
    assert store.get(ALICE, "home") is None
    assert keys(store.search(("users",), limit=1)) == ["hobby"]
    assert store.search(("users",), offset=1) == []
    assert store.list_namespaces() == [BOB]


def test_a_delete_is_a_ghost_until_the_purge(store, inner, path, caplog):
    store.put(ALICE, "home", HOME)
    assert store.get(ALICE, "home").value == HOME
    [vector] = embed([HOME["text"]])

    store.delete(ALICE, "home")
    assert_only_bob(store)
    assert [case.status for case in store.guard.cases()] == ["ghost"]
    assert "ghost" in caplog.text
    assert not any(word in caplog.text for word in ("alice", "Alder"))
    assert is_left(stored_bytes(path), HOME["text"], vector)

    assert [receipt.status for receipt in store.guard.purge()] == ["erased"]
    assert not is_left(stored_bytes(path), HOME["text"], vector)


def test_a_backup_keeps_the_forget_from_erased(inner, path, home, tmp_path):
    inner.put(ALICE, "home", HOME)
    (tmp_path / "backups").mkdir()
    inner.conn.execute("VACUUM INTO ?", [str(tmp_path / "backups" / "old.db")])
    with GuardedStore(inner, home=home, backups=[tmp_path / "backups"]) as store:
        store.delete(ALICE, "home")
        store.guard.purge()
        assert codes(store.guard.receipts()[-1]) == ["backup-retained"]


@pytest.mark.parametrize("by", ["store", "guard", "command"])
def test_a_quarantine_is_shared(store, inner, path, home, cli, by):
    url = f"langgraph+sqlite://{path}"
    store.put(ALICE, "home", HOME, ttl=60)
    expire(inner, "home", "+1 minute")
    before = expiries(inner)
    inner.conn.execute(REFUSE_DELETES)
    with unghost.Guard(unghost.connect(url), home=home, backups=[]) as guard:
        if by == "command":
            assert cli("forget", "home", "--ns", "users/alice", "--backend", url, "--max-wait-ms", 50).code == 1
        else:
            with pytest.raises(unghost.ErasureRetentionViolation):
                store.delete(ALICE, "home") if by == "store" else guard.forget("home", namespace=ALICE, max_wait_ms=50)

        assert guard.read("home", namespace=ALICE) is None
        assert_only_bob(store)
        assert expiries(inner) == before
        with pytest.raises(unghost.Quarantined):
            store.batch([PutOp(BOB, "new", BEES), PutOp(ALICE, "home", BEES)])
        assert expiries(inner) == before

        inner.conn.execute("DROP TRIGGER busy")
        guard.sweep()
        store.put(ALICE, "home", {"text": "Has moved to the coast"})
        assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert store.get(ALICE, "home").value == {"text": "Has moved to the coast"}


@pytest.mark.parametrize("read", [lambda s, **o: s.get(ALICE, "home", **o), lambda s, **o: s.search(ALICE, **o)])
def test_a_read_renews_a_live_item_and_no_expired_one(store, inner, read):
    store.put(ALICE, "home", HOME, ttl=60)
    expire(inner, "home", "+1 minute")
    soon = expiries(inner)
    assert read(store, refresh_ttl=False)
    assert expiries(inner) == soon
    assert read(store)
    assert expiries(inner)["home"] > soon["home"]

    expire(inner, "home", "-1 minute")
    past = expiries(inner)
    assert_only_bob(store)
    assert expiries(inner) == past
    assert read(inner)  # What the wrapper is for.
    assert expiries(inner) != past


def test_ttl_and_index_pass_through(inner, home):
    inner.ttl_config = {"default_ttl": 7}
    with GuardedStore(inner, home=home) as store:
        store.put(ALICE, "default", HOME)
        store.put(ALICE, "own", HOME, index=False, ttl=3)
    assert dict(inner.conn.execute("SELECT key, ttl_minutes FROM store")) == {"hobby": None, "default": 7, "own": 3}
    assert sorted(inner.conn.execute("SELECT key FROM store_vectors")) == [("default",), ("hobby",)]


def test_deletes_in_a_batch_share_a_receipt_and_keep_their_place(store):
    puts, deletes = ([PutOp(ALICE, key, value) for key in "ab"] for value in (HOME, None))
    results = store.batch([*puts, GetOp(ALICE, "a"), *deletes, GetOp(ALICE, "a")])
    assert [getattr(result, "value", result) for result in results] == [None, None, HOME, None, None, None]
    assert [receipt.count for receipt in store.guard.receipts()] == [2]


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.delete(BOB, "hobby"),
        lambda s: s.get(BOB, "hobby"),
        lambda s: s.put(ALICE, "home", HOME),
        lambda s: s.guard.forget("hobby", namespace=BOB),
        lambda s: s.guard.forget_namespace("users/bob"),
    ],
)
def test_the_url_of_another_store_is_noticed(inner, home, tmp_path, call):
    other = tmp_path / "other.db"
    with application(other), GuardedStore(inner, home=home, backend=f"langgraph+sqlite://{other}") as store:
        with pytest.raises(unghost.BackendError, match="the same store"):
            call(store)
        assert store.guard.receipts() == []


@pytest.mark.parametrize("call", [lambda s: s.delete(BOB, "hobby"), lambda s: s.guard.forget_namespace(BOB)])
def test_the_url_of_a_copy_is_noticed(inner, home, tmp_path, call):
    inner.conn.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    backend = unghost.connect(f"langgraph+sqlite://{tmp_path / 'copy.db'}")
    with GuardedStore(inner, home=home, backend=backend) as store, pytest.raises(unghost.BackendError):
        call(store)


def test_a_store_without_files_stays_unverified(home):
    with GuardedStore(InMemoryStore(), home=home, backups=[]) as store:
        store.put(ALICE, "home", HOME), store.put(BOB, "hobby", BEES)
        store.delete(ALICE, "home")
        assert_only_bob(store)
        with pytest.raises(unghost.BackendError, match="no purge"):
            store.guard.purge()
        assert [case.status for case in store.guard.cases()] == ["unverified"]
        with pytest.raises(NotImplementedError):
            store.put(ALICE, "home", HOME, ttl=1)


def test_an_unknown_store_is_waited_for_and_its_quarantine_outlives_the_wrapper(home):
    inner, clock = Foreign(), FakeClock()
    with GuardedStore(inner, home=home, clock=clock) as store:
        store.put(ALICE, "home", HOME, index=["text"], ttl=5), store.put(BOB, "hobby", BEES)
        assert inner.puts[0] == PutOp(ALICE, "home", HOME, ["text"], 5)
        inner.lagging = True
        with pytest.raises(unghost.ErasureRetentionViolation):
            store.delete(ALICE, "home")

    with GuardedStore(inner, home=home, clock=clock) as store:
        assert_only_bob(store)
        assert inner.renewed == ["hobby"]
        with pytest.raises(unghost.Quarantined):
            store.put(ALICE, "home", HOME)
        inner.lagging = False
        assert [receipt.status for receipt in store.guard.sweep()] == ["unverified"]
        store.put(ALICE, "home", BEES)
        started = clock()
        store.delete(ALICE, "home")
        assert clock() - started > 1.9


@pytest.mark.parametrize(("kind", "count"), [(Foreign, 12), (InMemoryStore, 70)])
def test_a_namespace_is_forgotten_to_its_last_page(home, kind, count):
    with GuardedStore(kind(), home=home, clock=FakeClock()) as store:
        store.batch([PutOp((*ALICE, str(number)), "home", HOME) for number in range(count)])
        store.put(BOB, "hobby", BEES)
        assert len(store.list_namespaces()) == count + 1
        assert store.guard.forget_namespace(ALICE).count == count
        assert_only_bob(store)


def test_a_put_holds_its_key_against_a_delete(home):
    entered, go, inner = threading.Event(), threading.Event(), Foreign()
    run = inner.run

    def slow(op):
        if isinstance(op, PutOp) and op.value:
            entered.set(), go.wait(10)
        return run(op)

    inner.run = slow
    with GuardedStore(inner, home=home, clock=FakeClock()) as store:
        threads = [threading.Thread(target=store.batch, args=[[PutOp(ALICE, "home", v)]]) for v in (HOME, None)]
        threads[0].start(), entered.wait(10), threads[1].start(), threads[1].join(0.1), go.set()
        for thread in threads:
            thread.join()
        assert inner.get(ALICE, "home") is None
        assert [receipt.count for receipt in store.guard.receipts()] == [1]


def test_the_stores_errors_are_not_quoted(home):
    def fail(op):
        raise KeyError(op)

    inner = Foreign()
    inner.run = fail
    with GuardedStore(inner, home=home) as store:
        for op in (GetOp(ALICE, "home"), PutOp(ALICE, "home", HOME), PutOp(ALICE, "home", None), SearchOp(ALICE)):
            with pytest.raises(unghost.BackendError) as raised:
                store.batch([op])
            assert "alice" not in everything_in(raised.value)


@pytest.mark.parametrize(
    "arguments", [{"store": {}}, {"backend": "sqlite:///x"}, {"backend": 1}, {"max_wait_ms": -1}, {"backups": "x"}]
)
def test_bad_arguments(home, arguments):
    with pytest.raises(unghost.InvalidInput):
        GuardedStore(**{"store": InMemoryStore(), "home": home} | arguments)
    assert not exists(home)


def test_a_sqlite_store_in_memory_renews_nothing(home):
    module = pytest.importorskip("langgraph.store.sqlite")
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        inner = module.SqliteStore(db, ttl={"refresh_on_read": True})
        with GuardedStore(inner, home=home) as store:
            store.put(ALICE, "home", HOME, ttl=60)
            expire(inner, "home", "-1 minute")
            past = expiries(inner)
            store.get(ALICE, "home"), store.search(ALICE)
            assert expiries(inner) == past
            store.delete(ALICE, "home")
            assert [case.status for case in store.guard.cases()] == ["unverified"]


def test_an_async_store_that_needs_the_loops_threads(home, path):
    module = pytest.importorskip("langgraph.store.sqlite.aio")

    async def run():
        async with module.AsyncSqliteStore.from_conn_string(str(path)) as inner:
            await inner.setup()
            with pytest.warns(UserWarning, match="'backend'"):
                GuardedStore(inner, home=home).close()
            abatch = inner.abatch

            async def embedding_in_a_thread(ops):
                await asyncio.to_thread(embed, ["text"])
                return await abatch(ops)

            inner.abatch = embedding_in_a_thread
            with GuardedStore(inner, home=home, backend=f"langgraph+sqlite://{path}", backups=[]) as store:
                puts = [store.aput(BOB, str(number), BEES) for number in range(40)]
                await asyncio.wait_for(asyncio.gather(*puts, store.aput(ALICE, "home", HOME)), 30)
                await store.adelete(ALICE, "home")
                assert await store.aget(ALICE, "home") is None
                assert len(await store.asearch((), limit=99)) == 40
                return await asyncio.to_thread(store.guard.purge)

    assert [receipt.status for receipt in asyncio.run(run())] == ["erased"]


def test_postgres(home, tmp_path):
    with cluster(tmp_path) as made, made.primary.store() as inner:
        with GuardedStore(inner, home=home, backend=made.primary.url, backups=[]) as store:
            store.put(BOB, "hobby", BEES), store.put(ALICE, "home", HOME, ttl=60)
            assert store.get(ALICE, "home").value == HOME
            made.primary.sql("UPDATE store SET expires_at = now() - interval '1 minute' WHERE key = 'home'")
            assert_only_bob(store)
            assert made.primary.sql("SELECT key FROM store WHERE expires_at < now()") == [("home",)]
            store.delete(ALICE, "home")
            assert [receipt.status for receipt in store.guard.purge()] == ["erased"]
        assert keys(inner.search(())) == ["hobby"]
