"""A stray keyring: one that was left in the home's own key folder, while the keys are opened from somewhere else.

No forget writes to it, since it is no mirror and may have keys of its own. But it opens every backup.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unghost import disk
from unghost.errors import KeyringError
from unghost.keyring import merge
from unghost.keyring.file import KEYRING, FileKeyring
from unghost.keyring.slots import State

_CHUNK = 4096


def lies_in(folder: Path, main: FileKeyring) -> bool:
    """Whether a folder has another copy of this keyring. One that cannot be read may be."""
    if disk.file_id(str(folder / KEYRING)) == main.file_id:
        return False
    try:
        (folder / KEYRING).stat()
        merge.require_ours(folder, main.home)
    except (FileNotFoundError, NotADirectoryError, merge.Foreign):
        return False
    except (OSError, KeyringError):
        pass
    return True


@contextmanager
def opened(folder: Path) -> Iterator[FileKeyring]:
    with closing(FileKeyring(folder, disk.File(str(folder / KEYRING), os.O_RDONLY))) as keyring:
        yield keyring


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
