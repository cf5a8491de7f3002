"""A keyring that repeats every change on its mirrors, and how a process finds them each time that it takes the lock.

A mirror is present only if its folder has the listed id, its keyring is this home's, its lock is
held and it has caught up. Anything else is away: it stops nothing, and nothing is claimed about it.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unghost import disk
from unghost.errors import Error
from unghost.keyring import merge, mirror_list, signing_key, slots, stray
from unghost.keyring.file import KEYRING, FileKeyring, Mirroring
from unghost.keyring.mirror_list import Copy, MirrorState
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import KeyRef, Kind, State

AWAY = "is away"
UNLISTED = "is missing from the list of mirrors"
FOREIGN = "holds another home's keyring"
DIVERGED = "was used apart and holds other keys"
FAILING = "cannot be written"
ESTRANGED = "is not in use, because the keys were copied or moved by hand"


class MirroredKeyring(FileKeyring):
    def __init__(self, folder: Path, usual: Path | None = None) -> None:
        """`usual` is the home's own key folder, if the keys are opened from another."""
        super().__init__(folder)
        self._usual = usual
        # The same open file without the repeating, for changes that are meant for this copy alone.
        self._plain = FileKeyring(folder, self._file)
        self.lock = self.copies = Mirrors(self._plain, folder)

    def close(self) -> None:
        self.copies.close()
        super().close()

    # Reading. A slot that is damaged here is read from a mirror that has missed nothing.

    def _read_again(self, number: int) -> bytes:
        raw = super()._read_again(number)
        if self.copies.present and slots.decode(number, raw).state is State.DAMAGED:
            for mirror in self.copies.present.values():
                with suppress(OSError):
                    spare = mirror.raw(range(number, number + 1))
                    if merge.in_step(self, mirror) and slots.decode(number, spare).state > State.DAMAGED:
                        return spare
        return raw

    # Writing

    def set_stamp(self, stamp: bytes) -> None:
        super().set_stamp(stamp)
        if self.copies.present:
            self.copies.each(lambda mirror: mirror.set_stamp(merge.mirrored_stamp(stamp)))

    def label(self, start: int, kind: Kind, tags: Sequence[bytes]) -> None:
        super().label(start, kind, tags)
        if self.copies.present:
            self.copies.each(lambda mirror: mirror.label(start, kind, tags))

    def sync(self) -> None:
        super().sync()
        self.copies.each(FileKeyring.sync)

    def _extend(self) -> None:
        super()._extend()
        self.copies.each(lambda mirror: mirror.append(self.raw(self._lease), self._lease))

    def destroy(self, to_destroy: Iterable[Destruction], reached: tuple[int, bytes] | None = None) -> None:
        if not self.copies.others:
            super().destroy(to_destroy, reached)
            return
        keys = list(to_destroy)
        token = self.copies.touch()  # Not every destruction moves the head.
        self._plain.destroy(keys, reached)
        self.copies.each(lambda mirror: mirror.destroy(keys, reached))
        self.copies.each(lambda mirror: mirror.set_mirroring(token))

    # Evidence

    def unconfirmed(self, refs: list[KeyRef]) -> tuple[str, ...]:
        behind = []
        for copy in self.copies.others:
            if mirror := self.copies.present.get(copy.id):
                try:
                    if any(map(merge.retains, refs, self.read_back(refs), mirror.read_back(refs))):
                        behind.append(f"key mirror {copy.number} still holds a key")
                    if mirror.was_replaced():
                        self.copies.lose(copy.id, AWAY)
                except (OSError, Error):
                    self.copies.lose(copy.id, AWAY)
        if refs and (folder := self.stray_folder()):
            behind += stray.behind(folder, self, refs)
        return (*(f"key mirror {absent.number} {absent.why}" for absent in self.copies.absences()), *behind)

    def stray_folder(self) -> Path | None:
        """Return the home's own key folder, if it has a copy of this keyring and is none of its mirrors."""
        if self._usual is None or disk.file_id(str(self._usual / KEYRING)) == self.file_id:
            return None
        if not stray.lies_in(self._usual, self.home):
            return None
        listed = {disk.file_id(copy.path) for copy in self.copies.others}
        return None if disk.file_id(str(self._usual)) in listed else self._usual

    def mirrors(self) -> int:
        return len(self.copies.present)

    def abandoned(self) -> int:
        return sum(copy.state is MirrorState.ABANDONED for copy in self.copies.copies)


class Absence(NamedTuple):
    number: int
    path: str | None
    why: str


class Mirrors:
    """It serves as the keyring's lock, which is the lock on every copy that is present."""

    def __init__(self, main: FileKeyring, folder: Path) -> None:
        self.folder = folder
        self.copies: tuple[Copy, ...] = ()
        self.own: Copy | None = None
        self.others: list[Copy] = []
        self.present: dict[str, FileKeyring] = {}
        self.logged: Callable[[], int] = lambda: 0  # The highest number that the ledger knows.
        self._main, self._own_lock = main, main.lock
        self._seen: Mirroring | None = None
        self._why: dict[str, str] = {}
        self._diverged: dict[str, tuple[Mirroring, bytes]] = {}

    def acquire(self, wait: bool) -> bool:
        while self._own_lock.acquire(wait):
            try:
                busy = self._gather()
            except BaseException:
                self.release()
                raise
            if busy is None:
                return True
            self.release()  # Its holder opened it as the main keyring, and may be waiting for ours.
            if not busy.lock.acquire(wait):
                break
            busy.lock.release()
        return False

    def release(self) -> None:
        if self.present:
            self._release_mirrors()
        self._own_lock.release()

    def close(self) -> None:
        while self.present:
            self.present.popitem()[1].close()

    def highest(self) -> int:
        """Return the highest mirror number in the list, the keyring or the ledger, so losing two hides none."""
        return max(self.logged(), self._main.mirroring().highest, *[copy.number for copy in self.copies])

    def absences(self) -> list[Absence]:
        if not ((highest := self.highest()) or self.copies):
            return []
        listed = {copy.number for copy in self.copies}
        away = [copy for copy in self.others if copy.id not in self.present]
        why, default = (self._why, AWAY) if self.own else ({}, ESTRANGED)
        # Without any list, this folder is taken for the first.
        unlisted = [n for n in range(0 if listed else 1, highest + 1) if n not in listed]
        return [
            *(Absence(copy.number, copy.path, why.get(copy.id, default)) for copy in away),
            *(Absence(number, None, UNLISTED) for number in unlisted),
        ]

    def each(self, work: Callable[[FileKeyring], object]) -> None:
        for identity, mirror in list(self.present.items()):
            try:
                work(mirror)
            except (OSError, Error):
                self.lose(identity, FAILING)
                with suppress(OSError):
                    self.touch()

    def lose(self, identity: str, why: str) -> None:
        self._why[identity] = why
        if mirror := self.present.pop(identity, None):
            mirror.lock.release()
            mirror.close()

    def touch(self) -> Mirroring:
        """Make every mirror differ until it is told the same, and every process read the list again."""
        highest = max(self._main.mirroring().highest, *(copy.number for copy in self.copies), 0)
        self._seen = Mirroring(os.urandom(16), highest)
        self._main.set_mirroring(self._seen)
        return self._seen

    def record(self, *changed: Copy) -> None:
        """Change the list. The mirrors learn of it as they catch up."""
        self._adopt(mirror_list.merged(self.copies, changed))
        self.touch()
        mirror_list.save(self.folder, self._main.home, self.copies)
        self._main.sync()

    def compare(self) -> None:
        """Compare every slot, whatever the headers say."""
        if self.present:
            self._bring_into_step()

    def _gather(self) -> FileKeyring | None:
        """Lock and bring into step every mirror that can be. Returns one that somebody else has locked."""
        if (now := self._main.mirroring()) != self._seen:
            self._adopt(mirror_list.merged(self.copies, mirror_list.load(self.folder, self._main.home)))
            self._seen = now
        if not (self.others and self.own) or self._main.was_replaced():
            return None
        while True:
            before = self.copies
            for copy in self.others if self.own else ():
                if (mirror := self._reach(copy)) and not mirror.lock.acquire(wait=False):
                    return mirror
            if not all(merge.in_step(self._main, mirror) for mirror in self.present.values()):
                self._bring_into_step()
            if self.copies == before:  # Or a mirror knew of another.
                return None
            self._release_mirrors()

    def _release_mirrors(self) -> None:
        for mirror in self.present.values():
            mirror.lock.release()

    def _adopt(self, copies: tuple[Copy, ...]) -> None:
        active = [copy for copy in copies if copy.state is MirrorState.ACTIVE]
        self.copies, self.own = copies, next((copy for copy in active if copy.is_in(self.folder)), None)
        self.others = [copy for copy in active if copy is not self.own]
        for identity in self.present.keys() - {copy.id for copy in self.others if self.own}:
            self.lose(identity, AWAY)

    def _reach(self, copy: Copy) -> FileKeyring | None:
        mirror, folder = self.present.get(copy.id), Path(copy.path)
        if mirror and mirror.folder == folder and not mirror.was_replaced():
            return mirror
        self.lose(copy.id, AWAY)
        if mirror_list.id_of(folder) != copy.id:
            return None
        try:
            self._learn(folder)
            if copy not in self.others or not self.own:
                return None
            self.present[copy.id] = mirror = merge.open_mirror(folder, self._main)
            if any(mirror is not other and mirror.is_file_of(other) for other in (self._main, *self.present.values())):
                self.lose(copy.id, AWAY)  # A link is no second copy, and we would wait for our own lock.
            elif self._diverged.get(copy.id) == (mirror.mirroring(), mirror.poll_head()):
                self.lose(copy.id, DIVERGED)
        except (OSError, Error) as error:
            self.lose(copy.id, FOREIGN if isinstance(error, merge.Foreign) else FAILING)
        return self.present.get(copy.id)

    def _learn(self, folder: Path) -> None:
        if (copies := mirror_list.merged(self.copies, mirror_list.load(folder, self._main.home))) != self.copies:
            self.record(*copies)

    def _bring_into_step(self) -> None:
        # Twice where there are several, so that what the last one brings reaches the first.
        for identity, mirror in list(self.present.items()) * min(len(self.present), 2):
            try:
                if identity in self.present:
                    self._learn(mirror.folder)
                if identity in self.present:
                    self.touch()
                    mirror_list.save(self.folder, self._main.home, self.copies)
                    mirror_list.save(mirror.folder, self._main.home, self.copies)
                    signing_key.share(self.folder, mirror.folder)
                    merge.merge(self._main, mirror)
            except merge.Diverged:
                self._diverged[identity] = mirror.mirroring(), mirror.poll_head()
                self.lose(identity, DIVERGED)
            except (OSError, Error):
                self.lose(identity, FAILING)
        self.each(self._note_in_step)

    def _note_in_step(self, mirror: FileKeyring) -> None:
        mirror.set_stamp(merge.mirrored_stamp(self._main.stamp()))
        mirror.set_mirroring(self._main.mirroring())
        mirror.sync()
