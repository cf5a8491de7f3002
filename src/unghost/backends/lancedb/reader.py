"""Finding a key's rows without reading the whole table again for each of 1,000 forgets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends.lancedb import data_files, rows

_READS_BEFORE_LISTING = 8  # Listing all keys is wasted on a version that is soon replaced.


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
        # With its time, since numbers start again when a table is dropped and made anew.
        version = dataset.version, dataset.get_version()["timestamp"]
        state = self._state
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
        known, paths = self._keys, data_files.of(self._table)
        self._keys = files = {path: known[path] if path in known else self._read_keys(path) for path in paths}
        for path, keys in files.items():
            if keys and len(found := _positions(keys.column(0), key)):
                yield from data_files.take(path, found.to_pylist())

    def _read_keys(self, path: Path) -> Any:
        return data_files.read(path, [self._column])


def _positions(keys: Any, key: str | int) -> Any:
    arrow, compute = rows.arrow(), extras.require("pyarrow.compute", "lancedb")
    matches = compute.equal(keys.cast(arrow.large_string()), str(key))
    return compute.indices_nonzero(matches.combine_chunks())
