"""Finding a stretch of a long text, whose rest is on another page or was overwritten.

Windows of the texts are hashed at one stride, and windows of the file at another. The two share no
factor, so a stretch that is longer than a window by their product has a window in both samples.
Few texts are hashed at every byte, which lets the scan take long steps through the file.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

WINDOW = 64  # Bytes of UTF-8. Other spellings get a window that holds about as much text.
_WIDTHS = (WINDOW, 88, 128, 192, 256, 384)
_STRIDES = ((1, 32), (4, 7), (32, 1))  # In the texts, and in the file.
_MOST_WINDOWS = 1 << 19
_BATCH = 1 << 13
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = np.cumprod(np.full(_WIDTHS[-1] // 8, _ODD))

Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]


def width_for(spelled: int, plain: int) -> int:
    return min(_WIDTHS, key=lambda width: abs(width - WINDOW * spelled / plain))


def distinctive(window: bytes) -> bool:
    """Runs, rules and short repeats are in many texts, and say nothing about this one."""
    runs = {window[at : at + 8] for at in range(len(window) - 7)}
    return len(set(window)) >= 8 and len(runs) >= 0.75 * (len(window) - 7)


def _heads(data: bytes, stride: int) -> Hashes:
    """A cheap hash of 16 bytes of every window, which rules most of a file out."""
    count = (len(data) - WINDOW) // stride + 1
    mixed: Hashes = np.ndarray(count, "<u8", data, 0, (stride,)) * _ODD
    mixed += np.ndarray(count, "<u8", data, 24, (stride,))
    return mixed


class _Screen:
    """A Bloom filter in rounds. Each table is small enough to stay in the cache, and lets a tenth through."""

    def __init__(self, heads: Hashes) -> None:
        bits = min(len(heads).bit_length() + 3, 23)
        self._shift = np.uint64(64 - bits)
        self._tables = np.zeros((4, 1 << bits), bool)
        for table, factor in zip(self._tables, _FACTORS, strict=False):
            table[self._cells(heads, factor)] = True

    def _cells(self, heads: Hashes, factor: np.uint64) -> NDArray[np.int64]:
        cells = heads * factor
        cells >>= self._shift
        return cells.view(np.int64)

    def passed(self, heads: Hashes) -> Places:
        places: Places = self._tables[0].take(self._cells(heads, _FACTORS[0])).nonzero()[0]
        for table, factor in zip(self._tables[1:], _FACTORS[1:], strict=False):
            places = places.compress(table.take(self._cells(heads.take(places), factor)))
        return places


def _hashes(data: bytes, starts: Places, width: int) -> Hashes:
    windows: Hashes = np.ndarray((len(data) - width + 1, width // 8), "<u8", data, 0, (1, 8))
    hashes = np.empty(len(starts), np.uint64)
    for at in range(0, len(starts), _BATCH):
        rows = windows[starts[at : at + _BATCH]]
        hashes[at : at + _BATCH] = (rows ^ (rows >> np.uint64(29))) @ _FACTORS[: width // 8]
    return hashes


class Fragments:
    def __init__(self, texts: Sequence[tuple[bytes, int]], *, thorough: bool = False) -> None:
        """Each text comes with the width of its window, and is at least that long."""
        self._texts = [text for text, _ in texts]
        size = sum(map(len, self._texts))
        stride, self._step = next((pair for pair in _STRIDES if size // pair[0] <= _MOST_WINDOWS), _STRIDES[-1])
        if thorough:
            stride, self._step = 1 if size <= 8 * _MOST_WINDOWS else stride, 1
        self._screen = _Screen(np.concatenate([_heads(text, stride) for text in self._texts]))
        self._tables = {width: self._table(texts, width, stride) for width in sorted({width for _, width in texts})}

    @staticmethod
    def _table(texts: Sequence[tuple[bytes, int]], width: int, stride: int) -> tuple[Hashes, NDArray[np.int32]]:
        chosen = [index for index, (_, its) in enumerate(texts) if its == width]
        parts = [_hashes(texts[i][0], np.arange(0, len(texts[i][0]) - width + 1, stride), width) for i in chosen]
        hashes, owners = np.concatenate(parts), np.repeat(np.array(chosen, np.int32), [len(part) for part in parts])
        order = np.argsort(hashes)
        return hashes[order], owners[order]

    def find(self, data: bytes) -> list[tuple[int, int]]:
        """The index of each text that has a fragment here, in order, and where one starts."""
        if len(data) < WINDOW:
            return []
        starts = self._screen.passed(_heads(data, self._step)) * self._step
        found: dict[int, int] = {}
        for width in self._tables if len(starts) else ():
            for at, owners in self._candidates(data, starts[starts <= len(data) - width], width):
                window = data[at : at + width]
                if (new := owners - found.keys()) and distinctive(window):
                    found.update((owner, at) for owner in new if window in self._texts[owner])
        return sorted(found.items())

    def _candidates(self, data: bytes, starts: Places, width: int) -> Iterator[tuple[int, set[int]]]:
        if not len(starts):
            return
        known, owners = self._tables[width]
        hashes, first = np.unique(_hashes(data, starts, width), return_index=True)
        low, high = known.searchsorted(hashes), known.searchsorted(hashes, "right")
        for index in np.flatnonzero(high > low):
            yield int(starts[first[index]]), set(owners[low[index] : high[index]].tolist())
