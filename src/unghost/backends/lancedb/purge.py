"""Rewriting a Lance table without its deleted rows, and removing every older version.

Each step is one of Lance's own commits, so a kill leaves a whole table, and another process may write meanwhile.
The rows are rewritten by an update that changes nothing. An overwrite would drop what others commit during it, and
compaction passes over files with few deletions, or with dropped columns.
"""

import os
import time
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends.holders import holders
from unghost.backends.lancedb import blobs, indexes, rows
from unghost.errors import BackendError

# A commit under way checks itself against the versions since it began, so those must outlive it.
GRACE_SECONDS = 1.0
_LANCE_KEEPS_STRAYS = 7 * 86400
_FOLDERS = ("data", "_deletions", "_indices", "_transactions", "_versions")


def latest(table: Path) -> Any:
    dataset = extras.require("lance", "lancedb").dataset(str(table))
    if (table / "_mem_wal").exists():
        raise BackendError("The table has a write-ahead log, whose rows a forget would miss. That is not supported.")
    return dataset


def stored_elsewhere(dataset: Any) -> bool:
    """A shallow clone, or a table with several storage locations."""
    return bool(dataset.base_paths())


def purge(table: Path, key: str, abandoned_after: float) -> None:
    _refuse_if_pinned(latest(table))
    if blobs.outlive_their_rows(table, latest(table)):  # The purge would remove all that says where they are.
        raise BackendError(
            "Cannot purge while a deleted row's blob is a file outside the table. Delete that file, and purge again."
        )
    clean = _rewrite(table, key)
    files = _files(table)
    time.sleep(GRACE_SECONDS)
    _release_strays(table, files, abandoned_after)
    dataset = latest(table)
    _refuse_if_pinned(dataset)
    dataset.cleanup_old_versions(versions=[v["version"] for v in dataset.versions() if v["version"] < clean])
    _check(table, clean, files)


def _refuse_if_pinned(dataset: Any) -> None:
    if dataset.tags.list() or dataset.branches.list():
        raise BackendError("Cannot purge while tags or branches pin old versions. Delete them, and purge again.")
    if stored_elsewhere(dataset):
        raise BackendError("Cannot purge a table that keeps files outside its folder, such as a shallow clone.")


def _rewrite(table: Path, key: str) -> int:
    """Returns a version that shares no file with those before the purge."""
    dataset = latest(table)
    before = _tracked(dataset, since=dataset.version)
    # With stable row ids, an index is only rebuilt if its column was updated.
    same = {column: rows.quoted(column) for column in (key, *indexes.columns(dataset))}
    # A dictionary is copied whole, with the words of deleted rows, unless it is decoded on the way.
    same |= {field.name: f"CAST({rows.quoted(field.name)} AS STRING)" for field in dataset.schema if _has_words(field)}
    if not dataset.update(same)["num_rows_updated"]:
        dataset.delete("false")  # Any commit, since the latest version holds the predicate of the last delete.
    indexes.rebuild(latest(table), before)
    dataset = latest(table)
    if before & _tracked(dataset, since=dataset.version):
        raise BackendError("Cannot purge: the table still uses files from before. Purge again.")
    return int(dataset.version)


def _has_words(field: Any) -> bool:
    return bool(rows.arrow().types.is_dictionary(field.type) and rows.is_text(field.type.value_type))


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
    """Those of the files that no version refers to, and their ages. Large blobs lie in their data file's folder."""
    tracked, ages = _tracked(latest(table)), {}
    for name in files - tracked:
        if f"{name.rpartition('/')[0]}.lance" not in tracked and not name.endswith(".json"):
            try:
                ages[name] = time.time() - (table / name).stat().st_mtime
            except FileNotFoundError:
                continue
    return ages


def _release_strays(table: Path, files: set[str], abandoned_after: float) -> None:
    """A stray is from a write that failed, or from one that is yet to commit, and only age tells them apart.

    Lance's `delete_unverified` would take both. So this backdates the abandoned ones, and Lance's own cleanup,
    which knows best what is still referred to, removes them.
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
    if any(version["version"] < clean for version in latest(table).versions()):
        raise BackendError("The purge could not remove every old version.")
    # A scan decodes a stray data file, but cannot rebuild a text from an index of its words.
    if any(name.startswith("_indices/") for name in _strays(table, files)):
        raise BackendError(
            "An index is being built, or was abandoned lately. Purge again later, or with abandoned_after=0s if "
            "nothing is writing to the table."
        )
