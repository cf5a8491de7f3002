"""What the store needs of a database. Its SQL has `?` for arguments, and is the same for every engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from unghost.errors import StorageError
from unghost.ledger.receipts import Check

Query = tuple[str, Sequence[object]]  # The SQL and its arguments.

CHANGES = ("INSERT", "UPDATE", "DELETE")
LANE_BITS = 48  # In the log of changes, a number's higher bits are its lane.

# The last anchor before a recent outcome. A forget moves the keyring's head there before it logs the outcome.
SETTLED = """coalesce((
    SELECT position FROM ledger WHERE event != 'outcome' AND position < (
        SELECT position FROM (SELECT position, event FROM ledger ORDER BY position DESC LIMIT 64) recent
        WHERE event = 'outcome' LIMIT 1
    ) ORDER BY position DESC LIMIT 1
), 0)"""


class Overtaken(Exception):
    """Another client changed what a transaction relied on, so nothing of it was stored."""

    after_changes = False  # The server had begun to make them.


class ConnectionLost(StorageError):
    """A call that has changed nothing yet can start again on a new connection."""


class Engine(Protocol):
    """One connection. The caller keeps threads apart. Inside a transaction, a failed change may show only later."""

    name: str  # In a receipt.
    lanes: int  # Of the log of changes. In each, the numbers are in the order of the commits.

    def rows(self, sql: str, arguments: Sequence[object] = ()) -> list[Any]: ...
    def one(self, sql: str, arguments: Sequence[object] = ()) -> Any: ...
    def many(self, sql: str, arguments: Iterable[Sequence[object]]) -> None: ...
    def begin(self, *, write: bool = True) -> None: ...
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...

    def expect(self, sql: str, arguments: Sequence[object] = ()) -> None:
        """Announce a call's first query, so that a server's answer can come with the lock or the look."""

    def was_replaced(self) -> bool:
        """Whether this connection no longer leads to the home's data, so that a new one is needed."""

    def impatient(self, seconds: float) -> AbstractContextManager[None]:
        """Wait only so long for another program that has locked the database."""

    def index_ids(self) -> None:
        """Index records by their id. Only lineage needs that, so only a home that uses it pays."""

    def is_intact(self) -> bool: ...

    def standbys_lacking(self, intent: int, *, wait: bool) -> int:
        """Count the standbys that could be promoted without the commit of this ledger entry."""

    def checks(self) -> list[Check]:
        """List for a receipt the other nodes that this engine knows of."""


def marks(count: int) -> str:
    """Return the placeholders of a list. An empty one is not SQL everywhere, so it holds a null."""
    return ", ".join("?" * count) or "NULL"
