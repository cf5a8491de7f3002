"""Taking a value's witness before it is forgotten, and knowing it again."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from unghost.errors import BackendError
from unghost.guard.case_store import Witness
from unghost.guard.client import BackendClient, Nodes
from unghost.guard.protocol import Name, Traces, texts_in
from unghost.scan.model import Needle

# Shorter texts turn up in files by chance, or in a store's own words. They are a last resort.
_LONG_ENOUGH, _SHORTEST = 8, 4


def values_everywhere(client: BackendClient, nodes: Nodes, name: Name) -> list[Any]:
    """Read the different values that the nodes have. Only the primary has to answer."""
    values = [client.read(name) for _ in range(nodes.reads)]
    for replica in nodes.replicas:
        with suppress(BackendError):
            values.append(client.read(name, replica))
    return list({fingerprint(value): value for value in values if value is not None}.values())


def capture(client: BackendClient, nodes: Nodes, name: Name) -> Witness | None:
    """Take a record's witness, or return None if no node has any trace of it."""
    values, traces = values_everywhere(client, nodes, name), client.traces(name)
    if not (values or traces.texts or traces.vectors):
        return None
    # An adapter that gives traces knows best which parts of its values are the user's.
    return witness_of(values, traces if traces.texts or traces.vectors else Traces(texts_in(values)))


def witness_of(values: Sequence[Any], traces: Traces) -> Witness:
    from unghost.scan.scanner import searchable

    sizes = {text: len(text.encode()) for text in map(_encodable, traces.texts) if searchable(text)}
    least = _LONG_ENOUGH if any(size >= _LONG_ENOUGH for size in sizes.values()) else _SHORTEST
    texts = [text for text, size in sizes.items() if size >= least]
    vectors = dict.fromkeys(tuple(map(float, vector)) for vector in traces.vectors)
    return Witness(tuple(map(fingerprint, values)), tuple(texts), tuple(filter(searchable, vectors)))


def needles(witness: Witness) -> list[Needle]:
    return [*witness.texts, *witness.vectors]


def fingerprint(value: Any) -> str:
    """Encode a value so that only equal values of the same type are equal: `0` is not `false`."""
    return json.dumps(_plain(value))


def is_ghost_of(witness: Witness | None, value: Any) -> bool:
    """Whether this is the forgotten value, alone or merged with others."""
    parts: Iterable[Any] = [value, *value] if isinstance(value, list) else [value]
    return witness is not None and any(fingerprint(part) in witness.values for part in parts)


def mentions(witness: Witness | None, text: str) -> bool:
    """Whether one of the value's fields is exactly this text."""
    return witness is not None and (text in witness.texts or any(json.dumps(text) in v for v in witness.values))


def shares_text(witness: Witness | None, value: Any) -> bool:
    return witness is not None and any(old in new for new in texts_in(value) for old in witness.texts)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {"fields": sorted([fingerprint(name), _plain(item)] for name, item in value.items())}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(fingerprint, value))}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else {"other": repr(value)}


def _encodable(text: str) -> str:
    """Return the longest stretch of a text without a lone surrogate."""
    return max(text.encode(errors="surrogatepass").decode(errors="replace").split("\ufffd"), key=len)
