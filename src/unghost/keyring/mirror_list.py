"""The list of a home's key folders. Each of them keeps the whole list, so any one knows of the others.

An entry is never removed, only replaced by a later version of itself. Two lists therefore merge
without asking which is newer.
"""

import json
import os
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct, field

from unghost import disk
from unghost.errors import KeyringError

FORMAT = 1
LIST = "mirrors.json"
ID = "mirror-id"
MAX_MIRRORS = 255


class MirrorState(StrEnum):
    ACTIVE = "active"
    ABANDONED = "abandoned"  # The owner declared it gone. Its keys were not seen to be destroyed.
    DESTROYED = "destroyed"


class Copy(Struct, frozen=True):
    """One key folder. Receipts name it by its number, and the first of a home is 0."""

    id: str
    number: int
    path: str
    state: MirrorState = field(name="standing", default=MirrorState.ACTIVE)
    version: int = 0
    birthmark: str = ""

    def now(self, **changes: object) -> "Copy":
        return msgspec.structs.replace(self, version=self.version + 1, **changes)

    def is_in(self, folder: Path) -> bool:
        """Files copied from this folder have its id too, so the place must match as well."""
        if id_of(folder) != self.id:
            return False
        if disk.file_id(self.path) == disk.file_id(str(folder)):
            return True
        return birthmark(folder) == self.birthmark and id_of(Path(self.path)) != self.id


class MirrorList(Struct, frozen=True):
    home: str
    copies: tuple[Copy, ...]
    format: int = FORMAT


def read(folder: Path) -> MirrorList | None:
    """Return the list, or None if it is missing or damaged. The keyring and the ledger still say how long it was."""
    try:
        listed = msgspec.convert(json.loads((folder / LIST).read_bytes()), MirrorList)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
    if listed.format != FORMAT:
        raise KeyringError(f"{folder / LIST} has format {listed.format}. Upgrade unghost to open it.")
    return listed if all(map(_is_possible, listed.copies)) else None


def _is_possible(copy: Copy) -> bool:
    try:
        path = os.fsencode(copy.path)
    except UnicodeError:
        return False
    return b"\0" not in path and 0 <= copy.number <= MAX_MIRRORS


def load(folder: Path, home: bytes) -> tuple[Copy, ...]:
    listed = read(folder)
    return listed.copies if listed and listed.home == home.hex() else ()


def save(folder: Path, home: bytes, copies: tuple[Copy, ...]) -> None:
    if load(folder, home) != copies:
        disk.create(folder / LIST, json.dumps(msgspec.to_builtins(MirrorList(home.hex(), copies)), indent=2).encode())


def merged(*lists: Iterable[Copy]) -> tuple[Copy, ...]:
    # At equal versions the entry that is still active wins, since it claims less.
    ranked = sorted(
        (copy for each in lists for copy in each), key=lambda c: (c.version, c.state is MirrorState.ACTIVE, c.path)
    )
    return tuple(sorted({copy.id: copy for copy in ranked}.values(), key=lambda copy: (copy.number, copy.id)))


def id_of(folder: Path) -> str | None:
    try:
        return (folder / ID).read_bytes().hex()
    except OSError:
        return None


def assign_id(folder: Path, number: int, identity: str | None = None) -> Copy:
    identity = identity or os.urandom(16).hex()
    disk.create(folder / ID, bytes.fromhex(identity))
    return Copy(identity, number, os.path.realpath(folder), birthmark=birthmark(folder))


def birthmark(folder: Path) -> str:
    """Return a mark that stays when the folder is renamed or mounted elsewhere, and differs in any copy of it."""
    status = (folder / ID).stat()
    return f"{status.st_ino}:{status.st_ctime_ns}"
