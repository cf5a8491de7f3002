"""Finding an id in the rows that SQLite has deleted.

A record's values follow each other with nothing between them, and a delete overwrites the start of the header that
says where each ends. The table's own columns tell the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from unghost.scan.model import RecordName
from unghost.scan.tokens import field_size, varint, varints

_REACH = 300  # From the id back to the header.


def in_column(name: str, column: int, columns: int, *, after_row_id: bool) -> RecordName:
    """Spell an id as one column of a table has it. `after_row_id` says that the first column takes no bytes."""
    stored = name.encode(errors="surrogatepass")
    return RecordName(stored, (stored,), _Column(stored, max(column - after_row_id, 0), columns - column - 1))


@dataclass(frozen=True)
class _Column:
    stored: bytes
    before: int  # Columns that take bytes.
    after: int

    def __call__(self, data: bytes, at: int) -> Iterator[tuple[bytes, ...]]:
        """Look back for the id's type, at a place from which the other types lead to exactly here."""
        kind, start, own = varint(2 * len(self.stored) + 13), max(at - _REACH, 0), at
        while (own := data.rfind(kind, start, own)) >= 0:
            following = varints(data[own + len(kind) : at])[: self.after]
            preceding = varints(data[start:own])[-self.before :] if self.before else []
            values_start = own + len(kind) + sum(len(varint(each)) or 1 for each in following)
            is_whole = (len(preceding), len(following)) == (self.before, self.after)
            if is_whole and values_start + sum(map(field_size, preceding)) == at:
                yield (self.stored,)
                return
