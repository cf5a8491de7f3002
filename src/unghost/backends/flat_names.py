"""Namespaces in a store that has one flat id for each record: `users/alice/tz` is `tz` in `("users", "alice")`.

A key in the root is the id itself, so every id that an application chose can be named.
"""

import re

from unghost.guard.protocol import Name, Namespace
from unghost.scan.model import Token

# A percent sign is escaped only where it could be taken for an escape, so `50%` is stored as it is written.
_ESCAPED = re.compile("/|%(?=2F|25)")
_ESCAPE = re.compile("%2F|%25")


def join(key: str, namespace: Namespace) -> str:
    return prefix(namespace) + _escape(key) if namespace else key


def prefix(namespace: Namespace) -> str:
    """Return the text that starts the id of every record at or below the namespace, and of no other."""
    return "".join(f"{_escape(label)}/" for label in namespace)


def split(flat: str) -> Name:
    """Return the one name of an id. An id that `join` would not have made in a namespace is a key in the root."""
    *labels, key = (_ESCAPE.sub(lambda match: "/" if match[0] == "%2F" else "%", part) for part in flat.split("/"))
    return (tuple(labels), key) if key and all(labels) and join(key, tuple(labels)) == flat else ((), flat)


def tokens(key: str, namespace: Namespace, subject: str) -> list[Token] | None:
    """Spell a record's or a namespace's name for a scan. A subject is stored as it is."""
    return None if subject else [Token((join(key, namespace),)) if key else Token((prefix(namespace),), below=True)]


def _escape(part: str) -> str:
    return _ESCAPED.sub(lambda match: "%2F" if match[0] == "/" else "%25", part)
