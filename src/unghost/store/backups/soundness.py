"""Whether a copy of the data is whole, and whose it is."""

import struct
from contextlib import suppress
from dataclasses import replace

import msgspec

from unghost.errors import DamagedRecord, InvalidReceipt
from unghost.keyring.slots import State
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Link
from unghost.store import read
from unghost.store.crypto import Row
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import Damaged
from unghost.store.read import Opened
from unghost.store.sql import dump
from unghost.store.sql.dump import Values
from unghost.store.sql.journal import Journal
from unghost.store.sql.tables import ScopeRow, Tables
from unghost.store.storage import ScopeCache, Sides


def beside(sides: Sides, engine: Engine) -> Sides:
    """Other data with the same keyring."""
    journal = Journal(engine, sides.clock, sides.signer)
    return replace(sides, engine=engine, tables=Tables(engine), journal=journal, cache=ScopeCache())


def is_foreign(sides: Sides) -> bool:
    """The first entry has a hash, so damage is not taken for another home."""
    first = sides.journal.link(1)
    created = chain.parse(first) if first else None
    return created is not None and created.home != sides.keyring.home.hex()


def require_sound(sides: Sides) -> bytes:
    """All but the sealed values. Returns the digest of the rows."""
    if not sides.engine.is_intact():
        raise Damaged("It fails the database's integrity check.")
    digest = dump.digest(sides.engine)
    if [row[0] for row in dump.rows(sides.engine, dump.STATE)] != [sides.keyring.home]:
        raise Damaged("The table state is damaged.")
    if position := chain.first_break(sides.journal.links()):
        raise Damaged(f"Its ledger is broken at entry {position}.")
    for row in dump.rows(sides.engine, dump.LEDGER):
        if (entry := entry_in(row)) is None:
            raise Damaged(f"Its ledger is broken at entry {row[0]}.")
        if entry.receipt and not is_receipt_of(sides, row, receipt_at(sides.engine, entry.position)):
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


def is_receipt_of(sides: Sides, outcome: Values, row: Values | None) -> bool:
    if row is None:
        return False
    try:
        envelope = msgspec.msgpack.decode(row[4], type=receipts.Envelope)
        sides.signer.verified(envelope)
    except (ValueError, TypeError, msgspec.DecodeError, InvalidReceipt):
        return False
    receipt = receipts.from_envelope(envelope)
    references = (receipt.reference, receipt.reference and receipt.reference.replace("\0", "\ufffd"))  # PostgreSQL's.
    return (receipt.id, receipt._statement.ledger.hash) == (row[2], outcome[3].hex()) and row[3] in references


def require_whole_rows(sides: Sides) -> None:
    """For a copy without a checksum: whatever the keyring can vouch for."""
    for values in dump.rows(sides.engine, dump.RECORDS):
        row = Row(*values[:-1])
        if row.version and opened(sides, row) is None and not lacks_key(sides, row):
            raise Damaged(f"Record {row.id.hex()} does not decrypt.")
    for scope in map(ScopeRow._make, dump.rows(sides.engine, dump.SCOPES)):
        if sides.keyring.slot(scope.slot).id == scope.id and not agrees(sides, scope):
            raise Damaged("The table scopes is damaged.")


def opened(sides: Sides, row: Row) -> Opened | None:
    """With held keys too. None for a stray, and for a row that is damaged or forgotten."""
    with suppress(DamagedRecord, struct.error, OverflowError, OSError):  # A damaged row can name any slot.
        return read.open_kept(sides, row) if row.version else None
    return None


def lacks_key(sides: Sides, row: Row) -> bool:
    """Whether the keyring explains why the row does not open."""
    with suppress(struct.error, OverflowError, OSError):
        slots = [(ref, sides.keyring.slot(ref.slot)) for ref in (row.key_ref, *row.scope_refs())]
        return any(slot.state not in (State.LIVE, State.HELD) or slot.id != ref.id for ref, slot in slots)
    return False


def agrees(sides: Sides, scope: ScopeRow) -> bool:
    slot = sides.keyring.slot(scope.slot)
    return slot.id == scope.id and slot.label in (None, (scope.kind, scope.tag))
