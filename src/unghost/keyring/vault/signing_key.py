"""The signing key in Vault, with the public halves of all that the home has had."""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.structs import replace

from unghost.keyring.vault.client import Client, Conflict
from unghost.keyring.vault.head import Follower

NAME = "signing"
FORMAT = 1

Keys = tuple[Ed25519PrivateKey, tuple[Ed25519PublicKey, ...]]  # The public ones oldest first.


class _Stored(Struct, frozen=True):
    format: int
    private: bytes
    public: tuple[bytes, ...]


def load(client: Client) -> Keys:
    return _read(client)[1]


def publish(client: Client, follower: Follower, key: Ed25519PublicKey) -> None:
    """Trust a key from now on, as the latest."""
    version, (private, public) = _read(client)
    _replace(client, follower, (private, (*public, key)), version)


def install(client: Client, follower: Follower, key: Ed25519PrivateKey) -> None:
    """Sign with this key from now on, and destroy the one before."""
    version, (_, public) = _read(client)
    _replace(client, follower, (key, public), version)


def _replace(client: Client, follower: Follower, keys: Keys, after: int) -> None:
    try:
        version = store(client, keys, after)
    except Conflict:
        raise client.error("has a signing key that changed in the middle of a change. Try again") from None
    follower.change(lambda head: replace(head, signer=head.signer + 1))
    if not client.destroy_before(NAME, version):
        raise client.error("keeps an older version of the signing key, although it was told to destroy it")


def _read(client: Client) -> tuple[int, Keys]:
    secret = client.read(NAME)
    with suppress(ValidationError, ValueError):
        if secret and (stored := convert(secret.data, _Stored)).format == FORMAT:
            public = tuple(map(Ed25519PublicKey.from_public_bytes, stored.public))
            return secret.version, (Ed25519PrivateKey.from_private_bytes(stored.private), public)
    raise client.error("has lost its signing key, or has a damaged one")


def store(client: Client, keys: Keys, after: int) -> int:
    private, public = keys
    raw = dict.fromkeys(key.public_bytes_raw() for key in (*public, private.public_key()))
    return client.write(NAME, to_builtins(_Stored(FORMAT, private.private_bytes_raw(), tuple(raw))), after)
