"""All that a judge could be shown in a scope. Nothing here changes anything."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import msgspec

from unghost.errors import DamagedRecord
from unghost.rules import messages
from unghost.rules.messages import ATTACHMENT, MARKER
from unghost.rules.names import Namespace
from unghost.store import read
from unghost.store.crypto import Payload, token_tag
from unghost.store.erasure import layouts, mentions, passages
from unghost.store.erasure.late_writes import Run
from unghost.store.erasure.layouts import RecordLayout
from unghost.store.erasure.passages import Passage
from unghost.store.erasure.select import Area
from unghost.store.records import Candidate
from unghost.store.storage import Storage

Name = tuple[Namespace, str]

_ID_BYTES = 6  # A model has to repeat it. Two of a million passages share one in about 500 scopes, which is refused.


class Entry(NamedTuple):
    """A passage, and where it is. The candidate of one in a thread's steps has no key: many of them repeat it."""

    candidate: Candidate
    passage: Passage
    payload: Payload
    layout: RecordLayout

    @property
    def name(self) -> Name:
        return self.payload.namespace, self.payload.key

    @property
    def is_message_record(self) -> bool:
        return self.layout in (layouts.MESSAGE, layouts.SESSION)


def gather(storage: Storage, area: Area) -> list[Entry]:
    """List the passages of the live records in an area. A conversation's messages are in their order."""
    root, entries = storage.keyring.root_key, []
    with storage.snapshot():
        payloads = sorted(_live(storage, area), key=lambda payload: (payload.namespace, payload.key))
    for namespace, together in groupby(payloads, lambda payload: payload.namespace):
        for payload, layout, passage in _without_repeats(list(_passages(together))):
            key = None if layout is layouts.THREAD else payload.key
            identity = token_tag(root, [None, "passage", namespace, key, passage.text])[:_ID_BYTES].hex()
            entries.append(
                Entry(Candidate(passage.text, passage.role, namespace, key, identity), passage, payload, layout)
            )
    return entries


def _live(storage: Storage, area: Area) -> Iterator[Payload]:
    now = storage.clock()
    for row, key in read.with_keys(storage, mentions.rows_of(storage, area)):
        with suppress(DamagedRecord):  # The forget itself reports it.
            opened = read.open_row(storage, row, key)
            is_within = opened and not opened.reserved and (not area.exact or opened.payload.namespace == area.labels)
            if opened and is_within and read.is_live(storage, opened, now):
                yield opened.payload


_Found = tuple[Payload, RecordLayout, Passage]


def _passages(payloads: Iterator[Payload]) -> Iterator[_Found]:
    known = layouts.known()
    for payload in payloads:
        layout = layouts.owner(known, payload.namespace, payload.key, value := msgspec.json.decode(payload.value))
        yield from ((payload, layout, each) for each in passages.of(layout, payload.key, value))


def _without_repeats(found: list[_Found]) -> Iterator[_Found]:
    """Leave out of one namespace what a thread's steps repeat of its messages, or of each other."""
    whole = [passage for _, _, passage in found if passage.message is not None]
    strings = {string for passage in whole for string in passage.strings}
    seen: set[tuple[str | None, str]] = {(None, each.text) for _, layout, each in found if layout is layouts.MESSAGE}
    for payload, layout, passage in found:
        place = (None if layout is layouts.THREAD else payload.key, passage.text)
        is_part = layout is layouts.THREAD and passage.message is None and strings.intersection(passage.strings)
        if not (place in seen or is_part):
            seen.add(place)
            yield payload, layout, passage


def offered(entries: list[Entry], run: Run | None) -> list[Entry]:
    """Leave out what says nothing, our tools' copies of other passages, and the request that is being answered."""
    request = turns(entries, run, ())
    return [each for each in entries if each.name not in request and not is_copy(each) and _says_something(each)]


def is_copy(entry: Entry) -> bool:
    return entry.passage.message is not None and messages.is_copy(entry.passage.message)


def _says_something(entry: Entry) -> bool:
    is_plain = entry.layout is layouts.PLAIN  # Its key may.
    return is_plain or not set(entry.passage.text.splitlines()) <= {MARKER, ATTACHMENT, "{}"}


def turns(entries: list[Entry], run: Run | None, ids: Collection[str]) -> set[Name]:
    """Name the messages of the turn that a run is answering, and of those in which these candidates were listed."""
    found: set[Name] = set()
    records = (each for each in entries if each.is_message_record)
    for _, conversation in groupby(records, lambda each: each.payload.namespace):
        listed = list(conversation)
        own = _split([each for each in listed if run and each.name in run.wrote])
        over = (at for at, turn in enumerate(own[:-1], 1) if not _waits_for_a_tool(turn, bool(run and run.is_nested)))
        del own[: max(over, default=0)]
        asked = [turn for turn in _split(listed) if any(_lists(each, ids) for each in turn)] if ids else []
        found.update(each.name for turn in own + asked for each in turn)
    return found


def _split(conversation: list[Entry]) -> list[list[Entry]]:
    """Start a turn at each message of the user's."""
    split: list[list[Entry]] = []
    for each in conversation:
        if each.candidate.role == "user" or not split:
            split.append([])
        split[-1].append(each)
    return split


def _waits_for_a_tool(turn: list[Entry], may_lag: bool) -> bool:
    """Whether the next turn is part of this one: that of an agent that this one has called as a tool."""
    calls = sum(len(messages.calls_in(each.passage.message)) for each in turn)
    is_unanswered = turn[-1].candidate.role in ("user", "tool")  # Then that call may be still on its way to the store.
    return calls > sum(each.candidate.role == "tool" for each in turn) or (may_lag and is_unanswered)


def _lists(entry: Entry, ids: Collection[str]) -> bool:
    return is_copy(entry) and any(each in entry.passage.text for each in ids)
