"""The evidence on a back end's open items: reads of every node, scans of its files, and its own account."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput, translated
from unghost.guard import mentions, names
from unghost.guard.case_store import CaseStore, Item, Witness, discover
from unghost.guard.client import NOTHING, BackendClient, Nodes
from unghost.guard.inspection import Inquiry, Inspection, inspect, uncovered
from unghost.guard.names import NameCheck, Sought
from unghost.guard.protocol import Replica
from unghost.guard.witness import is_ghost_of, needles, shares_text
from unghost.ledger.receipts import Check
from unghost.rules.claims import claimed_evidence
from unghost.rules.verdict import Attestation, Evidence, Places, combine
from unghost.rules.vocabulary import Scope
from unghost.scan.model import Needle
from unghost.wording import span

# Of an item that has nothing to show yet, and leaves its case's status to the others.
NOT_YET = Evidence(matched=False, converged=True, backups_declared=True)
# Nothing was deleted, so there is nothing to attest yet.
_PARKED = replace(NOT_YET, held=True)
_MOST_PLACES = 20  # A folder of backups can have thousands of files.


@dataclass(frozen=True)
class ReadCheck:
    """What reading one key on every node showed."""

    readable: Places = ()
    silent: Places = ()
    within_lag: bool = False
    replicas: frozenset[str] = frozenset()  # Those that were asked.

    @property
    def clear(self) -> bool:
        return not (self.readable or self.silent or self.within_lag)


def look(client: BackendClient, nodes: Nodes, item: Item, wrong: Callable[[Any], bool]) -> ReadCheck:
    """Read the key on every node. `wrong` says which answers count against the forget."""
    readable, silent = [], []
    for replica in (None, *nodes.replicas):
        try:
            if any(wrong(client.read(item.name, replica)) for _ in range(nodes.reads)):
                readable.append(client.label(replica))
        except BackendError:
            silent.append(f"{client.label(replica)} did not answer")
    return ReadCheck(tuple(readable), tuple(silent))


def is_behind(replica: Replica) -> bool:
    if replica.applied is None or replica.read is None:
        return False
    try:
        return not translated("ask a replica", replica.applied)
    except BackendError:
        return True


class _Question(NamedTuple):
    """Some items of one back end, with all that a scan is to look for on their behalf."""

    items: list[Item]
    witnesses: dict[str, Witness]
    sought: dict[str, list[Sought]]
    inquiry: Inquiry


def _question(store: CaseStore, client: BackendClient, items: list[Item], *, again: bool) -> _Question:
    nodes, free = discover(store, client), [item for item in items if not item.parked]
    witnesses, sought = store.witnesses(client, free), {item.id: names.sought_for(client, item) for item in free}
    # Where the first scan found no name, the nodes' files can only have gained the guard's own tombstone.
    clean = {item.id for item in items if again and item.searched and not (item.matched or item.names_seen)}
    wanted = [needle for witness in witnesses.values() for needle in needles(witness)]
    wanted += _spellings({item: spelled for item, spelled in sought.items() if item not in clean})
    return _Question(items, witnesses, sought, Inquiry(client, nodes, wanted, _spellings(sought), _names_of(items)))


def examine(
    store: CaseStore,
    work: Mapping[BackendClient, list[Item]],
    read_checks: dict[str, ReadCheck],
    refusals: Mapping[BackendClient, str],
) -> list["Examination"]:
    """Scan every back end for its items. `refusals` says why a purge did not run."""
    questions = [_question(store, client, items, again=True) for client, items in work.items() if items]
    scans, now = inspect([each.inquiry for each in questions]), store.port.clock()
    return [
        Examination(question, scan, now, read_checks, refusals.get(question.inquiry.client, ""))
        for question, scan in zip(questions, scans, strict=True)
    ]


class Examination:
    """One scan of one back end, and the evidence that it and a read of each key give."""

    def __init__(
        self, question: _Question, scan: Inspection, now: float, read_checks: dict[str, ReadCheck], refusal: str
    ) -> None:
        self.items, self._witnesses, self._sought, (self.client, self._nodes, *_) = question
        self._scan, self._now, self._read_checks, self._refusal = scan, now, read_checks, refusal
        # A scan shows nothing about a purge that came after it, or about a witness that has since changed.
        self._basis = {item.id: (item.purged, item.token) for item in self.items}

    def covers(self, item: Item) -> bool:
        if item.parked:
            return True
        # A quarantined key that this run did not read keeps the evidence that it has.
        read = not item.quarantined or item.id in self._read_checks
        return read and self._basis.get(item.id) == (item.purged, item.token)

    def weigh(self, item: Item) -> Evidence:
        if item.parked:
            return _PARKED
        witness = self._witnesses.get(item.id)
        if witness and not item.purged:
            item.seen |= self._scan.needles_seen(witness)
        read_check = self._read_check(item, witness)
        claims, remains, unread = self._testimony(item, witness)
        remains += self._in_other_tables(item)
        item.by_name |= item.places is not None and bool(remains)
        item.matched |= bool(remains)
        named = self._name_check(item, witness)
        doubts = self._doubts(item, witness, claims, named) + unread if item.matched else self._skipped(item)
        item.purged &= not (item.returned and read_check.readable)  # No purge takes a record that is live.
        mentioned = self._mentioned(item)
        evidence = Evidence(
            matched=item.matched,
            held=item.held is not None,
            # Our attestation is the purge. The scan signals say whether it can be believed.
            attestation=Attestation.BOUND if item.purged else claims.attestation,
            backend_status="purged" if item.purged else claims.backend_status,
            converged=not item.quarantined and not read_check.silent,
            backups_declared=self.client.backups is not None,
            # Where only visibility counts, what a query still finds is not hidden.
            readable=bool(read_check.readable) or (bool(remains) and item.scope is Scope.VISIBILITY),
            within_lag=read_check.within_lag,
            silent_nodes=read_check.silent + (() if item.matched else unread),
            plaintext_replicas=tuple(node for node in read_check.readable if node != self.client.label()),
            # Until the lag has passed, a replica's bytes are the forget still on its way.
            residue=()
            if item.quarantined
            else self._scan.places(witness, self._scan.residue) + named.residue + remains,
            retained_backups=self._scan.places(witness, self._scan.in_backups)
            + named.in_backups
            + claims.retained_backups,
            scan_gaps=doubts + mentioned + self._unlisted(item, read_check) + names.doubts(self.client, item),
            tombstone_payload=claims.tombstone_payload,
            retained_keys=claims.retained_keys,
            ttl_shadow=claims.ttl_shadow,
            # A standing reason is for what the store cannot show, once all that can be done has been.
            waived=bool(self.client.entry and self.client.entry.waiver)
            and (item.purged or not self.client.has("purge"))
            and not mentioned,
        )
        is_there = item.quarantined or item.held or evidence.readable or evidence.residue
        item.clean_since = None if is_there else item.clean_since or self._now
        return replace(evidence, residue=_few(evidence.residue), retained_backups=_few(evidence.retained_backups))

    def _in_other_tables(self, item: Item) -> Places:
        client, subjects = self.client, [place.subject for place in item.places or () if place.subject]
        if item.quarantined or not (client.entry and subjects and client.has("tables_naming", "subject")):
            return ()
        with suppress(BackendError):  # The reads and the scan report a store that does not answer.
            if not any(map(partial(names.is_in_use, client), item.places or ())):  # Or the person has returned.
                tables = {table for each in subjects for table in client.listed("tables_naming", each)}
                return tuple(uncovered(client, table) for table in sorted(tables - set(client.entry.ordinary_tables)))
        return ()

    def _mentioned(self, item: Item) -> Places:
        if item.places is not None and item.mentioned is None:
            return (f"the records of other people in {self.client.label()} could not be searched",)
        return (mentions.describe(self.client.label(), len(item.mentioned)),) if item.mentioned else ()

    def checks(self, items: Sequence[Item]) -> list[Check]:
        items = [item for item in items if item.name != NOTHING] or items
        label, count = self.client.label(), len(items)
        nodes = "through its load balancer" if self._nodes.balanced else "on every node"
        forms = f" of {', '.join(self.client.forms)}" if self.client.forms else ""
        held = [item.held for item in items if item.held]
        kept = f"{sum(each.in_place for each in held):,} of {len(held):,} held are stored as they were"
        stopped = f"expiry stopped for {sum(each.expiry_stopped for each in held):,}"
        return [
            *([Check(label, "legal hold", f"{kept}; {stopped}")] if held else []),
            Check(
                label, f"read after the lag, {nodes}", f"{sum(not i.quarantined for i in items):,} of {count:,} missed"
            ),
            Check(label, f"purge{forms}", f"ran for {sum(item.purged for item in items):,} of {count:,}"),
            *{Check(label, "purge, in part", item.partial_purge.done) for item in items if item.partial_purge},
            *self._scan.checks,
            *self._declarations(),
        ]

    def _declarations(self) -> list[Check]:
        """List what the receipt takes on its caller's word."""
        label, scanned, retired = self.client.label(), len(self._nodes.backups), self._nodes.retired
        backups = f"there are no backups but the {scanned:,} named" if scanned else "there are no backups"
        if self.client.entry and self.client.entry.kept_for:
            backups = f"those that were not scanned are kept for {span(self.client.entry.kept_for)}"
        claims = {f"backups of {label}": backups} if self.client.backups is not None else {}
        claims |= {f"retired nodes and backups of {label}": f"{retired:,} gone for good"} if retired else {}
        return [Check(copy, "declared, not observed", claim) for copy, claim in claims.items()]

    def _name_check(self, item: Item, witness: Witness | None) -> NameCheck:
        """Weigh the finds of an item's names, and note on it what they show."""
        sought = self._sought[item.id]
        if not item.purged and (witness or not item.searched):
            names.note_sightings(item, sought, self._scan)
        rewritten = item.purged and (item.is_beside_records or self._scan.shows_rewrite(item, witness))
        found = names.check(self.client, item, sought, self._scan, rewritten=rewritten)
        if not item.matched and (found.seen or found.in_backups or (found.residue and not item.searched)):
            item.matched = item.by_name = True
        item.name_gone |= item.purged and found.seen and not found.residue
        undeclared = sought and not item.matched and self.client.backups is None
        item.unsearched = found.unsearched or ("nobody declared whether it has backups" if undeclared else "")
        return found if item.matched else NameCheck()

    def _unlisted(self, item: Item, read_check: ReadCheck) -> Places:
        """Doubt the records of a namespace or subject that may be older than the request, as after a failback."""
        if item.listed_in_part and not (item.quarantined or read_check.silent) and (named := names.named_by(item)):
            if names.is_in_use(self.client, named):
                return ("it has records that may have come from a node that was down, so forget it again",)
            item.listed_in_part = False
        return ()

    def _skipped(self, item: Item) -> Places:
        """List the files that may have what did not match. A node whose files cannot be read at all is a caution."""
        return tuple(self._scan.skipped) if self._sought[item.id] else ()

    def _read_check(self, item: Item, witness: Witness | None) -> ReadCheck:
        known = self._read_checks.get(item.id)
        if item.quarantined:
            return known if known and not known.clear else ReadCheck(within_lag=True)
        if known and known.clear and known.replicas >= self._nodes.names:
            return known
        # The key is free again, so another value there is a new record and no concern of this case.
        return look(self.client, self._nodes, item, partial(is_ghost_of, None if item.rewritten else witness))

    def _doubts(self, item: Item, witness: Witness | None, claims: Evidence, named: NameCheck) -> Places:
        vouched = any(sought.exact for sought in self._sought[item.id])
        doubts = self._scan.doubts(item, witness, name_stands_in=vouched)
        if named.taken and item.by_name and item.names_seen and not (item.name_gone or item.is_beside_records):
            doubts += ("its name is in use again, and it has no other trace to look for",)
        if item.purged and item.partial_purge:
            doubts += (f"in {self.client.label()}, {item.partial_purge.left}",)
        if self._refusal and not item.purged:
            return (*doubts, f"the purge did not run ({self._refusal.rstrip('.')})")
        if claims.attestation is Attestation.BOUND and not item.purged:
            return (*doubts, "no purge has run, and the store's own word is not enough")
        return doubts

    def _testimony(self, item: Item, witness: Witness | None) -> tuple[Evidence, Places, Places]:
        """Ask the back end for its claims, the forms that it still has, and what it leaves in doubt."""
        stored = item.claims or Evidence()
        if item.name == NOTHING:
            return stored, (), ()
        try:
            return self._claims(item, stored), *self._remains(item, witness)
        except (BackendError, InvalidInput):
            return stored, (), (f"{self.client.label()} gave no readable account of the record",)

    def _claims(self, item: Item, stored: Evidence) -> Evidence:
        namespace, key = item.name
        trail = self.client.listed("audit_trail", key, namespace) if self.client.has("audit_trail") else []
        if self.client.has("forget_status"):
            return claimed_evidence(self.client.ask("forget_status", key, namespace), trail, time.time())
        # The answer to the forget cannot be had again, so what it admitted stands.
        admitted = claimed_evidence({"record_id": item.record_id}, trail, time.time())
        return replace(
            combine([stored, admitted]), attestation=stored.attestation, backend_status=stored.backend_status
        )

    def _remains(self, item: Item, witness: Witness | None) -> tuple[Places, Places]:
        just_missed = item.id in self._read_checks and self._read_checks[item.id].clear
        if item.rewritten or item.quarantined or (just_missed and not self.client.has("remains")):
            return (), ()
        if (value := self.client.read(item.name)) is None:
            return tuple(f"{form} in {self.client.label()}" for form in self.client.remains(item.name)), ()
        # As a live record it would excuse the very texts that came back.
        doubt = "the key has a record with some of the same text, which did not come through a guard"
        return (), (doubt,) if shares_text(witness, value) else ()


def scan_before_forget(store: CaseStore, work: Mapping[BackendClient, list[Item]]) -> None:
    """Scan before the forget. A scanner that never saw the value has shown only that it is blind."""
    _look_first(
        store,
        {
            client: [item for item in items if item.sent_at is None and not (item.parked or item.seen or item.searched)]
            for client, items in work.items()
        },
    )


def scan_before_purge(store: CaseStore, clients: Iterable[BackendClient]) -> None:
    """Look for the names that no scan has yet looked for, as in a case that an earlier release opened."""

    def is_due(item: Item) -> bool:
        return item.matched and not (item.quarantined or item.purged or item.searched or item.names_seen)

    _look_first(store, {client: items for client in clients if (items := list(filter(is_due, store.items(client))))})


def _look_first(store: CaseStore, work: Mapping[BackendClient, list[Item]]) -> None:
    questions = [_question(store, client, items, again=False) for client, items in work.items()]
    for question, scan in zip(questions, inspect([each.inquiry for each in questions], before=True), strict=True):
        if scan.ran:
            _note_first_look(store, question, scan)


def _note_first_look(store: CaseStore, question: _Question, scan: Inspection) -> None:
    items, witnesses, sought, (client, *_) = question
    # These must be known to have matched before they are sent, since a legal hold keeps a record's remains too.
    unlisted = [item for item in items if item.in_progress and not item.matched]
    scan.compare_with_live_records(client, _spellings({item.id: sought[item.id] for item in unlisted}))
    remains = {item.id for item in unlisted if names.check(client, item, sought[item.id], scan).certain}
    with store.locked(client, (item.name for item in items)):
        unsent = [item for item in store.reload(client, items) if not item.purged]
        for item in unsent:
            item.seen |= scan.needles_seen(witnesses.get(item.id, Witness()))
            names.note_sightings(item, sought.get(item.id, []), scan)
            item.searched = not (scan.gaps or scan.opaque)
            if item.id in remains and not item.matched:
                item.matched = item.by_name = True
        store.save(client, unsent)


def _few(places: Places) -> Places:
    more = len(places) - _MOST_PLACES
    return (*places[:_MOST_PLACES], f"{more:,} more places") if more > 0 else places


def _names_of(items: list[Item]) -> set[str]:
    """Collect what no receipt may say, not even in the name of a file."""
    named = [each for item in items for each in (names.named_by(item), *(item.places or ())) if each]
    found = {text for each in named for text in (each.key, each.subject, *each.namespace[-1:])}
    return {*found, *(text for item in items for text in item.identifiers)} - {""}


def _spellings(sought: dict[str, list[Sought]]) -> list[Needle]:
    return [spelling for names_of_item in sought.values() for each in names_of_item for spelling in each.spellings]
