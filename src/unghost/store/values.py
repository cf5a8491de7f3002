"""Values and vectors: checked against the limits, then turned into bytes."""

import math
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from unghost.errors import InvalidInput
from unghost.store.names import require_unicode

MAX_VALUE_BYTES = 16 << 20
MAX_DEPTH = 100
MAX_DIMENSIONS = 65_536

_LARGEST_INTEGER = 10**1000
_TOO_LARGE = f"The value is larger than {MAX_VALUE_BYTES >> 20} MiB as JSON."


def _plain(value: Any) -> object:
    """A subclass such as NumPy's float64, as the type it stands for. `_check` lets nothing else through."""
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) else float(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def encode_value(value: object) -> bytes:
    if value is None:
        raise InvalidInput("The value must not be null, which is what a miss reads as.")
    _check(value, 0, MAX_VALUE_BYTES)
    encoded = _encode(value)
    if len(encoded) > MAX_VALUE_BYTES:
        raise InvalidInput(_TOO_LARGE)
    return encoded


def _check(value: object, depth: int, room: int) -> int:
    """Refuse what would not read back the same. Returns the room left, to stop early on a huge value."""
    if isinstance(value, str):
        require_unicode(value, "The value")
        room -= len(value) + 2
    elif isinstance(value, (dict, list, tuple)):
        room = _check_container(value, depth + 1, room - 1)
    else:
        _check_scalar(value)
        room -= 1
    if room < 0:
        raise InvalidInput(_TOO_LARGE)
    return room


def _check_container(value: Collection[object], depth: int, room: int) -> int:
    if depth > MAX_DEPTH:
        raise InvalidInput(f"The value is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    if 2 * len(value) > room:
        raise InvalidInput(_TOO_LARGE)
    room -= len(value)
    if isinstance(value, dict):
        for field in value:
            if not isinstance(field, str):
                raise InvalidInput("The value has a field whose name is not text.")
            require_unicode(field, "The value")
            room -= len(field) + 3
        value = value.values()
    for item in value:
        room = _check(item, depth, room)
    return room


def _check_scalar(value: object) -> None:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidInput("The value holds NaN or an infinity, which JSON cannot.")
    elif isinstance(value, int):
        if abs(value) >= _LARGEST_INTEGER:
            raise InvalidInput("The value holds an integer of more than 1,000 digits.")
    elif value is not None:
        raise InvalidInput(f"The value holds a {type(value).__name__}, which is not a JSON type.")


def encode_vector(vector: object) -> bytes:
    """As little-endian float32."""
    if hasattr(vector, "tolist"):  # A NumPy array is slow to walk, and may have no dimension at all.
        vector = vector.tolist()
    if isinstance(vector, Collection) and not isinstance(vector, str | bytes | Mapping):
        if not 0 < len(vector) <= MAX_DIMENSIONS:
            raise InvalidInput(f"A vector has 1 to {MAX_DIMENSIONS:,} dimensions.")
        with suppress(struct.error, OverflowError, TypeError):
            if all(map(math.isfinite, vector)) and bool not in map(type, vector):
                return struct.pack(f"<{len(vector)}f", *vector)
    raise InvalidInput("A vector must be a list of finite numbers.")
