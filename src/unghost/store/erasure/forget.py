"""Step 1 of a forget: remove the rows and log the intent."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from unghost.errors import InvalidInput, KeyringError, StorageError
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Entry, Event, LoggedKey, Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.names import checked_reference
from unghost.rules.verdict import judge
from unghost.store import groups, replay
from unghost.store.crypto import block_tags, token_tag
from unghost.store.erasure import cases as attesting
from unghost.store.erasure import holds, lineage, select
from unghost.store.erasure.cases import Seen, issue
from unghost.store.erasure.select import OPERATIONS, Removal, Target, gather, namespaces_of, terms_of
from unghost.store.records import Plan
from unghost.store.sql.journal import CaseRow, destructions, key_ref, logged_groups, logged_records
from unghost.store.storage import KeyAllocation, Storage


@dataclass(frozen=True)
class Request:
    target: Target
    reference: str | None
    token: str | None
    block: bool


def request(target: Target, reference: object, token: object, block: bool = False) -> Request:
    checked = checked_reference(reference, [target.name], target.parents)
    return Request(target, checked, names.optional_name(token, "The idempotency token"), bool(block))


# Idempotency tokens. Only keyed hashes are kept, since a caller's token can be anything.


class Token(NamedTuple):
    tag: bytes | None
    request: str  # The token together with what it asked for.


def repeated(storage: Storage, token: Token, dry_run: bool = False) -> Receipt | Plan | None:
    """The answer, if this token was used before."""
    if intent := earlier_intent(storage, token):
        return select.repeat_of(intent) if dry_run else storage.journal.receipt_for(intent.position)
    return None


def forget(storage: Storage, asked: Request, dry_run: bool = False) -> Receipt | Plan:
    target, token = asked.target, tagged_token(storage, asked.token, [*asked.target, asked.block])
    if answer := repeated(storage, token, dry_run):
        return answer
    if dry_run:
        return select.plan(storage, gather(storage, [target]))
    with storage.transaction() as allocation:
        removal = gather(storage, [target])
        fields = remove(storage, removal)
        intent = log(
            storage, allocation, removal, OPERATIONS[target.kind], asked.reference, token, block=asked.block, **fields
        )
        if asked.block and not storage.tables.groups(block := _block_tag(storage, target)):
            groups.create(storage, allocation, Kind.BLOCK, block)  # In the keyring, so that it outlives a restore.
    return finish(storage, intent)


def remove(storage: Storage, removal: Removal) -> dict[str, Any]:
    """Inside a transaction, in which `log` must follow with the fields that this returns."""
    fields = terms_of(storage, namespaces_of(storage, removal))
    rows, gone_groups = [*removal.rows.values(), *removal.rekeyed.values()], list(removal.groups.values())
    if removal.features.holds or removal.features.waiting:
        kept = [(row, _cause(storage, removal, row.slot)) for row in rows if row.slot in removal.held]
        held = holds.put_aside(storage, kept, gone_groups, removal.named)
        # A forget that this one resumes has left keys waiting too.
        held |= {slot for entry in removal.resumes.values() for slot in entry.held if storage.tables.waiting.get(slot)}
        rows = [row for row in rows if row.slot not in held]
        gone_groups = [group for group in gone_groups if group.slot not in held]
        fields["held"] = tuple(sorted(held))
    storage.tables.remove(rows, gone_groups)
    return fields


def _cause(storage: Storage, removal: Removal, slot: int) -> Cause:
    """An export leaves out what is `REKEYED`, so that must have a successor. An expired record gets none."""
    if slot in removal.rows:
        return Cause.FORGOTTEN
    return Cause.REKEYED if slot in removal.succeeded or storage.tables.waiting.get(slot) else Cause.EXPIRED


def log(
    storage: Storage,
    allocation: KeyAllocation,
    removal: Removal,
    operation: Operation,
    reference: str | None,
    token: Token,
    **fields: Any,
) -> Entry:
    """After the transaction, `finish` must follow."""
    if removal.features.edges:
        gone = [row for slot, row in removal.rows.items() if slot not in removal.held]
        lineage.prune(storage, gone)
        lineage.outlive(storage, gone)  # Only those from which something held was derived are left.
    intent, _ = storage.journal.append(
        Event.INTENT,
        token=token.tag,
        transaction=os.urandom(16).hex(),
        operation=operation,
        matched=removal.found,
        records=removal.records,
        groups=removal.group_keys,
        rekeyed=logged_records(removal.rekeyed.values()),
        reference=reference,
        request=token.request,
        resumes=max(removal.resumes, default=0),
        **fields,
    )
    tags = {row.tag for row in removal.rows.values()}
    # Also when nothing matched, since the write that this overtook may be the name's first.
    for target in removal.targets:
        path = groups.ensure(storage, allocation, Kind.NAMESPACE, target.parents)
        tags.add(groups.tag_below(storage, path, target.kind, target.name))
    storage.tables.add_tombstones((tag, intent.position) for tag in tags)
    return intent


def finish(storage: Storage, intent: Entry) -> Receipt:
    if intent.operation in (Operation.FORGET_NAMESPACE, Operation.FORGET_SUBJECT) or intent.groups:
        storage.cache.clear()
    try:
        receipt = settle(storage, fresh=intent)[intent.position]
    except StorageError as error:
        raise StorageError(f"{error} The forget is recorded, and the next call will finish it.") from None
    storage.cache.head = storage.keyring.poll_head()  # Only we moved it, and what that outdated is cleared.
    return receipt


def unblock(storage: Storage, target: Target) -> bool:
    blocks = storage.tables.groups(_block_tag(storage, target))
    if blocks:
        with storage.transaction():
            storage.tables.remove((), blocks)
            storage.journal.append(Event.UNBLOCKED, groups=logged_groups(blocks), cause=Cause.DISCARDED)
        replay.advance(storage)
    return bool(blocks)


def _block_tag(storage: Storage, target: Target) -> bytes:
    return block_tags(storage.keyring.root_key, target.kind, (*target.parents, target.name))[-1]


# Steps 2 and 3 of a forget: destroy the keys, then sign what was seen.
#
# Both steps can be repeated, so the same code finishes a forget that was interrupted and judges
# an open case again.


def settle(storage: Storage, intents: Iterable[Entry] = (), *, fresh: Entry | None = None) -> dict[int, Receipt]:
    """Returns the receipts that this issued, by the position of their intent.

    `fresh` is an intent that the running call has just logged. Cases whose keys are unconfirmed
    always join in, because the keyring's head is about to move past them.
    """
    state = storage.journal.state()
    retries = storage.journal.retries() if state.has_retries else []
    cases = {position: storage.journal.entry(position) for position in retries}
    cases |= (asked := {intent.position: intent for intent in (*intents, fresh) if intent})
    if not cases:
        return {}
    seen = _destroy(storage, cases, (state.position, state.hash), set(asked))
    # While any key lingers, a forget that found no row cannot know that the record is not among them.
    lingering = any(each.live or not each.synced for each in seen.values())
    issued = {}
    with storage.transaction():
        for position, intent in cases.items():
            earlier = None if intent is fresh else storage.journal.newest_receipt(position)
            gaps = tuple(gap.reason for gap in intent.gaps if _any_left(storage, gap.keys))
            evidence = attesting.evidence(
                storage, seen[position], earlier, matched=intent.matched or lingering, gaps=gaps
            )
            verdict = judge(replace(evidence, restore_pending=bool(state.restore_pending)), intent.scope)
            if earlier is None or earlier.verdict != verdict:
                checked = attesting.checks(storage, intent, seen[position])
                uncovered = attesting.not_covered(storage, intent)
                issued[position] = issue(storage, intent, verdict, earlier, intent.records, checked, uncovered)
            retry = not seen[position].confirmed or (lingering and not intent.matched)
            if intent is not fresh or retry or not verdict.complete:
                storage.journal.put_case(CaseRow(position, not verdict.complete, retry, interrupted=retry))
    return issued


def judge_open_cases(storage: Storage) -> list[Receipt]:
    """Our own. A guard's need their back end."""
    due = storage.journal.open_cases()
    if storage.keyring.traits.snapshots:
        due = [
            each
            for each in due
            if not attesting.waits_only_for_snapshots(storage, storage.journal.newest_receipt(each))
        ]
    intents = map(storage.journal.entry, due)
    return list(settle(storage, [intent for intent in intents if intent.event is Event.INTENT]).values())


def _destroy(storage: Storage, cases: dict[int, Entry], anchor: tuple[int, bytes], asked: set[int]) -> dict[int, Seen]:
    waiting = storage.tables.waiting.all() if any(intent.held for intent in cases.values()) else {}
    doomed = {position: destructions(intent, waiting.keys() & intent.held) for position, intent in cases.items()}
    # Or promoting a standby would lose the whole record, its old key being gone and its remainder not there.
    awaited = {n: storage.engine.standbys_lacking(n, wait=n in asked) for n in cases if cases[n].remainders}
    try:
        storage.keyring.destroy([key for n, keys in doomed.items() if not awaited.get(n) for key in keys], anchor)
        synced = True
    except (OSError, KeyringError):
        synced = False  # The rows are gone already, so this is an open case rather than an error.
    return {n: _read_back(storage, keys, synced, awaited.get(n, 0)) for n, keys in doomed.items()}


def _read_back(storage: Storage, keys: list[Destruction], synced: bool, awaited: int) -> Seen:
    refs = [key.ref for key in keys]
    try:
        slots, behind = storage.keyring.read_back(refs), storage.keyring.unconfirmed(refs)
    except (OSError, KeyringError):
        return Seen(len(refs), 0, 0, 0, synced=False, awaited=awaited, compared=False)
    destroyed = held = live = 0
    for slot, key in zip(slots, keys, strict=True):
        if slot.is_destroyed(key.ref):
            destroyed += 1
        elif key.cause is Cause.HELD:
            held += 1
            synced &= not slot.is_live(key.ref)  # So that the mark is tried again.
        else:
            live += slot.id == key.ref.id
    return Seen(len(refs), destroyed, held, live, synced, behind, awaited)


def _any_left(storage: Storage, keys: Iterable[LoggedKey]) -> bool:
    return not all(storage.keyring.slot(key.slot).is_destroyed(key_ref(key)) for key in keys)


NO_TOKEN = Token(None, "")


def tagged_token(storage: Storage, token: str | None, asked: Sequence[object]) -> Token:
    if token is None:
        return NO_TOKEN
    return Token(
        token_tag(storage.keyring.root_key, [token]), token_tag(storage.keyring.root_key, [token, *asked]).hex()
    )


def earlier_intent(storage: Storage, token: Token) -> Entry | None:
    intent = storage.journal.intent_of(token.tag) if token.tag else None
    if intent and intent.request != token.request:
        # Its receipt would say `erased` about something else.
        raise InvalidInput("This idempotency token was already used for a different forget.")
    return intent
