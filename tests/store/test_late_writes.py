"""A write that began before a forget never outlives it, wherever it waited and whoever forgot."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import unghost
from unghost.extension import Extension, draft
from unghost.store.erasure import late_writes

from support import contents
from support.threads import busy_writers

WAIT = 30
HERS = {"namespace": "users/alice", "subjects": ["alice"]}

each_forget = pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget_subject("alice"),
        lambda memory: memory.forget_namespace("users"),
        lambda memory: memory.forget("note", namespace="users/alice"),
    ],
    ids=["subject", "namespace", "key"],
)


def until(condition):
    for _ in range(WAIT * 200):
        if condition():
            return
        threading.Event().wait(0.005)
    raise TimeoutError


def all_marked(count):
    writes = {id(write): write for write in late_writes.under_way.copy().values()}.values()
    return sum(write.mark is not None for write in writes) >= count


@each_forget
@pytest.mark.parametrize("by", ["the same memory", "another process"])
def test_a_slow_embedder(home, elsewhere, forget, by):
    def embed(texts):
        forget(memory if by == "the same memory" else elsewhere)
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory:
        with pytest.raises(unghost.WriteRefused, match="under way"):
            memory.write("note", "Lives in Denver", **HERS)
        memory.write("note", "A bystander's", namespace="staff/bob", subjects=["bob"])
        assert list(contents(memory)) == ["staff/bob/note"]


@pytest.mark.parametrize("scope", [{"subject": "alice"}, {"namespace": "users/alice"}, {"everywhere": True}])
@pytest.mark.parametrize("by", ["the same memory", "another process"])
def test_a_forget_of_mentions(home, elsewhere, scope, by):
    """Another process does not know the text, so it spares only the writes outside the scope."""

    def embed(texts):
        (memory if by == "the same memory" else elsewhere).forget_mentions("Alder Lane", **scope)
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory:
        with pytest.raises(unghost.WriteRefused, match="may mention"):
            memory.write("home", "Lives on ALDER lane", **HERS)
        for names in (HERS, {"namespace": "users/bob", "subjects": ["bob"]}):
            with suppress(unghost.WriteRefused):
                memory.write("drink", "Green tea", **names)
        spared = ["alice", "bob"] if by == "the same memory" else [] if "everywhere" in scope else ["bob"]
        assert list(contents(memory)) == [f"users/{name}/drink" for name in spared]


@pytest.mark.parametrize("by", ["the same memory", "another process"])
def test_a_redaction_that_found_no_such_field_yet(home, elsewhere, by):
    def embed(texts):
        if "0142" in texts[0]:
            assert (memory if by == "the same memory" else elsewhere).redact("card", "phone").status == "absent"
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory:
        memory.write("card", {"name": "Odile"})
        with pytest.raises(unghost.WriteRefused):
            memory.write("card", {"name": "Odile", "phone": "303-555-0142"})
        assert memory.read("card") == {"name": "Odile"}


def test_an_update_without_the_text_follows_the_redaction_of_its_record(home):
    def embed(texts):
        if texts == ["Green tea"]:
            assert memory.forget_mentions("Alder Lane", everywhere=True).count == 1
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory:
        for value in ("Lives on Alder Lane", "Green tea"):
            memory.write("note", value)
        assert memory.read("note") == "Green tea"


def test_a_write_that_only_waited_for_another_processs_search(memory, elsewhere, monkeypatch):
    now, writes = [0.0], []
    for module in ("memory", "erasure.forget", "erasure.late_writes"):
        monkeypatch.setattr(f"unghost.store.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))

    def while_searching(storage):
        now[0] += 1
        writes.append(pool.submit(memory.write, "drink", "Green tea", **HERS))
        until(lambda: all_marked(1))
        now[0] += 1

    monkeypatch.setattr("unghost.store.erasure.attribution.catch_up", while_searching)
    with ThreadPoolExecutor(1) as pool:
        elsewhere.forget_mentions("Alder Lane", everywhere=True)
    assert writes[0].result().version == 1


def test_a_slow_list_of_items(memory, elsewhere):
    def items():
        yield "note", "Lives in Denver"
        elsewhere.forget_subject("alice")

    with pytest.raises(unghost.WriteRefused):
        memory.write_many(items(), **HERS)
    assert contents(memory) == {}


@each_forget
def test_a_write_after_the_forget_is_a_new_record(home, elsewhere, forget):
    with unghost.open(home, embed=lambda texts: [[1.0, 0.0]] * len(texts)) as memory:
        for value in ("before", "after"):
            forget(elsewhere)
            memory.write("note", value, **HERS)
        assert contents(memory) == {"users/alice/note": "after"}


@each_forget
def test_writes_that_wait_for_the_lock(memory, elsewhere, forget):
    """The first waits for the other process, and the next two for the first."""
    with ThreadPoolExecutor(3) as pool:
        with elsewhere._home.keep_locked():
            writes = []
            for names in (HERS, HERS, {"subjects": ["bob"]}):
                writes.append(pool.submit(memory.write, "note", "text", **names))
                until(lambda: all_marked(len(writes)))
            forget(elsewhere)
        assert [type(write.exception()) for write in writes] == [unghost.WriteRefused] * 2 + [type(None)]
    assert contents(memory) == {"note": "text"}


@pytest.mark.parametrize("by", ["the same process", "another process"])
def test_an_async_write_that_waits_for_a_thread(memory, home, elsewhere, by):
    async def main():
        async with unghost.aopen(home) as opened:
            busy, free = await busy_writers()
            hers = asyncio.create_task(opened.write("note", "text", **HERS))
            his = asyncio.create_task(opened.write_many([("note", "text")], subjects=["bob"]))
            await asyncio.sleep(0)
            while by == "another process" and not all_marked(2):
                await asyncio.sleep(0.005)
            (memory if by == "the same process" else elsewhere).forget_subject("alice")
            free.set()
            return await asyncio.gather(hers, his, busy, return_exceptions=True)

    assert isinstance(asyncio.run(asyncio.wait_for(main(), WAIT))[0], unghost.WriteRefused)
    assert contents(memory) == {"note": "text"}
    assert late_writes.under_way == {}


def test_an_async_write_that_races_a_forget(memory, home):
    async def main():
        async with unghost.aopen(home) as opened:
            for _ in range(40):
                write = asyncio.create_task(opened.write("note", "text", **HERS))
                await asyncio.sleep(0)
                await opened.forget_subject("alice")
                with suppress(unghost.WriteRefused):
                    await write
                assert await opened.records() == []

    asyncio.run(main())


def test_an_integration_may_forget_a_name_and_write_it_again(memory, elsewhere):
    home, note = Extension(memory), draft("note", "text", "users/alice", subjects=["alice"])
    with home.writing():
        memory.forget("note", namespace="users/alice")
        home.put([note])
        elsewhere.forget_subject("alice")
        with pytest.raises(unghost.WriteRefused):
            home.put([note])
    assert contents(memory) == {}
