"""The records that make up a thread, and their names. This is a stored format: see docs/langgraph-saver.md."""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from unghost.errors import DamagedRecord, StorageError
from unghost.store import drafts, names
from unghost.store.drafts import Draft

FORMAT = 1
ROOT = "langgraph"
HEADER = "thread"
KINDS = (HEADER, "latest", "checkpoint", "writes", "past", "blob")

Serialized = tuple[str, bytes]  # What LangGraph's serializer returns.
Value = Serialized | str  # In place, or the key of the blob that holds it.
Write = tuple[str, str, Value]  # Task, channel and value.

_T = TypeVar("_T")


class Header(Struct, frozen=True):
    format: int
    thread_id: str
    life: str  # Random. It tells this thread from a forgotten one that had the same id.


class Saved(Struct, frozen=True):
    """A checkpoint. `rest` is all of it but its channels' versions and values."""

    ns: str
    id: str
    parent: str | None
    run_id: str | None
    rest: Serialized
    metadata: Serialized
    versions: dict[str, str | int | float]
    values: dict[str, Value]
    deltas: list[str]  # The channels that the metadata shows to be DeltaChannels.


class Batch(Struct, frozen=True):
    """One call of `put_writes`. A write is its index, its channel and its value."""

    task_id: str
    task_path: str
    run_id: str | None
    writes: list[tuple[int, str, Value]]


class History(Struct):
    """What rebuilds one DeltaChannel: its last snapshot, and the writes since, oldest first."""

    seed: Value | None
    writes: list[Write]


Past = dict[str, History]  # It stands in for a deleted checkpoint whose child was kept.


def namespace(thread_id: str) -> names.Namespace:
    """In ASCII, because the store would take two spellings of one accent for the same label."""
    label = quote(thread_id, safe="") or "%"
    return ROOT, label if len(label) <= names.MAX_NAME_BYTES else f"%%{_digest(thread_id)}"


def latest_key(ns: str) -> str:
    return f"latest/{_digest(ns)}"


def checkpoint_key(ns: str, checkpoint_id: str) -> str:
    return f"checkpoint/{_digest(ns, checkpoint_id)}"


def batch_key(ns: str, checkpoint_id: str, number: int) -> str:
    return f"writes/{_digest(ns, checkpoint_id)}/{number}"


def past_key(ns: str, checkpoint_id: str) -> str:
    return f"past/{_digest(ns, checkpoint_id)}"


def kind(key: str) -> str:
    return key.partition("/")[0]


def blob_keys(values: Iterable[Value | None]) -> set[str]:
    return {value for value in values if isinstance(value, str)}


def draft(key: str, content: object, within: names.Namespace) -> Draft:
    return drafts.unembedded(drafts.draft(key, msgspec.to_builtins(content), within))


def parse(value: Any, shape: type[_T]) -> _T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError:
        pass  # Raised below, so that no context quotes the record.
    raise DamagedRecord(f"A record under the namespace '{ROOT}' was not written by UnghostSaver.")


def parse_header(value: Any) -> Header:
    if isinstance(value, dict) and isinstance(found := value.get("format"), int) and found > FORMAT:
        raise StorageError(f"The thread is in format {found}, and this unghost reads format {FORMAT}. Upgrade it.")
    return parse(value, Header)


def _digest(*parts: str) -> str:
    """A subgraph's checkpoint_ns grows with its depth, and a key may not."""
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]
