"""The files of a scan: listing them while a server may be moving them, and reading them without losing a lock.

POSIX drops all of a process's locks on a file when it closes any one descriptor of it. SQLite's
locks are of that kind, and a guard scans databases that its own process has open. So a child
process looks at each file first, and reads for us every SQLite database (any thread may open one
at any time), its `-shm`, and whatever else this process had open when the scan began.
"""

import io
import os
import stat
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from unghost.scan.model import Skip, Unreadable

SQLITE = b"SQLite format 3\0"

# A request opens a path (offset -1), closes a descriptor (offset -2) or reads. An answer below zero is an errno.
_CHILD = """
import os, struct, sys
while request := sys.stdin.buffer.read(24):
    fd, offset, size = struct.unpack("qqq", request)
    answer, data = 0, b""
    try:
        if offset == -1:
            answer = os.open(sys.stdin.buffer.read(size), os.O_RDONLY | os.O_NONBLOCK)
        elif offset == -2:
            os.close(fd)
        else:
            data = os.pread(fd, size, offset)
    except OSError as error:
        answer = -error.errno
    sys.stdout.buffer.write(struct.pack("qq", answer, len(data)) + data)
    sys.stdout.buffer.flush()
"""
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
        """List the SQLite logs beside the given paths, since whoever names a database means its log too."""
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


class Opener:
    """An opener of the files of one scan. The child process starts with the first of them."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._held: set[tuple[int, int]] = set()

    def open(self, path: Path) -> BinaryIO:
        if sys.platform == "win32":  # There a lock belongs to its handle.
            return open(path, "rb")
        status = path.stat()
        name = os.fsencode(path.absolute())
        remote = io.BufferedReader(_RemoteFile(self, self.ask(0, -1, len(name), name)[0], status.st_size), 512)
        database = remote.peek()[:16] in (SQLITE, b"")  # A new one is empty until its first commit.
        if database or name.endswith(b"-shm") or (status.st_dev, status.st_ino) in self._held:
            return remote
        remote.close()
        # It may have become a FIFO since it was listed.
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))

    def ask(self, fd: int, offset: int, size: int, name: bytes = b"") -> tuple[int, bytes]:
        try:
            child = self._child or self._start()
            assert child.stdin
            assert child.stdout
            child.stdin.write(struct.pack("qqq", fd, offset, size) + name)
            child.stdin.flush()
            answer, length = struct.unpack("qq", child.stdout.read(16))
            data = child.stdout.read(length)
        except (OSError, struct.error):
            raise Unreadable("The process that reads files for the scan did not answer.") from None
        except BaseException:
            self.close()  # An interrupt leaves half an answer in the pipe.
            raise
        if answer < 0:
            raise OSError(-answer, os.strerror(-answer))
        return answer, data

    def release(self, fd: int) -> None:
        if self._child:
            self.ask(fd, -2, 0)

    def _start(self) -> subprocess.Popen[bytes]:
        self._held = _open_files()
        command = [sys.executable or "", "-I", "-S", "-c", _CHILD]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        return self._child

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(OSError), child:
                child.kill()  # A fork of this process may hold its input open.


def _open_files() -> set[tuple[int, int]]:
    found = set()
    with suppress(OSError):
        for name in os.listdir("/dev/fd"):
            with suppress(OSError):
                status = os.fstat(int(name))
                found.add((status.st_dev, status.st_ino))
    return found


class _RemoteFile(io.RawIOBase):
    def __init__(self, opener: Opener, fd: int, size: int) -> None:
        self._opener, self._fd, self._size, self._at = opener, fd, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._opener.ask(self._fd, self._at, len(buffer))[1]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._opener.release(self._fd)
