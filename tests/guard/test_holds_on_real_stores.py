"""Holds from the command line, on Redis and on LangGraph's SQLite store."""

import sqlite3
from contextlib import closing

import pytest

from support.stores.redis import PERSISTENT, Server

SECRET, OTHER = "Alice lives at 12 Alder Lane", "Bob lives at 7 Birch Road"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("redis"), *PERSISTENT) as server:
        yield server


@pytest.mark.parametrize("name", [["users:alice:home"], ["--ns", "users/alice"], ["--ns", "users:alice"]])
def test_redis_keeps_a_held_key_under_any_spelling_and_loses_its_ttl(redis, cli, name):
    redis.client.set("users:alice:home", SECRET, ex=600), redis.client.set("users:bob:home", OTHER)
    cli("write", "k", "v")
    hold_id, store = cli("hold", *name, "--reference", "CASE-1", "--json").json["id"], ["--backend", redis.url]
    held = cli("forget", "--ns", "users", *store, "--no-backups", "--purge", "--yes", "--json")
    assert (held.code, held.json["status"], held.json["count"]) == (1, "held", 2)
    assert (redis.client.keys(), redis.client.ttl("users:alice:home")) == ([b"users:alice:home"], -1)
    released = cli("release", hold_id, *store, "--no-backups")
    assert (released.code, "erased" in released.out, redis.client.keys()) == (0, True, [])


def test_a_hold_that_names_the_store_marks_its_open_case_at_once(redis, cli):
    redis.client.set("users:alice:home", SECRET)
    store = ["--backend", redis.url]
    assert cli("forget", "--ns", "users/alice", *store, "--json").json["status"] == "ghost"
    hold_id = cli("hold", "--ns", "users", "--reference", "CASE-1", *store, "--json").json["id"]
    assert [case["status"] for case in cli("cases", "--json").json] == ["held"]
    assert cli("release", hold_id, *store, "--purge", "--no-backups").code == 0


def test_purge_source_leaves_what_is_held(cli, tmp_path):
    from langgraph.store.sqlite import SqliteStore

    path = tmp_path / "app.db"
    with SqliteStore.from_conn_string(str(path)) as store:
        store.setup()
        store.put(("alice",), "home", {"text": SECRET}, ttl=60), store.put(("bob",), "home", {"text": OTHER})
    url = f"langgraph+sqlite://{path}"
    assert cli("import", "--backend", url).code == 0
    hold_id = cli("hold", "--ns", "alice", "--reference", "CASE-1", "--json").json["id"]
    assert cli("purge-source", "--backend", url, "--no-backups", "--yes", "--json").json["status"] == "held"
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT prefix, expires_at FROM store").fetchall() == [("alice", None)]
    assert (cli("release", hold_id).code, SECRET.encode() in path.read_bytes()) == (1, True)
    assert (cli("sweep", "--backend", url, "--no-backups").code, SECRET.encode() in path.read_bytes()) == (0, False)
