"""Reading the requests from a CSV file.

A subject that is misread is answered with a false `absent`, so whatever is doubtful is refused. Messages name rows,
never what is in them.
"""

import csv
import io
import re
import string
import unicodedata
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from unghost import documents
from unghost.cli import output
from unghost.cli.bulk.columns import Column, objections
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
    ids: Mapping[str, list[str]] = field(default_factory=dict)  # An empty cell says that the person has none.
    also: Sequence[str] = ()


@dataclass(frozen=True)
class Choice:
    """What the command line says about the sheet."""

    column: str = "subject"
    where: Sequence[str] = ()  # Each as COLUMN=VALUE.
    reference: str | None = None  # For the rows that have none.
    ids: Sequence[str] | None = None  # With a stores file: the columns that give the person's other ids.


_AS_IT_IS = Choice()


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    title_rows: int  # Above the header, and not empty.
    ignored_columns: list[str]
    left_out: list[int]  # The rows that `--where` did not pick.


@dataclass(frozen=True)
class _Header:
    number: int
    separator: str
    written: list[str]
    columns: list[str]  # As they are compared.
    subject: str
    title_rows: int


def parse(content: bytes, choice: Choice = _AS_IT_IS) -> Sheet:
    """Read and check the rows that are to be forgotten. Any doubt about one refuses the whole file."""
    text, separators = _text(content), _SEPARATORS
    if declared := _DECLARED.match(text):
        text, separators = text[declared.end() :], declared[1]
    header = _header(text, separators, _comparable(choice.column))
    if len(header.columns) == 1:
        _require_one_column(text, header, separators.removesuffix("|"))  # Ids such as auth0|17 are common.
    wanted, lines = _conditions(choice.where, header), _lines(text, header)
    picked = {number: cells for number, cells in lines.items() if _is_picked(cells, wanted)}
    own = [] if choice.ids is None else [name for name in (*choice.ids, "also") if name in header.columns]
    _require_once(header, own)
    rows = _rows(lines, picked, header, choice.reference, own)
    others = [
        Column(at + 1, header.written[at], {n: trimmed(_cell(cells, at)) for n, cells in picked.items()}, at in wanted)
        for at, name in enumerate(header.columns)
        if name not in (header.subject, "reference", *own)
    ]
    refuse(list(objections(others)))
    ignored = [column.header.casefold() for column in others if column.header and not column.picked_by]
    return Sheet(rows, header.title_rows, ignored, [number for number in lines if number not in picked])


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


def _comparable(text: str) -> str:
    """Return a header, or a value of `--where`, without what makes no difference to it."""
    return unicodedata.normalize("NFKC", " ".join(trimmed(text).strip('"').split()).casefold())


def _value(text: str) -> str:
    return _comparable(text).removesuffix(".")


def _columns(cells: list[str]) -> list[str]:
    return list(map(_comparable, cells))


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _header(text: str, separators: str, subject: str) -> _Header:
    if not subject:
        raise InvalidInput("--column must be the header of the subjects' column.")
    found = [
        _Header(number, separator, [trimmed(cell).strip('"') for cell in cells], _columns(cells), subject, above)
        for separator in separators
        for above, (number, cells) in enumerate(islice(_records(text, separator, strict=False), _MAX_TITLE_ROWS + 1))
        if subject in _columns(cells)
    ]
    if not found:
        missing = f"The file has no column headed '{output.harmless(subject)}'."
        raise InvalidInput(f"{missing} It must be CSV, and --column names the subjects' column. Nothing was forgotten.")
    header = min(found, key=lambda each: (each.number, -len(each.columns)))
    _require_once(header, [subject, "reference"])
    return header


def _require_once(header: _Header, columns: list[str]) -> None:
    twice = [column for column in dict.fromkeys(columns) if header.columns.count(column) > 1]
    refuse([f"Row {header.number}: Two columns are headed '{output.harmless(column)}'." for column in twice])


def _conditions(where: Sequence[str], header: _Header) -> dict[int, set[str]]:
    """Turn `--where` into the values that each column may have, by the column's place."""
    wanted: dict[int, set[str]] = {}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not (equals and (column := _comparable(name))):
            raise InvalidInput("--where takes COLUMN=VALUE, such as request_type=delete. Nothing was forgotten.")
        if column not in header.columns:
            refuse([f"--where names a column that row {header.number} lacks: '{output.harmless(column)}'."])
        _require_once(header, [column])
        wanted.setdefault(header.columns.index(column), set()).add(_value(value))
    return wanted


def _is_picked(cells: list[str], wanted: dict[int, set[str]]) -> bool:
    return all(_value(_cell(cells, at)) in values for at, values in wanted.items())


def _require_one_column(text: str, header: _Header, separators: str) -> None:
    """Refuse the rows with a separator under a header of one column.

    Such a header does not show the separator, so `Doe; Jane` could be one subject or two.
    """
    split = {
        number
        for separator in separators
        for number, cells in _records(text, separator)
        if number > header.number and len(cells) > 1
    }
    advice = "It has a separator, but the header has one column. If it is one subject, put it in double quotes."
    refuse([f"Row {number}: {advice}" for number in sorted(split)])


def _lines(text: str, header: _Header) -> dict[int, list[str]]:
    """Return the cells of each request, by its row."""
    lines: dict[int, list[str]] = {}
    for number, cells in _records(text, header.separator):
        if number <= header.number or _columns(cells) == header.columns:  # Files that were joined repeat it.
            continue
        if len(lines) == MAX_ROWS:
            raise InvalidInput(f"The file has more than {MAX_ROWS:,} requests. Split it. Nothing was forgotten.")
        lines[number] = cells
    refuse([] if lines else ["The file has no requests below its header."])
    return lines


def _rows(
    lines: dict[int, list[str]], picked: Container[int], header: _Header, default_reference: str | None, own: list[str]
) -> list[Row]:
    rows: list[Row] = []
    problems: list[str] = []
    for number, cells in lines.items():
        try:
            _require_aligned(cells, header)  # Also in a row that is left out, which may be so by that fault.
            if number in picked:
                rows.append(_row(number, cells, header, default_reference, own))
        except InvalidInput as error:
            problems.append(f"Row {number}: {error}")
    refuse(problems or ([] if rows else ["No row has what --where asks for."]))
    return rows


def _require_aligned(cells: list[str], header: _Header) -> None:
    if any(map(trimmed, cells[len(header.columns) :])):
        raise InvalidInput("It has more cells than the header. Put a cell that holds the separator in double quotes.")
    if len(cells) == 1 < len(header.columns) and re.search("[,;\t]", cells[0]):
        raise InvalidInput("It seems to use another separator than the header.")


def _row(number: int, cells: list[str], header: _Header, default_reference: str | None, own: list[str]) -> Row:
    named = dict(zip(header.columns, cells, strict=False))
    subject = checked_subject(named.get(header.subject, ""))
    reference = trimmed(named.get("reference", "")) or default_reference
    if (
        reference and len(reference.splitlines()) > 1
    ):  # An orphan pair of quotes would swallow the requests between them.
        raise InvalidInput("The reference has a line break. Look for a stray quotation mark.")
    cells_of = {name: named.get(name, "") for name in own}
    ids = {name: [checked_subject(cell, f"Its '{name}'")] if trimmed(cell) else [] for name, cell in cells_of.items()}
    checked = names.checked_reference(reference, [subject, *(value for values in ids.values() for value in values)], ())
    also = ids.pop("also", [])
    return Row(number, subject, checked, named[header.subject], ids, also)


# What spreadsheets do to a subject. Subjects compare exactly, so each of these would give a false `absent`.


def trimmed(cell: str) -> str:
    text = cell.strip(string.whitespace + _UNSEEN)
    return found[1] if (found := _AS_TEXT.fullmatch(text)) else text


def checked_subject(cell: str, what: str = "The subject") -> str:
    subject = trimmed(cell).replace("\u00a0", " ")
    names.name(subject, what)
    for pattern, problem in _DAMAGE.items():
        if re.search(pattern, subject):
            raise InvalidInput(f"{what} {problem} If it is right as it stands, use `forget --subject`.")
    return subject


def respellings(subject: str) -> Iterator[tuple[str, str]]:
    """Yield what a subject that matches nothing may have been, each with how it differs. None of them is forgotten."""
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
