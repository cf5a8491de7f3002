"""Looking after a home: back up, restore, mirror the keys, rotate the signing key, move, and waive a case.

Each call takes the home and its `keys` as `unghost.open` does, since some must work on a home that does not open.
The commands of the same names only parse, call these and print. Only the names in `__all__` are public.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unghost import disk, documents
from unghost.disk import Location
from unghost.errors import Error, InvalidInput
from unghost.keyring import places, servers
from unghost.keyring.paged.store import Address, snapshot_time
from unghost.ledger.receipts import Receipt
from unghost.store import connections, locations, memory, policy_source, snapshots
from unghost.store.backups import backup as backups
from unghost.store.backups import provenance
from unghost.store.backups import restore as restores
from unghost.store.backups.backup import Backup
from unghost.store.backups.provenance import Provenance as Provenance
from unghost.store.backups.restore import Found, Restore
from unghost.store.backups.reversion import Counts
from unghost.store.engines.postgres import address as postgres
from unghost.store.key_admin import folder_move, key_move, losses, mirrors, rotation
from unghost.store.key_admin.losses import Loss as Loss
from unghost.store.key_admin.mirrors import KeyFolder
from unghost.store.locations import Locations
from unghost.store.memory import Memory, home_of
from unghost.store.records import Shadows
from unghost.store.retention import policy_text, sweep
from unghost.wording import counted

__all__ = [
    "Backup",
    "Counts",
    "Found",
    "KeyFolder",
    "Mirror",
    "Move",
    "Restore",
    "Rotation",
    "backup",
    "drop_mirror",
    "key_folders",
    "mirror",
    "move",
    "restore",
    "rotate",
    "waive",
]

MAX_POLICY_BYTES = policy_source.MAX_BYTES


@dataclass(frozen=True)
class Mirror:
    """A key mirror that was added or dropped."""

    folder: KeyFolder
    receipts: tuple[Receipt, ...]  # Of the cases that had waited for it.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rotation:
    key_id: str
    old_key_remains: tuple[str, ...]  # The mirrors that are away, and so still have it.


@dataclass(frozen=True)
class Move:
    """Where a home is now. URLs have no user or password."""

    home: str
    keys: str | None = None  # Their URL, if they moved to a server.
    keys_moved: bool = False
    mirrors_overwritten: int = 0
    undone: bool = False
    complete: bool = True  # False if an undo left something to do, which `warnings` then name.
    warnings: tuple[str, ...] = ()


def backup(home: Location, file: Location, *, keys: Location | None = None) -> Backup:
    """Write the data to a new file, while others go on writing. It is useless without the live keys."""
    target = disk.checked_path(file, "The backup")
    with _open(home, keys) as opened:
        where = home_of(opened).where
        backups.require_place(where, target)
        return home_of(opened).read(lambda storage: backups.back_up(storage, target))


def restore(
    home: Location,
    file: Location,
    *,
    keys: Location | None = None,
    dry_run: bool = False,
    save_in: Location | None = None,
    confirm: Callable[[Restore], bool] | None = None,
) -> Restore:
    """Set the records back to a backup's, saving what that replaces. What was forgotten stays forgotten.

    `confirm` is shown the plan if it would undo or lose anything, and cancels the restore by returning False.
    If the result is `pending`, accept it with `Memory.finish_restore`.
    """
    where, folder = locations.locate(home, keys), None if save_in is None else disk.checked_path(save_in, "--save-in")
    with restores.checked(where, disk.checked_path(file, "The backup"), time.time, folder) as source:
        if dry_run:
            return restores.plan(source)
        may_undo = True
        if confirm:
            planned = restores.plan(source)
            may_undo = bool(planned.counts.undone or planned.counts.unreadable or planned.found is Found.DAMAGED)
            if may_undo and not confirm(planned):
                raise InvalidInput("The restore was not confirmed, so nothing was changed.")
        return restores.restore(source, may_undo=may_undo)


def mirror(home: Location, folder: Location, *, keys: Location | None = None) -> Mirror:
    """Keep a second live copy of the keys in a new or empty folder. It is safe to run again."""
    with _open(home, keys) as opened:
        added, issued = mirrors.add(home_of(opened), folder)
        place, warnings = disk.checked_path(folder, "The mirror"), []
        if places.same_disk(home_of(opened).where.keys, place):
            warnings.append("Warning: it is on the same disk as the keys, so one failure can take both.")
    if risk := places.risk(place, "it"):
        warnings.append(f"Warning: {risk}")
    return Mirror(added, tuple(issued), tuple(warnings))


def key_folders(home: Location, *, keys: Location | None = None) -> list[KeyFolder]:
    """List the key folder that is open, and then its mirrors by number."""
    with _open(home, keys) as opened, home_of(opened).exclusive() as storage:
        return mirrors.folders(storage)


def drop_mirror(home: Location, which: int | Location, *, keys: Location | None = None, gone: bool = False) -> Mirror:
    """Destroy the keys of a mirror, named by its number or folder. `gone` gives up one that cannot be reached.

    It also destroys a stray keyring, named by its folder.
    """
    with _open(home, keys) as opened:
        dropped, issued = mirrors.drop(home_of(opened), str(which), gone=gone)
    return Mirror(dropped, tuple(issued))


def rotate(home: Location, *, keys: Location | None = None) -> Rotation:
    """Sign receipts with a new key, and destroy the old one. Earlier receipts stay valid."""
    return Rotation(*rotation.rotate(locations.locate(home, keys), time.time))


def move(
    home: Location,
    to: Location | None = None,
    *,
    keys: Location | None = None,
    to_keys: str | None = None,
    undo: bool = False,
) -> Move:
    """Move a home from its folder to another or to a postgresql:// URL, or its keys to the URL `to_keys`.

    It leaves no keyring behind. If it is interrupted, call it again; `undo` gives up a move to a server.
    """
    if to_keys is None and servers.is_url(to):
        to, to_keys = None, str(to)
    if to_keys is not None and not servers.is_url(to_keys):
        raise InvalidInput("--to-keys must be like s3://BUCKET/PREFIX?snapshots=none, or a Vault URL.")
    where, new_keys = locations.locate(home, keys), servers.parse(to_keys) if to_keys else None
    if new_keys and (to is None or _is_at(where, to)):
        return _move_keys(where, new_keys, undo)
    if to is None:
        raise InvalidInput("Name the new home, or the keys' new place with --to-keys.")
    if postgres.is_postgres_url(home):
        raise InvalidInput("Only a home in a folder can be moved. Name that with --home, and the new home first.")
    if postgres.is_postgres_url(to):
        return (_undo if undo else _to_cluster)(where, postgres.parse(str(to)), new_keys)
    if to_keys:
        raise InvalidInput("Move the keys and the folder in two steps: `move --to-keys URL`, and then `move DIR`.")
    if undo:
        raise InvalidInput("To undo a move to a folder, name the old home as the new one, without --undo.")
    moved = folder_move.move(where, locations.checked_folder(to, "The new home"), time.time)
    key_place, undone = Path(moved.target, "keys") if moved.with_keys else where.keys_at, moved.source == moved.target
    risk = places.risk(key_place, "the key folder") if isinstance(key_place, Path) else ""
    warnings = (f"Warning: {risk}",) if risk else ()
    return Move(moved.target, keys_moved=moved.with_keys and not undone, undone=undone, warnings=warnings)


def _is_at(where: Locations, home: Location) -> bool:
    if postgres.is_postgres_url(home):
        return postgres.parse(str(home)) == where.data_at
    folder = locations.checked_folder(home, "The new home")
    return isinstance(where.data_at, Path) and os.path.realpath(folder) == os.path.realpath(where.data_at)


def _move_keys(where: Locations, keys: Address, undo: bool) -> Move:
    if undo:
        left = _still_parked(key_move.undo(where, keys, time.time))
        return Move(str(where.data_at), undone=True, complete=not left, warnings=left)
    moved = key_move.move(where, keys, time.time)
    warnings = _arrival_warnings(moved.abandoned, None if moved.snapshots else keys)
    if moved.snapshots:
        warnings += (
            f"Warning: the old place's snapshots still have the keys. They are {snapshots.described(moved.snapshots)}, "
            "and every forget waits so long. When the last of them is gone, run: unghost keys snapshots TIME",
        )
    return Move(str(where.data_at), moved.target, True, max(len(moved.key_folders) - 1, 0), warnings=warnings)


def _to_cluster(where: Locations, data: postgres.PostgresAddress, keys: Address | None) -> Move:
    from unghost.store.key_admin import cluster_move  # It needs an extra, which parsing the URL has asked for.

    moved = cluster_move.move(where, data, keys, time.time)
    overwritten, warnings = max(len(moved.key_folders) - 1, 0), _arrival_warnings(moved.abandoned, keys)
    return Move(moved.target, moved.target_keys, keys is not None, overwritten, warnings=warnings)


def _undo(where: Locations, data: postgres.PostgresAddress, keys: Address | None) -> Move:
    from unghost.store.key_admin import cluster_move

    undone = cluster_move.undo(where, data, keys, time.time)
    rows = f"{data} could not be emptied, and may hold ciphertext. Run this again when it is back."
    left = (rows,) * undone.rows_remain + _still_parked(undone.mirrors_away)
    return Move(str(where.home), undone=True, complete=not left, warnings=left)


def _arrival_warnings(abandoned: int, keys: Address | None) -> tuple[str, ...]:
    warnings = []
    if abandoned:
        given_up = f"{counted(abandoned, 'mirror')} given up earlier"
        warnings.append(f"Warning: not overwritten: {given_up}. If one turns up, destroy it yourself.")
    if keys and keys.snapshots is None:
        warnings.append(
            "Warning: no forget is complete until the keys' URL declares ?snapshots=none, or a time like 7d."
        )
    return tuple(warnings)


def _still_parked(folders: list[Path]) -> tuple[str, ...]:
    step = "When it is back, take .moving off the names of its two files."
    return tuple(f"The mirror in {folder} is away. {step}" for folder in folders)


def _open(home: Location, keys: Location | None) -> Memory:
    return memory.open(home, keys=keys, create=False)


# For the commands alone


def lost_keys(home: Location, keys: Location | None, *, accept: bool) -> Loss:
    """Count the records whose keys an older keyring lacks. With `accept`, remove them so that the home opens."""
    where = locations.locate(home, keys)
    if (loss := losses.assess(where, time.time)) and accept:
        losses.accept(where, time.time, loss)
    return loss


def key_snapshots(home: Location, keys: Location | None, kept: str | None) -> float | None:
    """Return for how many seconds the key server's snapshots count as kept, after setting that to `kept`."""
    seconds = None if kept is None else snapshot_time(kept, "The time")
    with _open(home, keys) as opened, home_of(opened).exclusive() as storage:
        if seconds is not None:
            snapshots.shorten(storage, seconds)
        return snapshots.paged(storage).traits.snapshots


described_snapshots = snapshots.described


def policy(home: Location, keys: Location | None) -> str:
    return documents.decode(policy_text.read(locations.locate(home, keys)))


def set_policy(home: Location, keys: Location | None, content: bytes, source: str) -> None:
    policy_text.replace(locations.locate(home, keys), content, source)


def public_key(home: Location, keys: Location | None) -> str:
    """Read the home's public keys without opening it, so that receipts can be verified while its data is away."""
    return connections.signer_of(locations.locate(home, keys)).pem()


def provenance_of(home: Location, keys: Location | None, verified: Sequence[Receipt]) -> list[Provenance]:
    """Look receipts up in a home's ledger. If the home does not open, their signatures are all that there is."""
    try:
        with _open(home, keys) as opened:
            return home_of(opened).read(lambda storage: [provenance.of(storage, receipt) for receipt in verified])
    except Error:
        return [Provenance.UNCHECKED] * len(verified)


def key_place(home: Location, keys: Location | None) -> str:
    return str(locations.locate(home, keys).keys_at)


def shadows(opened: Memory) -> Shadows:
    """Count the records that have expired and are not yet swept."""
    with home_of(opened).exclusive() as storage:
        return sweep.shadows(storage)


def orphans(opened: Memory) -> int:
    """Count the keys whose records only a newer copy of the data has."""
    with home_of(opened).exclusive() as storage:
        return len(storage.tables.orphans())


def waive(home: Location, case: str, *, reason: str, keys: Location | None = None) -> Receipt:
    """Close an `unverified` case, named by its id or its reference, with a reason that is signed into its receipt."""
    from unghost.guard import waivers

    with memory.open(home, keys=keys, create=False) as opened:
        return waivers.waive(opened, case, reason)
