"""Every error that unghost raises. No message holds a value, key, namespace or subject."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from unghost.ledger.receipts import Receipt
    from unghost.rules.verdict import Verdict
    from unghost.store.records import Record


# A restore salvages what it can from damaged data.
RESTORE_ADVICE = "Leave the data as it is, and run: unghost restore BACKUP"
NO_HOME = "There is no unghost home at {}. A first write or import makes one."

_T = TypeVar("_T")


class Error(Exception):
    """The base of every unghost error."""

    exit_code = 2


class InvalidInput(Error, ValueError):
    """An argument or a file is malformed or over a limit. Nothing was changed."""


class StorageError(Error):
    """The home is missing, closed or unreadable, or its disk refused a write."""


class KeyringError(Error):
    """The keyring is missing, foreign, short or damaged. This is never a forget."""


class DamagedRecord(Error):
    """A record or its key is damaged. From `records()`, `.whole` has those that could be read."""

    def __init__(self, message: str, whole: list[Record] | None = None) -> None:
        super().__init__(message)
        self.whole = whole or []


class WriteRefused(Error):
    """The write's name is blocked, or was forgotten after its mark."""


class VersionConflict(WriteRefused):
    """`if_version` did not find a live record of that version."""


class Quarantined(WriteRefused):
    """The key was forgotten through a guard, and the value is not yet shown to be invisible."""


class BackendError(Error):
    """A guarded store failed, or refused a purge. Its own message is left out, since it may quote data."""


class MissingExtra(Error, ImportError):
    """A feature needs a package that is not installed. The message names the extra."""


class InvalidReceipt(Error):
    """A receipt is not what the trusted key signed."""

    exit_code = 1


class _VerdictError(Error, RuntimeError):
    exit_code = 1

    def __init__(self, verdict: Verdict) -> None:
        reasons = "".join(f" [{signal.code}] {signal.reason}" for signal in verdict.signals)
        super().__init__(f"{verdict.status}: {verdict.summary}{reasons}")
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.verdict,), vars(self)


class ForgetVerificationError(_VerdictError):
    """Another system's answer does not show erasure. See `.verdict`."""


class ErasureRetentionViolation(_VerdictError):
    """A forgotten value could not be shown to be invisible in time. From a guard it also has the `.receipt`."""

    def __init__(self, verdict: Verdict, receipt: Receipt | None = None) -> None:
        super().__init__(verdict)
        self.receipt = receipt


def translated(doing: str, call: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
    """Call into a foreign store without letting its errors, which may quote data, out."""
    try:
        return call(*arguments, **options)
    except Error:
        raise
    except Exception as error:  # noqa: BLE001
        kind = type(error).__name__
    raise BackendError(f"Cannot {doing}: the store raised {kind}.")  # Out here, so that nothing is chained.


def receipt_of(forget: Callable[[], Receipt]) -> Receipt:
    """Run a guarded forget and return its receipt, also if it reached its deadline and left an open case."""
    try:
        return forget()
    except ErasureRetentionViolation as violation:
        if violation.receipt is None:
            raise
        return violation.receipt
