"""Forgetting what records say about something: every record in the scope is opened and searched."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as copy_with
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from unghost.errors import DamagedRecord, InvalidInput, WriteRefused
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.mentions import Matcher
from unghost.rules.messages import emptied
from unghost.rules.names import Namespace, checked_reference
from unghost.rules.redaction import texts_in, without_mentions
from unghost.store import groups, read
from unghost.store.crypto import Payload, Row
from unghost.store.drafts import MAX_VALUE_BYTES, Draft
from unghost.store.erasure import forget, late_writes, layouts, redact
from unghost.store.erasure.conversations import Parts, Walk
from unghost.store.erasure.layouts import Metadata, RecordLayout
from unghost.store.erasure.redact import Change, History, Revision, remainder
from unghost.store.erasure.select import EVERYWHERE, Area
from unghost.store.read import Opened
from unghost.store.records import Plan
from unghost.store.sql import tables
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage, keep

MAX_TEXTS = 10_000
_FEW = 2000  # So many records are searched in a few hundredths of a second.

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

    @property
    def area(self) -> Area:
        return Area(self.kind, self.labels, self.exact)


class Cleared(NamedTuple):
    """The rows in which a search without the lock found nothing, and the state of the data that it saw."""

    slots: set[int]
    seen: tables.Change
    restored_at: int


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
    scope = scope_request(namespace, subject, everywhere, max_records, reference, token)
    return with_texts(copy_with(scope, redact=bool(redact)), checked_texts(texts), allow_short=bool(allow_short))


def scope_request(
    namespace: object, subject: object, everywhere: object, max_records: object, reference: object, token: object
) -> Request:
    """Check the arguments that say where to look. The request has no texts yet."""
    kind, labels = _scope(namespace, subject, everywhere)
    if max_records is not None and (type(max_records) is not int or max_records < 0):
        raise InvalidInput("'max_records' must be a whole number, 0 or more.")
    ticket, once = checked_reference(reference, (), labels), names.optional_name(token, "The idempotency token")
    return Request((), Matcher([]), kind, labels, True, max_records, ticket, once, layouts.known())


def with_texts(scope: Request, texts: Sequence[str], *, allow_short: bool = False) -> Request:
    matcher = Matcher(texts, allow_short=allow_short)
    if checked_reference(scope.reference, texts, ()) and matcher.is_in(scope.reference or ""):
        raise InvalidInput("The reference mentions a text of this forget, and the receipt would keep it.")
    return copy_with(scope, texts=tuple(texts), matcher=matcher)


def forget_mentions(storage: Storage, asked: Request, dry_run: bool, cleared: Cleared | None = None) -> Receipt | Plan:
    """Search the scope and redact what was found, or with `dry_run` say what would change."""
    request = ["mentions", sorted(asked.texts), asked.kind, asked.labels, asked.redact]
    token = forget.tagged_token(storage, asked.token, request)
    if answer := forget.earlier_answer(storage, token, dry_run):
        return answer
    return carry_out(storage, asked, Search(storage, asked).through(cleared), token, dry_run)


def carry_out(
    storage: Storage, asked: Request, revision: Revision, token: forget.Token, dry_run: bool
) -> Receipt | Plan:
    if dry_run or asked.max_records is not None:
        plan = redact.plan(storage, revision)
        _require_at_most(asked.max_records, plan)
        if dry_run:
            return plan
    return redact.apply(storage, revision, asked.reference, token)


def checked_texts(given: object) -> tuple[str, ...]:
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


def rows_of(storage: Storage, area: Area) -> Iterator[Row]:
    """Yield the rows of a subject, or at or below a namespace, with those that have expired or are held."""
    return (row for group in _groups_of(storage, area) for row in storage.tables.sealed_in(group))


def slots_of(storage: Storage, area: Area) -> set[int]:
    return {slot for group in _groups_of(storage, area) for slot in storage.tables.slots_in(group)}


def is_large(storage: Storage, area: Area) -> bool:
    return any(storage.tables.has_more_than(_FEW, group) for group in _groups_of(storage, area))


def _groups_of(storage: Storage, area: Area) -> list[int | None]:
    return [group.row.slot for group in groups.kept(storage, area.kind, area.labels)] if area.labels else [None]


def clear_ahead(storage: Storage, search: Callable[[], set[int]]) -> Cleared:
    """Search a snapshot, so that under the lock only what it found, and what has changed, need be searched."""
    with storage.snapshot():
        seen, restored_at = storage.tables.last_change(), storage.journal.state().restored_at
        return Cleared(search(), seen, restored_at)


def rows_left(storage: Storage, area: Area, cleared: Cleared | None) -> Iterator[Row]:
    """Yield the area's rows, but for those that were cleared and are known to be the same still."""
    if cleared is None or cleared.restored_at != storage.journal.state().restored_at:
        return rows_of(storage, area)
    if (changed := storage.tables.changed_since(cleared.seen)) is None:
        return rows_of(storage, area)
    slots = slots_of(storage, area)
    due = (slots - cleared.slots) | slots.intersection(slot for slot, _ in changed)
    return (row for row in storage.tables.whole(sorted(due)) if not row.is_orphan)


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


class Cleaner(late_writes.Cleaner):
    """Leaves drafts as this forget would have left their records."""

    def __init__(self, asked: Request, caller: late_writes.Run | None = None) -> None:
        self._asked, self.caller = asked, caller

    def __call__(self, drafts: list[Draft], run: late_writes.Run | None) -> list[Draft]:
        return changed(self._asked, drafts, partial(without, self._asked))


def changed(asked: Request, drafts: list[Draft], change: Callable[[RecordLayout, str, Any], Any]) -> list[Draft]:
    """Give drafts the values that a function makes of theirs. None leaves one out, if it can be done without."""
    found = []
    for draft in drafts:
        layout, old = _read(asked, draft)
        new = change(layout, draft.key, old)
        if new == old:
            found.append(draft)
        elif new is not None:  # Its vector was made from the old value.
            found.append(replace(draft, value=msgspec.json.encode(new), vector=draft.vector and None, model=None))
        elif layout is layouts.THREAD or layout.indivisible:
            raise WriteRefused("The step was not saved: it repeats what was forgotten, where that cannot be taken out.")
    return found


def without(asked: Request, layout: RecordLayout, key: str, value: Any) -> Any:
    """Return a value without the mentions, or None if its record must go whole.

    What is left is searched again, so a key that matches, or a layout that leaves a mention, fails here.
    """

    def is_clean(left: Any) -> bool:
        return left is not None and not _mentions(asked.matcher, _suspects(asked.matcher, layout, key, left).texts)

    if is_clean(value):
        return value
    if not isinstance(layout, layouts.Conversation):
        clean = partial(without_mentions, matcher=asked.matcher)
        left = layout.redacted(key, value, clean) if asked.redact and not layout.indivisible else None
        return left if is_clean(left) else None
    left = layout.walked(key, value, _Redacting(asked.matcher)) if asked.redact else value
    if is_clean(left) and (layout is not layouts.SESSION or _frame(left["item"]) <= _frame(value["item"])):
        return left
    if layout is layouts.SESSION and not layouts.is_needed(value):
        return None
    left = layout.walked(key, value if layout is layouts.SESSION else left, _Emptying(asked.matcher))
    return left if is_clean(left) else None


def _frame(item: Any) -> set[str]:
    """Return the names of an item's own fields and the types of its blocks, which the model's API wants exactly so."""
    if not isinstance(item, dict):
        return set()
    blocks = (block for part in item.values() if isinstance(part, list) for block in part if isinstance(block, dict))
    return {*item, *(f"type {block.get('type')}" for block in blocks)}


class _Redacting(Walk):
    """Puts a marker in the place of each mention in a conversation."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher

    def leaf(self, value: Any, name: str) -> Any:
        if not isinstance(value, bytes):
            return without_mentions(value, self.matcher)
        clean = without_mentions(text := value.decode(errors="replace"), self.matcher)
        return value if clean == text else clean.encode()

    def field(self, name: Any) -> Any:
        return without_mentions(name, self.matcher) if isinstance(name, str | int) else name


class _Emptying(_Redacting):
    """Empties each message that has a mention, and replaces any other text that has one."""

    def leaf(self, value: Any, name: str) -> Any:
        return value if [super().leaf(value, name)] == [value] else self.matcher.marker

    def message(self, item: Any) -> Any:
        (found := Parts()).message(item)
        has_one = _mentions(self.matcher, _Texts("", texts_in(found.said), texts_in(found.noted)))
        return emptied(item, self.matcher.marker) if has_one else item


def _read(asked: Request, record: Payload | Draft) -> tuple[RecordLayout, Any]:
    """Decode a record's value, and find the layout that owns it."""
    value = msgspec.json.decode(record.value)
    return layouts.owner(asked.layouts, record.namespace, record.key, value), value


class _Suspects(NamedTuple):
    texts: _Texts  # A record's texts, if a mention could be among them.
    opaque: bool  # A part could not be decoded.
    has_unread_file: bool


def _suspects(matcher: Matcher, layout: RecordLayout, key: str, value: Any) -> _Suspects:
    parts, opaque = layout.content(key, value)
    texts = _Texts("" if layout.own_keys else key, [], [])
    for part in parts:
        try:
            (texts.metadata if isinstance(part, Metadata) else texts.said).extend(texts_in(part))
        except (ValueError, TypeError, RecursionError):
            opaque = True
    is_suspect = matcher.could_be_in(" ".join([texts.key, *texts.said, *texts.metadata]))
    return _Suspects(texts if is_suspect else _NOTHING, opaque, any(part is layouts.UNREAD_FILE for part in parts))


def _mentions(matcher: Matcher, texts: _Texts) -> bool:
    return texts is not _NOTHING and (
        matcher.is_in_name(texts.key)
        or any(map(matcher.is_in, texts.said))
        or any(map(matcher.is_in_metadata, texts.metadata))
    )


# Gives a record's new value, the same one, or None to have it forgotten whole.
Edit = Callable[[Payload, RecordLayout, Any], Any]


class Search:
    """Finds what must become of each row in the scope, and what the search cannot vouch for.

    A forget of a fact brings an `edit` that comes before the mentions, and `needles` for the earlier versions.
    """

    def __init__(self, storage: Storage, asked: Request, edit: Edit | None = None, needles: Iterable[str] = ()) -> None:
        self.storage, self.asked, self.matcher = storage, asked, asked.matcher
        self._edit, self._needles = edit, {*asked.matcher.needles, *needles}
        self._reached: set[Area] = set()
        self._remove: dict[int, Row] = {}
        self._rewrite: list[Change] = []
        self._emptied: set[int] = set()
        self._rekey: list[Opened] = []
        self._near: list[Row] = []
        self._with_files: set[int] = set()
        self._damaged: dict[int, Row] = {}
        self._gaps: dict[_Gap, list[int]] = {}  # With the slots of the records that keep it open.
        self._whole: set[tuple[Namespace, str]] = set()  # Where all the records go of the layouts with this label.
        self._named: dict[tuple[Namespace, tuple[str, ...]], list[_Gap]] = {}

    def ahead(self) -> Cleared:
        return clear_ahead(self.storage, lambda: self._look_through(rows_of(self.storage, self.asked.area)))

    def _look_through(self, rows: Iterable[Row]) -> set[int]:
        """Returns the slots of the records that give no cause for anything."""
        history, clear = History(self.storage, self._needles) if self._needles else None, set()
        for opened in self._opened(rows):
            is_outside = self.asked.exact and opened.payload.namespace != self.asked.labels
            if is_outside or not self._look_at(opened, history):
                clear.add(opened.row.slot)
        return clear

    def through(self, cleared: Cleared | None = None) -> Revision:
        self._look_through(rows_left(self.storage, self.asked.area, cleared))
        for namespace, label in self._whole:
            for each in self._opened(rows_of(self.storage, Area(Kind.NAMESPACE, namespace))):
                if (layout := _read(self.asked, each.payload)[0]) is not layouts.PLAIN and layout.label == label:
                    self._remove[each.row.slot] = each.row
        return Revision(
            Operation.FORGET_ABOUT if self._edit else Operation.FORGET_MENTIONS,
            remove=list(self._remove.values()),
            rewrite=[change for change in self._rewrite if change[0].row.slot not in self._remove],
            emptied=self._emptied,
            rekey=[opened for opened in self._rekey if opened.row.slot not in self._remove],
            gaps=self._open_gaps(),
            near_misses=[row for row in self._near if row.slot not in self._remove],
            unread_files=len(self._with_files - self._remove.keys()),
            searched=self.asked.area,
            reached=self._reached,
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

    def _look_at(self, opened: Opened, history: History | None) -> bool:
        """Decide whether one record stays, gets a new key, is redacted or goes. Returns whether it is of any note."""
        row, payload = opened.row, opened.payload
        layout, value = _read(self.asked, payload)
        suspects, opaque, has_unread_file = _suspects(self.matcher, layout, payload.key, value)
        left = self._edit(payload, layout, value) if self._edit else value
        noted = suspects is not _NOTHING or left != value or has_unread_file
        if _mentions(self.matcher, suspects) or left != value:
            self._change(opened, layout, None if left is None else without(self.asked, layout, payload.key, left))
            self._emptied.update([row.slot] if left != value or not self.asked.redact else [])
        else:
            self._note_near(row, suspects)
            self._with_files.update([row.slot] * has_unread_file)
            # A backup may hold a version that did mention it.
            encoded = bool(payload.layout) or layouts.is_encoded(layout, payload.key, value)
            if history and history.may_have_had(opened, encoded=encoded):
                self._rekey.append(opened)
                noted = True
        unsearched = [_Gap(layout.opaque_reason, Kind.NAMESPACE, payload.namespace)] if opaque else []
        if payload.layout and layout is layouts.PLAIN and payload.layout not in layouts.installed():
            unsearched.append(_Gap(_NO_LAYOUT, Kind.NAMESPACE, payload.namespace))
        for gap in (gaps := self._names_that_mention(payload) + unsearched):
            self._gaps.setdefault(gap, []).append(row.slot)
        return noted or bool(gaps)

    def _change(self, opened: Opened, layout: RecordLayout, left: Any) -> None:
        """Plan what is `left` as the record's remainder, or with None that it goes."""
        payload = opened.payload
        if self.asked.area == EVERYWHERE:
            self._reached.update(late_writes.narrowest(payload.namespace, payload.subjects))
        if left is not None and len(encoded := msgspec.json.encode(left)) <= MAX_VALUE_BYTES:
            # The old value and vector are let go of at once, so that memory does not hold both for every match.
            old = replace(opened, payload=replace(payload, value=encoded, vector=payload.vector and None, pieces=None))
            remaining = _suspects(self.matcher, layout, payload.key, left)
            self._note_near(old.row, remaining.texts)
            self._with_files.update([old.row.slot] * remaining.has_unread_file)
            self._rewrite.append((old, remainder(old, encoded)))
        elif layout is layouts.THREAD or layout.indivisible:
            self._whole.add((payload.namespace, layout.label))
        else:
            self._remove[opened.row.slot] = opened.row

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
