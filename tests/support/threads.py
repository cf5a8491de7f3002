"""Threads that stand still at a chosen point, so that a test can see who waits for them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from unghost.store import workers

WAIT = 30


async def busy_writers():
    """Occupy every thread for async writes. Returns what to await, and the event that frees them."""
    free = threading.Event()
    busy = asyncio.gather(*(workers.run(lambda: free.wait(WAIT), is_write=True) for _ in range(workers.THREADS)))
    await asyncio.sleep(0)
    return busy, free


@contextmanager
def stopped(call, owner, name):
    """Run a call on another thread, which stands at its first use of a function until the block ends."""
    real, there, go = getattr(owner, name), threading.Event(), threading.Event()

    def standing(*arguments, **options):
        if threading.current_thread().name.startswith("stopped") and not there.is_set():
            there.set()
            assert go.wait(WAIT), "The block waited for the call."
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1, "stopped") as pool:
        patch.setattr(owner, name, standing)
        future = pool.submit(call)
        try:
            assert there.wait(WAIT)
            yield future
        finally:
            go.set()
    future.result()
