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
from unghost.keyring.protocol import NeedsTurn
from unghost.keyring.slots import Kind, key_id
from unghost.keyring.vault import parallel
from unghost.keyring.vault.freshness import View
from unghost.keyring.vault.keyring import VaultKeyring
from unghost.store import groups
from unghost.store.attempts.tables import AttemptTables, Query, Remembered, Steady, SteadyEngine
from unghost.store.crypto import Row, block_tags
from unghost.store.drafts import Draft
from unghost.store.engines.protocol import ConnectionLost, Engine, Overtaken
from unghost.store.erasure import late_writes
from unghost.store.sql import journal, tables
from unghost.store.storage import GroupKey, KeyAllocation, Storage

if TYPE_CHECKING:
    from unghost.store.engines.postgres.lock import PostgresLock

_T = TypeVar("_T")

MOST_DRAFTS = 5000  # The tags of a write are the arguments of one query.
PATIENCE = 1.0  # Seconds that a commit waits for a lock.
_TRIES = 3


class Attempts:
    """Those of one connection, and what it knows from one to the next."""

    def __init__(self, storage: Storage, place: object, remembered: Remembered) -> None:
        self.storage, self.remembered, self._place = storage, remembered, place
        self.keyring = cast(VaultKeyring, storage.keyring)
        self.lock = cast("PostgresLock", self.keyring.data)
        self._steady: Steady | None = None
        self._in_step_at = b""

    def run(self, work: Callable[["Attempt"], _T], *, guess: bool, patience: float = PATIENCE) -> _T:
        """Run work that stores at most once, at its end. It raises `NeedsTurn` only if nothing was stored."""
        for number in range(_TRIES + guess):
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
        """Check that writers may go on. While Vault's head is trusted, that is left to the commit."""
        storage, freshness, steady = self.storage, self.keyring.lock, self._steady
        if steady and freshness.edition() == self._in_step_at and (freshness.is_trusted() or self._is_same(steady)):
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


class Attempt(Storage):
    tables: AttemptTables
    has_turn = False

    def __init__(self, attempts: Attempts, steady: Steady, patience: float, *, remember: bool, guess: bool) -> None:
        live = attempts.storage
        engine = cast(Engine, SteadyEngine(steady, self._ask))
        super().__init__(engine, live.keyring, live.signer, live.policy_source, live.clock)
        self.cache = live.cache
        self.tables = AttemptTables(steady, self._ask, live.tables, attempts.remembered if guess else None)
        self._attempts, self._lock, self._steady, self._patience = attempts, attempts.lock, steady, patience
        self._remembers = remember
        self.is_sent = self._has_looked = False

    def _ask(self, queries: Sequence[Query]) -> list[list[Any]]:
        view, answers = self._lock.look_with(queries)
        self._attempts.mark(view)
        if view.epoch != self._steady.epoch:
            raise Overtaken
        self._has_looked = True
        return answers

    def read_ahead(self, drafts: Sequence[Draft]) -> None:
        """Fetch all that writing these will look up, in one round trip for each level of namespaces not cached."""
        if len(drafts) > MOST_DRAFTS:
            raise NeedsTurn
        cold = {(each.namespace, each.subjects) for each in drafts}.difference(self.cache.gates)
        names = {(Kind.NAMESPACE, path) for path, _ in cold}
        names |= {(Kind.SUBJECT, (subject,)) for _, subjects in cold for subject in subjects}
        wanted = [tag for name in names for tag in block_tags(self.keyring.root_key, *name)]
        if len(wanted) > MOST_DRAFTS:
            raise NeedsTurn
        while names:
            known = {name: self._known_part(*name) for name in names}
            for (kind, labels), path in known.items():
                above = range(min(len(path) + 1, len(labels)))
                wanted += [groups.tag_below(self, path[:depth], kind, labels[depth]) for depth in above]
            self.tables.read_ahead(groups=wanted)
            depths = {name: len(path) + 1 for name, path in known.items() if len(path) < len(name[1])}
            names = {
                (kind, labels) for (kind, labels), n in depths.items() if groups.find(self, kind, labels[:n])[n - 1 :]
            }
        tags = [tag for each in drafts if (tag := groups.record_tag(self, each.namespace, each.key))]
        self.tables.read_ahead(tags)

    def _known_part(self, kind: Kind, labels: tuple[str, ...]) -> list[GroupKey]:
        paths = (self.cache.paths.get((kind, labels[:depth])) for depth in range(len(labels), 0, -1))
        return next(filter(None, paths), [])

    @contextmanager
    def transaction(self) -> Iterator[KeyAllocation]:
        allocation = _Allocation(self._attempts.keyring)
        try:
            try:
                yield allocation
                labelled = allocation.sync_groups()
            except BaseException:
                allocation.abandon()
                raise
            self._store_groups(allocation, labelled)
            self._store_records(allocation)
        except BaseException:
            self.cache.clear()
            self._steady.groups.clear()
            raise

    def _store_groups(self, allocation: "_Allocation", labelled: int) -> None:
        """They commit first, so that the server never has ciphertext under a key that a forget would not find."""
        if made := list(self.tables.groups_made.values()):
            try:
                with self._committing({}, {group.tag for group in made}):
                    for group in made:
                        self._attempts.storage.tables.add_group(group)
                    self._lock.note_labelled(labelled)
            except Overtaken:
                allocation.abandon()
                raise
            self.tables.groups_stored()

    def _store_records(self, allocation: "_Allocation") -> None:
        self.is_sent = True
        try:
            with self._committing(self.tables.read, self.tables.read.keys()):
                for sql, arguments in self.tables.changes:
                    self._lock.engine.many(sql, arguments)
        except Overtaken:  # The server has not looked at the ciphertext, so the keys seal nothing.
            self.is_sent = False
            raise
        finally:
            if self.is_sent:  # Also if it may only have happened.
                allocation.label_records()
        self._remember()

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
        is_plain = self._has_looked and self.tables.is_confirmed
        if not (is_plain or self._lock.stands(self._steady.epoch, self.tables.read, self._group_slots())):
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

    _keyring: VaultKeyring

    def __init__(self, keyring: VaultKeyring) -> None:
        super().__init__(keyring)
        self._labels: list[tuple[int, Kind, list[bytes]]] = []

    def take(self, kind: Kind, tags: list[bytes]) -> list[tuple[int, bytes, bytes]]:
        if tags and kind not in (Kind.RECORD, Kind.NAMESPACE, Kind.SUBJECT):
            raise NeedsTurn
        taken: list[tuple[int, bytes, bytes]] = []
        while len(taken) < len(tags):
            start, keys = self._keyring.take(len(tags) - len(taken))
            self._labels.append((start, kind, tags[len(taken) : len(taken) + len(keys)]))
            taken += [(number, key_id(key), key) for number, key in enumerate(keys, start)]
        return taken

    def sync_groups(self) -> int:
        """Label the keys of the new groups durably, if any. Returns the keyring's count that shows it."""
        for start, kind, tags in self._labels:
            if kind is not Kind.RECORD:
                self._note(range(start, start + len(tags)))
                self._keyring.label(start, kind, tags)
        return self._keyring.sync_counted() if self._taken else 0

    def label_records(self) -> None:
        with suppress(KeyringError):  # A key scan puts them back.
            for start, kind, tags in self._labels:
                if kind is Kind.RECORD:
                    self._keyring.label(start, kind, tags)
