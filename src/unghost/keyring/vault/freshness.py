"""When a process may use the keys that it has cached, without asking Vault.

1. Every call first asks the database where it stands. A forget moves that before it returns, so
   the next call of any client reads Vault's head, and drops the pages that changed.
2. A client of another database would not see that: an old primary that still runs, or a restored
   copy. So the head names the one run of one database whose clients may cache, each client reads
   the head at least every `TRUST` seconds, and whoever names another run first waits longer than that.
"""

import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from unghost.errors import KeyringError
from unghost.keyring.protocol import STAMP_SIZE
from unghost.keyring.vault.head import UNCLAIMED, Follower, VaultHead
from unghost.keyring.vault.pages import SLOTS

TRUST = 0.25
_EARLY = 0.7
TAKEOVER = 1.0  # Also long enough for the labels that other clients still had to send.


class View(NamedTuple):
    """Where the data stands."""

    tip: object  # Differs after any ledger entry, new stamp, lease or restore.
    server: bytes  # Differs after any restart, promotion or restore.
    leased: int  # No slot below this may be handed out.
    labelled: int = 0  # The head's count has been this high.
    anchor: int = 0  # The position of the last ledger entry that the head is to reach.
    epoch: str = ""  # Differs after any such entry, new stamp, policy, restart or restore.


class Data(Protocol):
    """The keyring's window on the data side, which also has the lock."""

    shared: bool  # If not, its `tip` always differs, so nothing is used from the cache unchecked.

    def look(self) -> View: ...
    def acquire(self, wait: bool) -> View | None: ...
    def release_on_commit(self) -> None: ...
    def release(self, *, look: bool) -> View | None: ...
    def admit_writers(self, on_commit: bool) -> bool: ...
    def exclude_writers(self) -> None: ...

    def note_leased(self, lease: range) -> bool:
        """Without the lock, refuse a lease if a later one is noted already: Vault may have been restored."""


class _ReadAhead:
    """A reading of the head on another thread. It counts only if the head was not read or changed meanwhile."""

    def __init__(self, follower: Follower, view: View, checked: float) -> None:
        self.began, self.view, self.after = time.monotonic(), view, (checked, follower.version)
        self.found: list[tuple[int, VaultHead]] = []
        self.thread = threading.Thread(target=self._read, args=(follower,), name="unghost-vault-head", daemon=True)
        self.thread.start()

    def _read(self, follower: Follower) -> None:
        with suppress(KeyringError):  # The next call meets it, and reports it.
            self.found.append(follower.read())


class Freshness:
    """Also the keyring's lock."""

    def __init__(self, follower: Follower, data: Data) -> None:
        self._follower, self.data = follower, data
        self._checked = -TRUST
        self._tip: object = None
        self._tip_when_locked: object = None
        self._nonce_when_locked = b""
        self._behind = False
        self._ahead: _ReadAhead | None = None
        self.view = View(None, b"", 0)
        self.turn = 0  # Counts the times that the lock was taken, and is 0 without it.
        self._turns = 0

    def poll_head(self) -> bytes:
        if not self.turn:
            self.check(self.data.look())
        return self.edition()

    def edition(self) -> bytes:
        """Writers go on between a forget's first step and its second, so the data's side of it counts too."""
        head, position = self._follower.head, self._follower.head.position
        standing = b"%d/%d/%d/" % (position, max(position, self.view.anchor), self._behind)
        return standing + self._follower.edition + head.stamp + self.view.server

    def check(self, view: View) -> None:
        """Read Vault's head, unless it is trusted and the data stands where it did."""
        self._check(view, self._tip)

    def is_trusted(self) -> bool:
        """Whether the head was read lately. For a busy client it is read again in the background, before it is due."""
        if self._ahead and not (ahead := self._ahead).thread.is_alive():
            self._ahead = None
            if ahead.found and ahead.after == (self._checked, self._follower.version):
                self._follower.refresh(ahead.found[0])
                self._checked, self._behind = ahead.began, self.lags(ahead.view)
        age = time.monotonic() - self._checked
        if _EARLY * TRUST < age < TRUST and not self._ahead:
            with suppress(RuntimeError):  # No thread starts once the program is ending.
                self._ahead = _ReadAhead(self._follower, self.view, self._checked)
        return age < TRUST

    def is_sound(self) -> bool:
        """Whether the head that was read last names this database, and has all the leases and labels that it notes."""
        return self._follower.head.server == self.view.server and not self._behind

    def lags(self, view: View) -> bool:
        return view.leased > self._follower.head.slots or view.labelled > self._follower.head.labelled

    def acquire(self, wait: bool) -> bool:
        if self.turn:
            return True
        view = self.data.acquire(wait)
        if view is None:
            return False
        try:
            # A tip that was seen without the lock may be from the middle of somebody's change.
            self._check(view, self._tip_when_locked)
            self._nonce_when_locked = self._follower.nonce
            self._take_over(view)
            self._lease_again(view)
        except BaseException:
            self.data.release(look=False)
            raise
        self.turn = self._turns = self._turns + 1
        return True

    def release(self) -> None:
        if self.turn:
            # With the head as it was, an older tip costs at most one needless look at it.
            moved, self.turn = self._follower.nonce != self._nonce_when_locked, 0
            view = self.data.release(look=moved)
            self._tip = self._tip_when_locked = view.tip if view else None if moved else self.view.tip

    def release_on_commit(self) -> None:
        """The transaction that is open is the last change of this turn."""
        if self._follower.nonce == self._nonce_when_locked:
            self.data.release_on_commit()

    def distrust(self) -> None:
        self._checked = -TRUST

    def _check(self, view: View, known: object) -> None:
        now = time.monotonic()
        if view.tip != known or view.server != self._follower.head.server or now - self._checked >= TRUST:
            self.distrust()
            self._follower.refresh()
            self._checked, self._behind = now, self.lags(view)
        self.view, self._tip = view, view.tip

    def _take_over(self, view: View) -> None:
        if self._follower.head.server == UNCLAIMED:
            self._follower.change(lambda head: replace(head, server=view.server))
        elif view.server != self._follower.head.server:
            self._follower.change(lambda head: replace(head, server=b""), None)
            time.sleep(TAKEOVER)
            # The data may have lost writes without losing a ledger entry. A new stamp starts a key scan.
            self._follower.change(lambda head: replace(head, server=view.server, stamp=os.urandom(STAMP_SIZE)), None)

    def _lease_again(self, view: View) -> None:
        """A restored snapshot has the keys that were made ahead, but neither their labels nor that they are in use."""
        if self.lags(view):
            self._follower.refresh()
        head = self._follower.head
        if (leased := min(view.leased, head.pages * SLOTS)) > head.slots or view.labelled > head.labelled:
            self._follower.change(
                lambda head: replace(
                    head,
                    slots=max(head.slots, leased),
                    labelled=max(head.labelled, view.labelled),
                    stamp=os.urandom(STAMP_SIZE),
                )
            )
        self._behind = self.lags(view)
