"""Finding the guard's back end for a LangGraph store, and making one of a store that has no other."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from langgraph.store.base import BaseStore, GetOp, Item, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from unghost.backends import langgraph_items
from unghost.guard.calls import translated
from unghost.guard.protocol import Name, Namespace, Replica

_T = TypeVar("_T", bound=Hashable)

_FIRST_PAGE = 64


class ThroughStore:
    """LangGraph's interface shows no files, replicas or purge, so no forget through it reaches `erased`."""

    def __init__(self, store: BaseStore) -> None:
        self.name, self._store = type(store).__name__, store

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        [item] = self._store.batch([GetOp(namespace, key, refresh_ttl=False)])
        return item.value if isinstance(item, Item) else None

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        self._store.put(namespace, key, langgraph_items.writable(value, namespace))

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        self._store.batch([PutOp(namespace, key, None) for namespace, key in names])

    def keys(self, namespace: Namespace) -> Iterator[Name]:
        return names_below(self._store, namespace)


class InThisProcess(ThroughStore):
    def replicas(self) -> list[Replica]:
        """There are none, so a forget has no lag to wait for."""
        return []


def backend_for(store: BaseStore) -> Any:
    if type(store) is InMemoryStore:
        return InThisProcess(store)
    sqlite = sys.modules.get("langgraph.store.sqlite")
    if sqlite and isinstance(store, sqlite.SqliteStore):
        return translated("open the SqliteStore", _sqlite_backend, store)
    if keeps_expired(store):
        warnings.warn(
            f"Give GuardedStore the URL of this {type(store).__name__} as 'backend'. Without it no forget can be"
            " 'erased', no read renews a TTL, and guards on that URL do not share its quarantines.",
            stacklevel=3,
        )
    return ThroughStore(store)


def keeps_expired(store: BaseStore) -> bool:
    """LangGraph's SQL stores return an expired item until this sweeps it, and do not say that it has expired."""
    return hasattr(store, "sweep_ttl")


def names_below(store: BaseStore, namespace: Namespace) -> Iterator[Name]:
    def fetch(offset: int, limit: int) -> list[Name]:
        found: Any = store.batch([SearchOp(namespace, None, limit, offset, refresh_ttl=False)])[0]
        return [(tuple(item.namespace), item.key) for item in found]

    # A store may take the prefix "acme" to match "acme-corp".
    return (name for name in every(fetch) if name[0][: len(namespace)] == namespace)


def every(fetch: Callable[[int, int], Sequence[_T]]) -> Iterator[_T]:
    """All results of `fetch(offset, limit)`. Ties make offsets unreliable, so they are only for a store that caps."""
    seen: set[_T] = set()
    offset, size = 0, _FIRST_PAGE
    while page := fetch(offset, size):
        new = [each for each in page if each not in seen]
        if offset and not new:
            return
        seen.update(new)
        yield from new
        offset, size = (offset + len(page), size) if offset or len(page) < size else (0, size * 4)


def _sqlite_backend(store: Any) -> Any:
    from unghost.backends.langgraph_sqlite import LangGraphSqlite  # It loads NumPy.

    store.setup()
    with store.lock:
        file = next(row[2] for row in store.conn.execute("PRAGMA database_list").fetchall() if row[1] == "main")
    return LangGraphSqlite(Path(file).resolve()) if file else InThisProcess(store)
