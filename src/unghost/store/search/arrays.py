"""An array that grows along its last axis."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Mask = NDArray[np.bool_]
Scores = NDArray[np.floating[Any]]


class Growing:
    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self._room: NDArray[Any] = np.zeros((*shape, 0), dtype)
        self.array = self._room

    def __len__(self) -> int:
        return int(self.array.shape[-1])

    def extend(self, items: NDArray[Any]) -> None:
        start, stop = len(self), len(self) + items.shape[-1]
        if stop > self._room.shape[-1]:
            self._room = np.zeros((*self._room.shape[:-1], stop + start // 2), self._room.dtype)
            self._room[..., :start] = self.array
        self._room[..., start:stop] = items
        self.array = self._room[..., :stop]

    def keep(self, wanted: Mask) -> None:
        self.array = self._room = self.array.compress(wanted, axis=-1)
