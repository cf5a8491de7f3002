"""A stray keyring: one that was left in the home's own key folder, while the keys are opened from somewhere else.

No forget writes to it, since it is no mirror and may have keys of its own. But it opens every backup.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unghost import disk
from unghost.errors import Error, KeyringError
from unghost.keyring import merge
from unghost.keyring.file import KEYRING, FileKeyring
from unghost.keyring.protocol import Keyring
from unghost.keyring.slots import KeyRef, State

_CHUNK = 4096


STRAY = "a stray keyring in the home's own key folder"


def lies_in(folder: Path, home: bytes) -> bool:
    """Whether a folder has a keyring of this home. One that cannot be read may be."""
    try:
        (folder / KEYRING).stat()
        merge.require_ours(folder, home)
    except (FileNotFoundError, NotADirectoryError, merge.Foreign):
        return False
    except (OSError, KeyringError):
        pass
    return True


@contextmanager
def opened(folder: Path) -> Iterator[FileKeyring]:
    with closing(FileKeyring(folder, disk.File(str(folder / KEYRING), os.O_RDONLY))) as keyring:
        yield keyring


def behind(folder: Path, main: Keyring, refs: list[KeyRef]) -> tuple[str, ...]:
    """Say so if a stray keyring has one of these keys less forgotten than `main` has."""
    try:
        with opened(folder) as left:
            kept = any(map(merge.retains, refs, main.read_back(refs), left.read_back(refs)))
    except (OSError, Error):
        return (f"{STRAY} cannot be read (see `unghost doctor`)",)
    return (f"{STRAY} still holds a key (see `unghost doctor`)",) if kept else ()


def may_have_own_keys(folder: Path, main: FileKeyring) -> bool:
    """Whether destroying it could lose a record: it has a key in use that `main` lacks, or cannot be read."""
    try:
        with opened(folder) as stray:
            count = stray.head().slots
            for numbers in (range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK)):
                for theirs, ours in zip(stray.slots(numbers), main.slots(numbers), strict=True):
                    if theirs.label and theirs.state in (State.LIVE, State.HELD) and theirs.id != ours.id:
                        return True
    except (OSError, KeyringError):
        return True
    return False
