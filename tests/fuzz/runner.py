"""Running the targets in turn, each in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from .mutations import LONGEST
from .targets import TARGETS
from support import ROOT

SECONDS = 20
LIMITS = ["-timeout=10", "-rss_limit_mb=1024", f"-max_len={LONGEST}"]
FINDINGS = ROOT / "build" / "fuzz"
ENGINE = [sys.executable, "-m", "fuzz.engine"]


def main(arguments):
    """0 if nothing was found, 1 on a finding, and 2 if a target could not be run."""
    timed = bool(arguments) and arguments[0].isdecimal()
    seconds, names = int(arguments[0]) if timed else SECONDS, arguments[timed:] or list(TARGETS)
    if not seconds or set(names) - TARGETS.keys():  # To libFuzzer, no seconds mean no end.
        print(f"Usage: python -m fuzz [SECONDS] [TARGET...]\nTargets: {' '.join(TARGETS)}", file=sys.stderr)
        return 2
    if "fuzz.engine" in ENGINE and not find_spec("atheris"):
        print("Fuzzing needs atheris: pip install atheris", file=sys.stderr)
        return 2
    print(f"{'target':16} {'executions':>10} {'seconds':>7}")
    return max([_run(name, seconds) for name in names])


def _run(name, seconds):
    with tempfile.TemporaryDirectory(prefix="unghost-fuzz-") as scratch:
        seeding, corpus, work = folders = [Path(scratch, part) for part in ("seeding", "corpus", "work")]
        for folder in (*folders, FINDINGS / name):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            for number, seed in enumerate(TARGETS[name].seeds(seeding)):
                (corpus / str(number)).write_bytes(seed)
        except (pytest.skip.Exception, pytest.fail.Exception) as missing:
            print(f"{name:16} not run: {missing}")
            return 2
        return _fuzz(name, seconds, work, corpus)


def _fuzz(name, seconds, work, corpus):
    """Earlier findings are part of the corpus, so each fails again until its fault is fixed."""
    flags = [f"-max_total_time={seconds}", *LIMITS, "-print_final_stats=1", f"-artifact_prefix={FINDINGS / name}/"]
    command, log = [*ENGINE, name, work, *flags, corpus, FINDINGS / name], FINDINGS / f"{name}.log"
    # A process that libFuzzer ends leaves its temporary files, so they go where we remove them.
    environment = os.environ | {"TMPDIR": str(work.parent)}
    with log.open("wb") as output:
        code = subprocess.run(command, stdout=output, stderr=output, env=environment).returncode
    said = log.read_text(errors="replace")
    counts = re.findall(r"^(?:#|stat::number_of_executed_units: )(\d+)", said, re.MULTILINE)
    done = re.search(r"^Done \d+ runs in (\d+) second", said, re.MULTILINE)
    failed = bool(code) or not done
    outcome = f"FINDING: see {log}" if failed else f"{done[1]:>7}"
    print(f"{name:16} {int(counts[-1]) if counts else 0:10,} {outcome}", flush=True)
    return int(failed)
