"""An ordinary write in a cluster, which takes no turn.

It runs the same code as under the lock, but on tables that note what it reads and keep its changes back. The server
then takes the changes in one message, if the rows that were read and the home's epoch still stand. Every forget, block,
hold and restore moves the epoch. An attempt that was overtaken starts again, and in the end takes the turn.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from unghost.errors import DamagedRecord, KeyringError, StorageError
from unghost.keyring.paged import parallel
from unghost.keyring.paged.freshness import View
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.protocol import Destruction, NeedsTurn
from unghost.keyring.slots import Cause, Kind, key_id
from unghost.store.attempts.overlay import Overlay
from unghost.store.attempts.tables import Remembered, Steady
from unghost.store.crypto import Row
from unghost.store.engines.protocol import ConnectionLost, Overtaken, Query
from unghost.store.erasure import late_writes
from unghost.store.sql import journal, tables
from unghost.store.storage import GROUPS, KeyAllocation, Storage

if TYPE_CHECKING:
    from unghost.store.engines.postgres.lock import PostgresLock

_T = TypeVar("_T")

PATIENCE = 1.0  # Seconds that a commit waits for a lock.
_TRIES = 3


class Attempts:
    """Those of one connection, and what it knows from one to the next."""

    def __init__(self, storage: Storage, place: object, remembered: Remembered, unsure: list[Row]) -> None:
        self.storage, self.remembered, self.unsure, self._place = storage, remembered, unsure, place
        self.keyring = cast(PagedKeyring, storage.keyring)
        self.lock = cast("PostgresLock", self.keyring.data)
        self._steady: Steady | None = None
        self._in_step_at = b""

    def run(self, work: Callable[["Attempt"], _T], *, guess: bool, patience: float = PATIENCE) -> _T:
        """Run work that stores at most once, at its end. It raises `NeedsTurn` only if nothing was stored."""
        for number in range(0 if self.unsure else _TRIES + guess):
            attempt = None
            try:
                attempt = Attempt(self, self._settled(), patience, remember=guess, guess=guess and not number)
                try:
                    result = work(attempt)
                except (Overtaken, NeedsTurn, StorageError, KeyringError):
                    raise
                except Exception:
                    attempt.confirm()  # A refusal counts only if its reasons stand.
                    raise
                attempt.confirm()
                return result
            except Overtaken:
                if not (attempt and attempt.tables.guessed):
                    self._in_step_at = b""
            except (ConnectionLost, DamagedRecord):  # The turn connects again, and trusts no cache.
                if attempt and attempt.is_sent:
                    raise
                break
        raise NeedsTurn

    def _settled(self) -> Steady:
        """Check that writers may go on. While the keyring's head is trusted, that is left to the commit."""
        storage, freshness, steady = self.storage, self.keyring.lock, self._steady
        is_trusted = freshness.is_trusted()
        if steady and freshness.edition() == self._in_step_at and (is_trusted or self._is_same(steady)):
            storage.cache.require(self._in_step_at)
            return steady
        self._in_step_at = b""
        asked = (self.lock.engine.turns.probe, journal.STATE, tables.FEATURES)
        view, ([(is_open, is_forgetting)], states, [features]) = self.lock.look_with([(sql, ()) for sql in asked])
        self.mark(view)
        freshness.check(view)
        storage.policy_source.follow()
        if not (states and freshness.is_sound()):
            raise NeedsTurn
        state, is_new = journal.LedgerState(*states[0]), steady is None or steady.epoch != view.epoch
        if state.position != view.anchor or (is_new and not is_open):  # Never begin in the middle of a turn.
            raise Overtaken
        if storage.agrees_with(state):
            self._in_step_at = freshness.edition()
        elif not is_forgetting:
            # The head that was read may be that of a forget which began just now.
            raise Overtaken if self.keyring.head().position > state.position else NeedsTurn
        if steady is None or is_new:
            steady = self._steady = Steady(view.epoch, tables.Features(*features).waiting, {(journal.STATE,): states})
            storage.cache.clear()
        storage.cache.require(freshness.edition())
        return steady

    def _is_same(self, steady: Steady) -> bool:
        """Ask both servers at once whether anything has changed, which is what a client does after every pause."""
        freshness = self.keyring.lock
        view, _ = parallel.both(self.lock.look, partial(freshness.check, freshness.view))
        self.mark(view)
        freshness.view = view
        return view.epoch == steady.epoch and freshness.edition() == self._in_step_at and not freshness.lags(view)

    def mark(self, view: View | None) -> None:
        """Give the running write its mark, from the first look that it takes."""
        if view and (write := late_writes.current(self._place)) and write.mark is None:
            write.mark = view.anchor


class Attempt(Overlay):
    has_turn = False

    def __init__(self, attempts: Attempts, steady: Steady, patience: float, *, remember: bool, guess: bool) -> None:
        super().__init__(attempts.storage, steady, self._ask, attempts.remembered if guess else None)
        self._attempts, self._lock, self._steady, self._patience = attempts, attempts.lock, steady, patience
        self._remembers = remember
        self.is_sent = self._has_looked = False

    def _ask(self, queries: Sequence[Query]) -> list[list[Any]]:
        view, answers = self._lock.look_with(queries)
        self._attempts.mark(view)
        if view.epoch != self._steady.epoch:
            raise Overtaken
        self._attempts.keyring.lock.view = view  # The next reading of the head is compared with it.
        self._has_looked = True
        return answers

    @contextmanager
    def transaction(self) -> Iterator[KeyAllocation]:
        allocation = _Allocation(self._attempts.keyring)
        try:
            yield allocation
            labelled = allocation.sync_groups()
            self._store_groups(labelled)
            self._store_records(allocation)
        except BaseException:
            self.cache.clear()
            self._steady.groups.clear()
            raise

    def _store_groups(self, labelled: int) -> None:
        """They commit first, so that the server never has ciphertext under a key that a forget would not find.

        If that fails their keys stay, and seal nothing. A key scan may have adopted one, for another client to use.
        """
        if made := list(self.tables.groups_made.values()):
            with self._committing({}, {group.tag for group in made}):
                for group in made:
                    self._attempts.storage.tables.add_group(group)
                self._lock.note_labelled(labelled)
            self.tables.groups_stored()

    def _store_records(self, allocation: "_Allocation") -> None:
        self.is_sent = True
        try:
            with self._committing(self.tables.read, self.tables.read.keys()):
                self.tables.changes.send(self._lock.engine)
        except Overtaken as error:
            if error.after_changes:  # The server's files may have the ciphertext. Otherwise it has not looked at it.
                self._discard_records(allocation)
            self.is_sent = False
            raise
        except BaseException:
            self._attempts.unsure.extend(allocation.records)
            allocation.label_records()
            raise
        allocation.label_records()
        self._remember()

    def _discard_records(self, allocation: "_Allocation") -> None:
        try:
            allocation.destroy_records()
        except BaseException:
            self._attempts.unsure.extend(allocation.records)
            raise

    @contextmanager
    def _committing(self, records: Mapping[bytes, Row | None], locked: Collection[bytes]) -> Iterator[None]:
        engine = self._lock.engine
        try:
            self._lock.begin_if(self._steady.epoch, records, self._group_slots(), locked, self._patience)
            yield
            engine.commit()
        except Overtaken:
            self._attempts.mark(self._lock.look_before_waiting())
            raise
        except BaseException:
            engine.close()
            raise

    def confirm(self) -> None:
        """Raise `Overtaken` unless all that was read is true at one moment. A commit has seen to that already."""
        if self.is_sent:
            return
        if not (self._has_looked and self.tables.is_confirmed):
            query, expected = self._lock.seen(self._steady.epoch, self.tables.read, self._group_slots())
            if self._ask([query]) != [[(expected,)]]:
                self._steady.groups.clear()
                raise Overtaken
        self.tables.written.clear()
        self._remember()

    def _remember(self) -> None:
        if self._remembers:
            self._attempts.remembered.keep(self._steady.epoch, self.tables.read | self.tables.written)

    def _group_slots(self) -> dict[bytes, list[int]]:
        return {tag: [group.slot for group in found] for tag, found in self.tables.groups_read.items()}


class _Allocation(KeyAllocation):
    """Other clients label at the same time, so it changes no stamp. A record's key gets its label after the commit."""

    _keyring: PagedKeyring

    def __init__(self, keyring: PagedKeyring) -> None:
        super().__init__(keyring)
        self._labels: list[tuple[int, Kind, list[bytes]]] = []
        self.records: list[Row] = []  # As orphans.

    def take(self, kind: Kind, tags: list[bytes]) -> list[tuple[int, bytes, bytes]]:
        if tags and kind not in (Kind.RECORD, *GROUPS):  # A key scan would take such a label for a fact.
            raise NeedsTurn
        taken: list[tuple[int, bytes, bytes]] = []
        while len(taken) < len(tags):
            start, keys = self._keyring.take(len(tags) - len(taken))
            self._labels.append((start, kind, tags[len(taken) : len(taken) + len(keys)]))
            taken += [(number, key_id(key), key) for number, key in enumerate(keys, start)]
        if kind is Kind.RECORD:
            self.records += [Row.orphan(*key[:2], tag) for key, tag in zip(taken, tags, strict=True)]
        return taken

    def sync_groups(self) -> int:
        """Label the keys of the new groups durably, if any. Returns the keyring's count that shows it."""
        labels = [label for label in self._labels if label[1] is not Kind.RECORD]
        for label in labels:
            self._keyring.label(*label)
        return self._keyring.sync_counted() if labels else 0

    def label_records(self) -> None:
        with suppress(KeyringError):  # A key scan puts them back.
            for label in self._labels:
                if label[1] is Kind.RECORD:
                    self._keyring.label(*label)

    def destroy_records(self) -> None:
        self._keyring.destroy(Destruction(row.key_ref, Cause.DISCARDED, 0) for row in self.records)


def adopt(storage: Storage, unsure: list[Row]) -> None:
    """Track as orphans the keys of commits that got no answer and did not happen. The WAL may have their rows."""
    rows = unsure[:]
    stored = {row.slot for row in storage.tables.bare([row.slot for row in rows])}
    lost = [row for row in rows if row.slot not in stored and storage.keyring.slot(row.slot).is_live(row.key_ref)]
    if lost:
        with storage.transaction():
            storage.tables.insert(lost)
    del unsure[: len(rows)]
