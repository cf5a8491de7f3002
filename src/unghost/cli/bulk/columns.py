"""Which rows of a sheet ask for erasure, as far as its other columns tell.

A privacy team's sheet lists every kind of request, and a forget cannot be undone. So no row is left out on a guess,
and none is erased on one: a column that may tell the rows apart stops the run until `--where` names it. Messages
name rows and headers, never what is in a cell.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from unghost.cli import output
from unghost.cli.bulk import vocabulary as words
from unghost.cli.bulk.vocabulary import plain

_MAX_CHOICES = 8  # A column with more different values than this is no list of choices.
_MAX_READ = 120  # Characters. A longer cell is prose, and only its start is read.
_MAX_NUMBERS = 5

_DATE = re.compile(r"\d{1,4} \d{1,2} \d[\dtzapm ]*")
_NUMBERED = re.compile(r"(?=.*\d).{4,}")  # A ticket or a date, and too long for a code such as 2.


class _Role(Enum):
    """What a header says that its column is for."""

    STOP = auto()  # Such as a legal hold, or the day on which the request was withdrawn.
    VERIFICATION = auto()
    HARMLESS = auto()  # A date, a note or a country.
    DESCRIPTIVE = auto()  # Such as a name or a ticket, unless the cells say otherwise.
    STATUS = auto()
    OTHER_REQUEST = auto()  # A box to tick for one kind of request.
    KIND = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Column:
    """One of the other columns, with the cells of the rows that are to be forgotten."""

    number: int
    header: str  # As the file has it.
    cells: dict[int, str]  # By row.
    picked_by: bool  # Whether `--where` names it.


def objections(columns: Iterable[Column]) -> Iterator[str]:
    """Say for each column why its rows cannot all be taken for verified requests for erasure."""
    for column in columns:
        read = {cell: plain(cell[:_MAX_READ]) for cell in set(column.cells.values())}
        header, values = plain(column.header[:_MAX_READ]), [read[cell] for cell in column.cells.values()]
        role = _Role.HARMLESS if _is_background(header, set(values) - {""}) else _role(header)
        if found := _barred(role, header, values):
            problem = "shows another request, or no verification. Such a row is never erased."
        elif not column.picked_by and (found := _doubtful(role, header, values)):
            problem = "may speak against an erasure."
        else:
            continue
        rows = listed([number for number, cell in column.cells.items() if read[cell] in found])
        yield f"{rows}: {_named(column)} {problem} {_advice(column)}"


def _is_background(header: str, values: set[str]) -> bool:
    """Whether the cells show that a doubtful header means something harmless, as `CA` does of `state`."""
    if header == "state":
        return all(len(value) == 2 and value.isalpha() and value != "no" for value in values)
    if words.FINISHED.fullmatch(header):
        return all(map(words.NO.fullmatch, values))
    return bool(values) and header in ("type", "kind", "category") and all(map(words.PEOPLE.fullmatch, values))


def _role(header: str) -> _Role:
    verifies = words.VERIFICATION.search(header) and not words.NOTES.search(header)
    if words.STOPPED.search(header) or words.UNVERIFIED.search(header) or (verifies and words.NEGATION.search(header)):
        return _Role.STOP
    if verifies:
        return _Role.VERIFICATION
    if words.HARMLESS.search(header) or words.NOTES.search(header):
        return _Role.HARMLESS
    if words.STATUS.search(header):
        return _Role.STATUS
    if words.TYPE.search(header):
        return _Role.KIND
    if words.OTHER_REQUEST.search(header):
        return _Role.OTHER_REQUEST
    if words.DESCRIPTIVE.search(header):
        return _Role.DESCRIPTIVE
    return _Role.KIND if words.REQUEST.search(header) and not words.ERASURE.search(header) else _Role.UNKNOWN


def _barred(role: _Role, header: str, values: list[str]) -> set[str]:
    """Find the values that plainly rule an erasure out, so that not even `--where` picks them."""
    others = _among(values, partial(_says, words.OTHER_REQUEST))
    aside = role in (_Role.HARMLESS, _Role.DESCRIPTIVE) and not words.REQUEST.search(header)
    if others and aside and not _beside_erasures(values):
        others = set(filter(words.PLAINLY_OTHER.search, others))  # A department may well be called Export.
    denied = _among(values, words.NO.fullmatch) if role is _Role.VERIFICATION else set()
    return others | denied | _among(values, words.UNVERIFIED.fullmatch)


def _doubtful(role: _Role, header: str, values: list[str]) -> set[str]:
    """Find the values that may speak against an erasure, going by what the header says that the column is."""
    match role:
        case _Role.STOP:
            return _among(values, lambda value: value and not words.NO.fullmatch(value))
        case _Role.VERIFICATION if words.PARTICULARS.search(header):  # When, how or by whom.
            return _among(values, lambda value: not value or words.UNSETTLED.search(value))
        case _Role.VERIFICATION:
            return _among(values, lambda value: not (words.YES.fullmatch(value) or _DATE.fullmatch(value)))
        case _Role.HARMLESS:
            return _among(values, lambda value: _says(words.STOPPED, value) or words.PROTESTS.search(value))
        case _Role.DESCRIPTIVE:
            stops = _among(values, lambda value: _says(words.STOPPED, value) or words.UNSETTLED.fullmatch(value))
            return stops or _beside_erasures(values) or (_beside_yes(values) if len(set(values)) <= 3 else set())
        case _Role.OTHER_REQUEST:
            return _among(values, words.YES.fullmatch) or _told_apart([v for v in values if not words.NO.fullmatch(v)])
        case _Role.STATUS if any(values):
            return _among(values, lambda value: not words.GO_AHEAD.fullmatch(value)) or _unless_alike(values)
        case _Role.KIND if words.TYPE.search(header) or not all(map(_NUMBERED.fullmatch, filter(None, values))):
            return _among(values, lambda value: not _says(words.ERASURE, value)) if any(values) else set()
    return _told_apart(values)


def _told_apart(values: list[str]) -> set[str]:
    """Find the doubtful values under a header that says nothing, as one in a language that is not listed."""
    signs = (words.OTHER_REQUEST, words.UNVERIFIED, words.STOPPED)
    named = _beside_erasures(values) or _among(values, lambda value: any(sign.search(value) for sign in signs))
    if found := named or _beside_yes(values):
        return found
    if all(_says(words.ERASURE, value) for value in values) or all(map(words.YES.fullmatch, values)):
        return set()
    filled = [value for value in values if value]
    choices = set(filled)
    is_choice = len(choices) < len(filled) and len(choices) <= _MAX_CHOICES and not re.search(r"\d", "".join(choices))
    return _unless_alike(filled) if is_choice else set()


def _beside_erasures(values: list[str]) -> set[str]:
    """Find the other values in a column in which some cell asks for erasure."""
    erasures = _among(values, partial(_says, words.ERASURE))
    return set(values) - erasures if erasures else set()


def _beside_yes(values: list[str]) -> set[str]:
    """Find all but yes in a column of answers. A 1 among other numbers is no answer."""
    answers = _among(values, lambda value: words.YES.fullmatch(value) or words.NO.fullmatch(value))
    if answers and (answers >= set(values) - {""} or any(len(answer) > 1 for answer in answers)):
        return _among(values, lambda value: not words.YES.fullmatch(value))
    return set()


def _says(pattern: re.Pattern[str], value: str) -> bool:
    """Whether a cell says this and nothing else. "Lost access to her mail" is no request for access."""
    return bool(pattern.search(value)) and not words.FILLER.sub("", pattern.sub("", value)).strip()


def _among(values: list[str], test: Callable[[str], object]) -> set[str]:
    return {value for value in set(values) if test(value)}


def _unless_alike(values: list[str]) -> set[str]:
    return set(values) if len(set(values)) > 1 else set()


def listed(numbers: list[int]) -> str:
    """Name rows at the start of a message, and count those beyond the first few."""
    more = f" and {len(numbers) - _MAX_NUMBERS:,} more" if len(numbers) > _MAX_NUMBERS else ""
    return f"{'Row' if len(numbers) == 1 else 'Rows'} {', '.join(map(str, numbers[:_MAX_NUMBERS]))}{more}"


def _named(column: Column) -> str:
    return f"The column '{output.harmless(column.header)}'" if column.header else f"Column {column.number}"


def _advice(column: Column) -> str:
    if not column.header:
        return "Give it a header for --where, or remove it if it does not matter."
    where = output.harmless(f"{column.header}=VALUE")
    return f'Pick the rows to erase with --where "{where}", or remove the column if it does not matter.'
