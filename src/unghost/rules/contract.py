"""What a back end promises, and whether that lets a forget be trusted at once."""

from dataclasses import dataclass

from unghost.rules.durations import Duration, seconds


@dataclass(frozen=True, kw_only=True)
class Contract:
    """A back end's three promises. Silence is a no.

    State the third with `timely_purge`, or with the three durations. Once any duration is
    given, the durations decide.
    """

    sync_tombstone: bool = False
    tombstone_aware_sweeper: bool = False
    timely_purge: bool = False
    purge_sla: Duration | None = None
    retention_window: Duration | None = None
    tombstone_lifetime: Duration | None = None

    def __post_init__(self) -> None:
        self._windows()  # A malformed duration fails here, not during a forget.

    @property
    def unmet(self) -> tuple[str, ...]:
        """The codes of the conditions that this contract does not meet."""
        met = {
            "async-tombstone": self.sync_tombstone is True,
            "blind-sweeper": self.tombstone_aware_sweeper is True,
            "slow-purge": self._purges_in_time(),
        }
        return tuple(code for code, holds in met.items() if not holds)

    def _windows(self) -> list[float]:
        stated = (self.purge_sla, self.retention_window, self.tombstone_lifetime)
        return [seconds(window, allow_zero=True) for window in stated if window is not None]

    def _purges_in_time(self) -> bool:
        windows = self._windows()
        if not windows:
            return self.timely_purge is True
        return len(windows) == 3 and windows[0] <= windows[1] <= windows[2]


def allows_fast_path(contract: Contract, lag: float | None) -> bool:
    """Whether a contract is met in full and there is no lag. Unknown lag (`None`) is not zero lag."""
    return not contract.unmet and lag == 0
