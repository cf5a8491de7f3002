"""How the name of a LangGraph item is spelled in the files of SQLite and PostgreSQL, their dumps and their logs.

A row starts with its prefix and its key. What stands just before the prefix tells a row from a mention of it.
"""

import re
from collections.abc import Iterator

from unghost.backends import langgraph_items as items
from unghost.guard.protocol import Namespace
from unghost.scan.model import RecordName, Token

_LONGEST = 500  # Of a prefix and a key together. A scan shows no more of what follows the start of a name.
# The end of a SQLite record's header: the types of the key, the value, three times and the TTL.
_HEADER = re.compile(rb"([\x81-\x87]?)([\x01-\x7f])[\x80-\xff]{0,4}[\0-\x7f]{4}[\0-\x09]\Z")
_VALUE = re.compile(rb'\{["}]')
_TUPLE_HEADER = 24  # PostgreSQL's ends with its own size, and a byte that says which columns are null.
# A pointer to TOAST; an object after a header of one byte or of four; a compressed value.
_JSONB_OBJECT = re.compile(rb"\x01\x12|.{3}\0 |.{2}\0\0.{2}\0 |.{2}\0\0.{3}[\0@]", re.DOTALL)
_COPIED = re.compile(rb"(?<=\n)([^\t\n]+)\t([^\t\n]+)\t\{")
_INSERTED = re.compile(rb"(?<=\(')([^']+)', ?'([^']+)', ?X?'(?:\{|7[bB])")
# In PostgreSQL's log: the parameters of a write, and the row of one that failed. A read has no value after its key.
_BOUND = re.compile(rb"(?<== ')([^']+)', \$\d+ = '([^']+)', \$\d+ = '(?:\{|\\+x(?:01)?7b)")
_REFUSED = re.compile(rb"(?<=contains \()([^,\n]+), ([^\n]+?), \{")


def tokens(key: str, namespace: Namespace, subject: str) -> list[Token | RecordName] | None:
    """Spell an item's or a namespace's name as a row has it, and loosely, as an index or an export may."""
    if not namespace:
        return None
    prefix = items.prefix(namespace).encode(errors="surrogatepass")
    name = (prefix, key.encode(errors="surrogatepass")) if key else (prefix,)
    loose = Token((*namespace, key)) if key else Token(namespace, below=True)
    return [RecordName(prefix, name, _names), loose] if sum(map(len, name)) < _LONGEST else [loose]


def _names(data: bytes, at: int) -> Iterator[tuple[bytes, ...]]:
    """Yield the name of the row that starts here, if one does, and of each namespace that it is in."""
    for prefix, key in (*_in_sqlite(data, at), *_in_postgres(data, at), *_in_text(data, at)):
        yield prefix, key
        labels = prefix.split(items.SEPARATOR.encode())
        yield from ((items.SEPARATOR.encode().join(labels[: depth + 1]),) for depth in range(len(labels)))


def _in_sqlite(data: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    """Read a record by its key's size and the start of its value. A delete overwrites the size of its prefix."""
    header = _HEADER.search(data, max(at - 11, 0), at)
    if header and (value := _VALUE.search(data, at, at + _LONGEST)):
        low = header[2][0]
        for kind in ((int.from_bytes(header[1]) & 0x7F) << 7 | low, low):  # The byte before may be the delete's.
            if kind > 13 and kind % 2 and (split := value.start() - (kind - 13) // 2) > at:
                yield data[at:split], data[split : value.start()]
                return


def _in_postgres(data: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    """Read the first two columns of a tuple whose third is a value, in a page or in the WAL."""
    for start in (at - 1, at - 4):
        if start >= 2 and data[start - 2] == _TUPLE_HEADER:
            begins, middle = _varlena(data, start)
            if begins == at < middle < at + _LONGEST:
                key, end = _varlena(data, _aligned(data, middle, start))
                # The catalog has pairs of texts too, and ids that look like one.
                if key < end and b"\0" not in data[key:end] and _JSONB_OBJECT.match(data, _aligned(data, end, start)):
                    yield data[at:middle], data[key:end]


def _aligned(data: bytes, at: int, first: int) -> int:
    """Return where the column starts that follows here. A long one is aligned with the `first`, by zeros."""
    return at + -(at - first) % 4 if data[at : at + 1] == b"\0" else at


def _varlena(data: bytes, at: int) -> tuple[int, int]:
    """Return where the text starts and ends whose header, of one byte or four, is here."""
    header = int.from_bytes(data[at : at + 4], "little")
    return (at + 1, at + (header >> 1 & 0x7F)) if header & 1 else (at + 4, at + min(header >> 2, _LONGEST))


def _in_text(data: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    for pattern in (_COPIED, _INSERTED, _BOUND, _REFUSED):
        if row := pattern.match(data, at, at + _LONGEST):
            yield row[1], row[2]
