"""Step 1 of a forget: find the records, remove their rows and log the intent."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unghost.errors import InvalidInput, StorageError
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Entry, Event, LoggedKey, Operation, count
from unghost.ledger.receipts import Receipt, Ref
from unghost.rules.references import refuse_names_in
from unghost.store import names, recovery, scopes, tokens
from unghost.store.records import Plan
from unghost.store.sealing import Row, block_tags
from unghost.store.settling import logged_records, logged_scopes, settle
from unghost.store.sides import Claims, Sides
from unghost.store.tables import ScopeRow

_OPERATIONS = {
    Kind.RECORD: Operation.FORGET_KEY,
    Kind.NAMESPACE: Operation.FORGET_NAMESPACE,
    Kind.SUBJECT: Operation.FORGET_SUBJECT,
}


class Target(NamedTuple):
    """A record or namespace called `name` inside `parents`, or a subject."""

    kind: Kind
    parents: names.Namespace
    name: str


@dataclass(frozen=True)
class Request:
    target: Target
    reference: str | None
    token: str | None
    block: bool


class _Match(NamedTuple):
    rows: list[Row]
    scopes: list[ScopeRow]
    resumes: list[Entry]
    found: bool  # On any copy, so it can be true with no rows here.

    @property
    def records(self) -> tuple[LoggedKey, ...]:
        keys = [*logged_records(self.rows), *(key for entry in self.resumes for key in entry.records)]
        return tuple({key.id: key for key in keys}.values())

    @property
    def scope_keys(self) -> tuple[LoggedKey, ...]:
        return tuple(dict.fromkeys([*logged_scopes(self.scopes), *(k for entry in self.resumes for k in entry.scopes)]))


def key_target(key: object, namespace: object) -> Target:
    return Target(Kind.RECORD, names.namespace(namespace), names.name(key, "The key"))


def namespace_target(namespace: object) -> Target:
    labels = names.namespace(namespace)
    if not labels:
        raise InvalidInput("The namespace must not be empty: no call forgets everything at once.")
    return Target(Kind.NAMESPACE, labels[:-1], labels[-1])


def subject_target(subject: object) -> Target:
    return Target(Kind.SUBJECT, (), names.name(subject, "The subject"))


def request(target: Target, reference: object, token: object, block: bool = False) -> Request:
    checked = checked_reference(reference, [target.name], target.parents)
    return Request(target, checked, names.optional_name(token, "The idempotency token"), bool(block))


def checked_reference(reference: object, forgotten: Sequence[str], parents: names.Namespace) -> str | None:
    checked = names.optional_name(reference, "The reference")
    if checked:
        # A parent such as "7" or "v2" is in many an innocent ticket number, and names nobody.
        telling = [label for label in parents if not re.fullmatch(r"[a-z]?[0-9]{1,2}", label)]
        refuse_names_in(checked, [*forgotten, *telling])
    return checked


def plan(sides: Sides, asked: Request) -> Plan:
    repeated = tokens.earlier(sides, _token(sides, asked))
    records = repeated.records if repeated else _match_all(sides, [asked.target]).records
    return Plan(count(records), tuple(Ref(key.id, key.version) for key in records))


def forget(sides: Sides, asked: Request) -> Receipt:
    target, token = asked.target, _token(sides, asked)
    if repeated := tokens.earlier(sides, token):
        return sides.journal.receipt_for(repeated.position)
    with sides.transaction() as claims:
        intent = remove(sides, claims, [target], _OPERATIONS[target.kind], asked.reference, token, block=asked.block)
        if asked.block and not sides.tables.scopes(block := _block_tag(sides, target)):
            scopes.create(sides, claims, Kind.BLOCK, block)  # In the keyring, so that it outlives a restore.
    return finish(sides, intent)


def remove(
    sides: Sides,
    claims: Claims,
    targets: Sequence[Target],
    operation: Operation,
    reference: str | None = None,
    token: tokens.Token = tokens.NONE,
    *,
    block: bool = False,
) -> Entry:
    """Inside a transaction, after which `finish` must follow."""
    match = _match_all(sides, targets)
    sides.tables.remove(match.rows, match.scopes)
    intent, _ = sides.journal.append(
        Event.INTENT,
        token=token.tag,
        transaction=os.urandom(16).hex(),
        operation=operation,
        matched=match.found,
        records=match.records,
        scopes=match.scope_keys,
        scope=sides.policy.scope,
        block=block,
        reference=reference,
        request=token.request,
        resumes=max((entry.position for entry in match.resumes), default=0),
    )
    tags = {row.tag for row in match.rows}
    for target in targets:  # Also when nothing matched, since the write that this overtook may be the name's first.
        path = scopes.ensure(sides, claims, Kind.NAMESPACE, target.parents)
        tags.add(scopes.tag_below(sides, path, target.kind, target.name))
    sides.tables.add_tombstones((tag, intent.position) for tag in tags)
    return intent


def finish(sides: Sides, intent: Entry) -> Receipt:
    if intent.operation in (Operation.FORGET_NAMESPACE, Operation.FORGET_SUBJECT) or intent.scopes:
        sides.cache.clear()
    try:
        receipt = settle(sides, fresh=intent)[intent.position]
    except StorageError as error:
        raise StorageError(f"{error} The forget is recorded, and the next call will finish it.") from None
    sides.cache.head = sides.keyring.glance()  # Only we moved it, and what that outdated is cleared.
    return receipt


def unblock(sides: Sides, target: Target) -> bool:
    blocks = sides.tables.scopes(_block_tag(sides, target))
    if blocks:
        with sides.transaction():
            sides.tables.remove((), blocks)
            sides.journal.append(Event.UNBLOCKED, scopes=logged_scopes(blocks), cause=Cause.DISCARDED)
        recovery.advance(sides)
    return bool(blocks)


def _match_all(sides: Sides, targets: Sequence[Target]) -> _Match:
    if len(targets) == 1:
        return _match(sides, targets[0])
    each = [_match(sides, target) for target in targets]
    return _Match(
        list({row.slot: row for match in each for row in match.rows}.values()),
        list({scope.slot: scope for match in each for scope in match.scopes}.values()),
        list({entry.position: entry for match in each for entry in match.resumes}.values()),
        any(match.found for match in each),
    )


def _match(sides: Sides, target: Target) -> _Match:
    path = scopes.find(sides, Kind.NAMESPACE, target.parents)
    if len(path) < len(target.parents):
        return _Match([], [], [], found=False)
    tag = scopes.tag_below(sides, path, target.kind, target.name)
    resumes = _half_forgotten(sides, tag, target.kind)
    if target.kind is Kind.RECORD:
        rows = sides.tables.tagged(tag)
        return _Match(rows, [], resumes, found=bool(rows or resumes))
    own = sides.tables.scopes(tag)
    rows = list({row.slot: row for scope in own for row in sides.tables.members(scope.slot)}.values())
    # Nothing says whose a stray is, so it may be sealed under this key.
    elsewhere = bool(own) and (any(scope.stray for scope in own) or sides.tables.has_strays())
    return _Match(rows, sides.tables.with_descendants(own), resumes, found=bool(rows or resumes or elsewhere))


def _half_forgotten(sides: Sides, tag: bytes, kind: Kind) -> list[Entry]:
    """This name's last forget, if its caller never saw it complete. Asking again is not `absent`."""
    case = sides.journal.case_of_last_forget(tag)
    if case is None or not (case.open or case.interrupted):
        return []
    intent = sides.journal.entry(case.intent)
    same = intent.operation is _OPERATIONS[kind] or (intent.operation is Operation.REDACT and case.open)
    return [intent] if intent.matched and same else []


def _block_tag(sides: Sides, target: Target) -> bytes:
    return block_tags(sides.keyring.root_key, target.kind, (*target.parents, target.name))[-1]


def _token(sides: Sides, asked: Request) -> tokens.Token:
    return tokens.tagged(sides, asked.token, [*asked.target, asked.block])
