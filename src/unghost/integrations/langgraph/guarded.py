"""A LangGraph store that you already run, under the guard.

Reads and puts go to the store, which knows its embedder and its TTLs, under the guard's key locks.
Deletes go to the guard's back end, which also reaches the vectors and the expired rows.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby
from typing import Any, Self

from langgraph.store.base import BaseStore, GetOp, Item, ListNamespacesOp, Op, PutOp, Result, SearchOp

from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.guard.calls import translated
from unghost.guard.guard import Guard
from unghost.guard.protocol import Name, Namespace
from unghost.guard.verification import wait_in_seconds
from unghost.integrations.arguments import note_incomplete
from unghost.integrations.langgraph import late, operations, wrapped
from unghost.ledger.receipts import Case
from unghost.store.locations import Location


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
                backend = wrapped.backend_for(store)
            guard = Guard(backend, home=home, backups=backups, keys=keys, on_case=on_case, clock=clock)
            self.guard = stack.enter_context(guard)
            self._closing = stack.pop_all()
        # A thread of ours may wait for an async store, which may need the loop's default threads to answer.
        self._threads = ThreadPoolExecutor(thread_name_prefix="unghost")
        self._has_own_backend = not isinstance(backend, wrapped.ThroughStore)
        self._may_renew = store.supports_ttl and (self._has_own_backend or not wrapped.keeps_expired(store))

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
        names = [self.guard._name(op.key, op.namespace) for op in ops]
        late.refuse()
        with self.guard._writing(names):
            self._ask(ops)
            self._require_same_store(names[:1])

    def _delete(self, ops: list[PutOp]) -> None:
        for namespace, run in groupby(ops, lambda op: tuple(op.namespace)):
            keys = [op.key for op in run]
            names = [self.guard._name(key, namespace) for key in keys]
            self._compare(names)  # Before, since the wrong store would answer `absent`, or lose a bystander.
            receipt = self.guard.forget_many(keys, namespace=namespace, max_wait_ms=self._max_wait_ms)
            self._compare(names)  # After, since the back end may be a copy of the store.
            note_incomplete(receipt)

    def _compare(self, names: list[Name]) -> None:
        with self.guard._reading(names) as free:
            self._require_same_store(free)

    def _require_same_store(self, names: Sequence[Name]) -> None:
        """Under the keys' locks: the back end must have whatever the store has, if only as an expired row."""
        site = self.guard._site
        for name in names if self._has_own_backend else ():
            if site.read(name) is None and not site.remains(name) and self._fetch(name):
                raise BackendError("The store has an item that the back end lacks. 'backend' must name the same store.")

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, GetOp):
            return self._get(op)
        return self._search(op) if isinstance(op, SearchOp) else self._list(op)

    def _get(self, op: GetOp) -> Item | None:
        name = self.guard._name(op.key, op.namespace)
        with self.guard._reading([name]) as free:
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

        return operations.listing(op, wrapped.every(fetch), self._in_use)

    def _in_use(self, namespace: Namespace) -> bool:
        """A store may list a namespace, which is often a person's name, after its last item has gone."""
        own = (name for name in wrapped.names_below(self._store, namespace) if name[0] == namespace)
        return translated("search the wrapped store", any, (self._visible([name]) for name in own))

    def _visible(self, names: list[Name], *, renew: bool = False) -> list[Name]:
        with self.guard._reading(names) as free:
            live = [name for name in free if self._is_live(name)]
            if renew and live:
                self._ask([GetOp(*name, refresh_ttl=True) for name in live])
            return live

    def _is_live(self, name: Name) -> bool:
        """Of an item that the store returned. Only a back end of its own can tell that it has expired."""
        if not self._has_own_backend or self.guard._site.read(name) is not None:
            return True
        self._require_same_store([name])
        return False

    def _fetch(self, name: Name, *, renew: bool = False) -> Item | None:
        item: Item | None = self._ask([GetOp(*name, refresh_ttl=renew)])[0]
        return item

    def _ask(self, ops: Sequence[Op]) -> list[Any]:
        return translated("use the wrapped store", self._store.batch, ops)


def _name(item: Item) -> Name:
    return tuple(item.namespace), item.key
