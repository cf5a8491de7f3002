"""Keeping SQLite's claim on its files when the same process copies them.

POSIX drops all of a process's locks on a file when any one handle to it is closed, as
`shutil.copytree` does. Another process then takes itself for the only user, and truncates or
deletes the log under us. Linux has locks that belong to one handle, so there we hold SQLite's
two "in use" locks a second time.
"""

import os
import struct
import sys
import threading
import weakref
from contextlib import suppress

from unghost import disk

# From SQLite's file format: the database's shared range, and the index's dead man's switch.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


class Pin:
    """Holds the locks for as long as something refers to it."""

    def __init__(self, path: str) -> None:
        if sys.platform == "linux":
            import fcntl

            for suffix, (start, length) in _IN_USE.items():
                with suppress(OSError):  # Without them we are as safe as any other user of SQLite.
                    fd = os.open(path + suffix, os.O_RDONLY)
                    weakref.finalize(self, os.close, fd)
                    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, start, length, 0))


# One pin a file, since closing a second one would drop the other connections' locks in just that way.
_pins: "weakref.WeakValueDictionary[object, Pin]" = weakref.WeakValueDictionary()
_turns = threading.Lock()


def pin(path: str) -> Pin:
    identity = tuple(disk.file_id(path + suffix) for suffix in _IN_USE)
    with _turns:
        held = _pins[identity] = _pins.get(identity) or Pin(path)
    return held
