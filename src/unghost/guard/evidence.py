"""Gathering the evidence on a back end's open items. The rules turn it into a status."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput
from unghost.guard.case_store import Casebook
from unghost.guard.client import NOTHING, Nodes, Site
from unghost.guard.inspection import Inspection, inspect
from unghost.guard.sights import Sight, discover, look
from unghost.guard.state import Item, Witness
from unghost.guard.witness import is_ghost_of, shares_text
from unghost.ledger.receipts import Check
from unghost.rules.claims import claimed_evidence
from unghost.rules.verdict import Attestation, Evidence, Places, combine
from unghost.rules.vocabulary import Scope

# Nothing was deleted, so there is nothing to attest yet.
_PARKED = Evidence(held=True, matched=False, converged=True, backups_declared=True)


class Examination:
    """One scan of one back end, and the evidence that it and a read of each key give."""

    def __init__(self, book: Casebook, site: Site, items: list[Item], sights: dict[str, Sight], refusal: str) -> None:
        self.site, self.items, self._sights, self._refusal = site, items, sights, refusal
        self._nodes = discover(book, site)
        self._witnesses = book.witnesses(site, (item for item in items if not item.parked))
        # A scan shows nothing about a purge that came after it, or about a witness that has since changed.
        self._basis = {item.id: (item.purged, item.token) for item in items}
        self._scan: Inspection = inspect(site, self._nodes, list(self._witnesses.values()))

    def covers(self, item: Item) -> bool:
        if item.parked:
            return True
        # A quarantined key that this run did not read keeps the evidence that it has.
        read = not item.quarantined or item.id in self._sights
        return read and self._basis.get(item.id) == (item.purged, item.token)

    def weigh(self, item: Item) -> Evidence:
        if item.parked:
            return _PARKED
        witness = self._witnesses.get(item.id)
        if witness and not item.purged:
            item.seen |= self._scan.sighted(witness)
        sight = self._sight(item, witness)
        claims, remains, unread = self._testimony(item, witness)
        item.matched |= bool(remains)
        return Evidence(
            matched=item.matched,
            held=item.held is not None,
            # Our attestation is the purge. The scan signals say whether it can be believed.
            attestation=Attestation.BOUND if item.purged else claims.attestation,
            backend_status="purged" if item.purged else claims.backend_status,
            converged=not item.quarantined and not sight.silent,
            backups_declared=self.site.backups is not None,
            # Where only visibility counts, what a query still finds is not hidden.
            readable=bool(sight.readable) or (bool(remains) and item.scope is Scope.VISIBILITY),
            within_lag=sight.within_lag,
            silent_nodes=sight.silent + (() if item.matched else unread),
            plaintext_replicas=tuple(node for node in sight.readable if node != self.site.label()),
            # Until the lag has passed, a replica's bytes are the forget still on its way.
            residue=() if item.quarantined else self._scan.places(witness, self._scan.residue) + remains,
            retained_backups=self._scan.places(witness, self._scan.in_backups) + claims.retained_backups,
            scan_gaps=self._doubts(item, witness, claims) + unread if item.matched else (),
            tombstone_payload=claims.tombstone_payload,
            retained_keys=claims.retained_keys,
            ttl_shadow=claims.ttl_shadow,
        )

    def checks(self, items: Sequence[Item]) -> list[Check]:
        label, count = self.site.label(), len(items)
        nodes = "through its load balancer" if self._nodes.balanced else "on every node"
        forms = f" of {', '.join(self.site.forms)}" if self.site.forms else ""
        held = [item.held for item in items if item.held]
        kept = f"{sum(each.in_place for each in held):,} of {len(held):,} held are stored as they were"
        stopped = f"expiry stopped for {sum(each.expiry_stopped for each in held):,}"
        return [
            *([Check(label, "legal hold", f"{kept}; {stopped}")] if held else []),
            Check(
                label, f"read after the lag, {nodes}", f"{sum(not i.quarantined for i in items):,} of {count:,} missed"
            ),
            Check(label, f"purge{forms}", f"ran for {sum(item.purged for item in items):,} of {count:,}"),
            *self._scan.checks,
        ]

    def _sight(self, item: Item, witness: Witness | None) -> Sight:
        known = self._sights.get(item.id)
        if item.quarantined:
            return known if known and not known.clear else Sight(within_lag=True)
        if known and known.clear and known.replicas >= self._nodes.names:
            return known
        # The key is free again, so another value there is a new record and no concern of this case.
        return look(self.site, self._nodes, item, partial(is_ghost_of, None if item.rewritten else witness))

    def _doubts(self, item: Item, witness: Witness | None, claims: Evidence) -> Places:
        doubts = self._scan.doubts(item, witness)
        if self._refusal and not item.purged:
            return (*doubts, f"the purge did not run ({self._refusal.rstrip('.')})")
        if claims.attestation is Attestation.BOUND and not item.purged:
            return (*doubts, "no purge has run, and the store's own word is not enough")
        return doubts

    def _testimony(self, item: Item, witness: Witness | None) -> tuple[Evidence, Places, Places]:
        """What the back end itself says: its claims, the forms it still has, and what it leaves in doubt."""
        stored = item.claims or Evidence()
        if item.name == NOTHING:
            return stored, (), ()
        try:
            return self._claims(item, stored), *self._remains(item, witness)
        except (BackendError, InvalidInput):
            return stored, (), (f"{self.site.label()} gave no readable account of the record",)

    def _claims(self, item: Item, stored: Evidence) -> Evidence:
        namespace, key = item.name
        trail = self.site.listed("audit_trail", key, namespace) if self.site.has("audit_trail") else []
        if self.site.has("forget_status"):
            return claimed_evidence(self.site.ask("forget_status", key, namespace), trail)
        # The answer to the forget cannot be had again, so what it admitted stands.
        admitted = claimed_evidence({"record_id": item.record_id}, trail)
        return replace(
            combine([stored, admitted]), attestation=stored.attestation, backend_status=stored.backend_status
        )

    def _remains(self, item: Item, witness: Witness | None) -> tuple[Places, Places]:
        just_missed = item.id in self._sights and self._sights[item.id].clear
        if item.rewritten or item.quarantined or (just_missed and not self.site.has("remains")):
            return (), ()
        if (value := self.site.read(item.name)) is None:
            return tuple(f"{form} in {self.site.label()}" for form in self.site.remains(item.name)), ()
        # As a live record it would excuse the very texts that came back.
        doubt = "the key has a record with some of the same text, which did not come through a guard"
        return (), (doubt,) if shares_text(witness, value) else ()


def sight_first(book: Casebook, site: Site, nodes: Nodes, items: list[Item]) -> None:
    """Scan before the forget. A scanner that never saw the value has shown only that it is blind."""
    witnesses = book.witnesses(site, (item for item in items if item.sent_at is None and not item.seen))
    scan = inspect(site, nodes, list(witnesses.values()), before=True)
    if scan.residue:
        with book.locked(site, (item.name for item in items)):
            unsent = [item for item in book.reload(site, items) if item.id in witnesses and not item.purged]
            for item in unsent:
                item.seen |= scan.sighted(witnesses[item.id])
            book.save(site, unsent)
