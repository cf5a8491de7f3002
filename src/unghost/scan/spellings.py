"""The bytes that a text becomes in a file."""

import base64
import re
import string
import unicodedata
from collections.abc import Iterator
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import NamedTuple

PLAIN = "UTF-8"
_SHORTEST_BASE64 = 6  # The few characters of a shorter text turn up in any base64 by chance.
_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_NEVER_ESCAPED = re.compile(r"[ !#-%(-*,-.0-;?-\[\]-_a-~]*")
_ESCAPE = re.compile(r"\\(?:u(....)|.)")
_WORD = re.compile(r"[^\W_]+")


class Spelling(NamedTuple):
    form: str
    data: bytes
    # In base64 a text's first and last bits share a character with its neighbours. These are the ones that fit.
    before: bytes = b""
    after: bytes = b""


class _Dialect(NamedTuple):
    ascii_only: bool
    also: str = ""  # What it escapes although JSON does not ask for that.
    upper: bool = False

    def escape(self, text: str) -> str:
        text = (encode_basestring_ascii if self.ascii_only else encode_basestring)(text)[1:-1]
        for character in filter(text.__contains__, self.also):
            written = '\\"' if character == '"' else character
            text = text.replace(written, "\\/" if character == "/" else f"\\u{ord(character):04x}")
        if self.upper:
            return _ESCAPE.sub(lambda found: f"\\u{found[1].upper()}" if found[1] else found[0], text)
        return text


_MINIMAL, _ASCII = _Dialect(False), _Dialect(True)
_DIALECTS = (
    _MINIMAL,
    _ASCII,
    _Dialect(False, "/"),
    _Dialect(True, "/"),  # PHP
    _Dialect(False, "<>&\u2028\u2029"),  # Go
    _Dialect(False, "<>&='\u2028\u2029"),  # Gson
    _Dialect(False, upper=True),  # Jackson
    _Dialect(True, upper=True),
    _Dialect(True, "<>&'+`\"", upper=True),  # .NET
)


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def spellings(text: str) -> list[Spelling]:
    """List each different spelling of a text, under the plainest form that gives it."""
    found: dict[tuple[bytes, ...], Spelling] = {}
    for spelling in _all(text):
        found.setdefault(spelling[1:], spelling)
    return list(found.values())


def _all(text: str) -> Iterator[Spelling]:
    yield Spelling(PLAIN, utf8(text))
    for composition in () if text.isascii() else ("NFC", "NFD"):
        yield Spelling(PLAIN, utf8(unicodedata.normalize(composition, text)))
    for order in ("le", "be"):
        yield Spelling("UTF-16", text.encode(f"utf-16-{order}", "surrogatepass"))
    yield from _base64("base64", utf8(text))
    if _NEVER_ESCAPED.fullmatch(text):
        return
    escaped: dict[str, _Dialect] = {}
    for dialect in _DIALECTS:
        escaped.setdefault(dialect.escape(text), dialect)
    for once in escaped:
        yield Spelling("JSON escapes", utf8(once))
    for inner in dict.fromkeys((text, _MINIMAL.escape(text), _ASCII.escape(text))):
        yield Spelling("SQL or CSV quotes", utf8(inner.replace("'", "''")))
        yield Spelling("SQL or CSV quotes", utf8(inner.replace('"', '""')))
    for once, dialect in escaped.items():
        for outer in dict.fromkeys((dialect, _MINIMAL, _ASCII)):
            yield Spelling("JSON inside JSON", utf8(outer.escape(once)))
    for once, dialect in escaped.items():
        if once != text and dialect in (_MINIMAL, _ASCII):
            yield from _base64("JSON in base64", utf8(once))


def _base64(form: str, raw: bytes) -> Iterator[Spelling]:
    if len(raw) < _SHORTEST_BASE64:
        return
    for shift in range(3):
        encoded = base64.b64encode(bytes(shift) + raw)
        first, alien = divmod(8 * shift, 6)  # The first `alien` bits of that character are a neighbour's.
        last, ours = divmod(8 * (shift + len(raw)), 6)
        before = _ALPHABET[_ALPHABET.index(encoded[first]) :: 64 >> alien] if alien else b""
        after = _ALPHABET[_ALPHABET.index(encoded[last]) :][: 64 >> ours] if ours else b""
        inner = encoded[first + bool(alien) : last]
        edges = before + before.translate(_URL_SAFE), after + after.translate(_URL_SAFE)
        yield Spelling(form, inner, *edges)
        yield Spelling(form, inner.translate(_URL_SAFE), *edges)


def folded(text: str) -> str:
    """Return a text without case and accents.

    That drops all that a text index may, so both sides of a comparison get it.
    """
    if text.isascii():
        return text.lower()
    return "".join(c for c in unicodedata.normalize("NFD", text.casefold()) if not unicodedata.combining(c))


def words(text: str) -> list[str]:
    return _WORD.findall(folded(text))


def as_indexed(text: str, trigrams: bool) -> str:
    """Return what an index with positions keeps of a text. The outer spaces make a match one of whole words."""
    if trigrams:
        return folded(text)
    found = words(text)
    return f" {' '.join(found)} " if found else ""


def terms(text: str, trigrams: bool) -> frozenset[str]:
    """Return what an index keeps of a text when the positions are gone."""
    if trigrams:
        return frozenset(folded(text[at : at + 3]) for at in range(len(text) - 2))
    return frozenset(words(text))
