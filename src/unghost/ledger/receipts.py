"""Receipts: what is signed, its envelope, how it is shown, and how it is verified."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from unghost import documents
from unghost.errors import InvalidInput, InvalidReceipt, KeyringError
from unghost.rules.verdict import Verdict
from unghost.rules.vocabulary import Caution, Signal, Status

FORMAT = 1
MAX_BYTES = 512 << 20  # Room for a forget of six million records.

PAYLOAD_TYPE = "application/vnd.unghost.receipt+json"
MANIFEST_TYPE = "application/vnd.unghost.manifest+json"  # Of an evidence file.
_NOUNS = {PAYLOAD_TYPE: "receipt", MANIFEST_TYPE: "manifest"}

_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


class Ref(Struct, frozen=True, gc=False):
    """One version of one record. The id is random and says nothing about the record."""

    id: str
    version: int


class Check(Struct, frozen=True):
    copy: str
    how: str
    result: str


class StoreResult(Struct, frozen=True, omit_defaults=True):
    """How far a request across stores got in one of them."""

    name: str
    status: Status
    count: int
    declared: tuple[str, ...] = ()  # What the status takes on the owner's word.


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
    cautions: tuple[Caution, ...] = ()
    stores: tuple[StoreResult, ...] = ()
    waiver: str = ""
    part_of: str = ""


# DSSE envelopes (v1), signed with Ed25519.


class Signature(Struct, frozen=True, kw_only=True):
    keyid: str = ""
    sig: bytes


class Envelope(Struct, frozen=True, rename="camel"):
    payload: bytes
    payload_type: str
    signatures: tuple[Signature, ...]


class SigningKeys(NamedTuple):
    current: Ed25519PrivateKey
    published: tuple[Ed25519PublicKey, ...]  # Oldest first.


class Signer:
    """Signs with a home's current key, and verifies with all that it has had.

    `edition` changes when the keys do, so a process that is already running follows a rotation.
    """

    def __init__(self, load: Callable[[], SigningKeys], edition: Callable[[], object] = lambda: None) -> None:
        self._load, self._edition = load, edition
        self._loaded, self._keys = edition(), load()
        self._key_id: tuple[Ed25519PrivateKey, str] | None = None

    @property
    def keys(self) -> SigningKeys:
        if (edition := self._edition()) != self._loaded:
            with suppress(KeyringError):  # A lost key file must not cost a forget its receipt.
                self._keys, self._loaded = self._load(), edition
        return self._keys

    @property
    def public_key(self) -> Ed25519PublicKey:
        return self.keys.current.public_key()

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.public_key)

    def trusted(self) -> list[Ed25519PublicKey]:
        """List the current public key, then the earlier ones from the newest."""
        private, published = self.keys
        current = private.public_key()
        return [current, *(key for key in reversed(published) if key != current)]

    def sign(self, payload: bytes, payload_type: str = PAYLOAD_TYPE) -> Envelope:
        key = self.keys.current
        if self._key_id is None or self._key_id[0] is not key:
            self._key_id = key, fingerprint(key.public_key())
        signature = Signature(keyid=self._key_id[1], sig=key.sign(_signed_bytes(payload, payload_type)))
        return Envelope(payload, payload_type, (signature,))

    def pem(self) -> str:
        """Return all the public keys as PEM. A loader takes the first block, which is the current key."""
        return "".join(map(to_pem, self.trusted()))


def fingerprint(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw()).hexdigest()


def signer_among(
    envelope: Envelope, keys: Sequence[Ed25519PublicKey], payload_type: str = PAYLOAD_TYPE
) -> Ed25519PublicKey:
    """Find the key that signed an envelope. The type is signed too, so that one kind never passes for another."""
    noun = _NOUNS[payload_type]
    if envelope.payload_type != payload_type:
        raise InvalidReceipt(f"The envelope does not hold an unghost {noun}.")
    signed = _signed_bytes(envelope.payload, payload_type)
    for signature in envelope.signatures[:16]:
        # The key id is not signed, so it only says which key to try first.
        for key in sorted(keys, key=lambda key: fingerprint(key) != signature.keyid):
            with suppress(InvalidSignature):
                key.verify(signature.sig, signed)
                return key
    raise InvalidReceipt(f"The signature does not match: the {noun} was changed, or another key signed it.")


def _signed_bytes(payload: bytes, payload_type: str) -> bytes:
    """Encode a payload for signing, as DSSE's pre-authentication encoding has it."""
    return b"DSSEv1 %d %b %d %b" % (len(payload_type), payload_type.encode(), len(payload), payload)


def to_pem(key: Ed25519PublicKey) -> str:
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return pem.decode()


def from_pem(pem: str | bytes) -> list[Ed25519PublicKey]:
    """Load every key in the text, in order."""
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        blocks = _BLOCK.findall(pem.encode() if isinstance(pem, str) else pem)
        keys = [serialization.load_pem_public_key(block) for block in blocks]
        if keys and len(ours := [key for key in keys if isinstance(key, Ed25519PublicKey)]) == len(keys):
            return ours
    raise InvalidInput("The key is not an Ed25519 public key in PEM form, as `unghost pubkey` prints it.")


# Receipts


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
    _envelope: Envelope = field(repr=False)

    @property
    def complete(self) -> bool:
        return self.status.complete

    @property
    def issued_at(self) -> str:
        """When it was signed, in ISO 8601 and UTC, as the JSON has it."""
        return self._statement.issued_at

    @property
    def records(self) -> tuple[Ref, ...]:
        """The records that the forget matched."""
        return self._statement.records

    @property
    def checked(self) -> tuple[Check, ...]:
        """Each copy, with how it was checked and what that showed."""
        return self._statement.checked

    @property
    def not_covered(self) -> tuple[str, ...]:
        """What the status does not speak of."""
        return self._statement.not_covered

    @property
    def near_misses(self) -> tuple[Ref, ...]:
        """The records that a forget of mentions left although they hold something close to a text."""
        return self._statement.near_misses

    @property
    def cautions(self) -> tuple[Caution, ...]:
        """Why the forget may have reached less, or more, than the person meant. An ordinary one has none."""
        return self._statement.cautions

    @property
    def stores(self) -> tuple[StoreResult, ...]:
        """A row for each store, if the request was made with a stores file."""
        return self._statement.stores

    @property
    def waiver(self) -> str | None:
        """The owner's reason for closing what could not be verified."""
        return self._statement.waiver or None

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.signals, self.summary, self.cautions)

    def to_json(self) -> str:
        return json.dumps(document_of(self), indent=2)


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


def issue(statement: Statement, signer: Signer) -> Receipt:
    return _receipt(statement, signer.sign(msgspec.json.encode(statement)))


def verify_receipt(receipt: Receipt | str | bytes, public_key: str | bytes) -> Receipt:
    """Check a receipt, or its JSON, against a PEM key that you trust. Raises `InvalidReceipt`.

    A valid receipt can still say that the forget is incomplete: look at its `status`.

    1. The envelope is signed by that key, or by one of several in the text. No key inside the receipt is trusted.
    2. Its payload is a statement in a format that this version knows.
    3. Every field outside the envelope repeats the statement, since those are what people read.
    """
    verified = verify_all(receipt.to_json() if isinstance(receipt, Receipt) else receipt, public_key)
    if verified.in_a_list:
        raise InvalidReceipt("This is a list of receipts. Verify each of them.")
    return verified.receipts[0]


class Verified(NamedTuple):
    receipts: list[Receipt]
    in_a_list: bool


def verify_all(text: str | bytes, public_key: str | bytes) -> Verified:
    """Verify the JSON of one receipt, or of a list of them as `unghost receipts --json` prints it."""
    keys, document = from_pem(public_key), documents.parse(text, "The receipt", MAX_BYTES)
    if not isinstance(document, list):
        return Verified([_verified(document, keys)], in_a_list=False)
    if not document:
        raise InvalidReceipt("This is not a receipt: the list is empty.")
    found = []
    for number, shown in enumerate(document, 1):
        try:
            found.append(_verified(shown, keys))
        except InvalidReceipt as error:
            raise InvalidReceipt(f"Item {number}: {error}") from None
    return Verified(found, in_a_list=True)


def _verified(shown: Any, keys: Sequence[Ed25519PublicKey]) -> Receipt:
    envelope = _envelope(shown)
    signer_among(envelope, keys)  # 1
    signed = from_envelope(envelope)  # 2
    _compare(shown, signed)  # 3
    return signed


def unverified(shown: object) -> Receipt | None:
    """Read a receipt's parsed JSON without a key, for what it claims. None if it is no receipt, or was edited."""
    with suppress(InvalidReceipt, InvalidInput, TypeError, ValueError, RecursionError):
        if isinstance(shown, dict) and (envelope := _envelope(shown)).payload_type == PAYLOAD_TYPE:
            _compare(shown, claimed := from_envelope(envelope))
            return claimed
    return None


def statement_of(receipt: Receipt) -> Statement:
    """Return all that was signed. Users get only the part that `Receipt` shows, so that the format may grow."""
    return receipt._statement  # noqa: SLF001


def without_parts(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Leave out those for the home's own share of a request across stores. The request has one receipt for all."""
    return [receipt for receipt in receipts if not statement_of(receipt).part_of]


def envelope_of(receipt: Receipt) -> Envelope:
    return receipt._envelope  # noqa: SLF001


def document_of(receipt: Receipt) -> dict[str, Any]:
    """Return the receipt as its JSON has it."""
    return _shown(receipt) | {"envelope": msgspec.to_builtins(envelope_of(receipt))}


def stored_envelope(stored: bytes) -> Envelope:
    """Decode an envelope as a database keeps it. Nothing is verified."""
    try:
        return msgspec.msgpack.decode(stored, type=Envelope)
    except (ValueError, TypeError, msgspec.DecodeError):
        raise InvalidReceipt("The stored receipt is damaged.") from None


def from_stored(stored: bytes, signer: Signer) -> Receipt | None:
    """Verify a receipt as a database keeps it, since the data cannot vouch for a status. None if that fails."""
    try:
        envelope = stored_envelope(stored)
        signer_among(envelope, signer.trusted())
    except InvalidReceipt:
        return None
    return from_envelope(envelope)


def from_envelope(envelope: Envelope) -> Receipt:
    """Read the receipt in an envelope whose signature the caller has checked."""
    return _receipt(_statement(envelope.payload), envelope)


def _receipt(s: Statement, envelope: Envelope) -> Receipt:
    return Receipt(s.id, s.status, s.count, s.signals, s.summary, s.reference, s.supersedes, s, envelope)


def _shown(receipt: Receipt) -> dict[str, Any]:
    # Each is left out if it is empty, so that an earlier verifier refuses only what it cannot show.
    optional = {name: getattr(statement_of(receipt), name) for name in ("cautions", "stores", "waiver", "part_of")}
    return {
        "format": statement_of(receipt).format,
        "id": receipt.id,
        "status": receipt.status.value,
        "complete": receipt.complete,
        "count": receipt.count,
        "signals": msgspec.to_builtins(receipt.signals),
        **{name: msgspec.to_builtins(value) for name, value in optional.items() if value},
        "summary": receipt.summary,
        "reference": receipt.reference,
        "supersedes": receipt.supersedes,
        "issued_at": receipt.issued_at,
    }


def _envelope(shown: Any) -> Envelope:
    try:
        envelope = shown["envelope"]
        signatures = [each | {"sig": _standard(each["sig"])} for each in envelope["signatures"]]
        return msgspec.convert(
            envelope | {"payload": _standard(envelope["payload"]), "signatures": signatures}, Envelope
        )
    except (msgspec.ValidationError, KeyError, TypeError, UnicodeError):
        raise InvalidReceipt("This is not a receipt: it has no well-formed DSSE envelope.") from None


def _standard(encoded: object) -> object:
    """Respell URL-safe base64, which DSSE allows as well and which often comes without its padding."""
    if not isinstance(encoded, str):
        return encoded
    return encoded.replace("-", "+").replace("_", "/") + "=" * (-len(encoded) % 4)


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
