"""What the ledger knows of key mirrors: their numbers, which outlive a key folder that is rolled back."""

from unghost.ledger.chain import Event
from unghost.store.engines.protocol import Engine
from unghost.store.sql.journal import Journal

# Every forget asks, so the entries carry a token, which has an index.
_PREFIX = b"unghost-mirror-"


def highest(engine: Engine) -> int:
    sql = "SELECT token FROM ledger WHERE token BETWEEN ? AND ? ORDER BY token DESC LIMIT 1"
    found = engine.one(sql, (_PREFIX, _PREFIX + b"\xff"))
    return int(found[0][-1]) if found else 0


def note_added(engine: Engine, journal: Journal, number: int) -> None:
    token = _PREFIX + bytes([number]) if number > highest(engine) else None
    journal.append(Event.MIRROR_ADDED, token=token, mirror=number)
