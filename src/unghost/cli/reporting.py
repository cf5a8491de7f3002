"""The command that reports on a home."""

from typing import Annotated

import msgspec
import typer

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory


def report(
    file: Annotated[str, typer.Argument(help="Where to write it: a name that ends in .html, .csv or .json.")],
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a report on every forget, for the policy's owner.

    It verifies the ledger and every receipt, and holds no stored value or name. If anything needs attention, the
    file is still written and it exits with 1.

    Examples:
      unghost report erasure.html
      unghost report erasure.csv
    """
    from unghost.report import write

    with open_memory(home, keys) as memory, output.working("Verifying"):
        made = write(memory, file)
    if as_json:
        summary = {name: getattr(made, name) for name in ("complete", "attention", "request_totals", "expiry_totals")}
        output.print_json({"file": file, **msgspec.to_builtins(summary, str_keys=True)})
    else:
        totals = ", ".join(f"{total.forgets:,} {name}" for name, total in made.request_totals.items() if total.forgets)
        print(f"Wrote {file}. Requests: {totals or 'none'}.")
        for sentence in made.attention:
            print(f"  {sentence}")
        for warning in (check for check in made.ledger.checks if check.result == "warning"):
            print(f"  {warning.detail}")
    output.finish(made.complete)
