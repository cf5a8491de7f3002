"""The options and the command that work on foreign stores."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Annotated

import typer

from unghost.backends.urls import connect
from unghost.cli import output
from unghost.cli.options import JsonOption, open_memory
from unghost.errors import InvalidInput
from unghost.guard import probe as probing
from unghost.guard.casework import Casework
from unghost.guard.quarantine import Time
from unghost.guard.site import Site
from unghost.store.memory import Memory

BackendOption = Annotated[
    list[str] | None, typer.Option("--backend", metavar="URL", help="Work on this store instead. Repeatable.")
]
PurgeOption = Annotated[bool, typer.Option("--purge", help="Lock and rewrite the back ends' files.")]
BackupOption = Annotated[
    list[str] | None, typer.Option("--backup", metavar="DIR", help="The back ends' backups, to scan. Repeatable.")
]
NoBackupsOption = Annotated[bool, typer.Option("--no-backups", help="Declare that the back ends have no backups.")]
WaitOption = Annotated[
    int, typer.Option("--max-wait-ms", min=0, max=10**9, metavar="MS", help="How long to wait for replicas.")
]

REAL_TIME = Time(time.time, time.sleep)


@contextmanager
def guarded(
    urls: list[str], backup: list[str] | None, no_backups: bool, home: str | None, keys: str | None
) -> Iterator[tuple[Memory, Casework]]:
    if backup and no_backups:
        raise InvalidInput("Give --backup or --no-backups, not both.")
    with ExitStack() as stack:
        backends = [stack.enter_context(closing(connect(url))) for url in urls]
        sites = [Site(backend, backups=[] if no_backups else backup or None) for backend in backends]
        memory = stack.enter_context(open_memory(home, keys, create=True))
        yield memory, Casework(memory._home, sites, REAL_TIME)


def require_backend(*given: object) -> None:
    if any(given):
        raise InvalidInput("--purge, --backup, --no-backups and --retire go with --backend.")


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
