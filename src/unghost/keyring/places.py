"""Signs that something else keeps copies of a folder. Any such copy of a keyring undoes later forgets."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
TIME_MACHINE = Path("/Library/Preferences/com.apple.TimeMachine.plist")

_GIT = "a git work tree"

# What each tool keeps at the top of a folder that it covers.
_MARKERS = {
    ".git": _GIT,
    ".dropbox.cache": "a Dropbox folder",
    ".stfolder": "a Syncthing folder",
    ".sync/ID": "a Resilio Sync folder",
    ".tmp.driveupload": "a Google Drive folder",
    ".snapshots": "a folder with snapshots",
    ".snapshot": "a folder with snapshots",
    ".zfs/snapshot": "a ZFS dataset, which can have snapshots",
}
_NAMES = {
    r"dropbox( \(.*\))?": "a Dropbox folder",
    r"onedrive( ?-.*)?": "a OneDrive folder",
    r"mobile documents|icloud ?drive": "an iCloud folder",
    r"google ?drive(-.*)?|my drive": "a Google Drive folder",
    r"nextcloud|owncloud|cloudstorage": "a synced folder",
}
_FILESYSTEMS = {"btrfs": "btrfs", "zfs": "ZFS", "bcachefs": "bcachefs", "nilfs2": "NILFS"}


def copiers(folder: Path) -> list[str]:
    """List what may copy this folder, each as a phrase that can follow "It lies in"."""
    real = Path(os.path.realpath(folder))
    found = [phrase for place in (real, *real.parents) for phrase in _signs(place)]
    if name := _FILESYSTEMS.get(_filesystem(real)):
        found.append(f"a {name} filesystem, which keeps overwritten blocks and can have snapshots")
    if os.path.exists(TIME_MACHINE):
        found.append("reach of Time Machine, if that is turned on")
    return list(dict.fromkeys(found))


def risk(folder: Path, name: str) -> str:
    """Say in sentences about `name` what can go wrong with keys in this folder. Empty if there is no sign of that."""
    if not (found := copiers(folder)):
        return ""
    cleaned = ", and `git clean -fdx` deletes them" if _GIT in found else ""
    return f"{name} lies in {' and '.join(found)}. A copy of the keys undoes later forgets{cleaned}."


def same_disk(one: Path, other: Path) -> bool:
    """Whether two paths are on one device. Two partitions of one drive count as two."""
    return one.stat().st_dev == other.stat().st_dev


def _signs(place: Path) -> Iterator[str]:
    yield from (phrase for name, phrase in _MARKERS.items() if os.path.exists(place / name))
    yield from (phrase for name, phrase in _NAMES.items() if re.fullmatch(name, place.name, re.IGNORECASE))


def _filesystem(folder: Path) -> str:
    kinds = {}
    with suppress(OSError):  # Only Linux has the list.
        for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
            _, point, kind, *_ = line.split(" ")
            kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    return next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "")
