"""What the store's calls return, other than receipts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from unghost.ledger.receipts import Case, Receipt, Ref
from unghost.rules.vocabulary import Caution, Status


@dataclass(frozen=True, slots=True)
class Record:
    """A live record. Times are seconds since the epoch, from the store's clock."""

    key: str
    namespace: tuple[str, ...]
    value: Any
    subjects: tuple[str, ...]
    ref: Ref
    created_at: float
    updated_at: float
    expires_at: float | None
    score: float | None = None  # From a search with a query or a vector. Higher is better.
    passage: str | None = None  # Likewise, if its text is long: the part that matches best.


@dataclass(frozen=True, slots=True)
class Step:
    """What a forget would do to one record, and why. Only a record that can be read has its names."""

    ref: Ref
    action: Literal["forget", "redact"]
    derived_from: str | None  # The id of the record that it follows, or None if it matched by itself.
    held: bool
    key: str | None
    namespace: tuple[str, ...] | None
    store: str | None = None  # Its name in a stores file.


@dataclass(frozen=True)
class StorePlan:
    """What one store of a stores file has of a person."""

    name: str
    count: int
    problem: str | None  # Why it could not be asked.
    notes: tuple[str, ...]  # What else the forget would reach there, such as rows that cascade.
    mentions: tuple[str, ...]  # Other people's records with one of the person's texts, as `theirs` takes them.


@dataclass(frozen=True)
class Plan:
    """What a forget would remove. It is unsigned and proves nothing."""

    count: int
    records: tuple[Ref, ...]
    steps: tuple[Step, ...] = field(default=(), compare=False)
    near_misses: tuple[Ref, ...] = ()
    cautions: tuple[Caution, ...] = ()
    stores: tuple[StorePlan, ...] = ()


@dataclass(frozen=True, slots=True)
class Candidate:
    """What a judge is asked about: a record, a message, a line of a memory file, or a text in a thread's state."""

    text: str
    role: str | None  # Of a message: user, assistant, system or tool.
    namespace: tuple[str, ...]
    key: str | None  # Of its record. A thread's state has none.
    id: str  # A keyed hash of the rest.


Judge = Callable[[str, list[Candidate]], Iterable[Candidate | str]]


@dataclass(frozen=True)
class Hold:
    """A legal hold in force. It shows no name, so its reference must say what it is for."""

    id: str
    covers: str | None  # key, namespace or subject. None, like the rest, if restored data lacks its ledger entry.
    reference: str | None
    placed_at: float | None


@dataclass(frozen=True)
class SweepResult:
    expired: int
    waiting: int  # Expired but left in place: a restore is pending, or the record is damaged.
    receipts: tuple[Receipt, ...]  # For the expiries, and for each case that changed.
    cases: tuple[Case, ...]  # Those still open.
    held: int = 0  # Expired, and kept by a legal hold.
    # From a sweep with a stores file.
    restored: int = 0  # Erased records that were found back.
    newer: int = 0  # Records in an erased person's place that were taken for new ones.
    problems: tuple[str, ...] = ()  # Each store that could not be asked or purged.


@dataclass(frozen=True)
class ImportResult:
    imported: int
    skipped: int  # Lines whose key, namespace or subject was forgotten, and those marked as held.
    expired: int  # Lines whose `expires_at` had passed.


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    advice: bool = False  # Worth doing something about, though nothing is wrong yet.
    best: Status | None = None  # For a store of a stores file: the best status that a request can reach there.


@dataclass(frozen=True)
class BackendImportResult(ImportResult):
    guarded: int  # Records on which this home's guard has an open case.
    unfit: dict[str, int]  # Records that a home cannot hold, by reason.
    present: int = 0  # Threads or sessions that the home already has whole.
    diverged: int = 0  # Those that were left out because the home's own differs.
    unattributed: int = 0  # Those that should have a subject, and that the home has without one.
    mixed: int = 0  # Namespaces in which the source's records of several users are together.


@dataclass(frozen=True)
class Shadows:
    """Records that have expired and whose keys still exist."""

    count: int
    held: int  # Apart from those: kept by a legal hold.
    oldest: float | None  # The earliest expiry among `count`.
