"""Bringing two copies of a keyring into step. The caller holds both locks.

1. Destroyed beats held, and held beats live, whichever copy has it.
2. A key that is in use is never overwritten by another key.
3. The headers agree only once the slots are synced, so a merge that was cut short starts again.
"""

import os
from contextlib import closing
from pathlib import Path

from unghost import disk
from unghost.errors import KeyringError
from unghost.keyring import protocol, slots
from unghost.keyring.file import (
    HEAD_AT,
    HEAD_SPAN,
    IDENTITY_SPAN,
    KEYRING,
    SLOTS_AT,
    FileKeyring,
    Identity,
    new_file,
    parse_head,
    parse_identity,
)
from unghost.keyring.slots import LABEL_AT, SIZE, KeyRef, Slot, State

_CHUNK = 4096
_UNREADABLE = (State.MISSING, State.DAMAGED)


class Foreign(KeyringError):
    """The keyring is another home's."""


class Diverged(KeyringError):
    """Both copies were used apart, and have different keys in one slot."""


def mirrored_stamp(stamp: bytes) -> bytes:
    """Return the stamp that a mirror gets.

    Its labels are not all synced, so this never equals the data's, and opening the mirror starts a key scan.
    """
    return (int.from_bytes(stamp) ^ ((1 << 8 * len(stamp)) - 1)).to_bytes(len(stamp))


def in_step(main: FileKeyring, mirror: FileKeyring) -> bool:
    same = main.poll_head() == mirror.poll_head() and main.mirroring() == mirror.mirroring()
    return same and mirror.stamp() == mirrored_stamp(main.stamp())


def require_ours(folder: Path, home: bytes) -> None:
    if (folder / KEYRING).exists():
        with closing(disk.File(str(folder / KEYRING), os.O_RDONLY)) as file:
            identity = parse_identity(file.read(IDENTITY_SPAN, 0))
            head = parse_head(file.read(HEAD_SPAN, HEAD_AT))
        if any(part and part.home != home for part in (identity, head)):
            raise Foreign(f"The keyring in {folder} belongs to another home.")


def open_mirror(folder: Path, main: FileKeyring) -> FileKeyring:
    """Open a folder that is known to be a mirror. A bad header is written anew, and the slots that are left stay."""
    require_ours(folder, main.home)
    try:
        return FileKeyring(folder)
    except KeyringError:
        with closing(disk.File(str(folder / KEYRING), os.O_RDWR | os.O_CREAT)) as file:
            count = max(file.size() - SLOTS_AT, 0) // SIZE
            file.write(new_file(Identity(main.home, main.root_key), count), 0)
        disk.sync_path(folder)
        return FileKeyring(folder)


def merge(main: FileKeyring, mirror: FileKeyring) -> None:
    ours, theirs = main.head(), mirror.head()
    count = max(ours.slots, theirs.slots)
    for start in range(0, count, _CHUNK):
        mine, other = (
            ring.raw(range(start, min(start + _CHUNK, head.slots))) for ring, head in ((main, ours), (mirror, theirs))
        )
        for_main, for_mirror = _merge_run(start, mine, other, behind=theirs.position < ours.position)
        if for_main != mine:
            main.set_stamp(os.urandom(protocol.STAMP_SIZE))  # The data has not seen what the mirror brings.
            main.put_raw(start, for_main)
        mirror.put_raw(start, for_mirror)  # Also if it reads the same: a sync of it may have failed.
    head = max(ours, theirs, key=lambda each: each.position)._replace(slots=count)
    for ring in (main, mirror):
        ring.sync_markers()
        ring.set_head(head)


def _merge_run(start: int, mine: bytes, other: bytes, behind: bool) -> tuple[bytes, bytes]:
    if mine == other or not (mine and other):
        return mine or other, mine or other
    places = enumerate(range(0, max(len(mine), len(other)), SIZE), start)
    pairs = [_merge_slot(number, mine[at : at + SIZE], other[at : at + SIZE], behind) for number, at in places]
    return b"".join([pair[0] for pair in pairs]), b"".join([pair[1] for pair in pairs])


def _merge_slot(number: int, mine: bytes, other: bytes, behind: bool) -> tuple[bytes, bytes]:
    if mine == other or not (mine and other):
        return mine or other, mine or other
    ours, theirs = slots.decode(number, mine), slots.decode(number, other)
    if ours.state is State.DAMAGED and behind and theirs.state is not State.DESTROYED:
        return mine, other  # The damage may hide a forget that the mirror missed. Only the ledger can tell.
    if ours.state not in _UNREADABLE and theirs.state not in _UNREADABLE and ours.id != theirs.id:
        if theirs.label and theirs.state is not State.DESTROYED:
            raise Diverged("The mirror has a key in use that this keyring never had.")
        return mine, mine
    best = (other if theirs.state > ours.state else mine)[:LABEL_AT]
    best += (other if theirs.label and not ours.label else mine)[LABEL_AT:]
    return best, best


def retains(ref: KeyRef, here: Slot, there: Slot) -> bool:
    """Whether another copy has more of a key than this one. A damaged slot may hold all but one bit of it."""
    if there.state is State.DAMAGED:
        return True
    return there.id == ref.id and there.state < (here.state if here.id == ref.id else State.DESTROYED)
