"""The keyring as pages on a server. That may keep a page's old versions, so a key is gone only once they are."""

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from unghost.errors import KeyringError
from unghost.keyring import slots, stray
from unghost.keyring.paged import head, pages, parallel, signing_key
from unghost.keyring.paged.freshness import Data, Freshness
from unghost.keyring.paged.head import Follower, StoredHead
from unghost.keyring.paged.pages import SLOTS, Cache, Labels, Page, Pages, Pending
from unghost.keyring.paged.store import Conflict, Copies, PageStore, caught_up
from unghost.keyring.protocol import STAMP_SIZE, Destruction, Head, Labelling, NeedsTurn, Traits
from unghost.keyring.slots import Cause, KeyRef, Kind, Slot, State

_FIRST_LEASE = 32
_USUAL_LEASE = 1024  # What a process has not used when it ends is lost to the reserve.
_LARGEST_LEASE = 8192

OLDER_VERSION = "the key server keeps an older version of a page, or does not show that it has none"


class PagedKeyring:
    def __init__(self, store: PageStore, data: Data, usual: Path | None = None) -> None:
        """`usual` is the home's own key folder, where a copy may lie from before the keys moved."""
        self.store, self.data = store, data
        self.follower = Follower(store, self._outdated)
        self.home, self.root_key = self.follower.head.home, self.follower.head.root_key
        self._usual = usual
        self._labelling = Labelling.SOON if data.shared or store.is_far else Labelling.ON_SYNC
        self.lock = Freshness(self.follower, data, store.timing)
        self._copies: tuple[int, Copies] = (0, Copies())  # With the turn in which they were read.
        self._pages = Pages(store, self.home)
        self._cache, self._labels = Cache(self._pages), Labels(self._pages, store.timing.labels)
        self._lease, self._lease_size = range(0), _FIRST_LEASE
        # By page, the turn of the lock in which it was read back, and in which its older versions were seen gone.
        self._read_in: dict[int, int] = {}
        self._clean_in: dict[int, int] = {}
        self._later: threading.Thread | None = None

    @property
    def traits(self) -> Traits:
        store = self.store
        kept = head.longest(store.address.snapshots, self.follower.head.snapshots)
        return Traits(store.name, store.how, kept, self._labelling, on_server=True, not_covered=(store.not_covered,))

    def close(self) -> None:
        self.lock.closed.set()
        if self._later:
            self._later.join()
        self._labels.close()
        self.store.close()
        if not self.data.shared:  # A server's lock goes with its session, but this one is a file of its own.
            self.data.release(look=False)

    def was_replaced(self) -> bool:
        return False

    def drop_cache(self) -> None:
        self._cache.drop(None)

    def _outdated(self, numbers: Collection[int] | None) -> None:
        self._cache.drop(numbers)
        if numbers is None:  # It may be a restored snapshot, which hands our slots out again.
            self._lease = range(0)

    # The head

    def poll_head(self) -> bytes:
        return self.lock.poll_head()

    def head(self) -> Head:
        head = self.follower.head
        return Head(head.home, head.slots, head.position, head.hash)

    def stamp(self) -> bytes:
        return self.follower.head.stamp

    def set_stamp(self, stamp: bytes) -> None:
        self.follower.change(lambda head: replace(head, stamp=stamp))

    # Copies that no forget reaches

    def declare(self, kept: float | None = None) -> None:
        """Note in the head that snapshots are kept at least so long, and as long as this client's URL says."""
        self.follower.declare(head.longest(kept, self.store.address.snapshots))

    def note_replica(self, found: Copies) -> None:
        """Declare snapshots without an end if the settings show a replica, since it stays when its rule is removed."""
        if found.replicated:
            self.declare(head.FOREVER)

    def look_for_copies(self) -> Copies:
        """Read the server's settings, once in each turn of the lock, and note a replica."""
        if not self.lock.turn or self._copies[0] != self.lock.turn:
            try:
                found = self.store.copies()
                self.note_replica(found)
            except KeyringError:
                found = Copies(unread=("replication",))
            self._copies = (self.lock.turn, found)
        return self._copies[1]

    def unread_settings(self) -> tuple[str, ...]:
        return self.look_for_copies().unread

    def stray_folder(self) -> Path | None:
        return self._usual if self._usual and stray.lies_in(self._usual, self.home) else None

    # Reading slots

    def key(self, number: int) -> bytes | None:
        return slots.live_key(number, self._raw(number))

    def kept_key(self, number: int) -> bytes | None:
        return slots.kept_key(number, self._raw(number))

    def keys(self, numbers: Sequence[int]) -> list[bytes | None]:
        self._cache.fill(self._pages_of(numbers))
        return list(map(self.key, numbers))

    def slot(self, number: int) -> Slot:
        return slots.decode(number, self._raw(number))

    def slots(self, numbers: range) -> list[Slot]:
        """Read these slots anew, with every label that has reached the server, which a cached page may lack."""
        self.sync()
        self._cache.drop({number // SLOTS for number in numbers})
        self._cache.fill(self._pages_of(numbers))
        return list(map(self.slot, numbers))

    def read_back(self, refs: list[KeyRef]) -> list[Slot]:
        due = self._not_in_this_turn(self._read_in, refs)
        self._cache.drop(due)
        self._cache.fill(due)
        self._read_in |= dict.fromkeys(due, self.lock.turn)
        return [self.slot(ref.slot) for ref in refs]

    def unconfirmed(self, refs: list[KeyRef]) -> tuple[str, ...]:
        doubtful = self._not_in_this_turn(self._clean_in, refs)
        self._cache.drop(doubtful)
        gone = parallel.each(lambda number: self._destroy_older(number, self._pages.fetch(number)), doubtful)
        left = stray.behind(folder, self, refs) if refs and (folder := self.stray_folder()) else ()
        return left if all(gone.values()) else (OLDER_VERSION, *left)

    def mirrors(self) -> int:
        return 0

    def abandoned(self) -> int:
        return 0

    def _raw(self, number: int) -> bytes:
        if number // SLOTS >= self.follower.head.pages and not self.lock.turn:
            # Another client may have made the page since this call began.
            caught_up(self.store.timing, self.follower.refresh, lambda _: number // SLOTS < self.follower.head.pages)
        return self._cache.get(number // SLOTS).slot(number) if 0 <= number // SLOTS < self.follower.head.pages else b""

    def _pages_of(self, numbers: Iterable[int]) -> list[int]:
        return [page for page in {number // SLOTS for number in numbers} if 0 <= page < self.follower.head.pages]

    def _not_in_this_turn(self, done: dict[int, int], refs: list[KeyRef]) -> list[int]:
        turn = self.lock.turn
        return [page for page in self._pages_of(ref.slot for ref in refs) if not turn or done.get(page) != turn]

    # Handing out keys

    def take(self, count: int) -> tuple[int, list[bytes]]:
        while True:
            if not self._lease:
                self._extend(min(max(count, self._lease_size), _LARGEST_LEASE))
                self._lease_size = min(2 * self._lease_size, _USUAL_LEASE)
            run = self._lease[:count]
            keys = slots.unused_keys(run.start, b"".join(map(self._raw, run)))
            self._lease = self._lease[len(keys) or 1 :]
            if keys:
                return run.start, keys

    def pass_over(self, count: int) -> None:
        self._extend(max(count - self.follower.head.slots, 0))
        self._lease = range(0)

    def _extend(self, count: int) -> None:
        def leased(head: StoredHead) -> StoredHead:
            stop = max(head.slots, self.lock.view.leased) + count
            wanted = -(-(stop + self.store.address.reserve) // SLOTS)
            parallel.each(self._create, range(head.pages, wanted))
            return replace(head, slots=stop, pages=max(head.pages, wanted))

        if self.data.shared and not self.lock.turn:
            self._require_sound()
        self.follower.change(leased)
        lease = range(self.follower.head.slots - count, self.follower.head.slots)
        if not self.data.note_leased(lease):
            raise NeedsTurn
        self._lease = lease

    def _create(self, number: int) -> Page:
        return self._pages.create(number, slots.fresh(range(number * SLOTS, (number + 1) * SLOTS)))

    def _require_sound(self) -> None:
        """Without the lock, change no head that was restored, since that could hide the restore."""
        if not self.follower.refresh() or self.lock.lags(self.lock.view) or not self.lock.is_sound():
            self.lock.distrust()
            raise NeedsTurn

    def label(self, start: int, kind: Kind, tags: Sequence[bytes]) -> None:
        numbered = enumerate(tags, start)
        self._labels.add([Pending(n, self.slot(n).id, slots.label_bytes(n, kind, tag)) for n, tag in numbered])
        if self._labelling is Labelling.SOON:
            self._labels.send_soon()

    def sync(self) -> None:
        self._labels.send()

    def sync_counted(self) -> int:
        """Sync without the lock or a new stamp. By the count that this returns, the data can tell an older snapshot."""

        def count() -> int:
            self._require_sound()
            return self.follower.count_labels()

        return parallel.both(count, self._labels.send)[0]

    # Destroying keys

    def destroy(self, to_destroy: Iterable[Destruction], reached: tuple[int, bytes] | None = None) -> None:
        """Write each page once. If the server keeps an older version, `unconfirmed` says so."""
        grouped = pages.by_page(to_destroy, lambda key: key.ref.slot)
        numbers = [number for number in grouped if number < self.follower.head.pages]
        try:
            parallel.each(lambda number: self._overwrite(number, grouped[number]), numbers)
            if numbers or (reached and reached != self.head()[2:]):
                self.follower.change(partial(_reaching, reached), numbers)
        except BaseException:
            self.lock.distrust()
            raise

    def destroy_later(self, keys: list[Destruction]) -> None:
        """Overwrite keys that open nothing any more, from another thread. No cache needs to hear of it."""
        grouped = pages.by_page(keys, lambda key: key.ref.slot)

        def overwrite(number: int) -> None:
            page = self._pages.change(number, lambda _, raw: _mark(grouped[number], raw))
            self._pages.destroy_older(number, page, first_try=True)

        def work(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            with suppress(KeyringError):
                parallel.each(overwrite, grouped)

        thread = threading.Thread(target=work, args=(self._later,), name="unghost-keys-later", daemon=False)
        with suppress(RuntimeError):  # No thread starts once the program is ending.
            thread.start()
            self._later = thread

    def _overwrite(self, number: int, keys: list[Destruction]) -> bool:
        marked_already: list[Destruction] = []  # By an earlier try, which may have failed halfway.

        def edit(page: Page, raw: bytearray) -> None:
            self._labels.take_along(number, page, raw)
            marked_already.extend(_mark(keys, raw))

        self._cache.drop([number])
        self._read_in.pop(number, None)
        self._clean_in.pop(number, None)
        page = self._pages.change(number, edit)
        return self._destroy_older(number, page, first_try=not marked_already)

    def _destroy_older(self, number: int, page: Page, *, first_try: bool = False) -> bool:
        if gone := self._pages.destroy_older(number, page, first_try=first_try):
            self._clean_in[number] = self.lock.turn
        return gone


def _mark(keys: list[Destruction], raw: bytearray) -> list[Destruction]:
    """Put these keys' markers on a page. Returns those that needed none."""
    needless = []
    for key in keys:
        if content := _marked(key, pages.get(raw, key.ref.slot)):
            pages.put(raw, key.ref.slot, content)
        else:
            needless.append(key)
    return needless


def _marked(key: Destruction, raw: bytes) -> bytes | None:
    slot = slots.decode(key.ref.slot, raw)
    if key.cause is Cause.HELD:
        live = slots.live_key(key.ref.slot, raw)
        return slots.held(key.ref.slot, live) if live and slot.id == key.ref.id else None
    due = slot.state is State.DAMAGED or (slot.id == key.ref.id and slot.state is not State.DESTROYED)
    return slots.marker(*key) if due else None


def _reaching(reached: tuple[int, bytes] | None, head: StoredHead) -> StoredHead:
    """Move the head to this entry, but never backwards: a client that lost the lock unawares may still get here."""
    return replace(head, position=reached[0], hash=reached[1]) if reached and reached[0] >= head.position else head


def create_keyring(store: PageStore) -> None:
    """Make a keyring, replacing nothing that exists. The head comes last, so it marks a finished one."""
    # In this order, since another client may be making the keyring right now.
    if store.read(pages.page_name(0)) and not store.read(head.NAME):
        raise store.error("holds part of a keyring. For a new home, use another path")
    store.require_fit(new=True)
    with suppress(Conflict):
        signing_key.write(store, (Ed25519PrivateKey.generate(), ()), 0)
    with suppress(Conflict):
        new = head.new_head(os.urandom(16), os.urandom(32), bytes(STAMP_SIZE))
        store.write(head.NAME, msgspec.to_builtins(replace(new, snapshots=store.address.snapshots)), 0)
