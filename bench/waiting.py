"""What a long job makes a writer wait, and what a search by subject costs in a larger home. In a folder."""

import multiprocessing
import statistics
import tempfile
import time
from contextlib import suppress

from measuring import timed

import unghost

SMALL, LARGE, ROUNDS = 20_000, 200_000, 3
JOBS = {
    "doctor": lambda memory: memory.doctor(),
    "receipts": lambda memory: memory.receipts(),
    "a mentions forget": lambda memory: memory.forget_mentions("Zelda Quill", everywhere=True),
}


def fill(memory, numbers):
    for start in range(numbers.start, numbers.stop, 10_000):
        memory.write_many(
            {"key": f"k{n}", "value": f"Note {n}: likes green tea", "subjects": [f"user-{n // 100}"]}
            for n in range(start, start + 10_000)
        )


def first_search(home):
    with unghost.open(home) as memory:
        return timed(memory.search, "tea", subject="user-7")[0]


def write(memory):
    with suppress(unghost.WriteRefused):  # It waited behind a forget of mentions in another process.
        memory.write("beat", 1)


def keep_writing(home, ready, stop, longest):
    with unghost.open(home) as memory:
        while not stop.is_set():
            longest.value = max(longest.value, timed(write, memory)[0])
            ready.set()
            time.sleep(0.005)


def wait_during(job, memory, home):
    spawn = multiprocessing.get_context("spawn")
    ready, stop, longest = spawn.Event(), spawn.Event(), spawn.Value("d")
    writer = spawn.Process(target=keep_writing, args=(home, ready, stop, longest))
    writer.start()
    ready.wait()
    longest.value = 0
    took, _ = timed(job, memory)
    stop.set()
    writer.join()
    assert writer.exitcode == 0
    return took, longest.value


def main():
    with tempfile.TemporaryDirectory() as folder, unghost.open(home := f"{folder}/home") as memory:
        searches = []
        for numbers in (range(SMALL), range(SMALL, LARGE)):
            fill(memory, numbers)
            searches.append(statistics.median(first_search(home) for _ in range(9)))
        small, large = (f"{1000 * each:.1f} ms" for each in searches)
        print(f"A first search by subject: {small} among {SMALL:,} records, and {large} among {LARGE:,}.\n")
        for number in range(LARGE - 2000, LARGE):
            memory.forget(f"k{number}")
        print("| job | takes | a write's longest wait | share |\n|---|---|---|---|")
        for name, job in JOBS.items():
            rounds = [wait_during(job, memory, home) for _ in range(ROUNDS)]
            took, waited = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {took:.2f} s | {waited:.2f} s | {waited / took:.2f} |")


if __name__ == "__main__":
    main()
