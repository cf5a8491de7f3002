"""From names to tags, and from records to ciphertext. The formulas are in docs/design/formats.md."""

import os
import struct
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from unghost.keyring.slots import KeyRef, Kind

_FORMAT = b"\x01"
_NONCE_SIZE = 12
_KEY_REF = struct.Struct("<Q16s")
_BOUND = struct.Struct("<16s16sQd")


class Payload(Struct, frozen=True, omit_defaults=True, gc=False):
    """Everything about a record that is secret."""

    key: str
    namespace: tuple[str, ...]
    subjects: tuple[str, ...]
    value: bytes
    created_at: float
    updated_at: float
    vector: bytes | None = None  # Empty if it is never to be embedded.
    model: bytes | None = None
    first_version: int = 1  # Under this key. Below the row's, if a backup may hold other values that it opens.
    lifetime: float | None = None  # Seconds from its last use, for an integration whose reads restart a TTL.
    rekeyed_after: int = 0  # The ledger position of the last restore, when it got this key.
    reads: int = 0  # Counted only while the policy promotes after so many.
    earlier: bytes | None = None  # What its earlier versions said, from `rules/earlier_words.py`. None if unknown.
    layout: str | None = None  # The name of another package's record layout that owns it, or owned an earlier version.
    written_at: float | None = None  # When its caller last wrote it, if a forget has changed it since.
    pieces: bytes | None = None  # The vectors of a long text's pieces. They go whenever `vector` does.


class Row(NamedTuple):
    """A record as the database has it. An orphan, which only another copy holds, is not sealed."""

    slot: int
    id: bytes
    tag: bytes
    version: int
    expires_at: float | None
    groups: bytes
    sealed: bytes | None

    @classmethod
    def orphan(cls, slot: int, identity: bytes, tag: bytes) -> "Row":
        return cls(slot, identity, tag, 0, None, b"", None)

    @property
    def key_ref(self) -> KeyRef:
        return KeyRef(self.slot, self.id)

    @property
    def is_orphan(self) -> bool:
        return self.version == 0

    def group_refs(self) -> list[KeyRef]:
        return unpack_refs(self.groups)

    def expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def resealed(self, keys: list[bytes], payload: Payload) -> "Row":
        return self._replace(sealed=seal(keys, self.id, self.tag, self.version, self.expires_at, payload))


_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Payload).decode


def pack_refs(refs: Iterable[KeyRef]) -> bytes:
    return b"".join([_KEY_REF.pack(*ref) for ref in refs])


def unpack_refs(packed: bytes) -> list[KeyRef]:
    return [KeyRef(*ref) for ref in _KEY_REF.iter_unpack(packed)]


def name_tag(parent_key: bytes, kind: Kind, name: str) -> bytes:
    return _tag(parent_key, bytes([kind]) + name.encode(), b"unghost-name")


def block_tags(root_key: bytes, kind: Kind, labels: tuple[str, ...]) -> list[bytes]:
    """Return a block's tag for each prefix. They are under the root key, since a block outlives its parents'."""
    tags = [bytes([kind]) * 16]
    for label in labels:
        tags.append(_tag(root_key, tags[-1] + label.encode(), b"unghost-block"))
    return tags[1:]


def hold_tags(
    root_key: bytes, namespace: tuple[str, ...], key: str | None = None, subjects: Iterable[str] = ()
) -> list[bytes]:
    """Return the tags of the holds that would cover a record: each namespace from the top, key and subjects."""

    def below(parent: bytes, kind: Kind, name: str) -> bytes:
        return _tag(root_key, parent + bytes([kind]) + name.encode(), b"unghost-hold")

    tags = [bytes(16)]
    for label in namespace:
        tags.append(below(tags[-1], Kind.NAMESPACE, label))
    if key is not None:
        tags.append(below(tags[-1], Kind.RECORD, key))
    return tags[1:] + [below(tags[0], Kind.SUBJECT, subject) for subject in subjects]


def token_tag(root_key: bytes, parts: list[object]) -> bytes:
    return _tag(root_key, _pack(parts), b"unghost-token")


def seal(keys: list[bytes], identity: bytes, tag: bytes, version: int, expiry: float | None, secret: Payload) -> bytes:
    """Encrypt a payload under the record's own key and its groups' together. Losing any one loses the record."""
    nonce = os.urandom(_NONCE_SIZE)
    return _FORMAT + nonce + _cipher(keys).encrypt(nonce, _pack(secret), _bound(identity, tag, version, expiry))


def unseal(row: Row, keys: list[bytes]) -> Payload | None:
    sealed = row.sealed or b""
    if sealed[:1] != _FORMAT:
        return None
    nonce, ciphertext = sealed[1 : 1 + _NONCE_SIZE], sealed[1 + _NONCE_SIZE :]
    try:
        return _unpack(_cipher(keys).decrypt(nonce, ciphertext, _bound(row.id, row.tag, row.version, row.expires_at)))
    except (InvalidTag, ValueError, struct.error):
        return None


def _tag(key: bytes, message: bytes, purpose: bytes) -> bytes:
    return blake2b(message, key=key, digest_size=16, person=purpose).digest()


def _cipher(keys: list[bytes]) -> AESGCM:
    return AESGCM(blake2b(b"".join(keys[1:]), key=keys[0], digest_size=32, person=b"unghost-seal").digest())


def _bound(identity: bytes, tag: bytes, version: int, expiry: float | None) -> bytes:
    """Pack the authenticated data. It has the tag and the expiry, so no row can be renamed or kept alive."""
    return _BOUND.pack(identity, tag, version, -1.0 if expiry is None else expiry)
