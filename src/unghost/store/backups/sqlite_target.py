"""The data of a home in a folder, as a restore sees it."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from unghost import disk
from unghost.store.engines import sqlite_files
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import FILE, SqliteEngine
from unghost.store.engines.sqlite_files import Wreck


class SqliteTarget:
    aside_suffix = "-data"

    def __init__(self, database: Path) -> None:
        self._database = database

    def __str__(self) -> str:
        return str(self._database)

    def data(self) -> AbstractContextManager[Engine | None]:
        return closing(SqliteEngine(self._database)) if self._database.exists() else nullcontext()

    @contextmanager
    def wreck(self) -> Iterator[Engine | None]:
        # After a crash in the swap, the successor has all that was salvaged.
        newer = next((path for path in (self._database, sqlite_files.successor(self._database)) if path.exists()), None)
        with closing(Wreck(newer)) if newer else nullcontext() as engine:
            yield engine

    def replace(self, rebuild: Callable[[Path], int], aside: Path) -> int:
        scratch = self._database.parent / "restoring"
        shutil.rmtree(scratch, ignore_errors=True)  # From a try that was cut short.
        disk.make_folder(scratch)
        try:
            lost = rebuild(scratch / FILE)
            SqliteEngine(scratch / FILE).close()  # It gets its log now, while nobody else can open it.
            disk.publish(scratch / FILE, sqlite_files.successor(self._database))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        sqlite_files.swap(self._database, aside)
        return lost
