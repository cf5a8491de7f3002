"""The notes that a move leaves at both ends, so that neither is taken for a home, or for room to make one."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct

from unghost import disk
from unghost.errors import StorageError

FORMAT = 1
LEFT = "moved-to.json"  # In the old home, for good.
ARRIVING = "moving-in.json"  # In the new one, until the old keyring is overwritten.


class Move(Struct, frozen=True):
    source: str
    target: str
    with_keys: bool
    copied: bool = False
    format: int = FORMAT


def read(path: Path) -> Move | None:
    try:
        move = msgspec.convert(json.loads(path.read_bytes()), Move)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, msgspec.ValidationError):
        raise StorageError(f"{path} is damaged. It is the note of a move.") from None
    if move.format != FORMAT:
        raise StorageError(f"{path} has format {move.format}. Upgrade unghost to open it.")
    return move


def write(path: Path, move: Move) -> None:
    disk.create(path, json.dumps(msgspec.to_builtins(move), indent=2).encode())


def refuse_moved(home: Path) -> None:
    move = read(home / ARRIVING) or read(home / LEFT)
    if move is None:
        return
    if not move.copied or (Path(move.target) / ARRIVING).exists():
        raise StorageError(
            f"The home is being moved to {move.target}. If that was interrupted, run: "
            f"unghost move {move.target} --home {move.source}"
        )
    raise StorageError(f"The home was moved to {move.target}. Open it there, or delete {home / LEFT} to start anew.")
