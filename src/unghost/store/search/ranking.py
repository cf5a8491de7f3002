"""From scores to an order."""

from collections.abc import Iterator

import numpy as np

from unghost.store.search.arrays import Mask, Scores


def fuse(keywords: Scores, cosines: Scores, live: Mask, embedded: Mask) -> Scores:
    """The sum of standardised scores. A record without a vector counts as average in meaning."""
    return _standardised(keywords, live) + _standardised(cosines, embedded)


def best_first(scores: Scores, among: Mask, expected: int | None) -> Iterator[int]:
    """Rows by falling score, the later one first in a tie. Only as many are sorted as the caller takes."""
    rows = np.flatnonzero(among)
    while len(rows):
        own = scores[rows]
        floor = np.partition(own, -expected)[-expected] if expected and expected < len(rows) else -np.inf
        top = rows[own >= floor]
        yield from top[np.argsort(scores[top], kind="stable")[::-1]].tolist()
        rows, expected = rows[own < floor], 16 * (expected or 0)


def _standardised(scores: Scores, among: Mask) -> Scores:
    own = scores[among].astype(np.float64)
    spread = own.std() if len(own) else 0.0
    # Equal vectors differ in their last bits, and that must not be blown up into a ranking.
    return np.where(among, (scores - own.mean()) / spread, 0.0) if spread > 1e-6 else np.zeros(len(scores))
