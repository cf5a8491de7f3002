"""Seeded schedules of lag, sweeps, writes, outages and restarts on the lagging shard.

Events also fire while a forget is waiting, as another process's would. Run many with:

    python -m support.schedules 10000
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress

import unghost
from unghost.testing import FakeClock, LaggingShard

KEYS = ("a", "b")
KINDS = {"write": 6, "forget": 3, "sweep": 2, "restart": 1, "outage": 1, "resume": 2}


class Restart(BaseException):
    """The forgetting process dies in its sleep."""


class Run(FakeClock):
    def __init__(self, seed, home):
        super().__init__()
        chance = random.Random(seed)
        self.home, self.seed, self.guard, self.busy = home, seed, None, False
        opaque = chance.random() < 0.3
        lag_ms = chance.choice([0, 20, 240, 900])
        self.shard = LaggingShard(clock=self, lag_ms=lag_ms, blind_sweeper=chance.random() < 0.7, opaque=opaque)
        # Behind a load balancer, a replica that is down cannot be known of.
        kinds = {kind: weight for kind, weight in KINDS.items() if not (opaque and kind == "outage")}
        self.events = sorted(
            (
                self.now + 2 + chance.random(),
                *chance.choices(list(kinds), list(kinds.values())),
                chance.choice(KEYS),
                chance.random(),
            )
            for _ in range(8)
        )
        self.current, self.forgotten, self.by_reference, self.found = {}, set(), {}, Counter()
        self.written = {key: set() for key in KEYS}
        for key in KEYS:
            self.write(key, chance.random(), self.shard)

    def play(self):
        self.open()
        self.sleep(4)
        self.shard.start(2)
        self.sleep(2)
        if self.guard:
            self.judge(self.guard.purge())
            self.found["left open"] += len(self.guard.cases())
            self.guard.close()
        for key in KEYS:
            for value in (self.shard.read(key, replica=n) for n in range(3)):
                self.check(value)
                if self.guard and value != self.current.get(key):
                    self.found["lost"] = 1
        return self.found

    def open(self):
        if self.home:
            self.guard = unghost.Guard(self.shard, home=self.home, backups=[], clock=self)

    def sleep(self, seconds):
        until = self.now + seconds
        while self.events and self.events[0][0] <= until:
            moment, kind, key, roll = self.events.pop(0)
            self.now = max(self.now, moment)
            self.fire(kind, key, roll)
        self.now = max(self.now, until)

    def fire(self, kind, key, roll):
        front = self.guard or self.shard
        if kind == "write":
            self.write(key, roll, front)
        elif kind == "forget":
            self.forget(key, roll)
        elif kind == "sweep":
            self.shard.sweep()
        elif kind == "outage":
            self.shard.stop(2)
        elif kind == "resume":
            self.shard.start(2)
            if self.guard:
                self.patiently(lambda: self.guard.sweep(max_wait_ms=roll * 500))
        elif self.busy:
            raise Restart
        if self.guard:
            self.check(self.guard.read(key))

    def write(self, key, roll, front):
        value = f"value {roll:.12f}"
        try:
            front.write(key, value)
        except unghost.Quarantined:
            self.found["writes refused"] += 1
            return
        self.current[key] = value
        self.written[key].add(value)

    def forget(self, key, roll):
        reference = f"R{len(self.by_reference)}-{self.seed}"
        self.by_reference[reference] = set(self.written[key])
        self.forgotten |= self.written[key]
        self.current.pop(key, None)
        if not self.guard:
            self.shard.forget(key)
            return
        options = {
            "max_wait_ms": 2000 if roll < 0.6 else 100,
            "purge": roll < 0.3 or roll > 0.9,
            "reference": reference,
        }
        self.patiently(lambda: [self.guard.forget(key, **options)])

    def patiently(self, call):
        outermost, self.busy = not self.busy, True
        try:
            with suppress(unghost.ErasureRetentionViolation):
                self.judge(call())
        except Restart:
            if not outermost:
                raise
            self.found["restarts"] += 1
            self.guard.close()
            self.open()
        finally:
            self.busy = not outermost

    def judge(self, receipts):
        """`erased` must mean that no replica's records, log or inbox has any version of the key."""
        everything = b"".join(node.image() for node in self.shard._caught_up())
        for receipt in (receipt for receipt in receipts if receipt.status == "erased"):
            self.found["erased"] += 1
            self.found["false erased"] += any(
                old.encode() in everything for old in self.by_reference[receipt.reference]
            )

    def check(self, value):
        if self.forgotten.intersection(value if isinstance(value, list) else [value]):
            self.found["resurrected"] = 1


def play(seeds, *, guarded):
    found = Counter()
    for start in range(0, len(seeds), 100):
        with tempfile.TemporaryDirectory() as home:
            for seed in seeds[start : start + 100]:
                found += Run(seed, home if guarded else None).play()
    return found


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    print("unguarded:", dict(play(seeds, guarded=False)))
    print("guarded:", dict(guarded := play(seeds, guarded=True)))
    sys.exit(any(guarded[fault] for fault in ("resurrected", "false erased", "lost", "left open")))
