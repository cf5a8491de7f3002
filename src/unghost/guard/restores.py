"""Noticing that erased records are back, as after a restore, and telling them from a person who has returned.

A request keeps keyed tags of where the person was and of what was there. They give no name back, but a live record's
name and content can be tested against them. A record in the person's place is back if:

1. it has the very content of an erased one, or a serial that only an erased one had; or
2. its store says that it was made before the request; or
3. it has the name of an erased one, and its texts are that one's and nobody else's.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from unghost.guard import case_store
from unghost.guard.case_store import Witness
from unghost.guard.client import BackendClient
from unghost.guard.protocol import Name, Named, Part, strings_in
from unghost.guard.witness import fingerprint
from unghost.rules.identifiers import TELLING, is_identifying
from unghost.store.guard_port import Area, HomeState

_AREA: Area = ("tags",)

Tagger = Callable[..., str]


class Tags(Struct):
    """What one request erased in one store. Field names are a stored format."""

    transaction: str
    client: str
    store: str  # Its name in the stores file, by which it is known again in a new server.
    at: float = 0.0  # By the system's clock, as a store's own times are.
    tags: set[str] = set()


def tagger(home: HomeState) -> Tagger:
    key = bytes.fromhex(home.keyed_hash(["erased"]))
    return lambda *parts: blake2b(ascii(parts).encode(), key=key, digest_size=12).hexdigest()


def tags_of_places(tag: Tagger, places: Iterable[Named]) -> set[str]:
    return {tag("place", place.namespace, place.subject) for place in places if not place.pieces}


def tags_of_record(tag: Tagger, name: Name, witness: Witness, parts: Sequence[Part] = ()) -> set[str]:
    found = {tag("record", name), *(tag("value", name, value) for value in witness.values)}
    rows = [part for part in parts if part.name != name]
    if not rows:
        found |= {tag("at", name, ""), *(tag("text", name, "", text) for text in _telling(witness.texts))}
    for part in parts:
        found |= {tag("serial", name, part.serial)} if part.serial else set()
    for row in rows:
        found.add(tag("value", name, row.name[1]))
        if row.place and not row.serial:
            found |= {tag("at", name, row.place), *(tag("text", name, row.place, text) for text in _telling(row.texts))}
    return found


def keep(home: HomeState, transaction: str, client: str, store: str, tags: set[str], at: float | None = None) -> None:
    """Add to what a request keeps of one store, inside a transaction."""
    key = f"{transaction} {store or client}"
    stored = case_store.load(home, _AREA, key, Tags)
    earlier = stored.tags if stored else set()
    kept = Tags(transaction, client, store, time.time() if at is None else at, earlier | tags)
    home.put({(_AREA, key): case_store.encode(kept)})


def everything(home: HomeState) -> list[Tags]:
    return [case_store.decode(raw, Tags) for raw in home.everything(_AREA)]


@dataclass
class Finding:
    """What one store now has in the place of one request's person."""

    back: dict[Name, Name] = field(default_factory=dict)  # By the name to forget: its record.
    alike: int = 0  # Records with an erased name and other content, of which nothing says how old they are.
    new: int = 0


class _Candidate(NamedTuple):
    part: Part
    is_back: bool | None  # None if only its texts can tell.
    texts: set[str]  # Those that the erased record had too.
    is_newer: bool = False  # By its store's word.


def find(client: BackendClient, tag: Tagger, kept: Sequence[Tags]) -> dict[str, Finding]:
    """Go through a store once for all requests, and return what is in their places, by transaction."""
    own = [each for each in kept if each.client == client.identity or (client.entry and each.store == client.name)]
    if not own or not client.is_listable:
        return {}
    requests: dict[str, list[Tags]] = defaultdict(list)
    for each in own:
        for known in each.tags:
            requests[known].append(each)
    whole_value = cache(lambda name: tag("value", name, fingerprint(client.read(name))))
    candidates: dict[str, list[_Candidate]] = defaultdict(list)
    for part in (part for part in client.parts() if not part.ownerless):
        namespace = part.record[0]
        places = [tag("record", part.record), *(tag("place", (), subject) for subject in part.subjects)]
        places += [tag("place", namespace[: depth + 1], "") for depth in range(len(namespace))]
        for each in {each.transaction: each for place in places for each in requests.get(place, ())}.values():
            candidates[each.transaction].append(_judged(part, each, tag, whole_value))
    doubtful = [each for found in candidates.values() for each in found if each.is_back is None and each.texts]
    ordinary = _in_other_records(client, doubtful) if doubtful else set()
    return {transaction: _finding(found, ordinary) for transaction, found in candidates.items()}


def _judged(part: Part, kept: Tags, tag: Tagger, whole_value: Callable[[Name], str]) -> _Candidate:
    record, is_row = part.record, part.name != part.record
    if is_row and tag("value", record, part.name[1]) in kept.tags:  # 1
        return _Candidate(part, True, set())
    # A store may cut a time down to its second, but it rounds none up.
    age = None if part.created_at is None else kept.at - part.created_at
    is_older, is_newer = (False, False) if age is None else (age > part.give_or_take, age < 1 - part.give_or_take)
    if part.serial and tag("serial", record, part.serial) in kept.tags:  # 1
        # A restore sets a sequence back, so a row that is dated later may have been given the number again.
        return _Candidate(part, None if is_row and is_newer else True, set())
    if is_older or is_newer or part.serial:  # 2
        return _Candidate(part, is_older, set(), is_newer)
    if not is_row and whole_value(record) in kept.tags:  # 1
        return _Candidate(part, True, set())
    if tag("at", record, part.place) not in kept.tags:
        return _Candidate(part, False, set())
    known = {text for text in _telling(part.texts) if tag("text", record, part.place, text) in kept.tags}  # 3
    return _Candidate(part, None, known)


def _in_other_records(client: BackendClient, candidates: Sequence[_Candidate]) -> set[str]:
    """Find the texts that show nothing, such as an agent's greeting."""
    texts, own = {text for each in candidates for text in each.texts}, {each.part.record for each in candidates}
    return {text for part in client.parts() if part.record not in own for text in texts.intersection(part.texts)}


def _finding(candidates: Sequence[_Candidate], ordinary: set[str]) -> Finding:
    found, staying = Finding(), set()
    # A row with a lower serial than one that is back was there before it, even if it was deleted before the request.
    newest = max((_number(each.part) or 0 for each in candidates if each.is_back), default=0)
    for part, is_back, texts, is_newer in candidates:
        shared = texts - ordinary
        is_version = len(shared) > 1 or (bool(shared) and shared == set(_telling(part.texts)) - ordinary)
        if is_back or is_version or (is_back is False and not is_newer and (_number(part) or newest) < newest):
            found.back[part.name] = part.record
        else:
            staying.add(part.record)
            found.alike, found.new = found.alike + (is_back is None), found.new + 1
    found.back = {name if record in staying else record: record for name, record in found.back.items()}
    return found


def _number(part: Part) -> int | None:
    digits = part.serial.strip("[]")
    return int(digits) if digits.isdecimal() else None


def _telling(texts: Iterable[str]) -> Iterator[str]:
    """Yield the long texts, but no address or number, since a person who returns gives the same again."""
    return (text for text in strings_in(list(texts)) if len(text) >= TELLING and not is_identifying(text))
