"""`forget_mentions` over a whole store, each run in a process of its own on a fresh copy of the home.

The time includes opening the home. The memory is the peak of the whole process.
"""

import argparse
import json
import os
import platform
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import peak

import unghost

USERS = 100
WORDS = ["the", "a", "of", "and", "to", "meeting", "budget", "prefers", "coffee", "Tuesday", "8:50", "café", "call"]
NAME, PHONE, COMMON = "Odile Marchetti", "+1 303 555 0142", "Harbour Street"
OTHERS = [f"Customer {number:04d}" for number in range(999)]


def record(number, chance):
    """One in 1,000 has the name, one in 1,000 the phone number, and one in 10 the street."""
    words = chance.choices(WORDS, k=36)
    said = {1: "odile_marchetti", 2: "(303) 555-0142"}.get(number % 1000) or (COMMON if number % 10 == 0 else "")
    words.insert(chance.randrange(len(words)), said)
    user = f"user-{number % USERS}"
    value = {"text": " ".join(words), "turn": number}
    return {"key": f"key-{number}", "value": value, "namespace": ("users", user), "subjects": [user]}


def fill(home, count):
    chance = random.Random(0)
    with unghost.open(home) as memory:
        for start in range(0, count, 10_000):
            memory.write_many([record(number, chance) for number in range(start, min(start + 10_000, count))])


def forget(home, texts):
    began, cpu = time.perf_counter(), time.process_time()
    with unghost.open(home) as memory:
        receipt = memory.forget_mentions(texts, everywhere=True)
    print(json.dumps([receipt.status, receipt.count, time.perf_counter() - began, time.process_time() - cpu, peak()]))


def measure(home, title, texts, expected):
    copy = shutil.copytree(home, home.with_name("copy"))
    command = [sys.executable, __file__, "--child", copy]
    ran = subprocess.run(command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True)
    status, count, seconds, cpu, most = json.loads(ran.stdout)
    assert (status, count) == ("erased", expected), (status, count)
    print(f"| {title} | {count:,} | {seconds:.1f} s | {cpu:.1f} s | {most / 1e6:,.0f} MB |", flush=True)
    shutil.rmtree(copy)


def compare(home, count):
    fill(home, count)
    names, phones, streets = len(range(1, count, 1000)), len(range(2, count, 1000)), len(range(0, count, 10))
    print(f"| mentions in {count:,} records | redacted | time | CPU | peak |")
    print("|---" * 5 + "|")
    measure(home, "a name and a phone number", [NAME, PHONE], names + phones)
    measure(home, "1,000 names", [NAME, *OTHERS], names)
    measure(home, "a text in every tenth record", [COMMON], streets)
    with unghost.open(home) as memory:
        memory.write_many([record(number, random.Random(number)) for number in range(5, count, 10)])
    measure(home, "a name, after a tenth of the records were updated", [NAME], names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return forget(options.child, json.load(sys.stdin))
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}\n"
    )
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as folder:
        return compare(Path(folder) / "home", options.records)


if __name__ == "__main__":
    main()
