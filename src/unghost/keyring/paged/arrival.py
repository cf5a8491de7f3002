"""Filling a place on a server with a keyring from elsewhere. Every step can be repeated.

Until `admit`, the head is a claim that wraps the real one. No client can open it, or make a keyring in its place.
It needs no right that a client lacks, so nothing is deleted: a secret is emptied, and its older versions destroyed.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from unghost.errors import InvalidInput, KeyringError
from unghost.keyring import slots
from unghost.keyring.paged import head, parallel, signing_key
from unghost.keyring.paged.pages import BYTES, SLOTS, Pages, page_name
from unghost.keyring.paged.store import Conflict, PageStore, Secret
from unghost.keyring.protocol import Head

_EMPTY = {"format": head.FORMAT, "arriving": ""}


class Found(Enum):
    """What a move finds on a server."""

    NOTHING = auto()
    CLAIM = auto()  # Its own.
    HOME = auto()  # Its own, and open.
    OTHER = auto()


class Contents(NamedTuple):
    """All that a keyring is, wherever it lies."""

    head: Head
    root_key: bytes
    stamp: bytes
    signer: signing_key.Keys
    raw: bytes  # Every slot that was handed out, as it is.
    snapshots: float | None = None  # It is no part of the digest, since the new place may lengthen it.

    def digest(self) -> str:
        private, earlier = self.signer
        public = list(dict.fromkeys(key.public_bytes_raw() for key in (*earlier, private.public_key())))
        parts = (self.head, self.root_key, self.stamp, private.private_bytes_raw(), public, sha256(self.raw).digest())
        return sha256(msgspec.msgpack.encode(parts)).hexdigest()


def look(store: PageStore, claim: str, home: bytes) -> Found:
    secret = store.read(head.NAME)
    if secret is None:
        return Found.OTHER if store.read(signing_key.NAME) or store.read(page_name(0)) else Found.NOTHING
    if "arriving" in secret.data:
        return {claim: Found.CLAIM, "": Found.NOTHING}.get(str(secret.data["arriving"]), Found.OTHER)
    return Found.HOME if secret.data.get("home") == msgspec.to_builtins(home) else Found.OTHER


def require_free(place: str | None, found: Found | None) -> None:
    if found in (Found.HOME, Found.OTHER):
        what = "a copy of this home" if found is Found.HOME else "another home, or something else"
        raise InvalidInput(f"{place} is not empty: it holds {what}. Name another schema or path.")


def stake(store: PageStore, claim: str) -> None:
    secret = store.read(head.NAME)
    if secret is None or secret.data == _EMPTY:
        store.require_fit(new=True)
        with suppress(Conflict):
            store.write(head.NAME, _EMPTY | {"arriving": claim}, secret.version if secret else 0)
    _claimed(store, claim)


def copy(store: PageStore, claim: str, digest: str, read: Callable[[], Contents]) -> str:
    """Return the digest of what the server was seen to hold. With one from an earlier try, the source may be gone."""
    if digest and holds(store, claim, digest):
        return digest
    try:
        contents = read()
    except KeyringError:
        if not digest:
            raise
        raise _lost(store) from None
    if digest not in ("", digest := contents.digest()):
        raise _lost(store)
    fill(store, claim, contents)
    if not holds(store, claim, digest):
        raise store.error("does not give the keys back as they were written")
    return digest


def finish(store: PageStore, claim: str, digest: str, home: bytes) -> None:
    if look(store, claim, home) is Found.CLAIM and holds(store, claim, digest):
        admit(store, claim)
    if look(store, claim, home) is not Found.HOME:
        raise _lost(store)


def _lost(store: PageStore) -> KeyringError:
    return store.error("has lost keys that it had, and the old keyring is overwritten. Restore a later snapshot")


def fill(store: PageStore, claim: str, contents: Contents) -> None:
    _claimed(store, claim)
    pages, wanted = Pages(store, contents.head.home), -(-(contents.head.slots + store.address.reserve) // SLOTS)
    for number in itertools.count():
        secret = store.read(page_name(number))
        if secret is None and number >= wanted:  # Past that, there may be pages that an earlier try left.
            break
        raw = contents.raw[number * BYTES : (number + 1) * BYTES]
        raw += slots.fresh(range(number * SLOTS + len(raw) // slots.SIZE, (number + 1) * SLOTS))
        _replace(store, page_name(number), secret, partial(pages.write, number, raw))
    _replace(store, signing_key.NAME, store.read(signing_key.NAME), partial(signing_key.write, store, contents.signer))
    home, count, position, reached = contents.head
    new = head.new_head(home, contents.root_key, contents.stamp)
    kept = head.longest(contents.snapshots, store.address.snapshots)
    new = replace(new, slots=count, pages=number, position=position, hash=reached, snapshots=kept)
    secret = _claimed(store, claim)
    put(store, head.NAME, secret, secret.data | {"head": msgspec.to_builtins(new)})


def holds(store: PageStore, claim: str, digest: str) -> bool:
    found = wrapped_contents(store, _claimed(store, claim))
    return found is not None and found.digest() == digest


def wrapped_contents(store: PageStore, secret: Secret) -> Contents | None:
    """Read all of a keyring whose head is wrapped, as a client would."""
    try:
        wrapped = msgspec.convert(secret.data.get("head"), head.StoredHead)
    except msgspec.ValidationError:
        return None
    found = parallel.each(Pages(store, wrapped.home).fetch, range(wrapped.pages))
    raw = b"".join(found[number].raw for number in range(wrapped.pages))[: wrapped.slots * slots.SIZE]
    reached = Head(wrapped.home, wrapped.slots, wrapped.position, wrapped.hash)
    return Contents(reached, wrapped.root_key, wrapped.stamp, signing_key.load(store), raw, wrapped.snapshots)


def admit(store: PageStore, claim: str) -> None:
    secret = _claimed(store, claim)
    with suppress(Conflict):  # The caller looks again.
        store.write(head.NAME, secret.data["head"], secret.version)


def vacate(store: PageStore, claim: str) -> None:
    """Empty a place that this move has claimed. The claim goes last, so while it is there the work is not done."""
    secret = store.read(head.NAME)
    if secret is None or secret.data.get("arriving") != claim:
        return
    empty(store)
    put(store, head.NAME, secret, _EMPTY | {"arriving": claim})  # It wrapped a key too.
    put(store, head.NAME, _claimed(store, claim), _EMPTY)


def empty(store: PageStore) -> None:
    """Destroy every page and the signing key."""
    for name, found in (*_pages(store), (signing_key.NAME, store.read(signing_key.NAME))):
        if found:
            put(store, name, found, _EMPTY)


def _pages(store: PageStore) -> Iterator[tuple[str, Secret]]:
    """Yield every page with its name. They are written in order, so there is no gap."""
    for name in map(page_name, itertools.count()):
        if (secret := store.read(name)) is None:
            return
        yield name, secret


def _claimed(store: PageStore, claim: str) -> Secret:
    secret = store.read(head.NAME)
    if secret is None or secret.data.get("arriving") != claim:
        raise store.error("was taken for another home in the middle of the move")
    return secret


def put(store: PageStore, name: str, old: Secret, data: dict[str, Any]) -> None:
    _replace(store, name, old, partial(store.write, name, data))


def _replace(store: PageStore, name: str, old: Secret | None, write: Callable[[int], object]) -> None:
    after = old.version if old else 0
    try:
        write(after)
    except Conflict:
        raise store.error("changed in the middle of a write, as it may in a failover") from None
    if after and not store.destroy_before(name, after + 1):
        raise store.error(f"keeps an older version of '{name}', although it was told to destroy it")
