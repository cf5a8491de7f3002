"""Steps 2 and 3 of a forget: destroy the keys, then sign what was seen.

Both steps can be repeated, so the same code finishes a forget that was interrupted and judges
an open case again.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from unghost.errors import KeyringError
from unghost.keyring.file import Doomed
from unghost.keyring.slots import Cause, KeyRef
from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, LoggedKey, Operation
from unghost.ledger.receipts import Check, Receipt
from unghost.rules.verdict import Attestation, Evidence, judge
from unghost.store.erasing.issuing import issue
from unghost.store.sealing import Row
from unghost.store.sides import Sides
from unghost.store.sql.journal import CaseRow
from unghost.store.sql.tables import ScopeRow

NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a copy-on-write filesystem keeps",
    "unregistered copies of the keyring",
    "the sizes and times of records",
    "confirming a guessed name with the live keyring",
    "whatever the caller did with values that it read",
)
_NOT_MATCHED = (
    "paraphrases, translations and misspellings of the text",
    "mentions outside the scope that was searched",
)


class _Seen(NamedTuple):
    """What reading one intent's slots back showed."""

    keys: int
    destroyed: int
    held: int
    live: int
    synced: bool
    mirrors_behind: tuple[str, ...] = ()

    @property
    def confirmed(self) -> bool:
        return self.synced and self.destroyed + self.held == self.keys


def logged_records(rows: Iterable[Row]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex(), row.version) for row in rows])


def logged_scopes(rows: Iterable[ScopeRow]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex()) for row in rows])


def doomed_by(entry: Entry, held: Container[int] | None = None) -> list[Doomed]:
    """`held` are the slots to mark instead, if no longer all that the entry names."""
    held = set(entry.held) if held is None else held
    causes = ((Cause(entry.cause), entry.scopes + entry.records), (Cause.REKEYED, entry.rekeyed))
    return [
        Doomed(_ref(key), Cause.HELD if key.slot in held else cause, entry.position)
        for cause, keys in causes
        for key in keys
    ]


def _ref(key: LoggedKey) -> KeyRef:
    return KeyRef(key.slot, bytes.fromhex(key.id))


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
            gaps = tuple(gap.reason for gap in intent.gaps if _any_left(sides, gap.keys))
            evidence = _evidence(seen[position], intent.matched or lingering, bool(standing.restore_pending), gaps)
            verdict = judge(evidence, intent.scope)
            earlier = None if intent is fresh else sides.journal.newest_receipt(position)
            if earlier is None or earlier.verdict != verdict:
                checked = _checks(sides, intent, seen[position])
                uncovered = NOT_COVERED + (_NOT_MATCHED if intent.operation is Operation.FORGET_MENTIONS else ())
                issued[position] = issue(sides, intent, verdict, earlier, intent.records, checked, uncovered)
            retry = not seen[position].confirmed or (lingering and not intent.matched)
            if intent is not fresh or retry or not verdict.complete:
                sides.journal.put_case(CaseRow(position, not verdict.complete, retry, interrupted=retry))
    return issued


def judge_open_cases(sides: Sides) -> list[Receipt]:
    """Our own. A guard's need their back end."""
    intents = map(sides.journal.entry, sides.journal.open_cases())
    return list(settle(sides, (intent for intent in intents if intent.event is Event.INTENT)).values())


def _destroy(sides: Sides, cases: dict[int, Entry], anchor: tuple[int, bytes]) -> dict[int, _Seen]:
    waiting = sides.tables.waiting.all() if any(intent.held for intent in cases.values()) else {}
    doomed = {position: doomed_by(intent, waiting.keys() & intent.held) for position, intent in cases.items()}
    try:
        sides.keyring.destroy([key for keys in doomed.values() for key in keys], anchor)
        synced = True
    except (OSError, KeyringError):
        synced = False  # The rows are gone already, so this is an open case rather than an error.
    return {position: _read_back(sides, keys, synced) for position, keys in doomed.items()}


def _read_back(sides: Sides, keys: list[Doomed], synced: bool) -> _Seen:
    refs = [key.ref for key in keys]
    try:
        slots, behind = sides.keyring.read_back(refs), sides.keyring.unconfirmed(refs)
    except OSError:
        return _Seen(len(refs), 0, 0, 0, synced=False)
    destroyed = held = live = 0
    for slot, key in zip(slots, keys, strict=True):
        if slot.is_destroyed(key.ref):
            destroyed += 1
        elif key.cause is Cause.HELD:
            held += 1
            synced &= not slot.is_live(key.ref)  # So that the mark is tried again.
        else:
            live += slot.id == key.ref.id
    return _Seen(len(refs), destroyed, held, live, synced, behind)


def _any_left(sides: Sides, keys: Iterable[LoggedKey]) -> bool:
    return not all(sides.keyring.slot(key.slot).is_destroyed(_ref(key)) for key in keys)


def _evidence(seen: _Seen, matched: bool, restore_pending: bool, gaps: tuple[str, ...]) -> Evidence:
    attested = seen.confirmed and (seen.keys > 0 or bool(gaps))
    return Evidence(
        matched=matched or bool(gaps),
        held=seen.held > 0,
        # A marker holds the id of the key that it replaced, and all versions share that key.
        attestation=Attestation.BOUND if attested else Attestation.NONE,
        backend_status="erased" if seen.synced else "failed",
        retained_keys=(f"{seen.live:,} of {seen.keys:,} still in the keyring",) if seen.live else (),
        retained_backups=seen.mirrors_behind,
        scan_gaps=gaps,
        restore_pending=restore_pending,
        # Every replica or backup of the data needs this keyring.
        converged=True,
        backups_declared=True,
    )


def _checks(sides: Sides, intent: Entry, seen: _Seen) -> list[Check]:
    found = f"{seen.destroyed:,} of {seen.keys:,} keys read back as destroyed"
    rows = f"{chain.count(intent.records):,} removed"
    if seen.held:
        found, rows = f"{found}, and {seen.held:,} kept for a legal hold", f"{rows} or put out of use"
    if intent.remainders:
        rows += f"; {len(intent.remainders):,} sealed again under new keys"
    how = "slots overwritten, synced and read back"
    checks = [
        Check("data", "rows removed in one transaction", rows),
        Check("keyring", how, found if seen.synced else f"failed; {found}"),
    ]
    if mirrors := sides.keyring.mirrors():
        checks.append(Check("key mirrors", how, "; ".join(seen.mirrors_behind) or f"{mirrors} of {mirrors} agree"))
    if abandoned := sides.keyring.abandoned():
        checks.append(Check("abandoned key mirrors", "not read", f"{abandoned:,} declared gone by the owner"))
    return [*checks, Check("copies of the data", "not read", "they hold only ciphertext that needs those keys")]
