"""The markers that a move leaves at both ends, so that neither is taken for a home, or for room to make one."""

import json
import shlex
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct

from unghost import disk
from unghost.errors import Error, KeyringError, StorageError

LEFT = "moved-to.json"  # In the old home, for good.
KEYS_LEFT = "keys-moved-to.json"  # In the old key folder, for good.
ARRIVING = "moving-in.json"  # In the new one, until the old keyring is overwritten.
CLAIMED = b"arriving:"  # In a database that takes that marker's place: how its home's id starts until then.
PARKED = "data.moving"
LOCK = "move.lock"


class Move(Struct, frozen=True):
    """To another folder."""

    source: str
    target: str
    with_keys: bool
    copied: bool = False
    format: int = 1


class Stage(StrEnum):
    COPYING = "copying"  # The only one that can be undone.
    DESTROYING = "destroying"
    OPENING = "opening"
    DONE = "done"


class Departure(Struct, frozen=True):
    """To a cluster. Its URLs have no user, password or token."""

    source: str
    target: str
    target_keys: str | None  # None if the keys were on a server already.
    home: str
    claim: str
    key_folders: tuple[str, ...]  # The one in use, then its mirrors.
    abandoned: int = 0  # Mirrors that were given up, so that nobody overwrote them.
    stage: Stage = Stage.COPYING
    digest: str = ""  # Of the keys, while the old keyring is being overwritten.
    format: int = 2


class KeyMove(Struct, frozen=True):
    """Of the keys alone, to a server. The note lies with the old keyring."""

    target: str
    home: str
    claim: str
    key_folders: tuple[str, ...] = ()
    abandoned: int = 0
    snapshots: float = 0.0  # For how long those of the old place are kept.
    stage: Stage = Stage.COPYING
    digest: str = ""
    format: int = 1


def read_key_move(path: Path) -> KeyMove | None:
    try:
        return key_move(json.loads(path.read_bytes()), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise StorageError(f"{path} is damaged. It is the note of a move.") from None


def key_move(note: object, place: object) -> KeyMove:
    try:
        move = msgspec.convert(note, KeyMove)
    except msgspec.ValidationError:
        raise StorageError(f"The note of a move in {place} is damaged.") from None
    if move.format != 1:
        raise StorageError(f"The note of a move in {place} has format {move.format}. Upgrade unghost to open it.")
    return move


def refuse_moved_keys(folder: Path) -> None:
    if move := read_key_move(folder / KEYS_LEFT):
        raise KeyringError(keys_refusal(move))


def keys_refusal(move: KeyMove) -> str:
    if move.stage is Stage.DONE:
        return f"The keys were moved to {move.target}. Give that URL as keys=, --keys or UNGHOST_KEYS."
    again = f"run `unghost move --to-keys {move.target}` again, with the same --home and --keys"
    return f"The keys are being moved. If that was interrupted, {again}."


def interrupted(error: Error | OSError, stage: Stage | None) -> Error:
    cause = disk.failure(f"use {error.filename or 'the old home'}", error) if isinstance(error, OSError) else error
    back = ", or add --undo to go back" if stage is Stage.COPYING else ""
    return StorageError(f"{cause} The move is not finished. Run it again{back}.")


def read(path: Path) -> Move | Departure | None:
    try:
        note = json.loads(path.read_bytes())
        if (found := note.get("format", 1)) not in (1, 2):
            raise StorageError(f"{path} has format {found}. Upgrade unghost to open it.")
        return msgspec.convert(note, Move) if found == 1 else msgspec.convert(note, Departure)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, AttributeError, msgspec.ValidationError):
        raise StorageError(f"{path} is damaged. It is the note of a move.") from None


def write(path: Path, move: Move | Departure | KeyMove) -> None:
    disk.create(path, json.dumps(msgspec.to_builtins(move), indent=2).encode())


def refuse_moved(home: Path) -> None:
    if move := read(home / ARRIVING) or read(home / LEFT):
        raise refusal(home, move)


def refusal(home: Path, move: Move | Departure) -> StorageError:
    place, arguments = move.target, [move.target, "--home", move.source]
    if isinstance(move, Move):
        done = move.copied and not (Path(move.target) / ARRIVING).exists()
    else:
        done = move.stage is Stage.DONE
        if move.target_keys:
            place, arguments = (
                f"{place}, with its keys at {move.target_keys}",
                [*arguments, "--to-keys", move.target_keys],
            )
    if done:
        return StorageError(f"The home was moved to {place}. Open it there, or delete {home / LEFT} to start anew.")
    return StorageError(
        f"The home is being moved to {place}. If that was interrupted, run: unghost move {shlex.join(arguments)}"
    )
