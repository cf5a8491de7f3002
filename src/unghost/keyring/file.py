"""The keyring as one file of fixed-size slots. `protocol` has what each method promises."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from unghost import disk
from unghost.errors import KeyringError
from unghost.keyring import header, slots
from unghost.keyring.folder import KEYRING
from unghost.keyring.header import Head, Mirroring
from unghost.keyring.protocol import Doomed, Labelling, Lock, Traits
from unghost.keyring.slots import Cause, KeyRef, Kind, Slot, State

_FIRST_LEASE = 32
_LARGEST_LEASE = 8192


class FileKeyring:
    traits = Traits("keyring", "slots overwritten, synced and read back", 0.0, Labelling.AT_ONCE)

    def __init__(self, folder: Path, opened: disk.File | None = None) -> None:
        self.folder = folder
        self._path = str(folder / KEYRING)
        self._lease = range(0)
        self._lease_size = _FIRST_LEASE
        self._file = opened or self._open()
        try:
            identity = header.parse_identity(self._file.read(header.IDENTITY_SPAN, 0))
            if identity is None:
                raise self._error("is damaged, or is not an unghost keyring")
            self.home, self.root_key = identity
            self._id = self._file.id()
            self.head()
        except BaseException:
            self._file.close()
            raise
        self.lock: Lock = self._file.lock

    def close(self) -> None:
        self._file.close()

    def was_replaced(self) -> bool:
        return disk.file_id(self._path) != self._id

    def drop_cache(self) -> None:
        """There is none."""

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

    def glance(self) -> bytes:
        """The head's bytes, unchecked. They change with every forget."""
        return self._file.read(header.HEAD_SIZE, header.HEAD_AT)

    def stamp(self) -> bytes:
        return self._file.read(header.STAMP_SIZE, header.STAMP_AT)

    def set_stamp(self, stamp: bytes) -> None:
        self._file.write(stamp, header.STAMP_AT)

    # Reading slots

    def key(self, number: int) -> bytes | None:
        return slots.live_key(number, self._read(number)) or slots.live_key(number, self._read_again(number))

    def kept_key(self, number: int) -> bytes | None:
        return slots.kept_key(number, self._read(number)) or slots.kept_key(number, self._read_again(number))

    def keys(self, numbers: Sequence[int]) -> list[bytes | None]:
        """As `key` for each, in one read if they lie close together."""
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

    def destroy(self, doomed: Iterable[Doomed], reached: tuple[int, bytes] | None = None) -> None:
        for ref, cause, position in doomed:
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
                self._file.write_again(header.HEAD_AT)
            raise

    # For the mirrors of this file, not for the store

    def is_file_of(self, other: "FileKeyring") -> bool:
        return self._id == other._id

    def mirroring(self) -> Mirroring:
        return header.parse_mirroring(self._file.read(header.MIRRORING.size, header.MIRRORING_AT))

    def set_mirroring(self, mirroring: Mirroring) -> None:
        self._file.write(header.MIRRORING.pack(*mirroring), header.MIRRORING_AT)

    def set_head(self, head: Head) -> None:
        self._file.write(header.head_bytes(head), header.HEAD_AT)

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
        """The first read may have met a write."""
        return self._read(number)

    def _read_head(self) -> Head | None:
        return header.parse_head(self._file.read(header.HEAD_SPAN, header.HEAD_AT))

    def _error(self, problem: str) -> KeyringError:
        return KeyringError(
            f"The keyring {self._path} {problem}. Nothing can be read without it, and nothing was "
            "forgotten by this. Put this home's keyring back, or name its folder or a mirror with keys= or --keys."
        )


def _read_slots(file: disk.File, refs: list[KeyRef]) -> list[Slot]:
    return [slots.decode(ref.slot, file.read(slots.SIZE, _offset(ref.slot))) for ref in refs]


def _offset(number: int) -> int:
    return header.SLOTS_AT + number * slots.SIZE
