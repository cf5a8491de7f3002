"""From evidence to a signed receipt, for the store's forgets and for a guard's.

`conclude` is the only function that signs a receipt, and it takes the status from `rules.verdict.judge`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from unghost import times
from unghost.keyring.paged.head import FOREVER
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, Gap, LoggedKey, Operation
from unghost.ledger.receipts import Case, Check, LedgerPosition, Receipt, Statement, StoreResult
from unghost.rules.verdict import ORDINARY, Attestation, Circumstances, Evidence, Verdict, judge
from unghost.rules.vocabulary import Scope
from unghost.store import snapshots
from unghost.store.sql.journal import key_ref, refs_of
from unghost.store.storage import Storage
from unghost.wording import counted

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a copy-on-write filesystem keeps",
    "unregistered copies of the keyring",
    "a sync that a drive ignores, and a keyring that was lost or that a rollback puts back",
    "the sizes and times of records",
    "confirming a guessed name with the live keyring",
    "a file or store that the data was imported from",
    "whatever the caller did with values that it read",
    "an agent's context and traces, and what it writes again from those",
)
_UNLABELLED = "a record that only a newer copy has, if a crash cost its key's label and the data was then rolled back"
_NOT_SEARCHED = (
    "text that a program encoded, unless its record layout was installed when it was written or searched",
    "mentions outside the scope that was searched",
    "versions that only a newer copy has, if the data was put back by hand and no restore was reported",
)
_NOT_COVERED_BY: dict[Operation | None, tuple[str, ...]] = {
    Operation.FORGET_KEY: (_UNLABELLED,),
    Operation.REDACT: (_UNLABELLED,),
    Operation.FORGET_SUBJECT: ("records that were written without this subject",),
    Operation.FORGET_MATCHING: (
        "earlier versions that met the condition, of records that no longer do",
        "conversations, if there was a filter or they went on after the time given",
        "records outside the scope, and those that a write adds afterwards, even one that was under way",
        "confirming a guessed condition with the live keyring",
        _NOT_SEARCHED[-1],
    ),
    Operation.FORGET_MENTIONS: ("paraphrases, translations and misspellings of the text", *_NOT_SEARCHED),
    Operation.FORGET_ABOUT: (
        "whatever the judge was not shown, or did not choose",
        "earlier versions that said it in other words, of records that stay",
        *_NOT_SEARCHED,
    ),
}
_SNAPSHOTS = "snapshots of the key server, until they age out"
_REPLICA = "a replica of the keys' bucket, until `unghost keys snapshots` says that it is gone"
_DATA_COPIES = Check("copies of the data", "not read", "they hold only ciphertext that needs those keys")
_KEYS_NOT_GONE = {"legal-hold", "key-retained", "no-attestation", "weak-status"}


class ReadBack(Struct, frozen=True):
    """What reading the slots of one ledger entry showed, after they were overwritten."""

    keys: int
    destroyed: int
    held: int
    live: int
    synced: bool
    copies_behind: tuple[str, ...] = ()
    compared: bool = True  # False if reading back failed.
    failure: Exception | None = None

    @property
    def confirmed(self) -> bool:
        return self.synced and self.destroyed + self.held == self.keys


class Findings(Struct, frozen=True):
    """The evidence on one case, and what its receipt says besides the verdict."""

    evidence: Evidence
    scope: Scope
    records: Sequence[LoggedKey]
    checked: Callable[[], Sequence[Check]]  # Called only if a receipt is due.
    never_covered: tuple[str, ...]
    not_covered_here: tuple[str, ...] = ()
    hold_note: str = ""  # It follows the reason of the `legal-hold` signal.
    circumstances: Circumstances = ORDINARY
    stores: tuple[StoreResult, ...] = ()
    waiver: str = ""
    count: int | None = None  # Where a record stands for several rows or lines.


def conclude(
    storage: Storage, intent: Entry, found: Findings, earlier: Receipt | None, restore_pending: bool
) -> tuple[Verdict, Receipt | None]:
    """Judge a case, inside a transaction. If the verdict is new, log the outcome and sign a receipt."""
    evidence = replace(found.evidence, restore_pending=True, waived=False) if restore_pending else found.evidence
    verdict = judge(evidence, found.scope, found.circumstances)
    if note := found.hold_note:
        signals = [replace(s, reason=s.reason + note) if s.code == "legal-hold" else s for s in verdict.signals]
        verdict = replace(verdict, signals=tuple(signals))
    if earlier and earlier.verdict == verdict and earlier.stores == found.stores:
        return verdict, None
    checked, receipt_id = tuple(found.checked()), os.urandom(16).hex()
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
        count=chain.count(found.records) if found.count is None else found.count,
        signals=verdict.signals,
        summary=verdict.summary,
        reference=intent.reference,
        supersedes=earlier.id if earlier else None,
        requested_at=times.iso(intent.at),
        issued_at=times.iso(outcome.at),
        ledger=LedgerPosition(outcome.position, digest.hex()),
        records=refs_of(found.records),
        checked=checked,
        not_covered=found.never_covered + storage.keyring.traits.not_covered + found.not_covered_here,
        near_misses=refs_of(intent.near_misses),
        cautions=verdict.cautions,
        stores=found.stores,
        waiver=found.waiver,
        part_of=intent.part_of,
    )
    receipt = receipts.issue(statement, storage.signer)
    storage.journal.add_receipt(outcome.position, intent.position, receipt)
    return verdict, receipt


# The store's own evidence. A guard's is in guard/evidence.py.


def findings(
    storage: Storage, intent: Entry, seen: ReadBack, earlier: Receipt | None, awaited: int, lingering: bool
) -> Findings:
    """Turn a read-back into evidence. `awaited` standbys lack its remainders; `lingering` is about any case's keys."""
    gaps = tuple([gap.reason for gap in intent.gaps if _is_open(storage, gap)])
    attested = seen.confirmed and (seen.keys > 0 or bool(gaps))
    why = ", until every standby is seen to have what remains of the records" if awaited else ""
    evidence = Evidence(
        matched=intent.matched or lingering or bool(gaps),
        held=seen.held > 0,
        # A marker holds the id of the key that it replaced, and all versions share that key.
        attestation=Attestation.BOUND if attested else Attestation.NONE,
        backend_status="erased" if seen.synced else "failed",
        retained_keys=(f"{seen.live:,} of {seen.keys:,} still in the keyring{why}",) if seen.live else (),
        scan_gaps=gaps,
        # Every replica or backup of the data needs this keyring.
        converged=True,
        backups_declared=True,
    )
    evidence = with_copies_behind(storage, evidence, seen)
    if storage.keyring.traits.on_server and evidence.matched:
        evidence = with_snapshots(storage, evidence, _keys_gone_at(storage, earlier) if seen.destroyed else None)
    besides = _NOT_COVERED_BY.get(intent.operation, ())
    checked = partial(_checks, storage, intent, seen)
    return Findings(
        evidence, intent.scope, intent.records, checked, NOT_COVERED, besides, "", intent.circumstances or ORDINARY
    )


def with_copies_behind(storage: Storage, evidence: Evidence, seen: ReadBack) -> Evidence:
    """Add the copies of the keyring that are behind to the evidence.

    On a server they count as keys that are not gone yet, since its snapshots go on taking them in.
    """
    if storage.keyring.traits.on_server:
        return replace(evidence, retained_keys=evidence.retained_keys + seen.copies_behind)
    return replace(evidence, retained_backups=seen.copies_behind)


def _is_open(storage: Storage, gap: Gap) -> bool:
    """Whether any key still exists of what a redaction could not search or clean."""
    return not all(storage.keyring.slot(key.slot).is_destroyed(key_ref(key)) for key in gap.keys)


def _checks(storage: Storage, intent: Entry, seen: ReadBack) -> list[Check]:
    """List each copy for the receipt, with how it was checked or why it was not."""
    keyring, traits = storage.keyring, storage.keyring.traits
    found = f"{seen.destroyed:,} of {seen.keys:,} keys read back as destroyed"
    rows = f"{chain.count(intent.records):,} removed"
    if seen.held:
        found, rows = f"{found}, and {seen.held:,} kept for a legal hold", f"{rows} or put out of use"
    if intent.left:
        left = counted(len(intent.left), "record")
        found += f"; the keys of {left} open nothing without those, and are overwritten afterwards"
    if intent.remainders:
        rows += f"; {len(intent.remainders):,} sealed again under new keys"
    checks = [
        Check(storage.engine.name, "rows removed in one transaction", rows),
        *storage.engine.checks(),
        Check(traits.name, traits.how, found if seen.synced else f"failed; {found}"),
    ]
    if not traits.on_server and ((mirrors := keyring.mirrors()) or seen.copies_behind):
        agreeing = f"{mirrors} of {mirrors} agree" if seen.compared else "failed; they could not be compared"
        checks.append(Check("key mirrors", traits.how, "; ".join(seen.copies_behind) or agreeing))
    if abandoned := keyring.abandoned():
        checks.append(Check("abandoned key mirrors", "not read", f"{abandoned:,} declared gone by the owner"))
    if traits.on_server:
        checks.append(Check("snapshots of the key server", "not read", snapshots.described(traits.snapshots)))
    return [*checks, _DATA_COPIES]


# Waiting out the key server's snapshots


def with_snapshots(storage: Storage, evidence: Evidence, gone_at: float | None) -> Evidence:
    """Add the snapshots that can still hold keys which were destroyed at `gone_at`. None means that none was yet."""
    if unread := storage.keyring.unread_settings():
        evidence = replace(evidence, unknown_backups=(f"the bucket does not show its {' or '.join(unread)} settings",))
    if (kept := storage.keyring.traits.snapshots) is None:
        return replace(evidence, backups_declared=False)
    if gone_at is None or not _in_snapshots(storage, gone_at):
        return evidence
    return replace(evidence, retained_backups=(*evidence.retained_backups, _REPLICA if kept >= FOREVER else _SNAPSHOTS))


def due_for_judging(storage: Storage) -> list[Entry]:
    """List the open cases' intents, but for those that nothing but time can change."""
    snapshots.look_for_replica(storage)  # Its rule may be gone by the next forget.
    if not storage.keyring.traits.snapshots or storage.journal.state().restore_pending:
        return list(map(storage.journal.entry, storage.journal.open_cases()))
    revived_at = _revived_at(storage)

    def only_waits(receipt: Receipt | None) -> bool:
        if receipt is None or [signal.code for signal in receipt.signals] != ["backup-retained"]:
            return False
        return _is_recent(storage, max(_keys_gone_at(storage, receipt), revived_at))

    return [intent for intent, receipt in storage.journal.open_intents() if not only_waits(receipt)]


def _in_snapshots(storage: Storage, gone_at: float) -> bool:
    """Whether a declared snapshot can hold those keys. A later one does only if a restore brought them back."""
    return bool(storage.keyring.traits.snapshots) and _is_recent(storage, max(gone_at, _revived_at(storage)))


def _is_recent(storage: Storage, moment: float) -> bool:
    return storage.clock() < moment + (storage.keyring.traits.snapshots or 0)


def _revived_at(storage: Storage) -> float:
    return next((entry.at for entry in storage.journal.entries(Event.KEYS_REVIVED)[-1:]), 0.0)


def _keys_gone_at(storage: Storage, earlier: Receipt | None) -> float:
    """Tell from a case's last receipt when its keys were first seen to be gone. 0 if no snapshot has them since."""
    codes = {signal.code for signal in earlier.signals} if earlier else set()
    if earlier is None or codes & _KEYS_NOT_GONE:
        return storage.clock()
    was_waiting = codes & {"backup-retained", "backups-unknown"}
    return times.parse(earlier.issued_at, "A receipt's time") if was_waiting else 0.0


# Open cases


def open_cases(storage: Storage) -> Iterator[Case]:
    """Yield the forgets that are not complete, oldest first."""
    for intent, receipt in storage.journal.open_intents():
        if not intent.part_of:
            # A complete receipt is from before the case was opened again.
            yield case_of(storage, intent, None if receipt and receipt.complete else receipt)


def case_of(storage: Storage, intent: Entry, receipt: Receipt | None) -> Case:
    """Describe a case with its owner and deadline. A guarded one has no receipt while it runs, or after a crash."""
    verdict = receipt.verdict if receipt else judge(Evidence(within_lag=True), intent.scope)
    _, owner, allowed = storage.policy.terms()
    if intent.owner is not None:
        owner, allowed = intent.owner or None, intent.deadline
    deadline = intent.at + allowed if allowed else None
    return Case(
        intent.transaction, verdict.status, verdict.signals, intent.reference, intent.at, owner, receipt, deadline
    )
