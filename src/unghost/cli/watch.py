"""Sweeping at intervals in a thread, and telling only what is new."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from unghost import Case, SweepResult
from unghost.errors import Error


@dataclass(frozen=True)
class Round:
    result: SweepResult | None  # None if the sweep failed.
    problems: tuple[str, ...] = ()
    overdue: tuple[Case, ...] = ()
    recovered: bool = False  # The round before had problems, and this one has none.


def overdue(result: SweepResult, now: float) -> tuple[Case, ...]:
    return tuple(case for case in result.cases if case.deadline is not None and case.deadline <= now)


def explain(error: Exception) -> str:
    """Describe a failed sweep.

    Only unghost's own messages are known to quote no data, so others give just their type.
    """
    return str(error) if isinstance(error, Error) else f"The sweep failed with {type(error).__name__}."


def news(sweep: Callable[[], Round], wait: Callable[[], bool], clock: Callable[[], float]) -> Iterator[Round]:
    """Sweep now and after each `wait`, until that returns true. Yields the rounds in which something happened."""
    last = Round(SweepResult(0, 0, (), ()))
    while True:
        current = _attempt(sweep, clock)
        if (current.result and current.result.receipts) or _lasting(current) != _lasting(last):
            yield replace(current, recovered=bool(last.problems) and not current.problems)
        last = current
        if wait():
            return


def log(happened: Round) -> None:
    logger = logging.getLogger("unghost")
    for problem in happened.problems:
        logger.warning("Sweeping: %s", problem)
    if happened.overdue:
        logger.warning("Open cases past their deadline: %d. See: unghost cases", len(happened.overdue))
    if result := happened.result:
        counts = result.expired, result.waiting, result.held, len(result.cases)
        logger.info("Swept %d expired records; %d wait and %d are held. Open cases: %d.", *counts)


@contextmanager
def in_background(
    sweep: Callable[[], Round],
    every: float,
    tell: Callable[[Round], object] = log,
    clock: Callable[[], float] = time.time,
) -> Iterator[None]:
    """Sweep while the block runs. Leaving it waits for the round under way, if there is one."""
    stop = threading.Event()

    def watch() -> None:
        for happened in news(sweep, lambda: stop.wait(min(every, threading.TIMEOUT_MAX)), clock):
            tell(happened)

    thread = threading.Thread(target=watch, name="unghost-sweep", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _attempt(sweep: Callable[[], Round], clock: Callable[[], float]) -> Round:
    try:
        done = sweep()
    except Exception as error:  # noqa: BLE001 - Whatever it was, the next round must still run.
        return Round(None, (explain(error),))
    return replace(done, overdue=overdue(done.result, clock())) if done.result else done


def _lasting(state: Round) -> object:
    """Return the part of a round that is told once, and again only when it changes."""
    result = state.result
    left = result and (result.waiting, result.held, {case.id for case in result.cases})
    return left, state.problems, {case.id for case in state.overdue}
