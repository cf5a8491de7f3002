"""Finding texts, whole or in part."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from unghost.scan import fragments
from unghost.scan.anchors import Anchors
from unghost.scan.model import Match
from unghost.scan.spellings import PLAIN, Spelling, as_indexed, spellings, terms, utf8

_ANCHOR = 48  # A longer spelling is found by its start and then compared, which keeps the automaton small.
_RAREST = 8  # The terms by which a text is looked up.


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
                if size > fragments.WINDOW and len(data) > (width := fragments.width_for(len(data), size)):
                    self._long.append((needle, spelling.form))
                    windows.append((data, width))
        self._anchors = Anchors(self._lengths)
        self._fragments = fragments.Fragments(windows, thorough=thorough) if windows else None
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
        """A fragment here is most of a text's terms and no others: the rest were overwritten."""
        for needle in {needle for term in self._by_rarest.keys() & present for needle in self._by_rarest[term]}:
            wanted = self._terms[needle]
            if wanted <= present or (present < wanted and len(present) >= max(self._fewest, 0.75 * len(wanted))):
                yield Match(needle, PLAIN, 0, whole=wanted <= present)
