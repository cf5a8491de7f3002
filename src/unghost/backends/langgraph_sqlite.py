"""LangGraph's SqliteStore.

Its own `get` returns expired items and can revive them, and its `delete` leaves the vectors, so this uses SQL.
Vectors are plain blobs, which need no sqlite-vec.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unghost import extras
from unghost.backends import langgraph_items as items
from unghost.backends import langgraph_names, sqlite_file
from unghost.backends.sql.sqlite import Sqlite
from unghost.backends.sqlite_file import SqliteFile
from unghost.backends.urls import Location
from unghost.backends.vacuum import rewrite
from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, OtherTable, Replica, Traces, texts_in, words_in
from unghost.rules.contract import Contract

_EXTRA = "langgraph-sqlite"
_FORMS = {"store": "row", "store_vectors": "vector"}
_COLUMNS = {"prefix", "key", "value", "created_at", "updated_at", "expires_at", "ttl_minutes"}
_NAMED = "prefix = ? AND key = ?"
_EXPIRED = "ifnull(julianday(expires_at) <= julianday('now'), 0)"
# "/" follows "." in byte order. Unlike LIKE and GLOB, a range has no wildcards.
_AT_OR_BELOW = ":top = '' OR prefix = :top OR (prefix >= :top || '.' AND prefix < :top || '/')"
_PAGE = 500
_ISO = "'%Y-%m-%dT%H:%M:%fZ'"
_EXPORT = f"""SELECT prefix, key, value, strftime({_ISO}, created_at), strftime({_ISO}, expires_at) FROM store
    WHERE ({_AT_OR_BELOW}) AND (prefix, key) {{}} (:prefix, :key) ORDER BY prefix, key LIMIT {_PAGE}"""
# A put renews the item's `created_at`, so an older vector describes a value that was replaced or deleted.
_CURRENT = f"{_NAMED} AND NOT ifnull(julianday(created_at) < julianday(?), 0)"
_ORPHAN = "(prefix, key) NOT IN (SELECT prefix, key FROM store)"
_UPSERT = """INSERT INTO store (prefix, key, value) VALUES (?, ?, ?)
    ON CONFLICT (prefix, key) DO UPDATE SET value = excluded.value, updated_at = CURRENT_TIMESTAMP"""


class Canary(dict[str, Any]):
    """A value that brings its own vector, so that a probe needs no embedding model."""

    vector: Sequence[float] = ()


class LangGraphSqlite:
    name = "langgraph+sqlite"
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)
    forms = ("row", "vector", "free page", "journal")
    canonical = staticmethod(items.canonical)
    tokens = staticmethod(langgraph_names.tokens)

    def __init__(self, file: SqliteFile) -> None:
        self.identity, self._file = f"{self.name}://{file.path}", file
        with self._file.open() as db:
            columns = {row[1] for row in db.execute("PRAGMA table_info(store)")}
        if not columns >= _COLUMNS:
            raise InvalidInput("The database holds no LangGraph store. Call the store's setup() first.")

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        with self._file.open() as db:
            query = f"SELECT value FROM store WHERE {_NAMED} AND NOT {_EXPIRED}"
            row = db.execute(query, (items.prefix(namespace), key)).fetchone()
        return json.loads(row[0]) if row else None

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        """Write an item. A live one keeps its expiry, and loses its vectors, since they describe the old value."""
        name, encoded = (items.prefix(namespace), key), _encode(items.writable(value, namespace))
        with self._file.transaction() as db:
            db.execute(f"DELETE FROM store WHERE {_NAMED} AND {_EXPIRED}", name)
            db.execute(_UPSERT, (*name, encoded))
            if _has_vectors(db):
                db.execute(f"DELETE FROM store_vectors WHERE {_NAMED}", name)
                if isinstance(value, Canary) and value.vector:
                    insert = "INSERT INTO store_vectors (prefix, key, field_name, embedding) VALUES (?, ?, 'text', ?)"
                    db.execute(insert, (*name, np.array(value.vector, np.float32).tobytes()))

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        rows = [(items.prefix(namespace), key) for namespace, key in names]
        with self._file.transaction() as db:
            for table in _tables(db):
                db.executemany(f"DELETE FROM {table} WHERE {_NAMED}", rows)

    def native_forget(self, key: str, namespace: Namespace) -> None:
        with self._file.open() as db:
            store = extras.require("langgraph.store.sqlite", _EXTRA).SqliteStore(db)
            store.is_setup = True  # Migrations are the application's business.
            store.delete(namespace, key)

    def stop_expiry(self, key: str, namespace: Namespace) -> None:
        name = (items.prefix(namespace), key)
        with self._file.transaction() as db:
            db.execute(f"UPDATE store SET expires_at = NULL, ttl_minutes = NULL WHERE {_NAMED}", name)

    def keys(self, namespace: Namespace) -> list[Name]:
        """List the items at or below a namespace, including those of which only a vector is left."""
        with self._file.open() as db:
            query = " UNION ".join(f"SELECT prefix, key FROM {table} WHERE {_AT_OR_BELOW}" for table in _tables(db))
            return [(items.namespace_of(at), key) for at, key in db.execute(query, {"top": items.prefix(namespace)})]

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        """Yield the items at or below a namespace, page by page, so that the application's writes need not wait."""
        start, beyond = {"top": items.prefix(namespace), "prefix": "", "key": ""}, ">="
        with self._file.open() as db:
            while rows := db.execute(_EXPORT.format(beyond), start).fetchall():
                yield from (_exported(db, *row) for row in rows)
                start["prefix"], start["key"], beyond = rows[-1][0], rows[-1][1], ">"

    def origin(self) -> Origin:
        return self._file.origin("langgraph+sqlite://")

    def replicas(self) -> list[Replica]:
        return []

    def files(self) -> list[Path]:
        return self._file.files()

    def traces(self, key: str, namespace: Namespace) -> Traces:
        name = (items.prefix(namespace), key)
        with self._file.open() as db:
            values = [json.loads(value) for (value,) in db.execute(f"SELECT value FROM store WHERE {_NAMED}", name)]
            return Traces(texts_in(values), list(_vectors(db, _NAMED, name)))

    def live_traces(self) -> Iterator[Traces]:
        """Yield the traces of the store's items, and of no other table.

        A copy in a checkpointer's tables is no bystander, and must count as residue.
        """
        with self._file.open() as db:
            for prefix, key, value in db.execute("SELECT prefix, key, value FROM store"):
                yield Traces([prefix, key, *words_in(json.loads(value))], list(_vectors(db, _NAMED, (prefix, key))))

    def other_tables(self) -> Iterator[OtherTable]:
        return Sqlite(self._file).other_tables(list(_FORMS))

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        name = (items.prefix(namespace), key)
        with self._file.open() as db:
            found = (t for t in _tables(db) if db.execute(f"SELECT 1 FROM {t} WHERE {_NAMED}", name).fetchone())
            return [_FORMS[table] for table in found]

    def purge(self) -> None:
        """Delete the vectors that have lost their items, and rewrite the file.

        Each step is a transaction of SQLite's own, so an interruption loses nothing.
        """
        with self._file.open() as db:
            orphans = [f"DELETE FROM store_vectors WHERE {_ORPHAN}"] if _has_vectors(db) else []
            rewrite(db, *orphans)

    def canary(self, text: str) -> Canary:
        value = Canary(items.canary(text))
        with self._file.open() as db:
            # A vector of any other size would make the application's searches fail.
            if model := next(_vectors(db, "1 LIMIT 1", ()), None):
                random = np.random.default_rng(list(hashlib.sha256(text.encode()).digest()))
                value.vector = random.uniform(-1, 1, len(model)).astype(np.float32).tolist()
        return value

    def close(self) -> None:
        """Do nothing, since no connection outlives a call."""


def _has_vectors(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA table_info(store_vectors)").fetchall())


def _tables(db: sqlite3.Connection) -> list[str]:
    return list(_FORMS) if _has_vectors(db) else ["store"]


def _vectors(db: sqlite3.Connection, where: str, parameters: Sequence[str]) -> Iterator[list[float]]:
    if _has_vectors(db):
        query = f"SELECT embedding FROM store_vectors WHERE length(embedding) > 0 AND {where}"
        for (blob,) in db.execute(query, parameters).fetchall():
            yield np.frombuffer(blob, np.float32).tolist()


def _exported(
    db: sqlite3.Connection, prefix: str, key: str, value: bytes, created: Any, expires: Any
) -> dict[str, Any]:
    return {
        "namespace": items.namespace_of(prefix),
        "key": key,
        "value": json.loads(value),
        "created_at": created,
        "expires_at": expires,
        "vector": items.one_vector(list(_vectors(db, _CURRENT, (prefix, key, created)))),
    }


def _encode(value: dict[str, Any]) -> bytes:
    """Encode a value as the store does, so that it can load whatever is written here."""
    orjson = extras.require("orjson", _EXTRA)
    try:
        return bytes(orjson.dumps(value))
    except TypeError:
        raise InvalidInput("A LangGraph item needs text for field names, and integers of at most 64 bits.") from None


def connect(location: Location) -> LangGraphSqlite:
    location.allow_only(sqlite_file.OPTIONS)
    return LangGraphSqlite(SqliteFile.at(location))
