"""Who has a store's files open. A purge that replaces files under another user would lose that user's writes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unghost import disk, extras
from unghost.errors import BackendError


def holders(*paths: Path, extra: str) -> set[int]:
    """The ids of the processes, this one included, that have one of these files open, or one below these folders.

    Only processes that this user may inspect are seen, and none on another machine or in another container.
    `extra` is the one to name if psutil is missing.
    """
    psutil = extras.require("psutil", extra)
    # By identity, since a link or a bind mount gives one file several names.
    wanted = {disk.file_id(str(file)) for path in paths for file in _files(path)} - {None}
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if any(disk.file_id(file.path) in wanted for file in process.open_files()):
                found.add(process.pid)
    return found


def refuse_if_held(*paths: Path, extra: str, by_this_process_too: bool = False) -> None:
    found = holders(*paths, extra=extra)
    if others := found - {os.getpid()}:
        raise BackendError(f"Cannot purge while process {min(others)} has the store open. Stop it, and purge again.")
    if found and by_this_process_too:
        raise BackendError("Cannot purge while another client in this process has the store open. Close it first.")


def _files(path: Path) -> Iterator[Path]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
