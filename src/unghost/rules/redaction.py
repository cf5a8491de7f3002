"""A JSON value without the mentions of some texts."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

import msgspec

from unghost.rules.folding import MAX_NESTING

# A fraction stays as it was written, so that the numbers beside a mention keep all their digits.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_encode = msgspec.json.encode


class Matcher(Protocol):
    """Finds what is to go in a text."""

    marker: str

    def is_in(self, text: str) -> bool: ...

    def redacted(self, text: str) -> str: ...


def texts_in(value: Any, depth: int = 0) -> list[str]:
    """Return a value's texts, field names and numbers, and those of any JSON that one of its texts holds."""
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            found.append(item)
            if (inner := _nested(item, depth)) is not None:
                found += texts_in(inner, depth + 1)
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            waiting += item
        elif isinstance(item, bytes):
            waiting.append(item.decode(errors="replace"))
        elif item is not None and not isinstance(item, bool):
            found.append(_written(item))
    return found


def without_mentions(value: Any, matcher: Matcher, depth: int = 0) -> Any:
    """Return a value with a marker for each mention. A number that is one becomes the marker, which is a text."""
    if isinstance(value, str):
        return _text_without(value, matcher, depth)
    if isinstance(value, dict):
        fields = zip(_names_without(value, matcher, depth), value.values(), strict=True)
        return {name: without_mentions(item, matcher, depth) for name, item in fields}
    if isinstance(value, list):
        return [without_mentions(item, matcher, depth) for item in value]
    is_number = value is not None and not isinstance(value, bool)
    return matcher.marker if is_number and matcher.is_in(_written(value)) else value


def _text_without(text: str, matcher: Matcher, depth: int) -> str:
    """Return a text with a marker for each mention. JSON inside it, such as a tool call's arguments, stays JSON."""
    if (inner := _nested(text, depth)) is not None:
        with suppress(RecursionError):  # It is then redacted as the text that it also is.
            if (clean := without_mentions(inner, matcher, depth + 1)) != inner:
                text = _encode(clean).decode()
    return matcher.redacted(text)


def _names_without(fields: dict[str, Any], matcher: Matcher, depth: int) -> Iterator[str]:
    """Yield an object's field names without their mentions.

    They are numbered where two would become the same, since one field would then replace the other.
    """
    taken, numbers = set(fields), count(2)
    for name in fields:
        new = clean = _text_without(name, matcher, depth)
        while clean != name and (new in taken or matcher.is_in(new)):
            new = f"{clean} {next(numbers)}"
        taken.add(new)
        yield new


def _nested(text: str, depth: int) -> Any:
    if depth < MAX_NESTING and text.lstrip()[:1] in ("{", "[", '"'):
        try:
            return _decode(text)
        except (ValueError, RecursionError):
            return None
    return None


def _written(number: object) -> str:
    """Return a number as JSON has it. A spreadsheet turns a phone number into 3035550142.0."""
    return (_encode(number).decode() if isinstance(number, float | msgspec.Raw) else str(number)).removesuffix(".0")
