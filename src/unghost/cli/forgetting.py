"""Commands that forget."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
import typer

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, NamespaceOption, SubjectOption, only, open_memory
from unghost.cli.output import counted
from unghost.errors import InvalidInput
from unghost.rules.vocabulary import Status
from unghost.store.memory import Memory
from unghost.store.records import Plan


def forget(
    key: Annotated[str | None, typer.Argument(help="One record. Without it, all of --ns or --subject.")] = None,
    ns: NamespaceOption = None,
    subject: SubjectOption = None,
    reference: Annotated[str | None, typer.Option(metavar="TICKET", help="Goes into the receipt.")] = None,
    idempotency_token: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="The same token returns the same receipt.")
    ] = None,
    block: Annotated[bool, typer.Option("--block", help="Refuse later writes until `unblock`.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before forgetting several records.")] = False,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forget a record, a namespace or a subject, for good.

    With --json it prints the signed receipt. An incomplete forget exits with 1.

    Examples:
      unghost forget tz --ns users/alice
      unghost forget --ns users/alice --dry-run
      unghost forget --subject alice --reference DSR-1042 --yes --json > receipt.json
    """
    call = _choose(key, only(ns), only(subject), block)
    with open_memory(home, keys) as memory:
        run = partial(call(memory), reference=reference, idempotency_token=idempotency_token)
        if dry_run:
            _print_plan(run(dry_run=True), as_json)
            return
        if not yes:
            _confirm(run(dry_run=True))
        with output.working("Forgetting"):
            receipt = run()
    if as_json:
        print(receipt.to_json())
    else:
        output.print_receipt(receipt)
    if receipt.status is Status.ABSENT and key is not None and ns is None:
        output.note("Only the root namespace was searched. Name another with --ns.")
    output.finish(receipt.complete)


def unblock(
    ns: NamespaceOption = None,
    subject: SubjectOption = None,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Allow writes again after `forget --block`.

    If that name was not blocked, it exits with 1.

    Examples:
      unghost unblock --subject alice
    """
    with open_memory(home, keys) as memory:
        lifted = memory.unblock(namespace=only(ns), subject=only(subject))
    if as_json:
        output.print_json({"unblocked": lifted})
    else:
        print("Unblocked." if lifted else "There was no block on that name.")
    output.finish(lifted)


def _choose(
    key: str | None, ns: str | None, subject: str | None, block: bool
) -> Callable[[Memory], Callable[..., Any]]:
    # `is None` throughout: an empty KEY must be refused, not read as "the whole namespace".
    if subject is not None:
        if key is not None or ns is not None:
            raise InvalidInput("--subject forgets that subject everywhere, so it takes no KEY and no --ns.")
        return lambda memory: partial(memory.forget_subject, subject, block=block)
    if key is not None:
        if block:
            raise InvalidInput("--block goes with a namespace or a subject, not with a KEY.")
        return lambda memory: partial(memory.forget, key, namespace=ns)
    if ns is None:
        raise InvalidInput("Name what to forget: a KEY, --ns or --subject.")
    return lambda memory: partial(memory.forget_namespace, ns, block=block)


def _print_plan(plan: Plan, as_json: bool) -> None:
    if as_json:
        output.print_json({"dry_run": True, "count": plan.count, "records": msgspec.to_builtins(plan.records)})
    else:
        print(f"Would forget {counted(plan.count, 'record')}. Nothing was changed.")


def _confirm(plan: Plan) -> None:
    if plan.count <= 1:
        return
    question = f"This forgets {counted(plan.count, 'record')}, and no backup can bring them back."
    if not sys.stdin.isatty():
        raise InvalidInput(f"{question} Add --yes to go on.")
    print(f"{question} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        output.note("Nothing was forgotten.")
        output.finish(ok=False)
