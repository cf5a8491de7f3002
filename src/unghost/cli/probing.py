"""The command that shows what a store's own delete leaves."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from unghost.backends.urls import connect
from unghost.cli import output
from unghost.cli.backends import REAL_TIME
from unghost.cli.options import JsonOption
from unghost.guard import probe as probing
from unghost.guard.client import Site


def probe(
    url: Annotated[str, typer.Argument(help="The store, as for --backend.")], as_json: JsonOption = False
) -> None:
    """See what a store's own delete leaves.

    It writes 20 random records in a scratch namespace, deletes them, and looks for them. It touches no other
    record and runs no purge. It exits with 0 only if it saw them before and found nothing after.

    Examples:
      unghost probe redis://localhost:6379
      unghost probe 'chroma:///srv/chroma?collection=memories'
    """
    with closing(connect(url)) as backend, output.working("Probing"):
        result = probing.probe(Site(backend), REAL_TIME)
    if as_json:
        output.print_json({"clean": result.clean, **asdict(result)})
    else:
        _print_probe(result)
    output.finish(result.clean)


def _print_probe(result: probing.ProbeResult) -> None:
    print(f"{result.store}: {result.left} of {result.canaries} canaries are left after its own delete.")
    print(f"Before the delete, the scan saw {result.seen_before} of them.\n")
    if result.places:
        output.table(("Where", "Canaries"), result.places.items())
        print()
    lags = [(node, "did not converge" if lag is None else f"{lag:,.0f} ms") for node, lag in result.lag_ms.items()]
    output.table(("Node", "Measured lag"), lags)
    print()
    output.table(("Contract", "Observed"), result.contract.items())
    for gap in result.gaps:
        print(f"Not checked: {gap}.")
    records = output.counted(result.undeleted, "record")
    print(f"\nLeft behind, under {result.namespace}: {records}, and the canaries' random bytes until a purge.")
