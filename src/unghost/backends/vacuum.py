"""Rewriting a SQLite file without its deleted rows. SQLite's own journal and locks make that safe."""

import sqlite3
from contextlib import closing
from pathlib import Path

from unghost.errors import BackendError

_WAIT_SECONDS = 2


def vacuum(path: Path) -> None:
    uri = f"{path.as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, timeout=_WAIT_SECONDS, isolation_level=None)) as db:
        rewrite(db)


def rewrite(db: sqlite3.Connection, *first: str) -> None:
    """Run these statements, then rewrite the file and empty its log."""
    try:
        for statement in (*first, "VACUUM"):
            db.execute(statement)
        # With a reader, this raises nothing and leaves the old pages where they are.
        if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
    raise BackendError("Cannot purge while another connection has a transaction open. Let it finish, and purge again.")
