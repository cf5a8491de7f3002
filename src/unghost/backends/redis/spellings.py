"""How a Redis key, or the start of every key in a namespace, is spelled in a server's files."""

from unghost.backends.redis import values
from unghost.guard.protocol import Namespace
from unghost.scan.model import RecordName, Token


def tokens(database: int, key: str, namespace: Namespace) -> list[Token | RecordName]:
    """Spell a name as a key of this database, and as the plain text that a log or an export would have."""
    from unghost.scan.formats.redis import as_key

    full = values.full_key(key, namespace)
    text = full.decode(errors="surrogateescape")
    return [RecordName(as_key(database, full, whole=bool(key))), Token((text,), below=not key)]
