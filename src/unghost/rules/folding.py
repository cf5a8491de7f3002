"""The form in which texts are compared, and the way back from a place in it to the original.

`earlier_words` stores what `readings` and `spaced` make of a text. If they change, so must its format.
"""

import html
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec

from unghost.rules.unicode import UNSPACED, normalize

Span = tuple[int, int]
_Change = tuple[int, int, str]  # What takes the place of a span.

# For character classes. A folded text keeps ASCII's punctuation, and has no other.
SEPARATORS = r"\x00-/:-`{-\x7f"
# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, and Korean joins particles to a name.
NAME_HYPHEN = "\x1f"  # In a folded text, the hyphen between two capitalised words, as in Mary-Ann.

MAX_NESTING = 24  # Of JSON inside a text. Each level doubles its backslashes, so no value has room for more.

# The characters that are tokens by themselves, and the parts that Korean syllables are composed of.
_APART = [*((UNSPACED[at], UNSPACED[at + 2]) for at in range(0, len(UNSPACED), 3)), ("\u1100", "\u11ff")]
_PUNCTUATION = {"\u3002": ".", "\u3001": ",", "\u2019": "'", "\u02bc": "'", "\u02bb": "'", "\u2212": "-", "\u2044": "/"}
_PLAIN_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "æ": "ae", "œ": "oe", "þ": "th"}
# Soft hyphens, zero-width characters and marks of direction.
_INVISIBLE = re.compile("[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\x00-\x7f]*")  # With a plain `+`, the search is slower.
_HYPHENATED = re.compile(r"(?<![^\W\d_])([^\W\d_]++)-(?=([^\W\d_]{2}))")
# JSON inside JSON doubles its backslashes.
_ESCAPE = re.compile(
    r"\\{1,8}(?:u(?i:d[89ab][0-9a-f]{2})\\{1,8}u(?i:d[c-f][0-9a-f]{2})|u(?!(?i:d[89a-f]))(?i:[0-9a-f]{4})|[bfnrt\"/])"
    r"|%(?i:[0-7][0-9a-f]|[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})"
    r"|&(?:amp;){0,3}(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,31});"
)


class _Table(dict[int, str]):
    """What each character becomes, filled as they turn up."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert
        self._ascii = bytes(ord(self[code] or chr(code)) if code < 128 else code for code in range(256))
        self._dropped = bytes(code for code in range(128) if not self[code])

    def applied(self, text: str) -> str:
        """Convert each character of a text.

        ASCII goes as bytes, which is many times faster than `str.translate` in a text with one accent.
        """
        encoded = text.encode()
        if len(encoded) > 1.1 * len(text):
            return text.translate(self)
        text = encoded.translate(self._ascii, self._dropped).decode()
        return text if text.isascii() else _NOT_ASCII.sub(lambda run: run[0].translate(self), text)

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._convert(chr(code)))


def _is_mark(character: str) -> bool:
    """Whether a character belongs to its word, as accents and vowel signs do.

    The selector that follows an emoji does not.
    """
    return unicodedata.category(character) in ("Mn", "Mc") and "VARIATION" not in unicodedata.name(character, "")


def _simple(character: str) -> str:
    if character in _PUNCTUATION:
        return _PUNCTUATION[character]
    if character.isdecimal():
        return str(int(character))
    if character.isascii() or character.isalnum() or _is_mark(character):
        return character
    return "-" if unicodedata.category(character) == "Pd" else " "


def _is_accent(character: str) -> bool:
    return unicodedata.category(character) == "Mn" or bool(unicodedata.combining(character))


def _unaccented(character: str) -> str:
    parts = unicodedata.normalize("NFD", character)
    return "".join(_PLAIN_LETTERS.get(part, part) for part in parts if not _is_accent(part))


def _letters(character: str) -> str | None:
    """Return a character without its accents, or None for a separator."""
    simple = _simple(character)
    return None if simple.isascii() and not simple.isalnum() else _unaccented(simple)


def _spaced(character: str) -> str:
    if (letters := _letters(character)) is None:
        return " "
    return f" {letters} " if any(first <= character <= last for first, last in _APART) else letters


_SIMPLE = _Table(_simple)
_UNACCENTED = _Table(_unaccented)
_SQUEEZED = _Table(lambda character: _letters(character) or "")


def normal(text: str) -> str:
    """Return a text in NFKC, without case and without invisible characters. Turkish's four i's become one."""
    if text.isascii():
        return text.lower()
    caseless = normalize("NFKC", normalize("NFKC", text).casefold())
    return _INVISIBLE.sub("", caseless.replace("i\u0307", "i").replace("\u0131", "i"))


_SPACED = _Table(lambda character: "".join(map(_spaced, normal(character))))


def fold(text: str) -> str:
    """Return the normal form with its digits and punctuation in ASCII. Every place in it stays where it was."""
    return _SIMPLE.applied(normal(_HYPHENATED.sub(_marked_hyphen, text) if "-" in text else text))


def _marked_hyphen(found: re.Match[str]) -> str:
    return found[1] + NAME_HYPHEN if found[1].istitle() and found[2].istitle() else found[0]


def unaccented(folded: str) -> str:
    return _UNACCENTED.applied(folded)


def squeezed(normalized: str) -> str:
    """Return the letters and digits alone, without accents, of a normal or a folded text."""
    return _SQUEEZED.applied(normalized)


def spaced(text: str) -> str:
    """Return the letters and digits that `squeezed` has of a text's normal form, with a space wherever a token ends.

    It goes character by character, which is quick. Without accents, composing and ordering them changes nothing.
    """
    return _SPACED.applied(text)


def readings(text: str) -> list[str]:
    """Return a text as it stands, and with the escapes of JSON, URLs and HTML decoded. `C:\\nancy` needs both."""
    decoded = _ESCAPE.sub(_unescaped, text) if "\\" in text or "%" in text or "&" in text else text
    return [text] if decoded == text else [text, decoded]


def located(text: str, find: Callable[[str], Iterable[Span]]) -> Iterator[Span]:
    """Yield what `find` reports in each folded reading, as places in the text itself."""
    yield from _located(text, find)
    escapes = ((each, _unescaped(each)) for each in _ESCAPE.finditer(text))
    if changes := [(*each.span(), decoded) for each, decoded in escapes if decoded != each[0]]:
        rewritten = _rewritten(text, changes)
        yield from map(rewritten.origin, _located(rewritten.text, find))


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
    spans = list(find(folded := fold(text)))
    if not spans or (normal(text) == text.casefold() and len(folded) == len(text)):
        return spans
    pieced = _rewritten(text, _resized(text))
    # Should folding piece by piece ever differ, the places would be wrong and the mention would stay.
    return map(pieced.origin, spans) if len(pieced.text) == len(folded) else [(0, len(text))]


def _resized(text: str) -> Iterator[_Change]:
    """Yield a change wherever folding does not turn one character into one."""
    for run in _NOT_ASCII.finditer(text):
        start = max(run.start() - 1, 0)  # An accent may belong to the letter before.
        for end in range(start + 1, run.end() + 1):
            if end == run.end() or not _combines(text, start, end):
                piece = normal(text[start:end])
                if end - start > 1 or len(piece) != 1:
                    yield start, end, piece
                start = end


def _combines(text: str, start: int, at: int) -> bool:
    if unicodedata.combining(unicodedata.normalize("NFKD", text[at])[0]):
        return True
    return normal(text[start : at + 1]) != normal(text[start:at]) + normal(text[at])  # Korean, for one.


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0].startswith("%"):
        return unquote(escape[0])
    if escape[0].startswith("&"):
        return html.unescape(re.sub("^&(?:amp;)+(?=.)", "&", escape[0]))
    return msgspec.json.decode('"' + re.sub(r"\\+", r"\\", escape[0]) + '"', type=str)
