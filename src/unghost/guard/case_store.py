"""A guard's state in its home. Whoever changes an item holds its key's lock, and has loaded it under that lock."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec

from unghost.errors import StorageError
from unghost.guard.client import Site
from unghost.guard.protocol import Name
from unghost.guard.state import CaseFile, Item, Notes, Witness
from unghost.ledger.chain import Event
from unghost.store import recovery, reserved
from unghost.store.crypto import token_tag
from unghost.store.home import Home
from unghost.store.key_locks import AdvisoryLocks, FileLocks
from unghost.store.reserved import Area
from unghost.store.storage import Claims, Sides

_T = TypeVar("_T")

FORMAT = b"\x01"
CASES: Area = ("cases",)

_NOTES: Area = ("sites",)
_STRIPES = 32


class Casebook:
    def __init__(self, home: Home) -> None:
        self.home = home
        data_at = home.layout.data_at
        self.locks = FileLocks(data_at / "locks") if isinstance(data_at, Path) else AdvisoryLocks(data_at)
        self._lock_names: dict[str, str] = {}

    @contextmanager
    def locked(self, site: Site, names: Iterable[Name] | None) -> Iterator[None]:
        """Lock these keys, or with None all, against every thread, process and machine. Keys share a few locks."""
        stripes = range(_STRIPES) if names is None else sorted({crc32(_key(n).encode()) % _STRIPES for n in names})
        with self.locks.taken(self._lock_name(site), stripes):
            yield

    def require_locks(self) -> None:
        """Before acting on what was loaded under them: a lock in a database goes with its session."""
        if self.locks.at_risk:
            self.home.read(lambda sides: self.locks.require(sides.engine))

    @contextmanager
    def changing(self) -> Iterator[Sides]:
        """The home's own lock, for a change that needs the keys' locks to hold still."""
        with self.home.exclusive() as sides:
            self.locks.require(sides.engine)
            yield sides

    def _lock_name(self, site: Site) -> str:
        """Keyed, since an identity can hold a path with somebody's name."""
        if site.identity not in self._lock_names:
            tag = self.home.read(lambda sides: token_tag(sides.keyring.root_key, ["lock", site.identity]))
            self._lock_names[site.identity] = tag.hex()
        return self._lock_names[site.identity]

    def note_rewrite(self) -> None:
        """Move the keyring's head, so that a home restored to a time of quarantine knows it was restored."""
        with self.home.exclusive() as sides:
            with sides.transaction():
                sides.journal.append(Event.REWRITTEN)
            recovery.advance(sides)

    def restored_at(self) -> int:
        return self.home.read(lambda sides: sides.journal.standing().restored_at)

    def items(self, site: Site, names: Iterable[Name] | None = None) -> list[Item]:
        """The open items with these names, or all of them."""
        self.require_locks()
        if names is None:
            stored = self.home.read(lambda sides: reserved.everything(sides, items_area(site.identity)))
            return [item for raw in stored for item in decode(raw, list[Item])]
        unique = dict.fromkeys(names)
        return self.home.read(lambda sides: [item for name in unique for item in items_of(sides, site.identity, name)])

    def reload(self, site: Site, items: Iterable[Item]) -> list[Item]:
        """Those that another process has not finished meanwhile."""
        wanted = {item.id: item.name for item in items}
        return [item for item in self.items(site, wanted.values()) if item.id in wanted]

    def save(self, site: Site, items: list[Item], sealing: Iterable[tuple[Item, str, Witness, float]] = ()) -> None:
        """`sealing` has witnesses and likenesses, each with its item, its id and its time to live."""
        if items:
            with self.changing() as sides, sides.transaction() as claims:
                put_items(sides, claims, site.identity, items)
                for item, key, witness, ttl in sealing:
                    reserved.put(sides, claims, {(witness_area(site.identity, item.name), key): encode(witness)}, ttl)

    def witnesses(self, site: Site, items: Iterable[Item]) -> dict[str, Witness]:
        """By item. One that has passed the policy's limit is missing."""
        return self._sealed({item.id: (witness_area(site.identity, item.name), item.id) for item in items})

    def likenesses(self, site: Site, items: Iterable[Item]) -> dict[str, Witness]:
        """By item: a held one's witness as digests. A short value can be guessed from them, so they are sealed too."""
        return self._sealed({item.id: (witness_area(site.identity, item.name), item.likeness_id) for item in items})

    def _sealed(self, places: dict[str, tuple[Area, str]]) -> dict[str, Witness]:
        stored = self.home.read(lambda sides: {item: reserved.get(sides, *place) for item, place in places.items()})
        return {item: decode(raw, Witness) for item, raw in stored.items() if raw}

    def notes(self, site: Site) -> Notes:
        return self.home.read(lambda sides: _notes(sides, site))

    def change_notes(self, site: Site, change: Callable[[Notes], Notes]) -> None:
        with self.home.exclusive() as sides, sides.transaction() as claims:
            reserved.put(sides, claims, {(_NOTES, site.identity): encode(change(_notes(sides, site)))})


def items_area(identity: str) -> Area:
    return ("items", identity)


def witness_area(identity: str, name: Name) -> Area:
    """A namespace for each name, so that its key also takes witnesses that a restored home has lost sight of."""
    return ("witnesses", f"{identity} {_key(name)}")


def items_of(sides: Sides, identity: str, name: Name) -> list[Item]:
    raw = reserved.get(sides, items_area(identity), _key(name))
    return decode(raw, list[Item]) if raw else []


def put_items(sides: Sides, claims: Claims, identity: str, items: list[Item], done: Collection[str] = ()) -> list[Name]:
    """A name's items share one record. Returns the names that have none left once those `done` are taken out."""
    shelves = {name: {each.id: each for each in items_of(sides, identity, name)} for name in {i.name for i in items}}
    for item in items:
        shelves[item.name][item.id] = item
    kept = {name: [item for item in shelf.values() if item.id not in done] for name, shelf in shelves.items()}
    reserved.put(
        sides, claims, {(items_area(identity), _key(name)): encode(left) for name, left in kept.items() if left}
    )
    return [name for name, left in kept.items() if not left]


def discard(sides: Sides, identity: str, names: list[Name], items: list[Item]) -> None:
    """These names with all their witnesses, and these items' witnesses."""
    records = [(items_area(identity), _key(name)) for name in names]
    records += [(witness_area(identity, item.name), item.id) for item in items]
    records += [(witness_area(identity, item.name), item.likeness_id) for item in items if not item.held]
    reserved.discard(sides, records, [witness_area(identity, name) for name in names])


def case_file(sides: Sides, transaction: str) -> CaseFile | None:
    raw = reserved.get(sides, CASES, transaction)
    return decode(raw, CaseFile) if raw else None


def case_files(sides: Sides) -> list[CaseFile]:
    return [decode(raw, CaseFile) for raw in reserved.everything(sides, CASES)]


def put_cases(sides: Sides, claims: Claims, cases: Iterable[CaseFile]) -> None:
    reserved.put(sides, claims, {(CASES, case.transaction): encode(case) for case in cases})


def encode(state: object) -> bytes:
    # The standard library's JSON, because a foreign store's key can hold bytes that are not UTF-8.
    return FORMAT + json.dumps(msgspec.to_builtins(state)).encode()


def decode(raw: bytes, kind: type[_T]) -> _T:
    if raw[:1] != FORMAT:
        raise StorageError("A guard's case has a newer format. Upgrade unghost to open it.")
    return msgspec.convert(json.loads(raw[1:]), kind)


def _notes(sides: Sides, site: Site) -> Notes:
    raw = reserved.get(sides, _NOTES, site.identity)
    return decode(raw, Notes) if raw else Notes()


def _key(name: Name) -> str:
    return json.dumps(name)
