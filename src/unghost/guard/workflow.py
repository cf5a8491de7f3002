"""The order of a guarded forget, over one back end or several.

open the case -> scan -> forget and verify -> purge, if asked -> scan -> destroy the witness -> sign

What a legal hold covers is set aside after the first step, and carries on from there at its release.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from unghost.errors import BackendError, ErasureRetentionViolation, InvalidInput
from unghost.guard import case_store, evidence, holds, outcome, webhook
from unghost.guard.case_store import Casebook, Item, Notes, discover
from unghost.guard.client import Site
from unghost.guard.evidence import Examination, Sight
from unghost.guard.holds import Coverage, normalised
from unghost.guard.protocol import Name
from unghost.guard.quarantine import Quarantine, Time, wait_out
from unghost.guard.reconciliation import plan_repair
from unghost.guard.requests import Request
from unghost.guard.selection import Selection, earlier_intent, names_for, open_case, select
from unghost.ledger.chain import Entry
from unghost.ledger.receipts import Case, Receipt, Ref
from unghost.store.home import Home
from unghost.store.records import Plan, Step

_Work = dict[Site, list[Item]]


class Casework:
    def __init__(
        self, home: Home, sites: Sequence[Site], time: Time, on_case: Callable[[Case], object] | None = None
    ) -> None:
        if len({site.identity for site in sites}) < len(sites):
            raise InvalidInput("The same back end is named twice.")
        self.book, self._sites, self._time, self._on_case = Casebook(home), sites, time, on_case
        for site in sites:
            discover(self.book, site)

    def plan(self, request: Request) -> Plan:
        steps: list[Step] = []
        for selection in self._select(request):
            items = [item for item in selection.items if item.matched]
            held = holds.would_keep(self.book, selection.site, items)
            steps += [_step(item, item.id in held) for item in items]
        return Plan(len(steps), (), tuple(steps))

    def forget(self, request: Request, max_wait: float, *, purge: bool) -> Receipt:
        intent = self.book.home.read(lambda sides: earlier_intent(sides, self._sites, request))
        if intent is None:
            names = {site: names_for(self.book, site, request) for site in self._sites}
            with self._locked(names):
                intent = self._open(request, self._select(request, names))
        return self._see_through(intent, max_wait, purge)

    def reconcile(self, request: Request, max_wait: float, *, keep: bool, purge: bool) -> Receipt:
        [site] = self._sites
        [name] = names_for(self.book, site, request)
        with self.book.locked(site, [name]):
            repair = plan_repair(self.book, site, discover(self.book, site), name, keep, self._time.now())
            intent = self._open(request, [repair]) if repair else None
        if intent:
            return self._see_through(intent, max_wait, purge)
        items = self.book.items(site, [name])
        if not items:
            raise InvalidInput("This key has no open case, and the back end knows of no merge. Nothing was changed.")
        case = self.book.home.read(lambda sides: case_store.case_file(sides, items[-1].cases[-1]))
        self._judge({site: items}, {}, {}, ())
        return self.book.home.read(lambda sides: sides.journal.receipt_for(case.intent if case else 0))

    def sweep(self, max_wait: float, *, purge: bool) -> list[Receipt]:
        """Take every open case as far as it can go. Raises if a purge that was asked for did not run."""
        with self.book.home.exclusive() as sides:
            outcome.close_finished(sides)
        work = {site: self.book.items(site) for site in self._sites}
        # A case without items is waiting only for its receipt, or for a restore to be accepted.
        idle = [case.transaction for case in self.book.home.read(case_store.case_files) if not case.pending]
        issued, failures = self._run(work, max_wait, purge, idle)
        webhook.deliver(self.book.home, self._time.sleep, insist=True)
        for site, reason in failures.items() if purge else ():
            raise BackendError(f"{site.name} was not purged, and its cases stay open: {reason}")
        return issued

    def hold(self, place: Callable[[], str]) -> str:
        """Under every key's lock, so that no delete or purge is under way. Open cases that it covers become held."""
        with self._locked(None):
            hold_id, work = place(), {site: self.book.items(site) for site in self._sites}
            for site, items in work.items():
                covered = holds.review(self.book, site, items)
                work[site] = [item for item in items if item.id in covered]
        self._judge(work, {}, {}, ())
        return hold_id

    def retire(self, copy: str) -> bool:
        """A replica by its name, or a backup by its folder."""
        folder = str(Path(copy).expanduser().absolute())

        def without(notes: Notes) -> Notes:
            replicas, backups = [n for n in notes.replicas if n != copy], [f for f in notes.backups if f != folder]
            return replace(notes, replicas=replicas, backups=backups)

        knowing = [site for site in self._sites if without(notes := self.book.notes(site)) != notes]
        for site in knowing:
            self.book.change_notes(site, without)
        return bool(knowing)

    @contextmanager
    def _locked(self, names: dict[Site, list[Name]] | None) -> Iterator[None]:
        with ExitStack() as locks:
            for site in sorted(self._sites, key=lambda site: site.identity):
                locks.enter_context(self.book.locked(site, None if names is None else names[site]))
            yield

    def _select(self, request: Request, names: dict[Site, list[Name]] | None = None) -> list[Selection]:
        names = names or {site: names_for(self.book, site, request) for site in self._sites}
        now = self._time.now()
        return [select(self.book, site, discover(self.book, site), names[site], request, now) for site in names]

    def _open(self, request: Request, selections: list[Selection]) -> Entry:
        with self.book.changing() as sides:
            return open_case(sides, request, selections)

    def _see_through(self, intent: Entry, max_wait: float, purge: bool) -> Receipt:
        self._run(self._pending(intent), max_wait, purge, [intent.transaction])
        webhook.deliver(self.book.home, self._time.sleep, insist=False)
        receipt = self.book.home.read(lambda sides: sides.journal.receipt_for(intent.position))
        if any(item.in_progress for items in self._pending(intent).values() for item in items):
            raise ErasureRetentionViolation(receipt.verdict, receipt)
        return receipt

    def _pending(self, intent: Entry) -> _Work:
        case = self.book.home.read(lambda sides: case_store.case_file(sides, intent.transaction))
        members = case.pending if case else []
        found = {
            site: self.book.items(site, [m.name for m in members if m.site == site.identity]) for site in self._sites
        }
        return {site: [item for item in items if intent.transaction in item.cases] for site, items in found.items()}

    def _run(
        self, work: _Work, max_wait: float, purge: bool, cases: Iterable[str]
    ) -> tuple[list[Receipt], dict[Site, str]]:
        work = {site: self._reviewed(site, items) for site, items in work.items()}
        sights = self._verify({site: [i for i in items if i.in_progress] for site, items in work.items()}, max_wait)
        failures = {}
        if due := [site for site, items in work.items() if purge or self._owes_purge(site, items)]:
            failures = {site: reason for site in due if (reason := _run_purge(self.book, site))}
            # The purge served every open case. It took time, so each released key is read again.
            work |= {site: self.book.items(site) for site in due}
            sights = {item: sight for item, sight in sights.items() if not sight.clear}
        return self._judge(work, sights, failures, cases), failures

    def _reviewed(self, site: Site, items: list[Item]) -> list[Item]:
        if any(item.held for item in items) or (items and Coverage(self.book, site)):
            with self.book.locked(site, (item.name for item in items)):
                items = self.book.reload(site, items)
                holds.review(self.book, site, items, thorough=True)
        return items

    def _owes_purge(self, site: Site, items: list[Item]) -> bool:
        owed = self.book.reload(site, (item for item in items if item.purge_owed))
        return any(item.purge_owed and not (item.held or item.quarantined) for item in owed)

    def _verify(self, work: _Work, max_wait: float) -> dict[str, Sight]:
        quarantines = {site: Quarantine(self.book, site, self._time) for site, items in work.items() if items}
        for site in quarantines:
            evidence.sight_first(self.book, site, discover(self.book, site), work[site])
        for site, quarantine in quarantines.items():
            quarantine.begin(work[site], max_wait)
        wait_out(list(quarantines.values()), self._time, max_wait)
        return {item: sight for each in quarantines.values() for item, sight in each.sights.items()}

    def _judge(
        self, work: _Work, sights: dict[str, Sight], failures: dict[Site, str], cases: Iterable[str]
    ) -> list[Receipt]:
        touched = set(cases)
        for site, known in work.items():
            if items := self.book.reload(site, known):
                examination = Examination(self.book, site, items, sights, failures.get(site, ""))
                touched |= self._record(examination)
        with self.book.home.exclusive() as sides:
            issued = outcome.sign(sides, touched)
        for case, receipt in issued:
            if not receipt.complete:
                self._tell_owner(case)
        return [receipt for _, receipt in issued]

    def _record(self, examination: Examination) -> set[str]:
        with self.book.locked(examination.site, (item.name for item in examination.items)):
            items = list(filter(examination.covers, self.book.reload(examination.site, examination.items)))
            for item in items:
                item.evidence = examination.weigh(item)
            with self.book.changing() as sides:
                return outcome.record(sides, examination, items)

    def _tell_owner(self, case: Case) -> None:
        if self._on_case:
            with suppress(Exception):
                self._on_case(case)
                return
            warnings.warn("The on_case callback raised an exception. The case is still listed.", stacklevel=1)


def receipt_of(forget: Callable[[], Receipt]) -> Receipt:
    """Also of a forget that reached its deadline, for a caller who reports an open case rather than failing."""
    try:
        return forget()
    except ErasureRetentionViolation as violation:
        if violation.receipt is None:
            raise
        return violation.receipt


def _step(item: Item, held: bool) -> Step:
    namespace, key = item.name
    printable = len(normalised((*namespace, key))) > len(namespace)  # A foreign name need not be Unicode.
    return Step(Ref(item.id, 0), "forget", None, held, key if printable else None, namespace if printable else None)


def _run_purge(book: Casebook, site: Site) -> str:
    """One purge for every released item. Returns why it did not run, if it did not."""
    with book.locked(site, None):  # No guarded call touches the store while its files are rewritten.
        items = book.items(site)
        holds.review(book, site, items, thorough=True)
        ready = [item for item in items if item.matched and not (item.quarantined or item.held)]
        # A purge takes all that was deleted, so it cannot spare one record's remains.
        blocked = any(item.held and not (item.held.in_place or item.purged) for item in items)
        put_off = [item for item in items if item.held or (blocked and item.matched)]
        for item in put_off:
            item.purge_owed = True
        book.save(site, put_off)
        if not ready:
            return ""
        if blocked:
            return "A legal hold keeps the remains of another record, which it would destroy."
        if not site.has("purge"):
            return f"{site.name} has no purge."
        if down := [site.label(replica) for replica in discover(book, site).replicas if replica.read is None]:
            return f"{down[0]} cannot be reached."
        return _purge(book, site, ready)


def _purge(book: Casebook, site: Site, ready: list[Item]) -> str:
    refusal = ""
    book.require_locks()
    try:
        site.ask("purge")
    except BackendError as error:
        refusal = str(error)
    for item in ready:  # It was asked for once, so a failure does not make every sweep lock the store again.
        item.purged, item.purge_owed = item.purged or not refusal, False
    book.save(site, ready)
    return refusal
