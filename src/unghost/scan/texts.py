"""The finders of texts: whole, as fragments, or as a full-text index keeps them.

A fragment is a stretch of a long text, whose rest is on another page or was overwritten. Windows of the texts are
hashed at one stride, and windows of the file at another. The two share no factor, so a stretch that is longer than a
window by their product has a window in both samples. Few texts are hashed at every byte, which lets the scan take long
steps through the file.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from unghost.scan.anchors import Anchors
from unghost.scan.model import Match
from unghost.scan.spellings import PLAIN, Spelling, as_indexed, spellings, terms, utf8

_ANCHOR = 48  # A longer spelling is found by its start and then compared, which keeps the automaton small.
_RAREST = 8  # The terms by which a text is looked up.

_WINDOW = 64  # Bytes of UTF-8. Other spellings get a window that holds about as much text.
_WIDTHS = (_WINDOW, 88, 128, 192, 256, 384)
_STRIDES = ((1, 32), (4, 7), (32, 1))  # In the texts, and in the file.
_MOST_WINDOWS = 1 << 19
_BATCH = 1 << 13
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = np.cumprod(np.full(_WIDTHS[-1] // 8, _ODD))

Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]


class Texts:
    def __init__(
        self, texts: Mapping[int, str], spell: Callable[[str], list[Spelling]] = spellings, *, thorough: bool = False
    ) -> None:
        self._owners: dict[bytes, list[tuple[int, Spelling]]] = defaultdict(list)
        self._lengths: dict[bytes, set[int]] = defaultdict(set)
        self._long: list[tuple[int, str]] = []
        windows = []
        for needle, text in texts.items():
            size = len(utf8(text))
            for spelling in spell(text):
                data = spelling.data
                self._owners[data].append((needle, spelling))
                self._lengths[data[:_ANCHOR]].add(len(data))
                if size > _WINDOW and len(data) > (width := _width_for(len(data), size)):
                    self._long.append((needle, spelling.form))
                    windows.append((data, width))
        self._anchors = Anchors(self._lengths)
        self._fragments = Fragments(windows, thorough=thorough) if windows else None
        self.reach = max(map(len, self._owners), default=0) + 2

    def find(self, data: bytes) -> Iterator[Match]:
        for anchor, at in self._anchors.find(data):
            for length in self._lengths[anchor]:
                end = at + length
                for needle, spelling in self._owners.get(data[at:end], ()):
                    if _fits(data[at - 1 : at], spelling.before) and _fits(data[end : end + 1], spelling.after):
                        yield Match(needle, spelling.form, at, whole=True)
        for index, at in self._fragments.find(data) if self._fragments else ():
            yield Match(*self._long[index], at, whole=False)


def _fits(neighbour: bytes, allowed: bytes) -> bool:
    return not allowed or (bool(neighbour) and neighbour in allowed)


class IndexedTexts:
    """The same texts as one kind of full-text index keeps them."""

    def __init__(self, texts: Mapping[int, str], trigrams: bool, *, thorough: bool = False) -> None:
        indexed = {needle: kept for needle, text in texts.items() if (kept := as_indexed(text, trigrams))}
        self.in_order = Texts(indexed, lambda text: [Spelling(PLAIN, utf8(text))], thorough=thorough)
        self._terms = {needle: found for needle, text in texts.items() if (found := terms(text, trigrams))}
        uses = Counter(term for found in self._terms.values() for term in found)
        self._by_rarest: dict[str, list[int]] = defaultdict(list)
        for needle, found in self._terms.items():
            for term in heapq.nsmallest(_RAREST, sorted(found), key=uses.__getitem__):
                self._by_rarest[term].append(needle)
        self._fewest = 24 if trigrams else 6

    def among(self, present: frozenset[str]) -> Iterator[Match]:
        """Yield the texts whose terms are among these.

        A fragment here is most of a text's terms and no others: the rest were overwritten.
        """
        for needle in {needle for term in self._by_rarest.keys() & present for needle in self._by_rarest[term]}:
            wanted = self._terms[needle]
            if wanted <= present or (present < wanted and len(present) >= max(self._fewest, 0.75 * len(wanted))):
                yield Match(needle, PLAIN, 0, whole=wanted <= present)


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
        """List the index of each text that has a fragment here, in order, and where one starts."""
        if len(data) < _WINDOW:
            return []
        starts = self._screen.passed(_heads(data, self._step)) * self._step
        found: dict[int, int] = {}
        for width in self._tables if len(starts) else ():
            for at, owners in self._candidates(data, starts[starts <= len(data) - width], width):
                window = data[at : at + width]
                if (new := owners - found.keys()) and _distinctive(window):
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


def _width_for(spelled: int, plain: int) -> int:
    return min(_WIDTHS, key=lambda width: abs(width - _WINDOW * spelled / plain))


def _distinctive(window: bytes) -> bool:
    """Whether a window is varied enough to point to one text.

    Runs, rules and short repeats are in many texts, and say nothing about this one.
    """
    runs = {window[at : at + 8] for at in range(len(window) - 7)}
    return len(set(window)) >= 8 and len(runs) >= 0.75 * (len(window) - 7)


def _heads(data: bytes, stride: int) -> Hashes:
    """Return a cheap hash of 16 bytes of every window, which rules most of a file out."""
    count = (len(data) - _WINDOW) // stride + 1
    mixed: Hashes = np.ndarray(count, "<u8", data, 0, (stride,)) * _ODD
    mixed += np.ndarray(count, "<u8", data, 24, (stride,))
    return mixed


def _hashes(data: bytes, starts: Places, width: int) -> Hashes:
    windows: Hashes = np.ndarray((len(data) - width + 1, width // 8), "<u8", data, 0, (1, 8))
    hashes = np.empty(len(starts), np.uint64)
    for at in range(0, len(starts), _BATCH):
        rows = windows[starts[at : at + _BATCH]]
        hashes[at : at + _BATCH] = (rows ^ (rows >> np.uint64(29))) @ _FACTORS[: width // 8]
    return hashes
