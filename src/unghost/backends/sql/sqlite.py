"""The SQL back end on SQLite."""

import json
import re
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from unghost.backends import owners, sqlite_file
from unghost.backends.sql import sqlite_names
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
from unghost.backends.sqlite_file import SqliteFile
from unghost.backends.urls import Location
from unghost.backends.vacuum import rewrite
from unghost.errors import InvalidInput
from unghost.guard.protocol import Origin, OtherTable, Refused, Replica
from unghost.rules.identifiers import is_slight
from unghost.scan.model import RecordName

_TABLES = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY name"
_FULL_TEXT = re.compile(r"\s*CREATE\s+VIRTUAL\s+TABLE\s.*\sUSING\s+fts[345]\b", re.IGNORECASE | re.DOTALL)
_KEYS = """SELECT t.name, k.id, k."table", k."from", k."to", k.on_delete
    FROM sqlite_master t, pragma_foreign_key_list(t.name) k WHERE t.type = 'table' ORDER BY 1, 2, k.seq"""
_ACTIONS = {"CASCADE": "cascade", "SET NULL": "set", "SET DEFAULT": "set"}


class Sqlite(Database):
    where = "in SQLite"
    forms = ("row", "free page", "journal")

    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    @property
    def place(self) -> object:
        return self._file.path

    def table_names(self) -> list[str]:
        return [name for name, _ in self.query(_TABLES)]

    def find(self, name: str) -> Table | None:
        for own, sql in (row for row in self.query(_TABLES) if row[0].casefold() == name.casefold()):
            # A hidden column is a virtual table's own. Those that are computed from others are 2 and 3.
            found = self.query("SELECT name, lower(type), pk FROM pragma_table_xinfo(?) WHERE hidden != 1", [own])
            counts = bool(re.search(r"\bAUTOINCREMENT\b", sql, re.IGNORECASE))
            columns = [Column(column, kind, Kind.TEXT, pk > 0, counts and pk > 0) for column, kind, pk in found]
            return Table(own, quoted(own), {column.name: column for column in columns})
        return None

    def foreign_keys(self) -> list[ForeignKey]:
        found = []
        for (child, _), group in groupby(self.query(_KEYS), lambda row: row[:2]):
            rows = list(group)
            if parent := self.find(rows[0][2]):
                primary = self.query("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [parent.name])
                named = [parent.field(row[4]).column.name for row in rows if row[4]] or [name for (name,) in primary]
                action = _ACTIONS.get(rows[0][5], "restrict")
                found.append(ForeignKey(child, tuple(row[3] for row in rows), parent.name, tuple(named), action))
        return found

    def own_words(self) -> list[str]:
        return [text for row in self.query("SELECT name, sql FROM sqlite_master") for text in row if text]

    def as_text(self, field: Field) -> str:
        value = quoted(field.column.name)
        if field.path:
            path = "".join(f'."{literal(part)}"' for part in field.path)
            document = f"CAST({value} AS TEXT)"
            value = f"(CASE WHEN json_valid({document}) THEN json_extract({document}, '${path}') END)"
        # A column that pandas wrote has 1041.0 for 1041.
        is_whole = f"typeof({value}) = 'real' AND {value} = CAST({value} AS INTEGER)"
        return f"(CAST(CASE WHEN {is_whole} THEN CAST({value} AS INTEGER) ELSE {value} END AS TEXT) COLLATE BINARY)"

    def equals(self, field: Field, text: str) -> Condition:
        """Match an id as text, since an integer column would take `007` for 7, and one with NOCASE `Ann` for `ann`."""
        exact = f"{self.as_text(field)} = ?1"
        if field.path:
            return Condition(exact, [text])
        by_index = f"{quoted(field.column.name)} IN (?1, ?2, CAST(?1 AS BLOB))"
        return Condition(f"{by_index} AND {exact}", [text, owners.integer(text, 64, signed=True)])

    def selected(self, column: Column) -> str:
        return quoted(column.name)

    def row_id(self, table: Table) -> str:
        primary = [f"quote({quoted(name)})" for name, column in table.columns.items() if column.primary]
        return " || ',' || ".join(primary) or "CAST(_rowid_ AS TEXT)"

    def among(self, table: Table, within: Condition, row_ids: Sequence[str]) -> Condition:
        listed = f"(SELECT value FROM json_each(?{len(within.values) + 1}))"
        return Condition(f"{within.sql} AND {self.row_id(table)} IN {listed}", [*within.values, json.dumps(row_ids)])

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with self._file.open() as db:
            return _lenient(db).execute(sql, values).fetchall()

    def stream(self, sql: str) -> Iterator[tuple[Any, ...]]:
        with self._file.open() as db:
            yield from _lenient(db).execute(sql)

    def transaction(self, work: Callable[[Query], T]) -> T:
        try:
            with self._file.transaction("PRAGMA foreign_keys = ON") as db:
                return work(lambda sql, values: _lenient(db).execute(sql, values).fetchall())
        except sqlite3.IntegrityError:
            raise Refused(FORBIDDEN) from None

    def tables_besides(self, own: Collection[str]) -> list[Table]:
        found = []
        for name in (name for name in self.table_names() if name not in own):
            with suppress(sqlite3.OperationalError):  # It is virtual, and its extension is not loaded.
                found.append(self.table(name))
        return found

    def other_tables(self, own: Collection[str]) -> Iterator[OtherTable]:
        return (OtherTable(table.name, self.traces(table)) for table in self.tables_besides(own))

    def spellings(self, table: Table, field: Field, name: str) -> list[RecordName]:
        if field.path or is_slight(name):
            return []
        first, *others = table.columns.values()
        is_row_id = first.primary and first.type == "integer" and not any(column.primary for column in others)
        place = list(table.columns).index(field.column.name)
        return [sqlite_names.in_column(name, place, len(table.columns), after_row_id=is_row_id)]

    def hides(self, field: Field) -> str:
        """Say that deleted rows may hide an id, since a delete may overwrite the byte that says how long it is."""
        return "" if field.path else "deleted"

    def identity(self, scheme: str, part: str) -> str:
        return f"{scheme}://{self._file.path}/{part}"

    def origin(self, scheme: str, part: str) -> Origin:
        return self._file.origin(f"{scheme}://", f"/{part}")

    def replicas(self, read: Callable[..., Any]) -> list[Replica]:
        return []

    def files(self) -> list[Path]:
        return self._file.files()

    def flush(self) -> None:
        """Do nothing, since every commit writes whole pages."""

    def table_at(self, file: str) -> None:
        """Name no table, since all share the one file."""

    def doubts(self, name: str) -> list[str]:
        return []

    def purge(self, tables: Sequence[Table]) -> None:
        """Rewrite the file. Each full-text index is merged too, since it keeps the words of deleted rows until then."""
        indexes = [quoted(name) for name, sql in self.query(_TABLES) if _FULL_TEXT.match(sql)]
        with self._file.open() as db:
            rewrite(db, *(f"INSERT INTO {index} ({index}) VALUES ('optimize')" for index in indexes))

    def check_purge(self, tables: Sequence[Table]) -> None:
        """Do nothing, since only a transaction that is open at the moment of a purge stands in its way."""

    def close(self) -> None:
        """Do nothing, since no connection outlives a call."""


def _lenient(db: sqlite3.Connection) -> sqlite3.Connection:
    """Let a connection read text that is not UTF-8, so that one such row does not hide everybody else's."""
    db.text_factory = lambda raw: raw.decode(errors="replace")
    return db


def connect(location: Location, options: Sequence[str]) -> Sqlite:
    location.allow_only([*options, *sqlite_file.OPTIONS])
    database = Sqlite(SqliteFile.at(location))
    try:
        database.table_names()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN):
            raise InvalidInput(f"The path in the {location.scheme} URL cannot be opened as a SQLite file.") from None
        raise
    return database
