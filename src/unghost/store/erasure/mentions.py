"""Forgetting what records say about something: every record in group is opened and searched."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.mentions import Matcher
from unghost.rules.names import Namespace, checked_reference
from unghost.store import groups, read
from unghost.store.crypto import Payload, Row
from unghost.store.drafts import MAX_VALUE_BYTES
from unghost.store.erasure import forget, layouts
from unghost.store.erasure import redact as revising
from unghost.store.erasure.forget import repeated
from unghost.store.erasure.redact import Change, History, Revision, remainder
from unghost.store.read import Opened
from unghost.store.records import Plan
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage, keep

MAX_TEXTS = 10_000

_DAMAGED = "a damaged record could not be searched"
_OPAQUE = "a LangGraph thread is pickled or encrypted, so it could not be searched; delete the thread"
_LABEL = "the name of a namespace mentions the text; forget that namespace"
_SUBJECT = "the name of a subject mentions the text; forget that subject"
_ORPHANS = "the data was restored, and records that only a newer copy has could not be searched"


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


def forget_mentions(storage: Storage, asked: Request, dry_run: bool) -> Receipt | Plan:
    token = forget.tagged_token(
        storage, asked.token, ["mentions", sorted(asked.texts), asked.kind, asked.labels, asked.redact]
    )
    if answer := repeated(storage, token, dry_run):
        return answer
    revision = Search(storage, asked.matcher, asked.redact, asked.labels if asked.exact else None).through(
        _rows(storage, asked)
    )
    if dry_run or asked.max_records is not None:
        plan = revising.plan(storage, revision)
        _require_at_most(asked.max_records, plan)
        if dry_run:
            return plan
    return revising.apply(storage, revision, asked.reference, token)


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


def _rows(storage: Storage, asked: Request) -> Iterator[Row]:
    if not asked.labels:
        return storage.tables.sealed_in(None)
    return rows_in(storage, asked.kind, asked.labels)


def _require_at_most(limit: int | None, plan: Plan) -> None:
    if limit is not None and plan.count > limit:
        raise InvalidInput(
            f"This would change {plan.count:,} records, and the limit is {limit:,}. Nothing was changed. "
            "Give a more exact text, look in fewer records, or raise the limit."
        )


# From the rows of a group to what must become of each, and to what the search cannot vouch for.


class _Gap(NamedTuple):
    """It names the group and not its records, since those can get new keys while the gap stays."""

    reason: str
    kind: Kind
    labels: tuple[str, ...]


def rows_in(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> Iterator[Row]:
    return (row for group in groups.kept(storage, kind, labels) for row in storage.tables.sealed_in(group.row.slot))


@dataclass(repr=False)
class Search:
    storage: Storage
    matcher: Matcher
    redact: bool
    only: Namespace | None = None
    _remove: dict[int, Row] = field(default_factory=dict)
    _rewrite: list[Change] = field(default_factory=list)
    _rekey: list[Opened] = field(default_factory=list)
    _near: list[Row] = field(default_factory=list)
    _damaged: dict[int, Row] = field(default_factory=dict)
    _gaps: dict[_Gap, list[int]] = field(default_factory=dict)  # With the slots of the records that keep it open.
    _threads: set[Namespace] = field(default_factory=set)
    _named: dict[tuple[Namespace, tuple[str, ...]], list[_Gap]] = field(default_factory=dict)

    def through(self, rows: Iterable[Row]) -> Revision:
        history = History(self.storage)
        for opened in self._opened(rows):
            if self.only is None or opened.payload.namespace == self.only:
                self._look_at(opened, history)
        for thread in self._threads:
            members = self._opened(rows_in(self.storage, Kind.NAMESPACE, thread))
            self._remove |= {each.row.slot: each.row for each in members if layouts.in_thread(each.payload)}
        return Revision(
            Operation.FORGET_MENTIONS,
            remove=list(self._remove.values()),
            rewrite=self._rewrite,
            rekey=[opened for opened in self._rekey if opened.row.slot not in self._remove],
            gaps=self._open_gaps(),
            near_misses=[row for row in self._near if row.slot not in self._remove],
        )

    def _opened(self, rows: Iterable[Row]) -> Iterator[Opened]:
        """Without their ciphertext, which a search of many records has no room to keep."""
        for row, key in read.with_keys(self.storage, rows):
            bare = Row(*row[:-1], None)
            try:
                opened = read.open_kept(self.storage, row, key)
            except DamagedRecord:
                self._damaged[row.slot] = bare
            else:
                if opened and not opened.reserved:
                    yield Opened(bare, [], opened.payload)

    def _look_at(self, opened: Opened, history: History) -> None:
        row, payload = opened.row, opened.payload
        content = layouts.content(payload, self.matcher)
        suspects = self._suspects(content)
        if not any(map(self.matcher.is_in, suspects)):
            self._note_near(row, suspects)
            if history.had_others(opened):  # A backup may hold a version that did mention it.
                self._rekey.append(opened)
        elif layouts.in_thread(payload):
            self._threads.add(payload.namespace)
        elif not (self.redact and self._redacted(opened)):
            self._remove[row.slot] = row
        opaque = [_Gap(_OPAQUE, Kind.NAMESPACE, payload.namespace)] if content.opaque else []
        for gap in self._names_that_mention(payload) + opaque:
            self._gaps.setdefault(gap, []).append(row.slot)

    def _redacted(self, opened: Opened) -> bool:
        """False if no remainder can stand in for it. That is searched again, so a key that matches fails here."""
        value = layouts.redacted(opened.payload, self.matcher)
        if value is None or len(value) > MAX_VALUE_BYTES:
            return False
        # The old value and vector are let go of at once, so that memory does not hold both for every match.
        old = replace(opened, payload=replace(opened.payload, value=value, vector=opened.payload.vector and None))
        suspects = self._suspects(layouts.content(old.payload, self.matcher))
        if any(map(self.matcher.is_in, suspects)):
            return False
        self._note_near(old.row, suspects)
        self._rewrite.append((old, remainder(old, value)))
        return True

    def _suspects(self, content: layouts.Content) -> list[str]:
        texts = [content.key, *content.texts]
        return texts if self.matcher.could_be_in(" ".join(texts)) else []

    def _note_near(self, row: Row, suspects: list[str]) -> None:
        if any(map(self.matcher.is_near, suspects)):
            self._near.append(row)

    def _names_that_mention(self, payload: Payload) -> list[_Gap]:
        path, subjects = address = payload.namespace, payload.subjects
        if (known := self._named.get(address)) is not None:
            return known
        labels = [
            _Gap(_LABEL, Kind.NAMESPACE, path[:depth])
            for depth, label in enumerate(path, 1)
            if label not in layouts.LABELS and self.matcher.is_in(label)
        ]
        people = [_Gap(_SUBJECT, Kind.SUBJECT, (subject,)) for subject in subjects if self.matcher.is_in(subject)]
        return keep(self._named, address, labels + people)

    def _open_gaps(self) -> dict[str, list[Row | GroupRow]]:
        found: dict[str, list[Row | GroupRow]] = {_DAMAGED: [*self._damaged.values()]}
        for (reason, kind, labels), slots in self._gaps.items():
            if any(slot not in self._remove for slot in slots):
                found.setdefault(reason, []).extend(group.row for group in groups.kept(self.storage, kind, labels))
        # A crash leaves orphans too, but no copy of the data ever committed those.
        if self.storage.journal.state().restored_at:
            found[_ORPHANS] = [*self.storage.tables.orphans()]
        return found
