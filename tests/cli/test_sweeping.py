"""The sweep command, and the loop behind --watch."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import unghost
from unghost.cli import watch
from unghost.cli.watch import Round
from unghost.ledger.receipts import Case
from unghost.store.records import SweepResult

from support import DAY, Clock, posix_only, set_policy
from support.faults import failing


def write_expired(home, key="k"):
    with unghost.open(home, clock=Clock(time.time() - 2 * DAY)) as memory:
        memory.write(key, "secret", ttl="1d")


def test_a_dry_run_shows_the_shadows_and_destroys_nothing(cli, home):
    write_expired(home)
    ran = cli("sweep", "--dry-run")
    assert (ran.code, "1 expired record not yet swept" in ran.out, "ttl-shadow" in ran.out) == (1, True, True)
    shown = cli("sweep", "--dry-run", "--json").json
    assert (shown["shadows"], [each["code"] for each in shown["signals"]]) == (1, ["ttl-shadow"])
    assert cli("sweep", "--json").json["expired"] == 1
    ran = cli("sweep", "--dry-run", "--json")
    assert (ran.code, ran.json) == (0, {"shadows": 0, "held": 0, "oldest": None, "signals": []})


def test_a_held_record_is_counted_apart(cli, home):
    write_expired(home)
    with unghost.open(home) as memory:
        memory.hold(key="k", reference="LIT-1")
    for ran in (cli("sweep", "--dry-run"), cli("sweep")):
        assert (ran.code, "hold keeps 1 expired record" in ran.out, "ttl-shadow" in ran.out) == (1, True, False)


def test_a_sweep_names_the_overdue_cases(cli, home):
    with unghost.open(home, clock=Clock(time.time() - 2 * DAY)) as memory:
        set_policy(home, 'deadline = "9d"\n[namespaces.eu]\ndeadline = "1d"\nowner = "dpo"')
        for number, namespace in enumerate(["eu", "us"]):
            memory.write("k", 1, namespace=namespace)
            memory.hold(namespace=namespace, reference="LIT-1")
            memory.forget("k", namespace=namespace, reference=f"DSR-{number}")
    [line] = [line for line in cli("sweep").out.splitlines() if line.startswith("Overdue since")]
    assert line.endswith("case DSR-0, held, owner dpo.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--every", "1m"], "goes with --watch"),
        (["--watch", "--every", "5"], "number and a unit"),
        (["--watch", "--dry-run"], "Leave out"),
        (["--watch"], "no unghost home"),
        (["--watch", "--backend", "nonsense"], "URL"),
    ],
)
def test_a_watch_that_cannot_work_does_not_start(cli, home, options, message):
    ran = cli("sweep", *options)
    assert (ran.code, message in ran.err, home.exists()) == (2, True, False)


def rounds(sweep, between, clock=time.time):
    """What is told when each of `between` happens in a pause."""
    steps = list(between)

    def wait():
        if not steps:
            return True
        steps.pop(0)()
        return False

    return list(watch.news(sweep, wait, clock))


def test_the_loop_tells_a_failure_once_and_carries_on(home, memory, clock):
    memory.write("k", 1, ttl="1d")
    policy, idle = home / "unghost.toml", lambda: None
    steps = [idle, lambda: policy.write_text("tll = 1"), lambda: clock.advance(DAY), policy.unlink, idle]
    broken, mended = rounds(lambda: Round(memory.sweep()), steps)
    assert (broken.result, "mean 'ttl'" in broken.problems[0]) == (None, True)
    assert (mended.result.expired, mended.problems, mended.recovered) == (1, (), True)


def test_the_loop_survives_a_full_disk_and_quotes_no_foreign_error(memory, clock):
    memory.write("k", 1, ttl="1d")
    clock.advance(DAY)
    with failing("commit"):
        assert [each.problems for each in rounds(lambda: Round(memory.sweep()), [list])] == [("The disk is full.",)]
    [told] = rounds(lambda: {}["secret"], [])
    assert told.problems == ("The sweep failed with KeyError.",)


def test_the_loop_tells_once_that_a_case_has_become_overdue(clock):
    case = Case("c", unghost.Status.HELD, (), None, clock(), None, None, clock() + 2 * DAY)
    told = rounds(lambda: Round(SweepResult(0, 0, (), (case,))), [lambda: clock.advance(DAY)] * 4, clock)
    assert [each.overdue for each in told] == [(), (case,)]


@posix_only
@pytest.mark.parametrize(("stop", "backend"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_watch_sweeps_until_a_signal_even_while_a_back_end_fails(home, tmp_path, stop, backend):
    write_expired(home)
    (tmp_path / "store.db").write_text("not a database")
    options = ["--backend", f"langgraph+sqlite://{tmp_path}/store.db"] if backend else []
    # The alarm ends a watch that hangs. A test run in the background would pass on an ignored SIGINT.
    code = "from signal import *; alarm(60); signal(SIGINT, default_int_handler); from unghost.cli import main; main()"
    command = [sys.executable, "-c", code, "sweep", "--watch", "--every", "20ms", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = json.loads(process.stdout.readline())
            write_expired(home, "later")
            second = json.loads(process.stdout.readline())
        finally:
            os.kill(process.pid, stop)
        assert (process.communicate(), process.returncode) == (("", ""), 0)
    assert [(each["expired"], len(each["problems"])) for each in (first, second)] == [(1, backend)] * 2
