"""What became of each row: in the result file, as JSON and in words. None of them holds a subject."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from unghost import Receipt, StorePlan, disk, documents
from unghost.cli import output
from unghost.cli.bulk.columns import listed
from unghost.cli.bulk.sheet import Row
from unghost.errors import InvalidInput
from unghost.ledger.receipts import statement_of
from unghost.rules.vocabulary import Caution, Status
from unghost.wording import counted

FORMAT = 1

_COLUMNS = ("row", "reference", "status", "count", "note", "earlier", "issued_at", "receipt", "format")
_GROUPS = ("erased", "hidden", "waived", "held", "open", "absent")


@dataclass
class Outcome:
    row: Row
    matched: int  # Before any row was forgotten.
    unmatched: bool  # Now, and in an earlier run.
    note: str
    earlier: bool
    receipt: Receipt | None = None
    foreseen: tuple[Caution, ...] = ()  # By a dry run.
    stores: tuple[StorePlan, ...] = ()  # Likewise.

    @property
    def cautions(self) -> tuple[Caution, ...]:
        return self.receipt.cautions if self.receipt else self.foreseen

    @property
    def group(self) -> str:
        status = self.receipt.status if self.receipt else None
        return status.value if status and status.value in _GROUPS else "open"

    @property
    def remark(self) -> str:
        if self.receipt is None:
            return "Not done. Run the same command again."
        if self.receipt.status is Status.ABSENT:
            remarks = [self.note or "Its records went with an earlier row."]
        elif self.receipt.status is Status.WAIVED:
            remarks = [f"Not shown to be erased. {' '.join((self.receipt.waiver or '').splitlines())}"]
        else:
            remarks = [f"{each.name}: {each.status}." for each in self.receipt.stores if not each.status.complete]
            remarks += [f"{signal.code}: {signal.next_step}" for signal in self.receipt.signals]
        return " ".join([*remarks, *(f"caution {caution.code}: {caution.reason}" for caution in self.cautions)])


def result_path(source: str, given: str | None) -> Path | None:
    if given is None and (
        source == "-" or not Path(source).resolve().is_file() or source.startswith(("/dev/std", "/dev/fd/"))
    ):
        return None
    path = Path(source).with_suffix(".result.csv") if given is None else Path(given)
    if given == "-" or (path.exists() and not _is_result(path)):
        raise InvalidInput(f"{path} is not a result file, and is left alone. Name another with --result.")
    return path


def write(path: Path, outcomes: list[Outcome]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    writer.writerows(map(_line, outcomes))
    try:
        disk.create(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the BOM.
    except OSError as error:
        raise disk.failure(f"write {path}, which --result can change", error) from None


def print_json(outcomes: list[Outcome], left_out: list[int], path: Path | None) -> None:
    rows = [
        _fields(each)
        | {
            "cautions": msgspec.to_builtins(each.cautions),
            "receipt": each.receipt and output.receipt_json(each.receipt),
        }
        for each in outcomes
    ]
    groups = Counter(each.group for each in outcomes)
    totals = {
        "count": _records(outcomes),
        "statuses": {group: groups[group] for group in _GROUPS if groups[group] or group != "waived"},
    }
    where = {"result": path and str(path), "rows": rows, "left_out": left_out}
    output.print_json({"format": FORMAT, "complete": complete(outcomes), **totals, **where})


def print_words(outcomes: list[Outcome], path: Path | None) -> None:
    unusual = [each for each in outcomes if each.group not in ("erased", "hidden")]
    rows = [(each.row.number, each.row.reference, _fields(each)["status"], each.remark) for each in unusual]
    output.short_table(("Row", "Reference", "Status", "Note"), rows)
    groups = Counter(each.group for each in outcomes)
    parts = [f"{groups[group]:,} {group}" for group in _GROUPS if groups[group] or group not in ("hidden", "waived")]
    print(f"{counted(len(outcomes), 'row')}, {counted(_records(outcomes), 'record')}: {', '.join(parts)}.")
    for line in cautions_in_words(outcomes):
        print(line)
    if earlier := sum(each.earlier for each in outcomes):
        print(f"{counted(earlier, 'row')} kept the receipt of an earlier run, since nothing was written after it.")
    if any(each.group == "absent" and each.unmatched for each in outcomes):
        print("Check the rows that matched nothing: subjects compare exactly, and `absent` is not erasure.")
    if path:
        print(f"Each row's receipt is listed in {path}.")


def cautions_in_words(outcomes: list[Outcome]) -> Iterator[str]:
    """State each caution once, with the rows that have it."""
    rows: dict[Caution, list[int]] = {}
    for outcome in outcomes:
        for caution in outcome.cautions:
            rows.setdefault(caution, []).append(outcome.row.number)
    for caution, numbers in rows.items():
        yield f"{listed(numbers)}: caution {caution.code}: {caution.reason} {caution.next_step}"


def complete(outcomes: list[Outcome]) -> bool:
    return all(each.receipt and each.receipt.complete for each in outcomes)


def _is_result(path: Path) -> bool:
    start = ",".join(_COLUMNS).encode("utf-8-sig")
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) in (start, b"")


def _records(outcomes: list[Outcome]) -> int:
    """Count the records in the rows' receipts, each once.

    Rows can share a receipt, and the receipts of held or open rows can share a record.
    """
    receipts = {each.receipt.id: statement_of(each.receipt) for each in outcomes if each.receipt}.values()
    repeats = sum(len(each.records) for each in receipts) - len({ref for each in receipts for ref in each.records})
    return sum(each.count for each in receipts) - repeats


def _fields(outcome: Outcome) -> dict[str, Any]:
    receipt = outcome.receipt
    return {
        "row": outcome.row.number,
        "reference": outcome.row.reference,
        "status": receipt.status.value if receipt else "pending",
        "count": receipt and receipt.count,
        "note": outcome.remark,
        "earlier": outcome.earlier,
    }


def _line(outcome: Outcome) -> dict[str, Any]:
    receipt, reference = outcome.receipt, outcome.row.reference or ""
    return _fields(outcome) | {
        "reference": documents.inert(reference),
        "note": documents.inert(outcome.remark),
        "earlier": "yes" if outcome.earlier else "no",
        "issued_at": receipt and receipt.issued_at,
        "receipt": receipt and receipt.id,
        "format": FORMAT,
    }
