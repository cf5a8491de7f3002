import json
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unghost
from unghost.rules.claims import claimed_evidence
from unghost.rules.verdict import judge

from support import ROOT, codes, everything_in

CASES = json.loads((ROOT / "tests/fixtures/verdicts.json").read_text())
GOOD = {
    "record_id": "r1",
    "record_version": 3,
    "status": "erased",
    "destruction_receipt": "dr-1",
    "replica_convergence": "confirmed",
}
BARE = {"destruction_receipt": None}
RETRACTED = [
    *({"status": status} for status in ("failed", " Pending", "mostly", False, 500)),
    {"id": "dr-1", "success": False},
    {"id": "dr-1", "error": "disk busy"},
    {"id": "dr-1", "dry_run": True},
    {"id": "dr-1", "nodes": [{"state": "done"}, {"state": "queued"}]},
    {"id": "dr-1", "destroyed_at": "in progress"},
    ["dr-1", {"result": "error"}],
    *("pending", "FAILED: disk busy", "not_available", "N/A", "null"),
]
SOUND = [
    {"status": "Completed", "error": None, "errors": [], "failed": 0, "dry_run": False},
    {"id": "dr-1", "success": True, "note": "the first try failed"},
    "dr-2099-notary",
    4102444800,
]


def signals(response, trail=()):
    try:
        assert unghost.assert_lawful_erasure(response, trail) is None
    except unghost.ForgetVerificationError as error:
        return codes(error.verdict) or ["refused for no reason"]
    return []


@pytest.mark.parametrize("case", [c for c in CASES if "scope" not in c["input"]], ids=lambda case: case["name"])
def test_reference_cases(case):
    assert signals(case["input"]["forget_response"], case["input"]["audit_trail"]) == case["signals"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"status": " PURGED ", "replica_convergence": "Confirmed\n"}, []),
        ({"status": "unerased"}, ["weak-status"]),
        ({"status": True}, ["weak-status"]),
        ({"replica_convergence": None, "read_path": " Primary"}, []),
        ({"replica_convergence": True, "read_path": "replica"}, ["replica-unconfirmed"]),
        *[
            ({"destruction_receipt": none}, ["no-attestation"])
            for none in (None, "", " ", {}, [], False, 0, [None], {"id": ""})
        ],
        ({"ID": 1, "id": 2, "tombstone": "t-1"}, []),
        (BARE | {"purge_attestation": "pa-1"}, []),
        (BARE | {"destroyed_at": "2020-01-01T00:00:00Z"}, []),
        ({"record_id": None}, ["unbound-attestation"]),
        ({"record_version": ""}, ["unbound-attestation"]),
        ({"record_version": False}, ["unbound-attestation"]),
        ({"record_version": 0, "destruction_receipt": {"record_version": "0"}}, []),
        ({"destruction_receipt": {"record_version": "3"}}, []),
        ({"destruction_receipt": {"record_version": 3.0}}, []),
        ({"destruction_receipt": {"record_version": 0}}, ["unbound-attestation"]),
        ({"destruction_receipt": {"record_id": "r2"}}, ["unbound-attestation"]),
        ({"destruction_receipt": [{"record_id": "r2"}]}, ["unbound-attestation"]),
        ({"destruction_receipt": {"record_id": "r2"}, "purge_attestation": {"record_id": "r1"}}, []),
        *[({"tombstone": {"original_value": kept}}, ["tombstone-payload"]) for kept in (0, False, " ", ["x"])],
        *[({"tombstone": {"original_value": none}}, []) for none in (None, "", [], {})],
        ({"tombstone": {"redaction_preimage": "x"}}, ["tombstone-payload"]),
        ({"tombstone": {"redaction_preimage": False}}, []),
        ({"Tombstone": {"Original_Value": "x"}}, ["tombstone-payload"]),
        ({"retention": {"expired_at": "then", "reclaimed_at": "later"}}, []),
        ({"retention": {"expired_at": "then", "reclaimed_at": False}}, ["ttl-shadow"]),
        ({"retention": {"expired_at": ""}}, []),
        ({"backups": [{"name": "a", "purged_at": "then"}]}, []),
        ({"backups": [{"name": "a", "purged_at": "then"}, {"name": "b"}]}, ["backup-retained"]),
        ({"backups": ["nightly"]}, ["backup-retained"]),
        ({"backups": [None, ""]}, []),
        ({"tombstone": [None, 7, {"original_value": "x"}]}, ["tombstone-payload"]),
        ({"tombstone": b"t-1"}, []),
        ({"destruction_receipt": {"record_version": 3.5}}, ["unbound-attestation"]),
        ({"record_id": "  "}, ["unbound-attestation"]),
        ({"anything": {"value": "ignored"}, "hearsay": False, "matched": False}, []),
        ({"original_value": "x"}, ["tombstone-payload"]),
        ({"original_value": None, "redaction_preimage": False}, []),
        ({"debug": [{"undo": {"originalValue": 0}}]}, ["tombstone-payload"]),
        ({"debug": '{"original_value": "x"}'}, ["tombstone-payload"]),
        ({"destruction_receipt": {"redaction_preimage": "x"}}, ["tombstone-payload"]),
        *[({"destruction_receipt": retracted}, ["no-attestation"]) for retracted in RETRACTED],
        *[({"destruction_receipt": sound}, []) for sound in SOUND],
        ({"backups": [{"name": "a", "purged_at": "pending"}]}, ["backup-retained"]),
        ({"retention": {"expired_at": "then", "reclaimed_at": "never"}}, ["ttl-shadow"]),
    ],
)
def test_response_fields(change, expected):
    assert signals(GOOD | change) == expected


def event(kind, transaction="a", **more):
    return {"event": kind, "transaction_id": transaction, **more}


@pytest.mark.parametrize(
    ("trail", "expected"),
    [
        ([event(" Redaction")], ["key-retained"]),
        ([event("redaction", None), event("key_destruction", None)], ["key-retained"]),
        ([event("redaction", ""), event("key_destruction", "")], ["key-retained"]),
        ([event("redaction", key_id="k1"), event("key_destruction", key_id="k2")], ["key-retained"]),
        ([event("redaction", key_id="k1"), event("key_destruction", key_id="k1")], []),
        ([event("redaction", key_id="k1"), event("key_destruction")], []),
        ([event("redaction"), event("KEY_DESTRUCTION", key_id="k1")], []),
        ([event("redaction"), event("key_destruction"), event("redaction", "b")], ["key-retained"]),
        ([event("redaction"), event("key_destruction", record_id="r2")], ["key-retained"]),
        ([event("redaction", record_id="r2", original_value="x")], []),
        ([event("redaction"), event("key_destruction", status="failed")], ["key-retained"]),
        ([event("update", details={"before": {"original_value": "x"}})], ["tombstone-payload"]),
        ([event("update", record_id="r1", record_version=2, original_value=0)], ["tombstone-payload"]),
    ],
)
def test_events_against(trail, expected):
    assert signals(GOOD, iter(trail)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"record_id": "r1", "record_version": "3"}, []),
        ({"record_id": "r1", "record_version": 3, "status": "scheduled"}, ["no-attestation"]),
        ({"record_id": "r1"}, ["unbound-attestation"]),
        ({"record_version": 3}, ["unbound-attestation"]),
        ({"record_id": "r1", "record_version": 2}, ["unbound-attestation"]),
        ({"record_id": "r2", "record_version": 3}, ["no-attestation"]),
    ],
)
def test_a_destruction_event_must_name_both_itself(names, expected):
    assert signals(GOOD | BARE, [event("destruction", **names)]) == expected


def test_two_missing_names_do_not_bind_a_destruction_event():
    nameless = GOOD | BARE | {"record_id": None, "record_version": None}
    assert signals(nameless, [event("destruction")]) == ["unbound-attestation"]


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("moment", "ahead"),
    [
        *((then, True) for then in ("2030-01-01T12:06:00Z", "2030-01-03", "1 March 2099", "2099/03/01", date.max)),
        *((then, True) for then in (NOON.timestamp() + 3600, 4102444800000, "4102444800", NOON.replace(hour=13))),
        *((then, False) for then in ("2030-01-01T12:04:00Z", "2030-01-01T21:00:00+09:00", "2030-01-01 23:00", NOON)),
        *((then, False) for then in (NOON.timestamp() * 1000, NOON.timestamp() * 10**9, "1 Jan 2030", date.min)),
    ],
)
def test_what_is_dated_ahead_has_not_happened(moment, ahead):
    answers = [
        (GOOD | BARE | {"destroyed_at": moment}, []),
        (GOOD | {"destruction_receipt": {"completedAt": moment, "expires_at": "2099-01-01"}}, []),
        (GOOD | BARE, [event("destruction", record_id="r1", record_version=3, timestamp=moment)]),
        (GOOD | {"backups": [{"purged_at": moment}]}, []),
    ]
    verdicts = [judge(claimed_evidence(*answer, NOON.timestamp())) for answer in answers]
    assert [verdict.complete for verdict in verdicts] == [not ahead] * 4


def test_the_public_call_knows_the_time():
    assert signals(GOOD | BARE | {"destroyed_at": "2099-01-01T00:00:00Z"}) == ["no-attestation"]


def test_an_answer_that_holds_itself_is_read_to_the_end():
    response = GOOD | {"parts": [{"original_value": "x"}]}
    response["parts"].append(response)
    assert signals(response) == ["tombstone-payload"]


@pytest.mark.parametrize("form", [lambda receipt: receipt, lambda receipt: json.loads(receipt.to_json())])
def test_our_own_receipt_claims_its_status(memory, form):
    memory.write_many([("gone", 1), ("kept", 2)])
    memory.hold(key="kept")
    erased, held, absent = (form(memory.forget(key)) for key in ("gone", "kept", "never"))
    assert signals(erased) == []
    assert "key-retained" in signals(erased, [event("redaction")])
    assert signals(held) == ["legal-hold"]
    with pytest.raises(unghost.ForgetVerificationError, match=r"absent: .* claims"):
        unghost.assert_lawful_erasure(absent, [])


def test_an_edited_receipt_is_any_other_answer(memory):
    edited = json.loads(memory.forget("never").to_json()) | {"status": "erased"}
    assert "no-attestation" in signals(edited)


def test_no_answer_at_all():
    assert signals(None, None) == ["no-attestation", "replica-unconfirmed", "weak-status"]


def test_the_error_admits_hearsay_and_repeats_no_data():
    response = GOOD | {"record_id": "Zed", "tombstone": {"original_value": "Zed"}, "backups": [{"name": "Zed"}]}
    with pytest.raises(unghost.ForgetVerificationError) as caught:
        unghost.assert_lawful_erasure(response, [])
    assert "claims" in caught.value.verdict.summary
    assert "Zed" not in everything_in(caught.value) + repr(caught.value.verdict)


@pytest.mark.parametrize(
    ("response", "trail"),
    [("ok", []), (GOOD, {"event": "redaction"}), (GOOD, ["redaction"]), (GOOD | {"backups": {"name": "a"}}, []),
     (GOOD | {"retention": "expired"}, []), (GOOD, 7), (GOOD | {"Status": "pending"}, []),
     (GOOD | {"tombstone": SimpleNamespace(original_value=1)}, []),
     (GOOD | {"tombstone": '{"original_value": 1}'}, [])],
)  # fmt: skip
def test_a_shape_that_could_hide_evidence_is_refused(response, trail):
    with pytest.raises(unghost.InvalidInput):
        unghost.assert_lawful_erasure(response, trail)


NAMES = st.sampled_from([*GOOD, "tombstone", "backups", "retention", "event", "original_value", "purged_at"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(NAMES, JSON), JSON)
def test_junk_is_never_erasure_and_never_a_crash(response, trail):
    with pytest.raises(unghost.Error):
        unghost.assert_lawful_erasure(response, trail)
