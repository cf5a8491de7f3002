"""Large forgets, sweeps and imports leave the lock to others, and are still all or nothing."""

import io
import tempfile

import pytest

import unghost
from unghost.extension import Extension
from unghost.store import imports, spool
from unghost.store.erasure import left_keys, mentions
from unghost.store.home import Home
from unghost.store.memory import Memory
from unghost.store.retention import sweep

from support import codes, contents, copy_of, problems
from support.reader import keyring, recoverable
from support.sides import await_labels
from support.threads import stopped


@pytest.fixture
def all_are_many(monkeypatch):
    monkeypatch.setattr(left_keys, "FEW", 0)


def live_ids(home):
    await_labels()
    return keyring(home / "keys").live_ids()


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize(("forget", "left"), [("forget_subject", 1), ("forget_namespace", 3)])
def test_a_large_forget_leaves_for_later_only_keys_that_open_nothing(
    memory, home, all_are_many, monkeypatch, forget, left, dies
):
    memory.write("bystander", "his", subjects=["bob"])
    memory.write("joined", "before she joined", namespace="ann")
    source = memory.write("born", "hers", namespace="ann", subjects=["ann"])
    memory.write("updated", "first", namespace="ann", subjects=["ann"])
    before = copy_of(home / "data")
    memory.write_many([("joined", "after"), ("updated", "second")], namespace="ann", subjects=["ann"])
    if dies:
        monkeypatch.setattr(Memory, "_destroy_left", lambda *arguments: None)
    receipt = getattr(memory, forget)("ann")
    assert (receipt.status, receipt.count) == ("erased", 3)
    assert any(f"the keys of {left} record" in check.result for check in receipt.checked)
    assert (source.id in live_ids(home)) == dies
    assert list(recoverable(before, home / "keys")) == ["his"]
    findings = memory.doctor()
    assert [each for each in findings if not each.ok or "older copy" in each.detail] == []
    assert live_ids(home).isdisjoint(ref.id for ref in receipt.records)
    assert (contents(memory), memory.forget("born", namespace="ann").status) == ({"bystander": "his"}, "absent")


def test_no_key_is_left_for_later_under_a_hold(memory, all_are_many):
    memory.write_many([("kept", 1), ("free", 2)], subjects=["ann"])
    hold = memory.hold(key="kept")
    assert codes(memory.forget_subject("ann")) == ["legal-hold"]
    assert [each["key"] for each in memory.export(subject="ann")] == ["kept"]
    assert [each.status for each in memory.release(hold)] == ["erased"]


def test_others_go_on_between_the_batches_of_a_sweep_which_heeds_what_they_did(memory, other, clock, monkeypatch):
    monkeypatch.setattr(sweep, "_BATCH", 2)
    memory.write_many([(f"k{n}", n) for n in range(6)], ttl="1m")
    clock.advance(61)
    with stopped(memory.sweep, Home, "give_way") as sweeping:
        other.write("k2", "anew")
        other.hold(key="k3")
        assert other.forget("k4").count == 1
    result = sweeping.result()
    assert (result.expired, result.held, result.waiting) == (4, 1, 0)
    assert (contents(memory), problems(memory)) == ({"k2": "anew"}, [])


LINES = b'{"key": "a", "value": "Zelda", "subjects": ["ann"]}\n{"key": "b", "value": 2}\n'


def test_an_import_reads_its_source_without_the_lock_and_heeds_a_forget_meanwhile(memory, other):
    with stopped(lambda: memory.import_file(io.BytesIO(LINES)), imports, "_draft") as importing:
        other.write("k", 1)
        other.forget_subject("ann")
    assert (importing.result().skipped, contents(memory)) == (1, {"b": 2, "k": 1})


def test_an_import_does_not_outlive_a_forget_of_a_text_that_it_has(memory, other):
    importing = stopped(lambda: memory.import_file(io.BytesIO(LINES)), imports, "_draft")
    with pytest.raises(unghost.WriteRefused), importing:
        other.forget_mentions("Zelda", subject="ann")
    assert contents(memory) == {}


def test_what_an_import_sets_aside_on_disk_is_sealed(memory, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1)
    with (file := tmp_path / "aside").open("w+b") as aside:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: aside)
        assert memory.import_file(io.BytesIO(LINES)).imported == 2
    assert len(file.read_bytes()) > len(LINES)
    assert b"Zelda" not in file.read_bytes()


def test_a_line_that_needs_too_much_memory_is_an_error(memory, monkeypatch):
    def greedy(text):
        raise MemoryError

    monkeypatch.setattr("unghost.documents._DECODER.decode", greedy)
    with pytest.raises(unghost.InvalidInput, match=r"Line 1: It needs more memory.*Nothing was imported"):
        memory.import_file(io.BytesIO(LINES))


@pytest.mark.parametrize("meanwhile", ["elsewhere", "users/ann"])
def test_a_forget_of_a_fact_searches_a_large_area_without_the_lock(memory, other, monkeypatch, meanwhile):
    def judge(request, batch):
        return [each for each in batch if "insulin" in each.text]

    monkeypatch.setattr(mentions, "_FEW", 1)
    memory.write_many([("a", "She takes insulin"), ("b", "She likes tea")], namespace="users/ann")
    with stopped(lambda: memory.forget_about("insulin", namespace="users/ann", judge=judge), mentions.Search, "ahead"):
        other.write("c", "Her insulin is in the fridge", namespace=meanwhile)
    assert contents(memory, "users/ann") == {"users/ann/b": "She likes tea"}
    assert len(memory.records("elsewhere")) == (meanwhile == "elsewhere")


def test_the_report_holds_up_nobody_and_has_no_half_forget(memory, other):
    report_data = pytest.importorskip("unghost.store.report_data")
    memory.write("k", 1)
    with stopped(lambda: report_data.take(memory), report_data, "_stored_receipts") as taking:
        other.forget("k")
    assert len(taking.result().receipts) == 1


def test_a_function_that_runs_atomically_may_make_calls_that_need_the_lock(memory):
    home = Extension(memory)
    memory.write("k", 1)
    assert home.atomically(lambda: (memory.read("k"), [each.key for each in memory.records()])) == (1, ["k"])
