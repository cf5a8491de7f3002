"""The back end for one Chroma collection: reading, writing and forgetting its records, and what one may hold."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import flat_names, owners
from unghost.backends.chroma import engine, layout, purge
from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces, texts_in, words_in
from unghost.rules.contract import Contract

_PAGE = 500

_FLOAT32_MAX = 3.4e38
_LOGGED = "Chroma's log has some of its records that were deleted or replaced, so purge"
_NAMELESS = "Chroma's files keep deleted or replaced records, and its log no longer says which or whose, so purge"


class Chroma:
    name = "Chroma"
    forms = ("row", "text index", "vector", "log")
    # Nothing expires, so no sweeper can renew. Nothing is ever purged unasked.
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)
    tokens = staticmethod(flat_names.tokens)

    def __init__(self, folder: Path, place: tuple[str, str, str], subject: str | None) -> None:
        self.identity = repr(("chroma", str(folder), *place))
        self._folder, self._place, self._subject = folder, place, subject
        self._session = engine.session(folder)

    def read(self, key: str, *, namespace: Namespace = ()) -> engine.Record | None:
        flat = flat_names.join(key, namespace)
        with self._collection() as collection:
            return collection.get([flat]).get(flat)

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        flat = flat_names.join(key, namespace)
        with self._collection() as collection:
            _check_value(value, collection.model.dimension)
            old = collection.get([flat]).get(flat, {})
            # An upsert merges. None removes a field of the metadata, but nothing removes a document or a URI.
            metadata = dict.fromkeys(old.get("metadata", ())) | (value.get("metadata") or {})
            collection.upsert({flat: value | {"metadata": metadata or None}})
            if any(field in old and value.get(field) is None for field in ("document", "uri")):
                collection.delete([flat])
                collection.upsert({flat: value})

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        with self._collection() as collection:
            collection.delete([flat_names.join(key, namespace) for namespace, key in names])

    def native_forget(self, key: str, namespace: Namespace) -> None:
        self.forget(key, namespace=namespace)

    def canonical(self, key: str, namespace: Namespace) -> Name:
        return flat_names.split(flat_names.join(key, namespace))

    def keys(self, namespace: Namespace) -> list[Name]:
        prefix = flat_names.prefix(namespace)
        with self._collection() as collection:
            return [flat_names.split(flat) for flat in collection.ids() if flat.startswith(prefix)]

    def keys_of(self, subject: str) -> list[Name]:
        """List a subject's records, including those that Chroma has deleted, as long as its log has them."""
        if not (field := self._subject):
            raise InvalidInput("To forget a subject, name the metadata field that holds it: add &subject=FIELD.")
        spellings = [each for each in (subject, owners.integer(subject, 64, signed=True)) if each is not None]
        tests = [{field: {test: spelling}} for spelling in spellings for test in ("$eq", "$contains")]
        with self._collection() as collection:
            live, theirs = collection.ids({"$or": tests}), self._logged_for(collection, subject)
            # An id that is live and not listed has passed to somebody else.
            found = live + sorted(theirs - set(collection.ids()) if theirs else ())
            if not found and (known := layout.fields(self._folder, collection.model.id)) and field not in known:
                raise InvalidInput("No record has had the field that &subject= names. Check its spelling.")
        return [flat_names.split(flat) for flat in found]

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        ids = [flat_names.join(key, labels) for labels, key in self.keys(namespace)]
        for start in range(0, len(ids), _PAGE):
            with self._collection() as collection:
                page = collection.get(ids[start : start + _PAGE])
            for flat, record in page.items():
                (labels, key), vector = flat_names.split(flat), record.pop("embedding", None)
                subjects = self._whose(record)
                yield {"namespace": labels, "key": key, "value": record, "vector": vector, "subjects": subjects}

    def origin(self) -> Origin:
        return Origin(kind="chroma", address=str(self._folder), part=repr(self._place), folder=self._folder)

    def replicas(self) -> list[Replica]:
        return []

    def files(self) -> list[Path]:
        return [self._folder]  # A purge works inside it, so whatever an interrupted one left is here too.

    def traces(self, key: str, namespace: Namespace) -> Traces:
        flat = flat_names.join(key, namespace)
        with self._collection() as collection:
            parts = [layout.logged(self._folder, collection.model.id, flat)]
            parts += map(_traces, collection.get([flat]).values())
        texts = dict.fromkeys(text for part in parts for text in part.texts)
        vectors = dict.fromkeys(tuple(vector) for part in parts for vector in part.vectors)
        return Traces(list(texts), list(vectors))

    def live_traces(self) -> Iterator[Traces]:
        for place in layout.collections(self._folder):
            with self._session.api() as api:
                collection = engine.collection(api, *place)
                yield Traces(words_in([place, collection.model.metadata]))
                for page in collection.pages():
                    yield from (_traces(record, flat, *record.get("metadata", ())) for flat, record in page.items())

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        return [] if self.read(key, namespace=namespace) is None else ["row", "vector"]

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        """Say where the files may have records of this key, namespace or subject that no listing names.

        The text index and the vector index keep a deleted record without its id, so a scan for names can miss it.
        """
        if layout.has_nameless_remains(self._folder, by_owner=bool(subject)):
            return [_NAMELESS]
        if key:
            return []
        with self._collection() as collection:
            if subject:
                now = collection.get(sorted(earlier)) if (earlier := self._logged_for(collection, subject)) else {}
                gone = earlier - {flat for flat, record in now.items() if subject in self._whose(record)}
            else:
                logged = layout.logged_ids(self._folder, collection.model.id) - set(collection.ids())
                gone = {flat for flat in logged if flat.startswith(flat_names.prefix(namespace))}
        return [_LOGGED] if gone else []

    def subjects(self) -> list[list[str]]:
        with self._collection() as collection:
            found = list(collection.metadata()) if self._subject else []
        return [[name for name in self._whose({"metadata": each}) if isinstance(name, str)] for each in found]

    def purge(self) -> None:
        with self._session.stopped():
            purge.purge(self._folder)

    def canary(self, text: str) -> engine.Record:
        with self._collection() as collection:
            size = collection.model.dimension
        if size is None:
            raise InvalidInput("The collection has no vectors yet, and a canary would fix their size for good.")
        numbers = random.Random(text)
        # Multiples of 2**-23 are the same in float32.
        return {"document": text, "embedding": [numbers.getrandbits(24) / 2**23 - 1 for _ in range(size)]}

    def close(self) -> None:
        self._session.stop()

    def _whose(self, record: engine.Record) -> list[Any]:
        return owners.subjects(record.get("metadata", {}).get(self._subject))

    def _logged_for(self, collection: engine.Collection, subject: str) -> set[str]:
        log = layout.logged_metadata(self._folder, collection.model.id)
        return {flat for flat, metadata in log if subject in self._whose({"metadata": metadata})}

    @contextmanager
    def _collection(self) -> Iterator[engine.Collection]:
        with self._session.api() as api:
            yield engine.collection(api, *self._place)


def connect(location: Location) -> Chroma:
    location.allow_only(("collection", "tenant", "database", "subject"))
    extras.require("chromadb", "chroma")
    folder, name = location.existing_path(), location.option("collection")
    if not name:
        raise InvalidInput("A chroma URL needs ?collection=NAME.")
    if not (folder / layout.DATABASE).is_file():
        raise InvalidInput(f"The path in the chroma URL is not a folder with a {layout.DATABASE}.")
    place = name, location.option("tenant") or "default_tenant", location.option("database") or "default_database"
    if place not in layout.collections(folder):
        raise InvalidInput("The Chroma folder has no such collection in that tenant and database.")
    return Chroma(folder, place, location.option("subject"))


def _traces(record: engine.Record, *more: str) -> Traces:
    return Traces([*texts_in(record), *more], [record["embedding"]])


def _check_value(value: Any, size: int | None) -> None:
    """Refuse a value that Chroma cannot hold.

    The engine trusts its client to check, and one bad entry in its log stops the whole collection.
    """
    if not isinstance(value, dict) or "embedding" not in value or value.keys() - set(engine.FIELDS):
        raise InvalidInput("A Chroma value is a dict with 'embedding', and optionally 'document', 'metadata', 'uri'.")
    if not _is_vector(value["embedding"], size):
        raise InvalidInput("The embedding must be finite numbers, as many as the collection's other vectors have.")
    if not all(isinstance(value.get(field), str | None) for field in ("document", "uri")):
        raise InvalidInput("A Chroma document or URI must be text.")
    if value.get("metadata") not in (None, {}) and not _is_metadata(value["metadata"]):
        raise InvalidInput("Chroma metadata maps names to texts, numbers, booleans, or lists of one of these.")


def _is_vector(vector: Any, size: int | None) -> bool:
    try:
        return len(vector) == (size or len(vector)) > 0 and all(abs(number) < _FLOAT32_MAX for number in vector)
    except (TypeError, ValueError):
        return False


def _is_metadata(metadata: Any) -> bool:
    try:
        extras.require("chromadb.api.types", "chroma").validate_metadata(metadata)
    except (TypeError, ValueError):
        return False
    return not any(name.startswith("chroma:") or part is None for name, part in metadata.items())
