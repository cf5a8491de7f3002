"""What both stores do with LangGraph's operations: check them, group them, and page their results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, time
from enum import Enum
from itertools import groupby
from typing import Any, TypeVar
from uuid import UUID

from langgraph.store.base import GetOp, InvalidNamespaceError, ListNamespacesOp, Op, PutOp, Result, SearchOp

from unghost.errors import InvalidInput
from unghost.rules.names import Namespace

_T = TypeVar("_T")

RESERVED = "langgraph"  # LangGraph lets no item have this first label, so the checkpointer's records do.


class _InvalidNamespace(InvalidInput, InvalidNamespaceError):
    """Caught as either. LangGraph's own check would quote the namespace."""


def checked(ops: Iterable[Op]) -> list[Op]:
    """Check each operation, since a batch does not pass through the checks in `BaseStore.put` and its siblings."""
    listed = list(ops)
    for op in listed:
        _check(op)
    return listed


def in_order(
    ops: list[Op],
    *,
    put: Callable[[list[PutOp]], None],
    delete: Callable[[list[PutOp]], None],
    read: Callable[[GetOp | SearchOp | ListNamespacesOp], Result],
) -> list[Result]:
    """Run the operations so that each sees those before it.

    Neighbouring puts share one call, and so do neighbouring deletes.
    """
    results: list[Result] = []
    for change, run in groupby(ops, lambda op: isinstance(op, PutOp) and (delete if op.value is None else put)):
        if change:
            change(changes := [op for op in run if isinstance(op, PutOp)])
            results += [None] * len(changes)
        else:
            results += [read(op) for op in run if not isinstance(op, PutOp)]
    return results


def as_stored(value: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a value as LangGraph's SQL stores give it back, with its dates, UUIDs, enums and dataclasses as JSON."""
    try:
        return {name: _plain(part) for name, part in (value or {}).items()}
    except RecursionError:
        raise InvalidInput("The value is nested too deeply, or contains itself.") from None


def _plain(part: Any) -> Any:
    if isinstance(part, Enum):
        return _plain(part.value)
    if isinstance(part, dict):
        return {name: _plain(each) for name, each in part.items()}
    if isinstance(part, list | tuple):
        return [_plain(each) for each in part]
    if isinstance(part, date | time | UUID):
        return str(part) if isinstance(part, UUID) else part.isoformat()
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        names = getattr(part, "__dict__", None) or [field.name for field in dataclasses.fields(part)]
        return {name: _plain(getattr(part, name)) for name in names if not name.startswith("_")}
    return None if isinstance(part, float) and not math.isfinite(part) else part


def first(count: int, fetch: Callable[[int], Sequence[_T]], keep: Callable[[Sequence[_T]], list[_T]]) -> list[_T]:
    """Return the first results that `keep` lets through.

    It asks again from the top, since ties make offsets unreliable.
    """
    size = count
    while size:
        found = fetch(size)
        kept = keep(found)
        if len(kept) >= count or len(found) < size:
            return kept[:count]
        size *= 4
    return []


def listing(op: ListNamespacesOp, namespaces: Iterable[Namespace], in_use: Callable[[Namespace], bool]) -> Result:
    """Return the page that was asked for, of these matching namespaces."""
    found: list[Namespace] = []
    for shortened, whole in _by_depth(namespaces, op.max_depth):
        if len(found) == op.offset + op.limit:
            break
        if any(map(in_use, whole)):
            found.append(shortened)
    return found[op.offset :]


def _by_depth(namespaces: Iterable[Namespace], depth: int | None) -> Iterator[tuple[Namespace, Iterator[Namespace]]]:
    return groupby(sorted(set(namespaces)), lambda namespace: namespace[:depth])


def _check(op: object) -> None:
    if isinstance(op, GetOp | PutOp):
        _check_labels(op.namespace)
        if isinstance(op, PutOp) and op.value is not None:
            _check_put(op)
    elif isinstance(op, SearchOp):
        _check_labels(op.namespace_prefix)
        _check_counts(limit=op.limit, offset=op.offset)
    elif isinstance(op, ListNamespacesOp):
        _check_counts(limit=op.limit, offset=op.offset, max_depth=0 if op.max_depth is None else op.max_depth)
        for condition in op.match_conditions or ():
            _check_labels(condition.path)
            if condition.match_type not in ("prefix", "suffix"):
                raise InvalidInput("A condition's match type is 'prefix' or 'suffix'.")
    else:
        raise InvalidInput(f"A batch holds LangGraph's operations, not {type(op).__name__}.")


def _check_put(op: PutOp) -> None:
    if not op.namespace or op.namespace[0] == RESERVED:
        raise _InvalidNamespace(f"An item needs a namespace, whose first label is not '{RESERVED}'.")
    if not isinstance(op.value, Mapping):
        raise InvalidInput("An item's value must be a dict.")
    if op.index is not None and op.index is not False and not _are_texts(op.index):
        raise InvalidInput("'index' must be None, False or a list of paths.")


def _check_labels(labels: Any) -> None:
    if not _are_texts(labels) or any(not label or "." in label or "\0" in label for label in labels):
        raise _InvalidNamespace("A namespace is a tuple of labels, each a text that is not empty and has no period.")


def _check_counts(**counts: object) -> None:
    for what, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise InvalidInput(f"'{what}' must be a whole number, zero or more.")


def _are_texts(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
