"""What spreadsheets do to a subject. Subjects compare exactly, so each of these would give a false `absent`."""

import re
import string
from collections.abc import Iterator

from unghost.errors import InvalidInput
from unghost.store import names

# Besides white space, what comes along unseen when a name is copied from a mail or a web page.
_UNSEEN = "\u00a0\u2007\u2009\u202f\u3000\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"
_AS_TEXT = re.compile(r'="([^"]*)"')  # How exports keep Excel from making 7 of 007.
_MAX_DIGITS = 12

_DAMAGE = {
    r"^[-+]?\d([.,]\d+)?[Ee]\+\d+$": "is a number that a spreadsheet has rounded. Format the column as text, enter it"
    " again and save.",
    r"^(#+|#N/A|#[A-Z/0]+[!?]|Err:\d+)$": "is a spreadsheet's error value.",
    r"[?\ufffd]|[\u00c2\u00c3][\u00a0-\u00bf]|\u00e2\u20ac": "seems to have lost letters to a legacy code page."
    " Enter it again and save as 'CSV UTF-8'.",
    r"[\x00-\x1f\x7f-\x9f]": "has a line break or another control character.",
    r'^["\u201c]': "starts with a quotation mark. Remove any space between the separator and the mark.",
}


def trimmed(cell: str) -> str:
    text = cell.strip(string.whitespace + _UNSEEN)
    return found[1] if (found := _AS_TEXT.fullmatch(text)) else text


def checked_subject(cell: str) -> str:
    subject = trimmed(cell).replace("\u00a0", " ")
    names.name(subject, "The subject")
    for pattern, problem in _DAMAGE.items():
        if re.search(pattern, subject):
            raise InvalidInput(f"The subject {problem} If it is right as it stands, use `forget --subject`.")
    return subject


def respellings(subject: str) -> Iterator[tuple[str, str]]:
    """What a subject that matches nothing may have been, each with how it differs. None of them is forgotten."""
    for other in (subject.lower(), subject.upper(), subject.title()):
        yield other, "in another letter case"
    yield subject.removeprefix("'"), "without the apostrophe in front"
    yield " ".join(subject.split()), "with plain single spaces"
    if re.fullmatch(r"[0-9][0-9.,\s]*", subject):
        digits = re.sub(r"[.,]0{1,2}$|[^0-9]", "", subject)
        yield digits, "as plain digits"
        yield f"+{digits}", "with a plus sign in front"
        for width in range(len(digits) + 1, max(_MAX_DIGITS, len(digits) + 2) + 1):
            yield digits.zfill(width), "with leading zeros"
