"""`unghost scan` beside `grep -c -F`, on the same plain files in one run.

The files are half log lines and half random bytes, with the value once, at the very end. Each
command runs as its own process, so start-up counts. They take turns, on a warm page cache.
"""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = 10**6
FILES = 10
PHRASE = "the user prefers lives in at works asked about meeting time zone street order note said that their and"
WORDS = PHRASE.split()


def lines(draw: random.Random) -> bytes:
    rows = ({"id": draw.getrandbits(40), "text": " ".join(draw.choices(WORDS, k=16))} for _ in range(BLOCK // 80))
    return "\n".join(map(json.dumps, rows)).encode()[:BLOCK]


def fill(folder: Path, megabytes: int, ending: bytes) -> None:
    draw = random.Random(1)
    blocks = [block for _ in range(4) for block in (lines(draw), draw.randbytes(BLOCK))]
    for number in range(FILES):
        with open(folder / f"{number}.log", "wb") as file:
            file.writelines(blocks[n % len(blocks)] for n in range(megabytes // FILES))
            file.write(ending if number == FILES - 1 else b"")
            os.fsync(file.fileno())


def measure(command: list[str], expected: bytes) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the most megabytes resident."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    if expected not in printed:
        sys.exit(f"{command[0]} did not find the value.")
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, resident / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="Where to put the files. Default: the temporary folder.")
    options = parser.parse_args()
    if options.megabytes < FILES or options.rounds < 1:
        parser.error(f"It needs at least {FILES} megabytes and one round.")
    draw = random.Random(2)
    short = "Zoë lives at 12 Elm Street, Denver"
    long = " ".join(f"{draw.choice(WORDS)} {draw.getrandbits(16):x}" for _ in range(600))[:5000]
    vector = json.dumps([draw.gauss(0, 1) for _ in range(384)])
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        fill(Path(folder), options.megabytes, "\n".join(["", short, long, vector, ""]).encode())
        size = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
        scan = [sys.executable, "-m", "unghost", "scan", folder]
        commands = {
            "grep -c -F, a short text": (["grep", "-a", "-r", "-c", "-F", short, folder], b".log:1"),
            "unghost scan, a short text": ([*scan, "--text", short], b"Found in 1 file"),
            "unghost scan, a text of 5 KB": ([*scan, "--text", long], b"Found in 1 file"),
            "unghost scan, a vector of 384": ([*scan, "--vector", vector], b"Found in 1 file"),
        }
        rounds = [{name: measure(*command) for name, command in commands.items()} for _ in range(options.rounds)]
    print(f"{size:,.0f} MB, median of {options.rounds}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| | MB/s | MB per CPU second | Peak memory, MB |\n|---|---|---|---|")
    for name in commands:
        clock, cpu, memory = zip(*(measured[name] for measured in rounds), strict=True)
        rates = (f"{size / statistics.median(seconds):,.0f}" for seconds in (clock, cpu))
        # A child's peak starts from that of the process that forked it, which hides one as small as grep's.
        print(f"| {name} | {' | '.join(rates)} | {'' if name.startswith('grep') else f'{max(memory):.0f}'} |")


if __name__ == "__main__":
    main()
