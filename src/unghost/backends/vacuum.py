"""Rewriting a SQLite file without its deleted rows. SQLite's own journal and locks make that safe."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unghost.errors import BackendError

_WAIT_SECONDS = 2
_PIN = "unghost_keeps_row_ids_"
# The tables with neither an index nor a primary key. A virtual one has no root page.
_BARE = """SELECT t.name FROM sqlite_master t
    WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*'
    AND CASE WHEN t.rootpage > 0 THEN NOT EXISTS (SELECT 1 FROM pragma_index_list(t.name))
        AND NOT EXISTS (SELECT 1 FROM pragma_table_info(t.name) WHERE pk) END"""


def vacuum(path: Path) -> None:
    uri = f"{path.as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, uri=True, timeout=_WAIT_SECONDS, isolation_level=None)) as db:
        rewrite(db)


def rewrite(db: sqlite3.Connection, *first: str) -> None:
    """Run these statements, then rewrite the file and empty its log."""
    try:
        for statement in first:
            db.execute(statement)
        with _row_ids_kept(db):
            db.execute("VACUUM")
        # With a reader, this raises nothing and leaves the old pages where they are.
        if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
    raise BackendError("Cannot purge while another connection has a transaction open. Let it finish, and purge again.")


@contextmanager
def _row_ids_kept(db: sqlite3.Connection) -> Iterator[None]:
    """Give each bare table an empty index meanwhile, or `VACUUM` would renumber rows that others may refer to."""
    for (table,) in db.execute(_BARE).fetchall():
        db.execute(f"CREATE INDEX {_quoted(_PIN + table)} ON {_quoted(table)} (0) WHERE 0")
    yield
    # Also those that an interrupted purge left.
    pins = db.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND name GLOB ?", (f"{_PIN}*",))
    for (index,) in pins.fetchall():
        db.execute(f"DROP INDEX {_quoted(index)}")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
