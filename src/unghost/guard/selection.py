"""Opening a case. It is on disk, with its keys quarantined, before any back end is told to forget."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import msgspec

from unghost.guard import case_store, holds
from unghost.guard.case_store import Casebook, CaseFile, Item, Member, Phase, Witness, random_id
from unghost.guard.client import NOTHING, Nodes, Site
from unghost.guard.holds import normalised
from unghost.guard.protocol import Name, Namespace
from unghost.guard.requests import Request
from unghost.guard.witness import capture, fingerprint, mentions
from unghost.ledger.chain import Entry, Event
from unghost.rules.vocabulary import Scope
from unghost.store import replay, reserved
from unghost.store.erasure import forget
from unghost.store.erasure.select import terms_of
from unghost.store.sql.journal import CaseRow
from unghost.store.storage import Sides


@dataclass
class Selection:
    """What one request covers on one back end."""

    site: Site
    items: list[Item] = field(default_factory=list)
    witnesses: dict[str, Witness] = field(default_factory=dict)


def names_for(book: Casebook, site: Site, request: Request) -> list[Name]:
    if request.keys:
        return _named(site, request)
    # Half-forgotten records are no longer listed, but the request is not complete without them.
    items, depth = book.items(site), len(request.namespace)
    witnesses = book.witnesses(site, items) if request.subject else {}
    earlier = [
        item.name
        for item in items
        if request.target in item.asked
        or (depth and item.name[0][:depth] == request.namespace)
        or mentions(witnesses.get(item.id), request.subject)
        or _will_mention(item, request.subject)
    ]
    return list(dict.fromkeys(_named(site, request) + earlier)) or [NOTHING]


def select(book: Casebook, site: Site, nodes: Nodes, names: list[Name], request: Request, now: float) -> Selection:
    """Under the keys' locks. Open items on these keys join the new case."""
    selection = Selection(site, book.items(site, names))
    # Listed again, because a key may have been written for another subject since.
    listed = set() if request.keys else set(_named(site, request))
    current = listed if request.subject else set(names)
    had, known = {item.name for item in selection.items}, _quarantined_values(book, selection)
    _cancel_write_backs(book, selection, current, request.subject)
    held = [item for item in selection.items if item.held]
    waiting = {name: list(group) for name, group in groupby(held, lambda item: item.name)}
    opened = partial(Item, opened_at=now, restored_at=book.restored_at(), opener=site.opener)
    for name in (name for name in names if name in current or name == NOTHING):
        witness = capture(site, nodes, name)
        if witness and any(holds.is_kept(book, site, item, witness) for item in waiting.get(name, ())):
            continue
        if witness and (name not in known or not known[name].issuperset(witness.values + witness.texts)):
            selection.items.append(item := opened(name=name, matched=True))
            selection.witnesses[item.id] = witness
        elif name not in had:
            selection.items.append(opened(name=name, matched=name in listed))
    return selection


def _cancel_write_backs(book: Casebook, selection: Selection, current: set[Name], subject: str) -> None:
    """A forget overrides a reconciliation's wish to write back, unless only the old value was this subject's."""
    witnesses = book.witnesses(selection.site, [item for item in selection.items if item.keep]) if subject else {}
    for item in selection.items:
        covered = item.name in current or _will_mention(item, subject)
        if item.phase is Phase.WRITE_BACK:
            if covered:
                item.phase, item.clean = Phase.RELEASED, None
        elif covered or not mentions(witnesses.get(item.id), subject):
            item.keep = False


def _will_mention(item: Item, subject: str) -> bool:
    """While a clean value waits to be written back, the store does not list it."""
    if not (subject and item.keep and item.clean):
        return False
    return mentions(Witness((fingerprint(msgspec.msgpack.decode(item.clean)),)), subject)


def _named(site: Site, request: Request) -> list[Name]:
    if request.keys:
        return list(dict.fromkeys(site.name_of(key, request.namespace) for key in request.keys))
    return site.names("keys_of", request.subject) if request.subject else site.names("keys", request.namespace)


def _quarantined_values(book: Casebook, selection: Selection) -> dict[Name, set[str]]:
    """What is already being forgotten. Any other value on such a key was written around the guard."""
    busy = [item for item in selection.items if item.phase in (Phase.OVERWRITE, Phase.FORGET) and item.matched]
    witnesses = book.witnesses(selection.site, busy)
    known: dict[Name, set[str]] = {}
    for item in busy:
        witness = witnesses.get(item.id, Witness())
        known.setdefault(item.name, set()).update(witness.values, witness.texts)
    return known


def earlier_intent(sides: Sides, sites: Sequence[Site], request: Request) -> Entry | None:
    return forget.earlier_intent(sides, _token(sides, sites, request))


def open_case(sides: Sides, request: Request, selections: list[Selection]) -> Entry:
    token = _token(sides, [selection.site for selection in selections], request)
    if earlier := forget.earlier_intent(sides, token):
        return earlier
    with sides.transaction() as claims:
        intent, _ = sides.journal.append(
            Event.GUARDED,
            token=token.tag,
            request=token.request,
            transaction=random_id(),
            operation=request.operation,
            reference=request.reference,
            **terms_of(sides, _namespaces(request, selections)),
        )
        case = CaseFile(transaction=intent.transaction, intent=intent.position, pending=[], matched=[])
        for selection in selections:
            for item in selection.items:
                _join(item, intent, request.target)
                case.pending.append(Member(selection.site.identity, item.name, item.id))
            case_store.put_items(sides, claims, selection.site.identity, selection.items)
            sealed = {
                (case_store.witness_area(selection.site.identity, item.name), item.id): case_store.encode(witness)
                for item in selection.items
                if (witness := selection.witnesses.get(item.id))
            }
            reserved.put(sides, claims, sealed, ttl=sides.policy.witness_limit)
        case_store.put_cases(sides, claims, [case])
        sides.journal.put_case(CaseRow(intent.position, open=True, retry=False, interrupted=False))
    replay.advance(sides)  # Moves the keyring's head, so that losing this case to a restore is noticed.
    return intent


def _namespaces(request: Request, selections: list[Selection]) -> set[Namespace]:
    found = {item.name[0] for selection in selections for item in selection.items if item.name != NOTHING}
    return set(map(normalised, found if request.keys or request.subject else {*found, request.namespace}))


def _join(item: Item, intent: Entry, target: str) -> None:
    if not item.cases or intent.scope is Scope.ERASURE:
        item.scope = intent.scope
    item.cases.append(intent.transaction)
    if target and target not in item.asked:
        item.asked.append(target)


def _token(sides: Sides, sites: Sequence[Site], request: Request) -> forget.Token:
    asked = [
        sorted(site.identity for site in sites),
        request.operation,
        request.namespace,
        request.keys,
        request.subject,
    ]
    return forget.tagged_token(sides, request.token, asked)
