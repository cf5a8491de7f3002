"""Pages of records and receipts, counts, and the lists of namespaces and subjects."""

import random

import pytest

import unghost
from unghost.store import read

from support import set_policy


def place(record):
    return record.namespace, record.key


@pytest.fixture
def opened(monkeypatch):
    """The rows that were decrypted."""
    rows, unseal = [], read.unseal
    monkeypatch.setattr(read, "unseal", lambda row, keys: rows.append(row) or unseal(row, keys))
    return rows


@pytest.mark.parametrize("top", [(), ("a",)])
def test_each_page_is_what_follows_whatever_happens_between_them(memory, other, clock, top):
    chance, spaces = random.Random(18), [(), ("a",), ("a", "b"), ("c",)]
    for at in spaces:
        memory.write_many([(f"{n:03}", {"n": n, "x": 1}) for n in range(0, 160, 2)], namespace=at)
    last, pages = None, 0
    while True:
        whole = memory.records(top)
        found = memory.records(top, limit=9, after=last)
        assert found == [each for each in whole if last is None or place(each) > place(last)][:9]
        assert memory.count(top) == len(whole)
        if not found:
            break
        last, pages = found[-1], pages + 1
        other.write(f"{int(last.key) + 1:03}", 1, namespace=last.namespace, ttl=chance.choice([None, "1m"]))
        match chance.randrange(6) if len(found) == 9 else None:
            case 0:
                other.forget_many([last.key, f"{int(last.key) + 4:03}"], namespace=last.namespace)
            case 1:
                other.redact(f"{int(last.key) // 2 * 2 + 6:03}", ["x"], namespace=last.namespace)
            case 2:
                clock.advance(61)
            case None:
                other.forget(f"{int(last.key) + 1:03}", namespace=last.namespace)
    assert pages > 15


def test_listings_open_about_what_they_return(memory, opened):
    memory.write_many([(f"{n:03}", n) for n in range(300)], namespace="big", subjects=["ann"])
    first = memory.records("big", limit=5)
    memory.write("004a", "new", namespace="big")
    opened.clear()
    assert [each.key for each in memory.records("big", limit=2, after=first[-1])] == ["004a", "005"]
    assert memory.count() == 301
    assert memory.subjects() == ["ann"]
    assert memory.namespaces() == [("big",)]
    assert len(opened) < 20


def test_only_what_is_live_is_counted_and_named(memory, clock):
    for name in ("expired", "held", "forgotten", "live", "more"):
        memory.write("k", 1, namespace=("u", name), subjects=[name], ttl="1m" if name == "expired" else None)
    memory.write("k", 1, subjects=["live"])
    assert len(memory.namespaces()) == 6
    memory.hold(subject="held")
    memory.forget_subject("held")
    memory.forget_subject("forgotten")
    clock.advance(61)
    assert memory.count() == 3
    assert memory.count("u", subject="live") == 1
    assert memory.count("nowhere") == 0
    assert memory.subjects() == ["live", "more"]
    assert memory.subjects("u", limit=1, after="live") == ["more"]
    assert memory.namespaces() == [(), ("u", "live"), ("u", "more")]
    assert memory.namespaces(limit=1, after=()) == [("u", "live")]


def test_a_maximum_age_that_came_later_counts_too(memory, home, clock):
    memory.write("old", 1, subjects=["ann"])
    clock.advance(7200)
    memory.write("new", 1, subjects=["bob"])
    set_policy(home, 'max_age = "1h"')
    with unghost.open(home, clock=clock) as aged:
        assert aged.count() == 1
        assert aged.subjects() == ["bob"]


def test_pages_of_receipts(memory):
    issued = [memory.forget("k", reference=f"T-{n % 2}") for n in range(70)]
    assert memory.receipts() == issued
    assert memory.receipts(limit=2, after=issued[0]) == issued[1:3]
    assert memory.receipts("T-0", limit=2, after=issued[0].id) == [issued[2], issued[4]]
    with pytest.raises(unghost.InvalidInput, match="no receipt"):
        memory.receipts(after="0" * 32)


@pytest.mark.parametrize("asked", [{"after": "ab"}, {"after": ("a",)}, {"limit": -1}])
def test_a_bad_page_is_refused(memory, asked):
    with pytest.raises(unghost.InvalidInput):
        memory.records(**asked)
