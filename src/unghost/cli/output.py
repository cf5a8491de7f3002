"""Printing: results to standard output, notes and progress to standard error.

Rich is imported only where it draws something, which keeps start-up short.
"""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NoReturn

import typer

from unghost import Receipt
from unghost.rules.verdict import Verdict
from unghost.rules.vocabulary import Caution, Status
from unghost.wording import counted

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOURS = {Status.ERASED: "green", Status.GHOST: "red"}
_SHORT_TABLE = 20


def harmless(text: str) -> str:
    """Escape a text's control characters, so that stored text cannot steer the terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def go_on_after(last: str) -> None:
    """Say that a list was cut short, and how to get the rest."""
    note(f"Go on with --after {shlex.quote(last)}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def receipt_json(receipt: Receipt) -> object:
    return json.loads(receipt.to_json())


def finish(ok: bool) -> NoReturn:
    raise typer.Exit(0 if ok else 1)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(heading, overflow="fold") for heading in headings]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        drawn.add_row(*(Text("" if cell is None else harmless(str(cell))) for cell in row))
    # In a pipe each row stays on one line, for grep.
    Console(width=None if sys.stdout.isatty() else 100_000).print(drawn)


def short_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table of only the first few rows, so that the summary which follows stays in sight."""
    if rows:
        table(headings, rows[:_SHORT_TABLE])
        print(f"... and {len(rows) - _SHORT_TABLE:,} more. --json has all.\n" if len(rows) > _SHORT_TABLE else "")


def print_verdict(verdict: Verdict) -> None:
    typer.secho(verdict.status, fg=_COLOURS.get(verdict.status, "yellow"), bold=True, nl=False)
    print(f": {verdict.summary}")
    for signal in verdict.signals:
        print(f"  {signal.code}: {signal.reason}\n    Next: {signal.next_step}")
    for caution in verdict.cautions:  # The summary has their reasons.
        print(f"  caution {caution.code}: {caution.next_step}")


def print_cautions(cautions: Iterable[Caution]) -> None:
    """Print cautions that no summary has stated, as those of a dry run."""
    for caution in cautions:
        print(f"  caution {caution.code}: {caution.reason}\n    Next: {caution.next_step}")


def print_receipt(receipt: Receipt, as_json: bool = False) -> None:
    if as_json:
        print(receipt.to_json())
        return
    print_verdict(receipt.verdict)
    if receipt.stores:
        print()
        rows = [(each.name, each.status, f"{each.count:,}", "; ".join(each.declared)) for each in receipt.stores]
        table(("Store", "Status", "Count", "Only declared"), rows)
        print()
    for reason in (receipt.waiver or "").splitlines():
        print(f"Waiver: {harmless(reason)}")
    reference = f", reference {harmless(receipt.reference)}" if receipt.reference else ""
    print(f"{counted(receipt.count, 'record')}, receipt {receipt.id}{reference}")


@contextmanager
def working(what: str) -> Iterator[None]:
    """Show a moving bar during work of unknown length. It is shown only on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    with Progress(what, BarColumn(), TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:
        bar.add_task(what, total=None)
        yield


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, and yield the function that moves it one step."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (what, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def reading(file: BinaryIO, size: int, what: str) -> Iterator[BinaryIO]:
    """Yield the file, and show a bar that follows the reads if its size is known."""
    if not (size and sys.stderr.isatty()):
        with working(what):
            yield file
        return
    from rich.console import Console
    from rich.progress import wrap_file

    with wrap_file(file, size, description=what, console=Console(stderr=True), transient=True) as wrapped:
        yield wrapped
