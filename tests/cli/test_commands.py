import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from unghost.cli import COMMANDS

from support import ROOT, all_bytes, copy_of, flip, posix_only, put_back, set_policy
from support.reader import recoverable, slot_offset

CASES = json.loads((ROOT / "tests/fixtures/verdicts.json").read_text())
LINES = [
    {"key": f"t{n}", "value": f"turn {n}", "namespace": f"office/{n % 2}", "subjects": ["rachel" if n < 3 else "omar"]}
    for n in range(5)
]


@pytest.fixture
def imported(cli):
    Path("lines.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    ran = cli("import", "lines.jsonl")
    assert (ran.code, ran.out, "still plaintext" in ran.err) == (0, "Imported 5 records.\n", True)


def values(cli):
    return sorted(record["value"] for record in cli("list", "--json").json)


def test_the_main_job(cli, home, imported):
    old = copy_of(home / "data")
    ran = cli("forget", "--subject", "rachel", "--yes", "--json")
    assert (ran.code, ran.json["status"], ran.json["count"], ran.json["signals"]) == (0, "erased", 3, [])
    Path("receipt.json").write_text(ran.out)
    assert cli("verify", "receipt.json", "--require", "erased").code == 0
    assert cli("receipts", ran.json["id"], "--json").out == ran.out
    assert not any(text in all_bytes(home) for text in (b"rachel", b"office", b"turn "))
    assert recoverable(old, home / "keys") == ["turn 3", "turn 4"]

    put_back(old, home / "data")
    assert values(cli) == ["turn 3", "turn 4"]
    assert cli("import", "lines.jsonl", "--json").json == {"imported": 2, "skipped": 3, "expired": 0}
    assert cli("verify", "receipt.json", "--require", "erased").code == 0


def test_an_open_case_exits_with_1_until_the_restore_is_finished(cli, home, imported):
    set_policy(home, 'owner = "privacy-team"')
    old = copy_of(home / "data")
    cli("forget", "t0", "--ns", "office/0")
    put_back(old, home / "data")
    ran = cli("forget", "t1", "--ns", "office/1", "--json")
    assert (ran.code, ran.json["status"]) == (1, "unverified")
    assert cli("verify", "-", stdin=ran.out.encode()).code == 0
    assert cli("verify", "-", "--require", "erased", stdin=ran.out.encode()).code == 1
    assert [case["owner"] for case in cli("cases", "--json").json] == ["privacy-team"]
    assert "restore --finish" in cli("cases").out
    assert [cli(command).code for command in ("cases", "sweep", "doctor", "restore")] == [1, 1, 1, 2]
    assert [receipt["status"] for receipt in cli("restore", "--finish", "--json").json["receipts"]] == ["erased"]
    assert [cli(command).code for command in ("cases", "sweep", "doctor", "receipts")] == [0, 0, 0, 0]


def test_write_and_read(cli):
    assert (
        cli("write", "k", "007", "--ns", "a/b", "--ttl", "1d", "--subject", "x", "--subject", "y", "--json").json[
            "version"
        ]
        == 1
    )
    assert cli("read", "k", "--ns", "a/b").out == "007\n"
    assert cli("list", "--json").json[0]["subjects"] == ["x", "y"]
    cli("write", "k", '{"a": 1}', "--parse-json")
    assert cli("read", "k", "--json").json == {"a": 1}
    cli("write", "k", "-", stdin="\ufeffGrüße\r\n".encode())
    assert cli("read", "k", "--json").json == "Grüße"
    miss = cli("read", "other")
    assert (miss.code, miss.out) == (1, "")


def test_stored_text_stays_text_in_a_table(cli):
    cli("write", "[/bold]", "\x1b[2J[red]x:smile:")
    shown = cli("list").out
    assert "[/bold]" in shown
    assert "\\x1b[2J[red]x:smile:" in shown


def test_a_list_shows_what_it_can_and_still_fails(cli, home):
    cli("import", "-", stdin=b'{"key": "a", "value": 1}\n{"key": "b", "value": 2}')
    flip(home / "keys/keyring", slot_offset(0) + 9)
    ran = cli("list", "--json")
    assert (ran.code, [record["key"] for record in ran.json], "cannot be read" in ran.err) == (2, ["b"], True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--subject", "rachel"],
        ["--ns", "office"],
        ["--yes"],
        ["", "--ns", "office", "--yes"],
        ["--ns", "", "--yes"],
        ["--subject", "", "--yes"],
        ["--subject", "rachel", "--ns", "office/0", "--yes"],
        ["--subject", "rachel", "--subject", "omar", "--yes"],
        ["--subject", "rachel", "--reference", "for Rachel", "--yes"],
        ["t0", "--ns", "office/0", "--block"],
    ],
)
def test_a_forget_that_is_unclear_or_unconfirmed_forgets_nothing(cli, imported, arguments):
    assert cli("forget", *arguments, stdin=b"y\n").code == 2
    assert len(values(cli)) == 5


def test_dry_run_block_and_unblock(cli, imported):
    assert cli("forget", "--ns", "office", "--dry-run", "--json").json["count"] == len(values(cli)) == 5
    assert cli("forget", "--subject", "omar", "--block", "-y").code == 0
    assert cli("write", "k", "v", "--subject", "omar").code == 2
    assert [cli("unblock", "--subject", "omar").code for _ in range(2)] == [0, 1]
    assert cli("write", "k", "v", "--subject", "omar").code == 0


@posix_only
@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, 2), (b"\n", 1, 5)])
def test_on_a_terminal_it_shows_the_count_and_asks(cli, imported, answer, code, left):
    ours, theirs = os.openpty()
    os.write(ours, answer)
    command = [sys.executable, "-m", "unghost", "forget", "--subject", "rachel", "--json"]
    ran = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=60)
    os.close(ours), os.close(theirs)
    assert (ran.returncode, "3 records" in ran.stderr, len(values(cli))) == (code, True, left)
    assert code or json.loads(ran.stdout)["status"] == "erased"


def test_verify_with_a_key_and_no_home(cli, imported, tmp_path):
    receipt = cli("forget", "t0", "--ns", "office/0", "--json").out
    Path("public.pem").write_text(cli("pubkey").out)
    options = ["--key", "public.pem", "--home", tmp_path / "none", "--json"]
    assert cli("verify", "-", *options, stdin=receipt.encode()).json["status"] == "erased"
    forged = cli("verify", "-", *options, stdin=receipt.replace('"count": 1', '"count": 9').encode())
    assert (forged.code, forged.json["valid"]) == (1, False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_check(cli, case):
    ran = cli("check", "-", "--json", stdin=json.dumps(case["input"]).encode())
    assert (ran.json["status"], sorted(signal["code"] for signal in ran.json["signals"])) == (
        case["status"],
        case["signals"],
    )
    assert ran.code == (0 if case["status"] in ("erased", "hidden") else 1)
    assert "claims" in ran.json["summary"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        "{}",
        '{"forget_response": {}, "audit_trial": []}',
        '{"forget_response": {}, "scope": "all"}',
        "[" * 9999,
    ],
    ids=lambda text: text[:50],
)
def test_check_refuses_what_it_cannot_read(cli, text):
    ran = cli("check", "-", stdin=text.encode())
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    "arguments",
    [
        "read k",
        "list",
        "forget k",
        "pubkey",
        "receipts",
        "cases",
        "sweep",
        "doctor",
        "restore --finish",
        "import nothing",
        "write k v --ttl 5",
    ],
)
def test_only_a_write_or_an_import_makes_a_home(cli, home, arguments):
    ran = cli(*arguments.split())
    assert (ran.code, ran.err.startswith("unghost: "), home.exists()) == (2, True, False)


def test_the_option_wins_over_the_environment(cli, home, tmp_path):
    cli("write", "k", "v", "--home", tmp_path / "other")
    assert ((tmp_path / "other/data").is_dir(), home.exists()) == (True, False)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "keys"])  # Its commands are in test_keys.
def test_every_command_has_an_example_and_is_documented(cli, command):
    assert f"  unghost {command}" in cli(command, "--help").out.partition("Examples:")[2]
    assert f"`{command}" in (ROOT / "docs/reference/cli.md").read_text(encoding="utf-8")


def test_the_help_lists_each_command_once_under_a_heading(cli):
    sections = [each.splitlines() for each in cli("--help").out.partition("Options:")[2].split("\n\n")[1:]]
    listed = {heading: [line.split()[0] for line in lines] for heading, *lines in sections}
    assert listed["Keep for a legal hold:"] == ["hold", "holds", "release"]
    assert sorted(name for names in listed.values() for name in names) == sorted(COMMANDS)


def test_the_demo(cli, home):
    ran = cli("demo")
    assert (ran.code, ran.out.count("found in memory.db"), "signed: erased" in ran.out) == (0, 2, True)
    assert "2 of 3 chosen: erased" in ran.out
    assert not home.exists()


def test_the_demo_fails_when_the_product_does(cli, monkeypatch):
    monkeypatch.setattr("unghost.keyring.file.FileKeyring.destroy", lambda *arguments: None)
    ran = cli("demo")
    assert (ran.code, "not as expected" in ran.out, "signed: erased" in ran.out) == (1, True, False)
