"""When a record expires. Every expiry that is written passes through `capped`."""

import math

from unghost.rules.names import Namespace
from unghost.rules.policy import Policy
from unghost.store.crypto import Payload, Row
from unghost.store.drafts import Draft

_WORTH_A_SYNC = 0.01  # The share of its ttl that a renewal must gain.


def first_expiry(policy: Policy, draft: Draft, created_at: float, now: float) -> float | None:
    ttl = draft.ttl
    if ttl is None and draft.expires_at is None and not draft.exact_expiry:
        ttl = policy.settings(draft.namespace).ttl
    return capped(policy, draft.namespace, created_at, draft.expires_at if ttl is None else now + ttl)


def next_expiry(policy: Policy, draft: Draft, row: Row, old: Payload, now: float) -> float | None:
    """Return a record's expiry after an update."""
    kept = row.expires_at if draft.expires_at is None else draft.expires_at
    return capped(policy, old.namespace, old.created_at, kept if draft.ttl is None else now + draft.ttl)


def capped(policy: Policy, namespace: Namespace, created_at: float, expiry: float | None) -> float | None:
    """Return the expiry, or the moment of the maximum age if that comes first."""
    age = policy.settings(namespace).max_age if policy.ages else None
    if age is None:
        return expiry
    return created_at + age if expiry is None else min(expiry, created_at + age)


def end(policy: Policy, payload: Payload, expiry: float | None = None) -> float:
    """Return the capped expiry as a number to compare, in which never is infinity."""
    moment = capped(policy, payload.namespace, payload.created_at, expiry)
    return math.inf if moment is None else moment


def too_old(policy: Policy, payload: Payload, now: float) -> bool:
    return bool(policy.ages) and end(policy, payload) <= now


def after_read(policy: Policy, row: Row, payload: Payload, now: float) -> tuple[float | None, int] | None:
    """Return a record's expiry and count of reads after this read, or None if that is not worth a write."""
    if row.expires_at is None:
        return None
    settings, expiry = policy.settings(payload.namespace), row.expires_at
    if not (settings.renew_on_read or settings.promote_after_reads) or expiry >= (limit := end(policy, payload)):
        return None
    renewed = max(expiry, min(now + settings.ttl, limit)) if settings.renew_on_read and settings.ttl else expiry
    if settings.promote_after_reads is None:
        worth_it = renewed == limit or renewed - expiry >= _WORTH_A_SYNC * (settings.ttl or math.inf)
        return (renewed, payload.reads) if worth_it else None
    if payload.reads + 1 < settings.promote_after_reads:
        return renewed, payload.reads + 1
    return None if limit == math.inf else limit, 0
