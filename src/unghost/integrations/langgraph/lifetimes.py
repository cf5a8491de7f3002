"""LangGraph's TTL counts from an item's last use, so its length is sealed with the record.

An expiry without one is a retention limit that no read extends.
"""

import math
from collections.abc import Iterable
from datetime import timedelta

from unghost.errors import InvalidInput
from unghost.ledger.receipts import Ref
from unghost.store import read
from unghost.store.memory import Memory
from unghost.store.names import Namespace
from unghost.store.records import Record

_LONGEST_MINUTES = 1000 * 365 * 24 * 60


def duration(minutes: object) -> timedelta | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _LONGEST_MINUTES:
        raise InvalidInput("The ttl must be a number of minutes, more than zero and at most 1,000 years.")
    return timedelta(microseconds=math.ceil(minutes * 60e6))


def refresh(memory: Memory, records: Iterable[Record]) -> None:
    """Restart the TTL of each record that is still the one that was read. An expiry never moves closer."""
    for record in records:
        if record.expires_at is not None and _renewal(memory, record):
            with memory._held():
                if seconds := _renewal(memory, record):
                    memory.renew(record.key, timedelta(seconds=seconds), namespace=record.namespace)


def _renewal(memory: Memory, record: Record) -> float | None:
    found = memory._home.read(lambda sides: read.find(sides, record.key, record.namespace))
    if found is None or Ref(found.row.id.hex(), found.row.version) != record.ref:
        return None
    seconds, expiry = found.payload.lifetime, found.row.expires_at
    return seconds if seconds and expiry is not None and expiry < memory._home.clock() + seconds else None


def default(memory: Memory, namespace: Namespace) -> timedelta | None:
    """The policy's, which a put without a TTL must not lift."""
    ttl = memory._home.read(lambda sides: sides.policy.settings(namespace).ttl)
    return None if ttl is None else timedelta(seconds=ttl)


def peek(memory: Memory, namespace: Namespace, key: str) -> Record | None:
    """Unlike `get`, it is no read that the policy counts."""
    opened = memory._home.read(lambda sides: read.find(sides, key, namespace))
    return read.to_record(opened.row, opened.payload) if opened else None
