"""Commands that back the data up and put it back."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any, NoReturn

import typer

from unghost import Memory, Receipt, admin, times
from unghost.admin import Found, Restore
from unghost.cli import options, output
from unghost.cli.evidence import evidence_json
from unghost.cli.options import home_folder, is_url, open_memory
from unghost.cli.plans import ask
from unghost.errors import InvalidInput
from unghost.wording import counted

_USELESS = "It is useless without the live keyring in {keys}: it holds no keys, and no {policy} either."
_POLICY_LOST = "The policy was in the database too. If there was one, set it again: unghost policy FILE"
_COUNTS = {
    "restored": "as in the backup",
    "changes_undone": "of them with a later change undone",
    "renewals_kept": "of them with a later expiry kept",
    "removed": "removed, because the backup lacks them",
    "kept_for_holds": "kept as they are, for a legal hold",
    "kept_redacted": "kept as they are, because they were redacted or given a new key",
    "still_forgotten": "of the backup still forgotten or swept",
    "remainders_lost": "LOST: they went on under a new key, as after a redaction, and only a newer copy has that",
    "unreadable": "UNREADABLE: damaged, or this keyring lacks the key",
}
_FOUND = {
    Found.MISSING: "The home's data is missing, so whatever was written after the backup is lost.",
    Found.DAMAGED: "The home's data is damaged. What cannot be read of it is lost, and is in no count.",
    Found.OLDER: "The home's data is an older copy that was put back.",
}


def backup(
    file: Annotated[str, typer.Argument(help="A new file, apart from the keys.")],
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Write the data to one file, while others go on writing.

    The file holds only ciphertext. Later forgets reach into it, and it is useless without the live keyring.

    Examples:
      unghost backup monday.db
    """
    with output.working("Backing up"):
        made = admin.backup(home_folder(home), file, keys=keys)
    policy = "policy" if is_url(home) else "unghost.toml"
    warning = _USELESS.format(keys=admin.key_place(home_folder(home), keys), policy=policy)
    if as_json:
        output.print_json(asdict(made) | {"file": str(made.file), "warning": warning})
    else:
        print(f"Wrote {made.file}: {counted(made.rows, 'sealed row')}, {counted(made.size, 'byte')}.\n{warning}")
        if not is_url(keys):
            print("Never back the keys up. For a second live copy of them, see: unghost keys mirror --help")


def restore(
    file: Annotated[str | None, typer.Argument(help="A backup, or a copy of the data folder.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Accept the data as it is, and what was lost.")] = False,
    discard_newer: Annotated[
        bool, typer.Option("--discard-newer", help="With --finish: destroy the records that only a newer copy has.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what would change, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    save_in: Annotated[
        str | None, typer.Option("--save-in", metavar="DIR", help="Where to save what the restore replaces.")
    ] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Set the records back to a backup's. What was forgotten stays forgotten.

    Receipts, cases, holds, held records and redactions stay too, as far as the home's data can still be read.
    If it cannot, nothing is swept and every forget stays an open case until you run --finish.
    What it replaces is saved in HOME/replaced, or for a home in PostgreSQL in a folder replaced beside FILE.

    Examples:
      unghost restore monday.db --dry-run
      unghost restore monday.db
      unghost restore --finish
    """
    if file is None and not finish:
        raise InvalidInput("Name a backup. To accept a data folder that you put back, run: unghost restore --finish")
    if discard_newer and file is not None:
        raise InvalidInput("Restore first, and look at the result. Then run: unghost restore --finish --discard-newer")
    if file is None:
        with open_memory(home, keys) as memory:
            _finish(memory, discard_newer, dry_run, yes, as_json)
    with ExitStack() as progress:

        def confirm(planned: Restore) -> bool:
            progress.close()
            output.note("\n".join(_lines(planned, "Would restore")))
            undone = f"This undoes the later writes to {counted(planned.counts.undone, 'record')}."
            _ask(undone if planned.counts.undone else "Some of the data may be lost.")
            progress.enter_context(output.working("Restoring"))
            return True

        progress.enter_context(output.working("Comparing" if dry_run else "Restoring"))
        asking = None if yes else confirm
        done = admin.restore(home_folder(home), file, keys=keys, dry_run=dry_run, save_in=save_in, confirm=asking)
    if dry_run:
        _print(done, as_json, {"dry_run": True}, "Nothing was changed.")
        output.finish(ok=True)
    if done.found is Found.MISSING and is_url(home):
        output.note(_POLICY_LOST)
    with open_memory(home, keys) as memory:
        issued = memory.finish_restore() if finish else []
        pending, newer, cases = done.pending and not finish, admin.orphans(memory), memory.cases()
    facts = {"pending": pending, "only_in_newer_copies": newer, **evidence_json(issued, cases)}
    _print(done, as_json, facts, "\n".join(_next_steps(done, pending, newer, len(cases))))
    output.finish(not (pending or done.counts.remainders_lost or done.counts.unreadable))


def _print(outcome: Restore, as_json: bool, facts: dict[str, Any], closing: str) -> None:
    if as_json:
        made, saved = times.iso(outcome.made_at) if outcome.made_at else None, list(map(str, outcome.saved))
        output.print_json({**asdict(outcome), "saved": saved, "made_at": made, **facts})
    else:
        print(*_lines(outcome, "Would restore" if "dry_run" in facts else "Restored"), closing, sep="\n")


def _lines(outcome: Restore, verb: str) -> Iterator[str]:
    yield f"{verb} the {f'backup of {times.short(outcome.made_at)}' if outcome.made_at else 'copy'}. Records:"
    for name, number in asdict(outcome.counts).items():
        if number or name == "restored":
            yield f"{number:>9,} {_COUNTS[name]}"
    if outcome.found in _FOUND:
        yield _FOUND[outcome.found]
    if outcome.ledger_lost:
        yield (
            f"The ledger loses about {counted(outcome.ledger_lost, 'position')}, and the receipts there. Those forgets "
            "still hold."
        )


def _next_steps(done: Restore, pending: bool, newer: int, cases: int) -> Iterator[str]:
    for path in done.saved:
        yield f"What was replaced is in {path}"
    if newer:
        yield f"The keys of {counted(newer, 'record')} that only a newer copy has are kept, so it can be restored."
    if pending:
        yield "The restore is pending: nothing is swept, and forgets stay open cases. Restore a newer backup if"
        yield "you have one, renew what must not expire, and then run: unghost restore --finish"
    else:
        yield f"No restore is pending now. {counted(cases, 'case')} open."


def _finish(memory: Memory, discard_newer: bool, dry_run: bool, yes: bool, as_json: bool) -> NoReturn:
    orphans = admin.orphans(memory) if discard_newer else 0
    keys = f"the keys of {counted(orphans, 'record')} that only a newer copy has"
    if discard_newer and memory.holds():
        raise InvalidInput("A legal hold is in force, and may cover records that only a newer copy has.")
    if dry_run:
        if as_json:
            output.print_json({"dry_run": True, "discarded": orphans})
        else:
            print(f"Would accept the data as it is{f', and destroy {keys}' if orphans else ''}. Nothing was changed.")
        output.finish(ok=True)
    if orphans and not yes:
        _ask(f"This destroys {keys}. No backup will bring those back.")
    with output.working("Replaying the ledger"):
        issued: list[Receipt] = memory.finish_restore(discard_newer=discard_newer)
        cases = memory.cases()
    if as_json:
        output.print_json(evidence_json(issued, cases) | ({"discarded": orphans} if discard_newer else {}))
    else:
        destroyed = f"Destroyed {keys}. " if orphans else ""
        print(f"{destroyed}No restore is pending now. {counted(len(cases), 'case')} open.")
        for receipt in issued:
            output.print_receipt(receipt)
    output.finish(not cases)


def _ask(question: str) -> None:
    ask(question, "Nothing was changed.")
