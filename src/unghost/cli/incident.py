"""The demo's timeline: a forget on a lagging shard, unguarded and guarded."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unghost.errors import ErasureRetentionViolation, Quarantined
from unghost.guard.guard import Guard
from unghost.rules.vocabulary import Status
from unghost.testing import LaggingShard

_KEY, _OLD, _NEW = "user_pref:tz", "America/Denver", "UTC"
_DAY = 86400


@dataclass(frozen=True)
class Step:
    action: str
    observed: str
    as_expected: bool


class _Timeline:
    """A shard that has held the value for 20 of its 30 days."""

    def __init__(self) -> None:
        self.shard = LaggingShard(lag_ms=240)
        self.shard.write(_KEY, _OLD)
        self.shard.clock.sleep(20 * _DAY)
        self._began = self.shard.clock()

    def step(self, action: str, observed: str, as_expected: bool) -> Step:
        return Step(f"{(self.shard.clock() - self._began) * 1000:3.0f} ms  {action}", observed, as_expected)

    def read(self, action: str, value: object, expected: object) -> Step:
        return self.step(action, shown(value), value == expected)

    def days_left(self) -> int:
        return int(((self.shard.expires_at(_KEY, replica=2) or 0) - self.shard.clock()) / _DAY + 0.5)


def shown(value: object) -> str:
    return "nothing" if value is None else repr(value)


def unguarded(home: Path) -> Iterator[Step]:
    line = _Timeline()
    shard = line.shard
    status = shard.forget(_KEY)["status"]
    yield line.step("Forget the time zone", f"the shard says {status!r}", status == "forgotten")
    yield line.read("Read the leader", shard.read(_KEY, replica=0), None)
    shard.clock.sleep(0.18)
    yield line.read("Read the slow replica", shard.read(_KEY, replica=2), _OLD)
    shard.write(_KEY, _NEW)
    shard.clock.sleep(0.25)
    yield line.read(f"Read, after writing {_NEW!r}", shard.read(_KEY, replica=2), [_OLD, _NEW])
    before = line.days_left()
    shard.sweep()
    yield line.step("Run the sweeper", f"{before} days to live became {line.days_left()}", line.days_left() > before)
    with Guard(shard, home=home, backups=[], clock=shard.clock) as guard:
        repaired = guard.reconcile(_KEY, keep=True, purge=True).status
    yield line.step("Reconcile with unghost", repaired, repaired is Status.ERASED)
    yield line.read("Read the slow replica", shard.read(_KEY, replica=2), _NEW)


def guarded(home: Path) -> Iterator[Step]:
    line = _Timeline()
    with Guard(line.shard, home=home, backups=[], clock=line.shard.clock) as guard:
        try:
            status = guard.forget(_KEY, max_wait_ms=180).status
        except ErasureRetentionViolation as violation:
            status = violation.verdict.status
        yield line.step("Forget, and wait only so long", status, status is Status.QUARANTINED)
        yield line.read("Read", guard.read(_KEY), None)
        yield _write(line, guard, expected=False)
        [receipt] = guard.sweep()
        yield line.step(
            "Sweep: every replica misses", f"{receipt.status}: {receipt.signals[0].code}", not receipt.complete
        )
        [receipt] = guard.purge()
        yield line.step("Purge, and scan again", receipt.status, receipt.status is Status.ERASED)
        yield _write(line, guard, expected=True)
        line.shard.clock.sleep(0.25)
        yield line.read("Read the slow replica", line.shard.read(_KEY, replica=2), _NEW)


def _write(line: _Timeline, guard: Guard, *, expected: bool) -> Step:
    try:
        guard.write(_KEY, _NEW)
    except Quarantined:
        return line.step(f"Write {_NEW!r}", "refused", not expected)
    return line.step(f"Write {_NEW!r}", "accepted", expected)
