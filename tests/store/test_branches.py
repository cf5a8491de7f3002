"""Both sides have histories of their own, or the one that comes back is damaged or was cut short."""

import io

import pytest

import unghost

from support import contents, copy_of, damage_slot, posix_only, problems, put_back, slot_of, sql
from support.faults import dropping_overwrites
from support.reader import recoverable
from support.sides import needs_folder

pytestmark = posix_only
DESTROYED = 3


@pytest.fixture(autouse=True)
def filled(memory):
    memory.write_many([("a", "first"), ("b", "second"), ("c", "bystander")])


def events(home):
    return {event for (event,) in sql(home, "SELECT event FROM ledger")}


def test_two_ledgers_of_one_length_are_told_apart_and_both_forgets_hold(memory, home):
    data, keys = copy_of(home / "data"), copy_of(home / "keys")
    memory.forget("a")
    branch = copy_of(home / "data")
    put_back(data, home / "data"), put_back(keys, home / "keys")
    memory.forget("b")
    put_back(branch, home / "data")
    assert (contents(memory), problems(memory)) == ({"c": "bystander"}, ["restore"])
    assert recoverable(data, home / "keys") == ["bystander"]


def test_restored_data_revives_no_key_and_knows_what_the_lost_part_wrote_and_forgot(memory, home):
    memory.forget("a")
    data = copy_of(home / "data")
    memory.write("d", "brief"), memory.forget("d")
    put_back(data, home / "data")
    memory.finish_restore()
    assert memory.forget("d").status == "absent"
    assert {"restore-finished", "keys-revived"} & events(home) == {"restore-finished"}


def test_a_stray_that_was_discarded_is_absent(memory, home):
    data = copy_of(home / "data")
    memory.write("d", "newer")
    put_back(data, home / "data")
    memory.finish_restore(discard_newer=True)
    assert (sql(home, "SELECT count(*) FROM records"), memory.forget("d").status) == ([(3,)], "absent")


def test_an_older_keyring_does_not_keep_what_a_hold_has_released(memory, home):
    hold, data = memory.hold(key="a"), copy_of(home / "data")
    memory.forget("a")
    keys = copy_of(home / "keys")
    memory.release(hold)
    put_back(keys, home / "keys")
    memory.doctor()
    assert recoverable(data, home / "keys") == ["bystander", "second"]


def test_damage_to_a_forgotten_keys_slot_is_overwritten(memory, home):
    keys = copy_of(home / "keys")
    memory.forget("a")
    put_back(keys, home / "keys")
    damage_slot(home, 0)
    assert (memory.cases(), slot_of(home, 0)[0]) == ([], DESTROYED)


def test_a_damaged_entry_that_an_older_keyring_needs_is_an_error(memory, home):
    keys = copy_of(home / "keys")
    memory.forget("a"), memory.forget("b")
    put_back(keys, home / "keys")
    sql(home, "UPDATE ledger SET body = ? WHERE position = 2", b"\0")
    with pytest.raises(unghost.StorageError, match="entry 2 is damaged"):
        memory.forget("a")


@needs_folder("keys", "a write that is dropped")
def test_a_release_that_was_cut_short_in_the_lost_part_is_finished(memory, home):
    hold = memory.hold(key="a")
    memory.forget("a")
    data = copy_of(home / "data")
    with dropping_overwrites(slot=0):
        memory.release(hold)
    put_back(data, home / "data")
    assert [receipt.status for receipt in memory.finish_restore()] == ["erased"]
    assert recoverable(data, home / "keys") == ["bystander", "second"]


def test_a_held_forget_from_the_lost_part_keeps_its_name_from_an_import(memory, home):
    memory.hold(key="a")
    data = copy_of(home / "data")
    memory.forget("a")
    put_back(data, home / "data")
    assert memory.import_file(io.BytesIO(b'{"key": "a", "value": 1}')).skipped == 1


@needs_folder("keys", "Vault makes its keys ahead")
def test_a_subject_of_another_branch_does_not_take_the_record_that_has_the_same_slot(memory, home):
    data, keys = copy_of(home / "data"), copy_of(home / "keys")
    with unghost.open(home) as other:
        other.write("lost", "its key is in the lost keyring")
    newer = copy_of(home / "data")
    put_back(data, home / "data"), put_back(keys, home / "keys")
    with unghost.open(home) as other:
        other.write("heir", 1), other.write("heir", 2, subjects=["carol"])
    put_back(newer, home / "data")
    assert memory.forget_subject("carol").count == 0
    assert sql(home, "SELECT count(*) FROM records") == [(4,)]


def test_a_discarded_source_still_leads_to_what_a_newer_copy_derived_from_it(memory, home):
    data = copy_of(home / "data")
    memory.write("a", "derived", derived_from=[memory.write("source", "newer")])
    newer = copy_of(home / "data")
    put_back(data, home / "data")
    memory.finish_restore(discard_newer=True)
    assert (memory.forget("source").status, recoverable(newer, home / "keys")) == ("erased", ["bystander", "second"])


def test_a_stray_whose_slot_is_damaged_is_not_taken_for_gone(memory, home):
    data = copy_of(home / "data")
    memory.write("d", "newer")
    put_back(data, home / "data")
    memory.finish_restore()
    [(slot,)] = sql(home, "SELECT slot FROM records WHERE version = 0")
    damage_slot(home, slot)
    memory.doctor()
    assert (memory.forget("d").status, slot_of(home, slot)[0]) == ("erased", DESTROYED)


@needs_folder("keys", "Vault makes its keys ahead")
def test_a_subject_whose_key_only_another_keyring_has_is_not_called_gone(memory, home):
    data, keys = copy_of(home / "data"), copy_of(home / "keys")
    with unghost.open(home) as other:
        other.write("lost", 1, subjects=["dave"])
    newer = copy_of(home / "data")
    put_back(data, home / "data"), put_back(keys, home / "keys")
    with unghost.open(home) as other:
        other.write_many([("heir", 1), ("another", 2)])
    put_back(newer, home / "data")
    assert memory.forget_subject("dave").status == "unverified"


def test_a_subject_that_only_a_newer_copy_gave_a_swept_source_still_leads_to_what_was_derived(memory, home, clock):
    memory.write("summary", "derived", derived_from=[memory.write("source", "first", ttl="1h")])
    data = copy_of(home / "data")
    memory.write("source", "about carol", subjects=["carol"])
    put_back(data, home / "data")
    clock.advance(3600)
    assert memory.sweep().expired == 1
    assert (memory.forget_subject("carol").status, memory.read("summary")) == ("erased", None)
