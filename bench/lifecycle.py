"""What a large forget and a sweep cost, as the store grows."""

import argparse
import statistics
import tempfile
from pathlib import Path

from measuring import timed

import unghost

SUBJECT = 10_000
ROUNDS = 5


class Clock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now


def fill(memory, name, count, **options):
    for start in range(0, count, 10_000):
        numbers = range(start, min(start + 10_000, count))
        items = [(f"{name}-{number}", {"text": f"{number:08d} ".ljust(189, "x")}) for number in numbers]
        memory.write_many(items, namespace=("users", name), subjects=[name], **options)


def forget_subject(memory):
    fill(memory, "leaver", SUBJECT)
    taken, receipt = timed(memory.forget_subject, "leaver")
    assert (receipt.status, receipt.count) == ("erased", SUBJECT)
    return taken


def forget_beside_a_hold(memory):
    """Each record must then be opened, to see whether the hold covers it."""
    hold = memory.hold(subject="somebody else")
    taken = forget_subject(memory)
    memory.release(hold)
    return taken


def sweep(memory, clock, count):
    fill(memory, "brief", count, ttl="1h")
    clock.now += 3600
    taken, result = timed(memory.sweep)
    assert result.expired == count
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    print("| other records | forget a subject of 10,000 | with a hold elsewhere | sweep 0 | sweep 100 | sweep 1,000 |")
    print("|---" * 6 + "|")
    for stored in (1_000, 100_000):
        with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as folder:
            clock = Clock()
            with unghost.open(Path(folder) / "home", clock=clock) as memory:
                fill(memory, "stayer", stored, ttl="1y")
                rounds = [
                    [forget_subject(memory), forget_beside_a_hold(memory)]
                    + [sweep(memory, clock, count) for count in (0, 100, 1_000)]
                    for _ in range(ROUNDS)
                ]
        cells = " | ".join(f"{statistics.median(column) * 1000:,.1f} ms" for column in zip(*rounds, strict=True))
        print(f"| {stored:,} | {cells} |")


if __name__ == "__main__":
    main()
