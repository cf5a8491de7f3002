"""Whose a row is, by a column or by a field of a struct, such as `metadata.user`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import owners
from unghost.backends.lancedb import data_files, rows
from unghost.errors import BackendError, InvalidInput


def column_type(schema: Any, path: str) -> Any:
    kind = rows.arrow().struct(list(schema))
    for name in path.split("."):
        if not rows.arrow().types.is_struct(kind) or kind.get_field_index(name) < 0:
            raise InvalidInput("The table has no such subject column.")
        kind = kind.field(name).type
    kind = kind.value_type if rows.is_list(kind) else kind
    if not rows.is_name(kind):
        raise InvalidInput("The subject column must hold texts or integers, or lists of them.")
    return kind


def live_keys(dataset: Any, key: str, path: str, subject: str) -> list[str | int]:
    column_type(dataset.schema, path)
    batches = dataset.to_batches(columns={"key": rows.quoted(key), "of": ".".join(map(rows.quoted, path.split(".")))})
    found = dict.fromkeys(each for batch in batches for each in _matching(batch["key"], batch["of"], subject))
    if None in found:
        raise BackendError("A row of this subject has no key, so it cannot be forgotten by one.")
    return list(found)


def keys_in_files(table: Path, key: str, path: str, subject: str) -> set[str | int]:
    """Of every row that was ever the subject's and is still on disk."""
    column, *inside = path.split(".")
    field_of = extras.require("pyarrow.compute", "lancedb").struct_field
    found: set[Any] = set()
    for file in data_files.of(table):
        if part := data_files.read(file, {key, column}):
            with suppress(ValueError, NotImplementedError):  # A file from before the column had that field.
                found.update(_matching(part[key], reduce(field_of, inside, part[column]), subject))
    return found - {None}


def _matching(keys: Any, fields: Any, subject: str) -> Iterator[Any]:
    pairs = zip(keys.to_pylist(), fields.to_pylist(), strict=True)
    return (key for key, field in pairs if subject in owners.subjects(field))
