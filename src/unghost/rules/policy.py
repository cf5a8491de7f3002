"""The policy: what a forget must achieve, and who answers for the cases that stay open."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import NamedTuple

from unghost.errors import InvalidInput
from unghost.rules.durations import seconds
from unghost.rules.vocabulary import Scope, word

_URL = re.compile(r"https?://(\w[\w-]{0,62}(\.[\w-]{1,63})*|\[[0-9a-fA-F:]+\])(:\d{1,5})?([/?][!-~]*)?", re.ASCII)


class Terms(NamedTuple):
    """For one forget. `deadline` is how many seconds its case may stay open."""

    scope: Scope
    owner: str | None
    deadline: float | None


@dataclass(frozen=True)
class Policy:
    scope: Scope = Scope.ERASURE
    owner: str | None = None
    webhook: str | None = field(default=None, repr=False)
    witness_limit: float = seconds("30d")

    @property
    def terms_vary(self) -> bool:
        """Whether any namespace has terms of its own. If not, a forget need not learn its records' namespaces."""
        return False

    def terms(self, namespaces: Iterable[tuple[str, ...]] = ()) -> Terms:
        """The strictest of the namespaces'. With none, the home's."""
        return Terms(self.scope, self.owner, None)


def parse_policy(settings: Mapping[str, object]) -> Policy:
    known = [each.name for each in fields(Policy)]
    named = {word(name): value for name, value in settings.items()}
    for name in named:
        if name not in known:
            raise InvalidInput(f"There is an unknown setting. {suggest(name, known)}")
    if len(named) != len(settings):
        raise InvalidInput("A setting is given twice.")
    owner, limit = named.get("owner"), named.get("witness_limit")
    if owner is not None and not isinstance(owner, str):
        raise InvalidInput("'owner' must be text.")
    return Policy(
        parse_scope(named.get("scope")),
        owner or None,
        _webhook(named.get("webhook")),
        Policy.witness_limit if limit is None else seconds(limit, "'witness_limit'"),
    )


def _webhook(url: object) -> str | None:
    if url is None or (isinstance(url, str) and _URL.fullmatch(url)):
        return url
    raise InvalidInput("'webhook' must be an http or https URL in ASCII, without a user name.")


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
