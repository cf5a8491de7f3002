"""The report on a home, for the owner of its policy."""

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
    "Timing",
    "Total",
    "write",
]
