"""Numbers, times and users' text, as people read them."""

from datetime import UTC, datetime

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def span(seconds: float) -> str:
    """Rounded down, in the largest unit that fits."""
    fitting = (counted(int(seconds // size), unit) for unit, size in _UNITS if seconds >= size)
    return next(fitting, "under 1 second")


def when(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M}" if moment else "unknown"


def visible(text: str) -> str:
    """A line break or a change of direction in a reference could make it pass for another row."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
