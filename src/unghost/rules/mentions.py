"""What counts as a mention of a text. docs/how-to/redaction.md has the rules, with examples.

One pass over the letters and digits of a text says which of the wanted texts it could hold. Only
their patterns are then tried, so many wanted texts cost little more than one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ahocorasick_rs import AhoCorasick

from unghost.errors import InvalidInput
from unghost.rules import folding, phones
from unghost.rules.folding import SEPARATORS, Span

MARKER = "[redacted]"
WORDLESS_MARKER = "[***]"  # For when the usual one would itself be a mention. Too wide to join two tokens.

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, and Korean joins particles to a name.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_SPACED = f"[^{SEPARATORS}{_UNSPACED}]"
_TOKEN = re.compile(f"[{_UNSPACED}]|{_SPACED}+")
_MID_TOKEN = re.compile(f"(?<={_SPACED}){_SPACED}")
# At the sign inside 8:50, 3.17 or 1,500. A comma between longer runs of digits is that of a list.
_MID_NUMBER = re.compile(r"(?<=[0-9])[.:][0-9]|(?<=[0-9])(?<![0-9]{4}),[0-9]{1,3}(?![0-9])")
_MARKER_WORD = MARKER.strip("[]")
_MAX_PASSES = 10  # Over one text, which then goes whole.


@dataclass(frozen=True, repr=False)
class _Wanted:
    tokens: tuple[str, ...]
    phone: bool = False

    def spans(self, folded: str) -> Iterator[Span]:
        at = 0
        while found := self._exact.search(folded, at):
            start, end = found.span()
            starts = phones.starts(folded, start, end) if self.phone else [start]
            whole = [each for each in starts if self._is_whole(folded, each, end)]
            if whole:
                yield whole[0], end
            at = start + 1  # Mentions can overlap, and so can one that failed with one that counts.

    def is_near(self, folded: str) -> bool:
        plain = folding.unaccented(folded)
        inside, respaced = self._near
        return bool(inside.search(plain)) or any(
            not _MID_TOKEN.match(plain, found.start()) and not _MID_TOKEN.match(plain, found.end(1))
            for found in respaced.finditer(plain)
        )

    def _is_whole(self, folded: str, start: int, end: int) -> bool:
        if _MID_TOKEN.match(folded, start) or _MID_TOKEN.match(folded, end):
            return False
        cuts_before = (
            start and self.tokens[0].isdigit() and folded[start] != "+" and _MID_NUMBER.match(folded, start - 1)
        )
        return not (cuts_before or (self.tokens[-1].isdigit() and _MID_NUMBER.match(folded, end)))

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        rest = (
            f"[{SEPARATORS}]{{{0 if self.phone or _may_touch(before, token) else 1},3}}{re.escape(token)}"
            for before, token in pairwise(self.tokens)
        )
        return re.compile(re.escape(self.tokens[0]) + "".join(rest))

    @cached_property
    def _near(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        tokens = [plain for token in self.tokens if (plain := folding.unaccented(token))]
        gap = f"[{SEPARATORS}]*"
        letters = gap.join(map(re.escape, "".join(tokens)))
        return re.compile(gap.join(map(re.escape, tokens))), re.compile(f"(?=({letters}))")


class Matcher:
    """Refuses a text that would match far more than was meant. No error repeats a text."""

    def __init__(self, texts: Sequence[str], *, allow_short: bool = False) -> None:
        which = ["The text"] if len(texts) == 1 else [f"Text {number}" for number in range(1, len(texts) + 1)]
        each = (_wanted(text, name, allow_short) for text, name in zip(texts, which, strict=True))
        self._wanted = list(dict.fromkeys(wanted for forms in each for wanted in forms))
        letters = [folding.squeezed("".join(wanted.tokens)) for wanted in self._wanted]
        self._sieve = AhoCorasick(letters)
        self._remnants = {pair for wanted in self._wanted for pair in _remnants(wanted.tokens)}
        self.longest = max(map(len, letters))
        self.marker = WORDLESS_MARKER if any(map(_touches_marker, self._wanted)) else MARKER

    def could_be_in(self, text: str) -> bool:
        """Quick. If not, then no part of the text is a mention or a near miss."""
        return any(map(self._candidates, folding.readings(text))) or self._has_remnant(text)

    def is_in(self, text: str) -> bool:
        return any(any(self._spans(folded)) for folded in folding.readings(text))

    def is_near(self, text: str) -> bool:
        """Whether it is there inside a longer word or number, spaced or accented otherwise, or partly redacted."""
        near = (wanted.is_near(folded) for folded in folding.readings(text) for wanted in self._candidates(folded))
        return any(near) or self._has_remnant(text)

    def redacted(self, text: str) -> str:
        """With one marker for each mention, or for several that overlap. The rest is left as it was written."""
        for _ in range(_MAX_PASSES):  # Taking one out can uncover another.
            if not (spans := sorted(folding.located(text, self._spans))):
                return text
            text = _replaced(text, spans, self.marker)
        return self.marker

    def _has_remnant(self, text: str) -> bool:
        return MARKER in text and not self._remnants.isdisjoint(pairwise(_TOKEN.findall(folding.fold(text))))

    def _spans(self, folded: str) -> Iterator[Span]:
        return (span for wanted in self._candidates(folded) for span in wanted.spans(folded))

    def _candidates(self, folded: str) -> list[_Wanted]:
        found = self._sieve.find_matches_as_indexes(folding.squeezed(folded), overlapping=True)
        return [self._wanted[index] for index in {index for index, _, _ in found}] if found else []


def _replaced(text: str, spans: list[Span], marker: str) -> str:
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += [text[done:start], marker]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _wanted(text: str, which: str, allow_short: bool) -> list[_Wanted]:
    folded = folding.fold(text)
    tokens = tuple(_TOKEN.findall(folded))
    letters = "".join(tokens)
    if not folding.squeezed(letters):
        raise InvalidInput(f"{which} has no letter or digit, so nothing could mention it.")
    if len(letters) < (4 if letters.isdigit() else 3) and not allow_short:
        raise InvalidInput(
            f"{which} is too short: under three letters, or under four digits, would match much that was not meant. "
            "Give more of it, or allow short texts (allow_short, --allow-short) and try a dry run first."
        )
    if letters.isascii() and letters.isdigit() and len(letters) >= phones.MIN_DIGITS:
        return [_Wanted(tuple(digits), phone=True) for digits in phones.forms(folded, letters)]
    return [_Wanted(tokens)]


def _may_touch(before: str, after: str) -> bool:
    """With no separator at all: `bridge28` and `#AcmeCorp`, but not 12 for `1 2`, or Anna for `Ann A`."""
    if not _MID_TOKEN.match(before[-1] + after[0], 1):
        return True
    digits = before[-1].isdigit() + after[0].isdigit()
    return digits == 1 or (digits == 0 and min(len(before), len(after)) >= 3)


def _touches_marker(wanted: _Wanted) -> bool:
    letters = "".join(wanted.tokens)
    return _MARKER_WORD in letters or letters in _MARKER_WORD


def _remnants(tokens: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The pairs of tokens that are left where a part of these was replaced earlier."""
    yield from ((_MARKER_WORD, token) for token in tokens[1:] if len(token) >= 3)
    yield from ((token, _MARKER_WORD) for token in tokens[:-1] if len(token) >= 3)
