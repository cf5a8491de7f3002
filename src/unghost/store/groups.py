"""Group keys: those of namespaces and subjects, which many records share. The SQL calls a group a scope.

A subject is handled as a path of one label. Each label is tagged under its parent's key, and
the first under the keyring's root key.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from unghost.errors import DamagedRecord
from unghost.keyring.protocol import Keyring
from unghost.keyring.slots import KeyRef, Kind, State, key_id
from unghost.rules import names
from unghost.store.crypto import block_tags, name_tag, token_tag
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import GroupKey, KeyAllocation, Storage, keep


def usable_key(keyring: Keyring, ref: KeyRef) -> bytes | None:
    """Return a key, or None if it was destroyed or is held. Anything else is an error, never a miss."""
    key = keyring.key(ref.slot)
    if key and key_id(key) == ref.id:
        return key
    slot = keyring.slot(ref.slot)
    if slot.is_forgotten(ref):
        return None
    problem = "is damaged" if slot.state is State.DAMAGED else "is not in this keyring"
    raise DamagedRecord(f"The key {ref.id.hex()} {problem}. What it seals cannot be read, but was not forgotten.")


def kept_key(keyring: Keyring, ref: KeyRef) -> bytes | None:
    key = keyring.kept_key(ref.slot)
    return key if key and key_id(key) == ref.id else usable_key(keyring, ref)


def tag_below(storage: Storage, parents: list[GroupKey], kind: Kind, name: str) -> bytes:
    return name_tag(parents[-1].key if parents else storage.keyring.root_key, kind, name)


def find(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> list[GroupKey]:
    """Return the keys along a path, as far as it exists."""
    if not labels:
        return []
    if cached := storage.cache.paths.get((kind, labels)):
        return cached
    path = find(storage, kind, labels[:-1])
    found = len(path) == len(labels) - 1 and _live(storage, tag_below(storage, path, kind, labels[-1]))
    return keep(storage.cache.paths, (kind, labels), [*path, found]) if found else path


def kept(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> list[GroupKey]:
    """Return every key of this name that still exists: the live one, and those that wait for a hold's release."""
    above = [[parent] for parent in kept(storage, kind, labels[:-1])] if len(labels) > 1 else [[]]
    rows = [row for path in above for row in storage.tables.groups(tag_below(storage, path, kind, labels[-1]))]
    return [GroupKey(row, key) for row in rows if (key := kept_key(storage.keyring, row.key_ref))]


def slots_of(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> set[int]:
    """Return the slots that a name has, without needing its key. Below a damaged key there are none to be found."""
    with suppress(DamagedRecord):
        if len(path := find(storage, kind, labels[:-1])) == len(labels) - 1:
            return {row.slot for row in storage.tables.groups(tag_below(storage, path, kind, labels[-1]))}
    return set()


def record_tag(storage: Storage, namespace: tuple[str, ...], key: str) -> bytes | None:
    """Return the tag of a record's name, or None if its namespace does not exist."""
    path = find(storage, Kind.NAMESPACE, namespace)
    return tag_below(storage, path, Kind.RECORD, key) if len(path) == len(namespace) else None


def ensure(storage: Storage, allocation: KeyAllocation, kind: Kind, labels: tuple[str, ...]) -> list[GroupKey]:
    """Return the keys along a path, making those that are missing."""
    path = find(storage, kind, labels)
    for label in labels[len(path) :]:
        parent = path[-1].row.slot if path else None
        path = [*path, create(storage, allocation, kind, tag_below(storage, path, kind, label), parent)]
        if labels[0]:  # Nobody asks for unghost's own records.
            note_spelling(storage, allocation, kind, parent, path[-1].row.slot, label)
    for above, group in pairwise(path):
        if group.row.parent is None:  # It was found in the keyring, which does not record parents.
            storage.tables.set_parent(group.row.slot, above.row.slot)
            storage.cache.clear()
    return path


def forgotten_at(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> int:
    """Return the ledger position at which this group, or one above it, was last forgotten; or 0."""
    path = find(storage, kind, labels)
    tags = [tag_below(storage, path[:depth], kind, label) for depth, label in enumerate(labels[: len(path) + 1])]
    return max(storage.tables.forgotten_at(tags).values(), default=0)


def is_blocked(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> bool:
    return any(map(storage.tables.groups, block_tags(storage.keyring.root_key, kind, labels)))


def create(storage: Storage, allocation: KeyAllocation, kind: Kind, tag: bytes, parent: int | None = None) -> GroupKey:
    [(slot, identity, key)] = allocation.take(kind, [tag])
    row = GroupRow(slot, identity, tag, int(kind), parent, orphan=0)
    storage.tables.add_group(row)
    return GroupKey(row, key)


# A note is a group without records that says something about its parent, and that is forgotten with it. Its tag is
# made from what it says, so one look-up finds all the groups of which that is true.


def add_note(
    storage: Storage, allocation: KeyAllocation, kind: Kind, about: int | None, says: tuple[object, ...]
) -> None:
    """Put a note on a group, or with None on the home, unless it is there."""
    tag = _note_tag(storage, says)
    known = storage.tables.groups(tag) if about is None else storage.tables.children(about)
    if not any(row.tag == tag and row.parent == about and not row.orphan for row in known):
        create(storage, allocation, kind, tag, about)


def noted(storage: Storage, says: tuple[object, ...]) -> set[int | None]:
    """Return the slots of the groups that have this note. An orphan note is about something that this data lacks."""
    return {row.parent for row in storage.tables.groups(_note_tag(storage, says)) if not row.orphan}


def note_spelling(
    storage: Storage, allocation: KeyAllocation, kind: Kind, parent: int | None, slot: int, label: str
) -> None:
    """Let a forget of another spelling find this group, unless its label can be guessed from any of them."""
    if (plain := names.plain_spelling(label)) != label and label not in names.usual_spellings(plain):
        add_note(storage, allocation, kind, slot, ("spelling", int(kind), parent, plain))


def spelt_alike(storage: Storage, kind: Kind, labels: tuple[str, ...]) -> set[int]:
    """Return the slots of the groups beside this one whose labels differ only in case, accents or spaces."""
    *above, label = labels
    parents: Iterable[int | None] = slots_of(storage, kind, tuple(above)) if above else {None}
    notes = (noted(storage, ("spelling", int(kind), parent, names.plain_spelling(label))) for parent in parents)
    usual = (slots_of(storage, kind, (*above, each)) for each in names.usual_spellings(label) - {label, ""})
    found = {slot for slots in notes for slot in slots if slot is not None}.union(*usual)
    return found - slots_of(storage, kind, labels)


def _note_tag(storage: Storage, says: tuple[object, ...]) -> bytes:
    return token_tag(storage.keyring.root_key, [None, *says])  # No caller's token is None.


def _live(storage: Storage, tag: bytes) -> GroupKey | None:
    for row in storage.tables.groups(tag):
        # One that waits may not be marked as held yet, and its release would take a new record with it.
        if not storage.tables.waiting.get(row.slot) and (key := usable_key(storage.keyring, row.key_ref)):
            return GroupKey(row, key)
    return None
