"""A write that began before a forget must not outlive it.

A write that gets the home's lock at once needs nothing: it is done before the next forget. One that has to wait, for
an embedder, a worker thread or the lock, first gets a mark, the ledger's position. So does one that a forget of the
same process is about to overtake. Under the lock it is refused if one of its names was forgotten after that mark.
No two clocks are compared, since two machines' may differ.

A forget of mentions has no name, and keeps no text. In its own process it lends its text to the writes that it
overtakes. Another process cannot know the text, so there it refuses each earlier write to the area that it searched.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from unghost.errors import WriteRefused
from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.store import groups, read
from unghost.store.crypto import token_tag
from unghost.store.drafts import Draft
from unghost.store.erasure.select import Area
from unghost.store.storage import Storage

_OVERTAKEN = "The key, its namespace or a subject was forgotten while this write was under way. Nothing was written."
_SEARCHED = "A text that this write may mention was forgotten while it was under way. Nothing was written."

Mentions = Callable[[Draft], bool]


class Write:
    """A call that will write to the home at `place`."""

    __slots__ = ("began", "mark", "own", "place", "reads_first", "texts")

    def __init__(self, place: object, *, reads_first: bool = False) -> None:
        self.place, self.began = place, time.monotonic()
        # It picks its keys under the lock, as a session reuses a popped item's. Only its groups can be outdated.
        self.reads_first = reads_first
        self.mark: int | None = None
        self.own: list[range] = []  # The ledger positions of the forgets that the call itself made.
        self.texts: list[tuple[range, Mentions]] = []  # Of this process's forgets of mentions, by position.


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
def overtaking(storage: Storage, place: object, mentions: Mentions | None) -> Iterator[None]:
    """Mark every write that is under way, and then let the block forget names, or these mentions."""
    mark(unmarked(place), storage)
    before = storage.journal.tip()[0]
    yield
    logged = range(before + 1, storage.journal.tip()[0] + 1)
    if write := current(place):  # Such as a batch that deletes an item and puts it again.
        write.own.append(logged)
    if mentions:
        for other in {each for each in under_way.copy().values() if each.place == place}:
            other.texts.append((logged, mentions))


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
    searches = (chain.parse(link) for link in storage.journal.links(write.mark) if b'"searched"' in link.body)
    for search in filter(None, searches):
        mentions = next((mentions for logged, mentions in write.texts if search.position in logged), None)
        if any(search.position in own for own in write.own) or not (mentions or _is_suspect(storage, write, search)):
            continue
        within = (draft for draft in drafts if search.searched in _areas(storage, draft))
        if any(mentions is None or mentions(draft) for draft in within):
            raise WriteRefused(_SEARCHED)


def _is_suspect(storage: Storage, write: Write, search: chain.Entry) -> bool:
    """Whether a search for an unknown text is reason enough to refuse a write to its area."""
    if time.monotonic() - write.began < search.took:  # It began after the search, and has only waited for the lock.
        return False
    # Refusing a step would fail the run of every stranger who was talking at that moment.
    return not (write.reads_first and search.searched == area_tag(storage, Area(Kind.NAMESPACE, ())))


def _areas(storage: Storage, draft: Draft) -> set[str]:
    """Return the tags of the areas that a draft's record will be in. An update keeps the record's subjects."""
    path, old = draft.namespace, read.find(storage, draft.key, draft.namespace)
    areas = [Area(Kind.NAMESPACE, path, exact=True), *(Area(Kind.NAMESPACE, path[:n]) for n in range(len(path) + 1))]
    areas += [Area(Kind.SUBJECT, (name,)) for name in (*draft.subjects, *(old.payload.subjects if old else ()))]
    return {area_tag(storage, area) for area in (*areas, Area(Kind.RECORD, (*path, draft.key)))}
