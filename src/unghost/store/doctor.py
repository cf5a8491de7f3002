"""Checking a whole home. The caller has already replayed the ledger against the keyring."""

from pathlib import Path

from unghost import times
from unghost.errors import DamagedRecord, StorageError
from unghost.keyring.vault.address import VaultAddress
from unghost.keyring.vault.keyring import VaultKeyring
from unghost.ledger import chain
from unghost.store import database_checks, lifetimes, read
from unghost.store.custody import key_checks, vault_checks
from unghost.store.erasing import holds
from unghost.store.records import Finding
from unghost.store.retention import expiry
from unghost.store.storage import Sides


def examine(sides: Sides, keys: Path | VaultAddress) -> list[Finding]:
    return [
        *database_checks.examine(sides.engine),
        key_checks.slots(sides),
        *(key_checks.folder(sides, keys) if isinstance(keys, Path) else ()),
        *(vault_checks.examine(sides.keyring) if isinstance(sides.keyring, VaultKeyring) else ()),
        key_checks.signing_key(sides),
        _ledger(sides),
        _receipts(sides),
        _records(sides),
        _restore(sides),
        _cases(sides),
    ]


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
    live, held, damaged = _count_records(sides)
    shadows, holds_in_force = expiry.shadows(sides), len(holds.listed(sides))
    parts = [f"{live:,} live"]
    if holds_in_force or held or shadows.held:
        parts.append(f"{held:,} forgotten and {shadows.held:,} expired but kept by a legal hold")
    parts += [f"{shadows.count:,} expired and not yet swept", f"{len(damaged):,} unreadable"]
    detail = ", ".join(parts) + (f" (the first is {damaged[0]})." if damaged else ".")
    if shadows.count:
        since = f" since {times.short(shadows.oldest)}" if shadows.oldest else ""
        step = "unghost restore --finish, then " * bool(sides.journal.standing().restore_pending) + "unghost sweep"
        detail += f" The expired ones are TTL shadows{since}: reads miss, but their keys exist. Run: {step}"
    return Finding("records", not damaged, detail, advice=bool(shadows.count) and not damaged)


def _count_records(sides: Sides) -> tuple[int, int, list[str]]:
    """The live ones, those that were forgotten under a hold, and the ids of the unreadable."""
    live = held = 0
    damaged, now = [], sides.clock()
    for row in sides.tables.all_sealed():
        try:
            if opened := read.open_row(sides, row):
                over = row.expired(now) or lifetimes.too_old(sides.policy, opened.payload, now)
                live += not (opened.reserved or over)
            elif opened := read.open_kept(sides, row):
                held += not opened.reserved
        except DamagedRecord:
            damaged.append(row.id.hex())
    return live, held, damaged


def _restore(sides: Sides) -> Finding:
    if sides.journal.standing().restore_pending:
        return Finding("restore", False, "The data was rolled back. To accept that, run: unghost restore --finish")
    return Finding("restore", True, "None is pending.")


def _cases(sides: Sides) -> Finding:
    count = len(sides.journal.open_cases())
    return Finding("cases", count == 0, f"{count:,} open." + (" See: unghost cases" if count else ""))
