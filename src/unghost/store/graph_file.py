"""The memory file of MCP's reference server: a line for each entity, and one for each relation.

An entity is about itself and a relation about both of its ends, so forgetting a name takes its entity and its
relations. No other entity's record repeats them.
"""

from collections.abc import Iterator
from typing import Any

from unghost.errors import InvalidInput
from unghost.rules.vocabulary import word
from unghost.store import drafts, names
from unghost.store.drafts import Draft

_SPELLINGS = {word(field): field for field in ("type", "name", "entityType", "observations")}
_SPELLINGS |= {word(field): field for field in ("from", "to", "relationType")}


def is_graph_line(item: dict[str, Any]) -> bool:
    fields = set(map(word, item))
    return "type" in fields and fields.isdisjoint(("key", "value"))


class Graph:
    """Collects the lines first, since a file can name an entity twice and the later must not replace the earlier."""

    def __init__(self) -> None:
        self._records: dict[str, tuple[dict[str, Any], list[str]]] = {}

    def add(self, item: dict[str, Any]) -> None:
        # Forks of the server add fields, which stay in the value.
        value = {_SPELLINGS.get(word(field), field): part for field, part in item.items()}
        if len(value) != len(item):
            raise InvalidInput("It names the same field twice.")
        key, subjects = _place(word(value.pop("type")), value)
        drafts.draft(key, value)  # Now, while the error can name the line.
        if key in self._records:
            _merge(self._records[key][0], value)
        else:
            self._records[key] = value, subjects

    def drafts(self, namespace: names.Namespace) -> Iterator[Draft]:
        return (drafts.draft(key, value, namespace, subjects) for key, (value, subjects) in self._records.items())


def _place(kind: str, value: dict[str, Any]) -> tuple[str, list[str]]:
    """The key and the subjects."""
    if kind == "entity":
        name, said = _name(value, "name"), value.get("observations")
        if not isinstance(said, list) or not all(isinstance(each, str) for each in said):
            raise InvalidInput("An entity's 'observations' must be a list of texts.")
        return f"entity:{name}", [name]
    if kind == "relation":
        parts = [_name(value, field) for field in ("from", "relationType", "to")]
        escaped = (part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)
        return f"relation:{'|'.join(escaped)}", parts[::2]
    raise InvalidInput("It has no 'key', and its 'type' is neither 'entity' nor 'relation'.")


def _name(value: dict[str, Any], field: str) -> str:
    if field not in value:
        raise InvalidInput(f"It has no '{field}'.")
    return names.name(value[field], f"Its '{field}'")


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> None:
    if _details(earlier) != _details(later):
        raise InvalidInput("An earlier line has this entity or relation with another type or other fields. Keep one.")
    if isinstance(later.get("observations"), list) and isinstance(earlier.get("observations"), list):
        earlier["observations"] += later["observations"]


def _details(value: dict[str, Any]) -> dict[str, Any]:
    return {field: part for field, part in value.items() if field not in ("name", "observations", "from", "to")}
