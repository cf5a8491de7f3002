"""What a forget reaches: the rows that it names, what was derived from them, and which of those a hold keeps.

Nothing here changes anything. `gather` is the way in.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry, LoggedKey, Operation, count
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.rules.names import Namespace
from unghost.rules.verdict import ORDINARY, Circumstances, cautions_in
from unghost.store import groups, read
from unghost.store.crypto import Row
from unghost.store.erasure import holds, lineage
from unghost.store.read import Opened, is_live
from unghost.store.records import Plan, Step
from unghost.store.sql.journal import logged_groups, logged_records, refs_of
from unghost.store.sql.tables import Features, GroupRow
from unghost.store.storage import Storage

_OPERATIONS = {
    Kind.RECORD: Operation.FORGET_KEY,
    Kind.NAMESPACE: Operation.FORGET_NAMESPACE,
    Kind.SUBJECT: Operation.FORGET_SUBJECT,
}


class Target(NamedTuple):
    """A record or namespace called `name` inside `parents`, or a subject."""

    kind: Kind
    parents: Namespace
    name: str

    @property
    def operation(self) -> Operation:
        return _OPERATIONS[self.kind]


class Area(NamedTuple):
    """A subject's records, those at or below a namespace, or one record. No labels mean everywhere."""

    kind: Kind
    labels: tuple[str, ...]
    exact: bool = False  # Not the namespaces below.


EVERYWHERE = Area(Kind.NAMESPACE, ())


def key_target(key: object, namespace: object) -> Target:
    return Target(Kind.RECORD, names.namespace(namespace), names.name(key, "The key"))


def namespace_target(namespace: object) -> Target:
    labels = names.forgettable(namespace)
    return Target(Kind.NAMESPACE, labels[:-1], labels[-1])


def subject_target(subject: object) -> Target:
    return Target(Kind.SUBJECT, (), names.name(subject, "The subject"))


def hold_target(subject: object, namespace: object, key: object) -> Target:
    if (subject is None) == (namespace is None and key is None):
        raise InvalidInput("Name what to hold: a subject, a namespace, or a key with its namespace.")
    if subject is not None:
        return subject_target(subject)
    if key is None and not names.namespace(namespace):
        raise InvalidInput("The namespace must not be empty: no hold covers everything at once.")
    return namespace_target(namespace) if key is None else key_target(key, namespace)


class Match(Struct, frozen=True):
    """What one target's name leads to."""

    tags: list[bytes]
    rows: list[Row]
    groups: list[GroupRow]
    resumes: list[Entry]
    found: bool  # On any copy, so it can be true with no rows here.


@dataclass(slots=True)
class Selection:
    """All that one forget reaches. The dicts and sets go by slot."""

    targets: Sequence[Target]
    features: Features
    rows: dict[int, Row]
    rekeyed: dict[int, Row]
    found: bool
    groups: dict[int, GroupRow] = field(default_factory=dict)
    resumes: dict[int, Entry] = field(default_factory=dict)  # By position.
    follows: dict[int, bytes] = field(default_factory=dict)  # The origin of each row that was derived.
    held: set[int] = field(default_factory=set)
    succeeded: set[int] = field(default_factory=set)  # Rows in whose place a new record is written.
    named: dict[int, list[bytes]] = field(default_factory=dict)  # Hold tags, where the target itself is under a hold.
    searched: Area | None = None  # By a forget of mentions.
    condition: bytes | None = None  # A keyed hash of the one that was asked for. It gets a tombstone, as a name does.

    def keys(self) -> tuple[tuple[LoggedKey, ...], tuple[LoggedKey, ...]]:
        """Return the keys of the records and of the groups, with those of the forgets that this one resumes."""
        records, group_keys = logged_records(self.rows.values()), logged_groups(self.groups.values())
        for entry in self.resumes.values():
            records = tuple({key.id: key for key in records + entry.records}.values())
            group_keys = tuple(dict.fromkeys(group_keys + entry.groups))
        return records, group_keys


def gather(
    storage: Storage, targets: Sequence[Target], rows: Sequence[Row] = (), rekeyed: Sequence[Row] = ()
) -> Selection:
    """Select the targets' rows and groups, all that was derived from them, and note which a hold keeps.

    `rows` go besides the targets' own, and `rekeyed` get new keys unless they go anyway.
    """
    features = storage.tables.features()
    selection = Selection(targets, features, {row.slot: row for row in rows}, {}, found=bool(rows))
    matches = [find_matches(storage, target, held_too=features.waiting) for target in targets]
    for match in matches:
        selection.rows |= {row.slot: row for row in match.rows}
        selection.groups |= {group.slot: group for group in match.groups}
        selection.resumes |= {entry.position: entry for entry in match.resumes}
        selection.found |= match.found
    if features.edges:
        _cascade(storage, selection, [tag for match in matches for tag in match.tags])
    selection.rekeyed = {row.slot: row for row in rekeyed if row.slot not in selection.rows}
    if features.holds or features.waiting:
        _hold_back(storage, selection, zip(targets, matches, strict=True))
    return selection


def only(storage: Storage, rows: Sequence[Row]) -> Selection:
    """Select just these rows, which no hold covers. That is an expiry: what was derived from them stays."""
    return Selection((), storage.tables.features(), {row.slot: row for row in rows}, {}, found=True)


def find_matches(storage: Storage, target: Target, *, held_too: bool) -> Match:
    """Find the rows and groups of one name. With `held_too`, also below namespaces that wait for a release."""
    tags = _tags(storage, target, held_too)
    resumes = [intent for tag in tags for intent in _half_forgotten(storage, tag, target.kind)]
    if target.kind is Kind.RECORD:
        rows = [row for tag in tags for row in storage.tables.tagged(tag)]
        return Match(tags, rows, [], resumes, found=bool(rows or resumes))
    own = [group for tag in tags for group in storage.tables.groups(tag)]
    rows = list({row.slot: row for group in own for row in storage.tables.members(group.slot)}.values())
    # Nothing says whose an orphan is, so it may be sealed under this key.
    elsewhere = bool(own) and (any(group.orphan for group in own) or storage.tables.has_orphans())
    return Match(tags, rows, storage.tables.with_descendants(own), resumes, found=bool(rows or resumes or elsewhere))


def _tags(storage: Storage, target: Target, held_too: bool) -> list[bytes]:
    """Return a name's tags. It has several if its namespace was forgotten under a hold and then written again."""
    if held_too and target.parents:
        parents = groups.kept(storage, Kind.NAMESPACE, target.parents)
        return [groups.tag_below(storage, [parent], target.kind, target.name) for parent in parents]
    path = groups.find(storage, Kind.NAMESPACE, target.parents)
    return [groups.tag_below(storage, path, target.kind, target.name)] if len(path) == len(target.parents) else []


def _half_forgotten(storage: Storage, tag: bytes, kind: Kind) -> list[Entry]:
    """Return this name's last forget if its caller never saw it complete, so that asking again is not `absent`."""
    case = storage.journal.case_of_last_forget(tag)
    if case is None or not (case.open or case.interrupted):
        return []
    intent = storage.journal.entry(case.intent)
    revised = intent.operation in (Operation.REDACT, Operation.FORGET_MENTIONS, Operation.FORGET_ABOUT) and case.open
    in_its_place = intent.operation is Operation.HELD_OVER and case.open and not intent.held
    wanted = intent.operation is _OPERATIONS[kind] or in_its_place or (revised and not _only_held(storage, case.intent))
    return [intent] if intent.matched and wanted else []


def _only_held(storage: Storage, intent: int) -> bool:
    """Whether a hold alone keeps that case open. Then this name's part in it is done, or still has a row."""
    receipt = storage.journal.newest_receipt(intent)
    return receipt is not None and [signal.code for signal in receipt.signals] == ["legal-hold"]


def _cascade(storage: Storage, selection: Selection, tags: list[bytes]) -> None:
    """Add every record that was derived from the selected ones."""
    others = [*tags, *(group.id for group in selection.groups.values())]
    for row, origin in lineage.follow(storage, [row.id for row in selection.rows.values()], others):
        selection.rows.setdefault(row.slot, row)
        selection.follows[row.slot] = origin
        selection.found = True


def _hold_back(storage: Storage, selection: Selection, matches: Iterable[tuple[Target, Match]]) -> None:
    """Note which of the selected rows a legal hold keeps."""
    active_holds = holds.ActiveHolds(storage)
    for target, match in matches:
        if match.found and active_holds.matching(tags := holds.tags_of(storage, *target)):
            slots = [*(row.slot for row in match.rows), *(group.slot for group in match.groups)]
            selection.named |= dict.fromkeys(slots, tags)
    slots = [*selection.rows, *selection.rekeyed]
    selection.held = {slot for slot in slots if slot in selection.named or storage.tables.waiting.get(slot)}
    if active_holds:
        undecided = storage.tables.whole([slot for slot in slots if slot not in selection.held])
        selection.held |= {row.slot for row in undecided if active_holds.keeps(row)}


def opened(storage: Storage, slots: Sequence[int]) -> Iterator[Opened]:
    """Decrypt these rows, held ones too, skipping any that is damaged."""
    for row in storage.tables.whole(slots):
        with suppress(DamagedRecord):
            if not row.is_orphan and (found := read.open_kept(storage, row)):
                yield found


def namespaces_of(storage: Storage, selection: Selection) -> set[Namespace]:
    """Return the namespaces whose terms apply, if the policy's vary.

    A record that does not open counts as the root's.
    """
    if not storage.policy.terms_vary:
        return set()
    known = [each.payload.namespace for each in opened(storage, list(selection.rows))]
    named = [target for target in selection.targets if target.kind is not Kind.SUBJECT]
    asked = {target.parents + ((target.name,) if target.kind is Kind.NAMESPACE else ()) for target in named}
    return {*known, *asked} | ({()} if len(known) < len(selection.rows) else set())


# Dry runs


def plan(
    storage: Storage,
    selection: Selection,
    circumstances: Circumstances | None,
    redacted: Collection[int] = (),
    near_misses: Sequence[LoggedKey] = (),
) -> Plan:
    """Describe a selection for a dry run."""
    now, (records, _) = storage.clock(), selection.keys()
    readable = {
        each.row.slot: (each.payload.key, each.payload.namespace)
        for each in opened(storage, list(selection.rows))
        if is_live(storage, each, now)
    }
    steps = [
        Step(
            Ref(key.id, key.version),
            "redact" if key.slot in redacted else "forget",
            selection.follows[key.slot].hex() if key.slot in selection.follows else None,
            key.slot in selection.held,
            *readable.get(key.slot, (None, None)),
        )
        for key in records
    ]
    return Plan(
        count(records), refs_of(records), tuple(steps), refs_of(near_misses), cautions_in(circumstances or ORDINARY)
    )


def plan_of(intent: Entry) -> Plan:
    """Describe a forget that was already made, for a dry run with its token. Nothing more would go."""
    return Plan(
        count(intent.records),
        refs_of(intent.records),
        (),
        refs_of(intent.near_misses),
        cautions_in(intent.circumstances or ORDINARY),
    )
