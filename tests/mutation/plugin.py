"""A pytest plugin that learns which tests run which lines, and then tries those tests on each mutant in a fork."""

import gc
import json
import os
import resource
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from importlib import import_module

import coverage
from _pytest.runner import runtestprotocol

from .mutants import install, loaded_functions, mutants
from support import ROOT

SOURCE = ROOT / "src/unghost"
FILES = [
    "rules/*.py",
    "keyring/**/*.py",
    "store/about/*.py",
    "store/erasure/*.py",
    "store/guard_port.py",
    "store/key_scan.py",
    "store/recovery.py",
    "store/replay.py",
]
HUNG = 15  # Seconds beyond three times what the test took unmutated.
MEMORY = 6 << 30


def pytest_addoption(parser):
    parser.addoption("--mutate", action="append", help="Files below src/unghost, as a glob.")
    parser.addoption("--patience", type=float, default=10, help="Seconds of tests that a mutant must outlive.")
    parser.addoption("--notes", default="build/mutation", help="Where coverage and kills are kept between runs.")


def _passes(item):
    # With the session as the next item, its servers stay up.
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=item.session))


def _forked(work):
    """Each line that `work` sent before it ended or died."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            work(lambda message: os.write(writing, json.dumps(message).encode() + b"\n"))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # Whatever a failed test left running.
        os.waitpid(pid, 0)
        os.set_blocking(reading, False)
        return [json.loads(line) for line in pipe]


def _learn(items, paths, notes):
    """For each test that passes, its seconds and its lines."""
    known = json.loads(notes.read_text()) if notes.exists() else {}

    def measure(send):
        for item in (item for item in items if item.nodeid not in known):
            tracing = coverage.Coverage(data_file=None, include=list(map(str, paths)))
            with tracing.collect():
                began, passed = time.monotonic(), _passes(item)
                taken = time.monotonic() - began
            data = tracing.get_data()
            lines = {name: data.lines(name) for name in data.measured_files()} if passed else {}
            known[item.nodeid] = [taken, lines]
        notes.write_text(json.dumps(known))

    _forked(measure)
    return json.loads(notes.read_text())


def _ordered(tests, seconds, killers, ways):
    """By what a kill is likely to cost.

    A test that killed nearby is a better bet. One that takes the same way through the file as quicker ones is a worse.
    """
    taken, ranks = Counter(), {}
    for test in sorted(tests, key=seconds.get):
        taken[ways[test]] += 1
        ranks[test] = seconds[test] * taken[ways[test]] / (1 + 8 * killers[test])
    return sorted(tests, key=ranks.get)


def _killer(mutant, functions, items, seconds, patience):
    """The test that failed or hung, or None."""

    def attempt(send):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        install(mutant, functions)
        spent = 0  # As the tests took unmutated, so that a busy machine tries the same ones.
        for item in items:
            if spent > patience:
                break
            spent += seconds[item.nodeid]
            send(item.nodeid)
            signal.alarm(HUNG + int(3 * seconds[item.nodeid]))
            if not _passes(item):
                return
        send(None)

    sent = _forked(attempt)
    assert sent, f"Could not put in: {mutant.change}"
    return sent[-1]


def pytest_runtestloop(session):
    option, notes = session.config.getoption, ROOT / session.config.getoption("notes")
    notes.mkdir(parents=True, exist_ok=True)
    paths = [path for pattern in option("mutate") or FILES for path in sorted(SOURCE.glob(pattern))]
    for path in paths:
        import_module(".".join(path.relative_to(SOURCE.parent).with_suffix("").parts))
    items = {item.nodeid: item for item in session.items}
    # Starts the servers once, for all forks.
    assert _passes(next((item for item in session.items if "vault" in item.fixturenames), session.items[0]))
    known = {test: each for test, each in _learn(session.items, paths, notes / "lines.json").items() if test in items}
    seconds, reaching = {test: each[0] for test, each in known.items()}, defaultdict(set)
    for test, (_, files) in known.items():
        for place in ((name, line) for name, lines in files.items() for line in lines):
            reaching[place].add(test)
    (log := notes / "killed.jsonl").touch()
    killed, functions = dict(map(json.loads, log.read_text().splitlines())), loaded_functions()
    gc.freeze()  # Or each fork's first collection would copy every page.
    totals = Counter()
    for path in paths:
        killers = Counter()
        ways = {test: frozenset(files.get(str(path), ())) for test, (_, files) in known.items()}
        for mutant in mutants(path):
            name = f"{path.relative_to(SOURCE)} {mutant.function}: {mutant.change}"
            tests = {test for line in mutant.lines for test in reaching[str(path), line]}
            chosen = [items[test] for test in _ordered(tests, seconds, killers, ways)]
            if not (killer := killed.get(name)) and tests:
                killer = _killer(mutant, functions, chosen, seconds, option("patience"))
            totals[fate := "killed" if killer else "survived" if tests else "unreached"] += 1
            killers[killer] += 1
            if not killer:
                print(f"{fate} {name} (line {mutant.lines[0]})", flush=True)
            elif name not in killed:
                with log.open("a") as file:
                    print(json.dumps([name, killer]), file=file)
    print(", ".join(f"{count:,} {fate}" for fate, count in totals.most_common()))
    session._setupstate.teardown_exact(None)
    return True
