"""Agent memory that forgets for real and can show it.

The names in `__all__` are the public interface, with those of `admin`, `extension`, `metrics`, `report`, `testing`
and each integration. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from unghost.backends.urls import connect
    from unghost.guard.guard import Guard
    from unghost.guard.protocol import Backend, ForgetResult, Origin, Replica, Traces
    from unghost.guard.verification import forget_and_verify
    from unghost.inventory.stores import Stores
    from unghost.ledger.answers import assert_lawful_erasure
    from unghost.ledger.receipts import Case, Check, Receipt, Ref, StoreResult, verify_receipt
    from unghost.rules.contract import Contract
    from unghost.rules.verdict import Verdict
    from unghost.rules.vocabulary import Caution, Signal, Status
    from unghost.scan.model import Token
    from unghost.store.asynchronous import AsyncMemory, aopen
    from unghost.store.memory import Memory, open
    from unghost.store.records import (
        BackendImportResult,
        Candidate,
        Finding,
        Hold,
        ImportResult,
        Plan,
        Record,
        Step,
        StorePlan,
        SweepResult,
    )
else:
    # Each is imported on first use, so that a command loads only what it needs.
    _HOMES = {
        "backends.urls": ("connect",),
        "guard.guard": ("Guard",),
        "guard.protocol": ("Backend", "ForgetResult", "Origin", "Replica", "Traces"),
        "guard.verification": ("forget_and_verify",),
        "inventory.stores": ("Stores",),
        "ledger.answers": ("assert_lawful_erasure",),
        "ledger.receipts": ("Case", "Check", "Receipt", "Ref", "StoreResult", "verify_receipt"),
        "rules.contract": ("Contract",),
        "rules.verdict": ("Verdict",),
        "rules.vocabulary": ("Caution", "Signal", "Status"),
        "scan.model": ("Token",),
        "store.asynchronous": ("AsyncMemory", "aopen"),
        "store.memory": ("Memory", "open"),
        "store.records": (
            "BackendImportResult",
            "Candidate",
            "Finding",
            "Hold",
            "ImportResult",
            "Plan",
            "Record",
            "Step",
            "StorePlan",
            "SweepResult",
        ),
    }

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = found = getattr(import_module(f"unghost.{module}"), name)
                return found
        raise AttributeError(f"module 'unghost' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncMemory",
    "Backend",
    "BackendError",
    "BackendImportResult",
    "Candidate",
    "Case",
    "Caution",
    "Check",
    "Contract",
    "DamagedRecord",
    "ErasureRetentionViolation",
    "Error",
    "Finding",
    "ForgetResult",
    "ForgetVerificationError",
    "Guard",
    "Hold",
    "ImportResult",
    "InvalidInput",
    "InvalidReceipt",
    "KeyringError",
    "Memory",
    "MissingExtra",
    "Origin",
    "Plan",
    "Quarantined",
    "Receipt",
    "Record",
    "Ref",
    "Replica",
    "Signal",
    "Status",
    "Step",
    "StorageError",
    "StorePlan",
    "StoreResult",
    "Stores",
    "SweepResult",
    "Token",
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
