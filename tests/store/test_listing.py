"""A listing with a limit gives what the whole one begins with, and opens about as many records as it gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unghost
from unghost import admin
from unghost.extension import Extension
from unghost.store import read

from support import damage_slot, sql

NAMESPACES = st.lists(st.sampled_from("ab"), max_size=3).map(tuple)
STEPS = st.tuples(st.sampled_from(["write"] * 4 + ["brief", "forget", "clear", "person", "wait"]), NAMESPACES)


def namespaces(memory, top=(), among=lambda name: True):
    return Extension(memory).namespaces(top, among=among, having=lambda record: True)


@settings(max_examples=15)
@given(steps=st.lists(st.tuples(STEPS, NAMESPACES, st.integers(0, 5)), min_size=4, max_size=10))
def test_a_limit_and_the_namespaces_agree_with_the_whole_listing(memory, other, clock, steps):
    for (step, at), top, limit in steps:
        match step:
            case "write" | "brief":
                ttl, subjects = "1m" if step == "brief" else None, ["ann", f"p{len(top)}"][: limit % 3]
                other.write(f"k{limit % 3}", 1, namespace=at, ttl=ttl, subjects=subjects)
            case "forget":
                memory.forget(f"k{limit % 3}", namespace=at)
            case "clear":
                other.forget_namespace(at or "a")
            case "person":
                other.forget_subject("ann")
            case "wait":
                clock.advance(61)
        whole = memory.records(top)
        assert memory.records(top, limit=limit) == whole[:limit]
        assert list(namespaces(memory, top)) == sorted({record.namespace for record in whole})
        named = sorted({name for record in whole for name in record.subjects})
        assert memory.subjects(top, limit=limit) == named[:limit]
        assert memory.subjects(top, limit=2, after="ann") == [name for name in named if name > "ann"][:2]
        assert memory.count(top, subject="ann") == sum("ann" in record.subjects for record in whole)


@pytest.fixture
def opened(memory, monkeypatch):
    memory.write_many({"key": f"k{n}", "value": n, "namespace": ["users", f"u{n % 20:02}"]} for n in range(1000))
    counted, real = [], read.unseal
    monkeypatch.setattr(read, "unseal", lambda *arguments: counted.append(1) or real(*arguments))
    return counted


def test_a_limit_opens_one_record_of_each_namespace_and_those_of_the_first(memory, opened):
    assert [each.namespace for each in memory.records(limit=5)] == [("users", "u00")] * 5
    assert len(opened) == 20 + 50


def test_listing_the_namespaces_again_opens_only_what_is_new_and_what_is_asked_for(memory, opened):
    next(namespaces(memory, among=bool))
    memory.write("k", 1, namespace="a")
    opened.clear()
    assert next(namespaces(memory, among=bool)) == ("a",)
    assert len(opened) == 1 + 16


def test_a_later_page_of_subjects_opens_only_its_own_and_a_count_opens_nothing(memory, opened):
    memory.write_many({"key": f"k{n}", "value": n, "subjects": [f"p{n:02}"]} for n in range(50))
    assert memory.subjects(limit=2) == ["p00", "p01"]
    memory.write("new", 1, subjects=["p01a"])
    opened.clear()
    assert memory.subjects(limit=2, after="p01") == ["p01a", "p02"]
    assert memory.count(subject="p07") == 1
    assert memory.count() == 1051
    assert len(opened) == 1 + 2


def test_a_limit_does_not_pass_over_a_namespace_whose_only_record_is_damaged(memory, home):
    memory.write("k", 1, namespace="a")
    [(slot,)] = sql(home, "SELECT slot FROM records")
    memory.write("k", 2, namespace="b")
    damage_slot(home, slot)
    with unghost.open(home) as anew, pytest.raises(unghost.DamagedRecord):
        anew.records(limit=1)


@pytest.mark.parametrize("limit", [-1, "5", 1.0, True])
def test_a_limit_is_a_whole_number(memory, limit):
    with pytest.raises(unghost.InvalidInput, match="'limit'"):
        memory.records(limit=limit)


def test_a_page_has_the_roots_records_after_a_restore(memory, home, tmp_path):
    memory.write("root", 1)
    memory.write("a", 1, namespace="u")
    admin.backup(home, tmp_path / "backup")
    memory.write("b", 1, namespace="u")
    admin.restore(home, tmp_path / "backup")
    assert [record.key for record in memory.records(limit=10)] == ["root", "a"]
    assert memory.namespaces() == [(), ("u",)]


def test_a_hold_is_no_record_of_the_root(memory):
    memory.hold(subject="carol")
    memory.write("root", 1)
    assert memory.namespaces() == [()]


def test_a_namespace_whose_only_record_is_redacted_meanwhile_is_listed(memory, other, clock, monkeypatch):
    memory.write("k", {"a": 1, "b": 1}, namespace="u")
    memory.write("brief", 1, namespace="u", ttl="1s")
    clock.advance(2)
    real = read.rows_below

    def overtaken(*arguments):
        rows = list(real(*arguments))
        monkeypatch.setattr(read, "rows_below", real)
        other.redact("k", ["b"], namespace="u")
        return iter(rows)

    monkeypatch.setattr(read, "rows_below", overtaken)
    assert memory.namespaces() == [("u",)]


def test_a_subject_that_joined_after_the_backup_does_not_count_in_restored_data(memory, home, tmp_path):
    memory.write("k", 1)
    memory.write("hers", 1, subjects=["ann"])
    admin.backup(home, tmp_path / "backup")
    memory.write("k", 2, subjects=["ann"])
    admin.restore(home, tmp_path / "backup")
    memory.finish_restore()
    assert memory.count(subject="ann") == sum("ann" in record.subjects for record in memory.records())
