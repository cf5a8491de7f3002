"""The threads that run blocking calls for asyncio.

They are not the loop's own, which an async embedder needs for a host name or a thread while its write waits for it.
Writes have theirs apart, so that no read queues behind them. So has each depth of nesting, since a judge or an embedder
may itself await the memory.
"""

import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from unghost.errors import InvalidInput, StorageError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_P = ParamSpec("_P")
_T = TypeVar("_T")

THREADS = 32

_depth = contextvars.ContextVar("unghost_depth", default=0)
_pools: "dict[tuple[int, bool], ThreadPoolExecutor]" = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # A child has none of their threads.


async def in_thread(work: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
    """Run a blocking call on one of unghost's own threads, as `asyncio.to_thread` would on the loop's."""
    return await run(partial(work, *arguments, **options), is_write=False)


async def run(work: Callable[[], _T], *, is_write: bool) -> _T:
    import asyncio  # Slow to import, and loaded by now.
    from concurrent.futures import ThreadPoolExecutor

    context, lane = contextvars.copy_context(), (_depth.get(), is_write)
    context.run(_depth.set, lane[0] + 1)
    pool = _pools.get(lane) or _pools.setdefault(lane, ThreadPoolExecutor(THREADS, "unghost"))
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, work)


def on_this_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a worker thread call an embedder or a judge that may be async."""
    import asyncio
    from concurrent.futures import wait

    loop, its_thread = asyncio.get_running_loop(), threading.get_ident()

    async def awaited(answer: Awaitable[Any]) -> Any:
        return await answer

    def blocking(*arguments: Any) -> Any:
        answer = function(*arguments)
        if not inspect.isawaitable(answer):
            return answer
        if threading.get_ident() == its_thread:  # Waiting here would stop the loop that has to answer.
            raise InvalidInput("With an async embedder, use the async calls inside the event loop.")
        future = asyncio.run_coroutine_threadsafe(awaited(answer), loop)
        while not wait([future], timeout=0.2).done and not future.cancelled():
            if loop.is_closed() or not (loop.is_running() or threading.main_thread().is_alive()):
                raise StorageError("The event loop ended before the embedder or the judge answered.")
        return future.result()

    return blocking
