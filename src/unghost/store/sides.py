"""The two sides of a home, open together, and the transaction that spans them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from unghost.keyring.file import Doomed, FileKeyring
from unghost.keyring.header import STAMP_SIZE
from unghost.keyring.slots import Cause, KeyRef, Kind, key_id
from unghost.ledger.dsse import Signer
from unghost.rules.policy import Policy
from unghost.store.aging.policy_file import PolicyFile
from unghost.store.cache import ScopeCache
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.sql.journal import Journal
from unghost.store.sql.tables import Tables


class Claims:
    """The keys that one transaction takes from the keyring.

    Each is labelled with its tag, so that data which was rolled back can still find it. The
    stamp changes first: if the two sides' stamps differ, there are labels that the data lacks.
    """

    def __init__(self, keyring: FileKeyring) -> None:
        self._keyring = keyring
        self._taken: list[range] = []
        self._old_stamp = b""
        self._must_sync = False
        self.stamp = b""

    def take(self, kind: Kind, tags: list[bytes]) -> list[tuple[int, bytes, bytes]]:
        """For each tag a slot, the id of its key, and the key."""
        taken: list[tuple[int, bytes, bytes]] = []
        while len(taken) < len(tags):
            start, keys = self._keyring.take(len(tags) - len(taken))
            self._note(range(start, start + len(keys)))
            self._keyring.label(start, kind, tags[len(taken) : len(taken) + len(keys)])
            taken += [(number, key_id(key), key) for number, key in enumerate(keys, start)]
        # A record's label rides on a later sync, which keeps an ordinary write at one.
        self._must_sync |= kind is not Kind.RECORD and bool(tags)
        return taken

    def _note(self, run: range) -> None:
        if not self.stamp:
            self._old_stamp, self.stamp = self._keyring.stamp(), os.urandom(STAMP_SIZE)
            self._keyring.set_stamp(self.stamp)
        if self._taken and self._taken[-1].stop == run.start:
            run = range(self._taken.pop().start, run.stop)
        self._taken.append(run)

    def flush(self) -> None:
        if self._must_sync:
            self._keyring.sync()

    def abandon(self) -> None:
        """No commit will use these keys, but the database's log may already hold their ciphertext."""
        if self.stamp:
            with suppress(OSError):  # The stamps then differ, and the keys are tracked as strays.
                self._keyring.destroy(
                    Doomed(KeyRef(number, self._keyring.slot(number).id), Cause.DISCARDED, 0)
                    for run in self._taken
                    for number in run
                )
                self._keyring.set_stamp(self._old_stamp)


@dataclass(frozen=True)
class Sides:
    engine: SqliteEngine
    tables: Tables
    journal: Journal
    keyring: FileKeyring
    signer: Signer
    policy_file: PolicyFile
    clock: Callable[[], float]
    cache: ScopeCache = field(default_factory=ScopeCache)

    @property
    def policy(self) -> Policy:
        return self.policy_file.policy

    @contextmanager
    def transaction(self) -> Iterator[Claims]:
        claims = Claims(self.keyring)
        try:
            self.engine.begin()
            try:
                yield claims
                if claims.stamp:
                    self.journal.set_stamp(claims.stamp)
                    claims.flush()
            except BaseException:
                claims.abandon()
                raise
            self.engine.commit()  # If this fails it may still have happened, so the keys stay.
        except BaseException:
            self.cache.clear()
            self.engine.rollback()
            raise

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Several queries that see one state of the data."""
        try:
            self.engine.begin(write=False)
            yield
        finally:
            self.engine.rollback()

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """Wait only so long for another program that has locked the database."""
        (usual,) = self.engine.one("PRAGMA busy_timeout")
        try:
            self.engine.one(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
            yield
        finally:
            self.engine.one(f"PRAGMA busy_timeout = {usual}")

    def close(self) -> None:
        self.engine.close()
        self.keyring.close()
