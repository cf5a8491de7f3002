"""A text to be forgotten, as the matcher looks for it, and the commonest kind: a name or any other run of words.

All texts here are folded. Every pattern has bounded gaps, or gaps that it never gives back, so a search is linear.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from unghost.rules import folding
from unghost.rules.folding import NAME_HYPHEN, SEPARATORS, Span
from unghost.rules.unicode import UNSPACED

SEPARATOR = f"[{SEPARATORS}]"
LETTER = f"[^{SEPARATORS}{UNSPACED}]"  # Or a digit, of a script that has spaces.
TOKEN = re.compile(f"[{UNSPACED}]|{LETTER}+")

STARTS_TOKEN, ENDS_TOKEN = re.compile(f"(?<!{LETTER})"), re.compile(f"(?!{LETTER})")

_MID_TOKEN = re.compile(f"(?<={LETTER}){LETTER}")
# At the sign inside 8:50, 3.17 or 1,500. A comma between longer runs of digits is that of a list.
_MID_NUMBER = re.compile(r"(?<=[0-9])[.:][0-9]|(?<=[0-9])(?<![0-9]{4}),[0-9]{1,3}(?![0-9])")
_UNSPACED_TOKEN = re.compile(f"[{UNSPACED}]")
_CLAUSE_END = re.compile(r"[.,;!?]\s")
# The groups of digits before a number and after it, with hyphens or with spaces, and how many make a long number.
_CHAINS = [
    (re.compile(r"(?<![0-9a-z])(?:[0-9]+-)+\Z"), re.compile("(?:-[0-9]++)+(?![a-z])"), 2),
    (re.compile(r"(?<![-0-9a-z.:])(?:[0-9]{2,4}\)? )+\Z"), re.compile("(?: [0-9]{2,4}(?![-0-9a-z:/]))+"), 3),
]
_REST_OF_MAILBOX = re.compile("[-._+0-9a-z]{0,40}+@")
# The words beside which a name has a full stop or a comma in it.
_ABBREVIATIONS = frozenset("co corp dr ft gmbh inc jr llc llp ltd mr mrs ms mt plc prof rev sr st".split())  # noqa: SIM905
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
_STREETS = {"avenue": "ave", "boulevard": "blvd", "drive": "dr", "lane": "ln", "road": "rd", "street": "st"}
_OTHER_FORM = _STREETS | {short: long for long, short in _STREETS.items()}
_MOST_WORDS_IN_A_NAME = 5


@dataclass(frozen=True, repr=False)
class Wanted:
    """One text of one kind. A kind says where it is mentioned, and may add to what counts as a near miss."""

    text: str

    unmistakable = False  # Nothing has it by chance, so it counts in an integration's metadata too.

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        return tuple(TOKEN.findall(self.text))

    @cached_property
    def letters(self) -> str:
        return folding.squeezed(self.text)

    def needles(self) -> set[str]:
        """Return squeezed texts, one of which is in every mention.

        There it starts and ends where a run of letters or of digits does, except that a number of seven digits or
        more may start inside a longer one. `earlier_words` relies on that.
        """
        return {self.letters}

    def hints(self) -> set[str]:
        """Return squeezed texts, one of which is in every near miss that has no needle."""
        return set()

    def spans(self, folded: str) -> Iterator[Span]:
        raise NotImplementedError

    def is_near(self, folded: str) -> bool:
        """Whether it is there inside a longer word or number, or spaced or accented otherwise."""
        plain = folding.unaccented(folded)
        inside, respaced = self._near
        return bool(inside.search(plain)) or any(
            not _MID_TOKEN.match(plain, found.start()) and not _MID_TOKEN.match(plain, found.end())
            for found in overlapping(respaced, plain)
        )

    def is_among(self, words: set[str]) -> bool:
        """Whether these words, which come from a record's short fields, add up to a near miss."""
        return False

    def _is_whole(self, folded: str, start: int, end: int) -> bool:
        """Whether a span cuts through no token and no number."""
        if _MID_TOKEN.match(folded, start) or _MID_TOKEN.match(folded, end):
            return False
        cuts_before = start and self.tokens[0].isdigit() and _MID_NUMBER.match(folded, start - 1)
        return not (cuts_before or (self.tokens[-1].isdigit() and _MID_NUMBER.match(folded, end)))

    @cached_property
    def _near(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        tokens = [plain for token in self.tokens if (plain := folding.unaccented(token))]
        gap = f"{SEPARATOR}*+"
        return re.compile(gap.join(map(re.escape, tokens))), re.compile(gap.join(map(re.escape, "".join(tokens))))


def overlapping(pattern: re.Pattern[str], folded: str) -> Iterator[re.Match[str]]:
    """Yield every match. Mentions can overlap, and so can one that failed with one that counts."""
    at = 0
    while found := pattern.search(folded, at):
        yield found
        at = found.start() + 1


def between(starts: re.Pattern[str], pattern: re.Pattern[str], ends: re.Pattern[str], folded: str) -> Iterator[Span]:
    """Yield the matches at whose ends two other patterns hold. One with LETTER is too slow to compile for each text."""
    spans = (found.span() for found in overlapping(pattern, folded))
    return ((start, end) for start, end in spans if starts.match(folded, start) and ends.match(folded, end))


class Words(Wanted):
    """A name or any other text: its tokens in their order, with little between them."""

    def hints(self) -> set[str]:
        return self._respellings | set(map(_stem, self._name[-1:]))

    def spans(self, folded: str) -> Iterator[Span]:
        for found in overlapping(self._exact, folded):
            if self._is_whole(folded, *found.span()) and not self._is_part_of_another(found):
                yield found.span()

    def is_near(self, folded: str) -> bool:
        if super().is_near(folded):
            return True
        if self._name and any(between(STARTS_TOKEN, self._rearranged, ENDS_TOKEN, folding.unaccented(folded))):
            return True
        return bool(self._respellings) and any(each.is_near(folded) for each in self._respelt)

    def is_among(self, words: set[str]) -> bool:
        return bool(self._name) and {self._name[0], self._name[-1]} <= words

    def _is_part_of_another(self, found: re.Match[str]) -> bool:
        if self.letters.isdigit():
            return _is_a_group(found)
        return bool(self._name) and self._is_another_name(found)

    def _is_another_name(self, found: re.Match[str]) -> bool:
        """Whether a match of Ann Lee may be somebody else: Mary-Ann Lee, Ann Lee-Smith, or Ann, Lee and Bob."""
        folded, (start, end) = found.string, found.span()
        if " " in found[0] and NAME_HYPHEN in (folded[start - 1 : start], folded[end : end + 1]):
            return True
        if mailbox := _REST_OF_MAILBOX.match(folded, end):  # mary.ann.lee@example.com
            return bool(
                re.match("[._-][a-z]", mailbox[0]) or re.fullmatch("[a-z][._-]", folded[max(start - 2, 0) : start])
            )
        is_plain_pair = len(self.tokens) == 2 and _ABBREVIATIONS.isdisjoint(self.tokens)
        return is_plain_pair and bool(_CLAUSE_END.search(found[0])) and not re.search("[.,;!?]", self.text)

    @cached_property
    def _name(self) -> tuple[str, ...]:
        """The words without their accents, if they could be a person's whole name."""
        words = tuple(map(folding.squeezed, self.tokens))
        if not 1 < len(words) <= _MOST_WORDS_IN_A_NAME or _UNSPACED_TOKEN.search(self.text):
            return ()
        return words if min(len(words[0]), len(words[-1])) > 1 and not re.search("[0-9]", self.text) else ()

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        widest = max([3, *map(len, TOKEN.split(self.text)[1:-1])])  # So that the text itself is always a mention.
        rest = (self._gap(before, token, widest) + re.escape(token) for before, token in pairwise(self.tokens))
        return re.compile(re.escape(self.tokens[0]) + "".join(rest))

    def _gap(self, before: str, after: str, widest: int) -> str:
        if _UNSPACED_TOKEN.match(before) and _UNSPACED_TOKEN.match(after) and not re.search("[.,;:!?]", self.text):
            return f"(?:(?![.,;:!?]){SEPARATOR}){{0,{widest}}}"  # A clause may end with 王, and the next begin with 伟.
        return f"{SEPARATOR}{{{0 if _may_touch(before, after) else 1},{widest}}}"

    @cached_property
    def _rearranged(self) -> re.Pattern[str]:
        """The pattern for other forms of a name.

        They are Smith, Alice; Alice J. Smith; A. Smith; and with other endings, as many languages decline a name.
        """
        first, last, initial = map(re.escape, (self._name[0], self._name[-1], self._name[0][0]))
        gap = f"{SEPARATOR}{{1,3}}+"
        middle = f"{gap}(?:[^{SEPARATORS}]{{1,30}}+{gap}){{0,2}}?"
        declined = gap.join(f"{re.escape(_stem(word))}[^{SEPARATORS}]{{0,4}}+" for word in self._name)
        return re.compile(
            rf"{declined}|{first}{middle}{last}|{last}{gap}{first}|{initial}\. ?{last}|{last}, {initial}(?=\.)"
        )

    @cached_property
    def _respellings(self) -> set[str]:
        """The other spellings of the text that count as near misses.

        They are Mueller for Müller and St for Street, both ways round, and UTF-8 that was read as Windows-1252.
        """
        forms = [
            self.text.translate(_SPELT_OUT),
            re.sub("(?<=[aou])e(?=[a-z])", "", self.letters),
            "".join(_OTHER_FORM.get(token, token) for token in self.tokens) if len(self.tokens) > 1 else "",
            folding.normal(self.text.encode().decode("cp1252", errors="ignore")),
        ]
        return {each for each in map(folding.squeezed, forms) if len(each) > 4} - {self.letters}

    @cached_property
    def _respelt(self) -> list[Wanted]:
        return [Wanted(each) for each in self._respellings]


def _stem(word: str) -> str:
    return word[:-1] if len(word) > 3 else word


def _is_a_group(found: re.Match[str]) -> bool:
    """Whether a short number is one group of a long one, as in 303-555-4242 or 4111 4242 1111 1111."""
    before = found.string[max(found.start() - 16, 0) : found.start()]
    after = found.string[found.end() : found.end() + 16]
    for leads, follows, fewest in _CHAINS:
        groups = re.findall(
            "[0-9]+", " ".join(each[0] for each in (leads.search(before), found, follows.match(after)) if each)
        )
        if len(groups) >= fewest and sum(map(len, groups)) >= 7 and len(groups) > len(re.findall("[0-9]+", found[0])):
            return True
    return False


def _may_touch(before: str, after: str) -> bool:
    """Whether two tokens may stand with no separator between them.

    `bridge28` and `#AcmeCorp` may, but not 12 for `1 2`, or Anna for `Ann A`.
    """
    if not _MID_TOKEN.match(before[-1] + after[0], 1):
        return True
    digits = before[-1].isdigit() + after[0].isdigit()
    return digits == 1 or (digits == 0 and min(len(before), len(after)) >= 3)
