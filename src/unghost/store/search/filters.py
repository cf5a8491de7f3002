"""Conditions on the fields of a value, written as LangGraph writes them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from unghost.errors import InvalidInput
from unghost.store.values import encode_value

Test = Callable[[Any], bool]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def compile_filter(conditions: object) -> Test:
    if not isinstance(conditions, Mapping):
        raise InvalidInput("The filter must be a dict of fields and what they must be.")
    try:
        plain = msgspec.json.decode(encode_value(dict(conditions)))
    except InvalidInput as error:
        raise InvalidInput(str(error).replace("The value", "The filter")) from None
    return _fields(plain) if plain else lambda value: True


def _fields(conditions: dict[str, Any]) -> Test:
    tests = [(field, _condition(wanted)) for field, wanted in conditions.items()]
    return lambda value: isinstance(value, dict) and all(test(value.get(field)) for field, test in tests)


def _condition(wanted: Any) -> Test:
    if not isinstance(wanted, dict):
        return _comparison("$eq", wanted)
    if not any(name.startswith("$") for name in wanted):
        return _fields(wanted)
    tests = [_comparison(name, operand) for name, operand in wanted.items()]
    return lambda value: all(test(value) for test in tests)


def _comparison(name: str, operand: Any) -> Test:
    if name in ("$eq", "$ne"):
        return lambda value: bool(value == operand) == (name == "$eq")
    if name not in _ORDERS:
        raise InvalidInput(f"The filter has an unknown operator. The known ones are: $eq, $ne, {', '.join(_ORDERS)}.")
    kinds = (str,) if isinstance(operand, str) else (int, float)
    if type(operand) not in kinds:
        raise InvalidInput(f"In a filter, {name} takes a number or a text.")
    return lambda value: type(value) in kinds and _ORDERS[name](value, operand)
