"""From a URL to a back end. No error repeats the URL, which can hold a password."""

import importlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs

from unghost.errors import InvalidInput, translated
from unghost.guard.protocol import Missing
from unghost.rules.policy import suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_MODULES = {
    "redis": "redis",
    "rediss": "redis",
    "langgraph+sqlite": "langgraph_sqlite",
    "langgraph+postgresql": "langgraph_postgres",
    "mem0": "mem0",
    "chroma": "chroma",
    "lancedb": "lancedb",
    "sql+sqlite": "sql",
    "sql+postgresql": "sql",
    "checkpoints+sqlite": "sql",
    "checkpoints+postgresql": "sql",
    "openai-sessions+sqlite": "sql",
    "jsonl": "jsonl",
}


@dataclass(frozen=True)
class Location:
    scheme: str
    rest: str = field(repr=False)  # All that follows `://`, up to `?`.
    options: dict[str, list[str]] = field(repr=False)

    def existing_path(self) -> Path:
        """Return the URL's path, and raise if it does not exist.

        A mistyped path must not become a new, empty store in which everything is `absent`.
        """
        path = Path(self.rest).expanduser()
        if not self.rest or not path.exists():
            raise Missing(f"The path in the {self.scheme} URL does not exist.")
        return path.resolve()

    def option(self, name: str) -> str | None:
        values = self.options.get(name, [])
        if len(values) > 1:
            raise InvalidInput(f"The URL gives '{name}' more than once.")
        return values[0] if values else None

    def allow_only(self, known: Collection[str]) -> None:
        for name in self.options.keys() - set(known):
            hint = suggest(name, known) if known else "It takes none."
            raise InvalidInput(f"The {self.scheme} URL has an unknown option. {hint}")


def connect(url: str) -> Any:
    """Connect to the back end that a URL names, for a `Guard`. The caller closes it."""
    location = parse(url)
    if module := _MODULES.get(location.scheme):
        opener = partial(importlib.import_module(f"unghost.backends.{module}").connect, location)
    else:
        opener = partial(translated(f"load the back end for {location.scheme}", _plugins()[location.scheme].load), url)
    return translated(f"connect to {location.scheme}", opener)


def parse(url: str) -> Location:
    scheme, separator, tail = url.partition("://") if isinstance(url, str) else ("", "", "")
    scheme = scheme.lower()
    if not separator or not (scheme in _MODULES or scheme in _plugins()):
        known = [*_MODULES, *_plugins().keys() - _MODULES.keys()]
        raise InvalidInput(f"A back end's URL starts with one of: {', '.join(f'{each}://' for each in known)}.")
    rest, _, query = tail.partition("?")
    return Location(scheme, rest, parse_qs(query, True))


def is_ours(location: Location) -> bool:
    return location.scheme in _MODULES


def _plugins() -> dict[str, "EntryPoint"]:
    """Find other packages' back ends, by scheme. Each is a function of the whole URL."""
    from importlib.metadata import entry_points

    return {each.name.lower(): each for each in entry_points(group="unghost.backends")}
