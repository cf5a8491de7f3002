"""A guard knows a store across a failover, a restart and a move, and takes no other store for it."""

import os
import shutil
import socket
import time
import zipfile
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import pytest

import unghost
from unghost.errors import receipt_of

from support import ROOT
from support.stores.langgraph_postgres import cluster, count_left
from support.stores.redis import PERSISTENT, Server, contents, until

SECRET, HELD = "Alice lives at 12 Alder Lane", "Carol signed the lease in Tromso"
KEPT, STRANGER = "Bob keeps his bees on the roof", "Another Alice, of 7 Birch Road"
ALICE, BOB, CAROL = ("users", "alice"), ("users", "bob"), ("users", "carol")
PATIENT = {"max_wait_ms": 20_000}
BRIEF = {"max_wait_ms": 50}  # For a wait that cannot end well.


@pytest.fixture
def guarding(tmp_path):
    """Each call is a new guard on the same home, as each command is."""

    @contextmanager
    def guard(url, **options):
        with (
            closing(unghost.connect(url)) as backend,
            unghost.Guard(backend, home=tmp_path / "guard", backups=[], **options) as opened,
        ):
            yield opened

    return guard


def forget(guard, namespace, wait=PATIENT, *, purge=True):
    return receipt_of(lambda: guard.forget("home", namespace=namespace, purge=purge, **wait))


def hold(guard, namespace=CAROL):
    hold_id = guard.hold(namespace=namespace)
    assert forget(guard, namespace).status == "held"
    return hold_id


def statuses(outcomes):
    return [each.status for each in outcomes]


def reasons(receipt):
    return " ".join(signal.reason for signal in receipt.signals)


# Redis


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        yield lambda name, *more, **options: stack.enter_context(Server(tmp_path / name, *PERSISTENT, *more, **options))


def fill(server):
    server.client.mset({"users:alice:home": SECRET, "users:bob:home": KEPT, "users:carol:home": HELD})
    return server


@pytest.fixture
def old(serve):
    return fill(serve("old"))


@pytest.fixture
def new(serve, old):
    return serve("new", primary=old)


def fail_over(old, new):
    new.catch_up()
    old.stop()
    new.client.replicaof("NO", "ONE")


def rejoin(old, new):
    old.follow(new)
    until(lambda: new.client.info()["connected_slaves"])


def in_files(text, *servers):
    return any(text.encode() in contents(server.folder) for server in servers)


@pytest.mark.parametrize("restarted", [False, True])
def test_redis_awaits_the_old_primary_until_it_is_purged_as_a_replica(guarding, old, new, restarted):
    with guarding(old.url) as guard:
        guard.write("scratch", "Something to purge on both nodes")
        assert guard.forget("scratch", purge=True, **PATIENT).status == "erased"
    fail_over(old, new)
    if restarted:  # Which leaves no replication id of the old primary.
        new.follow(None)
    with guarding(new.url) as guard:
        receipt = forget(guard, ALICE, BRIEF)
        assert receipt.status == "quarantined"
        assert f"the earlier primary {old.name}" in reasons(receipt)
        assert in_files(SECRET, old)
        rejoin(old, new)
        assert statuses(guard.purge(**PATIENT)) == ["erased"]
    assert not in_files(SECRET, old, new)
    assert old.client.get("users:bob:home") == KEPT.encode()


def test_redis_keeps_its_holds_and_quarantines_and_the_old_primary_can_be_retired(guarding, cli, tmp_path, old, new):
    with guarding(old.url) as guard:
        hold_id = hold(guard)
    fail_over(old, new)
    with guarding(new.url) as guard:
        assert guard.read("home", namespace=CAROL) is None
        with pytest.raises(unghost.Quarantined):
            guard.write("home", "anything", namespace=CAROL)
        assert statuses(guard.release(hold_id, **BRIEF)) == ["quarantined"]
        assert new.client.get("users:carol:home") is None
        assert not guard.retire(new.name)
    shutil.rmtree(old.folder)
    swept = cli("sweep", "--home", str(tmp_path / "guard"), "--backend", new.url, "--no-backups", "--retire", old.name)
    assert (swept.code, "erased" in swept.out) == (0, True)
    assert not in_files(HELD, new)
    assert new.client.get("users:bob:home") == KEPT.encode()


def test_servers_whose_folders_cannot_be_seen_are_known_too(guarding, serve):
    managed = ("--rename-command", "CONFIG", "")
    old = fill(serve("old", *managed))
    new = serve("new", *managed, primary=old)
    with guarding(old.url) as guard:
        hold_id = hold(guard)
    fail_over(old, new)
    new.follow(None)
    with guarding(new.url) as guard:
        assert guard.read("home", namespace=CAROL) is None
        assert statuses(guard.release(hold_id, **BRIEF)) == ["quarantined"]
        rejoin(old, new)
        assert statuses(guard.sweep(**PATIENT)) == ["unverified"]
    assert new.client.keys("users:carol:*") == []


def test_a_key_that_is_only_on_the_old_primary_is_not_absent(guarding, old, new):
    with guarding(old.url):
        new.client.replicaof("NO", "ONE")
        old.client.set("users:dave:home", STRANGER)
    with guarding(new.url) as guard:
        assert forget(guard, ("users", "dave"), BRIEF).status == "quarantined"
    with guarding(f"{new.url}/3") as guard:  # Nor is one of a database that the home had not guarded.
        assert forget(guard, ("users", "dave"), BRIEF).status == "quarantined"


def test_a_replica_that_the_guard_never_saw_is_known_by_the_record_that_it_holds(guarding, serve, old):
    with guarding(old.url) as guard:
        hold(guard)
    new = serve("new", primary=old)
    fail_over(old, new)
    with guarding(new.url) as guard:
        assert guard.read("home", namespace=CAROL) is None
        assert forget(guard, ALICE, BRIEF).status == "quarantined"


@pytest.mark.parametrize(("value", "promoted"), [(HELD, False), ("America/Denver", True)])
def test_an_unrelated_server_with_the_same_record_keeps_it(guarding, serve, old, value, promoted):
    other = serve("other")
    for server in (old, other):
        server.client.set("users:carol:home", value)
    if promoted:
        fail_over(other, other := serve("its replica", primary=other))
    with guarding(old.url) as guard:
        hold_id = hold(guard)
    old.stop()
    with guarding(other.url) as guard:
        guard.release(hold_id, **BRIEF)
        assert guard.read("home", namespace=CAROL) == value


def test_a_server_that_cannot_be_told_from_a_stopped_one_is_not_erased_on_a_guess(guarding, serve, old):
    with guarding(old.url):
        pass
    new = serve("new", primary=old)
    fail_over(old, new)
    new.follow(None)
    with guarding(new.url) as guard:
        receipt = forget(guard, ALICE)
        assert receipt.status == "ghost"
        assert f"the possible earlier node {old.name}" in reasons(receipt)
        guard.write("home", "Dave came after the failover", namespace=("users", "dave"))
        assert forget(guard, ("users", "dave")).status == "erased"
        shutil.rmtree(old.folder)
        assert statuses(guard.sweep()) == ["unverified"]
        assert guard.retire(old.name)
        assert statuses(guard.sweep()) == ["erased"]


@pytest.fixture
def hosts(monkeypatch):
    """Host names that lead to this test's servers, on Redis's usual port."""
    table, real = {}, socket.getaddrinfo

    def resolve(host, port, *rest, **options):
        if host.endswith(".test"):
            host, port = "127.0.0.1", table[host].port if port == 6379 else port
        return real(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return table


def test_an_open_guard_whose_address_moves_to_the_promoted_replica(guarding, hosts, old, new):
    hosts["primary.test"] = old
    with guarding(f"redis://primary.test?replica={new.name}") as guard:
        hold_id = hold(guard)
        fail_over(old, new)
        hosts["primary.test"] = new
        assert forget(guard, ALICE, BRIEF).status == "quarantined"
        rejoin(old, new)
        assert statuses(guard.release(hold_id, **PATIENT)) == ["erased", "erased"]
    assert not in_files(SECRET, old, new)
    assert not in_files(HELD, old, new)


def test_another_spelling_a_restart_and_another_port_are_the_same_redis(guarding, hosts, serve, old):
    with guarding(old.url) as guard:
        hold_id = hold(guard)
    hosts["alias.test"] = old
    with guarding("redis://alias.test") as guard:
        assert guard.read("home", namespace=CAROL) is None
    one, other = unghost.connect(old.url), unghost.connect("redis://alias.test")
    with closing(one), closing(other), pytest.raises(unghost.InvalidInput, match="twice"):
        unghost.Guard([one, other], home=old.folder.with_name("guard"))
    old.stop()
    old.folder.rename(old.folder.with_name("moved"))
    moved = serve("moved")
    with guarding(moved.url) as guard:
        assert statuses(guard.release(hold_id, **PATIENT)) == ["erased"]
    assert not in_files(HELD, moved)


def test_two_servers_in_one_home_stay_apart(guarding, serve, old):
    other = fill(serve("other"))
    with guarding(old.url) as guard:
        hold_id = hold(guard)
    with guarding(other.url) as guard:
        assert guard.read("home", namespace=CAROL) == HELD
        assert forget(guard, ALICE).status == "erased"
        assert guard.release(hold_id) == []
    assert other.client.get("users:carol:home") == HELD.encode()
    assert old.client.get("users:alice:home") == SECRET.encode()


@pytest.mark.parametrize("folder", ["another", "the same, emptied", "out of sight"])
def test_a_stranger_at_the_same_address_loses_nothing_and_closes_no_case(guarding, serve, tmp_path, old, folder):
    with guarding(old.url) as guard:
        hold_id = hold(guard)
        assert forget(guard, ALICE, purge=False).status == "ghost"
    old.stop()
    if folder == "the same, emptied":
        shutil.rmtree(old.folder / "appendonlydir")
    elif folder == "out of sight":
        shutil.move(old.folder, tmp_path / "guard" / "elsewhere")
    stranger = serve("old" if folder == "the same, emptied" else "stranger", port=old.port)
    stranger.client.set("users:carol:home", STRANGER)
    with guarding(stranger.url) as guard:
        guard.release(hold_id, **BRIEF)
        with suppress(unghost.BackendError):
            guard.purge(**BRIEF)
        assert len(guard.cases()) == (1 if folder == "the same, emptied" else 2)
        assert guard.read("home", namespace=CAROL) == (STRANGER if folder == "another" else None)
    assert stranger.client.get("users:carol:home") == STRANGER.encode()


def test_an_earlier_version_on_a_promoted_replica_is_neither_served_nor_called_erased(guarding, old, new):
    with guarding(old.url) as guard:
        new.stop()
        old.client.set("users:alice:home", "Alice has moved to Ouagadougou")
        assert forget(guard, ALICE, BRIEF, purge=False).status == "quarantined"
    old.stop()
    new.follow(None)
    with guarding(new.url) as guard:
        guard.retire(old.name)
        assert statuses(guard.sweep(**BRIEF)) == ["ghost"]
        assert guard.read("home", namespace=ALICE) is None
        assert forget(guard, ALICE).status == "erased"
        assert guard.cases() == []
    assert not in_files(SECRET, new)


# The home in `release-557aa81-failover.zip` is never made again. 557aa81 guarded `redis://old.test` with its replica
# new.test:6379, both filled as here, and forgot Carol's key under a hold. After a failover it took
# `redis://new.test` for another store, and there forgot Alice's without a purge.
RELEASED_AT = 1_800_000_000


def test_a_released_home_that_knew_a_store_twice_carries_on_with_both_cases(guarding, hosts, serve, tmp_path, old):
    zipfile.ZipFile(ROOT / "tests/fixtures/release-557aa81-failover.zip").extractall(tmp_path / "guard")
    new = serve("new", primary=old)
    hosts.update({"old.test": old, "new.test": new})
    fail_over(old, new)
    new.client.delete("users:alice:home")
    since = time.time()
    with guarding("redis://new.test", clock=lambda: RELEASED_AT + 60 + time.time() - since) as guard:
        assert guard.read("home", namespace=CAROL) is None
        receipts = guard.release(guard.holds()[0].id, **BRIEF)
        assert all("the earlier primary old.test:6379" in reasons(receipt) for receipt in receipts)
        assert new.client.get("users:carol:home") is None
        assert guard.retire("old.test:6379")
        assert {(each.reference, each.status) for each in guard.purge()} == {("DSR-1", "erased"), ("DSR-2", "erased")}
    assert not in_files(SECRET, new)
    assert not in_files(HELD, new)
    assert new.client.get("users:bob:home") == KEPT.encode()


# A store in a file


@pytest.fixture
def database(tmp_path):
    return sqlite_store(tmp_path / "app" / "app.db")


def sqlite_store(path, carol=HELD):
    path.parent.mkdir(exist_ok=True)
    with pytest.importorskip("langgraph.store.sqlite").SqliteStore.from_conn_string(str(path)) as client:
        client.setup()
        for namespace, text in ((ALICE, SECRET), (BOB, KEPT), (CAROL, carol)):
            client.put(namespace, "home", {"text": text})
    return path


def url_of(path):
    return f"langgraph+sqlite://{path}"


def copy_and_delete(source, target):
    shutil.copy(source, target)
    source.unlink()


@pytest.mark.parametrize("reach", [os.rename, os.link, os.symlink])
def test_a_file_that_is_moved_or_linked_keeps_its_cases(guarding, tmp_path, database, reach):
    with guarding(url_of(database)) as guard:
        hold_id = hold(guard)
    reach(database, other := tmp_path / "other.db")
    with guarding(url_of(other)) as guard:
        assert guard.read("home", namespace=CAROL) is None
        assert statuses(guard.release(hold_id)) == ["erased"]
    assert [text.encode() in other.read_bytes() for text in (HELD, KEPT)] == [False, True]


def test_a_file_that_came_from_another_disk_keeps_its_cases_and_the_old_one_is_awaited(guarding, tmp_path, database):
    with guarding(url_of(database)) as guard:
        hold_id = hold(guard)
    copy_and_delete(database, other := tmp_path / "other.db")
    with guarding(url_of(other)) as guard:
        assert guard.read("home", namespace=CAROL) is None
        [receipt] = guard.release(hold_id, **BRIEF)
        assert receipt.status == "quarantined"
        assert "app.db" not in reasons(receipt)
        assert guard.retire(database)
        assert statuses(guard.sweep()) == ["erased"]


def test_a_copy_and_a_newcomer_at_the_old_path_are_other_stores(guarding, tmp_path, database):
    with guarding(url_of(database)) as guard:
        hold_id = hold(guard)
    shutil.copy(database, copy := tmp_path / "copy.db")
    with guarding(url_of(copy)) as guard:
        assert guard.read("home", namespace=CAROL) == {"text": HELD}
    database.rename(aside := database.with_name("aside.db"))
    with guarding(url_of(sqlite_store(database, STRANGER))) as guard:
        assert guard.release(hold_id) == []
        assert guard.read("home", namespace=CAROL) == {"text": STRANGER}
    with guarding(url_of(aside)) as guard:
        assert statuses(guard.sweep()) == ["ghost"]  # The newcomer has her name, and may be the same store.
        assert guard.retire(database)
        assert statuses(guard.sweep()) == ["erased"]
    assert STRANGER.encode() in database.read_bytes()


# PostgreSQL


@pytest.fixture
def made(tmp_path):
    with cluster(tmp_path, wal_log_hints="on") as started:
        started.drop_templates("template0", "template1")
        with started.primary.store() as client:
            for namespace, text in ((ALICE, SECRET), (BOB, KEPT), (CAROL, HELD)):
                client.put(namespace, "home", {"text": text})
        yield started


def text_in(server, namespace):
    rows = server.sql("SELECT value->>'text' FROM store WHERE prefix = %s", ".".join(namespace))
    return rows[0][0] if rows else None


def test_postgres_keeps_its_holds_and_awaits_the_old_primary_until_it_is_purged_as_a_standby(guarding, made):
    old, new = made.primary, made.add_standby()
    left = partial(count_left, [old, new], [(SECRET, None), (HELD, None)])
    with guarding(f"{old.url}?replica={new.address}") as guard:
        hold_id = hold(guard)
    old.stop()
    new.sql("SELECT pg_promote()")
    with guarding(f"{new.url}?replica={old.address}&replica={new.address}") as guard:
        assert guard.read("home", namespace=CAROL) is None
        assert statuses(guard.release(hold_id, **BRIEF)) == ["quarantined"]
        assert text_in(new, CAROL) is None
        receipt = forget(guard, ALICE, BRIEF, purge=False)
        assert f"the earlier primary localhost:{old.port}" in reasons(receipt)
        assert "on slot" not in reasons(receipt)
        made.rewind(old, new)
        assert left() == 2
        old.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
        assert statuses(guard.purge(**PATIENT)) == ["erased", "erased"]
    assert left() == 0
    assert text_in(old, BOB) == KEPT


def test_a_clone_is_another_store_while_the_primary_serves_and_the_same_one_afterwards(guarding, made):
    primary, beside, after = made.primary, made.clone("beside"), made.clone("after")
    with guarding(primary.url) as guard:
        hold_id = hold(guard)
    with guarding(beside.url) as guard:
        assert guard.read("home", namespace=CAROL) == {"text": HELD}
        beside.sql("DELETE FROM store WHERE prefix = 'users.alice'")
        assert guard.release(hold_id) == []
    assert text_in(beside, CAROL) == HELD
    beside.stop()
    primary.stop()
    after.sql("UPDATE store SET value = jsonb_build_object('text', %s::text) WHERE prefix = 'users.carol'", STRANGER)
    with guarding(after.url) as guard:
        assert guard.retire(primary.address)
        [receipt] = guard.sweep(**BRIEF)
        assert receipt.status == "ghost"
        assert f"the possible earlier node localhost:{beside.port}" in reasons(forget(guard, BOB, purge=False))
    assert text_in(after, CAROL) == STRANGER
