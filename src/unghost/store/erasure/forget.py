"""Step 1 of a forget: remove the rows and log the intent."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unghost.errors import StorageError
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Entry, Event, Operation
from unghost.ledger.receipts import Receipt
from unghost.rules.references import refuse_names_in
from unghost.store import groups, names, recovery
from unghost.store.crypto import block_tags
from unghost.store.erasing import planning, tokens
from unghost.store.erasing.matching import OPERATIONS, Target
from unghost.store.erasing.settling import logged_records, logged_scopes, settle
from unghost.store.erasure import holds, lineage
from unghost.store.erasure.select import Removal, gather, namespaces_of, terms_of
from unghost.store.records import Plan
from unghost.store.storage import Claims, Sides


@dataclass(frozen=True)
class Request:
    target: Target
    reference: str | None
    token: str | None
    block: bool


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


def repeated(sides: Sides, token: tokens.Token, dry_run: bool = False) -> Receipt | Plan | None:
    """The answer, if this token was used before."""
    if intent := tokens.earlier(sides, token):
        return planning.repeat_of(intent) if dry_run else sides.journal.receipt_for(intent.position)
    return None


def forget(sides: Sides, asked: Request, dry_run: bool = False) -> Receipt | Plan:
    target, token = asked.target, tokens.tagged(sides, asked.token, [*asked.target, asked.block])
    if answer := repeated(sides, token, dry_run):
        return answer
    if dry_run:
        return planning.plan(sides, gather(sides, [target]))
    with sides.transaction() as claims:
        removal = gather(sides, [target])
        fields = remove(sides, removal)
        intent = log(
            sides, claims, removal, OPERATIONS[target.kind], asked.reference, token, block=asked.block, **fields
        )
        if asked.block and not sides.tables.scopes(block := _block_tag(sides, target)):
            groups.create(sides, claims, Kind.BLOCK, block)  # In the keyring, so that it outlives a restore.
    return finish(sides, intent)


def remove(sides: Sides, removal: Removal) -> dict[str, Any]:
    """Inside a transaction, in which `log` must follow with the fields that this returns."""
    fields = terms_of(sides, namespaces_of(sides, removal))
    rows, doomed_scopes = [*removal.rows.values(), *removal.rekeyed.values()], list(removal.scopes.values())
    if removal.ties.holds or removal.ties.waiting:
        kept = [(row, _cause(sides, removal, row.slot)) for row in rows if row.slot in removal.held]
        held = holds.put_aside(sides, kept, doomed_scopes, removal.named)
        # A forget that this one resumes has left keys waiting too.
        held |= {slot for entry in removal.resumes.values() for slot in entry.held if sides.tables.waiting.get(slot)}
        rows = [row for row in rows if row.slot not in held]
        doomed_scopes = [scope for scope in doomed_scopes if scope.slot not in held]
        fields["held"] = tuple(sorted(held))
    sides.tables.remove(rows, doomed_scopes)
    return fields


def _cause(sides: Sides, removal: Removal, slot: int) -> Cause:
    """An export leaves out what is `REKEYED`, so that must have a successor. An expired record gets none."""
    if slot in removal.rows:
        return Cause.FORGOTTEN
    return Cause.REKEYED if slot in removal.succeeded or sides.tables.waiting.get(slot) else Cause.EXPIRED


def log(
    sides: Sides,
    claims: Claims,
    removal: Removal,
    operation: Operation,
    reference: str | None,
    token: tokens.Token,
    **fields: Any,
) -> Entry:
    """After the transaction, `finish` must follow."""
    if removal.ties.edges:
        gone = [row for slot, row in removal.rows.items() if slot not in removal.held]
        lineage.prune(sides, gone)
        lineage.outlive(sides, gone)  # Only those from which something held was derived are left.
    intent, _ = sides.journal.append(
        Event.INTENT,
        token=token.tag,
        transaction=os.urandom(16).hex(),
        operation=operation,
        matched=removal.found,
        records=removal.records,
        scopes=removal.scope_keys,
        rekeyed=logged_records(removal.rekeyed.values()),
        reference=reference,
        request=token.request,
        resumes=max(removal.resumes, default=0),
        **fields,
    )
    tags = {row.tag for row in removal.rows.values()}
    # Also when nothing matched, since the write that this overtook may be the name's first.
    for target in removal.targets:
        path = groups.ensure(sides, claims, Kind.NAMESPACE, target.parents)
        tags.add(groups.tag_below(sides, path, target.kind, target.name))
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


def _block_tag(sides: Sides, target: Target) -> bytes:
    return block_tags(sides.keyring.root_key, target.kind, (*target.parents, target.name))[-1]
