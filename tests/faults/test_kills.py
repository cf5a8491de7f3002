"""Forked processes write, read and forget on one home, and are killed at random moments."""

import itertools
import json
import os
import random
import signal
import time

import unghost

from support import exit_code, posix_only, problems, start_child
from support.history import CLIENTS, Call, calls_in, faults, serve
from support.reader import live_keys, rows_now
from support.stores.langgraph_postgres import wait_for

KILLS = 25  # For each home.


def ordeal(folder, chance):
    home, numbers, running, rows = folder / "home", itertools.count(), {}, set()

    def start():
        log = folder / f"c{next(numbers)}.log"
        running[start_child(lambda: serve(home, None, log, memory))] = log

    def kill(child):
        del running[child]
        os.kill(child, signal.SIGKILL)
        assert exit_code(child) == -signal.SIGKILL

    with unghost.open(home) as memory:
        try:
            for _ in range(KILLS):
                memory.write("parent", 1)  # So that each child inherits an open home, with a lease.
                while len(running) < CLIENTS:
                    start()
                child, log = chance.choice(list(running.items()))
                wait_for(lambda log=log: log.exists() and log.stat().st_size > 500)
                time.sleep(chance.random() / 50)
                kill(child)
                rows |= rows_now(home / "data").keys()
        finally:
            for child in list(running):
                kill(child)
        for hold in memory.holds():
            memory.release(hold.id)
        now, left = time.monotonic(), {record.key: record.value for record in memory.records()}
        assert (memory.cases(), problems(memory)) == ([], [])
    calls, keys = calls_in(folder), live_keys(home / "keys")
    opened = (row.unseal([keys[slot] for slot in row.slots()]) for row in rows if keys.keys() >= set(row.slots()))
    values = {json.loads(payload["value"]) for payload in opened}
    last_reads = [Call("read", c.keys, now, now, left.get(*c.keys), False) for c in calls if c.name == "write"]
    assert list(faults(calls + last_reads, (values, now), [])) == []
    errors = [call for call in calls if call.failed and call.result]
    assert [call for call in errors if not ("@" in call.keys[0] and "was forgotten" in call.result)] == []
    return calls


@posix_only
def test_random_kills(tmp_path, thorough):
    calls = []
    for number in range(40 if thorough else 1):
        (folder := tmp_path / str(number)).mkdir()
        calls += ordeal(folder, random.Random(number))
    cut_short, erased = sum(call.failed for call in calls), sum(call.result == "erased" for call in calls)
    print(f"\n{len(calls):,} calls, {cut_short:,} of them cut short; {erased:,} erased.")
    assert cut_short
    assert erased
