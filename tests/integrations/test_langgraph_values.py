"""Values that are not JSON, which LangGraph's own stores take."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from enum import Enum
from uuid import UUID

import pytest

import unghost

sqlite = pytest.importorskip("langgraph.store.sqlite")

from unghost.integrations.langgraph import UnghostStore  # noqa: E402

ALICE = ("users", "alice")


class City(Enum):
    HOME = "Denver"


@dataclass
class Visit:
    note: str
    on: date
    _cache: int = 0


@dataclass(slots=True)
class Trip:
    visits: tuple[Visit, ...]


VALUE = {
    "times": [datetime(2026, 1, 2, 3, 4, 5, 600, zone) for zone in (None, UTC, timezone(timedelta(hours=-7)))],
    "at": time(9, 30),
    "id": UUID(int=7),
    "city": City.HOME,
    "trip": Trip((Visit("Flew to Denver", date(2026, 1, 2)),)),
    "scores": (float("nan"), float("inf"), 0.5),
}


@pytest.fixture
def store(memory):
    return UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])


def test_a_value_comes_back_as_from_sqlite_store(store):
    with sqlite.SqliteStore.from_conn_string(":memory:") as theirs:
        theirs.put(ALICE, "k", VALUE)
        store.put(ALICE, "k", VALUE)
        assert store.get(ALICE, "k").value == theirs.get(ALICE, "k").value


def test_a_filter_takes_what_a_value_does(store):
    store.put(ALICE, "k", VALUE)
    store.put(ALICE, "other", VALUE | {"id": UUID(int=8)})
    assert [item.key for item in store.search(ALICE, filter={"id": UUID(int=7), "city": City.HOME})] == ["k"]


def test_an_index_path_leads_into_a_dataclass(home):
    seen = []
    with unghost.open(home, embed=lambda texts: [seen.append(text) or [1.0] for text in texts]) as memory:
        UnghostStore(memory, subjects=[]).put(ALICE, "k", VALUE, index=["trip.visits[*].note"])
    assert [text for text in seen if "Denver" in text] == ["Flew to Denver"]


def test_a_forget_of_mentions_reaches_inside(store, memory):
    store.put(ALICE, "k", VALUE)
    assert memory.forget_mentions(["Denver"], subject="alice").status == "erased"
    value = store.get(ALICE, "k").value
    assert value["city"] == "[redacted]"
    assert value["trip"] == {"visits": [{"note": "Flew to [redacted]", "on": "2026-01-02"}]}


def test_a_value_that_contains_itself_is_refused(store):
    loop = []
    loop += [loop, loop]
    with pytest.raises(unghost.InvalidInput, match="contains itself"):
        store.put(ALICE, "k", {"loop": loop})
