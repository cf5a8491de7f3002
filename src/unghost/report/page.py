"""The report as one page that needs no script and loads nothing."""

from datetime import UTC, datetime

from unghost.report import wording
from unghost.report.model import Forget, Outcome, Report
from unghost.rules.vocabulary import SUMMARIES

# A browser lays out a few hundred rows at once, but not 100,000. The rest go into folded blocks of plain text.
TABLE_ROWS = 500
CASES = 100
BLOCK_ROWS = 5000

_NEVER = datetime.max.replace(tzinfo=UTC)
_OPERATIONS = {
    "forget-key": "Forget by key",
    "forget-namespace": "Forget a namespace",
    "forget-subject": "Forget a subject",
    "forget-mentions": "Forget mentions",
    "redact": "Redact",
    "reconcile": "Repair a record",
    "held-over": "Recovered forget",
    "expire": "Expiry",
}


def render(report: Report) -> bytes:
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
    limits = {"table_rows": TABLE_ROWS, "most_cases": CASES, "block_rows": BLOCK_ROWS}
    return environment.get_template("page.html").render(report=report, cases=cases, **limits).encode()


def _by_urgency(report: Report, outcome: Outcome) -> list[Forget]:
    """The earliest deadline first, then the oldest."""
    found = [each for each in (*report.requests, *report.expiries) if each.outcome is outcome]
    return sorted(found, key=lambda each: (each.deadline or _NEVER, each.requested_at or _NEVER))


def _operation(forget: Forget) -> str:
    return _OPERATIONS.get(forget.operation or "", forget.operation or "Unknown")


def _line(forget: Forget) -> str:
    """The reference comes last, where its length moves nothing."""
    asked = f"{wording.when(forget.requested_at):16}  {_operation(forget):18}"
    return f"{asked}  {forget.outcome:7}  {forget.records:7,}  {wording.visible(forget.reference or '')}"
