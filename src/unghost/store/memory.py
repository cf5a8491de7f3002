"""`Memory`, the store's public face. Each call checks its arguments, takes the home, and delegates."""

import builtins
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial, wraps
from itertools import count, islice
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self, TypeVar, overload

import msgspec

from unghost import disk
from unghost.disk import Location
from unghost.errors import Error, InvalidInput
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.protocol import Keyring
from unghost.ledger.chain import Entry
from unghost.ledger.receipts import Case, Receipt, Ref, statement_of
from unghost.rules import names
from unghost.rules.durations import Duration, seconds
from unghost.rules.names import NamespaceLike
from unghost.store import drafts, export, imports, locations, namespaces, read, recovery, renewal, write
from unghost.store.attempts.overlay import Batches
from unghost.store.erasure import (
    attribution,
    cases,
    forget,
    holds,
    late_writes,
    layouts,
    left_keys,
    lineage,
    redact,
    select,
)
from unghost.store.erasure.forget import Request
from unghost.store.home import INTERRUPTS, Home, end_blocks
from unghost.store.read import Opened
from unghost.store.records import BackendImportResult, Finding, Hold, ImportResult, Judge, Plan, Record, SweepResult
from unghost.store.retention import sweep
from unghost.store.search import queries, words
from unghost.store.sql import journal
from unghost.store.storage import Storage
from unghost.times import checked_clock

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from unghost.store.about.ranking import Vectors
    from unghost.store.erasure import mentions
    from unghost.store.search.embedder import Embedder
    from unghost.store.search.searcher import Searcher

_T = TypeVar("_T")
_M = TypeVar("_M")
Fields = str | Iterable[str | Sequence[str | int]]
Moment = datetime | str | float
Embed = Location | Callable[[list[str]], Any]


def open(
    home_or_url: Location,
    *,
    keys: Location | None = None,
    embed: Embed | None = None,
    clock: Callable[[], float] = time.time,
    create: bool = True,
    languages: Iterable[str] = (),
) -> "Memory":
    """Open the memory in a folder or at a postgresql:// URL, making it if `create` allows.

    `keys` is another folder for the keys, or an s3:// or vault+https:// URL.
    `embed` adds search by meaning: "local", a model's folder, or a function from texts to vectors.
    `languages` names those whose words a search stems besides English, such as ["de", "ru"].
    """
    stemmed = words.languages(languages)
    where, now, embedder = locations.locate(home_or_url, keys), checked_clock(clock), None
    if embed is not None:
        from unghost.store.search.embedder import Embedder  # NumPy doubles the time that `import unghost` takes.

        embedder = Embedder(embed)
    return Memory(Home(where, now, create=create), embedder, stemmed)


def _interruptible(kind: type[_M]) -> type[_M]:
    """Have each public call leave no lock held when it is interrupted, though the caller keeps the traceback."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except INTERRUPTS as error:
                end_blocks(error)
                raise

        return call

    for name, method in list(vars(kind).items()):
        if not name.startswith("_"):
            setattr(kind, name, guarded(method))
    return kind


@_interruptible
class Memory:
    """Agent memory whose forget destroys the record's key. Get one from `unghost.open`.

    Threads may share it, and several processes may open one home.
    """

    def __init__(self, home: Home, embedder: "Embedder | None" = None, languages: tuple[str, ...] = ()) -> None:
        self._home = home
        self._languages = languages
        self._embedder = embedder
        self._searcher: Searcher | None = None
        self._passage_vectors: dict[bytes, bytes] = {}  # Of a search for a fact, until the next forget.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._home.close()
        self._searcher = None
        self._passage_vectors.clear()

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
        `if_version` requires a live record of that version. The write is refused if its key, namespace
        or a subject is forgotten while it is under way, or was since the `mark()` given as `since`.
        """
        with self._writing() as this_write:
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
            return self._put(self._embedded([draft]), this_write)[0]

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
        with self._writing() as this_write:
            with self._waiting():
                for number, item in enumerate(items, 1):
                    try:
                        checked.append(drafts.from_item(item, shared))
                    except InvalidInput as error:
                        raise InvalidInput(f"Item {number}: {error} Nothing was written.") from None
            return self._put(self._embedded(checked), this_write)

    def import_file(
        self, source: Location | BinaryIO, *, namespace: NamespaceLike = (), subjects: Iterable[str] = ()
    ) -> ImportResult:
        """Import JSON lines or a JSON document under a namespace, all or none. It skips what was forgotten.

        Every record gets `subjects`, besides its own.
        """
        if not isinstance(source, str | os.PathLike):
            if not hasattr(source, "readinto"):
                raise InvalidInput("import_file takes a path, or a file that was opened in binary mode.")
            under, turn = names.namespace(namespace), partial(self._home.exclusive, admitting=True)
            with self._writing() as this_write, self._waiting():
                return imports.import_lines(turn, source, under, names.subjects(subjects), this_write)
        try:
            with builtins.open(disk.checked_path(source, "The source"), "rb") as file:
                return self.import_file(file, namespace=namespace, subjects=subjects)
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
        id_from: str | None = None,
    ) -> BackendImportResult:
        """Copy another store's records, or `only` a namespace of them, to under `namespace`: all or none.

        `subjects` is given each record's namespace in the store, key and value, and says whom it is about.
        `id_from` says where the user's id is: `field=NAME`, `namespace=PATTERN` or `key=PATTERN`. That id becomes a
        subject, and takes the place of `{id}` in `namespace`. Threads and sessions get their integration's layout.
        """
        from unghost.guard import migration  # The one import from above: the guard knows the stores and their ghosts.

        source = migration.Source(backend, namespace, only, vectors=vectors, subjects=subjects, id_from=id_from)
        return migration.move_in(self, source)

    def mark(self) -> int:
        """Return a mark of the present, to pass as `since` to a write that may land late."""
        return self._home.still(lambda storage: storage.journal.state().position)

    def _writing(self, *, reads_first: bool = False) -> late_writes.Writing:
        """Begin a write, which will not outlive any forget from now on."""
        return late_writes.Writing(late_writes.Write(self._home.where.data_at, reads_first=reads_first))

    def _waiting(self) -> AbstractContextManager[None]:
        """Mark the write, and then run the caller's code, which may take any time."""
        self._home.mark_writes()
        return late_writes.callers_code()

    def _put(
        self, checked: list[drafts.Draft], this_write: late_writes.Write, *, unattributed: bool = False
    ) -> list[Ref]:
        """Store drafts in one transaction, unless a block or a later forget refuses one, and record their lineage.

        `unattributed` is for an integration that was not told whose they are.
        """
        claimed = layouts.claimed(checked)

        def put(storage: Storage) -> list[Ref]:
            checked = claimed
            with storage.transaction() as allocation:
                if sources := lineage.sources_of(storage, checked):
                    checked = [lineage.inheriting(draft, sources) for draft in checked]
                refs, batches = [], Batches(storage) if len(checked) > 1 else None
                for batch in write.batches(checked):
                    with batches.of(batch) if batches else nullcontext(storage) as ahead:
                        write.admit(ahead, batch)
                        late_writes.refuse_overtaken(ahead, this_write, batch)
                        refs += write.put_all(ahead, allocation, batch)
                if unattributed:
                    attribution.note(storage, allocation, {draft.namespace for draft in checked if not draft.subjects})
                if sources:
                    lineage.link(storage, allocation, zip(checked, refs, strict=True), sources)
                self._home.release_on_commit(storage)
                return refs

        return self._home.change(put, claimed)

    def _embedded(self, checked: list[drafts.Draft], texts: Sequence[str] | None = None) -> list[drafts.Draft]:
        """Give each draft a vector, if there is an embedder. This runs before the lock is taken."""
        if self._embedder is None:
            return checked
        with self._waiting():
            return self._embedder.embedded(checked, texts)

    # Reading

    def read(self, key: str, *, namespace: NamespaceLike = ()) -> Any:
        """Return the value, or None."""
        opened = self._find(key, namespace)
        return msgspec.json.decode(opened.payload.value) if opened else None

    def get(self, key: str, *, namespace: NamespaceLike = ()) -> Record | None:
        """Return the record with its subjects, version and times, or None."""
        opened = self._find(key, namespace)
        return read.to_record(opened.row, opened.payload) if opened else None

    def records(
        self,
        namespace: NamespaceLike = (),
        *,
        limit: int | None = None,
        after: Record | tuple[NamespaceLike, str] | None = None,
    ) -> list[Record]:
        """List the live records at or below the namespace, in order of namespace and key.

        `after` is the last record of the page before, or its namespace and key. It may have been forgotten since.
        """
        labels, most = names.namespace(namespace), namespaces.checked_limit(limit)
        place = namespaces.checked_place(after)
        return self._home.read_aside(lambda storage: namespaces.page(storage, labels, most, place))

    def count(self, namespace: NamespaceLike = (), *, subject: str | None = None) -> int:
        """Count the live records at or below the namespace, or those of them that name a subject."""
        labels, person = names.namespace(namespace), names.optional_name(subject, "The subject")
        return self._home.read_aside(lambda storage: namespaces.count(storage, labels, person))

    def namespaces(
        self, namespace: NamespaceLike = (), *, limit: int | None = None, after: NamespaceLike = None
    ) -> list[tuple[str, ...]]:
        """List in order the namespaces at or below this one that have a live record of their own."""
        labels, most = names.namespace(namespace), namespaces.checked_limit(limit)
        last = None if after is None else names.namespace(after)
        found = namespaces.having(self._home, labels, lambda name: last is None or name > last, lambda record: True)
        return list(islice(found, most))

    def subjects(
        self, namespace: NamespaceLike = (), *, limit: int | None = None, after: str | None = None
    ) -> list[str]:
        """List in order the subjects of the live records at or below the namespace."""
        labels, most = names.namespace(namespace), namespaces.checked_limit(limit)
        last = names.optional_name(after, "'after'") or ""
        return self._home.read_aside(lambda storage: namespaces.subjects(storage, labels, most, last))

    def search(
        self,
        query: str | None = None,
        *,
        vector: "ArrayLike | None" = None,
        namespace: NamespaceLike = (),
        subject: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int | None = 10,
        min_similarity: float | None = None,
        neighbours: bool = False,
        rerank: queries.Rerank | None = None,
    ) -> list[Record]:
        """Find the best records at or below the namespace, each with a `score`.

        A query is matched by keywords, and with an embedder by meaning too. With neither a query nor a
        vector, the most recently written come first. `filter` names fields, as in {"n": {"$gt": 2}}.
        `min_similarity` is a floor on the cosine. `neighbours` adds a share of the scores of the records that were
        written just before and after. `rerank(query, hits)` returns a score for each hit, or the hits in its order.
        """
        from unghost.store.search.searcher import Searcher

        asked = queries.query(query, vector, namespace, subject, filter, limit)
        searcher = self._searcher = self._searcher or Searcher(self._home, self._languages)
        return searcher.search(queries.ranked(asked, min_similarity, neighbours, rerank), self._embedder)

    def export(
        self, *, subject: str | None = None, namespace: NamespaceLike = (), readable: bool = False
    ) -> list[dict[str, Any]]:
        """Return records as import lines. Those that only a legal hold keeps are among them, with "held": True.

        `readable` is for the person: each conversation is one item with its messages in order. It cannot be imported.
        """
        person, labels = names.optional_name(subject, "The subject"), names.namespace(namespace)
        lines = self._home.read_settled(lambda storage: export.lines(storage, person, labels))
        return export.readable(lines) if readable else lines

    def _find(self, key: str, namespace: NamespaceLike) -> Opened | None:
        name, labels = names.name(key, "The key"), names.namespace(namespace)
        opened = self._home.read(lambda storage: read.find(storage, name, labels), (labels, name))
        return renewal.note_read(self._home, opened) if opened else None

    # Forgetting. The overloads tell a type checker that only a dry run returns a `Plan`.

    # fmt: off
    @overload
    def forget(self, key: str, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget(self, key: str, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget(
        self,
        key: str,
        *,
        namespace: NamespaceLike = (),
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget every version of one record. Only a receipt whose status is `erased` means erasure.

        `reference`, a ticket number, goes into the receipt. The same `idempotency_token` returns the
        same forget's receipt. `dry_run` changes nothing.
        """
        target = select.key_target(key, namespace)
        return self._forget(forget.request(target, reference, idempotency_token), dry_run)

    # fmt: off
    @overload
    def forget_many(self, keys: Iterable[str], *, namespace: NamespaceLike = ..., reference: str | None = ...,
                    idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_many(self, keys: Iterable[str], *, namespace: NamespaceLike = ..., reference: str | None = ...,
                    idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_many(
        self,
        keys: Iterable[str],
        *,
        namespace: NamespaceLike = (),
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget every version of these records of one namespace, under one receipt. An empty list is refused."""
        from unghost.store.erasure import matching  # It loads the patterns of mentions, which are slow.

        request = matching.keys_request(keys, namespace, reference, idempotency_token)
        with self._removing() as storage:
            return matching.forget_keys(storage, request, dry_run)

    # fmt: off
    @overload
    def forget_matching(self, *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        filter: Mapping[str, Any] | None = ..., before: Moment | None = ...,
                        reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_matching(self, *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        filter: Mapping[str, Any] | None = ..., before: Moment | None = ...,
                        reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_matching(
        self,
        *,
        namespace: NamespaceLike = (),
        subject: str | None = None,
        filter: Mapping[str, Any] | None = None,
        before: Moment | None = None,
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget the records that meet all that is given, under one receipt. An empty condition is refused.

        `filter` is that of `search`. `before` takes what was last written before that time, and a conversation
        only if all of it was.
        """
        from unghost.store.erasure import matching

        request = matching.condition(namespace, subject, filter, before, reference, idempotency_token)
        ahead = self._ahead(request.area, lambda storage: matching.search_ahead(storage, request))
        with self._removing() as storage:
            return matching.forget_matching(storage, request, dry_run, ahead)

    # fmt: off
    @overload
    def forget_namespace(self, namespace: str | Sequence[str], *, reference: str | None = ...,
                         idempotency_token: str | None = ..., block: bool = ...,
                         dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_namespace(self, namespace: str | Sequence[str], *, reference: str | None = ...,
                         idempotency_token: str | None = ..., block: bool = ...,
                         dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_namespace(
        self,
        namespace: str | Sequence[str],
        *,
        reference: str | None = None,
        idempotency_token: str | None = None,
        block: bool = False,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget everything at or below a namespace. `block` refuses writes there until `unblock`."""
        target = select.namespace_target(namespace)
        return self._forget(forget.request(target, reference, idempotency_token, block), dry_run)

    # fmt: off
    @overload
    def forget_subject(self, subject: str, *, reference: str | None = ...,
                       idempotency_token: str | None = ..., block: bool = ...,
                       dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_subject(self, subject: str, *, reference: str | None = ...,
                       idempotency_token: str | None = ..., block: bool = ...,
                       dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_subject(
        self,
        subject: str,
        *,
        reference: str | None = None,
        idempotency_token: str | None = None,
        block: bool = False,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget every record that ever named a subject. `block` refuses new ones until `unblock`."""
        target = select.subject_target(subject)
        return self._forget(forget.request(target, reference, idempotency_token, block), dry_run)

    # fmt: off
    @overload
    def redact(self, key: str, fields: Fields, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def redact(self, key: str, fields: Fields, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def redact(
        self,
        key: str,
        fields: Fields,
        *,
        namespace: NamespaceLike = (),
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Remove fields, such as "address.street", from every version of a record. What was derived from it goes."""
        request = redact.field_request(key, fields, namespace, reference, idempotency_token)
        with self._removing() as storage:
            return redact.redact_fields(storage, request, dry_run)

    # fmt: off
    @overload
    def forget_mentions(self, texts: str | Iterable[str], *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        everywhere: bool = ..., redact: bool = ..., max_records: int | None = ...,
                        allow_short: bool = ..., reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_mentions(self, texts: str | Iterable[str], *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        everywhere: bool = ..., redact: bool = ..., max_records: int | None = ...,
                        allow_short: bool = ..., reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_mentions(
        self,
        texts: str | Iterable[str],
        *,
        namespace: NamespaceLike = None,
        subject: str | None = None,
        everywhere: bool = False,
        redact: bool = True,
        max_records: int | None = None,
        allow_short: bool = False,
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Replace each mention of these texts with a marker, in a namespace, a subject's records or everywhere.

        `redact=False` forgets whole records. More than `max_records` are refused. Paraphrases are not found.
        """
        from unghost.store.erasure import mentions  # Its patterns take a tenth of a command's start.

        request = mentions.request(
            texts,
            namespace=namespace,
            subject=subject,
            everywhere=everywhere,
            redact=redact,
            max_records=max_records,
            allow_short=allow_short,
            reference=reference,
            token=idempotency_token,
        )
        return self._forget_mentions(request, dry_run)

    def _ahead(self, area: select.Area, search: Callable[[Storage], _T]) -> _T | None:
        """Search a large area without the lock, so that writers wait less."""
        from unghost.store.erasure import mentions

        with suppress(Error):  # The search under the lock comes after any recovery, and has the last word.
            if self._home.read(lambda storage: mentions.is_large(storage, area)):
                return self._home.read_aside(search)
        return None

    def _forget_mentions(
        self, request: "mentions.Request", dry_run: bool, caller: late_writes.Run | None = None
    ) -> Receipt | Plan:
        from unghost.store.erasure import mentions

        cleared = self._ahead(request.area, lambda storage: mentions.Search(storage, request).ahead())
        with self._removing(mentions.Cleaner(request, caller)) as storage:
            attribution.catch_up(storage)
            return mentions.forget_mentions(storage, request, dry_run, cleared)

    # fmt: off
    @overload
    def forget_about(self, description: str, *, judge: Judge, namespace: NamespaceLike = ..., subject: str | None = ...,
                     everywhere: bool = ..., embed_messages: bool = ..., reference: str | None = ...,
                     idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_about(self, description: str, *, judge: Judge, namespace: NamespaceLike = ..., subject: str | None = ...,
                     everywhere: bool = ..., embed_messages: bool = ..., reference: str | None = ...,
                     idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_about(
        self,
        description: str,
        *,
        judge: Judge,
        namespace: NamespaceLike = None,
        subject: str | None = None,
        everywhere: bool = False,
        embed_messages: bool = False,
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget a fact, however it was worded. Search proposes, and only what `judge` returns goes.

        `judge(description, candidates)` returns those that go whole, and texts that go wherever they are mentioned.
        Conversations are sent to the memory's embedder only with `embed_messages`.
        """
        from unghost.store.about import forget as about
        from unghost.store.erasure import mentions

        asked = about.checked_description(description)
        scope = mentions.scope_request(namespace, subject, everywhere, None, reference, idempotency_token)
        vectors = self._vectors(of_messages=bool(embed_messages))
        return about.forget_about(self._home, self._removing, vectors, asked, judge, scope, dry_run)

    def _vectors(self, *, of_messages: bool) -> "Vectors":
        from unghost.store.about.ranking import Vectors

        return Vectors(self._embedder, self._passage_vectors, of_messages=of_messages)

    def hold(
        self,
        *,
        subject: str | None = None,
        namespace: NamespaceLike = None,
        key: str | None = None,
        reference: str | None = None,
    ) -> str:
        """Place a legal hold and return its id. Until its release, a forget or an expiry only hides what it covers."""
        target = select.hold_target(subject, namespace, key)
        checked = names.checked_reference(reference, [target.name], target.parents)
        with self._home.exclusive() as storage:
            return holds.place(storage, *target, checked)

    def holds(self) -> list[Hold]:
        """List the legal holds in force, oldest first."""
        return self._home.read_recovered(holds.listed)

    def release(self, hold_id: str) -> list[Receipt]:
        """End a hold, and destroy what it alone had kept. Returns the receipts of what that finishes."""
        wanted = names.name(hold_id, "The hold's id")
        with self._removing(several=True) as storage:
            return sweep.release_hold(storage, wanted)

    def unblock(self, *, namespace: NamespaceLike = None, subject: str | None = None) -> bool:
        """Allow writes again. Returns whether exactly this name was blocked."""
        if (namespace is None) == (subject is None):
            raise InvalidInput("Name either a namespace or a subject to unblock.")
        target = select.namespace_target(namespace) if subject is None else select.subject_target(subject)
        with self._home.exclusive() as storage:
            return forget.unblock(storage, target)

    def _forget(self, request: Request, dry_run: bool) -> Receipt | Plan:
        with self._removing() as storage:
            return forget.forget(storage, request, dry_run)

    @contextmanager
    def _removing(self, cleaner: late_writes.Cleaner | None = None, *, several: bool = False) -> Iterator[Storage]:
        """Lock the home for a forget, and afterwards drop what it removed from this process's search indexes.

        Unless there may be `several`, a cluster's writers wait only for its first step.
        """
        asked_at, place = time.monotonic(), self._home.where.data_at
        with (
            self._home.exclusive(admitting=not several) as storage,
            late_writes.overtaking(storage, place, cleaner) if late_writes.under_way or cleaner else nullcontext(),
        ):
            storage.asked_at = asked_at
            yield storage
            self._passage_vectors.clear()
            if self._searcher:
                self._searcher.drop_forgotten(storage)
            left, storage.left = storage.left, []
        for intent in left:
            self._destroy_left(storage.keyring, intent)

    def _destroy_left(self, keyring: Keyring, intent: Entry) -> None:
        if isinstance(keyring, PagedKeyring):
            keyring.destroy_later(journal.left_for_later(intent))
            return
        with suppress(Error):  # The receipt does not rest on them.
            for batch in left_keys.in_batches(intent):
                self._home.give_way()
                with self._home.exclusive() as storage:
                    storage.keyring.destroy(batch)

    # Retention

    def renew(self, key: str, ttl: Duration | None, *, namespace: NamespaceLike = ()) -> bool:
        """Make a live record expire `ttl` from now, or with None never. Returns False on a miss."""
        name, labels = names.name(key, "The key"), names.namespace(namespace)
        lifetime = None if ttl is None else seconds(ttl, "The ttl")
        return self._home.change(lambda storage: renewal.renew(storage, name, labels, lifetime))

    def sweep(self) -> SweepResult:
        """Destroy the keys of expired records, and judge the open cases again."""
        turns = count()

        def turn() -> AbstractContextManager[Storage]:
            if next(turns) > 1:
                self._home.give_way()
            return self._removing()

        return sweep.sweep(turn)

    # Evidence and upkeep

    def cases(self) -> list[Case]:
        """List the forgets that are not complete, oldest first."""
        return self._home.read_recovered(lambda storage: list(cases.open_cases(storage)))

    def receipts(
        self, reference: str | None = None, *, limit: int | None = None, after: Receipt | str | None = None
    ) -> list[Receipt]:
        """List every receipt, or those with one reference, oldest first. `after` is a receipt, or its id."""
        wanted, most = names.optional_name(reference, "The reference"), namespaces.checked_limit(limit)
        last = after if isinstance(after, Receipt) else names.optional_name(after, "'after'")

        def listed(storage: Storage) -> list[Receipt]:
            if isinstance(last, Receipt):
                position: int | None = statement_of(last).ledger.position
            else:
                position = 0 if last is None else storage.journal.position_of(last)
            if position is None:
                raise InvalidInput("'after' names no receipt of this home.")
            return list(islice(storage.journal.whole_receipts(wanted, position), most))

        return self._home.read_recovered(listed)

    def public_key(self) -> str:
        """Return the PEM key that verifies this home's receipts."""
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

        return examine(self._home)


def home_of(memory: Memory) -> Home:
    """Return what is behind a memory. It is for the doors: `admin`, `extension`, the guard's port and the readers."""
    return memory._home  # noqa: SLF001
