"""Telling a backup that is older than a purge from a later one, which may rightly have a new record of that name."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from unghost.scan.files import Opener
from unghost.scan.model import Unreadable

Mark = tuple[int, str]  # A size, and the digest of that many bytes from a file's start.

_CHUNK = 1 << 20


class BackupFiles:
    """The files of one scan, by the paths in its hits. Each is read at most once for each size."""

    def __init__(self) -> None:
        self._digest = cache(_digest)

    def mark(self, hit: str) -> Mark | None:
        """Return what recognises this file after it has been copied, moved or added to."""
        with suppress(OSError, Unreadable):
            size = os.stat(path := _outermost(hit)).st_size
            return size, self._digest(path, size)
        return None

    def is_old(self, hit: str, limit: float, known: Iterable[Mark]) -> bool:
        """Whether it was last changed by the `limit`, or is a known one. One that cannot be read counts as old."""
        with suppress(OSError, Unreadable):
            status = os.stat(path := _outermost(hit))
            possible = (mark for mark in known if mark[0] <= status.st_size)
            return status.st_mtime <= limit or any(self._digest(path, size) == digest for size, digest in possible)
        return True


def _outermost(hit: str) -> str:
    """Return a hit's file, or the archive that it is in."""
    while hit and not os.path.isfile(hit):
        hit = hit.rpartition("!")[0]
    return hit


def _digest(path: str, size: int) -> str:
    digest = hashlib.sha256()
    with closing(Opener()) as opener, opener.open(Path(path)) as file:
        while size and (data := file.read(min(size, _CHUNK))):
            digest.update(data)
            size -= len(data)
    return digest.hexdigest()
