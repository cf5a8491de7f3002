import pytest

import unghost
from unghost.testing import LaggingShard

from support.schedules import FAULTS, play

SEEDS = range(60)


def finds(fault, seeds=range(40)):
    """Whether a seed shows this fault. It stops at the first, since each takes a tenth of a second."""
    return any(play([seed], guarded=True)[fault] for seed in seeds)


def test_unguarded_the_schedules_resurrect():
    assert play(SEEDS, guarded=False)["resurrected"] > 5


def test_guarded_nothing_is_false_and_most_seeds_reach_erased():
    found = play(SEEDS, guarded=True)
    assert [fault for fault in FAULTS if found[fault]] == []
    assert found["seeds with erased"] > 0.75 * len(SEEDS)
    assert all(found[met] for met in ("absent", "failovers", "restarts", "writes refused"))


def test_the_schedules_would_notice_a_store_that_is_known_only_by_its_address(monkeypatch):
    monkeypatch.delattr(LaggingShard, "origin")
    assert finds("erased with the value in a node that a failover left out")


@pytest.mark.parametrize("fault", ["absent with the value in a node's files", "erased with the value in a backup"])
def test_the_schedules_would_notice_a_guard_that_looks_for_no_names(monkeypatch, fault):
    monkeypatch.setattr("unghost.guard.names.sought_for", lambda client, item: [])
    assert finds(fault)


def test_the_schedules_would_notice_a_blind_scan(monkeypatch):
    monkeypatch.setattr(LaggingShard, "purge", lambda shard: None)
    monkeypatch.setattr("unghost.guard.inspection.Inspection.places", lambda *arguments: ())
    monkeypatch.setattr("unghost.guard.names._places", lambda finds: ())
    assert finds("erased with the value in a node's files")


def test_the_schedules_would_notice_a_missing_quarantine(monkeypatch):
    monkeypatch.setattr(
        "unghost.Guard.write", lambda guard, key, value: guard._workflow.only_client.write(((), key), value)
    )
    assert finds("lost")


def test_a_key_that_was_written_again_is_quarantined_anew_although_only_the_old_leader_has_it(guarding, clock):
    shard = LaggingShard(lag_ms=0, clock=clock)
    guard = guarding(shard)
    guard.write("key-a", "the first version")
    assert guard.forget("key-a").status == "ghost"
    shard.stop(2)
    guard.write("key-a", "the second version")
    shard.fail_over(2)
    with pytest.raises(unghost.ErasureRetentionViolation):
        guard.forget("key-a", reference="DSR-2")
    shard.fail_over(0)
    shard.start(2)
    guard.purge()
    assert shard.read("key-a", replica=0) == "the second version"
    assert guard.read("key-a") is None
    assert guard.receipts("DSR-2")[-1].status == "ghost"
