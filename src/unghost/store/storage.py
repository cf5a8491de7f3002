"""A home's data and keys, open together: the transaction that spans them, and the cache of group keys."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar, cast

from unghost.errors import KeyringError, StorageError
from unghost.keyring.paged.freshness import Freshness
from unghost.keyring.protocol import STAMP_SIZE, Destruction, Keyring, Labelling, NeedsTurn
from unghost.keyring.slots import Cause, KeyRef, Kind, key_id
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.ledger.receipts import Signer
from unghost.rules.policy import Policy
from unghost.store.engines.protocol import Engine
from unghost.store.policy_source import PolicySource
from unghost.store.sql.journal import Journal, LedgerState, destructions
from unghost.store.sql.tables import Change, GroupRow, Tables

_K = TypeVar("_K")
_V = TypeVar("_V")
_LIMIT = 10_000
GROUPS = (Kind.NAMESPACE, Kind.SUBJECT)

GroupName = tuple[Kind, tuple[str, ...]]
Address = tuple[tuple[str, ...], tuple[str, ...]]  # A write's namespace and subjects.


# What a process remembers about namespaces and subjects between calls.
#
# Records and their own keys are never cached. What is here lasts only while the keyring's head
# stays the same, and every forget moves the head before it returns.


class GroupKey(NamedTuple):
    row: GroupRow
    key: bytes


class Placement(NamedTuple):
    """All that a new record needs from its namespace and subjects."""

    tag_key: bytes
    slots: list[int]
    keys: list[bytes]
    packed: bytes


class Gate(NamedTuple):
    blocked: bool
    forgotten_at: int


class Space(NamedTuple):
    """Vectors can be compared if they have one size and, as far as is known, come from one model."""

    dimensions: int
    model: bytes | None


class Listing(NamedTuple):
    """The namespaces that have records of their own, or the subjects, and perhaps some that have none left."""

    names: list[tuple[str, ...]]  # In order.
    samples: dict[tuple[str, ...], int]  # The slot of a record that was at or below each.
    seen: Change
    is_whole: bool  # Each namespace had a record that opened.


class Order(NamedTuple):
    """The keys of a large namespace's own records, and perhaps some that are no longer live."""

    keys: list[str]  # In order.
    seen: Change
    since: float  # What had expired by this time under this policy is left out.
    policy: Policy


class GroupCache:
    def __init__(self) -> None:
        self.head = b""
        self.paths: dict[GroupName, list[GroupKey]] = {}
        self.keys: dict[bytes, list[bytes]] = {}  # By a row's packed groups.
        self.placements: dict[Address, Placement] = {}
        self.gates: dict[Address, Gate] = {}
        self.spaces: dict[tuple[str, ...], Space] = {}  # By top-level namespace.
        self.listings: dict[tuple[str, ...], Listing] = {}  # By the namespace that each is of.
        self.subjects: dict[tuple[str, ...], Listing] = {}  # Likewise.
        self.orders: dict[tuple[str, ...], Order] = {}  # Likewise.

    def require(self, head: bytes) -> None:
        if head != self.head:
            self.clear()
            self.head = head

    def clear(self) -> None:
        for known in (self.paths, self.keys, self.placements, self.gates, self.spaces):
            known.clear()
        for listed in (self.listings, self.subjects, self.orders):
            listed.clear()


def keep(known: dict[_K, _V], name: _K, value: _V) -> _V:
    if len(known) >= _LIMIT:
        known.clear()
    known[name] = value
    return value


class KeyAllocation:
    """The keys that one transaction takes from the keyring.

    Each is labelled with its tag, so that data which was rolled back can still find it. The
    stamp changes first: if the two sides' stamps differ, there are labels that the data lacks.
    """

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._taken: list[range] = []
        self._old_stamp = b""
        self._must_sync = False
        self.stamp = b""
        # A cluster's client may have lost its turn. Another then adopts these keys, and seals records with them.
        self.groups: list[KeyRef] = []

    def take(self, kind: Kind, tags: list[bytes]) -> list[tuple[int, bytes, bytes]]:
        """Take and label a key for each tag. Returns each one's slot, id and key."""
        taken: list[tuple[int, bytes, bytes]] = []
        # A record's label rides on a later sync where it can, which keeps an ordinary write at one.
        labelling = self._keyring.traits.labelling if kind is Kind.RECORD else Labelling.ON_SYNC
        while len(taken) < len(tags):
            start, keys = self._keyring.take(len(tags) - len(taken))
            if kind in GROUPS and self._keyring.traits.labelling is Labelling.SOON:
                self.groups += [KeyRef(number, key_id(key)) for number, key in enumerate(keys, start)]
            else:
                self._note(range(start, start + len(keys)))
            if not (self.stamp or labelling is Labelling.SOON):
                self._old_stamp, self.stamp = self._keyring.stamp(), os.urandom(STAMP_SIZE)
                self._keyring.set_stamp(self.stamp)
            self._keyring.label(start, kind, tags[len(taken) : len(taken) + len(keys)])
            taken += [(number, key_id(key), key) for number, key in enumerate(keys, start)]
        self._must_sync |= labelling is Labelling.ON_SYNC and bool(tags)
        return taken

    def _note(self, run: range) -> None:
        if self._taken and self._taken[-1].stop == run.start:
            run = range(self._taken.pop().start, run.stop)
        self._taken.append(run)

    def flush(self) -> None:
        if self._must_sync:
            self._keyring.sync()

    def abandon(self) -> None:
        """Destroy the keys of a rolled-back transaction, since the database's log may hold their ciphertext."""
        if self._taken:
            with suppress(OSError, KeyringError):  # The stamps then differ, and the keys are tracked as orphans.
                refs = (KeyRef(number, self._keyring.slot(number).id) for run in self._taken for number in run)
                self._keyring.destroy(Destruction(ref, Cause.DISCARDED, 0) for ref in refs)
                if self.stamp:
                    self._keyring.set_stamp(self._old_stamp)


class Storage:
    """A home's data and keys, open together. Only the store's own modules are given one."""

    has_turn = True  # When it changes anything. An attempt does not.

    def __init__(
        self, engine: Engine, keyring: Keyring, signer: Signer, policy_source: PolicySource, clock: Callable[[], float]
    ) -> None:
        self.engine, self.tables, self.journal = engine, Tables(engine), Journal(engine, clock, signer)
        self.keyring, self.signer, self.cache = keyring, signer, GroupCache()
        self.policy_source, self.clock = policy_source, clock
        self.asked_at = 0.0  # When the running forget was called, by `time.monotonic`.
        self.may_admit_writers = False  # The running call is one forget or one import, and relies on nothing after it.
        self.left: list[Entry] = []  # Its intents that have left keys for later.

    def beside(self, engine: Engine) -> "Storage":
        """Pair other data, such as a backup, with the same keys."""
        return Storage(engine, self.keyring, self.signer, self.policy_source, self.clock)

    @property
    def policy(self) -> Policy:
        return self.policy_source.policy

    @contextmanager
    def transaction(self) -> Iterator[KeyAllocation]:
        """Commit the block's changes, after syncing the labels that must outlive a rollback of the data."""
        allocation = KeyAllocation(self.keyring)
        try:
            self.engine.begin()
            try:
                yield allocation
                if allocation.stamp:
                    self.journal.set_stamp(allocation.stamp)
                    allocation.flush()
            except BaseException:
                self._discard(allocation.groups)
                allocation.abandon()
                raise
            self.engine.commit()  # If this fails it may still have happened, so the keys stay.
        except BaseException:
            self.cache.clear()
            self.engine.rollback()
            raise

    def _discard(self, groups: list[KeyRef]) -> None:
        """Destroy the group keys of a failed transaction. The entry commits only if this client still has its turn."""
        if groups:
            with suppress(StorageError, KeyringError):
                self.engine.rollback()
                logged = tuple(LoggedKey(ref.slot, ref.id.hex()) for ref in groups)
                entry, _ = self.journal.append(Event.REMAINS_REMOVED, groups=logged, cause=Cause.DISCARDED)
                self.keyring.destroy(destructions(entry))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Let the queries in a block see one state of the data."""
        try:
            self.engine.begin(write=False)
            yield
        finally:
            self.engine.rollback()

    def admit_writers(self, *, on_commit: bool = False) -> bool:
        """Let a cluster's writers go on, if this call may. Returns whether it did: the records can then change."""
        lock = self.keyring.lock
        return self.may_admit_writers and isinstance(lock, Freshness) and lock.data.admit_writers(on_commit)

    def exclude_writers(self) -> None:
        cast(Freshness, self.keyring.lock).data.exclude_writers()

    def require_turn(self) -> None:
        if not self.has_turn:
            raise NeedsTurn

    def in_step(self) -> bool:
        """Whether the data and the keyring agree, and no forget is unfinished. If not, they need recovery."""
        return self.agrees_with(self.journal.state())

    def agrees_with(self, state: LedgerState) -> bool:
        head = self.keyring.head()
        if state.has_retries or state.tip_event == Event.INTENT:
            return False
        return (head.position, head.hash) == (state.position, state.hash) and state.stamp == self.keyring.stamp()

    def was_replaced(self) -> bool:
        return self.keyring.was_replaced() or self.engine.was_replaced()

    def close(self) -> None:
        self.engine.close()
        self.keyring.close()
