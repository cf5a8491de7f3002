"""The policy: how long records live, what a forget must achieve, and who answers for the cases that stay open."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from unghost.errors import InvalidInput
from unghost.rules.durations import seconds
from unghost.rules.vocabulary import Scope, word

_URL = re.compile(r"https?://(\w[\w-]{0,62}(\.[\w-]{1,63})*|\[[0-9a-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", re.ASCII)


class Settings(NamedTuple):
    """The settings that hold in a namespace. Durations are in seconds."""

    ttl: float | None = None
    renew_on_read: bool = False
    promote_after_reads: int | None = None
    max_age: float | None = None
    scope: Scope = Scope.ERASURE
    owner: str | None = None
    deadline: float | None = None


_UNRULED = Settings()
_MAX_LABELS = 100  # As many as a namespace can have.

Labels = tuple[str, ...]

Ages = frozenset[tuple[Labels, float | None]]

ANY = "*"
Table = Mapping[str, Any]  # Only the settings that it names. One that it switches off is None or False.


class Resolver:
    """A lookup of the settings for each namespace.

    It remembers patterns only, so that the name of a forgotten namespace does not linger in it.
    """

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
    """Rank a pattern: the longer wins, then the one that spells out more labels, then the one that does so sooner."""
    spelled = [label != ANY for label in pattern]
    return len(pattern), sum(spelled), spelled


class Terms(NamedTuple):
    """The terms for one forget. `deadline` is how many seconds its case may stay open."""

    scope: Scope
    owner: str | None
    deadline: float | None


@dataclass(frozen=True)
class Policy:
    """A parsed policy, whose fields are the top of the file. Ask `settings` for what holds in a namespace."""

    scope: Scope = Scope.ERASURE
    owner: str | None = None
    webhook: str | None = field(default=None, repr=False)
    witness_limit: float = seconds("30d")
    deadline: float | None = None
    ttl: float | None = None
    renew_on_read: bool = False
    promote_after_reads: int | None = None
    max_age: float | None = None
    namespaces: Mapping[Labels, Table] = field(default_factory=dict, repr=False)
    webhook_all: bool = False  # It is also sent the receipts of requests that were complete at once.

    def settings(self, namespace: Labels) -> Settings:
        """Return what holds in a namespace. No setting reaches the records that unghost keeps for itself."""
        return _UNRULED if namespace and not namespace[0] else self._resolver.settings(namespace)

    @cached_property
    def ages(self) -> Ages:
        """Every `max_age` setting, to tell when they change. Empty if no record has a maximum age."""
        named = {(pattern, table["max_age"]) for pattern, table in self.namespaces.items() if "max_age" in table}
        named.add(((), self.max_age))
        return frozenset(named if any(age for _, age in named) else ())

    @cached_property
    def follows_reads(self) -> bool:
        """Whether a read can renew or promote a record anywhere."""
        tables = [self.settings(())._asdict(), *self.namespaces.values()]
        return any(table.get("renew_on_read") or table.get("promote_after_reads") for table in tables)

    @cached_property
    def terms_vary(self) -> bool:
        """Whether any namespace has terms of its own. If not, a forget need not learn its records' namespaces."""
        return any(name in table for table in self.namespaces.values() for name in Terms._fields)

    def terms(self, namespaces: Iterable[Labels] = ()) -> Terms:
        """Return the strictest terms of these namespaces, with the owner of the nearest deadline, or the home's."""
        found = {self.settings(labels) for labels in namespaces if labels[:1] != ("",)}
        if not found:
            return Terms(self.scope, self.owner or None, self.deadline)
        urgent = sorted(found, key=lambda s: (s.deadline or math.inf, s.scope is not Scope.ERASURE, s.owner or ""))
        scope = Scope.ERASURE if any(each.scope is Scope.ERASURE for each in found) else Scope.VISIBILITY
        return Terms(scope, next((each.owner for each in urgent if each.owner), None), urgent[0].deadline)

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(Settings(*(getattr(self, name) for name in Settings._fields)), self.namespaces)


def parse_policy(settings: Mapping[str, object]) -> Policy:
    policy = Policy(**_table(settings, _ANYWHERE | _AT_THE_TOP))
    if policy.webhook_all and policy.webhook is None:
        raise InvalidInput("'webhook_all' is set, but there is no 'webhook'.")
    tables = {(): policy.settings(())._asdict(), **policy.namespaces}
    timed = {pattern for pattern, table in tables.items() if table.get("ttl")}
    for pattern, table in tables.items():
        # Or records would expire that their owner believes are being kept alive.
        if table.get("renew_on_read") and not _meets(pattern, timed):
            raise InvalidInput("'renew_on_read' is set where there is no 'ttl' to renew by.")
    return policy


def _meets(pattern: Labels, others: Collection[Labels]) -> bool:
    """Whether a pattern overlaps any of the others.

    It and those above it are looked up first, or a table for each user would be compared with every other.
    """
    above = (pattern[:end] for end in range(len(pattern) + 1))
    return any(each in others for each in above) or any(overlap(pattern, other) for other in others)


def parse_scope(value: object) -> Scope:
    if value is None:
        return Scope.ERASURE
    if word(value) not in tuple(Scope):
        raise InvalidInput("'scope' must be 'erasure' or 'visibility'.")
    return Scope(word(value))


def suggest(name: str, known: Collection[str]) -> str:
    """Help with an unknown name without repeating it, since it may be the user's data."""
    close = get_close_matches(name[:100], known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"The known ones are: {', '.join(known)}."


def _table(given: Mapping[str, object], parsers: Mapping[str, Callable[[Any], object]]) -> dict[str, Any]:
    named = {word(name): value for name, value in given.items()}
    if len(named) != len(given):
        raise InvalidInput("A setting is given twice.")
    for name, value in named.items():
        if name in _AT_THE_TOP and name not in parsers:
            raise InvalidInput(f"'{name}' holds for the whole home. Put it above the first table.")
        if isinstance(value, Mapping) and name not in parsers:
            hint = f" {suggest(name, ['namespaces'])}" if get_close_matches(name[:100], ["namespaces"]) else ""
            raise InvalidInput(f'There is an unknown table.{hint} Write a namespace like [namespaces."a/b"].')
        if name not in parsers:
            raise InvalidInput(f"There is an unknown setting. {suggest(name, parsers)}")
    return {name: parsers[name](value) for name, value in named.items()}


def _namespaces(given: object) -> dict[Labels, Table]:
    if not isinstance(given, Mapping) or not all(isinstance(table, Mapping) for table in given.values()):
        raise InvalidInput("'namespaces' must hold one table for each, written like [namespaces.\"a/b\"].")
    tables: dict[Labels, Table] = {}
    for number, (name, table) in enumerate(given.items(), 1):
        try:
            if (pattern := _pattern(name)) in tables:
                raise InvalidInput("An earlier table has the same name.")
            tables[pattern] = _table(table, _ANYWHERE)
        except InvalidInput as error:  # By its number, since its name may be a person's.
            raise InvalidInput(f"Namespace table {number}: {error}") from None
    return tables


def _pattern(name: str) -> Labels:
    labels = tuple(unicodedata.normalize("NFC", name).split("/"))
    if len(labels) > _MAX_LABELS:
        raise InvalidInput(f"A namespace has at most {_MAX_LABELS} labels.")
    if not all(label and label == label.strip() for label in labels):
        raise InvalidInput('A label is empty or has space around it. Write the name like "a/b".')
    if any(ANY in label and label != ANY for label in labels):
        raise InvalidInput("'*' stands for one whole label. A table already covers everything below its namespace.")
    return labels


def _is_off(value: object) -> bool:
    return value is None or value is False or word(value) in ("off", "none", "never")


def _duration(name: str) -> Callable[[object], float | None]:
    return lambda value: None if _is_off(value) else seconds(value, f"'{name}'")


def _switch(name: str) -> Callable[[object], bool]:
    def parse(value: object) -> bool:
        if value is True or _is_off(value):
            return value is True
        raise InvalidInput(f"'{name}' must be true or false, without quotes.")

    return parse


def _reads(value: object) -> int | None:
    if type(value) is int and value > 0:
        return value
    if _is_off(value):
        return None
    raise InvalidInput("'promote_after_reads' must be a whole number from 1, without quotes, or false.")


def _owner(value: object) -> str | None:
    if value is None or value is False or isinstance(value, str):
        return value or None
    raise InvalidInput("'owner' must be text.")


def _webhook(url: object) -> str | None:
    if url is None or (isinstance(url, str) and _URL.fullmatch(url)):
        return url
    raise InvalidInput("'webhook' must be an http or https URL in ASCII, without a user name.")


_ANYWHERE: dict[str, Callable[[Any], object]] = {
    "ttl": _duration("ttl"),
    "renew_on_read": _switch("renew_on_read"),
    "promote_after_reads": _reads,
    "max_age": _duration("max_age"),
    "scope": parse_scope,
    "owner": _owner,
    "deadline": _duration("deadline"),
}
_AT_THE_TOP: dict[str, Callable[[Any], object]] = {
    "webhook": _webhook,
    "webhook_all": _switch("webhook_all"),
    "witness_limit": lambda value: seconds(value, "'witness_limit'"),
    "namespaces": _namespaces,
}
