"""The lock of a home whose data is in a folder and whose keys are on a server, and where that data stands.

Clients cache keys, so the keyring's head names one run of the data. Here a run is one lock file since one start of the
machine: no copy of the file has its inode and its time of change. A note beside it has what the last turn left. Data
that lacks that turn's last change was swapped, and touching the lock file then starts another run.
"""

import os
import platform
import struct
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from unghost import disk
from unghost.errors import Error
from unghost.keyring.paged.freshness import View
from unghost.store.engines.protocol import SETTLED, Engine
from unghost.store.sql.tables import Tables

LOCK = "lock"
NOTE = "lock.note"

_NOTE = struct.Struct("<B8s?qq")  # The format, a nonce for the head, whether a turn is under way, and the last change.
_FORMAT = 1
_LOOK = f"""
SELECT (SELECT max(position) FROM ledger),
    (SELECT position FROM ledger WHERE event != 'outcome' ORDER BY position DESC LIMIT 1), {SETTLED},
    (SELECT max(slot) FROM scopes WHERE stray = 0)
"""


class FolderLock:
    shared = False

    def __init__(self, home: Path, engine: Engine | None) -> None:
        self._home, self._engine = home, engine
        self._lock_path, self._note_path = str(home / LOCK), str(home / NOTE)
        self._lock: disk.File | None = None
        self._nonce = b""

    def look(self) -> View:
        return self._view(self._read_note()[0])

    def acquire(self, wait: bool) -> View | None:
        if not self._home.is_dir():
            disk.make_folder(self._home)
        self._lock = disk.File(self._lock_path, os.O_RDWR | os.O_CREAT)
        try:
            if self._lock.lock.acquire(wait):
                return self._begin_turn()
        except BaseException:
            self._unlock()
            raise
        self._unlock()
        return None

    def _begin_turn(self) -> View:
        nonce, cut_short, change = self._read_note()
        if self._engine and change[0] and not Tables(self._engine).has_change(frozenset([change])):
            os.utime(self._lock_path)
        self._nonce = os.urandom(8) if cut_short else nonce  # A client that died may have changed the head.
        self._write_note(True, change)
        return self._view(self._nonce)

    def release_on_commit(self) -> None:
        """Do nothing, since a file's lock costs no round trip."""

    def release(self, *, look: bool) -> View | None:
        try:
            if self._lock:
                self._nonce = os.urandom(8) if look else self._nonce
                # The files may be closed. The next turn then takes this one for cut short.
                with suppress(Error, OSError):
                    last = Tables(self._engine).last_change() if self._engine else ()
                    self._write_note(False, next(iter(last)) if last else self._read_note()[2])
                    return self._view(self._nonce) if look else None
            return None
        finally:
            self._unlock()

    def admit_writers(self, on_commit: bool) -> bool:
        """Admit none, since every writer takes the file's lock."""
        return False

    def exclude_writers(self) -> None:
        """Do nothing, since none was admitted."""

    def note_leased(self, lease: range) -> bool:
        """Accept the lease without a note, since the rows show which slots are in use."""
        return True

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def _view(self, nonce: bytes) -> View:
        if self._engine is None:
            return View(object(), self._run(), 0)
        last, anchor, settled, group = self._engine.one(_LOOK)
        # With the keys of holds and blocks, which an older head would hand out again, and so lose.
        needed = max(Tables(self._engine).slots_needed(), 0 if group is None else group + 1)
        return View((last, nonce), self._run(), needed, anchor=anchor or 0, settled=settled)

    def _run(self) -> bytes:
        try:
            found = os.stat(self._lock_path)
        except FileNotFoundError:
            return b"unlocked"
        return sha256(
            repr((found.st_dev, found.st_ino, found.st_ctime_ns, found.st_mtime_ns, _boot())).encode()
        ).digest()[:12]

    def _read_note(self) -> tuple[bytes, bool, tuple[int, int]]:
        with suppress(FileNotFoundError, struct.error), open(self._note_path, "rb", buffering=0) as note:
            _, nonce, in_turn, number, check = _NOTE.unpack(note.read(_NOTE.size))
            return nonce, in_turn, (number, check)
        return b"", True, (0, 0)

    def _write_note(self, in_turn: bool, change: tuple[int, int]) -> None:
        """Write the note without a sync, since a power cut ends the run."""
        with open(os.open(self._note_path, os.O_RDWR | os.O_CREAT, 0o600), "wb", buffering=0) as note:
            note.write(_NOTE.pack(_FORMAT, self._nonce, in_turn, *change))


@cache
def _boot() -> bytes:
    """Identify this start of the machine, which its containers share. Other systems than Linux give only its name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return platform.node().encode()
