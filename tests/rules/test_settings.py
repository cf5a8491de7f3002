"""Contracts, durations, policies and references."""

from datetime import timedelta

import pytest

from unghost import Contract, InvalidInput
from unghost.rules.contract import allows_fast_path
from unghost.rules.durations import seconds
from unghost.rules.names import refuse_names_in
from unghost.rules.policy import Policy, parse_policy
from unghost.rules.vocabulary import Scope

from support import DAY

WHOLE = {"sync_tombstone": True, "tombstone_aware_sweeper": True, "timely_purge": True}


def test_silence_is_a_no():
    assert Contract().unmet == ("async-tombstone", "blind-sweeper", "slow-purge")
    assert Contract(**WHOLE | {"sync_tombstone": "no"}).unmet == ("async-tombstone",)


@pytest.mark.parametrize(
    ("sla", "lifetime", "unmet"),
    [
        ("30d", "30d", ()),
        ("0s", "1y", ()),
        ("31d", "30d", ("slow-purge",)),
        ("1d", "29d", ("slow-purge",)),
        ("1d", None, ("slow-purge",)),
    ],
)
def test_the_windows_decide_a_timely_purge(sla, lifetime, unmet):
    assert Contract(**WHOLE, purge_sla=sla, retention_window="30d", tombstone_lifetime=lifetime).unmet == unmet


def test_a_malformed_window_fails_when_the_contract_is_made():
    with pytest.raises(InvalidInput):
        Contract(purge_sla="soon")


def test_the_fast_path_needs_all_three_and_no_lag():
    assert allows_fast_path(Contract(**WHOLE), 0)
    assert not allows_fast_path(Contract(**WHOLE), 0.001)
    assert not allows_fast_path(Contract(**WHOLE), None)
    assert not any(allows_fast_path(Contract(**WHOLE | {promise: False}), 0) for promise in WHOLE)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("30d", 30 * DAY), (" 2 Hours ", 7200), ("1h30m", 5400), ("250ms", 0.25), ("1.5s", 1.5), (timedelta(1), DAY)],
)
def test_durations(given, expected):
    assert seconds(given) == expected


@pytest.mark.parametrize("given", [30, "30", "", "d", "-1d", "0s", "1M", "1,5d", "1e3s", "2000y", timedelta(-1), True])
def test_unclear_durations_are_refused(given):
    with pytest.raises(InvalidInput):
        seconds(given)


def test_policy():
    assert parse_policy({}) == Policy(Scope.ERASURE, None)
    assert parse_policy({"Scope": " Visibility", "owner": "privacy"}) == Policy(Scope.VISIBILITY, "privacy")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scope": "erasure", "Scope": "visibility"}, "given twice"),
        ({"scop": "erasure"}, "mean 'scope'"),
        ({"scope": "all"}, "'erasure' or"),
        ({"owner": 1}, "must be text"),
    ],
)
def test_bad_policy(settings, message):
    with pytest.raises(InvalidInput, match=message):
        parse_policy(settings)


@pytest.mark.parametrize(
    ("reference", "name", "refused"),
    [
        ("request from Alice.", "alice", True),
        ("dsr_alice_7", "alice", True),
        ("Rachel Ng, 7", "rachel_ng", True),
        ("Rene\u0301 asked", "ren\u00e9", True),
        ("删除张三的数据", "张三", True),
        ("100% done", "%", True),
        ("DSR-7", "%", False),
        ("DSR 7", " ", False),
        ("malice-7", "alice", False),
        ("DSR-1042", "104", False),
    ],
)
def test_a_reference_must_not_hold_the_name_as_a_whole_word(reference, name, refused):
    if refused:
        with pytest.raises(InvalidInput):
            refuse_names_in(reference, [name])
    else:
        assert refuse_names_in(reference, [name]) is None
