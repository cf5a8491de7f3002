"""Who has a store's files open. A purge that replaces files under another user would lose that user's writes."""

import errno
import os
import signal
import sys
import tempfile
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


def is_open_anywhere(file: Path) -> bool:
    """Ask Linux whether any process has this file open, also one of another user or in another container.

    False where the system cannot tell. This opens and closes the file, which drops this process's locks on it.
    """
    if not _lease_is_refused(file):
        return False
    with tempfile.NamedTemporaryFile(dir=file.parent) as control:  # Some network filesystems refuse every lease.
        control.file.close()
        return not _lease_is_refused(Path(control.name))


def _lease_is_refused(file: Path) -> bool:
    """Try for a write lease, which only the file's sole opener gets, and give it up at once."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with file.open("rb") as opened:
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)  # Or an opener meanwhile would kill us with SIGIO.
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _files(path: Path) -> Iterator[Path]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
