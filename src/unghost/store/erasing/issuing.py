"""Logging a case's outcome and signing its receipt."""

import os
from collections.abc import Iterator, Sequence

from unghost import times
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.ledger.receipts import Case, Check, LedgerPosition, Receipt, Ref, Statement
from unghost.rules.verdict import Evidence, Verdict, judge
from unghost.store.storage import Sides


def issue(
    sides: Sides,
    intent: Entry,
    verdict: Verdict,
    earlier: Receipt | None,
    records: Sequence[LoggedKey],
    checked: Sequence[Check],
    not_covered: tuple[str, ...],
) -> Receipt:
    receipt_id = os.urandom(16).hex()
    outcome, digest = sides.journal.append(
        Event.OUTCOME, transaction=intent.transaction, status=verdict.status, receipt=receipt_id
    )
    statement = Statement(
        format=receipts.FORMAT,
        id=receipt_id,
        home=sides.keyring.home.hex(),
        transaction=intent.transaction,
        operation=str(intent.operation),
        status=verdict.status,
        count=chain.count(records),
        signals=verdict.signals,
        summary=verdict.summary,
        reference=intent.reference,
        supersedes=earlier.id if earlier else None,
        requested_at=times.iso(intent.at),
        issued_at=times.iso(outcome.at),
        ledger=LedgerPosition(outcome.position, digest.hex()),
        records=tuple([Ref(key.id, key.version) for key in records]),
        checked=tuple(checked),
        not_covered=not_covered,
        near_misses=tuple([Ref(key.id, key.version) for key in intent.near_misses]),
    )
    receipt = receipts.issue(statement, sides.signer)
    sides.journal.add_receipt(outcome.position, intent.position, receipt)
    return receipt


def open_cases(sides: Sides) -> Iterator[Case]:
    for position in sides.journal.open_cases():
        yield case_of(sides, sides.journal.entry(position), sides.journal.newest_receipt(position))


def case_of(sides: Sides, intent: Entry, receipt: Receipt | None) -> Case:
    # A guarded forget has no receipt while it is running, or if its process died.
    verdict = receipt.verdict if receipt else judge(Evidence(within_lag=True), intent.scope)
    general = sides.policy.terms()
    owner, allowed = (
        (general.owner, general.deadline) if intent.owner is None else (intent.owner or None, intent.deadline)
    )
    deadline = intent.at + allowed if allowed else None
    return Case(
        intent.transaction, verdict.status, verdict.signals, intent.reference, intent.at, owner, receipt, deadline
    )
