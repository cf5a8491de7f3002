"""A person's texts in other people's records.

The person's ids, and the texts that the request names, count wherever they are. A text of one of the person's own
records counts only where it looks like a copy: many people say the same things, and an agent says them to all.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from ahocorasick_rs import AhoCorasick

from unghost.errors import BackendError, DamagedRecord, InvalidInput
from unghost.guard import case_store
from unghost.guard.case_store import HOME, CaseFile, CaseStore, Item, Person, Witness
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.protocol import Name, Part, strings_in
from unghost.rules.identifiers import TELLING, follows_a_person, is_identifying, is_slight, names_a_person
from unghost.store.guard_port import HomeState
from unghost.store.memory import Memory
from unghost.wording import counted

if TYPE_CHECKING:
    from unghost.rules.mentions import Matcher

_QUOTED = 40  # Characters. A shorter sentence is often the start of somebody else's.
_FEW = 10  # What more records than this have as a value is nobody's own. Any number may quote one person.
_OF_AGENTS = ("output", "response", "completion", "answer", "reply", "system", "system_prompt", "instructions")

Record = tuple[str, Name]  # With the name of its store.


@dataclass(eq=False)
class Sought:
    """What one request looks for."""

    person: Person
    texts: Mapping[str, Iterable[str]]  # Those of the person's own records, by store.
    own: set[Record]
    # Lists the person's records in a store as they are now. It is called only if there would be a mention.
    listed: Callable[[str], Iterable[Name]] = lambda store: ()
    found: dict[Record, set[str]] = field(default_factory=lambda: defaultdict(set))  # With the spellings.

    @cached_property
    def matcher(self) -> "Matcher | None":
        return _matcher(_loose_texts(self.person))


class _Finds(NamedTuple):
    """The records that have one text."""

    whole: set[Record]  # As a value of their own.
    inside: set[Record]
    ownerless: set[Record]
    of_agents: set[Record]  # As something that an agent or its instructions say.


def label(record: Record) -> str:
    """Name a record as a dry run shows it, and as `theirs` takes it."""
    store, (namespace, key) = record
    return f"{store}:{'/'.join((*namespace, key))}"


def describe(store: str, count: int) -> str:
    return (
        f"{counted(count, 'record')} of other people or of nobody in {store} with one of the person's texts"
        " (a dry run lists them: redact each, or name it with --theirs if the text is that person's own)"
    )


def search(stores: Mapping[str, Iterable[Part]], requests: Sequence[Sought]) -> dict[str, int]:
    """Read each store once for all requests. Returns how many parts each had, leaving out a store that failed."""
    if not requests:
        return {}
    reading, sizes = _Reading(requests), {}
    for store, parts in stores.items():
        try:
            sizes[store] = sum(reading.take(store, part) for part in parts)
        except (BackendError, DamagedRecord, InvalidInput):
            continue
    for request in requests:
        reading.add_copies(request)
        for store in {store for store, _ in request.found}:
            for name in request.listed(store):
                request.found.pop((store, name), None)
    return sizes


class _Reading:
    def __init__(self, requests: Sequence[Sought]) -> None:
        self._requests = requests
        self._candidates = {request: _candidates(request) for request in requests}
        self._by_id: dict[str, list[Sought]] = defaultdict(list)
        for request in requests:
            for text in request.person.identifiers:
                self._by_id[text].append(request)
        # Where a text alone is not looked for: a short one would be found by chance, and a number may be no text.
        self._in_fields = any(is_slight(text) or text.isdecimal() for text in self._by_id)
        self._exact: dict[str, list[Sought]] = defaultdict(list)
        for request in requests:
            for text in _exact_texts(request.person):
                self._exact[text].append(request)
        self._finds = {
            text: _Finds(set(), set(), set(), set()) for texts in self._candidates.values() for text in texts
        }
        self._patterns = list({*self._exact, *self._finds})
        self._search = AhoCorasick(self._patterns).find_matches_as_indexes if self._patterns else None
        self._any = _matcher([text for request in requests for text in _loose_texts(request.person)])
        self._own = {record for request in requests for record in request.own}

    def take(self, store: str, part: Part) -> int:
        record, texts = (store, part.record), [*part.record[0], part.record[1], *part.subjects, *part.texts]
        joined = "\0".join(["", *texts, ""]).encode(errors="replace").decode()
        for index, start, end in self._search(joined, overlapping=True) if self._search else ():
            text = self._patterns[index]
            # The id of `ann-2` is no mention of `ann`.
            if text in self._exact and _is_whole(joined, start, end, part.subjects):
                for request in self._exact[text]:
                    self._note(request, record, [text])
            if finds := self._finds.get(text):
                is_value = joined[start - 1] == joined[end] == "\0"
                group = finds.ownerless if part.ownerless else finds.whole if is_value else finds.inside
                if group is finds.inside or len(group) <= _FEW + 1 or record in self._own:
                    group.add(record)
                if not finds.of_agents and record not in self._own and _is_an_agents(part.value, text):
                    finds.of_agents.add(record)
        if self._in_fields:
            self._take_ids(record, part)
        if self._any and self._any.is_in(joined.replace("\0", " | ")):
            for request in (request for request in self._requests if request.matcher):
                self._note(request, record, [each for text in texts for each in _spellings(request, text)])
        return 1

    def _take_ids(self, record: Record, part: Part) -> None:
        """Note the ids that stand where only a person's would, in a field or in a key."""
        name = "/".join((*part.record[0], part.record[1]))
        found = {
            *_in_fields_of_people(part.value),
            *(each for each in self._by_id if each in name and follows_a_person(name, each)),
        }
        for text in found.difference(part.subjects):
            for request in self._by_id.get(text, ()):
                self._note(request, record, [text])

    def add_copies(self, request: Sought) -> None:
        for text, stores in self._candidates[request].items():
            whole, inside, ownerless, of_agents = (group - request.own for group in self._finds[text])
            if is_identifying(text):
                copies = whole | inside | ownerless if len(whole) < 2 else set()
            elif of_agents or sum(store in stores for store, _ in whole) > (len(text) >= _QUOTED):  # Others say it too.
                copies = set()
            else:
                copies = ownerless | (whole | inside if len(text) >= _QUOTED else set())
            for record in copies if len(whole | ownerless) <= _FEW else ():
                self._note(request, record, [text])

    def _note(self, request: Sought, record: Record, spellings: Sequence[str]) -> None:
        if spellings and record not in request.own:
            request.found[record].update(spellings)


def _candidates(request: Sought) -> dict[str, set[str]]:
    """Return the person's texts that may have been copied, each with the stores that had it."""
    found = defaultdict(set)
    for store, texts in request.texts.items():
        for text in filter(_may_be_copied, strings_in(list(texts))):
            found[text].add(store)
    return found


def _is_an_agents(value: Any, text: str) -> bool:
    """Whether a row, or a message of a conversation, has the text in an agent's role or field."""
    if not isinstance(value, dict):
        return False
    if any(value.get(name) == text for name in _OF_AGENTS):
        return True
    said = value.get("messages", [value])
    listed = [each for each in said if isinstance(each, dict)] if isinstance(said, list) else []
    return any(each.get("role") in ("assistant", "system") and text in each.values() for each in listed)


def _in_fields_of_people(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for field_name, part in value.items():
            yield from _in_fields_of_people(part, f"{name}.id" if field_name == "id" and name else str(field_name))
    elif isinstance(value, list):
        for part in value:
            yield from _in_fields_of_people(part, name)
    elif isinstance(value, str) and value[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            yield from _in_fields_of_people(msgspec.json.decode(value), name)
    elif type(value) in (str, int) and names_a_person(name):
        yield str(value)


def _matcher(texts: Sequence[str]) -> "Matcher | None":
    from unghost.rules.mentions import Matcher  # Its patterns take a tenth of a command's start.

    return Matcher(list(dict.fromkeys(texts)), allow_short=True) if texts else None


def _spellings(request: Sought, text: str) -> list[str]:
    return request.matcher.mentions_in(text) if request.matcher else []


def _loose_texts(person: Person) -> list[str]:
    """List the texts that are matched as a forget of mentions does: a phone number however it is grouped."""
    return [*person.also, *filter(is_identifying, person.identifiers)]


def _exact_texts(person: Person) -> set[str]:
    return {*(text for text in person.identifiers if not (is_slight(text) or is_identifying(text))), *person.copied}


def _may_be_copied(text: str) -> bool:
    return (
        "\0" not in text
        and (len(text) >= TELLING or is_identifying(text))
        and text == text.encode(errors="replace").decode()
    )


def _is_whole(joined: str, start: int, end: int, subjects: Sequence[str]) -> bool:
    text = joined[start:end]
    if joined[start - 1].isalnum() or joined[end].isalnum():
        return False
    if any(text != each and (at := each.find(text)) >= 0 and joined.startswith(each, start - at) for each in subjects):
        return False
    # A number ends an id such as `cache_u1041`, but a word may go on, as `ann` does in `ann-marie`.
    goes_on = re.match(r"[-_.][^\W_]", joined[end : end + 2]) or re.match(
        r"[^\W_][-_.]", joined[max(start - 2, 0) : start]
    )
    return not (goes_on and text.isalpha())


def in_home(memory: Memory) -> Iterator[Part]:
    for item in memory.export(readable=True):
        name: Name = (tuple(item["namespace"]), item.get("key", ""))
        name = name if name[1] else (name[0][:-1], name[0][-1])
        value = item["value"] if "value" in item else [item["messages"], item["state"]]
        yield Part(name, name, value, strings_in(value), item["subjects"])


def own_in_home(memory: Memory, subjects: Collection[str]) -> list[Name]:
    """List the home's records and conversations that have one of these subjects."""
    return [part.record for part in in_home(memory) if not set(part.subjects).isdisjoint(subjects)]


# The open requests of a guard


def review(store: CaseStore, clients: Sequence[BackendClient], transactions: Iterable[str]) -> None:
    """Search the stores that these cases have not yet found free of mentions, and note what is there."""
    by_identity = {client.identity: client for client in clients}
    cases = [case for each in set(transactions) if (case := store.case_file(each)) and case.person]
    items = {client: {item.id: item for item in store.items(client)} for client in clients} if cases else {}
    requests, due = {}, set[str]()
    for case in cases:
        own = {
            client: [known[m.item] for m in case.pending if m.item in known and m.client == client.identity]
            for client, known in items.items()
        }
        waiting = {
            c.identity
            for c, mine in own.items()
            if any(item.places is not None and item.mentioned != [] for item in mine)
        }
        if waiting := waiting | ({HOME} if case.mentioned_in_home != [] else set()):
            requests[case.transaction] = _sought(store, case, own)
            due |= waiting
    names = {HOME: HOME} | {identity: client.name for identity, client in by_identity.items()}
    parts = {names[each]: in_home(store.port.memory) if each == HOME else by_identity[each].parts() for each in due}
    sizes = search(parts, list(requests.values()))
    searched = {identity: sizes[names[identity]] for identity in due if names[identity] in sizes}
    if searched:
        with store.all_locked(searched.keys() - {HOME}), store.port.locked(under_key_locks=True) as home:
            _record(home, requests, searched, names)


def _sought(store: CaseStore, case: CaseFile, items: Mapping[BackendClient, list[Item]]) -> Sought:
    assert case.person
    subjects = case.person.subjects_in_home

    def listed(name: str) -> Iterable[Name]:
        if name == HOME:
            return own_in_home(store.port.memory, subjects)
        client = next(client for client in items if client.name == name)
        try:
            return [each for item in items[client] for place in item.places or () for each in client.listing(place)]
        except (BackendError, InvalidInput):
            return []

    texts = {client.name: texts_of(store.witnesses(client, own).values()) for client, own in items.items()}
    own = {(client.name, item.name) for client, mine in items.items() for item in mine if item.quarantined}
    return Sought(case.person, texts, own, listed)


def texts_of(witnesses: Iterable[Witness]) -> list[str]:
    return [text for witness in witnesses for text in witness.texts]


def excused(home: HomeState, case: CaseFile, labels: Iterable[str]) -> set[str]:
    """Return those of these records that the owner has answered for."""
    return {each for each in labels if tag(home, case, each) in case.excused}


def tag(home: HomeState, case: CaseFile, record: str) -> str:
    return home.keyed_hash(["mention", case.transaction, record])


def _record(
    home: HomeState, requests: Mapping[str, Sought], searched: Mapping[str, int], names: Mapping[str, str]
) -> None:
    shelves = {each: {item.id: item for item in case_store.items_of(home, each, NOTHING)} for each in searched}
    cases = [case for transaction in requests if (case := case_store.case_file(home, transaction)) and case.person]
    for case in cases:
        found = requests[case.transaction].found
        for row in (row for row in case.rows if row.client in searched):
            here = {label(record): texts for record, texts in found.items() if record[0] == names[row.client]}
            answered = excused(home, case, here)
            left = sorted(here.keys() - answered)
            row.searched, row.theirs = (
                searched[row.client],
                sum(case.excused[tag(home, case, each)] for each in answered),
            )
            spellings = sorted({text for each in left for text in here[each]})
            assert case.person
            # These are looked for again when the witnesses that they came from are gone.
            case.person.copied = list(dict.fromkeys([*case.person.copied, *filter(_may_be_copied, spellings)]))
            if row.client == HOME:
                case.mentioned_in_home, row.doubt = left, describe(row.name, len(left)) if left else ""
            for item in (shelves[row.client][m.item] for m in case.pending if m.item in shelves[row.client]):
                row.redacted |= _update(item, left, here, spellings)
    with home.transaction():
        for identity, shelf in shelves.items():
            case_store.put_items(home, identity, list(shelf.values()))
        case_store.put_cases(home, cases)


def _update(item: Item, left: list[str], here: Iterable[str], spellings: list[str]) -> bool:
    """Note the mentions on the item that stands for the person. Returns whether some have been redacted since."""
    redacted = bool(set(item.mentioned or ()) - set(here))
    if redacted:  # The files still have the record as it was, until the next purge.
        item.matched = item.by_name = True
        item.purged = False
    item.mentioned = left
    if new := [text for text in spellings if text not in item.identifiers and not is_slight(text)]:
        item.identifiers, item.searched = [*item.identifiers, *new], False
    return redacted
