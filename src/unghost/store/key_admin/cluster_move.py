"""Moving a home from its folder to a cluster. No forget can run while two keyrings exist.

1. Claim the schema and the path in Vault. From here nobody opens or makes a home there.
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
from unghost.errors import Error, InvalidInput, KeyringError, StorageError
from unghost.keyring import enrolment, mirror_list, signing_key
from unghost.keyring import folder as key_folder
from unghost.keyring.file import KEYRING, FileKeyring
from unghost.keyring.mirror_list import MirrorState
from unghost.keyring.mirrors import MirroredKeyring
from unghost.keyring.vault import arrival
from unghost.keyring.vault.address import VaultAddress
from unghost.keyring.vault.arrival import Contents, Found
from unghost.keyring.vault.client import Client
from unghost.store import connections, move_markers, policy_source
from unghost.store.engines import sqlite
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.engine import Missing, PostgresEngine
from unghost.store.engines.protocol import Engine
from unghost.store.home import Home
from unghost.store.key_admin import mirrors
from unghost.store.locations import Locations
from unghost.store.move_markers import CLAIMED, LEFT, LOCK, PARKED, Departure, Stage
from unghost.store.sql import dump
from unghost.store.sql.dump import STATE, TABLES, Table, Values
from unghost.store.sql.tables import Tables

Clock = Callable[[], float]

# The id first: other folders then take this one for away, and do not write its keyring anew.
_PARKED_FILES = {name: f"{name}.moving" for name in (mirror_list.ID, KEYRING)}
_KEYRING = _PARKED_FILES[KEYRING]
_SECRETS = (f"{signing_key.SIGNING_KEY}.new", signing_key.SIGNING_KEY, f"{KEYRING}.new", _KEYRING)


class Undone(NamedTuple):
    rows_remain: bool
    mirrors_away: list[Path]


def move(where: Locations, data: PostgresAddress, keys: VaultAddress | None, clock: Clock) -> Departure:
    with _taking_turns(where, data, keys, clock) as (source, to, plan):
        if plan and plan.stage is Stage.COPYING and not (source / PARKED).exists():
            _turn_back(source, to, plan)  # Running processes were not stopped yet, and may have added a mirror.
            plan = None
        plan = plan or _begin(where, source, to, clock)
        try:
            return _carry_on(source, to, plan)
        except (Error, OSError) as error:
            raise _interrupted(source, error) from None


def undo(where: Locations, data: PostgresAddress, keys: VaultAddress | None, clock: Clock) -> Undone:
    with _taking_turns(where, data, keys, clock) as (source, to, plan):
        if plan and plan.stage is not Stage.COPYING:
            raise InvalidInput(f"It is too late to undo the move. {move_markers.refusal(source, plan)}")
        return _turn_back(source, to, plan or _planned(where, source, to, clock))


@dataclass(frozen=True)
class Destination:
    """The two servers that a home moves to, and what a move may assume about them."""

    data: PostgresAddress
    vault: Client | None  # None if the keys are in Vault already.

    @property
    def names(self) -> tuple[str, str | None]:
        """For a note or a message, so without a user or a password."""
        schema = "" if self.data.schema == PostgresAddress.schema else f"?schema={self.data.schema}"
        return f"{self.data}{schema}", f"vault+{self.vault.address}" if self.vault else None

    def data_found(self, plan: Departure) -> Found:
        return _look_data(self.data, plan.claim, bytes.fromhex(plan.home))

    def keys_found(self, plan: Departure) -> Found | None:
        return arrival.look(self.vault, plan.claim, bytes.fromhex(plan.home)) if self.vault else None

    def is_that_of(self, plan: Departure) -> bool:
        """After a failover a server may have another name. The claim then shows that it is the same."""
        (data, keys), ours = self.names, (Found.CLAIM, Found.HOME)
        same_keys = keys == plan.target_keys or (plan.target_keys is not None and self.keys_found(plan) in ours)
        return same_keys and (data == plan.target or self.data_found(plan) in ours)

    def require_free(self, plan: Departure) -> None:
        for name, found in zip(self.names, (self.data_found(plan), self.keys_found(plan)), strict=True):
            if found in (Found.HOME, Found.OTHER):
                what = "a copy of this home" if found is Found.HOME else "another home, or something else"
                raise InvalidInput(f"{name} is not empty: it holds {what}. Name another schema or path.")

    def stake(self, plan: Departure) -> None:
        _stake_data(self.data, plan.claim)
        if self.vault:
            arrival.stake(self.vault, plan.claim)

    def vacate_keys(self, plan: Departure) -> None:
        if self.vault:
            arrival.vacate(self.vault, plan.claim)

    def vacate_data(self, plan: Departure) -> bool:
        """Whether it could. The rows are only ciphertext, so a database that is lost need not keep a home shut."""
        with suppress(Error):
            if self.data_found(plan) is Found.CLAIM:
                _vacate_data(self.data, plan.claim)
            return True
        return False


@contextmanager
def _taking_turns(
    where: Locations, data: PostgresAddress, keys: VaultAddress | None, clock: Clock
) -> Iterator[tuple[Path, Destination, Departure | None]]:
    from filelock import FileLock

    source = Path(os.path.realpath(where.home))
    if not (source / LEFT).exists():
        Home(where, clock, create=False).close()
    with FileLock(source / LOCK), ExitStack() as stack:
        to = Destination(data, stack.enter_context(closing(Client(keys))) if keys else None)
        plan = move_markers.read(source / LEFT)
        if isinstance(plan, move_markers.Move) or (plan and not to.is_that_of(plan)):
            raise move_markers.refusal(source, plan)
        yield source, to, replace(plan, target=to.names[0], target_keys=to.names[1]) if plan else None


def _planned(where: Locations, source: Path, to: Destination, clock: Clock) -> Departure:
    if isinstance(where.keys_at, Path) and not to.vault:
        raise InvalidInput("The keys move with the data. Give --to-keys a Vault URL.")
    if to.vault and not isinstance(where.keys_at, Path):
        raise InvalidInput("The keys are in Vault already, and stay there. Leave --to-keys out.")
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
        folders = _all_folders(mirrors.mirrored(storage)) if to.vault else []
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
        _park(folders)
    if plan.stage in (Stage.COPYING, Stage.DESTROYING):
        to.require_free(plan)
        to.stake(plan)
        _copy_data(source, to, plan)
        digest = _copy_keys(to.vault, plan) if to.vault else ""
        _require_parked(folders)
        plan = _note(source, replace(plan, stage=Stage.DESTROYING, digest=digest))
        _overwrite(folders)
        plan = _note(source, replace(plan, stage=Stage.OPENING))
    elif plan.stage is Stage.OPENING and to.data_found(plan) in (Found.NOTHING, Found.CLAIM):
        _stake_data(to.data, plan.claim)  # A failover may have lost the rows since the last try.
        _copy_data(source, to, plan)
    if plan.stage is Stage.OPENING:
        _open(to, plan)
        _clear_folders(folders)
        plan = _note(source, replace(plan, stage=Stage.DONE, digest=""))
    _remove_departed(source, PARKED)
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


def _copy_keys(vault: Client, plan: Departure) -> str:
    """Returns the digest of what Vault was seen to hold."""
    if plan.digest and arrival.holds(vault, plan.claim, plan.digest):
        return plan.digest
    try:
        contents = _read_keys(Path(plan.key_folders[0]))
    except KeyringError:
        if not plan.digest:
            raise
        raise _lost(vault) from None
    if plan.digest not in ("", digest := contents.digest()):
        raise _lost(vault)
    arrival.fill(vault, plan.claim, contents)
    if not arrival.holds(vault, plan.claim, digest):
        raise vault.error("does not give the keys back as they were written")
    return digest


def _lost(vault: Client) -> KeyringError:
    return vault.error("has lost keys that it had, and the old keyring is overwritten. Restore a later snapshot")


def _open(to: Destination, plan: Departure) -> None:
    _admit_data(to.data, plan.claim, bytes.fromhex(plan.home))
    if to.data_found(plan) is not Found.HOME:
        raise StorageError(f"{plan.target} no longer holds the copy.")
    if to.vault and to.keys_found(plan) is Found.CLAIM and arrival.holds(to.vault, plan.claim, plan.digest):
        arrival.admit(to.vault, plan.claim)
    if to.vault and to.keys_found(plan) is not Found.HOME:
        raise _lost(to.vault)


def _turn_back(source: Path, to: Destination, plan: Departure) -> Undone:
    to.vacate_keys(plan)  # First, or the old home could forget a key that Vault keeps.
    emptied, away = to.vacate_data(plan), _put_back(list(map(Path, plan.key_folders)))
    if (source / PARKED).exists() and (source / LEFT).exists():
        disk.publish(source / PARKED, source / "data")
    (source / LEFT).unlink(missing_ok=True)
    disk.sync_path(source)
    return Undone(not emptied, away)


def _interrupted(source: Path, error: Error | OSError) -> Error:
    cause = disk.failure(f"use {error.filename or 'the old home'}", error) if isinstance(error, OSError) else error
    plan = move_markers.read(source / LEFT)
    back = ", or add --undo to go back" if isinstance(plan, Departure) and plan.stage is Stage.COPYING else ""
    return StorageError(f"{cause} The move is not finished. Run it again{back}.")


def _remove_departed(home: Path, data: str) -> None:
    """A cluster takes only the database, so whatever else lies in the data folder stays."""
    for suffix in ("-wal", "-shm", ""):
        (home / data / f"{sqlite.FILE}{suffix}").unlink(missing_ok=True)
    with suppress(OSError):
        (home / data).rmdir()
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
    """In one transaction, unless it is all there. Then every row is read back."""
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
    """The empty tables stay, and any home can be made in them."""
    with closing(PostgresEngine(address)) as engine:
        _empty(engine, claim)
        engine.commit()


def _empty(engine: PostgresEngine, claim: str) -> None:
    """Begins a transaction, once that of a move which was killed has ended."""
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
    """As PostgreSQL will have them."""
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


# Key folders on their way to Vault: put out of use, read, and in the end overwritten or put back.
#
# A parked keyring opens with no copy of the data, so no forget can reach it and miss the one in Vault.
# Every step can be repeated.


def _all_folders(keyring: MirroredKeyring) -> list[Path]:
    """The one in use comes first. The caller holds the lock."""
    mirrors = keyring.copies
    mirrors.compare()  # A mirror may have the last whole copy of a slot.
    for absent in mirrors.absences():
        raise InvalidInput(
            f"Key mirror {absent.number} {absent.why}, so its keys could not be destroyed, and nothing was moved. "
            "See: unghost keys list"
        )
    for copy in mirrors.copies:
        if copy.state is MirrorState.ABANDONED and enrolment.can_destroy(keyring, copy):
            raise InvalidInput(
                f"Key mirror {copy.number} was given up, but is back. Run: unghost keys drop {copy.number}"
            )
    return [folder.resolve() for folder in (keyring.folder, *(each.folder for each in mirrors.present.values()))]


def _park(folders: list[Path]) -> None:
    for folder in filter(Path.is_dir, folders):
        _rename(folder, _PARKED_FILES)
    _require_parked(folders)


def _put_back(folders: list[Path]) -> list[Path]:
    """Returns the mirrors that are away. Those stay parked, and so count as away when they return."""
    away = [folder for folder in folders if not any((folder / name).exists() for name in (_KEYRING, KEYRING))]
    if folders and folders[0] in away:
        raise _away(folders[0])
    for folder in folders:
        if folder not in away:
            _rename(folder, {parked: name for name, parked in reversed(_PARKED_FILES.items())})
    return away


def _rename(folder: Path, names: dict[str, str]) -> None:
    for old, new in names.items():
        if (folder / old).exists():
            if (folder / new).exists():
                raise StorageError(f"{folder} has both {old} and {new}. A file was put there during the move.")
            disk.publish(folder / old, folder / new)


def _require_parked(folders: list[Path]) -> None:
    for folder in folders:
        if not (folder / _KEYRING).exists():
            raise _away(folder)


def _away(folder: Path) -> StorageError:
    return StorageError(f"The keys in {folder} are away. Is that disk mounted?")


def _read_keys(folder: Path) -> Contents:
    with closing(FileKeyring(folder, disk.File(str(folder / _KEYRING)))) as keyring:
        keyring.lock.acquire(wait=True)  # For a call that began before it was parked.
        head, signer = keyring.head(), (signing_key.load(folder), tuple(signing_key.public_keys(folder).values()))
        return Contents(head, keyring.root_key, keyring.stamp(), signer, keyring.raw(range(head.slots)))


def _overwrite(folders: list[Path]) -> None:
    """The files stay, full of zeroes, so that the next try can tell this folder from an empty mount point."""
    for folder in reversed(folders):
        _require_parked([folder])
        for path in filter(Path.exists, (folder / name for name in _SECRETS)):
            with closing(disk.File(str(path))) as file:
                file.blank()


def _clear_folders(folders: list[Path]) -> None:
    """Only tidies up after `_overwrite`. Other files are left alone."""
    for folder in folders:
        with suppress(OSError):  # It may be a mount point, or hold someone's files.
            if (folder / _KEYRING).exists():
                for path in [path for path in folder.iterdir() if key_folder.is_ours(path)]:
                    path.unlink()
                for name in _PARKED_FILES.values():
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()
