import pytest

import unghost
from unghost.testing import FakeClock

from support.journal_store import Journaled


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def guarding(home, clock):
    """Each call is a new guard on the same home, as after a restart."""
    guards = []

    def guard(backend, **options):
        guards.append(unghost.Guard(backend, **{"home": home, "backups": [], "clock": clock} | options))
        return guards[-1]

    yield guard
    for each in guards:
        each.close()


@pytest.fixture
def store(tmp_path):
    store = Journaled(tmp_path / "store")
    store.write("k", "12 Alder Lane, Denver")
    store.write("kept", "7 Birch Road, Oslo")
    return store
