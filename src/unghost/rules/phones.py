"""One long number, however its country prefix is written. All texts here are folded."""

import re

MIN_DIGITS = 7
_FULL_LENGTH = 9  # From here on, a number that ends in the same digits is not taken for a coincidence.
_LONGEST_PREFIX = 20

# No calling code is the start of another, so the first two digits give its length.
_TWO_DIGITS = "2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]"
_THREE_DIGITS = "(?:2[1-689]|3[578]|42|5[09]|6[7-9]|8[03578]|9[679])[0-9]"
_CODE = f"(?:[17]|{_TWO_DIGITS}|{_THREE_DIGITS})"
_GAP = "[ .]{0,3}"
_TRUNK = f"(?:0{_GAP})?"
_INTERNATIONAL = re.compile(f"(?:00|011)?{_CODE}")
_PREFIXES = [re.compile(rf"(?:\+ ?|(?:00|011) ?){_CODE}{_GAP}{_TRUNK}\Z"), re.compile(r"0\Z")]
_BARE_PREFIX = re.compile(rf"{_CODE}(?:\.?|(?<=1) {{1,2}})\Z")


def forms(folded: str, digits: str) -> list[str]:
    """As given, and without its country code and the 0 that stands in for one at home."""
    national = digits
    if code := _INTERNATIONAL.match(digits):
        unannounced = len(digits) >= 11 and _FULL_LENGTH <= len(digits) - code.end() <= 11
        if folded.lstrip().startswith(("+", "00")) or unannounced:
            national = digits[code.end() :]
    national = national.removeprefix("0")
    # A serial number is padded with zeros, and its neighbours differ only in what would be cut off.
    return [digits, national] if len(national) >= MIN_DIGITS and national[0] != "0" else [digits]


def starts(folded: str, start: int, end: int) -> list[int]:
    """Where the number whose digits lie here could begin, the longest prefix first."""
    number = folded[start:end]
    prefixes = list(_PREFIXES)
    is_fraction = number.isdigit() and folded[start - 1 : start] == "."
    if sum(map(str.isdigit, number)) >= _FULL_LENGTH and not is_fraction:
        prefixes.append(_BARE_PREFIX)
    found = (prefix.search(folded, max(start - _LONGEST_PREFIX, 0), start) for prefix in prefixes)
    plus = [start - 1] if folded[start - 1 : start] == "+" else []
    return sorted([start, *plus, *(prefix.start() for prefix in found if prefix)])
