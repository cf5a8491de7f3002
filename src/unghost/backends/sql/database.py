"""What the SQL back end needs of SQLite and of PostgreSQL.

A name in a query always comes from the database's own catalog. An id is always a bound value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from unghost.errors import InvalidInput
from unghost.guard.protocol import Origin, OtherTable, PartialPurge, Replica, Traces, UnknownField, words_in
from unghost.rules.policy import suggest
from unghost.scan.model import RecordName

T = TypeVar("T")

FORBIDDEN = "A foreign key or a trigger forbids the delete."

Row = dict[str, Any]
Query = Callable[[str, Sequence[Any]], list[tuple[Any, ...]]]


class Kind(Enum):
    TEXT = auto()  # Stored as it reads: text, JSON and bytes.
    VECTOR = auto()
    OTHER = auto()  # Such as a number, a time or a UUID, which the files keep in a form of their own.


class Column(NamedTuple):
    name: str
    type: str
    kind: Kind
    primary: bool
    generated: bool  # The database makes each value, and never the same one twice.


class Table(NamedTuple):
    name: str  # As a user writes it.
    sql: str
    columns: dict[str, Column]

    def field(self, name: str) -> "Field":
        """Find a column, or with a period in `name` a field of the JSON in one."""
        column, *path = [name] if name in self.columns else name.split(".")
        spelled = [each for each in self.columns if each.casefold() == column.casefold()]
        if column not in self.columns and len(spelled) != 1:
            raise UnknownField(f"The table {self.name} has no such column. {suggest(column, self.columns)}")
        return Field(self.columns.get(column) or self.columns[spelled[0]], tuple(path))


class Field(NamedTuple):
    column: Column
    path: tuple[str, ...] = ()


class Condition(NamedTuple):
    sql: str
    values: Sequence[Any] = ()


class ForeignKey(NamedTuple):
    child: str
    columns: tuple[str, ...]
    parent: str
    referenced: tuple[str, ...]
    on_delete: str  # cascade, set or restrict


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Quote the name of a JSON field, for which neither database takes a bound value everywhere."""
    if not text or set(text) & set("'\"\\\0"):
        raise InvalidInput("The name of a JSON field must not be empty, or have a quotation mark or a backslash.")
    return text


class Database(ABC):
    where: str  # Such as "in SQLite". It goes into receipts.
    forms: tuple[str, ...]

    @property
    @abstractmethod
    def place(self) -> object:
        """What is equal for the same database."""

    # The catalog

    @abstractmethod
    def table_names(self) -> list[str]: ...

    @abstractmethod
    def find(self, name: str) -> Table | None: ...

    @abstractmethod
    def foreign_keys(self) -> list[ForeignKey]: ...

    @abstractmethod
    def own_words(self) -> list[str]:
        """Return the texts of the schema, which are in the files and are nobody's data."""

    def table(self, name: str) -> Table:
        if (found := self.find(name)) is None:
            known = self.table_names()
            raise InvalidInput(f"The database has no such table. {suggest(name, known) if known else 'It has none.'}")
        return found

    # Queries

    @abstractmethod
    def as_text(self, field: Field) -> str:
        """Return SQL for a field's value as an id is written."""

    @abstractmethod
    def equals(self, field: Field, text: str) -> Condition:
        """Match an id whole and exactly, whatever the column's type and collation."""

    @abstractmethod
    def selected(self, column: Column) -> str:
        """Return SQL that gives a column as plain data, which is the same each time."""

    @abstractmethod
    def row_id(self, table: Table) -> str:
        """Return SQL for a text that tells a row from all others, until the transaction ends."""

    @abstractmethod
    def among(self, table: Table, within: Condition, row_ids: Sequence[str]) -> Condition:
        """Narrow a condition to the rows with these ids."""

    @abstractmethod
    def query(self, sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def stream(self, sql: str) -> Iterator[tuple[Any, ...]]: ...

    @abstractmethod
    def transaction(self, work: Callable[[Query], T]) -> T:
        """Run `work` atomically, with foreign keys in force. It raises `Refused` if a constraint forbids it."""

    def select(self, table: Table, *first: str) -> str:
        return f"SELECT {', '.join([*first, *map(self.selected, table.columns.values())])} FROM {table.sql}"

    def rows(self, query: Query, table: Table, where: Condition) -> list[Row]:
        found = query(f"{self.select(table)} WHERE {where.sql}", where.values)
        return [dict(zip(table.columns, row, strict=True)) for row in found]

    def traces(self, table: Table) -> Iterator[Traces]:
        """Yield every row as the files have it, for a scan to compare."""
        are_vectors = [column.kind is Kind.VECTOR for column in table.columns.values()]
        for row in self.stream(self.select(table)):
            cells = [(cell, is_vector) for cell, is_vector in zip(row, are_vectors, strict=True) if cell is not None]
            texts = (cell for cell, is_vector in cells if not is_vector)
            yield Traces(_words(texts), [cell for cell, is_vector in cells if is_vector and is_plain_vector(cell)])

    @abstractmethod
    def tables_besides(self, own: Collection[str]) -> list[Table]:
        """Describe the other tables of this database that have rows of their own."""

    @abstractmethod
    def other_tables(self, own: Collection[str]) -> Iterator[OtherTable]: ...

    # Nodes and files

    @abstractmethod
    def spellings(self, table: Table, field: Field, name: str) -> list[RecordName]:
        """Spell an id as this field keeps it, where a search for a whole word would not see it."""

    @abstractmethod
    def hides(self, field: Field) -> str:
        """Say in which rows the files may have an id of this field unseen: in `all`, in `deleted` ones, or in none."""

    @abstractmethod
    def identity(self, scheme: str, part: str) -> str: ...

    @abstractmethod
    def origin(self, scheme: str, part: str) -> Origin: ...

    @abstractmethod
    def replicas(self, read: Callable[..., Any]) -> list[Replica]:
        """List the other nodes. `read` takes a `Query` for one of them first, and then a record's name."""

    @abstractmethod
    def files(self) -> list[Path] | None: ...

    @abstractmethod
    def flush(self) -> None:
        """Have the files show what the tables hold now."""

    @abstractmethod
    def table_at(self, file: str) -> str | None: ...

    @abstractmethod
    def doubts(self, name: str) -> list[str]: ...

    @abstractmethod
    def purge(self, tables: Sequence[Table]) -> PartialPurge | None: ...

    @abstractmethod
    def check_purge(self, tables: Sequence[Table]) -> PartialPurge | None: ...

    @abstractmethod
    def close(self) -> None: ...


def is_plain_vector(cell: Any) -> bool:
    return isinstance(cell, list) and len(cell) > 1 and all(isinstance(number, float | int) for number in cell)


def _words(cells: Iterable[Any]) -> list[str]:
    """List the words of these cells.

    A text that is mostly an id, such as a column of integers, must explain a find of that id too.
    """
    return [word for cell in cells for word in ([str(cell)] if isinstance(cell, int | str) else words_in(cell))]
