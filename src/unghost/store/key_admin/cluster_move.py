"""Moving a home from its folder to a cluster. No forget can run while two keyrings exist.

1. Claim the schema and the path in Vault. From here nobody opens or makes a home there.
2. Leave a note, and park the data and every key folder. From here the old home does not open either.
3. Copy the rows, the policy and the keys, and read them back. Up to here the move can be undone.
4. Overwrite the mirrors, and the old keyring last.
5. Turn the claims into the home. Remove the old files, which hold nothing that is secret.

The note says where an interrupted move stopped. Each try checks the copy again before it destroys anything.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from unghost import disk, documents
from unghost.errors import Error, InvalidInput, KeyringError, StorageError
from unghost.keyring.vault import arrival
from unghost.keyring.vault.address import VaultAddress
from unghost.keyring.vault.arrival import Found
from unghost.keyring.vault.client import Client
from unghost.store import move_markers, policy_source
from unghost.store.engines import sqlite
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.home import Home
from unghost.store.key_admin import destination, mirrors, parked_keys
from unghost.store.key_admin.destination import Destination
from unghost.store.locations import Locations
from unghost.store.move_markers import LEFT, LOCK, PARKED, Departure, Stage

Clock = Callable[[], float]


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
        folders = parked_keys.all_folders(mirrors.mirrored(storage)) if to.vault else []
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
        digest = _copy_keys(to.vault, plan) if to.vault else ""
        parked_keys.require_parked(folders)
        plan = _note(source, replace(plan, stage=Stage.DESTROYING, digest=digest))
        parked_keys.overwrite(folders)
        plan = _note(source, replace(plan, stage=Stage.OPENING))
    elif plan.stage is Stage.OPENING and to.data_found(plan) in (Found.NOTHING, Found.CLAIM):
        destination.stake_data(to.data, plan.claim)  # A failover may have lost the rows since the last try.
        _copy_data(source, to, plan)
    if plan.stage is Stage.OPENING:
        _open(to, plan)
        parked_keys.clear(folders)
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
        destination.fill_data(to.data, plan.claim, engine, documents.decode(content))


def _copy_keys(vault: Client, plan: Departure) -> str:
    """Returns the digest of what Vault was seen to hold."""
    if plan.digest and arrival.holds(vault, plan.claim, plan.digest):
        return plan.digest
    try:
        contents = parked_keys.read(Path(plan.key_folders[0]))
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
    destination.admit_data(to.data, plan.claim, bytes.fromhex(plan.home))
    if to.data_found(plan) is not Found.HOME:
        raise StorageError(f"{plan.target} no longer holds the copy.")
    if to.vault and to.keys_found(plan) is Found.CLAIM and arrival.holds(to.vault, plan.claim, plan.digest):
        arrival.admit(to.vault, plan.claim)
    if to.vault and to.keys_found(plan) is not Found.HOME:
        raise _lost(to.vault)


def _turn_back(source: Path, to: Destination, plan: Departure) -> Undone:
    to.vacate_keys(plan)  # First, or the old home could forget a key that Vault keeps.
    emptied, away = to.vacate_data(plan), parked_keys.put_back(list(map(Path, plan.key_folders)))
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
