"""Forgetting what records say about something: every record in the scope is opened and searched."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.mentions import Matcher
from unghost.rules.names import Namespace, checked_reference
from unghost.rules.redaction import texts_in, without_mentions
from unghost.store import groups, read
from unghost.store.crypto import Payload, Row
from unghost.store.drafts import MAX_VALUE_BYTES, Draft
from unghost.store.erasure import forget, layouts, redact
from unghost.store.erasure.layouts import Metadata, RecordLayout
from unghost.store.erasure.redact import Change, History, Revision, remainder
from unghost.store.erasure.select import Area
from unghost.store.read import Opened
from unghost.store.records import Plan
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage, keep

MAX_TEXTS = 10_000

_DAMAGED = "a damaged record could not be searched"
_NO_LAYOUT = (
    "an integration's records could not be searched, because its package is not installed here; "
    "forget the mentions again where it is. This case stays open until their namespace is forgotten"
)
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
    layouts: tuple[RecordLayout, ...]
    exact: bool = False  # Not the namespaces below.


def request(
    texts: object,
    *,
    namespace: object = None,
    subject: object = None,
    everywhere: object = False,
    redact: object = True,
    max_records: object = None,
    allow_short: object = False,
    reference: object = None,
    token: object = None,
) -> Request:
    """Check the arguments of a forget of mentions."""
    checked = _texts(texts)
    matcher = Matcher(checked, allow_short=bool(allow_short))
    kind, labels = _scope(namespace, subject, everywhere)
    if max_records is not None and (type(max_records) is not int or max_records < 0):
        raise InvalidInput("'max_records' must be a whole number, 0 or more.")
    ticket = checked_reference(reference, checked, labels)
    if ticket and matcher.is_in(ticket):
        raise InvalidInput("The reference mentions a text of this forget, and the receipt would keep it.")
    once = names.optional_name(token, "The idempotency token")
    return Request(checked, matcher, kind, labels, bool(redact), max_records, ticket, once, layouts.known())


def forget_mentions(storage: Storage, asked: Request, dry_run: bool) -> Receipt | Plan:
    """Search the scope and redact what was found, or with `dry_run` say what would change."""
    request = ["mentions", sorted(asked.texts), asked.kind, asked.labels, asked.redact]
    token = forget.tagged_token(storage, asked.token, request)
    if answer := forget.earlier_answer(storage, token, dry_run):
        return answer
    revision = _Search(storage, asked).through(_rows(storage, asked))
    if dry_run or asked.max_records is not None:
        plan = redact.plan(storage, revision)
        _require_at_most(asked.max_records, plan)
        if dry_run:
            return plan
    return redact.apply(storage, revision, asked.reference, token)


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


class _Gap(NamedTuple):
    """Something that could not be searched. It names a group, since records can get new keys while the gap stays."""

    reason: str
    kind: Kind
    labels: tuple[str, ...]


class _Texts(NamedTuple):
    """What a record says."""

    key: str
    said: list[str]
    metadata: list[str]


_NOTHING = _Texts("", [], [])  # Of a record in which nothing could be a mention or a near miss.


def is_in(asked: Request, draft: Draft) -> bool:
    """Whether this forget would change or remove the record that a draft makes, were it in the scope."""
    layout, value = _read(asked, draft)
    return _mentions(asked.matcher, _suspects(asked.matcher, layout, draft.key, value)[0])


def _read(asked: Request, record: Payload | Draft) -> tuple[RecordLayout, Any]:
    """Decode a record's value, and find the layout that owns it."""
    value = msgspec.json.decode(record.value)
    for layout in asked.layouts:
        if layout.owns(record.namespace, record.key, value):
            return layout, value
    return layouts.PLAIN, value


def _suspects(matcher: Matcher, layout: RecordLayout, key: str, value: Any) -> tuple[_Texts, bool]:
    """Return a record's texts if a mention could be among them, and whether a part could not be searched."""
    parts, opaque = layout.content(key, value)
    texts = _Texts("" if layout.own_keys else key, [], [])
    for part in parts:
        try:
            (texts.metadata if isinstance(part, Metadata) else texts.said).extend(texts_in(part))
        except (ValueError, TypeError, RecursionError):
            opaque = True
    return texts if matcher.could_be_in(" ".join([texts.key, *texts.said, *texts.metadata])) else _NOTHING, opaque


def _mentions(matcher: Matcher, texts: _Texts) -> bool:
    return texts is not _NOTHING and (
        matcher.is_in_name(texts.key)
        or any(map(matcher.is_in, texts.said))
        or any(map(matcher.is_in_metadata, texts.metadata))
    )


def rows_in(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> Iterator[Row]:
    return (row for group in groups.kept(storage, kind, labels) for row in storage.tables.sealed_in(group.row.slot))


class _Search:
    """Finds what must become of each row in the scope, and what the search cannot vouch for."""

    def __init__(self, storage: Storage, asked: Request) -> None:
        self.storage, self.asked, self.matcher = storage, asked, asked.matcher
        self._remove: dict[int, Row] = {}
        self._rewrite: list[Change] = []
        self._rekey: list[Opened] = []
        self._near: list[Row] = []
        self._damaged: dict[int, Row] = {}
        self._gaps: dict[_Gap, list[int]] = {}  # With the slots of the records that keep it open.
        self._whole: set[tuple[Namespace, RecordLayout]] = set()  # Where one mention takes all of a layout's records.
        self._named: dict[tuple[Namespace, tuple[str, ...]], list[_Gap]] = {}

    def through(self, rows: Iterable[Row]) -> Revision:
        history = History(self.storage, self.matcher.needles)
        for opened in self._opened(rows):
            if not self.asked.exact or opened.payload.namespace == self.asked.labels:
                self._look_at(opened, history)
        for namespace, layout in self._whole:
            members = self._opened(rows_in(self.storage, Kind.NAMESPACE, namespace))
            self._remove |= {
                each.row.slot: each.row for each in members if _read(self.asked, each.payload)[0] is layout
            }
        return Revision(
            Operation.FORGET_MENTIONS,
            remove=list(self._remove.values()),
            rewrite=self._rewrite,
            rekey=[opened for opened in self._rekey if opened.row.slot not in self._remove],
            gaps=self._open_gaps(),
            near_misses=[row for row in self._near if row.slot not in self._remove],
            searched=Area(self.asked.kind, self.asked.labels, self.asked.exact),
        )

    def _opened(self, rows: Iterable[Row]) -> Iterator[Opened]:
        """Decrypt these rows and drop their ciphertext, which a search of many has no room for.

        Damaged ones are noted.
        """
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
        """Decide whether one record stays, gets a new key, is redacted or goes."""
        row, payload = opened.row, opened.payload
        layout, value = _read(self.asked, payload)
        suspects, opaque = _suspects(self.matcher, layout, payload.key, value)
        if not _mentions(self.matcher, suspects):
            self._note_near(row, suspects)
            # A backup may hold a version that did mention it.
            if history.may_have_had(opened, encoded=bool(payload.layout) or layouts.is_encoded(layout)):
                self._rekey.append(opened)
        elif layout.indivisible:
            self._whole.add((payload.namespace, layout))
        elif not (self.asked.redact and self._redacted(opened, layout, value)):
            self._remove[row.slot] = row
        unsearched = [_Gap(layout.opaque_reason, Kind.NAMESPACE, payload.namespace)] if opaque else []
        if payload.layout and layout is layouts.PLAIN and payload.layout not in layouts.installed():
            unsearched.append(_Gap(_NO_LAYOUT, Kind.NAMESPACE, payload.namespace))
        for gap in self._names_that_mention(payload) + unsearched:
            self._gaps.setdefault(gap, []).append(row.slot)

    def _redacted(self, opened: Opened, layout: RecordLayout, value: Any) -> bool:
        """Plan a remainder for the record, or return False if none can stand in for it.

        The remainder is searched again, so a key that matches, or a layout that leaves a mention, fails here.
        """
        clean = layout.redacted(opened.payload.key, value, partial(without_mentions, matcher=self.matcher))
        if clean is None or len(encoded := msgspec.json.encode(clean)) > MAX_VALUE_BYTES:
            return False
        # The old value and vector are let go of at once, so that memory does not hold both for every match.
        old = replace(opened, payload=replace(opened.payload, value=encoded, vector=opened.payload.vector and None))
        layout, clean = _read(self.asked, old.payload)
        suspects, _ = _suspects(self.matcher, layout, old.payload.key, clean)
        if _mentions(self.matcher, suspects):
            return False
        self._note_near(old.row, suspects)
        self._rewrite.append((old, remainder(old, encoded)))
        return True

    def _note_near(self, row: Row, texts: _Texts) -> None:
        if texts is _NOTHING:
            return
        every = [texts.key, *texts.said, *texts.metadata]
        if any(map(self.matcher.is_near, every)) or self.matcher.is_spread_over([texts.key, *texts.said]):
            self._near.append(row)

    def _names_that_mention(self, payload: Payload) -> list[_Gap]:
        """Return a gap for each namespace label or subject that is itself a mention."""
        path, subjects = address = payload.namespace, payload.subjects
        if (known := self._named.get(address)) is not None:
            return known
        labels = [
            _Gap(_LABEL, Kind.NAMESPACE, path[:depth])
            for depth, label in enumerate(path, 1)
            if self.matcher.is_in_name(label) and all(label != layout.label for layout in self.asked.layouts)
        ]
        people = [_Gap(_SUBJECT, Kind.SUBJECT, (subject,)) for subject in subjects if self.matcher.is_in_name(subject)]
        return keep(self._named, address, labels + people)

    def _open_gaps(self) -> dict[str, list[Row | GroupRow]]:
        """Gather by reason the keys that keep the case open until they are destroyed."""
        found: dict[str, list[Row | GroupRow]] = {_DAMAGED: [*self._damaged.values()]}
        for (reason, kind, labels), slots in self._gaps.items():
            if any(slot not in self._remove for slot in slots):
                found.setdefault(reason, []).extend(group.row for group in groups.kept(self.storage, kind, labels))
        # A crash leaves orphans too, but no copy of the data ever committed those.
        if self.storage.journal.state().restored_at:
            found[_ORPHANS] = [*self.storage.tables.orphans()]
        return found
