"""Whatever `forget_mentions` calls erased is gone from earlier copies too, and the rest is as it was."""

import json

import pytest

import unghost

from support import (
    DAY,
    all_bytes,
    codes,
    contents,
    copy_of,
    everything_in,
    posix_only,
    problems,
    put_back,
    set_policy,
    sql,
)
from support.crashes import each_crash
from support.reader import payloads, recoverable

NAME = "Odile Marchetti"


@pytest.fixture
def left(home):
    """All that the live keys yield from the data, and from the copies of it that are given."""

    def read(*copies):
        found = [list(payloads(data, home / "keys", try_every_key=False)) for data in (home / "data", *copies)]
        return str(found).lower()

    return read


def reasons(receipt):
    assert (receipt.status, codes(receipt).count("scan-inconclusive") > 0) == ("unverified", True)
    return " ".join(signal.reason for signal in receipt.signals)


def test_mentions_go_from_every_copy_and_the_rest_stays(memory, home):
    note = {"text": "Lunch with ODILE  MARCHETTI at 8:50", "odile_marchetti": 3035550142, "n": 1.5}
    memory.write("note", note, namespace="a/b", subjects=["s1"], ttl="30d")
    bystander = memory.write("other", "Odile Roux", namespace="a")
    memory.write("outside", NAME, namespace="ab")
    before, copy = memory.get("note", namespace="a/b"), copy_of(home / "data")

    receipt = memory.forget_mentions([NAME, "+1 303 555 0142"], namespace="a", reference="T-1")

    assert (receipt.status, receipt.count, receipt.reference) == ("erased", 1, "T-1")
    after = memory.get("note", namespace="a/b")
    assert after.value == {"text": "Lunch with [redacted] at 8:50", "[redacted]": "[redacted]", "n": 1.5}
    assert (after.subjects, after.created_at, after.expires_at) == (("s1",), before.created_at, before.expires_at)
    assert memory.get("other", namespace="a").ref == bystander
    assert recoverable(copy, home / "keys") == [NAME, "Odile Roux"]
    assert any("paraphrase" in each for each in unghost.verify_receipt(receipt, memory.public_key()).not_covered)
    assert memory.forget_mentions([NAME, "+1 303 555 0142"], namespace="a").status == "absent"
    assert problems(memory) == []


def test_a_subject_is_a_scope_across_namespaces(memory):
    memory.write("k", NAME, namespace="a", subjects=["s1"])
    memory.write("k", NAME, namespace="b", subjects=["s1", "s2"])
    memory.write("k", NAME, namespace="c", subjects=["s2"])
    assert memory.forget_mentions(NAME, subject="s1").count == 2
    assert contents(memory) == {"a/k": "[redacted]", "b/k": "[redacted]", "c/k": NAME}
    assert memory.forget_mentions(NAME, subject="nobody").status == "absent"
    assert memory.forget_mentions(NAME, namespace="c/below").status == "absent"


def test_a_record_goes_whole_if_its_key_matches_or_on_request(memory, home, left):
    memory.write_many([("card:odile-marchetti", "likes tea"), ("note", f"met {NAME}"), ("other", "kept")])
    copy = copy_of(home / "data")
    assert memory.forget_mentions("Marchetti", everywhere=True, dry_run=True).count == 2
    assert memory.forget_mentions("card", everywhere=True).count == 1
    assert memory.forget_mentions(NAME, everywhere=True, redact=False).count == 1
    assert contents(memory) == {"other": "kept"}
    assert "odile" not in left(copy)


def test_an_earlier_version_goes_without_being_counted_or_cascading(memory, home, left):
    memory.write("note", f"met {NAME}")
    copy = copy_of(home / "data")
    source = memory.write("note", "met somebody", vector=[1, 0])
    memory.write("summary", "a meeting", derived_from=[source])
    assert "odile" in left(copy)

    receipt = memory.forget_mentions(NAME, everywhere=True, max_records=0)

    assert (receipt.count, receipt.complete) == (0, True)
    assert "odile" not in left(copy)
    assert contents(memory) == {"note": "met somebody", "summary": "a meeting"}
    assert memory.search(vector=[1, 0])[0].key == "note"
    rekeyed = memory.get("note").ref
    memory.forget_mentions(NAME, everywhere=True)
    assert memory.get("note").ref == rekeyed
    assert memory.forget("note").count == 2


def test_expired_records_are_searched_and_not_revived(memory, home, clock, left):
    memory.write_many([("old", NAME), ("replaced", NAME)], ttl="1d")
    clock.advance(2 * DAY)
    memory.write("replaced", "new")
    copy = copy_of(home / "data")
    receipt = memory.forget_mentions(NAME, everywhere=True)
    assert (receipt.status, receipt.count, contents(memory)) == ("erased", 2, {"replaced": "new"})
    assert "odile" not in left(copy)


@pytest.mark.parametrize("forgotten_first", [False, True])
def test_a_hold_keeps_a_mention_until_its_release(memory, left, forgotten_first):
    memory.write("note", f"met {NAME}", subjects=["s1"])
    hold = memory.hold(subject="s1", reference="L-1")
    if forgotten_first:
        memory.forget_subject("s1")
    assert memory.forget_mentions(NAME, subject="s1").status == "held"
    assert "odile" not in str(contents(memory)).lower()
    assert NAME in str(list(memory.export(subject="s1")))
    memory.release(hold)
    assert "odile" not in left()


def test_an_earlier_version_that_a_hold_keeps_is_not_absent(memory):
    memory.write("note", NAME)
    memory.write("note", "nobody")
    memory.hold(key="note", reference="L-1")
    assert memory.forget_mentions(NAME, everywhere=True).status == "held"


def test_the_limit_counts_derived_records_and_refuses_before_any_change(memory):
    source = memory.write("note", f"met {NAME}")
    memory.write("summary", "met a friend", derived_from=[source])
    with pytest.raises(unghost.InvalidInput, match="2 records, and the limit is 1"):
        memory.forget_mentions(NAME, everywhere=True, max_records=1)
    plan = memory.forget_mentions(NAME, everywhere=True, dry_run=True)
    assert sorted((step.key, step.action) for step in plan.steps) == [("note", "redact"), ("summary", "forget")]
    assert (memory.get("note").ref, list(memory.receipts())) == (source, [])
    assert memory.forget_mentions(NAME, everywhere=True, max_records=2).count == 2
    assert contents(memory) == {"note": "met [redacted]"}


def test_near_misses_name_the_records_as_they_now_are(memory):
    memory.write_many([("near", "Maplewood"), ("both", "Maple, Maplewood"), ("updated", "x"), ("hit", "Maple")])
    memory.write("updated", "Maplewood")
    assert len(memory.forget_mentions("Maple", everywhere=True, dry_run=True).near_misses) == 3
    receipt = memory.forget_mentions("Maple", everywhere=True)
    assert {each.key for each in memory.records() if each.ref in receipt.near_misses} == {"near", "both", "updated"}
    assert memory.read("both") == "[redacted], Maplewood"


@pytest.mark.parametrize(
    ("where", "word"), [({"namespace": "users/odile"}, "namespace"), ({"subjects": ["odile@example.com"]}, "subject")]
)
def test_a_name_that_stays_readable_is_not_called_erased(memory, where, word):
    memory.write_many([("a", "Odile likes tea"), ("b", "likes jazz")], **where)
    assert word in reasons(memory.forget_mentions("Odile", everywhere=True))
    assert sorted(contents(memory).values()) == ["[redacted] likes tea", "likes jazz"]
    assert word in reasons(memory.forget_mentions("Odile", everywhere=True))
    memory.forget_mentions(["tea", "jazz"], everywhere=True)  # New keys for the records, and the name still there.
    assert len(memory.sweep().cases) == 2
    memory.forget_namespace("users/odile") if word == "namespace" else memory.forget_subject("odile@example.com")
    assert memory.sweep().cases == ()


def test_a_name_that_goes_with_its_last_record_is_no_gap(memory, left):
    memory.write("a", "Odile likes tea", namespace="users/odile", subjects=["odile"])
    assert memory.forget_mentions("Odile", everywhere=True, redact=False).status == "erased"
    assert "odile" not in left()


def test_a_damaged_record_is_a_gap_and_its_neighbours_are_redacted(memory, home):
    damaged = memory.write("a", NAME)
    memory.write("b", NAME)
    sql(home, "UPDATE records SET sealed = ? WHERE id = ?", b"\1\0", bytes.fromhex(damaged.id))
    assert "damaged" in reasons(memory.forget_mentions(NAME, everywhere=True))
    assert memory.read("b") == "[redacted]"


def test_restored_data_cannot_vouch_for_what_a_newer_copy_has(home):
    with unghost.open(home) as memory:
        memory.write_many([("a", NAME), ("gone", 1)])
    older = copy_of(home / "data")
    with unghost.open(home) as memory:
        memory.write("later", NAME)
        memory.forget("gone")
    put_back(older, home / "data")
    with unghost.open(home) as memory:
        assert "newer copy" in reasons(memory.forget_mentions(NAME, everywhere=True))
        memory.finish_restore()
        assert len(memory.sweep().cases) == 1
        memory.finish_restore(discard_newer=True)
        assert memory.sweep().cases == ()


@posix_only
def test_a_crash_leaves_all_of_it_done_or_none(home):
    with unghost.open(home) as memory:
        memory.write_many([("a", f"met {NAME}"), (NAME, "tea"), ("updated", NAME), ("other", "kept")])
        copy = copy_of(home / "data")
        memory.write("updated", "new")
        before = contents(memory)
    after = {"a": "met [redacted]", "updated": "new", "other": "kept"}
    for crashed, _ in each_crash(home, lambda at: unghost.open(at).forget_mentions(NAME, everywhere=True)):
        with unghost.open(crashed) as memory:
            assert contents(memory) in (before, after)
            assert memory.forget_mentions(NAME, everywhere=True).complete
            assert contents(memory) == after
        assert recoverable(copy, crashed / "keys", try_every_key=False) == ["kept"]


def test_a_token_repeats_its_receipt_and_nothing_keeps_the_text(memory, home):
    memory.write("a", NAME)
    first = memory.forget_mentions([NAME], everywhere=True, idempotency_token=NAME)
    memory.write("b", NAME)
    assert memory.forget_mentions(NAME, everywhere=True, idempotency_token=NAME) == first
    assert memory.forget_mentions(NAME, everywhere=True, idempotency_token=NAME, dry_run=True).count == 1
    with pytest.raises(unghost.InvalidInput, match="different forget"):
        memory.forget_mentions("another text", everywhere=True, idempotency_token=NAME)
    assert memory.read("b") == NAME
    assert b"marchetti" not in (all_bytes(home) + repr(first._statement).encode()).lower()


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (NAME, {}),
        (NAME, {"namespace": ()}),
        (NAME, {"namespace": ""}),
        (NAME, {"subject": ""}),
        (NAME, {"everywhere": "no"}),
        (NAME, {"namespace": "x", "subject": "y"}),
        (NAME, {"namespace": "x", "everywhere": True}),
        *((NAME, {"everywhere": True, "max_records": limit}) for limit in (-1, 1.5, True)),
        ({NAME: "name"}, {"everywhere": True}),
        (NAME, {"everywhere": True, "reference": "re: odile_marchetti"}),
        ([NAME, "303-555-0142"], {"everywhere": True, "reference": "call +13035550142"}),
        ([NAME, "OM"], {"everywhere": True}),
        ([NAME, ""], {"everywhere": True, "allow_short": True}),
        ([NAME, 3035550142], {"everywhere": True}),
        ([NAME * 1000], {"everywhere": True}),
        ([NAME] * 10_001, {"everywhere": True}),
        ([], {"everywhere": True}),
        (None, {"everywhere": True}),
    ],
    ids=lambda given: json.dumps(given)[:40],
)
def test_a_bad_request_changes_nothing_and_repeats_no_text(memory, texts, options):
    memory.write("a", NAME)
    with pytest.raises(unghost.InvalidInput) as refusal:
        memory.forget_mentions(texts, **options)
    assert "odile" not in everything_in(refusal.value).lower()
    assert (contents(memory), list(memory.receipts())) == ({"a": NAME}, [])


def test_a_value_that_the_markers_would_make_too_large_goes_whole(memory, monkeypatch):
    monkeypatch.setattr("unghost.store.erasure.mentions.MAX_VALUE_BYTES", 30)
    memory.write_many([("large", "Ann Ann Ann Ann"), ("small", "Ann")])
    assert memory.forget_mentions("Ann", everywhere=True).count == 2
    assert contents(memory) == {"small": "[redacted]"}


def test_a_version_that_a_rollback_by_hand_undid_is_erased_too_and_only_once(memory, home):
    memory.write("k", "harmless")
    older = copy_of(home / "data")
    memory.write("k", "Ilse Brandt")
    memory.forget("moves the ledger")
    newer = copy_of(home / "data")
    put_back(older, home / "data")
    memory.finish_restore()
    memory.forget_mentions("Ilse Brandt", everywhere=True)
    assert (recoverable(newer, home / "keys"), memory.read("k")) == ([], "harmless")
    ref = memory.get("k").ref
    memory.forget_mentions("somebody else", everywhere=True)
    assert memory.get("k").ref == ref


@posix_only
def test_a_version_in_a_newer_copy_goes_although_the_clock_was_set_back(home, memory, clock):
    memory.write("k", "first")
    old = copy_of(home / "data")
    memory.write("k", "Call Carol Jones")
    memory.forget("something else")
    newer = copy_of(home / "data")
    clock.advance(-DAY)
    put_back(old, home / "data")
    memory.finish_restore()
    assert memory.forget_mentions("Carol Jones", everywhere=True).complete
    assert (recoverable(newer, home / "keys"), memory.read("k")) == ([], "first")


def test_a_name_is_a_gap_while_any_of_its_records_stays(memory):
    memory.write_many([("a", "Odile likes tea"), ("b", "likes jazz")], namespace="users/odile")
    assert "namespace" in reasons(memory.forget_mentions("Odile", everywhere=True, redact=False))


def test_unghosts_own_records_are_not_searched(memory):
    memory.hold(subject="Odile")
    assert memory.forget_mentions("Odile", everywhere=True).status == "absent"


def test_a_record_that_is_past_its_maximum_age_is_not_written_again(memory, home, clock):
    memory.write("old", NAME)
    clock.advance(2 * DAY)
    set_policy(home, 'max_age = "1d"')
    assert [step.key for step in memory.forget_mentions(NAME, everywhere=True, dry_run=True).steps] == [None]
    assert memory.forget_mentions(NAME, everywhere=True).count == 1
    assert sql(home, "SELECT count(*) FROM records") == [(0,)]


@pytest.mark.parametrize("replacement", ["written", "forgotten"])
def test_a_clock_that_was_set_back_does_not_revive_a_replaced_record(memory, clock, replacement):
    memory.write("k", f"met {NAME}", ttl="1d")
    clock.advance(2 * DAY)
    memory.write("k", "new", subjects=["s1"])
    if replacement == "forgotten":
        memory.forget_subject("s1")
    clock.advance(-2 * DAY)
    assert memory.forget_mentions(NAME, everywhere=True).count == 1
    assert memory.read("k") == ("new" if replacement == "written" else None)


def test_a_remainder_gets_no_expiry_from_a_later_policy(memory, home):
    memory.write("k", f"met {NAME}")
    set_policy(home, 'ttl = "1d"')
    memory.forget_mentions(NAME, everywhere=True)
    assert memory.get("k").expires_at is None
