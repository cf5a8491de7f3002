"""Reads a home from docs/formats.md alone. It imports nothing from unghost, and obeys no tombstone."""

import itertools
import json
import shutil
import sqlite3
import struct
import tempfile
from contextlib import closing
from hashlib import blake2b
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


def slot_offset(number):
    return 8192 + 64 * number


def live_keys(keys):
    """Held ones too: whoever has the keyring can use them."""
    raw = (keys / "keyring").read_bytes()
    slots = [raw[at : at + 64] for at in range(slot_offset(0), len(raw), 64)]
    return {number: slot[4:36] for number, slot in enumerate(slots) if slot[0] in (1, 2)}


def rows(data):
    with tempfile.TemporaryDirectory() as scratch:  # Opening a database can change it.
        copy = shutil.copytree(data, Path(scratch) / "data")
        with closing(sqlite3.connect(copy / "memory.db")) as db:
            return db.execute(
                "SELECT slot, id, tag, version, expires_at, scopes, sealed FROM records WHERE sealed IS NOT NULL"
            ).fetchall()


def payloads(data, keys, *, try_every_key=True):
    """Decrypt what can be. Where a row's key is gone, every key left in the keyring is tried in its place."""
    live = live_keys(keys)
    root = (keys / "keyring").read_bytes()[36:68]
    spare = [*live.values(), root, bytes(32)] if try_every_key else []
    for slot, identity, tag, version, expiry, scopes, sealed in rows(data):
        needed = [slot, *(number for number, _ in struct.iter_unpack("<Q16s", scopes))]
        bound = struct.pack("<16s16sQd", identity, tag, version, -1 if expiry is None else expiry)
        for own, *others in itertools.product(*([live[n]] if n in live else spare for n in needed)):
            key = blake2b(b"".join(others), key=own, digest_size=32, person=b"unghost-seal").digest()
            try:
                yield msgspec.msgpack.decode(AESGCM(key).decrypt(sealed[1:13], sealed[13:], bound))
            except InvalidTag:
                continue


def recoverable(data, keys, **options):
    """Every value that this copy of the data yields with this keyring."""
    found = [payload for payload in payloads(data, keys, **options) if payload["namespace"] != ["", "held-subjects"]]
    return sorted((json.loads(payload["value"]) for payload in found), key=str)
