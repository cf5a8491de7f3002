"""A LangGraph store that you already run, under the guard.

Reads and puts go to the store, which knows its embedder and its TTLs, under the guard's key locks.
Deletes go to the guard's back end, which also reaches the vectors and the expired rows.
"""

import asyncio
import contextvars
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from langgraph.store.base import BaseStore, GetOp, Item, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from unghost import Case, Guard, Replica, connect, extension
from unghost.backends import langgraph_items
from unghost.disk import Location
from unghost.errors import BackendError, InvalidInput, translated
from unghost.extension import GuardExtension, Name, warn_if_incomplete
from unghost.integrations.langgraph import callers, operations, saver
from unghost.rules.durations import wait_in_seconds
from unghost.rules.names import Namespace, NamespaceLike, forgettable

_T = TypeVar("_T", bound=Hashable)

_FIRST_PAGE = 64


class GuardedStore(BaseStore):
    """Wraps a `BaseStore` so that a delete is a guarded forget. Receipts, cases and the purge are on `.guard`.

    `backend` is the same store's URL, or what `unghost.connect` made of it. It lets the guard scan and purge
    the files. A `SqliteStore` needs none. `max_wait_ms` is each delete's, and the rest is as for `Guard`.
    """

    def __init__(
        self,
        store: BaseStore,
        *,
        home: Location,
        backend: Any = None,
        backups: Iterable[Location] | None = None,
        keys: Location | None = None,
        on_case: Callable[[Case], object] | None = None,
        clock: Callable[[], float] = time.time,
        max_wait_ms: float = 2000,
    ) -> None:
        if not isinstance(store, BaseStore):
            raise InvalidInput("GuardedStore wraps a LangGraph BaseStore.")
        wait_in_seconds(max_wait_ms)
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self._store, self._max_wait_ms = store, max_wait_ms
        with ExitStack() as stack:
            if isinstance(backend, str):
                backend = stack.enter_context(closing(connect(backend)))
            elif backend is None:
                backend = backend_for(store)
            guard = _ComparingGuard(backend, home=home, backups=backups, keys=keys, on_case=on_case, clock=clock)
            guard.compare = self._compare
            self.guard: Guard = stack.enter_context(guard)
            self._keys = GuardExtension(guard)
            self._closing = stack.pop_all()
        # A thread of ours may wait for an async store, which may need the loop's default threads to answer.
        self._threads = ThreadPoolExecutor(thread_name_prefix="unghost")
        self._has_own_backend = not isinstance(backend, ThroughStore)
        self._may_renew = store.supports_ttl and (self._has_own_backend or not keeps_expired(store))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the home, and a back end that was given as a URL. The store is its owner's to close."""
        self._closing.close()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return operations.in_order(operations.checked(ops), put=self._put, delete=self._delete, read=self._read)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        context, listed = contextvars.copy_context(), list(ops)
        return await asyncio.wrap_future(self._threads.submit(context.run, self.batch, listed))

    # Writing

    def _put(self, ops: list[PutOp]) -> None:
        if not (ops := [cleaned for op in ops for cleaned in _without_the_forgotten(op)]):
            return
        names = [self._keys.name(op.key, op.namespace) for op in ops]
        with self._keys.writing(names):
            self._ask(ops)
            self._require_same_store(names[:1])

    def _delete(self, ops: list[PutOp]) -> None:
        for namespace, run in groupby(ops, lambda op: tuple(op.namespace)):
            keys = [op.key for op in run]
            warn_if_incomplete(self.guard.forget_many(keys, namespace=namespace, max_wait_ms=self._max_wait_ms))

    def _compare(self, namespace: NamespaceLike, keys: list[str] | None) -> None:
        """Require that the back end has these keys if the store does, or with None the items of the namespace."""
        if not self._has_own_backend or _blocks_its_loop(self._store):
            return
        if keys is None:
            below = names_below(self._store, forgettable(namespace))
            names = translated("search the wrapped store", list, islice(below, _FIRST_PAGE))
        else:
            names = [self._keys.name(key, namespace) for key in keys]
        with self._keys.reading(names) as free:
            self._require_same_store(free)

    def _require_same_store(self, names: Sequence[Name]) -> None:
        """Require that the back end has whatever the store has, if only as an expired row.

        The caller holds the keys' locks.
        """
        for name in names if self._has_own_backend else ():
            if not (self._keys.is_live(name) or self._keys.has_remains(name)) and self._fetch(name):
                raise BackendError("The store has an item that the back end lacks. 'backend' must name the same store.")

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, GetOp):
            return self._get(op)
        return self._search(op) if isinstance(op, SearchOp) else self._list(op)

    def _get(self, op: GetOp) -> Item | None:
        name = self._keys.name(op.key, op.namespace)
        with self._keys.reading([name]) as free:
            item = self._fetch(name) if free else None
            if item is None or not self._is_live(name):
                return None
            return self._fetch(name, renew=True) if op.refresh_ttl and self._may_renew else item

    def _search(self, op: SearchOp) -> list[Item]:
        def fetch(size: int) -> Any:
            return self._ask([op._replace(offset=0, limit=size, refresh_ttl=False)])[0]

        def visible(items: Sequence[Item]) -> list[Item]:
            shown = set(self._visible([_name(item) for item in items]))
            return [item for item in items if _name(item) in shown]

        page = operations.first(op.offset + op.limit, fetch, visible)[op.offset :]
        if op.refresh_ttl and self._may_renew:
            self._visible([_name(item) for item in page], renew=True)
        return page

    def _list(self, op: ListNamespacesOp) -> Result:
        def fetch(offset: int, limit: int) -> list[Namespace]:
            return list(map(tuple, self._ask([ListNamespacesOp(op.match_conditions, None, limit, offset)])[0]))

        return operations.listing(op, every(fetch), self._in_use)

    def _in_use(self, namespace: Namespace) -> bool:
        """Whether a namespace has a visible item.

        A store may list a namespace, which is often a person's name, after its last item has gone.
        """
        own = (name for name in names_below(self._store, namespace) if name[0] == namespace)
        return translated("search the wrapped store", any, (self._visible([name]) for name in own))

    def _visible(self, names: list[Name], *, renew: bool = False) -> list[Name]:
        with self._keys.reading(names) as free:
            live = [name for name in free if self._is_live(name)]
            if renew and live:
                self._ask([GetOp(*name, refresh_ttl=True) for name in live])
            return live

    def _is_live(self, name: Name) -> bool:
        """Whether an item that the store returned is live. Only a back end of its own can tell that it has expired."""
        if not self._has_own_backend or self._keys.is_live(name):
            return True
        self._require_same_store([name])
        return False

    def _fetch(self, name: Name, *, renew: bool = False) -> Item | None:
        item: Item | None = self._ask([GetOp(*name, refresh_ttl=renew)])[0]
        return item

    def _ask(self, ops: Sequence[Op]) -> list[Any]:
        return translated("use the wrapped store", self._store.batch, ops)


class _ComparingGuard(Guard):
    """A guard whose back end may have been given wrongly, so each forget compares it with the wrapped store.

    Before, since the wrong store would answer `absent` or lose a bystander. After, since it may be a copy.
    """

    compare: Callable[[NamespaceLike, list[str] | None], None]

    def forget_many(self, keys: Iterable[str], *, namespace: NamespaceLike = (), **options: Any) -> Any:
        if isinstance(keys, str) or not isinstance(keys, Iterable):
            return super().forget_many(keys, namespace=namespace, **options)  # It says what is wrong.
        self.compare(namespace, listed := list(keys))
        answer = super().forget_many(listed, namespace=namespace, **options)
        self.compare(namespace, listed)
        return answer

    def forget_namespace(self, namespace: NamespaceLike, **options: Any) -> Any:
        self.compare(namespace, None)
        answer = super().forget_namespace(namespace, **options)
        self.compare(namespace, None)
        return answer


def _blocks_its_loop(store: BaseStore) -> bool:
    """Whether this thread runs the loop of an async store, which then cannot answer."""
    try:
        return asyncio.get_running_loop() is getattr(store, "_loop", None)
    except RuntimeError:
        return False


def _name(item: Item) -> Name:
    return tuple(item.namespace), item.key


# Finding the guard's back end for a LangGraph store, and making one of a store that has no other.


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
        """List none, so a forget has no lag to wait for."""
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
    """Yield all results of `fetch(offset, limit)`.

    Ties make offsets unreliable, so they are only for a store that caps.
    """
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
    from unghost.backends.sqlite_file import SqliteFile

    store.setup()
    with store.lock:
        file = next(row[2] for row in store.conn.execute("PRAGMA database_list").fetchall() if row[1] == "main")
    return LangGraphSqlite(SqliteFile(Path(file).resolve())) if file else InThisProcess(store)


def _without_the_forgotten(op: PutOp) -> list[PutOp]:
    """Keep out of a foreign store what was forgotten in the home of this run's thread."""
    if saver.calling_node() is None:
        return [op]
    encoded = msgspec.json.encode(operations.as_stored(op.value), enc_hook=str)
    item = extension.draft(op.key, msgspec.json.decode(encoded), op.namespace)
    left = callers.cleaned(None, [item], list)
    return [op if each == item else op._replace(value=msgspec.json.decode(each.value)) for each in left]
