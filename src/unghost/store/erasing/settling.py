"""Steps 2 and 3 of a forget: destroy the keys, then sign what was seen.

Both steps can be repeated, so the same code finishes a forget that was interrupted and judges
an open case again.
"""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from unghost.errors import KeyringError
from unghost.keyring.protocol import Doomed
from unghost.keyring.slots import Cause, KeyRef
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.ledger.receipts import Receipt
from unghost.rules.verdict import judge
from unghost.store.crypto import Row
from unghost.store.erasing.issuing import issue
from unghost.store.erasure import cases as attesting
from unghost.store.erasure.cases import Seen
from unghost.store.sql.journal import CaseRow
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Sides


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
    cases |= (asked := {intent.position: intent for intent in (*intents, fresh) if intent})
    if not cases:
        return {}
    seen = _destroy(sides, cases, (standing.position, standing.hash), set(asked))
    # While any key lingers, a forget that found no row cannot know that the record is not among them.
    lingering = any(each.live or not each.synced for each in seen.values())
    issued = {}
    with sides.transaction():
        for position, intent in cases.items():
            earlier = None if intent is fresh else sides.journal.newest_receipt(position)
            gaps = tuple(gap.reason for gap in intent.gaps if _any_left(sides, gap.keys))
            evidence = attesting.evidence(
                sides, seen[position], earlier, matched=intent.matched or lingering, gaps=gaps
            )
            verdict = judge(replace(evidence, restore_pending=bool(standing.restore_pending)), intent.scope)
            if earlier is None or earlier.verdict != verdict:
                checked = attesting.checks(sides, intent, seen[position])
                uncovered = attesting.not_covered(sides, intent)
                issued[position] = issue(sides, intent, verdict, earlier, intent.records, checked, uncovered)
            retry = not seen[position].confirmed or (lingering and not intent.matched)
            if intent is not fresh or retry or not verdict.complete:
                sides.journal.put_case(CaseRow(position, not verdict.complete, retry, interrupted=retry))
    return issued


def judge_open_cases(sides: Sides) -> list[Receipt]:
    """Our own. A guard's need their back end."""
    due = sides.journal.open_cases()
    if sides.keyring.traits.snapshots:
        due = [
            each for each in due if not attesting.waits_only_for_snapshots(sides, sides.journal.newest_receipt(each))
        ]
    intents = map(sides.journal.entry, due)
    return list(settle(sides, [intent for intent in intents if intent.event is Event.INTENT]).values())


def _destroy(sides: Sides, cases: dict[int, Entry], anchor: tuple[int, bytes], asked: set[int]) -> dict[int, Seen]:
    waiting = sides.tables.waiting.all() if any(intent.held for intent in cases.values()) else {}
    doomed = {position: doomed_by(intent, waiting.keys() & intent.held) for position, intent in cases.items()}
    # Or promoting a standby would lose the whole record, its old key being gone and its remainder not there.
    awaited = {n: sides.engine.standbys_lacking(n, wait=n in asked) for n in cases if cases[n].remainders}
    try:
        sides.keyring.destroy([key for n, keys in doomed.items() if not awaited.get(n) for key in keys], anchor)
        synced = True
    except (OSError, KeyringError):
        synced = False  # The rows are gone already, so this is an open case rather than an error.
    return {n: _read_back(sides, keys, synced, awaited.get(n, 0)) for n, keys in doomed.items()}


def _read_back(sides: Sides, keys: list[Doomed], synced: bool, awaited: int) -> Seen:
    refs = [key.ref for key in keys]
    try:
        slots, behind = sides.keyring.read_back(refs), sides.keyring.unconfirmed(refs)
    except (OSError, KeyringError):
        return Seen(len(refs), 0, 0, 0, synced=False, awaited=awaited, compared=False)
    destroyed = held = live = 0
    for slot, key in zip(slots, keys, strict=True):
        if slot.is_destroyed(key.ref):
            destroyed += 1
        elif key.cause is Cause.HELD:
            held += 1
            synced &= not slot.is_live(key.ref)  # So that the mark is tried again.
        else:
            live += slot.id == key.ref.id
    return Seen(len(refs), destroyed, held, live, synced, behind, awaited)


def _any_left(sides: Sides, keys: Iterable[LoggedKey]) -> bool:
    return not all(sides.keyring.slot(key.slot).is_destroyed(_ref(key)) for key in keys)
