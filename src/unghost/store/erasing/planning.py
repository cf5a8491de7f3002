"""A dry run: what a forget would do, and why."""

from collections.abc import Collection, Sequence

from unghost.ledger.chain import Entry, LoggedKey, count
from unghost.ledger.receipts import Ref
from unghost.store import lifetimes
from unghost.store.erasure.select import Removal, opened
from unghost.store.read import Opened, has_keys
from unghost.store.records import Plan, Step
from unghost.store.storage import Sides


def plan(sides: Sides, removal: Removal, redacted: Collection[int] = (), near_misses: Sequence[LoggedKey] = ()) -> Plan:
    now, records = sides.clock(), removal.records
    readable = {
        each.row.slot: (each.payload.key, each.payload.namespace)
        for each in opened(sides, list(removal.rows))
        if is_live(sides, each, now)
    }
    steps = [
        Step(
            Ref(key.id, key.version),
            "redact" if key.slot in redacted else "forget",
            removal.follows[key.slot].hex() if key.slot in removal.follows else None,
            key.slot in removal.held,
            *readable.get(key.slot, (None, None)),
        )
        for key in records
    ]
    return Plan(count(records), _refs(records), tuple(steps), _refs(near_misses))


def repeat_of(intent: Entry) -> Plan:
    """For a token that was used already. Nothing more would go."""
    return Plan(count(intent.records), _refs(intent.records), (), _refs(intent.near_misses))


def is_live(sides: Sides, each: Opened, now: float) -> bool:
    if each.row.expired(now) or lifetimes.too_old(sides.policy, each.payload, now):
        return False
    # A restore can bring back a record that was unknown when its namespace was forgotten. Only that key says so.
    if not has_keys(sides, each.row):
        return False
    # The row is asked too: a clock that was set back does not revive one that has been replaced.
    current = sides.tables.current(each.row.tag)
    return current is not None and current.slot == each.row.slot


def _refs(keys: Sequence[LoggedKey]) -> tuple[Ref, ...]:
    return tuple([Ref(key.id, key.version) for key in keys])
