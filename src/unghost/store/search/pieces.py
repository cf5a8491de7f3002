"""A record's text, and the pieces of a long one. A model reads only the start of a text, and blurs what it reads.

Stored vectors follow these pieces by their order, so a change here makes passages point elsewhere.
"""

import re

import msgspec

from unghost.store.search import words

_SIZE = 500  # Characters, where the text is short enough for `MOST` of them.
SHORT = 2 * _SIZE
_LARGEST = 2000
MOST = 64
_BREAKS = [re.compile(pattern, re.DOTALL) for pattern in (r".*(?:[.!?]\s|[\n\u3002])", r".*\s")]


def text_of(key: str, value: bytes) -> str:
    text = "\n".join(words.texts(msgspec.json.decode(value), fields=False))
    return text if text.strip() else key


def of(text: str) -> list[str]:
    """Cut a text after sentences, or else after words. A short one has no pieces."""
    if len(text) <= SHORT:
        return []
    size, found, at = min(max(_SIZE, 2 * len(text) // MOST), _LARGEST), [], 0
    while at < len(text):
        ends = (match.end() for each in _BREAKS if (match := each.match(text, at + size // 2, at + size)))
        end = next(ends, at + size) if at + size < len(text) else len(text)
        found.append(text[at:end].strip())
        at = end
    return list(filter(None, found))


def to_embed(text: str) -> list[str]:
    return of(text)[:MOST]
