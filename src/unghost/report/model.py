"""What a report says. The JSON file is exactly this, and the page and the CSV file are views of it."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from unghost.ledger.receipts import StoreResult
from unghost.rules.vocabulary import Caution, Signal, Status

FORMAT = 1
KIND = "unghost-report"


class Outcome(StrEnum):
    """Where a forget is counted. Each is counted in exactly one."""

    ERASED = "erased"
    HIDDEN = "hidden"
    WAIVED = "waived"
    HELD = "held"
    OPEN = "open"
    ABSENT = "absent"
    FAILED = "failed"  # Its evidence did not verify, so it has no status.

    @property
    def complete(self) -> bool:
        return self not in (Outcome.FAILED, Outcome.OPEN, Outcome.HELD)


# Where one request matched nothing and another erased something, the ticket erased something.
WORST_FIRST = (
    Outcome.FAILED,
    Outcome.OPEN,
    Outcome.HELD,
    Outcome.WAIVED,
    Outcome.HIDDEN,
    Outcome.ERASED,
    Outcome.ABSENT,
)


class Forget(Struct, frozen=True, kw_only=True, gc=False):
    """A request, or one batch of expired records, as of its newest receipt."""

    position: int  # In the ledger.
    reference: str | None = None
    operation: str | None = None
    outcome: Outcome
    status: Status | None = None
    records: int = 0
    repeated: int = 0  # Of those, how many are counted under another forget.
    near_misses: int = 0  # Records that a search for mentions left in place.
    requested_at: datetime | None = None
    judged_at: datetime | None = None
    seconds_to_erasure: float | None = None
    owner: str | None = None
    deadline: datetime | None = None
    overdue: bool = False
    signals: tuple[Signal, ...] = ()
    cautions: tuple[Caution, ...] = ()
    problem: str | None = None
    receipt: str | None = None
    reopened: bool = False  # It is not complete, although a receipt once said so.
    covered: tuple[str, ...] = ()  # The names of the stores that it was for.
    stores: tuple[StoreResult, ...] = ()  # Only a request with a stores file has a row for each.
    declared: tuple[str, ...] = ()  # What it takes on the owner's word, besides what those rows say.
    waivers: tuple[str, ...] = ()

    @property
    def rests_on_declarations(self) -> bool:
        return bool(self.declared) or any(row.declared for row in self.stores)


class Ticket(Struct, frozen=True, gc=False):
    """The requests that share a reference. Its outcome is the worst of theirs."""

    reference: str
    outcome: Outcome
    records: int
    requests: tuple[int, ...]  # Their positions.


class Total(Struct, frozen=True):
    forgets: int
    records: int


class Band(Struct, frozen=True):
    label: str
    below_seconds: float | None
    requests: int


class Timing(Struct, frozen=True):
    median_seconds: float
    p95_seconds: float
    longest_seconds: float
    bands: list[Band]


class HoldInForce(Struct, frozen=True):
    id: str
    covers: str | None
    reference: str | None
    placed_at: datetime | None


class Shadows(Struct, frozen=True):
    """Records that have expired and are still stored."""

    unswept: int
    held: int
    oldest_expired_at: datetime | None  # Among the unswept.


class Result(StrEnum):
    PASSED = "passed"
    WARNING = "warning"  # About the past, which nothing can change now.
    FAILED = "failed"


class Check(Struct, frozen=True):
    name: str
    result: Result
    detail: str


class Ledger(Struct, frozen=True):
    position: int
    hash: str
    signer: str
    restore_pending: bool
    checks: list[Check]


class Report(Struct, frozen=True, kw_only=True):
    kind: str = KIND
    format: int = FORMAT
    home: str
    made_at: datetime
    owner: str | None
    attention: list[str]  # Empty when nothing is left to do.
    request_totals: dict[Outcome, Total]
    expiry_totals: dict[Outcome, Total]
    time_to_erasure: Timing | None
    holds: list[HoldInForce] | None  # None if they could not be read, and likewise the shadows.
    shadows: Shadows | None
    ledger: Ledger
    not_covered: dict[str, list[str]]
    requests: list[Forget]
    expiries: list[Forget]
    tickets: list[Ticket]

    @property
    def complete(self) -> bool:
        return not self.attention
