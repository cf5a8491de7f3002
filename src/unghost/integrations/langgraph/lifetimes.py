"""LangGraph's TTL counts from an item's last use, so its length must be remembered.

A record has only an expiry. The length goes into a reserved record under the item's random id,
which holds nothing of the item. An expiry without one is a retention limit that no read extends.
"""

import math
from collections.abc import Iterable
from datetime import timedelta

import msgspec

from unghost.errors import InvalidInput, StorageError
from unghost.ledger.receipts import Ref
from unghost.store import reading, reserved
from unghost.store.memory import Memory
from unghost.store.names import Namespace
from unghost.store.records import Record

_AREA: reserved.Area = ("langgraph-ttl",)
_FORMAT = 1
_LONGEST_MINUTES = 1000 * 365 * 24 * 60


class _Lifetime(msgspec.Struct, frozen=True):
    format: int
    version: int  # Whoever writes a later version decides about its expiry anew.
    seconds: float


def duration(minutes: object) -> timedelta | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _LONGEST_MINUTES:
        raise InvalidInput("The ttl must be a number of minutes, more than zero and at most 1,000 years.")
    return timedelta(microseconds=math.ceil(minutes * 60e6))


def remember(memory: Memory, written: Iterable[tuple[Ref, float]]) -> None:
    notes = {(_AREA, ref.id): msgspec.json.encode(_Lifetime(_FORMAT, ref.version, ttl)) for ref, ttl in written}
    if notes:
        with memory._home.exclusive() as sides, sides.transaction() as claims:
            reserved.put(sides, claims, notes)


def refresh(memory: Memory, records: Iterable[Record]) -> None:
    """Restart the TTL of each record that is still the one that was read. An expiry never moves closer."""
    for record in records:
        if record.expires_at is None or (seconds := _recall(memory, record.ref)) is None:
            continue
        with memory._held():
            current = peek(memory, record.namespace, record.key)
            due = memory._home.read(lambda sides: sides.clock()) + seconds
            if current and current.ref == record.ref and current.expires_at is not None and current.expires_at < due:
                memory.renew(record.key, timedelta(seconds=seconds), namespace=record.namespace)


def default(memory: Memory, namespace: Namespace) -> timedelta | None:
    """The policy's, which a put without a TTL must not lift."""
    ttl = memory._home.read(lambda sides: sides.policy.settings(namespace).ttl)
    return None if ttl is None else timedelta(seconds=ttl)


def peek(memory: Memory, namespace: Namespace, key: str) -> Record | None:
    """Unlike `get`, it is no read that the policy counts."""
    opened = memory._home.read(lambda sides: reading.find(sides, key, namespace))
    return reading.to_record(opened.row, opened.payload) if opened else None


def _recall(memory: Memory, ref: Ref) -> float | None:
    raw = memory._home.read(lambda sides: reserved.get(sides, _AREA, ref.id))
    if raw is None:
        return None
    fields = msgspec.json.decode(raw)
    if fields["format"] != _FORMAT:
        raise StorageError("An item's TTL has a newer format. Upgrade unghost to read it.")
    lifetime = msgspec.convert(fields, _Lifetime)
    return lifetime.seconds if lifetime.version == ref.version else None
