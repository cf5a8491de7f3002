"""The queries on lineage."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from unghost.store.engines.protocol import Engine, marks

_PAGE = 500


class Edge(NamedTuple):
    """Forgetting the origin forgets the record. The origin is the id of a record or a scope, or a record's tag."""

    origin: bytes
    origin_slot: int
    id: bytes
    slot: int


class EdgeTable:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def leaving(self, origins: Sequence[bytes]) -> list[Edge]:
        return self._where("origin", origins)

    def entering(self, ids: Sequence[bytes]) -> list[Edge]:
        return self._where("id", ids)

    def add(self, edges: Iterable[Edge]) -> None:
        self._engine.many("INSERT INTO edges VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", edges)

    def remove(self, edges: Iterable[Edge]) -> None:
        self._engine.many("DELETE FROM edges WHERE origin = ? AND id = ?", [(edge.origin, edge.id) for edge in edges])

    def _where(self, column: str, values: Sequence[bytes]) -> list[Edge]:
        found: list[Edge] = []
        for start in range(0, len(values), _PAGE):
            page = values[start : start + _PAGE]
            sql = f"SELECT origin, origin_slot, id, slot FROM edges WHERE {column} IN ({marks(len(page))})"
            found += map(Edge._make, self._engine.rows(sql, page))
        return found
