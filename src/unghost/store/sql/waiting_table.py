"""The queries on records and scopes that were forgotten, and that wait for a hold's release."""

from collections.abc import Iterable
from typing import NamedTuple

from unghost.store.engines.protocol import Engine


class Waiting(NamedTuple):
    slot: int
    cause: int  # For its marker.
    names: bytes  # Hold tags that keep it, for a key whose own names cannot be read.


class WaitingTable:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def all(self) -> dict[int, Waiting]:
        return {row[0]: Waiting(*row) for row in self._engine.rows("SELECT slot, cause, names FROM waiting")}

    def get(self, slot: int) -> Waiting | None:
        found = self._engine.one("SELECT slot, cause, names FROM waiting WHERE slot = ?", (slot,))
        return Waiting(*found) if found else None

    def has_member_of(self, scope: int) -> bool:
        sql = "SELECT 1 FROM members JOIN waiting ON slot = record WHERE scope = ? LIMIT 1"
        return self._engine.one(sql, (scope,)) is not None

    def put(self, waiting: list[Waiting]) -> None:
        self._engine.many(
            "INSERT INTO waiting VALUES (?, ?, ?) "
            "ON CONFLICT (slot) DO UPDATE SET cause = excluded.cause, names = excluded.names",
            waiting,
        )
        self._engine.many("UPDATE records SET current = 0 WHERE slot = ?", [(each.slot,) for each in waiting])

    def remove(self, slots: Iterable[int]) -> None:
        self._engine.many("DELETE FROM waiting WHERE slot = ?", [(slot,) for slot in slots])

    def prune(self) -> None:
        self._engine.rows(
            "DELETE FROM waiting WHERE slot NOT IN (SELECT slot FROM records) AND slot NOT IN (SELECT slot FROM scopes)"
        )
