"""One person's request across the stores of a stores file, and the home.

1. List the person's places in each store, take the witnesses, and open one case with a row for each store.
2. Forget the subject in the home.
3. Go on as any guarded forget does. Many requests share the wait, the purge and the scans.

A request is a subject with its reference. Asking again finds its case, lists every store anew, and carries on.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput
from unghost.guard import case_store, holds, mentions, outcome, restores, webhook
from unghost.guard.case_store import HOME, CaseFile, Member, Person, Row
from unghost.guard.client import NOTHING
from unghost.guard.entry import Entry
from unghost.guard.holds import normalised
from unghost.guard.lookup import Found, Lookup
from unghost.guard.protocol import Name
from unghost.guard.requests import Request
from unghost.guard.selection import Selection, add_to_case
from unghost.guard.workflow import Workflow, step_of
from unghost.ledger.chain import Entry as Intent
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.rules.verdict import cautions_in, together
from unghost.store.guard_port import HomeState
from unghost.store.records import Plan, Step, StorePlan
from unghost.wording import span, visible

_NOT_ASKED = "it has not been asked yet"


class Asked(NamedTuple):
    person: Person
    reference: str | None
    theirs: Sequence[str] = ()  # Records, as a dry run names them, in which the person's text is another person's.


class People:
    """`down` has the reason for each entry that has no client."""

    def __init__(self, workflow: Workflow, entries: Sequence[Entry], down: Mapping[str, str]) -> None:
        self._workflow, self._store, self._entries = workflow, workflow.store, entries
        self._clients = {client.name: client for client in workflow.clients}
        self._lookup = Lookup(workflow, entries, down)

    def forget(
        self, requests: Sequence[Asked], max_wait: float, *, purge: bool, advance: Callable[[], None]
    ) -> list[Receipt]:
        requests, intents = list(map(self.checked, requests)), []
        with self._workflow.locked(None):
            for asked in requests:
                intents.append(self._open(asked, self._entries))  # 1
                advance()
        for intent in intents:
            self._forget_in_home(intent.transaction)  # 2
        transactions = {intent.transaction for intent in intents}
        self._workflow.run(self._workflow.pending(transactions), max_wait, purge, transactions)  # 3
        webhook.deliver(self._store.port.memory, self._workflow.time.sleep, insist=False)
        return self._store.port.read(lambda home: [home.receipt_for(intent.position) for intent in intents])

    def catch_up(self) -> None:
        """Ask the stores that an open request could not, or that it was stopped before asking."""
        cases = [case for case in self._store.port.read(case_store.case_files) if any(row.problem for row in case.rows)]
        for case in cases:
            waiting = {row.name for row in case.rows if row.problem}
            entries = [entry for entry in self._entries if entry.name in waiting and entry.name in self._clients]
            with self._workflow.locked(None):
                if entries and (current := self._store.case_file(case.transaction)) and current.person:
                    found = [self._lookup.look(entry, current.person) for entry in entries]
                    self._record(current.transaction, Asked(current.person, None), found)
            if HOME in waiting:
                self._forget_in_home(case.transaction)

    def plan(self, requests: Sequence[Asked], advance: Callable[[], None]) -> list[Plan]:
        requests, found = list(map(self.checked, requests)), []
        for asked in requests:
            found.append([self._lookup.look(entry, asked.person) for entry in self._entries])
            advance()
        sought = [self._sought(asked.person, each) for asked, each in zip(requests, found, strict=True)]
        stores = {name: client.parts() for name, client in self._clients.items() if client.is_listable}
        mentions.search(stores | {HOME: mentions.in_home(self._store.port.memory)}, sought)
        return [self._planned(*each) for each in zip(requests, found, sought, strict=True)]

    def refuse_closed(self, requests: Sequence[Asked]) -> None:
        """Stop a batch that is run again from taking what a person has stored since their request was closed."""
        for number, asked in enumerate(map(self.checked, requests), 1):
            _, case, _ = self._store.port.read(partial(_earlier, asked=asked))
            if case is None or self._store.case_file(case.transaction):
                continue
            covered = self._clients.keys() & {row.name for row in case.rows}
            has_records = any(self._store.port.read(partial(_in_home, person=asked.person)).values())
            for entry in (entry for entry in self._entries if entry.name in covered):
                with suppress(BackendError, InvalidInput):  # Its row will say so.
                    has_records |= bool(self._lookup.records(entry, asked.person))
            if has_records:
                which = visible(asked.reference) if asked.reference else f"Request {number}"
                raise InvalidInput(
                    f"{which} is closed, and its person has records again. If they have returned, leave that request"
                    " out, or give it a new reference to forget them once more. After a restore, sweep with"
                    " --erase-restored. Nothing was forgotten."
                )

    def checked(self, asked: Asked) -> Asked:
        """Add what an open case already knows of the person, and refuse a request that some entry cannot take."""
        _, case, _ = self._store.port.read(lambda home: _earlier(home, asked))
        person = case.person.joined(asked.person) if case and case.person else asked.person
        for entry in self._entries:
            for place in entry.places(person.all_ids):
                if place.namespace and (client := self._clients.get(entry.name)):
                    try:
                        client.name_of("key", place.namespace)
                    except InvalidInput as error:
                        raise InvalidInput(f"The store '{entry.name}' cannot have this id. {error}") from None
        return asked._replace(person=person)

    # Step 1

    def _open(self, asked: Asked, entries: Sequence[Entry]) -> Intent:
        found = [self._lookup.look(entry, asked.person) for entry in entries]
        with self._store.port.locked(under_key_locks=True) as home:
            intent, case, token = _earlier(home, asked)
            is_closed = case is not None and case_store.case_file(home, case.transaction) is None
            # What the person has stored since a request was closed is a new request, with a deadline of its own.
            if is_closed and (any(each.listed for each in found) or any(_in_home(home, asked.person).values())):
                intent = case = None
            with home.transaction():
                if not (intent and case):
                    within = {normalised(name[0]) for each in found for name in each.listed}
                    intent = home.open_case(Operation.FORGET_SUBJECT, asked.reference, home.token(token, ()), within)
                    case = CaseFile(transaction=intent.transaction, intent=intent.position, pending=[], matched=[])
                    case.watched = True
                around = together(each.around for each in found)
                # The records that were shared are gone when it is asked again.
                case.circumstances = replace(around, shared=case.circumstances.shared or around.shared)
                case.mentioned_in_home = None
                _add(home, intent, case, asked, found)
                home_row = _row(case, HOME, HOME)
                home_row.problem, case.rows = _NOT_ASKED, [*(row for row in case.rows if row is not home_row), home_row]
                case_store.put_cases(home, [case])
        return intent

    def _record(self, transaction: str, asked: Asked, found: list[Found]) -> None:
        with self._store.port.locked(under_key_locks=True) as home, home.transaction():
            if case := case_store.case_file(home, transaction):
                _add(home, home.intent(case.intent), case, asked, found)
                case_store.put_cases(home, [case])

    # Step 2

    def _forget_in_home(self, transaction: str) -> None:
        """Forget the person's subjects in the home.

        The token of each forget follows from the case, so one that a crash kept from being noted is found again.
        """
        case = self._store.case_file(transaction)
        if case is None or case.person is None:
            return
        person, parts = case.person, list(case.parts)
        for subject, count in self._store.port.read(lambda home: _in_home(home, person)).items():
            token = f"{transaction} {len(parts)}"
            # With no record it still leaves a tombstone, which keeps the person out of a later import.
            if count or not parts or self._store.port.has_forgotten(subject, token):
                parts.append(self._store.port.forget_subject(subject, token, transaction))
        with self._store.port.locked() as home, home.transaction():
            if case := case_store.case_file(home, transaction):
                row, case.parts = _row(case, HOME, HOME), sorted({*case.parts, *parts})
                row.problem, row.sizes = "", {str(part): home.records_of(part) for part in case.parts}
                case_store.put_cases(home, [case])

    # A dry run

    def _sought(self, person: Person, found: Sequence[Found]) -> mentions.Sought:
        def in_home(store: str) -> Iterable[Name]:
            return mentions.own_in_home(self._store.port.memory, person.subjects_in_home) if store == HOME else []

        texts = {
            each.entry.name: mentions.texts_of(each.selection.witnesses.values()) for each in found if each.selection
        }
        own = {(each.entry.name, name) for each in found for name in each.listed}
        return mentions.Sought(person, texts, own, in_home)

    def _planned(self, asked: Asked, found: Sequence[Found], sought: mentions.Sought) -> Plan:
        labels = {mentions.label(record): record[0] for record in sought.found}
        unanswered = self._store.port.read(lambda home: _unanswered(home, asked, labels))
        steps: list[Step] = []
        stores = []
        for each in found:
            name, notes = each.entry.name, [*each.notes, *filter(None, [each.doubt])]
            if selection := each.selection:
                items = [item for item in selection.items if item.name in each.listed]
                held = holds.would_keep(self._store, selection.client, items)
                steps += {item.name: step_of(item, item.id in held, name) for item in items}.values()
            count = sum(each.sizes.get(listed, 1) for listed in each.listed)
            stores.append(StorePlan(name, count, each.problem or None, tuple(notes), unanswered.get(name, ())))
        own = [self._store.port.memory.forget_subject(each, dry_run=True) for each in asked.person.subjects_in_home]
        in_home = {step.ref: dataclasses.replace(step, store=HOME) for plan in own for step in plan.steps}
        total = len(in_home) + sum(each.count for each in stores)
        empty = tuple(each.name for each in stores if total and not (each.count or each.problem))
        cautions = cautions_in(replace(together(each.around for each in found), empty_stores=empty))
        cautions += tuple(caution for caution in own[0].cautions if caution.code != "empty-home")
        stores.append(StorePlan(HOME, len(in_home), None, (), unanswered.get(HOME, ())))
        return Plan(total, (), (*steps, *in_home.values()), cautions=cautions, stores=tuple(stores))


def _unanswered(home: HomeState, asked: Asked, labels: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Group the mentions by store, without those that this or an earlier run has answered for."""
    _, case, _ = _earlier(home, asked)
    left = sorted(labels.keys() - set(asked.theirs) - (mentions.excused(home, case, labels) if case else set()))
    return {store: tuple(each for each in left if labels[each] == store) for store in labels.values()}


def _earlier(home: HomeState, asked: Asked) -> tuple[Intent | None, CaseFile | None, str]:
    """Find this request's newest case, open or closed, and the token for a new one."""
    last, unused = home.token_series(["stores", asked.person.subject, asked.reference])
    case = case_store.any_case_file(home, last[1].transaction) if last else None
    return last[1] if last and case else None, case, unused


def _in_home(home: HomeState, person: Person) -> dict[str, int]:
    return {subject: home.count_records((), (), subject) for subject in person.subjects_in_home}


def _add(home: HomeState, intent: Intent, case: CaseFile, asked: Asked, found: Collection[Found]) -> None:
    """Put what the stores have into the case, inside a transaction."""
    case.person = asked.person
    case.excused |= {mentions.tag(home, case, each): True for each in asked.theirs}
    target = Request(Operation.FORGET_SUBJECT, subject=asked.person.subject).target
    for each in found:
        identity = each.selection.client.identity if each.selection else ""
        if identity:
            _drop_mistaken_row(home, case, each.entry.name, identity)
        row = _row(case, each.entry.name, identity)
        row.problem, row.kept_for, row.declared = each.problem, each.entry.kept_for, declarations(each.entry)
        if each.selection is None:
            continue
        # Once the person's own records are gone, a store may rightly have no other with the field.
        row.doubt = "" if row.count and not any(place.pieces for place in each.places) else each.doubt
        row.notes = each.notes or row.notes
        if not row.count:  # This run may purge, and then nothing is left unsearched.
            case.unsearched.pop(identity, None)
        for name, size in each.sizes.items():
            key = home.keyed_hash(["row", case.transaction, name])
            row.sizes[key] = max(row.sizes.get(key, 0), size)
        _keep_one_for_the_person(home, case, each.selection)
        add_to_case(home, intent, case, each.selection, target)
        restores.keep(home, case.transaction, identity, each.entry.name, each.tags)


def _drop_mistaken_row(home: HomeState, case: CaseFile, name: str, identity: str) -> None:
    """Drop the row of the store that an entry named before it was corrected, unless the person had something there."""
    for row in [row for row in case.rows if row.name == name and row.client not in ("", identity) and not row.count]:
        items = {
            member: item for member, item in outcome.pending_items(home, case).items() if member.client == row.client
        }
        if not (row.finished or any(item.matched for item in items.values())):
            outcome.let_go(home, case, items, waived=False)
            case.rows.remove(row)
            case.checks.pop(row.client, None)


def _keep_one_for_the_person(home: HomeState, case: CaseFile, selection: Selection) -> None:
    """If the case still has an item that stands for the person, bring that up to date in place of the new one."""
    identity, new = selection.client.identity, selection.items[-1]
    members = {member.item for member in case.pending if member == Member(identity, NOTHING, member.item)}
    for old in (item for item in case_store.items_of(home, identity, NOTHING) if item.id in members) if members else ():
        old.places = list(dict.fromkeys([*(old.places or ()), *(new.places or ())]))
        old.identifiers = list(dict.fromkeys([*old.identifiers, *new.identifiers]))
        old.mentioned, old.listed_in_part = old.mentioned or new.mentioned, new.listed_in_part
        old.searched = False  # The files may have gained its names, and it may have gained names.
        selection.items[-1] = old


def _row(case: CaseFile, name: str, identity: str) -> Row:
    """Find or add a store's row. It follows a store that is renamed, and a name whose earlier store is done with."""
    busy = {member.client for member in case.pending}
    row = next((row for row in case.rows if identity and row.client == identity), None)
    row = row or next((row for row in case.rows if row.name == name and not (identity and row.client in busy)), None)
    for other in (other for other in case.rows if other.name == name and other is not row):
        other.name = f"{name} (earlier)"
    if row is None:
        case.rows.append(row := Row(name=name))
    row.name, row.client = name, identity or row.client
    return row


def declarations(entry: Entry) -> list[str]:
    """List what a store's status takes on its owner's word."""
    found = []
    if entry.backups is not None:
        scanned = f"the {len(entry.backups):,} scanned" if len(entry.backups) > 1 else "the one scanned"
        others = f"backups other than {scanned}" if entry.backups else "backups"
        found.append(f"{others} are kept for {span(entry.kept_for)}" if entry.kept_for else f"there are no {others}")
    if entry.ordinary_tables:
        found.append(f"these tables hold nobody's own texts: {', '.join(entry.ordinary_tables)}")
    return found
