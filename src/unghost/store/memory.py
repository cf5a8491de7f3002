"""The store's public face. Each call checks its arguments, takes the home, and delegates."""

import builtins
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import msgspec

from unghost import disk
from unghost.disk import Location
from unghost.errors import InvalidInput
from unghost.ledger.receipts import Case, Receipt, Ref
from unghost.rules import names
from unghost.rules.durations import Duration, seconds
from unghost.rules.names import NamespaceLike
from unghost.store import drafts, imports, locations, recovery, renewal
from unghost.store.erasure import lineage
from unghost.store.erasure.cases import open_cases
from unghost.store.export import lines
from unghost.store.forget_calls import ForgetCalls
from unghost.store.home import Home
from unghost.store.read import Opened, at_or_below, find, to_record
from unghost.store.records import Finding, ImportResult, Record, SweepResult
from unghost.store.retention import sweep
from unghost.store.search import queries
from unghost.store.write import admit, batches, prefetch, put_all
from unghost.times import checked_clock

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from unghost.guard.migration import BackendImportResult
    from unghost.store.search.embedder import Embedder
    from unghost.store.search.searcher import Searcher

Embed = Location | Callable[[list[str]], Any]


def open(
    home_or_url: Location,
    *,
    keys: Location | None = None,
    embed: Embed | None = None,
    clock: Callable[[], float] = time.time,
    create: bool = True,
) -> "Memory":
    """Open the memory in a folder or at a postgresql:// URL, making it if `create` allows.

    `keys` is another folder for the keys, or a vault+https:// URL.
    `embed` adds search by meaning: "local", a model's folder, or a function from texts to vectors.
    """
    where, now, embedder = locations.locate(home_or_url, keys), checked_clock(clock), None
    if embed is not None:
        from unghost.store.search.embedder import Embedder  # NumPy doubles the time that `import unghost` takes.

        embedder = Embedder(embed)
    return Memory(Home(where, now, create=create), embedder)


class Memory(ForgetCalls):
    """Agent memory whose forget destroys the record's key. Get one from `unghost.open`.

    Threads may share it, and several processes may open one home.
    """

    def __init__(self, home: Home, embedder: "Embedder | None" = None) -> None:
        self._home = home
        self._embedder = embedder
        self._searcher: Searcher | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._home.close()
        self._searcher = None

    # Writing

    def write(
        self,
        key: str,
        value: Any,
        *,
        namespace: NamespaceLike = (),
        ttl: Duration | None = None,
        subjects: Iterable[str] = (),
        derived_from: Iterable[Ref] | None = None,
        vector: "ArrayLike | None" = None,
        if_version: int | None = None,
        since: int | None = None,
    ) -> Ref:
        """Store a JSON value durably. It replaces the old one, and keeps its subjects and its expiry.

        Forgetting or redacting a record in `derived_from` forgets this one too.
        `if_version` requires a live record of that version. `since` takes a `mark()`, and refuses
        the write if its key, namespace or a subject was forgotten after it.
        """
        draft = drafts.draft(
            key,
            value,
            namespace,
            subjects,
            ttl,
            vector=vector,
            if_version=if_version,
            since=since,
            derived_from=derived_from,
        )
        return self._put(self._embedded([draft]))[0]

    def write_many(
        self,
        items: Iterable[Mapping[str, Any] | tuple[str, Any]],
        *,
        namespace: NamespaceLike = (),
        ttl: Duration | None = None,
        subjects: Iterable[str] = (),
        since: int | None = None,
    ) -> list[Ref]:
        """Store all of the items or none. Each is a dict of `write`'s arguments, or a (key, value) pair."""
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise InvalidInput("write_many takes a list of dicts or of (key, value) pairs.")
        shared = {"namespace": namespace, "ttl": ttl, "subjects": names.subjects(subjects), "since": since}
        checked = []
        for number, item in enumerate(items, 1):
            try:
                checked.append(drafts.from_item(item, shared))
            except InvalidInput as error:
                raise InvalidInput(f"Item {number}: {error} Nothing was written.") from None
        return self._put(self._embedded(checked))

    def import_file(self, source: Location | BinaryIO, *, namespace: NamespaceLike = ()) -> ImportResult:
        """Import JSON lines under a namespace, all or none. It skips those that name something forgotten."""
        if not isinstance(source, str | os.PathLike):
            if not hasattr(source, "readinto"):
                raise InvalidInput("import_file takes a path, or a file that was opened in binary mode.")
            with self._home.exclusive() as storage:
                return imports.import_lines(storage, source, names.namespace(namespace))
        try:
            with builtins.open(disk.checked_path(source, "The source"), "rb") as file:
                return self.import_file(file, namespace=namespace)
        except OSError as error:
            raise InvalidInput(f"Cannot read {os.fspath(source)}: {error.strerror}.") from None

    def import_backend(
        self,
        backend: Any,
        *,
        namespace: NamespaceLike = (),
        only: NamespaceLike = (),
        vectors: bool = True,
        subjects: Callable[[tuple[str, ...], str, Any], Iterable[str]] | None = None,
    ) -> "BackendImportResult":
        """Copy another store's records, or `only` a namespace of them, to under `namespace`: all or none.

        `subjects` is given each record's namespace in the store, key and value, and says whom it is about.
        """
        from unghost.guard import migration  # The one import from above: the guard knows the stores and their ghosts.

        source = migration.Source(backend, namespace, only, vectors=vectors, subjects=subjects)
        return migration.move_in(self._home, source)

    def mark(self) -> int:
        """The present, to pass as `since` to a write that may land late."""
        with self._home.exclusive() as storage:
            return storage.journal.state().position

    def _put(self, checked: list[drafts.Draft]) -> list[Ref]:
        with self._home.exclusive(prefetch=partial(prefetch, checked)) as storage, storage.transaction() as allocation:
            if sources := lineage.sources_of(storage, checked):
                checked = [lineage.inheriting(draft, sources) for draft in checked]
            for batch in batches(checked):
                admit(storage, batch)
            refs = put_all(storage, allocation, checked)
            if sources:
                lineage.link(storage, allocation, zip(checked, refs, strict=True), sources)
            self._home.release_on_commit(storage)
            return refs

    def _embedded(self, checked: list[drafts.Draft], texts: Sequence[str] | None = None) -> list[drafts.Draft]:
        return self._embedder.embedded(checked, texts) if self._embedder else checked

    def _embed(self, texts: Sequence[str]) -> list[Any] | None:
        import numpy as np

        return [np.frombuffer(each, "<f4") for each in self._embedder.vectors(texts)] if self._embedder else None

    def _held(self) -> AbstractContextManager[None]:
        return self._home.keep_locked()

    # Reading

    def read(self, key: str, *, namespace: NamespaceLike = ()) -> Any:
        """The value, or None."""
        opened = self._find(key, namespace)
        return msgspec.json.decode(opened.payload.value) if opened else None

    def get(self, key: str, *, namespace: NamespaceLike = ()) -> Record | None:
        opened = self._find(key, namespace)
        return to_record(opened.row, opened.payload) if opened else None

    def records(self, namespace: NamespaceLike = ()) -> list[Record]:
        """Every live record at or below the namespace, in order of namespace and key."""
        labels = names.namespace(namespace)
        return self._home.read(lambda storage: at_or_below(storage, labels))

    def search(
        self,
        query: str | None = None,
        *,
        vector: "ArrayLike | None" = None,
        namespace: NamespaceLike = (),
        subject: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int | None = 10,
    ) -> list[Record]:
        """The best records at or below the namespace, each with a `score`.

        A query is matched by keywords, and with an embedder by meaning too. With neither a query nor a
        vector, the most recently written come first. `filter` names fields, as in {"n": {"$gt": 2}}.
        """
        from unghost.store.search.searcher import Searcher

        asked = queries.query(query, vector, namespace, subject, filter, limit)
        searcher = self._searcher = self._searcher or Searcher(self._home)
        return searcher.search(asked, self._embedder)

    def export(self, *, subject: str | None = None, namespace: NamespaceLike = ()) -> list[dict[str, Any]]:
        """Records as import lines. Those that only a legal hold keeps are among them, with "held": True."""
        person, labels = names.optional_name(subject, "The subject"), names.namespace(namespace)
        with self._home.exclusive() as storage:
            return lines(storage, person, labels)

    def _find(self, key: str, namespace: NamespaceLike) -> Opened | None:
        name, labels = names.name(key, "The key"), names.namespace(namespace)
        opened = self._home.peek(lambda storage: find(storage, name, labels))
        return renewal.note_read(self._home, opened) if opened else None

    # Retention

    def renew(self, key: str, ttl: Duration | None, *, namespace: NamespaceLike = ()) -> bool:
        """Make a live record expire `ttl` from now, or with None never. Returns False on a miss."""
        name, labels = names.name(key, "The key"), names.namespace(namespace)
        lifetime = None if ttl is None else seconds(ttl, "The ttl")
        with self._home.exclusive() as storage:
            return renewal.renew(storage, name, labels, lifetime)

    def sweep(self) -> SweepResult:
        """Destroy the keys of expired records, and judge the open cases again."""
        with self._removing() as storage:
            return sweep.sweep(storage)

    # Evidence and upkeep

    def cases(self) -> list[Case]:
        """The forgets that are not complete, oldest first."""
        with self._home.exclusive() as storage:
            return list(open_cases(storage))

    def receipts(self, reference: str | None = None) -> list[Receipt]:
        """Every receipt, or those with one reference, oldest first."""
        wanted = names.optional_name(reference, "The reference")
        with self._home.exclusive() as storage:
            return list(storage.journal.receipts(wanted))

    def _receipt(self, receipt_id: str) -> Receipt | None:
        """The newest receipt of the same forget."""
        wanted = names.name(receipt_id, "The receipt's id")
        return self._home.read(lambda storage: storage.journal.successor_of(wanted))

    def public_key(self) -> str:
        """The PEM key that verifies this home's receipts."""
        return self._home.read(lambda storage: storage.signer.pem())

    def finish_restore(self, *, discard_newer: bool = False) -> list[Receipt]:
        """Accept data that was rolled back. Returns the new receipts of the cases that this changes.

        `discard_newer` destroys the keys of the records that only a newer copy has.
        """
        with self._home.exclusive(thorough=True) as storage:
            return recovery.finish_restore(storage, discard_newer=discard_newer)

    def doctor(self) -> list[Finding]:
        """Replay the whole ledger against the keyring, then check every key, record and receipt."""
        from unghost.store.doctor import examine

        with self._home.exclusive(thorough=True) as storage:
            return examine(storage, self._home.where.keys_at)
