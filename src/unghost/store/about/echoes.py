"""Keeping a forgotten fact out of what runs in flight save afterwards. They still have it in their context.

A fact has no fixed spelling, so it is known by its telling words: those of its description and of the passages that
went, unless what stays has them too. The run that asked for the forget is taken to speak of nothing else.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import msgspec

from unghost.rules import folding, messages
from unghost.rules.messages import MARKER
from unghost.rules.redaction import without_mentions
from unghost.store.drafts import Draft
from unghost.store.erasure import layouts, mentions, passages
from unghost.store.erasure.conversations import BELOW, GONE, Walk
from unghost.store.erasure.late_writes import Cleaner, Run
from unghost.store.erasure.layouts import RecordLayout
from unghost.store.search import words

_ASKING = frozenset(
    words.stems(
        """anything asked data delete detail erase everything fact forget forgot forgotten information know longer
        memory mention never not please record redacted remember remove said say stored told thanks user""".split()  # noqa: SIM905
    )
)
_RARE = 2  # A word of the description that a chosen passage has is telling, if no more than so many others have it.
_LONG = 5  # Any other word of a chosen passage needs so many letters. Most of the common words have fewer.
_ROOT = 5  # So many letters stand for the stem of a word that is not English, and whose ending may vary.
_FORGETTING = frozenset(words.stems(["delete", "erase", "forget", "remove", "wipe"]))
_CLAUSES = re.compile(r"[.!?,;]\s|[\n\u3002\uff01\uff0c\uff1f]|\b(?:also|and|but|then)\b", re.IGNORECASE)
_SENTENCES = re.compile(r"((?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\s*\n\s*)")


def stems_of(text: str) -> dict[str, str]:
    """Return a text's words with their stems, but for those that any request to forget has."""
    own = [word for word in set(words.words(text)) - words.STOP_WORDS if len(word.encode()) > 2 and len(word) > 1]
    pairs = zip(own, words.stems(own), strict=True)
    return {word: stem if stem.isascii() else word[:_ROOT] for word, stem in pairs if stem not in _ASKING}


def _on_the_fact(requests: Iterable[str], known: set[str]) -> list[str]:
    """Return the clauses that ask to forget, or that have a word of the fact. The others ask for something else."""
    return [
        clause
        for request in requests
        for clause in _CLAUSES.split(request)
        if _FORGETTING.intersection(words.stems(words.words(clause))) or known.intersection(stems_of(clause).values())
    ]


class Fact:
    """Finds what repeats a forgotten fact, as a `Matcher` finds a text."""

    marker = MARKER

    def __init__(
        self,
        descriptions: Collection[str],
        requests: Collection[str],
        gone: Collection[str],
        staying: Iterable[str],
        values: Collection[str],
    ) -> None:
        """`values` are the passages that went from a thread's state."""
        self.values = values
        described, said = stems_of("\n".join(descriptions)), stems_of("\n".join(gone))
        said |= stems_of("\n".join(_on_the_fact(requests, {*described.values(), *said.values()})))
        kept = Counter(stem for text in staying for stem in set(stems_of(text).values()))
        both = set(described.values()) & set(said.values())
        self._stems = {stem for stem in described.values() if kept[stem] <= (_RARE if stem in both else 0)}
        self._stems |= {stem for stem in said.values() if len(stem) >= _LONG and not kept[stem]}
        self._quotes = set(filter(messages.is_prose, (*descriptions, *requests, *gone)))
        telling = (word for word, stem in (described | said).items() if stem in self._stems)
        self.needles = {folding.squeezed(folding.fold(word)) for word in telling} - {""}

    def is_in(self, text: str) -> bool:
        if any(quote in text for quote in self._quotes):
            return True
        return not (messages.is_encoded(text) or self._stems.isdisjoint(stems_of(text).values()))

    def redacted(self, text: str) -> str:
        """Put a marker in the place of each sentence that repeats it."""
        if not self.is_in(text):
            return text
        for quote in self._quotes:
            text = text.replace(quote, MARKER)
        return "".join(MARKER if self.is_in(part) else part for part in _SENTENCES.split(text))


class Echoes(Cleaner):
    """Lent to the runs in flight. The forget tells it what it took, once that is known."""

    fact: Fact | None = None
    asked: mentions.Request

    def __init__(self, caller: Run | None) -> None:
        self.caller = caller

    def __call__(self, drafts: list[Draft], run: Run | None) -> list[Draft]:
        if self.fact is None:
            return drafts
        if run and run is self.caller and not run.open_ended:
            drafts = _as_a_request(self.asked, drafts)
        drafts = mentions.changed(self.asked, drafts, partial(mentions.without, self.asked))
        return mentions.changed(self.asked, drafts, partial(without, self.fact))


def without(fact: Fact, layout: RecordLayout, key: str, value: Any) -> Any:
    """Return a value without the sentences that repeat a fact, or None if its key does."""
    if not layout.own_keys and fact.is_in(key):
        return None
    if isinstance(layout, layouts.Conversation):
        return layout.walked(key, value, _Cleaning(fact))
    return layout.redacted(key, value, partial(without_mentions, matcher=fact))


class _Cleaning(passages.Removing):
    def __init__(self, fact: Fact) -> None:
        super().__init__(fact.values)
        self._fact = fact

    def message(self, item: Any) -> Any:
        if isinstance(item, dict) and item.get("type") == "tool_call" and item.get("name") == messages.FIND:
            return messages.emptied(item)
        if any(map(self._fact.is_in, messages.asides(item))):
            item = item | {"response_metadata": {}}
        return super().message(item)

    def leaf(self, value: Any, name: str) -> Any:
        # A channel's name is the program's: after the old `address` is forgotten, a new one is still saved there.
        said = name.partition(BELOW)[2] if isinstance(value, str) else name
        if super().leaf(value, name) is GONE or self._fact.is_in(said):
            return GONE
        clean = without_mentions(value, self._fact) if isinstance(value, str) else value
        return GONE if clean == MARKER != value and not messages.is_prose(value) else clean


def _as_a_request(asked: mentions.Request, drafts: list[Draft]) -> list[Draft]:
    """Silence the messages of the turn that asked. One step may also bring earlier turns, which are left."""
    found = {
        at: message
        for at, draft in enumerate(drafts)
        if (message := layouts.message_in(draft.namespace, draft.key, msgspec.json.decode(draft.value))) is not None
    }
    first = max((drafts[at].key for at, each in found.items() if messages.role_of(each) == "user"), default="")
    return [
        mentions.changed(asked, [draft], silenced)[0] if at in found and draft.key >= first else draft
        for at, draft in enumerate(drafts)
    ]


def silenced(layout: RecordLayout, key: str, value: Any) -> Any:
    """Return a message of a turn that asked for a forget, without what was said in it.

    The calls of the application's own tools stay, and all results but our copies: an order or a refund may be there.
    """
    return layouts.edited(layout, key, value, _Silencing())


class _Silencing(Walk):
    def message(self, item: Any) -> Any:
        if messages.role_of(item) in ("tool", "system") and not messages.is_copy(item):
            return item
        empty, called = messages.emptied(item), messages.calls_in(item)
        if all(name in messages.OUR_TOOLS for name, _ in called):
            return empty
        return item | {"content": empty["content"]} if "content" in item else item
