"""A report's file, in the form that its name asks for.

The JSON file is the report itself. The HTML file is one page that needs no script and loads nothing. The CSV file is
one table for a spreadsheet, in which a row's `kind` says what it is. The zip file has the page with its evidence.
"""

import csv
import io
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec

from unghost import Memory, disk, documents, wording
from unghost.disk import Location
from unghost.errors import InvalidInput
from unghost.report import coverage, evidence, summary
from unghost.report.model import KIND, WORST_FIRST, Forget, Outcome, Report, Ticket
from unghost.rules.vocabulary import SUMMARIES, Caution, Signal
from unghost.store import report_data

_MARK_WITHIN = 512

# A browser lays out a few hundred rows at once, but not 100,000. The rest go into folded blocks of plain text.
TABLE_ROWS = 500
CASES = 100
BLOCK_ROWS = 5000

_NEVER = datetime.max.replace(tzinfo=UTC)
_OPERATIONS = {
    "forget-key": "Forget by key",
    "forget-namespace": "Forget a namespace",
    "forget-subject": "Forget a subject",
    "forget-matching": "Forget by condition",
    "forget-mentions": "Forget mentions",
    "forget-about": "Forget a fact",
    "redact": "Redact",
    "reconcile": "Repair a record",
    "held-over": "Recovered forget",
    "expire": "Expiry",
}

_FORGET_COLUMNS = (
    *("reference", "operation", "outcome", "status", "records", "repeated", "near_misses"),
    *("requested_at", "judged_at", "seconds_to_erasure", "owner", "deadline", "overdue"),
)
_COLUMNS = (
    *("kind", *_FORGET_COLUMNS, "signals", "detail", "next_step", "id", "position", "cautions"),
    *("stores", "declared", "waivers", "reopened", "requests"),
)

_Row = dict[str, object]


class _Group(NamedTuple):
    """A ticket's rows in the page's table, or a request that has no ticket."""

    ticket: Ticket | None
    requests: list[Forget]


def write(memory: Memory, file: Location) -> Report:
    """Verify the home's ledger, and report on it to a .html, .csv, .json or .zip file.

    The .zip file is signed, and holds all that `verify` needs. It replaces only another report.
    """
    path = disk.checked_path(file, "The report's file")
    render, is_evidence = _FORMS.get(path.suffix.lower()), path.suffix.lower() == ".zip"
    if render is None:
        raise InvalidInput("The report's file name must end in .html, .csv, .json or .zip.")
    try:
        _require_replaceable(path, evidence.MARK if is_evidence else KIND.encode())
        taken = report_data.take(memory)
        report = summary.build(taken)
        content = render(report)
        path.write_bytes(evidence.pack(taken, content, report_data.signer_of(memory)) if is_evidence else content)
    except OSError as error:
        raise disk.failure(f"write {path}", error) from None
    return report


def _require_replaceable(path: Path, mark: bytes) -> None:
    """Refuse to overwrite a file that is neither empty nor a report.

    One slip of the shell's completion would otherwise cost the spreadsheet of requests, or a receipt.
    """
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_MARK_WITHIN)
        if start and mark not in start:
            raise InvalidInput(f"{path} exists and is not a report. Choose another name, or remove it first.")


def _json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def _page(report: Report) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unghost.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=wording.counted,
        span=wording.span,
        when=wording.when,
        visible=wording.visible,
        number="{:,}".format,
        operation=_operation,
        summary=SUMMARIES.get,
        line=_line,
    )
    cases = {outcome.value: _by_urgency(report, outcome) for outcome in (Outcome.OPEN, Outcome.HELD, Outcome.FAILED)}
    cases["cautioned"] = [each for each in reversed(report.requests) if each.cautions]
    cases["waived"] = [
        each for each in reversed((*report.expiries, *report.requests)) if each.outcome is Outcome.WAIVED
    ]
    listed = _by_ticket(report)
    table = {"groups": _groups(listed[:TABLE_ROWS], report), "rest": listed[TABLE_ROWS:]}
    limits = {"table_rows": TABLE_ROWS, "most_cases": CASES, "block_rows": BLOCK_ROWS}
    return (
        environment.get_template("page.html")
        .render(report=report, cases=cases, home=coverage.HOME, **table, **limits)
        .encode()
    )


def _by_urgency(report: Report, outcome: Outcome) -> list[Forget]:
    """List the forgets with this outcome: the earliest deadline first, then the oldest."""
    found = [each for each in (*report.requests, *report.expiries) if each.outcome is outcome]
    return sorted(found, key=lambda each: (each.deadline or _NEVER, each.requested_at or _NEVER))


def _by_ticket(report: Report) -> list[Forget]:
    """Order the requests by their ticket's newest. Within one the worst come first, so that no cut hides them."""
    newest: dict[str | None, int] = {ticket.reference: ticket.requests[-1] for ticket in report.tickets}
    return sorted(
        report.requests,
        key=lambda each: (-newest.get(each.reference, each.position), WORST_FIRST.index(each.outcome), -each.position),
    )


def _groups(requests: list[Forget], report: Report) -> list[_Group]:
    tickets: dict[object, Ticket] = {ticket.reference: ticket for ticket in report.tickets}
    runs = groupby(requests, key=lambda each: each.reference or each.position)
    return [_Group(tickets.get(key), list(run)) for key, run in runs]


def _operation(forget: Forget) -> str:
    return _OPERATIONS.get(forget.operation or "", forget.operation or "Unknown")


def _line(forget: Forget) -> str:
    """Return a forget as one line of plain text. The reference comes last, where its length moves nothing."""
    asked = f"{wording.when(forget.requested_at):16}  {_operation(forget):18}"
    outcome = f"{forget.outcome}{'!' if forget.cautions else ''}"
    return f"{asked}  {outcome:7}  {forget.records:7,}  {wording.visible(forget.reference or '')}"


def _sheet(report: Report) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows([_cell(row.get(column)) for column in _COLUMNS] for row in _sheet_rows(report))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel takes it for the local code page.


def _sheet_rows(report: Report) -> Iterator[_Row]:
    about = {"judged_at": report.made_at, "owner": report.owner, "id": report.home, "position": report.ledger.position}
    yield {"kind": f"{report.kind}-{report.format}", "detail": " ".join(report.attention), **about}
    for check in report.ledger.checks:
        yield {"kind": "check", "operation": check.name, "status": check.result, "detail": check.detail}
    for ticket in report.tickets:
        sums = {"records": ticket.records, "requests": len(ticket.requests)}
        yield {"kind": "ticket", "reference": ticket.reference, "outcome": ticket.outcome, **sums}
    for request in report.requests:
        yield _forget_row("request", request)
        yield from _store_rows(request)
    yield from (_forget_row("expiry", each) for each in report.expiries)
    for hold in report.holds or ():
        placed = {"reference": hold.reference, "requested_at": hold.placed_at}
        yield {"kind": "hold", "detail": hold.covers, "id": hold.id, **placed}
    if report.shadows:
        yield {"kind": "ttl-shadows", "status": "unswept", "records": report.shadows.unswept}
        yield {"kind": "ttl-shadows", "status": "held", "records": report.shadows.held}
    for source, limits in report.not_covered.items():
        yield {"kind": "not-covered", "operation": source, "detail": "; ".join(limits)}


def _forget_row(kind: str, forget: Forget) -> _Row:
    notes: list[Signal | Caution] = [*forget.signals, *forget.cautions]
    by_store = (f"{row.name}: {claim}" for row in forget.stores for claim in row.declared)
    return {name: getattr(forget, name) for name in _FORGET_COLUMNS} | {
        "kind": kind,
        "signals": " ".join(signal.code for signal in forget.signals),
        "detail": forget.problem or " ".join(note.reason for note in notes),
        "next_step": " ".join(note.next_step for note in notes),
        "cautions": " ".join(caution.code for caution in forget.cautions),
        "id": forget.receipt,
        "position": forget.position,
        "stores": "; ".join(forget.covered),
        "declared": "; ".join([*by_store, *forget.declared]),
        "waivers": "; ".join(forget.waivers),
        "reopened": forget.reopened,
    }


def _store_rows(request: Forget) -> Iterator[_Row]:
    of = {"kind": "store", "reference": request.reference, "id": request.receipt, "position": request.position}
    for row in request.stores:
        yield of | {"stores": row.name, "status": row.status, "records": row.count, "declared": "; ".join(row.declared)}


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return documents.inert(wording.visible(value)) if isinstance(value, str) and value else value


_FORMS: dict[str, Callable[[Report], bytes]] = {
    ".html": _page,
    ".htm": _page,
    ".csv": _sheet,
    ".json": _json,
    ".zip": _page,
}
