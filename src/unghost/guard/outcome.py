"""Recording the evidence, and signing a receipt for each case whose verdict it changes.

1. Save the items. Those that are complete pass their evidence to their cases.
2. Destroy their witnesses and names. The guard's own copy is a ghost too.
3. Read the witnesses' keys back, and only then sign.
"""

from collections.abc import Iterable, Iterator
from functools import cache, partial

from msgspec.structs import replace

from unghost.guard import case_store
from unghost.guard.case_store import CaseFile, Held, Item
from unghost.guard.evidence import Examination
from unghost.ledger.chain import Event, LoggedKey
from unghost.ledger.receipts import Case, Receipt
from unghost.rules.verdict import Evidence, Verdict, combine, judge
from unghost.rules.vocabulary import Scope, Status
from unghost.store import replay, reserved
from unghost.store.erasure.cases import SNAPSHOTS, aged_out_at, case_of, issue, key_server_gaps
from unghost.store.sql.journal import CaseRow, destructions
from unghost.store.storage import KeyAllocation, Storage

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a filesystem keeps of rewritten files",
    "replicas, backups and logs that were neither listed nor declared",
    "keys, namespaces, subjects, field names, and numbers other than long integers",
    "parts of a value that are very short, or that a live record also has",
    "records of a namespace or subject that only a diverged replica has",
    "earlier versions of which the store kept no history",
    "writers that bypass the guard",
    "whatever the caller did with values that it read",
)
_NOT_STOPPED = ("the store's own eviction and compaction, and clients that read, change or delete a held record",)


def record(storage: Storage, examination: Examination, items: list[Item]) -> set[str]:
    """Steps 1 and 2, under the items' locks. Returns the cases that the items belong to."""
    identity = examination.client.identity
    free = [item for item in items if not (item.quarantined or item.held)]
    done = {item.id: item for item in free if judge(item.evidence, item.scope).complete}
    touched = {transaction for item in items for transaction in item.cases}
    cases = [case for transaction in touched if (case := case_store.case_file(storage, transaction))]
    by_id = {item.id: item for item in items}
    limit = storage.clock() - storage.policy.witness_limit
    with storage.transaction() as claims:
        emptied = case_store.put_items(storage, claims, identity, items, done)
        aged = [item for item in items if item.opened_at <= limit and (not item.held or item.held.in_place)]
        case_store.discard(storage, identity, emptied, [*done.values(), *aged])
        for case in cases:
            own = [by_id[member.item] for member in case.pending if member.item in by_id]
            case.checks[identity] = examination.checks(own)
            case.matched = list(dict.fromkeys(case.matched + [item.id for item in own if item.matched]))
            if any(item.id in done for item in own):
                case.discards.append(storage.journal.tip()[0])
            _pass_on(case, done)
        case_store.put_cases(storage, claims, cases)
    replay.advance(storage)
    return touched


def sign(storage: Storage, transactions: Iterable[str]) -> list[tuple[Case, Receipt]]:
    """Step 3."""
    cases = [case for transaction in transactions if (case := case_store.case_file(storage, transaction))]
    if not cases:
        return []
    issued, closed = [], []
    leftovers = cache(partial(_leftovers, storage))
    with storage.transaction() as claims:
        for case in sorted(cases, key=lambda case: case.intent):
            intent, earlier = storage.journal.entry(case.intent), storage.journal.newest_receipt(case.intent)
            items = _pending(storage, case)
            evidence = _evidence(storage, case, items, list(map(leftovers, case.discards)))
            verdict = _verdict(_with_snapshots(storage, claims, case, evidence), intent.scope, items)
            if earlier is None or earlier.verdict != verdict:
                records = [LoggedKey(0, item) for item in case.matched]
                checks = [check for checks in case.checks.values() for check in checks]
                uncovered = NOT_COVERED + key_server_gaps(storage)
                uncovered += _NOT_STOPPED if verdict.status is Status.HELD else ()
                receipt = issue(storage, intent, verdict, earlier, records, checks, uncovered)
                issued.append((case_of(storage, intent, receipt), receipt))
            if verdict.complete and not case.pending:
                storage.journal.put_case(CaseRow(case.intent, open=False, retry=False, interrupted=False))
                closed.append((case_store.CASES, case.transaction))
        reserved.discard(storage, closed)
    replay.advance(storage)
    return issued


def close_finished(storage: Storage) -> None:
    """A restored home can list a case whose file is gone. That is destroyed only when the case is complete."""
    intents = map(storage.journal.entry, storage.journal.open_cases())
    for intent in intents:
        if intent.event is Event.GUARDED and case_store.case_file(storage, intent.transaction) is None:
            with storage.transaction():
                storage.journal.put_case(CaseRow(intent.position, open=False, retry=False, interrupted=False))


def _pass_on(case: CaseFile, done: dict[str, Item]) -> None:
    finished = [done[member.item] for member in case.pending if member.item in done]
    shown = [item.evidence for item in finished if item.matched] + ([case.finished] if case.finished else [])
    case.finished = combine(shown) if shown else None
    case.pending = [member for member in case.pending if member.item not in done]


def _pending(storage: Storage, case: CaseFile) -> list[Item | None]:
    shelves = ((member.item, case_store.items_of(storage, member.client, member.name)) for member in case.pending)
    return [next((item for item in shelf if item.id == wanted), None) for wanted, shelf in shelves]


def _leftovers(storage: Storage, position: int) -> Evidence:
    """Where the keys of the witnesses that this ledger entry discards may still be."""
    if not reserved.survives(storage, position):
        return Evidence()
    refs = [key.ref for key in destructions(storage.journal.entry(position))]
    mirrors = storage.keyring.unconfirmed(refs)
    gone_here = all(slot.is_destroyed(ref) for slot, ref in zip(storage.keyring.read_back(refs), refs, strict=True))
    own = () if mirrors and gone_here else ("the guard's own witness",)
    return Evidence(retained_keys=own, retained_backups=mirrors)


def _evidence(storage: Storage, case: CaseFile, items: list[Item | None], leftovers: list[Evidence]) -> Evidence:
    # An item that cannot be found has shown nothing.
    parts = [item.evidence if item else Evidence() for item in items]
    evidence = combine([case.finished, *parts] if case.finished else parts)
    witnesses = combine(leftovers)
    return replace(
        evidence,
        retained_keys=evidence.retained_keys + witnesses.retained_keys,
        # If nothing matched there was no witness, so no mirror has a value.
        retained_backups=evidence.retained_backups + (witnesses.retained_backups if case.matched else ()),
        restore_pending=bool(storage.journal.state().restore_pending),
    )


def _with_snapshots(storage: Storage, claims: KeyAllocation, case: CaseFile, evidence: Evidence) -> Evidence:
    """A snapshot of the key server and a copy of the data together still give up a witness."""
    kept = storage.keyring.traits.snapshots
    if kept == 0 or not case.matched:
        return evidence
    if case.witnesses_gone_at is None and not (case.pending or evidence.retained_keys):
        case.witnesses_gone_at = storage.clock()
        case_store.put_cases(storage, claims, [case])
    if kept is None:
        return replace(evidence, backups_declared=False)
    if case.witnesses_gone_at is None or storage.clock() >= aged_out_at(storage, case.witnesses_gone_at):
        return evidence
    return replace(evidence, retained_backups=(*evidence.retained_backups, SNAPSHOTS))


def _verdict(evidence: Evidence, scope: Scope, items: list[Item | None]) -> Verdict:
    """Other clients can still read a held record, so it is not hidden under any scope."""
    verdict = judge(evidence, Scope.ERASURE if evidence.held else scope)
    notes = "".join(sorted({f" {note}" for item in items if item and item.held for note in _notes(item.held)}))
    signals = [replace(s, reason=s.reason + notes) if s.code == "legal-hold" else s for s in verdict.signals]
    return replace(verdict, signals=tuple(signals))


def _notes(held: Held) -> Iterator[str]:
    if held.doubt and not held.holds:
        yield f"It is kept because a hold on a subject may cover it, and {held.doubt}."
    elif not held.holds:
        yield "The hold is released, but the store did not answer, so sweep again."
    if not held.in_place:
        yield "It has been deleted or changed in the store, so only its remains are kept, by not purging."
    elif not held.expiry_stopped:
        yield "If it has a TTL, the guard could not stop that."
