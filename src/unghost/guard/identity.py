"""Telling which of the stores that a home knows a back end is, whatever its address.

1. One of whose nodes it is: the same server's run, or the same folder.
2. One that had a node at its address, unless that node's folder is still there and this is another.
3. One that it descends from, and whose primary no longer serves. While that serves, this is a clone.
   Of several, it is the one with the most open items, and the others' nodes are looked at too.
4. Otherwise it is new. The nodes of a store from which it cannot be told are then looked at with its own.

Sharing a store's cases harms no bystander: under another `BackendClient.opener`, only what was witnessed is deleted.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import copy
from functools import cache, partial

from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput, translated
from unghost.guard import case_store, holds
from unghost.guard.case_store import CaseFile, CaseStore, Item, Notes
from unghost.guard.client import BackendClient, Nodes
from unghost.guard.nodes import Node, plain, update
from unghost.guard.protocol import Origin
from unghost.guard.witness import capture
from unghost.rules.identifiers import TELLING
from unghost.store.guard_port import HomeState


def recognise(store: CaseStore, client: BackendClient, *, remember: bool = True) -> None:
    """Give the client the identity under which the home files this store, and `remember` one that is new."""
    if (origin := client.origin()) is None:
        return
    stated = client.identity
    while True:
        stored = store.port.read(case_store.all_notes)
        comparison = _Comparison(store, client, origin, stated, stored)
        known = comparison.find(origin.part)
        client.identity = known or (f"{stated} {case_store.random_id()}" if stated in stored else stated)
        if remember and known and (rivals := comparison.rivals(known)):
            store.change_notes(client, lambda notes: replace(notes, nodes=[*notes.nodes, *rivals]))
            stored = store.port.read(case_store.all_notes)
        if not remember or (known and stored[known].kind):
            return
        twins, notes = comparison.first_notes(known)
        with ExitStack() as locks:
            for identity in sorted([client.identity, *twins]) if twins else ():
                locks.enter_context(store.locked(_known_as(client, identity), None))
            with store.port.locked(under_key_locks=True) as home:
                if case_store.all_notes(home) == stored:  # Otherwise another process may have met it meanwhile.
                    moves = [(twin, case_store.all_items(home, twin)) for twin in twins]
                    cases = case_store.case_files(home) if twins else []
                    with home.transaction():
                        for twin, items in moves:
                            _absorb(home, twin, items, cases, client.identity)
                        case_store.put_notes(home, client.identity, notes)
                    return


class _Comparison:
    """One back end, beside the known stores of its kind. Other servers are asked only when that can matter."""

    def __init__(
        self, store: CaseStore, client: BackendClient, origin: Origin, stated: str, stored: dict[str, Notes]
    ) -> None:
        self._store, self._client, self._origin, self._stored = store, client, origin, stored
        self._node = Node.of(origin)
        described = {
            identity: notes if notes.kind else self._from_identity(identity, notes, stated)
            for identity, notes in sorted(stored.items(), key=lambda each: each[0] != stated)
        }
        self._known = {identity: notes for identity, notes in described.items() if notes.kind == origin.kind}
        self._ancestors: list[str] = []
        self._occupant = cache(self._ask_occupant)
        self._replicas = cache(lambda: [Node.of(each.origin, each.name) for each in client.nodes().replicas])

    def find(self, part: str | None) -> str | None:
        """Take steps 1 to 3. With no `part`, find any store on the same nodes."""
        wanted = [identity for identity, notes in self._known.items() if part in (None, notes.part)]
        steps: list[Callable[[str], bool]] = [
            self._has_this_node,
            self._had_this_address,
            self._had_another_address_of_this_node,
            self._handed_over,
        ]
        if found := next((identity for step in steps for identity in wanted if step(identity)), None):
            return found
        self._ancestors = list(filter(self._is_an_ancestor, wanted))
        return max(
            self._ancestors, key=lambda each: len(self._store.items(_known_as(self._client, each))), default=None
        )

    def rivals(self, found: str) -> list[Node]:
        """List the nodes of the other stores that it could as well descend from, such as a clone of the one `found`."""
        return [replace(node, doubtful=True) for each in self._ancestors if each != found for node in self._nodes(each)]

    def first_notes(self, known: str | None) -> tuple[list[str], Notes]:
        """Describe a store for the first time. Also returns the other identities that it had in an older home."""
        origin = self._origin
        twins = [
            identity
            for identity, notes in self._known.items()
            if identity != known
            and not self._stored[identity].kind
            and notes.part == origin.part
            and (self._had_another_address_of_this_node(identity) or self._handed_over(identity))
        ]
        own = [self._known[identity] for identity in ([known] if known else []) + twins]
        nodes = [node for notes in own for node in notes.nodes]
        if not known and (neighbour := self.find(None)):
            nodes += self._known[neighbour].nodes
        else:
            nodes += self._doubtful({known, *twins})
        return twins, Notes(
            kind=origin.kind,
            part=origin.part,
            history=list(origin.history),
            nodes=update(list(map(self._respelled, nodes)), origin, [], has_cases=lambda: bool(known))[0],
            backups=list(dict.fromkeys(folder for notes in own for folder in notes.backups)),
            distrusted=any(notes.distrusted for notes in own),
        )

    def _from_identity(self, identity: str, notes: Notes, stated: str) -> Notes:
        """Describe a store of an older home, which kept only an identity with the primary's address in it."""
        kind, part = self._origin.kind, self._origin.part
        before, after = ascii(kind)[1:-1], ascii(part)[1:-1]
        if identity == stated:
            primary = Node(self._node.name, self._node.address, primary=True)
        elif self._origin.occupant and identity.startswith(before) and identity.endswith(after):
            address = identity.removeprefix(before).removesuffix(after)
            primary = Node(address, plain(address), primary=True)
        else:
            return notes
        return replace(notes, kind=kind, part=part, history=[kind], nodes=[*notes.nodes, primary])

    def _nodes(self, identity: str) -> list[Node]:
        return [node for node in self._known[identity].nodes if not node.doubtful]

    def _has_this_node(self, identity: str) -> bool:
        """Two servers can work in one folder, so that counts only if the known one is no longer running."""
        return any(
            node.is_(self._node)
            and (node.run == self._node.run or node.is_at(self._node.address) or self._occupant(node) != node.run)
            for node in self._nodes(identity)
        )

    def _had_this_address(self, identity: str) -> bool:
        here = [node for node in self._nodes(identity) if node.is_at(self._node.address)]
        return any(not node.is_left_behind_by(self._node) for node in here)

    def _had_another_address_of_this_node(self, identity: str) -> bool:
        return self._had_this_address(identity) or any(map(self._leads_here, self._nodes(identity)))

    def _leads_here(self, node: Node) -> bool:
        return node.primary and self._occupant(node) == self._node.run and not node.is_left_behind_by(self._node)

    def _respelled(self, node: Node) -> Node:
        return self._node if not node.doubtful and self._leads_here(node) else node

    def _handed_over(self, identity: str) -> bool:
        """Whether this was one of its replicas, or now has its primary as one."""
        nodes = self._nodes(identity)
        linked = any(node.name in self._origin.former_names or (node.primary and self._follows(node)) for node in nodes)
        return linked and not self._serves(identity)

    def _is_an_ancestor(self, identity: str) -> bool:
        descends = not set(self._known[identity].history).isdisjoint(self._origin.history)
        return (descends or self._has_a_forgotten_record(identity)) and not self._serves(identity)

    def _has_a_forgotten_record(self, identity: str) -> bool:
        """Whether this can be a copy, and has a record that is quarantined or held there, with a telling value.

        Unrelated stores can share a name and a value such as `en`, and a sweep would delete it from the wrong one.
        """
        can_be_a_copy = self._origin.promoted or self._origin.occupant is None
        if not can_be_a_copy or self._known[identity].part != self._origin.part:
            return False
        other, primary = _known_as(self._client, identity), Nodes((), balanced=False)
        for item in (item for item in self._store.items(other) if item.quarantined):
            with suppress(BackendError, InvalidInput):
                here = capture(other, primary, item.name)
                is_telling = here and any(len(text) >= TELLING for text in here.texts)
                if here and is_telling and holds.is_witnessed(self._store, other, item, here):
                    return True
        return False

    def _follows(self, node: Node) -> bool:
        return any(node.is_(replica) or node.is_at(replica.address) for replica in self._replicas())

    def _serves(self, identity: str) -> bool:
        """Whether one of its primaries is still in use, apart from this node."""
        primaries = [node for node in self._nodes(identity) if node.primary]
        if self._origin.occupant is None:
            return any(node.folder and str(node.folder.find()) == node.folder.path for node in primaries)
        return any(self._occupant(node) not in (None, self._node.run) for node in primaries if not self._follows(node))

    def _doubtful(self, own: set[str | None]) -> Iterator[Node]:
        """Take step 4. Only a server can have been another's replica without a trace."""
        for identity in self._known.keys() - own if self._origin.occupant else ():
            shares_a_node = self._has_this_node(identity) or self._had_another_address_of_this_node(identity)
            if not shares_a_node and (self._origin.promoted or not self._serves(identity)):
                yield from (replace(node, doubtful=True) for node in self._nodes(identity))

    def _ask_occupant(self, node: Node) -> str | None:
        ask = self._origin.occupant
        return (
            translated("ask a known node", ask, node.name if node.primary else node.address)
            if ask and node.address
            else None
        )


def _known_as(client: BackendClient, identity: str) -> BackendClient:
    other = copy(client)
    other.identity = identity
    return other


def _absorb(home: HomeState, twin: str, items: list[Item], cases: list[CaseFile], identity: str) -> None:
    """Move the open items of a store that an older home knew twice, with their witnesses, inside a transaction."""
    case_store.put_items(home, identity, items)
    for item in items:
        area = partial(case_store.witness_area, name=item.name)
        for key, ttl in holds.lifetimes(item, home.policy.witness_limit, home.clock()).items():
            if ttl > 0 and (sealed := home.get(area(twin), key)):
                home.put({(area(identity), key): sealed}, ttl)
    case_store.discard(home, twin, [item.name for item in items], items)
    for case in (case for case in cases if any(member.client == twin for member in case.pending)):
        case.pending = [replace(each, client=identity) if each.client == twin else each for each in case.pending]
        case.checks.pop(twin, None)
        case.discards.append(home.last_position())
        case_store.put_cases(home, [case])
    case_store.discard_notes(home, twin)
