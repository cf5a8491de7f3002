"""Which record took the place of which, when a redaction or a forget of mentions gave it a new key."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.store.storage import Sides


class Succession(NamedTuple):
    heirs: dict[str, LoggedKey]  # By the id of a record that was asked about: its last successor.
    descendants: set[str]  # Of those records. A hold can keep the ones in between.
    logged: set[str]  # Every successor that the ledger names.
    rekeyed: set[str]  # By an entry that the ledger still has. One that has no heir had expired.


def of(sides: Sides, ids: Collection[str]) -> Succession:
    found, origins = Succession({}, set(), set(), set()), {identity: identity for identity in ids}
    for link in sides.journal.links():
        entry = chain.require(link, link.position)
        if entry.event is Event.INTENT:
            found.rekeyed.update(key.id for key in entry.rekeyed)
        for olds, new in _pairs(sides, entry):
            found.logged.add(new.id)
            for origin in [origins[old.id] for old in olds if old.id in origins]:
                origins.setdefault(new.id, origin)
                found.heirs[origin] = new
                found.descendants.add(new.id)
    return found


def _pairs(sides: Sides, entry: Entry) -> Iterator[tuple[list[LoggedKey], LoggedKey]]:
    """Each successor, with the records that it may stand for. Their names' tags outlive the keys."""
    if not entry.remainders:
        return
    olds: dict[bytes, list[LoggedKey]] = {}
    for old in (*entry.records, *entry.rekeyed):
        olds.setdefault(_tag(sides, old), []).append(old)
    tags = [_tag(sides, new) for new in entry.remainders]
    named = set(tags)
    renamed = [old for old in entry.rekeyed if _tag(sides, old) not in named] + olds.get(b"", [])
    for tag, new in zip(tags, entry.remainders, strict=True):
        yield (olds.get(tag) if tag else None) or renamed or [*entry.records, *entry.rekeyed], new


def _tag(sides: Sides, key: LoggedKey) -> bytes:
    label = sides.keyring.slot(key.slot).label
    return label.tag if label else b""
