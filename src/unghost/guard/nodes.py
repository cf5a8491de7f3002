"""The nodes that a store has had. Each is awaited until it is seen again or retired, since its disk has the data.

A node is known by its server's run or by its folder. Its address and its name count only where those cannot speak:
another server can take either.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from unghost import disk
from unghost.guard.protocol import Origin, Replica

_LOOPBACK = re.compile(r"^(127\.0\.0\.1|\[::1\])(?=:\d+$)")
_WITHOUT_A_SERVER = "on disk"  # A path can name somebody, so it stays out of receipts.


class Folder(Struct, frozen=True):
    """Where a node keeps its data."""

    path: str
    device: int
    inode: int
    is_file: bool
    files: tuple[str, ...] = ()  # The node's own, by their names in it. Without any, all of it is the node's.

    @classmethod
    def at(cls, path: str, files: tuple[str, ...] = ()) -> "Folder | None":
        found = disk.file_id(path)
        return cls(os.path.realpath(path), *found, os.path.isfile(path), files) if found else None

    def is_(self, other: "Folder | None") -> bool:
        """Whether the two are one. A move changes the path, and a new mount can change the device."""
        if other is None or (self.inode, self.is_file, self.files) != (other.inode, other.is_file, other.files):
            return False
        return self.path == other.path or self.device == other.device

    def find(self) -> Path | None:
        """Look for it at its path and beside that, where one that was set aside usually is."""
        with suppress(OSError):
            for path in (Path(self.path), *Path(self.path).parent.iterdir()):
                if self.is_(Folder.at(str(path), self.files)):
                    return path
        return None

    def contents(self) -> list[Path] | None:
        """List what to scan, or return None if the folder cannot be found."""
        if (place := self.find()) is None:
            return None
        return [path for name in self.files or ("",) if (path := place / name).exists()]


class Node(Struct, frozen=True, omit_defaults=True):
    """A primary or a replica, as it was last seen."""

    name: str
    address: str = ""
    run: str = ""
    folder: Folder | None = None
    primary: bool = False
    doubtful: bool = False  # It belongs to another store, from which this one cannot be told.

    @classmethod
    def of(cls, origin: Origin | None, name: str = "") -> "Node":
        """Describe the replica with this name, or without one the primary."""
        if origin is None:
            return cls(name)
        folder = Folder.at(str(origin.folder), tuple(origin.files)) if origin.folder else None
        own = origin.address if origin.occupant else _WITHOUT_A_SERVER
        return cls(name or own, plain(origin.address), origin.run, folder, primary=not name)

    def is_(self, other: "Node") -> bool:
        return bool(self.run and self.run == other.run) or bool(self.folder and self.folder.is_(other.folder))

    def is_at(self, address: str) -> bool:
        """Whether it was seen there. Some stores name a replica by its address."""
        return bool(address) and plain(address) in (self.address, plain(self.name))

    def is_left_behind_by(self, other: "Node") -> bool:
        """Whether the other runs on another folder, while this one's is still there."""
        return bool(self.folder and other.folder and not self.folder.is_(other.folder) and self.folder.find())

    def is_called(self, copy: str) -> bool:
        """Whether `Guard.retire` means it: by its name in a receipt, its address or its folder."""
        at_path = self.folder is not None and self.folder.path == os.path.realpath(os.path.expanduser(copy))
        named = copy in (self.name, self.label(), self.label(replaced=True)) or self.name.endswith(f" at {copy}")
        return named or self.is_at(copy) or at_path

    def label(self, *, replaced: bool = False) -> str:
        if self.doubtful:
            return f"the possible earlier node {self.name}"
        if self.primary:
            return f"the earlier primary {self.name}"
        return f"the earlier node {self.name}" if replaced else self.name


def plain(address: str) -> str:
    """Spell this machine's loopback in one way."""
    return _LOOPBACK.sub("localhost", address)


def update(
    known: Sequence[Node], origin: Origin | None, replicas: Sequence[Replica], has_cases: Callable[[], bool]
) -> tuple[list[Node], list[Replica]]:
    """Bring the known nodes up to date with what the store says now. Also returns those that it no longer lists."""
    described = [(Node.of(each.origin, each.name), each.origin.former_names) for each in replicas if each.origin]
    if origin:
        primary = Node.of(origin)
        # Once it is known as the primary, another replica may have taken the name that it had.
        settled = any(old.primary and old.is_(primary) for old in known)
        described.append((primary, () if settled else origin.former_names))
    seen = {node: node for node, _ in described}
    recognised = {now for now in seen if any(now.is_(old) for old in known)}
    only_named = {replica.name for replica in replicas if replica.name and not replica.origin}
    listed: list[Node] = []
    missing: list[Node] = []
    for old in known:
        if heirs := [now for now in seen if now.is_(old)]:
            missing += _at_the_old_path(old, heirs[0])
        elif old.name in only_named and not (old.primary or old.doubtful):
            listed.append(old)
        elif old.run or old.folder:
            heirs = [now for now in seen if now not in recognised and _replaces(now, old, has_cases)]
            missing += [] if heirs else [old]
        elif not any(_has_the_place_of(now, old) or old.name in names for now, names in described):
            missing.append(old)
        seen |= {now: replace(now, folder=old.folder) for now in heirs if not now.folder}
    listed += [*seen.values(), *map(Node, only_named - {node.name for node in listed})]
    taken = {node.name for node in listed}
    awaited = [_awaited(node, replaced=node.name in taken) for node in sorted(set(missing), key=repr)]
    return sorted({*listed, *missing}, key=repr), awaited


def _has_the_place_of(now: Node, old: Node) -> bool:
    return old.is_at(now.address) or (old.name == now.name and not (old.primary or now.primary))


def _replaces(now: Node, old: Node, has_cases: Callable[[], bool]) -> bool:
    """Whether a node that cannot be shown to be the old one counts as it all the same, as after a restart."""
    if not _has_the_place_of(now, old) or (old.doubtful and old.folder) or old.is_left_behind_by(now):
        return False
    # A replica is often made anew. But what open cases saw on a primary may have gone anywhere with its folder.
    return not (now.primary and old.folder and now.folder and has_cases())


def _at_the_old_path(old: Node, now: Node) -> list[Node]:
    """Doubt what is now at the path of a folder that has moved: a new folder can get the inode of a deleted one."""
    if old.run or not (old.folder and now.folder):
        return []
    there = Folder.at(old.folder.path, old.folder.files)
    return [Node(old.name, folder=there, doubtful=True)] if there and not there.is_(now.folder) else []


def _awaited(node: Node, *, replaced: bool) -> Replica:
    """Stand in for a node that is not listed. One that is only doubtful serves no reads here, so its files decide."""
    if not node.doubtful:
        return Replica(node.label(replaced=replaced), None)
    return Replica(node.label(), lambda key, **_: None, 0, node.folder.contents() if node.folder else None)
