"""A SQLite database, as every back end whose tables are in one shows it to the guard."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.guard.protocol import Origin

BUSY_SECONDS = 5.0
OPTIONS = ("secure_delete",)


class SqliteFile:
    """A database file that each call opens anew.

    No connection outlives a call, so that threads share nothing and no snapshot of ours can hold up a purge.
    """

    def __init__(self, path: Path, secure_delete: bool | None = None) -> None:
        self.path, self._secure_delete = path, secure_delete

    @classmethod
    def at(cls, location: Location) -> "SqliteFile":
        choices, chosen = {None: None, "on": True, "off": False}, location.option("secure_delete")
        if chosen not in choices:
            raise InvalidInput("The option 'secure_delete' is 'on' or 'off'.")
        return cls(location.existing_path(), choices[chosen])

    def origin(self, kind: str, part: str = "") -> Origin:
        return Origin(kind=kind, part=part, address=str(self.path), folder=self.path)

    def files(self) -> list[Path]:
        """List the database and its logs. The `-shm` file is left out, since it holds only page numbers."""
        return [path for suffix in ("", "-wal", "-journal") if (path := Path(f"{self.path}{suffix}")).exists()]

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, BUSY_SECONDS, uri=True, isolation_level=None)) as db:
            if self._secure_delete is not None:
                db.execute(f"PRAGMA secure_delete = {int(self._secure_delete)}")
            yield db

    @contextmanager
    def transaction(self, *first: str) -> Iterator[sqlite3.Connection]:
        """Run these statements, such as pragmas, and then begin to write."""
        with self.open() as db, db:
            for statement in (*first, "BEGIN IMMEDIATE"):
                db.execute(statement)
            yield db
