"""The end of a guarded forget: recording the evidence, and having the store judge and sign it.

1. Save the items. Those that are complete pass their evidence to their cases.
2. Destroy their witnesses and names. The guard's own copy is a ghost too.
3. Read the witnesses' keys back, and only then sign.
"""

from collections.abc import Iterable, Iterator
from functools import cache, partial

from msgspec.structs import replace

from unghost.guard import case_store
from unghost.guard.case_store import CaseFile, Held, Item
from unghost.guard.client import NOTHING
from unghost.guard.evidence import Examination
from unghost.ledger.chain import LoggedKey
from unghost.ledger.receipts import Case, Check
from unghost.rules.verdict import Circumstances, Evidence, combine, judge
from unghost.rules.vocabulary import Scope
from unghost.store.guard_port import Findings, HomeState

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a filesystem keeps of rewritten files",
    "replicas, backups and logs that were neither listed nor declared",
    "field names, and numbers other than long integers, where they are kept apart from their record",
    "parts of a value that are very short or that a live record also has, where they are kept apart from their record",
    "earlier versions and deleted records, where they are kept apart from their name",
    "copies in an encoding that the scan does not know, such as hexadecimal or a hash",
    "mentions of a name in records that stay",
    "tables, collections and files that the back end does not name, such as a checkpointer's threads",
    "other records that say the same in other words",
    "copies that an import made in this memory",
    "writers that bypass the guard",
    "whatever the caller did with values that it read",
)
_NOT_STOPPED = ("the store's own eviction and compaction, and clients that read, change or delete a held record",)


def waiting(items: list[Item]) -> set[str]:
    """Return the ids of the items for a namespace or subject that still has a record to forget.

    While one is held or on its way, its name is rightly in the files, and would hide those of deleted records.
    """
    busy = {
        target for item in items if item.name != NOTHING and (item.quarantined or item.held) for target in item.asked
    }
    return {item.id for item in items if item.name == NOTHING and busy.intersection(item.asked[:1])}


def counted(items: list[Item]) -> list[Item]:
    """Return the items that count as records. A namespace's or subject's does only if none of its records matched."""
    matched = [item for item in items if item.matched]
    return [item for item in matched if item.name != NOTHING] or matched


def record(home: HomeState, examination: Examination, items: list[Item], waiting: set[str]) -> set[str]:
    """Take steps 1 and 2, under the items' locks. Returns the cases that the items belong to."""
    identity = examination.client.identity
    free = [item for item in items if not (item.quarantined or item.held or item.id in waiting)]
    done = {item.id: item for item in free if judge(item.evidence, item.scope).complete}
    touched = {transaction for item in items for transaction in item.cases}
    cases = [case for transaction in touched if (case := case_store.case_file(home, transaction))]
    by_id = {item.id: item for item in items}
    limit = home.clock() - home.policy.witness_limit
    with home.transaction():
        emptied = case_store.put_items(home, identity, items, done)
        aged = [item for item in items if item.opened_at <= limit and (not item.held or item.held.in_place)]
        case_store.discard(home, identity, emptied, [*done.values(), *aged])
        for case in cases:
            own = [by_id[member.item] for member in case.pending if member.item in by_id]
            case.checks[identity] = examination.checks(own)
            _count(case, identity, own)
            for item in (item for item in own if item.id in done and item.unsearched):
                case.unsearched[identity] = item.unsearched
                case.stores.setdefault(identity, examination.client.name)
            if any(item.id in done for item in own):
                case.discards.append(home.last_position())
            _pass_on(case, done)
        case_store.put_cases(home, cases)
    return touched


def _count(case: CaseFile, identity: str, items: list[Item]) -> None:
    records = [item for item in counted(items) if item.name != NOTHING or identity not in case.found_in]
    case.matched = list(dict.fromkeys(case.matched + [item.id for item in records]))
    if records and identity not in case.found_in:
        case.found_in.append(identity)


def sign(home: HomeState, transactions: Iterable[str]) -> list[Case]:
    """Take step 3, and close the cases that are complete. Returns those that got a new receipt."""
    cases = [case for transaction in transactions if (case := case_store.case_file(home, transaction))]
    if not cases:
        return []
    changed, closed, confirm_discard = [], [], cache(home.confirm_discard)
    with home.transaction():
        for case in sorted(cases, key=lambda case: case.intent):
            intent, witnesses = home.intent(case.intent), combine(list(map(confirm_discard, case.discards)))
            verdict, signed = home.conclude(intent, _findings(home, case, intent.scope, witnesses))
            changed += [signed] if signed else []
            if verdict.complete and not case.pending:
                home.close_case(case.intent)
                closed.append((case_store.CASES, case.transaction))
        home.discard(closed)
    return changed


def close_finished(home: HomeState) -> None:
    """Close the cases that a restored home lists without their file, which only a complete case loses."""
    for intent in home.open_intents():
        if case_store.case_file(home, intent.transaction) is None:
            with home.transaction():
                home.close_case(intent.position)


def _pass_on(case: CaseFile, done: dict[str, Item]) -> None:
    """Fold the evidence of the finished items into their case, and take them off it."""
    finished = [done[member.item] for member in case.pending if member.item in done]
    shown = [item.evidence for item in finished if item.matched] + ([case.finished] if case.finished else [])
    case.finished = combine(shown) if shown else None
    case.pending = [member for member in case.pending if member.item not in done]


def _findings(home: HomeState, case: CaseFile, scope: Scope, witnesses: Evidence) -> Findings:
    """Join the evidence on a case's items with that on the keys of its discarded `witnesses`."""
    shelves = ((member.item, case_store.items_of(home, member.client, member.name)) for member in case.pending)
    items = [next((item for item in shelf if item.id == wanted), None) for wanted, shelf in shelves]
    parts = [item.evidence if item else Evidence() for item in items]  # One that cannot be found has shown nothing.
    evidence = combine([case.finished, *parts] if case.finished else parts)
    evidence = replace(evidence, retained_keys=evidence.retained_keys + witnesses.retained_keys)
    if case.matched:  # Otherwise there was no witness, so no mirror or snapshot has a value.
        evidence = replace(evidence, retained_backups=evidence.retained_backups + witnesses.retained_backups)
        if home.has_snapshots() and case.witnesses_gone_at is None and not (case.pending or evidence.retained_keys):
            case.witnesses_gone_at = home.clock()
            case_store.put_cases(home, [case])
        # A snapshot of the key server and a copy of the data together still give up a witness.
        evidence = home.with_snapshots(evidence, case.witnesses_gone_at)
    return Findings(
        evidence,
        Scope.ERASURE if evidence.held else scope,  # Other clients can still read a held record, so it is not hidden.
        [LoggedKey(0, item) for item in case.matched],
        partial(_checks, case),
        NOT_COVERED,
        _NOT_STOPPED if evidence.held else (),
        "".join(sorted({f" {note}" for item in items if item and item.held for note in _notes(item.held)})),
        _circumstances(case),
    )


def _circumstances(case: CaseFile) -> Circumstances:
    # A case from before there were cautions has no `request`, and does not know all its stores.
    empty = [
        label for each, label in case.stores.items() if case.request and case.found_in and each not in case.found_in
    ]
    unsearched = [case.stores[identity] for identity in case.unsearched]
    return replace(case.circumstances, empty_stores=tuple(empty), unsearched_stores=tuple(unsearched))


def _checks(case: CaseFile) -> list[Check]:
    missed = [
        Check(case.stores[each], "search by name", f"not possible: {why}") for each, why in case.unsearched.items()
    ]
    return [*(check for checks in case.checks.values() for check in checks), *missed]


def _notes(held: Held) -> Iterator[str]:
    """Yield what a receipt should add about a held item."""
    if held.doubt and not held.holds:
        yield f"It is kept because a hold on a subject may cover it, and {held.doubt}."
    elif not held.holds:
        yield "The hold is released, but the store did not answer, so sweep again."
    if not held.in_place:
        yield "It has been deleted or changed in the store, so only its remains are kept, by not purging."
    elif not held.expiry_stopped:
        yield "If it has a TTL, the guard could not stop that."
