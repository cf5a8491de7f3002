"""Moving from a foreign store into a home: copying its records, then forgetting them there.

It is the guard's work, since only the guard knows which of those records are ghosts.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput, receipt_of
from unghost.guard import arrivals, case_store, requests, user_ids
from unghost.guard.arrivals import Arrival, Original, Standing
from unghost.guard.case_store import CaseStore, Witness
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.identity import recognise
from unghost.guard.protocol import Name, Namespace
from unghost.guard.quarantine import Time
from unghost.guard.user_ids import IdFrom
from unghost.guard.witness import is_ghost_of
from unghost.guard.workflow import Workflow
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.durations import wait_in_seconds
from unghost.store import drafts
from unghost.store.drafts import Draft
from unghost.store.guard_port import GuardPort, HomeState
from unghost.store.memory import Memory
from unghost.store.records import BackendImportResult, ImportResult

Subjects = Callable[[Namespace, str, Any], Iterable[str]]

_MIXED = (
    "Warning: the records of several users now share a namespace, so an agent that is given it sees them all."
    " For a namespace each, import with --ns 'users/{id}', which is namespace= in the library."
    " That adds copies and moves nothing, so do it in a new home."
)

_log = logging.getLogger("unghost")


class Entry(NamedTuple):
    """One record of the source. With nothing but its name, it is listed but reads as a miss."""

    name: Name | None  # In the source. None if it has none.
    draft: Draft | None = None
    problem: str = ""
    arrival: Arrival | None = None  # In place of a draft, for a thread or a session.


class Source:
    """The part of a store that moves, and where it goes."""

    def __init__(
        self,
        backend: Any,
        namespace: object,
        only: object,
        *,
        vectors: bool = True,
        subjects: Subjects | None = None,
        id_from: object = None,
    ) -> None:
        self.client = BackendClient(backend)
        if not (self.client.has("export_records") or self.client.has("keys")):
            raise InvalidInput(f"{self.client.name} cannot list its records: it has no 'export_records' and no 'keys'.")
        if subjects is not None and not callable(subjects):
            raise InvalidInput("'subjects' must be a function of a namespace, a key and a value.")
        self.only = requests.for_namespace(only).namespace if names.namespace(only) else ()
        self._under, self._vectors, self._subjects = names.namespace(namespace), vectors, subjects
        self._id_from = None if id_from is None else IdFrom(id_from)
        self._by_id = user_ids.has_id(self._under)
        # What its records are, if not plain ones: "thread" or "session".
        self.kind: str = self.client.ask("conversation_kind") if self.client.has("export_originals") else ""
        self.attributed = bool(self.kind or self._id_from)  # Whether each record is expected to have a subject.
        if self.kind:
            where = self._id_from.kind if self._id_from else ""
            if self.only or where == "namespace":
                raise InvalidInput(f"A {self.kind} has no namespace to select it by, or to find an id in.")
            if (self.kind, where) == ("session", "field"):
                raise InvalidInput("A session has no fields. If its id names the user, say 'key={id}'.")
            self._layout = arrivals.layout_of(self.kind)

    def covers(self, name: Name) -> bool:
        return name[0][: len(self.only)] == self.only

    def entries(self) -> Iterator[Entry]:
        return self._conversations() if self.kind else self._records()

    def _records(self) -> Iterator[Entry]:
        taken: set[Name] = set()
        owners: set[bool] = set()
        for entry in self._exported() if self.client.has("export_records") else self._read():
            if entry.name and not self.covers(entry.name):
                continue
            if entry.draft is None:
                yield entry
            elif (name := (entry.draft.namespace, entry.draft.key)) in taken:  # It would replace the other.
                yield Entry(entry.name, None, "Another record has the same name, perhaps only after Unicode NFC.")
            else:
                taken.add(name)
                yield entry if self._by_id else Entry(entry.name, self._placed(entry.draft, owners))

    def _placed(self, draft: Draft, owners: set[bool]) -> Draft:
        self._refuse_as_filter(draft.subjects, owners)
        return drafts.placed(draft, self._under)

    def _refuse_as_filter(self, subjects: tuple[str, ...], owners: set[bool]) -> None:
        """`users/alice` on a store that has alice's records and bob's was meant to select hers."""
        if self._under and subjects:
            owners.add(self._under[-1] in subjects)
        if len(owners) > 1:
            raise InvalidInput(
                "The namespace to import into is named after one subject, and the store has others' records too."
                " --ns selects nothing: every record would go there. For a namespace each, write {id} for the name."
            )

    def _exported(self) -> Iterator[Entry]:
        for line in self.client.lazily("export_records", self.only):
            if not isinstance(line, Mapping):
                raise BackendError(f"{self.client.name} gave a record that is not a dict.")
            try:
                fields = drafts.named_fields(line, drafts.LINE_FIELDS)
            except InvalidInput as error:
                raise BackendError(f"{self.client.name} gave a malformed record. {error}") from None
            yield self._entry(fields)

    def _read(self) -> Iterator[Entry]:
        for name in dict.fromkeys(self.client.names("keys", self.only)):
            value = self.client.read(name)
            fields = {"namespace": name[0], "key": name[1], "value": value}
            yield Entry(name) if value is None and name[1] else self._entry(fields)

    def _entry(self, fields: dict[str, Any]) -> Entry:
        name = _name(fields.get("namespace") or (), fields["key"])
        try:
            draft = drafts.draft(**fields if self._vectors else fields | {"vector": None})
        except InvalidInput as error:
            return Entry(name, None, str(error))
        more = names.subjects(self._subjects(draft.namespace, draft.key, fields["value"])) if self._subjects else ()
        try:
            subjects, under = self._owned(draft.namespace, draft.key, [fields["value"]], draft.subjects + more)
            rest = self._id_from.remainder(draft.namespace) if self._id_from else draft.namespace
            namespace = names.namespace(under + rest) if self._by_id else draft.namespace
        except InvalidInput as error:
            return Entry(name, None, str(error))
        return Entry(name, replace(draft, subjects=subjects, namespace=namespace))

    def _conversations(self) -> Iterator[Entry]:
        owners: set[bool] = set()
        for original in self.client.lazily("export_originals"):
            entry = self._arriving(original)
            if entry.arrival and not self._by_id:
                self._refuse_as_filter(entry.arrival.subjects, owners)
            yield entry

    def _arriving(self, original: Original) -> Entry:
        name: Name = (), original.key
        if original.problem:
            return Entry(name, None, original.problem)
        more = names.subjects(self._subjects(*name, self.client.read(name))) if self._subjects else ()
        try:
            described = original.metadata if original.owner_field else ()
            own = tuple(each for step in described for each in user_ids.in_field(step, original.owner_field))
            subjects, under = self._owned(*name, list(original.metadata), own + more)
            return Entry(name, arrival=Arrival(self._layout(original.key, original.content, under), subjects))
        except InvalidInput as error:
            return Entry(name, None, str(error))

    def _owned(
        self, namespace: Namespace, key: str, values: list[Any], known: tuple[str, ...]
    ) -> tuple[tuple[str, ...], Namespace]:
        """Return a record's subjects and the namespace to put it under. Without `id_from`, its subject is its id."""
        ids = self._id_from.ids(namespace, key, values) if self._id_from else names.subjects(known)
        return names.subjects(known + ids), user_ids.filled(self._under, ids) if self._by_id else self._under


class OpenCases:
    """What this home's guard is still forgetting. No case can open while the home's lock is held."""

    def __init__(self, home: HomeState, client: BackendClient) -> None:
        self._client = client
        self.names: set[Name] = set()
        self._elsewhere: dict[Name, list[Witness]] = {}
        for member in (member for case in case_store.case_files(home) for member in case.pending):
            if member.client == client.identity:
                self.names.add(member.name)
            elif witness := case_store.stored_witness(home, member):
                self._elsewhere.setdefault(member.name, []).append(witness)

    def cover(self, name: Name | None) -> bool:
        if name is None or not (self.names or self._elsewhere):
            return False
        name = self._client.name_of(name[1], name[0]) if self._client.has_namespaces else name
        # A copy of a guarded store, or the same one at another address, has another identity and the same ghosts.
        witnesses = self._elsewhere.get(name, ())
        return name in self.names or any(is_ghost_of(witness, self._client.read(name)) for witness in witnesses)


def move_in(memory: Memory, source: Source) -> BackendImportResult:
    left: Counter[str | Standing] = Counter()
    unfit: Counter[str] = Counter()
    users: defaultdict[Namespace, set[str]] = defaultdict(set)

    def whole(home: HomeState, arrival: Arrival) -> list[Draft]:
        try:
            standing, writes, unattributed = arrival.plan(home)
        except InvalidInput as error:
            unfit[str(error)] += 1
            return []
        left[standing] += 1
        left["nobody's"] += unattributed
        return writes

    def wanted(home: HomeState, cases: OpenCases) -> Iterator[Draft]:
        for entry in source.entries():
            if entry.problem:
                unfit[entry.problem] += 1
            elif cases.cover(entry.name):
                left["guarded"] += 1
            elif entry.arrival:
                yield from whole(home, entry.arrival)
            elif entry.draft is None:
                left["missed"] += 1
            else:
                if len(entry.draft.subjects) == 1:  # One that is about several people belongs to none of them.
                    users[entry.draft.namespace].update(entry.draft.subjects)
                yield entry.draft

    recognise(CaseStore(memory), source.client, remember=False)
    with GuardPort(memory).locked() as home:
        done, nobodys = home.import_drafts(wanted(home, OpenCases(home, source.client)), attributed=source.attributed)
    if mixed := sum(len(each) > 1 for each in users.values()) if done.imported else 0:
        _log.warning(_MIXED)
    if source.kind:  # The home has counted records, of which a conversation has many.
        done, nobodys = ImportResult(left[Standing.LACKING], left[Standing.FORGOTTEN], 0), left["nobody's"]
    return BackendImportResult(
        done.imported,
        done.skipped,
        done.expired + left["missed"],
        left["guarded"],
        dict(unfit),
        present=left[Standing.PRESENT],
        diverged=left[Standing.DIVERGED],
        unattributed=nobodys,
        mixed=mixed,
    )


def _name(namespace: Any, key: Any) -> Name | None:
    match namespace.split("/") if isinstance(namespace, str) else namespace, key:
        case [*labels], str() if all(isinstance(label, str) for label in labels):
            return tuple(labels), key
    return None


# Forgetting in the source. By default nothing goes of which the home has no copy.


@dataclass
class Comparison:
    """The source's names, by what the home has of them."""

    copied: set[Name] = field(default_factory=set)
    dead: set[Name] = field(default_factory=set)  # Expired, or forgotten in the home.
    uncopied: set[Name] = field(default_factory=set)  # The home lacks the record, or has another value.
    nameless: int = 0  # Records that no forget can name.
    remnants: set[Name] = field(default_factory=set)  # Listed, but no record: history, messages, lone vectors.
    unfinished: set[Name] = field(default_factory=set)  # No longer listed, with a case still open.

    def to_forget(self, everything: bool) -> set[Name]:
        certain = (self.copied | self.dead | self.unfinished) - self.uncopied
        # A remnant may belong to a record that stays.
        return certain | self.uncopied | self.remnants if everything or not self.uncopied else certain


def compare(memory: Memory, source: Source) -> Comparison:
    client, found = source.client, Comparison()
    # Listed first, so that a record which is written meanwhile is never taken for a remnant.
    # Nor is one that `entries` passes over: a store that lists by prefix can give names outside the namespace.
    listed = set(filter(source.covers, client.names("keys", source.only)))
    recognise(CaseStore(memory), client, remember=False)
    with GuardPort(memory).locked() as home:
        cases = OpenCases(home, client)
        for entry in source.entries():
            if entry.name is None or entry.name == NOTHING:
                found.nameless += 1
            else:
                _group(home, found, entry).add(client.name_of(entry.name[1], entry.name[0]))
    records = found.copied | found.dead | found.uncopied
    found.remnants = listed - records - {NOTHING}
    found.unfinished = {name for name in cases.names - listed - records - {NOTHING} if source.covers(name)}
    return found


def _group(home: HomeState, found: Comparison, entry: Entry) -> set[Name]:
    if (arrival := entry.arrival) is not None:
        return found.copied if arrival.is_copied(home) else found.dead if arrival.is_forgotten(home) else found.uncopied
    if (draft := entry.draft) is None:
        return found.uncopied if entry.problem else found.dead
    stored = home.stored_value(draft)
    if stored and _canonical(stored) == _canonical(draft.value):
        return found.copied
    expired = draft.expires_at is not None and draft.expires_at <= home.clock()
    return found.dead if expired or home.was_forgotten(draft) else found.uncopied


def _canonical(value: bytes) -> bytes:
    """Encode a value with its fields sorted, since some stores give them in another order each time."""
    return msgspec.json.encode(msgspec.json.decode(value), order="sorted")


def clear(memory: Memory, backend: Any, backups: list[str] | None, names: set[Name], max_wait_ms: float) -> Receipt:
    """Forget these names in the source, and purge it."""
    workflow = Workflow(memory, [BackendClient(backend, backups=backups)], Time.of(time.time))
    return receipt_of(lambda: workflow.clear(names, wait_in_seconds(max_wait_ms)))
