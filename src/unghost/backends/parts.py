"""Names in a store whose record is all the rows or lines of one person.

The record is `((), ID)`. One of its rows is `((ID,), DIGEST)`, so that rows which a restore brought back can be
forgotten without those that the person has written since.
"""

import re
from hashlib import sha256

from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace

NOBODY: Name = ((), "(no owner)")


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
