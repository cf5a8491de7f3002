"""What is measured in a new process: memory, start-up and a bulk import."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from contenders import as_imported

STARTS = 15

# The child reports its own peak, since its `ru_maxrss` starts from that of the process that spawned it.
PEAK = """
import atexit, re, resource, sys
from pathlib import Path

@atexit.register
def peak():
    status = Path("/proc/self/status")
    if status.exists():
        print(int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) * 1024)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
COMMAND = "from unghost.cli import main; main()"
USE = """
from contenders import STORES, record
with STORES[sys.argv[1]](Path(sys.argv[2])) as store:
    for number in range(10**7, 10**7 + 1000):
        store["write"](*record(number))
        store["read"](*record(number))
"""


def _python(program, *arguments):
    """The seconds that it took, and its lines."""
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True, cwd=Path(__file__).parent)
    return time.perf_counter() - began, output.splitlines()


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_megabytes(name, folder):
    return int(_python(PEAK + USE, name, folder)[1][-1]) / 1e6


def start_up(home):
    """Median milliseconds of each program, from its start to its exit."""
    programs = {
        "Python alone": ["pass"],
        "`import typer`": ["import typer"],
        "`import unghost`": ["import unghost"],
        "`unghost read`": [COMMAND, "read", "key-10000000", "--ns", "users/user-0", "--home", home],
    }
    rounds = [[_python(*program)[0] for program in programs.values()] for _ in range(STARTS)]
    return {name: statistics.median(each) * 1000 for name, *each in zip(programs, *rounds, strict=True)}


def bulk_import(folder, count):
    """Lines a second, and the peak in megabytes."""
    with (source := folder / "lines.jsonl").open("w") as file:
        file.writelines(json.dumps(as_imported(number)) + "\n" for number in range(count))
    seconds, (*result, peak) = _python(PEAK + COMMAND, "import", source, "--home", folder / "imported", "--json")
    return json.loads("".join(result))["imported"] / seconds, int(peak) / 1e6
