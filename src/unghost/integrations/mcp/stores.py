"""What the tools work on: unghost's own store, or a foreign one under the guard.

Each call reaches exactly the tenant's namespace. A key alone could not name a record below it, so a list or a search
that showed one would show something that the model cannot forget.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio.to_thread
import msgspec

from unghost import Guard, Memory, Receipt, Record
from unghost.errors import BackendError, InvalidInput, receipt_of
from unghost.extension import Extension, GuardExtension, Person, Run, draft, keyword_scores
from unghost.integrations.mcp.tenants import Tenant, new_reference, own_receipt
from unghost.rules import filters, names

_T = TypeVar("_T")
Filter = dict[str, Any] | None
_ADVICE = (
    'Start the server with --subject ID, or give each token "subjects". For nobody: --no-subjects, or "subjects": [].'
)


class Stored(NamedTuple):
    key: str
    value: Any
    expires_at: float | None = None
    score: float | None = None
    passage: str | None = None


class Store(Protocol):
    foreign: bool

    def start(self, tenants: list[Tenant]) -> None:
        """Warn, before the first request, if nobody has said whose records some will be."""

    async def writing(self, work: Callable[[], _T]) -> _T:
        """Run a call of `write` on a worker thread."""

    def write(self, tenant: Tenant, key: str, value: Any, ttl: str | None) -> None: ...

    def read(self, tenant: Tenant, key: str) -> Stored | None: ...

    def search(self, tenant: Tenant, query: str, fields: Filter, limit: int) -> list[Stored]:
        """The best first."""

    def after(self, tenant: Tenant, key: str) -> Iterable[Stored]:
        """Those with a later key, in order."""

    def forget(self, tenant: Tenant, key: str) -> Receipt: ...

    def status(self, tenant: Tenant, receipt_id: str) -> Receipt | None: ...


class OwnStore:
    foreign = False

    def __init__(self, memory: Memory, max_records: int) -> None:
        """`max_records` is how many one forget of a text or a fact may change."""
        self._memory, self._home, self.max_records = memory, Extension(memory), max_records
        self._unattributed = Extension(memory)
        self._runs: dict[Tenant, Run] = {}  # A server cannot tell where a client's conversation begins or ends.

    def start(self, tenants: list[Tenant]) -> None:
        if any(tenant.untold for tenant in tenants):
            self._unattributed.without_subjects(_ADVICE)

    async def writing(self, work: Callable[[], _T]) -> _T:
        return await self._home.write_in_thread(work)

    def write(self, tenant: Tenant, key: str, value: Any, ttl: str | None) -> None:
        home = self._unattributed if tenant.untold else self._home
        with home.writing():
            run = self._run(tenant)
            item = home.embed([draft(key, value, tenant.namespace, subjects=tenant.subjects, ttl=ttl)])
            home.atomically(lambda: home.put(home.cleaned(run, item)))

    def _run(self, tenant: Tenant) -> Run:
        """Return a tenant's run, which begins with its first call."""
        return self._runs.get(tenant) or self._runs.setdefault(tenant, self._home.begin_run(open_ended=True))

    def read(self, tenant: Tenant, key: str) -> Stored | None:
        self._run(tenant)
        record = self._memory.get(key, namespace=tenant.namespace)
        return _stored(record) if record else None

    def search(self, tenant: Tenant, query: str, fields: Filter, limit: int) -> list[Stored]:
        self._run(tenant)
        found = self._memory.search(query, namespace=tenant.namespace, filter=fields, limit=limit)
        if len(_own(tenant, found)) < len(found) == limit:  # Records below the namespace took places.
            found = self._memory.search(query, namespace=tenant.namespace, filter=fields, limit=None)
        return _own(tenant, found)[:limit]

    def after(self, tenant: Tenant, key: str) -> list[Stored]:
        self._run(tenant)
        own = _own(tenant, self._memory.search(namespace=tenant.namespace, limit=None))
        return sorted((each for each in own if each.key > key), key=lambda each: each.key)

    def forget(self, tenant: Tenant, key: str) -> Receipt:
        return self._memory.forget(key, namespace=tenant.namespace, reference=new_reference(self._home, tenant))

    def person(self, tenant: Tenant) -> Person:
        return Person(
            self._home,
            namespace=tenant.namespace,
            run=self._run(tenant),
            max_records=self.max_records,
            reference=new_reference(self._home, tenant),
        )

    def status(self, tenant: Tenant, receipt_id: str) -> Receipt | None:
        return own_receipt(self._home, tenant, receipt_id)


class GuardedStore:
    foreign = True

    def __init__(self, guard: Guard, *, purge: bool, max_wait_ms: float) -> None:
        self._guard, self._purge, self._max_wait_ms = guard, purge, max_wait_ms
        self._keys = GuardExtension(guard)

    def check(self, tenant: Tenant) -> None:
        """At start-up, so that whoever can fix it is told, and not the model."""
        if tenant.subjects:
            raise InvalidInput("A guarded store cannot keep subjects. Leave them out, and forget by namespace.")
        self._keys.name("key", tenant.namespace)

    def start(self, tenants: list[Tenant]) -> None:
        """Warn of nothing, since a guarded store has no subjects to be told."""

    async def writing(self, work: Callable[[], _T]) -> _T:
        return await anyio.to_thread.run_sync(work)

    def write(self, tenant: Tenant, key: str, value: Any, ttl: str | None) -> None:
        if ttl is not None:
            raise InvalidInput("This store takes no ttl, so nothing was written. Leave it out to keep the value.")
        self._guard.write(self._confined(tenant, key), value, namespace=tenant.namespace)

    def read(self, tenant: Tenant, key: str) -> Stored | None:
        value = self._guard.read(self._confined(tenant, key), namespace=tenant.namespace)
        return None if value is None else Stored(key, _as_json(value))

    def search(self, tenant: Tenant, query: str, fields: Filter, limit: int) -> list[Stored]:
        is_wanted = filters.compile_filter(fields or {})
        records = [each for each in self.after(tenant, "") if is_wanted(each.value)]
        scores = keyword_scores(query, [(each.key, each.value) for each in records])
        ranked = sorted(zip(scores, records, strict=True), key=lambda pair: -pair[0])
        return [record._replace(score=score) for score, record in ranked[:limit] if score > 0]

    def after(self, tenant: Tenant, key: str) -> Iterator[Stored]:
        listed = self._keys.names(tenant.namespace)
        later = {name for labels, name in listed if labels == tenant.namespace and name > key and _can_be_named(name)}
        # A store also lists what has expired or is half deleted, and what is in quarantine.
        return (found for name in sorted(later) if (found := self.read(tenant, name)))

    def forget(self, tenant: Tenant, key: str) -> Receipt:
        forget = partial(
            self._guard.forget,
            self._confined(tenant, key),
            namespace=tenant.namespace,
            reference=new_reference(self._keys.home, tenant),
            purge=self._purge,
            max_wait_ms=self._max_wait_ms,
        )
        return receipt_of(forget)

    def status(self, tenant: Tenant, receipt_id: str) -> Receipt | None:
        receipt = own_receipt(self._keys.home, tenant, receipt_id)
        if receipt is None or receipt.complete:
            return receipt
        sweep = self._guard.purge if self._purge else self._guard.sweep
        with suppress(BackendError):  # The case stays open, and its receipt says what is missing.
            sweep(max_wait_ms=self._max_wait_ms)
        return own_receipt(self._keys.home, tenant, receipt_id)

    def _confined(self, tenant: Tenant, key: str) -> str:
        """In Redis, `alice:tz` in `users` is `tz` in `users/alice`, which may be another tenant's."""
        if self._keys.name(key, tenant.namespace)[0] != tenant.namespace:
            raise InvalidInput("This store would take that key for one in another namespace. Use no ':' or '/' in it.")
        return key


def _stored(record: Record) -> Stored:
    return Stored(record.key, record.value, record.expires_at, record.score, record.passage)


def _own(tenant: Tenant, records: list[Record]) -> list[Stored]:
    return [_stored(record) for record in records if record.namespace == tenant.namespace]


def _can_be_named(key: str) -> bool:
    """A foreign key can be too long for a forget, or hold bytes that are no text."""
    try:
        names.name(key, "The key")
    except InvalidInput:
        return False
    return True


def _as_json(value: Any) -> Any:
    """A foreign value can hold bytes, sets, dates and arrays."""
    encoded = msgspec.json.encode(value, enc_hook=lambda part: part.tolist() if hasattr(part, "tolist") else str(part))
    return msgspec.json.decode(encoded)
