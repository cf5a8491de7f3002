"""A write that began before a forget must not outlive it.

A write that gets the home's lock at once needs nothing: it is done before the next forget. One that has to wait, for
an embedder, a worker thread or the lock, first gets a mark, the ledger's position. So does one that a forget of the
same process is about to overtake. Under the lock it is refused if one of its names was forgotten after that mark.
No two clocks are compared, since two machines' may differ.

A forget of a text or a fact has no name, and keeps no text. In its own process it lends a `Cleaner` to the writes that
it overtakes. Another process cannot know the text, so there it refuses each earlier write to the area that it searched.

An agent's run is a write that lasts: it has read the fact, and may repeat it in every step that it saves.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakSet

from unghost.errors import WriteRefused
from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.rules.names import Namespace
from unghost.store import groups, read
from unghost.store.crypto import token_tag
from unghost.store.drafts import Draft
from unghost.store.erasure.select import EVERYWHERE, Area
from unghost.store.storage import Storage

_OVERTAKEN = "The key, its namespace or a subject was forgotten while this write was under way. Nothing was written."
_SEARCHED = "A text that this write may mention was forgotten while it was under way. Nothing was written."

_LATELY = "This may repeat something that was forgotten a short while ago, so it was not saved."
_UNKNOWN = (
    "Something was forgotten here a short while ago, and this may repeat it, so it was not saved. "
    "Read the memory again, and save only what the user has said since."
)
_RUN_OVERTAKEN = (
    "The step was not saved: another process forgot something that this run may have read. Start a new run."
)
_OPEN_ENDED = 15 * 60  # Seconds for which a conversation of unknown length is taken to go on after a forget.


class Cleaner(ABC):
    """Knows what one forget took. It lives only in this process, and as long as a write or a run that it overtook."""

    caller: "Run | None" = None  # The run that asked for the forget.

    @abstractmethod
    def __call__(self, drafts: list[Draft], run: "Run | None") -> list[Draft]:
        """Return the drafts without it, leaving out any that cannot be saved so."""


class Write:
    """A call that will write to the home at `place`."""

    __slots__ = ("began", "mark", "own", "place", "reads_first", "texts")

    def __init__(self, place: object, *, reads_first: bool = False) -> None:
        self.place, self.began = place, time.monotonic()
        # It picks its keys under the lock, as a session reuses a popped item's. Only its groups can be outdated.
        self.reads_first = reads_first
        self.mark: int | None = None
        self.own: list[range] = []  # The ledger positions of the forgets that the call itself made.
        self.texts: list[tuple[range, Cleaner]] = []  # Of this process's forgets of mentions, by position.


class Writing:
    """A block in which a write is under way. One inside another, or on its worker thread, is part of the same write."""

    __slots__ = ("_token", "_write")

    def __init__(self, write: Write) -> None:
        self._write = write

    def __enter__(self) -> Write:
        write = under_way[self] = current(self._write.place) or self._write
        write.reads_first &= self._write.reads_first
        self._token = _current.set(self)
        return write

    def __exit__(self, *error: object) -> None:
        del under_way[self]
        _current.reset(self._token)


under_way: dict[Writing | None, Write] = {}  # In the whole process, which may have opened one home twice.
_current: ContextVar[Writing | None] = ContextVar("unghost_writing", default=None)


def current(place: object) -> Write | None:
    """Return the write that this thread or task is making. A task may have inherited one that has ended."""
    write = under_way.get(_current.get())
    return write if write and write.place == place else None


def unmarked(place: object) -> list[Write]:
    """List the writes that have no mark yet. Call it before reading the position, which must not be older than they."""
    return [write for write in under_way.copy().values() if write.mark is None and write.place == place]


def mark(writes: list[Write], storage: Storage) -> None:
    if writes:
        position = storage.journal.state().position
        for write in writes:
            write.mark = position if write.mark is None else min(write.mark, position)


@contextmanager
def callers_code() -> Iterator[None]:
    """Run an embedder or an iterator. What that asks of the memory is no part of the write that waits for it."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def overtaking(storage: Storage, place: object, cleaner: Cleaner | None) -> Iterator[None]:
    """Mark every write that is under way, and then let the block forget names, or what the cleaner knows."""
    mark(unmarked(place), storage)
    before = storage.journal.tip()[0]
    yield
    logged = range(before + 1, storage.journal.tip()[0] + 1)
    if write := current(place):  # Such as a batch that deletes an item and puts it again.
        write.own.append(logged)
    if cleaner and logged:
        for other in {each for each in under_way.copy().values() if each.place == place}:
            other.texts.append((logged, cleaner))
        with _listing:
            runs = [run for run in _runs if run.place == place]
        for run in runs:
            run.lend(logged, cleaner, storage.clock())


def area_tag(storage: Storage, area: Area) -> str:
    return token_tag(storage.keyring.root_key, [None, "searched", *area]).hex()


def refuse_overtaken(storage: Storage, write: Write, drafts: list[Draft]) -> None:
    """Raise `WriteRefused` if somebody else forgot a name of these drafts, or a text, after the write began."""
    if write.mark is None or write.mark >= storage.journal.state().position:
        return
    named = {(Kind.NAMESPACE, draft.namespace) for draft in drafts}
    named |= {(Kind.SUBJECT, (subject,)) for draft in drafts for subject in draft.subjects}
    tags = [groups.record_tag(storage, each.namespace, each.key) or b"" for each in drafts if not write.reads_first]
    positions = [*(groups.forgotten_at(storage, *name) for name in named), *storage.tables.forgotten_at(tags).values()]
    excused = write.own + [logged for logged, _ in write.texts]  # A text that is known is looked for below.
    if any(position > write.mark and not any(position in logged for logged in excused) for position in positions):
        raise WriteRefused(_OVERTAKEN)
    for search in _searches_after(storage, write.mark):
        cleaner = next((cleaner for logged, cleaner in write.texts if search.position in logged), None)
        if any(search.position in own for own in write.own) or not (cleaner or _is_suspect(storage, write, search)):
            continue
        within = [draft for draft in drafts if search.searched in _areas(storage, draft)]
        if within and cleaner is None:
            storage.require_turn()  # A forget of this process lends its cleaner as its turn ends.
        if within and (cleaner is None or cleaner(within, None) != within):
            raise WriteRefused(_SEARCHED)


def _searches_after(storage: Storage, position: int) -> list[chain.Entry]:
    found = (chain.parse(link) for link in storage.journal.links(position) if b'"searched"' in link.body)
    return [search for search in found if search]


def _is_suspect(storage: Storage, write: Write, search: chain.Entry) -> bool:
    """Whether a search for an unknown text is reason enough to refuse a write to its area."""
    if time.monotonic() - write.began < search.took:  # It began after the search, and has only waited for the lock.
        return False
    # Refusing a step would fail the run of every stranger who was talking at that moment.
    return not (write.reads_first and search.searched == area_tag(storage, EVERYWHERE))


def _areas(storage: Storage, draft: Draft) -> set[str]:
    """Return the tags of the areas that a draft's record will be in. An update keeps the record's subjects."""
    old = read.find(storage, draft.key, draft.namespace)
    areas = _around(draft.namespace, (*draft.subjects, *(old.payload.subjects if old else ())))
    return {area_tag(storage, area) for area in (*areas, Area(Kind.RECORD, (*draft.namespace, draft.key)))}


def _around(path: Namespace, subjects: tuple[str, ...]) -> list[Area]:
    return [*narrowest(path, subjects), *(Area(Kind.NAMESPACE, path[:depth]) for depth in range(len(path) + 1))]


def narrowest(path: Namespace, subjects: tuple[str, ...]) -> list[Area]:
    """List the smallest areas that a record is in."""
    return [Area(Kind.NAMESPACE, path, exact=True), *(Area(Kind.SUBJECT, (name,)) for name in subjects)]


# Runs


class Run:
    """An agent at work, from its first read. Get one from `Extension.begin_run`.

    One that is `open_ended` stands for conversations whose beginning and end nobody sees.
    """

    def __init__(self, place: object, mark: int, *, open_ended: bool) -> None:
        self.place, self.mark, self.open_ended = place, mark, open_ended
        self.is_nested = False  # An agent inside it asks for a forget, so the outer one's last step may not be saved.
        self.ended = False  # It has forgotten all of its user's data, and saves nothing more.
        self.wrote: set[tuple[Namespace, str]] = set()
        self.descriptions: list[str] = []  # Of what it has looked for, and not yet forgotten.
        self._areas: set[Area] = set()
        self._read_to = mark
        self._searches: list[chain.Entry] = []
        self._lent: list[tuple[range, Cleaner, float]] = []
        with _listing:
            _runs.add(self)

    def __deepcopy__(self, memo: object) -> "Run":
        return self  # A paused run resumes from a copy, and is the same run.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lent": [], "descriptions": []}

    def lend(self, logged: range, cleaner: Cleaner, now: float) -> None:
        self._expire(now)
        self._lent.append((logged, cleaner, now))

    def cleaned(self, storage: Storage, drafts: list[Draft]) -> list[Draft]:
        """Return the drafts without what was forgotten since the run began, or raise `WriteRefused`."""
        for path, subjects in {(draft.namespace, draft.subjects) for draft in drafts}:
            self._areas.update(_around(path, subjects))
        read_to, searches = self._read_to, self._searches
        if (position := storage.journal.state().position) > read_to:
            searches = searches + _searches_after(storage, read_to)
        if storage.has_turn:  # Without it, other threads may be here too.
            self._searches, self._read_to = searches, max(position, read_to)
            self._expire(storage.clock())
            searches = self._searches
        tags, clean = {area_tag(storage, area) for area in list(self._areas)} if searches else set(), drafts
        for search in searches:
            cleaner = next((cleaner for logged, cleaner, _ in self._lent if search.position in logged), None)
            is_own = cleaner is not None and cleaner.caller is self
            known = cleaner is not None or not storage.has_turn  # It may be lent in a moment.
            if not is_own and tags.isdisjoint(_concerned(storage, search, known=known)):
                continue
            storage.require_turn()
            if cleaner is None and self.open_ended:  # It can be told, but never stopped for good.
                self._searches = [each for each in self._searches if any(each.position in n for n, *_ in self._lent)]
            if cleaner is None:
                raise WriteRefused(_UNKNOWN if self.open_ended else _RUN_OVERTAKEN)
            clean = cleaner(clean, self)
        if self.open_ended and clean != drafts:
            raise WriteRefused(_LATELY)
        self.wrote.update(() if self.open_ended else ((draft.namespace, draft.key) for draft in clean))
        return clean

    def _expire(self, now: float) -> None:
        if self.open_ended:
            self._lent = [each for each in self._lent if now < each[2] + _OPEN_ENDED]
            self._searches = [each for each in self._searches if now < each.at + _OPEN_ENDED]


_runs: WeakSet[Run] = WeakSet()
_listing = threading.Lock()


def _concerned(storage: Storage, search: chain.Entry, *, known: bool) -> Sequence[str]:
    """Return the tags of the areas whose runs a search concerns. Only a `known` text is taken from strangers' too."""
    is_judged = search.operation is chain.Operation.FORGET_ABOUT
    if is_judged and not (search.matched or known):
        return ()
    if search.searched == area_tag(storage, EVERYWHERE) and (is_judged or not known):
        return search.reached
    return [search.searched]
