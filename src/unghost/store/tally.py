"""Numbers for metrics. They come a page at a time, without waiting for the lock or checking a signature."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, Link, Operation
from unghost.rules.vocabulary import Status
from unghost.store.memory import Memory, home_of
from unghost.store.storage import Storage

_PAGE = 500
_OPEN = f"""
SELECT cases.intent, position, hash, body FROM cases
LEFT JOIN ledger ON position = (SELECT max(position) FROM receipts WHERE receipts.intent = cases.intent)
WHERE open = 1 AND cases.intent > ? ORDER BY cases.intent LIMIT {_PAGE}
"""
_OUTCOMES = f"""
SELECT outcome.position, outcome.hash, outcome.body, asked.position, asked.hash, asked.body FROM receipts
JOIN ledger outcome ON outcome.position = receipts.position JOIN ledger asked ON asked.position = receipts.intent
WHERE receipts.position > ? ORDER BY receipts.position LIMIT {_PAGE}
"""
# As in the report: nobody asks for an expiry, and a restore has lost the time of the other's request.
_UNTIMED = (Operation.EXPIRE, Operation.HELD_OVER)


class OpenCases(NamedTuple):
    by_status: dict[Status, int]
    oldest_age: float


def home_id(memory: Memory) -> str:
    return home_of(memory).read(lambda storage: storage.keyring.home.hex())


def is_closed(memory: Memory) -> bool:
    return home_of(memory).closed


def open_cases(memory: Memory) -> OpenCases:
    home = home_of(memory)
    counts = Counter({status: 0 for status in Status if not status.complete})
    oldest = after = 0
    while page := home.read(partial(_rows, _OPEN, after)):
        oldest, after = oldest or page[0][0], page[-1][0]
        # A guarded forget has no outcome while it is running.
        counts.update((row[1] and _entry(row[1:]).status) or Status.QUARANTINED for row in page)
    age = home.clock() - home.read(lambda storage: storage.journal.entry(oldest).at) if oldest else 0.0
    return OpenCases({status: count for status, count in counts.items() if not status.complete}, max(age, 0.0))


class Erasures:
    """Follows the ledger from where it stands now."""

    def __init__(self, memory: Memory) -> None:
        self._position, self._hash = home_of(memory).read(lambda storage: storage.journal.tip())

    def since_last_time(self, memory: Memory) -> Iterator[float]:
        """Yield the seconds that each new erasure took."""
        home = home_of(memory)
        home.read(self._step_back_if_restored)
        while page := home.read(partial(_rows, _OUTCOMES, self._position)):
            for row in page:
                self._position, self._hash = row[:2]
                outcome = _entry(row[:3])
                asked = _entry(row[3:]) if outcome.status is Status.ERASED else None
                if asked and asked.operation not in _UNTIMED and not asked.part_of:
                    yield max(outcome.at - asked.at, 0.0)  # Clients' clocks differ.

    def _step_back_if_restored(self, storage: Storage) -> None:
        """Restored data can use the positions of the lost outcomes again."""
        link = storage.journal.link(self._position)
        if link is None or link.hash != self._hash:
            restored = storage.journal.link(storage.journal.last(Event.RESTORED) or 0)
            self._position, self._hash = restored[:2] if restored else storage.journal.tip()


def _rows(sql: str, after: int, storage: Storage) -> list[Any]:
    return storage.engine.rows(sql, (after,))


def _entry(columns: tuple[Any, ...]) -> Entry:
    return chain.require(Link(*columns), columns[0])
