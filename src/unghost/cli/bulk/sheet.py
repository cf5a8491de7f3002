"""Reading the requests from a CSV file.

A subject that is misread is answered with a false `absent`, so whatever is doubtful is refused. Messages name rows,
never what is in them.
"""

import csv
import io
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from unghost import documents
from unghost.errors import InvalidInput
from unghost.rules import names

MAX_BYTES = 64 << 20
MAX_ROWS = 100_000

_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_MAX_TITLE_ROWS = 20
_MAX_PROBLEMS = 10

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


@dataclass(frozen=True)
class Row:
    number: int  # As a spreadsheet shows it.
    subject: str
    reference: str | None
    cell: str  # The subject before it was trimmed.


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    title_rows: int  # Above the header, and not empty.
    ignored_columns: list[str]


@dataclass(frozen=True)
class _Header:
    number: int
    separator: str
    columns: list[str]
    title_rows: int


def parse(content: bytes, default_reference: str | None = None) -> Sheet:
    text, separators = _text(content), _SEPARATORS
    if declared := _DECLARED.match(text):
        text, separators = text[declared.end() :], declared[1]
    header = _header(text, separators)
    if len(header.columns) == 1:
        _require_one_column(text, header, separators.removesuffix("|"))  # Ids such as auth0|17 are common.
    rows = _rows(text, header, default_reference)
    ignored = [column for column in header.columns if column not in ("", "subject", "reference")]
    return Sheet(rows, header.title_rows, ignored)


def refuse(problems: list[str]) -> None:
    if problems:
        more = [f"There are {len(problems) - _MAX_PROBLEMS:,} more."] if len(problems) > _MAX_PROBLEMS else []
        raise InvalidInput("\n".join([*problems[:_MAX_PROBLEMS], *more, "Nothing was forgotten."]))


def _text(content: bytes) -> str:
    try:
        return documents.decode(content)
    except UnicodeError:
        pass  # The error holds the whole file, so it must not be chained to the next.
    raise InvalidInput("The file is not Unicode text. Save it as 'CSV UTF-8'. Nothing was forgotten.")


def _records(text: str, separator: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    number = 0
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict)
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(trimmed, cells)):
                yield number, cells
    except csv.Error:
        if strict:
            refuse([f"Row {number + 1}: A quotation mark is misplaced or never closed, or a cell is too long."])


def _columns(cells: list[str]) -> list[str]:
    return [trimmed(cell).strip('"').casefold() for cell in cells]


def _header(text: str, separators: str) -> _Header:
    found = [
        _Header(number, separator, _columns(cells), above)
        for separator in separators
        for above, (number, cells) in enumerate(islice(_records(text, separator, strict=False), _MAX_TITLE_ROWS + 1))
        if "subject" in _columns(cells)
    ]
    if not found:
        raise InvalidInput("The file has no column headed 'subject'. It must be CSV. Nothing was forgotten.")
    header = min(found, key=lambda each: (each.number, -len(each.columns)))
    twice = [column for column in ("subject", "reference") if header.columns.count(column) > 1]
    refuse([f"Row {header.number}: Two columns are headed '{column}'." for column in twice])
    return header


def _require_one_column(text: str, header: _Header, separators: str) -> None:
    """Such a header does not show the separator, so `Doe; Jane` could be one subject or two."""
    split = {
        number
        for separator in separators
        for number, cells in _records(text, separator)
        if number > header.number and len(cells) > 1
    }
    advice = "It has a separator, but the header has one column. If it is one subject, put it in double quotes."
    refuse([f"Row {number}: {advice}" for number in sorted(split)])


def _rows(text: str, header: _Header, default_reference: str | None) -> list[Row]:
    rows: list[Row] = []
    problems: list[str] = []
    for number, cells in _records(text, header.separator):
        if number <= header.number or _columns(cells) == header.columns:  # Files that were joined repeat it.
            continue
        if len(rows) + len(problems) == MAX_ROWS:
            raise InvalidInput(f"The file has more than {MAX_ROWS:,} requests. Split it. Nothing was forgotten.")
        try:
            rows.append(_row(number, cells, header, default_reference))
        except InvalidInput as error:
            problems.append(f"Row {number}: {error}")
    refuse(problems or ([] if rows else ["The file has no requests below its header."]))
    return rows


def _row(number: int, cells: list[str], header: _Header, default_reference: str | None) -> Row:
    if any(map(trimmed, cells[len(header.columns) :])):
        raise InvalidInput("It has more cells than the header. Put a cell that holds the separator in double quotes.")
    if len(cells) == 1 < len(header.columns) and re.search("[,;\t]", cells[0]):
        raise InvalidInput("It seems to use another separator than the header.")
    named = dict(zip(header.columns, cells, strict=False))
    subject = checked_subject(named.get("subject", ""))
    reference = trimmed(named.get("reference", "")) or default_reference
    if (
        reference and len(reference.splitlines()) > 1
    ):  # An orphan pair of quotes would swallow the requests between them.
        raise InvalidInput("The reference has a line break. Look for a stray quotation mark.")
    return Row(number, subject, names.checked_reference(reference, [subject], ()), named["subject"])


# What spreadsheets do to a subject. Subjects compare exactly, so each of these would give a false `absent`.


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
