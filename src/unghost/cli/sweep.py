"""The command that runs retention."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Annotated, NoReturn

import typer

from unghost.cli import output, sweep_output
from unghost.cli import watch as watching
from unghost.cli.backends import (
    REAL_TIME,
    BackendOption,
    BackupOption,
    NoBackupsOption,
    PurgeOption,
    WaitOption,
    guarded,
    require_backend,
)
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.cli.watch import Round
from unghost.errors import BackendError, InvalidInput
from unghost.guard import webhook
from unghost.ledger.receipts import Receipt
from unghost.rules.durations import seconds
from unghost.store.memory import Memory
from unghost.store.records import SweepResult
from unghost.store.retention import renewal


def sweep(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what has expired, and destroy nothing.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on sweeping until stopped.")] = False,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="The pause of --watch. Default: 1m.")] = None,
    backend: BackendOption = None,
    purge: PurgeOption = False,
    backup: BackupOption = None,
    no_backups: NoBackupsOption = False,
    max_wait_ms: WaitOption = 2000,
    retire: Annotated[list[str] | None, typer.Option(metavar="COPY", help="A replica or backup that is gone.")] = None,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Destroy expired records, and judge open cases again.

    A back end's cases are judged only when it is named. If work is left over, it exits with 1. With --watch it
    prints only what is new, carries on after a failure, and exits with 0 on Ctrl-C or SIGTERM.

    Examples:
      unghost sweep --dry-run
      unghost sweep
      unghost sweep --watch --every 5m
      unghost sweep --backend redis://localhost:6379 --purge --no-backups
    """
    if not backend:
        require_backend(purge, backup, no_backups, retire)
    if dry_run and (watch or backend):
        raise InvalidInput("--dry-run counts the home's expired records once. Leave out --watch and --backend.")
    if watch and retire:
        raise InvalidInput("--retire is needed only once. Run it without --watch.")
    if every is not None and not watch:
        raise InvalidInput("--every goes with --watch.")
    pause = seconds("1m" if every is None else every, "--every")
    connect = partial(guarded, backend or [], backup, no_backups, home, keys)

    def sweep_backends() -> list[Receipt]:
        if not backend:
            return []
        with connect() as (_, work):  # Anew each round, so that a back end may restart.
            if not all([work.retire(replica) for replica in retire or ()]):  # noqa: C419 - Each is retired.
                raise InvalidInput("No back end has such a replica or backup. `unghost cases --json` has the names.")
            return work.sweep(max_wait_ms / 1000, purge=purge)

    if watch:
        if backend:
            with suppress(BackendError), connect():  # A wrong option ends it now. A back end may come up later.
                pass
        with open_memory(home, keys, create=bool(backend)) as memory:
            _watch(partial(_round, memory, sweep_backends), pause, as_json)
        return
    with output.working("Sweeping"):
        changed = sweep_backends()
    with open_memory(home, keys) as memory:
        if dry_run:
            _show_shadows(memory, as_json)
        _once(memory, changed, as_json)


def _sweep_home(memory: Memory, changed: list[Receipt]) -> tuple[SweepResult, int]:
    result = memory.sweep()
    undelivered = webhook.deliver(memory._home, REAL_TIME.sleep, insist=True)
    return replace(result, receipts=(*changed, *result.receipts)), undelivered


def _once(memory: Memory, changed: list[Receipt], as_json: bool) -> NoReturn:
    with output.working("Sweeping"):
        result, undelivered = _sweep_home(memory, changed)
    overdue = watching.overdue(result, time.time())
    if as_json:
        output.print_json({"undelivered": undelivered} | sweep_output.result_json(result, overdue))
    else:
        sweep_output.print_result(result, overdue)
        if undelivered:
            print(sweep_output.not_taken(undelivered))
    output.finish(not (result.cases or result.waiting or result.held or undelivered))


def _show_shadows(memory: Memory, as_json: bool) -> NoReturn:
    with output.working("Counting"), memory._home.exclusive() as sides:
        found = renewal.shadows(sides)
    sweep_output.print_shadows(found.count, found.held, found.oldest, as_json)
    output.finish(not (found.count or found.held))


def _round(memory: Memory, sweep_backends: Callable[[], list[Receipt]]) -> Round:
    changed, problems = [], []
    try:
        changed = sweep_backends()
    except Exception as error:  # noqa: BLE001 - A back end's failure must not keep the home's records alive.
        problems.append(watching.explain(error))
    result, undelivered = _sweep_home(memory, changed)
    return Round(result, (*problems, *([sweep_output.not_taken(undelivered)] if undelivered else [])))


def _watch(one_round: Callable[[], Round], pause: float, as_json: bool) -> None:
    """The rounds run in a thread, so a signal lets the one under way finish. A second one does not wait."""
    news: SimpleQueue[Round] = SimpleQueue()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), watching.in_background(one_round, pause, news.put):
            while True:
                with suppress(Empty):  # On Windows, Ctrl-C does not end a wait.
                    sweep_output.print_round(news.get(timeout=0.5), as_json)
    finally:
        signal.signal(signal.SIGTERM, usual)
    while not news.empty():
        sweep_output.print_round(news.get(), as_json)
