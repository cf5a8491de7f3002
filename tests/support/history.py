"""Client processes that write, read and forget while they record each call, and the judge of that record.

Every key is written once, with its own name as its value. Three in a row share a subject. A fourth is about a
person whom all clients write of, forget, block and hold for half a second, and whom calls name as "@NAME".
"""

import itertools
import json
import math
import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import unghost
from unghost.store.engines.postgres import turns

CLIENTS = 4
STALL = 2.0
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

    def race(person, number):
        def hold():
            held.append(memory.hold(subject=person))

        key, luck = f"{me}-{number}-{person}", chance.random()
        call("write", [key], lambda: memory.write(key, key, namespace=me, subjects=[person]).version)
        call("update", [person], lambda: str(memory.write(person, 0, namespace="all", subjects=[person])))
        if held and held_of[-1] != person:
            call("release", held_of[-1:], lambda: len(memory.release(held.pop())))
        if luck < 0.1 and not held:
            held_of.append(person)
            call("hold", [person], hold)
        elif luck < 0.4:
            name = "block" if luck < 0.15 else "forget"
            call(name, [person], lambda: memory.forget_subject(person, block=name == "block").status)

    held, held_of = [], []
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
            race(f"@{int(2 * time.monotonic())}", group)
            for key in _recent_keys(chance.choice(sorted(log.parent.glob("*.log"))), chance):
                call("read", [key], lambda k=key: memory.read(k, namespace=k.split("-")[0]))
            time.sleep(0.05)  # Spinning clients slow the servers' recovery, and every other test.


def _recent_keys(log, chance):
    lines = log.read_text().split("\n")[-200:-1]
    keys = (chance.choice(json.loads(line)[1]) for line in chance.sample(lines, min(len(lines), 6)))
    return [key for key in keys if not key.startswith("@")]


class Clients:
    """Each reaches the home by one of the URLs."""

    def __init__(self, folder, homes, keys):
        self._folder, self._keys, self._numbers, self.running = folder, keys, itertools.count(), {}
        for home in homes:
            self._start(home)

    def _start(self, home):
        log = self._folder / f"c{next(self._numbers)}.log"
        self.running[log] = subprocess.Popen([sys.executable, "-P", __file__, home, self._keys, log])

    def kill_one(self):
        log, process = next(iter(self.running.items()))
        self._kill(log)
        self._start(process.args[-3])

    def close(self):
        for log in list(self.running):
            self._kill(log)

    def _kill(self, log):
        process = self.running.pop(log)
        process.kill()
        process.wait()

    def calls(self):
        return calls_in(self._folder)

    def each_has(self, count, since, fits, *, but=()):
        assert [process.poll() for process in self.running.values()] == [None] * CLIENTS
        logs = (log for log, process in self.running.items() if process not in but)
        return all(sum(c.began > since and fits(c) for c in _calls(log)) >= count for log in logs)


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
    yield from _races(calls, dropped, asked, erased)
    values, read_at = recovered
    yield from (("false erased", key) for key in values if erased.get(key, math.inf) < read_at)
    for read in (call for call in calls if call.name == "read" and not call.failed):
        [key] = read.keys
        if read.result not in (key, None):
            yield "wrong value", key
        elif read.result and erased.get(key, math.inf) < read.began:
            yield "read again", key
        elif not read.result and (write := written.get(key)) and write.ended < read.began:
            excused = _is_dropped(write, dropped)
            if not excused and asked.get(key, math.inf) > read.ended:
                yield "lost write", key


def _races(calls, dropped, asked, erased):
    """Judge the calls about the shared people, and note which keys their forgets may and must have taken."""
    about = defaultdict(lambda: defaultdict(list))
    for call in calls:
        if "@" in call.keys[0]:
            about[call.keys[0].partition("@")[2]][call.name].append(call)
    for person, named in about.items():
        forgets = named["forget"] + named["block"]
        for write in named["write"]:
            [key] = write.keys
            for forget in forgets:
                if write.began < forget.ended or forget.failed:
                    asked[key] = min(asked.get(key, math.inf), forget.began)
                if not write.failed and write.ended < forget.began and forget.result == "erased":
                    erased[key] = min(erased.get(key, math.inf), forget.ended)
            if not write.failed and any(not each.failed and each.ended < write.began for each in named["block"]):
                yield "written despite a block", key
        lasting = [c for c in named["update"] if not (c.failed or _is_dropped(c, dropped))]
        if len({call.result for call in lasting}) < len(lasting):
            yield "one version twice", f"@{person}"
        released = min((call.began for call in named["release"]), default=math.inf)
        for hold in (call for call in named["hold"] if not call.failed):
            if any(hold.ended < c.began and c.ended < released and c.result == "erased" for c in forgets):
                yield "erased under a hold", f"@{person}"


def _is_dropped(call, dropped):
    return any(start < call.ended and call.began < end for start, end in dropped)


if __name__ == "__main__":
    turns.STALL, turns.HEARTBEAT = STALL, STALL / 10
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
