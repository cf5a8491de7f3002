"""Turning a step into drafts. The serializer calls the user's classes, so this runs before the home is held."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol

from unghost.errors import InvalidInput
from unghost.integrations.langgraph import thread_format as layout
from unghost.integrations.langgraph.config import Address, identifier
from unghost.integrations.langgraph.thread_format import Batch, Saved, Value
from unghost.store.drafts import Draft
from unghost.store.values import MAX_VALUE_BYTES

_MOST_IN_PLACE = 1024  # A blob costs a key, and saves writing the value again with each checkpoint.
_MOST_IN_A_BLOB = MAX_VALUE_BYTES // 4 * 3 - 1024  # Base64, and room for the name of the type.


class Packer:
    def __init__(self, serde: SerializerProtocol, at: Address) -> None:
        self.blobs: list[Draft] = []
        self._serde = serde
        self._at = at
        self._namespace = layout.namespace(at.thread_id)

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
        return layout.draft(layout.checkpoint_key(saved.ns, saved.id), saved, self._namespace)

    def batch(
        self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str, metadata: Mapping[str, Any]
    ) -> Draft:
        """Its key is set when it is stored."""
        packed = [(WRITES_IDX_MAP.get(name, at), name, self._value(value)) for at, (name, value) in enumerate(writes)]
        batch = Batch(identifier(task_id, "task_id"), identifier(task_path, "task_path"), _run_id(metadata), packed)
        return layout.draft("writes", batch, self._namespace)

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
        self.blobs.append(layout.draft(key, serialized, self._namespace))
        return key


def _run_id(metadata: Mapping[str, Any]) -> str | None:
    return None if metadata.get("run_id") is None else identifier(metadata["run_id"], "run_id")
