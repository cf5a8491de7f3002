"""The command that runs retention."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

import typer

from unghost.cli import output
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
from unghost.cli.evidence import evidence_json
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.cli.output import counted
from unghost.errors import InvalidInput
from unghost.guard import webhook
from unghost.store.records import SweepResult


def sweep(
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

    A back end's cases are judged only when it is named. If work is left over, it exits with 1.

    Examples:
      unghost sweep
      unghost sweep --backend redis://localhost:6379 --purge --no-backups
    """
    with ExitStack() as stack, output.working("Sweeping"):
        if backend:
            memory, work = stack.enter_context(guarded(backend, backup, no_backups, home, keys))
            if not all([work.retire(replica) for replica in retire or ()]):  # noqa: C419 - Each is retired.
                raise InvalidInput("No back end has such a replica or backup. `unghost cases --json` has the names.")
            changed = work.sweep(max_wait_ms / 1000, purge=purge)
        else:
            require_backend(purge, backup, no_backups, retire)
            memory, changed = stack.enter_context(open_memory(home, keys)), []
        result = memory.sweep()
        undelivered = webhook.deliver(memory._home, REAL_TIME.sleep, insist=True)
    _print_sweep(replace(result, receipts=(*changed, *result.receipts)), undelivered, as_json)
    output.finish(not (result.cases or result.waiting or undelivered))


def _print_sweep(result: SweepResult, undelivered: int, as_json: bool) -> None:
    if as_json:
        counts = {"expired": result.expired, "waiting": result.waiting, "undelivered": undelivered}
        output.print_json(counts | evidence_json(result.receipts, result.cases))
        return
    for receipt in result.receipts:
        output.print_receipt(receipt)
    print(f"Swept {counted(result.expired, 'expired record')}. {counted(len(result.cases), 'case')} open.")
    if result.waiting:
        print(f"Left {counted(result.waiting, 'expired record')} in place. To see why, run: unghost doctor")
    if undelivered:
        print(f"The webhook did not take {counted(undelivered, 'receipt')}. The next sweep tries again.")
