"""Exactly which keys a hold keeps, where several forgets, holds or copies of the data meet."""

import pytest

import unghost
from unghost.store.backups import backup, restore

from support import codes, copy_of, problems, put_back, sql
from support.faults import dropping_overwrites
from support.reader import recoverable
from support.sides import needs_folder

IN_A_FILE = needs_folder("keys", "a write that is dropped")


def left(home, data=None):
    return recoverable(data or home / "data", home / "keys", try_every_key=False)


def restored(memory, home, *lost):
    """Undoes these steps in the data, and returns the copy that has them."""
    older = copy_of(home / "data")
    for step in lost:
        step()
    memory.forget("moves the ledger")
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    return newer


def test_a_forget_that_carries_on_a_search_leaves_that_searchs_held_record(memory, home):
    memory.write_many([("free", "Odile"), ("kept", "Odile too")])
    memory.hold(key="kept")
    restored(memory, home)
    memory.forget_mentions("Odile", everywhere=True, redact=False)
    assert "legal-hold" in codes(memory.forget("free"))
    assert left(home) == ["Odile too"]


@IN_A_FILE
def test_a_held_key_stays_when_it_is_settled_together_with_a_case_that_has_none(memory, home):
    memory.write_many([("free", "lingers"), ("kept", "held")])
    memory.hold(key="kept")
    with dropping_overwrites(slot=0):
        assert [memory.forget(key).status for key in ("free", "kept")] == ["ghost", "held"]
    assert ([case.status for case in memory.cases()], left(home)) == (["held"], ["held"])


def test_a_hold_on_a_subject_with_nothing_left_keeps_nothing(memory):
    memory.write("k", 1, subjects=["alice"]), memory.forget("k")
    memory.hold(subject="alice")
    assert memory.forget_subject("alice").status == "absent"


@pytest.mark.parametrize(("held", "status", "kept"), [("k", "held", ["newer"]), ("another", "erased", [])])
def test_what_only_a_newer_copy_has_is_kept_by_its_own_name_alone(memory, home, held, status, kept):
    memory.hold(key=held)
    newer = restored(memory, home, lambda: memory.write("k", "newer"))
    memory.finish_restore()
    assert (memory.forget("k").status, left(home, newer)) == (status, kept)


def test_a_name_that_waits_is_held_although_no_hold_names_it(memory, home):
    hold = memory.hold(subject="alice")
    newer = restored(memory, home, lambda: memory.write("k", "newer", subjects=["alice"]), lambda: memory.forget("k"))
    memory.finish_restore()
    assert (memory.forget("k").status, left(home, newer)) == ("held", ["newer"])
    memory.release(hold)
    assert (memory.cases(), left(home, newer)) == ([], [])


@pytest.mark.parametrize("written_before", [False, True])
def test_a_subject_that_was_held_in_the_lost_part_waits_for_its_release(memory, home, written_before):
    def write():
        memory.write("k", "hers", subjects=["alice"])

    hold = memory.hold(subject="alice")
    write() if written_before else None
    newer = restored(memory, home, write, lambda: memory.forget_subject("alice"))
    memory.finish_restore()
    assert [case.status for case in memory.cases()] == ["held"]
    assert (memory.forget_subject("alice").status, "hers" in left(home, newer)) == ("held", True)
    assert {receipt.status for receipt in memory.release(hold)} == {"erased"}
    assert (left(home, newer), sql(home, "SELECT * FROM waiting"), problems(memory)) == ([], [], [])


@pytest.mark.parametrize(("joined", "waits"), [(False, []), (True, ["held"])])
def test_a_record_waits_for_every_hold_only_if_the_data_may_lack_one_of_its_subjects(memory, home, joined, waits):
    memory.write("k", "first", subjects=["alice"])
    memory.write("k", "second", subjects=["bob"])
    own = memory.hold(subject="alice")
    memory.hold(subject="carol")
    subjects = ["dave"] if joined else []
    restored(memory, home, lambda: memory.write("k", "third", subjects=subjects), lambda: memory.forget("k"))
    memory.finish_restore()
    memory.release(own)
    assert [case.status for case in memory.cases()] == waits


@IN_A_FILE
def test_a_forget_between_a_lost_release_and_the_end_of_the_restore_finds_what_waits(memory, home):
    memory.write("k", "hers", namespace="users")
    hold = memory.hold(namespace="users")
    memory.forget_namespace("users")
    older = copy_of(home / "data")
    with dropping_overwrites(slot=0), dropping_overwrites(slot=1):
        memory.release(hold)
    put_back(older, home / "data")
    assert memory.forget("k", namespace="users").status != "absent"
    memory.finish_restore()
    assert (memory.cases(), left(home, older), problems(memory)) == ([], [], [])


def test_a_hold_is_put_into_a_keyring_from_before_its_slot(memory, home):
    memory.write("k", "hers")
    keys = copy_of(home / "keys")
    memory.close()
    with unghost.open(home) as other:
        other.hold(key="k", reference="CASE-7")
    put_back(keys, home / "keys")
    with unghost.open(home) as other:
        [hold] = other.holds()
        assert (hold.covers, hold.reference, other.forget("k").status) == ("key", "CASE-7", "held")
        assert ([receipt.status for receipt in other.release(hold.id)], left(home)) == (["erased"], [])


def test_a_redaction_finds_a_record_that_waits_under_a_forgotten_namespace(memory):
    memory.write("card", {"name": "Odile"}, namespace="case")
    memory.hold(namespace="case"), memory.forget_namespace("case")
    assert memory.redact("card", "name", namespace="case").status == "held"


def test_the_namespace_of_a_source_that_has_gone_still_leads_to_what_a_hold_keeps(memory):
    memory.write("summary", 2, derived_from=[memory.write("source", 1, namespace="chat")])
    memory.hold(key="summary"), memory.forget("source", namespace="chat")
    assert memory.forget_namespace("chat").status == "held"


@pytest.fixture
def unseen(memory, home, clock, tmp_path):
    """A backup brings back a record that was unknown when its namespace was forgotten, so only that key says so."""
    memory.write("known", 1, namespace="case")
    older = copy_of(home / "data")
    memory.write("unseen", {"name": "Odile", "rest": "forgotten"}, namespace="case")
    memory._home.read(lambda sides: backup.write(sides, tmp_path / "backup"))
    hold = memory.hold(namespace="case")
    put_back(older, home / "data")
    assert memory.forget_namespace("case").status == "held"
    with restore.checked(memory._home.where, tmp_path / "backup", clock) as source:
        restore.restore(source, may_undo=True)
    return hold


def test_a_record_under_a_held_namespace_key_is_exported_as_held(memory, home, unseen):
    assert [(line["key"], line.get("held")) for line in memory.export()] == [("known", True), ("unseen", True)]
    memory.release(unseen)
    memory.finish_restore()
    assert (list(memory.export()), left(home), problems(memory)) == ([], [], [])


@pytest.mark.parametrize(
    "revise",
    [
        lambda memory: memory.redact("unseen", "name", namespace="case"),
        lambda memory: memory.forget_mentions("Odile", everywhere=True),
    ],
)
def test_and_taking_a_part_out_of_it_does_not_bring_the_rest_back(memory, home, unseen, revise):
    assert (revise(memory).status, list(memory.records())) == ("held", [])
    memory.release(unseen)
    memory.finish_restore()
    assert (list(memory.records()), left(home), problems(memory)) == ([], [], [])
