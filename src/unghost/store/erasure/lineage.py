"""Which records were derived from which.

An edge is in the data, where a forget follows it, and in the keyring, so that data which was
rolled back still learns of it. A record that expires stays in the graph while anything was
derived from it, and its name and groups then lead to it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from unghost.errors import WriteRefused
from unghost.keyring.slots import Cause, Kind, State, link_tag
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.store import read
from unghost.store.crypto import Row
from unghost.store.drafts import Draft
from unghost.store.read import Opened
from unghost.store.sql.tables import Edge
from unghost.store.storage import KeyAllocation, Storage

Sources = dict[Ref, Opened]
Link = tuple[int, ...]  # Two slots.


def sources_of(storage: Storage, drafts: Sequence[Draft]) -> Sources:
    refs = {ref for draft in drafts for ref in draft.sources}
    if refs:
        storage.engine.index_ids()
    return {ref: _source(storage, ref) for ref in refs}


def _source(storage: Storage, ref: Ref) -> Opened:
    row = storage.tables.with_id(bytes.fromhex(ref.id))
    opened = read.open_row(storage, row) if row and 0 < ref.version <= row.version else None
    if opened is None or opened.reserved or storage.tables.waiting.get(opened.row.slot):
        raise WriteRefused("A source was forgotten, redacted, given a new key or swept, or is not in this home.")
    return opened


def inheriting(draft: Draft, sources: Sources) -> Draft:
    if not draft.sources:
        return draft
    inherited = [subject for ref in draft.sources for subject in sources[ref].payload.subjects]
    return replace(draft, subjects=names.subjects([*draft.subjects, *inherited]))


def link(storage: Storage, allocation: KeyAllocation, written: Iterable[tuple[Draft, Ref]], sources: Sources) -> None:
    edges = []
    for draft, ref in written:
        if draft.sources and (row := storage.tables.with_id(bytes.fromhex(ref.id))):
            within = set(row.group_refs())
            for source in map(sources.__getitem__, draft.sources):
                # Restored data may not know the source, and could then not tell that it was in a namespace.
                above = source.row.group_refs()[: len(source.payload.namespace)]
                origins = [source.row.key_ref, *(group for group in above if group not in within)]
                edges += [Edge(origin.id, origin.slot, row.id, row.slot) for origin in origins]
    _add(storage, allocation, edges)


def _add(storage: Storage, allocation: KeyAllocation, edges: list[Edge]) -> None:
    known = set(storage.tables.edges.entering(list({edge.id for edge in edges})))
    new = [edge for edge in dict.fromkeys(edges) if edge not in known and edge.origin != edge.id]
    storage.tables.edges.add(new)
    allocation.take(Kind.LINEAGE, [link_tag(edge.origin_slot, edge.slot) for edge in new])


def follow(storage: Storage, records: Collection[bytes], others: Collection[bytes]) -> list[tuple[Row, bytes]]:
    """Find all that was derived from these records, names and groups, each with an origin that led to it."""
    reached: dict[bytes, Edge] = {}
    others, seen = set(others), {*records, *others}
    frontier = list(seen)
    while edges := storage.tables.edges.leaving(frontier):
        for edge in edges:
            if edge.id not in reached or reached[edge.id].origin in others:  # A record explains it better.
                reached[edge.id] = edge
        frontier = list({edge.id for edge in edges} - seen)
        seen.update(frontier)
    rows = storage.tables.bare([edge.slot for edge in reached.values()])
    return [(row, reached[row.id].origin) for row in rows if row.id in reached]


def outlive(storage: Storage, rows: Sequence[Row]) -> None:
    """Keep these removed records in the graph if anything came from them, so that a later forget cascades."""
    sources = {edge.origin for edge in storage.tables.edges.leaving([row.id for row in rows])}
    gone = {row.slot: row for row in rows if row.id in sources}
    if not gone:
        return
    origins = [(row.tag, slot, slot) for slot, row in gone.items()]
    origins += [(group.id, group.slot, slot) for slot, row in gone.items() for group in row.group_refs()]
    origins += storage.tables.former_memberships()
    storage.tables.edges.add(Edge(origin, at, gone[slot].id, slot) for origin, at, slot in origins if slot in gone)


def pass_on(
    storage: Storage, allocation: KeyAllocation, successors: Mapping[bytes, Row], sources: Sequence[bytes]
) -> None:
    """Give successors the sources of the records that they replace. Those of `sources` get what was derived too."""
    old = [*storage.tables.edges.entering(list(successors)), *storage.tables.edges.leaving(sources)]
    ends = {identity: (row.id, row.slot) for identity, row in successors.items()}
    _add(storage, allocation, [Edge(*ends.get(edge.origin, edge[:2]), *ends.get(edge.id, edge[2:])) for edge in old])


def prune(storage: Storage, gone: Iterable[Row]) -> None:
    """Drop the edges that no longer lead to any record."""
    dead = {row.id for row in gone}
    while dead:
        leaves = dead - {edge.origin for edge in storage.tables.edges.leaving(list(dead))}
        storage.tables.edges.remove(edges := storage.tables.edges.entering(list(leaves)))
        alive = {row.id for row in storage.tables.bare([edge.origin_slot for edge in edges])}
        dead = {edge.origin for edge in edges} - alive


def adopt(storage: Storage, links: Sequence[Link], joinings: Sequence[Link]) -> None:
    """Take the edges from the keyring. `joinings` tie subjects to records."""
    slots = {number: storage.keyring.slot(number) for link in links for number in link}
    sources = {source for source, _ in links}
    # What was derived from a forgotten source is gone too, unless a hold keeps it.
    holding = any(slot.state is State.HELD for slot in slots.values())
    gone = {n for n in sources if slots[n].state is State.DESTROYED and (holding or slots[n].cause != Cause.FORGOTTEN)}
    edges = [(slots[a].id, a, b) for a, b in links if b in sources or slots[b].state is not State.DESTROYED]
    edges += [(label.tag, number, number) for number in gone if (label := slots[number].label)]
    edges += [(storage.keyring.slot(subject).id, subject, record) for subject, record in joinings if record in gone]
    storage.tables.edges.add(Edge(origin, at, slots[b].id, b) for origin, at, b in edges if origin and slots[b].id)
