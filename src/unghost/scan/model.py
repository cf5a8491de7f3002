"""What goes into a scan, what comes out, and what a format's decoder provides."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

# The forms of a name's hit.
FORM = "name"
# Nothing shows that it ends there, so compression or the end of a page may have cut it from a longer name.
UNFRAMED = "name, perhaps cut"

NameReader = Callable[[bytes, int], Iterable[tuple[bytes, ...]]]


@dataclass(frozen=True)
class Token:
    """A name, to be found whole and however its parts are joined. With `below`, a separator and more may follow."""

    parts: tuple[str, ...]
    below: bool = False


@dataclass(frozen=True)
class RecordName:
    """A name in the place where one format keeps a record's own, so that no mention of it can match.

    Wherever `start` occurs, `read` gets the bytes and the offset, and gives the names of the record that begins there.
    Without `read`, `start` alone is the match.
    """

    start: bytes
    name: tuple[bytes, ...] = ()
    read: NameReader | None = None


Needle = str | tuple[float, ...] | Token | RecordName  # A text, a vector, or a name.
Source = Path | bytes  # A file, a folder, or the image of a file in memory.


class Hit(NamedTuple):
    needle: int  # Its index. A result never holds the value.
    path: str
    form: str  # Such as "UTF-16" or "SQLite overflow pages". It names no file, so a receipt can hold it.
    where: str  # Such as "byte 4,096".


class Skip(NamedTuple):
    path: str
    reason: str  # It names no file, so a receipt can hold it.


@dataclass(frozen=True)
class ScanResult:
    hits: tuple[Hit, ...]  # At most one for each needle, file and form.
    skipped: tuple[Skip, ...]
    files: int
    size: int
    opaque: int = 0  # Files of no known format that look like random bytes. They were searched as they are.

    @property
    def clean(self) -> bool:
        return not self.hits and not self.skipped


class Piece(NamedTuple):
    """Decoded bytes, which the scanner searches as it would a plain file. Text is UTF-8."""

    form: str
    where: str
    data: bytes


class Names(Piece):
    """The names of records, marked as a `RecordName` spells them. No text or vector is looked for in them."""


class IndexedText(NamedTuple):
    """A text rebuilt from a full-text index, as `spellings.as_indexed` gives it."""

    form: str
    where: str
    data: bytes
    trigrams: bool  # Otherwise the index is one of words.


class IndexedTerms(NamedTuple):
    """The terms that a full-text index keeps of one deleted text, in no order."""

    form: str
    where: str
    terms: frozenset[str]
    trigrams: bool


class Match(NamedTuple):
    """A needle in some bytes, before it is known which file they are from."""

    needle: int
    form: str
    at: int
    whole: bool


class Unreadable(Exception):
    """A decoder cannot read all of a file. The message says why, and names no file and no value."""


class Format(Protocol):
    """A module in `scan.formats`. A file's raw bytes are searched as well, whatever its format.

    One whose `decode` gives every value sets `DECODES_ALL`. Names are then not looked for in the raw bytes, where
    compression cuts longer names short.
    """

    def recognises(self, path: Path, head: bytes) -> bool:
        """Whether a file is in this format.

        `head` is the file's first 4,096 bytes. For bytes in memory or in a stream, `path` does not exist.
        """

    def decode(self, path: Path) -> Iterator[Piece]:
        """Stream what the raw bytes hide, without changing any file. Pieces before an `Unreadable` count."""
