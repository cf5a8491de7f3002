"""From the name in a forget to the rows and keys that it means."""

from typing import NamedTuple

from unghost.errors import InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry, Operation
from unghost.store import groups, names
from unghost.store.crypto import Row
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Sides

OPERATIONS = {
    Kind.RECORD: Operation.FORGET_KEY,
    Kind.NAMESPACE: Operation.FORGET_NAMESPACE,
    Kind.SUBJECT: Operation.FORGET_SUBJECT,
}


class Target(NamedTuple):
    """A record or namespace called `name` inside `parents`, or a subject."""

    kind: Kind
    parents: names.Namespace
    name: str


class Match(NamedTuple):
    tags: list[bytes]
    rows: list[Row]
    scopes: list[ScopeRow]
    resumes: list[Entry]
    found: bool  # On any copy, so it can be true with no rows here.


def key_target(key: object, namespace: object) -> Target:
    return Target(Kind.RECORD, names.namespace(namespace), names.name(key, "The key"))


def namespace_target(namespace: object) -> Target:
    labels = names.namespace(namespace)
    if not labels:
        raise InvalidInput("The namespace must not be empty: no call forgets everything at once.")
    return Target(Kind.NAMESPACE, labels[:-1], labels[-1])


def subject_target(subject: object) -> Target:
    return Target(Kind.SUBJECT, (), names.name(subject, "The subject"))


def match(sides: Sides, target: Target, *, held_too: bool) -> Match:
    tags = _tags(sides, target, held_too)
    resumes = [intent for tag in tags for intent in _half_forgotten(sides, tag, target.kind)]
    if target.kind is Kind.RECORD:
        rows = [row for tag in tags for row in sides.tables.tagged(tag)]
        return Match(tags, rows, [], resumes, found=bool(rows or resumes))
    own = [scope for tag in tags for scope in sides.tables.scopes(tag)]
    rows = list({row.slot: row for scope in own for row in sides.tables.members(scope.slot)}.values())
    # Nothing says whose a stray is, so it may be sealed under this key.
    elsewhere = bool(own) and (any(scope.stray for scope in own) or sides.tables.has_strays())
    return Match(tags, rows, sides.tables.with_descendants(own), resumes, found=bool(rows or resumes or elsewhere))


def _tags(sides: Sides, target: Target, held_too: bool) -> list[bytes]:
    """A namespace that was forgotten under a hold and written again has several keys, and so a name several tags."""
    if held_too and target.parents:
        parents = groups.kept(sides, Kind.NAMESPACE, target.parents)
        return [groups.tag_below(sides, [parent], target.kind, target.name) for parent in parents]
    path = groups.find(sides, Kind.NAMESPACE, target.parents)
    return [groups.tag_below(sides, path, target.kind, target.name)] if len(path) == len(target.parents) else []


def _half_forgotten(sides: Sides, tag: bytes, kind: Kind) -> list[Entry]:
    """This name's last forget, if its caller never saw it complete. Asking again is not `absent`."""
    case = sides.journal.case_of_last_forget(tag)
    if case is None or not (case.open or case.interrupted):
        return []
    intent = sides.journal.entry(case.intent)
    revised = intent.operation in (Operation.REDACT, Operation.FORGET_MENTIONS) and case.open
    wanted = intent.operation is OPERATIONS[kind] or (revised and not _only_held(sides, case.intent))
    return [intent] if intent.matched and wanted else []


def _only_held(sides: Sides, intent: int) -> bool:
    """Then this name's part in it either is done or still has a row."""
    receipt = sides.journal.newest_receipt(intent)
    return receipt is not None and [signal.code for signal in receipt.signals] == ["legal-hold"]
