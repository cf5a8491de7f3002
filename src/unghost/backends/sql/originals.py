"""Each thread or session with all that carrying it on takes, for an import.

A value stays in the bytes that LangGraph wrote. Nothing is imported or called, whatever classes they name.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from unghost.backends.sql import conversations
from unghost.backends.sql.database import Database, Row
from unghost.backends.sql.layouts import Layout
from unghost.errors import InvalidInput
from unghost.guard.arrivals import Original

Serialized = tuple[str, bytes]  # A type and its bytes, as LangGraph's serializer returns them.

_PLAIN = ("msgpack", "null", "bytes", "bytearray")
_SENDS = "__pregel_tasks"
_Fields = dict[str, msgspec.Raw]


class Write(NamedTuple):
    task_id: str
    task_path: str
    number: int
    channel: str
    value: Serialized


class Checkpoint(NamedTuple):
    ns: str
    id: str
    parent: str | None
    fields: dict[str, Any]  # All but the channels' values.
    metadata: dict[str, Any]
    values: dict[str, Serialized]
    writes: list[Write]


def export(database: Database, layout: Layout) -> Iterator[Original]:
    """Yield each conversation that has a checkpoint or an item.

    A thread's checkpoints are read before the values that they refer to, so a writer cannot leave it torn.
    """
    first, is_thread = layout.tables[0], kind(layout) == "thread"
    listed = first if is_thread else layout.tables[1]
    keys = database.query(f"SELECT DISTINCT {database.as_text(listed.field(layout.key))} FROM {listed.sql} ORDER BY 1")
    for key in (key for (key,) in keys if key is not None):
        tables = {
            table.name: database.rows(database.query, table, database.equals(table.field(layout.key), key))
            for table in layout.tables
        }
        if not tables[listed.name]:
            continue
        try:
            content = _thread(tables) if is_thread else _session(tables)
        except InvalidInput as error:
            yield Original(key, problem=str(error))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            yield Original(key, problem="A row of it is damaged, or in a form that unghost does not know.")
        else:
            field = ".".join(layout.subject.path) if layout.subject else ""
            yield Original(key, content, [each.metadata for each in content] if is_thread else [], field)


def kind(layout: Layout) -> str:
    """Say what the records are: `thread`, `session`, or nothing for the rows of a table."""
    return "" if layout.read is None else "thread" if layout.read is conversations.thread else "session"


def _session(tables: Mapping[str, list[Row]]) -> list[Any]:
    _, rows, *_ = tables.values()
    if {row["branch_id"] for row in tables.get("message_structure", ())} - {"main"}:
        raise InvalidInput("The session has branches, which UnghostSession does not keep.")
    items = [json.loads(row["message_data"]) for row in sorted(rows, key=lambda row: row["id"])]
    if not all(isinstance(item, dict) for item in items):
        raise TypeError
    return items


def _thread(tables: Mapping[str, list[Row]]) -> list[Checkpoint]:
    """Return the checkpoints, oldest first. A write without its checkpoint is left out, as no saver returns it."""
    rows, writes = next(iter(tables.values())), defaultdict[tuple[str, str | None], list[Write]](list)
    for row in (*tables.get("writes", ()), *tables.get("checkpoint_writes", ())):
        value = _serialized(row["type"], row.get("blob", row.get("value")))
        write = Write(row["task_id"], row.get("task_path") or "", row["idx"], row["channel"], value)
        writes[row["checkpoint_ns"], row["checkpoint_id"]].append(write)
    blobs = {(row["checkpoint_ns"], row["channel"], row["version"]): row for row in tables.get("checkpoint_blobs", ())}
    found = []
    for row in sorted(rows, key=lambda row: row["checkpoint_id"]):
        ns, parent = row["checkpoint_ns"], row["parent_checkpoint_id"] or None
        if isinstance(row["checkpoint"], dict):
            fields, values = _in_postgres(row["checkpoint"], ns, blobs, writes[ns, parent])
        else:
            fields, values = _in_sqlite(_serialized(row["type"], row["checkpoint"])[1])
        metadata = row["metadata"] if isinstance(row["metadata"], dict) else dict(json.loads(row["metadata"] or "{}"))
        own = sorted(writes[ns, row["checkpoint_id"]])
        found.append(Checkpoint(ns, row["checkpoint_id"], parent, fields, metadata, values, own))
    return found


def _in_sqlite(packed: bytes) -> tuple[dict[str, Any], dict[str, Serialized]]:
    parts = msgspec.msgpack.decode(packed, type=_Fields)
    values = msgspec.msgpack.decode(parts.pop("channel_values"), type=_Fields)
    fields = {name: msgspec.msgpack.decode(part) for name, part in parts.items()}
    return fields, {name: ("msgpack", bytes(value)) for name, value in values.items()}


def _in_postgres(
    fields: dict[str, Any], ns: str, blobs: Mapping[tuple[str, str, str], Row], parents_writes: list[Write]
) -> tuple[dict[str, Any], dict[str, Serialized]]:
    """Return a PostgreSQL checkpoint's fields and values.

    A text or a number is in the checkpoint itself, and any other value in a row of its own.
    """
    inline, versions = fields.pop("channel_values", None) or {}, fields["channel_versions"]
    values = {name: ("msgpack", msgspec.msgpack.encode(value)) for name, value in inline.items()}
    for name, version in versions.items():
        if (row := blobs.get((ns, name, str(version)))) and row["type"] != "empty":
            values[name] = _serialized(row["type"], row["blob"])
    sends = sorted((each for each in parents_writes if each.channel == _SENDS), key=lambda each: each.task_path)
    if sends and fields["v"] < 4:  # PostgresSaver makes this channel as it reads such a checkpoint.
        values[_SENDS] = "msgpack", msgspec.msgpack.encode([msgspec.Raw(each.value[1]) for each in sends])
        versions[_SENDS] = max(versions.values())
    return fields, values


def _serialized(form: str, raw: bytes | None) -> Serialized:
    if form == "json":
        raise InvalidInput("Part of the thread is in the JSON format of an early LangGraph.")
    if form not in _PLAIN:
        raise InvalidInput("Part of the thread is pickled or encrypted, which UnghostSaver does not read.")
    return form, bytes(raw or b"")
