"""Filling a path in Vault with a keyring from elsewhere. Every step can be repeated.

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

from unghost.keyring import slots
from unghost.keyring.protocol import Head
from unghost.keyring.vault import head, signing_key
from unghost.keyring.vault.client import Client, Conflict, Secret
from unghost.keyring.vault.pages import BYTES, SLOTS, Pages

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

    def digest(self) -> str:
        private, earlier = self.signer
        public = list(dict.fromkeys(key.public_bytes_raw() for key in (*earlier, private.public_key())))
        parts = (self.head, self.root_key, self.stamp, private.private_bytes_raw(), public, sha256(self.raw).digest())
        return sha256(msgspec.msgpack.encode(parts)).hexdigest()


def look(client: Client, claim: str, home: bytes) -> Found:
    secret = client.read(head.NAME)
    if secret is None:
        return Found.OTHER if client.read(signing_key.NAME) or client.read(_page(0)) else Found.NOTHING
    if "arriving" in secret.data:
        return {claim: Found.CLAIM, "": Found.NOTHING}.get(str(secret.data["arriving"]), Found.OTHER)
    return Found.HOME if secret.data.get("home") == msgspec.to_builtins(home) else Found.OTHER


def stake(client: Client, claim: str) -> None:
    secret = client.read(head.NAME)
    if secret is None or secret.data == _EMPTY:
        with suppress(Conflict):
            client.write(head.NAME, _EMPTY | {"arriving": claim}, secret.version if secret else 0)
    _claimed(client, claim)


def fill(client: Client, claim: str, contents: Contents) -> None:
    _claimed(client, claim)
    pages, wanted = Pages(client, contents.head.home), -(-(contents.head.slots + client.address.reserve) // SLOTS)
    for number in itertools.count():
        secret = client.read(_page(number))
        if secret is None and number >= wanted:  # Past that, there may be pages that an earlier try left.
            break
        raw = contents.raw[number * BYTES : (number + 1) * BYTES]
        raw += slots.fresh(range(number * SLOTS + len(raw) // slots.SIZE, (number + 1) * SLOTS))
        _replace(client, _page(number), secret, partial(pages.store, number, raw))
    _replace(
        client, signing_key.NAME, client.read(signing_key.NAME), partial(signing_key.store, client, contents.signer)
    )
    home, count, position, reached = contents.head
    new = head.new_head(home, contents.root_key, contents.stamp)
    new = replace(new, slots=count, pages=number, position=position, hash=reached)
    secret = _claimed(client, claim)
    _put(client, head.NAME, secret, secret.data | {"head": msgspec.to_builtins(new)})


def holds(client: Client, claim: str, digest: str) -> bool:
    """Reads all of it back, as a client would."""
    try:
        wrapped = msgspec.convert(_claimed(client, claim).data.get("head"), head.VaultHead)
    except msgspec.ValidationError:
        return False
    pages, used = Pages(client, wrapped.home), wrapped.slots * slots.SIZE
    raw = b"".join(pages.fetch(number).raw for number in range(wrapped.pages))
    reached = Head(wrapped.home, wrapped.slots, wrapped.position, wrapped.hash)
    return Contents(reached, wrapped.root_key, wrapped.stamp, signing_key.load(client), raw[:used]).digest() == digest


def admit(client: Client, claim: str) -> None:
    secret = _claimed(client, claim)
    with suppress(Conflict):  # The caller looks again.
        client.write(head.NAME, secret.data["head"], secret.version)


def vacate(client: Client, claim: str) -> None:
    """The claim goes last, so while it is there the work is not done."""
    secret = client.read(head.NAME)
    if secret is None or secret.data.get("arriving") != claim:
        return
    for name, found in (*_pages(client), (signing_key.NAME, client.read(signing_key.NAME))):
        if found:
            _put(client, name, found, _EMPTY)
    _put(client, head.NAME, secret, _EMPTY | {"arriving": claim})  # It wrapped a key too.
    _put(client, head.NAME, _claimed(client, claim), _EMPTY)


def _pages(client: Client) -> Iterator[tuple[str, Secret]]:
    """They are written in order, so there is no gap."""
    for name in map(_page, itertools.count()):
        if (secret := client.read(name)) is None:
            return
        yield name, secret


def _claimed(client: Client, claim: str) -> Secret:
    secret = client.read(head.NAME)
    if secret is None or secret.data.get("arriving") != claim:
        raise client.error("was taken for another home in the middle of the move")
    return secret


def _put(client: Client, name: str, old: Secret, data: dict[str, Any]) -> None:
    _replace(client, name, old, partial(client.write, name, data))


def _replace(client: Client, name: str, old: Secret | None, write: Callable[[int], object]) -> None:
    after = old.version if old else 0
    try:
        write(after)
    except Conflict:
        raise client.error("changed in the middle of a write, as it may in a failover") from None
    if after and not client.destroy_before(name, after + 1):
        raise client.error(f"keeps an older version of '{name}', although it was told to destroy it")


def _page(number: int) -> str:
    return f"pages/{number}"
