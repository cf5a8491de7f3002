"""From what was read back to the evidence for a verdict, and to the checks that its receipt lists."""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from unghost import times
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, LoggedKey, Operation
from unghost.ledger.receipts import Case, Check, LedgerPosition, Receipt, Ref, Statement
from unghost.rules.verdict import Attestation, Evidence, Verdict, judge
from unghost.store.storage import Storage

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a copy-on-write filesystem keeps",
    "unregistered copies of the keyring",
    "the sizes and times of records",
    "confirming a guessed name with the live keyring",
    "whatever the caller did with values that it read",
)
_NOT_MATCHED = (
    "paraphrases, translations and misspellings of the text",
    "mentions outside the scope that was searched",
)
_KEY_SERVER = "the key server's own log and free pages, which it encrypts, and any of its nodes that lag"
SNAPSHOTS = "snapshots of the key server, until they age out"
_KEYS_NOT_GONE = {"legal-hold", "key-retained", "no-attestation", "weak-status"}


class Seen(Struct, frozen=True, gc=False):
    """What reading one intent's slots back showed."""

    keys: int
    destroyed: int
    held: int
    live: int
    synced: bool
    copies_behind: tuple[str, ...] = ()
    awaited: int = 0  # Standbys that lack a redaction's remainders, so that its keys were left alone.
    compared: bool = True  # False if reading back failed.

    @property
    def confirmed(self) -> bool:
        return self.synced and self.destroyed + self.held == self.keys


def evidence(
    storage: Storage, seen: Seen, earlier: Receipt | None, *, matched: bool, gaps: tuple[str, ...]
) -> Evidence:
    attested = seen.confirmed and (seen.keys > 0 or bool(gaps))
    why = ", until every standby has what remains of the records" if seen.awaited else ""
    in_snapshots = seen.destroyed and storage.clock() < snapshots_end(storage, earlier)
    return Evidence(
        matched=matched or bool(gaps),
        held=seen.held > 0,
        # A marker holds the id of the key that it replaced, and all versions share that key.
        attestation=Attestation.BOUND if attested else Attestation.NONE,
        backend_status="erased" if seen.synced else "failed",
        retained_keys=(f"{seen.live:,} of {seen.keys:,} still in the keyring{why}",) if seen.live else (),
        retained_backups=seen.copies_behind + ((SNAPSHOTS,) if in_snapshots else ()),
        scan_gaps=gaps,
        # Every replica or backup of the data needs this keyring.
        converged=True,
        backups_declared=storage.keyring.traits.snapshots is not None,
    )


def snapshots_end(storage: Storage, earlier: Receipt | None) -> float:
    """When the last declared snapshot that can hold a case's keys will have aged out."""
    if not (kept := storage.keyring.traits.snapshots):
        return 0.0
    codes = {signal.code for signal in earlier.signals} if earlier else _KEYS_NOT_GONE
    if earlier is None or codes & _KEYS_NOT_GONE:
        return storage.clock() + kept
    was_waiting = codes & {"backup-retained", "backups-unknown"}  # Then they were gone when it was issued.
    return aged_out_at(storage, times.parse(earlier._statement.issued_at, "A receipt's time") if was_waiting else 0.0)


def aged_out_at(storage: Storage, gone_at: float) -> float:
    """Later snapshots have those keys only if a restored one brought them back."""
    revived = [entry.at for entry in storage.journal.entries(Event.KEYS_REVIVED)[-1:]]
    return max([gone_at, *revived]) + (storage.keyring.traits.snapshots or 0.0)


def waits_only_for_snapshots(storage: Storage, receipt: Receipt | None) -> bool:
    """Then a sweep has nothing to check."""
    if receipt is None or [signal.code for signal in receipt.signals] != ["backup-retained"]:
        return False
    return storage.clock() < snapshots_end(storage, receipt) and not storage.journal.state().restore_pending


def not_covered(storage: Storage, intent: Entry) -> tuple[str, ...]:
    mentions = _NOT_MATCHED if intent.operation is Operation.FORGET_MENTIONS else ()
    return NOT_COVERED + key_server_gaps(storage) + mentions


def key_server_gaps(storage: Storage) -> tuple[str, ...]:
    return (_KEY_SERVER,) if storage.keyring.traits.on_server else ()


def checks(storage: Storage, intent: Entry, seen: Seen) -> list[Check]:
    found = f"{seen.destroyed:,} of {seen.keys:,} keys read back as destroyed"
    rows = f"{chain.count(intent.records):,} removed"
    if seen.held:
        found, rows = f"{found}, and {seen.held:,} kept for a legal hold", f"{rows} or put out of use"
    if intent.remainders:
        rows += f"; {len(intent.remainders):,} sealed again under new keys"
    traits = storage.keyring.traits
    return [
        Check(storage.engine.name, "rows removed in one transaction", rows),
        *storage.engine.checks(),
        Check(traits.name, traits.how, found if seen.synced else f"failed; {found}"),
        *_other_key_copies(storage, seen),
        Check("copies of the data", "not read", "they hold only ciphertext that needs those keys"),
    ]


def _other_key_copies(storage: Storage, seen: Seen) -> list[Check]:
    traits, found = storage.keyring.traits, []
    if not traits.on_server and ((mirrors := storage.keyring.mirrors()) or seen.copies_behind):
        agreeing = f"{mirrors} of {mirrors} agree" if seen.compared else "failed; they could not be compared"
        found.append(Check("key mirrors", traits.how, "; ".join(seen.copies_behind) or agreeing))
    if abandoned := storage.keyring.abandoned():
        found.append(Check("abandoned key mirrors", "not read", f"{abandoned:,} declared gone by the owner"))
    if traits.on_server:
        kept = f"declared to be kept for {traits.snapshots / 86400:g} days" if traits.snapshots else "declared as none"
        found.append(
            Check("snapshots of the key server", "not read", "not declared" if traits.snapshots is None else kept)
        )
    return found


# Logging a case's outcome and signing its receipt.


def issue(
    storage: Storage,
    intent: Entry,
    verdict: Verdict,
    earlier: Receipt | None,
    records: Sequence[LoggedKey],
    checked: Sequence[Check],
    not_covered: tuple[str, ...],
) -> Receipt:
    receipt_id = os.urandom(16).hex()
    outcome, digest = storage.journal.append(
        Event.OUTCOME, transaction=intent.transaction, status=verdict.status, receipt=receipt_id
    )
    statement = Statement(
        format=receipts.FORMAT,
        id=receipt_id,
        home=storage.keyring.home.hex(),
        transaction=intent.transaction,
        operation=str(intent.operation),
        status=verdict.status,
        count=chain.count(records),
        signals=verdict.signals,
        summary=verdict.summary,
        reference=intent.reference,
        supersedes=earlier.id if earlier else None,
        requested_at=times.iso(intent.at),
        issued_at=times.iso(outcome.at),
        ledger=LedgerPosition(outcome.position, digest.hex()),
        records=tuple([Ref(key.id, key.version) for key in records]),
        checked=tuple(checked),
        not_covered=not_covered,
        near_misses=tuple([Ref(key.id, key.version) for key in intent.near_misses]),
    )
    receipt = receipts.issue(statement, storage.signer)
    storage.journal.add_receipt(outcome.position, intent.position, receipt)
    return receipt


def open_cases(storage: Storage) -> Iterator[Case]:
    for position in storage.journal.open_cases():
        yield case_of(storage, storage.journal.entry(position), storage.journal.newest_receipt(position))


def case_of(storage: Storage, intent: Entry, receipt: Receipt | None) -> Case:
    # A guarded forget has no receipt while it is running, or if its process died.
    verdict = receipt.verdict if receipt else judge(Evidence(within_lag=True), intent.scope)
    general = storage.policy.terms()
    owner, allowed = (
        (general.owner, general.deadline) if intent.owner is None else (intent.owner or None, intent.deadline)
    )
    deadline = intent.at + allowed if allowed else None
    return Case(
        intent.transaction, verdict.status, verdict.signals, intent.reference, intent.at, owner, receipt, deadline
    )
