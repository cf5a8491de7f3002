"""unghost beside LangGraph's SqliteStore, in one run, both syncing at every commit.

The peer runs as it ships, with a rollback journal, and again with SQLite's WAL switched on.
The stores take turns in short rounds, so that a slow moment of the disk hits both.
"""

import argparse
import json
import os
import platform
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

os.environ["LANGSMITH_TRACING"] = "false"

from langgraph.store.sqlite import SqliteStore

import unghost

ROUND = 100
USERS = 100
AIMS = {"write": 0.5, "read": 1.5, "forget": 1.2}

# Reports its own peak: a child's `ru_maxrss` starts from that of the process that spawned it.
IMPORTER = """
import atexit, re, resource, sys
from pathlib import Path
from unghost.cli import main

def peak():
    status = Path("/proc/self/status")
    if status.exists():
        print(int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) * 1024)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

atexit.register(peak)
main()
"""


def record(number):
    return ("users", f"user-{number % USERS}"), f"key-{number}", {"text": f"{number:08d} ".ljust(189, "x")}


def ours(memory):
    def forget(namespace, key, value):
        assert memory.forget(key, namespace=namespace).status == "erased"

    def read(namespace, key, value):
        assert memory.read(key, namespace=namespace) == value

    def write(namespace, key, value):
        memory.write(key, value, namespace=namespace, subjects=namespace[1:])

    return {"write": write, "read": read, "forget": forget}


def peer(store):
    store.conn.execute("PRAGMA synchronous = FULL")
    store.conn.execute("PRAGMA fullfsync = ON")
    store.setup()

    def read(namespace, key, value):
        assert store.get(namespace, key).value == value

    return {
        "write": store.put,
        "read": read,
        "forget": lambda namespace, key, value: store.delete(namespace, key),
    }


def medians(calls, numbers):
    taken = [[] for _ in calls]
    for start in range(0, len(numbers), ROUND):
        for call, samples in zip(calls, taken, strict=True):
            for arguments in map(record, numbers[start : start + ROUND]):
                began = time.perf_counter()
                call(*arguments)
                samples.append(time.perf_counter() - began)
    return [statistics.median(samples) * 1e6 for samples in taken]


def compare(folder, count):
    shuffled = random.Random(0).sample(range(count), count)
    work = {"write": list(range(count)), "read": shuffled, "forget": shuffled[: count // 5]}
    print(f"| median at {count:,} records | unghost | SqliteStore | ratio | aim | with WAL | ratio |")
    print("|---" * 7 + "|")
    with (
        unghost.open(folder / "home") as memory,
        SqliteStore.from_conn_string(str(folder / "peer.db")) as shipped,
        SqliteStore.from_conn_string(str(folder / "peer-wal.db")) as tuned,
    ):
        tuned.conn.execute("PRAGMA journal_mode = WAL")
        stores = [ours(memory), peer(shipped), peer(tuned)]
        for name, numbers in work.items():
            mine, theirs, wal = medians([store[name] for store in stores], numbers)
            print(
                f"| {name} | {mine:,.0f} µs | {theirs:,.0f} µs | {mine / theirs:.2f} | {AIMS[name]} "
                f"| {wal:,.0f} µs | {mine / wal:.2f} |"
            )


def bulk_import(folder, count):
    source = folder / "lines.jsonl"
    with source.open("w") as file:
        for namespace, key, value in map(record, range(count)):
            print(
                json.dumps({"key": key, "value": value, "namespace": namespace, "subjects": namespace[1:]}),
                file=file,
            )
    command = [sys.executable, "-c", IMPORTER, "import", source, "--home", folder / "imported", "--json"]
    began = time.perf_counter()
    *result, peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rate = json.loads("".join(result))["imported"] / (time.perf_counter() - began)
    print(f"\n`unghost import` of {count:,} lines: {rate:,.0f} a second, peak {int(peak) / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--lines", type=int, default=200_000)
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"langgraph-checkpoint-sqlite {version('langgraph-checkpoint-sqlite')}\n"
    )
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as folder:
        compare(Path(folder), options.records)
        bulk_import(Path(folder), options.lines)


if __name__ == "__main__":
    main()
