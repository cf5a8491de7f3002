import itertools
from types import SimpleNamespace

import pytest

import unghost
from unghost import ErasureRetentionViolation, ForgetResult
from unghost.guard.verification import Verification

from support import Clock, codes, everything_in

ATTESTED = {
    "record_id": "r1",
    "record_version": 1,
    "status": "erased",
    "destroyed_at": "now",
    "replica_convergence": "confirmed",
}
KEY, VALUE = "user_pref:tz", "America/Denver"


def result(lag_ms, *promises):
    return ForgetResult(KEY, 1, 0.0, lag_ms, *(promises or (False,)))


class Balanced:
    """Reads go round a leader and two replicas, one of which applies the forget after `stale_for`."""

    def __init__(self, *answers, stale_for=0.0, value=VALUE, leader=True):
        self.clock = Clock(0.0)
        self.answers, self.stale_for, self.value = answers, stale_for, value
        self.nodes = itertools.cycle([False, False, True] if leader else [True])
        self.tokens, self.reads, self.sleeps = [], [], []

    def forget(self, key, idempotency_token=None):
        self.tokens.append(idempotency_token)
        return self.answers[min(len(self.tokens), len(self.answers)) - 1]

    def read(self, key):
        self.reads.append(self.clock())
        return self.value if next(self.nodes) and self.clock() < self.stale_for else None

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.clock.advance(seconds)

    def verify(self, max_wait=2.0):
        return Verification(self, KEY, self.clock, self.sleep).run(max_wait)

    def violation(self, max_wait=2.0):
        with pytest.raises(ErasureRetentionViolation) as caught:
            self.verify(max_wait)
        assert not any(secret in everything_in(caught.value) for secret in (KEY, VALUE))
        return caught.value.verdict


def test_the_fast_path_is_one_forget_and_one_read_and_is_not_erasure():
    memory = Balanced(result(0, True, True, True))
    verdict = memory.verify()
    assert (len(memory.tokens), len(memory.reads), memory.sleeps) == (1, 1, [])
    assert verdict.status == "unverified"
    assert "no-attestation" in codes(verdict)


@pytest.mark.parametrize(
    "answer", [result(0, True), result(0, True, True), result(0, False, True, True), result(1, True, True, True)]
)
def test_anything_less_is_quarantined_under_one_random_token(answer):
    memory, other = Balanced(answer), Balanced(answer)
    memory.verify(), other.verify()
    assert len(memory.reads) >= 20
    assert len(memory.tokens) == 2
    assert memory.tokens[0] == memory.tokens[1] != other.tokens[0]


@pytest.mark.parametrize("answer", [result(0, True, True, True), result(240, True)])
def test_a_false_contract_is_a_ghost_at_once(answer):
    memory = Balanced(answer, stale_for=0.1, leader=False)
    assert memory.violation().status == "ghost"
    assert memory.clock() == 0


def test_a_false_contract_is_not_trusted_again():
    memory = Balanced(result(0, True, True, True), stale_for=0.1, leader=False)
    memory.violation()
    memory.nodes = itertools.cycle([False, True])
    memory.verify()
    assert memory.clock() >= 0.1


@pytest.mark.parametrize(
    "answer", [result(240), {"shard_lag_ms": 240}, SimpleNamespace(shard_lag_ms=240)], ids=["result", "dict", "object"]
)
def test_the_reference_incident_is_verified_only_after_the_lag(answer):
    memory = Balanced(answer, stale_for=0.24)
    assert memory.verify().status == "unverified"
    assert memory.reads == [0.24] * 20


@pytest.mark.parametrize("value", [VALUE, 0, "", False])
def test_an_understated_lag_is_polled_with_back_off(value):
    memory = Balanced(result(0), stale_for=0.3, value=value)
    memory.verify()
    assert 0.3 <= memory.clock() < 0.4
    assert memory.sleeps[:3] == pytest.approx([0.005, 0.01, 0.02])
    assert len(set(memory.tokens)) == 1


@pytest.mark.parametrize("answer", [None, {}, True, result(None), result(float("nan")), result(-1), result("0")])
def test_unknown_lag_is_not_zero_lag(answer):
    memory = Balanced(answer)
    memory.verify()
    assert memory.reads == pytest.approx([1.95] * 20)


@pytest.mark.parametrize("answer", [result(240), None, ATTESTED])
def test_a_value_that_stays_is_a_ghost_at_the_deadline(answer):
    memory = Balanced(answer, stale_for=99)
    verdict = memory.violation()
    assert verdict.status == "ghost"
    assert "readable" in codes(verdict)
    assert memory.clock() == pytest.approx(2)


@pytest.mark.parametrize("stale_for", [0, 5])
def test_a_lag_beyond_the_deadline_stays_quarantined(stale_for):
    memory = Balanced(ATTESTED | {"shard_lag_ms": 5000}, stale_for=stale_for)
    assert memory.violation().status == "quarantined"
    assert memory.clock() == 2


def test_a_read_that_fails_is_not_a_miss():
    memory = Balanced(ATTESTED | {"shard_lag_ms": 0})
    memory.read = {}.__getitem__
    verdict = memory.violation()
    assert (verdict.status, codes(verdict)) == ("quarantined", ["within-lag"])


def test_an_attestation_earns_erased_as_a_claim():
    verdict = Balanced(ATTESTED, None).verify()
    assert verdict.status == "erased"
    assert "claims" in verdict.summary


def test_a_later_answer_can_take_an_attestation_back():
    assert Balanced(ATTESTED, {"status": "failed"}).verify().status == "unverified"


def test_an_answer_that_cannot_be_read_is_still_verified():
    assert Balanced(ATTESTED | {"retention": "30d"}).verify().status == "unverified"
    assert Balanced(ATTESTED | {"retention": "30d"}, stale_for=99).violation().status == "ghost"


def test_no_wait_cannot_outlast_an_unknown_lag():
    assert Balanced(ATTESTED).violation(max_wait=0).status == "quarantined"


def test_an_admission_in_any_answer_stands():
    verdict = Balanced(ATTESTED | {"tombstone": {"original_value": VALUE}}, ATTESTED).verify()
    assert (verdict.status, codes(verdict)) == ("ghost", ["tombstone-payload"])


def test_our_own_receipt_stands(memory):
    memory.write(KEY, VALUE)
    assert unghost.forget_and_verify(memory, KEY).status == "erased"
    assert unghost.forget_and_verify(memory, KEY).status == "absent"


def test_the_public_call_waits_on_the_real_clock():
    assert unghost.forget_and_verify(Balanced(result(1)), KEY, max_wait_ms=60_000).status == "unverified"


@pytest.mark.parametrize("wait", [-1, float("nan"), float("inf"), "2s", None])
def test_a_bad_deadline_forgets_nothing(wait):
    memory = Balanced(None)
    with pytest.raises(unghost.InvalidInput):
        unghost.forget_and_verify(memory, KEY, max_wait_ms=wait)
    assert memory.tokens == []


def test_an_async_memory_is_refused():
    async def forget(key, idempotency_token=None):
        pass

    with pytest.raises(unghost.InvalidInput, match="async"):
        unghost.forget_and_verify(SimpleNamespace(forget=forget, read=lambda key: None), KEY)
