"""Moving whole tables between engines, in SQL that is not particular to one."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from unghost.store.engines.protocol import Engine, marks
from unghost.store.engines.sqlite import Damaged

PAGE = 256

Values = Sequence[Any]


class Table(NamedTuple):
    name: str
    columns: dict[str, Any]  # With their types.
    keyed: int = 1  # So many of the first columns are its key.

    @property
    def select(self) -> str:
        return f"SELECT {', '.join(self.columns)} FROM {self.name}"

    @property
    def key(self) -> str:
        return ", ".join(list(self.columns)[: self.keyed])

    def fits(self, row: Values) -> bool:
        """SQLite has no checksums, so damage can arrive as a value of the wrong type."""
        return all(map(isinstance, row, self.columns.values()))


STATE = Table("state", {"home": bytes, "stamp": bytes, "restored_at": int, "restore_pending": int})
RECORDS = Table(
    "records",
    {"slot": int, "id": bytes, "tag": bytes, "version": int, "expires_at": float | None, "scopes": bytes}
    | {"sealed": bytes | None, "current": int},
)
SCOPES = Table("scopes", {"slot": int, "id": bytes, "tag": bytes, "kind": int, "parent": int | None, "stray": int})
MEMBERS = Table("members", {"scope": int, "record": int}, keyed=2)
TOMBSTONES = Table("tombstones", {"tag": bytes, "position": int})
LEDGER = Table("ledger", {"position": int, "event": str, "token": bytes | None, "hash": bytes, "body": bytes})
RECEIPTS = Table("receipts", {"position": int, "intent": int, "id": str, "reference": str | None, "envelope": bytes})
CASES = Table("cases", {"intent": int, "open": int, "retry": int, "interrupted": int})
WAITING = Table("waiting", {"slot": int, "cause": int, "names": bytes})
EDGES = Table("edges", {"origin": bytes, "id": bytes, "origin_slot": int, "slot": int}, keyed=2)

# All but the log of changes, which is each database's own. The order is part of a backup's checksum.
TABLES = (STATE, RECORDS, SCOPES, MEMBERS, TOMBSTONES, LEDGER, RECEIPTS, CASES, WAITING, EDGES)


def pages(engine: Engine, table: Table) -> Iterator[list[Values]]:
    order, last = f"ORDER BY {table.key} LIMIT {PAGE}", None
    page = engine.rows(f"{table.select} {order}")
    while page:
        if not all(map(table.fits, page)) or (last and page[-1][: table.keyed] <= last):
            raise Damaged(f"The table {table.name} is damaged.")
        yield page
        last = page[-1][: table.keyed]
        page = engine.rows(f"{table.select} WHERE ({table.key}) > ({marks(table.keyed)}) {order}", last)


def rows(engine: Engine, table: Table) -> Iterator[Values]:
    return (row for page in pages(engine, table) for row in page)


def insert(engine: Engine, table: Table, new: Iterable[Values]) -> None:
    engine.many(_insert(table), new)


def put(engine: Engine, table: Table, new: Iterable[Values]) -> None:
    """Store these rows, each in the place of any that has its key."""
    updates = ", ".join(f"{column} = excluded.{column}" for column in list(table.columns)[table.keyed :])
    action = f"UPDATE SET {updates}" if updates else "NOTHING"
    engine.many(f"{_insert(table)} ON CONFLICT ({table.key}) DO {action}", new)


def digest(source: Engine, *, copy_to: Engine | None = None) -> bytes:
    """Return a digest of every row. Call it inside a snapshot, if others may write."""
    running, encode = sha256(), msgspec.msgpack.Encoder().encode
    for table in TABLES:
        running.update(encode(table.name))
        for page in pages(source, table):
            running.update(b"".join(map(encode, page)))
            if copy_to:
                insert(copy_to, table, page)
    return running.digest()


def _insert(table: Table) -> str:
    return f"INSERT INTO {table.name} ({', '.join(table.columns)}) VALUES ({marks(len(table.columns))})"
