"""Whether a copy of the data is whole, and whose it is."""

import struct
from contextlib import suppress

from unghost.errors import DamagedRecord
from unghost.keyring.slots import State
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Link
from unghost.ledger.receipts import statement_of
from unghost.store import read
from unghost.store.crypto import Row
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import Damaged
from unghost.store.read import Opened
from unghost.store.sql import dump
from unghost.store.sql.dump import Values
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage


def is_foreign(storage: Storage) -> bool:
    """Whether the data is another home's. The first entry has a hash, so damage is not taken for another home."""
    first = storage.journal.link(1)
    created = chain.parse(first) if first else None
    return created is not None and created.home != storage.keyring.home.hex()


def require_sound(storage: Storage) -> bytes:
    """Check all of the data but the sealed values. Returns the digest of the rows."""
    if not storage.engine.is_intact():
        raise Damaged("It fails the database's integrity check.")
    digest = dump.digest(storage.engine)
    if [row[0] for row in dump.rows(storage.engine, dump.STATE)] != [storage.keyring.home]:
        raise Damaged("The table state is damaged.")
    if position := chain.first_break(storage.journal.links()):
        raise Damaged(f"Its ledger is broken at entry {position}.")
    for row in dump.rows(storage.engine, dump.LEDGER):
        if (entry := entry_in(row)) is None:
            raise Damaged(f"Its ledger is broken at entry {row[0]}.")
        if entry.receipt and not is_receipt_of(storage, row, receipt_at(storage.engine, entry.position)):
            raise Damaged(f"The receipt of ledger entry {entry.position} is missing or does not verify.")
    return digest


def entry_in(row: Values) -> Entry | None:
    position, event, _, digest, body = row
    entry = chain.parse(Link(position, digest, body))
    return entry if entry and entry.event == event else None


def receipt_at(engine: Engine, position: int) -> Values | None:
    with suppress(Damaged):
        row = engine.one(f"{dump.RECEIPTS.select} WHERE position = ?", (position,))
        return row if row and dump.RECEIPTS.fits(row) else None
    return None


def is_receipt_of(storage: Storage, outcome: Values, row: Values | None) -> bool:
    if row is None or (receipt := receipts.from_stored(row[4], storage.signer)) is None:
        return False
    references = (receipt.reference, receipt.reference and receipt.reference.replace("\0", "\ufffd"))  # PostgreSQL's.
    return (receipt.id, statement_of(receipt).ledger.hash) == (row[2], outcome[3].hex()) and row[3] in references


def require_whole_rows(storage: Storage) -> None:
    """Check the records and groups against the keyring, for a copy that has no checksum."""
    for values in dump.rows(storage.engine, dump.RECORDS):
        row = Row(*values[:-1])
        if not row.is_orphan and opened(storage, row) is None and not lacks_key(storage, row):
            raise Damaged(f"Record {row.id.hex()} does not decrypt.")
    for group in map(GroupRow._make, dump.rows(storage.engine, dump.SCOPES)):
        if storage.keyring.slot(group.slot).id == group.id and not agrees(storage, group):
            raise Damaged("The table scopes is damaged.")


def opened(storage: Storage, row: Row) -> Opened | None:
    """Decrypt a row, with held keys too. Returns None for an orphan, and for a row that is damaged or forgotten."""
    with suppress(DamagedRecord, struct.error, OverflowError, OSError):  # A damaged row can name any slot.
        return None if row.is_orphan else read.open_kept(storage, row)
    return None


def lacks_key(storage: Storage, row: Row) -> bool:
    """Whether the keyring explains why the row does not open."""
    with suppress(struct.error, OverflowError, OSError):
        slots = [(ref, storage.keyring.slot(ref.slot)) for ref in (row.key_ref, *row.group_refs())]
        return any(slot.state not in (State.LIVE, State.HELD) or slot.id != ref.id for ref, slot in slots)
    return False


def agrees(storage: Storage, group: GroupRow) -> bool:
    slot = storage.keyring.slot(group.slot)
    return slot.id == group.id and slot.label in (None, (group.kind, group.tag))
