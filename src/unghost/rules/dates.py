"""Dates, which match by their parts. One that could be another day is only a near miss. Texts are folded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import product

from dateutil import parser

from unghost.rules.folding import Span
from unghost.rules.wanted import STARTS_TOKEN, Wanted, overlapping

_MONTHS = [[name.lower() for name in names] for names in parser.parserinfo.MONTHS]
_MONTH = f"(?:{'|'.join(name for names in _MONTHS for name in names)})"
_DAY, _YEAR, _GAP = "[0-9]{1,2}(?:st|nd|rd|th)?", "(?:1[89]|2[01])[0-9]{2}", "[-./, ]{0,3}"
_NAMED = re.compile(f"(?:{_DAY}{_GAP}(?:of )?{_MONTH}{_GAP}|{_MONTH}{_GAP}(?:the )?{_DAY}[-./, ]{{1,3}}){_YEAR}")
_YEAR_FIRST = re.compile(f"({_YEAR}) ?[-./年] ?([0-9]{{1,2}}) ?[-./月] ?([0-9]{{1,2}})日?")
_YEAR_LAST = re.compile(rf"([0-9]{{1,2}})([-./]|\. )([0-9]{{1,2}})\2({_YEAR})")
_SIGNS = ("-", "/", "_", r"\. ", " ", " / ", " - ")

_Form = tuple[tuple[str, ...], ...]  # The parts in their order, each in all of its spellings.


def parsed(text: str) -> list[Wanted]:
    """Return what to look for if a text is a date with its year, or nothing."""
    days = []
    if found := _YEAR_LAST.fullmatch(text):
        first, second, year = int(found[1]), int(found[3]), int(found[4])
        for month, day in dict.fromkeys([(second, first), (first, second)]):
            with suppress(ValueError):
                days.append(date(year, month, day))
    with suppress(ValueError):
        if found := _YEAR_FIRST.fullmatch(text):
            days.append(date(*map(int, found.groups())))
        elif _NAMED.fullmatch(text):
            days.append(parser.parse(" ".join(re.findall(f"[0-9]+|{_MONTH}", text))).date())
    return [_Date(text, tuple(days))] if days else []


@dataclass(frozen=True, repr=False)
class _Date(Wanted):
    days: tuple[date, ...]  # Two for 1/12/1990, first the one that has its day first.

    def needles(self) -> set[str]:
        return _squeezed(self._certain) | {self.letters}

    def hints(self) -> set[str]:
        return _squeezed([*self._possible, *self._in_a_timestamp])

    def spans(self, folded: str) -> Iterator[Span]:
        return (found.span() for found in overlapping(self._exact, folded) if STARTS_TOKEN.match(folded, found.start()))

    def is_near(self, folded: str) -> bool:
        return super().is_near(folded) or bool(self._doubtful.search(folded))

    @cached_property
    def _certain(self) -> list[_Form]:
        """The forms that can only mean what was given."""
        day = self.days[0]
        if len(self.days) > 1:
            return _year_last(day, str(day.year))[:1]
        is_plain = day.day > 12 or day.day == day.month
        return _unambiguous(day) + (_year_last(day, str(day.year)) if is_plain else [])

    @cached_property
    def _possible(self) -> list[_Form]:
        return [
            form
            for day in self.days
            for year in (str(day.year), str(day.year)[2:])
            for form in _year_last(day, year) + _named(day, year) + _unambiguous(day)
        ]

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        forms = [*map(_pattern, self._certain), rf"(?<![0-9]\.){re.escape(self.text)}(?!\.[0-9])"]
        if len(self.days) == 1:
            forms.append(rf"(?<![0-9][-.])(?<!\+){self.days[0]:%Y%m%d}(?!\.[0-9])")
        return _whole(forms)

    @cached_property
    def _doubtful(self) -> re.Pattern[str]:
        stamps = (
            rf"{_pattern(form)} [0-9:.]{{5,15}} (?:[-+a-z0-9]{{1,8}} )?{self.days[0].year}"
            for form in self._in_a_timestamp
        )
        return _whole([*map(_pattern, self._possible), *stamps])

    @cached_property
    def _in_a_timestamp(self) -> list[_Form]:
        """The month and the day as in Mon Mar 04 00:00:00 UTC 1985."""
        return [((_MONTHS[day.month - 1][0],), _number(day.day)) for day in self.days]


def _number(value: int) -> tuple[str, ...]:
    return tuple(dict.fromkeys([f"{value:02}", str(value)]))


def _year_last(day: date, year: str) -> list[_Form]:
    return [(_number(day.day), _number(day.month), (year,)), (_number(day.month), _number(day.day), (year,))]


def _named(day: date, year: str) -> list[_Form]:
    ending = "th" if 10 < day.day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10, "th")
    numbers = tuple(number + each for number in _number(day.day) for each in (ending, ""))
    month = tuple(reversed(_MONTHS[day.month - 1]))
    return [
        (numbers, month, (year,)),
        (numbers, ("of",), month, (year,)),
        (month, numbers, (year,)),
        (month, ("the",), numbers, (year,)),
    ]


def _unambiguous(day: date) -> list[_Form]:
    year, months, days = (str(day.year),), _number(day.month), _number(day.day)
    named_in_order = (year, tuple(reversed(_MONTHS[day.month - 1])), days)
    return [(year, months, days), (year, ("年",), months, ("月",), days, ("日",)), named_in_order, *_named(day, *year)]


def _squeezed(forms: list[_Form]) -> set[str]:
    return {"".join(parts) for form in forms for parts in product(*form)}


def _pattern(form: _Form) -> str:
    parts = [f"(?:{'|'.join(spellings)})" for spellings in form]
    if not all(spellings[0].isdigit() for spellings in form):
        return "(?:[-./,_ ]{1,3}|(?<![0-9])|(?![0-9]))".join(parts)
    # One sign throughout. With more parts around its dots, as in 10.1.12.1990, it is a version.
    dotted = r"(?<![0-9]\.)" + r"\.".join(parts) + r"(?!\.[0-9])"
    return "|".join([dotted, *(sign.join(parts) for sign in _SIGNS)])


def _whole(patterns: list[str]) -> re.Pattern[str]:
    """Compile alternatives that cut through no Latin word and no number, except before the T of a time."""
    return re.compile(f"(?<![0-9a-z])(?:{'|'.join(patterns)})(?:(?![0-9a-z])|(?<=日)|(?=t[0-9]{{2}}))")
