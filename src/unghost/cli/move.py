"""The command that moves a home, to another folder or to a cluster."""

import time
from pathlib import Path
from typing import Annotated

import typer

from unghost import disk
from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, home_folder
from unghost.cli.output import counted
from unghost.errors import InvalidInput
from unghost.keyring.vault import address as vault
from unghost.store import locations
from unghost.store.engines.postgres import address as postgres
from unghost.store.key_admin import folder_move, places


def move(
    target: Annotated[
        str, typer.Argument(metavar="DIR|URL", help="The new home: a new or empty folder, or a postgresql:// URL.")
    ],
    to_keys: Annotated[
        str | None, typer.Option("--to-keys", metavar="URL", help="With a URL: the keys' new place, in Vault.")
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Give up this move to a cluster, if it is still copying.")
    ] = False,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move the home, and leave no keyring behind.

    --home and --keys name the home as it is now. If the move is interrupted, run it again.

    On a move to a folder, mirrors and keys that lie outside the home stay where they are. On a move to a cluster,
    the keys go to Vault, and the key folder and all its mirrors are overwritten.

    Examples:
      unghost move /srv/agent/memory
      unghost move postgresql://db/agent --to-keys 'vault+https://vault:8200/secret/unghost?snapshots=7d'
    """
    if postgres.is_postgres_url(home):
        raise InvalidInput("Only a home in a folder can be moved. Name that with --home, and the new home first.")
    where = locations.locate(home_folder(home), keys)
    if to_keys is not None and not vault.is_vault_url(to_keys):
        raise InvalidInput("--to-keys must be a Vault URL, like vault+https://host:8200/MOUNT/PATH?snapshots=7d")
    if postgres.is_postgres_url(target):
        (_undo if undo else _to_cluster)(
            where, postgres.parse(target), vault.parse(to_keys) if to_keys else None, as_json
        )
    elif to_keys:
        raise InvalidInput("The keys move to Vault only with the data. Give a postgresql:// URL as the new home.")
    elif undo:
        raise InvalidInput("To undo a move to a folder, name the old home as the new one, without --undo.")
    else:
        _to_folder(where, disk.checked_path(target, "The new home"), as_json)


def _to_folder(where: locations.Locations, target: Path, as_json: bool) -> None:
    with output.working("Moving"):
        moved = folder_move.move(where, target, time.time)
    key_place = Path(moved.target, "keys") if moved.with_keys else where.keys_at
    if as_json:
        output.print_json({"home": moved.target, "keys_moved": moved.with_keys and moved.source != moved.target})
    elif moved.source == moved.target:
        print(f"The move is undone, and the home is at {moved.target}.")
    else:
        fate = "The old keyring was overwritten." if moved.with_keys else "The keys stay where they were."
        print(f"The home is now at {moved.target}. {fate} Point --home or UNGHOST_HOME there.")
    if isinstance(key_place, Path) and (found := places.copiers(key_place)):
        output.note(f"Warning: the keys lie in {' and '.join(found)}. A copy of them undoes later forgets.")


def _to_cluster(
    where: locations.Locations, data: postgres.PostgresAddress, keys: vault.VaultAddress | None, as_json: bool
) -> None:
    from unghost.store.key_admin import cluster_move  # It needs an extra, which parsing the URL has asked for.

    with output.working("Moving"):
        moved = cluster_move.move(where, data, keys, time.time)
    if as_json:
        output.print_json({"home": moved.target, "keys_moved": keys is not None, "keys": moved.target_keys})
    elif keys:
        mirrors = f", and {counted(count, 'mirror')}" if (count := len(moved.key_folders) - 1) else ""
        print(f"The home is now at {moved.target}, with its keys at {moved.target_keys}.")
        print(f"Overwritten and read back: the old keyring{mirrors}.")
        print("Set UNGHOST_HOME and UNGHOST_KEYS to the two URLs, as you gave them.")
    else:
        print(f"The home is now at {moved.target}. The keys stay where they were. Point --home or UNGHOST_HOME there.")
    if moved.abandoned:
        given_up = counted(moved.abandoned, "mirror")
        output.note(f"Warning: not overwritten: {given_up} given up earlier. If one turns up, destroy it yourself.")
    if keys and keys.snapshots is None:
        output.note("Warning: no forget is complete until the keys' URL declares ?snapshots=none, or a time like 7d.")


def _undo(
    where: locations.Locations, data: postgres.PostgresAddress, keys: vault.VaultAddress | None, as_json: bool
) -> None:
    from unghost.store.key_admin import cluster_move

    with output.working("Undoing the move"):
        undone = cluster_move.undo(where, data, keys, time.time)
    if as_json:
        output.print_json({"home": str(where.home), "keys_moved": False})
    else:
        print(f"The move is undone, and the home is at {where.home}.{' It left no key in Vault.' if keys else ''}")
    if undone.rows_remain:
        output.note(f"{data} could not be emptied, and may hold ciphertext. Run this again when it is back.")
    for folder in undone.mirrors_away:
        output.note(f"The mirror in {folder} is away. When it is back, take .moving off the names of its two files.")
    output.finish(not (undone.rows_remain or undone.mirrors_away))
