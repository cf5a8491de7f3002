"""For testing your own agents and adapters."""

from unghost.testing.clock import FakeClock
from unghost.testing.conformance import check_backend
from unghost.testing.shard import LaggingShard

__all__ = ["FakeClock", "LaggingShard", "check_backend"]
