"""A sheet never erases someone who asked for something else, or who is not verified."""

import csv

import pytest

from unghost import InvalidInput
from unghost.cli.bulk import sheet

from support import contents, everything_in

MIXED = """\
Email,Request_Type,identity_verified,reference
ann@example.com,delete,yes,DSR-1
bob@example.com,access,yes,DSR-2
cy@example.com,Delete ,no,DSR-3
"""
FORGET = ("forget", "--from", "all.csv", "--yes", "--column", "email")
PICKED = ("--where", "request_type=delete", "--where", "Identity_Verified=YES")


@pytest.fixture
def people(memory, tmp_path):
    for name in ("ann", "bob", "cy"):
        memory.write(name, 1, subjects=[f"{name}@example.com"])
    (tmp_path / "all.csv").write_text(MIXED)


def with_column(header, cells):
    rows = [f'person{number},"{cell}"' for number, cell in enumerate(cells.split("|"))]
    return "\n".join([f'subject,"{header}"', *rows]).encode()


def picked(content, *where):
    return [row.number for row in sheet.parse(content, sheet.Choice(where=where)).rows]


@pytest.mark.parametrize(
    ("where", "problems"),
    [
        ((), ["Row 3: The column 'Request_Type'", "Row 4: The column 'identity_verified'"]),
        (PICKED[:2], ["Row 4: The column 'identity_verified'"]),
        (PICKED[2:], ["Row 3: The column 'Request_Type'"]),
        (("--where", "request_type=access"), ["never erased"]),
        (("--where", "identity_verified=no"), ["never erased"]),
        (("--where", "reference=DSR-2", "--dry-run"), ["never erased"]),
        (("--where", "request_type=erase"), ["No row has"]),
        (("--where", "type=delete"), ["row 1 lacks: 'type'"]),
        (("--where", "delete"), ["COLUMN=VALUE"]),
    ],
)
def test_a_mixed_sheet_is_refused_until_its_rows_are_picked(people, memory, cli, where, problems):
    ran = cli(*FORGET, *where)
    assert ran.code == 2
    assert [problem for problem in problems if problem not in ran.err] == []
    assert "@example" not in ran.err
    assert list(contents(memory)) == ["ann", "bob", "cy"]
    assert memory.receipts() == []


def test_only_the_picked_rows_are_erased(people, memory, cli):
    ran = cli(*FORGET, *PICKED, "--json")
    assert ran.code == 0
    assert [(row["row"], row["status"]) for row in ran.json["rows"]] == [(2, "erased")]
    assert ran.json["left_out"] == [3, 4]
    assert "Rows 3, 4: Left out by --where." in ran.err
    assert list(contents(memory)) == ["bob", "cy"]


def test_the_options_need_a_sheet_and_the_sheet_its_column(people, memory, cli):
    assert "go with --from" in cli("forget", "--subject", "ann@example.com", *PICKED).err
    assert "--column names" in cli("forget", "--from", "all.csv", *PICKED).err
    assert cli(*FORGET[:-1], "", *PICKED).code == 2
    assert len(contents(memory)) == 3


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("request_type", "access|access"),
        ("requestType", "delete|"),
        ("verified_at", "2026-03-01|NULL"),
        ("comment", "|DO NOT DELETE - legal hold"),
        ("form_name", "Access form"),
        ("state", "approved|rejected"),
        ("processed", "no|yes"),
        ("Type", "delete|do not delete"),
        ("Type", "Access and deletion"),
        ("Type", "1|2"),
        ("Right", "Art. 17|Art. 15"),
        ("Request", "see what you have"),
        ("Request details", "export"),
        ("Anfrageart", "Löschung|Auskunft"),
        ("Type de demande", "Droit d'accès"),
        ("Talep", "Erişim"),
        ("種別", "削除|開示"),
        ("What should we do?", "Delete my data|Tell me what you hold"),
        ("What should we do?", "Send me a copy of my data"),
        ("Kérelem", "törlés|hozzáférés|törlés"),  # No word of it is listed.
        ("", "delete|access"),
        ("Access", "x|"),
        ("Delete?", "TRUE|FALSE"),
        ("Erasure requested", "x|"),
        ("ID verified", "yes|"),
        ("verified", "pending"),
        ("verified", "|"),
        ("verified", "✓|✗"),
        ("verified_at", "2026-03-01|"),
        ("Verification method", "passport|none"),
        ("needs_verification", "yes"),
        ("Identität geprüft", "ja|nein"),
        ("Azonosítva", "igen|nem"),
        ("ID received", "yes|no"),
        ("Proof of ID", "passport|missing"),
        ("Ticket type", "view|view"),
        ("Ticket status", "awaiting reply"),
        ("Request name", "delete|view"),
        ("Access requested by user", "|yes"),
        ("Legal hold", "yes|yes"),
        ("withdrawn_on", "|2026-03-01"),
        ("Status", "approved|rejected"),
        ("Status", "approved|new"),
        ("Status", "awaiting ID"),
        ("Note", "|access request"),
        ("Note", "not verified"),
        ("Note", "|on hold"),
    ],
)
def test_a_column_that_may_speak_against_an_erasure_stops_the_run(header, cells):
    with pytest.raises(InvalidInput, match="--where") as caught:
        picked(with_column(header, cells))
    assert "person" not in everything_in(caught.value)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("request_type", "delete|Erasure request|Right to be forgotten|GDPR Art. 17"),
        ("Anfrageart", "Löschung|Löschantrag"),
        ("Request", "DSR-1041|DSR-1042"),
        ("Requested", "2026-03-01|2026-03-01|"),
        ("request_date", "1 March|1 March|2 March"),
        ("Requested by", "self|parent|self"),
        ("state", "CA|NY|CA"),
        ("type", "customer|employee|customer"),
        ("processed", "no|no"),
        ("identity_verified", "yes|TRUE|Y"),
        ("verified", "2026-03-01T10:00:00Z|1.3.2026"),
        ("Verified by", "Ann|Bob"),
        ("Verification notes", "|by phone"),
        ("Legal hold", "no|"),
        ("Access", "no|no"),
        ("Last access date", "2026-03-01|"),
        ("Status", "Open|open"),
        ("Status", "|"),
        ("Name", "Ann No|Sar|Ann No"),
        ("Note", "lost access to her mail|please delete||called twice|called twice"),
        ("Country", "NO|SE|NO"),
        ("Department", "Export|Sales|Export"),
        ("Customer type", "private|business"),
        ("Ügyfél", "Kiss Anna|Nagy Béla|Tóth Éva"),
        ("#", "1|2|3"),
        ("ID", "0|1|2"),
        ("First name", "Si|Ann|Bob|Cy"),
        ("Status date", "2026-03-01|"),
        ("Kérelem", "delete|erase|delete"),
        ("", "|"),
    ],
)
def test_a_harmless_column_stops_nothing(header, cells):
    assert len(picked(with_column(header, cells))) == cells.count("|") + 1


def test_where_takes_any_value_named_for_a_column_also_an_empty_one():
    content = with_column("Kérelem", "törlés|hozzáférés|elfeledtetés|")
    assert picked(content, "ke\u0301relem=TÖRLÉS", " Kérelem = elfeledtetés") == [2, 4]
    assert picked(content, "Kérelem=") == [5]
    assert picked(with_column("type", "Delete.|\uff44elete|access"), "type=delete") == [2, 3]


def test_a_row_that_is_left_out_needs_no_subject_but_must_line_up():
    assert picked(b"subject,type\nann,delete\n,access\n", "type=delete") == [2]
    with pytest.raises(InvalidInput, match=r"Row 3: .* more cells"):
        picked(b"subject,type\nann,delete\nDoe, Jane,delete\n", "type=delete")


def test_a_column_that_is_there_twice_cannot_hide_a_request():
    content = b"subject,type,type\nann,access,delete\n"
    with pytest.raises(InvalidInput, match="never erased"):
        picked(content)
    with pytest.raises(InvalidInput, match="Two columns"):
        picked(content, "type=delete")


def test_a_rows_cautions_show_in_the_dry_run_the_question_and_the_results(people, memory, cli, tmp_path):
    memory.write("both", 1, subjects=["ann@example.com", "dee@example.com"])
    assert "Row 2: caution shared" in cli(*FORGET, *PICKED, "--dry-run").out
    [row] = cli(*FORGET, *PICKED, "--dry-run", "--json").json["rows"]
    assert [caution["code"] for caution in row["cautions"]] == ["shared"]
    assert "Row 2: caution shared" in cli("forget", "--from", "all.csv", "--column", "email", *PICKED).err
    assert "Row 2: caution shared" in cli(*FORGET, *PICKED).out
    with open(tmp_path / "all.result.csv", encoding="utf-8-sig") as file:
        assert "caution shared" in next(csv.DictReader(file))["note"]
    assert cli(*FORGET, *PICKED, "--json").json["rows"][0]["cautions"] == row["cautions"]
