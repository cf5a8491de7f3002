"""Each store behind the same three calls. All sync at every commit, except that mem0 is left as it ships.

Imports are late, so that a process which measures one store's memory holds no other.
"""

import json
import os
import random
import sqlite3
from contextlib import closing, contextmanager
from functools import partial

os.environ.update(LANGSMITH_TRACING="false", MEM0_TELEMETRY="False")

USERS = 100
_mem0_ids = {}  # It has no keys of the user's.


def record(number):
    return ("users", f"user-{number % USERS}"), f"key-{number}", {"text": f"{number:08d} ".ljust(189, "x")}


def as_imported(number):
    namespace, key, value = record(number)
    return {"key": key, "value": value, "namespace": namespace, "subjects": namespace[1:]}


def ours(memory):
    def forget(namespace, key, value):
        assert memory.forget(key, namespace=namespace).status == "erased"

    def read(namespace, key, value):
        assert memory.read(key, namespace=namespace) == value

    def write(namespace, key, value):
        memory.write(key, value, namespace=namespace, subjects=namespace[1:])

    return {"write": write, "read": read, "forget": forget}


def langgraph(store):
    def read(namespace, key, value):
        assert store.get(namespace, key).value == value

    return {"write": store.put, "read": read, "forget": lambda namespace, key, value: store.delete(namespace, key)}


def _durable(db, journal):
    for pragma in (f"journal_mode = {journal}", "synchronous = FULL", "fullfsync = ON"):
        db.execute(f"PRAGMA {pragma}")


@contextmanager
def _unghost(folder):
    import unghost

    with unghost.open(folder) as memory:
        yield ours(memory)


@contextmanager
def _sqlite_store(journal, folder):
    from langgraph.store.sqlite import SqliteStore

    with SqliteStore.from_conn_string(str(folder / "store.db")) as store:
        _durable(store.conn, journal)
        store.setup()
        yield langgraph(store)


@contextmanager
def _plain_sqlite(folder):
    def write(namespace, key, value):
        db.execute("INSERT OR REPLACE INTO memory VALUES (?, ?)", ("/".join((*namespace, key)), json.dumps(value)))

    def read(namespace, key, value):
        (found,) = db.execute("SELECT value FROM memory WHERE name = ?", ("/".join((*namespace, key)),)).fetchone()
        assert json.loads(found) == value

    def forget(namespace, key, value):
        assert db.execute("DELETE FROM memory WHERE name = ?", ("/".join((*namespace, key)),)).rowcount

    with closing(sqlite3.connect(folder / "plain.db", isolation_level=None)) as db:
        _durable(db, "WAL")
        db.execute("CREATE TABLE IF NOT EXISTS memory (name TEXT PRIMARY KEY, value TEXT)")
        yield {"write": write, "read": read, "forget": forget}


@contextmanager
def _mem0(folder):
    """At its quickest: no language model, and an embedder that makes up 32 numbers."""
    os.environ["MEM0_DIR"] = str(folder)
    from mem0 import Memory

    def write(namespace, key, value):
        _mem0_ids[key] = memory.add(value["text"], user_id=namespace[1], infer=False)["results"][0]["id"]

    def read(namespace, key, value):
        assert memory.get(_mem0_ids[key])["memory"] == value["text"]

    never_called = {"provider": "openai", "config": {"api_key": "none", "openai_base_url": "unused://"}}
    vectors = {"provider": "qdrant", "config": {"path": str(folder / "qdrant"), "embedding_model_dims": 32}}
    config = {"llm": never_called, "embedder": never_called, "history_db_path": str(folder / "history.db")}
    with closing(Memory.from_config(config | {"vector_store": vectors})) as memory, closing(memory.vector_store.client):
        memory.embedding_model.embed = lambda *_: [random.random() for _ in range(32)]
        yield {"write": write, "read": read, "forget": lambda namespace, key, value: memory.delete(_mem0_ids[key])}


STORES = {
    "unghost": _unghost,
    "SqliteStore": partial(_sqlite_store, "DELETE"),
    "SqliteStore with WAL": partial(_sqlite_store, "WAL"),
    "mem0": _mem0,
    "plain SQLite": _plain_sqlite,
}
