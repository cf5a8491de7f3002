"""Running a machine. As a program it is the soak: `python -m support.model.running STEPS [FIRST_SEED]`."""

import itertools
import sys
import tempfile
from pathlib import Path

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from support.model.machine import Machine


def run(folder, seed, runs, *, shrink=True, machine=Machine, steps=60):
    numbers = itertools.count()
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    make = hypothesis.seed(seed)(lambda: machine(folder / f"{seed}-{next(numbers)}"))
    run_state_machine_as_test(make, settings=settings)


def soak(steps, first_seed=1000):
    from support.model.conversations import Conversations  # It needs LangGraph.

    memory = Path("/dev/shm")  # No sync matters here.
    with tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None) as folder:
        for seed in itertools.count(first_seed):
            run(Path(folder), seed, 50)
            run(Path(folder), seed, 3, machine=Conversations)
            print(f"seed {seed}:", *(f"{count:,} {name}" for name, count in Machine.counts.most_common()), end=" ")
            print(f"and {Conversations.counts['steps']:,} steps in conversations", flush=True)
            if Machine.counts["steps"] >= steps:
                return


if __name__ == "__main__":
    soak(*map(int, sys.argv[1:]))
