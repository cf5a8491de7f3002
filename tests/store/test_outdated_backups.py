"""A backup loses every record that gets a new key after it. The home warns before, and a restore tells after."""

import sqlite3
import time
from contextlib import closing

import pytest

from unghost import admin
from unghost.store.erasure import last_backup
from unghost.store.memory import home_of

from support import Clock, contents, lose, posix_only
from support.sides import needs_folder


@pytest.fixture
def clock():
    return Clock(time.time())  # The commands use the real one.


@pytest.fixture
def people(memory):
    memory.write("card", {"name": "Ann", "phone": "1", "mail": "2"}, subjects=["ann"])
    memory.write("note", "Call Carol Jones", subjects=["bob"])
    memory.write("tz", "Lima", subjects=["erin"])


def advice(memory):
    return [finding.detail for finding in memory.doctor() if finding.check == "backups" and finding.advice]


def is_known(memory):
    return home_of(memory).read(last_backup.is_known)


def counts(ran):
    return {name: number for name, number in ran.json["counts"].items() if number}


def test_doctor_advises_a_backup_from_a_redaction_until_the_next_one(people, memory, cli):
    assert not is_known(memory)
    cli("backup", "first.db")
    assert is_known(memory)
    memory.forget_subject("erin")
    assert advice(memory) == []
    assert [caution.code for caution in memory.redact("card", ["phone"]).cautions] == ["backups-outdated"]
    memory.redact("card", ["mail"])
    [detail] = advice(memory)
    assert detail.startswith("1 record got a new key since the last backup.")
    assert cli("doctor").code == 0
    cli("backup", "second.db")
    assert advice(memory) == []


def test_there_is_no_advice_for_a_record_that_is_gone_since(people, memory):
    memory.redact("card", ["phone"])
    assert "no backup is noted" in advice(memory)[0]
    memory.forget_subject("ann")
    assert advice(memory) == []


@posix_only
def test_a_home_that_was_restored_knows_that_backup(people, memory, cli, home):
    memory.redact("card", ["phone"])
    cli("backup", "saved.db")
    lose(home / "data")
    assert cli("restore", "saved.db", "--finish").code == 0
    assert is_known(memory)
    assert advice(memory) == []


@needs_folder("data", "the file of a database")
def test_a_backup_does_not_fail_because_it_cannot_be_noted(people, memory, home, tmp_path, monkeypatch):
    monkeypatch.setattr(last_backup, "_PATIENCE", 0)
    with closing(sqlite3.connect(home / "data/memory.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert admin.backup(home, tmp_path / "saved.db").rows == 3
    assert not is_known(memory)


LATER = {
    "fields": (lambda memory: memory.redact("card", ["phone"]), "remainders_lost"),
    "twice": (lambda memory: [memory.redact("card", [field]) for field in ("phone", "mail")], "remainders_lost"),
    "mentions": (lambda memory: memory.forget_mentions(["Carol Jones"], everywhere=True), "remainders_lost"),
    "then forgotten": (lambda memory: [memory.redact("card", ["phone"]), memory.forget("card")], "still_forgotten"),
    "forgotten": (lambda memory: memory.forget_subject("ann"), "still_forgotten"),
}


@posix_only
@pytest.mark.parametrize("later", LATER)
def test_after_the_loss_of_the_data_a_restore_tells_lost_from_forgotten(people, memory, cli, home, later):
    change, fate = LATER[later]
    cli("backup", "saved.db")
    change(memory)
    lose(home / "data")
    expected = {"restored": 2, fate: 1}
    assert counts(cli("restore", "saved.db", "--dry-run", "--json")) == expected
    ran = cli("restore", "saved.db", "--finish", "--json")
    assert counts(ran) == expected
    assert ran.code == (fate == "remainders_lost")
    assert counts(cli("restore", "saved.db", "--json")) == expected
    assert contents(memory)["tz"] == "Lima"


@posix_only
def test_a_record_that_got_a_new_key_and_was_then_forgotten_is_not_lost(people, memory, cli, home):
    memory.write("note", "Call nobody")
    cli("backup", "saved.db")
    memory.forget_mentions(["Carol Jones"], everywhere=True)
    memory.forget_subject("bob")
    lose(home / "data")
    assert counts(cli("restore", "saved.db", "--json")) == {"restored": 2, "still_forgotten": 1}


def test_while_the_ledger_is_whole_a_name_that_was_used_again_counts_as_forgotten(people, memory, cli):
    cli("backup", "saved.db")
    memory.forget("card")
    memory.write("card", "somebody else's")
    for _ in range(2):
        ran = cli("restore", "saved.db", "--yes", "--json")
        assert ran.code == 0
        assert ran.json["counts"]["still_forgotten"] == 1
