"""Filters: conditions on the fields of a value, as LangGraph's users and mem0's write them.

What is not understood is an error, since an empty answer would pass for "there is none". No error quotes the filter.
"""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import partial, reduce
from itertools import count
from typing import Any, NamedTuple

from unghost.errors import InvalidInput
from unghost.rules import likeness, names
from unghost.rules.unicode import normalize
from unghost.times import parse as parse_time

MAX_DEPTH = 100
MAX_PARTS = 1_000_000

Test = Callable[[Any], bool]
Path = tuple[str, ...]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = ("$eq", "$ne", *_ORDERS, "$in", "$nin", "$contains", "$icontains")
# Other stores' operators. Asked of a field that is no object, they are an error and not a nested field.
_OTHERS = ("between", "endswith", "exists", "ge", "ilike", "le", "like", "neq", "not", "not_in", "regex", "startswith")
_BARE = {*(name[1:] for name in _OPERATORS), *_OTHERS, "=", "==", "!=", "<", "<=", ">", ">="}
_JOINS = {"$and": "$and", "$or": "$or", "$not": "$not", "AND": "$and", "OR": "$or", "NOT": "$not"}
_USUAL_FIELDS = ("$id", "$ref", "$schema", "$type")  # JSON documents have these, so they are no misspelt operators.
_ISO_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9]{2}:[0-9]{2}.{0,24})?")
_INDEX = re.compile("[0-9]{1,9}")
_BRACKETS = re.compile(r"\[([0-9]{1,9})\]|\[\*?\]")
_PLAIN_NAME = re.compile(r"[$_A-Za-z][_.A-Za-z0-9]*")

_UNKNOWN = (
    f"The filter has an unknown or misplaced operator. A field takes {', '.join(_OPERATORS)}. "
    "Whole conditions are joined by $and, $or and $not."
)
_NULL = 'A null matches every record that lacks the field. If you mean that, write {"$eq": null}.'
_EMPTY = "The filter, or a part of it, is empty and could match every record. Nothing was forgotten."


class ForgetFilter(NamedTuple):
    """A forget's filter, which may not be written as the data is: "42" for 42, say, or "Ann" for "ann"."""

    surely: Test  # A value meets it however it is read.
    maybe: Test  # A value meets it in some reading.
    fields: frozenset[Path]


def compile_filter(conditions: object) -> Test:
    """Return the function that tells whether a value meets a filter."""
    plain = checked(conditions)
    test = _Compiler().fields(plain)
    return test if plain else lambda value: True


def compile_for_forget(plain: dict[str, Any]) -> ForgetFilter:
    """Compile a checked filter. An empty part or a wildcard is refused: it is usually a variable that was never set."""
    strict, loose = _Compiler(lenient=False), _Compiler(lenient=True).fields(plain)
    return ForgetFilter(strict.fields(plain), lambda value: any(map(loose, _items(value))), frozenset(strict.named))


def compile_without(plain: dict[str, Any], unknown: Collection[Path]) -> Test:
    """Compile the test that a value surely meets a forget's filter, whatever these fields were meant to be."""
    return _Compiler(lenient=False, unknown=unknown).fields(plain)


def has_field(value: Any, path: Path) -> bool:
    return reduce(_field, path, value) is not None


def checked(conditions: object) -> dict[str, Any]:
    """Copy a filter as plain JSON, in which times are the only other kind of value."""
    if not isinstance(conditions, Mapping):
        raise InvalidInput("The filter must be a dict of fields and what they must be.")
    return dict(_plain(conditions, 1, count(1)))


def operands(part: Any) -> Iterator[str]:
    """Yield as text each text and number that a checked filter compares with, and each name that looks like data."""
    if isinstance(part, dict):
        yield from (name for name in part if not _PLAIN_NAME.fullmatch(name))
    if isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from operands(each)
    elif type(part) in (str, int, float):
        yield str(part)


def _plain(part: object, depth: int, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_PARTS:
        raise InvalidInput(f"The filter has more than {MAX_PARTS:,} parts.")
    if not isinstance(part, Mapping | list | tuple):
        return _scalar(part)
    if depth > MAX_DEPTH:
        raise InvalidInput(f"The filter is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    if not isinstance(part, Mapping):
        return [_plain(each, depth + 1, seen) for each in part]
    if not all(isinstance(name, str) for name in part):
        raise InvalidInput("The names of the filter's fields must be text.")
    return {_scalar(name): _plain(each, depth + 1, seen) for name, each in part.items()}


def _scalar(part: object) -> Any:
    if part is None or isinstance(part, bool):
        return part
    if isinstance(part, str):
        names.require_unicode(part, "The filter")
        return str.__str__(part)  # An enum's member stands for its value.
    if isinstance(part, int) and abs(part) < 10**1000:
        return int(part)
    if isinstance(part, float) and math.isfinite(part):
        return float(part)
    if isinstance(part, datetime):
        if part.utcoffset() is None:
            raise InvalidInput("A datetime in the filter has no time zone.")
        return part
    if isinstance(part, date):
        return datetime(part.year, part.month, part.day, tzinfo=UTC)
    raise InvalidInput("The filter may hold only what a JSON value can, and dates and datetimes.")


@dataclass(frozen=True)
class _Compiler:
    lenient: bool | None = None  # In a forget, the answer for a doubtful value. A negation turns it around.
    wildcards: bool = False  # Only inside mem0's AND, OR and NOT. Elsewhere a star may be a value that a user typed.
    unknown: Collection[Path] = ()  # Fields that may be misspelt, so that every value is doubtful.
    path: Path = ()
    named: set[Path] = field(default_factory=set)

    @property
    def forgetting(self) -> bool:
        return self.lenient is not None

    @property
    def negated(self) -> "_Compiler":
        return replace(self, lenient=not self.lenient) if self.forgetting else self

    def fields(self, conditions: dict[str, Any]) -> Test:
        """Compile the conditions on an object. No other kind of value meets them, not even negative ones."""
        self._refuse_empty(conditions)
        tests = [self._entry(name, wanted) for name, wanted in conditions.items()]
        return lambda value: isinstance(value, dict) and all(test(value) for test in tests)

    def _entry(self, name: str, wanted: Any) -> Test:
        if name in _JOINS and (name.startswith("$") or _looks_joined(wanted)):
            return self._joined(name, wanted)
        if name.startswith("$") and name not in _USUAL_FIELDS:
            raise InvalidInput(_UNKNOWN)
        self.named.discard(self.path)  # The field inside it says more.
        self.named.add(path := (*self.path, name))
        test = replace(self, path=path).condition(wanted)
        if path in self.unknown and wanted not in ({"$eq": None}, {"$ne": None}):
            return lambda value: bool(self.lenient)
        if name.upper() in _JOINS and isinstance(wanted, list) and _looks_joined(wanted):
            return _only_as_a_field(name, test, lambda value: True)
        stem, _, ending = name.rpartition("__")
        if stem and ending in _BARE:  # Django's n__gt.
            return _only_as_a_field(name, test, lambda value: stem in value)
        if not self.forgetting:
            return lambda value: test(_field(value, name))
        return lambda value: (any if self.lenient else all)(map(test, _readings(value, name)))

    def _joined(self, name: str, wanted: Any) -> Test:
        parts = [wanted] if name == "$not" and isinstance(wanted, dict) else wanted
        if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
            advice = "" if name.startswith("$") else " For a field of that name, use $eq or a dotted name."
            raise InvalidInput(f"In a filter, {name} takes a list of one or more conditions.{advice}")
        reading = self.negated if _JOINS[name] == "$not" else self
        inner = replace(reading, wildcards=self.wildcards or not name.startswith("$"))
        tests = [inner.fields(part) for part in parts]
        if _JOINS[name] == "$and":
            return lambda value: all(test(value) for test in tests)
        return lambda value: any(test(value) for test in tests) == (_JOINS[name] == "$or")

    def condition(self, wanted: Any) -> Test:
        if wanted == "*" and (self.wildcards or self.forgetting):
            if self.forgetting:
                raise InvalidInput('A forget takes no wildcard. Write {"$ne": null} for any value, or use $eq.')
            return lambda value: value is not None
        if wanted is None and self.forgetting:
            raise InvalidInput(_NULL)
        if not isinstance(wanted, dict):
            return self.equals([wanted])
        if any(name.startswith("$") and name not in _USUAL_FIELDS for name in wanted):
            return self._comparisons(wanted)
        if any(name.lower() in _BARE for name in wanted):
            return self._without_dollars(wanted)
        nested = self.fields(wanted)
        return lambda value: any(map(nested, _items(value)))

    def _without_dollars(self, wanted: dict[str, Any]) -> Test:
        """Compile mem0's {"gte": 1}. For a value that is an object, such names are those of its fields."""
        nested, compared, problem = replace(self, named=set()).fields(wanted), None, ""
        try:
            compared = self._comparisons({f"${name}": operand for name, operand in wanted.items()})
        except InvalidInput as error:
            problem = str(error)

        def test(value: Any) -> bool:
            if isinstance(value, dict) or (compared is None and value is None):
                return nested(value)
            if compared is None:
                raise InvalidInput(problem)
            return compared(value)

        return test

    def _comparisons(self, wanted: dict[str, Any]) -> Test:
        tests = [self._comparison(name, operand) for name, operand in wanted.items()]
        return lambda value: all(test(value) for test in tests)

    def _comparison(self, name: str, operand: Any) -> Test:
        if name not in _OPERATORS:
            raise InvalidInput(_UNKNOWN)
        if name in _ORDERS:
            return _ordered(name, operand, self.lenient)
        if name in ("$contains", "$icontains"):
            self._refuse_empty(operand)
            test = _containing(name, _composed(operand))
            if self.lenient:
                test = _or(test, partial(likeness.contains, operand))
            return _in_any_part(lambda value: test(_composed(value)))
        if name in ("$in", "$nin"):
            if not isinstance(operand, list):
                raise InvalidInput(f"In a filter, {name} takes a list.")
            self._refuse_empty(operand)
            if name == "$in" and None in operand and self.forgetting:
                raise InvalidInput(_NULL)
        wanted = operand if name in ("$in", "$nin") else [operand]
        if name in ("$eq", "$in"):
            return self.equals(wanted)
        test = self.negated.equals(wanted)
        return lambda value: not test(value)

    def equals(self, wanted: list[Any]) -> Test:
        if not self.lenient:
            return _among(wanted)
        alike = likeness.blurred(wanted)
        # A list as the operand is often an $in that was left out.
        similar = _among(
            alike + [item for each in alike if isinstance(each, list) for item in each if item is not None]
        )
        return _or(_among(wanted), lambda value: similar(likeness.blurred(value)))

    def _refuse_empty(self, part: Any) -> None:
        if self.forgetting and part in ({}, [], ""):
            raise InvalidInput(_EMPTY)


def _looks_joined(wanted: Any) -> bool:
    """Whether what follows AND, OR or NOT is meant as conditions, and not as the value of a field of that name."""
    if isinstance(wanted, dict):
        return not wanted or not all(name in _OPERATORS for name in wanted)
    return isinstance(wanted, list) and (not wanted or any(isinstance(each, dict) for each in wanted))


def _only_as_a_field(name: str, test: Test, is_suspect: Test) -> Test:
    """Compile a name that looks like another store's operator. It is an error for a suspect record that lacks it."""

    def tested(value: Any) -> bool:
        if name not in value and is_suspect(value):
            raise InvalidInput(_UNKNOWN)
        return test(value.get(name))

    return tested


def _readings(value: Any, name: str) -> list[Any]:
    """Return a field. If it is missing, also return one whose name differs only in case or separators."""
    if (found := _field(value, name)) is not None:
        return [found]
    return [None, _field(likeness.with_plain_names(value), likeness.plain_name(name))]


def _field(value: Any, name: str) -> Any:
    """Return a field, or None. Dots and brackets lead into objects and lists, unless a field has that very name."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        if "[" in name:
            name = _BRACKETS.sub(lambda found: f".{found[1]}" if found[1] else "", name)
        first, dot, rest = name.partition(".")
        return _field(value.get(first), rest) if dot else value.get(first)
    if not isinstance(value, list):
        return None
    first, dot, rest = name.partition(".")
    if _INDEX.fullmatch(first):
        item = value[int(first)] if int(first) < len(value) else None
        return _field(item, rest) if dot else item
    return _Gathered([_field(item, name) for item in value]) or None


class _Gathered(list[Any]):
    """What a name leads to in each item of a list. `parts` keeps a text apart from a stored list's items."""

    def __init__(self, parts: list[Any]) -> None:
        super().__init__(each for part in parts for each in _items(part) if each is not None)
        self.parts = parts


def _in_any_part(test: Test) -> Test:
    def tested(value: Any) -> bool:
        return any(map(tested, value.parts)) if isinstance(value, _Gathered) else test(value)

    return tested


def _or(one: Test, other: Test) -> Test:
    return lambda value: one(value) or other(value)


def _composed(value: Any) -> Any:
    return normalize("NFC", value) if isinstance(value, str) and not value.isascii() else value


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _instant(value: Any) -> datetime | None:
    """Return the moment that a datetime or an ISO 8601 text stands for. A text without a zone is in UTC."""
    if isinstance(value, str) and _ISO_TIME.fullmatch(value):
        with suppress(ValueError):
            moment = datetime.fromisoformat(value.upper())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return value if isinstance(value, datetime) else None


def _from_seconds(value: Any) -> datetime | None:
    if type(value) in (int, float):
        with suppress(InvalidInput):
            return datetime.fromtimestamp(parse_time(value, "A time"), UTC)
    return None


def _among(wanted: list[Any]) -> Test:
    """Compile the test that a value, or an item of a list, equals one of these."""
    compound = [each for each in wanted if isinstance(each, dict | list)]
    if any(map(_has_datetime, compound)):
        raise InvalidInput("In a filter, a datetime is compared with a field, not inside a list or an object.")
    simple = {_composed(each) for each in wanted if not isinstance(each, dict | list)}
    instants = set(filter(None, map(_instant, simple)))

    def equals(value: Any) -> bool:
        if isinstance(value, dict | list):
            return value in compound
        return _composed(value) in simple or (bool(instants) and _is_one_of(value, instants, simple))

    def test(value: Any) -> bool:
        if isinstance(value, list):
            return value in compound or any(equals(item) for item in value if item is not None)
        return equals(value)

    return test


def _is_one_of(value: Any, instants: set[datetime], given: set[Any]) -> bool:
    """Whether a value is one of these times. A number counts as a time only beside one that was given as a datetime."""
    return _instant(value) in instants or ((moment := _from_seconds(value)) is not None and moment in given)


def _has_datetime(part: Any) -> bool:
    if isinstance(part, dict | list):
        return any(map(_has_datetime, part.values() if isinstance(part, dict) else part))
    return isinstance(part, datetime)


def _ordered(name: str, operand: Any, lenient: bool | None) -> Test:
    """Compile a comparison of order. A value of another kind than the operand meets it only if that is `lenient`."""
    if not isinstance(operand, datetime) and type(operand) not in (str, int, float):
        raise InvalidInput(f"In a filter, {name} takes a number, a text or a time.")
    compare, moment = _ORDERS[name], _instant(operand)
    kinds = (str,) if isinstance(operand, str) else (int, float)

    def holds(value: Any) -> bool:
        if isinstance(operand, datetime):
            when = _instant(value) or _from_seconds(value)
            return bool(lenient) if when is None else compare(when, operand)
        if moment and (when := _instant(value)):
            return bool(compare(when, moment))
        if type(value) in kinds and not (moment and lenient is not None):  # No forget orders "12/31/2099" as a text.
            return bool(compare(value, operand))
        numbers = likeness.blurred([value, operand]) if lenient else ()
        return bool(lenient and (compare(*numbers) if all(type(each) in (int, float) for each in numbers) else True))

    return lambda value: any(holds(each) for each in _items(value) if each is not None)


def _containing(name: str, operand: Any) -> Test:
    """Compile the test that a text has this part, or a list this whole item."""
    if name == "$icontains":
        if not isinstance(operand, str):
            raise InvalidInput("In a filter, $icontains takes a text.")
        folded = operand.casefold()
        return lambda value: (
            folded in value.casefold()
            if isinstance(value, str)
            else any(isinstance(item, str) and item.casefold() == folded for item in _items(value))
        )
    if operand is None or isinstance(operand, dict | list):
        raise InvalidInput("In a filter, $contains takes one text, number, truth value or time. Join several by $and.")
    has_item = _among([operand])
    return lambda value: (
        isinstance(operand, str) and operand in value
        if isinstance(value, str)
        else isinstance(value, list) and has_item(value)
    )
