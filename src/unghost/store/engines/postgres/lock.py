"""Where the database stands, in one query that every call begins with, and the two ways to change it.

A client takes the turn, or it commits on the condition that all it has read still stands.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

from unghost.errors import StorageError
from unghost.keyring.paged.freshness import View
from unghost.store.crypto import Row
from unghost.store.engines.postgres import checks, schema
from unghost.store.engines.postgres.engine import PostgresEngine
from unghost.store.engines.protocol import SETTLED, Query

_FILE = "pg_relation_filenode('records')"
_DATABASE = "(SELECT oid::bigint FROM pg_database WHERE datname = current_database())"
# Each has the same value, so clients agree whichever the server lets them use. The server's start has no stand-in.
_STAND_INS = {
    _FILE: "(SELECT relfilenode FROM pg_class WHERE oid = 'records'::regclass)",
    _DATABASE: "(SELECT datid::bigint FROM pg_stat_database WHERE datname = current_database())",
}

# What only the turn's holder changes. A restored row has a new xmin, and a restored table a new file.
_EPOCH = f"""concat_ws('/',
    (SELECT ledger.xmin::text || '/' || position FROM ledger WHERE event != 'outcome' ORDER BY position DESC LIMIT 1),
    (SELECT xmin::text FROM state), (SELECT xmin::text FROM policy), EXISTS (SELECT FROM cases WHERE retry = 1),
    {_FILE}, extract(epoch FROM pg_postmaster_start_time()))
"""
_LOOK = f"""
SELECT {_EPOCH}, (SELECT max(position) FROM ledger), slots, labelled, {SETTLED},
    extract(epoch FROM pg_postmaster_start_time())::text, {_DATABASE}
FROM leases
"""
_LEASE = "UPDATE leases SET slots = greatest(slots, ?)"
_CLAIM = "WITH claimed AS (UPDATE leases SET slots = ? WHERE slots <= ? RETURNING 1) SELECT count(*) FROM claimed"
_LABELLED = "UPDATE leases SET labelled = ? WHERE labelled < ?"

# Each sealing has a new nonce, which follows the format's byte.
_SEEN = f"""{_EPOCH} || '/' || coalesce((
    SELECT string_agg(slot || ':' || encode(substr(sealed, 2, 12), 'hex'), ',' ORDER BY slot)
    FROM records WHERE current = 1 AND tag = ANY (?::text::bytea[])
), '') || '/' || coalesce((
    SELECT string_agg(slot::text, ',' ORDER BY slot) FROM scopes WHERE tag = ANY (?::text::bytea[])
), '')
"""
_COMPARE = f"SELECT set_config('unghost.stands', ({_SEEN} = ?)::text, true)"
_REQUIRE = """
DO $$ BEGIN IF NOT current_setting('unghost.stands')::boolean THEN
    RAISE serialization_failure USING MESSAGE = 'Another unghost client came first. This one will try again.';
END IF; END $$
"""
_LOCK_NAMES = """
SELECT count(pg_advisory_xact_lock(number)::text) FROM unnest(?::text::bigint[]) number
WHERE (SELECT pg_advisory_xact_lock_shared(?)::text) IS NOT NULL
"""
_SHARED = """
SELECT 1 FROM records ours JOIN records other USING (tag, current)
WHERE ours.slot = ANY (?::text::bigint[]) AND current = 1 AND other.slot != ours.slot
UNION ALL
SELECT 1 FROM scopes ours JOIN scopes other USING (tag)
WHERE ours.slot = ANY (?::text::bigint[]) AND other.slot != ours.slot AND other.parent IS NOT DISTINCT FROM ours.parent
LIMIT 1
"""
_MOST_LOCKS = 48  # The server has room for 64 in each transaction, on average. A larger write closes the gate.

Records = Mapping[bytes, Row | None]  # By tag.
Groups = Mapping[bytes, Collection[int]]  # The slots of each tag.


class PostgresLock:
    shared = True

    def __init__(self, engine: PostgresEngine) -> None:
        self.engine = engine
        look, self._seen, self._compare = _as_allowed(engine, [_LOOK, f"SELECT {_SEEN}", _COMPARE])
        self._look: Query = (look, ())
        self._policy: str | None = None
        self._leased = 0
        self._leaving = self._has_turn = self._is_open = False

    def look(self) -> View:
        """Ask where the data stands.

        Every call begins with this, so no answer that an earlier one did not use is left.
        """
        return self._view(next(iter(self.engine.with_expected(self._look)), None))

    def policy_edition(self) -> str:
        """Return what identifies the stored policy, from this call's look if it has had one."""
        if self._policy is None:
            self.look()
        edition, self._policy = self._policy, None
        return edition or ""

    def _view(self, found: Sequence[Any] | None) -> View:
        if not found or found[0].count("/") != 6:
            raise StorageError(schema.BEING_RESTORED)
        epoch, last, leased, labelled, settled, *run = found
        _, anchor, _, policy, _, file, _ = epoch.split("/")
        self._policy = f"{policy}/{file}"
        server = _digest(tuple(run)) + file.encode()
        return View((epoch, last, leased), server, leased, labelled, int(anchor), epoch, settled)

    # The turn

    def acquire(self, wait: bool) -> View | None:
        self._leaving = False
        try:
            # The look is a statement of its own, so that it sees all that the last holder did.
            found = self.engine.lock(wait=wait, first=self._look)
            self._has_turn = found is not None
            return None if found is None else self._view(found[0] if found else None)
        except BaseException:
            self.engine.close()
            raise

    def release_on_commit(self) -> None:
        self._leaving = self.engine.unlocks_on_commit = not self._leased

    def admit_writers(self, on_commit: bool) -> bool:
        if on_commit:
            self.engine.opens_gate_on_commit = True
        else:
            self.engine.rows(self.engine.turns.open_gate)
            self._is_open = True
        return True

    def exclude_writers(self) -> None:
        self._is_open = False
        self.engine.answers([(self.engine.turns.close_gate, ()), (self.engine.turns.end_notice, ())])
        self.engine.rows(_LEASE, (self._leased,))

    def shares_a_name(self, slots: Sequence[int]) -> bool:
        """Whether another record or group has the name of one in these slots."""
        listed = "{" + ",".join(map(str, slots)) + "}"
        return bool(self.engine.rows(_SHARED, (listed, listed)))

    def release(self, *, look: bool) -> View | None:
        gone = self._leaving and not self.engine.unlocks_on_commit
        self._leaving = self._has_turn = self._is_open = self.engine.unlocks_on_commit = False
        try:
            with suppress(StorageError):  # The lock has gone with the session.
                if self._leased:  # Again, in case its transaction was rolled back.
                    self.engine.rows(_LEASE, (self._leased,))
                found = [] if gone else self.engine.unlock(self._look if look else None)
                return self._view(found[0]) if look and found else None
            return None
        finally:
            self._policy, self._leased = None, 0

    def note_leased(self, lease: range) -> bool:
        if self._has_turn:
            if not self._is_open:  # Or the row would be locked to the writers until the commit.
                self.engine.rows(_LEASE, (lease.stop,))
            self._leased = lease.stop
            return True
        return self.engine.rows(_CLAIM, (lease.stop, lease.start)) == [(1,)]

    # Without the turn

    def look_with(self, queries: Sequence[Query]) -> tuple[View, list[list[Any]]]:
        """Run queries, and look afterwards, in one round trip."""
        *answers, found = self.engine.answers([*queries, self._look])
        return self._view(found[0] if found else None), answers

    def seen(self, epoch: str, records: Records, groups: Groups) -> tuple[Query, str]:
        """Return a query, and the answer that it has if these still stand."""
        return (self._seen, (_tags(records), _tags(groups))), _expected(epoch, records, groups)

    def begin_if(
        self, epoch: str, records: Records, groups: Groups, locked: Collection[bytes], patience: float
    ) -> None:
        """Begin a transaction that commits only if these still stand, and that excludes others from the locked tags.

        It goes to the server in one piece with its commit, so no lock waits for this client's network.
        """
        gate = self.engine.turns.gate
        numbers = ",".join(map(str, sorted({int.from_bytes(tag[:8], signed=True) for tag in locked})))
        locking: Query = (_LOCK_NAMES, (f"{{{numbers}}}", gate))
        if not 0 < len(locked) <= _MOST_LOCKS:
            locking = ("SELECT pg_advisory_xact_lock(?)::text", (gate,))
        comparing = (self._compare, (_tags(records), _tags(groups), _expected(epoch, records, groups)))
        self.engine.begin_yielding([self._look, locking, comparing, (_REQUIRE, ())], patience)

    def look_before_waiting(self) -> View | None:
        """Return where the data stood as a transaction began that was then overtaken."""
        return next((self._view(rows[0]) for rows in self.engine.before_yielding if rows), None)

    def note_labelled(self, count: int) -> None:
        self.engine.rows(_LABELLED, (count, count))


def _as_allowed(engine: PostgresEngine, queries: list[str]) -> list[str]:
    """Return these queries with a stand-in for each part that the server refuses."""
    for usual, stand_in in _STAND_INS.items():
        if checks.refusal(engine.ask, f"SELECT {usual}"):
            queries = [sql.replace(usual, stand_in) for sql in queries]
    return queries


def _tags(tags: Iterable[bytes]) -> str:
    return "{" + ",".join(rf"\\x{tag.hex()}" for tag in tags) + "}"


def _expected(epoch: str, records: Records, groups: Groups) -> str:
    rows = sorted((row.slot, row.sealed[1:13].hex()) for row in records.values() if row and row.sealed is not None)
    slots = sorted(slot for each in groups.values() for slot in each)
    return f"{epoch}/{','.join(f'{slot}:{nonce}' for slot, nonce in rows)}/{','.join(map(str, slots))}"


@lru_cache(maxsize=16)
def _digest(run: tuple[object, ...]) -> bytes:
    return sha256(repr(run).encode()).digest()[:12]
