"""Unicode normalization whose cost is linear in the text."""

import re
import unicodedata
from typing import Literal

# Scripts that put no spaces between words: Thai and Lao, Myanmar, Khmer, kana, Han, and Hangul for its particles.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"

_MOST_MARKS = 30  # In a row. It is the limit of UAX #15's stream-safe format, and no language comes near it.
# `re` has no class for marks, but none is a word character, except two that only NFKD makes marks of.
_MAYBE_MARKS = re.compile(rf"[^\w\x00-\x7f]{{{_MOST_MARKS}}}")


def normalize(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """Normalize a text, taking a long run of combining marks in parts. Python sorts each run in quadratic time."""
    is_mostly_ascii = len(text) - len(text.encode("ascii", "ignore")) <= _MOST_MARKS
    if is_mostly_ascii or not _MAYBE_MARKS.search(text.replace("\uff9e", "\u3099").replace("\uff9f", "\u309a")):
        return unicodedata.normalize(form, text)
    marks = {each for each in set(text) if unicodedata.combining(unicodedata.normalize("NFKD", each)[0])}
    parts, start, run = [], 0, 0
    for at, character in enumerate(text):
        run = run + 1 if character in marks else 0
        if run > _MOST_MARKS:
            parts.append(text[start:at])
            start, run = at, 1
    return "".join(unicodedata.normalize(form, part) for part in [*parts, text[start:]])
