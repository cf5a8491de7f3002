"""The `sweep` command."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Annotated, Any, NoReturn

import msgspec
import typer

from unghost import Case, Memory, Receipt, SweepResult, admin, times
from unghost.cli import options, output
from unghost.cli import watch as watcher
from unghost.cli.evidence import evidence_json
from unghost.cli.options import Setup, open_memory, require_backend
from unghost.cli.watch import Round
from unghost.errors import BackendError, InvalidInput
from unghost.guard import webhook
from unghost.rules.durations import seconds
from unghost.rules.vocabulary import SIGNALS, Signal
from unghost.wording import counted

_SHADOW = Signal("ttl-shadow", f"{SIGNALS['ttl-shadow'][1]}.", "Run `unghost sweep`.")


def sweep(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what has expired, and destroy nothing.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on sweeping until stopped.")] = False,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="The pause of --watch. Default: 1m.")] = None,
    backend: options.Backend = None,
    stores_file: options.StoresFile = None,
    erase_restored: Annotated[
        bool, typer.Option("--erase-restored", help="With --stores: forget again the erased records that are back.")
    ] = False,
    purge: options.Purge = False,
    backup: options.Backup = None,
    no_backups: options.NoBackups = False,
    max_wait_ms: options.Wait = 2000,
    retire: Annotated[
        list[str] | None, typer.Option(metavar="COPY", help="A replica, backup or store that is gone.")
    ] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Destroy expired records, and judge open cases again.

    A back end's cases are judged only when it is named. With --stores it also reopens each request whose records
    are back. If work is left over, it exits with 1. With --watch it prints only what is new, carries on after a
    failure, and exits with 0 on Ctrl-C or SIGTERM.

    Examples:
      unghost sweep --dry-run
      unghost sweep
      unghost sweep --watch --every 5m
      unghost sweep --backend redis://localhost:6379 --purge --no-backups
      unghost sweep --stores stores.toml --purge
    """
    if not (backend or stores_file):
        require_backend(purge, backup, no_backups, retire)
    if erase_restored and not stores_file:
        raise InvalidInput("--erase-restored goes with --stores.")
    if dry_run and (watch or backend or stores_file):
        raise InvalidInput(
            "--dry-run counts the home's expired records once. Leave out --watch, --backend and --stores."
        )
    if watch and retire:
        raise InvalidInput("--retire is needed only once. Run it without --watch.")
    if every is not None and not watch:
        raise InvalidInput("--every goes with --watch.")
    pause = seconds("1m" if every is None else every, "--every")
    stores = Setup(home, keys, backend, purge, backup, no_backups, max_wait_ms, options.only(stores_file))
    if stores_file:
        with stores.stores() as every_store:
            sweep_all = partial(every_store.sweep, purge=purge, erase_restored=erase_restored, max_wait_ms=max_wait_ms)
            _retire(every_store.retire, retire)
            if not watch:
                _once(partial(_with_undelivered, every_store.memory, sweep_all), as_json, erase_restored)
            _watch(lambda: _as_round(*_with_undelivered(every_store.memory, sweep_all)), pause, as_json)
        return

    def sweep_backends() -> list[Receipt]:
        if not backend:
            return []
        with stores.opened() as (_, guard):  # Anew each round, so that a back end may restart.
            assert guard
            _retire(guard.retire, retire)
            return stores.sweep(guard)

    if watch:
        if backend:
            with suppress(BackendError), stores.opened():  # A wrong option ends it now. A back end may come up later.
                pass
        with open_memory(home, keys, create=bool(backend)) as memory:
            _watch(partial(_round, memory, sweep_backends), pause, as_json)
        return
    with output.working("Sweeping"):
        changed = sweep_backends()
    with open_memory(home, keys) as memory:
        if dry_run:
            _show_shadows(memory, as_json)
        _once(partial(_sweep_home, memory, changed), as_json)


def _retire(retire: Callable[[str], bool], copies: list[str] | None) -> None:
    if not all([retire(copy) for copy in copies or ()]):  # noqa: C419 - Each is retired.
        raise InvalidInput("No back end has such a replica or backup. `unghost cases --json` has the names.")


def _with_undelivered(memory: Memory, sweep: Callable[[], SweepResult]) -> tuple[SweepResult, int]:
    return sweep(), webhook.deliver(memory, time.sleep, insist=True)


def _sweep_home(memory: Memory, changed: list[Receipt]) -> tuple[SweepResult, int]:
    result, undelivered = _with_undelivered(memory, memory.sweep)
    return replace(result, receipts=(*changed, *result.receipts)), undelivered


def _once(sweep: Callable[[], tuple[SweepResult, int]], as_json: bool, erased_again: bool = False) -> NoReturn:
    with output.working("Sweeping"):
        result, undelivered = sweep()
    overdue = watcher.overdue(result, time.time())
    if as_json:
        output.print_json({"undelivered": undelivered} | result_json(result, overdue))
    else:
        print_result(result, overdue)
        if undelivered:
            print(not_taken(undelivered))
        if result.restored:
            todo = (
                "They were forgotten again." if erased_again else "To forget them again, add --erase-restored --purge."
            )
            print(f"Found {counted(result.restored, 'erased record')} back. {todo}")
        if result.newer:
            left = counted(result.newer, "record")
            print(f"Left {left} of erased people alone. Nothing shows that they are from before their requests.")
        for problem in result.problems:
            print(output.harmless(problem))
    output.finish(not (result.cases or result.waiting or result.held or result.problems or undelivered))


def _show_shadows(memory: Memory, as_json: bool) -> NoReturn:
    with output.working("Counting"):
        found = admin.shadows(memory)
    print_shadows(found.count, found.held, found.oldest, as_json)
    output.finish(not (found.count or found.held))


def _round(memory: Memory, sweep_backends: Callable[[], list[Receipt]]) -> Round:
    changed, problems = [], []
    try:
        changed = sweep_backends()
    except Exception as error:  # noqa: BLE001 - A back end's failure must not keep the home's records alive.
        problems.append(watcher.explain(error))
    return _as_round(*_sweep_home(memory, changed), *problems)


def _as_round(result: SweepResult, undelivered: int, *problems: str) -> Round:
    return Round(result, (*problems, *result.problems, *([not_taken(undelivered)] if undelivered else [])))


def _watch(one_round: Callable[[], Round], pause: float, as_json: bool) -> None:
    """Sweep at intervals and print what is new, until a signal comes.

    The rounds run in a thread, so a signal lets the one under way finish. A second one does not wait.
    """
    news: SimpleQueue[Round] = SimpleQueue()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), watcher.in_background(one_round, pause, news.put):
            while True:
                with suppress(Empty):  # On Windows, Ctrl-C does not end a wait.
                    print_round(news.get(timeout=0.5), as_json)
    finally:
        signal.signal(signal.SIGTERM, usual)
    while not news.empty():
        print_round(news.get(), as_json)


# What a sweep prints.


def print_shadows(count: int, held: int, oldest: float | None, as_json: bool) -> None:
    if as_json:
        signals = msgspec.to_builtins([_SHADOW] if count else [])
        since = None if oldest is None else times.iso(oldest)
        output.print_json({"shadows": count, "held": held, "oldest": since, "signals": signals})
    elif count:
        since = "" if oldest is None else f", the oldest since {times.short(oldest)}"
        print(f"{counted(count, 'expired record')} not yet swept{since}. Nothing was destroyed.")
        print(f"  {_SHADOW.code}: {_SHADOW.reason}\n    Next: {_SHADOW.next_step}")
    else:
        print("No expired record is waiting for a sweep.")
    if held and not as_json:
        print(_held(held))


def print_round(happened: Round, as_json: bool) -> None:
    now, result = times.iso(time.time()), happened.result
    if as_json:
        fields = result_json(result, happened.overdue) if result else {}
        print(json.dumps({"at": now} | fields | {"problems": happened.problems}))
        return
    for problem in happened.problems:
        output.note(f"{now} {problem}")
    if result:
        print_result(result, happened.overdue, f"{now} {'Working again. ' if happened.recovered else ''}")


def result_json(result: SweepResult, overdue: tuple[Case, ...]) -> dict[str, Any]:
    counts: dict[str, Any] = {"expired": result.expired, "waiting": result.waiting, "held": result.held}
    of_stores = {"restored": result.restored, "newer": result.newer, "problems": result.problems}
    counts |= {name: found for name, found in of_stores.items() if found}
    return counts | {"overdue": [case.id for case in overdue]} | evidence_json(result.receipts, result.cases)


def print_result(result: SweepResult, overdue: tuple[Case, ...], lead: str = "") -> None:
    for receipt in result.receipts:
        output.print_receipt(receipt)
    print(f"{lead}Swept {counted(result.expired, 'expired record')}. {counted(len(result.cases), 'case')} open.")
    if result.waiting:
        print(f"Left {counted(result.waiting, 'expired record')} in place. To see why, run: unghost doctor")
    if result.held:
        print(_held(result.held))
    for case in overdue:
        owner = f", owner {case.owner}" if case.owner else ""
        late = f"Overdue since {times.short(case.deadline or 0)}: case {case.reference or case.id}"
        print(output.harmless(f"{late}, {case.status}{owner}."))


def _held(count: int) -> str:
    return f"A legal hold keeps {counted(count, 'expired record')} until its release."


def not_taken(count: int) -> str:
    return f"The webhook did not take {counted(count, 'receipt')}. The next sweep tries again."
