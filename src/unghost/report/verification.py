"""Checking the chain and every receipt, and gathering each forget's evidence.

1. An entry is sound if it matches its hash, and is linked to the entries before and after it.
2. A receipt is sound if the home's key signed it, and it names the hash of a sound outcome that names it.
3. A forget has a status only if its intent and its newest receipt are sound. An older receipt never stands in.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from unghost.errors import Error
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, Link
from unghost.ledger.receipts import Statement
from unghost.report.snapshot import Snapshot, StoredReceipt

_NOTABLE = (Event.RESTORED, Event.KEYS_REVIVED, Event.KEYS_LOST, Event.MIRROR_ABANDONED)
_DAMAGED_ENTRY = "Its entry in the ledger is damaged, missing or out of line."
_MISSING_RECEIPT = "Its newest receipt is missing."
_DAMAGED_RECEIPT = "Its newest receipt is damaged or was changed."
_UNMATCHED_RECEIPT = "Its newest receipt does not match the ledger."


@dataclass(slots=True)
class Trail:
    """The evidence on one forget."""

    position: int
    intent: Entry | None = None
    newest: int = 0  # The position of its last outcome.
    statement: Statement | None = None  # Signed, but to be believed only if there is no problem.
    receipt_problem: str | None = None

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
    hash: bytes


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
        _attach(stored, _signed(stored, snapshot.signer), outcomes.pop(stored.position, None), by_position, found)
    found.unsound_receipts = sorted([*found.unsound_receipts, *outcomes])
    for position in snapshot.cases.keys() - {trail.position for trail in found.trails.values()}:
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
            outcomes[entry.position] = _Outcome(entry.transaction, entry.receipt, link.hash)
            trail = found.trails.setdefault(entry.transaction, Trail(entry.position))
            trail.newest, trail.receipt_problem = entry.position, _MISSING_RECEIPT
        elif entry.event in _NOTABLE:
            found.history.append(Notable(entry, before))
        before = entry
    return outcomes


def _signed(stored: StoredReceipt, signer: receipts.Signer) -> Statement | None:
    try:
        envelope = msgspec.msgpack.decode(stored.envelope, type=receipts.Envelope)
        signer.verified(envelope)
        return receipts.from_envelope(envelope)._statement
    except (ValueError, TypeError, msgspec.DecodeError, Error):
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
    named = _Outcome(signed.transaction, signed.id, bytes.fromhex(signed.ledger.hash))
    return None if outcome == named else _UNMATCHED_RECEIPT


def _slim(statement: Statement | None, trail: Trail, found: Audit) -> Statement | None:
    """Most of a receipt's text is the same in all of them, so it is kept once."""
    if statement is None:
        return None
    if trail.intent:
        found.not_covered.setdefault(trail.intent.event, {}).update(dict.fromkeys(statement.not_covered))
    return msgspec.structs.replace(statement, checked=(), not_covered=(), summary="", home="")
