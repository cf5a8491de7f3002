"""What keys in a bucket cost, on SeaweedFS behind an added round trip, beside keys in a folder.

The data is in SQLite for both, and they take turns call by call. Run it with PYTHONPATH=tests.
"""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from contenders import as_imported, record
from measuring import timed

import unghost
from unghost.keyring.bucket.api import Api

from support import bucket
from support.latency import delayed

ROUND_TRIP = 0.02
RECORDS = 10_000
BACKGROUND = ("unghost-keys-labels", "unghost-keys-head")
requests = defaultdict(int)


def counting(api, *arguments, real=Api._request):
    requests[threading.current_thread().name in BACKGROUND] += 1
    return real(api, *arguments)


def write(memory, number):
    namespace, key, value = record(number)
    memory.write(key, value, namespace=namespace, subjects=[namespace[-1]])


def read(memory, number):
    namespace, key, _ = record(number)
    assert memory.read(key, namespace=namespace)


def forget(memory, number):
    namespace, key, _ = record(number)
    assert memory.forget(key, namespace=namespace).status == "erased"


def new_person(memory, number):
    memory.write("k", number, namespace=("users", f"new-{number}"), subjects=[f"new-{number}"])


def forget_person(memory, number):
    assert memory.forget_subject(f"new-{number}").status == "erased"


def drop_cache(memory):
    memory._home.read(lambda storage: (storage.keyring.drop_cache(), storage.cache.clear()))


JOBS = {  # With the numbers that it is called on, and what is done before each call.
    "a write": (write, range(RECORDS, RECORDS + 3000), None),
    "a write for a new person": (new_person, range(40), None),
    "a warm read": (read, range(RECORDS, RECORDS + 3000), None),
    "a cold read": (read, range(5000, RECORDS, 125), drop_cache),
    "a forget of a record": (forget, range(0, RECORDS, 250), None),
    "a forget of a new person": (forget_person, range(40), None),
}


def measure(memories, call, numbers, prepare):
    """Return each memory's median in milliseconds, and its mean number of requests."""
    times, sent = defaultdict(list), defaultdict(int)
    for number in numbers:
        for name, memory in memories.items():
            if prepare:
                prepare(memory)
            before = requests[False]
            times[name].append(timed(call, memory, number)[0])
            sent[name] += requests[False] - before
    return {name: (statistics.median(times[name]) * 1e3, sent[name] / len(numbers)) for name in memories}


def main():
    Api._request = counting
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(bucket.seaweedfs(folder.absolute()))
        os.environ.update(bucket.environment(stack.enter_context(delayed(server.port, ROUND_TRIP))))
        places = {
            "folder": None,
            "bucket": f"s3://{server.new_bucket()}/keys?snapshots=none",
            "versioned bucket": f"s3://{server.new_bucket(versioned=True)}/keys?snapshots=none",
        }
        memories = {name: stack.enter_context(unghost.open(folder / name, keys=keys)) for name, keys in places.items()}
        for memory in memories.values():
            memory.write_many(map(as_imported, range(RECORDS)))
        print("| median, and mean requests | " + " | ".join(memories) + " |\n" + "|---" * 4 + "|")
        began, before = time.monotonic(), requests[True]
        for job, how in JOBS.items():
            cells = [
                f"{ms:.3g} ms" + f", {sent:.2g}" * bool(places[name])
                for name, (ms, sent) in measure(memories, *how).items()
            ]
            print(f"| {job} | {' | '.join(cells)} |")
        print(
            f"\nIn the background: {(requests[True] - before) / 2 / (time.monotonic() - began):.1f} requests a second."
        )


if __name__ == "__main__":
    main()
