"""What holds in one namespace, and how the policy's tables combine to say so."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from unghost.rules.vocabulary import Scope

ANY = "*"

Labels = tuple[str, ...]
Table = Mapping[str, Any]  # Only the settings that it names. One that it switches off is None or False.


class Settings(NamedTuple):
    """Durations are in seconds."""

    ttl: float | None = None
    renew_on_read: bool = False
    promote_after_reads: int | None = None
    max_age: float | None = None
    scope: Scope = Scope.ERASURE
    owner: str | None = None
    deadline: float | None = None


class Resolver:
    """It remembers patterns only, so that the name of a forgotten namespace does not linger in it."""

    def __init__(self, top: Settings, tables: Mapping[Labels, Table]) -> None:
        self._tables = tables
        self._prefixes = {pattern[:end] for pattern in tables for end in range(1, len(pattern) + 1)}
        self._known: dict[tuple[Labels, ...], Settings] = {(): top}

    def settings(self, namespace: Labels) -> Settings:
        matching = tuple(self._matching(namespace)) if self._tables else ()
        if matching not in self._known:
            found = self._known[()]
            for pattern in sorted(matching, key=_specificity):
                found = found._replace(**self._tables[pattern])
            self._known[matching] = found
        return self._known[matching]

    def _matching(self, namespace: Labels) -> Iterator[Labels]:
        reached: list[Labels] = [()]
        for label in namespace:
            steps = (ANY,) if label == ANY else (label, ANY)
            reached = [longer for start in reached for step in steps if (longer := (*start, step)) in self._prefixes]
            if not reached:
                return
            yield from (pattern for pattern in reached if pattern in self._tables)


def overlap(one: Labels, other: Labels) -> bool:
    """Whether some namespace falls under both patterns."""
    return all(a == b or ANY in (a, b) for a, b in zip(one, other, strict=False))


def _specificity(pattern: Labels) -> tuple[int, int, list[bool]]:
    """The longer wins, then the one that spells out more labels, then the one that does so sooner."""
    spelled = [label != ANY for label in pattern]
    return len(pattern), sum(spelled), spelled
