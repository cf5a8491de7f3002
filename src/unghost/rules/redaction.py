"""A JSON value without the mentions of some texts."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import count
from typing import Any

import msgspec

from unghost.rules.mentions import Matcher

# Decimals, so that the numbers beside a mention keep all their digits.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def texts_in(value: Any) -> list[str]:
    """Its texts, field names and numbers, and those of any JSON that one of its texts holds."""
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            found.append(item)
            if (inner := _nested(item)) is not None:
                waiting.append(inner)
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            waiting += item
        elif isinstance(item, bytes):
            waiting.append(item.decode(errors="replace"))
        elif item is not None and not isinstance(item, bool):
            found.append(_written(item))
    return found


def without_mentions(value: Any, matcher: Matcher) -> Any:
    """A number that is a mention becomes the marker, which is a text."""
    if isinstance(value, str):
        return _text_without(value, matcher)
    if isinstance(value, dict):
        fields = zip(_names_without(value, matcher), value.values(), strict=True)
        return {name: without_mentions(item, matcher) for name, item in fields}
    if isinstance(value, list):
        return [without_mentions(item, matcher) for item in value]
    is_number = value is not None and not isinstance(value, bool)
    return matcher.marker if is_number and matcher.is_in(_written(value)) else value


def _text_without(text: str, matcher: Matcher) -> str:
    """JSON inside a text, such as a tool call's arguments, stays JSON."""
    if (inner := _nested(text)) is not None:
        with suppress(RecursionError):  # It is then redacted as the text that it also is.
            if (clean := without_mentions(inner, matcher)) != inner:
                text = _encode(clean).decode()
    return matcher.redacted(text)


def _names_without(fields: dict[str, Any], matcher: Matcher) -> Iterator[str]:
    """Numbered where two would become the same, since one field would then replace the other."""
    taken, numbers = set(fields), count(2)
    for name in fields:
        new = clean = _text_without(name, matcher)
        while clean != name and (new in taken or matcher.is_in(new)):
            new = f"{clean} {next(numbers)}"
        taken.add(new)
        yield new


def _nested(text: str) -> Any:
    if text.lstrip()[:1] in ("{", "[", '"'):
        try:
            return _decode(text)
        except (ValueError, ArithmeticError, RecursionError):
            return None
    return None


def _written(number: object) -> str:
    """A spreadsheet turns a phone number into 3035550142.0."""
    return str(number).removesuffix(".0")
