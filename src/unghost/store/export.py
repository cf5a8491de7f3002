"""Records as import lines, with those that a hold keeps, and the same for a person to read."""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import msgspec

from unghost import times
from unghost.errors import DamagedRecord
from unghost.keyring.slots import Cause, Kind
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.erasure import layouts, passages
from unghost.store.erasure.holds import ActiveHolds
from unghost.store.erasure.layouts import RecordLayout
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


_Line = dict[str, Any]


def readable(exported: list[_Line]) -> list[_Line]:
    """Gather the lines of each conversation into one item, and leave out what only a program needs."""
    known, items = layouts.known(), []
    for namespace, together in groupby(exported, lambda line: tuple(line["namespace"])):
        owned = [(layouts.owner(known, namespace, line["key"], line["value"]), line) for line in together]
        items += [_record(layout, line) for layout, line in owned if not isinstance(layout, layouts.Conversation)]
        for held in (False, True):
            own = [each for each in owned if isinstance(each[0], layouts.Conversation) and ("held" in each[1]) is held]
            items += [_conversation(namespace, own) | ({"held": True} if held else {})] if own else []
    return items


def _record(layout: RecordLayout, line: _Line) -> _Line:
    parts = layout.content(line["key"], line["value"]).parts
    return {name: part for name, part in line.items() if name != "vector"} | {
        "value": parts[0] if len(parts) == 1 else list(parts)
    }


def _conversation(namespace: Namespace, owned: list[tuple[RecordLayout, _Line]]) -> _Line:
    """Gather one conversation's lines into an item.

    A thread of format 1 has its messages inside its steps, each many times and in several forms.
    """
    steps = sorted((each for each in owned if each[0] is layouts.THREAD), key=lambda each: each[1]["created_at"])
    found = [
        (passage, layout is layouts.THREAD, line["created_at"])
        for layout, line in [*(each for each in owned if each[0] is not layouts.THREAD), *steps]
        for passage in passages.of(layout, line["key"], line["value"])
    ]
    said, ids, texts = [], set(), set()
    # An old thread that goes on stores its messages again, as records. The steps know when they were first said.
    for passage, in_step, at in sorted(found, key=lambda each: (0 if _id_of(each[0]) else 2) if each[1] else 1):
        identity = _id_of(passage)
        is_repeat = (identity, passage.text) in ids if identity else in_step and passage.text in texts
        if passage.message is not None and passage.text and not is_repeat:
            ids.add((identity, passage.text))
            texts.add(passage.text)
            said.append({"role": passage.role, "text": passage.text, "at": at})
    known = {text for passage, *_ in found if passage.message is not None for text in passage.strings}
    other = [each.text for each, *_ in found if each.message is None and known.isdisjoint(each.strings)]
    item = {"conversation": unquote(namespace[-1]), "namespace": list(namespace), "subjects": owned[0][1]["subjects"]}
    item |= {"messages": sorted(said, key=lambda each: str(each["at"])) if steps and _is_old(found) else said}
    item |= {"state": list(dict.fromkeys(other))}
    is_opaque = any(layout.content(line["key"], line["value"]).opaque for layout, line in steps)
    return item | ({"unreadable": "Part of it is pickled or encrypted."} if is_opaque else {})


def _id_of(passage: passages.Passage) -> str | None:
    found = passage.message.get("id") if isinstance(passage.message, dict) else None
    return found if isinstance(found, str) else None


def _is_old(found: list[tuple[passages.Passage, bool, str]]) -> bool:
    return any(in_step and _id_of(passage) for passage, in_step, _ in found)
