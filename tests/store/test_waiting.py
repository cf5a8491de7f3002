"""Who waits for whom: readers for nobody, writers for no long read, and nobody for ever."""

import asyncio
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import unghost
from unghost.extension import Extension
from unghost.ledger import receipts
from unghost.store import key_scan, read, waits, workers, write
from unghost.store.erasure import mentions

from support import sql
from support.sides import needs_folder, on_server
from support.threads import WAIT, busy_writers, stopped


@pytest.fixture
def filled(memory):
    memory.write_many([(f"k{n}", {"text": f"tea {n}", "n": n}) for n in range(600)], namespace="large")
    memory.write("k", "tea", namespace="small", subjects=["ann"])
    memory.forget("k0", namespace="large")
    return memory


def test_a_reader_does_not_wait_for_a_writer_of_its_own_process(filled):
    with stopped(lambda: filled.write("new", "tea", namespace="small"), write, "put_all"):
        assert filled.read("k", namespace="small") == "tea"
        assert [len(filled.records("small")), len(filled.search("tea", namespace="small"))] == [1, 1]
    assert len(filled.search("tea", namespace="small")) == 2


@pytest.mark.parametrize(
    ("job", "at"),
    [
        (lambda memory: memory.doctor(), (read, "open_row")),
        (lambda memory: memory.receipts(), (receipts, "from_stored")),
        (lambda memory: memory.export(), (read, "open_kept")),
        (lambda memory: memory.records(), (read, "to_record")),
        (lambda memory: memory.search("tea", namespace="large"), (read, "open_row")),
    ],
    ids=["doctor", "receipts", "export", "records", "first search"],
)
def test_a_long_read_holds_up_nobody(filled, other, job, at):
    with stopped(lambda: job(filled), *at):
        for number, client in enumerate((filled, other)):
            client.write(f"new{number}", "tea", namespace="small")
        assert filled.forget_subject("ann").status == "erased"
        assert len(filled.search("tea", namespace="small")) == 2


@pytest.mark.parametrize(
    "listing",
    [
        lambda memory: [(each["key"], each["value"]) for each in memory.export(namespace="large")],
        lambda memory: [(each.key, each.value) for each in memory.records("large")],
        lambda memory: [(each.key, each.value) for each in memory.search(namespace="large", limit=None)],
    ],
    ids=["export", "records", "first search"],
)
def test_a_record_that_gets_a_new_key_during_a_listing_is_not_missed(filled, listing):
    with stopped(lambda: listing(filled), read, "open_row") as listed:
        filled.redact("k500", "text", namespace="large")
        filled.forget("k501", namespace="large")
    found = dict(listed.result())
    # Keys in Vault are cached for the call, so it may give all as it was when it began.
    assert (len(found), found["k500"]) in [
        (598, {"n": 500}),
        *[(599, {"text": "tea 500", "n": 500})] * on_server("keys"),
    ]
    assert [each.key for each in filled.search("500 501", namespace="large")] == ["k500"]


@pytest.mark.parametrize("where", [{"everywhere": True}, {"namespace": "large"}, {"subject": "cy"}], ids=str)
def test_a_forget_of_mentions_searches_without_the_lock_and_then_all_that_has_changed(
    memory, other, monkeypatch, where
):
    monkeypatch.setattr(mentions, "_FEW", 10)
    place = {"namespace": "large", "subjects": ["cy"]}
    memory.write_many([("early", "Zelda Quill"), *((f"k{n}", "tea") for n in range(20))], **place)
    with stopped(lambda: memory.forget_mentions("Zelda Quill", **where), read, "open_kept") as forgotten:
        other.write_many([("new", "Zelda Quill"), ("k1", "Zelda Quill"), ("k2", "Zelda Quill")], **place)
        memory.write("k2", "tea", **place)  # A backup may have its version in between.
        keys = {each.key: each.ref.id for each in memory.records()}
    assert forgotten.result().status == "erased"
    assert {each.key for each in memory.records() if each.ref.id != keys[each.key]} == {"early", "new", "k1", "k2"}
    assert "Zelda" not in str(memory.export())


@needs_folder("keys", "Pages in Vault are all scanned, for their older versions")
def test_a_check_scans_only_the_slots_in_doubt_under_the_lock_and_mends_them(filled, home, monkeypatch):
    compared, real = [], key_scan._compare
    monkeypatch.setattr(key_scan, "_compare", lambda *given: (compared.extend(given[2]), real(*given)))
    assert (all(each.ok for each in filled.doctor()), compared) == (True, [])
    sql(home, "DELETE FROM tombstones")
    sql(home, "DELETE FROM records WHERE slot = 300")
    filled.doctor()
    assert len(compared) == 2
    assert sql(home, "SELECT version FROM records WHERE slot = 300") == [(0,)]
    assert sql(home, "SELECT count(*) FROM tombstones") == [(1,)]


def test_a_check_that_forgets_overtake_finds_no_damage(filled):
    with stopped(filled.doctor, read, "open_row") as checked:
        filled.forget_namespace("large")
    assert [each for each in checked.result() if not each.ok] == []


def test_a_search_by_subject_opens_only_that_persons_records(filled, monkeypatch):
    filled.write("k7", "tea", namespace="large", subjects=["ann"])
    rows, real = [], read.open_row
    monkeypatch.setattr(read, "open_row", lambda storage, row, *key: rows.append(row) or real(storage, row, *key))
    assert [each.key for each in filled.search("tea", subject="ann", namespace="large")] == ["k7"]
    assert len(rows) == 1
    assert len(filled.search("tea", subject="ann")) == 2
    filled.write("k8", "tea", namespace="large", subjects=["ann"])
    filled.write("k2", "tea", namespace="small", subjects=["ann"])
    assert {each.key for each in filled.search("tea", subject="ann", namespace="large")} == {"k7", "k8"}
    assert filled.search("tea", subject="bob") == []


# Async calls


def test_an_async_embedder_may_use_the_loops_own_threads(home):
    async def embed(texts):
        return await asyncio.to_thread(lambda: [[1.0, len(text)] for text in texts])

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with unghost.aopen(home, embed=embed) as memory:
            return await asyncio.gather(*(memory.write(f"k{n}", "tea") for n in range(workers.THREADS + 8)))

    assert len(asyncio.run(asyncio.wait_for(main(), WAIT))) == workers.THREADS + 8


def test_an_async_embedder_may_await_the_memory_however_many_calls_wait_for_it(home):
    async def main():
        all_there = asyncio.Barrier(workers.THREADS)

        async def embed(texts):
            await all_there.wait()
            return [[1.0, await memory.read("weight") or 0] for _ in texts]

        async with unghost.aopen(home, embed=embed) as memory:
            return await asyncio.gather(*(memory.search("tea") for _ in range(workers.THREADS)))

    assert asyncio.run(asyncio.wait_for(main(), WAIT)) == [[]] * workers.THREADS


def test_an_async_read_does_not_queue_behind_writes(home, filled):
    async def main():
        async with unghost.aopen(home) as memory:
            busy, free = await busy_writers()
            found = await memory.read("k", namespace="small")
            free.set()
            return found, set(await busy)

    assert asyncio.run(main()) == ("tea", {True})


# Interrupts


def interrupted(call, point):
    """Raise where a signal's handler can run: as a function begins, or as one in C returns."""
    points = count()

    def strike(frame, event, argument):
        # An interrupt inside `threading` can leave a condition locked, as that of the HTTP client's pool.
        if event in ("call", "c_return") and frame.f_globals is not vars(threading) and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return next(points) > point  # Python drops an exception that a finaliser raises.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("call", "step"),
    [
        (lambda memory, n: memory.write(f"k{n}", "tea"), 1),
        (lambda memory, n: memory.read("kept"), 1),
        (lambda memory, n: memory.search("tea", namespace="none"), 3),
        (lambda memory, n: memory.forget(f"gone{n}"), 7),
    ],
    ids=["write", "read", "search", "forget"],
)
def test_an_interrupt_at_any_instant_leaves_no_lock_held(memory, other, call, step):
    call(memory, -1)
    with ThreadPoolExecutor(1) as pool:
        for point in count(0, step * (29 if on_server("keys") or on_server("data") else 1)):
            memory.write_many([("kept", point), (f"gone{point}", point)])
            if not (kept := interrupted(lambda: call(memory, point), point)):  # noqa: B023
                break
            locked = other._home.if_free(lambda storage: False) is None
            other._home._patient_from = 0
            assert not locked, (point, kept)
            assert pool.submit(memory._home.if_free, lambda storage: "free").result(WAIT) == "free", point
            assert memory.read("kept") == point
    assert point > 10
    assert [each for each in memory.doctor() if not each.ok] == []


# Long waits


@pytest.mark.parametrize("holder", ["thread", "client"])
def test_a_long_wait_says_who_holds_the_lock(memory, other, monkeypatch, holder):
    monkeypatch.setattr(waits, "LONG", 0.01)
    said, warned = [], threading.Event()
    monkeypatch.setattr(
        logging.getLogger("unghost"), "warning", lambda text, *parts: (said.append(text % parts), warned.set())
    )
    with ThreadPoolExecutor(1) as pool, Extension(memory if holder == "thread" else other).locked():
        pool.submit(memory.write, "k", 1)
        assert warned.wait(WAIT)
    process = f"process {os.getpid()}" if sys.platform == "linux" else "another process"
    client = "the server's session" if on_server("data") and on_server("keys") else process
    assert f"which {'this process' if holder == 'thread' else client}" in said[0]
    assert memory.read("k") == 1
