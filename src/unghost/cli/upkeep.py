"""Commands that look after a home."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Annotated, Any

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
from unghost.cli.evidence import case_json
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.cli.output import counted
from unghost.errors import InvalidInput
from unghost.guard import webhook
from unghost.ledger.receipts import Case, Receipt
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
        output.print_json(counts | _evidence_json(result.receipts, result.cases))
        return
    for receipt in result.receipts:
        output.print_receipt(receipt)
    print(f"Swept {counted(result.expired, 'expired record')}. {counted(len(result.cases), 'case')} open.")
    if result.waiting:
        print(f"Left {counted(result.waiting, 'expired record')} in place. To see why, run: unghost doctor")
    if undelivered:
        print(f"The webhook did not take {counted(undelivered, 'receipt')}. The next sweep tries again.")


def _evidence_json(receipts: Sequence[Receipt], cases: Sequence[Case]) -> dict[str, Any]:
    return {"receipts": list(map(output.receipt_json, receipts)), "cases": list(map(case_json, cases))}


def restore(
    finish: Annotated[bool, typer.Option("--finish", help="Accept the data as it is now.")] = False,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Accept a data folder that was put back from a copy.

    Until then nothing is swept, and every forget stays an open case.

    Examples:
      unghost restore --finish
    """
    if not finish:
        raise InvalidInput("Put the copy in place of the home's data folder, then run: unghost restore --finish")
    with open_memory(home, keys) as memory, output.working("Replaying the ledger"):
        issued, cases = memory.finish_restore(), memory.cases()
    if as_json:
        output.print_json(_evidence_json(issued, cases))
    else:
        print(f"No restore is pending now. {counted(len(cases), 'case')} open.")
        for receipt in issued:
            output.print_receipt(receipt)
    output.finish(not cases)


def doctor(home: HomeOption = None, keys: KeysOption = None, as_json: JsonOption = False) -> None:
    """Check every key, record, ledger entry and receipt.

    It also destroys again any key that the ledger calls destroyed. A problem exits with 1.

    Examples:
      unghost doctor
    """
    with open_memory(home, keys) as memory, output.working("Checking"):
        findings = memory.doctor()
    ok = all(finding.ok for finding in findings)
    if as_json:
        output.print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        rows = [(finding.check, "ok" if finding.ok else "PROBLEM", finding.detail) for finding in findings]
        output.table(("Check", "Result", "Detail"), rows)
    output.finish(ok)
