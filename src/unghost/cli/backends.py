"""The options that name foreign stores, and what they lead to."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated

import typer

from unghost.backends.urls import connect
from unghost.cli.options import open_memory
from unghost.errors import InvalidInput
from unghost.guard.client import Site
from unghost.guard.quarantine import Time
from unghost.guard.workflow import Casework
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
    backups = declared_backups(backup, no_backups)
    with ExitStack() as stack:
        backends = [stack.enter_context(closing(connect(url))) for url in urls]
        sites = [Site(backend, backups=backups) for backend in backends]
        memory = stack.enter_context(open_memory(home, keys, create=True))
        yield memory, Casework(memory._home, sites, REAL_TIME)


def declared_backups(backup: list[str] | None, no_backups: bool) -> list[str] | None:
    """None is unknown, which keeps a forget from `erased`."""
    if backup and no_backups:
        raise InvalidInput("Give --backup or --no-backups, not both.")
    return [] if no_backups else backup or None


def require_backend(*given: object) -> None:
    if any(given):
        raise InvalidInput("--purge, --backup, --no-backups and --retire go with --backend.")
