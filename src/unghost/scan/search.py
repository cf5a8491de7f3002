"""Searching bytes for all the needles at once, and keeping what was found."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from unghost.scan.model import UNFRAMED, Hit, IndexedTerms, IndexedText, Match, Names, Needle, Piece, RecordName, Token
from unghost.scan.spellings import PLAIN
from unghost.scan.texts import IndexedTexts, Texts
from unghost.scan.tokens import Tokens
from unghost.scan.vectors import Vectors

CHUNK = 1 << 19

_NO_VECTOR = (str, Token, RecordName)


class Search:
    def __init__(self, needles: Sequence[Needle], *, thorough: bool = False) -> None:
        self._texts = {index: needle for index, needle in enumerate(needles) if isinstance(needle, str)}
        vectors = {index: needle for index, needle in enumerate(needles) if not isinstance(needle, _NO_VECTOR)}
        names = {index: needle for index, needle in enumerate(needles) if isinstance(needle, Token | RecordName)}
        self._finders: list[Texts | Vectors] = [Texts(self._texts, thorough=thorough)] if self._texts else []
        self._finders += [Vectors(vectors)] if vectors else []
        self._tokens = Tokens(names, thorough=thorough) if names else None
        self._overlap = max((finder.reach for finder in (*self._finders, self._tokens) if finder), default=0)
        self._indexed: dict[bool, IndexedTexts] = {}
        self._thorough = thorough
        self.opaque: set[str] = set()  # The paths of files that look like random bytes.
        # By needle, path and what the bytes were decoded from.
        self._whole: dict[tuple[int, str, str], dict[str, Hit]] = {}
        self._parts: dict[tuple[int, str, str], Hit] = {}

    def hits(self) -> tuple[Hit, ...]:
        """Return the hits, sorted. A fragment is reported only where the whole was not found."""
        found = [hit for forms in self._whole.values() for hit in forms.values()]
        found += [hit for key, hit in self._parts.items() if key not in self._whole]
        return tuple(sorted({hit[:3]: hit for hit in found}.values()))

    def stream(self, chunks: Iterable[bytes], path: str, within: str, *, names: bool = True) -> None:
        """Search the bytes of a file. `within` names the containers that it was taken from, if any."""
        self._keep(self._find(chunks, self._finders, self._tokens if names else None), path, within, "byte {:,}".format)

    def piece(self, piece: Piece | IndexedText | IndexedTerms, path: str, within: str) -> None:
        matches: Iterable[Match]
        if isinstance(piece, Piece):
            chunks = (bytes(piece.data[at : at + CHUNK]) for at in range(0, len(piece.data), CHUNK))
            matches = self._find(chunks, () if isinstance(piece, Names) else self._finders, self._tokens)
        elif isinstance(piece, IndexedText):
            matches = self._as_indexed(piece.trigrams).in_order.find(piece.data)
        else:
            matches = self._as_indexed(piece.trigrams).among(piece.terms)
        self._keep(matches, path, joined(within, piece.form), lambda _: piece.where)

    def _as_indexed(self, trigrams: bool) -> IndexedTexts:
        if trigrams not in self._indexed:
            self._indexed[trigrams] = IndexedTexts(self._texts, trigrams, thorough=self._thorough)
        return self._indexed[trigrams]

    def _find(
        self, chunks: Iterable[bytes], finders: Sequence[Texts | Vectors], tokens: Tokens | None
    ) -> Iterator[Match]:
        """Yield the matches in a stream, each with its offset from the stream's start."""
        start, data = 0, b""
        for start, data in self._overlapping(chunks):
            for finder in finders:
                yield from _moved(finder.find(data), start)
            if tokens and len(data) > tokens.reach:
                yield from _moved(tokens.find(data, first=not start, last=False), start)
        if tokens:  # Only now is it known that nothing follows a name at the end.
            skipped = max(len(data) - tokens.reach, 0)
            yield from _moved(tokens.find(data[skipped:], first=not start + skipped, last=True), start + skipped)

    def _overlapping(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield each chunk with the end of the one before in front of it, and the offset of the two.

        Whatever crosses a border is then whole in one.
        """
        start, tail = 0, b""
        for chunk in chunks:
            data = tail + chunk
            yield start, data
            tail = data[max(len(data) - self._overlap, 0) :]
            start += len(data) - len(tail)

    def _keep(self, matches: Iterable[Match], path: str, within: str, where: Callable[[int], str]) -> None:
        for needle, spelling, at, whole in matches:
            key = needle, path, joined(within, spelling) if spelling == UNFRAMED else within  # So that it hides none.
            if spelling in self._whole.get(key, ()) or (not whole and key in self._parts):
                continue
            form = within if within and spelling == PLAIN else joined(within, spelling)
            if whole:
                self._whole.setdefault(key, {})[spelling] = Hit(needle, path, form, where(at))
            else:
                self._parts[key] = Hit(needle, path, joined(form, "fragment"), where(at))


def _moved(matches: Iterable[Match], by: int) -> Iterable[Match]:
    return (Match(needle, form, at + by, whole) for needle, form, at, whole in matches) if by else matches


def joined(outer: str, inner: str) -> str:
    return f"{outer}, {inner}" if outer else inner
