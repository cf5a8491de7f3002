"""Adding a key folder to the list of mirrors, and taking one off it. The caller holds the lock.

A folder is listed before it gets a key, and is struck off only after it has none. So at no
instant is there a copy of the keys that a forget would not ask about.
"""

import os
from contextlib import suppress
from pathlib import Path

from unghost import disk
from unghost.errors import InvalidInput
from unghost.keyring import file, merge, mirror_list
from unghost.keyring import folder as key_folder
from unghost.keyring.mirror_list import MAX_MIRRORS, Copy, MirrorState
from unghost.keyring.mirrors import MirroredKeyring, Mirrors


def prepare(keyring: MirroredKeyring, folder: Path) -> Copy:
    """Make the folder ready to be listed, and return its entry. It gets no key here."""
    mirrors = keyring.copies
    _require_usable(folder, keyring.home)
    if theirs := mirror_list.load(folder, keyring.home):
        mirrors.record(*theirs)
    copy = _known_in(mirrors, folder)
    if copy is None:
        _refuse_taken_place(mirrors, folder)
    _list_own_folder(mirrors)
    disk.make_folder(folder, 0o700)
    key_folder.mark(folder)
    copy = copy or mirror_list.assign_id(folder, _next_number(mirrors))
    mirror_list.save(folder, keyring.home, mirror_list.merged(mirrors.copies, [copy]))
    return copy


def can_destroy(keyring: MirroredKeyring, copy: Copy) -> bool:
    """Whether a mirror is at its path, and is not the keyring in use.

    A folder that was copied by hand must not wipe the one that it was copied from.
    """
    folder = Path(copy.path)
    if keyring.copies.own is None or mirror_list.id_of(folder) != copy.id:
        return False
    try:
        merge.require_ours(folder, keyring.home)
    except merge.Foreign:
        return False
    return disk.file_id(str(folder / file.KEYRING)) != disk.file_id(str(keyring.folder / file.KEYRING))


def destroy(keyring: MirroredKeyring, copy: Copy) -> None:
    keyring.copies.lose(copy.id, "is being dropped")
    key_folder.shred_keys(Path(copy.path))
    keyring.copies.record(copy.now(state=MirrorState.DESTROYED))
    with suppress(OSError):  # This only tells a key folder that is rolled back later that nothing is left here.
        mirror_list.save(Path(copy.path), keyring.home, keyring.copies.copies)


def abandon(keyring: MirroredKeyring, copy: Copy) -> None:
    if not keyring.copies.copies:
        _list_own_folder(keyring.copies)
    keyring.copies.record(copy.now(state=MirrorState.ABANDONED))


def _require_usable(folder: Path, home: bytes) -> None:
    if folder.exists():
        if not folder.is_dir():
            raise InvalidInput(f"{folder} is not a folder.")
        key_folder.refuse_shared(folder)
        merge.require_ours(folder, home)
        if (theirs := mirror_list.read(folder)) and theirs.home != home.hex():
            raise InvalidInput(f"{folder} is or was a key mirror of another home.")


def _known_in(mirrors: Mirrors, folder: Path) -> Copy | None:
    """Return the folder's entry, brought up to date, if it has one that can be used again."""
    for copy in mirrors.copies:
        if copy.state is not MirrorState.DESTROYED and copy.is_in(folder):
            return copy.now(state=MirrorState.ACTIVE, path=os.path.realpath(folder))
    return None


def _refuse_taken_place(mirrors: Mirrors, folder: Path) -> None:
    """Refuse a folder in which a mirror belongs.

    An empty mount point looks like an empty folder, and the disk that belongs there still has its keys.
    """
    for copy in mirrors.others:
        if copy.path == os.path.realpath(folder):
            raise InvalidInput(
                f"Key mirror {copy.number} belongs in {folder}, but is not there. Mount its disk. "
                f"If it is gone for good, first run: unghost keys drop {copy.number} --gone"
            )


def _list_own_folder(mirrors: Mirrors) -> None:
    folder = mirrors.folder
    own = _known_in(mirrors, folder)
    if own is None and mirror_list.id_of(folder) is None:  # It was rolled back to before it had a mirror.
        here = [copy for copy in mirrors.others if copy.path == os.path.realpath(folder)]
        own = here[0].now(birthmark=mirror_list.assign_id(folder, 0, here[0].id).birthmark) if here else None
    mirrors.record(own or mirror_list.assign_id(folder, _next_number(mirrors) if mirrors.copies else 0))


def _next_number(mirrors: Mirrors) -> int:
    if mirrors.highest() >= MAX_MIRRORS:
        raise InvalidInput(f"A home can register at most {MAX_MIRRORS} mirrors in its life.")
    return mirrors.highest() + 1
