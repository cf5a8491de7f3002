"""What else a delete would reach, by the schema's foreign keys.

Rows that cascade are part of the record. One that is another person's must not go with it, and one of the person's
own must not be left behind without its owner, where no later request would find it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unghost.backends.sql.database import Condition, Database, ForeignKey, Query, Row, Table, quoted
from unghost.backends.sql.layouts import Layout
from unghost.guard.protocol import Refused
from unghost.wording import counted

_DEEPEST = 100


class Reach(NamedTuple):
    key: ForeignKey
    table: Table
    rows: list[Row]
    own_rows: list[Row]  # Those that go with the record, and name no other owner.
    orphaned: bool  # They would stay, and no longer say whose they are.

    @property
    def others(self) -> int:
        return len(self.rows) - len(self.own_rows) if self.key.on_delete == "cascade" else 0

    def describe(self) -> str:
        rows = f"{counted(len(self.rows), 'row')} of the table {self.table.name}"
        if self.key.on_delete == "restrict":
            return f"A foreign key forbids the delete while there {'is' if len(self.rows) == 1 else 'are'} {rows}."
        if self.key.on_delete == "set":
            return f"A foreign key would {'take the owner off' if self.orphaned else 'change'} {rows}."
        theirs = f", {self.others:,} of them another person's" if self.others else ""
        return f"A foreign key would cascade to {rows}{theirs}."


class ForeignKeys:
    def __init__(self, database: Database, layout: Layout) -> None:
        self._database, self._layout, self._keys = database, layout, database.foreign_keys()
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

    def reach(self, query: Query, where: Condition, owner: str) -> list[Reach]:
        """Follow the keys from the rows of the layout's first table that meet a condition."""
        first = self._layout.tables[0]
        if not any(key.parent == first.name and self._is_foreign(key) for key in self._keys):
            return []
        steps, waiting = [f"step0 AS (SELECT * FROM {first.sql} WHERE {where.sql})"], [(first.name, 0)]
        seen = {(first.name, repr(row)) for row in self._database.rows(query, first, where)}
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
                orphaned = key.on_delete == "set" and child != first and (parent, *key.referenced) in self._people
                own = [row for row in new if key.on_delete == "cascade" and not self._is_anothers(child, row, owner)]
                found.append(Reach(key, child, new, own, orphaned))
                if key.on_delete == "cascade":
                    if len(steps) == _DEEPEST:
                        raise Refused(f"The delete would cascade through more than {_DEEPEST} levels.")
                    seen.update((child.name, repr(row)) for row in new)
                    waiting.append((child.name, len(steps)))
                    steps.append(f"step{len(steps)} AS (SELECT * FROM {child.sql} WHERE {refers})")
        return list(_without_rows_that_go(found, seen))

    def _is_foreign(self, key: ForeignKey) -> bool:
        """A framework's own keys join the rows of one record."""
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

    def _is_anothers(self, table: Table, row: Row, owner: str) -> bool:
        subject = self._layout.subject
        if subject is None or subject.path:
            return False
        if table == self._layout.tables[0]:
            columns = [subject.column.name]
        else:
            keys = (key for key in self._keys if key.child == table.name)
            columns = [key.columns[0] for key in keys if (key.parent, *key.referenced) in self._people]
            columns += [] if subject.column.name.casefold() == "id" else [subject.column.name]
        named = {str(row[column]) for column in columns if row.get(column) is not None}
        return bool(named) and owner not in named


def refuse_harm(reached: Sequence[Reach]) -> None:
    for each in reached:
        if each.orphaned:
            raise Refused(f"{each.describe()} List that table as a store too, or allow it with ?cascade=all.")
        if each.others:
            raise Refused(f"{each.describe()} Detach those rows, or allow it with ?cascade=all.")


def _without_rows_that_go(found: list[Reach], going: set[tuple[str, str]]) -> Iterator[Reach]:
    """A row that one key would change, or that it protects, may go by another."""
    for each in found:
        rows = [r for r in each.rows if each.key.on_delete == "cascade" or (each.table.name, repr(r)) not in going]
        if rows:
            yield each._replace(rows=rows)


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(quoted, columns))
