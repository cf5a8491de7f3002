"""The signing key on the server, with the public halves of all that the home has had."""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.structs import replace

from unghost.keyring.paged.head import Follower
from unghost.keyring.paged.store import Conflict, PageStore, caught_up

NAME = "signing"
FORMAT = 1

Keys = tuple[Ed25519PrivateKey, tuple[Ed25519PublicKey, ...]]  # The public ones oldest first.


class _Stored(Struct, frozen=True):
    format: int
    private: bytes
    public: tuple[bytes, ...]


def load(store: PageStore) -> Keys:
    return _read(store)[1]


def publish(store: PageStore, follower: Follower, key: Ed25519PublicKey) -> None:
    """Trust a key from now on, as the latest."""
    version, (private, public) = _read(store)
    _replace(store, follower, (private, (*public, key)), version)


def install(store: PageStore, follower: Follower, key: Ed25519PrivateKey) -> None:
    """Sign with this key from now on, and destroy the one before."""
    version, (_, public) = _read(store)
    _replace(store, follower, (key, public), version)


def _replace(store: PageStore, follower: Follower, keys: Keys, after: int) -> None:
    try:
        version = write(store, keys, after)
    except Conflict:
        raise store.error("has a signing key that changed in the middle of a change. Try again") from None
    follower.change(lambda head: replace(head, signer=head.signer + 1))
    if not store.destroy_before(NAME, version):
        raise store.error("keeps an older version of the signing key, although it was told to destroy it")


def _read(store: PageStore) -> tuple[int, Keys]:
    secret = caught_up(store.timing, lambda: store.read(NAME))
    with suppress(ValidationError, ValueError):
        if secret and (stored := convert(secret.data, _Stored)).format == FORMAT:
            public = tuple(map(Ed25519PublicKey.from_public_bytes, stored.public))
            return secret.version, (Ed25519PrivateKey.from_private_bytes(stored.private), public)
    raise store.error("has lost its signing key, or has a damaged one")


def write(store: PageStore, keys: Keys, after: int) -> int:
    private, public = keys
    raw = dict.fromkeys(key.public_bytes_raw() for key in (*public, private.public_key()))
    return store.write(NAME, to_builtins(_Stored(FORMAT, private.private_bytes_raw(), tuple(raw))), after)
