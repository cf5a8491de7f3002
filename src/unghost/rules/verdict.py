"""The one place that decides a status and its cautions.

1. A status is a function of the evidence and the scope, and of nothing else.
2. Missing evidence counts against erasure: `Evidence()` is `unverified`.
3. A verdict lists every signal that fired, also those that a worse one outranks.
4. A caution follows from the circumstances. It changes no status, and the summary repeats it.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from unghost.rules.vocabulary import (
    CAUTIONS,
    CHOSEN_ERASED,
    NOTHING_CHOSEN,
    ONLY_CHOSEN,
    ONLY_EARLIER_VERSIONS,
    SIGNALS,
    SUMMARIES,
    VISIBILITY_SIGNALS,
    Caution,
    Scope,
    Signal,
    Status,
    word,
)
from unghost.wording import counted

# Each item is a short phrase that says where. It goes into receipts, so it names no user data.
Places = tuple[str, ...]

_STRONG = ("erased", "purged")
_UNSEEN = {"replica-unconfirmed", "scan-inconclusive"}
_FLAGS = ("hearsay", "held", "readable", "tombstone_payload", "ttl_shadow", "restore_pending")
_PLACES = (
    "silent_nodes",
    "plaintext_replicas",
    "residue",
    "retained_keys",
    "retained_backups",
    "scan_gaps",
    "unknown_backups",
)


class Attestation(IntEnum):
    NONE = 0
    UNBOUND = 1
    BOUND = 2


class Evidence(Struct, frozen=True, kw_only=True):
    """What is known about one forget, of one record or of many."""

    matched: bool = True
    hearsay: bool = False  # Another system's account, rather than our own observation.

    # What must be shown.
    attestation: Attestation = Attestation.NONE
    backend_status: str = ""
    converged: bool = False
    reads_pinned: bool = False
    backups_declared: bool = False

    # What was found.
    held: bool = False
    readable: bool = False
    within_lag: bool = False
    tombstone_payload: bool = False
    ttl_shadow: bool = False
    restore_pending: bool = False
    silent_nodes: Places = ()
    plaintext_replicas: Places = ()
    residue: Places = ()
    retained_keys: Places = ()
    retained_backups: Places = ()
    scan_gaps: Places = ()
    unknown_backups: Places = ()  # Where it could not be seen whether there are any, whatever was declared.

    waived: bool = False  # The owner has accepted what this leaves unverified. That changes no other status.


class Circumstances(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What lay around the records that a forget matched. The ledger stores it, so it has counts and nobody's name."""

    empty_home: bool = False
    empty_stores: Places = ()  # Those of several that matched nothing.
    unsearched_stores: Places = ()  # Where what was deleted or overwritten earlier could not be looked for.
    restored_stores: Places = ()  # Where records were back after their erasure.
    in_home: int = 0  # Records of the same name that the home itself has, beside a guarded store.
    still_open: bool = False  # An earlier forget, by another name, may have taken these records and is not complete.
    unattributed: int = 0  # Records that an integration stored without being told whose they are.
    outside: int = 0  # Conversations that the scope's people have outside it.
    namesakes: int = 0  # Records that bear the name of the namespace, and so lie beside it.
    similar_names: int = 0
    near_misses: int = 0
    unread_files: int = 0  # Records that stay with an attached document which could not be searched.
    near_matches: int = 0  # Records that a filter may have meant, and that stay.
    unknown_fields: int = 0  # Those of a filter that no record in its scope has.
    unmatched_keys: int = 0  # Those of a list that found nothing, while others did.
    shared: int = 0  # Records that go, and that name somebody else too.
    anybodys: int = 0  # A person's records that a search of everybody's takes whole.
    rekeyed: int = 0  # Records that stay, and that earlier backups have lost.
    earlier_versions: int = 0  # Records that did not match, and whose earlier versions may have.
    judged: bool = False  # A judge chose what goes, so the summary may claim no more than that.


ORDINARY = Circumstances()


class Verdict(Struct, frozen=True):
    """A status, the signals behind it, and a summary that an agent may repeat, which includes any cautions."""

    status: Status
    signals: tuple[Signal, ...]
    summary: str
    cautions: tuple[Caution, ...] = ()

    @property
    def complete(self) -> bool:
        return self.status.complete


@lru_cache(maxsize=64)
def judge(evidence: Evidence, scope: Scope = Scope.ERASURE, circumstances: Circumstances = ORDINARY) -> Verdict:
    """Decide the status of a forget, with every signal that fired and every caution."""
    fired = {
        code: found
        for code, found in _findings(evidence)
        if found and (scope is Scope.ERASURE or code in VISIBILITY_SIGNALS)
    }
    status = _status(evidence, scope, set(fired))
    signals = tuple(_signal(code, found) for code, found in fired.items())
    cautions = cautions_in(circumstances)
    sentences = [_summary(status, evidence.hearsay, circumstances), *(caution.reason for caution in cautions)]
    return Verdict(status, signals, " ".join(sentences), cautions)


def cautions_in(circumstances: Circumstances) -> tuple[Caution, ...]:
    """List the cautions that these circumstances call for. An ordinary forget has none."""
    return tuple(_caution(name, found) for name in CAUTIONS if (found := getattr(circumstances, name)))


def combine(parts: Sequence[Evidence]) -> Evidence:
    """Join the evidence on many records: what must be shown, for all; what was found, for any."""
    matched = [part for part in parts if part.matched]
    weak = [part.backend_status for part in matched if word(part.backend_status) not in _STRONG]
    # One record's lag must not excuse another that was read after its own.
    late = any(part.readable and not part.within_lag for part in parts)
    lagging = any(part.within_lag for part in parts)
    places: dict[str, Any] = {name: _all_places(parts, name) for name in _PLACES}
    flags: dict[str, Any] = {name: any(getattr(part, name) for part in parts) for name in _FLAGS}
    if late and lagging:
        places["silent_nodes"] += ("the lag has not passed for every record",)
    return Evidence(
        matched=bool(matched),
        attestation=min((part.attestation for part in matched), default=Attestation.NONE),
        backend_status=weak[0] if weak else "purged",
        converged=all(part.converged or part.reads_pinned for part in parts),
        backups_declared=all(part.backups_declared for part in parts),
        within_lag=lagging and not late,
        waived=any(part.waived for part in parts) and all(part.waived or not _has_doubts(part) for part in parts),
        **flags,
        **places,
    )


def together(circumstances: Iterable[Circumstances]) -> Circumstances:
    """Join the circumstances of one request's forgets in several stores."""
    fields = asdict(ORDINARY)
    for name, found in (pair for each in circumstances for pair in asdict(each).items()):
        fields[name] = fields[name] or found if isinstance(found, bool) else fields[name] + found
    return Circumstances(**fields)


def _has_doubts(evidence: Evidence) -> bool:
    return any(found and SIGNALS[code][0] is Status.UNVERIFIED for code, found in _findings(evidence))


def _all_places(parts: Sequence[Evidence], name: str) -> Places:
    return tuple(dict.fromkeys(place for part in parts for place in getattr(part, name)))


def _findings(e: Evidence) -> Iterator[tuple[str, bool | Places]]:
    yield "legal-hold", e.held
    yield "readable", e.readable
    yield "residue", e.residue
    yield "tombstone-payload", e.tombstone_payload
    yield "key-retained", e.retained_keys
    yield "ttl-shadow", e.ttl_shadow
    yield "backup-retained", e.retained_backups
    yield "within-lag", e.silent_nodes or e.within_lag
    yield "no-attestation", e.matched and e.attestation is Attestation.NONE
    yield "unbound-attestation", e.matched and e.attestation is Attestation.UNBOUND
    yield "replica-unconfirmed", e.plaintext_replicas or not (e.converged or e.reads_pinned)
    yield "weak-status", e.matched and word(e.backend_status) not in _STRONG
    yield "scan-inconclusive", e.scan_gaps
    yield "backups-unknown", e.unknown_backups or not e.backups_declared
    yield "restore-pending", e.restore_pending


def _status(evidence: Evidence, scope: Scope, codes: set[str]) -> Status:
    reached = {_leads_to(code, evidence) for code in codes}
    # Finding nothing means absent only if no copy shows the record and every copy was asked.
    if not evidence.matched and reached <= {Status.UNVERIFIED} and not codes & _UNSEEN:
        return Status.ABSENT
    best = Status.ERASED if scope is Scope.ERASURE else Status.HIDDEN
    status = next((status for status in Status if status in reached), best)
    return Status.WAIVED if status is Status.UNVERIFIED and evidence.waived else status


def _leads_to(code: str, evidence: Evidence) -> Status:
    if code == "readable" and evidence.within_lag:
        return Status.QUARANTINED
    return SIGNALS[code][0]


def _signal(code: str, found: bool | Places) -> Signal:
    _, reason, next_step = SIGNALS[code]
    where = f": {'; '.join(found)}" if isinstance(found, tuple) else ""
    return Signal(code, f"{reason}{where}.", next_step)


def _caution(name: str, found: int | Places) -> Caution:
    code, noun, reason, next_step = CAUTIONS[name]
    if isinstance(found, tuple):
        return Caution(code, len(found), reason.format(" or ".join(found)), next_step)
    return Caution(code, int(found), reason.format(counted(found, noun)), next_step)


def _summary(status: Status, hearsay: bool, circumstances: Circumstances) -> str:
    if circumstances.judged and status is Status.ABSENT:
        return NOTHING_CHOSEN
    if circumstances.judged:
        return f"{CHOSEN_ERASED if status is Status.ERASED else SUMMARIES[status]} {ONLY_CHOSEN}"
    if status is Status.ABSENT and circumstances.earlier_versions:
        return ONLY_EARLIER_VERSIONS.format(counted(circumstances.earlier_versions, "record"))
    sentence = SUMMARIES[status]
    if not hearsay:
        return sentence
    return f"Going only by what the other system claims, {sentence[0].lower()}{sentence[1:]}"
