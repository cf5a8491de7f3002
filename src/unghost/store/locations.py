"""Where a home keeps its two sides: each in a folder or on a server."""

import os
from dataclasses import dataclass
from pathlib import Path

from unghost.disk import Location, checked_path
from unghost.errors import InvalidInput
from unghost.keyring.vault import address as vault
from unghost.store.engines import sqlite
from unghost.store.engines.postgres import address as postgres


@dataclass(frozen=True)
class Locations:
    data_at: Path | postgres.PostgresAddress
    keys_at: Path | vault.VaultAddress

    @property
    def home(self) -> Path:
        if not isinstance(self.data_at, Path):
            raise InvalidInput("This works only on a home in a folder, not on one in PostgreSQL.")
        return self.data_at

    @property
    def keys(self) -> Path:
        if not isinstance(self.keys_at, Path):
            raise InvalidInput("This works only on keys in a folder, not on keys in Vault.")
        return self.keys_at

    @property
    def database(self) -> Path:
        return self.home / "data" / sqlite.FILE


def locate(home: Location, keys: Location | None) -> Locations:
    data_at = postgres.parse(str(home)) if postgres.is_postgres_url(home) else checked_path(home, "The home")
    if keys is None:
        if not isinstance(data_at, Path):
            raise InvalidInput("A home in PostgreSQL needs a place for its keys. Give keys= or --keys a Vault URL.")
        keys = data_at / "keys"
    layout = Locations(
        data_at, vault.parse(str(keys)) if vault.is_vault_url(keys) else checked_path(keys, "The key folder")
    )
    if isinstance(layout.data_at, Path) and isinstance(layout.keys_at, Path):
        _require_apart(layout)
    return layout


def _require_apart(layout: Locations) -> None:
    data, key_folder = (Path(os.path.realpath(side)) for side in (layout.database.parent, layout.keys))
    if key_folder.is_relative_to(data) or data.is_relative_to(key_folder):
        raise InvalidInput("The keys must lie apart from the data, or every backup would undo later forgets.")
