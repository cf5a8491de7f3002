"""Making a keyring in Vault."""

import os
from contextlib import suppress

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from unghost.keyring.header import STAMP_SIZE
from unghost.keyring.vault import head, signing_key
from unghost.keyring.vault.client import Client, Conflict


def create_if_new(client: Client) -> None:
    """The head comes last, so it marks a finished keyring. Nothing that exists is replaced."""
    # In this order, since another client may be making the keyring right now.
    if client.read("pages/0") and not client.read(head.NAME):
        raise client.error("holds part of a keyring. For a new home, use another path")
    with suppress(Conflict):
        signing_key.store(client, (Ed25519PrivateKey.generate(), ()), 0)
    with suppress(Conflict):
        new = head.new_head(os.urandom(16), os.urandom(32), bytes(STAMP_SIZE))
        client.write(head.NAME, msgspec.to_builtins(new), 0)
