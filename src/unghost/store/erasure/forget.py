"""The three steps of a forget. A redaction and an expiry take the same ones, through `erasing`.

1. In one transaction: remove the rows, leave tombstones and log the intent. Every reader now misses.
2. Destroy the keys that the intent names, and read their slots back.
3. In a second transaction: judge what was read, log the outcome and sign the receipt.

Steps 2 and 3 need nothing but the logged intent, and can be repeated. So `finish` also completes a forget
that a crash cut short, and judges an open case again. Everything here runs under the home's lock.
In a cluster, ordinary writes go on during steps 2 and 3.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct
from msgspec.structs import asdict

from unghost.errors import InvalidInput, KeyringError, StorageError
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import Cause, Kind
from unghost.ledger.chain import Entry, Event, Gap, LoggedKey, Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.policy import Policy
from unghost.rules.verdict import Circumstances
from unghost.rules.vocabulary import Scope
from unghost.store import groups, replay
from unghost.store.crypto import block_tags, token_tag
from unghost.store.engines.protocol import Overtaken
from unghost.store.erasure import attribution, cases, circumstances, holds, late_writes, left_keys, lineage, select
from unghost.store.erasure.cases import ReadBack
from unghost.store.erasure.select import Selection, Target
from unghost.store.records import Plan
from unghost.store.sql.journal import CaseRow, destructions, logged_groups, logged_records
from unghost.store.storage import KeyAllocation, Storage


class Request(Struct, frozen=True):
    """The checked arguments of a forget by name."""

    target: Target
    reference: str | None
    token: str | None
    block: bool
    part_of: str = ""


class Token(Struct, frozen=True):
    """An idempotency token as keyed hashes, since the caller's own can be anything."""

    tag: bytes | None = None
    request: str = ""  # The token together with what it asked for.


class Intent(Struct, gc=False):
    """What step 1 logs. The fields are those of a ledger `Entry`, which explains them."""

    operation: Operation
    reference: str | None = None
    token: Token = Token()
    block: bool = False
    part_of: str = ""
    circumstances: Circumstances | None = None
    # `Erasure.remove` sets these.
    matched: bool = False
    records: tuple[LoggedKey, ...] = ()
    groups: tuple[LoggedKey, ...] = ()
    rekeyed: tuple[LoggedKey, ...] = ()
    held: tuple[int, ...] = ()
    left: tuple[int, ...] = ()
    resumes: int = 0
    scope: Scope = Scope.ERASURE
    owner: str | None = None
    deadline: float | None = None
    # A redaction sets these.
    remainders: tuple[LoggedKey, ...] = ()
    gaps: tuple[Gap, ...] = ()
    near_misses: tuple[LoggedKey, ...] = ()
    searched: str = ""
    reached: tuple[str, ...] = ()
    took: float = 0.0

    def take_terms(self, policy: Policy, namespaces: Iterable[names.Namespace]) -> None:
        """Copy in the policy's terms, since the ledger keeps no namespace by which to look them up later."""
        self.scope, owner, deadline = policy.terms(namespaces)
        if policy.terms_vary:
            self.owner, self.deadline = owner or "", deadline or 0.0

    def log(self, storage: Storage, event: Event = Event.INTENT) -> Entry:
        """Append this to the ledger, inside a transaction."""
        fields = asdict(self)
        fields["token"], fields["request"] = self.token.tag, self.token.request
        cause = Cause.EXPIRED if self.operation is Operation.EXPIRE else Cause.FORGOTTEN
        return storage.journal.append(event, transaction=os.urandom(16).hex(), cause=int(cause), **fields)[0]


def request(target: Target, reference: object, token: object, block: bool = False) -> Request:
    """Check the arguments that every forget by name takes."""
    checked = names.checked_reference(reference, [target.name], target.parents)
    return Request(target, checked, names.optional_name(token, "The idempotency token"), bool(block))


def forget(storage: Storage, asked: Request, dry_run: bool = False) -> Receipt | Plan:
    """Forget a key, a namespace or a subject, or with `dry_run` say what would go."""
    token = tagged_token(storage, asked.token, [*asked.target, asked.block])
    if answer := earlier_answer(storage, token, dry_run):
        return answer
    if asked.target.kind is not Kind.RECORD:
        attribution.catch_up(storage)
    if dry_run:
        return select.plan(storage, *_look(storage, asked.target))
    with suppress(Overtaken):
        return _forget(storage, asked, token, beside_writers=True)
    return _forget(storage, asked, token, beside_writers=False)


def _forget(storage: Storage, asked: Request, token: Token, *, beside_writers: bool) -> Receipt:
    intent = Intent(asked.target.operation, asked.reference, token, asked.block, asked.part_of)
    with erasing(storage, intent) as erasure:
        selection, intent.circumstances = _look(storage, asked.target)
        if beside_writers and len(selection.rows) > left_keys.FEW and selection.groups and not selection.held:
            erasure.is_open = storage.admit_writers()
        erasure.remove(selection)
    return erasure.receipt


def _look(storage: Storage, target: Target) -> tuple[Selection, Circumstances | None]:
    """Find what a name reaches, and what lies around that."""
    selection = select.gather(storage, [target])
    if target.kind is Kind.RECORD and selection.found:  # The caller named just what goes.
        return selection, None
    return selection, circumstances.of_forget(storage, target, selection)


@contextmanager
def erasing(storage: Storage, intent: Intent) -> Iterator["Erasure"]:
    """Run the three steps. The block calls `remove` once, and may then write what takes the records' place.

    If the block raises, nothing has happened. After it, `receipt` says how far the forget got.
    """
    with storage.transaction() as allocation:  # 1
        erasure = Erasure(storage, allocation, intent)
        yield erasure
        logged = erasure.log()
        if erasure.is_open:
            erasure.require_nothing_new()
        storage.admit_writers(on_commit=True)
    if logged.operation in (Operation.FORGET_NAMESPACE, Operation.FORGET_SUBJECT) or logged.groups:
        storage.cache.clear()
    try:
        erasure.receipt = finish(storage, fresh=logged)[logged.position]  # 2 and 3
    except StorageError as error:
        raise StorageError(f"{error} The forget is recorded, and the next call will finish it.") from None
    if logged.left:
        storage.left.append(logged)
    storage.cache.head = storage.keyring.poll_head()  # Only we moved it, and what that outdated is cleared.


class Erasure:
    """Step 1, while its transaction is open."""

    receipt: Receipt
    _selection: Selection
    is_open = False  # A cluster's writers go on while it removes many rows.

    def __init__(self, storage: Storage, allocation: KeyAllocation, intent: Intent) -> None:
        self._storage, self.allocation, self.intent = storage, allocation, intent

    def remove(self, selection: Selection) -> None:
        """Delete the selected rows, put aside those that a hold keeps, and name all their keys in the intent."""
        storage, intent, self._selection = self._storage, self.intent, selection
        intent.take_terms(storage.policy, select.namespaces_of(storage, selection))
        intent.matched, intent.resumes = selection.found, max(selection.resumes, default=0)
        intent.records, intent.groups = selection.keys()
        intent.rekeyed = logged_records(selection.rekeyed.values())
        rows, group_rows = [*selection.rows.values(), *selection.rekeyed.values()], list(selection.groups.values())
        if selection.features.holds or selection.features.waiting:
            kept = [(row, self._cause(row.slot)) for row in rows if row.slot in selection.held]
            held = holds.put_aside(storage, kept, group_rows, selection.named)
            # A forget that this one resumes has left keys waiting too.
            held |= {n for entry in selection.resumes.values() for n in entry.held if storage.tables.waiting.get(n)}
            rows = [row for row in rows if row.slot not in held]
            group_rows = [group for group in group_rows if group.slot not in held]
            intent.held = tuple(sorted(held))
        elif group_rows and storage.may_admit_writers and not selection.resumes:
            intent.left = left_keys.among(storage, rows, group_rows)
        storage.tables.remove(rows, group_rows)

    def log(self) -> Entry:
        """Log the intent with its tombstones and its block, and drop the lineage that no record needs any more."""
        storage, selection = self._storage, self._selection
        if selection.features.edges:
            gone = [row for slot, row in selection.rows.items() if slot not in selection.held]
            lineage.prune(storage, gone)
            lineage.outlive(storage, gone)
        if selection.searched:
            self.intent.searched = late_writes.area_tag(storage, selection.searched)
            self.intent.took = round(time.monotonic() - storage.asked_at, 3)
        logged = self.intent.log(storage)
        if logged.operation is Operation.EXPIRE:  # Nobody asked for it, so it refuses no late write and no import.
            return logged
        tags = {row.tag for row in selection.rows.values()}
        if selection.condition and logged.matched:
            tags.add(selection.condition)
        # Also when nothing matched, since the write that this overtook may be the name's first.
        for target in selection.targets:
            path = groups.ensure(storage, self.allocation, Kind.NAMESPACE, target.parents)
            tags.add(groups.tag_below(storage, path, target.kind, target.name))
            if logged.block and not storage.tables.groups(block := _block_tag(storage, target)):
                groups.create(storage, self.allocation, Kind.BLOCK, block)  # In the keyring, to outlive a restore.
        storage.tables.add_tombstones((tag, logged.position) for tag in sorted(tags))
        return logged

    def require_nothing_new(self) -> None:
        """Keep the writers out again, and raise `Overtaken` if one has added to a group that goes."""
        self._storage.exclude_writers()
        if self._storage.tables.has_any_in(list(self._selection.groups)):
            raise Overtaken

    def _cause(self, slot: int) -> Cause:
        """Say why a held row's key is to go. An export leaves out what is `REKEYED`, so that needs a successor."""
        if slot in self._selection.rows:
            return Cause.FORGOTTEN
        succeeded = slot in self._selection.succeeded or self._storage.tables.waiting.get(slot)
        return Cause.REKEYED if succeeded else Cause.EXPIRED


# Steps 2 and 3


def finish(storage: Storage, intents: Iterable[Entry] = (), *, fresh: Entry | None = None) -> dict[int, Receipt]:
    """Destroy the keys of these intents and judge each. Returns the new receipts, by their intent's position.

    `fresh` is an intent that the running call has just logged. Cases whose keys are unconfirmed
    always join in, because the keyring's head is about to move past them.
    """
    state = storage.journal.state()
    retries = storage.journal.retries() if state.has_retries else []
    due = {position: storage.journal.entry(position) for position in retries}
    due |= (asked := {intent.position: intent for intent in (*intents, fresh) if intent})
    if not due:
        return {}

    # 2. A redaction keeps its keys until the standbys have its remainders, or a promotion would lose whole records.
    waiting = storage.tables.waiting.all() if any(intent.held for intent in due.values()) else {}
    named = {n: destructions(intent, waiting.keys() & intent.held) for n, intent in due.items()}
    awaited = {n: storage.engine.standbys_lacking(n, wait=n in asked) for n in due if due[n].remainders}
    ready = [key for n, keys in named.items() if not awaited.get(n) for key in keys]
    seen = destroy_and_read_back(storage, ready, named, reached=(state.position, state.hash))

    # 3. While any key lingers, a forget that found no row cannot know that the record is not among them.
    lingering, issued = any(each.live or not each.synced for each in seen.values()), {}
    with storage.transaction():
        for n, intent in due.items():
            earlier = None if intent is fresh else storage.journal.newest_receipt(n)
            findings = cases.findings(storage, intent, seen[n], earlier, awaited.get(n, 0), lingering)
            verdict, receipt = cases.conclude(storage, intent, findings, earlier, bool(state.restore_pending))
            if receipt:
                issued[n] = receipt
            retry = not seen[n].confirmed or (lingering and not intent.matched)
            if intent is not fresh or retry or not verdict.complete:
                storage.journal.put_case(CaseRow(n, not verdict.complete, retry, interrupted=retry))
    return issued


def judge_open_cases(storage: Storage) -> list[Receipt]:
    """Repeat steps 2 and 3 for the store's open cases. A guard's cases are left out, since they need its back end."""
    intents = cases.due_for_judging(storage)
    return list(finish(storage, [intent for intent in intents if intent.event is Event.INTENT]).values())


def findings_now(storage: Storage, intent: Entry) -> cases.Findings:
    """Read an earlier forget's keys back, for a waiver or for the request that it is part of. Nothing is signed."""
    named = {intent.position: destructions(intent, storage.tables.waiting.all().keys() & intent.held)}
    [seen] = destroy_and_read_back(storage, [], named).values()
    return cases.findings(storage, intent, seen, storage.journal.newest_receipt(intent.position), 0, lingering=False)


def destroy_and_read_back(
    storage: Storage,
    ready: list[Destruction],
    named: Mapping[int, list[Destruction]],
    reached: tuple[int, bytes] | None = None,
) -> dict[int, ReadBack]:
    """Overwrite the keys that are `ready` and sync, then read back all that each ledger entry has `named`.

    No receipt calls a key destroyed on any other ground, be it the store's or a guard's. A failure is returned and
    not raised: the rows are gone already, so it makes an open case.
    """
    failure = None
    try:
        storage.keyring.destroy(ready, reached)
    except (OSError, KeyringError) as error:
        failure = error
    return {position: _read_back(storage, keys, failure) for position, keys in named.items()}


def _read_back(storage: Storage, keys: list[Destruction], failure: Exception | None) -> ReadBack:
    """Count what these slots hold now, past every cache, and ask the mirrors."""
    refs = [key.ref for key in keys]
    try:
        slots, behind = storage.keyring.read_back(refs), storage.keyring.unconfirmed(refs)
    except (OSError, KeyringError) as error:
        return ReadBack(len(refs), 0, 0, 0, synced=False, compared=False, failure=failure or error)
    destroyed, held, live, synced = 0, 0, 0, failure is None
    for slot, key in zip(slots, keys, strict=True):
        if slot.is_destroyed(key.ref):
            destroyed += 1
        elif key.cause is Cause.HELD:
            held += 1
            synced &= not slot.is_live(key.ref)  # So that the mark is tried again.
        else:
            live += slot.id == key.ref.id
    return ReadBack(len(refs), destroyed, held, live, synced, behind, failure=failure)


# Idempotency tokens and blocks


def tagged_token(storage: Storage, token: str | None, asked: Sequence[object]) -> Token:
    """Hash a caller's token, alone and together with what it asks for."""
    if token is None:
        return Token()
    root = storage.keyring.root_key
    return Token(token_tag(root, [token]), token_tag(root, [token, *asked]).hex())


def earlier_intent(storage: Storage, token: Token) -> Entry | None:
    """Find the forget that used this token. If it asked for something else, its receipt would mislead: refuse."""
    intent = storage.journal.intent_of(token.tag) if token.tag else None
    if intent and intent.request != token.request:
        raise InvalidInput("This idempotency token was already used for a different forget.")
    return intent


def earlier_answer(storage: Storage, token: Token, dry_run: bool) -> Receipt | Plan | None:
    """Return the newest receipt, or the plan, of the forget that used this token."""
    if intent := earlier_intent(storage, token):
        return select.plan_of(intent) if dry_run else storage.journal.receipt_for(intent.position)
    return None


def unblock(storage: Storage, target: Target) -> bool:
    """Lift the block on exactly this name. Returns whether there was one."""
    blocks = storage.tables.groups(_block_tag(storage, target))
    if blocks:
        with storage.transaction():
            storage.tables.remove((), blocks)
            storage.journal.append(Event.UNBLOCKED, groups=logged_groups(blocks), cause=Cause.DISCARDED)
        replay.advance(storage)
    return bool(blocks)


def _block_tag(storage: Storage, target: Target) -> bytes:
    return block_tags(storage.keyring.root_key, target.kind, (*target.parents, target.name))[-1]
