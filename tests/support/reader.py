"""Reads a home from docs/design/formats.md alone. It imports nothing from unghost, and obeys no tombstone."""

import base64
import io
import itertools
import json
import re
import sqlite3
import struct
import tempfile
from contextlib import closing
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .sides import files, remote


def slot_offset(number):
    return 8192 + 64 * number


def pages(found):
    """Each version of a page in Vault that is not destroyed, with the number of its first slot."""
    for name, content in found.items():
        if match := re.search(r"pages-(\d+)@", name):
            yield 256 * int(match[1]), base64.b64decode(json.loads(content)["slots"])


class Keyring(NamedTuple):
    root: bytes
    keys: dict  # By slot. Held ones too, and those in a page's older versions: whoever has the keyring can use them.
    held: set
    handed_out: int

    def spare(self):
        """What to try in the place of a key that is gone."""
        return [*(key for number, key in self.keys.items() if number < self.handed_out), self.root, bytes(32)]

    def live_ids(self):
        return {_id(key) for number, key in self.keys.items() if number not in self.held}


@lru_cache(4096)
def _id(key):
    return blake2b(key=key, digest_size=16, person=b"unghost-id").hexdigest()


def keyring(keys):
    found = {"keyring": (keys / "keyring").read_bytes()} if (keys / "keyring").exists() else files(keys)
    if raw := found.get("keyring"):
        return Keyring(raw[36:68], *_usable(((0, raw[slot_offset(0) :]),)), len(raw) // 64)
    [head] = [json.loads(content) for name, content in found.items() if name.startswith("head@")]
    return Keyring(base64.b64decode(head["root_key"]), *_usable(tuple(pages(found))), head["slots"])


@lru_cache(1)
def _usable(runs):
    slots = [(first + at // 64, raw[at : at + 64]) for first, raw in runs for at in range(0, len(raw), 64)]
    return {n: slot[4:36] for n, slot in slots if slot[0] in (1, 2)}, {n for n, slot in slots if slot[0] == 2}


def live_keys(keys):
    return keyring(keys).keys


class Row(NamedTuple):
    slot: int
    id: bytes
    tag: bytes
    version: int
    expires_at: float | None
    scopes: bytes
    sealed: bytes

    def slots(self):
        return [self.slot, *(number for number, _ in struct.iter_unpack("<Q16s", self.scopes))]

    def unseal(self, keys):
        bound = struct.pack("<16s16sQd", *self[1:4], -1 if self.expires_at is None else self.expires_at)
        key = blake2b(b"".join(keys[1:]), key=keys[0], digest_size=32, person=b"unghost-seal").digest()
        try:
            return msgspec.msgpack.decode(AESGCM(key).decrypt(self.sealed[1:13], self.sealed[13:], bound))
        except InvalidTag:
            return None


def rows(data):
    """Each with whether it is its name's current record."""
    found = files(data)
    if "records.copy" in found:
        return dict(_record(*fields) for fields in _copied(found["records.copy"]) if fields[-1] is not None)
    with tempfile.TemporaryDirectory() as scratch:  # Opening a database can change it.
        for name in found.keys() & {"memory.db", "memory.db-wal"}:
            Path(scratch, name).write_bytes(found[name])
        return rows_now(Path(scratch))


def rows_now(data):
    """In place, so only for data that is in use."""
    if remote(data):
        return rows(data)
    with closing(sqlite3.connect(data / "memory.db")) as db:
        found = db.execute(f"SELECT current, {', '.join(Row._fields)} FROM records WHERE sealed IS NOT NULL")
        return {Row(*row): bool(current) for current, *row in found}


def _copied(content):
    """The rows of PostgreSQL's binary COPY format."""
    stream = io.BytesIO(content[19:])

    def number(size):
        return int.from_bytes(stream.read(size), signed=True)

    while (count := number(2)) > 0:
        yield [stream.read(size) if (size := number(4)) >= 0 else None for _ in range(count)]


def _record(slot, identity, tag, current, version, expiry, scopes, sealed):
    expiry = expiry and struct.unpack(">d", expiry)[0]
    return Row(int.from_bytes(slot), identity, tag, int.from_bytes(version), expiry, scopes, sealed), any(current)


def payloads(data, keys, *, try_every_key=True):
    """Decrypt what can be. Where a row's key is gone, every other key that was handed out is tried in its place."""
    live = keyring(keys)
    spare = live.spare() if try_every_key else []
    for row in rows(data):
        choices = ([live.keys[number]] if number in live.keys else spare for number in row.slots())
        yield from filter(None, map(row.unseal, itertools.product(*choices)))


def recoverable(data, keys, **options):
    """Every value that this copy of the data yields with this keyring."""
    found = [payload for payload in payloads(data, keys, **options) if payload["namespace"] != ["", "held-subjects"]]
    return sorted((json.loads(payload["value"]) for payload in found), key=str)
