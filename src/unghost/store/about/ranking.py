"""Which candidates to show next: those like the description and like what was accepted, and unlike what was rejected.

A score only orders them. Every candidate can come up, so a fact in other words is still found in a small scope.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import count, pairwise

import msgspec
import numpy as np
from numpy.typing import NDArray

from unghost.errors import InvalidInput
from unghost.store.about.candidates import Entry
from unghost.store.drafts import NEVER_EMBEDDED
from unghost.store.erasure import layouts
from unghost.store.search import words
from unghost.store.search.arrays import Scores
from unghost.store.search.embedder import Embedder
from unghost.store.search.index import unit
from unghost.store.storage import Space
from unghost.store.vector_spaces import require_comparable, space_of

_REJECTED = 0.5  # The weight of the mean of what was rejected, beside that of what was accepted.
_NEIGHBOUR = 0.5  # Added to a message beside an accepted one, in standard deviations. "Yes" has no telling word.
_MOST_EMBEDDED = 4000  # Characters of one passage.
_MOST_KEPT = 20_000  # Vectors.


class Vectors:
    """The vectors of passages that have none of their own. They stay in this process, and are never stored."""

    def __init__(self, embedder: Embedder | None, kept: dict[bytes, bytes], *, of_messages: bool) -> None:
        self._embedder, self._kept, self._of_messages = embedder, kept, of_messages

    def of(self, description: str, entries: Sequence[Entry]) -> NDArray[np.float32] | None:
        """Return a row for each entry, of zeroes if it may not be embedded, and a last one for the description."""
        if self._embedder is None:
            return None
        query = self._embedder.query(description)
        ours = Space(len(query) // 4, self._embedder.model)
        own = [each.payload.vector if _is_usable(each, ours) else None for each in entries]
        texts = {
            at: each.passage.text[:_MOST_EMBEDDED] for at, each in enumerate(entries) if not own[at] and self._may(each)
        }
        made = dict(zip(texts, self._made(self._embedder, list(texts.values())), strict=True))
        rows = [vector or made.get(at) or bytes(len(query)) for at, vector in enumerate(own)]
        return unit(np.frombuffer(b"".join([*rows, query]), "<f4").reshape(len(rows) + 1, -1))

    def _may(self, entry: Entry) -> bool:
        if isinstance(entry.layout, layouts.Conversation):
            return self._of_messages
        return entry.payload.vector != NEVER_EMBEDDED and bool(entry.payload.model or not entry.payload.vector)

    def _made(self, embedder: Embedder, texts: list[str]) -> list[bytes]:
        digests = [blake2b(text.encode(), digest_size=16).digest() for text in texts]
        kept = self._kept.copy()  # Another thread's forget may empty it.
        lacking = {digest: text for digest, text in zip(digests, texts, strict=True) if digest not in kept}
        made = embedder.vectors(list(lacking.values()))
        kept |= {digest: vector or b"" for digest, vector in zip(lacking, made, strict=True)}
        if len(kept) <= _MOST_KEPT:
            self._kept.update(kept)
        return [kept[digest] for digest in digests]


def _is_usable(entry: Entry, ours: Space) -> bool:
    """Whether a record's stored vector is that of this passage, from this embedder."""
    with suppress(InvalidInput):
        if (space := space_of(entry.payload)) and space.model and entry.layout is not layouts.MEMORY_FILE:
            require_comparable(ours, space)
            return True
    return False


class Ranking:
    def __init__(self, description: str, entries: Sequence[Entry], vectors: Vectors) -> None:
        self._size = len(entries)
        self._vectors = vectors.of(description, entries)
        self._weigh([*map(_searched, entries), description])
        names = [each.payload.namespace if each.is_message_record else at for at, each in enumerate(entries)]
        self._adjacent = np.array([one == other for one, other in pairwise(names)], bool)

    def _weigh(self, texts: list[str]) -> None:
        """Give each text its TF-IDF weights, as a sparse matrix whose rows have a length of 1."""
        numbers: dict[str, int] = defaultdict(count().__next__)
        counted = [Counter(map(numbers.__getitem__, words.stems(words.query_words(text)))) for text in texts]
        self._rows = np.repeat(np.arange(len(texts)), [len(each) for each in counted])
        self._terms = np.fromiter((term for each in counted for term in each), np.intp)
        frequency = np.fromiter((times for each in counted for times in each.values()), float)
        weights = (1 + np.log(frequency)) * np.log(1 + len(texts) / np.bincount(self._terms)[self._terms])
        self._weights = weights / np.sqrt(np.bincount(self._rows, weights**2))[self._rows]

    def best(self, accepted: Collection[int], rejected: Collection[int], among: Collection[int]) -> list[int]:
        """Order some entries, the most likely first and the later one in a tie."""
        if not among:
            return []
        shares = np.zeros(self._size + 1)
        shares[-1] = 1
        shares[list(accepted)] = 1 / max(len(accepted), 1)
        shares[list(rejected)] = -_REJECTED / max(len(rejected), 1)
        open_ = np.isin(np.arange(self._size), list(among))
        scores = self._scores(shares, open_)
        taken = shares[:-1] > 0
        scores[1:] += _NEIGHBOUR * (taken[:-1] & self._adjacent)
        scores[:-1] += _NEIGHBOUR * (taken[1:] & self._adjacent)
        return sorted(among, key=lambda at: (-scores[at], -at))

    def _scores(self, shares: Scores, open_: NDArray[np.bool_]) -> Scores:
        query = np.bincount(self._terms, self._weights * shares[self._rows])
        by_words = np.bincount(self._rows, self._weights * query[self._terms], self._size + 1)[:-1].astype(float)
        if self._vectors is None:
            return 2 * _standardised(by_words, open_)
        own = self._vectors[:-1]
        by_meaning = _standardised(own @ (shares @ self._vectors), open_ & own.any(axis=1))
        return _standardised(by_words, open_) + by_meaning


def _standardised(scores: Scores, among: NDArray[np.bool_]) -> Scores:
    """Express scores in standard deviations.

    The steered query is no text, so its scores have no scale of their own, as a search's do.
    """
    own = scores[among].astype(np.float64)
    spread = own.std() if len(own) else 0.0
    # Equal vectors differ in their last bits, and that must not be blown up into a ranking.
    return np.where(among, (scores - own.mean()) / spread, 0.0) if spread > 1e-6 else np.zeros(len(scores))


def _searched(entry: Entry) -> str:
    """Return the text by which an entry is ranked. A key or a file's name can say as much as the text."""
    if isinstance(entry.layout, layouts.Conversation):
        return entry.passage.text
    fields = words.texts(msgspec.json.decode(entry.payload.value), fields=True) if entry.layout is layouts.PLAIN else []
    return " ".join([entry.payload.key, *(fields or [entry.passage.text])])
