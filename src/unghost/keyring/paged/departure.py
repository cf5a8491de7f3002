"""Emptying a place on a server, for a move of its keyring to another. Every step can be repeated.

A move's note wraps the head, so no client opens the keyring from then on. In the end the note alone is left, and
tells where the keys went.
"""

from typing import Any

import msgspec

from unghost.keyring.paged import arrival, head
from unghost.keyring.paged.arrival import Contents
from unghost.keyring.paged.store import PageStore, Secret


def note(store: PageStore) -> dict[str, Any] | None:
    secret = store.read(head.NAME)
    return secret.data.get(head.LEAVING) if secret else None


def leave(store: PageStore, plan: object, told: str) -> None:
    """Write the note, or its next stage. `told` ends the error that a client gets."""
    secret = _head(store)
    wrapped = secret.data.get("head") if head.LEAVING in secret.data else secret.data
    data = {"format": head.FORMAT, head.LEAVING: msgspec.to_builtins(plan), "told": told, "head": wrapped}
    arrival.put(store, head.NAME, secret, data)


def require_erasable(store: PageStore) -> None:
    if not store.destroy_before(head.NAME, _head(store).version):
        raise store.error("does not let older versions be destroyed, so the keys would stay there. Nothing was moved")


def contents(store: PageStore) -> Contents:
    if (found := arrival.wrapped_contents(store, _head(store))) is None:
        raise store.error("no longer has the keys")
    return found


def stay(store: PageStore) -> None:
    secret = _head(store)
    if head.LEAVING in secret.data:
        arrival.put(store, head.NAME, secret, secret.data["head"])


def destroy(store: PageStore) -> None:
    arrival.empty(store)
    secret = _head(store)
    arrival.put(store, head.NAME, secret, secret.data | {"head": None})  # It has a key too.


def _head(store: PageStore) -> Secret:
    if (secret := store.read(head.NAME)) is None:
        raise store.error("has no keyring")
    return secret
