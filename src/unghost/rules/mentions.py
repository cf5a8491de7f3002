"""What counts as a mention of a text. docs/how-to/redaction.md has the rules, with examples.

Each text is matched by the rules of its kind: an address, a date, a long number, or words. Where those leave a doubt
it is only a near miss, because a redaction cannot be undone.

One pass over the letters and digits of a text says which of the wanted texts it could hold. Only
their patterns are then tried, so many wanted texts cost little more than one.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from ahocorasick_rs import AhoCorasick

from unghost.errors import InvalidInput
from unghost.rules import addresses, dates, folding, numbers
from unghost.rules.folding import NAME_HYPHEN, Span
from unghost.rules.messages import MARKER
from unghost.rules.wanted import TOKEN, Wanted, Words

WORDLESS_MARKER = "[***]"  # For when the usual one would itself be a mention. Too wide to join two tokens.

_MARKER_WORD = MARKER.strip("[]")
_AROUND = " \t\r\n\"',;"  # What comes along when a text is copied.
_MAX_PASSES = 10  # Over one text, which then goes whole.
_SHORT_FIELD = 40  # Characters. A first or a last name fits.
_SYLLABLE = re.compile("[\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]")  # Two of them make a name.

_UUID = re.compile(numbers.UUID)
_RANDOM = re.compile(f"{_UUID.pattern}|(?<![0-9a-z])(?=[0-9]*+[a-f])[0-9a-f]{{24,}}")
_BY_CHANCE = 8  # Some id, digest or image will hold any text that is shorter.
_BASE64_LIKE = re.compile(f"[-0-9a-z+/_{NAME_HYPHEN}]{{60,}}")  # A line of PEM has 64.
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
# Groups of hexadecimal digits and nothing else, or a token in which letters and digits keep taking turns.
_ID = re.compile(r"\A[0-9a-f]++(?:[^0-9a-z]++[0-9a-f]++)++\Z|(?:[0-9][a-z]{1,4}+){2}|[0-9]{10}")


class Matcher:
    """A finder of the mentions of some texts.

    It refuses a text that would match far too much, and no error repeats one.
    """

    def __init__(self, texts: Sequence[str], *, allow_short: bool = False) -> None:
        which = ["The text"] if len(texts) == 1 else [f"Text {number}" for number in range(1, len(texts) + 1)]
        each = (_wanted(text, name, allow_short) for text, name in zip(texts, which, strict=True))
        every = list(dict.fromkeys(wanted for forms in each for wanted in forms))
        self.needles = {needle for wanted in every for needle in wanted.needles()}
        self._mentioned = _Sieve(every, lambda wanted: wanted.needles())
        self._resembled = _Sieve(every, lambda wanted: wanted.needles() | wanted.hints())
        self._remnants = {pair for wanted in every for pair in _remnants(wanted.tokens)}
        self.marker = WORDLESS_MARKER if any(map(_touches_marker, every)) else MARKER

    def could_be_in(self, text: str) -> bool:
        """Whether any part of a text could be a mention or a near miss. This is quick."""
        return any(self._resembled.passes(folding.normal(each)) for each in folding.readings(text)) or (
            self._has_remnant(text)
        )

    def is_in(self, text: str) -> bool:
        return self._has(text, lambda wanted: True)

    def is_in_metadata(self, text: str) -> bool:
        """Whether a text that a program wrote has a mention that cannot be chance, such as an email address."""
        return self._has(text, lambda wanted: wanted.unmistakable)

    def is_in_name(self, name: str) -> bool:
        """Whether a key or another name has a mention. In one that is an id, a short number is there by chance."""
        folded = folding.fold(name)
        if not _ID.search(folded):
            return self.is_in(name)
        whole = folding.squeezed(folded)
        return self._has(name, lambda wanted: not _is_short_number(wanted) or wanted.letters == whole)

    def is_near(self, text: str) -> bool:
        """Whether a text has a mention, something that may be one, or what a partial redaction left of one."""
        for folded in map(folding.fold, folding.readings(text)):
            if candidates := self._resembled.candidates(folded):
                prose = _RANDOM.sub("id", _replaced(folded, _encoded(folded), "id"))
                if any(each.is_near(prose if len(each.letters) < _BY_CHANCE else folded) for each in candidates):
                    return True
                if any(self._spans(folded, doubtful=True)):
                    return True
        return self._has_remnant(text)

    def is_spread_over(self, texts: Iterable[str]) -> bool:
        """Whether a name's words are among the short texts of one record, as in {"first": ..., "last": ...}."""
        short = folding.normal(" ".join(text for text in texts if len(text) <= _SHORT_FIELD and text.count(" ") < 3))
        words = set(folding.spaced(short).split())
        return any(wanted.is_among(words) for wanted in self._resembled.candidates(short))

    def mentions_in(self, text: str) -> list[str]:
        """Return each mention as the text spells it."""
        return [text[start:end] for start, end in folding.located(text, self._spans)] if self.is_in(text) else []

    def redacted(self, text: str) -> str:
        """Put one marker for each mention, or for several that overlap. The rest is left as it was written."""
        for _ in range(_MAX_PASSES):  # Taking one out can uncover another.
            if not (spans := sorted(folding.located(text, self._spans))):
                return text
            text = _replaced(text, spans, self.marker)
        return self.marker

    def _has(self, text: str, counts: Callable[[Wanted], bool]) -> bool:
        readings = (each for each in folding.readings(text) if self._mentioned.passes(folding.normal(each)))
        return any(any(self._spans(folding.fold(each), counts)) for each in readings)

    def _has_remnant(self, text: str) -> bool:
        return MARKER in text and not self._remnants.isdisjoint(pairwise(TOKEN.findall(folding.fold(text))))

    def _spans(
        self, folded: str, counts: Callable[[Wanted], bool] = lambda wanted: True, *, doubtful: bool = False
    ) -> Iterator[Span]:
        """Yield the mentions in a folded text. Part of a UUID is none. A short text in encoded data is doubtful."""
        if not (candidates := list(filter(counts, self._mentioned.candidates(folded)))):
            return
        ids, encoded = [found.span() for found in _UUID.finditer(folded)], [] if doubtful else _encoded(folded)
        for wanted in candidates:
            for span in wanted.spans(folded):
                if not (_is_inside(span, ids) or (len(wanted.letters) < _BY_CHANCE and _is_inside(span, encoded))):
                    yield span


def _is_inside(span: Span, others: list[Span]) -> bool:
    at = bisect_right(others, span[0], key=lambda other: other[0])
    return at > 0 and span[1] <= others[at - 1][1] and span != others[at - 1]


def _encoded(folded: str) -> list[Span]:
    """Return where a text is no prose: all of it if it is binary, or else its runs of base64.

    Unlike a long path, those have few separators, and digits among their letters.
    """
    if len(folded) > 256 and len(_CONTROL.findall(folded)) > len(folded) // 25:
        return [(0, len(folded))]
    return [
        run.span()
        for run in _BASE64_LIKE.finditer(folded)
        if len(re.findall("[^0-9a-z]", run[0])) < len(run[0]) / 8 and len(re.findall("[0-9][g-z]", run[0])) > 1
    ]


class _Sieve:
    """A search that tells in one pass which of the wanted texts have one of their clues in a text."""

    def __init__(self, every: list[Wanted], clues: Callable[[Wanted], set[str]]) -> None:
        owners = defaultdict(list)
        for wanted in every:
            for clue in clues(wanted):
                owners[clue].append(wanted)
        self._search = AhoCorasick(list(owners)).find_matches_as_indexes
        self._owners = list(owners.values())

    def passes(self, normalized: str) -> bool:
        return bool(self._search(folding.squeezed(normalized)))

    def candidates(self, normalized: str) -> set[Wanted]:
        found = self._search(folding.squeezed(normalized), overlapping=True)
        return {wanted for index in {index for index, _, _ in found} for wanted in self._owners[index]}


def _replaced(text: str, spans: list[Span], marker: str) -> str:
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += [text[done:start], marker]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _wanted(text: str, which: str, allow_short: bool) -> list[Wanted]:
    """Decide what kind of text this is. One that was copied from a URL or from HTML is also wanted decoded."""
    given, *decoded = (
        folding.fold(each).strip(_AROUND) for each in ([text] if "\\" in text else folding.readings(text))
    )
    if not folding.squeezed(given):
        raise InvalidInput(f"{which} has no letter or digit, so nothing could mention it.")
    if _is_short(given) and not allow_short:
        raise InvalidInput(
            f"{which} is too short: under three letters, or under four digits, would match much that was not meant. "
            "Give more of it. The library and the command can also allow it (allow_short, --allow-short): "
            "try a dry run first."
        )
    return [
        wanted
        for each in [given, *(each for each in decoded if folding.squeezed(each) and not _is_short(each))]
        for wanted in addresses.parsed(each) or dates.parsed(each) or numbers.parsed(each) or [Words(each)]
    ]


def _is_short(folded: str) -> bool:
    letters = "".join(TOKEN.findall(folded))
    return len(letters) + len(_SYLLABLE.findall(letters)) // 2 < (4 if letters.isdigit() else 3)


def _is_short_number(wanted: Wanted) -> bool:
    return isinstance(wanted, Words) and wanted.letters.isdigit()


def _touches_marker(wanted: Wanted) -> bool:
    return _MARKER_WORD in wanted.letters or wanted.letters in _MARKER_WORD


def _remnants(tokens: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of tokens that are left where a part of these was replaced earlier."""
    yield from ((_MARKER_WORD, token) for token in tokens[1:] if len(token) >= 3)
    yield from ((token, _MARKER_WORD) for token in tokens[:-1] if len(token) >= 3)
