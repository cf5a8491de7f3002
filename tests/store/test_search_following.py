"""A warm index gives what a new one would, whoever changed the data and however."""

import random
import socket
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import unghost
from unghost.store import read
from unghost.store.search import indexes as following
from unghost.store.search import words

from support import copy_of, exit_code, posix_only, put_back, sql, start_child
from support.faults import failing
from support.sides import needs_folder, on_server


@pytest.fixture
def opened(monkeypatch):
    """The rows that were decrypted."""
    rows, real = [], read.open_row
    monkeypatch.setattr(read, "open_row", lambda sides, row, *key: rows.append(row) or real(sides, row, *key))
    return rows


def keys(found):
    return sorted(record.key for record in found)


def scores(found):
    return {(record.namespace, record.key, str(record.value), record.expires_at): record.score for record in found}


@pytest.mark.parametrize("seed", range(4))
def test_a_warm_index_agrees_with_a_new_one(home, clock, memory, other, seed):
    rng, places = random.Random(seed), [(), ("a",), ("a", "b"), ("c",)]
    for _ in range(120):
        actor, key, place = rng.choice([memory, other]), str(rng.randrange(6)), rng.choice(places)
        match rng.randrange(12):
            case 0 | 1:
                actor.forget(key, namespace=place)
            case 2:
                actor.forget_subject(rng.choice("xy")) if rng.random() < 0.7 else actor.forget_namespace("a/b")
            case 3:
                clock.advance(40)
                rng.choice([actor.sweep, actor.mark])()
            case 4:
                actor.renew(key, "1m", namespace=place)
            case _:
                text = " ".join(rng.choices(["tea", "cat", "oslo", "red"], k=rng.randint(1, 5)))
                vector, ttl = rng.choice([None, [rng.random(), rng.random(), 1]]), rng.choice([None, None, "1m"])
                actor.write(key, text, namespace=place, vector=vector, ttl=ttl, subjects=rng.sample("xyzvw", 1))
        asked = rng.choice([{"query": "red tea"}, {"vector": [1, 0, 2]}, {"query": "cat", "vector": [0, 1, 0]}, {}])
        asked |= {"namespace": rng.choice(places), "limit": None}
        with unghost.open(home, clock=clock) as new:
            assert scores(memory.search(**asked)) == pytest.approx(scores(new.search(**asked)), abs=1e-2)


@posix_only
def test_another_process_is_followed_at_once(home):
    with unghost.open(home) as memory:
        memory.write_many([("hers", "tea"), ("his", "tea")])

    def change():
        with unghost.open(home) as theirs:
            go.recv(1)
            theirs.forget("hers")
            theirs.write("new", "tea")

    go, start = socket.socketpair()
    child = start_child(change)
    with go, start, unghost.open(home) as memory:
        assert keys(memory.search("tea")) == ["hers", "his"]
        start.send(b"!")
        assert exit_code(child) == 0
        assert keys(memory.search("tea")) == ["his", "new"]


def test_only_what_is_asked_for_and_what_changed_is_opened(memory, other, opened):
    for place in ("users/alice", "users/bob"):
        other.write_many([(str(n), "tea") for n in range(50)], namespace=place)
    memory.search("tea", namespace="users/alice")
    assert len(opened) == 50
    other.write("new", "tea", namespace="users/alice")
    other.write("new", "tea", namespace="users/bob")
    other.forget("0", namespace="users/alice")
    opened.clear()
    assert len(memory.search("tea", namespace="users/alice", limit=None)) == 50
    assert len(opened) == 1


def test_survivors_are_found_after_half_is_forgotten(memory, other):
    vectors = np.random.default_rng(1).normal(size=(4000, 16))
    other.write_many(
        {"key": f"k{n}", "value": f"word{n}", "vector": vectors[n], "subjects": [f"p{n % 2}"]} for n in range(4000)
    )
    assert len(memory.search("word1", vector=vectors[1])) == 10
    other.forget_subject("p0")
    other.write_many({"key": f"k{n}", "value": f"other{n}", "vector": -vectors[n]} for n in range(1, 4000, 4))
    for n in range(0, 4000, 3):
        text, vector = (f"other{n}", -vectors[n]) if n % 4 == 1 else (f"word{n}", vectors[n])
        assert keys(memory.search(text)) == [f"k{n}"] * (n % 2)
        assert (keys(memory.search(vector=vector, limit=1)) == [f"k{n}"]) == bool(n % 2)


def test_a_forget_leaves_nothing_in_this_process_s_index(memory):
    memory.write_many({"key": k, "value": v, "vector": [1, 2]} for k, v in [("k", "zebra"), ("b", "x"), ("c", "y")])
    memory.search("zebra", vector=[1, 2])
    [index] = memory._searcher._indexes._by_scope.values()

    def traces():
        terms, columns = index._keywords._terms.array, index._vectors._columns.array
        return hash(words.stems(["zebra"])[0]) in terms, bool(columns[:, 0].any()), "zebra" in repr(index.documents)

    assert traces() == (True, True, True)
    memory.forget("k")
    assert traces() == (False, False, False)


def test_a_forget_whose_key_survives_is_still_not_found(memory, other):
    other.write("k", "tea")
    assert memory.search("tea")
    with failing("write"):
        assert not other.forget("k").complete
        assert memory.search("tea") == []


def test_a_hit_needs_its_key_even_if_the_log_says_nothing(memory, other, home):
    memory.write_many([("k", "tea"), ("stays", "tea")])
    memory.search("tea")
    sql(home, "ALTER TABLE records DISABLE TRIGGER USER" if on_server("data") else "DROP TRIGGER deleted")
    other.forget("k")
    assert keys(memory.search("tea")) == ["stays"]


@posix_only
@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=needs_folder("data", "SQLite's backup call"))])
def test_restored_data_is_followed(memory, home, in_place):
    memory.write_many([("forgotten", "tea"), ("stays", "tea")])
    old = copy_of(home / "data")
    memory.forget("forgotten")
    memory.write("lost", "tea")
    assert keys(memory.search("tea")) == ["lost", "stays"]
    if in_place:
        with closing(sqlite3.connect(old / "memory.db")) as a, closing(sqlite3.connect(home / "data/memory.db")) as b:
            a.backup(b)
    else:
        put_back(old, home / "data")
    memory.write_many([(f"new{n}", "tea") for n in range(3)])
    assert keys(memory.search("tea")) == ["new0", "new1", "new2", "stays"]


def test_the_log_is_trimmed_and_an_index_that_fell_behind_it_loads_again(memory, home):
    memory.write("old", "tea")
    memory.search("tea")
    memory.write("new", "tea")
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 70000)"
    [(last,)] = sql(home, "SELECT max(number) FROM changes WHERE number < 1000")
    sql(home, f"{counting} INSERT INTO changes SELECT {last} + i, -1, i FROM n")
    if on_server("data"):  # There it is changes to the records that trim it.
        memory.write_many([(str(n), n) for n in range(1024)])
    assert sql(home, "SELECT count(*) FROM changes")[0][0] < 67_000
    assert keys(memory.search("tea")) == ["new", "old"]


def test_the_least_recently_used_indexes_are_dropped(memory, opened, monkeypatch):
    monkeypatch.setattr(following, "_MOST_INDEXES", 2)
    for place in "abc":
        memory.write("k", "tea", namespace=place)
    assert all(memory.search("tea", namespace=place) for place in "abacab")
    assert len(opened) == 4
