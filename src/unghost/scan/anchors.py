"""Finding every occurrence of many short byte strings in one pass."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from ahocorasick_rs import BytesAhoCorasick, MatchKind

_GROUP = 48  # The library uses SIMD only for a few dozen patterns, and only where matches may not overlap.
_MOST_GROUPS = 6
_SMALL = 200_000  # Patterns times bytes. Below this, building an automaton costs more than it saves.
_SLICE = 1 << 15  # The library returns a list, which this keeps short where a pattern matches everywhere.
# Where the patterns share three rare bytes it looks for those instead, which is 20 times slower in binary files.
_DECOYS = [bytes([first, first + 1]) * 4 for first in (0xF5, 0xF7, 0xF9, 0xFB)]


class Anchors:
    def __init__(self, patterns: Iterable[bytes]) -> None:
        self._patterns = list(patterns)
        self._longest = max(map(len, self._patterns), default=0)

    def find(self, data: bytes) -> Iterator[tuple[bytes, int]]:
        """Yield each pattern that occurs, with where it starts. An occurrence may come twice."""
        if len(self._patterns) * (len(data) + 1000) < _SMALL or not self._patterns:
            for pattern in self._patterns:
                at = -1
                while (at := data.find(pattern, at + 1)) >= 0:
                    yield pattern, at
            return
        for start, end in self._stretches(data):
            for index, at, _ in self._exact.find_matches_as_indexes(data[start : end + self._longest], True):
                yield self._patterns[index], start + at

    def _stretches(self, data: bytes) -> list[tuple[int, int]]:
        """List the stretches in which an occurrence can start.

        A screen passes one over only inside a match that it reports.
        """
        whole = [(start, start + _SLICE) for start in range(0, len(data), _SLICE)]
        if len(self._patterns) > _GROUP * _MOST_GROUPS:
            return whole
        found: list[tuple[int, int]] = []
        for screen in self._screens:
            matches = screen.find_matches_as_indexes(data)
            if len(matches) > len(data) // 256:
                return whole
            found += (match[1:] for match in matches)
        return sorted(found)

    @cached_property
    def _screens(self) -> list[BytesAhoCorasick]:
        starts = range(0, len(self._patterns), _GROUP)
        return [BytesAhoCorasick(_DECOYS + self._patterns[at : at + _GROUP], MatchKind.LeftmostFirst) for at in starts]

    @cached_property
    def _exact(self) -> BytesAhoCorasick:
        return BytesAhoCorasick(self._patterns)
