"""The SQL back end on PostgreSQL."""

import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from unghost.backends import owners
from unghost.backends.postgres.cluster import Cluster
from unghost.backends.postgres.node import Node
from unghost.backends.postgres.options import driver, parse
from unghost.backends.sql.database import (
    FORBIDDEN,
    Column,
    Condition,
    Database,
    Field,
    ForeignKey,
    Kind,
    Query,
    T,
    Table,
    literal,
    quoted,
)
from unghost.backends.urls import Location
from unghost.errors import BackendError
from unghost.guard.protocol import Origin, OtherTable, PartialPurge, Refused, Replica
from unghost.scan.model import RecordName

# Without an index on the person's field, a query reads the whole table. A row must read the same in every session.
_SESSION = {"statement_timeout": "30min", "TimeZone": "UTC"}
_LARGEST_OTHER = 256 << 20  # Of a table that is read over the network only to look for copies.

_NAME = "CASE WHEN pg_table_is_visible({0}.oid) THEN '' ELSE {0}.relnamespace::regnamespace || '.' END || {0}.relname"
_TABLES = f"""
    SELECT {_NAME.format("c")}, c.oid::regclass::text, c.relnamespace::regnamespace || '.' || c.relname, c.relkind
    FROM pg_class c WHERE c.relkind IN ('r', 'p', 'm') AND c.relispopulated AND c.relpersistence <> 't'
    AND c.relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema') ORDER BY 1
"""
_COLUMNS = """
    SELECT attname, base.typname, base.typcategory, coalesce(attnum = ANY(indkey), false),
        attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) ~ '^nextval|uuid', false)
    FROM pg_attribute JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_KEY_COLUMNS = """ARRAY(SELECT attname::text FROM unnest({}) WITH ORDINALITY AS k(number, at)
    JOIN pg_attribute ON (attrelid, attnum) = ({}, number) ORDER BY at)"""
_KEYS = f"""
    SELECT {_NAME.format("child")}, {_KEY_COLUMNS.format("conkey", "conrelid")},
        {_NAME.format("parent")}, {_KEY_COLUMNS.format("confkey", "confrelid")}, confdeltype
    FROM pg_constraint JOIN pg_class child ON child.oid = conrelid JOIN pg_class parent ON parent.oid = confrelid
    WHERE contype = 'f' AND conparentid = 0 ORDER BY 1, conname
"""
_FAMILY = """
    WITH RECURSIVE family(member) AS (
        SELECT unnest($1::regclass[])::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member
    ) SELECT member::regclass::text FROM family
"""
_SCHEMA = """
    SELECT relname::text FROM pg_class WHERE oid >= 16384 UNION SELECT attname FROM pg_attribute WHERE attrelid >= 16384
    UNION SELECT enumlabel FROM pg_enum UNION SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
    UNION SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'c'
    UNION SELECT rolname FROM pg_roles UNION SELECT datname FROM pg_database
"""
_READABLE = "SELECT has_table_privilege($1, 'SELECT') AND NOT row_security_active($1), pg_table_size($1)"
_ACTIONS = {"c": "cascade", "n": "set", "d": "set"}
_INTEGERS = {"int2": 16, "int4": 32, "int8": 64}
_STORED_AS_TEXT = ("json", "jsonb", "bytea", "xml", "hstore", "_text", "_varchar", "_jsonb", "_json")
_VECTORS = ("vector", "_float4", "_float8")


class Postgres(Database):
    forms = ("row", "TOAST", "index", "statistics", "WAL")

    def __init__(self, cluster: Cluster, node: Node | None = None) -> None:
        self._cluster, self._node, self.where = cluster, node or cluster.primary, f"in PostgreSQL at {cluster.address}"

    @property
    def place(self) -> object:
        return self._cluster.address, self._in_database("")

    def table_names(self) -> list[str]:
        return [name for name, *_ in self.query(_TABLES)]

    def find(self, name: str) -> Table | None:
        known = [row for row in self.query(_TABLES) if row[3] != "m"]
        # As in SQL, a name that no table has is tried in small letters.
        found = (row for spelling in (name, name.lower()) for row in known if spelling in (row[0], row[2]))
        return next((self._described(own, sql) for own, sql, *_ in found), None)

    def _described(self, name: str, sql: str) -> Table:
        columns = {
            column: Column(column, own, _kind(own, category), primary, generated)
            for column, own, category, primary, generated in self.query(_COLUMNS, [sql])
        }
        return Table(name, sql, columns)

    def foreign_keys(self) -> list[ForeignKey]:
        return [
            ForeignKey(child, tuple(columns), parent, tuple(referenced), _ACTIONS.get(action, "restrict"))
            for child, columns, parent, referenced, action in self.query(_KEYS)
        ]

    def own_words(self) -> list[str]:
        return [*self._cluster.own_words(), *(text for (text,) in self.query(_SCHEMA) if text)]

    def as_text(self, field: Field) -> str:
        column = quoted(field.column.name)
        if not field.path:
            return f"{column}::text"
        path = ", ".join(f"'{literal(part)}'" for part in field.path)
        return f"({column}{'' if field.column.type == 'jsonb' else '::json'} #>> ARRAY[{path}])"

    def equals(self, field: Field, text: str) -> Condition:
        """Match an id.

        A number or a UUID is compared as one, so that its index serves, and must be written as the server does.
        """
        own, column = "" if field.path else field.column.type, quoted(field.column.name)
        if own in _INTEGERS:
            return Condition(f"{column} = $1::{own}", [owners.integer(text, _INTEGERS[own], signed=True)])
        if own == "uuid":
            return Condition(f"{column} = $1::uuid", [text if _as_uuid(text) else None])
        return Condition(f"{self.as_text(field)} = $1::text", [None if "\0" in text else text])

    def selected(self, column: Column) -> str:
        name = quoted(column.name)
        if column.kind is Kind.VECTOR:  # Four-byte floats go through float8, whose text is exact.
            return f"{name}::real[]::float8[]" if column.type == "vector" else f"{name}::float8[]"
        return name if column.type in ("bytea", "text", "varchar", "json", "jsonb") else f"to_jsonb({name})"

    def row_id(self, table: Table) -> str:
        return "tableoid || ' ' || ctid"

    def among(self, table: Table, within: Condition, row_ids: Sequence[str]) -> Condition:
        return Condition(f"{within.sql} AND {self.row_id(table)} = ANY($2::text[])", [*within.values, list(row_ids)])

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return _query_on(self._node, sql, values)

    def stream(self, sql: str) -> Iterator[tuple[Any, ...]]:
        return self._node.stream(sql)

    def transaction(self, work: Callable[[Query], T]) -> T:
        def atomically(connection: Any) -> T:
            with connection.transaction():
                # Flushed, so that `applied` covers it, but not hanging on a synchronous standby that is down.
                connection.execute("SET LOCAL synchronous_commit = local")
                return work(partial(_fetched, connection))

        try:
            return self._node.run(atomically)
        except (driver().IntegrityError, driver().errors.RaiseException):
            raise Refused(FORBIDDEN) from None
        except driver().errors.InsufficientPrivilege:
            raise Refused("The URL's user may not delete these rows.") from None

    def tables_besides(self, own: Collection[str]) -> list[Table]:
        ours = {sql for (sql,) in self.query(_FAMILY, [[self.table(name).sql for name in own]])}
        # A partitioned table's rows are in its partitions.
        return [
            self._described(name, sql) for name, sql, _, kind in self.query(_TABLES) if kind != "p" and sql not in ours
        ]

    def other_tables(self, own: Collection[str]) -> Iterator[OtherTable]:
        """List those of this database, and of the server's others if their files are scanned too."""
        is_local = self._cluster.files() is not None
        yield from _to_search(self, own, "", is_local)
        others = "SELECT datname FROM pg_database WHERE datallowconn AND datname <> current_database() ORDER BY 1"
        for (database,) in self.query(others) if is_local else ():
            with self._node.in_database(database) as node, suppress(driver().OperationalError):
                yield from _to_search(Postgres(self._cluster, node), (), f"{database}.", is_local)

    def spellings(self, table: Table, field: Field, name: str) -> list[RecordName]:
        packed = _as_uuid(name) if field.column.type == "uuid" else None
        return [RecordName(packed.bytes)] if packed else []

    def hides(self, field: Field) -> str:
        """JSONB runs its values together. In a table's page, only a short length stands between an id and the next."""
        return "all" if field.column.type == "jsonb" else "deleted"

    def identity(self, scheme: str, part: str) -> str:
        return self._cluster.identity(self._in_database(part))

    def origin(self, scheme: str, part: str) -> Origin:
        return self._cluster.origin(self._in_database(part))

    def _in_database(self, part: str) -> str:
        return f"{self._node.one('SELECT current_database() || $$/$$ || current_schema()')}/{part}"

    def replicas(self, read: Callable[..., Any]) -> list[Replica]:
        return self._cluster.replicas(lambda node, key, **where: read(partial(_query_on, node), key, **where))

    def files(self) -> list[Path] | None:
        return self._cluster.files()

    def flush(self) -> None:
        self._node.flush_pages()

    def table_at(self, file: str) -> str | None:
        return self._cluster.table_at(file)

    def doubts(self, name: str) -> list[str]:
        return list(self._cluster.doubts(name))

    def purge(self, tables: Sequence[Table]) -> PartialPurge | None:
        return self._cluster.purge(self._with_partitions(tables))

    def check_purge(self, tables: Sequence[Table]) -> PartialPurge | None:
        return self._cluster.check_purge(self._with_partitions(tables))

    def _with_partitions(self, tables: Sequence[Table]) -> list[str]:
        return [sql for (sql,) in self.query(_FAMILY, [[table.sql for table in tables]])]

    def close(self) -> None:
        self._cluster.close()


def _to_search(database: Postgres, own: Collection[str], prefix: str, is_local: bool) -> Iterator[OtherTable]:
    for table in database.tables_besides(own):
        ((allowed, size),) = database.query(_READABLE, [table.sql])
        if size:
            is_read = allowed and (is_local or size <= _LARGEST_OTHER)
            yield OtherTable(prefix + table.name, database.traces(table) if is_read else None)


def _as_uuid(text: str) -> uuid.UUID | None:
    """Return the UUID that the server would write as this text."""
    with suppress(ValueError):
        return parsed if str(parsed := uuid.UUID(text)) == text else None
    return None


def _kind(own: str, category: str) -> Kind:
    return Kind.VECTOR if own in _VECTORS else Kind.TEXT if category == "S" or own in _STORED_AS_TEXT else Kind.OTHER


def _query_on(node: Node, sql: str, values: Sequence[Any]) -> list[tuple[Any, ...]]:
    try:
        return node.run(lambda connection: _fetched(connection, sql, values))
    except driver().errors.InsufficientPrivilege as error:
        if " pg_" in str(error.diag.message_primary):  # It is the catalogue, where the tables' columns and keys are.
            raise BackendError(f"Cannot describe the tables: {node.explained(error)}.") from None
        raise BackendError(
            "The URL's user may not read the table, or row-level security would hide rows from it."
        ) from None


def _fetched(connection: Any, sql: str, values: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Run a query with the server's own placeholders, so that a percent sign in a column's name is only that."""
    with driver().RawCursor(connection) as cursor:
        return list(cursor) if cursor.execute(sql, values).description else []


def connect(location: Location, options: Sequence[str]) -> Postgres:
    return Postgres(Cluster(location.scheme, parse(location, options), _SESSION))
