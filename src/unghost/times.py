"""Moments in time: seconds since the epoch inside, ISO 8601 outside."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from unghost.errors import InvalidInput

_YEAR_5000 = 95_617_584_000


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def checked_clock(clock: Callable[[], float]) -> Callable[[], float]:
    """Wrap a clock so that no time which cannot be printed reaches the ledger, where it would stay."""

    def now() -> float:
        moment = clock() if callable(clock) else None
        if not isinstance(moment, (int, float)) or not 0 <= moment < _YEAR_5000:
            raise InvalidInput("The clock must be a function that returns seconds since 1970.")
        return float(moment)

    now()
    return now


def short(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M}Z"


def parse(value: object, what: str) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value.strip().upper())
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidInput(f"{what} has no time zone. Write it like 2030-01-31T09:00:00Z.")
        return _within(value.timestamp(), 253_402_300_800, f"{what} must be between 1970 and 9999.")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _within(value, _YEAR_5000, f"{what} must be in seconds since 1970, not milliseconds.")
    seconds = "" if isinstance(value, str) else ", or seconds since 1970"  # As a text, 2030 would be ambiguous.
    raise InvalidInput(f"{what} must be a time like 2030-01-31T09:00:00Z{seconds}.")


def _within(moment: float, limit: int, problem: str) -> float:
    if not 0 <= moment < limit:
        raise InvalidInput(problem)
    return float(moment)
