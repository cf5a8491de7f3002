"""The words that every PostgreSQL cluster has in its files, such as the names of languages and countries.

They are taken from `template0`, to which nobody can connect, so none of them is a user's data.
"""

import re
from contextlib import suppress
from pathlib import Path

from unghost.backends.postgres.node import Node

_TEXT = re.compile(rb"[ -~]{4,}")


def own_words(node: Node, data: Path) -> list[str]:
    """Return the texts in the template of the server whose data folder this is."""
    template = node.one("SELECT oid FROM pg_database WHERE datname = 'template0' AND NOT datallowconn")
    found: set[bytes] = set()
    with suppress(OSError):  # What cannot be read excuses nothing.
        for path in (data / "base" / str(template)).iterdir():
            found.update(_TEXT.findall(path.read_bytes()))
    return [text.decode() for text in found]
