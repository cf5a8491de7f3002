"""Long numbers: an account's, whatever its grouping, and a phone's, whatever its prefix too. Texts are folded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

import phonenumbers
from phonenumbers import NumberParseException, PhoneNumber, PhoneNumberFormat
from phonenumbers import national_significant_number as _significant

from unghost.rules import folding
from unghost.rules.folding import Span
from unghost.rules.wanted import SEPARATOR, Wanted, overlapping

MIN_DIGITS = 7
UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_FULL_LENGTH = 9  # A shorter phone number lacks its area code, and is found behind any.
_WITH_A_CODE = 11  # From this length on, digits without a plus may start with a country's code.
_MOST_DIGITS = 15  # In a phone number, by E.164.
_REACH = 48  # How far before its last digits a phone number may begin.

_IBAN = re.compile("[a-z]{2}[0-9]{2}[a-z0-9]{11,30}")
_PHONE = re.compile(r"(?:tel: ?)?(\(?\+?[-0-9 ./()]+)")
_GAP = f"{SEPARATOR}{{0,3}}+"
_PHONE_GAP = r"[-\s./()_]"
_PHONE_START = re.compile(r"\(?\+ ?\(?[0-9]|(?<![0-9])[0-9]")
_LEADS_ON = re.compile(rf"\(?\+? ?\(?[0-9]++(?:{_PHONE_GAP}{{1,3}}+[0-9]++)*+")
_ANNOUNCED = re.compile(r"\(?(?:\+|00(?=[ (]?[1-9])|011(?=[- (]*[1-9]))")
_TOLD_APART_BY_GROUPS = {"000-00-0000", "00000-0000"}  # A social security number and a ZIP code.
_DECIMAL = re.compile(r"[0-9][0-9, ]*\.([0-9]{1,2})|[0-9][0-9. ]*,([0-9]{1,2})|[0-9]{1,2}\.([0-9]{7,})")
_THOUSANDS = re.compile("[0-9]{1,3}(?:,[0-9]{2,3})*,[0-9]{3}")
# An IP address, a date, a time or a list.
_OF_PARTS = re.compile(
    r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?:/[0-9]+)?|[0-9]{1,2}[-./][0-9]{1,2}[-./](?:19|20)[0-9]{2}|.*[:,].*", re.S
)


def parsed(text: str) -> list[Wanted]:
    """Return what to look for if a text is a long number, or nothing."""
    letters, digits = folding.squeezed(text), _digits(text)
    if len(digits) >= MIN_DIGITS and (phone := _PHONE.fullmatch(text)) and not _meaning(text):
        most = _MOST_DIGITS + (4 if _ANNOUNCED.match(phone[1]) else 0)  # Room for an exit code and a (0).
        if len(digits) <= most:
            return [_Phone(phone[1].strip())]
    is_mostly_digits = len(digits) >= max(MIN_DIGITS, len(letters) / 2)
    is_iban = len(digits) >= MIN_DIGITS and _IBAN.fullmatch(letters)
    return [_Account(text)] if text.isascii() and (is_mostly_digits or is_iban or re.fullmatch(UUID, text)) else []


def _digits(text: str) -> str:
    return re.sub("[^0-9]", "", text)


def _cuts(written: str) -> set[int]:
    """Return where a number is divided into groups, counted from its end."""
    groups = re.findall("[0-9a-z]+", written)
    return set(accumulate(map(len, reversed(groups[1:]))))


def _meaning(written: str) -> object:
    """Return what a number's signs say, as in 12,500.00 or 10.1.12.7, or None if they only group its digits."""
    if decimal := _DECIMAL.fullmatch(written):
        return len(decimal[decimal.lastindex or 0])
    return _cuts(written) if _OF_PARTS.fullmatch(written) and not _THOUSANDS.fullmatch(written) else None


def _runs_on(folded: str, start: int, end: int, *, leftwards: bool = True) -> bool:
    """Whether a number's own grouping goes on beyond it, so that it may be part of a longer one."""
    written = folded[start:end]
    before, after = folded[max(start - 6, 0) : start] if leftwards else "", folded[end : end + 6]
    if re.search("[0-9]-[0-9]", written) and (re.search(r"[0-9]-\Z", before) or re.match("-[0-9]", after)):
        return True
    if not re.fullmatch("(?:[0-9a-z]{4} ){2,}[0-9a-z]{1,4}", written):
        return False
    ends_in_a_full_group = written[-5] == " "
    return bool(
        re.search(r"(?<![0-9a-z])[0-9a-z]{2}[0-9]{2} \Z", before)
        or (ends_in_a_full_group and re.match("(?: [0-9]{4})(?![0-9a-z])", after))
    )


class _Account(Wanted):
    """An account's or a card's number, or any code that is mostly digits."""

    unmistakable = True

    def spans(self, folded: str) -> Iterator[Span]:
        for found in overlapping(self._exact, folded):
            if self._is_whole(folded, *found.span()) and self._means(found[0]) and not _runs_on(folded, *found.span()):
                yield found.span()

    def _means(self, written: str) -> bool:
        given = self.text.strip(" $")
        if {re.sub("[0-9]", "0", each) for each in (written, given)} == _TOLD_APART_BY_GROUPS:
            return False
        return not self.letters.isdigit() or _cuts(written) == _cuts(given) or _meaning(written) == _meaning(given)

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        return re.compile(_GAP.join(self.letters))


class _Phone(_Account):
    """A number that may be a phone's. Its last digits are found, and what leads up to them is parsed."""

    def needles(self) -> set[str]:
        return {self.letters[-MIN_DIGITS:]}

    def spans(self, folded: str) -> Iterator[Span]:
        known: dict[str, bool] = {}
        for found in overlapping(self._ending, folded):
            if (start := self._start(folded, found, known)) is not None:
                opens = folded[start - 1 : start] == "(" and re.match(r"[0-9]+\)", folded[start : found.end()])
                yield start - bool(opens), found.end()

    def is_near(self, folded: str) -> bool:
        return self._as_digits.is_near(folded) or bool(self._local.search(folded))

    def _start(self, folded: str, ending: re.Match[str], known: dict[str, bool]) -> int | None:
        """Return where the longest spelling of this number begins that ends here."""
        end, is_full = ending.end(), bool(self._numbers) or len(self._national) >= _FULL_LENGTH
        for begins in _PHONE_START.finditer(folded, max(ending.start() - _REACH, 0), ending.start() + 1):
            start = begins.start()
            if folded[start] == "(" and folded.count("(", start, end) > folded.count(")", start, end):
                start += 1
            written = folded[start:end]
            if not (_LEADS_ON.fullmatch(written) and self._is_whole(folded, start, end)):
                continue
            if written not in known:
                known[written] = self._is(written)
            if known[written]:
                return None if _runs_on(folded, start, end, leftwards=is_full) else start
            if is_full and _ANNOUNCED.match(written) and any(map(_is_of_a_length, _international(written))):
                return None  # It says whose it is, and that is another country's.
        return None

    def _is(self, written: str) -> bool:
        digits = _digits(written)
        if not (digits.endswith(self._national[2:]) and self._means(written)):  # A prefix has up to two digits.
            return False
        if digits == self.letters:
            return True
        theirs = _international(written)
        if any(_same(number, other) for number in self._numbers for other in theirs):
            return True
        if any(_is_at_home(written, number, self.text) for number in self._numbers):
            return True
        stands_apart = re.match("[2-9][0-9]{0,2} ", written)  # In `room 44 303-555-0142` it is no country's code.
        if not stands_apart and any(_is_at_home(self.text, number, written) for number in theirs):
            return True
        # Neither names a country, and one has lost its 0, as in a spreadsheet.
        shorter, longer = sorted([digits, self.letters], key=len)
        is_trunk = longer == f"0{shorter}" and len(shorter) >= _FULL_LENGTH and not shorter.startswith("0")
        return is_trunk and _grouped_alike(written, self.text, len(shorter))

    @cached_property
    def _numbers(self) -> list[PhoneNumber]:
        return _international(self.text)

    @cached_property
    def _national(self) -> str:
        """The digits that every spelling ends in."""
        national = str(self._numbers[0].national_number) if self._numbers else self.letters.removeprefix("0")
        return national if len(national) >= MIN_DIGITS and self.letters.endswith(national) else self.letters

    @cached_property
    def _as_digits(self) -> Wanted:
        return Wanted(" ".join(self._national))

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        return re.compile(f"{_PHONE_GAP}{{0,3}}+".join(self.letters[-MIN_DIGITS:]) + "(?![0-9])")

    @cached_property
    def _local(self) -> re.Pattern[str]:
        """The number without its area code, which leaves seven digits or eight."""
        eighth = f"(?:{self.letters[-MIN_DIGITS - 1 : -MIN_DIGITS]}{_PHONE_GAP}?)?"
        return re.compile(rf"(?<![0-9])(?<![0-9][-. )])(?<![0-9]\) ){eighth}{self._ending.pattern}")


def _international(written: str) -> list[PhoneNumber]:
    """Parse a number that names its country, with a plus, an exit code or nothing before the country's code."""
    announced, digits = _ANNOUNCED.match(written), _digits(written)
    if announced or len(digits) >= _WITH_A_CODE:
        with suppress(NumberParseException):
            number = phonenumbers.parse("+" + _digits(written[announced.end() if announced else 0 :]))
            if "+" in written or (announced and phonenumbers.is_possible_number(number) and len(digits) > _WITH_A_CODE):
                return [number]
            return [number] * (len(digits) >= _WITH_A_CODE and phonenumbers.is_valid_number(number))
    return []


def _is_of_a_length(number: PhoneNumber) -> bool:
    """Whether it can be one number, and not two that stand side by side."""
    return len(f"{number.country_code}{_significant(number)}") <= _MOST_DIGITS


def _same(number: PhoneNumber, other: PhoneNumber) -> bool:
    return number.country_code == other.country_code and _significant(number) == _significant(other)


def _is_at_home(local: str, number: PhoneNumber, abroad: str) -> bool:
    """Whether `local` is how a number, which was written as `abroad`, is dialled in its own country."""
    if "+" in local:
        return False
    try:
        parsed = phonenumbers.parse(_digits(local), phonenumbers.region_code_for_country_code(number.country_code or 0))
    except NumberParseException:
        return False
    digits, usual = _digits(local), phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL)
    if not _same(parsed, number) or len(digits) < MIN_DIGITS:
        return False
    if digits != _significant(number) or (digits == _digits(usual) and phonenumbers.is_valid_number(number)):
        return True
    # It lacks the 0 that its country dials first. 207-946-0958 is then no spelling of +44 20 7946 0958.
    return _grouped_alike(local, abroad if min(_cuts(abroad), default=99) < len(digits) else usual, len(digits))


def _grouped_alike(written: str, other: str, length: int) -> bool:
    """Whether the last digits of two numbers are grouped alike, or those of one of them not at all."""
    ours, theirs = ({cut for cut in _cuts(each) if cut < length} for each in (written, other))
    return ours == theirs or not (ours and theirs)
