"""What LangGraph's SQLite and PostgreSQL stores have in common: how they name an item, and what it may hold."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace

SEPARATOR = "."


def prefix(namespace: Namespace) -> str:
    """Return the `prefix` column. A label with a period is refused, since it would name somebody else's namespace."""
    if any(SEPARATOR in label or "\0" in label for label in namespace):
        raise InvalidInput("A LangGraph namespace label cannot hold a period or a NUL.")
    return SEPARATOR.join(namespace)


def namespace_of(stored_prefix: str) -> Namespace:
    return tuple(stored_prefix.split(SEPARATOR)) if stored_prefix else ()


def canonical(key: str, namespace: Namespace) -> Name:
    return namespace_of(prefix(namespace)), key


def writable(value: Any, namespace: Namespace) -> dict[str, Any]:
    """Return the value if LangGraph's own `put` would take it in this namespace. There, None would mean a delete."""
    if not prefix(namespace) or not all(namespace) or namespace[0] == "langgraph":
        raise InvalidInput("A LangGraph item needs a namespace, whose first label is not 'langgraph'.")
    if not isinstance(value, Mapping) or not _is_json(dict(value)):
        raise InvalidInput("A LangGraph item's value must be a JSON object.")
    return dict(value)


def one_vector(vectors: Sequence[Sequence[float]]) -> Sequence[float] | None:
    """Merge an item's vectors, one for each indexed field, into their mean direction, since a record has only one."""
    if len(vectors) < 2:
        return vectors[0] if vectors else None
    rows = np.array(vectors, float)
    return list((rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)).mean(axis=0))


def canary(text: str) -> dict[str, Any]:
    return {"text": text}


def _is_json(value: dict[str, Any]) -> bool:
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return True
