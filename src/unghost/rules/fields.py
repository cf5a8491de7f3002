"""Naming the fields of a JSON object, and the object without them. No error repeats a name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Any

from unghost.errors import InvalidInput
from unghost.rules.names import require_unicode
from unghost.rules.unicode import normalize

MAX_FIELDS = 1000
MAX_STEPS = 100

_ALIKE = 0.75  # Two letters that changed places in a name of four.

Path = tuple[str, ...]
Field = str | Path  # Dotted text, or the exact names.
_Place = tuple[str | int, ...]


def fields(given: object) -> tuple[Field, ...]:
    items = [given] if isinstance(given, str) else given
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        raise InvalidInput("The fields must be a list of names, such as ['phone', 'address.street'].")
    found = tuple(map(_field, islice(items, MAX_FIELDS + 1)))
    if not 0 < len(found) <= MAX_FIELDS:
        raise InvalidInput(f"Name 1 to {MAX_FIELDS:,} fields. To remove the whole record, forget it.")
    return found


def without(value: dict[str, Any], named: Iterable[Field]) -> dict[str, Any] | None:
    """Return an object without these fields, or None if it has none of them."""
    places = {place for field in named for place in _places_of(value, field)}
    return _pruned(value, (), places) if places else None


def needles(named: Iterable[Field]) -> set[str]:
    """Return for each field the letters of a name that a value with that field must have. They may be none."""
    from unghost.rules import folding  # Its patterns are slow to load.

    paths = (field.split(".") if isinstance(field, str) else field for field in named)
    lasts = (next((step for step in reversed(path) if not step.isdecimal()), "") for path in paths)
    return {folding.squeezed(folding.normal(name)) for name in lasts}


def refuse_slips(value: dict[str, Any], rest: dict[str, Any], named: Sequence[Field]) -> None:
    """Raise if a named field is missing and resembles one that would stay.

    A missing field may just be optional, but if one like it stays, that one was meant.
    """
    missing = {number: field for number, field in enumerate(named, 1) if not _places_of(value, field)}
    staying = set(_paths_in(rest, ())) if missing else set()
    for number, field in missing.items():
        meant = _names(field if isinstance(field, str) else ".".join(field))
        if any(_ends_like(path, meant) for path in staying):
            raise InvalidInput(
                f"The record lacks field {number} of the {len(named)} that you named, but has one much like it, which "
                "would stay. Nothing was changed. Correct that field's spelling or path, or leave it out."
            )


def _paths_in(value: Any, above: Path) -> Iterator[Path]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield (path := above + _names(name))
            yield from _paths_in(item, path)
    elif isinstance(value, list):
        for item in value:
            yield from _paths_in(item, above)


def _names(dotted: str) -> Path:
    """Split a dotted path into caseless names, without the list positions on the way.

    A position at the end is kept: it names an item, which is no field's name misspelt.
    """
    *way, last = _composed(dotted).casefold().split(".")
    return (*(step for step in way if not step.isdecimal()), last)


def _ends_like(path: Path, meant: Path) -> bool:
    pairs = zip(reversed(path), reversed(meant), strict=False)
    return len(path) >= len(meant) and all(get_close_matches(name, [other], 1, _ALIKE) for name, other in pairs)


def _field(given: object) -> Field:
    steps = given.split(".", MAX_STEPS) if isinstance(given, str) else given
    if not isinstance(steps, list | tuple) or not all(isinstance(s, str) or _is_position(s) for s in steps):
        raise InvalidInput("A field is a text such as 'address.street', or a tuple of names and list positions.")
    if not 0 < len(steps) <= MAX_STEPS:
        raise InvalidInput(f"A field's path has 1 to {MAX_STEPS} names.")
    for step in steps:
        require_unicode(str(step), "A field's name")
    if not isinstance(given, str):
        return tuple(_composed(str(step)) for step in steps)
    if "" in steps:
        raise InvalidInput("A field's path has an empty name. Give a name that starts or ends in a dot as a tuple.")
    return _composed(given)


def _is_position(step: object) -> bool:
    return type(step) is int and 0 <= step < 2**32


def _places_of(value: Any, field: Field) -> list[_Place]:
    if isinstance(field, tuple):
        return _places(value, field, dotted=False)
    path = tuple(field.split("."))
    return _places(value, path, dotted=False) or _places(value, path, dotted=True)


def _places(value: Any, path: Path, dotted: bool) -> list[_Place]:
    """List the places in a value to which a path leads. With `dotted`, one name may use up several steps."""
    if not path:
        return [()]
    steps: Sequence[tuple[str | int, Path]] = []
    if isinstance(value, dict):
        names = ((name, tuple(_composed(name).split(".")) if dotted else (_composed(name),)) for name in value)
        steps = [(name, path[len(used) :]) for name, used in names if path[: len(used)] == used]
    elif isinstance(value, list) and path[0].isdecimal():
        steps = [(at, path[1:]) for at in range(len(value)) if str(at) == path[0]]
    elif isinstance(value, list):
        steps = [(at, path) for at in range(len(value))]
    return [(step, *place) for step, rest in steps for place in _places(value[step], rest, dotted)]


def _pruned(value: Any, here: _Place, places: set[_Place]) -> Any:
    if isinstance(value, dict):
        return {k: _pruned(item, (*here, k), places) for k, item in value.items() if (*here, k) not in places}
    if isinstance(value, list):
        return [_pruned(item, (*here, at), places) for at, item in enumerate(value) if (*here, at) not in places]
    return value


def _composed(name: str) -> str:
    return normalize("NFC", name)
