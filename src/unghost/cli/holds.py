"""Commands for legal holds."""

from dataclasses import asdict
from typing import Annotated

import typer

from unghost import Case, Hold, Receipt, times
from unghost.cli import options, output
from unghost.cli.evidence import evidence_json
from unghost.cli.forget import Target
from unghost.cli.options import Setup, only, open_memory
from unghost.errors import BackendError, InvalidInput
from unghost.ledger.receipts import statement_of
from unghost.rules.vocabulary import Status
from unghost.wording import counted


def hold(
    reference: Annotated[str, typer.Option(metavar="TICKET", help="What the hold is for. It must hold no name.")],
    key: Annotated[str | None, typer.Argument(help="One record. Without it, all of --ns or --subject.")] = None,
    ns: options.Namespace = None,
    subject: options.Subject = None,
    backend: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Also mark this store's open cases now. Repeatable.")
    ] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Put a legal hold on a record, a namespace or a subject.

    Until its release, a forget, redaction or expiry hides what it covers and destroys nothing. It also binds the
    guards that use this home. A hold shows no name, so only its reference will tell you what it is for.

    Examples:
      unghost hold --subject alice --reference CASE-77
      unghost hold contract --ns users/alice --reference CASE-78
      unghost hold --ns users/alice --reference CASE-79 --backend redis://localhost:6379
    """
    target = Target(key, only(ns), only(subject))
    if target == (None, None, None) or (subject and (key, ns) != (None, None)):
        raise InvalidInput("Name what to hold: a KEY with or without --ns, or --ns alone, or --subject alone.")
    stores = Setup(home, keys, backend, purge=False, backup=None, no_backups=False, max_wait_ms=0)
    with stores.opened() as (memory, guard):
        covered = target.call(memory)(dry_run=True).count
        hold_id = (guard or memory).hold(subject=target.subject, namespace=target.ns, key=key, reference=reference)
    if as_json:
        output.print_json({"id": hold_id})
    else:
        print(f"Placed hold {hold_id}, reference {output.harmless(reference)}.")
    if not (covered or backend):
        output.note("The home has no record under that name now. Check its spelling, unless it is a guarded store's.")


def holds(home: options.Home = None, keys: options.Keys = None, as_json: options.Json = False) -> None:
    """List the legal holds in force.

    Examples:
      unghost holds
    """
    with open_memory(home, keys) as memory:
        found = memory.holds()
    if as_json:
        output.print_json([_hold_json(each) for each in found])
    elif found:
        output.table(("Placed", "Covers", "Reference", "Hold"), map(_hold_row, found))
    else:
        print("No holds.")


def release(
    hold_id: Annotated[str, typer.Argument(metavar="ID", help="From `unghost holds`.")],
    backend: options.Backend = None,
    purge: options.Purge = False,
    backup: options.Backup = None,
    no_backups: options.NoBackups = False,
    max_wait_ms: options.Wait = 2000,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """End a legal hold, and destroy what was waiting for that.

    With --backend it then sweeps that store's cases. If something that it took up is not complete, it exits with 1.

    Examples:
      unghost release 6f1c0e5b9a7d4c38b2e1f0a9d8c7b6a5
      unghost release 6f1c0e5b9a7d4c38b2e1f0a9d8c7b6a5 --backend redis://localhost:6379 --purge --no-backups
    """
    stores = Setup(home, keys, backend, purge, backup, no_backups, max_wait_ms)
    with stores.opened() as (memory, guard), output.working("Releasing"):
        receipts = memory.release(hold_id)
        try:
            receipts += stores.sweep(guard) if guard else []
        except BackendError as error:
            raise BackendError(f"The hold is released, but: {error} Go on with `unghost sweep --backend`.") from None
        cases, others = memory.cases(), memory.holds()
    newest = list({statement_of(receipt).transaction: receipt for receipt in receipts}.values())
    # With no hold left, a case that is still `held` is a guarded store's, which only its own sweep can finish.
    stranded = not others and any(case.status is Status.HELD for case in cases)
    _print_release(newest, cases, as_json)
    if stranded:
        output.note(
            "A guarded store still has what the hold kept. Finish with: unghost sweep --backend URL, or --stores FILE"
        )
    output.finish(all(receipt.complete for receipt in newest) and not stranded)


def _print_release(receipts: list[Receipt], cases: list[Case], as_json: bool) -> None:
    if as_json:
        output.print_json(evidence_json(receipts, cases))
        return
    for receipt in receipts:
        output.print_receipt(receipt)
    finished = counted(sum(receipt.complete for receipt in receipts), "request")
    print(f"Released the hold, which finished {finished}. {counted(len(cases), 'case')} open.")


def _hold_row(each: Hold) -> tuple[object, ...]:
    placed = "unknown" if each.placed_at is None else times.short(each.placed_at)
    return placed, each.covers or "unknown", each.reference, each.id


def _hold_json(each: Hold) -> dict[str, object]:
    return asdict(each) | {"placed_at": None if each.placed_at is None else times.iso(each.placed_at)}
