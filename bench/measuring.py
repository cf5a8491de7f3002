"""Time and memory, as the benchmarks measure them."""

import re
import resource
import time
from pathlib import Path


def timed(call, *arguments, **named):
    """The seconds that it took, and its result."""
    began = time.perf_counter()
    result = call(*arguments, **named)
    return time.perf_counter() - began, result


def peak():
    """This process's most bytes. A child's `ru_maxrss` starts from that of the process that spawned it."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
