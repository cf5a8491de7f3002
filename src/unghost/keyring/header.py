"""The first two pages of a keyring file. The layout is in docs/formats.md.

The identity never changes and has a page to itself. The head changes with every forget. Both
are stored twice, in different sectors, because losing either would cost the whole keyring.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

from unghost.errors import KeyringError
from unghost.keyring.slots import TOO_HIGH, checked, is_whole

FORMAT = 1
SECTOR = 512
HEAD_AT = 4096
STAMP_AT = HEAD_AT + 2 * SECTOR
STAMP_SIZE = 16
MIRRORING_AT = STAMP_AT + STAMP_SIZE
MIRRORING = struct.Struct("<16sB")
MAX_MIRRORS = 255
SLOTS_AT = 8192

_MAGIC = b"unghost keyring\n"
_IDENTITY = struct.Struct("<16sI16s32s")
_HEAD = struct.Struct("<16sQQ32s")

IDENTITY_SPAN = SECTOR + _IDENTITY.size + 4
HEAD_SIZE = _HEAD.size + 4
HEAD_SPAN = SECTOR + HEAD_SIZE


class Identity(NamedTuple):
    home: bytes
    root_key: bytes


class Head(NamedTuple):
    home: bytes
    slots: int
    position: int  # Every key that the ledger destroys up to this entry has been overwritten.
    hash: bytes


class Mirroring(NamedTuple):
    """Zeroes in a keyring that never had a mirror."""

    token: bytes  # Random, and renewed by changes. A mirror with another token has to catch up.
    highest: int  # The number of the last mirror that was registered.


@lru_cache(maxsize=8)
def parse_mirroring(raw: bytes) -> Mirroring:
    return Mirroring._make(MIRRORING.unpack(raw.ljust(MIRRORING.size, b"\0")))


def new_file(identity: Identity, slots: int = 0) -> bytes:
    first = _twice(_IDENTITY.pack(_MAGIC, FORMAT, *identity))
    second = head_bytes(Head(identity.home, slots, 0, bytes(32)))
    return (first.ljust(HEAD_AT, b"\0") + second).ljust(SLOTS_AT, b"\0")


def head_bytes(head: Head) -> bytes:
    return _twice(_HEAD.pack(*head))


@lru_cache(maxsize=8)
def parse_head(raw: bytes) -> Head | None:
    body = _either(raw, _HEAD.size)
    head = Head(*_HEAD.unpack(body)) if body else None
    return head if head and max(head.slots, head.position) < TOO_HIGH else None


def parse_identity(raw: bytes) -> Identity | None:
    body = _either(raw, _IDENTITY.size)
    if not body or not body.startswith(_MAGIC):
        return None
    _, version, home, root_key = _IDENTITY.unpack(body)
    if version != FORMAT:
        raise KeyringError(f"The keyring has format {version}. Upgrade unghost to open it.")
    return Identity(home, root_key)


def _twice(body: bytes) -> bytes:
    copy = checked(body)
    return copy.ljust(SECTOR, b"\0") + copy


def _either(raw: bytes, size: int) -> bytes | None:
    for start in (0, SECTOR):
        copy = raw[start : start + size + 4]
        if len(copy) == size + 4 and is_whole(copy):
            return copy[:size]
    return None
