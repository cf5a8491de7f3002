"""Steps 2 and 3 of a forget: destroy the keys, then sign what was seen.

Both steps can be repeated, so the same code finishes a forget that was interrupted and judges
an open case again.
"""

from collections.abc import Iterable
from typing import NamedTuple

from unghost.errors import KeyringError
from unghost.keyring.file import Doomed
from unghost.keyring.slots import Cause, KeyRef, State
from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.ledger.receipts import Check, Receipt
from unghost.rules.verdict import Attestation, Evidence, judge
from unghost.store.issuing import issue
from unghost.store.journal import CaseRow
from unghost.store.sealing import Row
from unghost.store.sides import Sides
from unghost.store.tables import ScopeRow

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a copy-on-write filesystem keeps",
    "unregistered copies of the keyring",
    "the sizes and times of records",
    "confirming a guessed name with the live keyring",
    "whatever the caller did with values that it read",
)


class _Seen(NamedTuple):
    """What reading one intent's slots back showed."""

    keys: int
    destroyed: int
    live: int
    synced: bool

    @property
    def confirmed(self) -> bool:
        return self.synced and self.destroyed == self.keys


def logged_records(rows: Iterable[Row]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex(), row.version) for row in rows])


def logged_scopes(rows: Iterable[ScopeRow]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex()) for row in rows])


def doomed_by(entry: Entry) -> list[Doomed]:
    keys, cause = entry.scopes + entry.records, Cause(entry.cause)
    return [Doomed(KeyRef(key.slot, bytes.fromhex(key.id)), cause, entry.position) for key in keys]


def settle(sides: Sides, intents: Iterable[Entry] = (), *, fresh: Entry | None = None) -> dict[int, Receipt]:
    """Returns the receipts that this issued, by the position of their intent.

    `fresh` is an intent that the running call has just logged. Cases whose keys are unconfirmed
    always join in, because the keyring's head is about to move past them.
    """
    standing = sides.journal.standing()
    retries = sides.journal.retries() if standing.has_retries else []
    cases = {position: sides.journal.entry(position) for position in retries}
    cases |= {intent.position: intent for intent in (*intents, fresh) if intent}
    if not cases:
        return {}
    seen = _destroy(sides, cases, (standing.position, standing.hash))
    # While any key lingers, a forget that found no row cannot know that the record is not among them.
    lingering = any(each.live or not each.synced for each in seen.values())
    issued = {}
    with sides.transaction():
        for position, intent in cases.items():
            evidence = _evidence(seen[position], intent.matched or lingering, bool(standing.restore_pending))
            verdict = judge(evidence, intent.scope)
            earlier = None if intent is fresh else sides.journal.newest_receipt(position)
            if earlier is None or earlier.verdict != verdict:
                checked = _checks(intent, seen[position])
                issued[position] = issue(sides, intent, verdict, earlier, intent.records, checked, NOT_COVERED)
            retry = not seen[position].confirmed or (lingering and not intent.matched)
            if intent is not fresh or retry or not verdict.complete:
                sides.journal.put_case(CaseRow(position, not verdict.complete, retry, interrupted=retry))
    return issued


def judge_open_cases(sides: Sides) -> list[Receipt]:
    """Our own. A guard's need their back end."""
    intents = map(sides.journal.entry, sides.journal.open_cases())
    return list(settle(sides, (intent for intent in intents if intent.event is Event.INTENT)).values())


def _destroy(sides: Sides, cases: dict[int, Entry], anchor: tuple[int, bytes]) -> dict[int, _Seen]:
    doomed = {position: doomed_by(intent) for position, intent in cases.items()}
    try:
        sides.keyring.destroy([key for keys in doomed.values() for key in keys], anchor)
        synced = True
    except (OSError, KeyringError):
        synced = False  # The rows are gone already, so this is an open case rather than an error.
    return {position: _read_back(sides, [key.ref for key in keys], synced) for position, keys in doomed.items()}


def _read_back(sides: Sides, refs: list[KeyRef], synced: bool) -> _Seen:
    try:
        slots = sides.keyring.read_back(refs)
    except OSError:
        return _Seen(len(refs), 0, 0, synced=False)
    ours = [slot.state for slot, ref in zip(slots, refs, strict=True) if slot.id == ref.id]
    return _Seen(len(refs), ours.count(State.DESTROYED), ours.count(State.LIVE), synced)


def _evidence(seen: _Seen, matched: bool, restore_pending: bool) -> Evidence:
    attested = seen.confirmed and seen.keys > 0
    return Evidence(
        matched=matched,
        # A marker holds the id of the key that it replaced, and all versions share that key.
        attestation=Attestation.BOUND if attested else Attestation.NONE,
        backend_status="erased" if seen.synced else "failed",
        retained_keys=(f"{seen.live:,} of {seen.keys:,} still in the keyring",) if seen.live else (),
        restore_pending=restore_pending,
        # There is one keyring, and every replica or backup of the data needs it.
        converged=True,
        backups_declared=True,
    )


def _checks(intent: Entry, seen: _Seen) -> tuple[Check, ...]:
    found = f"{seen.destroyed:,} of {seen.keys:,} keys read back as destroyed"
    return (
        Check("data", "rows removed in one transaction", f"{chain.count(intent.records):,} removed"),
        Check("keyring", "slots overwritten, synced and read back", found if seen.synced else f"failed; {found}"),
        Check("copies of the data", "not read", "they hold only ciphertext that needs those keys"),
    )
