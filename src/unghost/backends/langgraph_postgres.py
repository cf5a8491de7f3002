"""LangGraph's PostgresStore: its `store` and `store_vectors` tables, on a primary and its standbys."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import langgraph_items as items
from unghost.backends import langgraph_names
from unghost.backends.postgres.cluster import Cluster
from unghost.backends.postgres.node import Node
from unghost.backends.postgres.options import parse
from unghost.backends.sql.postgres import Postgres
from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.guard.protocol import (
    Name,
    Namespace,
    Origin,
    OtherTable,
    PartialPurge,
    Replica,
    Traces,
    texts_in,
    words_in,
)
from unghost.rules.contract import Contract

_PAGE = 1000
_FORMS = {"store": "row", "store_vectors": "vector"}
# Four-byte floats go through float8, whose text is exact.
_VECTOR = "embedding::real[]::float8[]"
_ITS_VECTORS = f"""(SELECT jsonb_agg({_VECTOR}) FROM store_vectors v
    WHERE (v.prefix, v.key) = (store.prefix, store.key) AND embedding IS NOT NULL)"""


class LangGraphPostgres:
    canonical = staticmethod(items.canonical)
    tokens = staticmethod(langgraph_names.tokens)
    canary = staticmethod(items.canary)

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._primary = cluster, cluster.primary
        table = self._primary.one(
            "SELECT current_database() || '/' || relnamespace::regnamespace FROM pg_class"
            " WHERE oid = to_regclass('store') AND to_regclass('store_migrations') IS NOT NULL"
        )
        if table is None:
            raise InvalidInput("The database has no LangGraph store on its search path.")
        self._table, self.identity = table, cluster.identity(table)
        self.name = f"LangGraph PostgresStore at {cluster.address}"
        self.forms = (*(_FORMS[table] for table in self._tables()), "TOAST", "statistics", "WAL")
        # A deleted row cannot be renewed, but its bytes stay for as long as chance has it.
        self.contract = Contract(sync_tombstone=not cluster.standbys(), tombstone_aware_sweeper=True)

    def _tables(self) -> list[str]:
        return list(_FORMS) if self._primary.one("SELECT to_regclass('store_vectors') IS NOT NULL") else ["store"]

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        return _read(self._primary, key, namespace=namespace)

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        value = items.writable(value, namespace)
        self._primary.run(lambda connection: _langgraph(connection).put(tuple(namespace), key, value))

    def native_forget(self, key: str, namespace: Namespace) -> None:
        namespace, key = items.canonical(key, namespace)
        self._primary.run(lambda connection: _langgraph(connection).delete(namespace, key))

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        columns = [[items.prefix(namespace) for namespace, _ in names], [key for _, key in names]]
        tables = self._tables()

        def delete(connection: Any) -> None:
            with connection.transaction():
                # Flushed, so that `applied` covers it, but not hanging on a synchronous standby that is down.
                connection.execute("SET LOCAL synchronous_commit = local")
                for table in tables:  # The cascade alone would leave a vector that has lost its row.
                    connection.execute(
                        f"DELETE FROM {table} WHERE (prefix, key) IN (SELECT * FROM unnest(%s::text[], %s::text[]))",
                        columns,
                    )

        self._primary.run(delete)

    def stop_expiry(self, key: str, namespace: Namespace) -> None:
        def update(connection: Any) -> None:
            with connection.transaction():
                connection.execute("SET LOCAL synchronous_commit = local")
                query = "UPDATE store SET expires_at = NULL, ttl_minutes = NULL WHERE prefix = %s AND key = %s"
                connection.execute(f"{query} AND expires_at IS NOT NULL", (items.prefix(namespace), key))

        self._primary.run(update)

    def keys(self, namespace: Namespace) -> Iterator[Name]:
        (within, *values), found = _at_or_below(namespace), set[Name]()
        for table in self._tables():
            rows = self._primary.rows(f"SELECT DISTINCT prefix, key FROM {table} WHERE {within}", *values)
            found.update((items.namespace_of(stored), key) for stored, key in rows)
        return iter(sorted(found))

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        vectors = _ITS_VECTORS if "store_vectors" in self._tables() else "NULL"
        column = f"jsonb_build_array(value, created_at, expires_at, {vectors})"
        within = _at_or_below(namespace)
        for prefix, key, (value, created, expires, found) in self._paged("store", ("prefix", "key"), column, *within):
            yield {
                "namespace": items.namespace_of(prefix),
                "key": key,
                "value": value,
                "created_at": created,
                "expires_at": expires,
                "vector": items.one_vector(found or ()),
            }

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        query, name = "SELECT true FROM {} WHERE prefix = %s AND key = %s LIMIT 1", (items.prefix(namespace), key)
        return [_FORMS[table] for table in self._tables() if self._primary.one(query.format(table), *name)]

    def traces(self, key: str, namespace: Namespace) -> Traces:
        where, name = "WHERE prefix = %s AND key = %s", (items.prefix(namespace), key)
        rows = self._primary.rows(f"SELECT value, updated_at > created_at FROM store {where}", *name)
        checkpointed = f"SELECT updated_at < (pg_control_checkpoint()).checkpoint_time FROM store {where}"
        if any(updated for _, updated in rows) and not self._primary.one_if_allowed(checkpointed, *name):
            self._primary.flush_pages()
        vectors = []
        if "store_vectors" in self._tables():
            vectors = self._primary.rows(f"SELECT {_VECTOR} FROM store_vectors {where}", *name)
        return Traces(texts_in([value for value, _ in rows]), [vector for (vector,) in vectors if vector])

    def live_traces(self) -> Iterator[Traces]:
        for prefix, key, value in self._paged("store", ("prefix", "key"), "value"):
            yield Traces([prefix, key, *words_in(value)])
        if "store_vectors" in self._tables():
            rows = self._paged("store_vectors", ("prefix", "key", "field_name"), _VECTOR)
            yield from (Traces(vectors=[row[-1]]) for row in rows if row[-1])
        yield Traces(self._cluster.own_words())

    def _paged(
        self, table: str, order: Sequence[str], column: str, only: str = "true", *values: Any
    ) -> Iterator[tuple[Any, ...]]:
        """Yield a table's rows page by page, so that no snapshot stays open to hold back a purge."""
        by, marks, after = ", ".join(order), ", ".join(["%s"] * len(order)), tuple[Any, ...]()
        while True:
            where = f"WHERE {only}" + (f" AND ({by}) > ({marks})" if after else "")
            query = f"SELECT {by}, {column} FROM {table} {where} ORDER BY {by} LIMIT {_PAGE}"
            rows = self._primary.rows(query, *values, *after)
            yield from rows
            if len(rows) < _PAGE:
                return
            after = rows[-1][:-1]

    def other_tables(self) -> Iterator[OtherTable]:
        return Postgres(self._cluster).other_tables(self._tables())

    def table_at(self, file: str) -> str | None:
        return self._cluster.table_at(file)

    def origin(self) -> Origin:
        return self._cluster.origin(self._table)

    def replicas(self) -> list[Replica]:
        return self._cluster.replicas(_read)

    def files(self) -> list[Path] | None:
        return self._cluster.files()

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        return list(self._cluster.doubts(self.name))

    def purge(self) -> PartialPurge | None:
        return self._cluster.purge(self._tables())

    def check_purge(self) -> PartialPurge | None:
        return self._cluster.check_purge(self._tables())

    def close(self) -> None:
        self._cluster.close()


def connect(location: Location) -> LangGraphPostgres:
    with ExitStack() as on_failure:
        cluster = on_failure.enter_context(closing(Cluster(location.scheme, parse(location))))
        backend = LangGraphPostgres(cluster)
        on_failure.pop_all()
        return backend


def _read(node: Node, key: str, *, namespace: Namespace = ()) -> Any:
    """Read an item's value from one node, unless it has expired.

    LangGraph's own `get` is an UPDATE: it fails on a standby, and can revive an expired item.
    """
    query = "SELECT value FROM store WHERE prefix = %s AND key = %s AND (expires_at IS NULL OR expires_at > now())"
    return node.one(query, items.prefix(namespace), key)


def _at_or_below(namespace: Namespace) -> tuple[str, str, str]:
    """Return the condition for the rows at or below a namespace, and its two values.

    Unlike LIKE, it has no wildcards.
    """
    top = items.prefix(namespace)
    return "(prefix = %s OR starts_with(prefix, %s))", top, top + items.SEPARATOR if namespace else ""


def _langgraph(connection: Any) -> Any:
    return extras.require("langgraph.store.postgres", "langgraph-postgres").PostgresStore(connection)
