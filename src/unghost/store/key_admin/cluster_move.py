"""Moving a home from its folder to a cluster. No forget can run while two keyrings exist.

1. Claim the schema and the keys' new place. From here nobody opens or makes a home there.
2. Leave a move marker, and park the data and every key folder. From here the old home does not open either.
3. Copy the rows, the policy and the keys, and read them back. Up to here the move can be undone.
4. Overwrite the mirrors, and the old keyring last.
5. Turn the claims into the home. Remove the old files, which hold nothing that is secret.

The marker says where an interrupted move stopped. Each try checks the copy again before it destroys anything.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from unghost import disk, documents
from unghost.errors import Error, InvalidInput, StorageError
from unghost.keyring import servers
from unghost.keyring.paged import arrival
from unghost.keyring.paged.arrival import Found
from unghost.keyring.paged.store import Address, PageStore
from unghost.store import connections, move_markers, policy_source
from unghost.store.engines import sqlite
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.engine import Missing, PostgresEngine
from unghost.store.engines.protocol import Engine
from unghost.store.home import Home
from unghost.store.key_admin import mirrors, parked_keys
from unghost.store.locations import Locations
from unghost.store.move_markers import CLAIMED, LEFT, LOCK, PARKED, Departure, Stage
from unghost.store.sql import dump
from unghost.store.sql.dump import STATE, TABLES, Table, Values
from unghost.store.sql.tables import Tables

Clock = Callable[[], float]


class Undone(NamedTuple):
    rows_remain: bool
    mirrors_away: list[Path]


def move(where: Locations, data: PostgresAddress, keys: Address | None, clock: Clock) -> Departure:
    with _taking_turns(where, data, keys, clock) as (source, to, plan):
        if plan and plan.stage is Stage.COPYING and not (source / PARKED).exists():
            _turn_back(source, to, plan)  # Running processes were not stopped yet, and may have added a mirror.
            plan = None
        plan = plan or _begin(where, source, to, clock)
        try:
            return _carry_on(source, to, plan)
        except (Error, OSError) as error:
            noted = move_markers.read(source / LEFT)
            raise move_markers.interrupted(error, noted.stage if isinstance(noted, Departure) else None) from None


def undo(where: Locations, data: PostgresAddress, keys: Address | None, clock: Clock) -> Undone:
    with _taking_turns(where, data, keys, clock) as (source, to, plan):
        if plan and plan.stage is not Stage.COPYING:
            raise InvalidInput(f"It is too late to undo the move. {move_markers.refusal(source, plan)}")
        return _turn_back(source, to, plan or _planned(where, source, to, clock))


@dataclass(frozen=True)
class Destination:
    """The two servers that a home moves to, and what a move may assume about them."""

    data: PostgresAddress
    keys: PageStore | None  # None if they are on a server already.

    @property
    def names(self) -> tuple[str, str | None]:
        """The two URLs for a note or a message, so without a user or a password."""
        schema = "" if self.data.schema == PostgresAddress.schema else f"?schema={self.data.schema}"
        return f"{self.data}{schema}", self.keys.address.url if self.keys else None

    def data_found(self, plan: Departure) -> Found:
        return _look_data(self.data, plan.claim, bytes.fromhex(plan.home))

    def keys_found(self, plan: Departure) -> Found | None:
        return arrival.look(self.keys, plan.claim, bytes.fromhex(plan.home)) if self.keys else None

    def is_that_of(self, plan: Departure) -> bool:
        """Whether this is the plan's destination.

        After a failover a server may have another name. The claim then shows that it is the same.
        """
        (data, keys), ours = self.names, (Found.CLAIM, Found.HOME)
        same_keys = keys == plan.target_keys or (plan.target_keys is not None and self.keys_found(plan) in ours)
        return same_keys and (data == plan.target or self.data_found(plan) in ours)

    def require_free(self, plan: Departure) -> None:
        for name, found in zip(self.names, (self.data_found(plan), self.keys_found(plan)), strict=True):
            arrival.require_free(name, found)

    def stake(self, plan: Departure) -> None:
        _stake_data(self.data, plan.claim)
        if self.keys:
            arrival.stake(self.keys, plan.claim)

    def vacate_keys(self, plan: Departure) -> None:
        if self.keys:
            arrival.vacate(self.keys, plan.claim)

    def vacate_data(self, plan: Departure) -> bool:
        """Delete the copied rows, and return whether that worked. They are only ciphertext, so the undo goes on."""
        with suppress(Error):
            if self.data_found(plan) is Found.CLAIM:
                _vacate_data(self.data, plan.claim)
            return True
        return False


@contextmanager
def _taking_turns(
    where: Locations, data: PostgresAddress, keys: Address | None, clock: Clock
) -> Iterator[tuple[Path, Destination, Departure | None]]:
    from filelock import FileLock

    source = Path(os.path.realpath(where.home))
    if not (source / LEFT).exists():
        Home(where, clock, create=False).close()
    with FileLock(source / LOCK), ExitStack() as stack:
        to = Destination(data, stack.enter_context(closing(servers.connect(keys))) if keys else None)
        plan = move_markers.read(source / LEFT)
        if isinstance(plan, move_markers.Move) or (plan and not to.is_that_of(plan)):
            raise move_markers.refusal(source, plan)
        yield source, to, replace(plan, target=to.names[0], target_keys=to.names[1]) if plan else None


def _planned(where: Locations, source: Path, to: Destination, clock: Clock) -> Departure:
    if isinstance(where.keys_at, Path) and not to.keys:
        raise InvalidInput("The keys move with the data. Give --to-keys the URL of a bucket, or a Vault URL.")
    if to.keys and not isinstance(where.keys_at, Path):
        raise InvalidInput("The keys are on a server already. Leave --to-keys out, and move them in a second step.")
    with closing(Home(where, clock, create=False)) as home:
        identity = home.read(lambda storage: storage.keyring.home)
    # Not random, since a claim comes before the note. A copy of this home has another.
    claim = sha256(identity + os.fsencode(f"{source}:{source.stat().st_ino}")).hexdigest()[:32]
    return Departure(str(source), *to.names, identity.hex(), claim, ())


def _begin(where: Locations, source: Path, to: Destination, clock: Clock) -> Departure:
    plan = _planned(where, source, to, clock)
    to.require_free(plan)
    with closing(Home(where, clock, create=False)) as home, home.exclusive(thorough=True) as storage:
        storage.policy_source.require_sound()
        mirrors.refuse_move_with_stray(storage)
        folders = parked_keys.all_folders(mirrors.mirrored(storage)) if to.keys else []
        plan = replace(plan, key_folders=tuple(map(str, folders)), abandoned=storage.keyring.abandoned())
        try:
            to.stake(plan)
            move_markers.write(source / LEFT, plan)
            storage.engine.close()
            # Processes that have the home open look for their database at each call, and then find the note.
            (source / "data").rename(source / PARKED)
        except (Error, OSError):
            (source / LEFT).unlink(missing_ok=True)
            to.vacate_data(plan)
            with suppress(Error):  # No key is there yet.
                to.vacate_keys(plan)
            raise
        disk.sync_path(source)
    return plan


def _carry_on(source: Path, to: Destination, plan: Departure) -> Departure:
    folders = list(map(Path, plan.key_folders))
    if plan.stage is Stage.COPYING:
        parked_keys.park(folders)
    if plan.stage in (Stage.COPYING, Stage.DESTROYING):
        to.require_free(plan)
        to.stake(plan)
        _copy_data(source, to, plan)
        digest = (
            arrival.copy(to.keys, plan.claim, plan.digest, lambda: parked_keys.contents(folders[0])) if to.keys else ""
        )
        parked_keys.require_parked(folders)
        plan = _note(source, replace(plan, stage=Stage.DESTROYING, digest=digest))
        parked_keys.overwrite(folders)
        plan = _note(source, replace(plan, stage=Stage.OPENING))
    elif plan.stage is Stage.OPENING and to.data_found(plan) in (Found.NOTHING, Found.CLAIM):
        _stake_data(to.data, plan.claim)  # A failover may have lost the rows since the last try.
        _copy_data(source, to, plan)
    if plan.stage is Stage.OPENING:
        _open(to, plan)
        parked_keys.clear(folders)
        plan = _note(source, replace(plan, stage=Stage.DONE, digest=""))
    _remove_departed(source)
    return plan


def _note(source: Path, plan: Departure) -> Departure:
    move_markers.write(source / LEFT, plan)
    return plan


def _copy_data(source: Path, to: Destination, plan: Departure) -> None:
    file = source / policy_source.FILE
    content = file.read_bytes() if file.exists() else b""
    policy_source.parsed(lambda: content, str(file))
    with closing(sqlite.SqliteEngine(source / PARKED / sqlite.FILE)) as engine:
        _fill_data(to.data, plan.claim, engine, documents.decode(content))


def _open(to: Destination, plan: Departure) -> None:
    _admit_data(to.data, plan.claim, bytes.fromhex(plan.home))
    if to.data_found(plan) is not Found.HOME:
        raise StorageError(f"{plan.target} no longer holds the copy.")
    if to.keys:
        arrival.finish(to.keys, plan.claim, plan.digest, bytes.fromhex(plan.home))


def _turn_back(source: Path, to: Destination, plan: Departure) -> Undone:
    to.vacate_keys(plan)  # First, or the old home could forget a key that the server keeps.
    emptied, away = to.vacate_data(plan), parked_keys.put_back(list(map(Path, plan.key_folders)))
    if (source / PARKED).exists() and (source / LEFT).exists():
        disk.publish(source / PARKED, source / "data")
    (source / LEFT).unlink(missing_ok=True)
    disk.sync_path(source)
    return Undone(not emptied, away)


def _remove_departed(home: Path) -> None:
    """Remove the old home's files.

    A cluster takes only the database, so whatever else lies in the data folder stays.
    """
    for suffix in ("-wal", "-shm", ""):
        (home / PARKED / f"{sqlite.FILE}{suffix}").unlink(missing_ok=True)
    with suppress(OSError):
        (home / PARKED).rmdir()
    shutil.rmtree(home / "locks", ignore_errors=True)
    (home / policy_source.FILE).unlink(missing_ok=True)
    if (home / "keys").is_symlink():
        (home / "keys").unlink()


# Filling the schema in PostgreSQL. Every step can be repeated. Until `_admit_data`, the row that names the home
# holds a claim: no keyring fits it, and nobody makes a home there.


def _look_data(address: PostgresAddress, claim: str, home: bytes) -> Found:
    try:
        engine = PostgresEngine(address)
    except Missing:
        return Found.OTHER if _has_tables(address) else Found.NOTHING
    with closing(engine):
        if state := engine.one("SELECT home FROM state"):
            return {_id(claim): Found.CLAIM, home: Found.HOME}.get(state[0], Found.OTHER)
        return Found.OTHER if any(engine.one(f"{table.select} LIMIT 1") for table in TABLES) else Found.NOTHING


def _has_tables(address: PostgresAddress) -> bool:
    with closing(sessions.connect(address)) as connection:
        return bool(connection.execute("SELECT 1 FROM pg_tables WHERE schemaname = %s", (address.schema,)).fetchone())


def _stake_data(address: PostgresAddress, claim: str) -> None:
    connections.create_server_data(address, lambda engine: dump.insert(engine, STATE, [(_id(claim), b"", 0, 0)]))
    with closing(PostgresEngine(address)) as engine:
        _require_claimed(engine, claim)


def _fill_data(address: PostgresAddress, claim: str, source: Engine, policy: str) -> None:
    """Copy the rows and the policy in one transaction, unless they are all there. Then read every row back."""
    with closing(PostgresEngine(address)) as engine:
        if _holds(engine, claim, source, policy):
            return
        _empty(engine, claim)
        for table in TABLES:
            dump.insert(engine, table, _rows(source, table, claim))
        engine.rows("UPDATE policy SET text = ?", (policy,))
        engine.rows("UPDATE leases SET slots = ?", (Tables(source).slots_needed(),))
        engine.commit()
        if not _holds(engine, claim, source, policy):
            raise StorageError(f"The data in {address} does not read back as it was written.")


def _admit_data(address: PostgresAddress, claim: str, home: bytes) -> None:
    with closing(PostgresEngine(address)) as engine:
        engine.begin()
        engine.rows("UPDATE state SET home = ? WHERE home = ?", (home, _id(claim)))
        engine.commit()


def _vacate_data(address: PostgresAddress, claim: str) -> None:
    """Delete the rows of a claimed schema. The empty tables stay, and any home can be made in them."""
    with closing(PostgresEngine(address)) as engine:
        _empty(engine, claim)
        engine.commit()


def _empty(engine: PostgresEngine, claim: str) -> None:
    """Begin a transaction, once that of a move which was killed has ended, and delete every row in it."""
    engine.begin()
    engine.one("SELECT pg_advisory_xact_lock(?)::text", (engine.turns.turn,))
    _require_claimed(engine, claim)
    for table in TABLES:
        engine.rows(f"DELETE FROM {table.name}")
    engine.rows("UPDATE policy SET text = ''")
    engine.rows("UPDATE leases SET slots = 0, labelled = 0")


def _holds(engine: Engine, claim: str, source: Engine, policy: str) -> bool:
    pairs = (zip_longest(_rows(source, table, claim), dump.rows(engine, table)) for table in TABLES)
    same = all(ours == theirs for table in pairs for ours, theirs in table)
    return same and engine.rows("SELECT text FROM policy") == [(policy,)]


def _rows(source: Engine, table: Table, claim: str) -> Iterator[Values]:
    """Yield a table's rows as PostgreSQL will have them."""
    for row in dump.rows(source, table):
        if table is STATE:
            yield (_id(claim), *row[1:])
        elif table is dump.RECEIPTS:  # Its text has no NUL. The signed envelope keeps the reference as it was.
            yield tuple(each.replace("\0", "\ufffd") if isinstance(each, str) else each for each in row)
        else:
            yield row


def _require_claimed(engine: PostgresEngine, claim: str) -> None:
    if engine.rows("SELECT home FROM state") != [(_id(claim),)]:
        raise StorageError(f"{engine.address} was taken for another home in the middle of the move.")


def _id(claim: str) -> bytes:
    return CLAIMED + claim.encode()
