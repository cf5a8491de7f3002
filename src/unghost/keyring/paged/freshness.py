"""When a process may use the keys that it has cached, without asking their server.

1. Every call first asks the database where it stands. A forget moves that before it returns, so
   the next call of any client reads the head, and drops the pages that changed.
2. A client of another database would not see that: an old primary that still runs, or a restored
   copy. So the head names the one run of one database whose clients may cache, each client reads
   the head at least every `Timing.trust` seconds, and whoever names another run first waits longer than that.
"""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from unghost.errors import KeyringError
from unghost.keyring.paged.head import UNCACHED, UNCLAIMED, Follower, StoredHead
from unghost.keyring.paged.pages import SLOTS
from unghost.keyring.paged.store import Timing, caught_up
from unghost.keyring.protocol import STAMP_SIZE

_EARLY = 0.7  # Of the trust, after which the head is read in the background.
_NEVER = float("-inf")


class View(NamedTuple):
    """Where the data stands."""

    tip: object  # Differs after any ledger entry, new stamp, lease or restore.
    server: bytes  # Differs after any restart, promotion or restore.
    leased: int  # No slot below this may be handed out.
    labelled: int = 0  # The head's count has been this high.
    anchor: int = 0  # The position of the last ledger entry that the head is to reach.
    epoch: str = ""  # Differs after any such entry, new stamp, policy, restart or restore.
    settled: int = 0  # The position to which a forget that has ended moved the head.


class Data(Protocol):
    """The keyring's window on the data side, which also has the lock."""

    shared: bool  # Between machines, whose ordinary writes take no lock.

    def look(self) -> View: ...
    def acquire(self, wait: bool) -> View | None: ...
    def release_on_commit(self) -> None: ...
    def release(self, *, look: bool) -> View | None: ...
    def admit_writers(self, on_commit: bool) -> bool: ...
    def exclude_writers(self) -> None: ...

    def note_leased(self, lease: range) -> bool:
        """Without the lock, refuse a lease if a later one is noted already: the keys may have been restored."""


class _Reading(NamedTuple):
    """A reading of the head on another thread, and how things stood when it began."""

    began: float
    view: View
    after: int  # The version that this process knew.
    found: tuple[int, StoredHead]


class Freshness:
    """Also the keyring's lock."""

    def __init__(self, follower: Follower, data: Data, timing: Timing) -> None:
        self._follower, self.data, self._timing = follower, data, timing
        self._checked = self._distrusted = self._used = _NEVER
        self._tip: object = None
        self._tip_when_locked: object = None
        self._nonce_when_locked = b""
        self._behind = False
        self._awaited: View | None = None
        self._reader: threading.Thread | None = None
        self._readings: deque[_Reading] = deque(maxlen=1)
        self.closed = threading.Event()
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
        stamp = head.stamp if self.data.shared else b""  # In a folder every new person changes it.
        return standing + self._follower.edition + stamp + self.view.server

    def check(self, view: View) -> None:
        """Read the head, unless it is trusted and the data stands where it did."""
        self._check(view, self._tip)
        if self._timing.lag and not self._has_reached(view) and view != self._awaited:
            caught_up(self._timing, self._follower.refresh, lambda _: self._has_reached(view))
            self._awaited, self._behind = view, self.lags(view)

    def _has_reached(self, view: View) -> bool:
        """Whether the head has the leases and the finished forgets that the data knows of. A standby's may not."""
        head = self._follower.head
        return view.leased <= head.slots and view.settled <= head.position

    def confirm(self) -> None:
        """Make sure that the head is no standby's older one, before anything is concluded from what it lacks."""
        self._follower.confirm()

    def is_trusted(self) -> bool:
        """Whether the head was read lately. For a client in use it is read in the background, before it is due."""
        if self._readings:
            began, view, after, found = self._readings.pop()
            if began > self._distrusted and self._follower.version in (after, found[0]):
                self._follower.refresh(found)
                self._checked, self._behind = began, self.lags(view)
        self._used, timing = time.monotonic(), self._timing
        age = self._used - self._checked
        if age < timing.trust and (timing.linger or age > _EARLY * timing.trust):
            self._start_reader(_EARLY * timing.trust - age)
        return age < timing.trust

    def _start_reader(self, wait: float) -> None:
        if not (self._reader and self._reader.is_alive()):
            self._reader = threading.Thread(
                target=self._read_ahead, args=(wait,), name="unghost-keys-head", daemon=True
            )
            with suppress(RuntimeError):  # No thread starts once the program is ending.
                self._reader.start()

    def _read_ahead(self, wait: float) -> None:
        while not self.closed.wait(max(wait, 0)):
            with suppress(KeyringError):  # The next call meets it, and reports it.
                before = (time.monotonic(), self.view, self._follower.version)
                self._readings.append(_Reading(*before, self._follower.read()))
            if time.monotonic() - self._used >= self._timing.linger:
                return
            wait = _EARLY * self._timing.trust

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
        """Release the lock with the commit of this turn's last transaction, unless the head has moved."""
        if self._follower.nonce == self._nonce_when_locked:
            self.data.release_on_commit()

    def distrust(self) -> None:
        self._checked, self._distrusted = _NEVER, time.monotonic()

    def _check(self, view: View, known: object) -> None:
        now = time.monotonic()
        if view.tip != known or view.server != self._follower.head.server or not self.is_trusted():
            self.distrust()
            self._follower.refresh()
            self._checked, self._behind = now, self.lags(view)
            self.is_trusted()
        self.view, self._tip = view, view.tip

    def _take_over(self, view: View) -> None:
        if self._follower.head.server not in (UNCLAIMED, UNCACHED, view.server):
            self.confirm()
        if self._follower.head.server in (UNCLAIMED, UNCACHED):
            self._follower.change(lambda head: replace(head, server=view.server))
        elif view.server != self._follower.head.server:
            self._follower.change(lambda head: replace(head, server=b""), None)
            time.sleep(self._timing.takeover)
            # The data may have lost writes without losing a ledger entry. A new stamp starts a key scan.
            self._follower.change(lambda head: replace(head, server=view.server, stamp=os.urandom(STAMP_SIZE)), None)

    def _lease_again(self, view: View) -> None:
        """Bring a restored head's leases and count of labels up to the data's, and start a key scan.

        A restored snapshot has the keys that were made ahead, but neither their labels nor that they are in use.
        """
        if self.lags(view):
            self._follower.refresh()
        if self.lags(view):
            self.confirm()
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
