"""Working on several pages at once, since each call to the server is mostly waiting."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")
_U = TypeVar("_U")

AT_ONCE = 10  # As many as the HTTP client keeps connections for.


def each(work: Callable[[int], _T], numbers: Iterable[int]) -> dict[int, _T]:
    """Return each page's result. After a failure no other page is begun, and none is still under way when it raises.

    An executor would refuse to work once the program's main thread has ended.
    """
    waiting, helpers = deque(numbers), []
    done: dict[int, _T] = {}
    failures: list[BaseException] = []

    def take_turns() -> None:
        while not failures:
            try:
                number = waiting.popleft()
            except IndexError:
                return
            try:
                done[number] = work(number)
            except BaseException as error:  # noqa: BLE001 - It is raised below.
                failures.append(error)

    try:
        with suppress(RuntimeError):  # Without more threads, this one does the rest.
            for _ in range(min(len(waiting), AT_ONCE) - 1):
                (helper := threading.Thread(target=take_turns, name="unghost-keys-pages")).start()
                helpers.append(helper)
        take_turns()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
    return done


def both(one: Callable[[], _T], other: Callable[[], _U]) -> tuple[_T, _U]:
    jobs: tuple[Callable[[], Any], ...] = (one, other)
    done = each(lambda number: jobs[number](), (0, 1))
    return done[0], done[1]
