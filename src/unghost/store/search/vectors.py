"""Exact cosine similarity. Each vector is a column, which is the order that BLAS multiplies fastest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unghost.store.search.arrays import Growing, Mask, Scores

_BLOCK = 256  # Transposing this many at a time stays in the processor's cache.


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """A vector of zeroes stays so, and is like nothing. Squares are summed as doubles, which cannot overflow."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), np.float32)


class Vectors:
    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._columns = Growing(np.float32, dimensions)

    def __len__(self) -> int:
        return len(self._columns)

    def extend(self, packed: Sequence[bytes | None]) -> None:
        none = bytes(4 * self.dimensions)
        columns = np.empty((self.dimensions, len(packed)), np.float32)
        for start in range(0, len(packed), _BLOCK):
            block = [each if each and len(each) == len(none) else none for each in packed[start : start + _BLOCK]]
            columns[:, start : start + _BLOCK] = unit(np.frombuffer(b"".join(block), "<f4").reshape(len(block), -1)).T
        self._columns.extend(columns)

    def erase(self, row: int) -> None:
        self._columns.array[:, row] = 0

    def keep(self, rows: Mask) -> None:
        self._columns.keep(rows)

    def scores(self, packed: bytes) -> Scores:
        return unit(np.frombuffer(packed, "<f4")) @ self._columns.array
