"""All that an integration needs beyond `Memory` and `Guard`. Ours use nothing else of the store or the guard.

docs/how-to/integrations.md builds one with it.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

from unghost.errors import InvalidInput
from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.ledger.receipts import Receipt, Ref
from unghost.rules import names
from unghost.rules.durations import Duration
from unghost.rules.names import Namespace, NamespaceLike
from unghost.store import drafts, groups, namespaces, read, renewal, write
from unghost.store.asynchronous import AsyncMemory, write_in_thread
from unghost.store.crypto import token_tag
from unghost.store.drafts import MAX_VALUE_BYTES, Draft
from unghost.store.erasure import attribution, late_writes, redact, select
from unghost.store.erasure.late_writes import Run
from unghost.store.erasure.layouts import Content, RecordLayout
from unghost.store.memory import Memory, home_of
from unghost.store.records import Candidate, Record
from unghost.store.search import queries
from unghost.store.storage import Storage
from unghost.store.workers import in_thread

if TYPE_CHECKING:
    from unghost.guard.guard import Guard
    from unghost.store.about.candidates import Entry
    from unghost.store.erasure.mentions import Request

__all__ = [
    "MAX_VALUE_BYTES",
    "UNTOLD",
    "Content",
    "Draft",
    "Extension",
    "GuardExtension",
    "Name",
    "Person",
    "RecordLayout",
    "Run",
    "draft",
    "in_thread",
    "keyword_scores",
    "warn_if_incomplete",
]

Name = tuple[Namespace, str]

_T = TypeVar("_T")
_DESCRIPTIONS = 10  # A run that never ends keeps only its latest.


class _Untold(tuple[str, ...]):
    __slots__ = ()


UNTOLD = _Untold()  # The default of an argument `subjects`. It is empty, but is not a caller's empty list.

_warned: "WeakKeyDictionary[Memory, set[str]]" = WeakKeyDictionary()


def draft(
    key: str,
    value: Any,
    namespace: NamespaceLike = (),
    *,
    subjects: Iterable[str] = (),
    ttl: Duration | None = None,
    sliding: bool = False,
    embed: bool = True,
    derived_from: Iterable[Ref] | None = None,
) -> Draft:
    """Check and encode a write, so that this need not happen under the lock.

    A `sliding` TTL starts again with each `Extension.refresh`. Without `embed`, no embedder ever sees the record.
    """
    checked = drafts.draft(key, value, namespace, subjects, ttl, derived_from=derived_from)
    checked = drafts.sliding(checked) if sliding else checked
    return checked if embed else checked.unembedded()


def warn_if_incomplete(receipt: Receipt) -> None:
    """Log a warning for a forget that is not complete. It is for a framework whose delete has no way to answer."""
    if not receipt.complete:
        logging.getLogger("unghost").warning("%s: %s See receipt %s.", receipt.status, receipt.summary, receipt.id)


def keyword_scores(query: str, records: Iterable[tuple[str, Any]]) -> list[float]:
    """Score each key and value as a search by keywords would, for a guarded store that has no search."""
    from unghost.guard.protocol import texts_in
    from unghost.store.search.keywords import rank  # It loads NumPy.

    return rank(query, [" ".join([key, *texts_in(value)]) for key, value in records])


class Extension:
    """An open memory as an integration sees it. Every call blocks, and `memory` has the ordinary ones."""

    def __init__(self, memory: Memory | AsyncMemory) -> None:
        blocking = memory._memory if isinstance(memory, AsyncMemory) else memory
        if not isinstance(blocking, Memory):
            raise InvalidInput("The memory must come from unghost.open or unghost.aopen.")
        self.memory, self._home = blocking, home_of(blocking)
        self._unattributed = False

    def without_subjects(self, advice: str) -> None:
        """Declare that nobody has told this integration whose data it stores. `advice` says how to, in a sentence.

        That is warned of once for a memory. While records that `put` stored without a subject exist, every forget of
        a person has the caution `unattributed`.
        """
        self._unattributed, given = True, _warned.setdefault(self.memory, set())
        if advice not in given:
            given.add(advice)
            warning = f"Forgetting a person will not reach what is saved without them as a subject. {advice}"
            warnings.warn(warning, stacklevel=3)

    def note_writers(self, key: str, namespace: NamespaceLike, subjects: Iterable[str]) -> None:
        """Declare that these people are about to write a record that many share, and that has no subject.

        While it exists, every forget of one of them has the caution `unattributed`. Call this outside `atomically`.
        """
        name, labels, people = names.name(key, "The key"), names.namespace(namespace), names.subjects(subjects)
        if not labels:
            raise InvalidInput("The namespace must not be empty.")
        if not self._home.read(lambda storage: attribution.has_writers(storage, labels, people)):
            with self.locked():
                self._home.change(lambda storage: attribution.note_writers(storage, labels, name, people))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep all other changes out during a block, so that what it read still holds when it writes.

        Each call in the block commits by itself. Do no slow work in it, since every writer of the home waits.
        """
        with self.memory._writing(reads_first=True), self._home.keep_locked():
            yield

    def atomically(self, work: Callable[[], _T]) -> _T:
        """Run a function that reads and then may `put` once, as if in a `locked` block, and return its result.

        In a cluster it locks nothing. It may be run on outdated records, and is then run again. So it must change
        nothing else before its `put` has returned, and must let exceptions that it does not know pass.
        """
        with self.memory._writing(reads_first=True):
            return self._home.atomically(work)

    # Writing

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Begin a write before slow work, such as `embed`. A `put` in the block does not outlive a forget from now on.

        It raises `WriteRefused` instead, unless the block itself made that forget.
        """
        with self.memory._writing():
            self._home.mark_writes()
            yield

    async def write_in_thread(self, work: Callable[[], _T]) -> _T:
        """Run a function that writes on a worker thread. Its write begins now, and not when a thread is free."""
        return await write_in_thread(self.memory, work)

    def put(self, items: Iterable[Draft]) -> list[Ref]:
        """Store all of these drafts or none. It calls no embedder: the next search supplies missing vectors."""
        with self.memory._writing(reads_first=late_writes.current(self._home.where.data_at) is not None) as this_write:
            return self.memory._put(_listed(items), this_write, unattributed=self._unattributed)

    def begin_run(self, *, open_ended: bool = False) -> Run:
        """Note that an agent starts to read. Pass all that it saves through `cleaned`.

        An `open_ended` run stands for conversations whose beginning and end the integration does not see.
        """
        place = self._home.where.data_at
        if open_ended:
            return Run(place, self._home.read(lambda storage: storage.journal.state().position), open_ended=True)
        return self._home.still(lambda storage: Run(place, storage.journal.state().position, open_ended=False))

    def cleaned(self, run: Run | None, items: Iterable[Draft]) -> list[Draft]:
        """Return the drafts without the texts and facts that were forgotten since the run began.

        Call it `atomically` with the `put` that stores them. It raises `WriteRefused` if another process made that
        forget, whose text is not known here. For an `open_ended` run it raises rather than change a draft.
        """
        listed = _listed(items)
        if run is None or not self.has_run(run):
            return listed
        return self._home.still(lambda storage: run.cleaned(storage, listed))

    def has_run(self, run: Run) -> bool:
        """Whether the run began on this home."""
        return run.place == self._home.where.data_at

    def admit(self, item: Draft) -> None:
        """Raise `WriteRefused` if a block, or a forget after the draft's mark, would refuse it. Nothing is written."""
        listed = _listed([item])
        self._home.change(lambda storage: write.admit(storage, listed))

    def forgotten(self, items: Iterable[tuple[Draft, float]]) -> set[Name]:
        """Name the drafts that would bring back a forgotten record. Each comes with the time when it was first said.

        A forgotten key counts for ever, unless its record only followed a source that was redacted. A forgotten
        namespace or subject counts for what was said before that.
        """
        pairs = _pairs(items)
        _listed(new for new, _ in pairs)
        return self._home.still(lambda storage: _forgotten(storage, pairs)) if pairs else set()

    def embed(self, items: Iterable[Draft], texts: Sequence[str] | None = None) -> list[Draft]:
        """Give the drafts vectors now, of their values or of one text each. Without an embedder they get none."""
        listed = _listed(items)
        if texts is not None and (isinstance(texts, str) or len(texts) != len(listed)):
            raise InvalidInput("Give a list with one text for each draft.")
        return self.memory._embedded(listed, texts)

    # Forgetting

    def revise(self, forget: Iterable[Name] = (), rewrite: Iterable[tuple[Record, Draft]] = ()) -> Receipt:
        """Forget some records and replace others, in one transaction and under one receipt.

        Unlike an update, a rewrite gives the record a new key, so that its old text leaves every backup. A draft
        with another name renames its record. If a record has changed since it was read, `VersionConflict` is raised.
        """
        changes = _pairs(rewrite)
        if not all(isinstance(old, Record) and isinstance(new, Draft) for old, new in changes):
            raise InvalidInput("Each rewrite must be a record that was read, and a draft.")
        targets = [select.key_target(key, namespace) for namespace, key in _pairs(forget)]
        with self.memory._removing() as storage:
            return redact.revise(storage, targets, changes)

    def start_over(self, namespace: NamespaceLike, items: Iterable[Draft]) -> Receipt:
        """Forget a namespace and store these drafts in one transaction, so that no crash falls between the two."""
        target, new = select.namespace_target(namespace), _listed(items)
        with self.memory._removing() as storage:
            for batch in write.batches(new):
                write.admit(storage, batch)
            return redact.start_over(storage, target, new)

    def forget_mentions_at(
        self, namespace: NamespaceLike, texts: Iterable[str], *, max_records: int | None, reference: str | None = None
    ) -> Receipt:
        """Redact mentions in exactly this namespace, and in none below it.

        The reference is not compared with the texts, so it must be random and not a caller's.
        """
        person = Person(self, namespace=names.namespace(namespace), max_records=max_records, reference=reference)
        return person.forget_mentions(texts)[0]

    def receipt(self, receipt_id: str) -> Receipt | None:
        """Return the newest receipt of the forget that this one belongs to."""
        wanted = names.name(receipt_id, "The receipt's id")
        return self._home.read(lambda storage: storage.journal.successor_of(wanted))

    # Reading

    def peek(self, key: str, namespace: NamespaceLike = ()) -> Record | None:
        """Fetch a record without the policy counting that as a read."""
        name, labels = names.name(key, "The key"), names.namespace(namespace)
        opened = self._home.read(lambda storage: read.find(storage, name, labels))
        return read.to_record(opened.row, opened.payload) if opened else None

    def get_many(self, keys: Iterable[str], namespace: NamespaceLike = ()) -> dict[str, Record]:
        """Fetch the live records of these keys together, which saves a server's round trips."""
        wanted, labels = [names.name(key, "A key") for key in keys], names.namespace(namespace)
        found = self._home.still(lambda storage: read.find_many(storage, wanted, labels) if wanted else [])
        noted = (renewal.note_read(self._home, each) for each in found)
        return {each.payload.key: read.to_record(each.row, each.payload) for each in noted}

    def namespaces(
        self, namespace: NamespaceLike, *, among: Callable[[Namespace], bool], having: Callable[[Record], bool]
    ) -> Iterator[Namespace]:
        """Yield in order those namespaces at or below this one that have such a record. Each is read when it is due."""
        return namespaces.having(self._home, names.namespace(namespace), among, having)

    def refresh(self, record: Record) -> None:
        """Start a sliding TTL again, if the record is still the one that was read. An expiry never moves closer."""

        def renew() -> None:
            if seconds := self._renewal(record):
                self.memory.renew(record.key, timedelta(seconds=seconds), namespace=record.namespace)

        if record.expires_at is not None and self._renewal(record):
            self.atomically(renew)

    def _renewal(self, record: Record) -> float | None:
        found = self._home.read(lambda storage: read.find(storage, record.key, record.namespace))
        if found is None or Ref(found.row.id.hex(), found.row.version) != record.ref:
            return None
        seconds, expiry = found.payload.lifetime, found.row.expires_at
        return seconds if seconds and expiry is not None and expiry < self._home.clock() + seconds else None

    def default_ttl(self, namespace: NamespaceLike) -> timedelta | None:
        """Return the TTL that the policy gives a new record in this namespace."""
        labels = names.namespace(namespace)
        ttl = self._home.read(lambda storage: storage.policy.settings(labels).ttl)
        return None if ttl is None else timedelta(seconds=ttl)

    def embed_query(self, query: str) -> Any:
        """Return a query's vector for `Memory.search`, or None if it is blank or there is no embedder."""
        text, embedder = queries.checked_text(query), self.memory._embedder
        if not (text and embedder):
            return None
        import numpy as np

        return np.frombuffer(embedder.query(text), "<f4")

    def keyed_hash(self, parts: Sequence[Any]) -> str:
        """Hash texts, numbers and lists of them under this home's key. Without the keyring it tells nothing."""
        return self._home.read(lambda storage: token_tag(storage.keyring.root_key, list(parts)).hex())


class Person:
    """One user's data, as the forget tools reach it: that of some subjects, or that in exactly one namespace.

    A forget gives a receipt for each subject. `run` is the one that asks, and is kept from saving the request.
    The reference is not compared with what goes, so it must be random and not a caller's.
    """

    def __init__(
        self,
        home: Extension,
        *,
        subjects: Iterable[str] = (),
        namespace: Namespace | None = None,
        run: Run | None = None,
        embed_messages: bool = False,
        max_records: int | None = None,
        reference: str | None = None,
    ) -> None:
        from unghost.store.erasure import mentions  # Its patterns are slow to load.

        self._memory, self._extension, self._embed_messages = home.memory, home, embed_messages
        self._run = run if run and home.has_run(run) else None
        self._reference = names.optional_name(reference, "The reference")
        people = names.subjects(subjects)
        if bool(people) == (namespace is not None):
            raise InvalidInput("It is not known whose data this is, so nothing was done.")
        asked: list[tuple[object, object, bool]] = [(None, each, False) for each in people]
        asked += [] if people else [(namespace or None, None, not namespace)]
        scopes = (mentions.scope_request(*where, max_records, None, None) for where in asked)
        self._scopes = [replace(scope, exact=not people) for scope in scopes]

    def find(
        self, description: str, accepted: Iterable[str] = (), rejected: Iterable[str] = ()
    ) -> tuple[list[Candidate], int]:
        """Return the next candidates, given the ids of those that were judged, and how many are left then."""
        from unghost.store.about import candidates, forget

        asked = forget.checked_description(description)
        if self._run:
            self._run.descriptions = [*self._run.descriptions[-_DESCRIPTIONS:], asked]
        offered = (each for scope in self._scopes for each in candidates.offered(self._entries(scope), self._run))
        entries = list({each.candidate.id: each for each in offered}.values())
        vectors = self._memory._vectors(of_messages=self._embed_messages)
        return forget.next_batch(entries, asked, vectors, set(accepted), set(rejected))

    def forget_found(self, ids: Iterable[str], texts: Iterable[str] = ()) -> list[Receipt]:
        """Forget candidates whole, and texts wherever they are mentioned. An id that is not current changes nothing."""
        from unghost.store.about import candidates, forget
        from unghost.store.about.echoes import Echoes
        from unghost.store.erasure import mentions

        wanted, named, receipts = set(ids), list(texts), []
        checked = list(mentions.checked_texts(named)) if named else []
        with self._extension.locked():
            found = [
                {each.candidate.id: each for each in candidates.offered(self._entries(scope), self._run)}
                for scope in self._scopes
            ]
            if wanted.difference(*found):
                raise InvalidInput(
                    "An id is not that of a candidate, or its text has changed. Nothing was forgotten. Search again."
                )
            for scope, offered in zip(self._scopes, found, strict=True):
                descriptions = list(self._run.descriptions) if self._run else []
                choice = forget.Choice(descriptions, {each: offered[each] for each in wanted & offered.keys()}, checked)
                with self._memory._removing(cleaner := Echoes(self._run)) as storage:
                    entries, asked = candidates.gather(storage, scope.area), mentions.with_texts(scope, checked)
                    receipts.append(forget.carry_out(storage, self._signed(asked), entries, choice, cleaner))
            if self._run:
                self._run.descriptions = []
        return cast(list[Receipt], receipts)

    def forget_mentions(self, texts: Iterable[str]) -> list[Receipt]:
        from unghost.store.erasure import mentions

        checked = mentions.checked_texts(texts)
        requests = [self._signed(mentions.with_texts(scope, checked)) for scope in self._scopes]
        return [cast(Receipt, self._memory._forget_mentions(each, False, self._run)) for each in requests]

    def forget_everything(self) -> list[Receipt]:
        """Forget it all. The run that asked then saves nothing more."""
        with self._extension.locked():
            receipts = [self._forget_all(scope) for scope in self._scopes]
            if self._run and not self._run.open_ended:
                self._run.ended = True
        return receipts

    def export(self) -> list[dict[str, Any]]:
        """Return what a readable export has, but for what only a legal hold keeps."""
        items: list[dict[str, Any]] = []
        for scope in self._scopes:
            where: dict[str, Any] = {"namespace": scope.labels} if scope.exact else {"subject": scope.labels[0]}
            live = (each for each in self._memory.export(**where, readable=True) if "held" not in each)
            own = [each for each in live if not scope.exact or tuple(each["namespace"]) == scope.labels]
            items += [each for each in own if each not in items] if items else own
        return items

    def _entries(self, scope: "Request") -> "list[Entry]":
        from unghost.store.about import candidates

        return home_of(self._memory).read_aside(lambda storage: candidates.gather(storage, scope.area))

    def _signed(self, request: "Request") -> "Request":
        return replace(request, reference=self._reference)

    def _forget_all(self, scope: "Request") -> Receipt:
        if not scope.exact:
            return self._memory.forget_subject(scope.labels[0], reference=self._reference)
        with self._memory._removing() as storage:
            return redact.forget_exactly(storage, scope.labels, self._reference)


def _forgotten(storage: Storage, items: list[tuple[Draft, float]]) -> set[Name]:
    @cache
    def entry(position: int) -> chain.Entry | None:  # A rollback can have lost the entry of a tombstone.
        return chain.parse(link) if position and (link := storage.journal.link(position)) else None

    @cache
    def forgotten_at(kind: Kind, labels: tuple[str, ...]) -> float:
        return logged.at if (logged := entry(groups.forgotten_at(storage, kind, labels))) else -math.inf

    @cache
    def remainders(position: int) -> set[str]:
        return {each.id for each in logged.remainders} if (logged := entry(position)) else set()

    tags = [groups.record_tag(storage, new.namespace, new.key) or b"" for new, _ in items]
    positions, found = storage.tables.forgotten_at(tags), set()
    for (new, said_at), tag in zip(items, tags, strict=True):
        around = [(Kind.NAMESPACE, new.namespace), *((Kind.SUBJECT, (each,)) for each in new.subjects)]
        by_key = tag in positions and remainders(positions[tag]).isdisjoint(source.id for source in new.sources)
        if by_key or any(said_at < forgotten_at(*group) for group in around):
            found.add((new.namespace, new.key))
    return found


def _listed(items: Iterable[Draft]) -> list[Draft]:
    listed = list(items) if isinstance(items, Iterable) else None
    if listed is None or not all(isinstance(item, Draft) for item in listed):
        raise InvalidInput("Give a list of drafts, as `draft` makes them.")
    return listed


def _pairs(items: Iterable[Any]) -> list[Any]:
    listed = list(items) if isinstance(items, Iterable) else None
    if listed is None or not all(isinstance(item, tuple) and len(item) == 2 for item in listed):
        raise InvalidInput("Give a list of pairs, as tuples.")
    return listed


class GuardExtension:
    """A guard with one back end, for an integration that talks to the guarded store itself."""

    def __init__(self, guard: "Guard") -> None:
        from unghost.guard.guard import Guard, workflow_of

        if not isinstance(guard, Guard):
            raise InvalidInput("The guard must be an unghost.Guard.")
        self.guard, self._workflow = guard, workflow_of(guard)
        self.home = Extension(self._workflow.store.port.memory)

    def name(self, key: str, namespace: NamespaceLike = ()) -> Name:
        """Return the namespace and key as the back end spells them. The other calls take these."""
        from unghost.guard.requests import name_in

        return name_in(self._workflow.only_client, key, namespace)

    def names(self, namespace: Namespace) -> list[Name]:
        """List what the back end stores at or below a namespace, with what has expired or is quarantined."""
        return self._workflow.only_client.names("keys", namespace)

    def reading(self, keys: Iterable[Name]) -> AbstractContextManager[list[Name]]:
        """Lock these keys during a block, and give those that are not quarantined."""
        return self._workflow.reading(self._workflow.only_client, list(keys))

    def writing(self, keys: Iterable[Name]) -> AbstractContextManager[None]:
        """Lock these keys while a block writes them all, or raise `Quarantined`."""
        return self._workflow.writing(self._workflow.only_client, list(keys))

    def is_live(self, name: Name) -> bool:
        """Whether the back end's own read returns the record, quarantined or not."""
        return self._workflow.only_client.read(name) is not None

    def has_remains(self, name: Name) -> bool:
        """Whether a query of the back end still finds the record in some form, such as an expired row."""
        return bool(self._workflow.only_client.remains(name))
