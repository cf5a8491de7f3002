"""How long after the lag a guard releases a key, on the real clock, and what a batch costs."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import unghost
from unghost.testing import LaggingShard

LAG = 0.24


class Timed(LaggingShard):
    def __init__(self):
        super().__init__(lag_ms=LAG * 1000, clock=time.time)
        self.forgotten_at = {}

    def forget(self, key, idempotency_token=None):
        self.forgotten_at.setdefault(key, time.perf_counter())
        return super().forget(key, idempotency_token)


def overshoot(shard, guard, key):
    """From the first forget until another thread may write the key again, less the lag."""
    with ThreadPoolExecutor() as pool:
        pool.submit(guard.forget, key)
        while key not in shard.forgotten_at:
            time.sleep(0.001)
        while True:
            try:
                guard.write(key, "again")
            except unghost.Quarantined:
                time.sleep(0.002)
            else:
                return (time.perf_counter() - shard.forgotten_at[key] - LAG) * 1000


def main():
    shard = Timed()
    keys = [f"key-{number}" for number in range(1020)]
    for number, key in enumerate(keys):
        shard.write(key, f"value {number * 7919:09d}.")
    time.sleep(LAG)
    with tempfile.TemporaryDirectory(dir=".") as home, unghost.Guard(shard, home=home, backups=[]) as guard:
        late = [overshoot(shard, guard, key) for key in keys[:20]]
        print(
            f"Quarantine ends {statistics.median(late):.0f} ms after the lag (median of 20; worst {max(late):.0f} ms)"
        )
        began = time.perf_counter()
        receipt = guard.forget_many(keys[20:], purge=True)
        print(f"{receipt.count:,} keys with one purge: {receipt.status} in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
