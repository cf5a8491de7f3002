"""A legal hold stops destruction, never the forget itself, and its release finishes what was waiting."""

import io
import json

import pytest

import unghost

from support import (
    DAY,
    Clock,
    all_bytes,
    codes,
    contents,
    copy_of,
    damage_slot,
    posix_only,
    problems,
    put_back,
    sql,
)
from support.crashes import each_crash
from support.faults import failing
from support.reader import live_keys, payloads, recoverable

HOLDS = {
    "subject": {"subject": "alice"},
    "namespace": {"namespace": "users/alice"},
    "key": {"namespace": "users/alice", "key": "tz"},
}
FORGETS = {
    "key": lambda memory, **options: memory.forget("tz", namespace="users/alice", **options),
    "namespace": lambda memory, **options: memory.forget_namespace("users/alice", **options),
    "subject": lambda memory, **options: memory.forget_subject("alice", **options),
}


def fill(memory):
    memory.write("tz", "Denver", namespace="users/alice", subjects=["alice"])
    memory.write("tz", "Oslo", namespace="users/bob", subjects=["bob"])


@pytest.fixture(autouse=True)
def filled(memory):
    fill(memory)


def left(home, data=None):
    return recoverable(data or home / "data", home / "keys", try_every_key=False)


def kept(memory, **scope):
    return [line["value"] for line in memory.export(**scope) if line.get("held")]


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
@pytest.mark.parametrize("covers", HOLDS)
def test_a_forget_under_a_hold_hides_and_the_release_erases(memory, home, covers, forget):
    backup, hold = copy_of(home / "data"), memory.hold(**HOLDS[covers], reference="CASE-7")
    assert [(each.id, each.covers, each.reference) for each in memory.holds()] == [(hold, covers, "CASE-7")]
    assert [step.held for step in forget(memory, dry_run=True).steps] == [True]

    receipt = forget(memory, reference="DSR-1")
    assert (receipt.status, receipt.complete, receipt.count, codes(receipt)) == ("held", False, 1, ["legal-hold"])
    assert contents(memory) == {"users/bob/tz": "Oslo"}
    assert memory.search("Denver") == []
    assert kept(memory, subject="alice") == kept(memory, namespace="users/alice") == ["Denver"]
    assert [case.status for case in memory.sweep().cases] == ["held"]

    [done] = memory.release(hold)
    assert (done.status, done.count, done.reference, done.supersedes) == ("erased", 1, "DSR-1", receipt.id)
    assert left(home, backup) == ["Oslo"]
    assert (memory.cases(), memory.holds(), kept(memory), problems(memory)) == ([], [], [], [])
    assert memory.release(hold) == []


@pytest.mark.parametrize("second", FORGETS.values(), ids=FORGETS)
@pytest.mark.parametrize("first", FORGETS.values(), ids=FORGETS)
def test_asking_again_by_any_name_is_held_and_never_absent(memory, first, second):
    hold = memory.hold(subject="alice")
    first(memory)
    assert (second(memory).status, kept(memory)) == ("held", ["Denver"])
    assert [receipt.status for receipt in memory.release(hold)] == ["erased", "erased"]
    assert second(memory).status == "absent"


def test_what_no_hold_covers_goes_at_once(memory, home):
    backup, hold = copy_of(home / "data"), memory.hold(subject="alice")
    receipt = memory.forget_namespace("users")
    assert (receipt.status, receipt.count, left(home, backup)) == ("held", 2, ["Denver"])
    assert memory.forget("tz", namespace="users/bob").status == "absent"
    memory.release(hold)
    assert left(home, backup) == []


@pytest.mark.parametrize("name", [{"subject": "alic"}, {"namespace": "users/alice/tz"}, {"key": "alice"}])
def test_a_hold_covers_only_its_own_name(memory, name):
    memory.hold(**name)
    assert memory.forget_subject("alice").status == "erased"


def test_a_hold_covers_what_is_written_later_and_holds_nothing_by_itself(memory):
    memory.hold(subject="carol")
    assert memory.forget_subject("carol").status == "absent"
    memory.write("k", "later", subjects=["carol"])
    assert (memory.read("k"), kept(memory)) == ("later", [])
    assert memory.forget("k").status == "held"


def test_a_record_waits_for_the_last_hold_even_one_placed_after_its_forget(memory, home):
    first = memory.hold(subject="alice")
    memory.forget_subject("alice")
    second = memory.hold(namespace="users")
    assert (memory.release(first), kept(memory)) == ([], ["Denver"])
    assert [receipt.status for receipt in memory.release(second)] == ["erased"]


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
def test_the_release_spares_what_was_written_under_the_same_names_since(memory, home, forget):
    hold = memory.hold(subject="alice")
    forget(memory)
    memory.write("tz", "Lima", namespace="users/alice", subjects=["alice"])
    assert [(line["value"], "held" in line) for line in memory.export(subject="alice")] == [
        ("Denver", True),
        ("Lima", False),
    ]
    memory.release(hold)
    assert left(home) == ["Lima", "Oslo"]
    assert memory.read("tz", namespace="users/alice") == "Lima"


def test_expiry_waits_for_the_release(memory, clock, home):
    memory.renew("tz", "1d", namespace="users/alice")
    memory.renew("tz", "1d", namespace="users/bob")
    hold = memory.hold(subject="alice")
    clock.advance(DAY)
    swept = memory.sweep()
    assert (swept.expired, swept.held, swept.waiting, contents(memory), kept(memory)) == (1, 1, 0, {}, ["Denver"])
    assert [(receipt.status, receipt.count) for receipt in memory.release(hold)] == [("erased", 1)]
    assert left(home) == []


def test_a_redaction_under_a_hold_keeps_the_whole_until_the_release(memory, home):
    memory.write("card", {"name": "Al", "phone": "555"}, subjects=["alice"])
    backup, hold = copy_of(home / "data"), memory.hold(subject="alice")
    assert memory.redact("card", ["phone"]).status == "held"
    assert (memory.read("card"), kept(memory)) == ({"name": "Al"}, [{"name": "Al", "phone": "555"}])
    assert [receipt.status for receipt in memory.release(hold)] == ["erased"]
    assert (memory.read("card"), left(home, backup)) == ({"name": "Al"}, ["Denver", "Oslo"])


def test_a_damaged_record_may_be_anybodys_and_so_is_kept(memory, home):
    hold = memory.hold(subject="alice")
    sql(home, "UPDATE records SET sealed = ?", b"\1")
    assert memory.forget("tz", namespace="users/alice").status == "held"
    assert [receipt.status for receipt in memory.release(hold)] == ["erased"]


def test_a_hold_whose_slot_is_damaged_still_holds(memory, home):
    memory.hold(subject="alice")
    damage_slot(home, sql(home, "SELECT slot FROM scopes WHERE kind = 6")[0][0])
    assert memory.forget_subject("alice").status == "held"


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
def test_restored_data_keeps_the_hold_the_miss_and_the_case(memory, home, forget):
    backup, hold = copy_of(home / "data"), memory.hold(subject="alice")
    forget(memory)
    put_back(backup, home / "data")
    assert contents(memory) == {"users/bob/tz": "Oslo"}
    memory.finish_restore()
    assert ([each.id for each in memory.holds()], kept(memory)) == ([hold], ["Denver"])
    assert [case.status for case in memory.cases()] == ["held"]
    assert [(receipt.status, receipt.count) for receipt in memory.release(hold)] == [("erased", 1)]
    assert (left(home, backup), problems(memory)) == (["Oslo"], [])


def test_restored_data_does_not_bring_a_released_hold_back(memory, home):
    hold = memory.hold(subject="alice")
    memory.forget_subject("alice")
    backup = copy_of(home / "data")
    memory.release(hold)
    put_back(backup, home / "data")
    assert [receipt.status for receipt in memory.finish_restore()] == ["erased"]
    assert (memory.holds(), kept(memory), problems(memory)) == ([], [], [])


def test_a_hold_on_a_name_keeps_what_only_a_newer_copy_has(memory, home):
    older = copy_of(home / "data")
    memory.write("k", "newer", namespace="notes", subjects=["carol"])
    hold, newer = memory.hold(subject="carol"), copy_of(home / "data")
    put_back(older, home / "data")
    assert memory.forget_subject("carol").status == "held"
    with pytest.raises(unghost.InvalidInput, match="legal hold"):
        memory.finish_restore(discard_newer=True)
    memory.release(memory.hold(subject="somebody else"))
    assert "newer" in left(home, newer)
    put_back(newer, home / "data")
    assert (memory.read("k", namespace="notes"), kept(memory)) == (None, ["newer"])
    memory.release(hold)
    assert "newer" not in left(home, newer)


@posix_only
def test_an_older_keyring_loses_neither_the_hold_nor_its_marks(memory, home):
    older = copy_of(home / "keys")
    memory.hold(subject="alice", reference="CASE-7")
    memory.forget_subject("alice")
    put_back(older, home / "keys")
    assert (contents(memory), kept(memory)) == ({"users/bob/tz": "Oslo"}, ["Denver"])
    [hold] = memory.holds()
    assert hold.reference == "CASE-7"
    assert [receipt.status for receipt in memory.release(hold.id)] == ["erased"]


def test_a_release_that_cannot_write_the_keyring_does_not_say_erased(memory, home):
    hold = memory.hold(subject="alice")
    memory.forget_subject("alice")
    with failing("write"), pytest.raises(unghost.KeyringError):
        memory.release(hold)
    assert sql(home, "SELECT count(*) FROM receipts") == [(1,)]
    assert [receipt.status for receipt in memory.receipts()] == ["held", "erased"]  # Any later call finishes it.
    assert memory.release(hold) == []


@posix_only
@pytest.mark.parametrize("step", ["forget", "release"])
def test_no_crash_destroys_what_is_held_or_keeps_what_was_released(memory, home, step):
    hold = memory.hold(subject="alice")
    if step == "release":
        memory.forget_subject("alice")
    memory.close()

    def work(crashing):
        opened = unghost.open(crashing, clock=Clock())
        opened.release(hold) if step == "release" else opened.forget_subject("alice")

    for crashed, _ in each_crash(home, work):
        with unghost.open(crashed, clock=Clock()) as after:
            assert ("Denver" in left(crashed)) == bool(after.holds())
            after.forget_subject("alice")
            after.release(hold)
            assert (left(crashed), after.cases(), problems(after)) == (["Oslo"], [], [])


def test_an_export_imports_again_without_what_was_forgotten(memory, tmp_path, clock):
    memory.write("v", {"a": [1, None]}, namespace=("a/b", "é"), subjects=["bob", "x"], ttl="1d", vector=[0.5, 2])
    memory.hold(subject="alice")
    memory.forget_subject("alice")
    lines = io.BytesIO("\n".join(map(json.dumps, memory.export())).encode())
    with unghost.open(tmp_path / "other", clock=clock) as other:
        result = other.import_file(lines)
        assert (result.imported, result.skipped) == (2, 1)
        assert other.export() == memory.export(subject="bob")
    assert [line["key"] for line in memory.export(subject="bob", namespace="users")] == ["tz"]


@pytest.mark.parametrize(
    "wrong",
    [
        {},
        {"namespace": ()},
        {"subject": ""},
        {"subject": "a", "key": "k"},
        {"subject": "alice", "reference": "Alice 1"},
    ],
)
def test_a_hold_needs_one_name_and_keeps_none(memory, home, wrong):
    with pytest.raises(unghost.InvalidInput):
        memory.hold(**wrong)
    hold, backup = memory.hold(subject="carol"), copy_of(home / "data")
    assert b"carol" not in all_bytes(home)
    memory.release(hold)
    assert "carol" not in str(list(payloads(backup, home / "keys", try_every_key=False)))


@pytest.mark.parametrize("wrong", ["", "nonsense", "00" * 16, None])
def test_releasing_an_unknown_hold_is_an_error(memory, wrong):
    with pytest.raises(unghost.InvalidInput):
        memory.release(wrong)


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
def test_a_release_leaves_no_row_waiting(memory, home, forget):
    hold = memory.hold(subject="alice")
    forget(memory), forget(memory)
    memory.release(hold)
    live = set(live_keys(home / "keys"))
    assert {slot for (slot,) in sql(home, "SELECT slot FROM scopes")} <= live
    assert sql(home, "SELECT * FROM waiting") == []


@pytest.mark.parametrize("redacted", [False, True])
def test_after_a_release_restored_data_knows_a_forgotten_name_from_one_with_a_new_key(memory, home, redacted):
    memory.write("k", "old"), memory.write("k", "new")
    hold, backup = memory.hold(key="k"), copy_of(home / "data")
    memory.forget_mentions("old", everywhere=True) if redacted else memory.forget("k")
    memory.release(hold)
    put_back(backup, home / "data")
    assert memory.import_file(io.BytesIO(b'{"key": "k", "value": 1}')).skipped == (not redacted)


def test_each_release_frees_its_own_part_of_one_forget(memory, home):
    first, second = memory.hold(subject="alice"), memory.hold(subject="bob")
    memory.forget_namespace("users")
    assert (memory.release(first), left(home)) == ([], ["Oslo"])
    assert ([receipt.status for receipt in memory.release(second)], left(home)) == (["erased"], [])
