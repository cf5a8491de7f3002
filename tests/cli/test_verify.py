"""`verify` says what a receipt covers, and whether it is this home's."""

import base64
import json
import shutil
from pathlib import Path

import pytest

import unghost

from support import copy_of, lose, posix_only, put_back
from support.sides import needs_folder

DATA_FOLDER = needs_folder("data", "a second home beside the first")
KEY_FOLDER = needs_folder("keys", "a second home beside the first")


@pytest.fixture
def people(cli):
    for name in ("ann", "bob"):
        cli("write", "tz", "Lima", "--ns", name, "--subject", name)


def forget(cli, subject, *options):
    return cli("forget", "--subject", subject, "--yes", "--json", *options).out


def verify(cli, receipt, *options):
    return cli("verify", "-", *options, stdin=receipt.encode())


def test_it_shows_what_was_checked_and_what_was_not(people, cli):
    ran = verify(cli, forget(cli, "ann"), "--strict", "--require", "erased")
    assert ran.code == 0
    checked, not_covered = ran.out.split("Checked:")[1].split("Not covered:")
    assert "keys read back as destroyed" in checked
    assert "process memory" in not_covered
    assert "The home's ledger has it." in ran.out


def test_a_caution_shows_and_fails_only_with_strict(people, cli):
    receipt = forget(cli, "Ann")
    assert (ran := verify(cli, receipt)).code == 0
    assert "caution similar-name" in ran.out
    assert (ran := verify(cli, receipt, "--strict")).code == 1
    assert "valid, but it has 1 caution." in ran.out
    told = verify(cli, receipt, "--strict", "--json").json
    assert told["valid"]
    assert not told["ok"]
    assert [caution["code"] for caution in told["cautions"]] == ["similar-name"]
    assert "absent (caution: similar-name)" in cli("receipts").out


def test_an_open_case_shows_its_cautions(people, cli):
    cli("write", "both", "1", "--subject", "ann", "--subject", "bob")
    cli("hold", "--subject", "ann", "--reference", "CASE-1")
    forget(cli, "ann")
    assert "held (caution: shared)" in cli("cases").out
    assert [caution["code"] for caution in cli("cases", "--json").json[0]["cautions"]] == ["shared"]


@DATA_FOLDER
@KEY_FOLDER
@pytest.mark.parametrize("history", ["none", "its own forget", "a restore", "a loss"])
@pytest.mark.parametrize("subject", ["ann", "nobody"])
def test_the_receipt_of_a_copy_is_not_the_homes(people, cli, home, history, subject):
    cli("backup", "saved.db")
    if history == "a loss":
        lose(home / "data")
    if history in ("a restore", "a loss"):
        cli("restore", "saved.db", "--finish")
    shutil.copytree(home, "copy")
    receipt = forget(cli, subject, "--home", "copy")
    if history == "its own forget":
        forget(cli, "somebody")  # It takes the same place in the ledger.
    Path("public.pem").write_text(cli("pubkey").out)
    for options in ((), ("--key", "public.pem")):
        assert (ran := verify(cli, receipt, *options)).code == 1
        assert ran.out.startswith("Invalid.")
    assert verify(cli, receipt, "--home", "copy", "--json").json["in_ledger"] == "listed"
    assert cli("read", "tz", "--ns", "ann").out == "Lima\n"


@posix_only
@pytest.mark.parametrize("subject", ["ann", "nobody"])
def test_a_receipt_that_a_restore_lost_stays_valid(people, cli, home, subject):
    cli("backup", "saved.db")
    receipt = forget(cli, subject)
    lose(home / "data")
    assert verify(cli, receipt, "--json").json["in_ledger"] == "unchecked"
    cli("restore", "saved.db", "--finish")
    assert (ran := verify(cli, receipt, "--json")).code == 0
    assert ran.json["in_ledger"] == "lost-in-restore"


@posix_only
def test_a_receipt_that_a_rollback_of_both_sides_undid_is_invalid(people, cli, home):
    copies = {side: copy_of(home / side) for side in ("data", "keys")}
    receipt = forget(cli, "ann")
    for side, copy in copies.items():
        put_back(copy, home / side)
    assert "rolled back" in (ran := verify(cli, receipt)).out
    assert ran.code == 1


@DATA_FOLDER
@KEY_FOLDER
def test_another_home_has_no_say(people, cli):
    receipt = forget(cli, "ann")
    Path("public.pem").write_text(cli("pubkey").out)
    cli("write", "k", "v", "--home", "other")
    ran = verify(cli, receipt, "--key", "public.pem", "--home", "other")
    assert ran.code == 0
    assert "Its home is not at hand" in ran.out


def test_a_list_of_receipts_is_judged_by_those_that_stand(people, cli):
    cli("hold", "--subject", "ann", "--reference", "CASE-1")
    forget(cli, "ann", "--reference", "X")
    listed = cli("receipts", "--reference", "X", "--json").out
    assert verify(cli, listed).code == 0
    assert verify(cli, listed, "--require", "erased").code == 1
    cli("release", cli("holds", "--json").json[0]["id"])
    listed = cli("receipts", "--reference", "X", "--json").out
    told = verify(cli, listed, "--require", "erased", "--json").json
    assert told["ok"]
    assert [receipt["status"] for receipt in told["receipts"]] == ["held", "erased"]
    assert verify(cli, listed, "--require", "held").code == 1
    assert "Item 1:" in verify(cli, listed.replace('"status": "held"', '"status": "erased"')).out
    with pytest.raises(unghost.InvalidReceipt, match="a list"):
        unghost.verify_receipt(listed, cli("pubkey").out)


def test_an_empty_list_shows_nothing(people, cli):
    assert verify(cli, cli("receipts", "--reference", "X", "--json").out).code == 1


@pytest.mark.parametrize("padding", ["", "="])
def test_an_envelope_may_be_in_url_safe_base64(people, cli, padding):
    shown = json.loads(forget(cli, "ann", "--reference", "~~~???>>>"))
    for part, name in ((shown["envelope"], "payload"), (shown["envelope"]["signatures"][0], "sig")):
        part[name] = base64.urlsafe_b64encode(base64.b64decode(part[name])).decode().rstrip(padding)
    assert "_" in shown["envelope"]["payload"]
    assert verify(cli, json.dumps(shown), "--require", "erased").code == 0
