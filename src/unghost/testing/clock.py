"""A clock that moves only when told to."""


class FakeClock:
    """A clock to pass as `clock=`. A guard then waits by moving it, so that tests take no time."""

    def __init__(self, now: float = 1_800_000_000.0) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        self.now += seconds
