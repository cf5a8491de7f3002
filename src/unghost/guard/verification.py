"""Forget a key on any memory, and return only when the value is shown to be invisible."""

import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

from msgspec.structs import replace

from unghost.errors import ErasureRetentionViolation, InvalidInput
from unghost.guard.protocol import Answer, latest_claims, read_answer, refuse_async
from unghost.ledger.receipts import Receipt
from unghost.rules.contract import Contract, allows_fast_path
from unghost.rules.durations import wait_in_seconds
from unghost.rules.verdict import Verdict, judge

MISSES_IN_A_ROW = 20  # Behind a load balancer, one miss may have come from the leader.

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.08

# The ids of the memories that broke their contract.
_distrusted: set[int] = set()


class Forgetful(Protocol):
    def read(self, key: str, /) -> Any: ...

    def forget(self, key: str, /, *, idempotency_token: str | None = None) -> Any: ...


class _Read(Enum):
    MISS = auto()
    VALUE = auto()
    NO_ANSWER = auto()


def forget_and_verify(memory: Forgetful, key: str, *, max_wait_ms: float = 2000) -> Verdict:
    """Forget `key`, wait out the lag, and check by reading. The memory's `read` must not renew a TTL.

    The verdict is `erased` only with an attestation. Raises `ErasureRetentionViolation` if the value
    is not shown to be invisible within `max_wait_ms`. It cannot stop others from writing the key.
    """
    max_wait = wait_in_seconds(max_wait_ms)
    if not all(callable(getattr(memory, call, None)) for call in ("read", "forget")):
        raise InvalidInput("The memory must have the methods read(key) and forget(key, idempotency_token=None).")
    if key is None or key == "":
        raise InvalidInput("The key must not be empty.")
    return Verification(memory, key, time.monotonic, time.sleep).run(max_wait)


def last_run_margin(max_wait: float) -> float:
    """Return how long before the deadline the reads start, if the lag is unknown."""
    return min(0.05, max_wait / 10)


class Verification:
    """One forget, from the first call to its verdict.

    1. Forget under a random token. Our own receipt needs no more.
    2. If the contract says that reads see the tombstone, hold it to that at once.
    3. With the whole contract and no lag, that one miss settles visibility.
    4. Otherwise forget again, wait for the lag, and poll for a run of misses until the deadline.
    """

    def __init__(self, memory: Forgetful, key: str, clock: Callable[[], float], sleep: Callable[[float], None]) -> None:
        self._memory, self._key, self._clock, self._sleep = memory, key, clock, sleep
        self._token = secrets.token_hex(16)
        self._answers: list[Answer] = []
        self._contract = Contract()

    def run(self, max_wait: float) -> Verdict:
        deadline = self._clock() + max_wait
        returned = self._memory.forget(self._key, idempotency_token=self._token)  # 1
        forgot_at = self._clock()
        if isinstance(returned, Receipt):
            return returned.verdict
        first = read_answer(returned)
        self._answers.append(first)
        if id(self._memory) not in _distrusted:
            self._contract = first.contract
        missed = self._contract.sync_tombstone and self._read() is _Read.MISS  # 2
        if missed and allows_fast_path(self._contract, first.lag):  # 3
            return self._verdict(_Read.MISS)
        return self._quarantine(forgot_at, deadline, last_run_margin(max_wait))  # 4

    def _quarantine(self, forgot_at: float, deadline: float, margin: float) -> Verdict:
        pause = _FIRST_PAUSE
        while True:
            self._forget_again()
            lag = self._lag()
            # Unknown lag is not zero lag, so the run is taken as late as it can be.
            settled_at = deadline - margin if lag is None else forgot_at + lag
            self._sleep_until(min(settled_at, deadline))
            within_lag = settled_at > max(deadline, self._clock()) or (lag is None and not margin)
            seen = self._run_of_reads()
            if seen is _Read.MISS and not within_lag:
                return self._verdict(seen)
            if within_lag or self._clock() >= deadline:
                raise ErasureRetentionViolation(self._verdict(seen, within_lag))
            self._sleep_until(min(self._clock() + pause, deadline))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _forget_again(self) -> None:
        try:
            returned = self._memory.forget(self._key, idempotency_token=self._token)
        except Exception:  # noqa: BLE001 - The first forget stands, and the reads will tell.
            return
        self._answers.append(read_answer(returned))

    def _lag(self) -> float | None:
        return max((answer.lag for answer in self._answers if answer.lag is not None), default=None)

    def _sleep_until(self, moment: float) -> None:
        if (remaining := moment - self._clock()) > 0:
            self._sleep(remaining)

    def _run_of_reads(self) -> _Read:
        reads = (self._read() for _ in range(MISSES_IN_A_ROW))
        return next((seen for seen in reads if seen is not _Read.MISS), _Read.MISS)

    def _read(self) -> _Read:
        try:
            value = self._memory.read(self._key)
        except Exception:  # noqa: BLE001 - Not passed on, because its text may hold the key.
            return _Read.NO_ANSWER
        refuse_async(value)
        if value is None:
            return _Read.MISS
        if self._contract.sync_tombstone:
            _distrust(self._memory)
            raise ErasureRetentionViolation(self._verdict(_Read.VALUE))
        return _Read.VALUE

    def _verdict(self, seen: _Read, within_lag: bool = False) -> Verdict:
        claims = latest_claims([answer.claims for answer in self._answers])
        return judge(
            replace(
                claims,
                # The reads are our own observation. An attestation is still the back end's word.
                hearsay=seen is _Read.MISS and judge(claims).complete and not within_lag,
                readable=seen is _Read.VALUE,
                within_lag=within_lag,
                silent_nodes=("a verifying read failed",) if seen is _Read.NO_ANSWER else (),
            )
        )


def _distrust(memory: object) -> None:
    with suppress(TypeError):  # Without a weak reference, its id could pass to another object.
        weakref.finalize(memory, _distrusted.discard, id(memory))
        _distrusted.add(id(memory))
