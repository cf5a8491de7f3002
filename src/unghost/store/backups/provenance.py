"""Whether a receipt is this home's. A copy of the home signs with the same key, so only the home itself can tell."""

from enum import StrEnum

from unghost.keyring.slots import State
from unghost.ledger import receipts
from unghost.ledger.chain import Event
from unghost.ledger.receipts import Receipt, statement_of
from unghost.store.backups import soundness
from unghost.store.key_scan import all_slots
from unghost.store.storage import Storage


class Provenance(StrEnum):
    LISTED = "listed"  # The ledger has it.
    REOPENED = "reopened"  # The ledger has it, and a later receipt says that the forget is no longer complete.
    RESTORED = "lost-in-restore"  # A restore lost that part of the ledger, and the keyring bears the receipt out.
    MISSING = "missing"
    UNCHECKED = "unchecked"  # The home that it names is not at hand.


def of(storage: Storage, receipt: Receipt) -> Provenance:
    """Look a verified receipt up in this home."""
    signed = statement_of(receipt)
    if signed.home != storage.keyring.home.hex():
        return Provenance.UNCHECKED
    row = soundness.receipt_at(storage.engine, signed.ledger.position)
    stored = receipts.from_stored(row[4], storage.signer) if row else None
    if stored and statement_of(stored) == signed:
        newest = storage.journal.newest_receipt(row[1]) if row and receipt.complete else None
        return Provenance.REOPENED if newest and not newest.complete else Provenance.LISTED
    return Provenance.RESTORED if _was_lost(storage, receipt) else Provenance.MISSING


def _was_lost(storage: Storage, receipt: Receipt) -> bool:
    """Whether a restore explains why the ledger lacks a receipt, and no key that it calls gone is still here."""
    position, restores = statement_of(receipt).ledger.position, storage.journal.entries(Event.RESTORED)
    if not restores and storage.journal.reaches(storage.keyring.head()):
        return False
    ids = {ref.id for ref in receipt.records}
    states = [slot.state for slot in all_slots(storage.keyring) if slot.id.hex() in ids]
    if State.LIVE in states or (receipt.complete and State.HELD in states):
        return False
    if ids and len(states) == len(ids):
        return True
    # It names no key of this keyring, as when nothing matched or a guard signed it. Its place must be among the lost.
    skipped = storage.journal.link(position) is None and position <= storage.keyring.head().position + 1
    return skipped or any(entry.position == position for entry in restores)
