"""Each operation, stopped or failed at its writes and syncs. Without --thorough, at a seeded sample of them."""

import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the drive is simulated through /proc", allow_module_level=True)

from support.power.scenes import SCENES
from support.power.trials import SOURCE, Trial, counts

QUICK = ("first write", "write", "forget", "forget under a hold", "redact", "release", "a mirror returns")
SLOW = ("restore", "restore over damage", "add a mirror", "move", "move, without a mirror", "guarded forget")
SECOND_LINE = [
    # Without it an old log can meet the restored database. Running the restore again mends that here, but may not.
    "disk.sync_path(database.parent)",
]


@pytest.fixture(scope="module", autouse=True)
def _tell_counts():
    yield
    print("\nSurvived:", dict(counts))


@pytest.mark.parametrize("scene", SCENES)
def test_a_kill_or_a_power_cut_loses_nothing(tmp_path, thorough, scene):
    if scene in SLOW and not thorough:
        pytest.skip("runs in `make soak`")
    Trial(tmp_path, scene).stop_everywhere(every=1 if thorough else 20)


@pytest.mark.parametrize("scene", SCENES)
def test_a_failed_write_or_sync_loses_nothing(tmp_path, thorough, scene):
    if scene not in QUICK and not thorough:
        pytest.skip("runs in `make soak`")
    Trial(tmp_path, scene).fail_everywhere(every=1 if thorough else 20)


def test_a_commit_whose_sync_failed_takes_no_later_one_with_it(tmp_path):
    Trial(tmp_path, "write, as the only process").fail_everywhere()


def notices(trial, skips):
    before = counts.copy()
    try:
        trial.stop_everywhere(every=1000, skips=skips)
    except Exception:  # noqa: BLE001 - A home that does not open has noticed too.
        return True
    finally:
        counts.clear()
        counts.update(before)
    return False


@pytest.mark.parametrize(("scene", "syncs"), [("write", 1), ("update", 2), ("import", 3), ("forget", 3), ("redact", 3)])
def test_the_power_cut_notices_when_one_sync_of_a_call_is_left_out(tmp_path, scene, syncs):
    trial = Trial(tmp_path, scene)
    made = [site for kind, site in trial.steps if kind == "sync"]
    assert [notices(trial, lambda number, site, one=one: number == one) for one in range(len(made))] == [True] * syncs


def test_the_power_cut_notices_when_any_line_that_syncs_is_removed(tmp_path, thorough):
    if not thorough:
        pytest.skip("runs in `make soak`")
    trials = sorted((Trial(tmp_path / str(n), name) for n, name in enumerate(SCENES)), key=lambda each: len(each.steps))
    unnoticed, sites = [], {site for trial in trials for _, site in trial.steps if site}
    for line in sites:
        passing = (trial for trial in trials if ("sync", line) in trial.steps)
        if not any(notices(trial, lambda number, site, line=line: site == line) for trial in passing):
            file, number = line.split(":")
            unnoticed.append((SOURCE / file).read_text().splitlines()[int(number) - 1].strip())
    print(f"{len(sites)} lines sync.")
    assert sorted(unnoticed) == SECOND_LINE
