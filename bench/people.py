"""Thirty erasure requests over nine stores, beside one. It starts the servers itself, and runs the real command."""

import json
import statistics
import subprocess
import sys
import tempfile

from measuring import timed

from support.estate import EVERY, email, estate

PEOPLE, MANY, ROUNDS = 200, 30, 3


def forget(made, people):
    lines = ["subject,email,reference", *(f"{each},{email(each)},DSR-{int(each[1:]) + 5000}" for each in people)]
    (sheet := made.folder / "asked.csv").write_text("\n".join(lines))
    options = ["--from", sheet, "--stores", made.file, "--home", made.home, "--purge", "--yes", "--json"]
    took, ran = timed(subprocess.run, [sys.executable, "-m", "unghost", "forget", *options], capture_output=True)
    assert json.loads(ran.stdout)["statuses"]["erased"] == len(people), ran.stdout
    assert not any(made.counts(people[-1]).values())
    return took


with tempfile.TemporaryDirectory() as folder, estate(folder, EVERY) as made:
    waiting = [f"u{1000 + number}" for number in range(PEOPLE)]
    made.fill(*waiting)
    forget(made, [waiting.pop()])  # The first purge also clears what filling the stores left.
    times = {1: [], MANY: []}
    for _ in range(ROUNDS):
        for count in times:
            times[count].append(forget(made, [waiting.pop() for _ in range(count)]))
    assert all(made.counts(waiting[0]).values())
    one, many = (statistics.median(each) for each in times.values())
    print(f"1 request: {one:.1f} s. {MANY} requests: {many:.1f} s, which is {many / one:.2f} times as long.")
