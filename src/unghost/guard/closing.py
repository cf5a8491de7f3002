"""Recording the evidence, and signing a receipt for each case whose verdict it changes.

1. Save the items. Those that are complete pass their evidence to their cases.
2. Destroy their witnesses and names. The guard's own copy is a ghost too.
3. Read the witnesses' keys back, and only then sign.
"""

from collections.abc import Iterable
from functools import cache, partial

from msgspec.structs import replace

from unghost.guard import casebook
from unghost.guard.examining import Examination
from unghost.guard.state import CaseFile, Item
from unghost.ledger.chain import Event, LoggedKey
from unghost.ledger.receipts import Case, Receipt
from unghost.rules.verdict import Evidence, combine, judge
from unghost.store import issuing, recovery, reserved
from unghost.store.journal import CaseRow
from unghost.store.sides import Sides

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


def record(sides: Sides, examination: Examination, items: list[Item]) -> set[str]:
    """Steps 1 and 2, under the items' locks. Returns the cases that the items belong to."""
    identity = examination.site.identity
    done = {item.id: item for item in items if not item.quarantined and judge(item.evidence, item.scope).complete}
    touched = {transaction for item in items for transaction in item.cases}
    cases = [case for transaction in touched if (case := casebook.case_file(sides, transaction))]
    by_id = {item.id: item for item in items}
    limit = sides.clock() - sides.policy.witness_limit
    with sides.transaction() as claims:
        emptied = casebook.put_items(sides, claims, identity, items, done)
        casebook.discard(sides, identity, emptied, [i for i in items if i.id in done or i.opened_at <= limit])
        for case in cases:
            own = [by_id[member.item] for member in case.pending if member.item in by_id]
            case.checks[identity] = examination.checks(own)
            case.matched = list(dict.fromkeys(case.matched + [item.id for item in own if item.matched]))
            if any(item.id in done for item in own):
                case.discards.append(sides.journal.tip()[0])
            _pass_on(case, done)
        reserved.put(sides, claims, {(casebook.CASES, case.transaction): casebook.encode(case) for case in cases})
    recovery.advance(sides)
    return touched


def sign(sides: Sides, transactions: Iterable[str]) -> list[tuple[Case, Receipt]]:
    """Step 3."""
    cases = [case for transaction in transactions if (case := casebook.case_file(sides, transaction))]
    if not cases:
        return []
    issued, closed = [], []
    survives = cache(partial(reserved.survives, sides))
    with sides.transaction():
        for case in sorted(cases, key=lambda case: case.intent):
            intent, earlier = sides.journal.entry(case.intent), sides.journal.newest_receipt(case.intent)
            verdict = judge(_evidence(sides, case, any(map(survives, case.discards))), intent.scope)
            if earlier is None or earlier.verdict != verdict:
                records = [LoggedKey(0, item) for item in case.matched]
                checks = [check for checks in case.checks.values() for check in checks]
                receipt = issuing.issue(sides, intent, verdict, earlier, records, checks, NOT_COVERED)
                issued.append((issuing.case_of(sides, intent, receipt), receipt))
            if verdict.complete and not case.pending:
                sides.journal.put_case(CaseRow(case.intent, open=False, retry=False, interrupted=False))
                closed.append((casebook.CASES, case.transaction))
        reserved.discard(sides, closed)
    recovery.advance(sides)
    return issued


def close_finished(sides: Sides) -> None:
    """A restored home can list a case whose file is gone. That is destroyed only when the case is complete."""
    intents = map(sides.journal.entry, sides.journal.open_cases())
    for intent in intents:
        if intent.event is Event.GUARDED and casebook.case_file(sides, intent.transaction) is None:
            with sides.transaction():
                sides.journal.put_case(CaseRow(intent.position, open=False, retry=False, interrupted=False))


def _pass_on(case: CaseFile, done: dict[str, Item]) -> None:
    finished = [done[member.item] for member in case.pending if member.item in done]
    shown = [item.evidence for item in finished if item.matched] + ([case.finished] if case.finished else [])
    case.finished = combine(shown) if shown else None
    case.pending = [member for member in case.pending if member.item not in done]


def _evidence(sides: Sides, case: CaseFile, witness_survives: bool) -> Evidence:
    parts = [case.finished] if case.finished else []
    for member in case.pending:
        items = casebook.items_of(sides, member.site, member.name)
        # An item that cannot be found has shown nothing.
        parts.append(next((item.evidence for item in items if item.id == member.item), Evidence()))
    evidence = combine(parts)
    own = ("the guard's own witness",) if witness_survives else ()
    pending = bool(sides.journal.standing().restore_pending)
    return replace(evidence, retained_keys=evidence.retained_keys + own, restore_pending=pending)
