import threading

import pytest

import unghost
from unghost.extension import Extension
from unghost.store.drafts import draft

from support import contents, copy_of, problems
from support.faults import dropping_overwrites, failing
from support.reader import recoverable


def test_the_old_text_is_in_no_earlier_copy_and_the_rest_of_the_record_stays(memory, home, clock):
    memory.write("k", "old text", subjects=["alice"], ttl="1h")
    memory.write("bystander", "stays")
    old, record = copy_of(home / "data"), memory.get("k")
    clock.advance(5)
    receipt = Extension(memory).revise(rewrite=[(record, draft("k", "new text"))])
    new = memory.get("k")
    assert (receipt.status, receipt.count, new.value, new.ref.version) == ("erased", 1, "new text", 2)
    assert (new.subjects, new.created_at, new.expires_at) == (record.subjects, record.created_at, record.expires_at)
    assert recoverable(old, home / "keys") == ["stays"]
    assert problems(memory) == []


@pytest.mark.parametrize("name", ["k", "taken"])
def test_a_stale_record_or_a_name_in_use_changes_nothing(memory, name):
    memory.write_many([("k", 1), ("taken", 2), ("doomed", 3)])
    record = memory.get("k")
    if name == "k":
        memory.write("k", 1)
    with pytest.raises(unghost.VersionConflict):
        Extension(memory).revise(forget=[((), "doomed")], rewrite=[(record, draft(name, "new"))])
    assert contents(memory) == {"k": 1, "taken": 2, "doomed": 3}


def test_a_forget_is_not_erased_while_a_replaced_key_lives(memory):
    memory.write("k", "old text")
    record = memory.get("k")
    with dropping_overwrites(slot=0):
        assert Extension(memory).revise(rewrite=[(record, draft("k", "new text"))]).status == "ghost"
        assert memory.forget("k").status == "ghost"
    assert memory.forget("k").status == "erased"


def test_a_failed_commit_keeps_the_old_record(memory):
    memory.write("k", "old text")
    with failing("commit"), pytest.raises(unghost.StorageError):
        Extension(memory).revise(rewrite=[(memory.get("k"), draft("k", "new text"))])
    assert contents(memory) == {"k": "old text"}


def test_holding_the_home_makes_read_then_write_safe(memory, home):
    def count():
        with unghost.open(home) as own:
            for _ in range(25):
                with Extension(own).locked():
                    with Extension(own).locked():
                        seen = own.read("n") or 0
                        own.forget("other")
                    own.write("n", seen + 1)

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert memory.read("n") == 75


@pytest.mark.parametrize(("value", "count", "summary"), [("same", 0, "S"), ("edited", 2, None)])
def test_a_rename_erases_the_old_name_and_only_an_edit_cascades(memory, value, count, summary):
    memory.write("summary", "S", derived_from=[memory.write("old", "same")])
    receipt = Extension(memory).revise(rewrite=[(memory.get("old"), draft("new", value))])
    assert (receipt.status, receipt.count, memory.read("summary")) == ("erased", count, summary)
    assert (memory.read("old"), memory.read("new")) == (None, value)


def test_two_records_cannot_get_one_name(memory):
    memory.write_many([("a", 1), ("b", 2)])
    with pytest.raises(unghost.VersionConflict):
        Extension(memory).revise(rewrite=[(record, draft("c", record.value)) for record in memory.records()])
    assert contents(memory) == {"a": 1, "b": 2}


def test_a_record_cannot_be_moved_behind_a_block_or_revised_after_its_forget(memory):
    memory.write("k", 1)
    record = memory.get("k")
    memory.forget_namespace("closed", block=True)
    with pytest.raises(unghost.WriteRefused):
        Extension(memory).revise(rewrite=[(record, draft("k", 1, "closed"))])
    memory.forget("k")
    with pytest.raises(unghost.VersionConflict):
        Extension(memory).revise(rewrite=[(record, draft("k", 2))])


def test_the_same_value_under_the_same_name_is_an_edit(memory):
    memory.write("summary", "S", derived_from=[memory.write("k", "text")])
    receipt = Extension(memory).revise(rewrite=[(memory.get("k"), draft("k", "text"))])
    assert (receipt._statement.operation, receipt.count, contents(memory)) == ("redact", 2, {"k": "text"})


def test_an_edit_may_bring_its_own_expiry(memory, clock):
    memory.write("k", "old", ttl="1h")
    Extension(memory).revise(rewrite=[(memory.get("k"), draft("k", "new", expires_at=clock() + 5))])
    assert memory.get("k").expires_at == clock() + 5
