"""What is measured in a new process: memory, start-up and a bulk import."""

import compileall
import json
import statistics
import subprocess
import sys
from pathlib import Path

from contenders import as_imported
from measuring import timed

import unghost

STARTS = 15

PEAK = "import atexit, measuring; atexit.register(lambda: print(measuring.peak()))\n"
COMMAND = "from unghost.cli import main; main()"
BARE = "import typer\ndef command(key: str): pass\ntyper.run(command)"
USE = """
import sys
from pathlib import Path
from contenders import STORES, record
with STORES[sys.argv[1]](Path(sys.argv[2])) as store:
    for number in range(10**7, 10**7 + 1000):
        store["write"](*record(number))
        store["read"](*record(number))
"""


def _python(program, *arguments):
    """The seconds that it took, and its lines."""
    command = [sys.executable, "-c", program, *arguments]
    seconds, output = timed(subprocess.check_output, command, text=True, cwd=Path(__file__).parent)
    return seconds, output.splitlines()


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_megabytes(name, folder):
    return int(_python(PEAK + USE, name, folder)[1][-1]) / 1e6


def start_up(home):
    """Median milliseconds of each program, from its start to its exit."""
    compileall.compile_dir(Path(unghost.__file__).parent, quiet=1)  # As pip does, except in an editable install.
    programs = {
        "Python alone": ["pass"],
        "a Typer command that does nothing": [BARE, "key"],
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
