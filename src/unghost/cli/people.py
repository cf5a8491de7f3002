"""A request for one person across the stores of a stores file, and the options that only go with one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import typer

from unghost import Receipt
from unghost.cli import output, plans
from unghost.cli.options import Setup
from unghost.errors import InvalidInput

Ids = Annotated[
    list[str] | None,
    typer.Option("--id", metavar="NAME=VALUE", help="With --stores: another id, such as email=... Repeatable."),
]
Also = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="With --stores: another text of theirs to look for. Repeatable."),
]
Theirs = Annotated[
    list[str] | None,
    typer.Option(metavar="STORE:RECORD", help="With --stores: in this record, such a text is another person's own."),
]


def ids_in(options: Sequence[str] | None) -> dict[str, list[str]]:
    found = defaultdict(list)
    for option in options or ():
        name, _, value = option.partition("=")
        if not (name.strip() and value):
            raise InvalidInput("--id takes NAME=VALUE, such as email=ann@example.com. Neither may be empty.")
        found[name.strip()].append(value)
    return dict(found)


def forget(setup: Setup, request: dict[str, object], asking: plans.Asking) -> Receipt:
    with setup.stores() as stores:
        call: Callable[..., Any] = stores.forget_subject
        run = partial(call, **request, purge=setup.purge, max_wait_ms=setup.max_wait_ms)
        receipt = plans.carry_out(partial(run, dry_run=True), run, asking)
    if not (receipt.complete or setup.purge):
        output.note("Nothing was purged. Run the same command again with --purge.")
    return receipt
