"""What a guard remembers across restarts, as JSON in sealed records of its home. Field names are a stored format."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from unghost.errors import BackendError, StorageError
from unghost.guard import nodes
from unghost.guard.client import NOTHING, UNLISTED, BackendClient, Nodes
from unghost.guard.entry import SUBJECT
from unghost.guard.nodes import Node
from unghost.guard.protocol import Name, Named, PartialPurge, Replica
from unghost.ledger.receipts import Check
from unghost.rules.identifiers import is_identifying
from unghost.rules.verdict import ORDINARY, Circumstances, Evidence
from unghost.rules.vocabulary import Scope
from unghost.store.guard_port import Area, GuardPort, HomeState
from unghost.store.memory import Memory

_T = TypeVar("_T")

FORMAT = b"\x01"
CASES: Area = ("cases",)

HOME = "home"  # The row of the home's own records, and its identity.

_CLOSED: Area = ("closed",)
_NOTES: Area = ("sites",)
_STRIPES = 32
_HISTORY = 64  # Ids. A Redis makes one at each start.


def random_id() -> str:
    return os.urandom(16).hex()


class Phase(StrEnum):
    """The key is quarantined in every phase but the last. A plain forget skips the first and third."""

    OVERWRITE = "overwrite"
    FORGET = "forget"
    WRITE_BACK = "write-back"
    RELEASED = "released"


class Witness(Struct, frozen=True):
    """Enough of a forgotten value to recognise its ghost."""

    values: tuple[str, ...] = ()  # As `witness.fingerprint` gives them.
    texts: tuple[str, ...] = ()
    vectors: tuple[tuple[float, ...], ...] = ()


class Held(Struct, frozen=True):
    """Why an item is set aside. With neither holds nor a doubt, it waits only for its store to answer."""

    holds: tuple[str, ...]
    doubt: str
    in_place: bool  # The store has the record as it was, so a purge spares it.
    expiry_stopped: bool


class Item(Struct, kw_only=True):
    """One record of one back end, from its forget until that is complete.

    One that is named `NOTHING` stands for the namespace or subject that was asked for, and so for whatever the store's
    files and backups have of its records that the store no longer lists.
    """

    id: str = field(default_factory=random_id)
    name: Name
    asked: list[str] = []  # The targets that selected it, so that asking again finds it.
    cases: list[str] = []
    scope: Scope = Scope.ERASURE
    opened_at: float
    restored_at: int = 0  # The home's last restore when this was opened.
    opener: str = ""  # See `BackendClient.opener`.
    matched: bool
    # Quarantine
    phase: Phase = Phase.FORGET
    token: str = field(default_factory=random_id)
    sent_at: float | None = None  # When this phase's forget or write first went through.
    lag: float | None = None
    patience: float = 0.0  # How long an unknown lag is taken to be.
    # Reconciliation
    clean: bytes | None = None
    keep: bool = False
    # Legal holds
    held: Held | None = None
    purge_owed: bool = False  # A purge was asked for, and a hold stood in its way.
    replaced: bool = False  # While it was held, another client gave the key a different value.
    # A request across stores
    places: list[Named] | None = None  # Where the person is, if this stands for one.
    identifiers: list[str] = []  # The person's ids and other texts, to look for as names.
    mentioned: list[str] | None = None  # Other people's records that have one. None until they are searched.
    returned: bool = False  # It was erased before, and has come back.
    within: Name | None = None  # Its record, if it is only one of that record's rows.
    clean_since: float | None = None  # When the nodes were first seen without it.
    # Evidence
    record_id: str | None = None
    claims: Evidence | None = None
    seen: set[int] = set()  # The witness's needles that a scan found before any purge.
    names_seen: dict[str, bool] = {}  # Likewise the spellings of its name, with whether they filled a field.
    searched: bool = False  # That scan read every file of every node, before the forget.
    listed_in_part: bool = False  # A node was down when its namespace or subject was listed, and may have had more.
    by_name: bool = False  # It has no witness, and matched only because a scan found its name.
    purged: bool = False
    purged_at: float | None = None  # By the system's clock, which is the one that dates a backup's files.
    partial_purge: PartialPurge | None = None
    name_gone: bool = False  # A scan has shown that the purge took its name from the files.
    in_backups: set[tuple[int, str]] = set()  # The size and digest of each file of a backup that had its name.
    unsearched: str = ""  # Why its name shows nothing about earlier versions and deleted records.
    rewritten: bool = False  # The key has since been given a new record through a guard.
    evidence: Evidence = Evidence(within_lag=True)

    @property
    def quarantined(self) -> bool:
        return self.phase is not Phase.RELEASED

    @property
    def parked(self) -> bool:
        """Its key stays quarantined, and nothing is sent to the store. A write-back destroys nothing, so it goes on."""
        return self.held is not None and self.phase in (Phase.OVERWRITE, Phase.FORGET)

    @property
    def in_progress(self) -> bool:
        return self.quarantined and not self.parked

    @property
    def is_beside_records(self) -> bool:
        """It stands for a namespace or subject whose case also has records, which must be shown gone too."""
        return self.name == NOTHING and not self.quarantined and self.sent_at is None

    @property
    def likeness_id(self) -> str:
        return f"{self.id} likeness"

    def restart(self, phase: Phase) -> None:
        self.phase, self.token, self.sent_at, self.purged = phase, random_id(), None, False


class Member(Struct, frozen=True):
    client: str = field(name="site")  # The back end's identity.
    name: Name
    item: str


class Person(Struct, kw_only=True):
    """Whom a request across stores is about."""

    subject: str
    ids: dict[str, list[str]] = {}
    also: list[str] = []
    copied: list[str] = []  # Texts of the person's records that were found in those of others.

    @property
    def all_ids(self) -> dict[str, list[str]]:
        return self.ids | {SUBJECT: [self.subject]}

    @property
    def identifiers(self) -> list[str]:
        return list(dict.fromkeys([self.subject, *(value for values in self.ids.values() for value in values)]))

    @property
    def subjects_in_home(self) -> list[str]:
        """An id of another kind may be somebody else's subject, unless it is an address or a phone number."""
        return list(dict.fromkeys([self.subject, *filter(is_identifying, self.identifiers)]))

    def joined(self, later: "Person") -> "Person":
        also = list(dict.fromkeys([*self.also, *later.also]))
        return Person(subject=self.subject, ids=self.ids | later.ids, also=also, copied=self.copied)


class Row(Struct, kw_only=True):
    """One store of a request across stores. It names no record, so it outlives the case."""

    name: str
    client: str = ""  # Its identity, once it has answered.
    problem: str = ""  # Why the person's records there could not be listed.
    doubt: str = ""
    notes: list[str] = []  # What else its forget reached.
    sizes: dict[str, int] = {}  # The rows or lines of each record, by a keyed hash.
    finished: Evidence | None = None
    clean_since: float | None = None  # The latest of its finished items'.
    kept_for: float = 0.0
    declared: list[str] = []
    waiver: str = ""  # The entry's standing reason, if that was needed.
    searched: int | None = None  # How many records, rows or lines were read for mentions.
    theirs: int = 0
    redacted: bool = False  # A mention was taken out of somebody else's record.
    restored: bool = False

    @property
    def count(self) -> int:
        return sum(self.sizes.values())


class CaseFile(Struct, kw_only=True):
    """One request. Several can share an item."""

    transaction: str
    intent: int
    pending: list[Member]
    matched: list[str]
    finished: Evidence | None = None  # Of the matched items that are complete, together.
    discards: list[int] = []  # The ledger entries that destroy their witnesses.
    checks: dict[str, list[Check]] = {}  # By back end.
    witnesses_gone_at: float | None = None  # When that was first read back, if the key server has snapshots.
    request: str = ""  # A keyed hash that recognises the same request when it is made again.
    circumstances: Circumstances = ORDINARY  # As they were when it was opened.
    stores: dict[str, str] = {}  # What a caution calls each back end, by its identity.
    found_in: list[str] = []  # The back ends in which something matched.
    unsearched: dict[str, str] = {}  # By back end, as in `Item`.
    waiver: str = ""
    watched: bool = False  # It has left tags, so it is kept when it closes, without its person, to be opened again.
    # A request across stores
    person: Person | None = None
    rows: list[Row] = []
    parts: list[int] = []  # The intents of its forgets in the home.
    mentioned_in_home: list[str] | None = None
    excused: dict[str, bool] = {}  # Keyed hashes of mentions that were declared to be another's, or else waived.


class Notes(Struct, kw_only=True):
    """About one back end."""

    replicas: list[str] = []  # Only in an older home. They are read as nodes.
    backups: list[str] = []
    distrusted: bool = False
    unpurged: bool = False  # A forget matched nothing and closed without a purge, so the next one asked for runs.
    nodes: list[Node] = []
    retired: int = 0
    # From its `Origin`, if it has one.
    kind: str = ""
    part: str = ""
    history: list[str] = []


Sealing = tuple[Item, str, Witness, float]  # A witness or a likeness, with its item, its id and its time to live.


class CaseStore:
    """Loads and saves a guard's state. Whoever changes an item has its key's lock, and has loaded it under that."""

    def __init__(self, memory: Memory) -> None:
        self.port = GuardPort(memory)
        self._lock_names: dict[str, str] = {}

    @contextmanager
    def locked(self, client: BackendClient, names: Iterable[Name] | None) -> Iterator[None]:
        """Lock these keys, or with None all, against every thread, process and machine. Keys share a few locks."""
        stripes = range(_STRIPES) if names is None else sorted({crc32(_key(n).encode()) % _STRIPES for n in names})
        with self._taken(client.identity, stripes):
            yield

    @contextmanager
    def all_locked(self, identities: Iterable[str]) -> Iterator[None]:
        """Lock every key of these stores, which need not be at hand."""
        with ExitStack() as locks:
            for identity in sorted(identities):
                locks.enter_context(self._taken(identity, range(_STRIPES)))
            yield

    @contextmanager
    def _taken(self, identity: str, stripes: Sequence[int]) -> Iterator[None]:
        if identity not in self._lock_names:  # Keyed, since a path in it can name somebody.
            self._lock_names[identity] = self.port.read(lambda home: home.keyed_hash(["lock", identity]))
        with self.port.key_locks.taken(self._lock_names[identity], stripes):
            yield

    def restored_at(self) -> int:
        return self.port.read(HomeState.restored_at)

    def items(self, client: BackendClient, names: Iterable[Name] | None = None) -> list[Item]:
        """Load the open items with these names, or all of them."""
        self.port.require_key_locks()
        if names is None:
            return self.port.read(lambda home: all_items(home, client.identity))
        unique = dict.fromkeys(names)
        return self.port.read(lambda home: [item for name in unique for item in items_of(home, client.identity, name)])

    def reload(self, client: BackendClient, items: Iterable[Item]) -> list[Item]:
        """Load these items again, leaving out any that another process has finished meanwhile."""
        wanted = {item.id: item.name for item in items}
        return [item for item in self.items(client, wanted.values()) if item.id in wanted]

    def save(self, client: BackendClient, items: list[Item], sealing: Iterable[Sealing] = ()) -> None:
        """Store items, and with them any new witnesses and likenesses."""
        if items:
            with self.port.locked(under_key_locks=True) as home, home.transaction():
                put_items(home, client.identity, items)
                for item, key, witness, ttl in sealing:
                    home.put({(witness_area(client.identity, item.name), key): encode(witness)}, ttl)

    def witnesses(self, client: BackendClient, items: Iterable[Item]) -> dict[str, Witness]:
        """Load each item's witness. One that has passed the policy's limit is missing."""
        return self._sealed({item.id: (witness_area(client.identity, item.name), item.id) for item in items})

    def likenesses(self, client: BackendClient, items: Iterable[Item]) -> dict[str, Witness]:
        """Load each held item's witness as digests. Those are sealed too, since they give a short value away."""
        return self._sealed({item.id: (witness_area(client.identity, item.name), item.likeness_id) for item in items})

    def _sealed(self, places: dict[str, tuple[Area, str]]) -> dict[str, Witness]:
        stored = self.port.read(lambda home: {item: home.get(*place) for item, place in places.items()})
        return {item: decode(raw, Witness) for item, raw in stored.items() if raw}

    def case_file(self, transaction: str) -> CaseFile | None:
        return self.port.read(lambda home: case_file(home, transaction))

    def notes(self, client: BackendClient) -> Notes:
        return self.port.read(lambda home: _notes(home, client.identity))

    def change_notes(self, client: BackendClient, change: Callable[[Notes], Notes]) -> None:
        with self.port.locked() as home, home.transaction():
            put_notes(home, client.identity, change(_notes(home, client.identity)))


def items_area(identity: str) -> Area:
    return ("items", identity)


def witness_area(identity: str, name: Name) -> Area:
    """Give each name a namespace, whose key then also takes the witnesses that a restored home does not know."""
    return ("witnesses", f"{identity} {_key(name)}")


def stored_witness(home: HomeState, member: Member) -> Witness | None:
    return load(home, witness_area(member.client, member.name), member.item, Witness)


def items_of(home: HomeState, identity: str, name: Name) -> list[Item]:
    return load(home, items_area(identity), _key(name), list[Item]) or []


def all_items(home: HomeState, identity: str) -> list[Item]:
    return [item for raw in home.everything(items_area(identity)) for item in decode(raw, list[Item])]


def put_items(home: HomeState, identity: str, items: list[Item], done: Collection[str] = ()) -> list[Name]:
    """Store items, one record a name, without those that are `done`. Returns the names that have none left."""
    shelves = {name: {each.id: each for each in items_of(home, identity, name)} for name in {i.name for i in items}}
    for item in items:
        shelves[item.name][item.id] = item
    kept = {name: [item for item in shelf.values() if item.id not in done] for name, shelf in shelves.items()}
    home.put({(items_area(identity), _key(name)): encode(left) for name, left in kept.items() if left})
    return [name for name, left in kept.items() if not left]


def discard(home: HomeState, identity: str, names: list[Name], items: list[Item]) -> None:
    """Discard these names with all their witnesses, and these items' witnesses."""
    records = [(items_area(identity), _key(name)) for name in names]
    records += [(witness_area(identity, item.name), item.id) for item in items]
    records += [(witness_area(identity, item.name), item.likeness_id) for item in items if not item.held]
    home.discard(records, [witness_area(identity, name) for name in names])


def case_file(home: HomeState, transaction: str) -> CaseFile | None:
    return load(home, CASES, transaction, CaseFile)


def any_case_file(home: HomeState, transaction: str) -> CaseFile | None:
    """Load a case that is open, or else one that was kept when it closed."""
    return case_file(home, transaction) or load(home, _CLOSED, transaction, CaseFile)


def put_closed(home: HomeState, case: CaseFile) -> None:
    home.put({(_CLOSED, case.transaction): encode(replace(case, person=None, mentioned_in_home=[]))})


def case_files(home: HomeState) -> list[CaseFile]:
    return [decode(raw, CaseFile) for raw in home.everything(CASES)]


def put_cases(home: HomeState, cases: Iterable[CaseFile]) -> None:
    home.put({(CASES, case.transaction): encode(case) for case in cases})


def load(home: HomeState, area: Area, key: str, kind: type[_T]) -> _T | None:
    raw = home.get(area, key)
    return decode(raw, kind) if raw else None


def encode(state: object) -> bytes:
    # The standard library's JSON, because a foreign store's key can hold bytes that are not UTF-8.
    return FORMAT + json.dumps(msgspec.to_builtins(state)).encode()


def decode(raw: bytes, kind: type[_T]) -> _T:
    if raw[:1] != FORMAT:
        raise StorageError("A guard's case has a newer format. Upgrade unghost to open it.")
    return msgspec.convert(json.loads(raw[1:]), kind)


def all_notes(home: HomeState) -> dict[str, Notes]:
    """Load the notes on every store, by its identity. An older home may know one only from its open cases."""
    in_cases = (member.client for case in case_files(home) for member in case.pending)
    return {identity: _notes(home, identity) for identity in sorted({*home.names(_NOTES), *in_cases})}


def put_notes(home: HomeState, identity: str, notes: Notes) -> None:
    home.put({(_NOTES, identity): encode(notes)})


def discard_notes(home: HomeState, identity: str) -> None:
    home.discard([(_NOTES, identity)])


def _notes(home: HomeState, identity: str) -> Notes:
    notes = load(home, _NOTES, identity, Notes) or Notes()
    return replace(notes, replicas=[], nodes=[*notes.nodes, *map(Node, notes.replicas)])


def _key(name: Name) -> str:
    return json.dumps(name)


def discover(store: CaseStore, client: BackendClient) -> Nodes:
    """List a store's copies and remember them. It stops listing a node that is down, and a caller can omit a backup."""
    try:
        origin, listed = client.origin(), client.nodes()
    except BackendError:
        origin, listed = None, Nodes([UNLISTED], balanced=not client.has("replicas"))
    awaited: list[Replica] = []
    has_cases = cache(lambda: bool(store.items(client)))

    def learn(notes: Notes) -> Notes:
        known, awaited[:] = nodes.update(notes.nodes, origin, listed.replicas, has_cases)
        history = [*dict.fromkeys([*notes.history, *(origin.history if origin else ())])][-_HISTORY:]
        backups = [*dict.fromkeys([*notes.backups, *map(str, client.backups or ())])]
        return replace(notes, nodes=known, history=history, backups=backups)

    if (learned := learn(known := store.notes(client))) != known:
        store.change_notes(client, learn)
    return Nodes([*listed.replicas, *awaited], listed.balanced, list(map(Path, learned.backups)), learned.retired)
