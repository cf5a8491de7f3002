from unghost.guard.inspection import Inspection
from unghost.testing import LaggingShard

from support.schedules import play

SEEDS = range(100)


def test_unguarded_the_schedules_resurrect():
    assert play(SEEDS, guarded=False)["resurrected"] > 10


def test_guarded_they_do_not():
    assert set(play(SEEDS, guarded=True)) == {"erased", "writes refused", "restarts"}


def test_the_schedules_would_notice_a_false_erased(monkeypatch):
    monkeypatch.setattr(LaggingShard, "purge", lambda shard: None)
    monkeypatch.setattr(Inspection, "places", lambda *arguments: ())
    assert play(SEEDS[:5], guarded=True)["false erased"]


def test_the_schedules_would_notice_a_missing_quarantine(monkeypatch):
    monkeypatch.setattr(
        "unghost.Guard.write", lambda guard, key, value: guard._workflow.only_client.write(((), key), value)
    )
    assert play(SEEDS[:20], guarded=True)["resurrected"]
