"""The records that make up a thread, and their names. This is a stored format: see docs/how-to/langgraph-saver.md."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import Struct
from msgspec.structs import replace

from unghost import extension
from unghost.errors import DamagedRecord, InvalidInput, StorageError
from unghost.extension import MAX_VALUE_BYTES, Draft
from unghost.integrations.langgraph.config import Address, identifier
from unghost.integrations.langgraph.messages import Extraction, Known, Serialized
from unghost.rules import names

FORMAT = 2
ROOT = "langgraph"
HEADER = "thread"
TALLY = "tally"
KINDS = (HEADER, TALLY, "latest", "checkpoint", "writes", "past", "blob", "message")

Value = Serialized | str  # In place, or the key of the blob that holds it.
Write = tuple[str, str, Value]  # Task, channel and value.

_T = TypeVar("_T")

_MOST_IN_PLACE = 1024  # A blob costs a key, and saves writing the value again with each checkpoint.
_MOST_IN_A_BLOB = MAX_VALUE_BYTES // 4 * 3 - 1024  # Base64, and room for the name of the type.


class Header(Struct, frozen=True, omit_defaults=True):
    format: int
    thread_id: str
    life: str  # Random. It tells this thread from a forgotten one that had the same id.
    lined: bool = False  # Every checkpoint newer than `ASIDE` is the graph's latest one, or an ancestor of that.


class Tally(Struct, frozen=True, array_like=True):
    count: int  # Of the numbers that messages have had.
    stamp: str  # Random, and new with each count.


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


def namespace(within: names.Namespace, thread_id: str) -> names.Namespace:
    """Return a thread's namespace.

    Its label is ASCII, because the store would take two spellings of one accent for the same label.
    """
    label = quote(thread_id, safe="") or "%"
    return *within, ROOT, label if len(label) <= names.MAX_NAME_BYTES else f"%%{_digest(thread_id)}"


def latest_key(ns: str) -> str:
    return f"latest/{_digest(ns)}"


def checkpoint_key(ns: str, checkpoint_id: str) -> str:
    return f"checkpoint/{_digest(ns, checkpoint_id)}"


def batch_key(ns: str, checkpoint_id: str, number: int) -> str:
    return f"writes/{_digest(ns, checkpoint_id)}/{number}"


def past_key(ns: str, checkpoint_id: str) -> str:
    return f"past/{_digest(ns, checkpoint_id)}"


def message_key(number: int) -> str:
    return f"message/{number:012}"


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
    """Hash the parts of a key, since a subgraph's checkpoint_ns grows with its depth and a key may not."""
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


# Turning a step into drafts. The serializer calls the user's classes, so that runs before the home is locked.


class Step(NamedTuple):
    """A checkpoint whose parts are serialized. `values` lacks those that it is expected to inherit."""

    saved: Saved
    values: dict[str, Serialized]

    @classmethod
    def of(
        cls,
        serde: SerializerProtocol,
        at: Address,
        checkpoint: Checkpoint,
        metadata: Mapping[str, Any],
        new: set[str],
        known: Known,
    ) -> "Step":
        rest = {name: part for name, part in checkpoint.items() if name not in ("channel_values", "channel_versions")}
        saved = Saved(
            at.ns,
            identifier(checkpoint["id"], "checkpoint's id"),
            at.checkpoint_id,
            _run_id(metadata),
            serde.dumps_typed(rest),
            serde.dumps_typed(metadata),
            checkpoint["channel_versions"],
            {},
            list(metadata.get("counters_since_delta_snapshot") or ()),
        )
        given = checkpoint["channel_values"]
        return cls(saved, {name: known.serialized(serde, given[name]) for name in given if name in new})


class Pending(NamedTuple):
    """One call of `put_writes`, serialized. It has yet to get its number."""

    batch: Batch
    subjects: tuple[str, ...]
    since: int | None = None

    @classmethod
    def of(
        cls,
        serde: SerializerProtocol,
        writes: Sequence[tuple[str, Any]],
        task: tuple[str, str],
        metadata: Mapping[str, Any],
        subjects: tuple[str, ...],
    ) -> "Pending":
        packed: list[tuple[int, str, Value]] = [
            (WRITES_IDX_MAP.get(name, at), name, serde.dumps_typed(value)) for at, (name, value) in enumerate(writes)
        ]
        ids = identifier(task[0], "task_id"), identifier(task[1], "task_path")
        return cls(Batch(*ids, _run_id(metadata), packed), subjects)


class Packer:
    """Moves the messages and the large values of one transaction into records of their own."""

    def __init__(self, within: names.Namespace, messages: Extraction) -> None:
        self.messages, self._namespace = messages, within
        self._blobs: list[Draft] = []

    def checkpoint(self, step: Step, inherited: Mapping[str, Value]) -> Draft:
        values = {name: self._value(name, value, is_state=True) for name, value in step.values.items()}
        saved = replace(step.saved, values={**inherited, **values})
        return draft(checkpoint_key(saved.ns, saved.id), saved, self._namespace)

    def batch(self, key: str, pending: Pending) -> Draft:
        writes = [(at, name, self._value(name, value, is_state=False)) for at, name, value in pending.batch.writes]
        return draft(key, replace(pending.batch, writes=writes), self._namespace).changed(since=pending.since)

    def others(self) -> list[Draft]:
        """Return the drafts of what was moved out."""
        try:
            new = [draft(message_key(n), each, self._namespace) for n, each in sorted(self.messages.new.items())]
        except InvalidInput:
            raise InvalidInput("A message is too large: a record holds 16 MiB. The step was not saved.") from None
        return new + self._blobs

    def _value(self, channel: str, value: Value, *, is_state: bool) -> Value:
        assert not isinstance(value, str)
        serialized = self.messages.value(value, channel, is_state=is_state)
        if len(serialized[1]) <= _MOST_IN_PLACE:
            return serialized
        if len(serialized[1]) > _MOST_IN_A_BLOB:
            raise InvalidInput(
                "A channel's value is too large: a record holds 16 MiB, which is just under 12 MiB of serialized "
                "state, besides its messages. It was not saved."
            )
        key = f"blob/{os.urandom(16).hex()}"
        self._blobs.append(draft(key, serialized, self._namespace))
        return key


def _run_id(metadata: Mapping[str, Any]) -> str | None:
    return None if metadata.get("run_id") is None else identifier(metadata["run_id"], "run_id")


ASIDE = f"latest/{_digest()}"  # The id of the newest checkpoint that is a subgraph's, or that a fork left behind.
