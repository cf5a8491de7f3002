"""A caller's reference goes into the receipt, so it must not name what was forgotten."""

import re
import unicodedata
from collections.abc import Iterable

from unghost.errors import InvalidInput

# Thai, kana and Han are written without spaces, so there each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def refuse_names_in(reference: str, names: Iterable[str]) -> None:
    if any(_contains(reference, name) for name in names):
        raise InvalidInput(
            "The reference contains a name from this forget, and the receipt would keep it. "
            "Use a ticket number instead."
        )


def _contains(text: str, name: str) -> bool:
    text, name = (unicodedata.normalize("NFKC", each).casefold() for each in (text, name))
    words = _WORD.findall(name)
    if not words:
        return bool(name.strip()) and name in text
    return f" {' '.join(words)} " in f" {' '.join(_WORD.findall(text))} "
