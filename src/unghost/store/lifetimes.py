"""When a record expires."""

from unghost.rules.policy import Policy
from unghost.store.drafts import Draft
from unghost.store.sealing import Payload, Row


def first_expiry(policy: Policy, draft: Draft, created_at: float, now: float) -> float | None:
    return draft.expires_at if draft.ttl is None else now + draft.ttl


def next_expiry(policy: Policy, draft: Draft, row: Row, old: Payload, now: float) -> float | None:
    """For an update."""
    if draft.ttl is not None:
        return now + draft.ttl
    return row.expires_at if draft.expires_at is None else draft.expires_at


def too_old(policy: Policy, payload: Payload, now: float) -> bool:
    return False
