"""BM25 over one flat array of terms, with a bonus for words that stand together as they do in the query.

There are no posting lists and no vocabulary. A term is its stem's hash, which Python salts for each
process, so removing a text is zeroing its span and leaves nothing of it behind. Each language has a row of terms.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unghost.store.search import words
from unghost.store.search.arrays import Growing, Mask, Scores

_K1, _B = 1.2, 0.75
_PAIR = 0.25  # What two words count for standing together, as a share of the more common one.

_Numbers = NDArray[np.int64]


class Matches(NamedTuple):
    scores: Scores
    full: float  # About the score of a text of the usual length that has each of the query's words once.


class Keywords:
    def __init__(self, languages: Sequence[str] = ()) -> None:
        self._languages = languages
        self._terms = Growing(np.int64, 1 + len(languages))
        self._ends = Growing(np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def extend(self, texts: Sequence[str]) -> None:
        numbers: dict[str, int] = defaultdict(count().__next__)  # So that each word is stemmed once.
        found, ends = array("q"), []
        for text in texts:
            found.extend(map(numbers.__getitem__, words.as_written(text)))
            ends.append(len(self._terms) + len(found))
        self._ends.extend(np.array(ends))
        self._terms.extend(self._hashed(numbers)[:, np.asarray(found)])

    def erase(self, row: int) -> None:
        ends = self._ends.array
        self._terms.array[:, ends[row - 1] if row else 0 : ends[row]] = 0

    def keep(self, rows: Mask) -> None:
        lengths = self._lengths()
        self._terms.keep(np.repeat(rows, lengths))
        self._ends = Growing(np.int64)
        self._ends.extend(np.cumsum(lengths[rows]))

    def matches(self, query: str, live: Mask) -> Matches:
        """Only live rows count in the statistics, so a score tells nothing of what expired or was forgotten."""
        every = words.as_written(query)
        counted = [at for at, word in enumerate(every) if word not in words.STOP_WORDS] or list(range(len(every)))
        hashes = self._hashed(every[at] for at in counted)
        _, first, term_of = np.unique(hashes[0], return_index=True, return_inverse=True)
        places, terms = self._places(hashes[:, first])
        owners = np.searchsorted(self._ends.array, places, side="right")
        places, terms, owners = (each[live[owners]] for each in (places, terms, owners))
        total, lengths, size = np.zeros(len(self)), self._lengths(), int(live.sum())
        pairs, frequency = np.unique(terms * len(self) + owners, return_counts=True)
        which, rows = np.divmod(pairs, max(len(self), 1))
        holders = np.bincount(which, minlength=len(first))
        rarity = np.log1p((size - holders + 0.5) / (holders + 0.5))
        if len(rows):
            damping = _K1 * (1 - _B + _B * lengths[rows] / lengths[live].mean())
            np.add.at(total, rows, rarity[which] * frequency * (_K1 + 1) / (frequency + damping))
            steps = zip(pairwise(term_of), np.diff(counted), strict=True)
            asked = [(gap * len(first) + one) * len(first) + other for (one, other), gap in steps]
            near = (np.diff(places) * len(first) + terms[:-1]) * len(first) + terms[1:]
            together = np.flatnonzero(np.isin(near, asked) & (owners[:-1] == owners[1:]))
            once = together[np.unique(np.stack([near, owners[1:]])[:, together], axis=1, return_index=True)[1]]
            np.add.at(total, owners[once], _PAIR * np.minimum(rarity[terms[once]], rarity[terms[once + 1]]))
        return Matches(total, float(rarity.sum()))

    def _hashed(self, written: Iterable[str]) -> _Numbers:
        rows = words.stems_by_language(list(written), self._languages)
        return np.array([np.fromiter(map(hash, row), np.int64) for row in rows])

    def _places(self, wanted: _Numbers) -> tuple[_Numbers, _Numbers]:
        """Return in order where one of these terms stands in any language, and which it is."""
        places, terms = [], []
        for row, hashes in zip(self._terms.array, wanted, strict=True):
            order = np.argsort(hashes)
            places.append(np.flatnonzero(np.isin(row, hashes)))
            terms.append(order[np.searchsorted(hashes[order], row[places[-1]])])
        found, first = np.unique(np.concatenate(places), return_index=True)
        return found, np.concatenate(terms)[first]

    def _lengths(self) -> _Numbers:
        return np.diff(self._ends.array, prepend=0)


def matches(query: str, texts: Sequence[str], languages: Sequence[str] = ()) -> Matches:
    keywords = Keywords(languages)
    keywords.extend(texts)
    return keywords.matches(query, np.ones(len(texts), bool))


def rank(query: str, texts: Sequence[str]) -> list[float]:
    """The score of each text, for a store that has no index."""
    return [float(score) for score in matches(query, texts).scores]
