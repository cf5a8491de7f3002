"""Moving a home's keys to a server, while its data stays. No forget can run while two keyrings exist.

1. Claim the new place. From here nobody opens or makes a home there.
2. Leave a note with the old keyring, and put it out of use. From here the home does not open.
3. Copy the keys, and read them back. Up to here the move can be undone.
4. Destroy the old keyring, and its mirrors.
5. Turn the claim into the keyring.

The note says where an interrupted move stopped. Each try checks the copy again before it destroys anything.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from unghost import disk
from unghost.errors import NO_HOME, Error, InvalidInput, StorageError
from unghost.keyring import servers
from unghost.keyring.paged import arrival, departure
from unghost.keyring.paged.arrival import Contents, Found
from unghost.keyring.paged.store import Address, PageStore
from unghost.store import connections, move_markers, snapshots
from unghost.store.home import Home
from unghost.store.key_admin import mirrors, parked_keys
from unghost.store.locations import Locations
from unghost.store.move_markers import KEYS_LEFT, KeyMove, Stage
from unghost.store.storage import Storage

Clock = Callable[[], float]
Lock = Callable[[], AbstractContextManager[None]]


class FromFolder:
    def __init__(self, folder: Path) -> None:
        self._note = folder / KEYS_LEFT
        self.identity = os.fsencode(f"{os.path.realpath(folder)}:{disk.file_id(str(folder))}")

    def note(self) -> KeyMove | None:
        return move_markers.read_key_move(self._note)

    def write(self, plan: KeyMove) -> None:
        move_markers.write(self._note, plan)

    def planned(self, storage: Storage, plan: KeyMove) -> KeyMove:
        folders = parked_keys.all_folders(mirrors.mirrored(storage))
        return replace(plan, key_folders=tuple(map(str, folders)), abandoned=storage.keyring.abandoned())

    def fence(self, plan: KeyMove) -> None:
        """Park the key folders, the one in use last. Until then the home serves, and a further try starts again."""
        parked_keys.park(_folders(plan)[::-1])

    def is_fenced(self, plan: KeyMove) -> bool:
        return parked_keys.is_parked(_folders(plan)[0])

    def contents(self, plan: KeyMove) -> Contents:
        return parked_keys.contents(_folders(plan)[0])

    def require_present(self, plan: KeyMove) -> None:
        parked_keys.require_parked(_folders(plan))

    def destroy(self, plan: KeyMove) -> None:
        parked_keys.overwrite(_folders(plan))

    def stay(self, plan: KeyMove) -> list[Path]:
        away = parked_keys.put_back(_folders(plan))
        self._note.unlink(missing_ok=True)
        disk.sync_path(self._note.parent)
        return away


class FromServer:
    def __init__(self, store: PageStore) -> None:
        self._store, self.identity = store, str(store.address).encode()

    def note(self) -> KeyMove | None:
        return move_markers.key_move(found, self._store.address) if (found := departure.note(self._store)) else None

    def write(self, plan: KeyMove) -> None:
        departure.leave(self._store, plan, f"is out of use. {move_markers.keys_refusal(plan)}".removesuffix("."))

    def planned(self, storage: Storage, plan: KeyMove) -> KeyMove:
        if unread := storage.keyring.unread_settings():  # That also notes a replica, which would stay.
            raise InvalidInput(f"The keys' bucket does not show its {' or '.join(unread)} settings. Nothing was moved.")
        snapshots.settle(storage)
        if (kept := storage.keyring.traits.snapshots) is None:
            raise InvalidInput(
                "Snapshots of the keys' present place would outlive the move, and nobody has said whether there are "
                "any. Add ?snapshots=none to their URL, or how long they are kept."
            )
        departure.require_erasable(self._store)
        return replace(plan, snapshots=kept)

    def fence(self, plan: KeyMove) -> None:
        """Do nothing, since the note has taken the head's place."""

    def is_fenced(self, plan: KeyMove) -> bool:
        return True

    def contents(self, plan: KeyMove) -> Contents:
        time.sleep(self._store.timing.takeover)  # Running clients notice the note, and send their last labels.
        return departure.contents(self._store)

    def require_present(self, plan: KeyMove) -> None:
        """Do nothing, since writing the note shows that."""

    def destroy(self, plan: KeyMove) -> None:
        departure.destroy(self._store)

    def stay(self, plan: KeyMove) -> list[Path]:
        departure.stay(self._store)
        return []


Source = FromFolder | FromServer


def move(where: Locations, keys: Address, clock: Clock) -> KeyMove:
    with _ends(where, keys) as (source, target, locked):
        if (plan := source.note()) and plan.stage is Stage.COPYING and not source.is_fenced(plan):
            _turn_back(source, target, _under_way(source, target))  # Running processes may have added a mirror since.
        if not source.note():
            _begin(where, source, target, clock)
        with locked():
            plan = _under_way(source, target)
            try:
                return _carry_on(source, target, plan)
            except (Error, OSError) as error:
                with suppress(Error, OSError):
                    plan = source.note() or plan
                raise move_markers.interrupted(error, plan.stage) from None


def undo(where: Locations, keys: Address, clock: Clock) -> list[Path]:
    """Undo a move that is still copying. Returns the mirrors that are away."""
    with _ends(where, keys) as (source, target, locked):
        if not source.note():  # It may have got as far as its claim.
            with closing(Home(where, clock, create=False)) as home, home.exclusive() as storage:
                arrival.vacate(target, _claim(storage, source))
            return []
        with locked():
            return _turn_back(source, target, _under_way(source, target))


@contextmanager
def _ends(where: Locations, keys: Address) -> Iterator[tuple[Source, PageStore, Lock]]:
    """Moves take turns on the data's lock. For keys on a server that is the home's own, which `_begin` takes too."""
    if str(old := where.keys_at) == str(keys):
        raise InvalidInput("The keys are there already. Name their present place with --keys.")
    if not connections.has_data(where):
        raise StorageError(NO_HOME.format(where.data_at))
    with ExitStack() as stack:
        target = stack.enter_context(closing(servers.connect(keys)))
        try:
            if isinstance(old, Path):
                stack.enter_context(connections.data_locked(where))
                yield FromFolder(old), target, nullcontext
            else:
                source = FromServer(stack.enter_context(closing(servers.connect(old))))
                yield source, target, partial(connections.data_locked, where)
        except OSError as error:
            raise move_markers.interrupted(error, Stage.COPYING) from None


def _under_way(source: Source, target: PageStore) -> KeyMove:
    """Read the note again, under the lock. After a failover the new place may have another name."""
    if (plan := source.note()) is None:
        raise StorageError("Somebody undid the move just now.")
    if plan.target != target.address.url and _look(target, plan) not in (Found.CLAIM, Found.HOME):
        raise StorageError(move_markers.keys_refusal(plan))
    return replace(plan, target=target.address.url)


def _claim(storage: Storage, source: Source) -> str:
    """Derive the claim from the home and its keys' place. It cannot be random, since it comes before the note."""
    return sha256(storage.keyring.home + source.identity).hexdigest()[:32]


def _look(target: PageStore, plan: KeyMove) -> Found:
    return arrival.look(target, plan.claim, bytes.fromhex(plan.home))


def _stake(target: PageStore, plan: KeyMove) -> None:
    arrival.require_free(target.address.url, _look(target, plan))
    arrival.stake(target, plan.claim)


def _begin(where: Locations, source: Source, target: PageStore, clock: Clock) -> None:
    with closing(Home(where, clock, create=False)) as home, home.exclusive(thorough=True) as storage:
        mirrors.refuse_move_with_stray(storage)
        plan = source.planned(storage, KeyMove(target.address.url, storage.keyring.home.hex(), _claim(storage, source)))
        _stake(target, plan)
        storage.keyring.sync()
        source.write(plan)
        source.fence(plan)


def _carry_on(source: Source, target: PageStore, plan: KeyMove) -> KeyMove:
    def reach(stage: Stage, digest: str) -> KeyMove:
        source.write(reached := replace(plan, stage=stage, digest=digest))
        return reached

    if plan.stage in (Stage.COPYING, Stage.DESTROYING):
        _stake(target, plan)
        digest = arrival.copy(target, plan.claim, plan.digest, lambda: source.contents(plan))
        source.require_present(plan)
        plan = reach(Stage.DESTROYING, digest)
        source.destroy(plan)
        plan = reach(Stage.OPENING, digest)
    if plan.stage is Stage.OPENING:
        arrival.finish(target, plan.claim, plan.digest, bytes.fromhex(plan.home))
        parked_keys.clear(_folders(plan))
        plan = reach(Stage.DONE, "")
    return plan


def _turn_back(source: Source, target: PageStore, plan: KeyMove) -> list[Path]:
    if plan.stage is not Stage.COPYING:
        raise InvalidInput(f"It is too late to undo the move. {move_markers.keys_refusal(plan)}")
    arrival.vacate(target, plan.claim)  # First, or the old keyring could forget a key that the new place keeps.
    return source.stay(plan)


def _folders(plan: KeyMove) -> list[Path]:
    return list(map(Path, plan.key_folders))
