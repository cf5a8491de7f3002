"""What the ledger knows of key mirrors: their numbers, which outlive a key folder that is rolled back."""

from unghost.ledger.chain import Event
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.sql.journal import Journal

# Every forget asks, so the entries carry a token, which has an index.
_PREFIX = b"unghost-mirror-"


def highest(engine: SqliteEngine) -> int:
    (token,) = engine.one("SELECT max(token) FROM ledger WHERE token BETWEEN ? AND ?", (_PREFIX, _PREFIX + b"\xff"))
    return int(token[-1]) if token else 0


def note_added(engine: SqliteEngine, journal: Journal, number: int) -> None:
    token = _PREFIX + bytes([number]) if number > highest(engine) else None
    journal.append(Event.MIRROR_ADDED, token=token, mirror=number)
