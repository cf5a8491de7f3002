"""Redis's keys and types as names and Python values."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace, Traces

_LABELS = re.compile(r"(?:[^:]+:(?=.))*", re.DOTALL)
_TEXT_RUN = re.compile(r"[^\x00-\x1f\x7f\ufffd]{8,}")


def full_key(key: str, namespace: Namespace) -> bytes:
    if any(":" in label for label in namespace):
        raise InvalidInput("A Redis namespace label cannot hold a colon, which would name another namespace.")
    return ":".join((*namespace, key)).encode(errors="surrogateescape")


def name_of(stored: bytes) -> Name:
    """Split a stored key into its namespace and its key.

    Neither a label nor a key may be empty, so a colon that would make one so stays in the key.
    """
    text = stored.decode(errors="surrogateescape")
    end = match.end() if (match := _LABELS.match(text)) else 0
    return tuple(text[:end].split(":")[:-1]), text[end:]


def pattern(namespace: Namespace) -> bytes:
    return _literal(full_key("", namespace)) + b"*"


def glob(pieces: Sequence[str]) -> bytes:
    return b"*".join(_literal(full_key(piece, ())) for piece in pieces)


def _literal(key: bytes) -> bytes:
    return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", key)


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _pairs(flat: list[bytes]) -> list[tuple[Any, Any]]:
    return list(zip(map(_text, flat[::2]), map(_text, flat[1::2]), strict=True))


def _entries(reply: list[Any]) -> list[dict[str, Any]]:
    # A list, since an entry can repeat a field.
    return [{"id": _text(id_), "fields": [dict([pair]) for pair in _pairs(flat)]} for id_, flat in reply]


# For each type: the command that reads it, what follows the key, and how the reply becomes a value.
Reading = tuple[str, tuple[Any, ...], Callable[[Any], Any]]
READINGS: dict[bytes, Reading] = {
    b"string": ("GET", (), _text),
    b"hash": ("HGETALL", (), lambda reply: dict(_pairs(reply))),
    b"list": ("LRANGE", (0, -1), lambda reply: list(map(_text, reply))),
    b"set": ("SMEMBERS", (), lambda reply: set(map(_text, reply))),
    b"zset": ("ZRANGE", (0, -1, "WITHSCORES"), lambda reply: [(item, float(score)) for item, score in _pairs(reply)]),
    b"stream": ("XRANGE", ("-", "+"), _entries),
}
OPAQUE: Reading = ("DUMP", (), bytes)  # A module's type. It counts as readable, but no scan can look for it.


def writing(value: Any) -> tuple[str, list[Any]]:
    """Return the command that builds a collection, and its arguments.

    What would not read back as it was written is refused.
    """
    if isinstance(value, dict):
        command, parts = "HSET", [part for pair in value.items() for part in pair]
    else:
        command, parts = "RPUSH" if isinstance(value, list) else "SADD", value
    if not isinstance(value, dict | list | set) or not value or not all(isinstance(p, str | bytes) for p in parts):
        raise InvalidInput("A Redis value is text or bytes, or a dict, list or set of those that is not empty.")
    return command, list(parts)


def exported(kind: bytes, value: Any) -> dict[str, Any]:
    """Return an import line's value, and its vector if a hash has one field of packed floats."""
    if kind == b"set":
        return {"value": sorted(value, key=str)}
    binary = [field for field, part in value.items() if isinstance(part, bytes)] if kind == b"hash" else []
    if len(binary) == 1 and (vector := _as_vector(value[binary[0]])):
        return {"value": {field: part for field, part in value.items() if field != binary[0]}, "vector": vector}
    return {"value": value}


def traces(kind: bytes, value: Any) -> Traces:
    texts, vectors = [], []
    for part in _parts(kind, value):
        if isinstance(part, str):
            texts.append(part)
        elif vector := _as_vector(part):
            vectors.append(vector)
        else:
            texts += _TEXT_RUN.findall(part.decode(errors="replace"))
    return Traces(texts, vectors)


def field_names(kind: bytes, value: Any) -> list[str]:
    pairs = [value] if kind == b"hash" else [p for entry in value for p in entry["fields"]] if kind == b"stream" else []
    return [name for fields in pairs for name in fields if isinstance(name, str)]


def _parts(kind: bytes, value: Any) -> Iterator[str | bytes]:
    """Yield the texts and bytes in a value. Field names are left out, since records share them."""
    if kind == b"string":
        yield value
    elif kind == b"hash":
        yield from value.values()
    elif kind in (b"list", b"set"):
        yield from value
    elif kind == b"zset":
        yield from (member for member, _ in value)
    elif kind == b"stream":
        yield from (part for entry in value for field in entry["fields"] for part in field.values())


def _as_vector(data: bytes) -> list[float] | None:
    """Read bytes as packed floats, which is how embeddings are kept, or return None.

    Other bytes, read that way, soon give an absurd number.
    """
    for width in (4, 8):
        if len(data) >= 8 * width and len(data) % width == 0:
            numbers = np.frombuffer(data, f"<f{width}").tolist()
            if any(numbers) and all(number == 0 or 1e-12 < abs(number) < 1e6 for number in numbers):
                return list(numbers)
    return None
