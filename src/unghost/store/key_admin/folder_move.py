"""Moving a home without leaving a second keyring behind.

1. Leave a note at both ends, and rename the old data folder. From here neither end opens.
2. Copy the data, the policy and the keys, and check the copies.
3. Note that they are whole. Remove the old data, and overwrite the old keyring last.
4. Remove the new home's note, which lets it open.

The notes say where an interrupted move stopped. No forget can run while two keyrings exist.
"""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from unghost import disk
from unghost.errors import InvalidInput, StorageError
from unghost.store import move_markers
from unghost.store.custody import carrying
from unghost.store.home import Home
from unghost.store.locations import Layout
from unghost.store.move_markers import ARRIVING, LEFT, LOCK, PARKED, Departure, Move


def move(where: Layout, target: Path, clock: Callable[[], float]) -> Move:
    from filelock import FileLock

    source, target = Path(os.path.realpath(where.home)), Path(os.path.realpath(target))
    if not (source / LEFT).exists():
        Home(where, clock, create=False).close()
    with FileLock(source / LOCK):
        begun = move_markers.read(source / LEFT)
        if isinstance(begun, Departure):
            raise move_markers.refusal(source, begun)
        if begun and begun.target != str(target):
            if begun.copied:
                move_markers.refuse_moved(source)
            _turn_back(begun, source, Path(begun.target))
            if target == source:
                return Move(str(source), str(source), begun.with_keys)
        if where.database.exists():
            _fence(where, _planned(where, source, target), clock)
        return _carry_on(source, target)


def _planned(where: Layout, source: Path, target: Path) -> Move:
    keys = Path(os.path.realpath(where.keys)) if isinstance(where.keys_at, Path) else None
    if target.is_relative_to(source) or source.is_relative_to(target) or (keys and target.is_relative_to(keys)):
        raise InvalidInput("The new home must lie apart from the old one and from its keys.")
    if (source / "data").is_symlink():
        raise InvalidInput(f"{source / 'data'} is a link. Move the folder that it names by hand; it holds no keys.")
    # A folder that a home once left is as good as empty, and so is one that this move has only just claimed.
    allowed = {LEFT, LOCK, ARRIVING, f"{ARRIVING}.new", "lost+found", ".DS_Store"}
    claimed = move_markers.read(target / ARRIVING)
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - allowed):
        raise InvalidInput(f"{target} is not an empty folder.")
    if claimed and claimed.source != str(source):
        raise InvalidInput(f"Another home is being moved to {target}.")
    return Move(str(source), str(target), with_keys=keys == source / "keys")


def _fence(where: Layout, plan: Move, clock: Callable[[], float]) -> None:
    """Processes that have the home open look for their database at each call, and then find the note."""
    source, target = Path(plan.source), Path(plan.target)
    (source / LEFT).unlink(missing_ok=True)  # From a try that got no further.
    with closing(Home(where, clock, create=False)) as home, home.exclusive() as sides:
        try:
            disk.make_folder(target)
            move_markers.write(target / ARRIVING, plan)
        except OSError as error:
            raise disk.failure(f"write to {target}, so nothing was moved", error) from None
        (target / LEFT).unlink(missing_ok=True)
        move_markers.write(source / LEFT, plan)
        sides.engine.close()
        try:
            (source / "data").rename(source / PARKED)
        except OSError as error:
            (source / LEFT).unlink()
            (target / ARRIVING).unlink()
            raise disk.failure(f"rename {source / 'data'}, so nothing was moved", error) from None
        disk.sync_path(source)


def _carry_on(source: Path, target: Path) -> Move:
    plan = move_markers.read(source / LEFT)
    if not isinstance(plan, Move):
        raise StorageError(f"There is no unghost home at {source}.")
    if not plan.copied:
        _require_claimed(plan, target)
        carrying.copy_home(source, PARKED, target, with_keys=plan.with_keys)
        move_markers.write(source / LEFT, plan := msgspec.structs.replace(plan, copied=True))
    arriving = move_markers.read(target / ARRIVING)
    if arriving and arriving.source == plan.source:
        carrying.remove_home(source, PARKED, with_keys=plan.with_keys)
        (target / ARRIVING).unlink()
        disk.sync_path(target)
    elif not (target / "data").exists():  # What is left here may be the only copy.
        raise StorageError(f"The home was moved to {target}, but is not there. Is that disk mounted?")
    return plan


def _turn_back(plan: Move, source: Path, target: Path) -> None:
    """Give up a move whose copy is not whole, as when the new disk is too small."""
    _require_claimed(plan, target)
    carrying.remove_home(target, "data", with_keys=plan.with_keys)
    if (source / PARKED).exists():
        (source / PARKED).rename(source / "data")
    (source / LEFT).unlink()
    disk.sync_path(source)
    (target / ARRIVING).unlink()


def _require_claimed(plan: Move, target: Path) -> None:
    if move_markers.read(target / ARRIVING) != plan:
        raise StorageError(f"The move to {target} was begun, but its note is not there. Is that disk mounted?")
