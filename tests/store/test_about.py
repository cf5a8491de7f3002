"""`forget_about`: only what a judge chose goes, and nothing is claimed of the rest."""

import asyncio
import threading
from dataclasses import replace

import pytest

import unghost
from unghost.extension import Extension, draft

from support import all_bytes, cautions, codes, contents, copy_of, damage_slot, everything_in, problems, sql
from support.reader import recoverable

ALICE = {"namespace": "users/alice", "subjects": ["alice"]}
HERS = {"condition": "She is diabetic", "dose": "Takes insulin", "refund": "A refund is agreed, call 303-555-0142"}
ABOUT = "that I am diabetic"


def choosing(*words):
    return lambda description, batch: [each for each in batch if any(word in each.text for word in words)]


HEALTH = choosing("diabetic", "insulin")


@pytest.fixture(autouse=True)
def people(memory):
    memory.write_many(HERS.items(), **ALICE)
    memory.write("condition", "He is diabetic", namespace="users/bob", subjects=["bob"])
    yield
    assert memory.read("condition", namespace="users/bob") == "He is diabetic"


def hers(memory):
    return {record.key: record.value for record in memory.records("users/alice")}


def yielded(home, copy):
    return str(recoverable(copy, home / "keys", try_every_key=False))


@pytest.mark.parametrize("scope", [{"subject": "alice"}, {"namespace": "users/alice"}])
def test_what_the_judge_chose_goes_in_one_receipt_that_claims_no_more(memory, home, scope):
    backup = copy_of(home / "data")
    receipt = memory.forget_about(ABOUT, judge=HEALTH, reference="T-1", **scope)
    assert (receipt.status, receipt.count, receipt.cautions, memory.receipts()) == ("erased", 2, (), [receipt])
    assert receipt.summary.startswith("What was chosen is erased")
    assert "whatever the judge was not shown, or did not choose" in receipt.not_covered
    assert list(hers(memory)) == ["refund"]
    assert ("insulin" in yielded(home, backup), "refund" in yielded(home, backup)) == (False, True)
    assert b"diabet" not in all_bytes(home / "data") + receipt.to_json().encode()
    assert unghost.verify_receipt(receipt.to_json(), memory.public_key()).complete
    assert problems(memory) == []


def test_none_of_these_is_an_answer(memory):
    memory.write("refund", "A refund is agreed", **ALICE)
    before = memory.records()
    receipt = memory.forget_about(ABOUT, subject="alice", judge=choosing())
    assert (receipt.status, memory.records()) == ("absent", before)
    assert receipt.summary == "Nothing was chosen, so nothing was forgotten. Anything stored on the matter stays."


def test_a_text_goes_wherever_it_is_mentioned_and_is_not_shown_again(memory):
    memory.write_many([(f"note-{number}", f"Ring 303 555 0142 at {number}") for number in range(40)], **ALICE)
    shown = []

    def judge(description, batch):
        shown.append([each.text for each in batch])
        return ["3035550142"] if any("0142" in each.text for each in batch) else []

    assert memory.forget_about("the number to ring", subject="alice", judge=judge).count == 41
    assert hers(memory)["refund"] == "A refund is agreed, call [redacted]"
    assert ["0142" in str(batch) for batch in shown] == [True, False, False]


def test_batches_hold_ten_what_was_accepted_steers_and_two_empty_ones_end_it(memory):
    others = [(f"other-{number}", f"Likes hobby{number} on weekends") for number in range(100)]
    chain = {"a": "Diabetic, so she needs metformin", **{f"b{n}": f"Metformin ran out on day{n}" for n in range(12)}}
    memory.write_many([*chain.items(), *others], **ALICE)
    sizes = []

    def judge(description, batch):
        sizes.append(len(batch))
        return choosing("etformin")(description, batch)

    assert memory.forget_about(ABOUT, subject="alice", judge=judge).count == 13
    assert set(sizes) == {10}
    assert len(sizes) <= 5


def broken(description, batch):
    yield batch[0]
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("judge", "error"),
    [
        (broken, ZeroDivisionError),
        (lambda _, batch: [batch[0], replace(batch[1], text="made up")], unghost.InvalidInput),
        (lambda _, batch: [batch[0], "He is"], unghost.InvalidInput),
        (lambda _, batch: [batch[0], "is"], unghost.InvalidInput),
        (lambda _, batch: [batch[0], 1], unghost.InvalidInput),
        (lambda _, batch: None, unghost.InvalidInput),
        (lambda _, batch: True, unghost.InvalidInput),
        (None, unghost.InvalidInput),
    ],
)
def test_a_judge_that_fails_or_returns_what_it_was_not_shown_changes_nothing(memory, judge, error):
    with pytest.raises(error) as raised:
        memory.forget_about(ABOUT, subject="alice", judge=judge)
    assert (hers(memory), memory.receipts()) == (HERS, [])
    assert "diabet" not in everything_in(raised.value)


def test_a_candidate_of_another_scope_is_refused(memory):
    bobs = []
    memory.forget_about(ABOUT, subject="bob", judge=lambda _, batch: bobs.extend(batch) or [], dry_run=True)
    with pytest.raises(unghost.InvalidInput, match="not shown"):
        memory.forget_about(ABOUT, subject="alice", judge=lambda _, batch: bobs)


@pytest.mark.parametrize(
    "arguments",
    [{"description": " "}, {"description": 7}, {"subject": None}, {"everywhere": True}, {"reference": "diabetes-7"}],
)
def test_bad_arguments(memory, arguments):
    with pytest.raises(unghost.InvalidInput):
        memory.forget_about(**{"description": ABOUT, "subject": "alice", "judge": HEALTH} | arguments)
    assert hers(memory) == HERS


def test_others_write_while_the_judge_thinks_and_what_changed_is_offered_again(memory, home):
    shown, backups = [], []

    def judge(description, batch):
        if not shown:
            backups.append(copy_of(home / "data"))
            writes = [("dose", "Takes the bus"), ("late", "More insulin"), ("condition", "Still diabetic")]
            writer = threading.Thread(target=memory.write_many, args=[writes], kwargs=ALICE)
            writer.start()
            writer.join(30)
        shown.append({each.text for each in batch})
        return HEALTH(description, batch)

    assert memory.forget_about(ABOUT, subject="alice", judge=judge).count == 2
    assert shown[1:] == [{"Takes the bus", "More insulin", "Still diabetic"}]
    assert hers(memory) == {"dose": "Takes the bus", "refund": HERS["refund"]}
    assert "insulin" not in yielded(home, backups[0])


@pytest.mark.parametrize("key", ["dose", "bystander"])
def test_a_scope_that_never_stands_still(memory, key):
    def judge(description, batch):
        version = getattr(memory.get(key, namespace="users/alice"), "ref", unghost.Ref("", 0)).version
        memory.write(key, f"{'insulin' if key == 'dose' else 'tea'} {version}", **ALICE)
        return HEALTH(description, batch)

    if key == "dose":
        with pytest.raises(unghost.VersionConflict):
            memory.forget_about(ABOUT, subject="alice", judge=judge)
        assert memory.receipts() == []
    else:
        assert memory.forget_about(ABOUT, subject="alice", judge=judge).count == 2


def test_an_earlier_version_with_the_fact_leaves_the_backups_and_a_bystanders_stays(memory, home):
    memory.write_many([("note", "Out of insulin"), ("tz", "UTC")], **ALICE)
    backup = copy_of(home / "data")
    memory.write_many([("note", "Out of milk"), ("tz", "Lima")], **ALICE)
    assert cautions(memory.forget_about(ABOUT, subject="alice", judge=HEALTH)) == {"backups-outdated": 1}
    assert ("insulin" in yielded(home, backup), "UTC" in yielded(home, backup)) == (False, True)


def test_a_key_and_the_names_of_fields_are_shown_and_searched(memory):
    memory.write_many([(f"other-{number}", "Likes tea") for number in range(40)], **ALICE)
    memory.write_many([("a", {"diabetic": True}), ("diabetes", "Type 1")], **ALICE)
    first = []
    memory.forget_about(ABOUT, subject="alice", judge=lambda _, batch: first.append(batch) or [])
    assert {(each.key, each.text) for each in first[0][:3]} == {
        ("a", '{"diabetic":true}'),
        ("diabetes", "Type 1"),
        ("condition", "She is diabetic"),
    }


def test_a_dry_run_a_token_lineage_and_a_hold(memory):
    memory.write("summary", "Unwell", derived_from=[memory.get("dose", namespace="users/alice").ref])
    assert memory.forget_about(ABOUT, subject="alice", judge=HEALTH, dry_run=True).count == 3
    hold = memory.hold(namespace="users/alice")
    receipt = memory.forget_about(ABOUT, subject="alice", judge=HEALTH, idempotency_token="t")
    assert (receipt.status, list(contents(memory))) == ("held", ["users/alice/refund", "users/bob/condition"])
    assert memory.forget_about(ABOUT, subject="alice", judge=broken, idempotency_token="t") == receipt
    assert [each.summary[:25] for each in memory.release(hold)] == ["What was chosen is erased"]


def test_what_has_expired_is_not_shown_and_a_damaged_record_keeps_it_from_erased(memory, home, clock):
    memory.write("old", "Old insulin", ttl="1h", **ALICE)
    clock.advance(3600)
    [(slot,)] = sql(home, "SELECT slot FROM records WHERE id = ?", bytes.fromhex(memory.write("x", 1, **ALICE).id))
    damage_slot(home, slot)
    with unghost.open(home, clock=clock) as other:  # A cluster's client that wrote the key still has it.
        receipt = other.forget_about(ABOUT, subject="alice", judge=HEALTH)
    assert (receipt.status, receipt.count, codes(receipt)) == ("unverified", 2, ["scan-inconclusive"])


def test_an_embedder_finds_other_words_and_sees_messages_only_on_request(memory, home):
    seen = []

    def embed(texts):
        seen.extend(texts)
        return [[1.0, 0.0] if "diabetic" in text or "glucose" in text else [0.0, 1.0] for text in texts]

    said = draft("000000000000", {"v": 1, "item": {"role": "user", "content": "My glucose"}}, "openai-sessions/1")
    private = draft("private", "Kept from the embedder", "users/alice", embed=False)
    Extension(memory).put([each.changed(subjects=["alice"]) for each in (said.unembedded(), private)])
    memory.write_many([("a", "High glucose"), *((f"other-{number}", f"tea{number}") for number in range(60))], **ALICE)
    with unghost.open(home, embed=embed) as embedding:
        options = {"subject": "alice", "judge": choosing("glucose"), "dry_run": True}
        first = []
        embedding.forget_about(ABOUT, subject="alice", judge=lambda _, batch: first.append(batch) or [])
        assert [each.text for each in first[0][:2]] == ["She is diabetic", "High glucose"]
        assert "My glucose" not in seen
        assert embedding.forget_about(ABOUT, embed_messages=True, **options).count == 2
    assert ("My glucose" in seen, "Kept from the embedder" in seen) == (True, False)


def test_a_slow_write_of_the_fact_does_not_outlive_it(home):
    def embed(texts):
        if texts == ["Needs more insulin"]:
            memory.forget_about(ABOUT, subject="alice", judge=HEALTH)
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory, pytest.raises(unghost.WriteRefused):
        memory.write("late", "Needs more insulin", **ALICE)


def test_an_async_judge(home):
    async def judge(description, batch):
        return HEALTH(description, batch)

    async def main():
        async with unghost.aopen(home) as memory:
            return await memory.forget_about(ABOUT, subject="alice", judge=judge)

    assert asyncio.run(main()).count == 2


def test_an_emptied_result_keeps_no_fields_name_or_flag(memory):
    item = {"type": "function_call_output", "call_id": "c1", "output": {"diabetic": True}}
    memory.write("0" * 12, {"v": 1, "item": item}, namespace="openai-sessions/chat", subjects=["alice"])
    assert memory.forget_about("diabetic", subject="alice", judge=lambda request, batch: batch).status == "erased"
    assert "diabetic" not in str(memory.export(subject="alice"))
