"""Killing a process at each point where the store touches the disk or a server."""

import itertools
import os
import signal

from support import clone, exit_code, start_child
from support.faults import watched
from support.sides import await_dead_clients


def killed_at(point, work):
    """Whether `work` was still running at that point."""
    points = itertools.count()

    def maybe_die(step):
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def child():
        with watched(maybe_die, maybe_die):
            work()
            os._exit(0)  # Without closing: what was acknowledged must not depend on it.

    code = exit_code(start_child(child))
    assert code in (0, -signal.SIGKILL)
    await_dead_clients()
    return code != 0


def each_crash(template, work):
    """Yields a home for each point of death, and last one in which `work` returned."""
    for point in itertools.count():
        home = template.with_name(f"crash-{point}")
        clone(template, home)
        died = killed_at(point, lambda home=home: work(home))
        yield home, died
        if not died:
            assert point >= 2
            return
