"""All that one forget reaches: what it names, what was derived from that, and what of it a hold keeps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry, LoggedKey, Operation, count
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.crypto import Row
from unghost.store.erasure import holds, lineage
from unghost.store.read import Opened, is_live
from unghost.store.records import Plan, Step
from unghost.store.sql.journal import logged_groups, logged_records
from unghost.store.sql.tables import Features, GroupRow
from unghost.store.storage import Storage

OPERATIONS = {
    Kind.RECORD: Operation.FORGET_KEY,
    Kind.NAMESPACE: Operation.FORGET_NAMESPACE,
    Kind.SUBJECT: Operation.FORGET_SUBJECT,
}


class Target(NamedTuple):
    """A record or namespace called `name` inside `parents`, or a subject."""

    kind: Kind
    parents: Namespace
    name: str


def key_target(key: object, namespace: object) -> Target:
    return Target(Kind.RECORD, names.namespace(namespace), names.name(key, "The key"))


def namespace_target(namespace: object) -> Target:
    labels = names.namespace(namespace)
    if not labels:
        raise InvalidInput("The namespace must not be empty: no call forgets everything at once.")
    return Target(Kind.NAMESPACE, labels[:-1], labels[-1])


def subject_target(subject: object) -> Target:
    return Target(Kind.SUBJECT, (), names.name(subject, "The subject"))


# Placing, listing and releasing legal holds. A hold is a slot of the keyring, so no restore loses it.


def hold_target(subject: object, namespace: object, key: object) -> Target:
    if (subject is None) == (namespace is None and key is None):
        raise InvalidInput("Name what to hold: a subject, a namespace, or a key with its namespace.")
    if subject is not None:
        return subject_target(subject)
    if key is None and not names.namespace(namespace):
        raise InvalidInput("The namespace must not be empty: no hold covers everything at once.")
    return namespace_target(namespace) if key is None else key_target(key, namespace)


# From the name in a forget to the rows and keys that it means.


class Match(NamedTuple):
    tags: list[bytes]
    rows: list[Row]
    groups: list[GroupRow]
    resumes: list[Entry]
    found: bool  # On any copy, so it can be true with no rows here.


def find_matches(storage: Storage, target: Target, *, held_too: bool) -> Match:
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
    """A namespace that was forgotten under a hold and written again has several keys, and so a name several tags."""
    if held_too and target.parents:
        parents = groups.kept(storage, Kind.NAMESPACE, target.parents)
        return [groups.tag_below(storage, [parent], target.kind, target.name) for parent in parents]
    path = groups.find(storage, Kind.NAMESPACE, target.parents)
    return [groups.tag_below(storage, path, target.kind, target.name)] if len(path) == len(target.parents) else []


def _half_forgotten(storage: Storage, tag: bytes, kind: Kind) -> list[Entry]:
    """This name's last forget, if its caller never saw it complete. Asking again is not `absent`."""
    case = storage.journal.case_of_last_forget(tag)
    if case is None or not (case.open or case.interrupted):
        return []
    intent = storage.journal.entry(case.intent)
    revised = intent.operation in (Operation.REDACT, Operation.FORGET_MENTIONS) and case.open
    wanted = intent.operation is OPERATIONS[kind] or (revised and not _only_held(storage, case.intent))
    return [intent] if intent.matched and wanted else []


def _only_held(storage: Storage, intent: int) -> bool:
    """Then this name's part in it either is done or still has a row."""
    receipt = storage.journal.newest_receipt(intent)
    return receipt is not None and [signal.code for signal in receipt.signals] == ["legal-hold"]


@dataclass(slots=True)
class Removal:
    """The dicts and sets go by slot."""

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

    @property
    def records(self) -> tuple[LoggedKey, ...]:
        keys = [*logged_records(self.rows.values()), *(k for entry in self.resumes.values() for k in entry.records)]
        return tuple({key.id: key for key in keys}.values())

    @property
    def group_keys(self) -> tuple[LoggedKey, ...]:
        keys = [*logged_groups(self.groups.values()), *(k for entry in self.resumes.values() for k in entry.groups)]
        return tuple(dict.fromkeys(keys))


def gather(
    storage: Storage, targets: Sequence[Target], rows: Sequence[Row] = (), rekeyed: Sequence[Row] = ()
) -> Removal:
    """It changes nothing. `rows` go besides the targets' own, and `rekeyed` unless they go anyway."""
    features = storage.tables.features()
    removal = Removal(targets, features, {row.slot: row for row in rows}, {}, found=bool(rows))
    matches = [find_matches(storage, target, held_too=features.waiting) for target in targets]
    for match in matches:
        removal.rows |= {row.slot: row for row in match.rows}
        removal.groups |= {group.slot: group for group in match.groups}
        removal.resumes |= {entry.position: entry for entry in match.resumes}
        removal.found |= match.found
    if features.edges:
        _cascade(storage, removal, [tag for match in matches for tag in match.tags])
    removal.rekeyed = {row.slot: row for row in rekeyed if row.slot not in removal.rows}
    if features.holds or features.waiting:
        _hold_back(storage, removal, zip(targets, matches, strict=True))
    return removal


def _cascade(storage: Storage, removal: Removal, tags: list[bytes]) -> None:
    others = [*tags, *(group.id for group in removal.groups.values())]
    for row, origin in lineage.follow(storage, [row.id for row in removal.rows.values()], others):
        removal.rows.setdefault(row.slot, row)
        removal.follows[row.slot] = origin
        removal.found = True


def _hold_back(storage: Storage, removal: Removal, matches: Iterable[tuple[Target, Match]]) -> None:
    active_holds = holds.ActiveHolds(storage)
    for target, match in matches:
        if match.found and active_holds.matching(tags := holds.tags_of(storage, *target)):
            slots = [*(row.slot for row in match.rows), *(group.slot for group in match.groups)]
            removal.named |= dict.fromkeys(slots, tags)
    slots = [*removal.rows, *removal.rekeyed]
    removal.held = {slot for slot in slots if slot in removal.named or storage.tables.waiting.get(slot)}
    if active_holds:
        undecided = storage.tables.whole([slot for slot in slots if slot not in removal.held])
        removal.held |= {row.slot for row in undecided if active_holds.keeps(row)}


def opened(storage: Storage, slots: Sequence[int]) -> Iterator[Opened]:
    """Those that can be."""
    for row in storage.tables.whole(slots):
        with suppress(DamagedRecord):
            if row.version and (found := read.open_kept(storage, row)):
                yield found


def namespaces_of(storage: Storage, removal: Removal) -> set[Namespace]:
    """As far as the policy needs to know them. A record that does not open counts as the root's."""
    if not storage.policy.terms_vary:
        return set()
    known = [each.payload.namespace for each in opened(storage, list(removal.rows))]
    named = [target for target in removal.targets if target.kind is not Kind.SUBJECT]
    asked = {target.parents + ((target.name,) if target.kind is Kind.NAMESPACE else ()) for target in named}
    return {*known, *asked} | ({()} if len(known) < len(removal.rows) else set())


def terms_of(storage: Storage, namespaces: Iterable[Namespace]) -> dict[str, Any]:
    """An intent's fields. The ledger keeps no namespace by which to look them up later."""
    if not storage.policy.terms_vary:
        return {"scope": storage.policy.terms().scope}
    scope, owner, deadline = storage.policy.terms(namespaces)
    return {"scope": scope, "owner": owner or "", "deadline": deadline or 0.0}


# A dry run: what a forget would do, and why.


def plan(
    storage: Storage, removal: Removal, redacted: Collection[int] = (), near_misses: Sequence[LoggedKey] = ()
) -> Plan:
    now, records = storage.clock(), removal.records
    readable = {
        each.row.slot: (each.payload.key, each.payload.namespace)
        for each in opened(storage, list(removal.rows))
        if is_live(storage, each, now)
    }
    steps = [
        Step(
            Ref(key.id, key.version),
            "redact" if key.slot in redacted else "forget",
            removal.follows[key.slot].hex() if key.slot in removal.follows else None,
            key.slot in removal.held,
            *readable.get(key.slot, (None, None)),
        )
        for key in records
    ]
    return Plan(count(records), _refs(records), tuple(steps), _refs(near_misses))


def repeat_of(intent: Entry) -> Plan:
    """For a token that was used already. Nothing more would go."""
    return Plan(count(intent.records), _refs(intent.records), (), _refs(intent.near_misses))


def _refs(keys: Sequence[LoggedKey]) -> tuple[Ref, ...]:
    return tuple([Ref(key.id, key.version) for key in keys])
