import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import unghost
from unghost.rules.verdict import Attestation, Evidence, combine, judge
from unghost.rules.vocabulary import SIGNALS, SUMMARIES, Scope

from support import codes

PROOF = Evidence(attestation=Attestation.BOUND, backend_status="erased", converged=True, backups_declared=True)
FAULTS = [
    ({"held": True}, "legal-hold", "held"),
    ({"readable": True}, "readable", "ghost"),
    ({"residue": ("the log",)}, "residue", "ghost"),
    ({"tombstone_payload": True}, "tombstone-payload", "ghost"),
    ({"retained_keys": ("one",)}, "key-retained", "ghost"),
    ({"ttl_shadow": True}, "ttl-shadow", "ghost"),
    ({"retained_backups": ("nightly",)}, "backup-retained", "ghost"),
    ({"within_lag": True}, "within-lag", "quarantined"),
    ({"silent_nodes": ("replica 2",)}, "within-lag", "quarantined"),
    ({"attestation": Attestation.NONE}, "no-attestation", "unverified"),
    ({"attestation": Attestation.UNBOUND}, "unbound-attestation", "unverified"),
    ({"converged": False}, "replica-unconfirmed", "unverified"),
    ({"reads_pinned": True, "plaintext_replicas": ("standby",)}, "replica-unconfirmed", "unverified"),
    ({"backend_status": "deleted"}, "weak-status", "unverified"),
    ({"scan_gaps": ("a skipped file",)}, "scan-inconclusive", "unverified"),
    ({"backups_declared": False}, "backups-unknown", "unverified"),
    ({"restore_pending": True}, "restore-pending", "unverified"),
]


def test_full_proof_is_erased():
    verdict = judge(PROOF)
    assert (verdict.status, verdict.complete, verdict.signals) == ("erased", True, ())


def test_no_evidence_is_not_erasure():
    assert judge(Evidence()).status == "unverified"


def test_every_signal_has_a_case():
    assert {code for _, code, _ in FAULTS} == set(SIGNALS)


@pytest.mark.parametrize(("fault", "code", "status"), FAULTS)
def test_each_signal_alone_takes_erasure_away(fault, code, status):
    verdict = judge(replace(PROOF, **fault))
    assert (verdict.status, codes(verdict), verdict.complete) == (status, [code], False)
    assert verdict.signals[0].reason
    assert verdict.signals[0].next_step


@pytest.mark.parametrize(("fault", "code", "status"), FAULTS)
def test_visibility_counts_three_signals(fault, code, status):
    verdict = judge(replace(PROOF, **fault), Scope.VISIBILITY)
    counts = code in ("readable", "within-lag", "replica-unconfirmed")
    assert (verdict.status, codes(verdict)) == ((status, [code]) if counts else ("hidden", []))


@given(
    st.lists(
        st.sampled_from([row for row in FAULTS if row[1] != "readable"]), min_size=1, unique_by=lambda r: r[1][-8:]
    )
)
def test_the_first_status_wins_and_every_signal_is_listed(rows):
    verdict = judge(replace(PROOF, **{name: value for fault, _, _ in rows for name, value in fault.items()}))
    assert verdict.status == min(
        (status for _, _, status in rows), key=["held", "ghost", "quarantined", "unverified"].index
    )
    assert codes(verdict) == sorted(code for _, code, _ in rows)


def test_a_value_read_inside_the_lag_is_quarantined():
    verdict = judge(replace(PROOF, readable=True, within_lag=True))
    assert (verdict.status, codes(verdict)) == ("quarantined", ["readable", "within-lag"])


def test_a_silent_node_does_not_excuse_a_value_read_after_the_lag():
    verdict = judge(replace(PROOF, readable=True, silent_nodes=("replica 2",)))
    assert verdict.status == "ghost"
    assert "replica 2" in verdict.signals[1].reason


@pytest.mark.parametrize("scope", Scope)
def test_nothing_matched_is_absent(scope):
    verdict = judge(Evidence(matched=False, converged=True, backups_declared=True), scope)
    assert (verdict.status, verdict.complete, verdict.signals) == ("absent", True, ())


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"held": True}, "held"),
        ({"residue": ("the log",)}, "ghost"),
        ({"silent_nodes": ("replica 2",)}, "quarantined"),
        ({"converged": False}, "unverified"),
    ],
)
def test_absent_needs_every_copy(fault, status):
    assert judge(replace(PROOF, matched=False, **fault)).status == status


def test_what_is_merely_unknown_does_not_stop_absent():
    verdict = judge(Evidence(matched=False, converged=True, attestation=Attestation.UNBOUND))
    assert (verdict.status, codes(verdict)) == ("absent", ["backups-unknown"])


def test_the_lag_excuses_only_a_read():
    assert judge(replace(PROOF, within_lag=True, residue=("the log",))).status == "ghost"


def test_only_hearsay_is_called_so():
    assert ["claims" in judge(replace(PROOF, hearsay=each)).summary for each in (False, True)] == [False, True]


@pytest.mark.parametrize(("fault", "code", "status"), FAULTS)
def test_one_records_fault_is_that_of_all(fault, code, status):
    verdict = judge(combine([PROOF, replace(PROOF, **fault), PROOF]))
    assert (verdict.status, codes(verdict)) == (status, [code])


def test_a_record_that_did_not_match_needs_no_proof():
    nothing = Evidence(matched=False, reads_pinned=True, backups_declared=True)
    assert [judge(combine(parts)).status for parts in ([nothing, PROOF], [nothing] * 2)] == ["erased", "absent"]


@pytest.mark.parametrize("read_in_time", [False, True])
def test_one_records_lag_does_not_excuse_another_that_was_read_after_its_own(read_in_time):
    lagging = replace(PROOF, within_lag=True, readable=read_in_time)
    verdict = judge(combine([lagging, replace(PROOF, readable=True)]))
    assert (verdict.status, codes(verdict)) == ("ghost", ["readable", "within-lag"])
    alone = judge(combine([lagging, PROOF]))
    assert (alone.status, "every record" in alone.signals[-1].reason) == ("quarantined", False)


def test_only_erased_is_called_erasure():
    assert [status for status, sentence in SUMMARIES.items() if "eras" in sentence] == ["erased"]
    assert [status for status in unghost.Status if status.complete] == ["absent", "waived", "hidden", "erased"]


@pytest.mark.parametrize("kind", [unghost.ForgetVerificationError, unghost.ErasureRetentionViolation])
def test_verdict_errors_cross_processes(kind):
    error = pickle.loads(pickle.dumps(kind(judge(Evidence()))))
    assert isinstance(error, RuntimeError)
    assert isinstance(error, unghost.Error)
    assert error.verdict == judge(Evidence())
