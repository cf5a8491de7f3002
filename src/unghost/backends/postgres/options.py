"""What the URL says. Options that are not ours go to libpq."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from unghost import extras
from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.rules.durations import seconds

Address = tuple[str, int]

_OURS = ("replica", "data", "archive", "purge_timeout")
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})")


@dataclass(frozen=True)
class Options:
    libpq: dict[str, str] = field(repr=False)
    replicas: tuple[Address, ...]
    data: tuple[Path, ...]  # Data folders that have another path here than in the server's container.
    archives: tuple[Path, ...] | None  # None if the URL says nothing, and empty for `archive=none`.
    purge_timeout: float


def driver() -> ModuleType:
    return extras.require("psycopg", "postgres")


def parse(location: Location, own: Sequence[str] = ()) -> Options:
    """Read the options, except for those that the back end has of its `own`."""
    psycopg = driver()
    location.allow_only([*own, *_OURS, *(option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults())])
    try:
        libpq = psycopg.conninfo.conninfo_to_dict(f"postgresql://{location.rest}")
    except psycopg.Error:
        raise InvalidInput(f"The {location.scheme} URL is malformed.") from None
    libpq |= {name: location.option(name) for name in location.options if name not in (*own, *_OURS)}
    archives = location.options.get("archive")
    return Options(
        libpq,
        tuple(dict.fromkeys(map(_address, location.options.get("replica", [])))),
        tuple(map(_folder, location.options.get("data", []))),
        None if archives is None else tuple(_folder(archive) for archive in archives if archive != "none"),
        seconds(location.option("purge_timeout") or "60s"),
    )


def _address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match[3]) < 65536:
        raise InvalidInput("The URL's 'replica' must be HOST:PORT.")
    return match[1] or match[2], int(match[3])


def _folder(text: str) -> Path:
    path = Path(text).expanduser()
    if not text or not path.is_dir():
        raise InvalidInput("The URL's 'data' and 'archive' must name folders that exist.")
    return path.resolve()
