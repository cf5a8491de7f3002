"""The records' own keys that a large forget leaves for later.

A record is sealed under its own key and its groups' together. Once a group's key is destroyed, the record's opens
nothing in any copy. So where overwriting them all would take long, the receipt rests on the group's key alone, and they
follow when the lock is free. If the process dies first, the next replay of the whole ledger overwrites them.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from unghost.keyring.paged import pages, parallel
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry
from unghost.store.crypto import Row, unpack_refs
from unghost.store.sql.journal import left_for_later
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage

FEW = _BATCH = 2000  # So many slots of a file are overwritten in a few hundredths of a second.


def among(storage: Storage, rows: Sequence[Row], groups: Sequence[GroupRow]) -> tuple[int, ...]:
    """Return the slots of the rows whose every version needs one of these groups' keys, if they are many."""
    subjects = {group.key_ref for group in groups if group.kind == Kind.SUBJECT}
    namespaces = {group.key_ref for group in groups if group.kind == Kind.NAMESPACE}

    @cache
    def needs_one(packed: bytes, is_first_version: bool) -> bool:
        refs = unpack_refs(packed)  # A subject may have joined a record after its first version.
        return not namespaces.isdisjoint(refs) or (is_first_version and not subjects.isdisjoint(refs))

    slots = sorted(row.slot for row in rows if needs_one(row.groups, row.version == 1))
    is_spread = storage.keyring.traits.on_server and len(pages.by_page(slots, int)) > parallel.AT_ONCE
    return tuple(slots) if is_spread or len(slots) > FEW else ()


def in_batches(intent: Entry) -> Iterator[list[Destruction]]:
    keys = sorted(left_for_later(intent))
    return (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH))
