"""Forgetting several records under one receipt: those of a list of keys, or those that meet a condition."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from unghost import times
from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry, Gap, LoggedKey, Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import filters, likeness, names
from unghost.rules.messages import leaves
from unghost.rules.names import Namespace
from unghost.store import read
from unghost.store.crypto import Payload, Row, token_tag
from unghost.store.erasure import attribution, circumstances, forget, layouts, mentions, select
from unghost.store.erasure.forget import Intent
from unghost.store.erasure.select import Area, Selection, Target
from unghost.store.records import Plan
from unghost.store.sql.journal import logged_records
from unghost.store.storage import Storage

MAX_KEYS = 100_000

_DAMAGED = "a damaged record could not be compared with the condition"
_ORPHANS = "the data was restored, and records that only a newer copy has could not be compared with the condition"
_PART_OF_A_CONVERSATION = (
    "The filter matches a part of a conversation, which cannot do without it. Nothing was forgotten. Narrow the "
    "namespace or the filter. To reach into a conversation, forget its namespace or the mentions of a text."
)


@dataclass(frozen=True, repr=False)
class Keys:
    """The checked arguments of a forget of a list of keys."""

    namespace: Namespace
    keys: list[str]
    reference: str | None
    token: str | None


def keys_request(keys: object, namespace: object, reference: object, token: object) -> Keys:
    if isinstance(keys, str | bytes | Mapping) or not isinstance(keys, Iterable):
        raise InvalidInput("The keys must be a list of texts.")
    labels, given = names.namespace(namespace), [names.name(key, "A key") for key in islice(keys, MAX_KEYS + 1)]
    if not 0 < len(given) <= MAX_KEYS:
        raise InvalidInput(f"Give 1 to {MAX_KEYS:,} keys to forget.")
    ticket = names.checked_reference(reference, given, labels)
    return Keys(labels, sorted(set(given)), ticket, names.optional_name(token, "The idempotency token"))


def forget_keys(storage: Storage, asked: Keys, dry_run: bool) -> Receipt | Plan:
    """Forget each key as a forget of it alone would, or with `dry_run` say what would go."""
    token = forget.tagged_token(storage, asked.token, ["keys", asked.namespace, asked.keys])
    if answer := forget.earlier_answer(storage, token, dry_run):
        return answer
    selection = select.gather(storage, [Target(Kind.RECORD, asked.namespace, key) for key in asked.keys])
    around = circumstances.of_keys(storage, selection)
    intent = Intent(Operation.FORGET_KEY, asked.reference, token, circumstances=around)
    return _carry_out(storage, intent, selection, dry_run)


@dataclass(frozen=True, repr=False)
class Condition:
    """The checked arguments of a forget by condition. A record must meet all that are given."""

    namespace: Namespace
    subject: str | None
    fields: dict[str, Any] | None
    filter: filters.ForgetFilter | None
    before: float | None
    reference: str | None
    token: str | None
    layouts: tuple[layouts.RecordLayout, ...]

    @property
    def area(self) -> Area:
        return _area(self.namespace) if self.subject is None else Area(Kind.SUBJECT, (self.subject,))

    @property
    def words(self) -> list[object]:
        """What was asked, in a form to hash. The order of a filter's fields makes no difference."""
        fields = msgspec.json.encode(self.fields, order="sorted").decode()
        return ["matching", self.namespace, self.subject, fields, self.before]


def condition(
    namespace: object, subject: object, fields: object, before: object, reference: object, token: object
) -> Condition:
    labels, person = names.namespace(namespace), names.optional_name(subject, "The subject")
    if fields is None and before is None and not (labels and person):
        raise InvalidInput(
            "Give a filter, a time as 'before', or both a namespace and a subject. "
            "For all of a namespace or of a subject, forget that by its name."
        )
    plain = None if fields is None else filters.checked(fields)
    test = None if plain is None else filters.compile_for_forget(plain)
    moment = None if before is None else times.parse(before, "'before'")
    ticket = names.checked_reference(reference, [person] if person else [], (*labels, *filters.operands(plain)))
    once = names.optional_name(token, "The idempotency token")
    return Condition(labels, person, plain, test, moment, ticket, once, layouts.known())


class Ahead(NamedTuple):
    """What a search of a snapshot has spared the one under the lock."""

    cleared: mentions.Cleared
    unseen: set[filters.Path]


def search_ahead(storage: Storage, asked: Condition) -> Ahead:
    search = _Search(storage, asked)
    return Ahead(mentions.clear_ahead(storage, lambda: search.look_through(search.scope(None))), search.unseen)


def forget_matching(storage: Storage, asked: Condition, dry_run: bool, ahead: Ahead | None) -> Receipt | Plan:
    """Forget the records that meet a condition, expired and held ones too, or with `dry_run` say what would go."""
    token = forget.tagged_token(storage, asked.token, asked.words)
    if answer := forget.earlier_answer(storage, token, dry_run):
        return answer
    attribution.catch_up(storage)
    search = _Search(storage, asked)
    rows, emptied = search.through(ahead)
    # By row and not by name: an expired record may match while the live one of its name does not.
    selection = select.gather(storage, emptied, rows)
    selection.condition = token_tag(storage.keyring.root_key, [None, *asked.words])
    if earlier := _half_forgotten(storage, selection.condition):
        selection.resumes[earlier.position] = earlier
        selection.found = True
    near = logged_records(row for row in search.near if row.slot not in selection.rows)
    unknown = len(search.unseen) if search.has_compared else 0
    around = circumstances.of_matching(storage, selection, asked.namespace, asked.subject, len(near), unknown)
    intent = Intent(
        Operation.FORGET_MATCHING, asked.reference, token, circumstances=around, gaps=search.gaps(), near_misses=near
    )
    return _carry_out(storage, intent, selection, dry_run)


def _carry_out(storage: Storage, intent: Intent, selection: Selection, dry_run: bool) -> Receipt | Plan:
    if dry_run:
        return select.plan(storage, selection, intent.circumstances, near_misses=intent.near_misses)
    with forget.erasing(storage, intent) as erasure:
        erasure.remove(selection)
    return erasure.receipt


def _half_forgotten(storage: Storage, tag: bytes) -> Entry | None:
    """Return this condition's last forget if its caller never saw it complete, so that asking again is not `absent`."""
    case = storage.journal.case_of_last_forget(tag)
    intent = storage.journal.entry(case.intent) if case and (case.open or case.interrupted) else None
    return intent if intent and intent.matched else None


class _Search:
    """Opens each record in the scope, and notes those that it cannot."""

    def __init__(self, storage: Storage, asked: Condition) -> None:
        self._storage, self._asked = storage, asked
        self._damaged: dict[int, Row] = {}
        self._found: list[Row] = []
        self._conversations: dict[Namespace, list[Row]] = defaultdict(list)
        self.near: list[Row] = []
        self.unseen = set(asked.filter.fields if asked.filter else ())  # The fields that no record has had so far.
        self.has_compared = False
        self._operands = set(likeness.blurred(list(filters.operands(asked.fields))))

    def look_through(self, rows: Iterable[Row]) -> set[int]:
        """Compare these rows with the condition. Returns the slots of those that give no cause for anything."""
        return {row.slot for row, payload in self._opened(rows) if not self._look_at(row, payload)}

    def _look_at(self, row: Row, payload: Payload) -> bool:
        """Decide whether one record goes, is a near miss or simply stays. Returns whether it is of any note."""
        before, wanted, value = self._asked.before, self._asked.filter, msgspec.json.decode(payload.value)
        self.has_compared = True
        if self.unseen:
            self.unseen -= {path for path in self.unseen if filters.has_field(value, path)}
        if before is not None and _written_at(payload) >= before:
            return False
        follows = layouts.follows_an_event(payload.namespace, payload.key, value)
        if wanted is None:
            if follows and before is not None:  # It goes by its lineage when its session does.
                return False
            (self._conversations[payload.namespace] if self._is_part(payload, value) else self._found).append(row)
            return True
        if follows or self._is_part(payload, value):
            if wanted.surely(value) and (follows or layouts.searchable(payload.namespace, payload.key, payload.value)):
                raise InvalidInput(_PART_OF_A_CONVERSATION)
            is_near = self._is_near_in_conversation(payload, value, wanted)
        elif wanted.surely(value):
            self._found.append(row)
            return True
        else:
            is_near = wanted.maybe(value)
        self.near += [row] * is_near
        return is_near

    def _is_near_in_conversation(self, payload: Payload, value: Any, wanted: filters.ForgetFilter) -> bool:
        """Whether a record has a message that meets the filter, or a value that it names, as a graph's state may."""
        message = layouts.message_in(payload.namespace, payload.key, value)
        if message is not None and wanted.maybe(message):
            return True
        layout = layouts.owner(self._asked.layouts, payload.namespace, payload.key, value)
        parts = layout.content(payload.key, value).parts
        said = leaves([part for part in parts if not isinstance(part, layouts.Metadata)])
        return any(type(each) in (str, int) and likeness.blurred(each) in self._operands for each in said)

    def through(self, ahead: Ahead | None) -> tuple[list[Row], list[Target]]:
        """Return the rows that match, and the namespaces of the conversations of which that leaves nothing."""
        if ahead:
            self.unseen, self.has_compared = ahead.unseen, bool(ahead.cleared.slots)
        self.look_through(self.scope(ahead.cleared if ahead else None))
        if self.unseen and self._asked.fields:
            self._spare_those_that_only_lack_a_field(filters.compile_without(self._asked.fields, self.unseen))
        found, conversations = self._found, self._conversations
        ended = [namespace for namespace in conversations if not self._went_on(namespace)]
        found += [row for namespace in ended for row in conversations[namespace]]
        slots = {row.slot for row in found}
        # Without its namespace's tombstone, a step that is under way could still add to it.
        emptied = [each for each in ended if each and mentions.slots_of(self._storage, _area(each)) <= slots]
        return found, [select.namespace_target(each) for each in emptied]

    def _spare_those_that_only_lack_a_field(self, still_matches: filters.Test) -> None:
        """Make near misses of them, since the negation of a misspelt field would take the whole scope."""
        rows, self._found = self._storage.tables.whole(sorted(row.slot for row in self._found)), []
        for row, payload in self._opened(rows):
            (self._found if still_matches(msgspec.json.decode(payload.value)) else self.near).append(row)

    def gaps(self) -> tuple[Gap, ...]:
        """List what could not be compared. The case stays open until those keys are destroyed."""
        # A crash leaves orphans too, but no copy of the data ever committed those.
        orphans = self._storage.tables.orphans() if self._storage.journal.state().restored_at else []
        found = {_DAMAGED: list(self._damaged.values()), _ORPHANS: orphans}
        return tuple(
            Gap(reason, tuple([LoggedKey(row.slot, row.id.hex()) for row in rows]))
            for reason, rows in found.items()
            if rows
        )

    def scope(self, cleared: mentions.Cleared | None) -> Iterator[Row]:
        storage, asked = self._storage, self._asked
        rows = mentions.rows_left(storage, asked.area, cleared)
        if asked.subject is None or not asked.namespace:
            return rows
        within = mentions.slots_of(storage, _area(asked.namespace))
        return (row for row in rows if row.slot in within)

    def _opened(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Payload]]:
        for row, key in read.with_keys(self._storage, rows):
            bare = row._replace(sealed=None)
            try:
                opened = read.open_kept(self._storage, row, key)
            except DamagedRecord:
                self._damaged[row.slot] = bare
            else:
                if opened and not opened.reserved:
                    yield bare, opened.payload

    def _is_part(self, payload: Payload, value: Any) -> bool:
        """Whether others in its namespace may need a record. One whose layout is not installed here is taken to be."""
        layout = layouts.owner(self._asked.layouts, payload.namespace, payload.key, value)
        if layout is layouts.PLAIN:
            return bool(payload.layout) and payload.layout not in layouts.installed()
        return isinstance(layout, layouts.Conversation) or layout.indivisible

    def _went_on(self, namespace: Namespace) -> bool:
        """Whether any part of a conversation, or of one below it, is too new to match. Then all of it stays."""
        before = self._asked.before
        return before is not None and any(
            _written_at(payload) >= before and self._is_part(payload, msgspec.json.decode(payload.value))
            for _, payload in self._opened(mentions.rows_of(self._storage, _area(namespace)))
        )


def _written_at(payload: Payload) -> float:
    """A redaction does not make a record young again."""
    return payload.written_at or payload.updated_at


def _area(namespace: Namespace) -> Area:
    return Area(Kind.NAMESPACE, namespace)
