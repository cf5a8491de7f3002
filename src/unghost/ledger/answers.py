"""Judging the answer that another system gave to a forget. That system may be another unghost."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from unghost.errors import ForgetVerificationError
from unghost.ledger import receipts
from unghost.ledger.receipts import Receipt
from unghost.rules.claims import claimed_evidence
from unghost.rules.verdict import Verdict, judge
from unghost.rules.vocabulary import Scope, Status


def assert_lawful_erasure(
    forget_response: Mapping[str, Any] | Receipt | None, audit_trail: Iterable[Mapping[str, Any]] | None
) -> None:
    """Raise `ForgetVerificationError` unless another system's answer amounts to `erased`.

    This judges what that system claims. It observes nothing, and it is no legal opinion. An unghost receipt, or its
    parsed JSON, claims its own status; `verify_receipt` checks who signed it.
    """
    verdict = judge_answer(forget_response, audit_trail)
    if verdict.status is not Status.ERASED:
        raise ForgetVerificationError(verdict)


def judge_answer(response: object, audit_trail: object, scope: Scope = Scope.ERASURE) -> Verdict:
    """Judge a response and its audit trail as of now. A receipt's verdict stands, unless the trail admits worse."""
    receipt = response if isinstance(response, Receipt) else receipts.unverified(response)
    verdict = judge(claimed_evidence(None if receipt else response, audit_trail, time.time()), scope)
    if receipt is None or verdict.status is Status.GHOST:
        return verdict
    summary = f"Going only by what the receipt claims, {receipt.summary[:1].lower()}{receipt.summary[1:]}"
    return replace(receipt.verdict, summary=summary)
