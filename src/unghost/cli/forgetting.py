"""Commands that forget."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from unghost.cli import output
from unghost.cli.backends import (
    BackendOption,
    BackupOption,
    NoBackupsOption,
    PurgeOption,
    WaitOption,
    guarded,
    require_backend,
)
from unghost.cli.options import HomeOption, JsonOption, KeysOption, NamespaceOption, SubjectOption, only, open_memory
from unghost.cli.output import counted
from unghost.errors import ErasureRetentionViolation, InvalidInput
from unghost.guard import requests
from unghost.guard.casework import Casework
from unghost.ledger.receipts import Receipt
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
    backend: BackendOption = None,
    purge: PurgeOption = False,
    backup: BackupOption = None,
    no_backups: NoBackupsOption = False,
    max_wait_ms: WaitOption = 2000,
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
      unghost forget --ns users/alice --backend redis://localhost:6379 --purge --no-backups
    """
    target = _Target(key, only(ns), only(subject))
    target.check(block, foreign=bool(backend))
    plan: Callable[[], Plan]
    run: Callable[..., Any]
    with ExitStack() as stack:
        if backend:
            request = requests.signed_as(target.request(), reference, idempotency_token)
            _, work = stack.enter_context(guarded(backend, backup, no_backups, home, keys))
            plan, run = partial(work.plan, request), partial(_guarded, work, request, max_wait_ms / 1000, purge)
        else:
            require_backend(purge, backup, no_backups)
            memory = stack.enter_context(open_memory(home, keys))
            run = partial(target.call(memory, block), reference=reference, idempotency_token=idempotency_token)
            plan = partial(run, dry_run=True)
        if dry_run:
            _print_plan(plan(), as_json)
            return
        if not yes:
            _confirm(plan())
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


class _Target(NamedTuple):
    """Compared with None throughout: an empty KEY must be refused, not read as "the whole namespace"."""

    key: str | None
    ns: str | None
    subject: str | None

    def check(self, block: bool, foreign: bool) -> None:
        if self == (None, None, None):
            raise InvalidInput("Name what to forget: a KEY, --ns or --subject.")
        if self.subject is not None and (self.key, self.ns) != (None, None):
            raise InvalidInput("--subject forgets that subject everywhere, so it takes no KEY and no --ns.")
        if block and (foreign or self.key is not None):
            raise InvalidInput("--block goes with a namespace or a subject, not with a KEY or --backend.")

    def call(self, memory: Memory, block: bool) -> Callable[..., Any]:
        if self.subject is not None:
            return partial(memory.forget_subject, self.subject, block=block)
        if self.key is not None:
            return partial(memory.forget, self.key, namespace=self.ns)
        return partial(memory.forget_namespace, self.ns, block=block)

    def request(self) -> requests.Request:
        if self.subject is not None:
            return requests.for_subject(self.subject)
        return requests.for_namespace(self.ns) if self.key is None else requests.for_keys([self.key], self.ns)


def _guarded(work: Casework, request: requests.Request, max_wait: float, purge: bool) -> Receipt:
    try:
        return work.forget(request, max_wait, purge=purge)
    except ErasureRetentionViolation as violation:
        if violation.receipt is None:
            raise
        return violation.receipt


def _print_plan(plan: Plan, as_json: bool) -> None:
    if as_json:
        output.print_json({"dry_run": True, "count": plan.count, "records": msgspec.to_builtins(plan.records)})
    else:
        print(f"Would forget {counted(plan.count, 'record')}. Nothing was changed.")


def _confirm(plan: Plan) -> None:
    if plan.count <= 1:
        return
    question = f"This forgets {counted(plan.count, 'record')} for good."
    if not sys.stdin.isatty():
        raise InvalidInput(f"{question} Add --yes to go on.")
    print(f"{question} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        output.note("Nothing was forgotten.")
        output.finish(ok=False)
