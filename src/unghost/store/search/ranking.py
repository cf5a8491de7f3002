"""From scores to an order: joining keywords with meaning, adding the neighbours' share, and taking the best first."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unghost.store.search.arrays import Mask, Scores
from unghost.store.search.keywords import Matches

_KEYWORDS = 0.5  # What all of the query's words count beside all of its meaning, if no vector stands out.
_LEAST, _MOST = 0.2, 2.0
_BEFORE, _AFTER = 0.4, 0.2  # An answer follows its question more often than it leads.


def fuse(keywords: Matches, cosines: Scores, embedded: Mask) -> Scores:
    """Add how much of the query's words a record has to how much of its meaning.

    Meaning runs from 0 for the usual cosine to 1 for the same vector, since some models put all texts close together.
    A record without a vector counts as usual. Neither scale is stretched to fit, so a small lead stays small.
    """
    own = cosines[embedded].astype(np.float64)
    usual = own.mean() if len(own) else 0.0
    meaning = np.where(embedded, (cosines - usual) / max(1 - usual, 0.05), 0.0)
    return np.asarray(meaning + _weight_of_keywords(own) * keywords.scores / max(keywords.full, 1e-9))


def _weight_of_keywords(cosines: Scores) -> float:
    """Keywords count more, the less the nearest vector stands out from what chance gives among so many."""
    if len(cosines) < 2 or (spread := cosines.std()) < 1e-6:
        return _MOST
    peak = (cosines.max() - cosines.mean()) / spread / np.sqrt(2 * np.log(len(cosines)))
    return float(np.clip(_KEYWORDS / peak**2, _LEAST, _MOST))


def without_small_talk(cosines: Scores, commonness: Scores, embedded: Mask) -> Scores:
    """Take from each cosine what its turn has above the others in `commonness`, which is its mean cosine to them.

    "Thanks, Ann!" is near every question about Ann. Less is taken where some vector stands out all the same.
    This is only for conversations: among notes, those that are alike are more often a topic than small talk.
    """
    if not embedded.any():
        return cosines
    share = min(_weight_of_keywords(cosines[embedded]), 1.0)
    return np.asarray(cosines - share * (commonness - commonness[embedded].mean()))


def with_neighbours(scores: Scores, order: NDArray[np.intp], is_same: Mask) -> Scores:
    """`order` has rows as they were written, and `is_same` whether each is in the namespace of the one after it."""
    earlier, later, total = order[:-1][is_same], order[1:][is_same], scores.astype(np.float64)
    total[later] += _BEFORE * scores[earlier]
    total[earlier] += _AFTER * scores[later]
    return total


def best_first(scores: Scores, among: Mask, expected: int | None) -> Iterator[int]:
    """Rows by falling score, the later one first in a tie. Only as many are sorted as the caller takes."""
    rows = np.flatnonzero(among)
    while len(rows):
        own = scores[rows]
        floor = np.partition(own, -expected)[-expected] if expected and expected < len(rows) else -np.inf
        top = rows[own >= floor]
        yield from top[np.argsort(scores[top], kind="stable")[::-1]].tolist()
        rows, expected = rows[own < floor], 16 * (expected or 0)
