"""Each forget and each record is counted once, and only where it belongs."""

import zipfile

import pytest

import unghost
from unghost.report import write

from support import DAY, ROOT, codes
from support.faults import failing


def counts(totals):
    return {outcome: (total.forgets, total.records) for outcome, total in totals.items() if total.forgets}


def test_outcomes_are_counted_apart(lived_in, made):
    report = made()
    expected = {"erased": (1, 3), "hidden": (1, 1), "held": (1, 2), "open": (1, 1), "absent": (1, 0)}
    assert counts(report.request_totals) == expected
    assert counts(report.expiry_totals) == {"erased": (1, 7)}
    assert {each.reference: each.outcome for each in report.requests} == {f"T-{name}": name for name in expected}
    assert [(hold.reference, hold.covers) for hold in report.holds] == [("LEGAL-1", "subject")]
    assert sum(band.requests for band in report.time_to_erasure.bands) == 1
    assert {check.result for check in report.ledger.checks} == {"passed"}
    assert report.attention == [
        "1 request still open, 1 past the deadline.",
        "1 request waiting for the release of a legal hold.",
        "1 expired record not yet swept.",
    ]
    assert "writers that bypass the guard" in report.not_covered["Receipts for guarded stores"]
    assert "unregistered copies of the keyring" in report.not_covered["Receipts for this store"]


def test_an_empty_home_claims_nothing(made):
    report = made()
    assert (report.complete, counts(report.request_totals), report.time_to_erasure) == (True, {}, None)


def test_a_request_counts_by_its_newest_receipt(memory, guard, clock, made):
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address", reference="T-1")
    (case,) = made().requests
    assert (case.outcome, case.status, case.owner, case.overdue) == ("open", "ghost", "privacy@example.com", False)
    assert "residue" in codes(case)
    assert (case.deadline - case.requested_at).days == 30
    clock.sleep(3 * DAY)
    guard.purge()
    report = made()
    assert (counts(report.request_totals), report.complete) == ({"erased": (1, 1)}, True)
    assert report.requests[0].receipt == memory.receipts("T-1")[-1].id
    assert [band.label for band in report.time_to_erasure.bands if band.requests] == ["1 to 7 days"]


def test_a_resumed_forget_counts_its_records_once(memory, made):
    memory.write_many([("a", 1), ("b", 2), ("c", 3)], subjects=["ann"])
    with failing("write"):
        assert not memory.forget_subject("ann", reference="T-1").complete
    assert memory.forget_subject("ann", reference="T-2").count == 3
    report = made()
    assert counts(report.request_totals) == {"erased": (2, 3)}
    assert [(each.records, each.repeated) for each in report.requests] == [(3, 3), (3, 0)]


def test_guarded_cases_that_share_a_record_count_it_once(guard, made):
    guard.write("address", "12 Alder Lane, Denver")
    assert [guard.forget("address").count, guard.forget("address").count] == [1, 1]
    assert counts(made().request_totals) == {"open": (2, 1)}


def test_a_guarded_forget_that_died_before_its_receipt_is_open(memory, home, clock, made):
    class Dying(dict):
        read, write = dict.get, dict.__setitem__

        def forget(self, key):
            raise KeyboardInterrupt

    with unghost.Guard(Dying(k="v"), home=home, clock=clock) as guard, pytest.raises(KeyboardInterrupt):
        guard.forget("k", reference="T-1")
    (case,) = made().requests
    assert (case.outcome, case.status, case.reference, case.receipt) == ("open", "quarantined", "T-1", None)


def test_a_release_turns_held_into_erased_and_the_wait_counts(memory, clock, made):
    memory.write("invoice", "v", namespace="billing")
    hold = memory.hold(namespace="billing", reference="LEGAL-1")
    memory.forget("invoice", namespace="billing")
    clock.sleep(40 * DAY)
    (case,) = made().requests
    assert (case.outcome, case.owner, (case.deadline - case.requested_at).days) == ("held", "finance@example.com", 2)
    memory.release(hold)
    report = made()
    assert (counts(report.request_totals), report.holds) == ({"erased": (1, 1)}, [])
    assert (report.time_to_erasure.longest_seconds, report.time_to_erasure.bands[-1].requests) == (40 * DAY, 1)


def test_shadows_last_until_the_sweep_or_the_release(memory, clock, made):
    memory.write_many([("a", 1), ("b", 2)], ttl="1d")
    memory.write("c", 3, ttl="2d", subjects=["ann"])
    memory.hold(subject="ann", reference="LEGAL-1")
    clock.sleep(5 * DAY)
    report = made()
    assert (report.shadows.unswept, report.shadows.held, report.complete) == (2, 1, False)
    assert (report.made_at - report.shadows.oldest_expired_at).days == 4
    memory.sweep()
    report = made()
    assert (report.shadows.unswept, report.shadows.held) == (0, 1)
    assert (report.requests, counts(report.expiry_totals)) == ([], {"erased": (1, 2)})


@pytest.mark.parametrize("fixture", ["format-1.zip", "format-1-guard.zip"])
def test_a_released_home_verifies(fixture, tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "fixtures" / fixture) as archive:
        archive.extractall(tmp_path / "old")
    with unghost.open(next((tmp_path / "old").rglob("keys")).parent, create=False) as memory:
        report = write(memory, tmp_path / "report.html")
        assert {each.receipt for each in report.requests} & {receipt.id for receipt in memory.receipts()}
        assert sum(each.outcome == "open" for each in report.requests) == len(memory.cases())
    assert {check.result for check in report.ledger.checks} == {"passed"}


def test_redactions_count_and_near_misses_show(memory, made, tmp_path):
    memory.write("profile", {"phone": "555 0100", "tz": "UTC"})
    memory.write_many([("a", "Ask Margarethe Lindqvist"), ("b", "Ask Margarethe Lindqvists")], namespace="notes")
    memory.redact("profile", ["phone"])
    receipt = memory.forget_mentions("Margarethe Lindqvist", namespace="notes")
    report = made()
    assert counts(report.request_totals) == {"erased": (2, 2)}
    assert [each.near_misses for each in report.requests] == [0, len(receipt.near_misses)] == [0, 1]
    assert "1 near miss" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_guarded_case_has_the_terms_of_its_namespace(guard, clock, made):
    guard.write("address", "12 Alder Lane, Denver", namespace="billing")
    guard.forget("address", namespace="billing")
    clock.sleep(3 * DAY)
    assert [(case.owner, case.overdue) for case in made().requests] == [("finance@example.com", True)]
