"""The report as one table, for a spreadsheet. A row's `kind` says what it is."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime

from unghost import documents
from unghost.report.model import Forget, Report
from unghost.report.wording import visible

_SHARED = (
    *("reference", "operation", "outcome", "status", "records", "repeated", "near_misses"),
    *("requested_at", "judged_at", "seconds_to_erasure", "owner", "deadline", "overdue"),
)
_COLUMNS = ("kind", *_SHARED, "signals", "detail", "next_step", "id", "position")

_Row = dict[str, object]


def render(report: Report) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows([_cell(row.get(column)) for column in _COLUMNS] for row in _rows(report))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel takes it for the local code page.


def _rows(report: Report) -> Iterator[_Row]:
    about = {"judged_at": report.made_at, "owner": report.owner, "id": report.home, "position": report.ledger.position}
    yield {"kind": f"{report.kind}-{report.format}", "detail": " ".join(report.attention), **about}
    for check in report.ledger.checks:
        yield {"kind": "check", "operation": check.name, "status": check.result, "detail": check.detail}
    yield from (_forget("request", each) for each in report.requests)
    yield from (_forget("expiry", each) for each in report.expiries)
    for hold in report.holds or ():
        placed = {"reference": hold.reference, "requested_at": hold.placed_at}
        yield {"kind": "hold", "detail": hold.covers, "id": hold.id, **placed}
    if report.shadows:
        yield {"kind": "ttl-shadows", "status": "unswept", "records": report.shadows.unswept}
        yield {"kind": "ttl-shadows", "status": "held", "records": report.shadows.held}
    for source, limits in report.not_covered.items():
        yield {"kind": "not-covered", "operation": source, "detail": "; ".join(limits)}


def _forget(kind: str, forget: Forget) -> _Row:
    return {name: getattr(forget, name) for name in _SHARED} | {
        "kind": kind,
        "signals": " ".join(signal.code for signal in forget.signals),
        "detail": forget.problem or " ".join(signal.reason for signal in forget.signals),
        "next_step": " ".join(signal.next_step for signal in forget.signals),
        "id": forget.receipt,
        "position": forget.position,
    }


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return documents.inert(visible(value)) if isinstance(value, str) and value else value
