"""One collection of mem0's vector store, listed to the end."""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple, Protocol

from unghost import extras
from unghost.errors import BackendError

LINKS = "linked_memory_ids"
_PAGE = 5000
_FIRST_LIMIT = 1000


class Point(NamedTuple):
    id: str
    payload: dict[str, Any]

    @property
    def text(self) -> str:
        return str(self.payload.get("data") or "")

    @property
    def links(self) -> list[str]:
        """The memories that an entity was found in."""
        linked = self.payload.get(LINKS)
        return linked if isinstance(linked, list) else []


class Collection(Protocol):
    def get(self, vector_id: str) -> Point | None: ...

    def all(self) -> list[Point]: ...

    def pages(self) -> Iterator[list[Point]]: ...

    def linked_to(self, ids: Sequence[str]) -> list[Point]: ...

    def in_other_collections(self, ids: Set[str]) -> list[Point]: ...

    def vectors(self, ids: Sequence[str]) -> dict[str, list[float]]: ...

    def put(self, point: Point, vector: list[float]) -> None: ...

    def relink(self, entity: Point, links: list[str]) -> None: ...

    def delete(self, vector_id: str) -> None: ...


class QdrantCollection:
    """A collection that is reached through Qdrant's own client.

    mem0's wrapper cannot page, creates what is missing, and downloads a BM25 model.
    """

    def __init__(self, client: Any, name: str, *, local: bool) -> None:
        self._client, self._name, self._local = client, name, local
        self._models = extras.require("qdrant_client.models", "mem0")

    def get(self, vector_id: str) -> Point | None:
        found = self._client.retrieve(self._name, [vector_id])
        return _point(found[0]) if found else None

    def all(self) -> list[Point]:
        return self._scroll(None)

    def pages(self, condition: Any = None) -> Iterator[list[Point]]:
        offset, more = None, self._client.collection_exists(self._name)  # mem0 makes the entities' on first use.
        while more:
            rows, offset = self._client.scroll(self._name, condition, limit=_PAGE, offset=offset)
            yield [_point(row) for row in rows]
            more = offset is not None

    def linked_to(self, ids: Sequence[str]) -> list[Point]:
        if not self._local:  # A server in strict mode refuses to filter on a field that mem0 does not index.
            return _linked(self.all(), ids)
        condition = self._models.FieldCondition(key=LINKS, match=self._models.MatchAny(any=list(ids)))
        return self._scroll(self._models.Filter(must=[condition]))

    def in_other_collections(self, ids: Set[str]) -> list[Point]:
        """Find these ids in a local folder's other collections.

        On a server, those may be other people's, and are not read.
        """
        listed = self._client.get_collections().collections if ids and self._local else ()
        others = (each.name for each in listed if each.name != self._name)
        return [_point(row) for name in others for row in self._client.retrieve(name, list(ids))]

    def vectors(self, ids: Sequence[str]) -> dict[str, list[float]]:
        found = self._client.retrieve(self._name, list(ids), with_payload=False, with_vectors=True)
        dense = {str(row.id): row.vector.get("") if isinstance(row.vector, dict) else row.vector for row in found}
        return {memory_id: vector for memory_id, vector in dense.items() if vector}

    def put(self, point: Point, vector: list[float]) -> None:
        row = self._models.PointStruct(id=point.id, vector={"": vector}, payload=point.payload)
        self._client.upsert(self._name, [row])

    def relink(self, entity: Point, links: list[str]) -> None:
        self._client.set_payload(self._name, {LINKS: links}, points=[entity.id])

    def delete(self, vector_id: str) -> None:
        self._client.delete(self._name, self._models.PointIdsList(points=[vector_id]))

    def _scroll(self, condition: Any) -> list[Point]:
        return [point for page in self.pages(condition) for point in page]


class OtherCollection:
    """A collection of any other provider, reached through mem0's wrapper, which returns no vectors."""

    def __init__(self, store: Any, expected: Callable[[], set[str]] = set, *, trust: bool = False) -> None:
        """`expected` gives the ids that the history calls live. With `trust`, none of them need be here."""
        self._store, self._expected, self._trust = store, expected, trust

    def get(self, vector_id: str) -> Point | None:
        found = self._store.get(vector_id=vector_id)
        return _point(found) if found else None

    def all(self) -> list[Point]:
        """List every point, and check the listing against the history.

        Some wrappers cap a listing, and several answer an error with an empty one.
        """
        expected, listed = self._expected(), self._listed()
        found = listed + [
            point for key in sorted(expected - {point.id for point in listed}) if (point := self.get(key))
        ]
        if expected and not found and not self._trust:
            raise BackendError(
                "mem0's history has live memories, but its vector store shows none, which is how some providers report "
                "an error. If the collection is really empty, add ?trust_history=yes to the URL."
            )
        return found

    def pages(self) -> Iterator[list[Point]]:
        yield self.all()

    def linked_to(self, ids: Sequence[str]) -> list[Point]:
        return _linked(self.all(), ids)

    def in_other_collections(self, ids: Set[str]) -> list[Point]:
        return []

    def vectors(self, ids: Sequence[str]) -> dict[str, list[float]]:
        return {}

    def put(self, point: Point, vector: list[float]) -> None:
        if self.get(point.id):
            self._store.update(vector_id=point.id, vector=vector, payload=point.payload)
        else:
            self._store.insert(vectors=[vector], ids=[point.id], payloads=[point.payload])

    def relink(self, entity: Point, links: list[str]) -> None:
        self._store.update(vector_id=entity.id, vector=None, payload={**entity.payload, LINKS: links})

    def delete(self, vector_id: str) -> None:
        self._store.delete(vector_id=vector_id)

    def _listed(self) -> list[Point]:
        """List what the wrapper shows, asking for more until a page is not full.

        There is no offset, and asking for too many at once may give none.
        """
        found: dict[str, Point] = {}
        limit = _FIRST_LIMIT
        while True:
            rows = self._first(limit)
            found |= {point.id: point for point in map(_point, rows)}
            if len(rows) < limit:
                return list(found.values())
            limit *= 4

    def _first(self, limit: int) -> Sequence[Any]:
        rows: Sequence[Any] = self._store.list(filters={}, top_k=limit) or []
        return rows[0] if rows and isinstance(rows[0], list) else rows  # Providers differ.


def _point(row: Any) -> Point:
    return Point(str(row.id), dict(row.payload or {}))


def _linked(entities: list[Point], ids: Sequence[str]) -> list[Point]:
    wanted = set(ids)
    return [entity for entity in entities if not wanted.isdisjoint(entity.links)]
