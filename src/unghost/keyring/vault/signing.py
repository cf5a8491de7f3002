"""The signing key in Vault, with the public halves of all that the home has had."""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct, ValidationError, convert, to_builtins

from unghost.keyring.vault.client import Client

NAME = "signing"
FORMAT = 1

Keys = tuple[Ed25519PrivateKey, tuple[Ed25519PublicKey, ...]]  # The public ones oldest first.


class _Stored(Struct, frozen=True):
    format: int
    private: bytes
    public: tuple[bytes, ...]


def load(client: Client) -> Keys:
    secret = client.read(NAME)
    with suppress(ValidationError, ValueError):
        if secret and (stored := convert(secret.data, _Stored)).format == FORMAT:
            public = tuple(map(Ed25519PublicKey.from_public_bytes, stored.public))
            return Ed25519PrivateKey.from_private_bytes(stored.private), public
    raise client.error("has lost its signing key, or has a damaged one")


def store(client: Client, keys: Keys, after: int) -> int:
    private, public = keys
    raw = dict.fromkeys(key.public_bytes_raw() for key in (*public, private.public_key()))
    return client.write(NAME, to_builtins(_Stored(FORMAT, private.private_bytes_raw(), tuple(raw))), after)
