"""The back end: LangGraph's `store` and `store_vectors` tables, on a primary and its standbys."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import langgraph_items as items
from unghost.backends import langgraph_names
from unghost.backends.langgraph_postgres import catalog, origin, purge
from unghost.backends.langgraph_postgres.node import Node, data_folder, logs_values_out_of_sight, server_files
from unghost.backends.langgraph_postgres.options import EXTRA, Options, driver
from unghost.backends.langgraph_postgres.standbys import Standby, Standbys
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces, texts_in, words_in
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

    def __init__(self, options: Options) -> None:
        self._options, self._primary = options, Node(options.libpq)
        self._standbys: Standbys | None = None
        self._own_words: list[str] = []
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        try:
            where = origin.address_of(self._primary)
        except driver().OperationalError:
            raise BackendError("Cannot connect to PostgreSQL: it is not running there, or refused the login.") from None
        if self._primary.one("SELECT pg_is_in_recovery()"):
            raise InvalidInput("The URL names a standby. Name the primary, and the standby with ?replica=HOST:PORT.")
        table = self._primary.one(
            "SELECT current_database() || '/' || relnamespace::regnamespace FROM pg_class"
            " WHERE oid = to_regclass('store') AND to_regclass('store_migrations') IS NOT NULL"
        )
        if table is None:
            raise InvalidInput("The database has no LangGraph store on its search path.")
        self._table = table
        self.name = f"LangGraph PostgresStore at {where}"
        # A restored copy has the same system identifier, so the address counts too.
        self.identity = f"{origin.kind_of(self._primary)}{where}/{table}"
        self.forms = (*(_FORMS[table] for table in self._tables()), "TOAST", "statistics", "WAL")
        self._standbys = Standbys(self._primary, self._options)
        self._standbys.check_declared()
        # A deleted row cannot be renewed, but its bytes stay for as long as chance has it.
        self.contract = Contract(sync_tombstone=not self._find_standbys(), tombstone_aware_sweeper=True)

    def _tables(self) -> list[str]:
        return list(_FORMS) if self._primary.one("SELECT to_regclass('store_vectors') IS NOT NULL") else ["store"]

    def _find_standbys(self) -> list[Standby]:
        return self._standbys.find() if self._standbys else []

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        return self._primary.read(key, namespace=namespace)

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
        rows = self._primary.rows(
            "SELECT value, updated_at > created_at AND updated_at >= (pg_control_checkpoint()).checkpoint_time"
            f" FROM store {where}",
            *name,
        )
        if any(lately_updated for _, lately_updated in rows):
            self._flush()
        vectors = []
        if "store_vectors" in self._tables():
            vectors = self._primary.rows(f"SELECT {_VECTOR} FROM store_vectors {where}", *name)
        return Traces(texts_in([value for value, _ in rows]), [vector for (vector,) in vectors if vector])

    def _flush(self) -> None:
        """The WAL holds only the bytes that an update changed, so until a checkpoint no file need have the value."""
        if self._primary.one("SELECT current_setting('is_superuser')") == "on":
            self._primary.execute("CHECKPOINT")

    def live_traces(self) -> Iterator[Traces]:
        for prefix, key, value in self._paged("store", ("prefix", "key"), "value"):
            yield Traces([prefix, key, *words_in(value)])
        if "store_vectors" in self._tables():
            rows = self._paged("store_vectors", ("prefix", "key", "field_name"), _VECTOR)
            yield from (Traces(vectors=[row[-1]]) for row in rows if row[-1])
        if not self._own_words and (data := data_folder(self._primary, self._options.data)):
            self._own_words = catalog.own_words(self._primary, data)
        yield Traces(self._own_words)

    def _paged(
        self, table: str, order: Sequence[str], column: str, only: str = "true", *values: Any
    ) -> Iterator[tuple[Any, ...]]:
        """Page by page, so that no snapshot stays open to hold back a purge."""
        by, marks, after = ", ".join(order), ", ".join(["%s"] * len(order)), tuple[Any, ...]()
        while True:
            where = f"WHERE {only}" + (f" AND ({by}) > ({marks})" if after else "")
            query = f"SELECT {by}, {column} FROM {table} {where} ORDER BY {by} LIMIT {_PAGE}"
            rows = self._primary.rows(query, *values, *after)
            yield from rows
            if len(rows) < _PAGE:
                return
            after = rows[-1][:-1]

    def origin(self) -> Origin:
        return origin.of_primary(self._primary, self._options.data, self._table)

    def replicas(self) -> list[Replica]:
        position = self._primary.flushed()
        return [self._replica(standby, position) for standby in self._find_standbys()]

    def _replica(self, standby: Standby, position: str) -> Replica:
        if (node := standby.node) is None:
            return Replica(standby.name, None, standby.lag_ms)
        files, itself = server_files(node, self._options.data), origin.of_standby(node, self._options.data)
        return Replica(standby.name, node.read, standby.lag_ms, files, partial(node.has_replayed, position), itself)

    def files(self) -> list[Path] | None:
        found = server_files(self._primary, self._options.data)
        return None if found is None else [*found, *(self._options.archives or ())]

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        unseen = logs_values_out_of_sight(self._primary, self._options.data)
        return [f"{self.name} logs every write to a place that cannot be scanned, such as syslog"] if unseen else []

    def purge(self) -> None:
        purge.purge(self._primary, self._find_standbys(), self._tables(), self._options)

    def close(self) -> None:
        self._primary.close()
        if self._standbys:
            self._standbys.close()


def _at_or_below(namespace: Namespace) -> tuple[str, str, str]:
    """A condition and its two values. Unlike LIKE, it has no wildcards."""
    top = items.prefix(namespace)
    return "(prefix = %s OR starts_with(prefix, %s))", top, top + items.SEPARATOR if namespace else ""


def _langgraph(connection: Any) -> Any:
    return extras.require("langgraph.store.postgres", EXTRA).PostgresStore(connection)
