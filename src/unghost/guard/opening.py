"""Opening a case. It is on disk, with its keys quarantined, before any back end is told to forget."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from unghost.guard import casebook
from unghost.guard.casebook import Casebook
from unghost.guard.protocol import Name
from unghost.guard.requests import Request
from unghost.guard.site import NOTHING, Nodes, Site
from unghost.guard.state import CaseFile, Item, Member, Phase, Witness, random_id
from unghost.guard.witness import capture
from unghost.ledger.chain import Entry, Event
from unghost.rules.vocabulary import Scope
from unghost.store import recovery, reserved, tokens
from unghost.store.journal import CaseRow
from unghost.store.sides import Sides


@dataclass
class Selection:
    """What one request covers on one back end."""

    site: Site
    items: list[Item] = field(default_factory=list)
    witnesses: dict[str, Witness] = field(default_factory=dict)


def names_for(book: Casebook, site: Site, request: Request) -> list[Name]:
    if request.keys:
        return list(dict.fromkeys(site.name_of(key, request.namespace) for key in request.keys))
    listed = site.names("keys_of", request.subject) if request.subject else site.names("keys", request.namespace)
    depth = len(request.namespace)
    # Half-forgotten records are no longer listed, but the request is not complete without them.
    earlier = [
        item.name
        for item in book.items(site)
        if request.target in item.asked or (depth and item.name[0][:depth] == request.namespace)
    ]
    return list(dict.fromkeys(listed + earlier)) or [NOTHING]


def select(book: Casebook, site: Site, nodes: Nodes, names: list[Name], request: Request, now: float) -> Selection:
    """Under the keys' locks. Open items on these keys join the new case."""
    selection, open_items = Selection(site), book.items(site, names)
    quarantined = {item.name for item in open_items if item.quarantined and item.phase is not Phase.WRITE_BACK}
    known = {item.name for item in open_items}
    # A key that is only here for an earlier case may since have been written for another subject.
    current = set(site.names("keys_of", request.subject) if request.subject and known else names)
    for item in open_items:
        if item.name in current or item.quarantined:
            item.keep = False  # A forget overrides a reconciliation's wish to write back.
            if item.phase is Phase.WRITE_BACK:
                item.phase, item.clean = Phase.RELEASED, None
        selection.items.append(item)
    for name in names:
        if name in quarantined or (name in known and name not in current):
            continue
        witness = capture(site, nodes, name)
        if witness or name not in known:
            selection.items.append(item := Item(name=name, opened_at=now, matched=witness is not None))
            selection.witnesses |= {item.id: witness} if witness else {}
    return selection


def earlier_intent(sides: Sides, sites: Sequence[Site], request: Request) -> Entry | None:
    return tokens.earlier(sides, _token(sides, sites, request))


def open_case(sides: Sides, request: Request, selections: list[Selection]) -> Entry:
    token = _token(sides, [selection.site for selection in selections], request)
    if earlier := tokens.earlier(sides, token):
        return earlier
    with sides.transaction() as claims:
        intent, _ = sides.journal.append(
            Event.GUARDED,
            token=token.tag,
            request=token.request,
            transaction=random_id(),
            operation=request.operation,
            scope=sides.policy.scope,
            reference=request.reference,
        )
        case = CaseFile(transaction=intent.transaction, intent=intent.position, pending=[], matched=[])
        for selection in selections:
            for item in selection.items:
                _join(item, intent, request.target)
                case.pending.append(Member(selection.site.identity, item.name, item.id))
            casebook.put_items(sides, claims, selection.site.identity, selection.items)
            sealed = {item: casebook.encode(witness) for item, witness in selection.witnesses.items()}
            reserved.put(sides, claims, casebook.WITNESSES, sealed, ttl=sides.policy.witness_limit)
        reserved.put(sides, claims, casebook.CASES, {case.transaction: casebook.encode(case)})
        sides.journal.put_case(CaseRow(intent.position, open=True, retry=False, interrupted=False))
    recovery.advance(sides)  # Moves the keyring's head, so that losing this case to a restore is noticed.
    return intent


def _join(item: Item, intent: Entry, target: str) -> None:
    if not item.cases or intent.scope is Scope.ERASURE:
        item.scope = intent.scope
    item.cases.append(intent.transaction)
    if target and target not in item.asked:
        item.asked.append(target)


def _token(sides: Sides, sites: Sequence[Site], request: Request) -> tokens.Token:
    asked = [
        sorted(site.identity for site in sites),
        request.operation,
        request.namespace,
        request.keys,
        request.subject,
    ]
    return tokens.tagged(sides, request.token, asked)
