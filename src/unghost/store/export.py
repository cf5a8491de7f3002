"""Records as import lines, with those that a hold keeps."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from unghost import times
from unghost.errors import DamagedRecord
from unghost.keyring.slots import Cause, Kind
from unghost.store import groups, read
from unghost.store.erasure.holds import Keeper
from unghost.store.names import Namespace
from unghost.store.read import Opened
from unghost.store.storage import Sides


def lines(sides: Sides, subject: str | None, namespace: Namespace) -> list[dict[str, Any]]:
    keeper, waiting, now = Keeper(sides), sides.tables.waiting.all(), sides.clock()
    found = []
    for each in _opened(sides, subject, namespace):
        payload = each.payload
        if forgotten := waiting.get(each.row.slot):
            if forgotten.cause != Cause.REKEYED:  # That one lives on under another key.
                found.append(_line(each) | {"held": True})
        elif read.is_live(sides, each, now):
            found.append(_line(each))
        elif keeper.covers(payload.namespace, payload.key, payload.subjects):
            found.append(_line(each) | {"held": True})
    return sorted(found, key=lambda line: (line["namespace"], line["key"], "held" not in line))


def _opened(sides: Sides, subject: str | None, namespace: Namespace) -> Iterator[Opened]:
    kind, labels = (Kind.NAMESPACE, namespace) if subject is None else (Kind.SUBJECT, (subject,))
    within: list[int | None] = [scope.row.slot for scope in groups.kept(sides, kind, labels)] if labels else [None]
    seen = set()
    for row in (row for scope in within for row in sides.tables.sealed_in(scope)):
        try:
            opened = None if row.slot in seen else read.open_kept(sides, row)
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
