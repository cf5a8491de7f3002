"""Listing the files under some paths, while a server may be moving them."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from unghost.scan.model import Skip

Stamp = tuple[int, int, int]  # It changes when a file is written or replaced.


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def cannot_read(error: OSError) -> str:
    return f"It cannot be read: {os.strerror(error.errno) if error.errno else type(error).__name__}."


class Walk:
    """One pass over every regular file, each once. Links are followed."""

    def __init__(self, tops: Sequence[Path]) -> None:
        self._tops = tops
        self.skipped: list[Skip] = []
        self.vanished: list[Path] = []

    def __iter__(self) -> Iterator[tuple[Path, Stamp]]:
        met: set[tuple[int, int]] = set()
        # Taken from the end, so a SQLite log is read before the database into which a checkpoint moves its pages.
        waiting = sorted([*self._tops, *self._logs()], key=str)
        while waiting:
            path = waiting.pop()
            try:
                status = path.stat()
                if (status.st_dev, status.st_ino) in met:
                    continue
                met.add((status.st_dev, status.st_ino))
                if stat.S_ISDIR(status.st_mode):
                    waiting += (path / name for name in sorted(os.listdir(path)))
                elif stat.S_ISREG(status.st_mode):
                    yield path, stamp(status)
                elif stat.S_ISBLK(status.st_mode):
                    self.skipped.append(Skip(str(path), "It is a block device, which the scan does not read."))
            except FileNotFoundError:
                self._missing(path)
            except OSError as error:
                self.skipped.append(Skip(str(path), cannot_read(error)))

    def _logs(self) -> list[Path]:
        """Whoever names a database means its log too."""
        beside = (f"{top}{suffix}" for top in self._tops for suffix in ("-wal", "-journal"))
        return [Path(name) for name in beside if os.path.isfile(name)]

    def _missing(self, path: Path) -> None:
        database, _, suffix = str(path).rpartition("-")
        if os.path.islink(path):
            self.skipped.append(Skip(str(path), "It is a link to something that is not there."))
        elif path not in self._tops:
            self.vanished.append(path)
        elif suffix not in ("wal", "shm", "journal") or Path(database) not in self._tops:
            # SQLite removes those three when its last connection closes, and the database has their pages.
            self.skipped.append(Skip(str(path), "It does not exist."))
