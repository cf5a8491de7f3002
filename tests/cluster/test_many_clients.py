"""Writes in a cluster take no lock: what they may overlap with, what they must not outlive, and what they cost."""

import io
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

import unghost
from unghost.extension import Extension, draft
from unghost.keyring.paged import pages
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.slots import Kind
from unghost.keyring.vault.client import Client
from unghost.store import groups
from unghost.store.attempts.attempt import Attempt
from unghost.store.engines.postgres.address import parse
from unghost.store.erasure import late_writes, left_keys
from unghost.store.key_locks import AdvisoryLocks
from unghost.store.sql.tables import Tables

from support import contents, exit_code, posix_only, problems, start_child
from support.pooler import pgbouncer
from support.sides import await_labels
from support.sides.vault import Secrets
from support.stores.langgraph_postgres import wait_for
from support.threads import WAIT, stopped

psycopg = pytest.importorskip("psycopg")
engine = pytest.importorskip("unghost.store.engines.postgres.engine")
PostgresLock = pytest.importorskip("unghost.store.engines.postgres.lock").PostgresLock
pytestmark = posix_only

HERS = {"namespace": "users/ann", "subjects": ["ann"]}


@pytest.fixture
def one(either_way):
    with either_way.open() as memory:
        memory.write("k", "tea", **HERS)
        yield memory


@pytest.fixture
def other(either_way, one, monkeypatch):
    """As another process, it knows nothing of the writes that are under way in this one."""
    monkeypatch.setattr(late_writes, "unmarked", lambda place: [])
    with either_way.open() as memory:
        yield memory


def before_its_commit(call):
    return stopped(call, Attempt, "_store_groups")


def slots_of(memory, subject):
    return memory._home.read(lambda storage: groups.slots_of(storage, Kind.SUBJECT, (subject,)))


def test_a_write_that_stands_still_holds_up_no_write_and_no_forget(one, other):
    with before_its_commit(lambda: one.write("slow", 1, **HERS)):
        for number, client in enumerate((one, other)):
            client.write(f"k{number}", 1, **HERS)
            client.write("k", 1, namespace=f"new{number}", subjects=[f"new{number}"])
        assert other.forget_subject("new0").status == "erased"
    assert sorted(contents(other)) == ["new1/k", *(f"users/ann/{key}" for key in ("k", "k0", "k1", "slow"))]
    assert problems(other) == []


def test_a_commit_that_is_overtaken_in_the_server_is_not_missed_by_an_index(one, other, postgres, either_way):
    with postgres.connect() as holder, ThreadPoolExecutor() as pool:
        holder.execute(f"SET search_path = {either_way.name}")
        assert len(other.search("tea")) == 1
        with holder.transaction():
            holder.execute("LOCK members")  # The first write has its row in the log of changes when it gets there.
            slow = pool.submit(one.write, "slow", "tea", **HERS)
            wait_for(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            with either_way.open() as third:
                third.write("quick", "tea")
            assert not slow.done()
            other._home.read(other._searcher.drop_forgotten)
        slow.result(WAIT)
    assert sorted(each.key for each in other.search("tea")) == ["k", "quick", "slow"]


@pytest.mark.parametrize(
    "names", [HERS, {"namespace": "users/ann/new", "subjects": ["ann", "new"]}], ids=["old", "new"]
)
@pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget_subject("ann"),
        lambda memory: memory.forget_subject("ann", block=True),
        lambda memory: memory.forget_namespace("users"),
        lambda memory: memory.forget_mentions("Zelda Quill", subject="ann"),
    ],
    ids=["subject", "block", "namespace", "mentions"],
)
def test_a_write_does_not_outlive_a_forget_that_overtakes_it(one, other, forget, names):
    with pytest.raises(unghost.WriteRefused), before_its_commit(lambda: one.write("late", "Zelda Quill", **names)):
        assert forget(other).complete
    assert [record.key for record in other.records() if record.key == "late"] == []
    assert problems(other) == []


def test_a_write_that_a_hold_overtakes_is_kept_by_it(one, other):
    with before_its_commit(lambda: one.write("late", 1, **HERS)):
        other.hold(subject="ann")
    assert other.forget("late", namespace="users/ann").status == "held"


def test_two_clients_that_meet_one_new_person_use_one_key(one, other):
    with before_its_commit(lambda: one.write("a", 1, namespace="new", subjects=["bob"])):
        other.write("b", 1, namespace="new", subjects=["bob"])
    assert (len(slots_of(other, "bob")), problems(other)) == (1, [])
    assert (other.forget_subject("bob").count, contents(one, "new")) == (2, {})


def test_an_overtaken_write_spares_a_key_that_a_scan_gave_to_another_client(one, other):
    with before_its_commit(lambda: one.write("a", 1, namespace="new", subjects=["bob"])):
        other.doctor()
        other.write("b", 2, namespace="new", subjects=["bob"])
    assert (contents(one, "new"), problems(other)) == ({"new/a": 1, "new/b": 2}, [])


def test_a_client_that_lost_its_turn_spares_such_a_key_too(one, other, postgres):
    def write():
        with Extension(one).locked(), pytest.raises(unghost.StorageError):
            one.write("a", 1, namespace="new", subjects=["bob"])

    with stopped(write, Tables, "current"):
        one._home._storage.keyring.sync()
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
        assert other.forget("never").status == "absent"
        other.write("b", 2, namespace="new", subjects=["bob"])
    assert (contents(one, "new"), problems(other)) == ({"new/b": 2}, [])


@pytest.fixture
def sent(monkeypatch):
    """The rows of each commit that an attempt has tried."""
    rows, real = [], Attempt._store_records

    def noting(attempt, allocation):
        rows.append(list(attempt.tables.written.values()))
        real(attempt, allocation)

    monkeypatch.setattr(Attempt, "_store_records", noting)
    return rows


@pytest.mark.parametrize("how", ["timed out", "ended"])
def test_a_commit_that_fails_after_its_insert_leaves_no_key_beyond_a_forget(one, postgres, either_way, sent, how):
    with postgres.connect() as holder, ThreadPoolExecutor() as pool:
        with holder.transaction():
            holder.execute(f"LOCK {either_way.name}.members IN SHARE MODE")
            writing = pool.submit(one.write, "new", "secret", **HERS)
            if how == "ended":
                wait_for(lambda: postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted"))
            wait_for(lambda: len(sent) > 1 or writing.done())
        assert isinstance(writing.exception(WAIT), unghost.StorageError) == (how == "ended")
    one.write("new", "secret", **HERS)
    assert one.forget("new", namespace="users/ann").status == "erased"
    assert one._home.read(lambda storage: {storage.keyring.key(row.slot) for [row] in sent}) == {None}


@pytest.mark.parametrize("same", [{}, {"key": "k1"}, {"subjects": ["bob"]}], ids=["nothing", "key", "person"])
def test_writers_go_on_during_an_import_which_starts_again_if_they_share_a_name(one, other, same):
    lines = "".join(f'{{"key": "k{n}", "value": "imported", "subjects": ["bob"]}}\n' for n in range(3))
    with stopped(lambda: one.import_file(io.BytesIO(lines.encode())), PostgresLock, "exclude_writers"):
        assert other.read("k0") is None
        other.write(**{"key": "own", "value": "written"} | same)
    assert [(each.key, each.value) for each in other.records() if each.key == "k1"] == [("k1", "imported")]
    assert other.get("k1").ref.version == 1 + ("key" in same)
    assert (problems(other), len(slots_of(other, "bob"))) == ([], 1)
    assert other.forget_subject("bob").count == 3 + ("subjects" in same)


@pytest.mark.parametrize("meanwhile", [{}, HERS, {"namespace": "users/ann/below"}], ids=["others", "hers", "below"])
def test_writers_go_on_while_a_large_forget_removes_its_rows_and_it_takes_what_they_add(
    one, other, monkeypatch, meanwhile
):
    monkeypatch.setattr(left_keys, "FEW", 0)
    with stopped(lambda: one.forget_namespace("users/ann"), PostgresLock, "exclude_writers") as forgetting:
        ref = other.write("new", 1, **meanwhile)
    receipt = forgetting.result()
    assert (receipt.status, ref in receipt.records) == ("erased", bool(meanwhile))
    assert (contents(other), problems(other)) == ({} if meanwhile else {"new": 1}, [])


def test_guarded_calls_do_not_take_all_of_a_poolers_sessions(cluster_home, postgres):
    def work(stripe):
        with locks.taken("first", [stripe]), locks.taken("second", [stripe % 2]):
            memory.write(f"k{stripe}", 1)

    with pgbouncer(postgres.folder.parent, postgres, "transaction", size=3) as url:
        pooled = cluster_home._replace(home=f"{url}?schema={cluster_home.name}&pool=4&timeout=10s")
        with (
            pooled.open() as memory,
            closing(AdvisoryLocks(parse(pooled.home))) as locks,
            ThreadPoolExecutor(8) as pool,
        ):
            list(pool.map(work, range(16)))
            assert len(memory.records()) == 16


def test_clients_that_count_on_one_record_lose_no_step(one, other):
    def count(memory):
        def step():
            found = home.get_many(["n"]).get("n")
            home.put([draft("n", found.value + 1 if found else 1)])

        home = Extension(memory)
        for _ in range(15):
            home.atomically(step)

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, [one, other] * 2))
    assert (one.read("n"), one.get("n").ref.version) == (60, 60)


def test_what_was_read_counts_even_if_it_is_not_written(one, other):
    home, seen = Extension(one), []

    def copy():
        seen.append(home.get_many(["k"], "users/ann")["k"].value)
        home.put([draft("copy", seen[-1])])

    with before_its_commit(lambda: home.atomically(copy)):
        other.write("k", "coffee", **HERS)
    assert (seen, one.read("copy")) == (["tea", "coffee"], "coffee")


def test_a_remembered_row_is_never_served_unconfirmed(one, other, monkeypatch):
    monkeypatch.setattr(Client, "timing", Client.timing._replace(trust=3600))

    def read():
        return [each.value for each in home.atomically(lambda: home.get_many(["k", "k2"], "users/ann")).values()]

    home = Extension(one)
    assert read() == ["tea"]
    other.write_many([("k", "coffee"), ("k2", "milk")], **HERS)
    assert read() == ["coffee", "milk"]
    other.forget("k", namespace="users/ann")
    assert read() == ["milk"]


def test_a_wrong_guess_puts_no_ciphertext_into_the_servers_log(cluster_home, postgres, sent):
    with cluster_home.open("&options=-clog_statement%3Dall") as one, cluster_home.open() as other:
        home = Extension(one)
        home.atomically(lambda: home.put([draft("a", 1)]))
        other.write("b", 1)
        sent.clear()
        home.atomically(lambda: home.put([draft("a", 2), draft("b", 2)]))
    log = postgres.log.read_text()
    assert [[row.sealed.hex() in log for row in rows] for rows in sent] == [[False, False], [True, True]]


def test_writers_go_on_while_a_forget_destroys_its_keys(one, other, either_way):
    with either_way.open() as reader:
        assert reader.read("k", namespace="users/ann") == "tea"
        with stopped(lambda: other.forget_namespace("users"), PagedKeyring, "destroy") as forgetting:
            one.write("k", "again", **HERS)
            assert reader.read("k", namespace="users/ann") == "again"
    assert (forgetting.result().status, forgetting.result().count) == ("erased", 1)
    assert (contents(other), other.cases(), problems(other)) == ({"users/ann/k": "again"}, [], [])


def test_a_snapshot_from_before_a_new_person_is_noticed_and_gets_the_label_back(cluster_home, vault):
    secrets = Secrets(vault, cluster_home.name)
    with cluster_home.open() as memory:
        memory.write("k", 1)
        await_labels()
        snapshot = secrets.dump()
        memory.write("k2", 1, subjects=["ann"])
        [slot] = slots_of(memory, "ann")
        await_labels()
        labelled = secrets.slot(slot)
        secrets.load(snapshot)
        assert secrets.slot(slot) != labelled
        time.sleep(Client.timing.trust)
        memory.write("k", 2)
        assert secrets.slot(slot) == labelled


# A client that stalls


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(engine.turns, "STALL", 1.0)
    monkeypatch.setattr(engine.turns, "HEARTBEAT", 0.05)


@contextmanager
def paused(work):
    """Run work in a process that stops itself, and wake it after the block."""
    child = start_child(work)
    try:
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGCONT)
    assert exit_code(child) == 0


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_client_that_stalls_in_its_turn_loses_it_and_then_changes_nothing(impatient, either_way):
    def work():
        with either_way.open() as memory, Extension(memory).locked():
            stop()
            with pytest.raises(unghost.StorageError):
                memory.write("k", "late", **HERS)

    with paused(work), either_way.open() as other:
        other.write("k", "tea", **HERS)
        assert other.forget_subject("ann").status == "erased"
    with either_way.open() as other:
        assert (contents(other), problems(other)) == ({}, [])


def test_a_client_that_stalls_in_the_middle_of_its_message_is_ended(impatient, either_way):
    def work():
        def halfway(self):
            self._pipeline._pg.send_flush_request()
            self._pipeline._pg.flush()
            stop()
            real(self)

        real = engine.PostgresEngine.commit
        with either_way.open() as memory, pytest.MonkeyPatch.context() as patch:
            memory.write("k", "tea", **HERS)
            patch.setattr(engine.PostgresEngine, "commit", halfway)
            with pytest.raises(unghost.StorageError):
                memory.write("late", "tea", **HERS)

    with paused(work), either_way.open() as other:
        other.write("bob", 1)
        assert other.forget_subject("ann").count == 1
    with either_way.open() as other:
        assert (contents(other), problems(other)) == ({"bob": 1}, [])


def test_a_forget_that_stalls_is_finished_by_another_and_spares_what_was_written_since(impatient, either_way):
    def work():
        real = PagedKeyring.destroy
        with either_way.open() as memory, pytest.MonkeyPatch.context() as patch:
            memory.write("k", "tea", **HERS)
            patch.setattr(PagedKeyring, "destroy", lambda *arguments: stop() or real(*arguments))
            with pytest.raises(unghost.StorageError, match="The forget is recorded"):
                memory.forget_subject("ann")

    with paused(work), either_way.open() as other:
        other.write("k", "again", **HERS)
        assert other.forget("never").status == "absent"
    with either_way.open() as other:
        assert [each.status for each in other.receipts()] == ["erased", "absent"]
        assert (contents(other), other.cases(), problems(other)) == ({"users/ann/k": "again"}, [], [])


def test_a_client_that_is_only_slow_keeps_its_turn(impatient, one, other):
    with ThreadPoolExecutor() as pool:
        with Extension(one).locked():
            waiting = pool.submit(other.forget, "k", namespace="users/ann")
            time.sleep(2 * engine.turns.STALL)
            one.write("k", "coffee", **HERS)
        assert waiting.result(WAIT).records[0].version == 2


def test_a_lock_that_a_pooler_kept_after_its_client_is_taken_back(cluster_home, postgres):
    with cluster_home.open() as memory, postgres.connect() as left_behind:
        turn = memory._home.read(lambda storage: storage.engine.turns.turn)
        left_behind.execute("SELECT pg_advisory_lock(%s)", [turn])
        assert memory.forget("k").status == "absent"


# Round trips


@pytest.fixture
def trips(monkeypatch):
    counted = Counter()
    monkeypatch.setattr(Client, "timing", Client.timing._replace(trust=3600))
    monkeypatch.setattr(pages.Labels, "send_soon", lambda self: None)
    for name, owner, method in (("data", engine.Pipeline, "finish"), ("keys", Client, "_request")):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given, n=name, r=real: counted.update([n]) or r(*given))

    def of(call):
        counted.clear()
        call()
        return counted["data"], counted["keys"]

    return of


def test_a_write_takes_two_round_trips_and_a_read_one(trips, one):
    assert trips(lambda: one.write("k2", 1, **HERS)) == (2, 0)
    one.read("k", namespace="users/ann")
    assert trips(lambda: one.read("k2", namespace="users/ann")) == (1, 0)


def test_a_hundred_new_people_take_few_round_trips(trips, one):
    items = [{"key": "k", "value": n, "namespace": ["users", f"u{n}"], "subjects": [f"u{n}"]} for n in range(100)]
    data, keys = trips(lambda: one.write_many(items))
    assert data <= 14
    assert keys <= 25
    assert (one.forget_subject("u7").count, len(one.records()), problems(one)) == (1, 100, [])


def test_each_call_of_a_langgraph_turn_takes_one_round_trip(trips, one):
    agent = pytest.importorskip("support.graphs").Agent(one)
    counts = [trips(lambda: agent.say("Hello"))[0] for _ in range(7)]
    assert sorted(counts)[3] in (4, 5, 6)  # Writes that come before their checkpoint go with it.


def test_an_import_of_many_new_people_takes_few_round_trips(trips, one):
    lines = "".join(f'{{"key": "k", "value": 1, "namespace": ["u{n}"], "subjects": ["u{n}"]}}\n' for n in range(600))
    assert trips(lambda: one.import_file(io.BytesIO(lines.encode())))[0] <= 30
    assert (one.forget_subject("u7").count, len(one.records()), problems(one)) == (1, 600, [])
