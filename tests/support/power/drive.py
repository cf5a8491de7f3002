"""A drive that keeps only what was synced. As POSIX allows, a file's name needs a sync of its folder.

As on Linux, a sync that fails leaves the pages readable but marks them clean, so that no later sync writes them.
"""

import os
import shutil
import stat
from pathlib import Path

from support.reader import slot_offset

SECTOR, PAGE = 512, 4096
FREED = "freed"  # In an image, the blocks of files that were removed.


class Drive:
    def __init__(self, root):
        self.root = root
        self.on_step = lambda kind, path: True  # It may raise OSError. For a sync, False skips it.
        self._handles, self._durable, self._lost = {}, {}, {}  # By inode. A handle keeps its number from being reused.
        self._top = self._inode(root)
        self.persist_all()

    def persist_all(self):
        for path in (self.root, *self.root.rglob("*")):
            self.persist(path)

    def close(self):
        for handle in self._handles.values():
            os.close(handle)

    def write(self, path, at, size):
        if self._has(path):
            self.on_step("write", path)
            self._lost.get(self._inode(path), set()).difference_update(range(at // PAGE, (at + size - 1) // PAGE + 1))

    def sync(self, path):
        if not self._has(path):
            return
        try:
            wanted = self.on_step("sync", path)
        except OSError:
            if isinstance(now := self._now(inode := self._inode(path)), bytes):
                old = self._durable.get(inode, b"")
                self._lost.setdefault(inode, set()).update(at // PAGE for at in _changed(old, now, PAGE))
            raise
        if wanted:
            self.persist(path)

    def persist(self, path):
        if self._has(path):
            inode = self._inode(path)
            self._durable[inode] = self._writable(inode)

    def image(self, *, new_names, content, old_logs=False):
        """The files by path, with None for a folder. `content` is given a file's path, and its old and new bytes."""
        found, seen = {}, set()

        def walk(inode, path):
            seen.add(inode)
            if isinstance(now := self._now(inode), bytes):
                new = now if content is None else content(path, self._durable.get(inode, b""), self._writable(inode))
                found[path] = new
                return
            found[path] = None
            names = self._durable.get(inode, {})
            logs = {name: child for name, child in names.items() if old_logs and name.endswith("-wal")}
            for name, child in (logs | now if new_names else names).items():
                if not name.endswith("-shm"):  # SQLite makes it anew.
                    walk(child, path / name)

        walk(self._top, Path())
        for number, inode in enumerate(self._durable.keys() - seen):
            if isinstance(old := self._durable[inode], bytes) and not os.fstat(self._handles[inode]).st_nlink:
                found[Path(f"{FREED}-{number}")] = old
        return found

    def _has(self, path):
        return os.path.realpath(path).startswith(str(self.root))

    def _inode(self, path):
        if (inode := os.stat(path).st_ino) not in self._handles:
            self._handles[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _now(self, inode):
        handle = self._handles[inode]
        if stat.S_ISDIR((status := os.fstat(handle)).st_mode):
            return {name: self._inode(f"/proc/self/fd/{handle}/{name}") for name in os.listdir(handle)}
        return os.pread(handle, status.st_size, 0)

    def _writable(self, inode):
        now, lost = self._now(inode), self._lost.get(inode)
        if not lost:
            return now
        return _mixed(now, self._durable.get(inode, b""), [(page * PAGE, (page + 1) * PAGE) for page in lost])


def _changed(old, new, size):
    return [at for at in range(0, len(new), size) if old[at : at + size] != new[at : at + size]] if old != new else []


def _mixed(new, old, kept):
    """The new bytes, except for these spans."""
    mixed, old = bytearray(new), old.ljust(len(new), b"\0")[: len(new)]
    for start, stop in kept:
        mixed[start:stop] = old[start:stop]
    return bytes(mixed)


def synced(path, old, new):
    return old


def only_headers(path, old, new):
    return _mixed(new, old, [(slot_offset(0), len(new))]) if path.name == "keyring" else old


def only_the_mirror(path, old, new):
    return new if path.parent.name == "mirror" else old


def some_sectors(chance):
    def content(path, old, new):
        if chance.random() < 0.4:
            return chance.choice([old, new])
        return _mixed(new, old, [(at, at + SECTOR) for at in _changed(old, new, SECTOR) if chance.random() < 0.4])

    return content


def torn_slot(chance):
    """Worse than a drive should be: the last sector that changes in a keyring is cut inside the change."""

    def content(path, old, new):
        if path.name != "keyring" or not (sectors := _changed(old, new[: len(old)], SECTOR)):
            return new
        start, stop = sectors[-1], sectors[-1] + SECTOR
        differing = [at for at in range(start, min(stop, len(old))) if old[at] != new[at]]
        return _mixed(new, old, [(chance.choice(differing[1:] or differing), stop)])

    return content


def lay_out(image, root):
    shutil.rmtree(root, ignore_errors=True)
    for path, content in image.items():
        (root / path).mkdir(0o700) if content is None else (root / path).write_bytes(content)
