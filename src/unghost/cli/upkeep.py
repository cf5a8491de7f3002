"""Commands that look after a home."""

from dataclasses import asdict
from typing import Annotated

import typer

from unghost.cli import output
from unghost.cli.evidence import case_json
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.cli.output import counted
from unghost.errors import InvalidInput


def sweep(home: HomeOption = None, keys: KeysOption = None, as_json: JsonOption = False) -> None:
    """Destroy expired records, and judge open cases again.

    If work is left over, it exits with 1.

    Examples:
      unghost sweep
    """
    with open_memory(home, keys) as memory, output.working("Sweeping"):
        result = memory.sweep()
    if as_json:
        receipts = [output.receipt_json(receipt) for receipt in result.receipts]
        cases = [case_json(case) for case in result.cases]
        output.print_json({"expired": result.expired, "waiting": result.waiting, "receipts": receipts, "cases": cases})
    else:
        print(f"Swept {counted(result.expired, 'expired record')}. {counted(len(result.cases), 'case')} open.")
        if result.waiting:
            print(f"Left {counted(result.waiting, 'expired record')} in place. To see why, run: unghost doctor")
    output.finish(not (result.cases or result.waiting))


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
        receipts = [output.receipt_json(receipt) for receipt in issued]
        output.print_json({"receipts": receipts, "cases": [case_json(case) for case in cases]})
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
