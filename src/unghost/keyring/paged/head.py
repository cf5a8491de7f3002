"""The secret that says where the keyring stands, and which of its pages changed last."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from unghost.errors import KeyringError
from unghost.keyring.paged.store import Conflict, PageStore, caught_up
from unghost.keyring.protocol import NeedsTurn
from unghost.keyring.slots import TOO_HIGH

FORMAT = 1
NAME = "head"
UNCLAIMED = b"new"  # As the server: no client has ever cached a key.
UNCACHED = b"folder"  # Likewise, from a release whose clients read the head at every call.
FOREVER = 1e12  # As the time for which snapshots are kept: there is a replica.
LEAVING = "leaving"  # The field of a head that a move has wrapped, or has left behind.

_RECENT = 32
_MOST_LISTED = 16
_TRIES = 64  # Clients that lease or label change the head without the lock.


class Change(Struct, frozen=True, array_like=True):
    nonce: bytes
    pages: tuple[int, ...] | None  # On which a key was destroyed or held. None stands for any.


class StoredHead(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    home: bytes
    root_key: bytes
    recent: tuple[Change, ...]  # Oldest first.
    stamp: bytes
    server: bytes  # The run of the database whose clients may cache keys.
    slots: int = 0  # Handed out.
    pages: int = 0  # Made.
    position: int = 0
    hash: bytes = bytes(32)
    signer: int = 0  # Counts rotations.
    labelled: int = 0  # Grows when labels are synced without a new stamp.
    snapshots: float | None = None  # The longest that they were declared to be kept.


def longest(*declared: float | None) -> float | None:
    return max((kept for kept in declared if kept is not None), default=None)


def new_head(home: bytes, root_key: bytes, stamp: bytes) -> StoredHead:
    return StoredHead(
        home=home, root_key=root_key, recent=(Change(os.urandom(8), None),), stamp=stamp, server=UNCLAIMED
    )


def _is_possible(head: StoredHead) -> bool:
    in_range = all(0 <= number < TOO_HIGH for number in (head.slots, head.position, head.labelled))
    return in_range and bool(head.recent) and (len(head.home), len(head.root_key)) == (16, 32)


class Follower:
    """The head as this process saw it last. `outdated` is told which pages have changed since; None is any."""

    def __init__(self, store: PageStore, outdated: Callable[[Collection[int] | None], None]) -> None:
        self._store, self._outdated = store, outdated
        self.version, self.head = self.read()
        self.edition = self.nonce  # Changes when a key that was read before may be gone.

    @property
    def nonce(self) -> bytes:
        return self.head.recent[-1].nonce

    def refresh(self, found: tuple[int, StoredHead] | None = None) -> bool:
        """Whether the head follows from the one before. If not, it was rolled back or has moved far."""
        version, head = found or self.read()
        if head.home != self.head.home:
            raise self._store.error("now holds another home's keyring")
        nonces = [change.nonce for change in head.recent]
        follows = self.nonce in nonces
        later = [change.pages for change in head.recent[nonces.index(self.nonce) + 1 :]] if follows else [None]
        if any(pages != () for pages in later):
            self.edition = head.recent[-1].nonce
            self._outdated(None if None in later else {page for pages in later for page in pages or ()})
        self.version, self.head = version, head
        return follows

    def change(self, edit: Callable[[StoredHead], StoredHead], pages: Collection[int] | None = ()) -> None:
        listed = None if pages is None or len(pages) > _MOST_LISTED else tuple(pages)
        for _ in range(_TRIES):
            version, old, recent = (
                self.version,
                self.head,
                (*self.head.recent[1 - _RECENT :], Change(os.urandom(8), listed)),
            )
            new = replace(edit(old), recent=recent)
            try:
                self._write(new)
                self.edition = self.edition if listed == () else self.nonce
                return
            except Conflict:
                follows = self.refresh() or self.version >= version + _RECENT  # Others may have moved it far.
                if not follows or self.head.server not in (old.server, new.server):
                    break
        raise self._store.error("was restored, or taken over by another database, in the middle of a change")

    def confirm(self) -> None:
        """Prove that the head is the current one by writing it as it is, since no standby answers a write."""
        if not self._store.timing.lag:
            return
        for _ in range(_TRIES):
            version = self.version
            with suppress(Conflict):
                with suppress(KeyringError):  # Whatever needs to write next reports it.
                    self._write(self.head)
                return
            self.refresh()
            if self.version == version:
                break
        raise self._store.error("answers with a head that is out of date. Send requests to the active node")

    def count_labels(self) -> int:
        """See to it that the count grows from what it is now, and return it. Another client's step serves as well."""
        wanted = self.head.labelled + 1
        for _ in range(_TRIES):
            with suppress(Conflict):
                self._write(replace(self.head, labelled=wanted))
                return wanted
            if not self.refresh():
                break
            if self.head.labelled >= wanted:
                return self.head.labelled
        raise NeedsTurn

    def declare(self, kept: float | None) -> None:
        """Lengthen the time for which snapshots are kept. This needs no lock, since it leaves the rest as it is."""
        for _ in range(_TRIES):
            if longest(kept, self.head.snapshots) == self.head.snapshots:
                return
            try:
                self._write(replace(self.head, snapshots=kept))
            except Conflict:
                self.refresh()
        raise self._store.error("has a head that keeps changing")

    def declare_only(self, kept: float) -> None:
        self.change(lambda head: replace(head, snapshots=kept))

    def _write(self, new: StoredHead) -> None:
        self.version, self.head = self._store.write(NAME, msgspec.to_builtins(new), self.version), new

    def read(self) -> tuple[int, StoredHead]:
        secret = caught_up(self._store.timing, lambda: self._store.read(NAME))
        if secret is None:
            raise self._store.error("has no keyring. Nothing can be read without it, and nothing was forgotten")
        if type(found := secret.data.get("format")) is int and found > FORMAT:
            raise self._store.error(f"has a keyring of format {found}. Upgrade unghost to open it")
        if "arriving" in secret.data:
            undone = "was left empty by a move that was undone. For a new home, use another path"
            raise self._store.error("is waiting for a move. Run that again" if secret.data["arriving"] else undone)
        if LEAVING in secret.data:
            raise self._store.error(str(secret.data.get("told")))
        try:
            head = msgspec.convert(secret.data, StoredHead)
        except msgspec.ValidationError:
            head = None
        if head is None or not _is_possible(head):
            raise self._store.error("has a keyring whose head is damaged")
        return secret.version, head
