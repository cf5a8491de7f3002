"""The keyring as one file: a header, then fixed-size slots. `protocol` has what each method promises."""

import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from unghost import disk
from unghost.errors import KeyringError
from unghost.keyring import protocol, slots
from unghost.keyring.protocol import STAMP_SIZE, Destruction, Head, Labelling, Lock, Traits
from unghost.keyring.slots import TOO_HIGH, Cause, KeyRef, Kind, Slot, State, checked, is_whole

_FIRST_LEASE = 32
_LARGEST_LEASE = 8192

KEYRING = "keyring"


FORMAT = 1
SECTOR = 512
HEAD_AT = 4096
STAMP_AT = HEAD_AT + 2 * SECTOR
MIRRORING_AT = STAMP_AT + STAMP_SIZE
MIRRORING = struct.Struct("<16sB")
SLOTS_AT = 8192

_MAGIC = b"unghost keyring\n"
_IDENTITY = struct.Struct("<16sI16s32s")
_HEAD = struct.Struct("<16sQQ32s")

IDENTITY_SPAN = SECTOR + _IDENTITY.size + 4
HEAD_SIZE = _HEAD.size + 4
HEAD_SPAN = SECTOR + HEAD_SIZE


# The first two pages of a keyring file. The layout is in docs/design/formats.md.
#
# The identity never changes and has a page to itself. The head changes with every forget. Both
# are stored twice, in different sectors, because losing either would cost the whole keyring.


class Identity(NamedTuple):
    home: bytes
    root_key: bytes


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


# The file


class FileKeyring:
    traits = Traits("keyring", "slots overwritten, synced and read back", 0.0, Labelling.AT_ONCE)

    def __init__(self, folder: Path, opened: disk.File | None = None) -> None:
        self.folder = folder
        self._path = str(folder / KEYRING)
        self._lease = range(0)
        self._lease_size = _FIRST_LEASE
        self._file = opened or self._open()
        try:
            identity = parse_identity(self._file.read(IDENTITY_SPAN, 0))
            if identity is None:
                raise self._error("is damaged, or is not an unghost keyring")
            self.home, self.root_key = identity
            self.file_id = self._file.id()
            self.head()
        except BaseException:
            self._file.close()
            raise
        self.lock: Lock = self._file.lock

    def close(self) -> None:
        self._file.close()

    def was_replaced(self) -> bool:
        return disk.file_id(self._path) != self.file_id

    def drop_cache(self) -> None:
        """Do nothing, since a file's keys are not cached."""

    # The header

    def head(self) -> Head:
        head = self._read_head() or self._read_head()  # Twice: the first may have met a write.
        if head is not None and head.home != self.home:
            raise self._error("was overwritten by another home's")
        if self._file.size() < _offset(head.slots if head else 0):
            raise self._error("is shorter than it should be")
        if head is None:
            raise self._error("has a damaged header")
        return head

    def poll_head(self) -> bytes:
        """Read the head's bytes, unchecked. They change with every forget."""
        return self._file.read(HEAD_SIZE, HEAD_AT)

    def stamp(self) -> bytes:
        return self._file.read(protocol.STAMP_SIZE, STAMP_AT)

    def set_stamp(self, stamp: bytes) -> None:
        self._file.write(stamp, STAMP_AT)

    # Reading slots

    def key(self, number: int) -> bytes | None:
        return slots.live_key(number, self._read(number)) or slots.live_key(number, self._read_again(number))

    def kept_key(self, number: int) -> bytes | None:
        return slots.kept_key(number, self._read(number)) or slots.kept_key(number, self._read_again(number))

    def keys(self, numbers: Sequence[int]) -> list[bytes | None]:
        """Return the live key of each slot, in one read if they lie close together."""
        first, last = min(numbers, default=0), max(numbers, default=0)
        if last - first > 16 * len(numbers):
            return [self.key(number) for number in numbers]
        raw, size = self._read(first, last + 1 - first), slots.SIZE
        return [slots.live_key(n, raw[(n - first) * size : (n + 1 - first) * size]) or self.key(n) for n in numbers]

    def slot(self, number: int) -> Slot:
        slot = slots.decode(number, self._read(number))
        return slots.decode(number, self._read_again(number)) if slot.state is State.DAMAGED else slot

    def slots(self, numbers: range) -> list[Slot]:
        raw = self._read(numbers.start, len(numbers))
        size = slots.SIZE
        return [slots.decode(n, raw[i * size : (i + 1) * size]) for i, n in enumerate(numbers)]

    def read_back(self, refs: list[KeyRef]) -> list[Slot]:
        """Read from the file that is at the path now, which may not be the one we wrote."""
        found = _read_slots(self._file, refs)
        if not self.was_replaced():
            return found
        with closing(disk.File(self._path, os.O_RDONLY)) as file:
            return _read_slots(file, refs)

    def unconfirmed(self, refs: list[KeyRef]) -> tuple[str, ...]:
        return ()

    def unread_settings(self) -> tuple[str, ...]:
        return ()

    def stray_folder(self) -> Path | None:
        return None

    def mirrors(self) -> int:
        return 0

    def abandoned(self) -> int:
        return 0

    # Handing out keys

    def take(self, count: int) -> tuple[int, list[bytes]]:
        while True:
            if not self._lease:
                self._extend()
            run = self._lease[:count]
            # An older copy written over this file can have leased our slots to someone else.
            keys = slots.unused_keys(run.start, self._read(run.start, len(run)))
            self._lease = self._lease[len(keys) or 1 :]
            if keys:
                return run.start, keys

    def label(self, start: int, kind: Kind, tags: Sequence[bytes]) -> None:
        self._file.write(slots.labelled(start, self._read(start, len(tags)), kind, tags), _offset(start))

    def sync(self) -> None:
        self._file.sync()

    def pass_over(self, count: int) -> None:
        while self.head().slots < count:
            self._extend()
        self._lease = range(0)

    def _extend(self) -> None:
        count = self.head().slots
        lease = range(count, count + self._lease_size)
        self.append(slots.fresh(lease), lease)
        self._lease, self._lease_size = lease, min(2 * self._lease_size, _LARGEST_LEASE)

    # Destroying keys

    def destroy(self, to_destroy: Iterable[Destruction], reached: tuple[int, bytes] | None = None) -> None:
        for ref, cause, position in to_destroy:
            slot = self.slot(ref.slot)
            # A marker is written again: after a failed sync it may be in the page cache alone.
            if cause is Cause.HELD:
                key = slots.intact_key(ref, self._read(ref.slot)) or (slot.id == ref.id and self.kept_key(ref.slot))
                if key:
                    self._file.write(slots.held(ref.slot, key), _offset(ref.slot))
            elif slot.id == ref.id or slot.state is State.DAMAGED:
                self._file.write(slots.marker(ref, cause, position), _offset(ref.slot))
        if reached:
            self.set_head(Head(self.home, self.head().slots, *reached))
        self.sync_markers()

    def sync_markers(self) -> None:
        try:
            self._file.sync()
        except OSError:
            with suppress(OSError):
                self._file.write_again(HEAD_AT)
            raise

    # For the mirrors of this file, not for the store

    def is_file_of(self, other: "FileKeyring") -> bool:
        return self.file_id == other.file_id

    def mirroring(self) -> Mirroring:
        return parse_mirroring(self._file.read(MIRRORING.size, MIRRORING_AT))

    def set_mirroring(self, mirroring: Mirroring) -> None:
        self._file.write(MIRRORING.pack(*mirroring), MIRRORING_AT)

    def set_head(self, head: Head) -> None:
        self._file.write(head_bytes(head), HEAD_AT)

    def raw(self, numbers: range) -> bytes:
        return self._read(numbers.start, len(numbers))

    def put_raw(self, start: int, raw: bytes) -> None:
        self._file.write(raw, _offset(start))

    def append(self, raw: bytes, numbers: range) -> None:
        head = self.head()
        self.put_raw(numbers.start, raw)
        self._file.sync()  # First, or a power cut could leave a head that counts slots the file lacks.
        self.set_head(head._replace(slots=numbers.stop))
        self._file.sync()

    def _open(self) -> disk.File:
        try:
            return disk.File(self._path)
        except FileNotFoundError:
            raise self._error("is missing") from None
        except OSError as error:
            raise disk.failure(f"open {self._path} for reading and writing", error) from None

    def _read(self, start: int, count: int = 1) -> bytes:
        return self._file.read(count * slots.SIZE, _offset(start))

    def _read_again(self, number: int) -> bytes:
        """Read a slot once more, since the first read may have met a write."""
        return self._read(number)

    def _read_head(self) -> Head | None:
        return parse_head(self._file.read(HEAD_SPAN, HEAD_AT))

    def _error(self, problem: str) -> KeyringError:
        return KeyringError(
            f"The keyring {self._path} {problem}. Nothing can be read without it, and nothing was "
            "forgotten by this. Put this home's keyring back, or name its folder or a mirror with keys= or --keys."
        )


def _read_slots(file: disk.File, refs: list[KeyRef]) -> list[Slot]:
    return [slots.decode(ref.slot, file.read(slots.SIZE, _offset(ref.slot))) for ref in refs]


def _offset(number: int) -> int:
    return SLOTS_AT + number * slots.SIZE
