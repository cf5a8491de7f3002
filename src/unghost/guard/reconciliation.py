"""Telling the old parts of a resurrected record from the new."""

from collections.abc import Sequence
from typing import Any

import msgspec

from unghost.errors import InvalidInput
from unghost.guard.case_store import CaseStore, Item, Phase, Witness
from unghost.guard.client import BackendClient, Nodes
from unghost.guard.protocol import Name, Traces, texts_in
from unghost.guard.selection import Selection
from unghost.guard.witness import fingerprint, values_everywhere, witness_of

Split = tuple[Sequence[Any], Any]  # The parts from before the tombstone, and the clean value or None.


def plan_repair(
    store: CaseStore, client: BackendClient, nodes: Nodes, name: Name, keep: bool, now: float
) -> Selection | None:
    """Select the items for a repair, or return None if nothing can safely be done. The caller has the key's lock."""
    items = store.items(client, [name])
    if any(item.clean is not None for item in items):
        for item in items:
            item.keep = keep
        return Selection(client, items)  # One was interrupted, and the store may no longer have the clean value.
    witnesses = store.witnesses(client, items)
    split = _own_split(client, name) or _split(values_everywhere(client, nodes, name), items, witnesses)
    if split is None:
        return None
    old, clean = split
    selection = Selection(client, items)
    repaired = next((item for item in items if item.quarantined), None)
    if repaired is None or repaired.id not in witnesses:
        repaired = repaired or Item(name=name, opened_at=now, matched=True)
        selection.witnesses[repaired.id] = witness_of(old, Traces(texts_in(old)))
        selection.items = [item for item in items if item is not repaired] + [repaired]
    repaired.restart(Phase.FORGET if clean is None else Phase.OVERWRITE)
    repaired.restored_at, repaired.opener = store.restored_at(), client.opener
    repaired.clean, repaired.keep, repaired.matched = _sealable(clean), keep, True
    for item in items:
        item.purged = False  # The value came back after it.
        if item.quarantined and item is not repaired:
            item.restart(Phase.FORGET)  # In step, or it would forget the value that is written back.
    return selection


def _own_split(client: BackendClient, name: Name) -> Split | None:
    split: Split | None = client.ask("unmerge", name[1], name[0]) if client.has("unmerge") else None
    return split if split and split[0] else None


def _split(values: list[Any], items: list[Item], witnesses: dict[str, Witness]) -> Split | None:
    """By default a merged record is a list, and its parts that equal a witness are the old ones."""
    if any(item.rewritten for item in items):
        return None  # The same value may have been written again on purpose.
    known = {value for witness in witnesses.values() for value in witness.values}
    old: list[Any] = []
    cleans: dict[str, Any] = {}
    for value in values:
        parts = value if isinstance(value, list) and fingerprint(value) not in known else [value]
        stale = [part for part in parts if fingerprint(part) in known]
        new = [part for part in parts if fingerprint(part) not in known]
        old += stale
        if new or not stale:
            clean = value if not stale else new[0] if len(new) == 1 else new
            cleans[fingerprint(clean)] = clean
    # Nodes that disagree about the new parts leave no one clean value.
    return (old, next(iter(cleans.values()), None)) if old and len(cleans) <= 1 else None


def _sealable(clean: Any) -> bytes | None:
    try:
        sealed = msgspec.msgpack.encode(clean)
        if fingerprint(msgspec.msgpack.decode(sealed)) == fingerprint(clean):
            return None if clean is None else sealed
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInput("The clean value is of a type that cannot be kept through a restart. Nothing was changed.")
