"""The rows of a request across stores: the evidence on each store, and what the receipt says of it."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from unghost import times
from unghost.guard.case_store import HOME, CaseFile, Item, Row
from unghost.guard.evidence import NOT_YET
from unghost.ledger.receipts import Check, StoreResult
from unghost.rules.verdict import Circumstances, Evidence, combine, judge, together
from unghost.rules.vocabulary import Scope, Status
from unghost.store.guard_port import Findings
from unghost.wording import counted


def evidence_of(row: Row, pending: Sequence[Item | None], now: float) -> Evidence:
    """Join what a store's finished items showed with what its open ones show. One that is lost has shown nothing."""
    parts = [item.evidence if item else Evidence() for item in pending] + ([row.finished] if row.finished else [])
    if row.problem:
        parts.append(replace(NOT_YET, converged=False, silent_nodes=(f"{row.name} ({row.problem.rstrip('.')})",)))
    if row.doubt:
        parts.append(replace(NOT_YET, scan_gaps=(row.doubt,)))
    # A backup that is made after the store is clean cannot have the data, so that is when the time starts to run.
    moments = [item.clean_since for item in pending if item and item.matched]
    known = [moment for moment in (*moments, row.clean_since) if moment is not None]
    if row.kept_for and known and None not in moments and now < (end := max(known) + row.kept_for):
        parts.append(replace(NOT_YET, retained_backups=(f"the backups of {row.name}, until {times.short(end)}",)))
    return combine(parts)


def with_home(case: CaseFile, own: Evidence, forgets: Sequence[Findings]) -> Evidence:
    """Add the evidence on the home's own forgets. The case's waiver is theirs too."""
    if case.mentioned_in_home is None and not own.silent_nodes:
        own = combine([own, replace(NOT_YET, scan_gaps=("the records of other people in the home were not searched",))])
    return combine([own, *(replace(each.evidence, waived=bool(case.waiver)) for each in forgets)])


def results(case: CaseFile, evidence: Sequence[Evidence], scope: Scope) -> tuple[StoreResult, ...]:
    found, anywhere = [], any(row.count for row in case.rows)
    for row, shown in zip(case.rows, evidence, strict=True):
        status = judge(shown, Scope.ERASURE if shown.held else scope).status
        # Stores share files, so the name that one of them saw there may have been that of another's record.
        if status in (Status.ERASED, Status.HIDDEN) and anywhere and not (row.count or row.redacted):
            status = Status.ABSENT
        found.append(StoreResult(row.name, status, row.count, tuple(_declared(row))))
    return tuple(found)


def _declared(row: Row) -> Iterator[str]:
    yield from row.declared
    if row.theirs:
        yield f"{counted(row.theirs, 'record')} with one of the person's texts: the text is another person's there"
    if row.waiver:
        yield f"waived: {row.waiver}"


def checks(case: CaseFile) -> Iterator[Check]:
    for row in case.rows:
        yield from (Check(row.name, "foreign keys, before the delete", note) for note in row.notes)
        if row.problem:
            yield Check(row.name, "not searched", row.problem)
        elif row.searched is not None:
            yield Check(row.name, "search of other people's records for the person's texts", f"{row.searched:,} read")


def waivers(case: CaseFile) -> str:
    standing = (f"{row.name}: {row.waiver}" for row in case.rows if row.waiver)
    return "\n".join([*([case.waiver] if case.waiver else ()), *standing])


def circumstances(case: CaseFile, in_home: Sequence[Circumstances]) -> Circumstances:
    """Join the stores' circumstances with those of the home's forgets. A home that is empty is ordinary here."""
    stores = [row for row in case.rows if row.client != HOME]
    empty = [row.name for row in stores if not (row.count or row.problem)]
    return replace(
        together([case.circumstances, *in_home]),
        empty_home=False,
        empty_stores=tuple(empty) if any(row.count for row in case.rows) else (),
        unsearched_stores=tuple(row.name for row in stores if row.client in case.unsearched),
        restored_stores=tuple(row.name for row in stores if row.restored),
    )
