"""DSSE envelopes (v1), signed with Ed25519."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from unghost.errors import InvalidInput, InvalidReceipt, KeyringError

PAYLOAD_TYPE = "application/vnd.unghost.receipt+json"

_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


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
        """The current key, then the earlier ones from the newest."""
        private, published = self.keys
        current = private.public_key()
        return [current, *(key for key in reversed(published) if key != current)]

    def sign(self, payload: bytes) -> Envelope:
        key = self.keys.current
        if self._key_id is None or self._key_id[0] is not key:
            self._key_id = key, fingerprint(key.public_key())
        signature = Signature(keyid=self._key_id[1], sig=key.sign(_signed_bytes(payload)))
        return Envelope(payload, PAYLOAD_TYPE, (signature,))

    def verified(self, envelope: Envelope) -> bytes:
        signer_among(envelope, self.trusted())
        return envelope.payload

    def pem(self) -> str:
        """A PEM loader takes the first block, which is the current key."""
        return "".join(map(to_pem, self.trusted()))


def fingerprint(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw()).hexdigest()


def signer_among(envelope: Envelope, keys: Sequence[Ed25519PublicKey]) -> Ed25519PublicKey:
    if envelope.payload_type != PAYLOAD_TYPE:
        raise InvalidReceipt("The envelope does not hold an unghost receipt.")
    signed = _signed_bytes(envelope.payload)
    for signature in envelope.signatures[:16]:
        # The key id is not signed, so it only says which key to try first.
        for key in sorted(keys, key=lambda key: fingerprint(key) != signature.keyid):
            with suppress(InvalidSignature):
                key.verify(signature.sig, signed)
                return key
    raise InvalidReceipt("The signature does not match: the receipt was changed, or another key signed it.")


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def to_pem(key: Ed25519PublicKey) -> str:
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return pem.decode()


def from_pem(pem: str | bytes) -> list[Ed25519PublicKey]:
    """Every key in the text, in order."""
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        blocks = _BLOCK.findall(pem.encode() if isinstance(pem, str) else pem)
        keys = [serialization.load_pem_public_key(block) for block in blocks]
        if keys and len(ours := [key for key in keys if isinstance(key, Ed25519PublicKey)]) == len(keys):
            return ours
    raise InvalidInput("The key is not an Ed25519 public key in PEM form, as `unghost pubkey` prints it.")
