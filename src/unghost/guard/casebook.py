"""A guard's state in its home. Whoever changes an item holds its key's lock, and has loaded it under that lock."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from os import O_CREAT, O_RDWR
from typing import TypeVar
from zlib import crc32

import msgspec

from unghost import disk
from unghost.errors import StorageError
from unghost.guard.protocol import Name
from unghost.guard.site import Site
from unghost.guard.state import CaseFile, Item, Notes, Witness
from unghost.store import reserved
from unghost.store.home import Home
from unghost.store.reserved import Area
from unghost.store.sides import Claims, Sides

_T = TypeVar("_T")

FORMAT = b"\x01"
CASES: Area = ("cases",)
WITNESSES: Area = ("witnesses",)

_NOTES: Area = ("sites",)
_STRIPES = 32


class Casebook:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._lock_folder = home.layout.home / "locks"

    @contextmanager
    def locked(self, names: Iterable[Name] | None) -> Iterator[None]:
        """Lock these keys, or with None all, against every thread and process. Keys share a few lock files."""
        stripes = range(_STRIPES) if names is None else sorted({crc32(_key(n).encode()) % _STRIPES for n in names})
        with ExitStack() as held:
            try:
                self._lock_folder.mkdir(exist_ok=True)
                for stripe in stripes:
                    file = held.enter_context(
                        closing(disk.File(str(self._lock_folder / str(stripe)), O_RDWR | O_CREAT))
                    )
                    file.lock.acquire(wait=True)
                    held.callback(file.lock.release)
            except OSError as error:
                raise disk.failure(f"lock a key in {self._lock_folder}", error) from None
            yield

    def items(self, site: Site, names: Iterable[Name] | None = None) -> list[Item]:
        """The open items with these names, or all of them."""
        if names is None:
            stored = self.home.read(lambda sides: reserved.everything(sides, items_area(site.identity)))
            return [item for raw in stored for item in decode(raw, list[Item])]
        unique = dict.fromkeys(names)
        return self.home.read(lambda sides: [item for name in unique for item in items_of(sides, site.identity, name)])

    def reload(self, site: Site, items: Iterable[Item]) -> list[Item]:
        """Those that another process has not finished meanwhile."""
        wanted = {item.id: item.name for item in items}
        return [item for item in self.items(site, wanted.values()) if item.id in wanted]

    def save(self, site: Site, items: list[Item]) -> None:
        if items:
            with self.home.exclusive() as sides, sides.transaction() as claims:
                put_items(sides, claims, site.identity, items)

    def witnesses(self, items: Iterable[Item]) -> dict[str, Witness]:
        """By item. One that has passed the policy's limit is missing."""
        stored = self.home.read(lambda sides: {item.id: reserved.get(sides, WITNESSES, item.id) for item in items})
        return {item: decode(raw, Witness) for item, raw in stored.items() if raw}

    def notes(self, site: Site) -> Notes:
        return self.home.read(lambda sides: _notes(sides, site))

    def change_notes(self, site: Site, change: Callable[[Notes], Notes]) -> None:
        with self.home.exclusive() as sides, sides.transaction() as claims:
            reserved.put(sides, claims, _NOTES, {site.identity: encode(change(_notes(sides, site)))})


def items_area(identity: str) -> Area:
    return ("items", identity)


def items_of(sides: Sides, identity: str, name: Name) -> list[Item]:
    raw = reserved.get(sides, items_area(identity), _key(name))
    return decode(raw, list[Item]) if raw else []


def put_items(
    sides: Sides, claims: Claims, identity: str, items: list[Item], finished: Iterable[Item] = ()
) -> list[tuple[Area, str]]:
    """A name's items share one record. Returns the records that have none left, to be discarded."""
    gone = {item.id: item.name for item in finished}
    names = {*gone.values(), *(item.name for item in items)}
    shelves = {name: {item.id: item for item in items_of(sides, identity, name)} for name in names}
    for item in items:
        shelves[item.name][item.id] = item
    kept = {_key(name): [item for item in shelf.values() if item.id not in gone] for name, shelf in shelves.items()}
    reserved.put(sides, claims, items_area(identity), {key: encode(left) for key, left in kept.items() if left})
    return [(items_area(identity), key) for key, left in kept.items() if not left]


def case_file(sides: Sides, transaction: str) -> CaseFile | None:
    raw = reserved.get(sides, CASES, transaction)
    return decode(raw, CaseFile) if raw else None


def encode(state: object) -> bytes:
    return FORMAT + msgspec.msgpack.encode(state)


def decode(raw: bytes, kind: type[_T]) -> _T:
    if raw[:1] != FORMAT:
        raise StorageError("A guard's case has a newer format. Upgrade unghost to open it.")
    return msgspec.msgpack.decode(raw[1:], type=kind)


def _notes(sides: Sides, site: Site) -> Notes:
    raw = reserved.get(sides, _NOTES, site.identity)
    return decode(raw, Notes) if raw else Notes()


def _key(name: Name) -> str:
    return json.dumps(name)
