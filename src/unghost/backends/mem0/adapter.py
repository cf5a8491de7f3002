"""The back end. A key at the root is a memory id, and a value is the memory's text."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends.mem0 import doubts, erasure, values
from unghost.backends.mem0.erasure import Parts
from unghost.backends.mem0.values import CONVERSATIONS, DELETED, MISSING
from unghost.backends.mem0.vectors import Point
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces, words_in
from unghost.rules.contract import Contract
from unghost.scan.model import Token

# Local Qdrant is not safe for threads, and back ends on one folder share its client.
LOCK = threading.RLock()


class Mem0:
    """mem0 on a vector store whose files and replicas cannot be seen from here."""

    name = "mem0"
    forms = ("row", "vector", "history", "message", "entity")
    contract = Contract()

    def __init__(self, parts: Parts, identity: str, dimensions: int | None, embed: Callable[[str], Any]) -> None:
        self.identity = identity
        self._parts, self._dimensions, self._embed = parts, dimensions, embed
        self.owned = ExitStack()  # What `close` closes.

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        with LOCK:
            if namespace == CONVERSATIONS:
                return [message.content for message in self._parts.history.conversations().get(key, [])] or None
            point = self._parts.memories.get(values.id_of(key, namespace))
        return None if point is None or values.expired(point) else point.text

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        """Write a memory. Like mem0's `update`, this keeps the owner and metadata that the value does not replace."""
        if namespace == CONVERSATIONS:
            raise InvalidInput("mem0's messages can be read and forgotten, but not written.")
        fields, vector = values.unpack(value, self._dimensions)
        vector = vector or values.checked(self._embed(fields["data"]), self._dimensions)
        if not values.is_id(key, namespace):
            fields[values.NAME_FIELD] = values.encode_name(key, namespace)
        with LOCK:
            self._put(values.id_of(key, namespace), fields, vector)

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, records: Sequence[Name]) -> None:
        ids = {values.id_of(key, namespace) for namespace, key in records if namespace != CONVERSATIONS}
        with LOCK:
            erasure.forget(self._parts, ids, {key for namespace, key in records if namespace == CONVERSATIONS})

    def native_forget(self, key: str, namespace: Namespace) -> None:
        """Delete a memory as `Memory.delete` does, without its telemetry.

        A whole `Memory` would need an LLM's API key.
        """
        memory = object.__new__(extras.require("mem0", "mem0").Memory)
        memory.vector_store, memory.db, memory._entity_store = self._parts.memories, self._parts.history, None
        with LOCK:
            if point := self._parts.memories.get(values.id_of(key, namespace)):
                memory._delete_memory(point.id, point)

    def canonical(self, key: str, namespace: Namespace) -> Name:
        if not values.is_id(key, namespace):
            return namespace, key
        with LOCK:
            point = self._parts.memories.get(key.lower())
        return values.name_of(key.lower(), point.payload if point else {})

    def keys(self, namespace: Namespace) -> list[Name]:
        """List the records at or below a namespace.

        That includes the memories that mem0 deleted, which live on in its history.
        """
        with LOCK:
            stored = {point.id: point.payload for point in self._parts.memories.all()}
            stored = {memory_id: {} for memory_id in self._parts.history.deleted_ids()} | stored
            found = [(CONVERSATIONS, scope) for scope in self._parts.history.conversations()]
        listed: list[Name] = [*(values.name_of(*record) for record in stored.items()), *found]
        return [name for name in listed if name[0][: len(namespace)] == namespace] + self._unstored(namespace)

    def keys_of(self, subject: str) -> list[Name]:
        """List a user's memories and conversations, and the deleted memories that an entity of theirs still names."""
        subject = subject.strip()  # As mem0 does before it stores one.
        with LOCK:
            stored, entities = self._parts.memories.all(), self._parts.entities.all()
            scopes = self._parts.history.conversations()
        found = [values.name_of(*point) for point in stored if values.user_of(point) == subject]
        linked = {memory_id for entity in entities if values.user_of(entity) == subject for memory_id in entity.links}
        found += [((), memory_id) for memory_id in sorted(linked - {point.id for point in stored})]
        return found + [(CONVERSATIONS, s) for s in scopes if values.parse_scope(s).get("user_id") == subject]

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        """Yield the memories at or below a namespace, and no saved messages.

        A message can quote a memory that was deleted, and no forget of a copy would find it.
        """
        pages = self._parts.memories.pages()
        while True:
            with LOCK:
                if (page := next(pages, None)) is None:
                    return
                vectors = self._parts.memories.vectors([point.id for point in page]) if page else {}
            lines = (values.exported(point, vectors.get(point.id)) for point in page)
            yield from (line for line in lines if line["namespace"][: len(namespace)] == namespace)

    def traces(self, key: str, namespace: Namespace) -> Traces:
        with LOCK:
            if namespace == CONVERSATIONS:
                return Traces(values.conversation_texts(key, self._parts.history.conversations()))
            memory_id = values.id_of(key, namespace)
            point, changes = erasure.find(self._parts, [memory_id])[memory_id]
            texts = values.texts(point, changes) or self._derived(memory_id)
            return Traces(texts, list(self._parts.memories.vectors([memory_id]).values()))

    def live_traces(self) -> list[Traces]:
        """Return the traces of the memories, their entities and the sessions.

        `remains` tells of any that gives a forgotten memory away.
        """
        with LOCK:
            stored = {point.id: point for point in self._parts.memories.all()}
            changes, vectors = self._parts.history.changes(stored), self._parts.memories.vectors(list(stored))
            entities = [entity for entity in self._parts.entities.all() if not stored.keys().isdisjoint(entity.links)]
            vectors |= self._parts.entities.vectors([entity.id for entity in entities]) if entities else {}
            sessions = self._parts.history.conversations()
        texts = {
            key: [key, *values.texts(point, changes[key]), *words_in(point.payload)] for key, point in stored.items()
        }
        texts |= {entity.id: [entity.text] for entity in entities}
        return [Traces(words, [vectors[key]] if key in vectors else []) for key, words in texts.items()] + [
            Traces([scope, *values.parse_scope(scope).values(), *(str(message.content) for message in said)])
            for scope, said in sessions.items()
        ]

    def tokens(self, key: str, namespace: Namespace, subject: str) -> list[Token] | None:
        if subject:
            return [Token((subject.strip(),)), Token((values.scope_field("user_id", subject.strip()),))]
        if key:
            return [Token((key if namespace == CONVERSATIONS else values.id_of(key, namespace),))]
        return [] if namespace in (CONVERSATIONS, DELETED, MISSING) else None

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        if namespace == CONVERSATIONS:
            return ["message"] if self.read(key, namespace=namespace) else []
        memory_id = values.id_of(key, namespace)
        with LOCK:
            found = {form for form, _ in erasure.kept_for_others(self._parts, memory_id)}
            found |= {"row", "vector"} if self._parts.memories.get(memory_id) else set()
            found |= {"history"} if self._parts.history.changes([memory_id])[memory_id] else set()
            found |= {"entity"} if self._parts.entities.linked_to([memory_id]) else set()
        return [form for form in self.forms if form in found]

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        with LOCK:
            if subject:
                return list(doubts.about_subject(self._parts, subject.strip()))
            if key:
                return list(doubts.about_memory(self._parts, values.id_of(key, namespace)))
            return list(doubts.about_namespace(self._parts, namespace))

    def subjects(self) -> list[list[str]]:
        with LOCK:
            users = [values.user_of(point) for point in self._parts.memories.all()]
            users += (values.parse_scope(scope).get("user_id") for scope in self._parts.history.conversations())
        return [[user] for user in users if user]

    def files(self) -> list[Path] | None:
        return None

    def purge(self) -> None:
        with LOCK:
            erasure.purge(self._parts, ())
        raise BackendError("mem0's history was purged, but only a local Qdrant vector store can be purged from here.")

    def canary(self, text: str) -> dict[str, Any]:
        if self._dimensions is None:
            raise InvalidInput("A probe needs embedding_dims in the embedder's part of the mem0 configuration.")
        return values.canary(text, self._dimensions)

    def close(self) -> None:
        with LOCK:
            self.owned.close()

    def _unstored(self, namespace: Namespace) -> list[Name]:
        if namespace not in (DELETED, MISSING):
            return []
        with LOCK:
            deleted, missing = erasure.unstored(self._parts)
            missing -= {point.id for point in self._parts.memories.in_other_collections(missing)}
        return [((), memory_id) for memory_id in sorted(deleted if namespace == DELETED else missing)]

    def _derived(self, memory_id: str) -> list[str]:
        """Return the texts of the messages and entities that outlived a memory.

        They are all that there is to look for once the memory and its history are gone.
        """
        kept = [text for _, text in erasure.kept_for_others(self._parts, memory_id)]
        return kept + [entity.text for entity in self._parts.entities.linked_to([memory_id])]

    def _put(self, memory_id: str, fields: dict[str, Any], vector: list[float]) -> None:
        old = self._parts.memories.get(memory_id)
        if old is None and values.is_derived(memory_id) and values.NAME_FIELD not in fields:
            # With the record gone, `canonical` cannot tell which quarantined key this id stands for.
            raise InvalidInput("This id stands for a key that is not stored. Write the key itself.")
        now = datetime.now(UTC).isoformat()
        payload = {"created_at": now, "role": "user", **(old.payload if old else {}), **fields, "updated_at": now}
        if old and values.expired(old) and "expiration_date" not in fields:
            del payload["expiration_date"]  # Or the new text could never be read.
        self._parts.memories.put(Point(memory_id, payload), vector)
        change = (old.text, fields["data"], "UPDATE") if old else (None, fields["data"], "ADD")
        noted = {column: payload.get(column) for column in ("created_at", "updated_at", "actor_id", "role")}
        self._parts.history.add_history(memory_id, *change, **noted)


class LocalMem0(Mem0):
    """mem0 on a local Qdrant folder, whose lock keeps every other client out."""

    # mem0 has no sweeper, and keeps a deleted text for ever.
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)
    folder: Path
    collection: str

    def origin(self) -> Origin:
        return Origin(kind="mem0", address=str(self.folder), part=self.collection, folder=self.folder)

    def replicas(self) -> list[Replica]:
        return []

    def files(self) -> list[Path] | None:
        beside = (Path(f"{self._parts.history.path}{suffix}") for suffix in ("", "-journal", "-wal", "-shm"))
        return [self.folder, *(path for path in beside if path.exists())]

    def purge(self) -> None:
        with LOCK:
            erasure.purge(self._parts, self.folder.glob("collection/**/storage.sqlite"))
