"""The owner's side of key mirrors: add one, list them, drop one."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from unghost import disk
from unghost.errors import InvalidInput, KeyringError
from unghost.keyring import enrolment, stray
from unghost.keyring import folder as key_folder
from unghost.keyring.mirror_list import Copy, MirrorState
from unghost.keyring.mirrors import MirroredKeyring
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt
from unghost.store import locations, replay
from unghost.store.erasure import forget
from unghost.store.home import Home
from unghost.store.storage import Storage

_EVENTS = {MirrorState.DESTROYED: Event.MIRROR_DROPPED, MirrorState.ABANDONED: Event.MIRROR_ABANDONED}


@dataclass(frozen=True)
class KeyFolder:
    number: int | None  # None for a folder that is not on the list.
    path: str | None
    state: str  # open, present, away, abandoned, destroyed or stray
    problem: str | None = None


def mirrored(storage: Storage) -> MirroredKeyring:
    if not isinstance(storage.keyring, MirroredKeyring):
        raise InvalidInput("Only a key folder can have mirrors.")
    return storage.keyring


def folders(storage: Storage) -> list[KeyFolder]:
    """List the key folders: the open one first, then the others by number."""
    mirrors = mirrored(storage).copies
    others = [KeyFolder(each.number, each.path, "away", each.why) for each in mirrors.absences()]
    for copy in mirrors.copies:
        if copy.id in mirrors.present:
            others.append(KeyFolder(copy.number, copy.path, "present"))
        elif copy.state is not MirrorState.ACTIVE:
            others.append(KeyFolder(copy.number, copy.path, copy.state.value))
    if left := mirrored(storage).stray_folder():
        others.append(KeyFolder(None, str(left), "stray", "is a stray copy, which no forget reaches"))
    number = mirrors.own.number if mirrors.own else None if mirrors.copies else 0
    return [KeyFolder(number, str(mirrors.folder), "open"), *sorted(others, key=lambda each: each.number or 0)]


def add(home: Home, where: disk.Location) -> tuple[KeyFolder, list[Receipt]]:
    """Safe to run again. Also returns the receipts of the cases that waited for this folder."""
    folder = _checked(home.where, locations.checked_folder(where, "The mirror"))
    with home.exclusive() as storage:
        keyring = mirrored(storage)
        try:
            copy = enrolment.prepare(keyring, folder)
        except OSError as error:
            raise disk.failure(f"make a key mirror at {folder}", error) from None
        if copy.id not in {known.id for known in keyring.copies.others} or copy.number > keyring.copies.logged():
            with storage.transaction():
                storage.journal.add_mirror(copy.number)
        keyring.copies.record(copy)
    with home.exclusive() as storage:  # Taking the lock fills it, as it would any mirror that is behind.
        for absent in mirrored(storage).copies.absences():
            if absent.path == copy.path:
                raise KeyringError(f"{folder} is registered as key mirror {absent.number}, but it {absent.why}.")
        return KeyFolder(copy.number, copy.path, "present"), forget.judge_open_cases(storage)


def drop(home: Home, which: str, *, gone: bool) -> tuple[KeyFolder, list[Receipt]]:
    """Destroy a mirror's keys. `gone` is the owner's word for one that cannot be reached or merged."""
    with home.exclusive(thorough=True) as storage:
        keyring = mirrored(storage)
        keyring.copies.compare()  # It may have the last whole copy of a slot.
        if (left := keyring.stray_folder()) and _is_named(left, which) and not _is_abandoned(keyring, left):
            _destroy_stray(keyring, left, gone)
            return KeyFolder(None, str(left), MirrorState.DESTROYED.value), forget.judge_open_cases(storage)
        copy = _named(keyring, which)
        reachable = enrolment.can_destroy(keyring, copy)
        if not (gone or copy.id in keyring.copies.present or (reachable and copy.state is MirrorState.ABANDONED)):
            raise InvalidInput(_refusal(keyring, copy, reachable))
        state = _strike_off(keyring, copy, reachable, gone)
        with storage.transaction():
            storage.journal.append(_EVENTS[state], mirror=copy.number)
        replay.advance(storage)
    with home.exclusive() as storage:  # The other mirrors get the new list.
        return KeyFolder(copy.number, copy.path or None, state.value), forget.judge_open_cases(storage)


def stray_advice(storage: Storage, folder: Path) -> str:
    if storage.keyring.traits.on_server:
        return "The keys in use are on the server. Overwrite that folder's files, as `shred -u` does."
    named = shlex.quote(str(folder))
    return f"To destroy it, run: unghost keys drop {named}  To keep it in step, run: unghost keys mirror {named}"


def refuse_move_with_stray(storage: Storage) -> None:
    """Refuse to move a home away from a stray keyring, which nothing would know of afterwards."""
    if folder := storage.keyring.stray_folder():
        raise InvalidInput(
            f"{folder} has a stray copy of the keys, so nothing was moved. {stray_advice(storage, folder)}"
        )


def _is_named(folder: Path, which: str) -> bool:
    return not which.isdecimal() and disk.file_id(str(disk.checked_path(which, "The mirror"))) == disk.file_id(
        str(folder)
    )


def _is_abandoned(keyring: MirroredKeyring, folder: Path) -> bool:
    """Whether it is a mirror that was given up and is back, so that the list must learn of its end."""
    return any(copy.state is MirrorState.ABANDONED and copy.is_in(folder) for copy in keyring.copies.copies)


def _destroy_stray(keyring: MirroredKeyring, folder: Path, gone: bool) -> None:
    if not gone and stray.may_have_own_keys(folder, keyring):
        raise InvalidInput(
            f"{folder} may have keys that the keyring in use lacks, so it may be the one that reads your data. "
            "To destroy them all the same, add --gone."
        )
    try:
        key_folder.shred_keys(folder)
    except OSError as error:
        raise disk.failure(f"destroy the keys in {folder}", error) from None


def _strike_off(keyring: MirroredKeyring, copy: Copy, reachable: bool, gone: bool) -> MirrorState:
    if reachable:
        try:
            enrolment.destroy(keyring, copy)
            return MirrorState.DESTROYED
        except OSError as error:
            if not gone:
                raise disk.failure(f"destroy the keys in {copy.path}", error) from None
    enrolment.abandon(keyring, copy)
    return MirrorState.ABANDONED


def _checked(where: locations.Locations, folder: Path) -> Path:
    if isinstance(where.data_at, Path):
        locations.locate(where.home, folder)
    ours, theirs = (Path(os.path.realpath(each)) for each in (where.keys, folder))
    if theirs.is_relative_to(ours) or ours.is_relative_to(theirs):
        raise InvalidInput("The mirror must lie apart from the key folder, and should be on another disk.")
    return folder


def _named(keyring: MirroredKeyring, which: str) -> Copy:
    mirrors = keyring.copies
    unlisted = [Copy(os.urandom(16).hex(), each.number, "") for each in mirrors.absences() if each.path is None]
    place = None if which.isdecimal() else os.path.realpath(disk.checked_path(which, "The mirror"))
    found = [
        copy
        for copy in (*mirrors.copies, *unlisted)
        if copy.state is not MirrorState.DESTROYED and (copy.path == place or str(copy.number) == which)
    ]
    if not found:
        raise InvalidInput("There is no such mirror. See: unghost keys list")
    if found == [mirrors.own]:
        raise InvalidInput("That is the key folder in use. To drop it, open one of its mirrors with --keys.")
    return min((copy for copy in found if copy is not mirrors.own), key=lambda c: c.state is not MirrorState.ACTIVE)


def _refusal(keyring: MirroredKeyring, copy: Copy, reachable: bool) -> str:
    why = next((each.why for each in keyring.copies.absences() if each.number == copy.number), "is away")
    if reachable:
        return f"Key mirror {copy.number} {why}. To destroy its keys, also any that no other folder has, add --gone."
    return (
        f"Key mirror {copy.number} {why}, so its keys cannot be destroyed. Bring it back. If it is gone for "
        "good, add --gone: whoever finds it can then undo every forget that it missed."
    )
