"""The verification of the chain and of every receipt.

`audit` gathers each forget's evidence, and `ledger` puts into words what it found about the ledger as a whole.

1. An entry is sound if it matches its hash, and is linked to the entries before and after it.
2. A receipt is sound if the home's key signed it, and it names the hash of a sound outcome with its id and status.
3. A forget has a status only if its intent and its newest receipt are sound. An older receipt never stands in.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from unghost.errors import Error
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, Link
from unghost.ledger.receipts import Statement, statement_of
from unghost.report import coverage
from unghost.report.model import Check, Ledger, Result
from unghost.rules.vocabulary import Status
from unghost.store.report_data import Snapshot, StoredReceipt
from unghost.wording import counted, moment, when

_NOTABLE = (Event.RESTORED, Event.KEYS_REVIVED, Event.KEYS_LOST, Event.MIRROR_ABANDONED, Event.SNAPSHOTS_DECLARED)
_DAMAGED_ENTRY = "Its entry in the ledger is damaged, missing or out of line."
_MISSING_RECEIPT = "Its newest receipt is missing."
_DAMAGED_RECEIPT = "Its newest receipt is damaged or was changed."
_UNMATCHED_RECEIPT = "Its newest receipt does not match the ledger."

_NAMED = 10

CHAIN, SIGNATURES = "Hash chain", "Signatures"


@dataclass(slots=True)
class Trail:
    """The evidence on one forget."""

    position: int
    intent: Entry | None = None
    newest: int = 0  # The position of its last outcome.
    statement: Statement | None = None  # Signed, but to be believed only if there is no problem.
    receipt_problem: str | None = None
    was_complete: bool = False  # By any of its outcomes.

    @property
    def part_of(self) -> str:
        """The transaction of the request across stores, if this is the home's share of one."""
        known = self.intent or self.statement
        return known.part_of if known else ""

    @property
    def problem(self) -> str | None:
        return self.receipt_problem if self.intent else _DAMAGED_ENTRY


class Notable(NamedTuple):
    """An entry on the home's own history, and the last whole one before it."""

    entry: Entry
    before: Entry | None


class _Outcome(NamedTuple):
    transaction: str
    receipt: str
    status: Status | None
    hash: str


@dataclass
class Audit:
    trails: dict[str, Trail] = field(default_factory=dict)  # By transaction.
    breaks: list[int] = field(default_factory=list)
    sound_receipts: int = 0
    unsound_receipts: list[int] = field(default_factory=list)
    history: list[Notable] = field(default_factory=list)
    not_covered: dict[Event, dict[str, None]] = field(default_factory=dict)


def audit(snapshot: Snapshot) -> Audit:
    found = Audit()
    entries = _sound_entries(snapshot.links, found)  # 1
    outcomes = _follow(entries, snapshot.links, found)
    by_position = {trail.position: transaction for transaction, trail in found.trails.items()}
    for stored in snapshot.receipts:
        _attach(stored, _signed(stored, snapshot), outcomes.pop(stored.position, None), by_position, found)
    found.unsound_receipts = sorted([*found.unsound_receipts, *outcomes])
    for position in snapshot.state.cases.keys() - {trail.position for trail in found.trails.values()}:
        found.trails[f"entry {position}"] = Trail(position)
    return found


def _sound_entries(links: list[Link], found: Audit) -> dict[int, Entry]:
    entries: dict[int, Entry] = {}
    before = Link(0, chain.NO_HASH, b"")
    for link in links:
        entry = chain.parse(link)
        if entry and isinstance(before.hash, bytes) and entry.previous == before.hash.hex():
            entries[link.position] = entry
        else:
            found.breaks.append(link.position)
            if entry:  # Either of the two may be the one that was changed.
                entries.pop(before.position, None)
        before = link
    return entries


def _follow(entries: dict[int, Entry], links: list[Link], found: Audit) -> dict[int, _Outcome]:
    outcomes, before = {}, None
    for link in links:
        if (entry := entries.get(link.position)) is None:
            continue
        if entry.event in (Event.INTENT, Event.GUARDED):
            found.trails[entry.transaction] = Trail(entry.position, entry)
        elif entry.event is Event.OUTCOME:
            outcomes[entry.position] = _Outcome(entry.transaction, entry.receipt, entry.status, link.hash.hex())
            trail = found.trails.setdefault(entry.transaction, Trail(entry.position))
            trail.newest, trail.receipt_problem = entry.position, _MISSING_RECEIPT
            trail.was_complete |= bool(entry.status and entry.status.complete)
        elif entry.event in _NOTABLE:
            found.history.append(Notable(entry, before))
        before = entry
    return outcomes


def _signed(stored: StoredReceipt, snapshot: Snapshot) -> Statement | None:
    with suppress(Error):  # Damaged, signed by another key, or not a statement that this version knows.
        envelope = receipts.stored_envelope(stored.envelope)
        receipts.signer_among(envelope, snapshot.trusted)
        return statement_of(receipts.from_envelope(envelope))
    return None


def _attach(
    stored: StoredReceipt, signed: Statement | None, outcome: _Outcome | None, intents: dict[int, str], found: Audit
) -> None:
    problem = _receipt_problem(signed, outcome)  # 2
    if problem:
        found.unsound_receipts.append(stored.position)
    else:
        found.sound_receipts += 1
    named = outcome or signed
    transaction = named.transaction if named else intents.get(stored.intent, f"entry {stored.intent}")
    trail = found.trails.setdefault(transaction, Trail(stored.position))
    if trail.intent is None and isinstance(stored.intent, int):
        trail.position = stored.intent
        intents.setdefault(stored.intent, transaction)
    if stored.position >= trail.newest:  # 3
        own = signed if signed and signed.transaction == transaction else None
        trail.newest, trail.statement, trail.receipt_problem = stored.position, _slim(own, trail, found), problem


def _receipt_problem(signed: Statement | None, outcome: _Outcome | None) -> str | None:
    if signed is None:
        return _DAMAGED_RECEIPT
    named = _Outcome(signed.transaction, signed.id, signed.status, signed.ledger.hash)
    return None if outcome == named else _UNMATCHED_RECEIPT


def _slim(statement: Statement | None, trail: Trail, found: Audit) -> Statement | None:
    """Return a statement without the text that most receipts share. What it does not cover is kept once, in `found`."""
    if statement is None:
        return None
    if trail.intent:
        found.not_covered.setdefault(trail.intent.event, {}).update(dict.fromkeys(statement.not_covered))
    return msgspec.structs.replace(
        statement, checked=coverage.telling(statement.checked), not_covered=(), summary="", home=""
    )


def ledger(audit: Audit, snapshot: Snapshot) -> Ledger:
    position, digest, _ = snapshot.links[-1] if snapshot.links else (0, b"", b"")
    checks = [_chain(audit, snapshot), _receipts(audit), _restore(snapshot), *_history(audit, snapshot)]
    checks += [Check("Reading the home", Result.FAILED, error) for error in dict.fromkeys(snapshot.state.errors)]
    shown = digest.hex() if isinstance(digest, bytes) else ""
    return Ledger(position, shown, snapshot.signer, snapshot.state.restore_pending, checks)


def _chain(audit: Audit, snapshot: Snapshot) -> Check:
    if not snapshot.links:
        return Check(CHAIN, Result.FAILED, "The ledger is empty.")
    if audit.breaks:
        return Check(CHAIN, Result.FAILED, f"The chain is broken at {_entries(audit.breaks)}.")
    entries = counted(len(snapshot.links), "entry", "entries")
    return Check(CHAIN, Result.PASSED, f"{entries} hashed again. Each follows the one before it.")


def _receipts(audit: Audit) -> Check:
    sound = f"{counted(audit.sound_receipts, 'receipt')} verified against the home's signing keys and the ledger."
    if unsound := audit.unsound_receipts:
        detail = f"{counted(len(unsound), 'receipt')} missing, changed or not in the ledger, at {_entries(unsound)}."
        return Check(SIGNATURES, Result.FAILED, f"{detail} {sound}")
    return Check(SIGNATURES, Result.PASSED, sound if audit.sound_receipts else "There are no receipts to check.")


def _restore(snapshot: Snapshot) -> Check:
    if not snapshot.state.restore_pending:
        return Check("Restore", Result.PASSED, "None is pending.")
    detail = (
        "A restore is pending: the data was rolled back to an earlier copy. Until someone checks it and runs "
        "`unghost restore --finish`, nothing is swept and new forgets stay open."
    )
    return Check("Restore", Result.FAILED, detail)


def _history(audit: Audit, snapshot: Snapshot) -> Iterator[Check]:
    kept = 0.0
    for notable in audit.history:
        entry, at = notable.entry, f"{when(moment(notable.entry.at))} UTC"
        if entry.event is Event.KEYS_REVIVED:
            detail = f"On {at} an older keyring was found in place, and its forgotten keys were destroyed again."
            yield Check("Older keyring", Result.WARNING, f"{detail} Any other copy of it undoes forgets.")
        elif entry.event is Event.KEYS_LOST:
            detail = f"On {at} the loss of the keys of {counted(entry.lost, 'record')} was accepted."
            yield Check("Lost keys", Result.WARNING, f"{detail} That is not erasure: the lost keyring opens them.")
        elif entry.event is Event.MIRROR_ABANDONED:
            detail = f"On {at} a mirror of the keyring was declared gone, and nobody checked its keys."
            yield Check("Abandoned mirror", Result.WARNING, f"{detail} If it exists, it undoes the forgets it missed.")
        elif entry.event is Event.SNAPSHOTS_DECLARED:
            before, kept = kept, entry.snapshots or 0.0
            if kept < before:
                detail = f"On {at} the owner shortened the time for which they count as kept to {kept / 86400:g} days."
                yield Check("Key snapshots", Result.WARNING, f"{detail} An older one undoes the forgets since.")
        elif entry.keyring_at and not _has(snapshot, *entry.keyring_at):
            detail = (
                f"A restore, noticed on {at}, lost {_stretch(notable, entry.keyring_at[0])}. Requests and receipts "
                "from that stretch are not in this report. Keys that they destroyed stay destroyed."
            )
            yield Check("Lost entries", Result.WARNING, detail)


def _has(snapshot: Snapshot, position: int, digest: str) -> bool:
    return any(link.position == position and link.hash == bytes.fromhex(digest) for link in snapshot.links)


def _stretch(restore: Notable, last: int) -> str:
    before = restore.before
    if before is None or before.position >= last:  # This copy went its own way, at a point that nothing records.
        return f"ledger entries up to number {last:,}"
    # The keyring does not note outcomes, so some may have followed `last`.
    first = before.position + 1
    entries = f"entry {last:,}" if first == last else f"entries {first:,} to {last:,}"
    return f"at least ledger {entries}, made after {when(moment(before.at))} UTC"


def _entries(positions: list[int]) -> str:
    more = f" and {len(positions) - _NAMED:,} more" if len(positions) > _NAMED else ""
    return f"{'entry' if len(positions) == 1 else 'entries'} {', '.join(map(str, positions[:_NAMED]))}{more}"
