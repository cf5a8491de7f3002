"""Checking a whole home. The caller has already replayed the ledger against the keyring."""

import stat
import sys
from pathlib import Path

from unghost import times
from unghost.errors import RESTORE_ADVICE, DamagedRecord, StorageError
from unghost.keyring.slots import State
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.store import reading
from unghost.store.records import Finding
from unghost.store.sides import Sides
from unghost.store.survey import chunks


def examine(sides: Sides, key_folder: Path) -> list[Finding]:
    return [
        _database(sides),
        _keyring(sides),
        _privacy(key_folder),
        _ledger(sides),
        _receipts(sides),
        _records(sides),
        _restore(sides),
        _cases(sides),
    ]


def _database(sides: Sides) -> Finding:
    if sides.engine.is_intact():
        return Finding("database", True, "Passes SQLite's integrity check.")
    return Finding("database", False, f"Fails SQLite's integrity check. {RESTORE_ADVICE}")


def _keyring(sides: Sides) -> Finding:
    count = sides.keyring.head().slots
    damaged = sum(slot.state is State.DAMAGED for part in chunks(count) for slot in sides.keyring.slots(part))
    detail = f"{damaged:,} of {count:,} slots are damaged."
    if position := sides.journal.last(Event.KEYS_REVIVED):
        entry = chain.parse(sides.journal.link(position) or chain.Link(0, b"", b""))
        when = f" at {times.iso(entry.at)}" if entry else ""
        detail += f" An older copy was put in its place{when}; destroy any other copy, as it undoes forgets."
    return Finding("keyring", damaged == 0, detail)


def _privacy(folder: Path) -> Finding:
    if sys.platform == "win32":
        return Finding("key folder", True, "Its access list is not checked on Windows.")
    if stat.S_IMODE(folder.stat().st_mode) & 0o077:
        return Finding("key folder", False, f"Other users can enter it. Run: chmod 700 {folder}")
    return Finding("key folder", True, "Only its owner can enter it.")


def _ledger(sides: Sides) -> Finding:
    if position := chain.first_break(sides.journal.links()):
        return Finding("ledger", False, f"The chain is broken at entry {position}.")
    return Finding("ledger", True, f"The chain is whole up to entry {sides.journal.tip()[0]}, and was replayed.")


def _receipts(sides: Sides) -> Finding:
    """Signed positions are what stops someone from rewriting the chain and its hashes together."""
    entries = ((chain.parse(link), link.hash) for link in sides.journal.links())
    outcomes = {(entry.receipt, digest.hex()) for entry, digest in entries if entry and entry.receipt}
    try:
        signed = {(receipt.id, receipt._statement.ledger.hash) for receipt in sides.journal.receipts()}
    except StorageError as error:
        return Finding("receipts", False, str(error))
    if signed != outcomes:
        return Finding("receipts", False, "The receipts and the ledger's outcomes do not match.")
    return Finding("receipts", True, f"{len(signed):,} verified against the signing key and the ledger.")


def _records(sides: Sides) -> Finding:
    live = expired = 0
    damaged = []
    now = sides.clock()
    for row in sides.tables.all_sealed():
        try:
            if (opened := reading.open_row(sides, row)) and not opened.reserved:
                expired += row.expired(now)
                live += not row.expired(now)
        except DamagedRecord:
            damaged.append(row.id.hex())
    detail = f"{live:,} live, {expired:,} expired and not yet swept, {len(damaged):,} unreadable"
    return Finding("records", not damaged, detail + (f" (the first is {damaged[0]})." if damaged else "."))


def _restore(sides: Sides) -> Finding:
    if sides.journal.standing().restore_pending:
        return Finding("restore", False, "The data was rolled back. To accept that, run: unghost restore --finish")
    return Finding("restore", True, "None is pending.")


def _cases(sides: Sides) -> Finding:
    count = len(sides.journal.open_cases())
    return Finding("cases", count == 0, f"{count:,} open." + (" See: unghost cases" if count else ""))
