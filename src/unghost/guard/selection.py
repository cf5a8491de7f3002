"""What a request covers on each back end, and the opening of its case.

The case is on disk, with its keys quarantined, before any back end is told to forget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import msgspec

from unghost.guard import case_store, holds
from unghost.guard.case_store import CaseFile, CaseStore, Item, Member, Phase, Witness
from unghost.guard.client import NOTHING, BackendClient, Nodes
from unghost.guard.holds import normalised
from unghost.guard.protocol import Name, Namespace
from unghost.guard.requests import Request
from unghost.guard.witness import capture, fingerprint, mentions
from unghost.ledger.chain import Entry
from unghost.rules.vocabulary import Scope
from unghost.store.guard_port import HomeState, Token


@dataclass
class Selection:
    """What one request covers on one back end."""

    client: BackendClient
    items: list[Item] = field(default_factory=list)
    witnesses: dict[str, Witness] = field(default_factory=dict)


def names_for(store: CaseStore, client: BackendClient, request: Request) -> list[Name]:
    if request.keys:
        return _named(client, request)
    # Half-forgotten records are no longer listed, but the request is not complete without them.
    items, depth = store.items(client), len(request.namespace)
    witnesses = store.witnesses(client, items) if request.subject else {}
    earlier = [
        item.name
        for item in items
        if request.target in item.asked
        or (depth and item.name[0][:depth] == request.namespace)
        or mentions(witnesses.get(item.id), request.subject)
        or _will_mention(item, request.subject)
    ]
    return list(dict.fromkeys(_named(client, request) + earlier)) or [NOTHING]


def select(
    store: CaseStore, client: BackendClient, nodes: Nodes, names: list[Name], request: Request, now: float
) -> Selection:
    """Take the witnesses of a request's records, under the keys' locks. Open items on those keys join it."""
    selection = Selection(client, store.items(client, names))
    # Listed again, because a key may have been written for another subject since.
    listed = set() if request.keys else set(_named(client, request))
    current = listed if request.subject else set(names)
    had, known = {item.name for item in selection.items}, _quarantined_values(store, selection)
    _cancel_write_backs(store, selection, current, request.subject)
    held = [item for item in selection.items if item.held]
    waiting = {name: list(group) for name, group in groupby(held, lambda item: item.name)}
    opened = partial(Item, opened_at=now, restored_at=store.restored_at(), opener=client.opener)
    for name in (name for name in names if name in current or name == NOTHING):
        witness = capture(client, nodes, name)
        if witness and any(holds.is_kept(store, client, item, witness) for item in waiting.get(name, ())):
            continue
        if witness and (name not in known or not known[name].issuperset(witness.values + witness.texts)):
            selection.items.append(item := opened(name=name, matched=True))
            selection.witnesses[item.id] = witness
        elif name not in had:
            selection.items.append(opened(name=name, matched=name in listed))
    return selection


def _cancel_write_backs(store: CaseStore, selection: Selection, current: set[Name], subject: str) -> None:
    """Cancel the write-backs of reconciliations, unless only the old value was this subject's."""
    witnesses = store.witnesses(selection.client, [item for item in selection.items if item.keep]) if subject else {}
    for item in selection.items:
        covered = item.name in current or _will_mention(item, subject)
        if item.phase is Phase.WRITE_BACK:
            if covered:
                item.phase, item.clean = Phase.RELEASED, None
        elif covered or not mentions(witnesses.get(item.id), subject):
            item.keep = False


def _will_mention(item: Item, subject: str) -> bool:
    """Whether a clean value that waits to be written back names this subject. The store cannot list it yet."""
    if not (subject and item.keep and item.clean):
        return False
    return mentions(Witness((fingerprint(msgspec.msgpack.decode(item.clean)),)), subject)


def _named(client: BackendClient, request: Request) -> list[Name]:
    if request.keys:
        return list(dict.fromkeys(client.name_of(key, request.namespace) for key in request.keys))
    return client.names("keys_of", request.subject) if request.subject else client.names("keys", request.namespace)


def _quarantined_values(store: CaseStore, selection: Selection) -> dict[Name, set[str]]:
    """Return what is already being forgotten. Any other value on such a key was written around the guard."""
    busy = [item for item in selection.items if item.phase in (Phase.OVERWRITE, Phase.FORGET) and item.matched]
    witnesses = store.witnesses(selection.client, busy)
    known: dict[Name, set[str]] = {}
    for item in busy:
        witness = witnesses.get(item.id, Witness())
        known.setdefault(item.name, set()).update(witness.values, witness.texts)
    return known


def earlier_intent(home: HomeState, clients: Sequence[BackendClient], request: Request) -> Entry | None:
    """Find the forget that used this request's idempotency token."""
    return home.earlier_intent(_token(home, clients, request))


def open_case(home: HomeState, request: Request, selections: list[Selection]) -> Entry:
    """Store the case with its items and their witnesses. From here on their keys are quarantined."""
    token = _token(home, [selection.client for selection in selections], request)
    if earlier := home.earlier_intent(token):
        return earlier
    with home.transaction():
        intent = home.open_case(request.operation, request.reference, token, _namespaces(request, selections))
        case = CaseFile(transaction=intent.transaction, intent=intent.position, pending=[], matched=[])
        for selection in selections:
            identity = selection.client.identity
            for item in selection.items:
                _join(item, intent, request.target)
                case.pending.append(Member(identity, item.name, item.id))
            case_store.put_items(home, identity, selection.items)
            sealed = {
                (case_store.witness_area(identity, item.name), item.id): case_store.encode(witness)
                for item in selection.items
                if (witness := selection.witnesses.get(item.id))
            }
            home.put(sealed, ttl=home.policy.witness_limit)
        case_store.put_cases(home, [case])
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


def _token(home: HomeState, clients: Sequence[BackendClient], request: Request) -> Token:
    identities = sorted(client.identity for client in clients)
    return home.token(request.token, [identities, request.operation, request.namespace, request.keys, request.subject])
