"""The data of a home in PostgreSQL, as a restore sees it. Its rows are replaced in one transaction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from unghost import disk
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite_files import BackupFile
from unghost.store.sql import dump


class PostgresTarget:
    aside_suffix = "-data.db"

    def __init__(self, address: PostgresAddress, engine: Engine | None, scratch: Path) -> None:
        self._address, self._engine, self._scratch = address, engine, scratch

    def __str__(self) -> str:
        return str(self._address)

    def data(self) -> AbstractContextManager[Engine | None]:
        """Tables without a row are no data."""
        engine = self._engine
        return nullcontext(engine if engine and any(_has_rows(engine, table) for table in dump.TABLES) else None)

    wreck = data

    def replace(self, rebuild: Callable[[Path], int], aside: Path) -> int:
        if (engine := self._engine) is None:
            raise RuntimeError("Only a plan leaves a database without tables.")
        lost = rebuild(draft := self._scratch / "draft")
        with self.data() as old:
            if old:
                _set_aside(old, aside)
        with closing(BackupFile(draft)) as file:
            engine.begin()
            for table in dump.TABLES:
                engine.rows(f"DELETE FROM {table.name}")
            dump.digest(file, copy_to=engine)
            engine.commit()
        return lost


@contextmanager
def locked(address: PostgresAddress, scratch: Path, *, create: bool) -> Iterator[PostgresTarget]:
    """Under the lock that clients take turns on. With `create`, an empty database gets its tables."""
    from unghost.store.engines.postgres.engine import Missing, PostgresEngine

    try:
        engine = PostgresEngine(address, create=create)
    except Missing:
        engine = None
    with closing(engine) if engine else nullcontext():  # The lock, and any open transaction, go with the session.
        if engine:
            engine.one("SELECT pg_advisory_lock(?)::text", (engine.lock_number,))
        yield PostgresTarget(address, engine, scratch)


def _has_rows(engine: Engine, table: dump.Table) -> bool:
    return engine.one(f"SELECT 1 FROM {table.name} LIMIT 1") is not None


def _set_aside(old: Engine, aside: Path) -> None:
    """As the rows are, and so unchecked and without a manifest."""
    disk.make_folder(aside.parent)
    with closing(BackupFile(aside, new=True)) as file:
        file.begin()
        dump.digest(old, copy_to=file)
        file.commit()
    disk.sync_path(aside.parent)
