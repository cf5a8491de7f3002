"""What the store needs of a keyring, wherever it keeps its slots.

1. A key is durable before it is handed out, and no slot is handed out twice.
2. A key is overwritten only by naming its id, so a stale slot number cannot hit a bystander.
3. What cannot be read is damaged or missing. Only an explicit marker means destroyed.

Everything that writes expects the caller to hold `lock`. Only in a cluster can keys be taken and labelled without it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from unghost.keyring.slots import Cause, KeyRef, Kind, Slot

STAMP_SIZE = 16


class NeedsTurn(Exception):
    """What was tried without the home's lock must be done with it. Nothing was stored."""


class Head(NamedTuple):
    home: bytes
    slots: int
    position: int  # Every key that the ledger destroys up to this entry has been overwritten.
    hash: bytes


class Destruction(NamedTuple):
    """A key to destroy, and what its marker will say."""

    ref: KeyRef
    cause: Cause
    position: int


class Lock(Protocol):
    def acquire(self, wait: bool) -> bool: ...
    def release(self) -> None: ...


class Labelling(Enum):
    """When the label of a record's key reaches other processes."""

    AT_ONCE = auto()
    ON_SYNC = auto()
    SOON = auto()  # Without a sync and without a new stamp, so a write makes no call to the keyring's server.


class Traits(NamedTuple):
    name: str  # In a receipt: which copy, and how a key is destroyed there.
    how: str
    snapshots: float | None  # For how long the keys' storage keeps copies of itself. None if nobody has said.
    labelling: Labelling
    on_server: bool = False
    not_covered: tuple[str, ...] = ()


class Keyring(Protocol):
    home: bytes
    root_key: bytes

    @property
    def traits(self) -> Traits: ...
    @property
    def lock(self) -> Lock: ...
    def close(self) -> None: ...
    def was_replaced(self) -> bool: ...

    def poll_head(self) -> bytes:
        """Return bytes that change with every forget. Every call begins with this."""

    def drop_cache(self) -> None:
        """Forget what is cached, so that a thorough check sees what somebody changed by hand."""

    def head(self) -> Head: ...
    def stamp(self) -> bytes: ...
    def set_stamp(self, stamp: bytes) -> None: ...

    def key(self, number: int) -> bytes | None:
        """Return the key in a slot, if it is live. `slot` tells why it is not."""

    def kept_key(self, number: int) -> bytes | None:
        """Return the key in a slot, live or held. Only an export and the handling of holds may use this."""

    def keys(self, numbers: Sequence[int]) -> list[bytes | None]: ...
    def slot(self, number: int) -> Slot: ...
    def slots(self, numbers: range) -> list[Slot]: ...

    def take(self, count: int) -> tuple[int, list[bytes]]:
        """Take a run of 1 to `count` unused slots. Returns where it starts, and its keys."""

    def pass_over(self, count: int) -> None:
        """Never hand out a slot below this number, because a lost keyring did."""

    def label(self, start: int, kind: Kind, tags: Sequence[bytes]) -> None: ...
    def sync(self) -> None: ...

    def destroy(self, to_destroy: Iterable[Destruction], reached: tuple[int, bytes] | None = None) -> None:
        """Overwrite keys or mark them as held, and note the ledger entry that this reaches, durably."""

    def read_back(self, refs: list[KeyRef]) -> list[Slot]:
        """Read these slots from the storage as it is now, past every cache."""

    def unconfirmed(self, refs: list[KeyRef]) -> tuple[str, ...]:
        """Name the other live copies that are away, or on which one of these keys is less forgotten than here."""

    def unread_settings(self) -> tuple[str, ...]:
        """Look for copies in the storage's settings, once a turn. Returns those that could not be read."""

    def stray_folder(self) -> Path | None:
        """Return the home's own key folder, if it has a copy of this keyring that no forget reaches."""

    def mirrors(self) -> int:
        """Count the mirrors that are present. `unconfirmed` names the others."""

    def abandoned(self) -> int:
        """Count the mirrors that the owner declared gone. Nothing was checked on those."""


@contextmanager
def locked(keyring: Keyring) -> Iterator[None]:
    keyring.lock.acquire(wait=True)
    try:
        yield
    finally:
        keyring.lock.release()
