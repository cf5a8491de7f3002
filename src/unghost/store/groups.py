"""Finding the keys of namespaces and subjects.

A subject is handled as a path of one label. Each label is tagged under its parent's key, and
the first under the keyring's root key.
"""

from itertools import pairwise

from unghost.errors import DamagedRecord
from unghost.keyring.protocol import Keyring
from unghost.keyring.slots import KeyRef, Kind, State, key_id
from unghost.store.crypto import block_tags, name_tag
from unghost.store.sql.tables import ScopeRow
from unghost.store.storage import Claims, ScopeKey, Sides, keep


def usable_key(keyring: Keyring, ref: KeyRef) -> bytes | None:
    """The key, or None if it was destroyed or is held. Anything else is an error, never a miss."""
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


def tag_below(sides: Sides, parents: list[ScopeKey], kind: Kind, name: str) -> bytes:
    return name_tag(parents[-1].key if parents else sides.keyring.root_key, kind, name)


def find(sides: Sides, kind: Kind, labels: tuple[str, ...]) -> list[ScopeKey]:
    """The keys along a path, as far as it exists."""
    if not labels:
        return []
    if cached := sides.cache.paths.get((kind, labels)):
        return cached
    path = find(sides, kind, labels[:-1])
    found = len(path) == len(labels) - 1 and _live(sides, tag_below(sides, path, kind, labels[-1]))
    return keep(sides.cache.paths, (kind, labels), [*path, found]) if found else path


def kept(sides: Sides, kind: Kind, labels: tuple[str, ...]) -> list[ScopeKey]:
    """Every key of this name that still exists: the live one, and those that wait for a hold's release."""
    above = [[parent] for parent in kept(sides, kind, labels[:-1])] if len(labels) > 1 else [[]]
    rows = [row for path in above for row in sides.tables.scopes(tag_below(sides, path, kind, labels[-1]))]
    return [ScopeKey(row, key) for row in rows if (key := kept_key(sides.keyring, row.key_ref))]


def record_tag(sides: Sides, namespace: tuple[str, ...], key: str) -> bytes | None:
    """None if the namespace does not exist."""
    path = find(sides, Kind.NAMESPACE, namespace)
    return tag_below(sides, path, Kind.RECORD, key) if len(path) == len(namespace) else None


def ensure(sides: Sides, claims: Claims, kind: Kind, labels: tuple[str, ...]) -> list[ScopeKey]:
    """The keys along a path, made where they are missing."""
    path = find(sides, kind, labels)
    for label in labels[len(path) :]:
        parent = path[-1].row.slot if path else None
        path = [*path, create(sides, claims, kind, tag_below(sides, path, kind, label), parent)]
    for above, scope in pairwise(path):
        if scope.row.parent is None:  # It was found in the keyring, which does not record parents.
            sides.tables.set_parent(scope.row.slot, above.row.slot)
            sides.cache.clear()
    return path


def forgotten_at(sides: Sides, kind: Kind, labels: tuple[str, ...]) -> int:
    """The ledger position at which this scope, or one above it, was last forgotten; or 0."""
    path = find(sides, kind, labels)
    tags = [tag_below(sides, path[:depth], kind, label) for depth, label in enumerate(labels[: len(path) + 1])]
    return max(sides.tables.forgotten_at(tags).values(), default=0)


def is_blocked(sides: Sides, kind: Kind, labels: tuple[str, ...]) -> bool:
    return any(map(sides.tables.scopes, block_tags(sides.keyring.root_key, kind, labels)))


def create(sides: Sides, claims: Claims, kind: Kind, tag: bytes, parent: int | None = None) -> ScopeKey:
    [(slot, identity, key)] = claims.take(kind, [tag])
    row = ScopeRow(slot, identity, tag, int(kind), parent, stray=0)
    sides.tables.add_scope(row)
    return ScopeKey(row, key)


def _live(sides: Sides, tag: bytes) -> ScopeKey | None:
    for row in sides.tables.scopes(tag):
        # One that waits may not be marked as held yet, and its release would take a new record with it.
        if not sides.tables.waiting.get(row.slot) and (key := usable_key(sides.keyring, row.key_ref)):
            return ScopeKey(row, key)
    return None
