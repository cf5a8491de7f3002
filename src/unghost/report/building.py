"""Putting a report together."""

from collections.abc import Iterator

from unghost.ledger.chain import Event, Operation
from unghost.report import checks, snapshot, summary, verification
from unghost.report.model import Forget, HoldInForce, Ledger, Outcome, Report, Result, Shadows
from unghost.report.summary import moment
from unghost.report.wording import counted
from unghost.store.memory import Memory
from unghost.store.records import Hold
from unghost.store.retention import sweep

_RECEIPTS_OF = {Event.INTENT: "Receipts for this store", Event.GUARDED: "Receipts for guarded stores"}
_OWN_LIMITS = [
    "whether any law or contract was complied with: this is technical evidence, not a legal finding",
    "requests that never reached this home, and the time that passed before one did",
    "changes since a receipt was signed: no key or guarded store was read again for this report",
    "expired records in guarded stores, unless a case names them",
    "its own integrity: the receipts are signed, and this file is not",
]


def build(memory: Memory) -> Report:
    taken = snapshot.take(memory._home)
    audit = verification.audit(taken)
    forgets, ledger = summary.forgets(audit, taken), checks.ledger(audit, taken)
    requests = [each for each in forgets if each.operation != Operation.EXPIRE]
    expiries = [each for each in forgets if each.operation == Operation.EXPIRE]
    shadows = None if taken.shadows is None else _shadows(taken.shadows)
    signed_limits = {_RECEIPTS_OF[event]: list(limits) for event, limits in audit.not_covered.items()}
    return Report(
        home=taken.home,
        made_at=moment(taken.now),
        owner=taken.owner,
        attention=list(_attention(requests, expiries, ledger, shadows)),
        request_totals=summary.totals(requests),
        expiry_totals=summary.totals(expiries),
        time_to_erasure=summary.timing(requests),
        holds=None if taken.holds is None else list(map(_hold, taken.holds)),
        shadows=shadows,
        ledger=ledger,
        not_covered={"This report": _OWN_LIMITS, **signed_limits},
        requests=requests,
        expiries=expiries,
    )


def _hold(hold: Hold) -> HoldInForce:
    return HoldInForce(hold.id, hold.covers, hold.reference, None if hold.placed_at is None else moment(hold.placed_at))


def _shadows(found: sweep.Shadows) -> Shadows:
    return Shadows(found.count, found.held, None if found.oldest is None else moment(found.oldest))


def _attention(
    requests: list[Forget], expiries: list[Forget], ledger: Ledger, shadows: Shadows | None
) -> Iterator[str]:
    """The worst first."""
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
