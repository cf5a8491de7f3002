"""LangGraph's long-term store on a memory. An item is an ordinary record of the same name and value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice, takewhile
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

from unghost import Record, Ref, extension
from unghost.errors import InvalidInput
from unghost.extension import Draft, Extension, in_thread, warn_if_incomplete
from unghost.integrations.langgraph import callers, operations, thread_format
from unghost.rules import names
from unghost.rules.names import Namespace

if TYPE_CHECKING:
    from unghost import AsyncMemory, Memory


_ADVICE = (
    "Give UnghostStore subjects=lambda namespace, key, value: [namespace[1]], if that label is the user, "
    "or subjects=[] if its items are nobody's."
)
_GRACE = timedelta(minutes=1)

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
        subjects: Callable[[Namespace, str, dict[str, Any]], Iterable[str]] | Sequence[str] | None = None,
    ) -> None:
        if not (callable(subjects) or subjects in (None, [], ())):
            raise InvalidInput(
                "'subjects' must be a function from a namespace, a key and a value to a list, or [] for nobody."
            )
        self._home, self._subjects = Extension(memory), subjects if callable(subjects) else None
        if subjects is None:
            self._home.without_subjects(_ADVICE)
        self._memory = self._home.memory
        self._sources: list[Ref] | None = None

    def derived_from(self, sources: Iterable[Ref]) -> UnghostStore:
        """Return the same store, in which each item that is put goes when one of these records does."""
        view = copy(self)
        view._sources = list(sources)  # noqa: SLF001
        return view

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        checked = operations.checked(ops)
        callers.current_run(self._home)  # A run that has read an item may repeat it after its forget.
        with self._home.writing() if any(map(_is_write, checked)) else nullcontext():
            return operations.in_order(checked, put=self._put, delete=self._delete, read=self._read)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        listed = list(ops)
        run = self._home.write_in_thread if any(map(_is_write, listed)) else in_thread
        return await run(partial(self.batch, listed))

    # Writing

    def _put(self, ops: list[PutOp]) -> None:
        callers.cleaned(self._home, self._indexed(ops, [self._draft(op) for op in ops]), self._store)

    def _store(self, written: list[Draft]) -> None:
        durable = self._losing_expiry(written)
        with self._home.locked() if durable else nullcontext():
            # A write keeps the old expiry, which must not strike before it is lifted.
            self._home.put([d.changed(ttl=_GRACE) if _name(d) in durable and not d.ttl else d for d in written])
            for namespace, key in durable:
                self._memory.renew(key, self._home.default_ttl(namespace), namespace=namespace)

    def _draft(self, op: PutOp) -> Draft:
        namespace, value = tuple(op.namespace), dict(op.value or {})
        subjects = self._subjects(namespace, op.key, value) if self._subjects else ()
        how: dict[str, Any] = {"ttl": _duration(op.ttl), "sliding": True, "derived_from": self._sources}
        return extension.draft(op.key, operations.as_stored(value), namespace, subjects=subjects, **how)

    def _indexed(self, ops: list[PutOp], plain: list[Draft]) -> list[Draft]:
        texts = {at: text for at, op in enumerate(ops) if (text := _chosen_text(op))}
        whole = [at for at, op in enumerate(ops) if op.index is None]
        embedded = dict(zip(whole, self._home.embed([plain[at] for at in whole]), strict=True))
        chosen = self._home.embed([plain[at] for at in texts], list(texts.values()))
        # Left without a vector, a record would later be embedded whole, with the fields that were kept out.
        embedded |= {at: draft for at, draft in zip(texts, chosen, strict=True) if draft.vector}
        return [embedded.get(at) or draft.unembedded() for at, draft in enumerate(plain)]

    def _losing_expiry(self, written: list[Draft]) -> set[tuple[Namespace, str]]:
        """Find the items that lose their expiry, since in LangGraph a put without a TTL makes an item durable."""
        last = {_name(draft): draft for draft in written}
        earlier = {_name(draft) for draft in written if draft.ttl}
        return {name for name, draft in last.items() if not draft.ttl and (name in earlier or self._expires(*name))}

    def _expires(self, namespace: Namespace, key: str) -> bool:
        record = self._home.peek(key, namespace)
        return record is not None and record.expires_at is not None

    def _delete(self, ops: list[PutOp]) -> None:
        for op in ops:
            if _may_hold_items(op.namespace):
                warn_if_incomplete(self._memory.forget(op.key, namespace=op.namespace))

    # Reading

    def _read(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        if isinstance(op, ListNamespacesOp):
            return self._list(op)
        records = self._get(op) if isinstance(op, GetOp) else self._search(op)
        for record in records if op.refresh_ttl else ():
            self._home.refresh(record)
        if isinstance(op, GetOp):
            return Item(**_fields(records[0])) if records else None
        return [SearchItem(**_fields(record), score=record.score) for record in records]

    def _get(self, op: GetOp) -> list[Record]:
        record = self._memory.get(op.key, namespace=op.namespace)
        return _items([record] if record else [])

    def _search(self, op: SearchOp) -> list[Record]:
        if operations.RESERVED in op.namespace_prefix[:1]:
            return []
        # The vector alone, since LangGraph's callers take a score for a cosine, and `index` for all that is matched.
        vector = None if op.query is None else self._home.embed_query(op.query)
        by: dict[str, Any] = {"query": (op.query or "").strip() or None} if vector is None else {"vector": vector}
        wanted = operations.as_stored(op.filter) if isinstance(op.filter, dict) else op.filter
        search = partial(self._memory.search, namespace=op.namespace_prefix, filter=wanted or None, **by)
        return operations.first(op.offset + op.limit, lambda size: search(limit=size), _items)[op.offset :]

    def _list(self, op: ListNamespacesOp) -> Result:
        conditions = [(each.match_type, names.namespace(each.path)) for each in op.match_conditions or ()]
        fixed = [tuple(takewhile(lambda label: label != "*", path)) for kind, path in conditions if kind == "prefix"]
        found: list[Namespace] = []

        def is_due(name: Namespace) -> bool:
            is_new = name[: op.max_depth] not in found[-1:]
            return is_new and _may_hold_items(name) and all(_matches(name, *condition) for condition in conditions)

        top = max(fixed, key=len, default=())
        used = self._home.namespaces(top, among=is_due, having=lambda record: bool(_items([record])))
        for name in islice(used, op.offset + op.limit):
            found.append(name[: op.max_depth])
        return found[op.offset :]


def _is_write(op: object) -> bool:
    return isinstance(op, PutOp) and op.value is not None


def _name(draft: Draft) -> tuple[Namespace, str]:
    return draft.namespace, draft.key


def _chosen_text(op: PutOp) -> str:
    """Join the texts at all the indexed paths, since a record has only one vector."""
    return "\n".join(text for path in op.index or () for text in get_text_at_path(operations.as_stored(op.value), path))


def _may_hold_items(namespace: Sequence[str]) -> bool:
    return bool(namespace) and namespace[0] != operations.RESERVED


def _items(records: Sequence[Record]) -> list[Record]:
    """Keep the records that are items.

    A memory also has checkpoints, and records that LangGraph could not have written.
    """
    shaped = (record for record in records if _may_hold_items(record.namespace) and isinstance(record.value, dict))
    return [record for record in shaped if not _is_a_threads(record)]


def _is_a_threads(record: Record) -> bool:
    return record.namespace[-2:-1] == (thread_format.ROOT,) and thread_format.kind(record.key) in thread_format.KINDS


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


def _duration(minutes: object) -> timedelta | None:
    """Check a TTL in minutes. It counts from an item's last use, unlike a retention limit, which no read extends."""
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _LONGEST_MINUTES:
        raise InvalidInput("The ttl must be a number of minutes, more than zero and at most 1,000 years.")
    return timedelta(microseconds=math.ceil(minutes * 60e6))
