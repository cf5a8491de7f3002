"""A keyring that repeats every change on its mirrors. A mirror that fails is away, and stops nothing."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from unghost.errors import Error
from unghost.keyring import merge, slots
from unghost.keyring.file import FileKeyring
from unghost.keyring.mirror_list import Standing
from unghost.keyring.mirrors import AWAY, Mirrors
from unghost.keyring.protocol import Doomed
from unghost.keyring.slots import KeyRef, Kind, Slot, State


class MirroredKeyring(FileKeyring):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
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

    def destroy(self, doomed: Iterable[Doomed], reached: tuple[int, bytes] | None = None) -> None:
        if not self.copies.others:
            super().destroy(doomed, reached)
            return
        keys = list(doomed)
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
                    if any(map(_retains, refs, self.read_back(refs), mirror.read_back(refs))):
                        behind.append(f"key mirror {copy.number} still holds a key")
                    if mirror.was_replaced():
                        self.copies.lose(copy.id, AWAY)
                except (OSError, Error):
                    self.copies.lose(copy.id, AWAY)
        return (*(f"key mirror {absent.number} {absent.why}" for absent in self.copies.absences()), *behind)

    def mirrors(self) -> int:
        return len(self.copies.present)

    def abandoned(self) -> int:
        return sum(copy.standing is Standing.ABANDONED for copy in self.copies.copies)


def _retains(ref: KeyRef, here: Slot, there: Slot) -> bool:
    """A damaged slot may hold all but one bit of the key."""
    if there.state is State.DAMAGED:
        return True
    return there.id == ref.id and there.state < (here.state if here.id == ref.id else State.DESTROYED)
