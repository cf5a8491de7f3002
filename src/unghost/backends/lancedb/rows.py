"""Between Arrow rows and a guard's keys, values and traces."""

import random
from collections.abc import Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

from unghost import extras
from unghost.backends import owners
from unghost.errors import InvalidInput
from unghost.guard.protocol import Traces, texts_in

Row = dict[str, Any]
BLOB_URI = "blob_uri"  # A field of the descriptor that a data file has in place of a blob.
_SHORTEST_RUN = 16  # Of text inside binary data. Shorter ones occur by chance.


def arrow() -> Any:
    return extras.require("pyarrow", "lancedb")


def quoted(column: str) -> str:
    return "`" + column.replace("`", "``") + "`"


def is_text(kind: Any) -> bool:
    return bool(arrow().types.is_string(kind) or arrow().types.is_large_string(kind))


def is_name(kind: Any) -> bool:
    """Whether a column of this type can hold keys or subjects."""
    return is_text(kind) or bool(arrow().types.is_integer(kind))


def is_list(kind: Any) -> bool:
    return bool(arrow().types.is_list(kind) or arrow().types.is_large_list(kind))


def stored(name: str, kind: Any) -> str | int | None:
    """Return a key or subject as a column of this type holds it, or None if it cannot."""
    if is_text(kind):
        return name
    return owners.integer(name, kind.bit_width, signed=arrow().types.is_signed_integer(kind))


def one_of(column: str, values: Iterable[str | int]) -> str:
    """Return the predicate that a column has one of these values.

    In Lance's SQL only the quote is special inside a text: a backslash is not.
    """
    literals = ("'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value) for value in values)
    return f"{quoted(column)} IN ({', '.join(literals)})"


def listed(table: Any) -> list[Row]:
    try:
        return list(table.to_pylist())
    except (ValueError, OverflowError):
        return [{name: _plain(table[name][at]) for name in table.schema.names} for at in range(len(table))]


def _plain(scalar: Any) -> Any:
    """Convert an Arrow scalar to Python.

    Python's times end at microseconds and the year 9999, so one that Arrow alone can hold becomes text.
    """
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if arrow().types.is_struct(scalar.type):
            return {name: _plain(part) for name, part in scalar.items()}
        if arrow().types.is_nested(scalar.type):
            return [_plain(part) for part in scalar.values]
        return scalar.cast(arrow().string()).as_py()


def vector_column(schema: Any) -> str | None:
    """Return the vector column that LanceDB searches by default, or else the first, or None if there is none."""
    columns = [str(field.name) for field in schema if _is_vector(field.type)]
    return "vector" if "vector" in columns else next(iter(columns), None)


def part_at(row: Row, path: str) -> Any:
    part: Any = row
    for name in path.split("."):
        part = None if part is None else part[name]
    return part


def as_json(item: Any) -> Any:
    """Turn a value's times and decimals into text, which loses nothing. Binary data stays, for the import to refuse."""
    if isinstance(item, dict):
        return {name: as_json(part) for name, part in item.items()}
    if isinstance(item, list | tuple):
        return [as_json(part) for part in item]
    if isinstance(item, date | time):
        return item.isoformat()
    return str(item) if isinstance(item, Decimal) else item


def traces(rows: Iterable[Row]) -> Traces:
    leaves = list(_leaves(list(rows)))
    vectors = [leaf for leaf in leaves if isinstance(leaf, tuple)]
    return Traces(list(dict.fromkeys(texts_in(leaves))), list(dict.fromkeys(vectors)))


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list) and len(item) > 1 and all(isinstance(number, float) for number in item):
        yield tuple(item)
    elif isinstance(item, dict) and {"kind", "blob_id", BLOB_URI} <= item.keys():
        return  # Most of an address is also in other rows' addresses, where it would be taken for residue.
    elif isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _leaves(part)
    elif isinstance(item, bytes):
        runs = texts_in(item)
        yield from (run for run in runs if len(runs) == 1 or len(run) >= _SHORTEST_RUN)
    else:
        yield item


def canary(text: str, fields: list[Any]) -> Row:
    """Make a row with this text in its first text column.

    Every vector column gets a vector, and every other required column a filler.
    """
    column = next((field.name for field in fields if is_text(field.type)), None)
    if column is None:
        raise InvalidInput("The table has no text column, other than its key, for a canary.")
    numbers = random.Random(text)
    needed = [field for field in fields if not field.nullable or _is_vector(field.type)]
    return {field.name: _filler(field.type, numbers) for field in needed} | {column: text}


def _is_vector(kind: Any) -> bool:
    return bool(arrow().types.is_fixed_size_list(kind) and arrow().types.is_floating(kind.value_type))


def _filler(kind: Any, numbers: random.Random) -> Any:
    types = arrow().types
    if types.is_fixed_size_list(kind):
        return [_filler(kind.value_type, numbers) for _ in range(kind.list_size)]
    if types.is_struct(kind):
        return {field.name: _filler(field.type, numbers) for field in kind}
    if types.is_floating(kind):
        return numbers.randrange(-1024, 1024) / 1024  # The same in float16.
    if types.is_nested(kind):
        return []
    return False if types.is_boolean(kind) else 0 if types.is_primitive(kind) else ""
