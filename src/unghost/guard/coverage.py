"""Which legal holds cover a foreign store's record. Where that cannot be told, the record is kept."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard import requests
from unghost.guard.case_store import Casebook
from unghost.guard.client import Site
from unghost.guard.protocol import Name, Namespace
from unghost.guard.state import Item, Witness
from unghost.store import names, reserved
from unghost.store.crypto import hold_tags
from unghost.store.erasing.holds import HELD_SUBJECTS
from unghost.store.storage import Sides

_SEPARATORS = ":/."  # By which stores join a namespace and a key into one name.


class Cover(NamedTuple):
    holds: frozenset[str] = frozenset()  # The ids of those that are known to cover it.
    doubt: str = ""  # Why another one may.

    @property
    def keeps(self) -> bool:
        return bool(self.holds or self.doubt)


class _Hold(NamedTuple):
    id: str
    tag: bytes
    of_a_name: bool  # Known to be on a key or a namespace.
    subject: str | None


class Coverage:
    """The holds in force at one moment. Make it under the keys' locks, just before acting on them."""

    def __init__(self, book: Casebook, site: Site) -> None:
        self._site = site
        self._root, self._holds = book.home.read(lambda sides: (sides.keyring.root_key, list(_in_force(sides))))
        self._listings: dict[str, set[Name] | str] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def of(self, item: Item, witness: Witness | None) -> Cover:
        # A hold does not lapse because the store has stopped listing the record.
        found = {hold.id for hold in self._holds if item.held and hold.id in item.held.holds}
        found |= self._by_name(item.name)
        doubt = ""
        for hold in (hold for hold in self._holds if not hold.of_a_name and hold.id not in found):
            answer = self._is_about(item, witness, hold.subject) if hold.subject else "restored data lacks whose it is"
            if isinstance(answer, str):
                doubt = answer
            elif answer:
                found.add(hold.id)
        return Cover(frozenset(found), "" if found else doubt)

    def _by_name(self, name: Name) -> set[str]:
        """A hold that was placed without the back end at hand can have any of the name's spellings."""
        found: set[str] = set()
        for spelling in _spellings(name):
            tags = hold_tags(self._root, *_as_in_a_home(spelling))
            matching = {hold.id for hold in self._holds if hold.tag in tags} - found
            if matching and (spelling == name or self._may_name(spelling, name)):
                found |= matching
        return found

    def _may_name(self, spelling: Name, name: Name) -> bool:
        with suppress(BackendError, InvalidInput):  # One that the store refuses names no other record either.
            return self._site.name_of(spelling[1], spelling[0]) == name
        return True

    def _is_about(self, item: Item, witness: Witness | None, subject: str) -> bool | str:
        """Or why that cannot be told."""
        spellings = {subject, unicodedata.normalize("NFD", subject)}
        if any(requests.for_subject(each).target in item.asked for each in spellings):
            return True
        if subject not in self._listings:
            self._listings[subject] = self._list(spellings)
        if isinstance(listing := self._listings[subject], str):
            return listing
        if item.name in listing and not item.rewritten:
            return True
        # Once it is deleted the store no longer lists it, and only its name and fields can say whose it was.
        deleted = item.sent_at is not None or not item.quarantined
        return deleted and not spellings.isdisjoint([*item.name[0], item.name[1], *_fields(witness)])

    def _list(self, spellings: set[str]) -> set[Name] | str:
        try:
            return {name for spelling in spellings for name in self._site.names("keys_of", spelling)}
        except InvalidInput:
            return f"{self._site.name} knows no subjects"
        except BackendError:
            return f"{self._site.name} did not say whose it is"


def _in_force(sides: Sides) -> Iterator[_Hold]:
    for row in sides.tables.holds():
        entry, subject = sides.journal.intent_of(row.id), reserved.get(sides, HELD_SUBJECTS, row.id.hex())
        of_a_name = entry is not None and entry.covers != "subject"
        yield _Hold(row.id.hex(), row.tag, of_a_name, subject.decode() if subject else None)


def _spellings(name: Name) -> list[Name]:
    labels, key = name
    found = [name, ((), key)]
    for join in (separator.join for separator in _SEPARATORS):
        for cut in range(len(labels)):
            found += [(labels[:cut], join((*labels[cut:], key))), ((join(labels[: cut + 1]), *labels[cut + 1 :]), key)]
    return list(dict.fromkeys(found))


def _as_in_a_home(name: Name) -> tuple[Namespace, str | None]:
    labels = normalised(name[0])
    return labels, next(iter(normalised(name[1:])), None) if len(labels) == len(name[0]) else None


def normalised(labels: Namespace) -> Namespace:
    """As a home spells them, up to the first that it cannot hold. No hold or policy can name that one."""
    found = []
    with suppress(InvalidInput):
        for label in labels:
            found.append(names.name(label, "A label"))
    return tuple(found)


def _fields(witness: Witness | None) -> Iterator[str]:
    waiting = [json.loads(value) for value in witness.values] if witness else []
    while waiting:
        if isinstance(part := waiting.pop(), dict | list):
            waiting += part.values() if isinstance(part, dict) else part
        else:
            yield str(part)
    yield from witness.texts if witness else ()
