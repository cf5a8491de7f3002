"""What one store has around the people of a batch of requests. Each listing is made once for them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from unghost.guard.case_store import CaseStore, Item, discover
from unghost.guard.client import NOTHING, BackendClient, fits
from unghost.guard.entry import Entry, Ids
from unghost.guard.names import is_in_use
from unghost.guard.protocol import Name, Named, Namespace
from unghost.rules.identifiers import as_uuid
from unghost.rules.names import plain_spelling
from unghost.rules.verdict import Circumstances

_NAME_THEN_SEPARATOR = re.compile(r"(?<![^\W_])[^\W\d_]+([-_.])\Z")


class Surroundings:
    def __init__(self, store: CaseStore, client: BackendClient) -> None:
        self.client, self.nodes = client, discover(store, client)
        self._open: dict[str, list[Item]] = defaultdict(list)
        for item in (item for item in store.items(client) if item.name != NOTHING):
            for target in item.asked:
                self._open[target].append(item)

    def half_forgotten(self, target: str) -> list[Name]:
        """List the records that are no longer listed, and without which a request is not complete."""
        return [item.name for item in self._open.get(target, ())]

    def places(self, entry: Entry, ids: Ids) -> list[Named]:
        """Return where a person is, also under this store's own spelling of a UUID."""
        found = entry.places(ids)
        others = (self._subjects[digits] for place in found if (digits := as_uuid(place.subject)))
        return list(
            dict.fromkeys([*found, *(Named("", (), each) for spellings in others for each in sorted(spellings))])
        )

    def records(self, entry: Entry, ids: Ids, people: Callable[[], Iterable[str]]) -> tuple[list[Name], int]:
        """List a person's records, and count those that fit a pattern but may be another's.

        `people` gives the ids that the stores know, in case a pattern needs them.
        """
        client, places = self.client, self.places(entry, ids)
        found = dict.fromkeys(name for place in client.places(places) for name in client.listing(place))
        if found and any(len(place.pieces) > 1 for place in places):
            # `chat-ann-*` also fits the keys of `ann-marie`.
            own = {value for values in ids.values() for value in values}
            for other in (other for other in people() if other not in own and any(each in other for each in own)):
                for place in (place for place in entry.places_of(other) if len(place.pieces) > 1):
                    found = {name: None for name in found if not fits(client.flat_key(name), place.pieces)}
        fitting = {name: [place for place in places if self._is_in(name, place)] for name in found}
        doubtful = {
            name for name, own in fitting.items() if own and all(self._may_be_anothers(name, each) for each in own)
        }
        return [name for name in found if name not in doubtful], len(doubtful)

    def _is_in(self, name: Name, place: Named) -> bool:
        return not place.pieces or fits(self.client.flat_key(name), place.pieces)

    def _may_be_anothers(self, name: Name, place: Named) -> bool:
        """Whether a key goes on as a longer name does, as `ann_lee_1` after `ann_`, where other keys do not."""
        if len(place.pieces) != 2 or not (start := _NAME_THEN_SEPARATOR.search(place.pieces[0])):
            return False
        key, separator = self.client.flat_key(name), start[1]
        if not re.match(rf"[^\W\d_]+{re.escape(separator)}", key[len(place.pieces[0]) :]):
            return False
        alike = (each for each in map(self.client.flat_key, self._names) if each.startswith(place.pieces[0]))
        return any(each.count(separator) < key.count(separator) for each in alike)

    @cached_property
    def people(self) -> set[str]:
        """The ids by which this store says whose its records are."""
        found = {subject for subjects in self._owners for subject in subjects if isinstance(subject, str)}
        for template in self.client.entry.namespaces if self.client.entry else ():
            at = template.telling()
            found |= {labels[at] for labels, _ in self._names if len(labels) > at}
        whole = self.client.entry and any(each.expression() == [".+"] for each in self.client.entry.keys)
        return found | set(map(self.client.flat_key, self._names) if whole else ())

    def circumstances(self, places: Collection[Named], going: Collection[Name]) -> Circumstances:
        """Count what a request would leave out, or take from others."""
        similar, shared, namesakes, unattributed = set[object](), 0, 0, 0
        for place in places:
            if place.subject:
                similar |= self._subjects[_alike(place.subject)] - {each.subject for each in places}
                shared, unattributed = shared + self._shared[place.subject], self._owners.count([])
            elif len(place.pieces) == 1:
                similar |= self._keys[_alike(place.key)] - {place.key}
            elif place.namespace:
                similar |= self._namespaces[_plain(place.namespace)] - {place.namespace}
                namesake = (place.namespace[:-1], place.namespace[-1])
                namesakes += namesake not in going and is_in_use(self.client, Named(namesake[1], namesake[0], ""))
        return Circumstances(similar_names=len(similar), shared=shared, namesakes=namesakes, unattributed=unattributed)

    @cached_property
    def names_nobody(self) -> bool:
        """Whether it has records, and the field is in none of them. Then every request would find nothing."""
        if not self.client.has("subjects") or any(self._owners):
            return False
        return any(part.value is not None for part in self.client.parts())

    @cached_property
    def _owners(self) -> list[list[str]]:
        return list(map(list, self.client.lazily("subjects"))) if self.client.has("subjects") else []

    @cached_property
    def _shared(self) -> Counter[str]:
        return Counter(subject for subjects in self._owners if len(set(subjects)) > 1 for subject in set(subjects))

    @cached_property
    def _subjects(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for subject in {subject for subjects in self._owners for subject in subjects if isinstance(subject, str)}:
            found[_alike(subject)].add(subject)
        return found

    @cached_property
    def _names(self) -> list[Name]:
        return self.client.names("keys", ())

    @cached_property
    def _keys(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for key in map(self.client.flat_key, self._names):
            found[_alike(key)].add(key)
        return found

    @cached_property
    def _namespaces(self) -> dict[Namespace, set[Namespace]]:
        found = defaultdict(set)
        for labels in {own[: depth + 1] for own, _ in self._names for depth in range(len(own))}:
            found[_plain(labels)].add(labels)
        return found


def _plain(labels: Namespace) -> Namespace:
    return tuple(map(_alike, labels))


def _alike(name: str) -> str:
    return as_uuid(name) or plain_spelling(name)
