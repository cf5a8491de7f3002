"""What may be written as a Chroma record."""

from typing import Any

from unghost import extras
from unghost.backends.chroma import engine
from unghost.errors import InvalidInput

_FLOAT32_MAX = 3.4e38


def check(value: Any, size: int | None) -> None:
    """The engine trusts its client to do this, and one bad entry in its log stops the whole collection."""
    if not isinstance(value, dict) or "embedding" not in value or value.keys() - set(engine.FIELDS):
        raise InvalidInput("A Chroma value is a dict with 'embedding', and optionally 'document', 'metadata', 'uri'.")
    if not _is_vector(value["embedding"], size):
        raise InvalidInput("The embedding must be finite numbers, as many as the collection's other vectors have.")
    if not all(isinstance(value.get(field), str | None) for field in ("document", "uri")):
        raise InvalidInput("A Chroma document or URI must be text.")
    if value.get("metadata") not in (None, {}) and not _is_metadata(value["metadata"]):
        raise InvalidInput("Chroma metadata maps names to texts, numbers, booleans, or lists of one of these.")


def _is_vector(vector: Any, size: int | None) -> bool:
    try:
        return len(vector) == (size or len(vector)) > 0 and all(abs(number) < _FLOAT32_MAX for number in vector)
    except (TypeError, ValueError):
        return False


def _is_metadata(metadata: Any) -> bool:
    try:
        extras.require("chromadb.api.types", "chroma").validate_metadata(metadata)
    except (TypeError, ValueError):
        return False
    return not any(name.startswith("chroma:") or part is None for name, part in metadata.items())
