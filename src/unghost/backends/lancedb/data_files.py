"""Reading a table's data files one by one. Unlike a version, they also show the rows that were deleted."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends.lancedb import rows


def of(table: Path) -> list[Path]:
    folder = table / "data"
    return [path for path in folder.iterdir() if path.suffix == ".lance"] if folder.exists() else []


def read(path: Path, columns: Iterable[str]) -> Any:
    """None for a file without one of the columns, or one that cannot be read, which a scan reports by itself."""
    try:
        return _reader(path, columns=[rows.quoted(column) for column in columns]).read_all().to_table()
    except (OSError, ValueError):
        return None


def schema(path: Path) -> Any:
    """Empty for a file that cannot be read."""
    try:
        return _reader(path).metadata().schema
    except (OSError, ValueError):
        return rows.arrow().schema([])


def take(path: Path, positions: list[int]) -> list[rows.Row]:
    try:
        return rows.listed(_reader(path).take_rows(positions).to_table())
    except OSError:
        if path.exists():
            raise
        return []  # Another process has just cleaned it up.


def _reader(path: Path, **options: Any) -> Any:
    return extras.require("lance.file", "lancedb").LanceFileReader(str(path), **options)
