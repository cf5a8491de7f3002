"""Forgetting a list of keys, or what meets a condition, under one receipt."""

import asyncio
from typing import TypedDict

import pytest

import unghost
from unghost import InvalidInput
from unghost.store.erasure import mentions

from support import all_bytes, copy_of, everything_in, put_back, sql
from support.faults import failing
from support.reader import recoverable
from support.threads import stopped

DRAFT, FINAL = {"kind": "draft"}, {"kind": "final"}
SESSION = "users/alice/openai-sessions/chat"

CALLS = {
    "matching": lambda memory, **how: memory.forget_matching(namespace="users/alice", filter=DRAFT, **how),
    "many": lambda memory, **how: memory.forget_many(["a", "b", "b"], namespace="users/alice", **how),
}
both = pytest.mark.parametrize("forget", CALLS.values(), ids=CALLS)


@pytest.fixture
def notes(memory):
    memory.write_many([("a", DRAFT), ("b", DRAFT), ("c", FINAL)], namespace="users/alice", subjects=["alice"])
    memory.write("a", DRAFT, namespace="users/bob", subjects=["bob"])


def left(memory):
    return ["/".join((*each.namespace[1:], each.key)) for each in memory.records()]


def outcome(receipt):
    return receipt.status, receipt.count


@both
def test_they_go_under_one_receipt_with_what_was_derived(memory, home, notes, forget):
    memory.write("sum", "of a", namespace="x/y", derived_from=[memory.get("a", namespace="users/alice").ref])
    old = copy_of(home / "data")
    assert {step.key for step in forget(memory, dry_run=True).steps} == {"a", "b", "sum"}
    assert memory.count() == 5

    receipt = forget(memory, reference="DSR-7")
    assert outcome(receipt) == ("erased", 3)
    assert receipt.cautions == ()
    assert memory.receipts() == [receipt]
    assert left(memory) == ["alice/c", "bob/a"]
    assert len(recoverable(old, home / "keys")) == 2
    assert not any(word in all_bytes(home) for word in (b"draft", b"alice"))
    assert all(finding.ok for finding in memory.doctor())
    assert outcome(forget(memory)) == ("absent", 0)


@both
def test_a_token_forgets_nothing_more(memory, notes, forget):
    receipt = forget(memory, idempotency_token="t")
    memory.write("a", DRAFT, namespace="users/alice")
    assert forget(memory, idempotency_token="t") == receipt
    with pytest.raises(InvalidInput, match="different forget"):
        memory.forget_matching(namespace="users/alice", filter=FINAL, idempotency_token="t")
    with pytest.raises(InvalidInput, match="different forget"):
        memory.forget_many(["a", "c"], namespace="users/alice", idempotency_token="t")
    assert left(memory) == ["alice/a", "alice/c", "bob/a"]


@both
def test_a_hold_keeps_them_however_often_it_is_asked(memory, notes, forget):
    hold = memory.hold(subject="alice")
    assert outcome(forget(memory)) == ("held", 2)
    assert outcome(forget(memory)) == ("held", 2)
    assert left(memory) == ["alice/c", "bob/a"]
    assert memory.count() == 2
    assert {receipt.status for receipt in memory.release(hold)} == {"erased"}


@both
def test_asking_again_after_one_was_cut_short_is_not_absent(memory, notes, forget):
    with failing("commit", after=1), pytest.raises(unghost.StorageError, match="is recorded"):
        forget(memory)
    assert outcome(memory.forget_matching(namespace="users/alice", filter={"kind": "other"})) == ("absent", 0)
    assert outcome(forget(memory)) == ("erased", 2)
    assert left(memory) == ["alice/c", "bob/a"]


@both
def test_a_late_write_does_not_bring_one_back(memory, notes, forget):
    mark = memory.mark()
    forget(memory)
    with pytest.raises(unghost.WriteRefused):
        memory.write("a", DRAFT, namespace="users/alice", since=mark)
    memory.write("c", FINAL, namespace="users/alice", since=mark)


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"namespace": "users"},
        {"subject": "alice"},
        {"namespace": "users", "subject": "alice", "filter": {}},
        {"filter": {"$and": []}},
        {"filter": {"$or": [{"kind": "draft"}, {}]}},
        {"filter": {"kind": {"$nin": []}}},
        {"filter": {"$not": {"kind": {"$in": []}}}},
        {"filter": {"kind": {"$contains": ""}}},
        {"filter": {"kind": {"contains": ""}}},
        {"filter": {"kind": "*"}},
        {"filter": {"user_id": None}},
        {"before": "2030-01-01T00:00"},
        {"filter": DRAFT, "reference": "her draft"},
        {"filter": DRAFT, "subject": "alice", "reference": "for alice"},
    ],
)
def test_a_condition_that_is_empty_or_would_be_signed_is_refused(memory, notes, asked):
    with pytest.raises(InvalidInput) as raised:
        memory.forget_matching(**asked)
    assert not any(word in everything_in(raised.value) for word in ("draft", "alice"))
    assert memory.count() == 4


@pytest.mark.parametrize("keys", [[], "ab", ["a", ""], None])
def test_keys_must_be_a_list_of_keys(memory, notes, keys):
    with pytest.raises(InvalidInput):
        memory.forget_many(keys, namespace="users/alice")
    assert memory.count() == 4


def test_a_record_must_meet_all_that_is_given(memory, notes, clock):
    memory.write("hers", DRAFT, namespace="users/bob", subjects=["alice"])
    clock.advance(10)
    memory.write("b", DRAFT, namespace="users/alice")
    receipt = memory.forget_matching(namespace="users/alice", subject="alice", filter=DRAFT, before=clock())
    assert left(memory) == ["alice/b", "alice/c", "bob/a", "bob/hers"]
    assert any("earlier versions" in each for each in receipt.not_covered)
    memory.forget_matching(namespace="users/bob", subject="alice")
    assert left(memory) == ["alice/b", "alice/c", "bob/a"]


def test_an_expired_record_goes_and_the_live_one_of_its_name_stays(memory, clock):
    memory.write("k", DRAFT, ttl="1m")
    clock.advance(61)
    memory.write("k", FINAL)
    assert outcome(memory.forget_matching(filter=DRAFT)) == ("erased", 1)
    assert memory.read("k") == FINAL


def test_a_damaged_record_keeps_the_case_open_until_it_is_forgotten(memory, home):
    memory.write("damaged", DRAFT)
    sql(home, "UPDATE records SET version = 2")  # Its seal no longer fits.
    memory.write_many([("a", DRAFT), ("c", FINAL)])
    assert outcome(memory.forget_matching(filter=DRAFT)) == ("unverified", 1)
    assert [each.code for each in memory.forget_many(["a", "none"], dry_run=True).cautions] == ["still-open"]
    memory.forget("damaged")
    assert memory.sweep().cases == ()
    assert memory.read("c") == FINAL


def test_a_record_that_only_a_newer_copy_has_keeps_the_case_open(memory, home, notes, clock):
    memory.close()
    old = copy_of(home / "data")
    with unghost.open(home, clock=clock) as newer:
        newer.write("later", DRAFT, namespace="users/alice")
        newer.forget("nothing")
    put_back(old, home / "data")
    with unghost.open(home, clock=clock) as restored:
        restored.finish_restore()
        assert outcome(CALLS["matching"](restored)) == ("unverified", 2)
        assert [each.code for each in restored.forget_matching(filter={"n": 1}).cautions] == ["still-open"]
        assert left(restored) == ["alice/c", "bob/a"]


def test_cautions(memory, notes):
    memory.write("both", DRAFT, namespace="users/alice", subjects=["alice", "bob"])
    assert [each.code for each in memory.forget_matching(subject="Alice", filter=DRAFT).cautions] == ["similar-name"]
    assert [each.code for each in memory.forget_matching(subject="alice", filter=DRAFT).cautions] == ["shared"]
    assert left(memory) == ["alice/c", "bob/a"]


def test_a_conversation_goes_whole_or_stays_whole(memory, clock):
    def say(session, number):
        memory.write(f"{number:012}", {"v": 1, "item": {"role": "user", "content": "Hello"}}, namespace=session)

    say(SESSION, 0)
    say(f"{SESSION}-2", 0)
    clock.advance(10)
    say(f"{SESSION}-2", 1)
    with pytest.raises(InvalidInput, match="part of a conversation"):
        memory.forget_matching(filter={"item.role": "user"})
    mark = memory.mark()
    assert outcome(memory.forget_matching(before=clock())) == ("erased", 1)
    assert memory.count() == memory.count(f"{SESSION}-2") == 2
    with pytest.raises(unghost.WriteRefused):
        memory.write("head", {"v": 1, "length": 1, "epoch": 0}, namespace=SESSION, since=mark)


def test_a_redaction_does_not_make_a_record_young(memory, clock):
    memory.write_many([("old", "Was in Zanzibar"), ("written again", "Was in Zanzibar")])
    clock.advance(1000)
    memory.forget_mentions("Zanzibar", everywhere=True)
    memory.write("written again", "At home")
    assert outcome(memory.forget_matching(before=clock() - 500)) == ("erased", 1)
    assert [record.key for record in memory.records()] == ["written again"]


def test_with_asyncio(home, notes):
    async def main():
        async with unghost.aopen(home) as memory:
            assert (await CALLS["matching"](memory)).count == 2
            assert (await memory.forget_many(["c"], namespace="users/alice")).count == 1
            return await memory.count(), await memory.namespaces(), await memory.subjects()

    assert asyncio.run(main()) == (1, [("users", "bob")], ["bob"])


def cautions(answer):
    return {each.code: each.count for each in answer.cautions}


@pytest.fixture(params=["under the lock", "ahead"])
def small_or_large(request, monkeypatch):
    if request.param == "ahead":
        monkeypatch.setattr(mentions, "_FEW", 0)


@pytest.mark.parametrize(
    ("wanted", "stored"),
    [
        ("42", 42),
        (42, "42"),
        ("true", True),
        ("ann@example.org", "Ann@Example.org "),
        ({"$in": ["7", "42"]}, [1, 42]),
        ({"$contains": "tea"}, "Tea, no milk"),
        ({"$contains": 42}, "order 42"),
        ({"$lt": "2030-01-01"}, 1_700_000_000),
        ({"$gte": 4}, "5"),
        (["ann", "bob"], "ann"),
        ({"$contains": "diabetes"}, [{"text": "has diabetes"}]),
        ({"$contains": "5550100"}, 15550100),
        ("Ann Lee", "Ann\u00a0 Lee"),
        ({"$eq": {"n": "42"}}, {"n": 42}),
        ({"$lt": "2030-01-01"}, "12/31/2099"),
    ],
)
def test_a_value_of_another_type_or_case_stays_and_is_a_near_miss(memory, small_or_large, wanted, stored):
    ref = memory.write("near", {"user": {"id": stored}})
    memory.write("far", {"user": {"id": None}})
    plan = memory.forget_matching(filter={"user.id": wanted}, dry_run=True)
    receipt = memory.forget_matching(filter={"user": {"id": wanted}})
    assert outcome(receipt) == ("absent", 0)
    assert cautions(receipt) == cautions(plan) == {"near-misses": 1}
    assert receipt.near_misses == plan.near_misses == (ref,)
    assert memory.count() == 2


def test_a_forget_that_matched_still_names_its_near_misses(memory, small_or_large):
    memory.write_many([("number", {"id": 42}), ("text", {"id": "42"}), ("other", {"id": 43})])
    receipt = memory.forget_matching(filter={"id": 42})
    assert outcome(receipt) == ("erased", 1)
    assert "This leaves out 1 record" in receipt.summary
    assert left(memory) == ["other", "text"]


@pytest.mark.parametrize(
    "wanted",
    [
        {"id": {"$ne": "42"}},
        {"id": {"$nin": ["4 2"]}},
        {"id": {"$ne": [41, 42]}},
        {"$not": {"id": "42"}},
        {"$not": {"$not": {"id": {"$ne": "42"}}}},
        {"$or": [{"id": {"$ne": "42"}}, {"size": {"$lt": 3}}]},
        {"$not": {"size": {"$gte": 3}}},
        {"userName": {"$ne": "ann"}},
    ],
)
def test_a_negation_leaves_the_record_that_it_means_to_spare(memory, small_or_large, wanted):
    spared = memory.write("spared", {"id": 42, "size": "big", "user_name": "ann"})
    memory.write("other", {"id": 43, "size": 1, "userName": "bob"})
    assert memory.forget_matching(filter=wanted).near_misses == (spared,)
    assert left(memory) == ["spared"]


def test_a_field_in_another_spelling_or_in_a_list_is_a_near_miss_and_a_number_that_is_too_small_is_not(memory):
    near = memory.write_many([("case", {"Stars": 5}), ("list", [{"stars": 5}]), ("text", {"stars": "5"})])
    memory.write_many([("small", {"stars": "4"}), ("goes", {"stars": 5})])
    receipt = memory.forget_matching(filter={"stars": {"$gte": 5}})
    assert outcome(receipt) == ("erased", 1)
    assert set(receipt.near_misses) == set(near)


def test_a_message_or_a_graphs_state_that_a_filter_may_mean_is_a_near_miss(memory):
    graphs = pytest.importorskip("langgraph.graph")
    from unghost.integrations.langgraph import UnghostSaver

    said = memory.write("0" * 12, {"v": 1, "item": {"role": "user", "content": "I have Diabetes"}}, namespace=SESSION)
    graph = graphs.StateGraph(TypedDict("State", {"email": str})).add_node("n", lambda state: {}).set_entry_point("n")
    saver = UnghostSaver(memory, subjects=lambda config: ["ann"])
    graph.compile(checkpointer=saver).invoke({"email": "ann@example.org"}, {"configurable": {"thread_id": "t"}})
    assert memory.forget_matching(filter={"content": {"$contains": "diabetes"}}).near_misses == (said,)
    assert "near-misses" in cautions(memory.forget_matching(filter={"email": "ann@example.org"}))
    assert "near-misses" not in cautions(memory.forget_matching(filter={"email": "bob@example.org"}))


def test_a_null_in_a_list_or_a_reference_that_repeats_a_field_is_refused(memory, notes):
    with pytest.raises(InvalidInput, match="null"):
        memory.forget_matching(filter={"user": {"$in": ["ann", None]}})
    with pytest.raises(InvalidInput, match="reference"):
        memory.forget_matching(filter={"emails": {"ann@example.org": True}}, reference="for ann@example.org")
    assert memory.count() == 4


@pytest.mark.parametrize(
    ("wanted", "unknown"),
    [
        ({"kind": "draft"}, 1),
        ({"meta": {"knid": "draft"}}, 1),
        ({"$or": [{"meta.kind": "draft"}, {"Meta.kind": "draft"}, {"x": 1}]}, 2),
        ({"meta.kind": "other", "n": {"gte": 1}}, 0),
    ],
)
def test_a_field_that_no_record_has_is_a_caution(memory, small_or_large, wanted, unknown):
    memory.write_many([("a", {"meta": DRAFT}), ("b", {"n": 1})], namespace="notes")
    plan = memory.forget_matching(namespace="notes", filter=wanted, dry_run=True)
    assert cautions(plan) == ({"unknown-field": unknown} if unknown else {})
    assert memory.forget_matching(namespace="notes", filter=wanted).cautions == plan.cautions


@pytest.mark.parametrize("path", ["pets[0].name", "pets[*].name", "pets[].name", "pets.0.name"])
def test_brackets_lead_into_a_list(memory, path):
    memory.write_many([("a", {"pets": [{"name": "Rex"}]}), ("b", {"pets": [{"name": "Tom"}]})])
    assert outcome(memory.forget_matching(filter={path: "Rex"})) == ("erased", 1)
    assert left(memory) == ["b"]


def test_a_large_scope_is_searched_without_the_lock_and_what_changed_is_searched_again(memory, other, monkeypatch):
    monkeypatch.setattr(mentions, "_FEW", 1)
    memory.write_many([("stays", FINAL), ("goes", DRAFT), ("turns", FINAL), ("escapes", DRAFT)])
    with stopped(lambda: memory.forget_matching(filter=DRAFT), mentions, "Cleared"):
        other.write_many([("new", DRAFT), ("turns", DRAFT), ("escapes", FINAL)])
    assert left(memory) == ["escapes", "stays"]


def test_a_key_that_finds_nothing_beside_others_is_a_caution(memory, notes):
    plan = memory.forget_many(["a", "typo", "other"], namespace="users/alice", dry_run=True)
    receipt = memory.forget_many(["a", "typo", "other"], namespace="users/alice")
    assert outcome(receipt) == ("erased", 1)
    assert cautions(receipt) == cautions(plan) == {"unmatched": 2}
    assert cautions(memory.forget_many(["a", "typo"], namespace="users/alice")) == {}


@pytest.mark.parametrize(
    "wanted", [{"knid": {"$ne": "final"}}, {"knid": {"$nin": ["final"]}}, {"$not": {"knid": "final"}}]
)
def test_the_negation_of_a_misspelt_field_takes_nothing(memory, notes, small_or_large, wanted):
    receipt = memory.forget_matching(namespace="users/alice", filter=wanted)
    assert outcome(receipt) == ("absent", 0)
    assert cautions(receipt) == {"near-misses": 3, "unknown-field": 1}
    assert outcome(memory.forget_matching(namespace="users/alice", filter={"$or": [wanted, DRAFT]})) == ("erased", 2)
    lacking = {"$or": [wanted, {"knid": {"$eq": None}}]}
    assert outcome(memory.forget_matching(namespace="users/alice", filter=lacking)) == ("erased", 1)
