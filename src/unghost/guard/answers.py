"""What a foreign forget returned, read as a contract, a lag and evidence."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from unghost.errors import InvalidInput
from unghost.rules.claims import claimed_evidence, fields, identifier
from unghost.rules.contract import Contract
from unghost.rules.verdict import Evidence, judge
from unghost.rules.vocabulary import Status

_SILENCE = claimed_evidence(None, None)


@dataclass(frozen=True)
class Answer:
    contract: Contract
    lag: float | None  # In seconds.
    claims: Evidence
    record_id: str | None = None  # To tell its events in an audit trail from other records'.


def read_answer(returned: object) -> Answer:
    refuse_async(returned)
    try:
        response = fields(returned, "The answer") if isinstance(returned, Mapping) else None
        claims = claimed_evidence(response, None)
    except InvalidInput:
        # The forget has been made, so it must still be verified. What we cannot read shows nothing.
        return Answer(Contract(), None, Evidence(hearsay=True))

    def stated(name: str) -> object:
        return getattr(returned, name, None) if response is None else response.get(name)

    contract = Contract(
        sync_tombstone=stated("contract_guarantees_sync_tombstone") is True,
        tombstone_aware_sweeper=stated("contract_guarantees_tombstone_aware_sweeper") is True,
        timely_purge=stated("contract_guarantees_timely_purge") is True,
    )
    return Answer(contract, _lag(stated("shard_lag_ms")), claims, identifier(response or {}, "record_id"))


def refuse_async(returned: object) -> None:
    if inspect.isawaitable(returned):
        if inspect.iscoroutine(returned):
            returned.close()
        raise InvalidInput("The memory's read and forget must be plain functions, not async ones.")


def _lag(milliseconds: object) -> float | None:
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, Real):
        return None
    lag = float(milliseconds) / 1000
    return None if not math.isfinite(lag) or lag < 0 else lag


def latest_claims(in_order: list[Evidence]) -> Evidence:
    """Those of the newest answer that says anything, except that an admission in any of them stands."""
    claims = [each for each in reversed(in_order) if each != _SILENCE]
    admitted = [each for each in claims if judge(each).status is Status.GHOST]
    return (admitted or claims or [_SILENCE])[0]
