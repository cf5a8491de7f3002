import asyncio
import inspect
import threading

import pytest

import unghost
from unghost.extension import Extension

from support import copy_of
from support.reader import recoverable


def test_it_has_the_same_calls():
    def calls(kind):
        return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}

    twins = calls(unghost.AsyncMemory)
    assert {name: inspect.signature(call) for name, call in twins.items()} == {
        name: inspect.signature(call) for name, call in calls(unghost.Memory).items()
    }
    assert all(map(inspect.iscoroutinefunction, twins.values()))
    assert inspect.signature(unghost.aopen).parameters == inspect.signature(unghost.open).parameters


def test_write_find_and_forget(home):
    async def story():
        async with unghost.aopen(home) as memory:
            await asyncio.gather(*(memory.write(who, f"tea for {who}", subjects=[who]) for who in ("alice", "bob")))
            assert len(await memory.search("tea")) == 2
            old = copy_of(home / "data")
            assert (await memory.forget_subject("alice")).status == "erased"
            assert await memory.read("alice") is None
            assert [record.key for record in await memory.search("tea")] == ["bob"]
        with pytest.raises(unghost.StorageError):
            await memory.read("bob")
        return old

    assert recoverable(asyncio.run(story()), home / "keys") == ["tea for bob"]


def test_it_can_be_awaited_or_run(home):
    async def awaited():
        async with await unghost.aopen(home) as memory:
            await memory.write("k", 1)

    asyncio.run(awaited())
    memory = asyncio.run(unghost.aopen(home))
    assert asyncio.run(memory.read("k")) == 1
    asyncio.run(memory.close())


def test_the_loop_runs_while_a_call_waits_for_the_lock(home, memory):
    locked, release = threading.Event(), threading.Event()

    def hold():
        with Extension(memory).locked():
            locked.set()
            release.wait(30)

    async def story():
        async with unghost.aopen(home) as ours:
            threading.Thread(target=hold).start()
            locked.wait()
            writing = asyncio.create_task(ours.write("k", 1))
            await asyncio.sleep(0.02)
            assert not writing.done()
            release.set()
            assert (await writing).version == 1

    asyncio.run(story())


def test_an_async_embedder_runs_on_the_loop(home):
    threads = set()

    async def embed(texts):
        threads.add(threading.get_ident())
        return [[float("car" in text or "sedan" in text), 0.1] for text in texts]

    async def story():
        async with unghost.aopen(home, embed=embed) as memory:
            await memory.write_many([("a", "sedan"), ("b", "tea")])
            return (await memory.search("car"))[0].key

    assert asyncio.run(story()) == "a"
    assert threads == {threading.get_ident()}
