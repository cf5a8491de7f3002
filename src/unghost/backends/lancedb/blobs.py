"""Blobs that a row only points to. Lance reads such a file as the row's value, but never removes it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from unghost.backends.lancedb import data_files, rows

_OUTSIDE = 3  # The `kind` of such a blob's descriptor.


def outlive_their_rows(table: Path, dataset: Any) -> bool:
    """Whether a deleted or replaced row points to a file that no live row does, and that may still be there."""
    found = {
        uri
        for path in data_files.of(table)
        if (columns := _columns(data_files.schema(path))) and (part := data_files.read(path, columns))
        for uri in _uris(rows.listed(part))
    }
    if found and (columns := _columns(dataset.scanner().projected_schema)):
        found -= set(_uris(rows.listed(dataset.to_table(columns={name: rows.quoted(name) for name in columns}))))
    return not all(map(_is_gone, found))


def _columns(schema: Any) -> list[str]:
    return [field.name for field in schema if _has_blobs(field.type)]


def _has_blobs(kind: Any) -> bool:
    fields = map(kind.field, range(kind.num_fields))
    return any(field.name == rows.BLOB_URI or _has_blobs(field.type) for field in fields)


def _uris(item: Any) -> Iterator[str]:
    if isinstance(item, dict) and item.get("kind") == _OUTSIDE and rows.BLOB_URI in item:
        yield item[rows.BLOB_URI]
    elif isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _uris(part)


def _is_gone(uri: str) -> bool:
    """Only of a local file can that be told."""
    parts = urlsplit(uri)
    return parts.scheme == "file" and not Path(url2pathname(parts.path)).exists()
