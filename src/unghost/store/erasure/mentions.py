"""Forgetting what records say about something: every record in scope is opened and searched."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from unghost.errors import InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.receipts import Receipt
from unghost.rules.mentions import Matcher
from unghost.store import names
from unghost.store.crypto import Row
from unghost.store.erasing import tokens
from unghost.store.erasing.mention_search import Search, rows_in
from unghost.store.erasure import redact as revising
from unghost.store.erasure.forget import checked_reference, repeated
from unghost.store.records import Plan
from unghost.store.storage import Sides

MAX_TEXTS = 10_000


@dataclass(frozen=True, repr=False)
class Request:
    texts: tuple[str, ...]
    matcher: Matcher
    kind: Kind
    labels: tuple[str, ...]  # Empty for everywhere.
    redact: bool
    max_records: int | None
    reference: str | None
    token: str | None
    exact: bool = False  # Not the namespaces below.


def request(
    texts: object,
    *,
    namespace: object,
    subject: object,
    everywhere: object,
    redact: object,
    max_records: object,
    allow_short: object,
    reference: object,
    token: object,
) -> Request:
    checked = _texts(texts)
    matcher = Matcher(checked, allow_short=bool(allow_short))
    kind, labels = _scope(namespace, subject, everywhere)
    if max_records is not None and (type(max_records) is not int or max_records < 0):
        raise InvalidInput("'max_records' must be a whole number, 0 or more.")
    ticket = checked_reference(reference, checked, labels)
    if ticket and matcher.is_in(ticket):
        raise InvalidInput("The reference mentions a text of this forget, and the receipt would keep it.")
    once = names.optional_name(token, "The idempotency token")
    return Request(checked, matcher, kind, labels, bool(redact), max_records, ticket, once)


def forget_mentions(sides: Sides, asked: Request, dry_run: bool) -> Receipt | Plan:
    token = tokens.tagged(sides, asked.token, ["mentions", sorted(asked.texts), asked.kind, asked.labels, asked.redact])
    if answer := repeated(sides, token, dry_run):
        return answer
    revision = Search(sides, asked.matcher, asked.redact, asked.labels if asked.exact else None).through(
        _rows(sides, asked)
    )
    if dry_run or asked.max_records is not None:
        plan = revising.plan(sides, revision)
        _require_at_most(asked.max_records, plan)
        if dry_run:
            return plan
    return revising.apply(sides, revision, asked.reference, token)


def _texts(given: object) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        raise InvalidInput("The texts must be a text, or a list of texts.")
    found = tuple(names.name(item, "A text") for item in islice(items, MAX_TEXTS + 1))
    if not 0 < len(found) <= MAX_TEXTS:
        raise InvalidInput(f"Give 1 to {MAX_TEXTS:,} texts to forget.")
    return found


def _scope(namespace: object, subject: object, everywhere: object) -> tuple[Kind, tuple[str, ...]]:
    if not isinstance(everywhere, bool):
        raise InvalidInput("'everywhere' must be True or False.")
    if (namespace is not None) + (subject is not None) + everywhere != 1:
        raise InvalidInput("Say where to look with exactly one of a namespace, a subject and 'everywhere'.")
    if subject is not None:
        return Kind.SUBJECT, (names.name(subject, "The subject"),)
    labels = names.namespace(namespace)
    if not labels and not everywhere:
        raise InvalidInput("The namespace must not be empty. To search every record, ask for 'everywhere'.")
    return Kind.NAMESPACE, labels


def _rows(sides: Sides, asked: Request) -> Iterator[Row]:
    if not asked.labels:
        return sides.tables.sealed_in(None)
    return rows_in(sides, asked.kind, asked.labels)


def _require_at_most(limit: int | None, plan: Plan) -> None:
    if limit is not None and plan.count > limit:
        raise InvalidInput(
            f"This would change {plan.count:,} records, and the limit is {limit:,}. Nothing was changed. "
            "Give a more exact text, look in fewer records, or raise the limit."
        )
