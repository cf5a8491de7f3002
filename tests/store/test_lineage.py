"""What was derived from a record goes with it."""

import random

import pytest

import unghost

from support import DAY, contents, copy_of, problems, put_back, sql
from support.faults import dropping_overwrites
from support.reader import recoverable

FORGETS = {
    "key": lambda memory: memory.forget("a", namespace="chats/one"),
    "namespace": lambda memory: memory.forget_namespace("chats/one"),
    "subject": lambda memory: memory.forget_subject("alice"),
}


@pytest.fixture
def refs(memory):
    return {
        "a": memory.write("a", {"text": "A", "n": 1}, namespace="chats/one", subjects=["alice"]),
        "b": memory.write("b", "B", namespace="chats/two", subjects=["bob"]),
    }


def summarise(memory, refs):
    refs["summary"] = memory.write("summary", "AB", namespace="notes", derived_from=[refs["a"], refs["b"]])
    [refs["chunk"]] = memory.write_many([{"key": "chunk", "value": "ab", "derived_from": [refs["summary"]]}])


def left(home, data):
    return recoverable(data, home / "keys", try_every_key=False)


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
def test_a_forget_takes_the_summary_and_its_chunk_and_leaves_the_other_source(memory, home, refs, forget):
    summarise(memory, refs)
    assert memory.get("chunk").subjects == ("alice", "bob")
    backup, receipt = copy_of(home / "data"), forget(memory)
    assert (receipt.status, receipt.count, left(home, backup)) == ("erased", 3, ["B"])
    assert (sql(home, "SELECT * FROM edges"), problems(memory)) == ([], [])


def test_nothing_cascades_upwards(memory, refs):
    summarise(memory, refs)
    assert memory.forget_namespace("notes").count == 2
    assert sorted(contents(memory)) == ["chats/one/a", "chats/two/b"]


def test_a_dry_run_says_what_would_go_and_why(memory, refs):
    summarise(memory, refs)
    plan = memory.forget_namespace("chats/one", dry_run=True)
    assert {step.key: (step.ref, step.derived_from) for step in plan.steps} == {
        "a": (refs["a"], None),
        "summary": (refs["summary"], refs["a"].id),
        "chunk": (refs["chunk"], refs["summary"].id),
    }
    assert (plan.count, len(contents(memory))) == (3, 4)


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
@pytest.mark.parametrize("restored", [False, True])
def test_expiry_does_not_cascade_and_a_later_forget_still_does(memory, home, clock, refs, forget, restored):
    summarise(memory, refs)
    memory.renew("a", "1d", namespace="chats/one")
    memory.renew("summary", "1d", namespace="notes")
    before = copy_of(home / "data")
    clock.advance(DAY)
    assert (memory.sweep().expired, memory.read("chunk")) == (2, "ab")
    if restored:
        put_back(before, home / "data")
        memory.finish_restore()
    receipt = forget(memory)
    assert (receipt.status, receipt.count, contents(memory)) == ("erased", 1, {"chats/two/b": "B"})


def test_a_subject_that_joined_the_source_later_reaches_the_summary(memory, clock, refs):
    summarise(memory, refs)
    memory.write("b", "B2", namespace="chats/two", subjects=["carol"], ttl="1d")
    clock.advance(DAY)
    memory.sweep()
    assert memory.forget_subject("carol").count == 2


@pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)
@pytest.mark.parametrize("knows_source", [True, False])
def test_restored_data_cascades_to_what_only_a_newer_copy_has(memory, home, forget, knows_source):
    older = copy_of(home / "data")
    refs = {"a": memory.write("a", "A", namespace="chats/one", subjects=["alice"]), "b": memory.write("b", "B")}
    older = copy_of(home / "data") if knows_source else older
    summarise(memory, refs)
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    assert forget(memory).status == "erased"
    assert left(home, newer) == ["B"]


def test_redaction_cascades_and_the_remainder_keeps_its_own_sources(memory, home, refs):
    note = memory.write("note", {"text": "A", "n": 1}, derived_from=[refs["b"]])
    memory.write("summary", "A", derived_from=[note])
    assert [step.action for step in memory.redact("note", ["text"], dry_run=True).steps] == ["redact", "forget"]
    assert memory.redact("note", ["text"]).count == 2
    assert (memory.read("note"), memory.read("summary")) == ({"n": 1}, None)
    assert (memory.forget("b", namespace="chats/two").count, memory.read("note")) == (2, None)


def test_a_new_key_alone_does_not_cascade_and_loses_no_edge(memory, refs):
    summarise(memory, refs)
    memory.write_many([("a", "Odile"), ("a", "A2")], namespace="chats/one")
    memory.write_many([("summary", "Odile"), ("summary", "AB2")], namespace="notes")
    assert memory.forget_mentions("Odile", everywhere=True).count == 0
    assert memory.get("summary", namespace="notes").ref.id != refs["summary"].id
    assert memory.forget("a", namespace="chats/one").count == 3


def test_sources_accumulate_and_may_form_a_loop(memory, refs):
    first = memory.write("summary", "A", derived_from=[refs["a"]])
    second = memory.write("summary", "AB", derived_from=[first, refs["b"]])
    memory.write("a", "A2", namespace="chats/one", derived_from=[second])
    assert memory.forget("b", namespace="chats/two").count == 3


def test_a_hold_on_a_summary_keeps_only_that(memory, home, refs):
    summarise(memory, refs)
    hold = memory.hold(namespace="notes")
    assert [memory.forget("a", namespace="chats/one").status, left(home, home / "data")] == ["held", ["AB", "B"]]
    assert memory.forget("a", namespace="chats/one").status == "held"
    memory.release(hold)
    assert left(home, home / "data") == ["B"]


@pytest.mark.parametrize("held", [False, True])
def test_deriving_from_a_forgotten_source_is_refused(memory, refs, held):
    if held:
        memory.hold(subject="alice")
    memory.forget_subject("alice")
    for source in (refs["a"], unghost.Ref(refs["b"].id, 2), unghost.Ref("0" * 32, 1)):
        with pytest.raises(unghost.WriteRefused):
            memory.write_many([("fine", 1), {"key": "late", "value": "A", "derived_from": [refs["b"], source]}])
    assert contents(memory) == {"chats/two/b": "B"}


@pytest.mark.parametrize("wrong", ["a", ["a"], 7, [unghost.Ref("a", 1)], [{"id": "0" * 32, "version": 1}]])
def test_sources_must_be_refs(memory, wrong):
    with pytest.raises(unghost.InvalidInput, match="derived_from"):
        memory.write("k", 1, derived_from=wrong)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_with_holds_expiry_and_restores_agree_with_a_plain_model(memory, home, clock, seed):
    rng, made, holds = random.Random(seed), {}, {}  # By key, which is also the value.
    forgotten, expired, destroyed, copies = set(), set(), set(), []

    def names_of(key):
        return {("key", key), ("namespace", made[key]["namespace"]), *(("subject", s) for s in made[key]["subjects"])}

    def any_name():
        return rng.choice(sorted(names_of(rng.choice(list(made)))))

    def arguments(kind, name):
        return {"key": name, "namespace": made[name]["namespace"]} if kind == "key" else {kind: name}

    def write(key):
        live = sorted(made.keys() - forgotten - expired)
        sources = rng.sample(live, min(len(live), rng.choice([0, 1, 2])))
        place = {"namespace": rng.choice("xyz"), "subjects": set(rng.sample("pqr", rng.choice([0, 0, 1])))}
        ttl = rng.choice([None, None, "1d"])
        ref = memory.write(key, key, ttl=ttl, derived_from=[made[each]["ref"] for each in sources], **place)
        place["subjects"].update(*(made[each]["subjects"] for each in sources))
        made[key] = place | {"ref": ref, "ttl": ttl, "above": set(sources).union(*(made[s]["above"] for s in sources))}

    def forget(kind, name):
        named = {key for key in made if (kind, name) in names_of(key)}
        reached = {key for key in made if named & {key, *made[key]["above"]}}
        again = bool(named & forgotten)
        forgotten.update(reached)
        call = {"key": memory.forget, "namespace": memory.forget_namespace, "subject": memory.forget_subject}[kind]
        status = call(**arguments(kind, name)).status
        waits = any(names_of(key) & set(holds.values()) for key in reached - destroyed)
        assert status in ({"held"} if waits else {"erased", "absent"}) or again

    write("first")
    for step in range(45):
        action = rng.choice(["write"] * 5 + ["forget", "forget", "hold", "release", "expire", "restore"])
        copies.append(copy_of(home / "data"))
        if action == "write":
            write(f"k{step}")
        elif action == "forget":
            forget(*any_name())
        elif action == "hold":
            name = any_name()
            holds[memory.hold(**arguments(*name))] = name
        elif action == "release" and holds:
            holds.pop(chosen := rng.choice(list(holds)))
            memory.release(chosen)
        elif action == "expire":
            clock.advance(DAY)
            expired.update(key for key in made if made[key]["ttl"])
            memory.sweep()
        elif action == "restore":  # To an old copy and back, since a hold cannot see what the data lacks.
            for copy in (rng.choice(copies), copies[-1]):
                put_back(copy, home / "data")
                memory.finish_restore()
        destroyed.update(key for key in forgotten | expired if not names_of(key) & set(holds.values()))
        assert set(contents(memory).values()) == made.keys() - forgotten - expired
        assert {line["value"] for line in memory.export()} == made.keys() - destroyed
    assert not destroyed & {value for copy in copies for value in left(home, copy)}
    for hold in holds:
        memory.release(hold)
    assert (memory.cases(), problems(memory)) == ([], [])


def test_a_source_that_waits_is_refused_before_its_key_is_marked(memory, refs):
    memory.hold(subject="alice")
    with dropping_overwrites():
        memory.forget("a", namespace="chats/one")
        with pytest.raises(unghost.WriteRefused):
            memory.write("late", "A", derived_from=[refs["a"]])


@pytest.mark.parametrize("name", ["subject", "key"])
def test_restored_data_cascades_through_a_source_that_expired_in_the_lost_part(memory, home, clock, refs, name):
    older = copy_of(home / "data")
    summarise(memory, refs)
    memory.write("b", "B2", namespace="chats/two", subjects=["carol"], ttl="1d")
    memory.renew("summary", "1d", namespace="notes")
    clock.advance(DAY)
    memory.sweep()
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    memory.finish_restore()
    receipt = memory.forget_subject("carol") if name == "subject" else memory.forget("b", namespace="chats/two")
    assert (receipt.status, left(home, newer)) == ("erased", [{"text": "A", "n": 1}])


def test_restored_data_knows_that_a_forgotten_source_has_a_summary_on_hold(memory, home, refs):
    memory.write("summary", "A", derived_from=[refs["a"]])
    older = copy_of(home / "data")
    memory.hold(key="summary")
    memory.forget("a", namespace="chats/one")
    put_back(older, home / "data")
    memory.finish_restore()
    assert memory.forget("a", namespace="chats/one").status == "held"


def test_an_expired_source_that_loses_its_key_to_a_search_still_cascades(memory, clock, refs):
    memory.write("summary", "A", derived_from=[refs["a"]])
    memory.write_many([("a", "Odile"), ("a", "A2")], namespace="chats/one", ttl="1d")
    clock.advance(DAY)
    assert memory.forget_mentions("Odile", everywhere=True).count == 0
    assert (memory.forget("a", namespace="chats/one").count, memory.read("summary")) == (1, None)


@pytest.mark.parametrize("summary", ["about Odile", "about her"])
def test_what_was_derived_from_a_redacted_record_gets_no_successor(memory, summary):
    source = memory.write("source", "met Odile")
    memory.write("summary", "Odile, at first"), memory.write("summary", summary, derived_from=[source])
    assert memory.forget_mentions("Odile", everywhere=True).count == 2
    assert contents(memory) == {"source": "met [redacted]"}
