"""What a receipt says was checked, and that each part of the proof counts alone."""

import pytest

import unghost

from support import codes, set_policy, slot_of, sql
from support.faults import dropping_overwrites, failing
from support.journal_store import Journaled
from support.sides import needs_folder, on_server

IN_A_FILE = needs_folder("keys", "a key server fails in other ways")


@pytest.fixture(autouse=True)
def filled(memory):
    memory.write("k", {"name": "Odile", "n": 1})


def results(receipt):
    """Of the rows and of the keys."""
    checked = receipt.checked
    return checked[0].result, next(check.result for check in checked if "read back as" in check.result)


def test_an_ordinary_forget(memory):
    receipt = memory.forget("k")
    gaps = " ".join(receipt.not_covered)
    assert results(receipt) == ("1 removed", "1 of 1 keys read back as destroyed")
    assert ("paraphrases" in gaps, "key server" in gaps or "provider" in gaps) == (False, on_server("keys"))


def test_a_search_says_what_it_cannot_find(memory):
    assert "paraphrases" in " ".join(memory.forget_mentions("Odile", everywhere=True).not_covered)


def test_a_redaction(memory):
    assert results(memory.redact("k", "name"))[0] == "1 removed; 1 sealed again under new keys"


def test_a_forget_under_a_hold(memory):
    memory.hold(key="k")
    assert results(memory.forget("k")) == (
        "1 removed or put out of use",
        "0 of 1 keys read back as destroyed, and 1 kept for a legal hold",
    )


@IN_A_FILE
def test_a_marker_that_was_not_synced_attests_nothing(memory):
    with failing("sync"):
        receipt = memory.forget("k")
    assert codes(receipt) == ["no-attestation", "weak-status"]
    assert results(receipt)[1] == "failed; 1 of 1 keys read back as destroyed"


@IN_A_FILE
def test_a_sync_that_left_the_key_attests_nothing(memory):
    with dropping_overwrites(slot=0):
        receipt = memory.forget("k")
    assert codes(receipt) == ["key-retained", "no-attestation"]
    assert receipt.signals[0].reason.endswith("1 of 1 still in the keyring.")


@IN_A_FILE
def test_a_forget_that_destroyed_no_key_attests_nothing_while_another_lingers(memory):
    with dropping_overwrites(slot=0):
        memory.forget("k")
        assert codes(memory.forget("another")) == ["no-attestation"]
    assert (memory.cases(), [receipt.status for receipt in memory.receipts()[-2:]]) == ([], ["erased", "absent"])


@IN_A_FILE
def test_asking_twice_does_not_turn_nothing_into_erased(memory):
    with dropping_overwrites(slot=0):
        memory.forget("k"), memory.forget("another"), memory.forget("another")
    assert (memory.cases(), [each.status for each in memory.receipts()[-3:]]) == ([], ["erased", "absent", "absent"])


def test_a_search_that_found_nothing_but_had_a_gap_is_not_absent(memory, home):
    sql(home, "UPDATE records SET sealed = ?", b"\1\0")
    assert codes(memory.forget_mentions("Odile", everywhere=True)) == ["scan-inconclusive"]
    memory.forget("k")
    assert [receipt.status for receipt in memory.sweep().receipts] == ["absent"]


def test_a_dry_run_with_a_used_token_says_that_nothing_more_would_go(memory):
    memory.forget("k", idempotency_token="t")
    memory.write("k", "new")
    plan = memory.forget("k", idempotency_token="t", dry_run=True)
    assert (plan.count, plan.steps) == (1, ())


def test_a_gap_stays_until_the_last_of_its_keys_has_gone(memory, home):
    memory.write("other", 1)
    sql(home, "UPDATE records SET sealed = ?", b"\1\0")
    memory.forget_mentions("Odile", everywhere=True)
    memory.forget("k")
    assert [codes(case) for case in memory.sweep().cases] == [["scan-inconclusive"]]


@IN_A_FILE
def test_a_holds_mark_that_was_dropped_is_written_again(memory, home):
    memory.hold(key="k")
    with dropping_overwrites(slot=0):
        assert codes(memory.forget("k")) == ["legal-hold", "no-attestation", "weak-status"]
    assert ([codes(case) for case in memory.cases()], slot_of(home, 0)[0]) == ([["legal-hold"]], 2)


@IN_A_FILE
def test_one_lingering_key_is_enough_for_doubt_but_not_about_a_forget_that_found_its_own(memory):
    memory.write("other", 1)
    with dropping_overwrites(slot=0):
        assert [memory.forget(key).status for key in ("k", "other", "other")] == ["ghost", "erased", "unverified"]


@IN_A_FILE
@needs_folder("data", "the guard is given the folder")
def test_the_stores_sweep_leaves_a_guards_case_to_the_guard(memory, home, tmp_path, clock):
    store = Journaled(tmp_path / "store")
    store.write("k", "12 Alder Lane, Denver")
    with unghost.Guard(store, home=home, backups=[], clock=clock) as guard:
        assert guard.forget("k").status == "ghost"
        assert ([case.status for case in memory.sweep().cases], memory.finish_restore()) == (["ghost"], [])


@IN_A_FILE
def test_a_key_that_lingers_is_destroyed_again_although_its_case_is_closed(memory, home):
    set_policy(home, 'scope = "visibility"')
    with dropping_overwrites(slot=0):
        assert memory.forget("k").status == "hidden"
    assert (memory.cases(), slot_of(home, 0)[0]) == ([], 3)
