"""BM25 over one flat array of terms.

There are no posting lists and no vocabulary. A term is its stem's hash, which Python salts for each
process, so removing a text is zeroing its span and leaves nothing of it behind.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from unghost.store.search import words
from unghost.store.search.arrays import Growing, Mask, Scores

_K1, _B = 1.2, 0.75


class Keywords:
    def __init__(self) -> None:
        self._terms = Growing(np.int64)
        self._ends = Growing(np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def extend(self, texts: Sequence[str]) -> None:
        numbers: dict[str, int] = defaultdict(count().__next__)  # So that each word is stemmed once.
        found, ends = array("q"), []
        for text in texts:
            found.extend(map(numbers.__getitem__, words.words(text)))
            ends.append(len(self._terms) + len(found))
        self._ends.extend(np.array(ends))
        self._terms.extend(np.fromiter(map(hash, words.stems(numbers)), np.int64)[np.asarray(found)])

    def erase(self, row: int) -> None:
        ends = self._ends.array
        self._terms.array[ends[row - 1] if row else 0 : ends[row]] = 0

    def keep(self, rows: Mask) -> None:
        lengths = self._lengths()
        self._terms.keep(np.repeat(rows, lengths))
        self._ends = Growing(np.int64)
        self._ends.extend(np.cumsum(lengths[rows]))

    def scores(self, query: str, live: Mask) -> Scores:
        """Only live rows count in the statistics, so a score tells nothing of what expired or was forgotten."""
        total, lengths, size = np.zeros(len(self)), self._lengths(), int(live.sum())
        wanted = np.array([hash(stem) for stem in set(words.stems(words.query_words(query)))], np.int64)
        places = np.flatnonzero(np.isin(self._terms.array, wanted))
        owners = np.searchsorted(self._ends.array, places, side="right")
        terms, owners = self._terms.array[places[live[owners]]], owners[live[owners]]
        if len(terms):
            _, which = np.unique(terms, return_inverse=True)
            pairs, frequency = np.unique(which * len(self) + owners, return_counts=True)
            which, rows = np.divmod(pairs, len(self))
            holders = np.bincount(which)[which]
            rarity = np.log1p((size - holders + 0.5) / (holders + 0.5))
            damping = _K1 * (1 - _B + _B * lengths[rows] / lengths[live].mean())
            np.add.at(total, rows, rarity * frequency * (_K1 + 1) / (frequency + damping))
        return total

    def _lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends.array, prepend=0)


def rank(query: str, texts: Sequence[str]) -> list[float]:
    """The score of each text, for a store that has no index."""
    keywords = Keywords()
    keywords.extend(texts)
    return [float(score) for score in keywords.scores(query, np.ones(len(texts), bool))]
