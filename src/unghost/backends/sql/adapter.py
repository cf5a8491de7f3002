"""The back end. A record is a thread, a session, or all of one person's rows in a table."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from unghost.backends import parts
from unghost.backends.sql import originals
from unghost.backends.sql.database import (
    FORBIDDEN,
    Condition,
    Database,
    Field,
    Kind,
    Query,
    Row,
    Table,
    is_plain_vector,
)
from unghost.backends.sql.foreign_keys import ForeignKeys, Reach, refuse_harm
from unghost.backends.sql.layouts import Layout
from unghost.backends.urls import Location
from unghost.errors import BackendError, InvalidInput
from unghost.guard.arrivals import Original
from unghost.guard.protocol import (
    Name,
    Namespace,
    Origin,
    OtherTable,
    Part,
    PartialPurge,
    Refused,
    Replica,
    Traces,
    strings_in,
)
from unghost.rules.contract import Contract
from unghost.rules.identifiers import names_a_person
from unghost.scan.model import RecordName, Token

_Found = list[tuple[Table, list[Row]]]


class Rows:
    # Nothing renews a deleted row, but its bytes stay for as long as chance has it.
    contract = Contract(tombstone_aware_sweeper=True)

    def __init__(self, database: Database, layout: Layout, location: Location) -> None:
        cascade = {name.strip() for given in location.options.get("cascade", ()) for name in given.split(",")}
        self.database, self.layout, self._first = database, layout, layout.tables[0]
        self._careful = "all" not in cascade
        self._foreign_keys, self._key = ForeignKeys(database, layout, cascade - {"all"}), self._first.field(layout.key)
        self._covered = {table.name for table in layout.tables}  # Those of this database that some entry is for.
        self._known_as = location.scheme, f"{self._first.name}/{layout.key}"
        self.name, self.forms = f"{layout.title} {database.where}", database.forms
        self.identity, self._flushed = database.identity(*self._known_as), False
        self.hides_ids = database.hides(layout.subject or self._key)

    # Records

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        return self._read(self.database.query, key, namespace=namespace)

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        raise parts.only_erases()

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        reached: list[Reach] = []

        def delete(query: Query) -> None:
            for namespace, key in names:
                self._delete(query, *parts.split(key, namespace), reached)

        try:
            self.database.transaction(delete)
        except Refused as refusal:
            blocking = [each for each in reached if each.key.on_delete == "restrict"]
            is_the_cause = blocking and str(refusal) == FORBIDDEN
            raise Refused(f"{blocking[0].describe()} {blocking[0].advice}" if is_the_cause else str(refusal)) from None

    def meet(self, other: object) -> None:
        """Learn from another entry of the stores file whose the rows of its table are."""
        if isinstance(other, Rows) and other.database.place == self.database.place:
            self._covered.update(table.name for table in other.layout.tables)
            if (subject := other.layout.subject) and not subject.path:
                self._foreign_keys.owner_columns.setdefault(other.layout.tables[0].name, set()).add(subject.column.name)

    def obstacles(self) -> list[str]:
        """Name the tables that no entry covers, and whose foreign keys can stop a delete."""
        return [name for name in self._foreign_keys.obstacles() if name not in self._covered]

    def tables_naming(self, subject: str) -> list[str]:
        """Name the tables that no entry covers, and that have this id in a column for people.

        A scan sees neither a number nor a short id, and a table need not have a foreign key.
        """
        own = self.layout.subject.column.name if self.layout.subject and not self.layout.subject.path else "id"
        usual = {own, f"{self._first.name.rpartition('.')[2].removesuffix('s')}_{own}"} - {"id"}
        found = set()
        for table in self._uncovered:
            columns = (each for name, each in table.columns.items() if name in usual or names_a_person(name))
            for where in (self.database.equals(Field(column), subject) for column in columns):
                with suppress(BackendError):  # The search of other tables says which it could not read.
                    if self._has_row(table, where):
                        found.add(table.name)
        return sorted(found)

    @cached_property
    def _uncovered(self) -> list[Table]:
        """Listed once, since every request of a batch asks."""
        return self.database.tables_besides(self._covered | {table.name for table in self._foreign_keys.tables()})

    def canonical(self, key: str, namespace: Namespace) -> Name:
        parts.split(key, namespace)
        return namespace, key

    def keys(self, namespace: Namespace) -> list[Name]:
        if namespace:
            raise parts.no_namespaces()
        each = (f"SELECT {self.database.as_text(t.field(self.layout.key))} FROM {t.sql}" for t in self.layout.tables)
        found = self.database.query(f"SELECT DISTINCT * FROM ({' UNION '.join(each)}) AS found")
        return sorted(((), key) for (key,) in found if key)

    def keys_matching(self, pieces: Sequence[str]) -> list[Name] | None:
        """Look one key up by its index. With None, the guard goes through them all."""
        return None if len(pieces) > 1 else [((), pieces[0])] if self._exists(pieces[0]) else []

    def keys_of(self, subject: str) -> list[Name]:
        if self.layout.subject is None:
            raise InvalidInput(f"Nothing says whose the records of {self.name} are. Name a field, or a key.")
        where = self.database.equals(self.layout.subject, subject)
        sql = f"SELECT DISTINCT {self.database.as_text(self._key)} FROM {self._first.sql} WHERE {where.sql}"
        return sorted(((), key) for (key,) in self.database.query(sql, where.values))

    def subjects(self) -> list[list[str]]:
        """List each record's. A conversation that never said whose it is has none."""
        return list(self._owners().values())

    def side_effects(self, key: str, namespace: Namespace) -> list[str]:
        """Say what else a forget of this record would reach, or what would stop it."""
        return [each.describe() for each in self._reach(self.database.query, parts.split(key, namespace)[0])]

    # What they hold

    def parts(self, name: Name | None) -> Iterator[Part]:
        """Yield one record as a whole conversation or row by row, or with None everything."""
        if self.layout.read:
            owners = self._owners(name and name[1])
            for _, key in self.keys(()) if name is None else [name]:
                yield from self._conversation(key, owners)
        elif name is None:
            sql = self.database.select(self._first, self.database.as_text(self._key))
            for owner, *cells in self.database.stream(sql):
                yield self._row(owner, dict(zip(self._first.columns, cells, strict=True)))
        else:
            owner, digest = parts.split(name[1], name[0])
            yield from (self._row(owner, row) for row in self._own_rows(self.database.query, owner, digest))

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        owners = self._owners()
        for _, key in self.keys(namespace):
            if (value := self.read(key)) is not None:
                yield {"key": key, "value": value, "subjects": owners.get(key, [])}

    def conversation_kind(self) -> str:
        return originals.kind(self.layout)

    def export_originals(self) -> Iterator[Original]:
        return originals.export(self.database, self.layout)

    def traces(self, key: str, namespace: Namespace) -> Traces:
        if not (found := self._found(self.database.query, key, namespace)):
            return Traces()
        if not self._flushed:
            self.database.flush()
            self._flushed = True
        if self.layout.read:
            return Traces(self.layout.read({table.name: rows for table, rows in found}).texts)
        rows = [(table, row) for table, rows in found for row in rows]
        # The id is looked for as a name. As a text, it would also be found in a longer one.
        texts = [text for table, row in rows for text in _texts(table, row) if text not in (key, *namespace)]
        vectors = [cell for table, row in rows for cell in _cells(table, row, Kind.VECTOR) if is_plain_vector(cell)]
        return Traces(texts, vectors)

    def tokens(self, key: str, namespace: Namespace, subject: str) -> list[Token | RecordName]:
        name = subject or (namespace[0] if namespace else key)
        if subject and self.layout.subject:
            places = [(self._first, self.layout.subject)]
        else:
            places = [(table, table.field(self.layout.key)) for table in self.layout.tables]
        return [Token((name,)), *(each for place in places for each in self.database.spellings(*place, name))]

    def live_traces(self) -> Iterator[Traces]:
        for table in self._foreign_keys.tables():
            yield from self.database.traces(table)
        yield Traces(self.database.own_words())

    def other_tables(self) -> Iterator[OtherTable]:
        return self.database.other_tables([table.name for table in self._foreign_keys.tables()])

    # Nodes and files

    def origin(self) -> Origin:
        return self.database.origin(*self._known_as)

    def replicas(self) -> list[Replica]:
        return self.database.replicas(self._read)

    def files(self) -> list[Path] | None:
        return self.database.files()

    def table_at(self, file: str) -> str | None:
        return self.database.table_at(file)

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        return self.database.doubts(self.name)

    def purge(self) -> PartialPurge | None:
        self._flushed = False
        return self.database.purge(self._foreign_keys.tables())

    def check_purge(self) -> PartialPurge | None:
        return self.database.check_purge(self._foreign_keys.tables())

    def close(self) -> None:
        self.database.close()

    def _where(self, table: Table, key: str) -> Condition:
        return self.database.equals(table.field(self.layout.key), key)

    def _exists(self, key: str) -> bool:
        return any(self._has_row(table, self._where(table, key)) for table in self.layout.tables)

    def _has_row(self, table: Table, where: Condition) -> bool:
        return bool(self.database.query(f"SELECT 1 FROM {table.sql} WHERE {where.sql} LIMIT 1", where.values))

    def _owners(self, only: str | None = None) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        where = Condition("true") if only is None else self._where(self._first, only)
        if subject := self.layout.subject:
            pair = f"{self.database.as_text(self._key)}, {self.database.as_text(subject)}"
            for key, owner in self.database.query(
                f"SELECT DISTINCT {pair} FROM {self._first.sql} WHERE {where.sql}", where.values
            ):
                if key:
                    found.setdefault(key, []).extend([owner] if owner else [])
        return found

    def _reach(self, query: Query, key: str, where: Condition | None = None) -> list[Reach]:
        return self._foreign_keys.reach(query, where or self._where(self._first, key), key)

    def _own_rows(self, query: Query, owner: str, digest: str | None) -> list[Row]:
        rows = self.database.rows(query, self._first, self._where(self._first, owner))
        return [row for row in rows if digest in (None, _digest(row))] if digest else rows

    def _found(self, query: Query, key: str, namespace: Namespace) -> _Found:
        """Fetch a record's rows, by table. Those that would cascade are among them, unless they are another's."""
        owner, digest = parts.split(key, namespace)
        if self.layout.read:
            found = [
                (table, self.database.rows(query, table, self._where(table, owner))) for table in self.layout.tables
            ]
            return found if any(rows for _, rows in found) else []
        if not (rows := self._own_rows(query, owner, digest)):
            return []
        reached = [] if digest else self._reach(query, owner)
        return [(self._first, rows), *((each.table, each.own_rows) for each in reached if each.own_rows)]

    def _read(self, query: Query, key: str, *, namespace: Namespace = ()) -> Any:
        if not (found := self._found(query, key, namespace)):
            return None
        if self.layout.read:
            return {"conversation": key} | self.layout.read({table.name: rows for table, rows in found}).value
        value: dict[str, list[Row]] = {}
        for table, rows in found:
            value.setdefault(table.name, []).extend(_shown(table, row) for row in rows)
        # A query gives rows in any order, and a witness must know the value again.
        return {name: sorted(rows, key=partial(_order, found[0][0])) for name, rows in value.items()}

    def _delete(self, query: Query, key: str, digest: str | None, reached: list[Reach]) -> None:
        """Delete a record, or one of its rows. What its foreign keys reach is added to `reached`."""
        where, first = self._where(self._first, key), self._first
        if digest:
            found = query(f"{self.database.select(first, self.database.row_id(first))} WHERE {where.sql}", where.values)
            same = [
                row_id for row_id, *cells in found if _digest(dict(zip(first.columns, cells, strict=True))) == digest
            ]
            where = self.database.among(first, where, same)
        reached += (own := self._reach(query, key, where))
        if self._careful:
            refuse_harm(own)
        for each in (each for each in reversed(own) if each.delete):
            query(each.delete, where.values)
        for table in reversed(self.layout.tables):
            rows = where if table is first else self._where(table, key)
            query(f"DELETE FROM {table.sql} WHERE {rows.sql}", rows.values)

    def _conversation(self, key: str, owners: dict[str, list[str]]) -> Iterator[Part]:
        if self.layout.read and (found := self._found(self.database.query, key, ())):
            value, texts, created_at, serial = self.layout.read({table.name: rows for table, rows in found})
            subjects = owners.get(key, [])
            ownerless = bool(self.layout.subject) and not subjects
            yield Part(((), key), ((), key), value, texts, subjects, ownerless, created_at, serial)

    def _row(self, owner: str | None, row: Row) -> Part:
        value, texts = _shown(self._first, row), _texts(self._first, row, numbers=True)
        if not owner:
            return Part(parts.NOBODY, parts.NOBODY, value, texts, ownerless=True)
        primary = [column for column in self._first.columns.values() if column.primary]
        place = repr([row[column.name] for column in primary]) if primary else ""
        # A person who returns may be given the same UUID by whoever signs people in, but not the same count.
        is_serial = any(each.generated and (each != self._key.column or each.type != "uuid") for each in primary)
        made, give_or_take = parts.made_at(row)
        return Part(
            ((owner,), _digest(row)),
            ((), owner),
            value,
            texts,
            [owner],
            False,
            made,
            place * is_serial,
            place,
            give_or_take,
        )


def _digest(row: Row) -> str:
    return parts.digest(msgspec.json.encode(row, order="sorted"))


def _order(table: Table, row: Row) -> tuple[list[tuple[int, str]], bytes]:
    keys = (str(row.get(name)) for name, column in table.columns.items() if column.primary)
    return [(len(key), key) for key in keys], msgspec.json.encode(row, order="sorted")


def _cells(table: Table, row: Row, kind: Kind) -> list[Any]:
    return [row[name] for name, column in table.columns.items() if column.kind is kind]


def _texts(table: Table, row: Row, *, numbers: bool = False) -> list[str]:
    """Return the texts that the files have of a row. With `numbers`, also what they keep in another form."""
    cells = _cells(table, row, Kind.TEXT) + (_cells(table, row, Kind.OTHER) if numbers else [])
    readable = (_as_text(cell) if isinstance(cell, bytes) else cell for cell in cells)
    return strings_in([str(cell) if numbers and type(cell) is int else cell for cell in readable])


def _shown(table: Table, row: Row) -> Row:
    """Return a row as JSON can hold it. An embedding says nothing to a person, and is left out."""
    kept = ((name, row[name]) for name, column in table.columns.items() if column.type != "vector")
    return {
        name: (_as_text(cell) or b64encode(cell).decode()) if isinstance(cell, bytes) else cell for name, cell in kept
    }


def _as_text(cell: bytes) -> str | None:
    with suppress(UnicodeError):
        return cell.decode()
    return None
