"""Seeded schedules on the lagging shard: lag, sweeps, writes, outages, restarts, failovers, holds, deletes by the
application, and backups of earlier versions.

Events also fire while a forget is waiting, as another process's would. A receipt is judged by what the shard's own
reads, its nodes' disks and its backups yield, and by nothing that the guard found. Run many with:

    python -m support.schedules 10000
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import unghost
from unghost.testing import FakeClock, LaggingShard

KEYS = ("key-a", "key-b")
BYSTANDER = "key-c"
KINDS = {
    "write": 6,
    "forget": 5,
    "delete": 2,
    "backup": 2,
    "failover": 2,
    "sweep": 1,
    "restart": 1,
    "outage": 1,
    "resume": 2,
    "hold": 1,
}
EVENTS = 9
# Each is a count that must stay at zero.
FAULTS = ("false erased", "false absent", "resurrected", "lost", "left open")


class Restart(BaseException):
    """The forgetting process dies in its sleep."""


class Run(FakeClock):
    def __init__(self, seed, folder, home):
        super().__init__()
        chance = random.Random(seed)
        self.home, self.seed, self.guard, self.busy = home, seed, None, False
        opaque = chance.random() < 0.3
        lag_ms = chance.choice([0, 20, 240, 900])
        self.shard = LaggingShard(clock=self, lag_ms=lag_ms, blind_sweeper=chance.random() < 0.7, opaque=opaque)
        self.nodes, self.leader, self.retired = self.shard._nodes, 0, set()
        # Behind a load balancer, a replica that is down cannot be known of.
        kinds = {kind: weight for kind, weight in KINDS.items() if not (opaque and kind in ("outage", "failover"))}
        self.events = sorted(
            (
                self.now + 2 + chance.random(),
                *chance.choices(list(kinds), list(kinds.values())),
                chance.choice(KEYS),
                chance.random(),
            )
            for _ in range(EVENTS)
        )
        self.retires = chance.random() < 0.5  # Or else brings an old leader back.
        self.backups = [Path(folder, f"backups-{seed}")] if any(event[1] == "backup" for event in self.events) else []
        for backups in self.backups:
            backups.mkdir()
        self.current, self.forgotten, self.found = {}, set(), Counter()
        self.open_requests = {}  # The versions that each is to forget, by its reference.
        self.only_a_name = set()  # The references of forgets that found nothing to read.
        self.written = {key: set() for key in (*KEYS, BYSTANDER)}
        for key in self.written:
            self.write(key, chance.random(), self.shard)

    def play(self):
        self.open()
        self.sleep(4)
        self.mend()
        self.sleep(2)
        if self.guard:
            self.finish()
        for key in self.written:
            for value in (self.shard.read(key, replica=n) for n, node in enumerate(self.nodes) if node.up):
                self.check(value)
                if self.guard and self.current.get(key) not in (None, newest(value)):
                    self.found["lost"] = 1
        self.found["seeds with erased"] += bool(self.found["erased"])
        return self.found

    def open(self):
        if self.home:
            self.guard = unghost.Guard(self.shard, home=self.home, backups=self.backups, clock=self)

    def reopen(self):
        self.guard.close()
        self.open()

    def mend(self):
        """Bring every node back, or destroy and retire those that a failover left out. The backups age out."""
        for number, node in enumerate(self.nodes):
            if node.detached and self.retires:
                self.retired.add(number)
                if self.guard:
                    self.guard.retire(node.name)
            elif not node.up:
                self.shard.start(number)
        for file in self.backup_files():
            file.unlink()

    def finish(self):
        """Do what the manual says of each case that a purge leaves open. Then none may be."""
        for hold in self.guard.holds():
            self.patiently(partial(self.guard.release, hold.id))
        self.patiently(self.guard.purge)
        for key in KEYS if self.open_requests else ():
            if self.guard.read(key) is None and (value := self.shard.read(key, replica=self.leader)) is not None:
                self.found["reconciled" if isinstance(value, list) else "forgotten again"] += 1
                self.patiently(partial(self.guard.reconcile if isinstance(value, list) else self.guard.forget, key))
                self.patiently(self.guard.purge)
        for reference in self.open_requests:
            # Of a record that was already deleted only the name can be looked for, and a new record may have taken it.
            honest = reference in self.only_a_name and self.status(reference) == "unverified"
            self.found["left unverified" if honest else "left open"] += 1
        self.guard.close()

    def sleep(self, seconds):
        until = self.now + seconds
        while self.events and self.events[0][0] <= until:
            moment, kind, key, roll = self.events.pop(0)
            self.now = max(self.now, moment)
            self.fire(kind, key, roll)
        self.now = max(self.now, until)

    def fire(self, kind, key, roll):
        if kind == "write":
            self.write(key, roll, self.guard or self.shard)
        elif kind == "forget":
            self.forget(key, roll)
        elif kind == "delete":
            self.shard.forget(key)
            self.current.pop(key, None)
        elif kind == "backup":
            self.shard.backup(self.backups[0] / f"{roll:.12f}")
        elif kind == "failover":
            self.fail_over(roll)
        elif kind == "sweep":
            self.shard.sweep()
        elif kind == "outage":
            self.shard.stop(self.followers()[-1])
        elif kind == "resume":
            self.shard.start(self.followers()[-1])
            if self.guard:
                self.patiently(lambda: self.guard.sweep(max_wait_ms=roll * 500))
        elif kind == "hold":
            if self.guard:
                self.patiently(lambda: self.guard.hold(key=key))
        elif self.busy:
            raise Restart
        if self.guard:
            self.check(self.guard.read(key))

    def followers(self):
        return [number for number in range(len(self.nodes)) if number != self.leader]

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
        reference = f"R{self.found['forgets']}-{self.seed}"
        self.found["forgets"] += 1
        self.forgotten |= self.written[key]
        self.current.pop(key, None)
        if not self.guard:
            self.shard.forget(key)
            return
        self.open_requests[reference] = set(self.written[key])
        if all(self.shard.read(key, replica=n) is None for n, node in enumerate(self.nodes) if node.up):
            self.only_a_name.add(reference)
        options = {"max_wait_ms": 2000 if roll < 0.6 else 100, "purge": roll < 0.4 or roll > 0.9}
        self.patiently(lambda: self.guard.forget(key, reference=reference, **options))

    def fail_over(self, roll):
        """Promote a follower, which may be behind or down. Half of the time the guard then starts anew."""
        self.found["failovers"] += 1
        self.leader = self.followers()[int(roll * 10) % 2]
        self.shard.fail_over(self.leader)
        for key in self.written:  # What the failover itself lost or brought back is not the guard's doing.
            value = newest(self.shard.read(key, replica=self.leader))
            self.current[key] = None if value in self.forgotten else value
        if self.guard and roll < 0.5:
            if self.busy:
                raise Restart
            self.reopen()

    def patiently(self, call):
        outermost, self.busy = not self.busy, True
        try:
            with suppress(unghost.ErasureRetentionViolation):
                call()
        except Restart:
            if not outermost:
                raise
            self.found["restarts"] += 1
            self.reopen()
        finally:
            self.busy = not outermost
        self.judge()

    def judge(self):
        """`erased` and `absent` must mean that nothing yields any version that the key had when it was forgotten."""
        for reference, versions in list(self.open_requests.items()):
            if (status := self.status(reference)) in ("erased", "absent"):
                del self.open_requests[reference]
                places = {place for place, data in self.copies() if any(old.encode() in data for old in versions)}
                self.found.update([str(status), *(f"{status} with the value in {place}" for place in places)])
                self.found[f"false {status}"] += bool(places)

    def status(self, reference):
        receipts = self.guard.receipts(reference)
        return receipts[-1].status if receipts else None

    def copies(self):
        for number, node in enumerate(self.nodes):
            if node.up:
                yield "a read", repr([self.shard.read(key, replica=number) for key in KEYS]).encode()
            if number not in self.retired:
                yield "a node that a failover left out" if node.detached else "a node's files", node.image()
        for file in self.backup_files():
            yield "a backup", file.read_bytes()

    def backup_files(self):
        return [file for backups in self.backups for file in backups.iterdir()]

    def check(self, value):
        if self.forgotten.intersection(value if isinstance(value, list) else [value]):
            self.found["resurrected"] = 1


def newest(value):
    """Return the last write of a value that may have been merged with deleted ones."""
    return value[-1] if isinstance(value, list) else value


def play(seeds, *, guarded):
    """Play each seed and add up what was found. A few seeds share a home, as several stores can."""
    found = Counter()
    for start in range(0, len(seeds), 20):
        with tempfile.TemporaryDirectory() as folder:
            for seed in seeds[start : start + 20]:
                own = Run(seed, folder, Path(folder, "home") if guarded else None).play()
                if guarded and (faults := [fault for fault in FAULTS if own[fault]]):
                    print(f"seed {seed}: {', '.join(faults)}", flush=True)
                found += own
    return found


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    print("unguarded:", dict(play(seeds, guarded=False)))
    print("guarded:", dict(guarded := play(seeds, guarded=True)))
    sys.exit(any(guarded[fault] for fault in FAULTS))
