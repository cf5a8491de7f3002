"""Who has a store's files open. A purge that replaces files under another user would lose that user's writes."""

import errno
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from unghost import disk, extras
from unghost.errors import BackendError


def holders(*paths: Path, extra: str) -> set[int]:
    """Return the ids of the processes, this one included, that have open one of these files or one in these folders.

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
    return _lease_is_refused(file) and _grants_leases(file.parent)


def is_open(file: Path, *, extra: str) -> bool:
    """Whether any process has this file open. Where Linux does not say, the processes are gone through."""
    with file.open("rb") as opened:
        if _lease_failure(opened) is None:
            return False
    return is_open_anywhere(file) or bool(holders(file, extra=extra))


def has_other_opener(opened: IO[bytes]) -> bool:
    """Whether Linux says that a file which the caller has open is also open elsewhere."""
    return _lease_failure(opened) == errno.EAGAIN and _grants_leases(Path(str(opened.name)).parent)


def _grants_leases(folder: Path) -> bool:
    """Whether this folder's filesystem grants leases at all. Some network filesystems refuse every one."""
    with tempfile.NamedTemporaryFile(dir=folder) as control:
        control.file.close()
        return not _lease_is_refused(Path(control.name))


def _lease_is_refused(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return _lease_failure(opened) == errno.EAGAIN
    return False


def _lease_failure(opened: IO[bytes]) -> int | None:
    """Try for a write lease, which only the file's sole opener gets, and give it up at once."""
    if sys.platform != "linux":
        return errno.ENOSYS
    import fcntl

    try:
        fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)  # Or an opener meanwhile would kill us with SIGIO.
        fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno
    return None


def _files(path: Path) -> Iterator[Path]:
    yield path
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
