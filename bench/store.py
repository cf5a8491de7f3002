"""unghost beside other stores, and beside itself with far more records.

They take turns in short rounds, so that a slow moment of the disk hits all of them.
"""

import random
import statistics
from contextlib import ExitStack

from contenders import STORES, as_imported, ours, record
from measuring import timed

import unghost

ROUND, SAMPLES, OPENINGS = 100, 2000, 200


def medians(work):
    """In microseconds, for each pair of a call and the numbers of its records."""
    taken = [[] for _ in work]
    for start in range(0, len(work[0][1]), ROUND):
        for (call, numbers), samples in zip(work, taken, strict=True):
            samples += [timed(call, *record(number))[0] for number in numbers[start : start + ROUND]]
    return [statistics.median(samples) * 1e6 for samples in taken]


def beside_others(folder, call, numbers):
    """Each store's median for this call. Each has a folder of its name, and is closed afterwards."""
    with ExitStack() as stack:
        for name in STORES:
            (folder / name).mkdir(exist_ok=True)
        stores = [stack.enter_context(opened(folder / name)) for name, opened in STORES.items()]
        return dict(zip(STORES, medians([(store[call], numbers) for store in stores]), strict=True))


def beside_itself(folder, counts):
    """For each call, the median at each of these sizes."""
    homes = [folder / f"home-{count}" for count in counts]
    for home, count in zip(homes, counts, strict=True):
        with unghost.open(home) as memory:
            for start in range(0, count, 10_000):
                memory.write_many(map(as_imported, range(start, min(start + 10_000, count))))
    added = [range(count, count + SAMPLES) for count in counts]
    old = [random.Random(0).sample(range(count), SAMPLES) for count in counts]
    with ExitStack() as stack:
        stores = [ours(stack.enter_context(unghost.open(home))) for home in homes]
        work = {"write": added, "read": old, "forget": old}
        found = {
            call: medians([(store[call], own) for store, own in zip(stores, numbers, strict=True)])
            for call, numbers in work.items()
        }
    rounds = [[timed(lambda home: unghost.open(home).close(), home)[0] for home in homes] for _ in range(OPENINGS)]
    return found | {"open": [statistics.median(samples) * 1e6 for samples in zip(*rounds, strict=True)]}
