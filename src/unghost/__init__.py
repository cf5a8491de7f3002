"""Agent memory that forgets for real and can show it.

The names in `__all__` are the public interface. Every submodule is private.
"""

from unghost.backends.urls import connect
from unghost.errors import (
    BackendError,
    DamagedRecord,
    ErasureRetentionViolation,
    Error,
    ForgetVerificationError,
    InvalidInput,
    InvalidReceipt,
    KeyringError,
    MissingExtra,
    Quarantined,
    StorageError,
    VersionConflict,
    WriteRefused,
)
from unghost.guard.answers import ForgetResult
from unghost.guard.guard import Guard
from unghost.guard.protocol import Replica, Traces
from unghost.guard.verifying import forget_and_verify
from unghost.ledger.receipts import Case, Receipt, Ref, verify_receipt
from unghost.rules.claims import assert_lawful_erasure
from unghost.rules.contract import Contract
from unghost.rules.verdict import Verdict
from unghost.rules.vocabulary import Signal, Status
from unghost.store.asynchronous import AsyncMemory, aopen
from unghost.store.memory import Memory, open
from unghost.store.records import Plan, Record

__all__ = [
    "AsyncMemory",
    "BackendError",
    "Case",
    "Contract",
    "DamagedRecord",
    "ErasureRetentionViolation",
    "Error",
    "ForgetResult",
    "ForgetVerificationError",
    "Guard",
    "InvalidInput",
    "InvalidReceipt",
    "KeyringError",
    "Memory",
    "MissingExtra",
    "Plan",
    "Quarantined",
    "Receipt",
    "Record",
    "Ref",
    "Replica",
    "Signal",
    "Status",
    "StorageError",
    "Traces",
    "Verdict",
    "VersionConflict",
    "WriteRefused",
    "aopen",
    "assert_lawful_erasure",
    "connect",
    "forget_and_verify",
    "open",
    "verify_receipt",
]
