"""One slot of a keyring, as bytes. The layout is in docs/design/formats.md.

A slot has two halves, each with its own checksum: the key, and a label that says what the key
is for. Labelling never changes the key's bytes, so a torn label cannot cost a key.
"""

import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple
from zlib import crc32

SIZE = 64  # Divides a sector, so that no slot crosses one.
KEY_SIZE = 32
LABEL_AT = 40
TOO_HIGH = 1 << 56  # For a slot or a ledger position. It would overflow a file offset or a column, so it is damage.

_LIVE = struct.Struct("<B3x32s")
_DESTROYED = struct.Struct("<BB2x16sQ8x")
_LABEL = struct.Struct("<B3x16s")
_LINK = struct.Struct("<QQ")
_HALVES = struct.Struct("40s24s")
_NO_LABEL = bytes(SIZE - LABEL_AT)


class State(IntEnum):
    MISSING = -1  # Beyond the end of the keyring. Never stored.
    DAMAGED = 0  # Fails its checksum. Never stored.
    LIVE = 1
    HELD = 2  # Forgotten, but a legal hold keeps the key. No read uses it.
    DESTROYED = 3


class Kind(IntEnum):
    RECORD = 1
    NAMESPACE = 2
    SUBJECT = 3
    BLOCK = 4
    LINK = 5  # Ties a record to a subject that joined it later. Its key is not used.
    HOLD = 6
    LINEAGE = 7  # Ties a derived record to its source, or to the source's namespace. Its key is not used.


class Cause(IntEnum):
    FORGOTTEN = 1
    EXPIRED = 2
    DISCARDED = 3  # A lifted block, or a key whose write was never committed.
    REKEYED = 4  # The record lives on under another key.
    HELD = 255  # Never stored: the key is to be marked as held instead of destroyed.


class KeyRef(NamedTuple):
    """Names one key. The id tells it from another key that some other keyring has in that slot."""

    slot: int
    id: bytes


class Label(NamedTuple):
    kind: Kind
    tag: bytes


class Slot(NamedTuple):
    state: State
    id: bytes = b""
    cause: int = 0
    position: int = 0
    label: Label | None = None

    def is_live(self, ref: KeyRef) -> bool:
        return self.state is State.LIVE and self.id == ref.id

    def is_held(self, ref: KeyRef) -> bool:
        return self.state is State.HELD and self.id == ref.id

    def is_forgotten(self, ref: KeyRef) -> bool:
        return self.state in (State.HELD, State.DESTROYED) and self.id == ref.id

    def is_destroyed(self, ref: KeyRef) -> bool:
        return self.state is State.DESTROYED and self.id == ref.id


_LINKING = (Kind.LINK.value, Kind.LINEAGE.value)
_KINDS = {kind.value: kind for kind in Kind}
_STORED = {state.value: state for state in (State.LIVE, State.HELD, State.DESTROYED)}
_LIVE_BYTE = State.LIVE.value


def key_id(key: bytes) -> bytes:
    return blake2b(key=key, digest_size=16, person=b"unghost-id").digest()


def checked(body: bytes, number: int = 0) -> bytes:
    """Append a checksum. Seeding it with the slot's number also catches a misplaced write."""
    return body + crc32(body, number).to_bytes(4, "little")


def is_whole(raw: bytes, number: int = 0) -> bool:
    return crc32(raw, number) == 0x2144DF1C  # What CRC-32 gives for any data followed by its own checksum.


def fresh(numbers: range) -> bytes:
    """Make a run of slots with new random keys."""
    keys = struct.iter_unpack(f"{KEY_SIZE}s", os.urandom(KEY_SIZE * len(numbers)))
    bodies = (_LIVE.pack(_LIVE_BYTE, key) for (key,) in keys)
    return b"".join([checked(body, number) + _NO_LABEL for number, body in zip(numbers, bodies, strict=True)])


def marker(ref: KeyRef, cause: Cause, position: int) -> bytes:
    """Make the bytes that overwrite a key. They are explicit, so that zeroes from a fault are never a forget."""
    return checked(_DESTROYED.pack(State.DESTROYED, cause, ref.id, position), ref.slot)


def held(number: int, key: bytes) -> bytes:
    return checked(_LIVE.pack(State.HELD, key), number)


def label_bytes(number: int, kind: Kind, tag: bytes) -> bytes:
    return checked(_LABEL.pack(kind, tag), number)


def labelled(start: int, raw: bytes, kind: Kind, tags: Sequence[bytes]) -> bytes:
    """Put these labels on a run of slots, leaving their keys as they were."""
    halves = zip(_HALVES.iter_unpack(raw), tags, strict=True)
    return b"".join([key + label_bytes(n, kind, tag) for n, ((key, _), tag) in enumerate(halves, start)])


def unused_keys(start: int, raw: bytes) -> list[bytes]:
    """Return the keys of a run of slots, up to the first that is not live and unlabelled."""
    keys = []
    for number, at in enumerate(range(0, len(raw), SIZE), start):
        slot = raw[at : at + SIZE]
        if not (key := live_key(number, slot)) or slot[LABEL_AT:] != _NO_LABEL:
            break
        keys.append(key)
    return keys


def live_key(number: int, raw: bytes) -> bytes | None:
    if len(raw) == SIZE and raw[0] == _LIVE_BYTE and is_whole(raw[:LABEL_AT], number):
        return raw[4 : 4 + KEY_SIZE]
    return None


def kept_key(number: int, raw: bytes) -> bytes | None:
    """Return a slot's key if it is live or held."""
    if len(raw) == SIZE and raw[0] in (State.LIVE, State.HELD) and is_whole(raw[:LABEL_AT], number):
        return raw[4 : 4 + KEY_SIZE]
    return None


def intact_key(ref: KeyRef, raw: bytes) -> bytes | None:
    """Return a key that its id vouches for, whatever the checksum says. A hold rewrites only what is around it."""
    key = raw[4 : 4 + KEY_SIZE]
    return key if key_id(key) == ref.id else None


def link_tag(origin: int, record: int) -> bytes:
    """Pack two slots into the tag of a link or of lineage."""
    return _LINK.pack(origin, record)


def linked(tag: bytes) -> tuple[int, ...]:
    return _LINK.unpack(tag)


def decode(number: int, raw: bytes) -> Slot:
    if len(raw) < SIZE:
        return Slot(State.MISSING)
    label = _label(number, raw[LABEL_AT:])
    state = _STORED.get(raw[0]) if is_whole(raw[:LABEL_AT], number) else None
    if state is None:
        return Slot(State.DAMAGED, label=label)
    if state is State.DESTROYED:
        _, cause, identity, position = _DESTROYED.unpack_from(raw)
        if position >= TOO_HIGH:
            return Slot(State.DAMAGED, label=label)
        return Slot(state, identity, cause, position, label)
    return Slot(state, key_id(raw[4 : 4 + KEY_SIZE]), 0, 0, label)


def _label(number: int, raw: bytes) -> Label | None:
    kind, tag = _LABEL.unpack_from(raw)
    if kind in _LINKING and max(linked(tag)) >= TOO_HIGH:
        return None
    return Label(_KINDS[kind], tag) if kind in _KINDS and is_whole(raw, number) else None
