"""Chroma's engine, below its clients. Embedding functions belong to clients, so none can run or fetch a model here."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unghost import extras
from unghost.backends.chroma import layout

Record = dict[str, Any]  # The `FIELDS` that it has.
FIELDS = ("document", "metadata", "uri", "embedding")


@dataclass(frozen=True)
class Collection:
    api: Any
    model: Any
    folder: Path

    def blank(self) -> bool:
        """Tell from the files whether the collection is empty, without asking the engine.

        Each engine that reads an empty collection writes it a new index, with the unused room taken from the heap. This
        process's heap holds what it has just forgotten, so it must not ask.
        """
        return layout.is_blank(self.folder, self.model.id)

    def call(self, method: str, **arguments: Any) -> Any:
        place = {"tenant": self.model.tenant, "database": self.model.database}
        return getattr(self.api, method)(collection_id=self.model.id, **place, **arguments)

    def ids(self, where: dict[str, Any] | None = None) -> list[str]:
        """List the ids that meet `where`.

        It takes one query, since pages by offset skip records when another thread deletes.
        """
        return [] if self.blank() else list(self.call("_get", where=where, include=[])["ids"])

    def get(self, ids: Sequence[str]) -> dict[str, Record]:
        if self.blank():
            return {}
        found = self.call("_get", ids=list(ids), include=[f"{field}s" for field in FIELDS])
        rows = zip(found["ids"], *(found[f"{field}s"] for field in FIELDS), strict=True)
        return {
            flat: {field: part for field, part in zip(FIELDS, parts, strict=True) if part not in (None, {})}
            for flat, *parts in rows
        }

    def metadata(self) -> Iterator[dict[str, Any]]:
        for batch in self._batches(self.ids()):
            yield from filter(None, self.call("_get", ids=batch, include=["metadatas"])["metadatas"])

    def pages(self) -> Iterator[dict[str, Record]]:
        return map(self.get, self._batches(self.ids()))

    def upsert(self, records: dict[str, Record]) -> None:
        columns = {f"{field}s": [record.get(field) for record in records.values()] for field in FIELDS}
        columns["embeddings"] = [np.asarray(vector, np.float32) for vector in columns["embeddings"]]
        self.call("_upsert", ids=list(records), **columns)

    def delete(self, ids: Sequence[str]) -> None:
        for batch in self._batches(list(dict.fromkeys(ids))):
            # A delete logs its ids even if they are not there, which would put back a key that a purge removed.
            if not self.blank() and (present := self.call("_get", ids=batch, include=[])["ids"]):
                self.call("_delete", ids=present)

    def _batches(self, ids: list[str]) -> Iterator[list[str]]:
        size = self.api.get_max_batch_size()
        return (ids[start : start + size] for start in range(0, len(ids), size))


def collection(api: Any, name: str, tenant: str, database: str) -> Collection:
    folder = Path(api.get_settings().persist_directory).resolve()
    return Collection(api, api.get_collection(name, tenant, database), folder)


@contextmanager
def opened(folder: Path) -> Iterator[Any]:
    system = _start(folder)
    try:
        yield _api(system)
    finally:
        system.stop()


class Session:
    """This process's way into one folder, which all of its back ends share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        self._system: Any = None
        self._stamp: object = None

    @contextmanager
    def api(self) -> Iterator[Any]:
        """Yield the API of an engine whose caches are up to date.

        An engine caches its vector indexes, and a stale one would later be saved over another's writes. So this uses
        the application's engine if it has one, and else restarts its own after anyone else wrote.
        """
        with self._lock:
            theirs = _application_system(self.folder)
            if theirs or self._stamp != layout.stamp(self.folder):
                self.stop()
            if not theirs and not self._system:
                self._system = _start(self.folder)
            try:
                yield _api(theirs or self._system)
            finally:
                self._stamp = layout.stamp(self.folder)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        with self._lock:
            self.stop()
            yield

    def stop(self) -> None:
        with self._lock:
            system, self._system = self._system, None
            if system:
                system.stop()


_sessions: weakref.WeakValueDictionary[Path, Session] = weakref.WeakValueDictionary()
_sessions_lock = threading.Lock()


def session(folder: Path) -> Session:
    with _sessions_lock:
        return _sessions.setdefault(folder, Session(folder))


def _start(folder: Path) -> Any:
    """Start an engine on a folder without a client.

    A client would register its settings and make an application's later client fail.
    """
    config = extras.require("chromadb.config", "chroma")
    [(digits,)] = layout.query(folder, "SELECT max(length(hash)) FROM migrations")
    # All that could reach the network is spelled out, or the environment and `.env` would decide it.
    settings = config.Settings(
        chroma_api_impl="chromadb.api.rust.RustBindingsAPI",
        is_persistent=True,
        persist_directory=str(folder),
        anonymized_telemetry=False,
        chroma_otel_collection_endpoint="",
        chroma_otel_granularity=None,
        migrations="validate",  # Upgrading the folder could lock its application out.
        migrations_hash_algorithm="sha256" if digits == 64 else "md5",
    )
    system = config.System(settings)
    _api(system)
    system.start()
    return system


def _api(system: Any) -> Any:
    return system.instance(extras.require("chromadb.api", "chroma").ServerAPI)


def _application_system(folder: Path) -> Any:
    clients = extras.require("chromadb.api.shared_system_client", "chroma").SharedSystemClient
    for path, system in list(clients._identifier_to_system.items()):  # noqa: SLF001
        if system.settings.is_persistent and Path(path).resolve() == folder:
            return system
    return None
