"""The form in which texts are compared, and the way back from a place in it to the original."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec

Span = tuple[int, int]
_Change = tuple[int, int, str]  # What takes the place of a span.

SEPARATORS = " .,:+"  # Every other separator folds to a space. These say something about a number.

_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\x00-\x7f]*")  # With a plain `+`, the search is slower.
# JSON inside JSON doubles its backslashes.
_ESCAPE = re.compile(
    r"\\{1,8}(?:u(?i:d[89ab][0-9a-f]{2})\\{1,8}u(?i:d[c-f][0-9a-f]{2})|u(?!(?i:d[89a-f]))(?i:[0-9a-f]{4})|[bfnrt\"/])"
    r"|(?i:%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})"
)


class _Table(dict[int, str]):
    """What each character becomes, filled as they turn up."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert
        self._ascii = bytes(ord(self[code] or chr(code)) if code < 128 else code for code in range(256))
        self._dropped = bytes(code for code in range(128) if not self[code])

    def applied(self, text: str) -> str:
        """ASCII goes as bytes, which is many times faster than `str.translate` in a text with one accent."""
        text = text.encode().translate(self._ascii, self._dropped).decode()
        return text if text.isascii() else _NOT_ASCII.sub(lambda run: run[0].translate(self), text)

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._convert(chr(code)))


def _is_mark(character: str) -> bool:
    """Accents and vowel signs belong to their word. The selector that follows an emoji does not."""
    return unicodedata.category(character) in ("Mn", "Mc") and "VARIATION" not in unicodedata.name(character, "")


def _simple(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    return character if character.isalnum() or character in SEPARATORS or _is_mark(character) else " "


def _unaccented(character: str) -> str:
    return "".join(part for part in unicodedata.normalize("NFD", character) if unicodedata.category(part) != "Mn")


_SIMPLE = _Table(_simple)
_UNACCENTED = _Table(_unaccented)
_SQUEEZED = _Table(lambda character: "" if character in SEPARATORS else _unaccented(character))


def fold(text: str) -> str:
    return _SIMPLE.applied(_normal(text))


def unaccented(folded: str) -> str:
    return _UNACCENTED.applied(folded)


def squeezed(folded: str) -> str:
    """Letters and digits alone. Whatever mentions a text, or nearly does, contains it in this form."""
    return _SQUEEZED.applied(folded)


def readings(text: str) -> list[str]:
    """Folded as it stands, and with JSON's and URLs' escapes decoded. `C:\\nancy` shows why both are needed."""
    decoded = _ESCAPE.sub(_unescaped, text) if "\\" in text or "%" in text else text
    return [fold(text)] if decoded == text else [fold(text), fold(decoded)]


def located(text: str, find: Callable[[str], Iterable[Span]]) -> Iterator[Span]:
    """What `find` reports in each reading, as places in the text itself."""
    yield from _located(text, find)
    if escapes := [(*each.span(), _unescaped(each)) for each in _ESCAPE.finditer(text)]:
        decoded = _rewritten(text, escapes)
        yield from map(decoded.origin, _located(decoded.text, find))


@dataclass(frozen=True, repr=False)
class _Rewritten:
    text: str
    places: list[tuple[int, int, int, int]]  # Of each change: its start and end here, then in the original.

    def origin(self, span: Span) -> Span:
        return self._source(span[0])[0], self._source(span[1] - 1)[1]

    def _source(self, at: int) -> Span:
        _, end, old_start, old_end = self.places[bisect_right(self.places, at, key=lambda place: place[0]) - 1]
        return (old_start, old_end) if at < end else (old_end + at - end, old_end + at - end + 1)


def _rewritten(text: str, changes: Iterable[_Change]) -> _Rewritten:
    parts, places = [], [(0, 0, 0, 0)]
    for start, end, new in changes:
        _, length, _, done = places[-1]
        parts += [text[done:start], new]
        places.append((length + start - done, length + start - done + len(new), start, end))
    return _Rewritten("".join([*parts, text[places[-1][3] :]]), places)


def _located(text: str, find: Callable[[str], Iterable[Span]]) -> Iterable[Span]:
    spans = list(find(fold(text)))
    if not spans or (_normal(text) == text.casefold() and len(text.casefold()) == len(text)):
        return spans
    normal = _rewritten(text, _resized(text))
    # Should folding piece by piece ever differ, the places would be wrong and the mention would stay.
    return map(normal.origin, spans) if len(normal.text) == len(_normal(text)) else [(0, len(text))]


def _resized(text: str) -> Iterator[_Change]:
    """Wherever folding does not turn one character into one."""
    for run in _NOT_ASCII.finditer(text):
        start = max(run.start() - 1, 0)  # An accent may belong to the letter before.
        for end in range(start + 1, run.end() + 1):
            if end == run.end() or not _combines(text, start, end):
                normal = _normal(text[start:end])
                if end - start > 1 or len(normal) != 1:
                    yield start, end, normal
                start = end


def _combines(text: str, start: int, at: int) -> bool:
    if unicodedata.combining(unicodedata.normalize("NFKD", text[at])[0]):
        return True
    return _normal(text[start : at + 1]) != _normal(text[start:at]) + _normal(text[at])  # Korean, for one.


def _normal(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0].startswith("%"):
        return unquote(escape[0])
    return msgspec.json.decode('"' + re.sub(r"\\+", r"\\", escape[0]) + '"', type=str)
