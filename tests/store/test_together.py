"""Where features meet: holds, lineage, redaction, mentions, expiry and restores."""

import pytest

import unghost

from support import DAY, contents, copy_of, problems, put_back
from support.reader import recoverable

CARD = {"name": "Odile", "phone": "303-555-0142", "email": "o@example.org", "homes": [{"street": "Quayside"}]}


def roll_back(memory, home, copy):
    put_back(copy, home / "data")
    memory.finish_restore()


def yielded(home, copy):
    return recoverable(copy, home / "keys", try_every_key=False)


def exported(memory):
    return [(line["value"], line.get("held", False)) for line in memory.export()]


def expired_after_an_update(memory, clock):
    memory.write("note", "first", subjects=["alice"], ttl="1d")
    ref = memory.write("note", "second")
    clock.advance(DAY)
    return ref


def test_an_expired_record_stays_in_a_holds_export_when_a_search_for_mentions_passes(memory, home, clock):
    memory.write("summary", "S", derived_from=[expired_after_an_update(memory, clock)])
    hold, copy = memory.hold(key="note"), copy_of(home / "data")
    for _ in range(2):
        assert memory.forget_mentions("first", everywhere=True).status == "held"
        assert exported(memory) == [("second", True), ("S", False)]
    memory.release(hold)
    assert (yielded(home, copy), memory.cases()) == (["S"], [])
    assert (memory.forget("note").count, contents(memory)) == (1, {})


def test_a_held_record_that_only_got_new_keys_is_exported_once(memory):
    memory.write_many([("note", "first"), ("note", "second")])
    memory.hold(key="note")
    for _ in range(2):
        memory.forget_mentions("first", everywhere=True)
        assert exported(memory) == [("second", False)]


def test_a_restore_does_not_call_an_expired_record_lost(cli, memory, clock):
    expired_after_an_update(memory, clock)
    assert cli("backup", "old.db").code == 0
    memory.forget_mentions("first", everywhere=True)
    restored = cli("restore", "old.db", "--yes")
    assert (restored.code, "1 of the backup still forgotten or swept" in restored.out) == (0, True)


@pytest.mark.parametrize(
    "again",
    [lambda memory: memory.redact("card", ["name"]), lambda memory: memory.forget_mentions("Odile", everywhere=True)],
)
def test_a_second_redaction_is_held_while_a_summary_of_the_first_text_is(memory, home, again):
    memory.write("summary", "She has a Denver number", derived_from=[memory.write("card", CARD)])
    hold, copy = memory.hold(key="summary"), copy_of(home / "data")
    assert [memory.redact("card", ["phone"]).status, again(memory).status] == ["held", "held"]
    assert [receipt.status for receipt in memory.release(hold)] == ["erased", "erased"]
    assert (yielded(home, copy), list(contents(memory))) == ([], ["card"])


@pytest.mark.parametrize(
    "forget", [lambda memory: memory.forget("a", namespace="chats"), lambda memory: memory.forget_namespace("chats")]
)
def test_restored_data_does_not_say_absent_while_a_summary_is_held(memory, home, forget):
    memory.write("summary", "A", namespace="notes", derived_from=[memory.write("a", "A", namespace="chats")])
    hold, copy = memory.hold(namespace="notes"), copy_of(home / "data")
    assert forget(memory).status == "held"
    roll_back(memory, home, copy)
    assert forget(memory).status == "held"
    memory.release(hold)
    assert (yielded(home, copy), memory.cases(), problems(memory)) == ([], [], [])


def test_a_release_does_not_cut_a_name_off_from_a_summary_that_another_hold_keeps(memory):
    memory.write("summary", "A", derived_from=[memory.write("a", "A", namespace="chats")])
    first, _ = memory.hold(namespace="chats"), memory.hold(key="summary")
    memory.forget_mentions("A", namespace="chats", allow_short=True)
    memory.release(first)
    assert memory.forget("a", namespace="chats").status == "held"


def test_a_hold_keeps_a_record_that_restored_data_does_not_know_to_be_that_persons(memory, home):
    hold = memory.hold(subject="alice")
    memory.write("note", "nobody's")
    older = copy_of(home / "data")
    memory.write("note", "hers", subjects=["alice"])
    assert memory.forget("note").status == "held"
    newer = copy_of(home / "data")
    roll_back(memory, home, older)
    assert yielded(home, newer) == ["hers"]
    memory.release(hold)
    assert (yielded(home, newer), memory.cases()) == ([], [])


def test_a_release_on_restored_data_keeps_the_namespace_that_another_holds_record_needs(memory, home):
    first, second = memory.hold(subject="alice"), memory.hold(subject="bob")
    memory.write("a", "A", namespace="chats", subjects=["alice"])
    older = copy_of(home / "data")
    memory.write("b", "B", namespace="chats", subjects=["bob"])
    memory.forget_namespace("chats")
    newer = copy_of(home / "data")
    roll_back(memory, home, older)
    memory.release(first)
    assert yielded(home, newer) == ["B"]
    memory.release(second)
    assert (yielded(home, newer), memory.cases()) == ([], [])


def test_a_hold_that_restored_data_never_saw_placed_can_be_released_twice(memory, home):
    memory.write("a", "A")
    copy, hold = copy_of(home / "data"), memory.hold(subject="alice")
    roll_back(memory, home, copy)
    assert [memory.release(hold), memory.release(hold), memory.holds()] == [[], [], []]
    with pytest.raises(unghost.InvalidInput, match="No hold"):
        memory.release("0" * 32)


def test_restoring_the_newer_copy_and_asking_again_closes_a_case_about_its_records(cli, memory):
    memory.write("old", "O")
    cli("backup", "older.db")
    memory.write_many([("note", "Call Carol Jones"), ("other", "B")])
    cli("backup", "newer.db")
    cli("restore", "older.db", "--yes")
    assert memory.forget_mentions("Carol Jones", everywhere=True).status == "unverified"
    cli("restore", "newer.db", "--yes")
    assert memory.forget_mentions("Carol Jones", everywhere=True).status == "erased"
    assert memory.sweep().cases == ()
    assert contents(memory) == {"old": "O", "note": "Call [redacted]", "other": "B"}


@pytest.mark.parametrize(
    "slip", ["emial", "Email", "nmae", "street", "home.street", "homes.0.stret", ("homes", "steet")]
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_misspelt_field_beside_a_right_one_is_refused(memory, slip, dry_run):
    memory.write("card", CARD)
    with pytest.raises(unghost.InvalidInput, match="field 2 of the 2"):
        memory.redact("card", ["phone", slip], dry_run=dry_run)
    assert (memory.read("card"), memory.receipts()) == (CARD, [])


@pytest.mark.parametrize("optional", ["fax", "phone2", "homes.zip", "homes.3", "work.street"])
def test_a_field_that_the_record_just_lacks_is_ignored(memory, optional):
    memory.write("card", CARD)
    assert memory.redact("card", ["phone", optional]).status == "erased"
    assert memory.read("card").keys() == CARD.keys() - {"phone"}
