"""The order of a forget of a fact.

1. Read the scope, and let go of the home.
2. Show a judge batches of candidates, each steered by the answers so far. Nothing is chosen on a score.
3. Under the lock, read the scope again. If it has changed, go back to 2 with what is new.
4. Take what was chosen, and the mentions of the texts that were named, in one forget.

The description is personal too. It goes into no record, receipt, token or error.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from unghost.errors import Error, InvalidInput, VersionConflict
from unghost.ledger.receipts import Receipt
from unghost.rules import messages
from unghost.rules.mentions import Matcher
from unghost.rules.names import Namespace
from unghost.store.about import candidates, echoes
from unghost.store.about.candidates import Entry, Name
from unghost.store.about.echoes import Echoes, Fact
from unghost.store.about.ranking import Ranking, Vectors
from unghost.store.crypto import Payload
from unghost.store.erasure import attribution, forget, layouts, mentions, passages
from unghost.store.erasure.late_writes import Cleaner, Run
from unghost.store.erasure.layouts import RecordLayout
from unghost.store.erasure.select import Area
from unghost.store.home import Home
from unghost.store.records import Candidate, Judge, Plan
from unghost.store.search import queries
from unghost.store.sql.tables import Change
from unghost.store.storage import Storage

BATCH = 10
_EMPTY_BATCHES = 2  # So many in a row end the search.
_ROUNDS = 5  # A scope that others keep writing to never stands still.

_NOT_SHOWN = "The judge returned something that it was not shown. Nothing was changed."

Removing = Callable[[Cleaner], AbstractContextManager[Storage]]


@dataclass(repr=False)
class Choice:
    """What a judge has decided, by the candidates' ids."""

    descriptions: list[str]
    accepted: dict[str, Entry] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)


def checked_description(given: object) -> str:
    if not isinstance(given, str) or not given.strip():
        raise InvalidInput("Describe what to forget, in a text.")
    return queries.checked_text(given)


def forget_about(
    home: Home, removing: Removing, vectors: Vectors, description: str, judge: Judge, scope: mentions.Request, dry: bool
) -> Receipt | Plan:
    """Take the four steps. `scope` has no texts yet."""
    if not callable(judge):
        raise InvalidInput("'judge' must be a function from the description and a list of candidates to those that go.")
    if scope.reference and set(echoes.stems_of(scope.reference).values()) & set(echoes.stems_of(description).values()):
        raise InvalidInput("The reference has a word of the description, and the receipt would keep it.")
    if answer := home.read(lambda storage: forget.earlier_answer(storage, _token(storage, scope), dry)):
        return answer
    judging = _Judging(description, judge, vectors)
    gathered = home.read_aside(partial(_Gathered.of, area=scope.area))
    for rounds_left in reversed(range(_ROUNDS)):
        judging.go_through(candidates.offered(gathered.entries, None))
        asked = mentions.with_texts(scope, judging.choice.texts)
        if not home.read(gathered.stands):
            gathered = home.read_aside(partial(_Gathered.of, area=scope.area))
            if judging.is_outdated(candidates.offered(gathered.entries, None), strictly=rounds_left > 0):
                continue
        ahead = home.read_aside(partial(_search_ahead, asked=asked, entries=gathered.entries, choice=judging.choice))
        with removing(cleaner := Echoes(None)) as storage:
            if not gathered.stands(storage):
                gathered, ahead = _Gathered.of(storage, scope.area), None
            elif ahead:  # So the judge's answer is as current as it was a moment ago.
                return carry_out(storage, asked, gathered.entries, judging.choice, cleaner, dry, ahead)
            if not judging.is_outdated(candidates.offered(gathered.entries, None), strictly=rounds_left > 0):
                return carry_out(storage, asked, gathered.entries, judging.choice, cleaner, dry)
    raise VersionConflict("What the judge chose kept changing. Nothing was forgotten. Try again.")


class _Gathered(NamedTuple):
    """An area's entries, and the state of the data before they were read."""

    entries: list[Entry]
    area: Area
    slots: set[int]
    seen: Change
    position: int
    until: float  # Nothing among them expires before this.

    @classmethod
    def of(cls, storage: Storage, area: Area) -> "_Gathered":
        with storage.snapshot():
            seen, position = storage.tables.last_change(), storage.journal.state().position
            slots, now = mentions.slots_of(storage, area), storage.clock()
            until = now if storage.policy.ages else storage.tables.next_expiry(now)
        return cls(candidates.gather(storage, area), area, slots, seen, position, until)

    def stands(self, storage: Storage) -> bool:
        """Whether reading them again would give the same."""
        if storage.journal.state().position != self.position or storage.clock() >= self.until:
            return False
        if (changed := storage.tables.changed_since(self.seen)) is None:
            return False
        touched = {slot for slot, _ in changed}
        return not touched or touched.isdisjoint(self.slots | mentions.slots_of(storage, self.area))


class _Ahead(NamedTuple):
    removal: "_Removal"
    cleared: mentions.Cleared


def _search_ahead(storage: Storage, asked: mentions.Request, entries: list[Entry], choice: Choice) -> _Ahead | None:
    """Search a large area without the lock."""
    with suppress(Error):  # The search under the lock has the last word.
        if mentions.is_large(storage, asked.area):
            removal = _Removal(entries, choice, asked.matcher, None)
            return _Ahead(removal, removal.search(storage, asked).ahead())
    return None


class _Judging:
    """Step 2."""

    def __init__(self, description: str, judge: Judge, vectors: Vectors) -> None:
        self.choice = Choice([description])
        self._description, self._judge, self._vectors = description, judge, vectors
        self._met: set[str] = set()
        self._shown: dict[Candidate, Entry] = {}
        self._telling: set[str] = set()  # Accepted, or with a text that was named.
        self._matcher = Matcher([])

    def go_through(self, entries: list[Entry]) -> None:
        ids = [each.candidate.id for each in entries]
        ranking, empty = Ranking(self._description, entries, self._vectors), 0
        waiting = {at for at, identity in enumerate(ids) if identity not in self._met}
        self._met.update(ids)
        changed = self._changed(entries)
        while waiting and empty < _EMPTY_BATCHES:
            shown = {each.id for each in self._shown}
            accepted = [at for at, identity in enumerate(ids) if identity in self._telling]
            rejected = [at for at, identity in enumerate(ids) if identity in shown and identity not in self._telling]
            batch = sorted(ranking.best(accepted, rejected, waiting), key=lambda at: entries[at].name not in changed)
            waiting.difference_update(batch[:BATCH])
            is_due = any(entries[at].name in changed for at in waiting)
            empty = 0 if self._ask([entries[at] for at in batch[:BATCH]]) or is_due else empty + 1

    def is_outdated(self, entries: list[Entry], *, strictly: bool) -> bool:
        """Whether there is anything new, or if not `strictly`, a new version of what was accepted."""
        changed = self._changed(entries)
        return any(each.candidate.id not in self._met and (strictly or each.name in changed) for each in entries)

    def _changed(self, entries: list[Entry]) -> set[Name]:
        present = {each.candidate.id for each in entries}
        return {each.name for identity, each in self.choice.accepted.items() if identity not in present}

    def _ask(self, batch: list[Entry]) -> bool:
        """Show one batch, with a marker for the texts that were named before. Returns whether more is to go."""
        shown = {replace(each.candidate, text=self._matcher.redacted(each.candidate.text)): each for each in batch}
        self._shown |= shown
        answer = self._judge(self._description, list(shown))
        picks = [answer] if isinstance(answer, str | Candidate) else answer
        if isinstance(picks, Mapping | bytes) or not isinstance(picks, Iterable):
            raise InvalidInput("The judge must return a list of candidates and texts, or []. Nothing was changed.")
        before = len(self.choice.accepted), len(self.choice.texts)
        for pick in picks:
            self._take(pick)
        self._telling.update(each.id for each in shown if self._matcher.is_in(shown[each].candidate.text))
        return (len(self.choice.accepted), len(self.choice.texts)) != before

    def _take(self, pick: object) -> None:
        if isinstance(pick, Candidate) and pick in self._shown:
            self.choice.accepted[pick.id] = self._shown[pick]
            self._telling.add(pick.id)
        elif not isinstance(pick, str) or not self._was_shown(Matcher(mentions.checked_texts(pick))):
            raise InvalidInput(_NOT_SHOWN)
        elif pick not in self.choice.texts:
            self.choice.texts.append(pick)
            self._matcher = Matcher(self.choice.texts)

    def _was_shown(self, text: Matcher) -> bool:
        shown = (each.candidate for each in reversed(self._shown.values()))
        return any(text.is_in(each.text) or text.is_in_name(each.key or "") for each in shown)


# The same in steps, for a judge that is a model with tools. Nothing is kept from one call to the next.


def next_batch(
    entries: list[Entry], description: str, vectors: Vectors, accepted: Collection[str], rejected: Collection[str]
) -> tuple[list[Candidate], int]:
    """Return the candidates to show after those with these ids, and how many are left then."""
    ids = [each.candidate.id for each in entries]
    taken, spared = ([at for at, identity in enumerate(ids) if identity in given] for given in (accepted, rejected))
    waiting = set(range(len(ids))).difference(taken, spared)
    batch = Ranking(description, entries, vectors).best(taken, spared, waiting)[:BATCH]
    return [entries[at].candidate for at in batch], len(waiting) - len(batch)


# Step 4


def _token(storage: Storage, scope: mentions.Request) -> forget.Token:
    return forget.tagged_token(storage, scope.token, ["about", scope.kind, scope.labels])


def carry_out(
    storage: Storage,
    asked: mentions.Request,
    entries: list[Entry],
    choice: Choice,
    cleaner: Echoes,
    dry: bool = False,
    ahead: _Ahead | None = None,
) -> Receipt | Plan:
    """Forget what was chosen among the entries, which are current under this lock, and the texts of the request."""
    if answer := forget.earlier_answer(storage, token := _token(storage, asked), dry):
        return answer
    attribution.catch_up(storage)
    cleaner.asked = asked
    removal, cleared = ahead or (_Removal(entries, choice, asked.matcher, cleaner.caller), None)
    cleaner.fact = removal.fact
    return mentions.carry_out(storage, asked, removal.search(storage, asked).through(cleared), token, dry)


class _Removal:
    """What becomes of each record: of those that were chosen, of the request itself, and of their copies."""

    def __init__(self, entries: list[Entry], choice: Choice, matcher: Matcher, run: Run | None) -> None:
        chosen = [each for each in entries if each.candidate.id in choice.accepted]
        if len(chosen) > len({each.candidate.id for each in chosen}):
            raise InvalidInput("Two candidates have the same id, so nothing was changed. Look in fewer records.")
        self._request = candidates.turns(entries, run, choice.accepted)
        is_empty = not (choice.accepted or choice.texts or run)
        request = [each for each in entries if each.name in self._request]
        self._own = run.wrote if run else set()  # It is cleaned as if it had been saved a moment later.
        asking = _strings([each for each in request if each.candidate.role == "user"])
        values = {each.passage.text for each in chosen if each.layout is layouts.THREAD}
        descriptions = {*choice.descriptions, *(text for each in request for text in _descriptions(each))}
        kept = (each for each in candidates.offered(entries, run) if each.name not in self._request)
        staying = (matcher.redacted(each.passage.text) for each in kept if each.candidate.id not in choice.accepted)
        # The other words of a passage in which a text was named stay, and so say nothing of the fact.
        self.fact = (
            None if is_empty else Fact(descriptions, asking, _strings(choice.accepted.values()), staying, values)
        )
        self._texts: dict[tuple[Namespace, str | None], set[str]] = defaultdict(set)
        self._copies: dict[Namespace, set[str]] = defaultdict(set)
        for each in [*chosen, *(each for each in entries if candidates.is_copy(each) and not is_empty)]:
            self._texts[each.payload.namespace, each.candidate.key].add(each.passage.text)
        for each in (*chosen, *request):
            if self.fact and each.layout in (layouts.MESSAGE, layouts.THREAD):
                own = each.passage.strings
                self._copies[each.payload.namespace].update(filter(self.fact.is_in, own))
                is_emptied = each.candidate.id in choice.accepted or not _keeps_anything(each)
                self._texts[each.payload.namespace, None].update([each.passage.text] if is_emptied else ())

    def search(self, storage: Storage, asked: mentions.Request) -> mentions.Search:
        return mentions.Search(storage, asked, self.edit, self.fact.needles if self.fact else ())

    def edit(self, payload: Payload, layout: RecordLayout, value: Any) -> Any:
        namespace, key = name = payload.namespace, payload.key
        is_step = layout is layouts.THREAD
        texts = self._texts.get((namespace, None if is_step else key), set())
        if texts or (is_step and self._copies.get(namespace)):
            value = passages.without(layout, key, value, texts, self._copies[namespace] if is_step else ())
        if self.fact and name in self._request:
            value = echoes.silenced(layout, key, value)
        if self.fact and (name in self._request or (name in self._own and isinstance(layout, layouts.Conversation))):
            value = echoes.without(self.fact, layout, key, value)
        return value


def _strings(entries: Collection[Entry]) -> Collection[str]:
    own = ([each.payload.key] if each.layout is layouts.PLAIN else [] for each in entries)
    return {*(text for keys in own for text in keys), *(text for each in entries for text in each.passage.strings)}


def _descriptions(entry: Entry) -> list[str]:
    """Return the descriptions that a message gave to our tools."""
    calls = messages.calls_in(entry.passage.message)
    ours = [arguments for name, arguments in calls if name in messages.OUR_TOOLS and isinstance(arguments, dict)]
    return [text for arguments in ours if isinstance(text := arguments.get("description"), str)]


def _keeps_anything(entry: Entry) -> bool:
    called = messages.calls_in(entry.passage.message)
    return entry.candidate.role in ("tool", "system") or any(name not in messages.OUR_TOOLS for name, _ in called)
