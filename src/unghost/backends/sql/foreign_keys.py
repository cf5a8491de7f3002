"""What else a delete would reach, by the schema's foreign keys.

Rows that cascade are part of the record. One that is another person's must not go with it, and one of the person's
own must not be left behind without its owner, where no later request would find it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from unghost.backends.sql.database import Condition, Database, ForeignKey, Query, Row, Table, quoted
from unghost.backends.sql.layouts import Layout
from unghost.errors import InvalidInput
from unghost.guard.protocol import Refused
from unghost.rules.identifiers import names_a_person
from unghost.wording import counted

_DEEPEST = 100


class Reach(NamedTuple):
    key: ForeignKey
    table: Table
    rows: list[Row]
    own_rows: list[Row]  # Those that go with the record, and name no other owner.
    orphaned: bool  # They would stay, and no longer say whose they are.
    delete: str  # The statement that deletes them, if the database would not.

    @property
    def others(self) -> int:
        return len(self.rows) - len(self.own_rows) if self.key.on_delete == "cascade" else 0

    @property
    def advice(self) -> str:
        return f"Give that table an entry, or have those rows go too with ?cascade={self.table.name}."

    def describe(self) -> str:
        rows = f"{counted(len(self.rows), 'row')} of the table {self.table.name}"
        if self.key.on_delete == "restrict":
            return f"A foreign key forbids the delete while there {'is' if len(self.rows) == 1 else 'are'} {rows}."
        if self.key.on_delete == "set":
            return f"A foreign key would {'take the owner off' if self.orphaned else 'change'} {rows}."
        theirs = f", {self.others:,} of them another person's" if self.others else ""
        return f"A foreign key would cascade to {rows}{theirs}."


class ForeignKeys:
    def __init__(self, database: Database, layout: Layout, also: Collection[str]) -> None:
        """The rows of the tables in `also` go with those that they refer to, whatever their keys say."""
        self._database, self._layout, keys = database, layout, database.foreign_keys()
        named = {database.table(name).name for name in also}
        if not named <= {key.child for key in keys}:
            raise InvalidInput("The option 'cascade' names a table that has no foreign key.")
        self._keys = [key._replace(on_delete="cascade") if key.child in named else key for key in keys]
        self._by_hand = set(self._keys) - set(keys)
        self.owner_columns: dict[str, set[str]] = {}  # By table, as other entries of the stores file name them.
        self._own = {table.name for table in layout.tables}
        self._tables = {table.name: table for table in layout.tables}
        self._people = self._columns_of_people()

    def tables(self) -> list[Table]:
        """List those that a delete removes rows from, or changes."""
        reached, waiting = dict.fromkeys(table.name for table in self._layout.tables), list(self._own)
        walked = set(waiting)
        while waiting:
            parent = waiting.pop()
            for key in (key for key in self._keys if key.parent == parent and key.on_delete != "restrict"):
                reached[key.child] = None
                if key.on_delete == "cascade" and key.child not in walked:
                    walked.add(key.child)
                    waiting.append(key.child)
        return list(map(self._table, reached))

    def obstacles(self) -> list[str]:
        """Name the tables whose rows can stop a delete."""
        going = {table.name for table in self.tables()} - {key.child for key in self._keys if key.on_delete == "set"}
        keys = (key for key in self._keys if key.parent in going | self._own and self._is_foreign(key))
        return sorted({key.child for key in keys if key.on_delete != "cascade"} - self._own)

    def reach(self, query: Query, where: Condition, owner: str) -> list[Reach]:
        """Follow the keys from the rows of the layout's first table that meet a condition."""
        first = self._layout.tables[0]
        if not any(key.parent == first.name and self._is_foreign(key) for key in self._keys):
            return []
        steps, waiting = [f"step0 AS (SELECT * FROM {first.sql} WHERE {where.sql})"], [(first.name, 0)]
        first_rows = list(self._database.rows(query, first, where))
        seen = {(first.name, repr(row)) for row in first_rows}
        addresses = {str(value).casefold() for row in first_rows for value in row.values() if "@" in str(value)}
        found = []
        while waiting:
            parent, step = waiting.pop(0)
            for key in (key for key in self._keys if key.parent == parent and self._is_foreign(key)):
                child = self._table(key.child)
                refers = f"({_listed(key.columns)}) IN (SELECT {_listed(key.referenced)} FROM step{step})"
                sql = f"WITH {', '.join(steps)} {self._database.select(child)} WHERE {refers}"
                rows = [dict(zip(child.columns, row, strict=True)) for row in query(sql, where.values)]
                if not (new := [row for row in rows if (child.name, repr(row)) not in seen]):
                    continue
                delete = f"WITH {', '.join(steps)} DELETE FROM {child.sql} WHERE {refers}"
                found.append(self._reached(key, new, {owner, *addresses}, delete))
                if key.on_delete == "cascade":
                    if len(steps) == _DEEPEST:
                        raise Refused(f"The delete would cascade through more than {_DEEPEST} levels.")
                    seen.update((child.name, repr(row)) for row in new)
                    waiting.append((child.name, len(steps)))
                    steps.append(f"step{len(steps)} AS (SELECT * FROM {child.sql} WHERE {refers})")
        return list(_without_rows_that_go(found, seen))

    def _is_foreign(self, key: ForeignKey) -> bool:
        """Whether a key leads out of the record. A framework's own keys join the rows of one record."""
        return self._layout.read is None or key.child not in self._own

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = self._database.table(name)
        return self._tables[name]

    def _columns_of_people(self) -> set[tuple[str, ...]]:
        """Return the column that has the people's ids, and the one that it refers to, each after its table."""
        subject, first = self._layout.subject, self._layout.tables[0]
        if subject is None or subject.path:
            return set()
        own = (first.name, subject.column.name)
        return {own, *((key.parent, *key.referenced) for key in self._keys if (key.child, *key.columns) == own)}

    def _owners(self, table: Table, row: Row) -> set[str]:
        """Return the people whom a row names as its own."""
        subject = self._layout.subject
        if self._layout.read:  # A conversation's key is not its person's id, so there is nothing to compare with.
            return set()
        if table == self._layout.tables[0] and subject and not subject.path:
            columns = {subject.column.name}
        else:
            keys = (key for key in self._keys if key.child == table.name)
            columns = {key.columns[0] for key in keys if (key.parent, *key.referenced) in self._people}
            columns |= self.owner_columns.get(table.name, set()) | set(filter(names_a_person, table.columns))
            columns |= {subject.column.name} - {"id"} if subject and not subject.path else set()
        addressed = (name for name in table.columns if names_a_person(re.sub(r"(?i)_?e_?mail\Z", "", name)))
        addresses = {str(row[name]).casefold() for name in addressed if "@" in str(row.get(name))}
        return addresses | {str(row[column]) for column in columns if row.get(column) is not None}

    def _reached(self, key: ForeignKey, rows: list[Row], own_ids: set[str], delete: str) -> Reach:
        child, named = self._table(key.child), [self._owners(self._table(key.child), row) for row in rows]
        goes = key.on_delete == "cascade"
        own = [row for row, people in zip(rows, named, strict=True) if goes and (own_ids & people or not people)]
        is_owner = (key.parent, *key.referenced) in self._people and child != self._layout.tables[0]
        orphaned = key.on_delete == "set" and (is_owner or not all(named))
        return Reach(key, child, rows, own, orphaned, delete if key in self._by_hand else "")


def refuse_harm(reached: Sequence[Reach]) -> None:
    for each in reached:
        if each.orphaned:
            raise Refused(f"{each.describe()} {each.advice} To leave them so, add ?cascade=all.")
        if each.others:
            raise Refused(f"{each.describe()} Detach those rows, or allow it with ?cascade=all.")


def _without_rows_that_go(found: list[Reach], going: set[tuple[str, str]]) -> Iterator[Reach]:
    """Leave out the rows that one key would change or protect, but that go by another."""
    for each in found:
        rows = [r for r in each.rows if each.key.on_delete == "cascade" or (each.table.name, repr(r)) not in going]
        if rows:
            yield each._replace(rows=rows)


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(quoted, columns))
