"""The purge of a Lance table, which rewrites it without its deleted rows and removes every older version.

Each step is one of Lance's own commits, so a kill leaves a whole table, and another process may write meanwhile.
The rows are rewritten by an update that changes nothing. An overwrite would drop what others commit during it, and
compaction passes over files with few deletions, or with dropped columns. The indexes are built anew, since they hold
values, words and vectors of rows that were deleted.

A row may only point to its blob. Lance reads such a file as the row's value, but never removes it, so the purge is
refused while a deleted row's may still be there.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from unghost import extras
from unghost.backends.holders import holders
from unghost.backends.lancedb import reader, rows
from unghost.errors import BackendError

# A commit under way checks itself against the versions since it began, so those must outlive it.
GRACE_SECONDS = 1.0
_LANCE_KEEPS_STRAYS = 7 * 86400
_FOLDERS = ("data", "_deletions", "_indices", "_transactions", "_versions")
_ALL_SEGMENTS = 2**31 - 1
_OUTSIDE = 3  # The `kind` in the descriptor of a blob that its row only points to.


def purge(table: Path, key: str, abandoned_after: float) -> None:
    _refuse_if_pinned(table, reader.latest(table))
    if _blobs_outlive_their_rows(table, reader.latest(table)):  # The purge would remove all that says where they are.
        raise BackendError(
            "Cannot purge while a deleted row's blob is a file outside the table. Delete that file, and purge again."
        )
    clean = _rewrite(table, key)
    files = _files(table)
    time.sleep(GRACE_SECONDS)
    _release_strays(table, files, abandoned_after)
    dataset = reader.latest(table)
    _refuse_if_pinned(table, dataset)
    dataset.cleanup_old_versions(versions=[v["version"] for v in dataset.versions() if v["version"] < clean])
    _check(table, clean, files)


def _refuse_if_pinned(table: Path, dataset: Any) -> None:
    if dataset.tags.list() or dataset.branches.list():
        raise BackendError("Cannot purge while tags or branches pin old versions. Delete them, and purge again.")
    if reader.stored_elsewhere(dataset):
        raise BackendError("Cannot purge a table that keeps files outside its folder, such as a shallow clone.")
    if any(_borrows_from(other, table) for other in table.parent.glob("*.lance") if other != table):
        raise BackendError(
            "Cannot purge while another table in the folder is a shallow clone of this one, since it would lose its "
            "rows. Drop the clone, or make it a full copy, and purge again."
        )


def _borrows_from(other: Path, table: Path) -> bool:
    try:
        bases = extras.require("lance", "lancedb").dataset(str(other)).base_paths().values()
    except (OSError, ValueError):  # It is no table.
        return False
    paths = (Path(url2pathname(base.path[7:]) if base.path.startswith("file://") else base.path) for base in bases)
    # A relative path starts wherever the clone's maker ran.
    return any(p.resolve().is_relative_to(table) if p.is_absolute() else table.name in p.parts for p in paths)


def _blobs_outlive_their_rows(table: Path, dataset: Any) -> bool:
    """Whether a deleted or replaced row points to a file that no live row does, and that may still be there."""
    found = {
        uri
        for path in reader.data_files(table)
        if (columns := _blob_columns(reader.file_schema(path))) and (part := reader.read_file(path, columns))
        for uri in _blob_uris(rows.listed(part))
    }
    if found and (columns := _blob_columns(dataset.scanner().projected_schema)):
        found -= set(_blob_uris(rows.listed(dataset.to_table(columns={name: rows.quoted(name) for name in columns}))))
    return not all(map(_is_gone, found))


def _blob_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if _has_blobs(field.type)]


def _has_blobs(kind: Any) -> bool:
    fields = map(kind.field, range(kind.num_fields))
    return any(field.name == rows.BLOB_URI or _has_blobs(field.type) for field in fields)


def _blob_uris(item: Any) -> Iterator[str]:
    if isinstance(item, dict) and item.get("kind") == _OUTSIDE and rows.BLOB_URI in item:
        yield item[rows.BLOB_URI]
    elif isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _blob_uris(part)


def _is_gone(uri: str) -> bool:
    """Whether a blob's file is known to be gone, which can only be told of a local file."""
    parts = urlsplit(uri)
    return parts.scheme == "file" and not Path(url2pathname(parts.path)).exists()


def _rewrite(table: Path, key: str) -> int:
    """Rewrite every row and index, and return a version that shares no file with those before the purge."""
    dataset = reader.latest(table)
    before = _tracked(dataset, since=dataset.version)
    # With stable row ids, an index is only rebuilt if its column was updated.
    same = {column: rows.quoted(column) for column in (key, *_indexed_columns(dataset))}
    # A dictionary is copied whole, with the words of deleted rows, unless it is decoded on the way.
    same |= {field.name: f"CAST({rows.quoted(field.name)} AS STRING)" for field in dataset.schema if _has_words(field)}
    if not dataset.update(same)["num_rows_updated"]:
        dataset.delete("false")  # Any commit, since the latest version holds the predicate of the last delete.
    _rebuild_indexes(reader.latest(table), before)
    dataset = reader.latest(table)
    if before & _tracked(dataset, since=dataset.version):
        raise BackendError("Cannot purge: the table still uses files from before. Purge again.")
    return int(dataset.version)


def _has_words(field: Any) -> bool:
    return bool(rows.arrow().types.is_dictionary(field.type) and rows.is_text(field.type.value_type))


def _indexed_columns(dataset: Any) -> set[str]:
    """Return the top-level columns that have an index on them, or on a field inside them."""
    indexed = {field for index in dataset.describe_indices() for field in index.fields}
    return {field.name() for field in dataset.lance_schema.fields() if indexed & _field_ids(field)}


def _field_ids(field: Any) -> set[int]:
    return {field.id()}.union(*map(_field_ids, field.children()))


def _rebuild_indexes(dataset: Any, old_files: set[str]) -> None:
    """Build every index anew.

    Every row is new by now, so optimising starts from scratch, with the settings that each index has.
    """
    dataset.optimize.optimize_indices(num_indices_to_merge=_ALL_SEGMENTS, retrain=True)
    dataset.checkout_latest()
    old = {name.split("/")[1] for name in old_files if name.startswith("_indices/")}
    for index in dataset.describe_indices():
        if any(segment.uuid in old for segment in index.segments):
            _declare_again(dataset, index)  # Lance leaves an index as it is when there are no rows to put in it.


def _declare_again(dataset: Any, index: Any) -> None:
    details, [column] = index.details, index.field_names
    common = {"name": index.name, "replace": True, "train": False}
    if index.index_type.startswith("IVF"):
        dataset.create_index(column, index.index_type, **common, **_vector_settings(details))
    else:
        settings = {name: value for name, value in details.items() if value is not None}
        config = extras.require("lance.indices", "lancedb").IndexConfig(index.index_type.lower(), settings)
        granularity = extras.require("lance.query", "lancedb").DocumentGranularity
        unit = granularity(settings.get("document_granularity", "row"))
        dataset.create_scalar_index(column, config, **common, document_granularity=unit)


def _vector_settings(details: dict[str, Any]) -> dict[str, Any]:
    graph, compression = details.get("hnsw", {}), details.get("compression", {})
    settings = {
        "metric": details.get("metric_type"),
        "target_partition_size": details.get("target_partition_size"),
        "num_sub_vectors": compression.get("num_sub_vectors"),
        "num_bits": compression.get("num_bits"),
        "m": graph.get("max_connections"),
        "ef_construction": graph.get("construction_ef"),
        "max_level": graph.get("max_level"),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _tracked(dataset: Any, since: int | None = None) -> set[str]:
    return {path for batch in dataset.tracked_files(min_version=since) for path in batch["path"].to_pylist()}


def _files(table: Path) -> set[str]:
    return {
        Path(folder, name).relative_to(table).as_posix()
        for top in _FOLDERS
        for folder, _, names in os.walk(table / top)
        for name in names
    }


def _strays(table: Path, files: set[str]) -> dict[str, float]:
    """Return the age of each of these files that no version refers to.

    Large blobs lie in their data file's folder, and count as part of that file.
    """
    tracked, ages = _tracked(reader.latest(table)), {}
    for name in files - tracked:
        if f"{name.rpartition('/')[0]}.lance" not in tracked and not name.endswith(".json"):
            try:
                ages[name] = time.time() - (table / name).stat().st_mtime
            except FileNotFoundError:
                continue
    return ages


def _release_strays(table: Path, files: set[str], abandoned_after: float) -> None:
    """Remove unfinished files that nobody has open, and let Lance's cleanup take the abandoned strays.

    A stray is from a write that failed, or from one that is yet to commit, and only age tells them apart. Lance's
    `delete_unverified` would take both. So this backdates the abandoned ones, and Lance's own cleanup, which knows best
    what is still referred to, removes them.
    """
    strays = _strays(table, files)
    quiet = all(age >= abandoned_after for age in strays.values())  # A long write has old files as well as new.
    long_ago = time.time() - _LANCE_KEEPS_STRAYS - 86400
    for name in strays:
        path = table / name
        if path.name.startswith(".tmp") or "#" in path.name:
            # Unfinished. Its writer, if it has one, still has to rename it, so it would fail and not lose rows.
            if not holders(path, extra="lancedb"):
                path.unlink(missing_ok=True)
        elif quiet or path.suffix == ".txn":  # That is written an instant before its commit, and may hold a key.
            os.utime(path, (long_ago, long_ago))


def _check(table: Path, clean: int, files: set[str]) -> None:
    if any(version["version"] < clean for version in reader.latest(table).versions()):
        raise BackendError("The purge could not remove every old version.")
    # A scan decodes a stray data file, but cannot rebuild a text from an index of its words.
    if any(name.startswith("_indices/") for name in _strays(table, files)):
        raise BackendError(
            "An index is being built, or was abandoned lately. Purge again later, or with abandoned_after=0s if "
            "nothing is writing to the table."
        )
