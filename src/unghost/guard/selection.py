"""What a request covers on each back end, and the opening of its case.

The case is on disk, with its keys quarantined, before any back end is told to forget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import msgspec

from unghost.guard import case_store, circumstances, holds
from unghost.guard.case_store import CaseFile, CaseStore, Item, Member, Phase, Witness
from unghost.guard.client import NOTHING, BackendClient, Nodes
from unghost.guard.holds import normalised
from unghost.guard.protocol import Name, Namespace
from unghost.guard.requests import Request
from unghost.guard.witness import capture, fingerprint, mentions
from unghost.ledger.chain import Entry
from unghost.rules.verdict import Circumstances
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
    return list(dict.fromkeys([*_named(client, request), *earlier, NOTHING]))


def select(
    store: CaseStore,
    client: BackendClient,
    nodes: Nodes,
    names: list[Name],
    request: Request,
    now: float,
    listed: set[Name] | None = None,
) -> Selection:
    """Take the witnesses of a request's records, under the keys' locks. Open items on those keys join it.

    A caller that listed the records under those locks gives them as `listed`.
    """
    own = (item for item in store.items(client, names) if item.name != NOTHING or _stands_for(item, request))
    selection = Selection(client, list(own))
    if listed is None:  # Listed again, because a key may have been written for another subject since.
        listed = set() if request.keys else set(_named(client, request))
    current = listed if request.subject else set(names)
    had, known = {item.name for item in selection.items}, _known_values(store, selection)
    # A released item says nothing of a later record, which a node that is down may have although no read finds it.
    reachable = all(replica.read for replica in nodes.replicas)
    awaited = {item.name for item in selection.items if item.quarantined or (reachable and not item.rewritten)}
    _cancel_write_backs(store, selection, current, request.subject)
    for item in selection.items:
        item.searched &= item.matched  # The files may have gained its name since it was asked for.
    held = [item for item in selection.items if item.held]
    waiting = {name: list(group) for name, group in groupby(held, lambda item: item.name)}
    opened = partial(Item, opened_at=now, restored_at=store.restored_at(), opener=client.opener)
    for name in (name for name in names if name in current and name != NOTHING):
        witness = capture(client, nodes, name)
        if witness and any(holds.is_kept(store, client, item, witness) for item in waiting.get(name, ())):
            continue
        if witness and not _is_known(client, name, witness, known.get(name, ())):
            selection.items.append(item := opened(name=name, matched=True))
            selection.witnesses[item.id] = witness
        elif name not in awaited:
            selection.items.append(opened(name=name, matched=name in listed))
    if NOTHING in names and NOTHING not in had:
        # Beside records it need not wait for the lag, since they do.
        phase = Phase.RELEASED if selection.items else Phase.FORGET
        selection.items.append(opened(name=NOTHING, matched=False, phase=phase))
    for item in selection.items:
        item.listed_in_part = item.name == NOTHING and not reachable
    return selection


def _stands_for(item: Item, request: Request) -> bool:
    return item.places is None and item.asked[:1] == ([request.target] if request.target else [])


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


def _known_values(store: CaseStore, selection: Selection) -> dict[Name, list[tuple[Item, Witness]]]:
    """Return what is already being forgotten. Any other value on such a key was written around the guard."""
    busy = [item for item in selection.items if item.matched and item.phase is not Phase.WRITE_BACK]
    witnesses = store.witnesses(selection.client, busy)
    known: dict[Name, list[tuple[Item, Witness]]] = {}
    for item in busy:
        known.setdefault(item.name, []).append((item, witnesses.get(item.id, Witness())))
    return known


def _is_known(client: BackendClient, name: Name, found: Witness, known: Sequence[tuple[Item, Witness]]) -> bool:
    """Whether open items already cover this. A released one covers only history, which no delete would reach."""
    covering = [witness for item, witness in known if item.quarantined]
    if len(covering) < len(known) and not found.values and not client.remains(name):
        covering = [witness for _, witness in known]
    parts = {part for witness in covering for part in (*witness.values, *witness.texts)}
    return bool(covering) and parts.issuperset(found.values + found.texts)


def earlier_intent(home: HomeState, clients: Sequence[BackendClient], request: Request) -> Entry | None:
    """Find the forget that used this request's idempotency token."""
    return home.earlier_intent(_token(home, clients, request))


def open_case(home: HomeState, request: Request, selections: list[Selection], around: Circumstances) -> Entry:
    """Store the case with its items and their witnesses. From here on their keys are quarantined."""
    clients = [selection.client for selection in selections]
    token = _token(home, clients, request)
    if earlier := home.earlier_intent(token):
        return earlier
    same = home.keyed_hash(["request", *_asked(clients, request), request.reference])
    with home.transaction():
        if case := _repeated(home, request, same, selections):
            intent = home.intent(case.intent)
        else:
            intent = home.open_case(request.operation, request.reference, token, _namespaces(request, selections))
            case = CaseFile(transaction=intent.transaction, intent=intent.position, pending=[], matched=[])
            case.request, case.circumstances, case.stores = same, around, circumstances.labels(clients)
        for selection in selections:
            add_to_case(home, intent, case, selection, request.target)
        case_store.put_cases(home, [case])
    return intent


def add_to_case(home: HomeState, intent: Entry, case: CaseFile, selection: Selection, target: str) -> None:
    """Store one back end's items with their witnesses, inside a transaction. The caller stores the case."""
    identity = selection.client.identity
    for item in (item for item in selection.items if intent.transaction not in item.cases):
        _join(item, intent, target)
        case.pending.append(Member(identity, item.name, item.id))
    case_store.put_items(home, identity, selection.items)
    sealed = {
        (case_store.witness_area(identity, item.name), item.id): case_store.encode(witness)
        for item in selection.items
        if (witness := selection.witnesses.get(item.id))
    }
    home.put(sealed, ttl=home.policy.witness_limit)
    if sealed:
        case.witnesses_gone_at = None


def _repeated(home: HomeState, request: Request, same: str, selections: list[Selection]) -> CaseFile | None:
    """Find the open case of this very request, unless it has found a record since or brings a token of its own.

    Two forgets of a key need not come from one request, unless their reference says so.
    """
    shared = [set(item.cases) for selection in selections for item in selection.items if item.matched]
    if request.token or not (request.target or request.reference) or not shared:
        return None
    cases = (case_store.case_file(home, transaction) for transaction in sorted(set.intersection(*shared)))
    return next((case for case in cases if case and case.request == same), None)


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
    return home.token(request.token, _asked(clients, request))


def _asked(clients: Sequence[BackendClient], request: Request) -> list[object]:
    identities = sorted(client.identity for client in clients)
    return [identities, request.operation, request.namespace, request.keys, request.subject]
