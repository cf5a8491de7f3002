"""The order of a run: check every row, ask, forget row by row, purge once, and report."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from unghost import Guard, Memory, Stores
from unghost.cli import output, plans
from unghost.cli.bulk import results
from unghost.cli.bulk.columns import listed
from unghost.cli.bulk.results import Outcome
from unghost.cli.bulk.sheet import MAX_BYTES, Choice, Row, Sheet, parse, refuse, respellings
from unghost.cli.options import Setup, read_file
from unghost.errors import BackendError, InvalidInput
from unghost.extension import Extension
from unghost.guard.bulk import GuardedRequests, HomeRequests, Requests
from unghost.rules.names import MAX_NAME_BYTES
from unghost.wording import counted

_NOTHING = "MATCHED NOTHING."


def forget_from(
    file: str, result: str | None, choice: Choice, block: bool, stores: Setup, asking: plans.Asking
) -> bool:
    """Forget each subject in a sheet, print the outcome, and return whether every row is complete."""
    if block and stores.backends:
        raise InvalidInput("--block does not go with --backend.")
    content, path = read_file(file, MAX_BYTES), results.result_path(file, result)
    with ExitStack() as stack:
        all_stores = None if stores.file is None else stack.enter_context(stores.stores())
        sheet = parse(content, replace(choice, ids=all_stores.ids) if all_stores else choice)
        _say_what_was_ignored(sheet)
        if all_stores:
            outcomes = [Outcome(row, 0, False, "", False) for row in sheet.rows]
            total = _plan_across(all_stores, outcomes, asking.as_json) if asking.dry_run or not asking.yes else 0
            forget = partial(_forget_across, all_stores, outcomes, stores)
        else:
            memory, guard = stack.enter_context(stores.opened())
            requests = GuardedRequests(guard, stores.max_wait_ms) if guard else HomeRequests(memory, block)
            outcomes, total = _check(requests, sheet.rows)
            if asking.dry_run or not asking.yes:
                _foresee_cautions(guard or memory, outcomes)
            forget = partial(_forget_in_turn, requests, outcomes, stores.purge)
        if asking.dry_run:
            _print_plan(outcomes, total, sheet.left_out, asking.as_json)
            return True
        if not asking.yes:
            for line in results.cautions_in_words(outcomes):
                output.note(line)
            plans.confirm(total, f"This forgets {counted(total, 'record')} for good, for {_rows(outcomes)}.")
        _keeping_the_result(forget, outcomes, path)
    if asking.as_json:
        results.print_json(outcomes, sheet.left_out, path)
    else:
        results.print_words(outcomes, path)
    output.note("Warning: the file of requests still holds the names, and no forget reaches it. Delete it when done.")
    return results.complete(outcomes)


def _say_what_was_ignored(sheet: Sheet) -> None:
    if sheet.title_rows:
        output.note(f"Skipped {counted(sheet.title_rows, 'row')} above the header.")
    if sheet.ignored_columns:
        output.note(f"Ignored these columns: {output.harmless(', '.join(sheet.ignored_columns))}.")
    if sheet.left_out:
        output.note(f"{listed(sheet.left_out)}: Left out by --where.")


def _check(requests: Requests, rows: list[Row]) -> tuple[list[Outcome], int]:
    """Look up what each row matches, and count the records that are to go.

    A record that several rows name counts once.
    """
    padded = "The store has this subject with its unseen spaces or marks. Use `forget --subject` for that one."
    refuse([f"Row {row.number}: {padded}" for row in rows if _also_known(requests, row.cell, row)])
    outcomes = []
    going: set[Hashable] = set()
    first: dict[str, int] = {}
    with output.progress("Checking", len(rows)) as advance:
        for row in rows:
            found, turn = requests.matches(row.subject), requests.turn(row.subject, row.reference)
            unmatched = not (found or turn.found)
            note = _hint(requests, row) if unmatched else ""
            if (number := first.setdefault(row.subject, row.number)) != row.number:
                note = f"The same subject as row {number}."
            outcomes.append(Outcome(row, len(found), unmatched, note, turn.earlier))
            going |= set() if turn.earlier else found
            advance()
    return outcomes, len(going)


def _foresee_cautions(store: Memory | Guard, outcomes: list[Outcome]) -> None:
    """Give each row the cautions of its dry run. One that an earlier run did keeps that run's receipt."""
    for outcome in outcomes:
        if not outcome.earlier:
            outcome.foreseen = store.forget_subject(outcome.row.subject, dry_run=True).cautions


def _also_known(requests: Requests, other: str, row: Row) -> bool:
    return other != row.subject and 0 < len(other.encode()) <= MAX_NAME_BYTES and bool(requests.matches(other))


def _hint(requests: Requests, row: Row) -> str:
    how = next(
        (how for other, how in dict(respellings(row.subject)).items() if _also_known(requests, other, row)), None
    )
    return f"MATCHED NOTHING, but the store has this subject {how}." if how else _NOTHING


def _keeping_the_result(forget: Callable[[], None], outcomes: list[Outcome], result: Path | None) -> None:
    if result:  # An unwritable file is found out now, and a killed run leaves no older result standing.
        results.write(result, outcomes)
    try:
        forget()
    except BaseException as error:
        done = sum(each.receipt is not None for each in outcomes)
        if done or not isinstance(error, InvalidInput):  # Asking again does not help against a refusal.
            rows = counted(len(outcomes), "row")
            output.note(f"Stopped after {done:,} of {rows}. Run the same command again to go on.")
        raise
    finally:
        if result:
            results.write(result, outcomes)


def _forget_in_turn(requests: Requests, outcomes: list[Outcome], purge: bool) -> None:
    with output.progress("Forgetting", len(outcomes)) as advance:
        for outcome in outcomes:
            turn = requests.turn(outcome.row.subject, outcome.row.reference)  # Again, since the check may be long ago.
            outcome.earlier &= turn.earlier
            outcome.receipt = requests.forget(outcome.row.subject, outcome.row.reference, turn.token)
            advance()
    if purge and isinstance(requests, GuardedRequests):
        _purge(requests)
    for outcome in outcomes:  # A later row or the purge may have moved a case on.
        if outcome.receipt and not outcome.receipt.complete:
            outcome.receipt = Extension(requests.memory).receipt(outcome.receipt.id)


def _across(stores: Stores, outcomes: list[Outcome], then: str, **how: Any) -> list[Any]:
    """Hand every row to the stores at once. The bar counts the people who are listed, and then shows the rest."""
    rows = [outcome.row for outcome in outcomes]
    asked = [{"subject": row.subject, "reference": row.reference, "ids": row.ids, "also": row.also} for row in rows]
    with ExitStack() as bar:
        advance, left = bar.enter_context(output.progress("Listing", len(rows))), iter(reversed(range(len(rows))))

        def progress() -> None:
            advance()
            if not next(left):
                bar.close()
                bar.enter_context(output.working(then))

        return stores.forget_subjects(asked, progress=progress, **how)


def _plan_across(stores: Stores, outcomes: list[Outcome], as_json: bool) -> int:
    """Fill in what a dry run shows of each row, and return how many records would go."""
    remarks: dict[str, list[int]] = {}
    for outcome, plan in zip(outcomes, _across(stores, outcomes, "Searching", dry_run=True), strict=True):
        outcome.matched, outcome.foreseen, outcome.stores = plan.count, plan.cautions, plan.stores
        outcome.unmatched, outcome.note = not plan.count, "" if plan.count else _NOTHING
        for remark in plans.remarks(plan):
            remarks.setdefault(remark, []).append(outcome.row.number)
    for remark, numbers in remarks.items() if not as_json else ():
        output.note(output.harmless(f"{listed(numbers)}: {remark}"))
    return sum({outcome.row.subject: outcome.matched for outcome in outcomes}.values())


def _forget_across(stores: Stores, outcomes: list[Outcome], setup: Setup) -> None:
    earlier = {receipt.id for receipt in stores.memory.receipts()}
    receipts = _across(stores, outcomes, "Forgetting", purge=setup.purge, max_wait_ms=setup.max_wait_ms)
    for outcome, receipt in zip(outcomes, receipts, strict=True):
        outcome.receipt, outcome.earlier, outcome.unmatched = receipt, receipt.id in earlier, not receipt.count
        outcome.note = "" if receipt.count else _NOTHING


def _purge(requests: GuardedRequests) -> None:
    try:
        with output.working("Purging"):
            requests.guard.purge(max_wait_ms=requests.max_wait_ms)
    except BackendError as error:  # The rows' receipts show it too.
        output.note(str(error))


def _unmatched(outcomes: list[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if each.unmatched]


def _rows(outcomes: list[Outcome]) -> str:
    earlier = sum(each.earlier and not each.unmatched for each in outcomes)
    done = f", {earlier:,} done by an earlier run" if earlier else ""
    return f"{counted(len(outcomes), 'row')} ({len(_unmatched(outcomes)):,} matching nothing{done})"


def _print_plan(outcomes: list[Outcome], total: int, left_out: list[int], as_json: bool) -> None:
    if as_json:
        rows = [
            {
                "row": o.row.number,
                "reference": o.row.reference,
                "count": o.matched,
                "note": o.note,
                "earlier": o.earlier,
                "cautions": msgspec.to_builtins(o.cautions),
                **({"stores": msgspec.to_builtins(o.stores)} if o.stores else {}),
            }
            for o in outcomes
        ]
        output.print_json(
            {"format": results.FORMAT, "dry_run": True, "count": total, "rows": rows, "left_out": left_out}
        )
        return
    unmatched = [(o.row.number, o.row.reference, o.note) for o in _unmatched(outcomes)]
    output.short_table(("Row", "Reference", "Note"), unmatched)
    for line in results.cautions_in_words(outcomes):
        print(line)
    print(f"Would forget {counted(total, 'record')}, for {_rows(outcomes)}. Nothing was changed.")
