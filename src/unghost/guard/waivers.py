"""Closing a case that cannot be verified, with its owner's reason.

The witnesses go as they do for an erasure, since the guard's own copy must not outlast the case. Keyed tags stay,
so that records which come back reopen it.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from unghost.errors import InvalidInput
from unghost.guard import case_store, mentions, outcome, restores, webhook
from unghost.guard.case_store import CaseFile, CaseStore, Item
from unghost.guard.evidence import NOT_YET
from unghost.guard.names import named_by
from unghost.ledger.chain import Entry, Event
from unghost.ledger.receipts import Case, Receipt
from unghost.rules import names
from unghost.rules.verdict import combine
from unghost.rules.vocabulary import Status
from unghost.store.guard_port import HomeState
from unghost.store.memory import Memory

_SHORTEST_ID = 8
_WHY_NOT = {
    Status.GHOST: "there is evidence that the data still exists",
    Status.HELD: "a legal hold keeps the data",
    Status.QUARANTINED: "the forget has not been seen to reach every store and node",
}


def waive(memory: Memory, case: object, reason: object) -> Receipt:
    wanted, why = names.name(case, "The case"), " ".join(names.name(reason, "The reason").split())
    if not why:
        raise InvalidInput("The reason must not be empty.")
    chosen, store = _find(memory.cases(), wanted), CaseStore(memory)
    try:
        file = store.case_file(chosen.id)
        identities = {member.client for member in file.pending} if file else set()
        with store.all_locked(identities), store.port.locked(under_key_locks=True) as home:
            intent = _waivable(home, chosen.id)
            if intent.event is Event.GUARDED:
                _waive_guarded(home, intent, why, identities)
            else:
                home.waive(intent, why)
            receipt = home.receipt_for(intent.position)
    finally:
        store.port.key_locks.close()
    webhook.deliver(memory, time.sleep, insist=False)
    return receipt


def _find(cases: list[Case], wanted: str) -> Case:
    by_id = [case for case in cases if len(wanted) >= _SHORTEST_ID and case.id.startswith(wanted.lower())]
    found = by_id or [case for case in cases if case.reference == wanted]
    if len(found) != 1:
        problem = (
            "Several open cases have that reference, so give one's id"
            if found
            else "No open case has that id or reference"
        )
        raise InvalidInput(f"{problem}. `unghost cases` lists them.")
    return found[0]


def _waivable(home: HomeState, transaction: str) -> Entry:
    intent = next((each for each in home.open_intents(guarded=False) if each.transaction == transaction), None)
    if intent is None:
        raise InvalidInput("The case has been closed meanwhile.")
    receipt = home.newest_receipt(intent.position)
    _require_unverified(receipt.status if receipt else Status.QUARANTINED)
    if home.restore_pending():
        raise InvalidInput("The home's data was rolled back. Check it and run `unghost restore --finish` first.")
    return intent


def _require_unverified(status: Status) -> None:
    if status is not Status.UNVERIFIED:
        why = _WHY_NOT.get(status, "it has changed, so sweep first")
        raise InvalidInput(f"Only an unverified case can be waived. This one is {status}: {why}.")


def _waive_guarded(home: HomeState, intent: Entry, reason: str, locked: set[str]) -> None:
    case = case_store.case_file(home, intent.transaction)
    if case is None or not locked.issuperset(member.client for member in case.pending):
        raise InvalidInput("The case has changed meanwhile. Look at it again with `unghost cases`.")
    _require_unverified(outcome.status_now(home, case))
    items = outcome.pending_items(home, case)
    names.refuse_names_in(reason, _names(case, items.values()), "The reason", "Say it without the name.")
    case.waiver, case.watched, tag = reason, True, restores.tagger(home)
    open_mentions = [*(case.mentioned_in_home or ()), *(m for item in items.values() for m in item.mentioned or ())]
    case.excused |= {mentions.tag(home, case, each): False for each in open_mentions}
    case.mentioned_in_home = []
    for row in (row for row in case.rows if row.doubt):
        accepted = replace(NOT_YET, scan_gaps=(row.doubt,), waived=True)
        row.finished, row.doubt = combine([accepted, *filter(None, [row.finished])]), ""
    tags: dict[str, set[str]] = defaultdict(set)
    for member, item in items.items() if not case.rows else ():  # A request across stores has had them all along.
        if witness := case_store.stored_witness(home, member):
            tags[member.client] |= restores.tags_of_record(tag, item.name, witness)
    with home.transaction():
        for identity, own in tags.items():
            restores.keep(home, case.transaction, identity, "", own)
        outcome.let_go(home, case, items, waived=True)
    outcome.sign(home, [case.transaction])
    for part in map(home.intent, case.parts):
        if (receipt := home.newest_receipt(part.position)) and receipt.status is Status.UNVERIFIED:
            home.waive(part, reason)


def retire(store: CaseStore, name: str) -> set[str]:
    """Give up a store of the stores file that is gone for good. Returns the cases that waited for it."""
    rows = [row for case in store.port.read(case_store.case_files) for row in case.rows if row.name == name]
    identities, changed = {row.client for row in rows} - {"", case_store.HOME}, set()
    with store.all_locked(identities), store.port.locked(under_key_locks=True) as home:
        for case in case_store.case_files(home):
            for row in (row for row in case.rows if row.name == name and row.client != case_store.HOME):
                items = {m: item for m, item in outcome.pending_items(home, case).items() if m.client == row.client}
                if items or row.problem:
                    row.problem, row.doubt = "", f"{name} was declared gone before it was shown to be clean"
                    with home.transaction():
                        outcome.let_go(home, case, items, waived=False)
                    changed.add(case.transaction)
    return changed


def _names(case: CaseFile, items: Iterable[Item]) -> Iterator[str]:
    if case.person:
        yield from (*case.person.identifiers, *case.person.also)
        return
    for named in filter(None, map(named_by, items)):
        yield from filter(None, (named.key, named.subject, *named.namespace[-1:]))
