"""Records as import lines, with those that a hold keeps."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from unghost import times
from unghost.errors import DamagedRecord
from unghost.keyring.slots import Cause, Kind
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.erasure.holds import ActiveHolds
from unghost.store.read import Opened
from unghost.store.storage import Storage


def lines(storage: Storage, subject: str | None, namespace: Namespace) -> list[dict[str, Any]]:
    active_holds, waiting, now = ActiveHolds(storage), storage.tables.waiting.all(), storage.clock()
    found = []
    for each in _opened(storage, subject, namespace):
        payload = each.payload
        if forgotten := waiting.get(each.row.slot):
            if forgotten.cause != Cause.REKEYED:  # That one lives on under another key.
                found.append(_line(each) | {"held": True})
        elif read.is_live(storage, each, now):
            found.append(_line(each))
        elif active_holds.covers(payload.namespace, payload.key, payload.subjects):
            found.append(_line(each) | {"held": True})
    return sorted(found, key=lambda line: (line["namespace"], line["key"], "held" not in line))


def _opened(storage: Storage, subject: str | None, namespace: Namespace) -> Iterator[Opened]:
    kind, labels = (Kind.NAMESPACE, namespace) if subject is None else (Kind.SUBJECT, (subject,))
    within: list[int | None] = [group.row.slot for group in groups.kept(storage, kind, labels)] if labels else [None]
    seen = set()
    for row in (row for group in within for row in storage.tables.sealed_in(group)):
        try:
            opened = None if row.slot in seen else read.open_kept(storage, row)
        except DamagedRecord as error:
            raise DamagedRecord(f"{error} An export without it would not be complete.") from None
        seen.add(row.slot)
        if opened and not opened.reserved and opened.payload.namespace[: len(namespace)] == namespace:
            yield opened


def _line(each: Opened) -> dict[str, Any]:
    payload, expiry = each.payload, each.row.expires_at
    line = {
        "key": payload.key,
        "value": msgspec.json.decode(payload.value),
        "namespace": list(payload.namespace),
        "subjects": list(payload.subjects),
        "created_at": times.iso(payload.created_at),
    }
    if expiry is not None:
        line["expires_at"] = times.iso(expiry)
    if payload.vector and payload.model is None:  # An embedder's would come back without its model.
        line["vector"] = [number for (number,) in struct.iter_unpack("<f", payload.vector)]
    return line
