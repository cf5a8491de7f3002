"""What an update costs, beside another checkout's: `python bench/update.py --against OTHER/src`.

An update hashes the words that it takes out. Instructions are counted with callgrind, if it is installed, since a
clock on a busy machine cannot tell a tenth. They leave out the kernel's work, which is the same for both.
"""

import argparse
import json
import os
import platform
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from importlib import import_module
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
LATIN, CYRILLIC = "abcdefghijklmnopqrstuvwxyz", "".join(map(chr, range(0x430, 0x450)))
UPDATES = 60
BATCHED = "200 bytes, all new, in one `write_many`"


@cache
def vocabulary(letters):
    chance = random.Random(0)
    return ["".join(chance.choices(letters, k=chance.randint(2, 8))) for _ in range(600)]


def prose(chance, size, letters=LATIN):
    """Return about so many bytes of words, from a vocabulary of 600."""
    return " ".join(chance.choices(vocabulary(letters), k=size // len(f"{letters[:5]} ".encode())))


@cache
def workloads():
    """Return by title the records of each workload, and the versions that each of them goes through."""
    chance, document = random.Random(0), prose(random.Random(1), 100_000)
    profile = {f"field {number}": prose(chance, 60) for number in range(25)}

    def once(make):
        return [[make(), make()] for _ in range(UPDATES)]

    def often(make):
        return [[make(number) for number in range(UPDATES + 1)]]

    return {
        "a time zone": often(lambda number: ["America/Denver", "Europe/Oslo"][number % 2]),
        "200 bytes, all new": once(lambda: {"text": prose(chance, 200)}),
        "200 bytes, all new, again and again": often(lambda _: {"text": prose(chance, 200)}),
        BATCHED: once(lambda: {"text": prose(chance, 200)}),
        "200 bytes of Russian, all new": once(lambda: {"text": prose(chance, 200, CYRILLIC)}),
        "600 bytes, all new": once(lambda: {"text": prose(chance, 550)}),
        "2 kB, all new": once(lambda: {"text": prose(chance, 2000)}),
        "2 kB, two fields changed": often(lambda n: {"turn": n, **profile, "at": f"2026-03-04T10:{n % 60:02}:07"}),
        "10 kB, all new": once(lambda: {"text": prose(chance, 10_000)}),
        "100 kB, a line added": often(lambda number: document + " And more." * number),
    }


def opened(source, home):
    """Open a home with the unghost of this source folder, and load all that its writes need."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "unghost"]:
        del sys.modules[name]
    sys.path.insert(0, str(source))
    memory = import_module("unghost").open(home)
    for warm in ("", "ж"):
        memory.write("warm", warm)
    return memory


def run(sources, folder, loads):
    """Return for each workload the median seconds of an update in each source. They take turns at every update.

    Callgrind starts a new count at each `getppid`.
    """
    memories, medians = [opened(source, Path(folder, f"home-{at}")) for at, source in enumerate(sources)], {}
    for title, records in loads.items():
        where, taken = {"namespace": ("users", title), "subjects": ["alice"]}, [[] for _ in memories]
        for memory in memories:
            memory.write_many([(str(key), versions[0]) for key, versions in enumerate(records)], **where)
        updates = [(str(key), value) for key, versions in enumerate(records) for value in versions[1:]]
        os.getppid()
        for batch in [updates] if title == BATCHED else [[update] for update in updates]:
            for memory, times in zip(memories, taken, strict=True):
                began = time.perf_counter()
                memory.write_many(batch, **where) if title == BATCHED else memory.write(*batch[0], **where)
                times.append((time.perf_counter() - began) / len(batch))
        os.getppid()
        medians[title] = [statistics.median(times) for times in taken]
    for memory in memories:
        memory.close()
    return medians


def child(sources, folder, *before):
    command = [*before, sys.executable, __file__, "--child", folder]
    given, env = json.dumps([list(map(str, sources)), workloads()]).encode(), os.environ | {"PYTHONHASHSEED": "0"}
    return json.loads(subprocess.run(command, env=env, input=given, stdout=subprocess.PIPE, check=True).stdout)


def seconds(sources, within):
    with tempfile.TemporaryDirectory(dir=within, prefix="bench-") as folder:
        return child(sources, folder)


def instructions(source, within):
    with tempfile.TemporaryDirectory(dir=within, prefix="bench-") as folder:
        counting = ["valgrind", "-q", "--tool=callgrind", "--dump-before=getppid", f"--callgrind-out-file={folder}/n"]
        titles = list(child([source], folder, *counting))
        dumps = [Path(folder, f"n.{2 * number}").read_text() for number in range(1, len(titles) + 1)]
    return {
        title: int(re.search(r"^totals: (\d+)", dump, re.M)[1]) / UPDATES
        for title, dump in zip(titles, dumps, strict=True)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="the src folder of the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs; the fastest counts")
    parser.add_argument(
        "--dir", default=".", help="where to work; tmpfs is the hardest test, since a sync is free there"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        sources, loads = json.load(sys.stdin)
        return print(json.dumps(run(sources, options.child, loads)))
    if not options.against:
        parser.error("--against is required")
    sources = (options.against, SOURCE)
    rounds = [seconds(sources, options.dir) for _ in range(options.rounds)]
    counts = [instructions(source, options.dir) for source in sources] if shutil.which("valgrind") else None
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| an update of | time there | here | ratio | instructions there | here | ratio |\n" + "|---" * 7 + "|")
    for title in rounds[0]:
        there, here = (min(each[title][side] for each in rounds) * 1e6 for side in (0, 1))
        old, new = (each[title] for each in counts) if counts else (float("nan"),) * 2
        timed = f"{there:,.0f} µs | {here:,.0f} µs | {here / there:.2f}"
        print(f"| {title} | {timed} | {old:,.0f} | {new:,.0f} | {new / old:.2f} |")
    return None


if __name__ == "__main__":
    main()
