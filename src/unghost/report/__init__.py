"""The report on a home, for the owner of its policy, and the evidence file for an auditor."""

from unghost.report.evidence import verify
from unghost.report.files import write
from unghost.report.model import (
    Band,
    Check,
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

__all__ = [
    "Band",
    "Check",
    "Forget",
    "HoldInForce",
    "Ledger",
    "Outcome",
    "Report",
    "Result",
    "Shadows",
    "Ticket",
    "Timing",
    "Total",
    "verify",
    "write",
]
