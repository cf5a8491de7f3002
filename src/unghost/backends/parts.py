"""Names in a store whose record is all the rows or lines of one person.

The record is `((), ID)`. One of its rows is `((ID,), DIGEST)`, so that rows which a restore brought back can be
forgotten without those that the person has written since.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace

NOBODY: Name = ((), "(no owner)")

# What a field is called that has the time of its row's making, without case and underscores. The surest come first.
_TIMES = ("createdat", "created", "createdon", "insertedat", "timestamp", "@timestamp", "ts", "time", "starttime", "at")
_ANY_ZONE = 14 * 3600.0
_EARLIEST, _LATEST = 10**9, 10**10  # In seconds, so that a number's size gives its unit.


def made_at(fields: Mapping[str, Any]) -> tuple[float | None, float]:
    """Return when a row or a line says that it was made, and by how many seconds that may be off."""
    named = {name.replace("_", "").lower(): value for name, value in fields.items()}
    for value in (named[name] for name in _TIMES if name in named):
        if type(value) in (int, float):
            for scale in (scale for scale in (1, 10**3, 10**6, 10**9) if _EARLIEST * scale <= value < _LATEST * scale):
                return value / scale, 1.0
        elif isinstance(value, str) and ":" in value:
            with suppress(ValueError, OverflowError):
                moment = datetime.fromisoformat(value)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 1.0 if moment.tzinfo else _ANY_ZONE
    return None, 1.0


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()


def split(key: str, namespace: Namespace) -> tuple[str, str | None]:
    """Return whose rows a name means, and the digest if it means only one of them."""
    if not namespace:
        return key, None
    if len(namespace) > 1 or not re.fullmatch("[0-9a-f]{64}", key):
        raise no_namespaces()
    return namespace[0], key


def no_namespaces() -> InvalidInput:
    return InvalidInput("This store has no namespaces. Name a subject, or a key.")


def only_erases() -> InvalidInput:
    return InvalidInput("This back end reads and forgets. Write with the store's own client.")
