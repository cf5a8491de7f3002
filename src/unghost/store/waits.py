"""Saying who holds the home's lock, when a call has waited long for it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unghost.errors import Error
from unghost.store.engines.protocol import Engine

LONG = 5.0  # Seconds.

_SESSION = """
SELECT pid::bigint, coalesce(host(client_addr), '')::text FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND datname = current_database()
    AND classid::bigint << 32 | objid::bigint = ?
"""


@contextmanager
def announced(home: object, holder: Callable[[], str | None]) -> Iterator[None]:
    """Log a warning if the block takes long."""

    def warn() -> None:
        who = None
        with suppress(Error, OSError):
            who = holder()
        if not timer.finished.is_set():
            logging.getLogger("unghost").warning("Waiting for %s, which %s has locked.", home, who or "another process")

    timer = threading.Timer(LONG, warn)
    timer.name, timer.daemon = "unghost-wait", True
    try:
        with suppress(RuntimeError):  # No thread starts once the program is ending.
            timer.start()
        yield
    finally:
        timer.cancel()


def thread(identity: int) -> str:
    names = [each.name for each in threading.enumerate() if each.ident == identity]
    return f"this process's thread {names[0]}" if names else "another thread"


def process(locked: Path) -> str | None:
    """Name the process that has locked this file.

    Only Linux lists the locks on files. A line ends in the holder, the file's device and inode, and a range.
    """
    status = locked.stat()
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}" if os.name == "posix" else ""
    lines = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return next((f"process {line[-4]}" for line in lines if line[1] == "FLOCK" and line[-3] == file), None)


def session(engine: Engine, lock: int) -> str | None:
    if not (found := engine.one(_SESSION, (lock,))):
        return None
    return f"the server's session {found[0]}" + (f", from {found[1]}," if found[1] else "")
