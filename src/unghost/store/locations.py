"""Where a home keeps its two sides: each in a folder or on a server."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from unghost.disk import Location, checked_path
from unghost.errors import InvalidInput
from unghost.keyring import servers
from unghost.keyring.paged.store import Address
from unghost.store.engines import sqlite
from unghost.store.engines.postgres import address as postgres

KEY_FOLDER = "keys"

_SETTINGS = "host|hostaddr|dbname|database|password|pwd|sslmode|service|server|data source|unghost_home|unghost_keys"
_UNEXPANDED = "has a variable or a placeholder that nothing filled in"
_NO_PATH = "looks like a connection string. A home may be a postgresql:// URL, and keys an s3:// or vault+https:// URL"
# What a setting looks like that was not meant for a folder's name.
_SLIPS = {
    rf"(?i)(^|[\s;])({_SETTINGS})\s*=": _NO_PATH,
    r"^[A-Za-z][\w+.-]+:[/\\]|(?i:^(jdbc|postgres(ql)?|sqlite3?|rediss?|vault|s3a?|file)(\+\w+)?:)": _NO_PATH,
    r"^[^/\\:@]+:[^/\\]*@|^:memory:$|^([A-Za-z][\w.-]+|[\d.]{7,}):\d{4,5}(/|$)": _NO_PATH,
    r"\$[{(]|\{\{|^(None|null|undefined)$": _UNEXPANDED,
    r"""^["'\s]|["\s]$|[\r\n]""": "has a quotation mark, a space or a line break around it",
}
# These count only in a name that is not there yet, since a real folder above the home may have them.
_PLACEHOLDER = re.compile(r"\$[A-Za-z_]|%[A-Za-z_]\w{2,}%|\{\w*\}|^<.*>$|^~")


@dataclass(frozen=True)
class Locations:
    data_at: Path | postgres.PostgresAddress
    keys_at: Path | Address

    @property
    def home(self) -> Path:
        if not isinstance(self.data_at, Path):
            raise InvalidInput("This works only on a home in a folder, not on one in PostgreSQL.")
        return self.data_at

    @property
    def keys(self) -> Path:
        if not isinstance(self.keys_at, Path):
            raise InvalidInput("This works only on keys in a folder, not on keys in a bucket or in Vault.")
        return self.keys_at

    @property
    def unused_key_folder(self) -> Path | None:
        """The folder in the home where its keys usually lie, if they are opened from another."""
        usual = self.data_at / KEY_FOLDER if isinstance(self.data_at, Path) else None
        return None if usual == self.keys_at else usual

    @property
    def database(self) -> Path:
        return self.home / "data" / sqlite.FILE


def locate(home: Location, keys: Location | None) -> Locations:
    data_at = postgres.parse(str(home)) if postgres.is_postgres_url(home) else checked_folder(home, "The home")
    if keys is not None:
        keys_at = servers.parse(str(keys)) if servers.is_url(keys) else checked_folder(keys, "The key folder")
    elif isinstance(data_at, Path):
        keys_at = data_at / KEY_FOLDER
    else:
        raise InvalidInput(
            "A home in PostgreSQL needs a place for its keys. Give keys= or --keys an s3:// or Vault URL."
        )
    layout = Locations(data_at, keys_at)
    if isinstance(layout.data_at, Path) and isinstance(layout.keys_at, Path):
        _require_apart(layout)
    return layout


def checked_folder(location: Location, what: str) -> Path:
    """Refuse a new folder whose name is a slip in some setting. No message repeats it, since it may hold a password.

    A home made there would be empty, and answer every forget with `absent`.
    """
    folder, text = checked_path(location, what), os.fspath(location)
    if os.path.isdir(folder):
        return folder
    problems = [problem for pattern, problem in _SLIPS.items() if re.search(pattern, text)]
    if any(_PLACEHOLDER.search(each.name) and not os.path.isdir(each) for each in (folder, *folder.parents)):
        problems.append(_UNEXPANDED)
    if problems:
        raise InvalidInput(f"{what} {problems[0]}. If you do mean a folder of that name, make it first.")
    return folder


def _require_apart(layout: Locations) -> None:
    data, key_folder = (Path(os.path.realpath(side)) for side in (layout.database.parent, layout.keys))
    if key_folder.is_relative_to(data) or data.is_relative_to(key_folder):
        raise InvalidInput("The keys must lie apart from the data, or every backup would undo later forgets.")
