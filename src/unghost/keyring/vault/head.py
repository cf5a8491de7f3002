"""The secret that says where the keyring stands, and which of its pages changed last."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from unghost.keyring.protocol import NeedsTurn
from unghost.keyring.slots import TOO_HIGH
from unghost.keyring.vault.client import Client, Conflict

FORMAT = 1
NAME = "head"
UNCLAIMED = b"new"  # As the server: no client has ever cached a key.

_RECENT = 32
_MOST_LISTED = 16
_TRIES = 64  # Clients that lease or label change the head without the lock.


class Change(Struct, frozen=True, array_like=True):
    nonce: bytes
    pages: tuple[int, ...] | None  # On which a key was destroyed or held. None stands for any.


class VaultHead(Struct, frozen=True, kw_only=True):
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


def new_head(home: bytes, root_key: bytes, stamp: bytes) -> VaultHead:
    return VaultHead(home=home, root_key=root_key, recent=(Change(os.urandom(8), None),), stamp=stamp, server=UNCLAIMED)


def _is_possible(head: VaultHead) -> bool:
    in_range = all(0 <= number < TOO_HIGH for number in (head.slots, head.position, head.labelled))
    return in_range and bool(head.recent) and (len(head.home), len(head.root_key)) == (16, 32)


class Follower:
    """The head as this process saw it last. `outdated` is told which pages have changed since; None is any."""

    def __init__(self, client: Client, outdated: Callable[[Collection[int] | None], None]) -> None:
        self._client, self._outdated = client, outdated
        self.version, self.head = self.read()
        self.edition = self.nonce  # Changes when a key that was read before may be gone.

    @property
    def nonce(self) -> bytes:
        return self.head.recent[-1].nonce

    def refresh(self, found: tuple[int, VaultHead] | None = None) -> bool:
        """Whether the head follows from the one before. If not, it was rolled back or has moved far."""
        version, head = found or self.read()
        if head.home != self.head.home:
            raise self._client.error("now holds another home's keyring")
        nonces = [change.nonce for change in head.recent]
        follows = self.nonce in nonces
        later = [change.pages for change in head.recent[nonces.index(self.nonce) + 1 :]] if follows else [None]
        if any(pages != () for pages in later):
            self.edition = head.recent[-1].nonce
            self._outdated(None if None in later else {page for pages in later for page in pages or ()})
        self.version, self.head = version, head
        return follows

    def change(self, edit: Callable[[VaultHead], VaultHead], pages: Collection[int] | None = ()) -> None:
        listed = None if pages is None or len(pages) > _MOST_LISTED else tuple(pages)
        for _ in range(_TRIES):
            version, old, recent = (
                self.version,
                self.head,
                (*self.head.recent[1 - _RECENT :], Change(os.urandom(8), listed)),
            )
            new = replace(edit(old), recent=recent)
            try:
                self.version, self.head = self._client.write(NAME, msgspec.to_builtins(new), self.version), new
                self.edition = self.edition if listed == () else self.nonce
                return
            except Conflict:
                follows = self.refresh() or self.version >= version + _RECENT  # Others may have moved it far.
                if not follows or self.head.server not in (old.server, new.server):
                    break
        raise self._client.error("was restored, or taken over by another database, in the middle of a change")

    def count_labels(self) -> int:
        """See to it that the count grows from what it is now, and return it. Another client's step serves as well."""
        wanted = self.head.labelled + 1
        for _ in range(_TRIES):
            with suppress(Conflict):
                new = replace(self.head, labelled=wanted)
                self.version, self.head = self._client.write(NAME, msgspec.to_builtins(new), self.version), new
                return wanted
            if not self.refresh():
                break
            if self.head.labelled >= wanted:
                return self.head.labelled
        raise NeedsTurn

    def read(self) -> tuple[int, VaultHead]:
        secret = self._client.read(NAME)
        if secret is None:
            raise self._client.error("has no keyring. Nothing can be read without it, and nothing was forgotten")
        if type(found := secret.data.get("format")) is int and found > FORMAT:
            raise self._client.error(f"has a keyring of format {found}. Upgrade unghost to open it")
        try:
            head = msgspec.convert(secret.data, VaultHead)
        except msgspec.ValidationError:
            head = None
        if head is None or not _is_possible(head):
            raise self._client.error("has a keyring whose head is damaged")
        return secret.version, head
