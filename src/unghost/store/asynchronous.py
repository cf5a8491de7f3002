"""The store for asyncio. Each call runs on a worker thread, so a sync or a lock never stops the event loop."""

import functools
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from unghost.disk import Location
from unghost.store import memory, workers
from unghost.store.erasure import late_writes
from unghost.store.memory import Embed, Memory
from unghost.store.records import Record

_P = ParamSpec("_P")
_T = TypeVar("_T")
_PROMPTLY = 0.001  # Seconds. A write that has no worker by then gets its mark from a thread of its own.


def _threaded(
    call: Callable[Concatenate[Memory, _P], _T],
) -> Callable[Concatenate["AsyncMemory", _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(call)
    async def twin(self: "AsyncMemory", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return await workers.in_thread(call, self._memory, *arguments, **options)

    return twin


def _threaded_write(
    call: Callable[Concatenate[Memory, _P], _T],
) -> Callable[Concatenate["AsyncMemory", _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(call)
    async def twin(self: "AsyncMemory", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return await write_in_thread(self._memory, functools.partial(call, self._memory, *arguments, **options))

    return twin


async def write_in_thread(blocking: Memory, work: Callable[[], _T]) -> _T:
    """Run a write on a worker thread. It begins now, so a forget that comes while it waits for one refuses it."""
    import asyncio  # Slow to import, and loaded by now.

    home, started = memory.home_of(blocking), False

    def run() -> _T:
        nonlocal started
        started = True
        with late_writes.Writing(write):  # It goes on if the task is cancelled.
            return work()

    def mark_if_waiting() -> None:
        if not started:
            home.mark_writes_soon()

    with late_writes.Writing(late_writes.Write(home.where.data_at, reads_first=True)) as write:
        timer = asyncio.get_running_loop().call_later(_PROMPTLY, mark_if_waiting)
        try:
            return await workers.run(run, is_write=True)
        finally:
            timer.cancel()


def _threaded_forget(call: Callable[..., Any]) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Wrap a forget as `_threaded` does, without its signature: a type checker cannot carry overloads through it."""
    return _threaded(call)


class AsyncMemory:
    """`Memory`'s calls, to be awaited. Get one from `unghost.aopen`.

    Cancelling a call does not stop it: a write or a forget that has begun still happens.
    """

    def __init__(self, blocking: Memory) -> None:
        self._memory = blocking

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    close = _threaded(Memory.close)
    write = _threaded_write(Memory.write)
    write_many = _threaded_write(Memory.write_many)
    import_file = _threaded(Memory.import_file)
    import_backend = _threaded(Memory.import_backend)
    mark = _threaded(Memory.mark)
    read = _threaded(Memory.read)
    get = _threaded(Memory.get)
    records = _threaded(Memory.records)
    count = _threaded(Memory.count)
    namespaces = _threaded(Memory.namespaces)
    subjects = _threaded(Memory.subjects)

    @functools.wraps(Memory.search)
    async def search(self, query: str | None = None, **options: Any) -> list[Record]:
        if callable(options.get("rerank")):
            options["rerank"] = workers.on_this_loop(options["rerank"])
        return await workers.in_thread(self._memory.search, query, **options)

    forget = _threaded_forget(Memory.forget)
    forget_many = _threaded_forget(Memory.forget_many)
    forget_matching = _threaded_forget(Memory.forget_matching)
    forget_namespace = _threaded_forget(Memory.forget_namespace)
    forget_subject = _threaded_forget(Memory.forget_subject)
    forget_mentions = _threaded_forget(Memory.forget_mentions)
    redact = _threaded_forget(Memory.redact)

    @functools.wraps(Memory.forget_about)
    async def forget_about(self, description: str, *, judge: Callable[..., Any], **options: Any) -> Any:
        blocking = workers.on_this_loop(judge) if callable(judge) else judge
        return await workers.in_thread(self._memory.forget_about, description, judge=blocking, **options)

    hold = _threaded(Memory.hold)
    holds = _threaded(Memory.holds)
    release = _threaded(Memory.release)
    export = _threaded(Memory.export)
    unblock = _threaded(Memory.unblock)
    renew = _threaded(Memory.renew)
    sweep = _threaded(Memory.sweep)
    cases = _threaded(Memory.cases)
    receipts = _threaded(Memory.receipts)
    public_key = _threaded(Memory.public_key)
    finish_restore = _threaded(Memory.finish_restore)
    doctor = _threaded(Memory.doctor)


class _Opening(Coroutine[Any, Any, AsyncMemory]):
    """A coroutine that `async with` takes too."""

    def __init__(self, opening: Coroutine[Any, Any, AsyncMemory]) -> None:
        self._opening = opening

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, AsyncMemory]:
        return self._opening.__await__()

    async def __aenter__(self) -> AsyncMemory:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *error: object) -> None:
        await self._opened.close()


def aopen(
    home_or_url: Location,
    *,
    keys: Location | None = None,
    embed: Embed | None = None,
    clock: Callable[[], float] = time.time,
    create: bool = True,
    languages: Iterable[str] = (),
) -> _Opening:
    """`open`, for `await` or `async with`. Here `embed` may be an async function."""

    async def opening() -> AsyncMemory:
        options: dict[str, Any] = {"keys": keys, "clock": clock, "create": create, "languages": languages}
        return AsyncMemory(await workers.in_thread(memory.open, home_or_url, embed=_on_this_loop(embed), **options))

    return _Opening(opening())


def _on_this_loop(embed: Any) -> Any:
    """Let worker threads call an embedder whose function, or either of whose two sides, may be async."""
    if not callable(documents := getattr(embed, "embed_documents", embed)):
        return embed
    sides = {"embed_documents": documents, "embed_query": getattr(embed, "embed_query", None)}
    wrapped = {name: functools.wraps(side)(workers.on_this_loop(side)) for name, side in sides.items() if side}
    return SimpleNamespace(**wrapped)
