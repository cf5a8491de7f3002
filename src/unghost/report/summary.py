"""A report, put together from the evidence. A forget counts once, and so does a record."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from math import ceil
from statistics import median

from msgspec.structs import replace

from unghost import Hold
from unghost.ledger import chain
from unghost.ledger.chain import Event, Operation
from unghost.ledger.receipts import Statement
from unghost.report import coverage, verification
from unghost.report.model import (
    WORST_FIRST,
    Band,
    Forget,
    HoldInForce,
    Ledger,
    Outcome,
    Report,
    Result,
    Shadows,
    Ticket,
    Timing,
    Total,
)
from unghost.report.verification import Audit, Trail
from unghost.rules.verdict import Evidence, judge
from unghost.rules.vocabulary import Status
from unghost.store.report_data import Snapshot, State, Terms
from unghost.wording import counted, moment

_NO_CLOSING_RECEIPT = "It is not an open case, but this ledger has no receipt that completes it."
_FAILED_PART = "The evidence on the home's own share of it failed."
_NO_REQUEST = "It is the home's share of a request across stores, and this ledger lacks that request."
_DAY = 86400
_BANDS = {
    "Under 1 s": 1,
    "1 s to 1 min": 60,
    "1 min to 1 h": 3600,
    "1 h to 1 day": _DAY,
    "1 to 7 days": 7 * _DAY,
    "7 to 30 days": 30 * _DAY,
    "30+ days": None,
}

_RECEIPTS_OF = {Event.INTENT: "Receipts for this store", Event.GUARDED: "Receipts for guarded stores"}
_OWN_LIMITS = [
    "whether any law or contract was complied with: this is technical evidence, not a legal finding",
    "requests that never reached this home, and the time that passed before one did",
    "changes since a receipt was signed: no key or guarded store was read again for this report",
    "expired records in guarded stores, unless a case names them",
    "its own integrity, unless it comes from an evidence file that verifies",
]


def build(taken: Snapshot) -> Report:
    audit, state = verification.audit(taken), taken.state
    forgets, ledger = _forgets(audit, state), verification.ledger(audit, taken)
    requests = [each for each in forgets if each.operation != Operation.EXPIRE]
    expiries = [each for each in forgets if each.operation == Operation.EXPIRE]
    shadows = _shadows(state)
    signed_limits = {_RECEIPTS_OF[event]: list(limits) for event, limits in audit.not_covered.items()}
    return Report(
        home=taken.home,
        made_at=moment(state.now),
        owner=state.owner,
        attention=list(_attention(requests, expiries, ledger, shadows)),
        request_totals=_totals(requests),
        expiry_totals=_totals(expiries),
        time_to_erasure=_timing(requests),
        holds=None if state.holds is None else list(map(_hold, state.holds)),
        shadows=shadows,
        ledger=ledger,
        not_covered={"This report": _OWN_LIMITS, **signed_limits},
        requests=requests,
        expiries=expiries,
        tickets=_tickets(requests),
    )


def _forgets(audit: Audit, state: State) -> list[Forget]:
    """List the forgets in the ledger's order."""
    return sorted(_newest_first(audit, state), key=lambda forget: forget.position)


def _newest_first(audit: Audit, state: State) -> Iterator[Forget]:
    """Yield the forgets, newest first, each with how many of its records a newer one counts.

    A forget that resumes another names its records again, and a guard's cases can share theirs.
    """
    seen: set[str] = set()
    parts: dict[str, list[Forget]] = defaultdict(list)
    for trail in (trail for trail in audit.trails.values() if trail.part_of):
        if (whole := audit.trails.get(trail.part_of)) and not whole.part_of:
            parts[trail.part_of].append(_judged(trail, state))
        else:
            yield replace(_asked(trail), problem=_NO_REQUEST)
    for transaction, trail in sorted(audit.trails.items(), key=lambda item: -item[1].newest):
        if trail.part_of:
            continue
        forget = _with_parts(_judged(trail, state), trail, parts.get(transaction, []))
        if trail.statement and forget.outcome is not Outcome.FAILED:
            ids = _record_ids(trail.statement)
            forget = replace(forget, repeated=min(len(ids & seen), forget.records))
            seen |= ids
        yield forget


def _record_ids(statement: Statement) -> set[str]:
    """Return the ids of the records that `chain.count` counts."""
    return {ref.id for ref in statement.records if ref.version} or {ref.id for ref in statement.records}


def _judged(trail: Trail, state: State) -> Forget:
    asked, signed, case = _asked(trail), trail.statement, state.cases.get(trail.position)
    if trail.problem or not (case or (signed and signed.status.complete)):
        return replace(asked, problem=trail.problem or _NO_CLOSING_RECEIPT)
    assert trail.intent  # Its lack is a problem.
    if signed and not (case and signed.status.complete):
        asked = _with_receipt(asked, signed, trail.intent.event)
    else:  # It is still running, or its process died, or it was opened again since its last receipt.
        running = judge(Evidence(within_lag=True), trail.intent.scope)
        records = signed.count if signed else chain.count(trail.intent.records)
        covered = coverage.covered(signed, trail.intent.event) if signed else ()
        asked = replace(asked, status=running.status, signals=running.signals, records=records, covered=covered)
    return _as_case(replace(asked, reopened=trail.was_complete), case, state.now) if case else _as_complete(asked)


def _with_parts(whole: Forget, trail: Trail, parts: list[Forget]) -> Forget:
    """Let the home's own share of a request across stores fail it or keep it open. It never counts by itself."""
    worst = min(parts, key=lambda part: WORST_FIRST.index(part.outcome), default=None)
    if worst is None or worst.outcome.complete or whole.outcome is Outcome.FAILED:
        return whole
    if worst.outcome is Outcome.FAILED:
        return replace(_asked(trail), problem=f"{_FAILED_PART} {worst.problem}")
    if not whole.outcome.complete:
        return whole
    asked = {name: getattr(whole, name) for name in ("position", "reference", "requested_at", "records", "covered")}
    return replace(worst, **asked, reopened=True)


def _asked(trail: Trail) -> Forget:
    """Return what a forget asked for. Its outcome is `failed` until its evidence says otherwise."""
    if signed := trail.statement:
        reference, operation, at = signed.reference, signed.operation, datetime.fromisoformat(signed.requested_at)
    elif intent := trail.intent:
        reference, operation, at = intent.reference, str(intent.operation), moment(intent.at)
    else:
        return Forget(position=trail.position, outcome=Outcome.FAILED)
    return Forget(
        position=trail.position, outcome=Outcome.FAILED, reference=reference, operation=operation, requested_at=at
    )


def _with_receipt(asked: Forget, signed: Statement, event: Event) -> Forget:
    return replace(
        asked,
        status=signed.status,
        signals=signed.signals,
        cautions=signed.cautions,
        records=signed.count,
        near_misses=len(signed.near_misses),
        judged_at=datetime.fromisoformat(signed.issued_at),
        receipt=signed.id,
        covered=coverage.covered(signed, event),
        stores=signed.stores,
        declared=coverage.declared(signed),
        waivers=tuple(signed.waiver.splitlines()),
    )


def _as_case(forget: Forget, case: Terms, now: float) -> Forget:
    return replace(
        forget,
        outcome=Outcome.HELD if forget.status is Status.HELD else Outcome.OPEN,
        owner=case.owner,
        deadline=None if case.deadline is None else moment(case.deadline),
        overdue=case.deadline is not None and now > case.deadline,
    )


def _as_complete(forget: Forget) -> Forget:
    took = None
    timed = forget.operation != Operation.HELD_OVER  # A restore lost the time of its request.
    if timed and forget.status is Status.ERASED and forget.judged_at and forget.requested_at:
        took = max(0.0, (forget.judged_at - forget.requested_at).total_seconds())  # A clock can be set back.
    return replace(forget, outcome=Outcome(str(forget.status)), seconds_to_erasure=took)


def _tickets(requests: list[Forget]) -> list[Ticket]:
    """Group the requests that have a reference, in the order in which each was first used."""
    groups: dict[str, list[Forget]] = defaultdict(list)
    for request in requests:
        if request.reference:
            groups[request.reference].append(request)
    return [
        Ticket(
            reference,
            min((each.outcome for each in group), key=WORST_FIRST.index),
            sum(each.records - each.repeated for each in group),
            tuple(each.position for each in group),
        )
        for reference, group in groups.items()
    ]


def _totals(some: list[Forget]) -> dict[Outcome, Total]:
    counts, records = Counter(forget.outcome for forget in some), Counter[Outcome]()
    for forget in some:
        records[forget.outcome] += forget.records - forget.repeated
    return {outcome: Total(counts[outcome], records[outcome]) for outcome in Outcome}


def _timing(requests: list[Forget]) -> Timing | None:
    took = sorted(each.seconds_to_erasure for each in requests if each.seconds_to_erasure is not None)
    if not took:
        return None
    limits = [limit for limit in _BANDS.values() if limit]
    within = Counter(bisect_right(limits, seconds) for seconds in took)
    bands = [Band(label, limit, within[number]) for number, (label, limit) in enumerate(_BANDS.items())]
    return Timing(median(took), took[ceil(0.95 * len(took)) - 1], took[-1], bands)


def _hold(hold: Hold) -> HoldInForce:
    return HoldInForce(hold.id, hold.covers, hold.reference, None if hold.placed_at is None else moment(hold.placed_at))


def _shadows(state: State) -> Shadows | None:
    if (found := state.shadows) is None:
        return None
    return Shadows(found.count, found.held, None if found.oldest is None else moment(found.oldest))


def _attention(
    requests: list[Forget], expiries: list[Forget], ledger: Ledger, shadows: Shadows | None
) -> Iterator[str]:
    """Yield a sentence for each thing that needs attention, the worst first."""
    if any(check.result is Result.FAILED and check.name != "Restore" for check in ledger.checks):
        yield "The ledger failed verification, so this report may be missing requests."
    if ledger.restore_pending:
        yield "The data was restored from a copy, and nobody has accepted that yet."
    for noun, plural, some in (("request", "requests", requests), ("expiry", "expiries", expiries)):
        failed, opened, held = (
            [f for f in some if f.outcome is o] for o in (Outcome.FAILED, Outcome.OPEN, Outcome.HELD)
        )
        if failed:
            yield f"The evidence failed for {counted(len(failed), noun, plural)}."
        if opened:
            yield f"{counted(len(opened), noun, plural)} still open{_late(opened)}."
        if held:
            yield f"{counted(len(held), noun, plural)} waiting for the release of a legal hold{_late(held)}."
    if shadows and shadows.unswept:
        yield f"{counted(shadows.unswept, 'expired record')} not yet swept."


def _late(cases: list[Forget]) -> str:
    overdue = sum(case.overdue for case in cases)
    return f", {overdue:,} past the deadline" if overdue else ""
