"""Which records were derived from which.

An edge is in the data, where a forget follows it, and in the keyring, so that data which was
rolled back still learns of it. A record that expires stays in the graph while anything was
derived from it, and its name and scopes then lead to it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from unghost.errors import WriteRefused
from unghost.keyring.slots import Cause, Kind, State, link_tag
from unghost.ledger.receipts import Ref
from unghost.store import names, read
from unghost.store.crypto import Row
from unghost.store.drafts import Draft
from unghost.store.read import Opened
from unghost.store.sql.tables import Edge
from unghost.store.storage import Claims, Sides

Sources = dict[Ref, Opened]
Link = tuple[int, ...]  # Two slots.


def sources_of(sides: Sides, drafts: Sequence[Draft]) -> Sources:
    refs = {ref for draft in drafts for ref in draft.sources}
    if refs:
        sides.engine.index_ids()
    return {ref: _source(sides, ref) for ref in refs}


def _source(sides: Sides, ref: Ref) -> Opened:
    row = sides.tables.with_id(bytes.fromhex(ref.id))
    opened = read.open_row(sides, row) if row and 0 < ref.version <= row.version else None
    if opened is None or opened.reserved or sides.tables.waiting.get(opened.row.slot):
        raise WriteRefused("A source was forgotten, redacted, given a new key or swept, or is not in this home.")
    return opened


def inheriting(draft: Draft, sources: Sources) -> Draft:
    if not draft.sources:
        return draft
    inherited = [subject for ref in draft.sources for subject in sources[ref].payload.subjects]
    return replace(draft, subjects=names.subjects([*draft.subjects, *inherited]))


def tie(sides: Sides, claims: Claims, written: Iterable[tuple[Draft, Ref]], sources: Sources) -> None:
    edges = []
    for draft, ref in written:
        if draft.sources and (row := sides.tables.with_id(bytes.fromhex(ref.id))):
            within = set(row.scope_refs())
            for source in map(sources.__getitem__, draft.sources):
                # Restored data may not know the source, and could then not tell that it was in a namespace.
                above = source.row.scope_refs()[: len(source.payload.namespace)]
                origins = [source.row.key_ref, *(scope for scope in above if scope not in within)]
                edges += [Edge(origin.id, origin.slot, row.id, row.slot) for origin in origins]
    _add(sides, claims, edges)


def _add(sides: Sides, claims: Claims, edges: list[Edge]) -> None:
    known = set(sides.tables.edges.entering(list({edge.id for edge in edges})))
    new = [edge for edge in dict.fromkeys(edges) if edge not in known and edge.origin != edge.id]
    sides.tables.edges.add(new)
    claims.take(Kind.LINEAGE, [link_tag(edge.origin_slot, edge.slot) for edge in new])


def follow(sides: Sides, records: Collection[bytes], others: Collection[bytes]) -> list[tuple[Row, bytes]]:
    """All that was derived from these records, names and scopes, each with an origin that led to it."""
    reached: dict[bytes, Edge] = {}
    others, seen = set(others), {*records, *others}
    frontier = list(seen)
    while edges := sides.tables.edges.leaving(frontier):
        for edge in edges:
            if edge.id not in reached or reached[edge.id].origin in others:  # A record explains it better.
                reached[edge.id] = edge
        frontier = list({edge.id for edge in edges} - seen)
        seen.update(frontier)
    rows = sides.tables.bare([edge.slot for edge in reached.values()])
    return [(row, reached[row.id].origin) for row in rows if row.id in reached]


def outlive(sides: Sides, rows: Sequence[Row]) -> None:
    """For records that go without being forgotten: a later forget of their name must still cascade."""
    sources = {edge.origin for edge in sides.tables.edges.leaving([row.id for row in rows])}
    gone = {row.slot: row for row in rows if row.id in sources}
    if not gone:
        return
    origins = [(row.tag, slot, slot) for slot, row in gone.items()]
    origins += [(scope.id, scope.slot, slot) for slot, row in gone.items() for scope in row.scope_refs()]
    origins += sides.tables.former_memberships()
    sides.tables.edges.add(Edge(origin, at, gone[slot].id, slot) for origin, at, slot in origins if slot in gone)


def pass_on(sides: Sides, claims: Claims, successors: Mapping[bytes, Row], sources: Sequence[bytes]) -> None:
    """A record under a new key keeps what it was derived from. Those among `sources` keep what came from them too."""
    old = [*sides.tables.edges.entering(list(successors)), *sides.tables.edges.leaving(sources)]
    ends = {identity: (row.id, row.slot) for identity, row in successors.items()}
    _add(sides, claims, [Edge(*ends.get(edge.origin, edge[:2]), *ends.get(edge.id, edge[2:])) for edge in old])


def prune(sides: Sides, gone: Iterable[Row]) -> None:
    """Drop the edges that no longer lead to any record."""
    dead = {row.id for row in gone}
    while dead:
        leaves = dead - {edge.origin for edge in sides.tables.edges.leaving(list(dead))}
        sides.tables.edges.remove(edges := sides.tables.edges.entering(list(leaves)))
        alive = {row.id for row in sides.tables.bare([edge.origin_slot for edge in edges])}
        dead = {edge.origin for edge in edges} - alive


def adopt(sides: Sides, links: Sequence[Link], joinings: Sequence[Link]) -> None:
    """Take the edges from the keyring. `joinings` tie subjects to records."""
    slots = {number: sides.keyring.slot(number) for link in links for number in link}
    sources = {source for source, _ in links}
    # What was derived from a forgotten source is gone too, unless a hold keeps it.
    holding = any(slot.state is State.HELD for slot in slots.values())
    gone = {n for n in sources if slots[n].state is State.DESTROYED and (holding or slots[n].cause != Cause.FORGOTTEN)}
    edges = [(slots[a].id, a, b) for a, b in links if b in sources or slots[b].state is not State.DESTROYED]
    edges += [(label.tag, number, number) for number in gone if (label := slots[number].label)]
    edges += [(sides.keyring.slot(subject).id, subject, record) for subject, record in joinings if record in gone]
    sides.tables.edges.add(Edge(origin, at, slots[b].id, b) for origin, at, b in edges if origin and slots[b].id)
