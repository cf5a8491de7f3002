"""Durations: a `timedelta`, or text with a unit."""

import re
from datetime import timedelta

from unghost.errors import InvalidInput

Duration = timedelta | str

_DAY = 86400
_LONGEST = 1000 * 365 * _DAY
_UNITS = {
    name: size
    for size, names in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        _DAY: "d day days",
        7 * _DAY: "w week weeks",
        365 * _DAY: "y year years",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([A-Za-z]{1,12}) *")


def seconds(duration: object, what: str = "A duration", *, allow_zero: bool = False) -> float:
    total = duration.total_seconds() if isinstance(duration, timedelta) else _parse(duration, what)
    if total < 0 or total > _LONGEST or (total == 0 and not allow_zero):
        raise InvalidInput(f"{what} must be more than zero and at most 1,000 years.")
    return total


def _parse(duration: object, what: str) -> float:
    text = duration.strip() if isinstance(duration, str) and len(duration) <= 100 else ""
    parts = _PART.findall(text)
    if any(unit == "M" for _, unit in parts):
        raise InvalidInput(f"{what} has the unit 'M', which could be minutes or months. Use 'm' or 'd'.")
    if not parts or _PART.sub("", text) or any(unit.lower() not in _UNITS for _, unit in parts):
        raise InvalidInput(f"{what} needs a number and a unit (ms, s, m, h, d, w or y), such as '30d'.")
    return sum(float(number) * _UNITS[unit.lower()] for number, unit in parts)


def wait_in_seconds(max_wait_ms: object) -> float:
    if isinstance(max_wait_ms, bool) or not isinstance(max_wait_ms, int | float) or not 0 <= max_wait_ms < 1e12:
        raise InvalidInput("'max_wait_ms' must be a number of milliseconds, zero or more.")
    return max_wait_ms / 1000
