"""A real process is killed before and after every write, sync and commit of an operation."""

import itertools

import pytest

import unghost

from support import DAY, Clock, contents, copy_of, posix_only, problems, put_back
from support.crashes import each_crash
from support.faults import watched
from support.reader import recoverable
from support.sides import needs_folder, needs_server

pytestmark = posix_only

BEFORE = {"alice/k": "secret", "bob/k": "bystander"}
WITHOUT_ALICE = {"bob/k": "bystander"}


@pytest.fixture
def template(home):
    with unghost.open(home, clock=Clock()) as memory:
        memory.write("k", "secret", namespace="alice", subjects=["alice"], ttl="1d")
        memory.write("k", "bystander", namespace="bob", subjects=["bob"])
    return home


@pytest.mark.parametrize(
    ("items", "after"),
    [
        ([("new", 1)], {"new": 1}),
        ([{"key": "k", "value": 2, "namespace": "bob"}], {"bob/k": 2}),
        (
            [{"key": key, "value": 3, "namespace": "c/d", "subjects": ["carol"]} for key in "xy"],
            {"c/d/x": 3, "c/d/y": 3},
        ),
    ],
    ids=["insert", "update", "new scopes"],
)
def test_a_write_is_whole_or_not_there(template, items, after):
    for home, died in each_crash(template, lambda home: unghost.open(home, clock=Clock()).write_many(items)):
        with unghost.open(home, clock=Clock()) as memory:
            assert contents(memory) in ([BEFORE, BEFORE | after] if died else [BEFORE | after])
            memory.write_many(items)
            assert (contents(memory), problems(memory)) == (BEFORE | after, [])
            assert memory.forget("new").count == ("new" in after)


@pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget("k", namespace="alice"),
        lambda memory: memory.forget_namespace("alice"),
        lambda memory: memory.forget_subject("alice", block=True),
    ],
    ids=["key", "namespace", "subject"],
)
def test_a_forget_is_finished_by_the_next_open_or_never_began(template, forget):
    outcomes = set()
    for home, died in each_crash(template, lambda home: forget(unghost.open(home, clock=Clock()))):
        with unghost.open(home, clock=Clock()) as memory:
            left = recoverable(template / "data", home / "keys")
            statuses = [receipt.status for receipt in memory.receipts()]
            if statuses or not died:
                assert (statuses, contents(memory), left) == (["erased"], WITHOUT_ALICE, ["bystander"])
            else:
                assert (contents(memory), left) == (BEFORE, ["bystander", "secret"])
            outcomes.add((died, bool(statuses), forget(memory).status))
            assert (contents(memory), problems(memory)) == (WITHOUT_ALICE, [])
    # Asking again says `erased`, unless the receipt was already stored.
    assert outcomes == {
        (True, False, "erased"),
        (True, True, "erased"),
        (True, True, "absent"),
        (False, True, "absent"),
    }


def test_a_forget_cut_short_and_then_a_restore(template):
    for home, _ in each_crash(template, lambda home: unghost.open(home, clock=Clock()).forget_subject("alice")):
        put_back(template / "data", home / "data")
        with unghost.open(home, clock=Clock()) as memory:
            assert contents(memory) in (BEFORE, WITHOUT_ALICE)
            memory.finish_restore()
            assert memory.forget_subject("alice").complete
            memory.write("k", "new", namespace="alice", subjects=["alice"])
            assert contents(memory) == BEFORE | {"alice/k": "new"}
        assert recoverable(template / "data", home / "keys") == ["bystander"]


def test_a_sweep(template):
    later = Clock(Clock()() + DAY)
    for home, _ in each_crash(template, lambda home: unghost.open(home, clock=later).sweep()):
        with unghost.open(home, clock=later) as memory:
            memory.sweep()
            assert [(receipt.status, receipt.count) for receipt in memory.receipts()] == [("erased", 1)]
        assert recoverable(template / "data", home / "keys") == ["bystander"]


@pytest.mark.parametrize(("side", "expected"), [("data", ["restore"]), ("keys", [])])
def test_recovery_from_a_rollback_can_itself_be_killed(template, side, expected):
    data, old = copy_of(template / "data"), copy_of(template / side)
    with unghost.open(template) as memory:
        memory.forget_subject("alice")
    put_back(old, template / side)
    for home, _ in each_crash(template, unghost.open):
        with unghost.open(home, clock=Clock()) as memory:
            assert recoverable(data, home / "keys") == ["bystander"]
            assert (contents(memory), problems(memory)) == (WITHOUT_ALICE, expected)


def test_making_a_home(home):
    for made, _ in each_crash(home, unghost.open):
        with unghost.open(made) as memory:
            memory.write("k", 1)
            assert (memory.forget("k").status, problems(memory)) == ("erased", [])


@needs_folder("keys", "the order of fsyncs")
@needs_folder("data", "the order of fsyncs")
def test_what_is_synced_and_in_which_order(memory):
    """A kill leaves the page cache, so it cannot show that a sync is missing. This does."""

    def durable_steps(call, *arguments, **options):
        steps = []
        with watched(steps.append):
            call(*arguments, **options)
        return [step for step, _ in itertools.groupby(steps)]

    lease = ["write", "sync", "write", "sync"]
    assert durable_steps(memory.write, "a", 1) == [*lease, "write", "commit"]
    assert durable_steps(memory.write, "b", 1) == ["write", "commit"]
    assert durable_steps(memory.write, "b", 2) == ["commit"]
    assert durable_steps(memory.write, "c", 1, subjects=["new"]) == ["write", "sync", "commit"]
    assert durable_steps(memory.forget, "b") == ["commit", "write", "sync", "commit"]
    assert memory._home.read(lambda sides: sides.engine.one("PRAGMA synchronous")) == (2,)  # FULL


@needs_server("keys", "the order of Vault's writes")
def test_a_receipt_is_stored_only_after_the_older_versions_are_destroyed(memory):
    memory.write("k", 1)
    steps = []
    with watched(steps.append):
        memory.forget("k")
    assert steps == ["commit", "write", "sync", "write", "commit"]  # The intent, the page, its past, the head.
