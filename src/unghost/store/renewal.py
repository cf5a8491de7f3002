"""Renewing a record, by a call or because it was read."""

import logging

from msgspec.structs import replace

from unghost.errors import Error
from unghost.rules.names import Namespace
from unghost.store import lifetimes
from unghost.store.home import Home
from unghost.store.read import Opened, find, live
from unghost.store.storage import Storage


def renew(storage: Storage, key: str, namespace: Namespace, ttl: float | None) -> bool:
    opened = find(storage, key, namespace)
    if opened:
        wanted = None if ttl is None else storage.clock() + ttl
        expiry = lifetimes.capped(storage.policy, namespace, opened.payload.created_at, wanted)
        _rewrite(storage, opened, expiry, opened.payload.reads)
    return opened is not None


def note_read(home: Home, opened: Opened) -> Opened:
    """Renew or promote a record that was read, as the policy says. The read stands, whatever happens here."""
    if opened.row.expires_at is None or not home.policy.follows_reads:
        return opened
    try:
        if lifetimes.after_read(home.policy, opened.row, opened.payload, home.clock()):
            return home.if_free(lambda storage: _count_read(storage, opened)) or opened
    except Error as error:
        logging.getLogger("unghost").info("A read could not renew its record. %s", error)
    return opened


def _count_read(storage: Storage, read: Opened) -> Opened:
    """Count a read, unless the record was changed or forgotten, or has expired, since."""
    now = storage.clock()
    opened = live(storage, storage.tables.current(read.row.tag), now)
    if opened is None or (opened.row.id, opened.row.version) != (read.row.id, read.row.version):
        return read
    change = lifetimes.after_read(storage.policy, opened.row, opened.payload, now)
    return _rewrite(storage, opened, *change) if change else opened


def _rewrite(storage: Storage, opened: Opened, expiry: float | None, reads: int) -> Opened:
    payload = replace(opened.payload, reads=reads)
    row = opened.row._replace(expires_at=expiry).resealed(opened.keys, payload)
    with storage.transaction():
        storage.tables.update(row)
    return Opened(row, opened.keys, payload)
