"""What a guard remembers across restarts. Each is stored as JSON in a sealed record."""

import os
from enum import StrEnum

from msgspec import Struct, field

from unghost.guard.protocol import Name
from unghost.ledger.receipts import Check
from unghost.rules.verdict import Evidence
from unghost.rules.vocabulary import Scope


def random_id() -> str:
    return os.urandom(16).hex()


class Phase(StrEnum):
    """The key is quarantined in every phase but the last. A plain forget skips the first and third."""

    OVERWRITE = "overwrite"
    FORGET = "forget"
    WRITE_BACK = "write-back"
    RELEASED = "released"


class Witness(Struct, frozen=True):
    """Enough of a forgotten value to recognise its ghost."""

    values: tuple[str, ...] = ()  # As `witness.fingerprint` gives them.
    texts: tuple[str, ...] = ()
    vectors: tuple[tuple[float, ...], ...] = ()


class Held(Struct, frozen=True):
    """Why an item is set aside. With neither holds nor a doubt, it waits only for its store to answer."""

    holds: tuple[str, ...]
    doubt: str
    in_place: bool  # The store has the record as it was, so a purge spares it.
    expiry_stopped: bool


class Item(Struct, kw_only=True):
    """One record of one back end, from its forget until that is complete."""

    id: str = field(default_factory=random_id)
    name: Name
    asked: list[str] = []  # The targets that selected it, so that asking again finds it.
    cases: list[str] = []
    scope: Scope = Scope.ERASURE
    opened_at: float
    restored_at: int = 0  # The home's last restore when this was opened.
    opener: str = ""  # See `Site.opener`.
    matched: bool
    # Quarantine
    phase: Phase = Phase.FORGET
    token: str = field(default_factory=random_id)
    sent_at: float | None = None  # When this phase's forget or write first went through.
    lag: float | None = None
    patience: float = 0.0  # How long an unknown lag is taken to be.
    # Reconciliation
    clean: bytes | None = None
    keep: bool = False
    # Legal holds
    held: Held | None = None
    purge_owed: bool = False  # A purge was asked for, and a hold stood in its way.
    replaced: bool = False  # While it was held, another client gave the key a different value.
    # Evidence
    record_id: str | None = None
    claims: Evidence | None = None
    seen: set[int] = set()  # The witness's needles that a scan found before any purge.
    purged: bool = False
    rewritten: bool = False  # The key has since been given a new record through a guard.
    evidence: Evidence = Evidence(within_lag=True)

    @property
    def quarantined(self) -> bool:
        return self.phase is not Phase.RELEASED

    @property
    def parked(self) -> bool:
        """Its key stays quarantined, and nothing is sent to the store. A write-back destroys nothing, so it goes on."""
        return self.held is not None and self.phase in (Phase.OVERWRITE, Phase.FORGET)

    @property
    def in_progress(self) -> bool:
        return self.quarantined and not self.parked

    @property
    def likeness_id(self) -> str:
        return f"{self.id} likeness"

    def restart(self, phase: Phase) -> None:
        self.phase, self.token, self.sent_at, self.purged = phase, random_id(), None, False


class Member(Struct, frozen=True):
    site: str
    name: Name
    item: str


class CaseFile(Struct, kw_only=True):
    """One request. Several can share an item."""

    transaction: str
    intent: int
    pending: list[Member]
    matched: list[str]
    finished: Evidence | None = None  # Of the matched items that are complete, together.
    discards: list[int] = []  # The ledger entries that destroy their witnesses.
    checks: dict[str, list[Check]] = {}  # By site.
    witnesses_gone_at: float | None = None  # When that was first read back, if the key server has snapshots.


class Notes(Struct, kw_only=True):
    """About one back end."""

    replicas: list[str] = []
    backups: list[str] = []
    distrusted: bool = False
