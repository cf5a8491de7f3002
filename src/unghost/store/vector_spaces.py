"""Keeping vectors comparable: one size and one model in each top-level namespace.

Nothing records the choice but the vectors themselves, so it is free again once they are gone.
"""

import math
import struct
from collections.abc import Iterable
from contextlib import suppress

from unghost.errors import DamagedRecord, InvalidInput
from unghost.keyring.slots import Kind
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.crypto import Payload
from unghost.store.drafts import Draft
from unghost.store.storage import Space, Storage, keep

FINGERPRINT = struct.Struct("<32e")

# As a distance between unit vectors this is a cosine of 0.955: more than quantising a model moves them.
_SAME_MODEL = 0.3
_LOOK_BACK = 2000  # This runs under the lock. What it misses, a search reports.


def space_of(holder: Draft | Payload) -> Space | None:
    return Space(len(holder.vector) // 4, holder.model) if holder.vector else None


def require_comparable(new: Space, stored: Space) -> None:
    if new.dimensions != stored.dimensions:
        made = "The embedder's vectors have" if new.model else "The vector has"
        raise InvalidInput(f"{made} {new.dimensions:,} dimensions, but stored ones have {stored.dimensions:,}.")
    if new.model and stored.model and new.model != stored.model and _distance(new.model, stored.model) > _SAME_MODEL:
        raise InvalidInput(
            "The stored vectors were made by another embedding model. Open the memory with that model, "
            "or write the records to another top-level namespace or home."
        )


def admit(storage: Storage, drafts: Iterable[Draft]) -> None:
    for draft in drafts:
        if new := space_of(draft):
            admit_space(storage, draft.namespace, new)


def admit_space(storage: Storage, namespace: Namespace, new: Space) -> None:
    top = namespace[:1]
    stored = storage.cache.spaces.get(top) or _stored(storage, top, new) or new
    require_comparable(new, stored)
    keep(storage.cache.spaces, top, stored if stored.model else new)


def _stored(storage: Storage, top: Namespace, new: Space) -> Space | None:
    path = groups.find(storage, Kind.NAMESPACE, top)
    if len(path) < len(top):
        return None
    found, now = None, storage.clock()
    for row in storage.tables.newest(path[0].row.slot if path else None, _LOOK_BACK):
        with suppress(DamagedRecord):
            opened = read.live(storage, row, now)
            if opened and opened.payload.namespace[:1] == top and (space := space_of(opened.payload)):
                if space.model or not new.model:
                    return space
                found = space
    return found


def _distance(one: bytes, other: bytes) -> float:
    return math.dist(FINGERPRINT.unpack(one), FINGERPRINT.unpack(other))
