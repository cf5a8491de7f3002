"""LangGraph's long-term store on a memory. An item is an ordinary record of the same name and value."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    get_text_at_path,
)
from msgspec.structs import replace

from unghost.errors import InvalidInput
from unghost.integrations.arguments import blocking, note_incomplete
from unghost.integrations.langgraph import operations, saver
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.rules.names import Namespace
from unghost.store import drafts, read
from unghost.store.drafts import Draft
from unghost.store.records import Record
from unghost.store.search import queries

if TYPE_CHECKING:
    from unghost import AsyncMemory, Memory


_GRACE = 60.0  # Seconds.

_LONGEST_MINUTES = 1000 * 365 * 24 * 60


class UnghostStore(BaseStore):
    """A LangGraph store whose delete is a forget.

    `subjects(namespace, key, value)` names the people whom an item is about, for `forget_subject`.
    With an embedder in the memory a query is matched by meaning, and otherwise by its words.
    """

    supports_ttl = True

    def __init__(
        self,
        memory: Memory | AsyncMemory,
        *,
        subjects: Callable[[Namespace, str, dict[str, Any]], Iterable[str]] | None = None,
    ) -> None:
        if subjects is not None and not callable(subjects):
            raise InvalidInput("'subjects' must be a function from a namespace, a key and a value to a list.")
        self._memory, self._subjects = blocking(memory), subjects

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return operations.in_order(operations.checked(ops), put=self._put, delete=self._delete, read=self._read)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    # Writing

    def _put(self, ops: list[PutOp]) -> None:
        written = self._indexed(ops, [self._draft(op) for op in ops])
        with saver.refusing_late_writes(self._memory), self._memory._held():
            durable = self._losing_expiry(written)
            # A write keeps the old expiry, which must not strike before it is lifted.
            self._memory._put([replace(d, ttl=_GRACE) if _name(d) in durable and not d.ttl else d for d in written])
            for namespace, key in durable:
                self._memory.renew(key, _default_ttl(self._memory, namespace), namespace=namespace)

    def _draft(self, op: PutOp) -> Draft:
        namespace, value = tuple(op.namespace), dict(op.value or {})
        subjects = self._subjects(namespace, op.key, value) if self._subjects else ()
        draft = drafts.draft(op.key, value, namespace, subjects, _duration(op.ttl))
        return replace(draft, lifetime=draft.ttl)

    def _indexed(self, ops: list[PutOp], plain: list[Draft]) -> list[Draft]:
        texts = {at: text for at, op in enumerate(ops) if (text := _chosen_text(op))}
        whole = [at for at, op in enumerate(ops) if op.index is None]
        embedded = dict(zip(whole, self._memory._embedded([plain[at] for at in whole]), strict=True))
        chosen = self._memory._embedded([plain[at] for at in texts], list(texts.values()))
        # Left without a vector, a record would later be embedded whole, with the fields that were kept out.
        embedded |= {at: draft for at, draft in zip(texts, chosen, strict=True) if draft.vector}
        return [embedded.get(at) or drafts.unembedded(draft) for at, draft in enumerate(plain)]

    def _losing_expiry(self, written: list[Draft]) -> set[tuple[Namespace, str]]:
        """In LangGraph a put without a TTL makes the item durable."""
        last = {_name(draft): draft for draft in written}
        earlier = {_name(draft) for draft in written if draft.ttl}
        return {name for name, draft in last.items() if not draft.ttl and (name in earlier or self._expires(*name))}

    def _expires(self, namespace: Namespace, key: str) -> bool:
        record = _peek(self._memory, namespace, key)
        return record is not None and record.expires_at is not None

    def _delete(self, ops: list[PutOp]) -> None:
        for op in ops:
            if _may_hold_items(op.namespace):
                note_incomplete(self._memory.forget(op.key, namespace=op.namespace))

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, ListNamespacesOp):
            return self._list(op)
        records = self._get(op) if isinstance(op, GetOp) else self._search(op)
        if op.refresh_ttl:
            _refresh(self._memory, records)
        if isinstance(op, GetOp):
            return Item(**_fields(records[0])) if records else None
        return [SearchItem(**_fields(record), score=record.score) for record in records]

    def _get(self, op: GetOp) -> list[Record]:
        record = self._memory.get(op.key, namespace=op.namespace)
        return _items([record] if record else [])

    def _search(self, op: SearchOp) -> list[Record]:
        # Checked here, before an embedder is shown it.
        query = queries.query(op.query, None, op.namespace_prefix, None, None, None).text or None
        if operations.RESERVED in op.namespace_prefix[:1]:
            return []
        # The vector alone, since LangGraph's callers take a score for a cosine, and `index` for all that is matched.
        vectors = self._memory._embed([query]) if query else None
        by: dict[str, Any] = {"vector": vectors[0]} if vectors else {"query": query}
        search = partial(self._memory.search, namespace=op.namespace_prefix, filter=op.filter or None, **by)
        return operations.first(op.offset + op.limit, lambda size: search(limit=size), _items)[op.offset :]

    def _list(self, op: ListNamespacesOp) -> Result:
        conditions = [(each.match_type, names.namespace(each.path)) for each in op.match_conditions or ()]
        fixed = [tuple(takewhile(lambda label: label != "*", path)) for kind, path in conditions if kind == "prefix"]
        records = self._memory.search(namespace=max(fixed, key=len, default=()), limit=None)
        namespaces = {record.namespace for record in _items(records)}
        matching = [each for each in namespaces if all(_matches(each, *condition) for condition in conditions)]
        return operations.listing(op, matching, lambda namespace: True)


def _name(draft: Draft) -> tuple[Namespace, str]:
    return draft.namespace, draft.key


def _chosen_text(op: PutOp) -> str:
    """A record has one vector, so the texts at all the paths are embedded together."""
    return "\n".join(text for path in op.index or () for text in get_text_at_path(op.value, path))


def _may_hold_items(namespace: Sequence[str]) -> bool:
    return bool(namespace) and namespace[0] != operations.RESERVED


def _items(records: Sequence[Record]) -> list[Record]:
    """A memory also has checkpoints, and records that LangGraph could not have written."""
    return [record for record in records if _may_hold_items(record.namespace) and isinstance(record.value, dict)]


def _matches(namespace: Namespace, kind: str, path: Namespace) -> bool:
    part = namespace[: len(path)] if kind == "prefix" else namespace[max(len(namespace) - len(path), 0) :]
    return len(part) == len(path) and all(wanted in ("*", label) for wanted, label in zip(path, part, strict=True))


def _fields(record: Record) -> dict[str, Any]:
    return {
        "namespace": record.namespace,
        "key": record.key,
        "value": record.value,
        "created_at": datetime.fromtimestamp(record.created_at, UTC),
        "updated_at": datetime.fromtimestamp(record.updated_at, UTC),
    }


# LangGraph's TTL counts from an item's last use, so its length is sealed with the record.
#
# An expiry without one is a retention limit that no read extends.


def _duration(minutes: object) -> timedelta | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _LONGEST_MINUTES:
        raise InvalidInput("The ttl must be a number of minutes, more than zero and at most 1,000 years.")
    return timedelta(microseconds=math.ceil(minutes * 60e6))


def _refresh(memory: Memory, records: Iterable[Record]) -> None:
    """Restart the TTL of each record that is still the one that was read. An expiry never moves closer."""
    for record in records:
        if record.expires_at is not None and _renewal(memory, record):
            with memory._held():
                if seconds := _renewal(memory, record):
                    memory.renew(record.key, timedelta(seconds=seconds), namespace=record.namespace)


def _renewal(memory: Memory, record: Record) -> float | None:
    found = memory._home.read(lambda storage: read.find(storage, record.key, record.namespace))
    if found is None or Ref(found.row.id.hex(), found.row.version) != record.ref:
        return None
    seconds, expiry = found.payload.lifetime, found.row.expires_at
    return seconds if seconds and expiry is not None and expiry < memory._home.clock() + seconds else None


def _default_ttl(memory: Memory, namespace: Namespace) -> timedelta | None:
    """The policy's, which a put without a TTL must not lift."""
    ttl = memory._home.read(lambda storage: storage.policy.settings(namespace).ttl)
    return None if ttl is None else timedelta(seconds=ttl)


def _peek(memory: Memory, namespace: Namespace, key: str) -> Record | None:
    """Unlike `get`, it is no read that the policy counts."""
    opened = memory._home.read(lambda storage: read.find(storage, key, namespace))
    return read.to_record(opened.row, opened.payload) if opened else None
