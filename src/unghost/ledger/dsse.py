"""DSSE envelopes (v1), signed with Ed25519."""

from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from unghost.errors import InvalidInput, InvalidReceipt

PAYLOAD_TYPE = "application/vnd.unghost.receipt+json"


class Signature(Struct, frozen=True, kw_only=True):
    keyid: str = ""
    sig: bytes


class Envelope(Struct, frozen=True, rename="camel"):
    payload: bytes
    payload_type: str
    signatures: tuple[Signature, ...]


class Signer:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public_key = key.public_key()
        self.fingerprint = sha256(self.public_key.public_bytes_raw()).hexdigest()

    def sign(self, payload: bytes) -> Envelope:
        signature = Signature(keyid=self.fingerprint, sig=self._key.sign(_signed_bytes(payload)))
        return Envelope(payload, PAYLOAD_TYPE, (signature,))

    def verified(self, envelope: Envelope) -> bytes:
        return verified_payload(envelope, self.public_key)

    def pem(self) -> str:
        return to_pem(self.public_key)


def verified_payload(envelope: Envelope, key: Ed25519PublicKey) -> bytes:
    if envelope.payload_type != PAYLOAD_TYPE:
        raise InvalidReceipt("The envelope does not hold an unghost receipt.")
    for signature in envelope.signatures[:16]:
        with suppress(InvalidSignature):
            key.verify(signature.sig, _signed_bytes(envelope.payload))
            return envelope.payload
    raise InvalidReceipt("The signature does not match: the receipt was changed, or another key signed it.")


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def to_pem(key: Ed25519PublicKey) -> str:
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return pem.decode()


def from_pem(pem: str | bytes) -> Ed25519PublicKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(pem.encode() if isinstance(pem, str) else pem)
        if isinstance(key, Ed25519PublicKey):
            return key
    raise InvalidInput("The key is not an Ed25519 public key in PEM form, as `unghost pubkey` prints it.")
