"""What a long job makes a writer wait, and what a search or a listing costs in a larger home.

With --cluster, it runs on PostgreSQL and Vault behind a 10 ms round trip, and needs PYTHONPATH=tests.
"""

import argparse
import io
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import suppress
from functools import partial

os.environ.update(LANGSMITH_TRACING="false")

from measuring import timed

import unghost
from unghost.integrations.langgraph import UnghostStore

ROUNDS, USERS, BATCH = 3, 100, 20_000


def imported(memory, **fields):
    line = {"value": {"text": "likes green tea"}, "namespace": ["batch"]} | fields
    source = "".join(json.dumps(line | {"key": f"k{n}"}) + "\n" for n in range(BATCH))
    return partial(memory.import_file, io.BytesIO(source.encode()), namespace=os.urandom(4).hex())


def large_forget(memory):
    (job := imported(memory))()
    return partial(memory.forget_namespace, job.keywords["namespace"])


def large_sweep(memory):
    imported(memory, ttl="1s")()
    time.sleep(1)
    return memory.sweep


JOBS = {  # Each prepares a job, and returns it.
    "`doctor`": lambda memory: memory.doctor,
    "`receipts`": lambda memory: memory.receipts,
    "a forget of mentions that finds none": lambda memory: partial(
        memory.forget_mentions, "Zelda Quill", everywhere=True
    ),
    f"a sweep of {BATCH:,} records": large_sweep,
    f"a forget of {BATCH:,} records": large_forget,
    f"an import of {BATCH:,} records": imported,
}


def fill(memory, numbers):
    for start in range(numbers.start, numbers.stop, 2000):
        memory.write_many(
            {
                "key": f"k{n}",
                "value": {"text": f"Note {n}: likes green tea"},
                "namespace": ["users", f"user-{n % USERS}"],
                "subjects": [f"person-{n // 100}"],
            }
            for n in range(start, start + 2000)
        )


def first_and_second(opening, call):
    """Return the milliseconds of a call in a memory that was just opened, and of the same call after a write."""

    def once():
        with opening() as memory:
            first = timed(call, memory)[0]
            memory.write("k0", {"text": "tea"}, namespace="users/user-0")
            return first, timed(call, memory)[0]

    return [1000 * statistics.median(each) for each in zip(*(once() for _ in range(9)), strict=True)]


CALLS = {
    "a search by a subject of 100 records": lambda memory: memory.search("tea", subject="person-7"),
    "`list_namespaces(limit=10)`": lambda memory: UnghostStore(memory, subjects=[]).list_namespaces(limit=10),
    "`records(limit=10)`": lambda memory: memory.records(limit=10),
    "`subjects(limit=10)`": lambda memory: memory.subjects(limit=10),
    "`count()`": lambda memory: memory.count(),
    "`count(subject=...)` of 100 records": lambda memory: memory.count(subject="person-7"),
}


def write(memory):
    with suppress(unghost.WriteRefused):  # It waited behind a forget of mentions in another process.
        memory.write("beat", 1)


def keep_writing(opening, ready, stop, longest):
    with opening() as memory:
        while not stop.is_set():
            longest.value = max(longest.value, timed(write, memory)[0])
            ready.set()
            time.sleep(0.005)


def wait_during(job, opening):
    spawn = multiprocessing.get_context("spawn")
    ready, stop, longest = spawn.Event(), spawn.Event(), spawn.Value("d")
    writer = spawn.Process(target=keep_writing, args=(opening, ready, stop, longest))
    writer.start()
    ready.wait()
    longest.value = 0
    took, _ = timed(job)
    stop.set()
    writer.join()
    assert writer.exitcode == 0
    return took, longest.value


def measure(filling, opening, size):
    times = {name: [] for name in CALLS}
    with filling() as memory:
        for numbers in (range(size // 10), range(size // 10, size)):
            fill(memory, numbers)
            for name, call in CALLS.items():
                times[name].append(first_and_second(opening, call))
        for number in range(size - size // 100, size):
            memory.forget(f"k{number}", namespace=["users", f"user-{number % USERS}"])
    print(f"| call | among {size // 10:,} | among {size:,} | ratio |\n|---|---|---|---|")
    for name, sizes in times.items():
        for which, small, large in zip(("first", "again"), *sizes, strict=True):
            print(f"| {name}, {which} | {small:.1f} ms | {large:.1f} ms | {large / small:.1f} |")
    print("\n| job | takes | a write's longest wait | share |\n|---|---|---|---|")
    with opening() as memory:
        for name, prepare in JOBS.items():
            rounds = [wait_during(prepare(memory), opening) for _ in range(ROUNDS)]
            took, waited = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {took:.2f} s | {waited:.2f} s | {waited / took:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true")
    if parser.parse_args().cluster:
        from cluster import started

        with started(".") as servers:
            measure(*(partial(unghost.open, at.home, keys=at.keys) for at in servers), 40_000)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(*[partial(unghost.open, f"{folder}/home")] * 2, 200_000)


if __name__ == "__main__":
    main()
