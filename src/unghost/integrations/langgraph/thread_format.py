"""The records that make up a thread, and their names. This is a stored format: see docs/how-to/langgraph-saver.md."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import Struct

from unghost import extension
from unghost.errors import DamagedRecord, InvalidInput, StorageError
from unghost.extension import MAX_VALUE_BYTES, Draft
from unghost.integrations.langgraph.config import Address, identifier
from unghost.rules import names

FORMAT = 1
ROOT = "langgraph"
HEADER = "thread"
KINDS = (HEADER, "latest", "checkpoint", "writes", "past", "blob")

Serialized = tuple[str, bytes]  # What LangGraph's serializer returns.
Value = Serialized | str  # In place, or the key of the blob that holds it.
Write = tuple[str, str, Value]  # Task, channel and value.

_T = TypeVar("_T")

_MOST_IN_PLACE = 1024  # A blob costs a key, and saves writing the value again with each checkpoint.
_MOST_IN_A_BLOB = MAX_VALUE_BYTES // 4 * 3 - 1024  # Base64, and room for the name of the type.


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
    return extension.draft(key, msgspec.to_builtins(content), within, embed=False)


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


# Turning a step into drafts. The serializer calls the user's classes, so this runs before the home is locked.


class Packer:
    def __init__(self, serde: SerializerProtocol, at: Address) -> None:
        self.blobs: list[Draft] = []
        self._serde = serde
        self._at = at
        self._namespace = namespace(at.thread_id)

    def checkpoint(
        self, checkpoint: Checkpoint, metadata: Mapping[str, Any], new_versions: ChannelVersions, parent: Saved | None
    ) -> Draft:
        versions = checkpoint["channel_versions"]
        inherited = parent.versions if parent else {}
        same = {name for name in versions if name not in new_versions and inherited.get(name) == versions[name]}
        values = {name: value for name, value in parent.values.items() if name in same} if parent else {}
        values |= {name: self._value(value) for name, value in checkpoint["channel_values"].items() if name not in same}
        rest = {name: part for name, part in checkpoint.items() if name not in ("channel_values", "channel_versions")}
        saved = Saved(
            self._at.ns,
            identifier(checkpoint["id"], "checkpoint's id"),
            self._at.checkpoint_id,
            _run_id(metadata),
            self._serde.dumps_typed(rest),
            self._serde.dumps_typed(metadata),
            versions,
            values,
            list(metadata.get("counters_since_delta_snapshot") or ()),
        )
        return draft(checkpoint_key(saved.ns, saved.id), saved, self._namespace)

    def batch(
        self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str, metadata: Mapping[str, Any]
    ) -> Draft:
        """Its key is set when it is stored."""
        packed = [(WRITES_IDX_MAP.get(name, at), name, self._value(value)) for at, (name, value) in enumerate(writes)]
        batch = Batch(identifier(task_id, "task_id"), identifier(task_path, "task_path"), _run_id(metadata), packed)
        return draft("writes", batch, self._namespace)

    def _value(self, value: object) -> Value:
        serialized = self._serde.dumps_typed(value)
        if len(serialized[1]) <= _MOST_IN_PLACE:
            return serialized
        if len(serialized[1]) > _MOST_IN_A_BLOB:
            raise InvalidInput(
                "A channel's value is too large: a record holds 16 MiB, which is just under 12 MiB of serialized "
                "state. It was not saved."
            )
        key = f"blob/{os.urandom(16).hex()}"
        self.blobs.append(draft(key, serialized, self._namespace))
        return key


def _run_id(metadata: Mapping[str, Any]) -> str | None:
    return None if metadata.get("run_id") is None else identifier(metadata["run_id"], "run_id")
