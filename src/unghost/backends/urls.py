"""From a URL to a back end. No error repeats the URL, which can hold a password."""

import importlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from unghost.errors import InvalidInput, translated
from unghost.rules.policy import suggest

_MODULES = {
    "redis": "redis",
    "rediss": "redis",
    "langgraph+sqlite": "langgraph_sqlite",
    "langgraph+postgresql": "langgraph_postgres",
    "mem0": "mem0",
    "chroma": "chroma",
    "lancedb": "lancedb",
}


@dataclass(frozen=True)
class Location:
    scheme: str
    rest: str = field(repr=False)  # All that follows `://`, up to `?`.
    options: dict[str, list[str]] = field(repr=False)

    def existing_path(self) -> Path:
        """A mistyped path must not become a new, empty store in which everything is `absent`."""
        path = Path(self.rest).expanduser()
        if not self.rest or not path.exists():
            raise InvalidInput(f"The path in the {self.scheme} URL does not exist.")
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
    """The back end that a URL names, for a `Guard`. The caller closes it."""
    scheme, separator, tail = url.partition("://") if isinstance(url, str) else ("", "", "")
    scheme = scheme.lower()
    if not separator or scheme not in _MODULES:
        raise InvalidInput(f"A back end's URL starts with one of: {', '.join(f'{known}://' for known in _MODULES)}.")
    rest, _, query = tail.partition("?")
    module = importlib.import_module(f"unghost.backends.{_MODULES[scheme]}")
    return translated(f"connect to {scheme}", module.connect, Location(scheme, rest, parse_qs(query, True)))
