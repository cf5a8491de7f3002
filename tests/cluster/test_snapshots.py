"""A destroyed key is still in the key server's snapshots, until they have aged out."""

import pytest

import unghost

from support import DAY, codes, copy_of, posix_only, put_back
from support.faults import failing
from support.journal_store import Journaled
from support.sides.vault import Secrets

pytestmark = posix_only


def opened(urls, snapshots="snapshots=none", **options):
    return unghost.open(urls.home, keys=urls.keys.replace("snapshots=none", snapshots), **options)


@pytest.fixture
def weekly(cluster_home, tmp_path, clock):
    """Its data is in a folder, and its keys' snapshots are kept for a week."""
    with opened(cluster_home._replace(home=tmp_path / "home"), "snapshots=7d", clock=clock) as memory:
        memory.write("k", "secret")
        yield memory


def takes_a_week(memory, clock):
    clock.advance(7 * DAY - 1)
    memory.sweep()
    waiting = [codes(case) for case in memory.cases()]
    clock.advance(1)
    return (waiting, [each.status for each in memory.sweep().receipts]) == ([["backup-retained"]], ["erased"])


def test_a_forget_that_destroyed_nothing_waits_for_no_snapshot(weekly):
    assert weekly.forget("another").status == "absent"


def test_the_week_begins_at_the_release_of_a_hold(weekly, clock):
    hold = weekly.hold(key="k")
    assert codes(weekly.forget("k")) == ["legal-hold"]
    clock.advance(30 * DAY)
    assert [receipt.status for receipt in weekly.release(hold)] == ["ghost"]
    assert takes_a_week(weekly, clock)


def test_it_begins_again_when_a_snapshot_brings_the_key_back(weekly, clock, vault, cluster_home):
    weekly.doctor()
    secrets = Secrets(vault, cluster_home.name)
    snapshot = secrets.dump()
    weekly.forget("k")
    clock.advance(6 * DAY)
    secrets.load(snapshot)
    weekly.doctor()
    assert takes_a_week(weekly, clock)


@pytest.mark.parametrize(("days", "after"), [(1, ["backup-retained"]), (7, [])])
def test_a_restore_of_the_data_neither_ends_the_wait_nor_begins_it_again(weekly, clock, tmp_path, days, after):
    weekly.forget("k")
    backup = copy_of(tmp_path / "home/data")
    weekly.forget("moves the ledger")
    put_back(backup, tmp_path / "home/data")
    clock.advance(days * DAY)
    assert [codes(receipt) for receipt in weekly.sweep().receipts] == [[*after, "restore-pending"]]
    assert [codes(receipt) for receipt in weekly.finish_restore()] == [after]


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("snapshots=7d", "declared to be kept for 7 days"),
        ("snapshots=none", "declared as none"),
        ("timeout=9s", "not declared"),
    ],
)
def test_a_receipt_repeats_the_declaration_and_admits_what_the_server_keeps(cluster_home, option, said):
    with opened(cluster_home, option) as memory:
        statement = memory.forget("k")._statement
    assert {check.copy: check.result for check in statement.checked}["snapshots of the key server"] == said
    assert any("key server" in each for each in statement.not_covered)


def test_declared_snapshots_keep_a_case_open_until_they_have_aged_out(cluster_home, clock):
    with opened(cluster_home, "snapshots=7d", clock=clock) as memory:
        memory.write("k", "secret")
        first = memory.forget("k")
        assert (first.status, codes(first), memory.read("k")) == ("ghost", ["backup-retained"], None)
        clock.advance(7 * DAY - 1)
        assert (memory.sweep().receipts, len(memory.cases())) == ((), 1)
        clock.advance(2)
        assert [(each.status, each.supersedes) for each in memory.sweep().receipts] == [("erased", first.id)]
        assert memory.cases() == []


def test_undeclared_snapshots_keep_it_open_until_they_are_declared(cluster_home):
    with opened(cluster_home, "timeout=9s") as memory:
        memory.write("k", "secret")
        assert (codes(memory.forget("k")), memory.sweep().receipts) == (["backups-unknown"], ())
    with opened(cluster_home) as memory:
        assert [receipt.status for receipt in memory.sweep().receipts] == ["erased"]


@pytest.mark.parametrize(("option", "code"), [("snapshots=7d", "backup-retained"), ("timeout=9s", "backups-unknown")])
def test_a_guards_witness_is_in_the_snapshots_too(cluster_home, tmp_path, clock, option, code):
    store, keys = Journaled(tmp_path / "store"), cluster_home.keys.replace("snapshots=none", option)
    store.write("k", "12 Alder Lane, Denver")
    with unghost.Guard(store, home=cluster_home.home, keys=keys, backups=[], clock=clock) as guard:
        assert codes(guard.forget("k", purge=True)) == [code]
        clock.advance(7 * DAY - 1)
        guard.sweep()
        assert len(guard.cases()) == 1
        clock.advance(2)
        guard.sweep()
        assert len(guard.cases()) == (code == "backups-unknown")


def test_an_idle_sweep_takes_no_round_trip_for_a_case_that_only_waits(cluster_home, clock, monkeypatch):
    from unghost.store.engines.postgres.pipeline import Pipeline

    trips, real, counts = [], Pipeline.finish, []
    monkeypatch.setattr(Pipeline, "finish", lambda *given: trips.append(1) or real(*given))
    with opened(cluster_home, "snapshots=7d", clock=clock) as memory:
        for keys in ("ab", "cdefghij"):
            for key in keys:
                memory.write(key, "secret")
                memory.forget(key)
            memory.sweep()
            trips.clear()
            counts.append((len(memory.sweep().cases), len(trips)))
    assert counts == [(2, counts[0][1]), (10, counts[0][1])]


# The declaration is the home's


def test_a_careless_client_closes_no_case_and_completes_no_forget(cluster_home, clock):
    with opened(cluster_home, clock=clock) as careless:
        careless.write_many([("a", 1), ("b", 2)])
        opened(cluster_home, "snapshots=7d").close()
        assert [codes(careless.forget(key)) for key in "ab"] == [["backup-retained"]] * 2
        assert careless.sweep().receipts == ()
        assert next(each for each in careless.doctor() if each.check == "key snapshots").advice


@pytest.mark.parametrize("side", ["data", "keys"])
def test_it_outlives_the_rollback_of_either_side(cluster_home, tmp_path, vault, side):
    urls, secrets = cluster_home._replace(home=tmp_path / "home"), Secrets(vault, cluster_home.name)
    with opened(urls) as memory:
        memory.write("k", "secret")
    data, keys = copy_of(urls.home / "data"), secrets.dump()
    with opened(urls, "snapshots=7d") as memory:
        memory.sweep()
    put_back(data, urls.home / "data") if side == "data" else secrets.load(keys)
    with opened(urls) as memory:
        assert "backup-retained" in codes(memory.forget("k"))


def test_a_home_from_before_has_it_in_its_open_cases(cluster_home, vault, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("unghost.store.snapshots.settle", lambda storage: None)
        with opened(cluster_home, "snapshots=7d") as memory:
            memory.write("k", "secret")
            memory.forget("k")
    Secrets(vault, cluster_home.name).change("head", snapshots=None)
    with opened(cluster_home) as careless:
        assert (careless.sweep().receipts, len(careless.cases())) == ((), 1)


def test_only_the_owners_command_shortens_it(cluster_home, cli, tmp_path):
    short, long = (("--keys", cluster_home.keys.replace("none", kept)) for kept in ("none", "7d"))
    cli("write", "k", "secret", *long)
    assert cli("forget", "k", "--json", *short).json["status"] == "ghost"
    assert cli("keys", "snapshots", "--json", *short).json == {"seconds": 7 * DAY}
    assert "URL still says" in cli("keys", "snapshots", "none", *long).err
    assert "needs a number" in cli("keys", "snapshots", "soon", *short).err
    assert "declared as none" in cli("keys", "snapshots", "none", *short).out
    assert cli("sweep", *short).code == 0
    cli("report", "report.html", *short)
    assert "the owner shortened" in (tmp_path / "report.html").read_text()


def test_it_holds_for_a_forget_that_recovery_finishes(cluster_home, tmp_path, vault):
    urls, secrets = cluster_home._replace(home=tmp_path / "home"), Secrets(vault, cluster_home.name)
    with opened(urls) as memory:
        memory.write("k", "secret")
    snapshot = secrets.dump()
    with opened(urls, "snapshots=7d") as memory:
        memory.sweep()
        with failing("write"):
            assert not memory.forget("k").complete
    secrets.load(snapshot)
    with opened(urls) as careless:
        assert codes(careless.receipts()[-1]) == ["backup-retained"]
