"""Commands that back the data up and put it back."""

from typing import Annotated

import typer

from unghost.cli import output
from unghost.cli.evidence import evidence_json
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.cli.output import counted
from unghost.errors import InvalidInput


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
        output.print_json(evidence_json(issued, cases))
    else:
        print(f"No restore is pending now. {counted(len(cases), 'case')} open.")
        for receipt in issued:
            output.print_receipt(receipt)
    output.finish(not cases)
