"""A file of requests is read as it was meant, or refused."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unghost import InvalidInput
from unghost.cli.bulk import sheet

from support import everything_in

CLEAN = "subject,reference\n007,DSR-1\nZoë Müller,\nauth0|17,DSR-3\n"
MEANT = [("007", "DSR-1"), ("Zoë Müller", None), ("auth0|17", "DSR-3")]


def read(content):
    rows = sheet.parse(content if isinstance(content, bytes) else content.encode()).rows
    return [(row.subject, row.reference) for row in rows]


SAVED = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "declared": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "header's spelling": CLEAN.replace("subject,reference", ' Subject , "REFERENCE"'),
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n ,\n\n"),
    "title": 'Requests; March, "final"\n\n' + CLEAN,
    "more columns": 'Note;Reference;Subject;\n"a;\nb";DSR-1;007;\n;;Zoë Müller;\n1,5;DSR-3;auth0|17;\n',
    "pasted": CLEAN.replace("007", "\u202a007\u202c\u00a0").replace(" Müller,", "\u00a0Müller "),
    "kept as text": CLEAN.replace("007", '"=""007"""'),
    "joined": CLEAN.replace("auth0", "\ufeffsubject,reference\nauth0"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_requests(name):
    assert read(SAVED[name]) == MEANT


def test_one_column():
    assert read('List, March\nSubject\n007\n"Doe, Jane"\nauth0|17') == [
        (s, None) for s in ("007", "Doe, Jane", "auth0|17")
    ]


def test_rows_are_numbered_as_a_spreadsheet_shows_them():
    parsed = sheet.parse(b'sep=;\nTitle\n\nsubject;Note\na;"two\nlines"\n\nb;\n')
    assert ([row.number for row in parsed.rows], parsed.title_rows, parsed.ignored_columns) == ([4, 6], 1, ["note"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("subject\nsecret Müller".encode("cp1252"), "CSV UTF-8"),
        ("subject\nsecret Łukasz".encode("cp1252", "replace"), "Row 2: .* code page"),
        ("subject\nsecret Müller".encode().decode("cp1252"), "Row 2: .* code page"),
        ("subject\nsecret\n1.23E+11", "Row 3: .* rounded"),
        ("subject;reference\n1,23457E+11;secret", "Row 2: .* rounded"),
        ("subject\n#N/A", "error value"),
        ("subject\nsecret; Jane", "Row 2: .* double quotes"),
        ("subject,reference\nsecret, Jane,DSR-1", "Row 2: .* more cells"),
        ("subject,reference\nsecret;DSR-1", "Row 2: .* another separator"),
        ('subject,reference\na,\n"secret,DSR-1\nb,DSR-2', "Row 3: .* never closed"),
        ('subject,reference\na,"DSR-1\nsecret,DSR-2"', "Row 2: .* line break"),
        ('subject\n"secret\nother"', "Row 2: .* line break"),
        ('reference,subject\nDSR-1, "secret"', "Row 2: .* quotation mark"),
        ("subject,reference\n,DSR-1", "Row 2: .* empty"),
        ("subject,reference\nsecret,for Secret", "Row 2: The reference contains a name"),
        ("subject,Subject\nsecret,b", "Two columns"),
        ("secret\nother", "no column headed 'subject'"),
        ("", "no column headed 'subject'"),
        ("subject,reference\n,\n", "no requests"),
        ("subject\n" + "1E+11\n" * 13, "There are 3 more"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_doubtful_is_refused_without_quoting_it(content, cause):
    with pytest.raises(InvalidInput, match=cause) as refused:
        read(content)
    assert "secret" not in everything_in(refused.value).lower()


def test_too_many_rows(monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 2)
    with pytest.raises(InvalidInput, match="more than 2 requests"):
        read(CLEAN)


@given(
    st.lists(st.text('0ab é,;|"', min_size=1, max_size=6).filter(lambda text: text.strip() == text), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([[], ["reference"]]),
)
def test_what_a_csv_writer_saved_is_never_misread(subjects, separator, more):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["subject", *more], *([s, *[""] * len(more)] for s in subjects)])
    try:
        found = read(text.getvalue())
    except InvalidInput:
        assert any(mark in subject for subject in subjects for mark in ',;"')
    else:
        assert found == [(subject, None) for subject in subjects]
