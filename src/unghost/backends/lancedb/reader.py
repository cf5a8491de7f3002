"""The reader of a Lance table, which finds rows by key or by subject.

It reads the latest version, and also the data files one by one. Unlike a version, they show the rows that were deleted,
and those of branches.

`Live` and `History` remember keys, so that the whole table is not read again for each of 1,000 forgets. Whose a row is
comes from a column, or from a field of a struct, such as `metadata.user`.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import owners
from unghost.backends.lancedb import rows
from unghost.errors import BackendError, InvalidInput

_READS_BEFORE_LISTING = 8  # Listing all keys is wasted on a version that is soon replaced.


def latest(table: Path) -> Any:
    dataset = extras.require("lance", "lancedb").dataset(str(table))
    if (table / "_mem_wal").exists():
        raise BackendError("The table has a write-ahead log, whose rows a forget would miss. That is not supported.")
    return dataset


def stored_elsewhere(dataset: Any) -> bool:
    """Whether a table has files outside its folder, as a shallow clone or one with several storage locations does."""
    return bool(dataset.base_paths())


def data_files(table: Path) -> list[Path]:
    """List the data files of every version and every branch."""
    return [*table.glob("data/*.lance"), *filter(Path.is_file, table.glob("tree/**/data/*.lance"))]


def branches(dataset: Any) -> list[Any]:
    """Return the latest version of each branch."""
    return [dataset.checkout_version((name, None)) for name in dataset.branches.list()]


def _version(dataset: Any) -> object:
    """Name a version, with its time, since numbers start again when a table is dropped and made anew."""
    return dataset.version, dataset.get_version()["timestamp"]


def has_nameless_rows(table: Path, dataset: Any, columns: Iterable[str]) -> bool:
    """Whether a file with rows that the latest version does not show cannot be searched by these columns."""
    return _has_nameless_rows(table, frozenset(columns), _version(dataset), frozenset(data_files(table)))


@lru_cache(maxsize=4)  # A forget asks once for each of its keys.
def _has_nameless_rows(table: Path, columns: frozenset[str], _at: object, files: frozenset[Path]) -> bool:
    whole = (fragment for fragment in latest(table).get_fragments() if fragment.deletion_file() is None)
    shown = {file.path for fragment in whole for file in fragment.data_files()}
    return any(not columns <= set(file_schema(path).names) for path in files if path.name not in shown)


def read_file(path: Path, columns: Iterable[str]) -> Any:
    """Read these columns of a data file.

    It returns None for a file without one of them, and for one that cannot be read, which a scan reports by itself.
    """
    try:
        return _open_file(path, columns=[rows.quoted(column) for column in columns]).read_all().to_table()
    except (OSError, ValueError):
        return None


def file_schema(path: Path) -> Any:
    """Return a data file's schema, or an empty one if the file cannot be read."""
    try:
        return _open_file(path).metadata().schema
    except (OSError, ValueError):
        return rows.arrow().schema([])


def _take_rows(path: Path, positions: list[int]) -> list[rows.Row]:
    try:
        return rows.listed(_open_file(path).take_rows(positions).to_table())
    except OSError:
        if path.exists():
            raise
        return []  # Another process has just cleaned it up.


def _open_file(path: Path, **options: Any) -> Any:
    return extras.require("lance.file", "lancedb").LanceFileReader(str(path), **options)


class Live:
    """The rows of a table's latest version. A version never changes, so what is known of one stays true."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._state: tuple[object, int, Any] = (None, 0, None)  # One value, so that threads cannot mix versions.

    def find(self, dataset: Any, key: str | int) -> list[rows.Row]:
        fragments, listing = None, self._listing(dataset)
        if listing is not None:
            addresses = listing["_rowaddr"].take(_positions(listing["key"], key)).to_pylist()
            if not addresses:
                return []
            fragments = [dataset.get_fragment(number) for number in sorted({address >> 32 for address in addresses})]
        where = rows.one_of(self._column, [key])
        return rows.listed(dataset.scanner(filter=where, fragments=fragments, blob_handling="all_binary").to_table())

    def _listing(self, dataset: Any) -> Any:
        version, state = _version(dataset), self._state
        _, reads, listing = state if state[0] == version else (None, 0, None)
        if listing is None and reads >= _READS_BEFORE_LISTING:
            listing = dataset.to_table(columns={"key": rows.quoted(self._column)}, with_row_address=True)
            listing = listing.combine_chunks()
        self._state = version, reads + 1, listing
        return listing


class History:
    """The rows in a table's data files, whether deleted, replaced or live. A data file never changes."""

    def __init__(self, table: Path, column: str) -> None:
        self._table, self._column = table, column
        self._keys: dict[Path, Any] = {}

    def find(self, key: str | int) -> Iterator[rows.Row]:
        known, paths = self._keys, data_files(self._table)
        self._keys = files = {path: known[path] if path in known else self._read_keys(path) for path in paths}
        for path, keys in files.items():
            if keys and len(found := _positions(keys.column(0), key)):
                yield from _take_rows(path, found.to_pylist())

    def _read_keys(self, path: Path) -> Any:
        return read_file(path, [self._column])


def _positions(keys: Any, key: str | int) -> Any:
    arrow, compute = rows.arrow(), extras.require("pyarrow.compute", "lancedb")
    matches = compute.equal(keys.cast(arrow.large_string()), str(key))
    return compute.indices_nonzero(matches.combine_chunks())


def subject_type(schema: Any, path: str) -> Any:
    kind = rows.arrow().struct(list(schema))
    for name in path.split("."):
        if not rows.arrow().types.is_struct(kind) or kind.get_field_index(name) < 0:
            raise InvalidInput("The table has no such subject column.")
        kind = kind.field(name).type
    kind = kind.value_type if rows.is_list(kind) else kind
    if not rows.is_name(kind):
        raise InvalidInput("The subject column must hold texts or integers, or lists of them.")
    return kind


def live_keys_of(dataset: Any, key: str, path: str, subject: str) -> list[str | int]:
    subject_type(dataset.schema, path)
    owned = [(name, subject in whose) for name, whose in live_subjects(dataset, key, path)]
    found = dict.fromkeys(name for name, theirs in owned if theirs)
    if None in found:
        raise BackendError("A row of this subject has no key, so it cannot be forgotten by one.")
    if any(name in found for name, theirs in owned if not theirs):
        raise BackendError(
            "A row of this subject has the same key as somebody else's, which a forget would remove too. "
            "Name a key column whose values are unique."
        )
    return list(found)


def live_subjects(dataset: Any, key: str, path: str) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each row's key and its subjects."""
    columns = {"key": rows.quoted(key), "of": ".".join(map(rows.quoted, path.split(".")))}
    for batch in dataset.to_batches(columns=columns):
        yield from zip(batch["key"].to_pylist(), map(owners.subjects, batch["of"].to_pylist()), strict=True)


def stored_keys(table: Path, key: str) -> set[str | int]:
    """Return the key of every row that is still on disk."""
    parts = (read_file(file, [key]) for file in data_files(table))
    return {name for part in parts if part for name in part[key].drop_null().to_pylist()}


def stored_keys_of(table: Path, key: str, path: str, subject: str) -> set[str | int]:
    """Return the key of every row that was ever the subject's and is still on disk."""
    column, *inside = path.split(".")
    field_of = extras.require("pyarrow.compute", "lancedb").struct_field
    found: set[Any] = set()
    for file in data_files(table):
        if part := read_file(file, {key, column}):
            with suppress(ValueError, NotImplementedError):  # A file from before the column had that field.
                found.update(_matching(part[key], reduce(field_of, inside, part[column]), subject))
    return found - {None}


def _matching(keys: Any, fields: Any, subject: str) -> Iterator[Any]:
    pairs = zip(keys.to_pylist(), fields.to_pylist(), strict=True)
    return (key for key, field in pairs if subject in owners.subjects(field))
