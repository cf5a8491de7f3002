"""The order of a guarded forget, over one back end or several.

open the case -> scan -> forget and verify -> purge, if asked -> scan -> destroy the witness -> sign

What a legal hold covers is set aside after the first step, and carries on from there at its release.
"""

import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from unghost.errors import BackendError, ErasureRetentionViolation, InvalidInput, Quarantined
from unghost.guard import case_store, circumstances, evidence, holds, mentions, outcome, reopening, webhook
from unghost.guard.case_store import CaseStore, Item, Notes, discover
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.evidence import Examination, ReadCheck
from unghost.guard.holds import Coverage, normalised
from unghost.guard.identity import recognise
from unghost.guard.nodes import Node
from unghost.guard.protocol import Name, PartialPurge
from unghost.guard.quarantine import Quarantine, Time, wait_out
from unghost.guard.reconciliation import plan_repair
from unghost.guard.reopening import Watch
from unghost.guard.requests import Request
from unghost.guard.selection import Selection, earlier_intent, names_for, open_case, select
from unghost.ledger.chain import Entry, Operation
from unghost.ledger.receipts import Case, Receipt, Ref
from unghost.rules.verdict import ORDINARY, Circumstances, cautions_in
from unghost.store.memory import Memory
from unghost.store.records import Plan, Step

_Work = dict[BackendClient, list[Item]]


class Workflow:
    def __init__(
        self,
        memory: Memory,
        clients: Sequence[BackendClient],
        time: Time,
        on_case: Callable[[Case], object] | None = None,
    ) -> None:
        self.store, self.time, self._on_case = CaseStore(memory), time, on_case
        self.clients: list[BackendClient] = []
        for client in clients:
            self.add(client)

    def add(self, client: BackendClient) -> None:
        recognise(self.store, client)
        discover(self.store, client)
        if any(other.identity == client.identity for other in self.clients):
            raise InvalidInput("The same back end is named twice.")
        self.clients.append(client)

    @property
    def only_client(self) -> BackendClient:
        if len(self.clients) > 1:
            raise InvalidInput("This guard has several back ends. To read, write or reconcile, make one for just one.")
        return self.clients[0]

    def plan(self, request: Request) -> Plan:
        steps: list[Step] = []
        empty = circumstances.labels(self.clients)
        for selection in self.selected(request):
            items = outcome.counted(selection.items)
            held = holds.would_keep(self.store, selection.client, items)
            steps += [step_of(item, item.id in held) for item in items]
            if items:
                del empty[selection.client.identity]
        around = replace(self._survey(request), empty_stores=tuple(empty.values()) if steps else ())
        return Plan(len(steps), (), tuple(steps), cautions=cautions_in(around))

    def forget(self, request: Request, max_wait: float, *, purge: bool) -> Receipt:
        intent = self.store.port.read(lambda home: earlier_intent(home, self.clients, request))
        if intent is None:
            names = {client: names_for(self.store, client, request) for client in self.clients}
            around = self._survey(request)
            with self.locked(names):
                intent = self._open(request, self.selected(request, names), around)
        return self._see_through(intent, max_wait, purge)

    def clear(self, names: set[Name], max_wait: float) -> Receipt:
        """Forget and purge these names of the one back end, from any number of namespaces, under one receipt."""
        client, listed = self.only_client, sorted(names) or [NOTHING]
        request = Request(Operation.FORGET_KEY, keys=tuple(key for _, key in listed))
        with self.store.locked(client, listed):
            intent = self._open(request, self.selected(request, {client: listed}))
        return self._see_through(intent, max_wait, purge=True)

    def reconcile(self, request: Request, max_wait: float, *, keep: bool, purge: bool) -> Receipt:
        client = self.only_client
        [name] = names_for(self.store, client, request)
        with self.store.locked(client, [name]):
            repair = plan_repair(self.store, client, discover(self.store, client), name, keep, self.time.now())
            intent = self._open(request, [repair]) if repair else None
        if intent:
            return self._see_through(intent, max_wait, purge)
        items = self.store.items(client, [name])
        if not items:
            raise InvalidInput("This key has no open case, and the back end knows of no merge. Nothing was changed.")
        case = self.store.case_file(items[-1].cases[-1])
        self._judge({client: items}, {}, {}, ())
        return self.store.port.read(lambda home: home.receipt_for(case.intent if case else 0))

    def sweep(self, max_wait: float, *, purge: bool) -> list[Receipt]:
        """Take every open case as far as it can go. Raises if a purge that was asked for did not run."""
        self.watch(erase=False)
        issued, failures = self.carry_on(max_wait, purge=purge)
        for client, reason in failures.items() if purge else ():
            raise BackendError(f"{client.name} was not purged, and its cases stay open: {reason}")
        return issued

    def watch(self, *, erase: bool) -> dict[str, Watch]:
        """Look in each store for records that are back, and reopen their cases."""
        with self.store.port.locked() as home:
            outcome.close_finished(home)
        return {client.name: reopening.watch(self.store, client, self.time.now, erase=erase) for client in self.clients}

    def carry_on(self, max_wait: float, *, purge: bool) -> tuple[list[Receipt], dict[BackendClient, str]]:
        """Return the new receipts, and why each store that was not purged was not."""
        work = {client: self.store.items(client) for client in self.clients}
        # A case without items waits only for its receipt or for a restore to be accepted, and a row also for time.
        cases = self.store.port.read(case_store.case_files)
        done = self.run(work, max_wait, purge, [case.transaction for case in cases if case.rows or not case.pending])
        webhook.deliver(self.store.port.memory, self.time.sleep, insist=True)
        return done

    def hold(self, place: Callable[[], str]) -> str:
        """Place a hold under every key's lock, so that no delete is under way. Open cases that it covers are held."""
        with self.locked(None):
            hold_id, work = place(), {client: self.store.items(client) for client in self.clients}
            for client, items in work.items():
                covered = holds.review(self.store, client, items)
                work[client] = [item for item in items if item.id in covered]
        self._judge(work, {}, {}, ())
        return hold_id

    @contextmanager
    def reading(self, client: BackendClient, names: list[Name]) -> Iterator[list[Name]]:
        """Lock these keys, and give those that are not quarantined."""
        with self.store.locked(client, names):
            quarantined = {item.name for item in self.store.items(client, names) if item.quarantined}
            yield [name for name in names if name not in quarantined]

    @contextmanager
    def writing(self, client: BackendClient, names: list[Name]) -> Iterator[None]:
        """Lock these keys while the caller writes them all, or raise `Quarantined`."""
        with self.store.locked(client, names):
            items = self.store.items(client, names)
            if any(item.parked for item in items):
                raise Quarantined("This key was forgotten, and a legal hold keeps its value. Write after the release.")
            if any(item.quarantined for item in items):
                raise Quarantined("This key was forgotten, and that is not yet verified. Try again after a sweep.")
            if replaced := [item for item in items if not item.rewritten]:
                with self.store.port.locked() as home, home.transaction():
                    home.note_rewrite()
            yield
            for item in replaced:
                item.rewritten = True
            self.store.save(client, replaced)

    def retire(self, copy: str) -> bool:
        """Strike off a node by its name, address or folder, or a backup by its folder. The primary in use stays."""
        folder = str(Path(copy).expanduser().absolute())

        def without(primary: Node, notes: Notes) -> Notes:
            nodes = [node for node in notes.nodes if node.is_(primary) or not node.is_called(copy)]
            left = replace(notes, nodes=nodes, backups=[each for each in notes.backups if each != folder])
            return replace(left, retired=notes.retired + (left != notes))

        known = False
        for client in self.clients:
            discover(self.store, client)
            change = partial(without, Node.of(client.origin()))
            if change(notes := self.store.notes(client)) != notes:
                self.store.change_notes(client, change)
                known = True
        return known

    @contextmanager
    def locked(self, names: dict[BackendClient, list[Name]] | None) -> Iterator[None]:
        with ExitStack() as locks:
            for client in sorted(self.clients, key=lambda client: client.identity):
                locks.enter_context(self.store.locked(client, None if names is None else names[client]))
            yield

    def selected(self, request: Request, names: dict[BackendClient, list[Name]] | None = None) -> list[Selection]:
        names = names or {client: names_for(self.store, client, request) for client in self.clients}
        now = self.time.now()
        return [
            select(self.store, client, discover(self.store, client), names[client], request, now) for client in names
        ]

    def _survey(self, request: Request) -> Circumstances:
        return circumstances.survey(self.store.port, self.clients, request)

    def _open(self, request: Request, selections: list[Selection], around: Circumstances = ORDINARY) -> Entry:
        with self.store.port.locked(under_key_locks=True) as home:
            return open_case(home, request, selections, around)

    def _see_through(self, intent: Entry, max_wait: float, purge: bool) -> Receipt:
        self.run(self.pending({intent.transaction}), max_wait, purge, [intent.transaction])
        webhook.deliver(self.store.port.memory, self.time.sleep, insist=False)
        receipt = self.store.port.read(lambda home: home.receipt_for(intent.position))
        if any(item.in_progress for items in self.pending({intent.transaction}).values() for item in items):
            raise ErasureRetentionViolation(receipt.verdict, receipt)
        return receipt

    def pending(self, transactions: set[str]) -> _Work:
        members = [member for each in transactions if (case := self.store.case_file(each)) for member in case.pending]
        found = {
            client: self.store.items(client, [m.name for m in members if m.client == client.identity])
            for client in self.clients
        }
        return {
            client: [item for item in items if transactions.intersection(item.cases)] for client, items in found.items()
        }

    def run(
        self, work: _Work, max_wait: float, purge: bool, cases: Collection[str]
    ) -> tuple[list[Receipt], dict[BackendClient, str]]:
        work = {client: self._reviewed(client, items) for client, items in work.items()}
        read_checks = self._verify(work, max_wait)
        if all(client.entry for client in self.clients):  # Before the purge, which must also take what was redacted.
            mentions.review(self.store, self.clients, cases)
        failures = {}
        if due := [client for client, items in work.items() if purge or self._owes_purge(client, items)]:
            evidence.scan_before_purge(self.store, due)
            failures = {client: reason for client in due if (reason := _run_purge(self.store, client))}
            # The purge served every open case. It took time, so each released key is read again.
            work |= {client: self.store.items(client) for client in due}
            read_checks = {item: read_check for item, read_check in read_checks.items() if not read_check.clear}
        return self._judge(work, read_checks, failures, cases), failures

    def _reviewed(self, client: BackendClient, items: list[Item]) -> list[Item]:
        if any(item.held for item in items) or (items and Coverage(self.store, client)):
            with self.store.locked(client, (item.name for item in items)):
                items = self.store.reload(client, items)
                holds.review(self.store, client, items, thorough=True)
        return items

    def _owes_purge(self, client: BackendClient, items: list[Item]) -> bool:
        owed = self.store.reload(client, (item for item in items if item.purge_owed))
        waiting = outcome.waiting(items) if owed else set()
        return any(item.purge_owed and not (item.held or item.quarantined or item.id in waiting) for item in owed)

    def _verify(self, work: _Work, max_wait: float) -> dict[str, ReadCheck]:
        due = {client: [item for item in items if item.in_progress] for client, items in work.items()}
        quarantines = {client: Quarantine(self.store, client, self.time) for client, items in due.items() if items}
        evidence.scan_before_forget(self.store, {client: work[client] for client in quarantines})
        for client, quarantine in quarantines.items():
            quarantine.begin(due[client], max_wait)
        wait_out(list(quarantines.values()), self.time, max_wait)
        return {item: read_check for each in quarantines.values() for item, read_check in each.read_checks.items()}

    def _judge(
        self, work: _Work, read_checks: dict[str, ReadCheck], failures: dict[BackendClient, str], cases: Iterable[str]
    ) -> list[Receipt]:
        touched = set(cases)
        current = {client: self.store.reload(client, known) for client, known in work.items()}
        for examination in evidence.examine(self.store, current, read_checks, failures):
            touched |= self._record(examination)
        with self.store.port.locked() as home:
            changed = outcome.sign(home, touched)
        for case in changed:
            if not case.status.complete:
                self._tell_owner(case)
        return [case.receipt for case in changed if case.receipt]

    def _record(self, examination: Examination) -> set[str]:
        with self.store.locked(examination.client, (item.name for item in examination.items)):
            current = self.store.reload(examination.client, examination.items)
            items, waiting = list(filter(examination.covers, current)), outcome.waiting(current)
            for item in items:
                item.evidence = evidence.NOT_YET if item.id in waiting else examination.weigh(item)
            unlisted = any(not (item.matched or item.purged or item.id in waiting) for item in items)
            if unlisted and not self.store.notes(examination.client).unpurged:
                self.store.change_notes(examination.client, lambda notes: replace(notes, unpurged=True))
            with self.store.port.locked(under_key_locks=True) as home:
                return outcome.record(home, examination, items, waiting)

    def _tell_owner(self, case: Case) -> None:
        if self._on_case:
            with suppress(Exception):
                self._on_case(case)
                return
            warnings.warn("The on_case callback raised an exception. The case is still listed.", stacklevel=1)


def step_of(item: Item, held: bool, store: str | None = None) -> Step:
    namespace, key = item.name
    printable = len(normalised((*namespace, key))) > len(namespace)  # A foreign name need not be Unicode.
    return Step(
        Ref(item.id, 0), "forget", None, held, key if printable else None, namespace if printable else None, store
    )


def _run_purge(store: CaseStore, client: BackendClient) -> str:
    """Purge once for every released item. Returns why that did not run, if it did not."""
    with store.locked(client, None):  # No guarded call touches the store while its files are rewritten.
        items = store.items(client)
        spared = holds.review(store, client, items, thorough=True) | outcome.waiting(items)
        ready = [item for item in items if not (item.quarantined or item.held or item.id in spared)]
        # A purge takes all that was deleted, so it cannot spare one record's remains.
        blocked = any(item.held and not (item.held.in_place or item.purged) for item in items)
        put_off = [item for item in items if item.held or item.id in spared or (blocked and item.matched)]
        for item in put_off:
            item.purge_owed = True
        store.save(client, put_off)
        if not ready and (blocked or not (client.has("purge") and store.notes(client).unpurged)):
            return ""
        if blocked:
            return "A legal hold keeps the remains of another record, which it would destroy."
        if not client.has("purge"):
            return f"{client.name} has no purge."
        if down := [client.label(replica) for replica in discover(store, client).replicas if replica.read is None]:
            return f"{down[0]} cannot be reached."
        return _purge(store, client, ready)


def _purge(store: CaseStore, client: BackendClient, ready: list[Item]) -> str:
    refusal, answer = "", None
    store.port.require_key_locks()
    try:
        answer = client.ask("purge")
    except BackendError as error:
        refusal = str(error)
    in_part = answer if isinstance(answer, PartialPurge) else None
    for item in ready:
        item.purge_owed = False  # It was asked for once, so a failure does not make every sweep lock the store again.
        if not refusal and (not item.purged or (item.partial_purge and not in_part)):
            item.purged, item.purged_at, item.name_gone = True, time.time(), False
            item.partial_purge, item.clean_since = in_part, None
    store.save(client, ready)
    if not refusal and store.notes(client).unpurged:
        store.change_notes(client, lambda notes: replace(notes, unpurged=False))
    return refusal
