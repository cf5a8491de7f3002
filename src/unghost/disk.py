"""The file operations whose spelling differs between Linux, macOS and Windows."""

import errno
import os
import re
import sys
from contextlib import closing
from pathlib import Path

from unghost.errors import InvalidInput, StorageError

FileId = tuple[int, int]

_CHUNK = 1 << 20
_NO_FULL_SYNC = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)  # From SMB and some other file systems.

Location = str | os.PathLike[str]

_UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # Surrogates in between stand for a file name's bytes.

if sys.platform == "win32":
    from filelock import FileLock, Timeout

    _BINARY = os.O_BINARY

    # Callers hold their home's thread lock, so seeking and then reading is safe.
    def _pread(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

    def _pwrite(fd: int, data: bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)

    class _Lock:
        def __init__(self, path: str, fd: int) -> None:
            self._lock = FileLock(f"{path}.lock", thread_local=False)

        def acquire(self, wait: bool) -> bool:
            try:
                self._lock.acquire(blocking=wait, poll_interval=0.002)
            except Timeout:
                return False
            return True

        def release(self) -> None:
            self._lock.release()

else:
    import fcntl

    _BINARY = 0
    _pread, _pwrite = os.pread, os.pwrite

    class _Lock:
        """`flock` on the open file: it waits without polling, and it dies with its process."""

        def __init__(self, path: str, fd: int) -> None:
            self._fd = fd

        def acquire(self, wait: bool) -> bool:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return False
            return True

        def release(self) -> None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)


def _sync(fd: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
        except OSError as error:
            # After any other error the writes may be lost, and an fsync that then succeeds would hide that.
            if error.errno not in _NO_FULL_SYNC:
                raise
            os.fsync(fd)
    elif sys.platform == "win32":
        os.fsync(fd)
    else:
        os.fdatasync(fd)


class File:
    """An open file that is read and written in place."""

    def __init__(self, path: str, flags: int = os.O_RDWR) -> None:
        self._raw = open(os.open(path, flags | _BINARY, 0o600), "rb", buffering=0)  # noqa: SIM115
        self._fd = self._raw.fileno()
        self.lock = _Lock(path, self._fd)

    def read(self, size: int, offset: int) -> bytes:
        return _pread(self._fd, size, offset)

    def write(self, data: bytes, offset: int) -> None:
        if _pwrite(self._fd, data, offset) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def sync(self) -> None:
        _sync(self._fd)

    def write_again(self, start: int = 0) -> None:
        """Rewrite these bytes. After a failed sync Linux shows them, but no later sync writes them otherwise."""
        for offset in range(start, self.size(), _CHUNK):
            self.write(self.read(_CHUNK, offset), offset)

    def blank(self) -> None:
        """Overwrite all of it with zeroes, sync, and read that back."""
        size = self.size()
        for start in range(0, size, _CHUNK):
            self.write(bytes(min(_CHUNK, size - start)), start)
        self.sync()
        if any(self.read(_CHUNK, start).strip(b"\0") for start in range(0, size, _CHUNK)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def size(self) -> int:
        return os.lseek(self._fd, 0, os.SEEK_END)

    def id(self) -> FileId:
        status = os.fstat(self._fd)
        return status.st_dev, status.st_ino

    def close(self) -> None:
        self._raw.close()
        self._fd = -1  # The number may be reused for somebody else's file.


def file_id(path: str) -> FileId | None:
    """Identify the file that is at this path now, if any."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def create(path: Path, content: bytes) -> None:
    """Make a private file that is either whole or not there."""
    draft = path.with_name(f"{path.name}.new")
    file = File(str(draft), os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    try:
        file.write(content, 0)
        file.sync()
    finally:
        file.close()
    publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    draft.replace(path)
    sync_path(path.parent)


def shred(path: Path) -> None:
    """Overwrite a file, if it is there, and then remove it."""
    if path.exists():
        with closing(File(str(path))) as file:
            file.blank()
        path.unlink()


def make_folder(path: Path, mode: int = 0o777) -> None:
    if not path.parent.is_dir():
        make_folder(path.parent)
    path.mkdir(mode, exist_ok=True)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Sync a folder's entries, or a file that another library wrote."""
    if sys.platform != "win32":  # Windows cannot open a folder.
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def failure(doing: str, error: OSError) -> StorageError:
    return StorageError(f"Cannot {doing}: {error.strerror or type(error).__name__}.")


def checked_path(location: object, what: str) -> Path:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or _UNUSABLE.search(text):
        raise InvalidInput(f"{what} must be a path.")
    if "://" in text or re.match(r"(postgres(ql)?|vault\+https?|s3):/", text):  # `Path` drops the second slash.
        raise InvalidInput(f"{what} must be a path. A home may be a postgresql:// URL, and keys an s3:// or Vault URL.")
    return Path(os.path.expanduser(text)).absolute()
