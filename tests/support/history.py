"""Client processes that write, read and forget while they record each call, and the judge of that record.

Every key is written once, with its own name as its value. Three in a row share a subject.
"""

import itertools
import json
import math
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import unghost

CLIENTS = 4
LONGEST_WAIT = 40  # One call meets a few timeouts at most.


class Call(NamedTuple):
    name: str
    keys: list[str]
    began: float
    ended: float = math.inf  # If its process was killed.
    result: object = None  # Of a forget, its status.
    failed: bool = True


def serve(home, keys, log, memory=None):
    """An exception that is not unghost's ends the process, which the test notices."""
    me, chance, mine = log.stem, random.Random(log.stem), []

    def call(name, names, work):
        nonlocal memory
        started = Call(name, names, time.monotonic())
        print(json.dumps(started), file=file, flush=True)
        try:
            memory = memory or unghost.open(home, keys=keys, create=False)
            done = started._replace(result=work(), failed=False)
        except unghost.Error as error:
            done = started._replace(result=str(error))
        print(json.dumps(done._replace(ended=time.monotonic())), file=file, flush=True)

    with log.open("w") as file:
        for group in itertools.count():
            subject, three = f"{me}-{group}", [f"{me}-{group}-{n}" for n in range(3)]
            for key in three:
                call("write", [key], lambda k=key, s=subject: memory.write(k, k, namespace=me, subjects=[s]).version)
            mine.append((subject, three))
            subject, three = chance.choice(mine[-8:])
            if chance.random() < 0.3:
                call("forget", three, lambda s=subject: memory.forget_subject(s).status)
            else:
                call("forget", [key := chance.choice(three)], lambda k=key: memory.forget(k, namespace=me).status)
            for key in _recent_keys(chance.choice(sorted(log.parent.glob("*.log"))), chance):
                call("read", [key], lambda k=key: memory.read(k, namespace=k.split("-")[0]))
            time.sleep(0.05)  # Spinning clients slow the servers' recovery, and every other test.


def _recent_keys(log, chance):
    lines = log.read_text().split("\n")[-200:-1]
    return [chance.choice(json.loads(line)[1]) for line in chance.sample(lines, min(len(lines), 6))]


class Clients:
    def __init__(self, folder, home, keys):
        self._folder, self._urls, self._numbers, self.running = folder, (home, keys), itertools.count(), {}
        for _ in range(CLIENTS):
            self._start()

    def _start(self):
        log = self._folder / f"c{next(self._numbers)}.log"
        self.running[log] = subprocess.Popen([sys.executable, "-P", __file__, *self._urls, log])

    def kill_one(self):
        self._kill(next(iter(self.running)))
        self._start()

    def close(self):
        for log in list(self.running):
            self._kill(log)

    def _kill(self, log):
        process = self.running.pop(log)
        process.kill()
        process.wait()

    def calls(self):
        return calls_in(self._folder)

    def each_has(self, count, since, fits):
        assert [process.poll() for process in self.running.values()] == [None] * CLIENTS
        return all(sum(c.began > since and fits(c) for c in _calls(log)) >= count for log in self.running)


def calls_in(folder):
    return [call for log in folder.glob("*.log") for call in _calls(log)]


def _calls(log):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return list({call.began: call for call in (Call(*json.loads(line)) for line in lines)}.values())


def faults(calls, recovered, dropped):
    """`recovered` is what the live keys open in any copy of the data, and since when they were read.

    `dropped` has the spans of time whose writes a promotion or a restore threw away.
    """
    written, asked, erased = {}, {}, {}
    for call in sorted(calls, key=lambda call: call.began):
        for key in call.keys:
            if call.name == "write" and not call.failed:
                written[key] = call
            elif call.name == "forget":
                asked.setdefault(key, call.began)
                if call.result == "erased":
                    erased.setdefault(key, call.ended)
        if math.inf > call.ended - call.began > LONGEST_WAIT:
            yield "unbounded wait", call.keys[0]
    values, read_at = recovered
    yield from (("false erased", key) for key in values if erased.get(key, math.inf) < read_at)
    for read in (call for call in calls if call.name == "read" and not call.failed):
        [key] = read.keys
        if read.result not in (key, None):
            yield "wrong value", key
        elif read.result and erased.get(key, math.inf) < read.began:
            yield "read again", key
        elif not read.result and (write := written.get(key)) and write.ended < read.began:
            excused = any(start < write.ended and write.began < end for start, end in dropped)
            if not excused and asked.get(key, math.inf) > read.ended:
                yield "lost write", key


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
