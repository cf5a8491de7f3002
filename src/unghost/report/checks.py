"""What the audit found about the ledger as a whole, in words."""

from collections.abc import Iterator

from unghost.ledger.chain import Event
from unghost.report.model import Check, Ledger, Result
from unghost.report.snapshot import Snapshot
from unghost.report.summary import moment
from unghost.report.verification import Audit, Notable
from unghost.report.wording import counted, when

_NAMED = 10


def ledger(audit: Audit, snapshot: Snapshot) -> Ledger:
    position, digest, _ = snapshot.links[-1] if snapshot.links else (0, b"", b"")
    checks = [_chain(audit, snapshot), _receipts(audit), _restore(snapshot), *_history(audit, snapshot)]
    checks += [Check("Reading the home", Result.FAILED, error) for error in dict.fromkeys(snapshot.errors)]
    shown = digest.hex() if isinstance(digest, bytes) else ""
    return Ledger(position, shown, snapshot.signer.fingerprint, snapshot.restore_pending, checks)


def _chain(audit: Audit, snapshot: Snapshot) -> Check:
    if not snapshot.links:
        return Check("Hash chain", Result.FAILED, "The ledger is empty.")
    if audit.breaks:
        return Check("Hash chain", Result.FAILED, f"The chain is broken at {_entries(audit.breaks)}.")
    entries = counted(len(snapshot.links), "entry", "entries")
    return Check("Hash chain", Result.PASSED, f"{entries} hashed again. Each follows the one before it.")


def _receipts(audit: Audit) -> Check:
    sound = f"{counted(audit.sound_receipts, 'receipt')} verified against the home's signing keys and the ledger."
    if unsound := audit.unsound_receipts:
        detail = f"{counted(len(unsound), 'receipt')} missing, changed or not in the ledger, at {_entries(unsound)}."
        return Check("Signatures", Result.FAILED, f"{detail} {sound}")
    return Check("Signatures", Result.PASSED, sound if audit.sound_receipts else "There are no receipts to check.")


def _restore(snapshot: Snapshot) -> Check:
    if not snapshot.restore_pending:
        return Check("Restore", Result.PASSED, "None is pending.")
    detail = (
        "A restore is pending: the data was rolled back to an earlier copy. Until someone checks it and runs "
        "`unghost restore --finish`, nothing is swept and new forgets stay open."
    )
    return Check("Restore", Result.FAILED, detail)


def _history(audit: Audit, snapshot: Snapshot) -> Iterator[Check]:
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
