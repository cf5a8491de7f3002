"""When a forget that finds no row is `absent`, and when it is not."""

import pytest

import unghost

from support import copy_of, put_back, sql
from support.faults import failing
from support.reader import recoverable

CARD = {"name": "Odile", "phone": "555"}


def outcome(receipt):
    return receipt.status, receipt.count


@pytest.fixture
def pending(memory, home):
    """Restored data, on which every forget that matches is an open case."""
    memory.write("card", CARD, subjects=["alice"])
    older = copy_of(home / "data")
    memory.forget("moves the ledger")
    put_back(older, home / "data")
    return memory


def test_the_same_forget_carries_the_open_case_on(pending):
    assert [outcome(pending.forget("card")) for _ in range(3)] == [("unverified", 1)] * 3


def test_a_forget_of_a_key_carries_on_its_open_redaction(pending):
    pending.redact("card", "phone")
    assert outcome(pending.forget("card")) == ("unverified", 2)


def test_it_does_not_carry_on_a_wider_forget(pending):
    pending.forget_subject("alice")
    assert outcome(pending.forget("card")) == ("absent", 0)


@pytest.mark.parametrize(("first", "then"), [("forget", ("absent", 0)), ("redact", ("erased", 1))])
def test_nor_a_case_that_is_closed(pending, first, then):
    pending.forget("card") if first == "forget" else pending.redact("card", "phone")
    pending.finish_restore()
    assert outcome(pending.forget("card")) == then


def test_nor_a_search_that_only_another_records_hold_keeps_open(memory):
    memory.write_many([("free", "Odile"), ("kept", "Odile")])
    memory.hold(key="kept")
    assert memory.forget_mentions("Odile", everywhere=True, redact=False).status == "held"
    assert [memory.forget(key).status for key in ("free", "kept")] == ["absent", "held"]


def test_a_held_forget_stays_held_by_the_name_of_a_source_that_is_gone(memory):
    memory.write("summary", "S", derived_from=[memory.write("source", "A")])
    hold = memory.hold(key="summary")
    assert [memory.forget("source").status for _ in range(3)] == ["held"] * 3
    assert [receipt.status for receipt in memory.release(hold)] == ["erased"] * 3


def test_and_by_a_wider_name_of_that_source(memory):
    memory.write("summary", "S", derived_from=[memory.write("source", "A", namespace="chats")])
    memory.hold(key="summary")
    memory.forget("source", namespace="chats")
    assert memory.forget_namespace("chats").status == "held"


def test_a_key_below_a_namespace_that_was_forgotten_under_a_hold_and_written_again(memory):
    memory.write("card", CARD, namespace="users")
    memory.hold(namespace="users", key="card")
    memory.forget_namespace("users")
    memory.write("other", 1, namespace="users")
    assert memory.forget("card", namespace="users").status == "held"
    assert memory.redact("card", "phone", namespace="users").status == "held"


@pytest.mark.parametrize("known_before", [False, True])
def test_a_subject_may_have_sealed_what_only_a_newer_copy_has(memory, home, known_before):
    if known_before:
        memory.write("gone", 0, subjects=["carol"]), memory.forget("gone")
    older = copy_of(home / "data")
    memory.write("k", "newer", subjects=["carol"])
    if not known_before:
        memory.forget("k")  # No stray record is left, but the data cannot know all that the subject sealed.
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    memory.finish_restore()
    assert [memory.forget_subject(name).status for name in ("nobody", "carol")] == ["absent", "erased"]
    assert recoverable(newer, home / "keys") == []


def test_a_redaction_cannot_vouch_for_a_record_of_that_name_in_another_copy(memory, home):
    older = copy_of(home / "data")
    memory.write("card", CARD)
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    memory.write("card", {"name": "Odile"})
    assert memory.redact("card", "phone").status == "unverified"
    assert memory.read("card") == {"name": "Odile"}
    assert (memory.redact("card", "name").status, recoverable(newer, home / "keys")) == ("erased", [])


def test_keys_that_a_crash_left_are_no_gap_in_a_search(memory, home):
    older = copy_of(home / "data")
    memory.write("k", "never committed, as far as the data can tell")
    put_back(older, home / "data")
    assert memory.forget_mentions("Odile", everywhere=True).status == "absent"


@pytest.mark.parametrize("forget", ["namespace", "subject"])
def test_a_name_that_is_written_again_does_not_use_the_destroyed_key(memory, home, forget):
    for value in ("before", "after"):
        getattr(memory, f"forget_{forget}")("alice")
        memory.write("k", value, namespace="alice", subjects=["alice"])
    assert recoverable(home / "data", home / "keys") == ["after"]
    assert outcome(getattr(memory, f"forget_{forget}")("alice")) == ("erased", 1)


def test_a_search_that_was_cut_short_and_then_finished_leaves_nothing_to_carry_on(memory):
    memory.write("card", CARD)
    with failing("commit", after=1), pytest.raises(unghost.StorageError, match="is recorded"):
        memory.forget_mentions("Odile", everywhere=True, redact=False)
    assert outcome(memory.forget("card")) == ("absent", 0)


def test_one_key_of_a_subject_that_only_the_keyring_knew_is_enough_for_a_match(memory, home):
    """A name has two keys after both sides were rolled back in turn."""
    memory.write("card", CARD, subjects=["alice", "bob"]), memory.forget("card")
    sql(home, "UPDATE scopes SET tag = (SELECT tag FROM scopes WHERE slot = 0), stray = 1 WHERE slot = 1")
    assert outcome(memory.forget_subject("alice")) == ("erased", 0)
