import pytest

from unghost.guard.probe import probe
from unghost.testing import LaggingShard

from support.journal_store import Bare, Journaled


@pytest.fixture
def probed(clock):
    return lambda backend: probe(backend, clock)


def test_it_measures_the_lag_and_sees_the_contract_broken(probed, clock):
    result = probed(LaggingShard(clock=clock))
    assert result.lag_ms["replica 2 of LaggingShard"] == pytest.approx(240, abs=3)
    assert result.contract["async-tombstone"].startswith("not met")
    assert (result.left, result.undeleted, result.clean) == (20, 0, False)


def test_it_touches_no_other_record_and_runs_no_purge(probed, store):
    before = store.state()
    assert probed(store).contract["async-tombstone"].startswith("met")
    assert (store.state(), store.purges) == (before, 0)


def test_a_store_that_really_deletes_is_clean(probed, store):
    store.forget = lambda key, namespace: (Journaled.forget(store, key, namespace=namespace), store.purge())
    result = probed(store)
    assert (result.seen_before, result.left, result.clean) == (20, 0, True)


def test_a_store_whose_files_are_out_of_reach_is_not_clean(probed):
    result = probed(Bare())
    assert (result.seen_before, result.left, result.clean, len(result.gaps)) == (0, 0, False, 1)


def test_a_delete_that_does_nothing_is_reported_as_left_behind(probed):
    bare = Bare()
    bare.forget = lambda key: None
    result = probed(bare)
    assert (result.left, result.undeleted, result.lag_ms) == (20, 20, {"Bare": None})
