"""The end of a guarded forget: recording the evidence, and having the store judge and sign it.

1. Save the items. Those that are complete pass their evidence to their cases.
2. Destroy their witnesses and names. The guard's own copy is a ghost too.
3. Read the witnesses' keys back, and only then sign.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from msgspec.structs import replace

from unghost.guard import case_store, store_rows
from unghost.guard.case_store import HOME, CaseFile, Held, Item, Member, Row
from unghost.guard.client import NOTHING
from unghost.guard.evidence import NOT_YET, Examination
from unghost.guard.protocol import Name
from unghost.ledger.chain import LoggedKey
from unghost.ledger.receipts import Case, Check
from unghost.rules.verdict import Circumstances, Evidence, combine, judge
from unghost.rules.vocabulary import Scope, Status
from unghost.store.guard_port import Findings, HomeState

_MENTIONS = "mentions of a name in records that stay"
_OTHER_TABLES = "tables, collections and files that the back end does not name, such as a checkpointer's threads"
_IMPORTED = "copies that an import made in this memory"
NOT_COVERED = (
    "process memory and swap",
    "blocks that a device or a filesystem keeps of rewritten files",
    "replicas, backups and logs that were neither listed nor declared",
    "field names, and numbers other than long integers, where they are kept apart from their record",
    "parts of a value that are very short or that a live record also has, where they are kept apart from their record",
    "earlier versions and deleted records, where they are kept apart from their name",
    "copies in an encoding that the scan does not know, such as hexadecimal or a hash",
    _MENTIONS,
    _OTHER_TABLES,
    "other records that say the same in other words",
    _IMPORTED,
    "writers that bypass the guard",
    "whatever the caller did with values that it read",
)
_COVERED_BY_A_STORES_FILE = (_MENTIONS, _OTHER_TABLES, _IMPORTED)
_NOT_IN_A_STORES_FILE = (
    "stores that the stores file does not name, and records in none of the places that it gives for the person",
    "mentions of the person by a text that the request did not name, or by an id too short to look for",
    "texts of the person's that an agent says, or that several other people have as their own",
    "an agent's context, and what it writes again from that",
)
_NOT_STOPPED = ("the store's own eviction and compaction, and clients that read, change or delete a held record",)


def waiting(items: list[Item]) -> set[str]:
    """Return the ids of the items for a namespace or subject that still has a record to forget.

    While one is held or on its way, its name is rightly in the files, and would hide those of deleted records.
    """
    busy = {
        target for item in items if item.name != NOTHING and (item.quarantined or item.held) for target in item.asked
    }
    return {item.id for item in items if item.name == NOTHING and busy.intersection(item.asked[:1])}


def counted(items: list[Item]) -> list[Item]:
    """Return the items that count as records. A namespace's or subject's does only if none of its records matched."""
    matched = [item for item in items if item.matched]
    return [item for item in matched if item.name != NOTHING] or matched


def record(home: HomeState, examination: Examination, items: list[Item], waiting: set[str]) -> set[str]:
    """Take steps 1 and 2, under the items' locks. Returns the cases that the items belong to."""
    identity = examination.client.identity
    free = [item for item in items if not (item.quarantined or item.held or item.id in waiting)]
    done = {item.id: item for item in free if judge(item.evidence, item.scope).complete}
    touched = {transaction for item in items for transaction in item.cases}
    cases = [case for transaction in touched if (case := case_store.case_file(home, transaction))]
    by_id = {item.id: item for item in items}
    limit = home.clock() - home.policy.witness_limit
    with home.transaction():
        emptied = case_store.put_items(home, identity, items, done)
        aged = [item for item in items if item.opened_at <= limit and (not item.held or item.held.in_place)]
        case_store.discard(home, identity, emptied, [*done.values(), *aged])
        for case in cases:
            own = [by_id[member.item] for member in case.pending if member.item in by_id]
            case.checks[identity] = examination.checks(own)
            _count(case, identity, own)
            # A look at a request that is done with adds no caution to what its first run could show.
            settled = any(row.client == identity and row.finished for row in case.rows) and not counted(own)
            for item in (item for item in own if item.id in done and item.unsearched and not settled):
                case.unsearched[identity] = item.unsearched
                case.stores.setdefault(identity, examination.client.name)
            if any(item.id in done for item in own):
                case.discards.append(home.last_position())
            waived = any(judge(item.evidence, item.scope).status is Status.WAIVED for item in own)
            for row in case.rows:
                if waived and row.client == identity and (entry := examination.client.entry):
                    row.waiver = entry.waiver
            pass_on(case, identity, done)
        case_store.put_cases(home, cases)
    return touched


def _count(case: CaseFile, identity: str, items: list[Item]) -> None:
    records = [item for item in counted(items) if item.name != NOTHING or identity not in case.found_in]
    case.matched = list(dict.fromkeys(case.matched + [item.id for item in records]))
    if records and identity not in case.found_in:
        case.found_in.append(identity)


def sign(home: HomeState, transactions: Iterable[str]) -> list[Case]:
    """Take step 3, and close the cases that are complete. Returns those that got a new receipt."""
    cases = [case for transaction in transactions if (case := case_store.case_file(home, transaction))]
    if not cases:
        return []
    changed, closed, confirm_discard, shelves = [], [], cache(home.confirm_discard), _shelves(home)
    with home.transaction():
        for case in sorted(cases, key=lambda case: case.intent):
            intent, witnesses = home.intent(case.intent), combine(list(map(confirm_discard, case.discards)))
            verdict, signed = home.conclude(intent, _findings(home, case, intent.scope, witnesses, shelves))
            changed += [signed] if signed else []
            if verdict.complete and not case.pending:
                home.close_case(case.intent)
                closed.append((case_store.CASES, case.transaction))
                if case.watched:
                    case_store.put_closed(home, case)
            elif case.watched:  # It may have been closed before.
                home.reopen_case(case.intent)
        home.discard(closed)
    return changed


def close_finished(home: HomeState) -> None:
    """Close the cases that a restored home lists without their file, which only a complete case loses."""
    for intent in home.open_intents():
        if case_store.case_file(home, intent.transaction) is None:
            with home.transaction():
                home.close_case(intent.position)


def pass_on(case: CaseFile, identity: str, done: dict[str, Item]) -> None:
    """Fold the evidence of one store's finished items into their case, and take them off it."""
    finished = [done[member.item] for member in case.pending if member.item in done]
    shown = [item for item in finished if item.matched or (item.evidence.waived and item.evidence.scan_gaps)]
    holders: list[CaseFile | Row] = [row for row in case.rows if row.client == identity] if case.rows else [case]
    for holder in holders if shown else ():
        holder.finished = combine([*(item.evidence for item in shown), *filter(None, [holder.finished])])
        if isinstance(holder, Row):
            moments = (holder.clean_since, *(item.clean_since for item in shown if item.matched))
            holder.clean_since = max(filter(None, moments), default=None)
    case.pending = [member for member in case.pending if member.item not in done]


def let_go(home: HomeState, case: CaseFile, items: dict[Member, Item], *, waived: bool) -> None:
    """Take items off a case, inside a transaction. One that another case still waits for stays for that."""
    for identity in {member.client for member in items}:
        own = [item for member, item in items.items() if member.client == identity]
        for item in own:
            item.cases.remove(case.transaction)
        done = [item for item in own if not item.cases]
        case_store.discard(home, identity, case_store.put_items(home, identity, own, {item.id for item in done}), done)
        case.discards.append(home.last_position())
        shown = (replace(item, evidence=replace(item.evidence, waived=True) if waived else NOT_YET) for item in own)
        pass_on(case, identity, {item.id: item for item in shown})
    case_store.put_cases(home, [case])


_Shelves = Callable[[str, Name], dict[str, Item]]


def _shelves(home: HomeState) -> _Shelves:
    """Load each name's items once, since all requests for people have theirs under one."""
    return cache(lambda identity, name: {item.id: item for item in case_store.items_of(home, identity, name)})


def pending_items(home: HomeState, case: CaseFile) -> dict[Member, Item]:
    shelves = _shelves(home)
    return {member: item for member in case.pending if (item := shelves(member.client, member.name).get(member.item))}


def status_now(home: HomeState, case: CaseFile) -> Status:
    """Judge a case by the evidence that it has stored, and sign nothing."""
    witnesses = combine(list(map(home.confirm_discard, case.discards)))
    with home.transaction():
        found = _findings(home, case, home.intent(case.intent).scope, witnesses, _shelves(home))
    return judge(found.evidence, found.scope).status


def _findings(home: HomeState, case: CaseFile, scope: Scope, witnesses: Evidence, shelves: _Shelves) -> Findings:
    """Join the evidence on a case's items with that on the keys of its discarded `witnesses`."""
    items = [shelves(member.client, member.name).get(member.item) for member in case.pending]
    in_home, of_rows = [home.findings_of(part) for part in case.parts], []
    for row in case.rows:
        own = [item for member, item in zip(case.pending, items, strict=True) if member.client == row.client]
        shown = store_rows.evidence_of(row, own, home.clock())
        of_rows.append(store_rows.with_home(case, shown, in_home) if row.client == HOME else shown)
    parts = [item.evidence if item else Evidence() for item in items]  # One that cannot be found has shown nothing.
    keys = replace(NOT_YET, retained_keys=witnesses.retained_keys, waived=bool(case.waiver))
    if case.matched:  # Otherwise there was no witness, so no mirror or snapshot has a value.
        keys = replace(keys, retained_backups=witnesses.retained_backups)
        if home.has_snapshots() and case.witnesses_gone_at is None and not (case.pending or keys.retained_keys):
            case.witnesses_gone_at = home.clock()
            case_store.put_cases(home, [case])
        # A snapshot of the key server and a copy of the data together still give up a witness.
        keys = home.with_snapshots(keys, case.witnesses_gone_at)
    evidence = combine([*(of_rows or [*filter(None, [case.finished]), *parts]), keys])
    found = Findings(
        evidence,
        Scope.ERASURE if evidence.held else scope,  # Other clients can still read a held record, so it is not hidden.
        [LoggedKey(0, item) for item in case.matched],
        partial(_checks, case, in_home),
        NOT_COVERED,
        _NOT_STOPPED if evidence.held else (),
        "".join(sorted({f" {note}" for item in items if item and item.held for note in _notes(item.held)})),
        _circumstances(case),
        waiver=store_rows.waivers(case),
    )
    if not case.rows:
        return found
    return replace(
        found,
        records=[*found.records, *(key for each in in_home for key in each.records)],
        never_covered=(
            *(each for each in NOT_COVERED if each not in _COVERED_BY_A_STORES_FILE),
            *_NOT_IN_A_STORES_FILE,
        ),
        circumstances=store_rows.circumstances(case, [each.circumstances for each in in_home]),
        stores=store_rows.results(case, of_rows, scope),
        count=sum(row.count for row in case.rows) or min(len(case.matched), 1),
    )


def _circumstances(case: CaseFile) -> Circumstances:
    # A case from before there were cautions has no `request`, and does not know all its stores.
    empty = [
        label for each, label in case.stores.items() if case.request and case.found_in and each not in case.found_in
    ]
    unsearched = [case.stores[identity] for identity in case.unsearched]
    return replace(case.circumstances, empty_stores=tuple(empty), unsearched_stores=tuple(unsearched))


def _checks(case: CaseFile, in_home: list[Findings]) -> list[Check]:
    missed = [
        Check(case.stores[each], "search by name", f"not possible: {why}") for each, why in case.unsearched.items()
    ]
    own = [replace(check, copy=f"{HOME}: {check.copy}") for each in in_home for check in each.checked()]
    return [*(check for checks in case.checks.values() for check in checks), *own, *store_rows.checks(case), *missed]


def _notes(held: Held) -> Iterator[str]:
    """Yield what a receipt should add about a held item."""
    if held.doubt and not held.holds:
        yield f"It is kept because a hold on a subject may cover it, and {held.doubt}."
    elif not held.holds:
        yield "The hold is released, but the store did not answer, so sweep again."
    if not held.in_place:
        yield "It has been deleted or changed in the store, so only its remains are kept, by not purging."
    elif not held.expiry_stopped:
        yield "If it has a TTL, the guard could not stop that."
