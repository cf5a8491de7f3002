"""Setting items aside while a legal hold covers them, and taking them up again afterwards.

A hold can last for years. A record that is still in its store needs no witness meanwhile: a digest
recognises it, and the release takes a new one. Otherwise the witness outlives the policy's limit,
since nothing else can show that what is left has gone.
"""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard import requests
from unghost.guard.case_store import CaseStore, Held, Item, Phase, Sealing, Witness, discover
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.names import named_by
from unghost.guard.protocol import Name, Namespace
from unghost.guard.witness import capture
from unghost.rules import names
from unghost.rules.durations import seconds
from unghost.rules.verdict import Evidence
from unghost.store.guard_port import HomeState

_UNTIL_THE_RELEASE = seconds("36500d")

_SEPARATORS = ":/."  # By which stores join a namespace and a key into one name.


# Which legal holds cover a foreign store's record. Where that cannot be told, the record is kept.


class Cover(NamedTuple):
    holds: frozenset[str] = frozenset()  # The ids of those that are known to cover it.
    doubt: str = ""  # Why another one may.

    @property
    def keeps(self) -> bool:
        return bool(self.holds or self.doubt)


class Coverage:
    """The holds in force at one moment. Make it under the keys' locks, just before acting on them."""

    def __init__(self, store: CaseStore, client: BackendClient) -> None:
        self._client = client
        self._holds, self._tags_of = store.port.read(HomeState.holds)
        self._listings: dict[str, set[Name] | str] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def of(self, item: Item, witness: Witness | None) -> Cover:
        # A hold does not lapse because the store has stopped listing the record.
        found = {hold.id for hold in self._holds if item.held and hold.id in item.held.holds}
        named = named_by(item)
        for each in (*([named] if named else ()), *(place for place in item.places or () if not place.pieces)):
            found |= self._by_name((each.namespace, each.key))
        doubt = ""
        for hold in (hold for hold in self._holds if not hold.of_a_name and hold.id not in found):
            answer = self._is_about(item, witness, hold.subject) if hold.subject else "restored data lacks whose it is"
            if isinstance(answer, str):
                doubt = answer
            elif answer:
                found.add(hold.id)
        return Cover(frozenset(found), "" if found else doubt)

    def _by_name(self, name: Name) -> set[str]:
        """Find the holds on a name. One that was placed without the back end at hand can have any spelling."""
        found: set[str] = set()
        for spelling in _spellings(name):
            tags = self._tags_of(*_as_in_a_home(spelling))
            matching = {hold.id for hold in self._holds if hold.tag in tags} - found
            if matching and (spelling == name or self._may_name(spelling, name)):
                found |= matching
        return found

    def _may_name(self, spelling: Name, name: Name) -> bool:
        with suppress(BackendError, InvalidInput):  # One that the store refuses names no other record either.
            return self._client.name_of(spelling[1], spelling[0]) == name
        return True

    def _is_about(self, item: Item, witness: Witness | None, subject: str) -> bool | str:
        """Say whether an item is this subject's, or why that cannot be told."""
        spellings = {subject, unicodedata.normalize("NFD", subject)}
        if any(requests.for_subject(each).target in item.asked for each in spellings):
            return True
        if subject not in self._listings:
            self._listings[subject] = self._list(spellings)
        if isinstance(listing := self._listings[subject], str):
            return listing
        if (item.within or item.name) in listing and not item.rewritten:
            return True
        # Once it is deleted the store no longer lists it, and only its name and fields can say whose it was.
        deleted = item.sent_at is not None or not item.quarantined
        return deleted and not spellings.isdisjoint([*item.name[0], item.name[1], *_fields(witness)])

    def _list(self, spellings: set[str]) -> set[Name] | str:
        try:
            return {name for spelling in spellings for name in self._client.records_of(spelling)}
        except InvalidInput:
            return f"{self._client.name} knows no subjects"
        except BackendError:
            return f"{self._client.name} did not say whose it is"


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
    """Spell labels as a home does, up to the first that it cannot hold. No hold or policy can name that one."""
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


def review(store: CaseStore, client: BackendClient, items: list[Item], *, thorough: bool = False) -> set[str]:
    """Bring the items in line with the holds, under their keys' locks. Returns the ids of those not to destroy.

    Unless `thorough`, those that are already held are left as they are.
    """
    items = [item for item in items if named_by(item) and (thorough or not item.held)]
    coverage = Coverage(store, client) if items else None
    if coverage is None or not (coverage or any(item.held for item in items)):
        return set()
    covers, changes = _covers(store, client, coverage, items), _Changes(store, client, items)
    for item in items:
        if covers[item.id].keeps:
            changes.keep(item, covers[item.id])
        elif item.held:
            changes.resume(item, item.held)
    changes.save()
    return {item.id for item in items if covers[item.id].keeps}


def would_keep(store: CaseStore, client: BackendClient, items: list[Item]) -> set[str]:
    """Return the ids of the items that a hold would keep, for a dry run."""
    coverage = Coverage(store, client)
    return (
        {item for item, cover in _covers(store, client, coverage, items).items() if cover.keeps} if coverage else set()
    )


def is_kept(store: CaseStore, client: BackendClient, item: Item, value: Witness) -> bool:
    """Whether this is the value that a held item is waiting to forget."""
    return bool(item.held and item.quarantined) and _same(value, store.likenesses(client, [item]).get(item.id))


def is_witnessed(store: CaseStore, client: BackendClient, item: Item, current: Witness) -> bool:
    """Whether this is the very record that an item is to forget, by its witness or else by the digest of that."""
    witness = store.witnesses(client, [item]).get(item.id)
    return _same(current, _digested(witness) if witness else store.likenesses(client, [item]).get(item.id))


def lifetimes(item: Item, limit: float, now: float) -> dict[str, float]:
    """Return how much longer an item's witness and its digest are kept, by their ids."""
    only_remains = item.held is not None and not item.held.in_place
    left = _UNTIL_THE_RELEASE if only_remains else item.opened_at + limit - now
    return {item.id: left, item.likeness_id: _UNTIL_THE_RELEASE}


def _covers(store: CaseStore, client: BackendClient, coverage: Coverage, items: list[Item]) -> dict[str, Cover]:
    """Find each item's holds. A delete takes the whole key, so the items that wait for one share theirs."""
    known = list({item.id: item for item in (*store.items(client, [item.name for item in items]), *items)}.values())
    witnesses = store.witnesses(client, known)
    own = {item.id: coverage.of(item, witnesses.get(item.id)) for item in known}
    shared: dict[Name, Cover] = {}
    for item in (item for item in known if item.quarantined and item.name != NOTHING):
        first, second = shared.get(item.name, Cover()), own[item.id]
        shared[item.name] = Cover(first.holds | second.holds, first.doubt or second.doubt)
    return {item.id: shared.get(item.name, own[item.id]) if item.quarantined else own[item.id] for item in items}


class _Changes:
    def __init__(self, store: CaseStore, client: BackendClient, items: list[Item]) -> None:
        self._store, self._client, self._items, self._nodes = store, client, items, discover(store, client)
        self._witnesses, self._likenesses = store.witnesses(client, items), store.likenesses(client, items)
        self._sealing: list[Sealing] = []
        self._limit = store.port.policy.witness_limit

    def keep(self, item: Item, cover: Cover) -> None:
        with suppress(BackendError, InvalidInput):
            item.matched = item.matched or bool(self._client.remains(item.name))
        if not item.matched:
            return  # There is nothing to keep, so it may end as absent.
        before, witness = item.held, self._witnesses.get(item.id)
        try:
            current = capture(self._client, self._nodes, item.name) if item.quarantined else None
            in_place = bool(current and current.values) and _same(current, self._likeness(item, current))
        except (BackendError, InvalidInput):
            self._likeness(item, None)
            in_place = bool(before and before.in_place)
        in_place &= _untouched(item)
        stopped = in_place and (bool(before and before.expiry_stopped) or self._stop_expiry(item))
        item.held = Held(tuple(sorted(cover.holds)), cover.doubt, in_place, stopped)
        if witness and in_place != (before.in_place if before else True):
            self._sealing.append((item, item.id, witness, self._limit if in_place else _UNTIL_THE_RELEASE))

    def resume(self, item: Item, held: Held) -> None:
        witness, likeness = self._witnesses.get(item.id), self._likenesses.get(item.id)
        try:
            current = capture(self._client, self._nodes, item.name) if item.quarantined else None
        except (BackendError, InvalidInput):
            item.held = Held((), "", held.in_place, held.expiry_stopped)
            return
        if current and likeness and not _same(current, likeness) and item.phase is not Phase.WRITE_BACK:
            item.replaced = True  # By another client, perhaps years ago and with somebody else's record.
            if item.phase is Phase.OVERWRITE:
                item.phase, item.clean = Phase.RELEASED, None
        elif witness is None and current and likeness and _untouched(item) and _is_whole(current, likeness):
            witness, item.seen = current, set()
        if item.quarantined and item.phase is not Phase.WRITE_BACK:
            item.restart(item.phase)
        item.held, item.opened_at, item.evidence = None, self._store.port.clock(), Evidence(within_lag=True)
        if witness:
            self._sealing.append((item, item.id, witness, self._limit))

    def save(self) -> None:
        self._store.save(self._client, self._items, self._sealing)

    def _likeness(self, item: Item, current: Witness | None) -> Witness | None:
        """Digest the witness, once. A record that is being reconciled has more parts than that."""
        witness = self._witnesses.get(item.id)
        if witness and item.quarantined and item.id not in self._likenesses:
            parts = [witness, current] if current and item.phase is Phase.OVERWRITE else [witness]
            values, texts = [v for part in parts for v in part.values], [t for part in parts for t in part.texts]
            self._likenesses[item.id] = likeness = _digested(Witness(tuple(values), tuple(texts)))
            self._sealing.append((item, item.likeness_id, likeness, _UNTIL_THE_RELEASE))
        return self._likenesses.get(item.id)

    def _stop_expiry(self, item: Item) -> bool:
        if self._client.has("stop_expiry"):
            with suppress(BackendError, InvalidInput):
                self._client.ask("stop_expiry", item.name[1], item.name[0])
                return True
        return False


def _untouched(item: Item) -> bool:
    return item.phase is Phase.FORGET and item.sent_at is None


def _digested(witness: Witness) -> Witness:
    values, texts = (tuple(sha256(p.encode()).hexdigest() for p in parts) for parts in (witness.values, witness.texts))
    return Witness(values, texts)


def _is_whole(current: Witness, likeness: Witness) -> bool:
    """Whether this can stand witness again. A remnant, such as a lone vector, cannot for a value that vanished."""
    return bool(current.values) or set(_digested(current).texts) == set(likeness.texts)


def _same(current: Witness | None, likeness: Witness | None) -> bool:
    """Whether this is the held record. One that no read returns, such as an expired row, is known by its texts."""
    if current is None or likeness is None:
        return False
    now = _digested(current)
    return set(now.values) <= set(likeness.values) if now.values else set(now.texts) <= set(likeness.texts)
