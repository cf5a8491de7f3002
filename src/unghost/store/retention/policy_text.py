"""Reading and replacing the text of a home's policy. Neither opens the home, which a broken policy prevents."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from unghost import disk, documents
from unghost.errors import NO_HOME, StorageError
from unghost.store import connections, move_markers, policy_source
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.protocol import Engine
from unghost.store.locations import Locations


def read(where: Locations) -> bytes:
    if isinstance(where.data_at, Path):
        return file.read_bytes() if (file := _file(where)).exists() else b""
    with _database(where.data_at) as engine:
        return str(engine.one("SELECT text FROM policy")[0]).encode()


def replace(where: Locations, content: bytes, source: str) -> None:
    policy_source.parsed(lambda: content, source)
    text = documents.decode(content)
    if isinstance(where.data_at, Path):
        disk.create(_file(where), text.encode())
        return
    with _database(where.data_at) as engine:
        engine.rows("UPDATE policy SET text = ?", (text,))


def _file(where: Locations) -> Path:
    move_markers.refuse_moved(where.home)
    if not connections.has_data(where):
        raise StorageError(NO_HOME.format(where.data_at))
    return where.home / policy_source.FILE


@contextmanager
def _database(address: PostgresAddress) -> Iterator[Engine]:
    from unghost.store.engines.postgres.engine import PostgresEngine

    with closing(PostgresEngine(address)) as engine:
        yield engine
