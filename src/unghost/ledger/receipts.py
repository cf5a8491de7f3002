"""Receipts: what is signed, how it is shown, and how it is verified."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from unghost import documents
from unghost.errors import InvalidInput, InvalidReceipt
from unghost.ledger import dsse
from unghost.rules.verdict import Verdict
from unghost.rules.vocabulary import Signal, Status

FORMAT = 1
MAX_BYTES = 512 << 20  # Room for a forget of six million records.


class Ref(Struct, frozen=True, gc=False):
    """One version of one record. The id is random and says nothing about the record."""

    id: str
    version: int


class Check(Struct, frozen=True):
    copy: str
    how: str
    result: str


class LedgerPosition(Struct, frozen=True):
    position: int
    hash: str


class _Versioned(Struct):
    format: int


class Statement(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The signed payload."""

    format: int
    id: str
    home: str
    transaction: str
    operation: str
    status: Status
    count: int
    signals: tuple[Signal, ...]
    summary: str
    reference: str | None
    supersedes: str | None
    requested_at: str
    issued_at: str
    ledger: LedgerPosition
    records: tuple[Ref, ...]
    checked: tuple[Check, ...]
    not_covered: tuple[str, ...]
    near_misses: tuple[Ref, ...] = ()


@dataclass(frozen=True)
class Receipt:
    """The signed outcome of a forget. Anyone with the public key can verify `to_json()`."""

    id: str
    status: Status
    count: int
    signals: tuple[Signal, ...]
    summary: str
    reference: str | None
    supersedes: str | None
    _statement: Statement = field(repr=False)
    _envelope: dsse.Envelope = field(repr=False)

    @property
    def complete(self) -> bool:
        return self.status.complete

    @property
    def near_misses(self) -> tuple[Ref, ...]:
        """From `forget_mentions`: records that hold something close to a text, and that still hold it."""
        return self._statement.near_misses

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.signals, self.summary)

    def to_json(self) -> str:
        return json.dumps(_shown(self) | {"envelope": msgspec.to_builtins(self._envelope)}, indent=2)


@dataclass(frozen=True)
class Case:
    """A forget that is not complete. `receipt` is its newest one, if it has got that far."""

    id: str
    status: Status
    signals: tuple[Signal, ...]
    reference: str | None
    opened_at: float
    owner: str | None
    receipt: Receipt | None
    deadline: float | None = None


def issue(statement: Statement, signer: dsse.Signer) -> Receipt:
    return _receipt(statement, signer.sign(msgspec.json.encode(statement)))


def verify_receipt(receipt: Receipt | str | bytes, public_key: str | bytes) -> Receipt:
    """Check a receipt, or its JSON, against a PEM key that you trust. Raises `InvalidReceipt`.

    A valid receipt can still say that the forget is incomplete: look at its `status`.

    1. The envelope is signed by that key, or by one of several in the text. No key inside the receipt is trusted.
    2. Its payload is a statement in a format that this version knows.
    3. Every field outside the envelope repeats the statement, since those are what people read.
    """
    keys = dsse.from_pem(public_key)
    text = receipt.to_json() if isinstance(receipt, Receipt) else receipt
    shown = documents.parse(text, "The receipt", MAX_BYTES)
    envelope = _envelope(shown)
    dsse.signer_among(envelope, keys)  # 1
    signed = _receipt(_statement(envelope.payload), envelope)  # 2
    _compare(shown, signed)  # 3
    return signed


def from_envelope(envelope: dsse.Envelope) -> Receipt:
    """A receipt from an envelope whose signature the caller has checked."""
    return _receipt(_statement(envelope.payload), envelope)


def _receipt(s: Statement, envelope: dsse.Envelope) -> Receipt:
    return Receipt(s.id, s.status, s.count, s.signals, s.summary, s.reference, s.supersedes, s, envelope)


def _shown(receipt: Receipt) -> dict[str, Any]:
    statement = receipt._statement
    return {
        "format": statement.format,
        "id": receipt.id,
        "status": receipt.status.value,
        "complete": receipt.complete,
        "count": receipt.count,
        "signals": msgspec.to_builtins(receipt.signals),
        "summary": receipt.summary,
        "reference": receipt.reference,
        "supersedes": receipt.supersedes,
        "issued_at": statement.issued_at,
    }


def _envelope(shown: Any) -> dsse.Envelope:
    try:
        return msgspec.convert(shown["envelope"], dsse.Envelope)
    except (msgspec.ValidationError, KeyError, TypeError, UnicodeError):
        raise InvalidReceipt("This is not a receipt: it has no well-formed DSSE envelope.") from None


def _statement(payload: bytes) -> Statement:
    try:
        version = msgspec.json.decode(payload, type=_Versioned).format
        if version != FORMAT:
            raise InvalidInput(f"The receipt has format {version}. Upgrade unghost to verify it.")
        return msgspec.json.decode(payload, type=Statement)
    except (msgspec.DecodeError, RecursionError):
        raise InvalidReceipt("The envelope does not hold a well-formed statement.") from None


def _compare(shown: dict[str, Any], signed: Receipt) -> None:
    expected = _shown(signed)
    if shown.keys() - expected.keys() - {"envelope"}:
        raise InvalidReceipt("The receipt has a field that was not signed.")
    for name, value in expected.items():
        # As JSON, because in Python `True == 1`.
        if name not in shown or json.dumps(shown[name], sort_keys=True) != json.dumps(value, sort_keys=True):
            raise InvalidReceipt(f"The receipt's '{name}' is not the one that was signed.")
