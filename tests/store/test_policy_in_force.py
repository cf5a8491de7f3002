"""The policy at work in a store: default expiry, renewal, promotion, maximum age, and a file that changes."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

import unghost
from unghost.extension import Extension
from unghost.store import read as reading
from unghost.store import renewal, reserved
from unghost.store.retention import sweep as expiry_module

from support import DAY, all_bytes, contents, copy_of, everything_in, problems, set_policy, sql
from support.faults import failing, watched
from support.reader import recoverable
from support.sides import needs_folder, on_server

SLIDING = 'ttl = "100d"\nrenew_on_read = true\n'


@pytest.fixture
def rule(home, memory):
    """Change the policy under the open memory."""
    return lambda text: set_policy(home, text)


@pytest.fixture
def days_left(memory, clock):
    """From a listing, which is not a read."""

    def left(key="k"):
        [expiry] = [record.expires_at for record in memory.records() if record.key == key]
        return None if expiry is None else (expiry - clock()) / DAY

    return left


@contextmanager
def foreign_writer(home):
    """Another program is in the middle of a change to the records."""
    if on_server("data"):
        sql(home, "BEGIN; LOCK records IN SHARE MODE")
        try:
            yield
        finally:
            sql(home, "ROLLBACK")
    else:
        with closing(sqlite3.connect(home / "data/memory.db")) as foreign:
            foreign.execute("BEGIN IMMEDIATE")
            yield


def found(memory):
    return sorted(record.key for record in memory.search("tea"))


def test_the_default_ttl_is_for_new_records_that_bring_none(memory, rule, clock, days_left):
    memory.write("earlier", 1)
    rule('ttl = "10d"\n[namespaces.facts]\nttl = false')
    memory.write("k", 1)
    memory.write("own", 1, ttl="20d")
    memory.write("fact", 1, namespace="facts/x")
    clock.advance(DAY)
    memory.write_many([("earlier", 2), ("k", 2)])
    assert [days_left(key) for key in ("earlier", "k", "own", "fact")] == [None, 9, 19, None]


def test_a_read_renews_without_a_new_version_and_a_search_does_not(memory, rule, clock, days_left):
    rule(SLIDING)
    ref = memory.write("k", "tea")
    clock.advance(60 * DAY)
    assert (found(memory), days_left()) == (["k"], 40)
    record = memory.get("k")
    assert (record.ref, record.updated_at, record.expires_at) == (ref, record.created_at, clock() + 100 * DAY)
    clock.advance(99 * DAY)
    assert (memory.sweep().expired, found(memory)) == (0, ["k"])
    clock.advance(DAY)
    assert (memory.read("k"), memory.sweep().expired) == (None, 1)


def test_a_read_never_shortens(memory, rule, days_left):
    memory.write("durable", 1)
    rule(SLIDING + "promote_after_reads = 5")
    memory.write("k", 1, ttl="200d")
    assert (memory.read("k"), memory.read("durable"), days_left(), days_left("durable")) == (1, 1, 200, None)


def test_a_hot_record_is_written_once_in_a_hundredth_of_its_ttl(memory, rule, clock):
    rule(SLIDING)
    memory.write("k", 1)
    steps = []
    with watched(steps.append):
        for _ in range(72):
            clock.advance(3600)
            assert memory.read("k") == 1
    assert steps == ["commit"] * 3


@pytest.mark.parametrize("meanwhile", ["expires", "is forgotten", "is written", "is replaced"])
def test_a_late_renewal_revives_and_overwrites_nothing(memory, rule, clock, meanwhile):
    rule(SLIDING)
    memory.write("k", "old")
    clock.advance(99 * DAY)
    read = memory._home.read(lambda sides: reading.find(sides, "k", ()))
    if meanwhile in ("is forgotten", "is replaced"):
        memory.forget("k")
    if meanwhile in ("is written", "is replaced"):
        memory.write("k", "new", ttl="1d")
    clock.advance(DAY if meanwhile == "expires" else 0)
    before = memory.records()
    assert renewal.note_read(memory._home, read).payload.value == b'"old"'
    assert memory.records() == before


def test_a_read_succeeds_when_its_renewal_cannot_be_written(home, memory, rule, clock, days_left):
    rule(SLIDING)
    memory.write("k", 1)
    clock.advance(50 * DAY)
    with failing("commit"):
        assert (memory.read("k"), days_left()) == (1, 50)
    with unghost.open(home, clock=clock) as other, Extension(other).locked():
        assert (memory.read("k"), days_left()) == (1, 50)
    with foreign_writer(home):
        assert (memory.read("k"), days_left()) == (1, 50)
    assert (memory.read("k"), days_left()) == (1, 100)


def test_reads_from_any_process_promote(home, memory, rule, clock, days_left):
    rule('ttl = "10d"\npromote_after_reads = 3')
    ref = memory.write("k", 1)
    memory.read("k")
    with unghost.open(home, clock=clock) as other:
        other.read("k")
    assert days_left() == 10
    assert (memory.get("k").ref, days_left()) == (ref, None)
    memory.renew("k", "5d")
    assert (memory.read("k"), days_left()) == (1, 5)


EXTENSIONS = {
    "write": lambda memory: memory.write("k", "tea", ttl="9y"),
    "renew": lambda memory: memory.renew("k", "9y"),
    "promote": lambda memory: memory.renew("k", None),
    "read": lambda memory: memory.read("k"),
    "reads": lambda memory: [memory.read("k") for _ in range(3)],
}


@pytest.mark.parametrize("extend", EXTENSIONS.values(), ids=EXTENSIONS)
def test_nothing_extends_the_maximum_age(memory, rule, clock, days_left, extend):
    rule(SLIDING + 'max_age = "120d"\npromote_after_reads = 3')
    memory.write("k", "tea")
    clock.advance(90 * DAY)
    extend(memory)
    assert days_left() == 30
    clock.advance(30 * DAY)
    assert (memory.read("k"), found(memory), memory.sweep().expired) == (None, [], 1)


def test_a_new_maximum_age_hides_at_once_and_a_sweep_erases(home, memory, rule, clock, days_left):
    memory.write("old", "old tea", namespace="chat")
    memory.write("bystander", "tea")
    clock.advance(20 * DAY)
    memory.write("young", "young tea", namespace="chat")
    assert found(memory) == ["bystander", "old", "young"]
    rule('[namespaces.chat]\nmax_age = "10d"')
    assert (memory.read("old", namespace="chat"), memory.renew("old", None, namespace="chat")) == (None, False)
    assert (found(memory), len(memory.records())) == (["bystander", "young"], 2)
    backup = copy_of(home / "data")
    assert [(receipt.status, receipt.count) for receipt in memory.sweep().receipts] == [("erased", 1)]
    assert sorted(map(str, recoverable(backup, home / "keys"))) == ["tea", "young tea"]
    assert (days_left("young"), problems(memory)) == (10, [])
    assert all_bytes(home / "data").count(b"chat") == on_server("data")  # A database has the policy itself.


def test_counting_shadows_leaves_a_new_maximum_age_free_to_be_taken_back(memory, rule, clock):
    memory.write("k", "tea")
    clock.advance(DAY)
    rule('max_age = "30m"')
    with memory._home.exclusive() as sides:
        shadows = expiry_module.shadows(sides)
    assert (shadows.count, shadows.oldest, found(memory)) == (1, clock() - DAY + 1800, [])
    rule('max_age = "30d"')
    assert (found(memory), memory.sweep().expired) == (["k"], 0)


def test_a_record_that_was_too_old_when_replaced_is_swept_whatever_the_policy_then(home, memory, rule, clock):
    memory.write("k", "old")
    clock.advance(2 * DAY)
    rule('max_age = "1d"')
    memory.write("k", "new")
    rule("")
    assert (memory.sweep().expired, contents(memory)) == (1, {"k": "new"})


def test_a_sweep_opens_what_has_expired_and_all_only_once_for_each_maximum_age(home, memory, rule, clock, monkeypatch):
    memory.write_many([(str(n), n) for n in range(300)])
    opened, unseal = set(), reading.unseal

    def counting(row, keys):
        payload = unseal(row, keys)
        opened.update([row.slot] if payload.namespace[:1] != ("",) else [])
        return payload

    def cost(store=memory):
        opened.clear()
        store.sweep()
        return len(opened)

    monkeypatch.setattr(reading, "unseal", counting)
    assert cost() == 0
    rule('max_age = "1y"')
    assert [cost(), cost()] == [300, 0]
    memory.write_many([(f"brief{n}", n) for n in range(7)], ttl="1d")
    clock.advance(DAY)
    rule('max_age = "365d"\nowner = "someone"\n[namespaces.a]\nttl = "1d"')
    with unghost.open(home, clock=clock) as other:
        assert [cost(other), cost()] == [7, 0]
    rule('max_age = "200d"')
    assert [cost(), cost()] == [300, 0]


def test_a_record_written_while_the_maximum_age_was_away_is_still_swept(memory, rule, clock):
    rule('max_age = "1d"')
    memory.sweep()
    rule("")
    memory.write("k", 1)
    rule('max_age = "1d"')
    clock.advance(DAY)
    assert memory.sweep().expired == 1


def test_a_damaged_record_gets_its_maximum_age_once_it_is_repaired(home, memory, rule, clock):
    memory.write_many([("a", 1), ("b", 2)])
    [(slot,)] = sql(home, "SELECT min(slot) FROM records")
    sql(home, "UPDATE records SET version = 9 WHERE slot = ?", slot)
    clock.advance(DAY)
    rule('max_age = "1d"')
    assert memory.sweep().expired == 1
    sql(home, "UPDATE records SET version = 1 WHERE slot = ?", slot)
    assert memory.sweep().expired == 1


def test_reserved_records_outlive_every_setting(memory, rule, clock):
    rule('ttl = "1d"\nmax_age = "1d"\n[namespaces."*"]\nmax_age = "1h"')
    with memory._home.exclusive() as sides, sides.transaction() as claims:
        reserved.put(sides, claims, {(("test",), "k"): b"1"})
    clock.advance(9 * DAY)
    assert memory.sweep().expired == 0
    assert memory._home.read(lambda sides: reserved.get(sides, ("test",), "k")) == b"1"


A_FILE = needs_folder("data", "reading unghost.toml")
BROKEN = {
    "misspelt": b'max_age = "1s"\n[namespaces.alice]\nmax_aeg = false',
    "cut short": b'max_age = "1s"\n[namespaces."alice',
    "twice": b'max_age = "1s"\n[namespaces.alice]\n[namespaces.alice]',
    "not unicode": pytest.param(b'max_age = "1s"\n[namespaces."alice\xe9"]', marks=A_FILE),
    "huge": pytest.param(b'max_age = "1s"\n#' + b"alice" * 300_000, marks=A_FILE),
}


@pytest.mark.parametrize("text", BROKEN.values(), ids=BROKEN)
def test_a_broken_policy_stops_the_sweep_and_nothing_else(home, memory, rule, clock, caplog, days_left, text):
    rule('ttl = "9d"')
    memory.write("due", 1, ttl="1d")
    memory.write_many([("k", 1), ("other", 1)])
    rule(text)
    clock.advance(DAY)
    memory.write("new", 1)
    assert (memory.read("k"), days_left("new"), memory.forget("other").status) == (1, 9, "erased")
    with pytest.raises(unghost.InvalidInput, match=r"unghost\.toml|policy in the database") as raised:
        memory.sweep()
    assert len(caplog.records) == 1
    assert "alice" not in everything_in(raised.value) + caplog.text
    rule("") if on_server("data") else (home / "unghost.toml").unlink()
    assert (memory.sweep().expired, contents(memory)) == (1, {"k": 1, "new": 1})


@A_FILE
def test_a_file_that_is_half_saved_is_not_acted_on(memory, rule, clock, monkeypatch):
    memory.write("k", 1, namespace="keep")
    clock.advance(DAY)
    rest = ['max_age = "1h"\n[namespaces.keep]\nmax_age = false']
    monkeypatch.setattr("unghost.store.policy_source._QUIET", 3600)
    monkeypatch.setattr("time.sleep", lambda seconds: rest and rule(rest.pop()))
    rule('max_age = "1h"\n')
    assert (memory.sweep().expired, contents(memory)) == (0, {"keep/k": 1})


def test_the_command_checks_a_policy_and_puts_it_in_force(cli, memory, days_left):
    assert cli("policy", "-", stdin='\ufeffttl = "3d"\r\n'.encode()).code == 0
    refused = cli("policy", "-", stdin=b'tll = "9d"')
    memory.write("k", 1)
    assert (refused.code, "'ttl'" in refused.err, days_left()) == (2, True, 3)
    assert cli("policy", "--json").json == {"policy": 'ttl = "3d"\r\n'}


def test_the_command_mends_a_policy_that_keeps_the_home_shut(cli, rule):
    rule("ttl = ")
    assert [cli("list").code, cli("policy", "-", stdin=b"").code, cli("list").code] == [2, 0, 0]
