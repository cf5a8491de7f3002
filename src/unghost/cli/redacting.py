"""The command that removes fields from a record."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from unghost.cli import output, plans
from unghost.cli.options import (
    DryRunOption,
    HomeOption,
    JsonOption,
    KeysOption,
    NamespaceOption,
    ReferenceOption,
    TokenOption,
    YesOption,
    only,
    open_memory,
)
from unghost.rules.vocabulary import Status


def redact(
    key: str,
    fields: Annotated[list[str], typer.Argument(metavar="FIELD...", help="Such as phone, or address.street.")],
    ns: NamespaceOption = None,
    reference: ReferenceOption = None,
    idempotency_token: TokenOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove fields from a record, for good, and keep the rest.

    The record's old key is destroyed, and what was derived from it is forgotten. With --json it prints the signed
    receipt. An incomplete redaction exits with 1.

    Examples:
      unghost redact profile phone address.street --ns users/alice
      unghost redact profile phone --ns users/alice --dry-run
    """
    with open_memory(home, keys) as memory:
        call: Callable[..., Any] = memory.redact
        run = partial(call, key, fields, namespace=only(ns), reference=reference, idempotency_token=idempotency_token)
        receipt = plans.carry_out(partial(run, dry_run=True), run, plans.Asking(dry_run, yes, as_json))
    if receipt.status is Status.ABSENT:
        output.note(f"Check the key and the fields{'' if ns else ', and name the namespace with --ns'}.")
    output.finish(receipt.complete)
