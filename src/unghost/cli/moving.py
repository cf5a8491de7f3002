"""The command that moves a home."""

import time
from pathlib import Path
from typing import Annotated

import typer

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, home_folder
from unghost.store import layout
from unghost.store.custody import places, relocating


def move(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The new home: a new or empty folder.")],
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move the home, and leave no keyring behind.

    Keys that lie outside the home stay where they are, and so do mirrors. If it is interrupted, run it again.

    Examples:
      unghost move /srv/agent/memory
    """
    where = layout.locate(home_folder(home), keys)
    with output.working("Moving"):
        moved = relocating.move(where, layout.path(folder, "The new home"), time.time)
    key_folder = Path(moved.target, "keys") if moved.with_keys else where.keys
    if as_json:
        output.print_json({"home": moved.target, "keys_moved": moved.with_keys and moved.source != moved.target})
    elif moved.source == moved.target:
        print(f"The move is undone, and the home is at {moved.target}.")
    else:
        fate = "The old keyring was overwritten." if moved.with_keys else "The keys stay where they were."
        print(f"The home is now at {moved.target}. {fate} Point --home or UNGHOST_HOME there.")
    if found := places.copiers(key_folder):
        output.note(f"Warning: the keys lie in {' and '.join(found)}. A copy of them undoes later forgets.")
