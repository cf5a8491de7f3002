"""The command, and the three forms of its file."""

import csv
import json
import subprocess
import sys

import pytest

from unghost.report import write


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["r.html", "r.csv", "r.json"])
def test_no_form_holds_a_name_or_a_value(lived_in, tmp_path, name):
    write(lived_in, tmp_path / name)
    text = (tmp_path / name).read_text(encoding="utf-8")
    assert [word for word in ("T-erased", "T-open", "LEGAL-1", "residue", "Hash chain") if word not in text] == []
    assert [word for word in ("zq", "drafts", str(tmp_path)) if word in text] == []


def test_json_and_csv_agree(lived_in, tmp_path):
    write(lived_in, tmp_path / "r.json")
    write(lived_in, tmp_path / "r.csv")
    document, table = json.loads((tmp_path / "r.json").read_bytes()), rows(tmp_path / "r.csv")
    assert (document["format"], table[0]["kind"]) == (1, "unghost-report-1")
    assert document["request_totals"]["held"] == {"forgets": 1, "records": 2}
    listed = [(row["reference"], row["outcome"], row["id"]) for row in table if row["kind"] == "request"]
    assert listed == [(each["reference"], each["outcome"], each["receipt"]) for each in document["requests"]]
    assert [row["records"] for row in table if row["kind"] in ("expiry", "ttl-shadows")] == ["7", "1", "0"]


def test_a_reference_is_never_a_formula(memory, tmp_path):
    shown = {
        "=1+1": "'=1+1",
        "+1": "'+1",
        "-1": "'-1",
        "@SUM(A1)": "'@SUM(A1)",
        " =1": "' =1",
        "T;=1": "T;'=1",
        "T\u202e1": "T\\u202e1",
        'Ärende "7", 007': 'Ärende "7", 007',
    }
    for reference in shown:
        memory.forget("key", reference=reference)
    write(memory, tmp_path / "r.csv")
    assert [row["reference"] for row in rows(tmp_path / "r.csv") if row["kind"] == "request"] == list(shown.values())


def test_the_command_exits_by_what_is_outstanding(cli, guard, tmp_path):
    cli("write", "k", "v")
    cli("forget", "k")
    ran = cli("report", "r.HTML")
    assert (ran.code, ran.out) == (0, "Wrote r.HTML. Requests: 1 erased.\n")
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address")
    ran = cli("report", "r.HTML", "--json")
    assert (ran.code, ran.json["complete"], ran.json["request_totals"]["open"]["forgets"]) == (1, False, 1)
    assert "Needs attention" in (tmp_path / "r.HTML").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["r.html", "r.csv", "r.json", "r.zip"])
def test_it_replaces_a_report_and_nothing_else(cli, memory, tmp_path, name):
    assert [cli("report", name).code, cli("report", name).code] == [0, 0]
    (tmp_path / name).write_text("subject\nann\n")
    ran = cli("report", name)
    assert (ran.code, "is not a report" in ran.err, (tmp_path / name).read_text()) == (2, True, "subject\nann\n")


@pytest.mark.parametrize(
    ("name", "message"), [("r.pdf", "must end in"), ("-", "must end in"), ("no/r.html", "Cannot write"), ("", "path")]
)
def test_a_bad_name_is_an_error(cli, memory, name, message):
    ran = cli("report", name)
    assert (ran.code, message in ran.err) == (2, True)


def test_a_missing_home_is_an_error_and_not_an_empty_report(cli, home, tmp_path):
    assert (cli("report", "r.html").code, home.exists(), (tmp_path / "r.html").exists()) == (2, False, False)


def test_jinja_is_loaded_only_for_a_page():
    code = "import sys, unghost.cli, unghost.report; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
