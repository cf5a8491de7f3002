"""Reads a home from docs/formats.md alone. It imports nothing from unghost, and obeys no tombstone."""

import base64
import io
import itertools
import json
import re
import sqlite3
import struct
import tempfile
from contextlib import closing
from hashlib import blake2b
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .sides import files


def slot_offset(number):
    return 8192 + 64 * number


def pages(found):
    """Each version of a page in Vault that is not destroyed, with the number of its first slot."""
    for name, content in found.items():
        if match := re.search(r"pages-(\d+)@", name):
            yield 256 * int(match[1]), base64.b64decode(json.loads(content)["slots"])


def _keyring(keys):
    """The root key, the live keys, and how many slots were handed out."""
    found = files(keys)
    if raw := found.get("keyring"):
        return raw[36:68], _live([(0, raw[slot_offset(0) :])]), len(raw) // 64
    [head] = [json.loads(content) for name, content in found.items() if name.startswith("head@")]
    return base64.b64decode(head["root_key"]), _live(pages(found)), head["slots"]


def _live(runs):
    slots = ((first + at // 64, raw[at : at + 64]) for first, raw in runs for at in range(0, len(raw), 64))
    return {number: slot[4:36] for number, slot in slots if slot[0] in (1, 2)}


def live_keys(keys):
    """Held ones too, and those in a page's older versions: whoever has the keyring can use them."""
    return _keyring(keys)[1]


def rows(data):
    found = files(data)
    if "records.copy" in found:
        return [_record(*fields) for fields in _copied(found["records.copy"]) if fields[-1] is not None]
    with tempfile.TemporaryDirectory() as scratch:  # Opening a database can change it.
        for name in found.keys() & {"memory.db", "memory.db-wal"}:
            Path(scratch, name).write_bytes(found[name])
        with closing(sqlite3.connect(Path(scratch, "memory.db"))) as db:
            return db.execute(
                "SELECT slot, id, tag, version, expires_at, scopes, sealed FROM records WHERE sealed IS NOT NULL"
            ).fetchall()


def _copied(content):
    """The rows of PostgreSQL's binary COPY format."""
    stream = io.BytesIO(content[19:])

    def number(size):
        return int.from_bytes(stream.read(size), signed=True)

    while (count := number(2)) > 0:
        yield [stream.read(size) if (size := number(4)) >= 0 else None for _ in range(count)]


def _record(slot, identity, tag, current, version, expiry, scopes, sealed):
    expiry = expiry and struct.unpack(">d", expiry)[0]
    return int.from_bytes(slot), identity, tag, int.from_bytes(version), expiry, scopes, sealed


def payloads(data, keys, *, try_every_key=True):
    """Decrypt what can be. Where a row's key is gone, every other key that was handed out is tried in its place."""
    root, live, handed_out = _keyring(keys)
    spare = [*(key for number, key in live.items() if number < handed_out), root, bytes(32)] if try_every_key else []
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
