"""From a text to its terms, with no model and no dictionary."""

import re
from collections.abc import Iterable
from typing import Any

import Stemmer  # type: ignore[import-not-found]

from unghost.errors import InvalidInput
from unghost.rules.unicode import normalize

# Scripts that put no spaces between words: Thai and Lao, Myanmar, Khmer, kana, Han, and Hangul for its particles.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # Their vowel signs are not letters to `re`.
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
# Latin, Greek and Cyrillic accents, and the optional vowels of Hebrew and Arabic. Other marks make other letters.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "ð": "d"})
_ASCII_WORDS = bytes(code if chr(code).isalnum() else 32 for code in range(128)).ljust(256)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_IDENTIFIER = re.compile(r"(?<![A-Za-z])[A-Za-z]{0,40}?(?:[a-z][A-Z]|[A-Z]{2}[a-z]{2})[A-Za-z]{0,40}(?![A-Za-z])")
_MOST_LANGUAGES = 8

STOP_WORDS = frozenset(
    """a about after again all also am an and any are as at be been before being both but by can could d did do does
    doing for from had has have having he her here hers him his how i if in into is it its just ll m me my nor of on
    or our ours re s she should so some such t than that the their theirs them then there these they this those to too
    ve very was we were what when where which while who whom whose why with would you your yours""".split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    """Without case or accents. Unspaced scripts give each character and each pair of neighbours."""
    if text.isascii():
        return text.encode().lower().translate(_ASCII_WORDS).decode().split()
    return _split(_plain(normalize("NFKD", text).casefold()))


def as_written(text: str) -> list[str]:
    """Split a text for a search, with its accents, which stemmers need. An identifier also gives its parts."""
    if not text.islower():
        text = _IDENTIFIER.sub(lambda found: f"{found[0]} {_HUMP.sub(' ', found[0])}", text)
    if text.isascii():
        return words(text)
    return _split(_ACCENTS.sub("", normalize("NFC", normalize("NFKD", text).casefold())))


def _split(text: str) -> list[str]:
    found: list[str] = []
    for run, word in _WORD.findall(text):
        found += [word] if word else [*run, *map(str.__add__, run, run[1:])]
    return found


def _plain(text: str) -> str:
    return normalize("NFC", _ACCENTS.sub("", normalize("NFKD", text))).translate(_PLAIN_LETTERS)


def languages(given: object) -> tuple[str, ...]:
    """Check the names of the stemmers to use besides English."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidInput('\'languages\' must be a list of codes or names, such as ["de", "russian"].')
    named = tuple(dict.fromkeys(re.split("[-_]", str(each).strip().lower())[0] for each in given))
    if len(named) > _MOST_LANGUAGES:
        raise InvalidInput(f"Name at most {_MOST_LANGUAGES} languages.")
    for each in named:
        try:
            Stemmer.Stemmer(each)
        except (KeyError, UnicodeError):
            known = ", ".join(name for name in Stemmer.algorithms() if "porter" not in name)
            raise InvalidInput(f"There is no stemmer for {each[:20]!r}. There are: {known}.") from None
    return tuple(each for each in named if each not in ("en", "english"))


def stems_by_language(written: list[str], besides_english: Iterable[str]) -> list[list[str]]:
    """Return for English, and then for each other language, these words' stems without their accents."""

    def plain(some: Iterable[str]) -> list[str]:
        return [word if word.isascii() else _plain(word) for word in some]

    return [stems(plain(written)), *(plain(stems(written, each)) for each in besides_english)]


def query_words(query: str) -> list[str]:
    """Stop words count only where there is nothing else, so that "The Who" can be found."""
    every = words(query)
    return [word for word in every if word not in STOP_WORDS] or every


def stems(plain: Iterable[str], language: str = "english") -> list[str]:
    # A stemmer is not safe to share between threads, and its cache would outlive a forget.
    return list(Stemmer.Stemmer(language, 0).stemWords(list(plain)))


def texts(value: Any, *, fields: bool) -> list[str]:
    """The texts and numbers in a value, in their order, and on request the names of its fields."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return [*(value if fields else ()), *texts(list(value.values()), fields=fields)]
    if isinstance(value, list):
        return [text for item in value for text in texts(item, fields=fields)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def searchable(value: Any) -> list[str]:
    """The texts and numbers in a value. A field's name says nothing, unless it is all there is: {"vegan": true}."""
    if isinstance(value, dict):
        return [text for name, item in value.items() for text in ([name] if item is True else searchable(item))]
    if isinstance(value, list):
        return [text for item in value for text in searchable(item)]
    return texts(value, fields=False)
