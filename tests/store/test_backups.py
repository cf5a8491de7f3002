"""`backup` and `restore FILE`, through the command line."""

import os
import random
import shutil
import sqlite3
import threading
import time
import zipfile
from contextlib import closing

import pytest

import unghost
from unghost.store import locations
from unghost.store.backups import backup
from unghost.store.backups import restore as restoring
from unghost.store.sql import dump

from support import (
    DAY,
    ROOT,
    Clock,
    all_bytes,
    codes,
    contents,
    copy_of,
    exit_code,
    lose,
    overwrite,
    posix_only,
    problems,
    put_back,
    sql,
    start_child,
)
from support.crashes import each_crash
from support.journal_store import Journaled
from support.reader import recoverable
from support.sides import files, needs_folder, on_server

IN_A_FILE = needs_folder("data", "the file of a database")
EVERYONE = {"users/alice/tz": "Denver", "users/bob/tz": "Oslo", "users/carol/tz": "Lima"}


@pytest.fixture
def clock():
    return Clock(time.time())  # The commands use the real one.


@pytest.fixture
def saved(memory, cli, tmp_path):
    for path, value in EVERYONE.items():
        person = path.split("/")[1]
        memory.write("tz", value, namespace=("users", person), subjects=[person])
    assert cli("backup", "saved.db").code == 0
    return tmp_path / "saved.db"


def counts(ran):
    return {name: number for name, number in ran.json["counts"].items() if number}


def restore(cli, file):
    return cli("restore", file, "--yes", "--json")


def replaced(home):
    """With a database on a server it lies beside the backup."""
    return (home.parent if on_server("data") else home) / "replaced"


def values_in(file, home):
    folder = file.with_suffix(".data")
    folder.mkdir(exist_ok=True)
    shutil.copy(file, folder / "memory.db")
    return recoverable(folder, home / "keys")


def change(file, statement, *arguments):
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute(statement, arguments)


def ruin(home, table):
    """Zero the table's first page. Nothing may have the home open."""
    [(page,)] = sql(home, "SELECT rootpage FROM sqlite_master WHERE name = ?", table)
    overwrite(home / "data/memory.db", (page - 1) * 4096, bytes(4096))


# Backing up


def test_a_backup_is_ciphertext_and_says_what_it_needs(saved, cli, home):
    assert "useless without the live keyring" in (out := cli("backup", "second.db").out)
    assert ("no policy" if on_server("data") else "no unghost.toml") in out
    assert cli("backup", "third.db", "--json").json["rows"] == 3
    assert values_in(saved, home) == sorted(EVERYONE.values())
    assert b"Denver" not in saved.read_bytes()
    assert {path.name for path in saved.parent.iterdir() if path.is_file()} == {
        *("saved.db", "second.db", "third.db", "stdin")
    }


@pytest.mark.parametrize("place", ["saved.db", "home/keys/b", "link/b", "mirror/b", "home/data/b", "nowhere/b", "."])
@IN_A_FILE
@needs_folder("keys", "a key folder")
def test_a_backup_is_refused_in_the_wrong_place(saved, cli, home, tmp_path, place):
    (tmp_path / "link").symlink_to(home / "keys")
    assert cli("keys", "mirror", "mirror").code == 0
    before = saved.read_bytes()
    assert (cli("backup", place).code, list(tmp_path.rglob("b")), saved.read_bytes()) == (2, [], before)


def test_a_name_that_is_taken_meanwhile_is_not_overwritten(memory, saved):
    before = saved.read_bytes()
    with pytest.raises(unghost.InvalidInput, match="exists already"):
        memory._home.read(lambda sides: backup.write(sides, saved))
    assert saved.read_bytes() == before


def test_others_write_and_forget_in_the_middle_of_a_backup(saved, memory, cli, home, monkeypatch):
    real, done = dump.insert, []

    def meddle():
        memory.write("late", 1)
        done.append(memory.forget_subject("alice").status)

    def insert(engine, table, rows):
        if table is dump.RECORDS:
            (thread := threading.Thread(target=meddle)).start()
            thread.join(10)
        real(engine, table, rows)

    with monkeypatch.context() as patch:
        patch.setattr(dump, "insert", insert)
        made = cli("backup", "busy.db", "--json").json
    assert (done, made["rows"], made["ledger_position"]) == (["erased"], 3, 1)
    assert counts(restore(cli, "busy.db")) == {"restored": 2, "removed": 1, "still_forgotten": 1}


def test_damaged_data_is_not_passed_off_as_a_backup(saved, memory, cli, home):
    memory.forget_subject("alice")
    sql(home, "DELETE FROM receipts")
    assert (cli("backup", "bad.db").code, saved.with_name("bad.db").exists()) == (2, False)


def test_a_backup_has_every_table_and_column(saved, home):
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    if on_server("data"):
        query = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = current_schema()"
    columns = {pair for pair in sql(home, query) if pair[0] not in ("changes", "leases", "policy", "unghost_format")}
    assert {(table.name, column) for table in dump.TABLES for column in table.columns} == columns


# Checking the file

SPOILS = {
    "empty": lambda file: file.write_bytes(b""),
    "text": lambda file: file.write_text("subject\nalice\n" * 99),
    "short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "missing": lambda file: file.unlink(),
    "row lost": lambda file: change(file, "DELETE FROM members WHERE record = (SELECT max(record) FROM members)"),
    "value": lambda file: change(file, "UPDATE records SET sealed = zeroblob(99)"),
    "newer tables": lambda file: change(file, "PRAGMA user_version = 99"),
    "newer manifest": lambda file: change(file, "UPDATE manifest SET format = 2"),
    "no checksum": lambda file: [change(file, s) for s in ("DROP TABLE manifest", "UPDATE records SET version = 7")],
}


@pytest.mark.parametrize("spoil", SPOILS)
def test_a_bad_file_changes_nothing(saved, memory, cli, home, spoil):
    memory.write("late", 1)
    memory.close()
    before = all_bytes(home)
    SPOILS[spoil](saved)
    ran = restore(cli, saved)
    assert (ran.code, ran.out, ran.err.count("\n"), all_bytes(home)) == (2, "", 1, before)
    assert ("Upgrade" in ran.err) == spoil.startswith("newer")


@IN_A_FILE
@needs_folder("keys", "a key folder")
def test_another_homes_backup_or_data_is_refused(saved, memory, cli, home, tmp_path):
    cli("write", "k", "v", "--home", "other")
    assert "another home" in cli("restore", saved, "--home", "other", "--yes").err
    assert "another home" in cli("restore", saved, "--home", "other", "--keys", home / "keys", "--yes").err
    assert "own data" in cli("restore", home, "--yes").err
    assert cli("read", "k", "--home", "other").out == "v\n"


@IN_A_FILE
@needs_folder("keys", "a key folder")
def test_a_copy_in_format_1_is_restored_and_left_as_it_was(cli, home, tmp_path):
    zipfile.ZipFile(ROOT / "tests/fixtures/format-1.zip").extractall(tmp_path)
    (home / "keys").chmod(0o700)
    before = all_bytes(old := copy_of(home / "data"))
    cli("write", "note", "changed")
    assert counts(restore(cli, old)) == {"restored": 2, "changes_undone": 1}
    assert ("Grüße" in cli("read", "note").out, all_bytes(old)) == (True, before)


@IN_A_FILE
def test_a_backup_put_in_place_by_hand_can_be_copied_and_restored(saved, memory, cli, home):
    memory.close()
    shutil.copy(saved, home / "data/memory.db")
    cli("write", "late", "v")
    assert counts(restore(cli, copy_of(home / "data"))) == {"restored": 4}


# Over whole data


def test_later_writes_are_undone_and_later_forgets_are_not(saved, memory, cli):
    receipt = memory.forget_subject("alice", idempotency_token="t", block=True)
    memory.write("tz", "Bergen", namespace="users/bob")
    memory.write("late", "Bergen")
    mark = memory.mark()
    assert len(memory.search("bergen")) == 2
    ran = restore(cli, saved)
    assert (ran.code, ran.json["pending"], ran.json["only_in_newer_copies"]) == (0, False, 1)
    assert counts(ran) == {"restored": 2, "changes_undone": 1, "removed": 1, "still_forgotten": 1}
    assert contents(memory) == {"users/bob/tz": "Oslo", "users/carol/tz": "Lima"}
    assert (memory.search("bergen"), len(memory.search("oslo")), problems(memory)) == ([], 1, [])
    assert memory.receipts() == [receipt] == [memory.forget_subject("alice", idempotency_token="t", block=True)]
    for refused in ({"since": mark}, {"subjects": ["alice"]}):
        with pytest.raises(unghost.WriteRefused):
            memory.write("k", 1, **refused)
    assert restore(cli, *ran.json["saved"]).code == 0
    assert contents(memory) == {"late": "Bergen", "users/bob/tz": "Bergen", "users/carol/tz": "Lima"}


@posix_only
def test_other_processes_read_and_write_during_restores(saved, memory, cli, home):
    def work():
        for number in range(60):
            memory.write("busy", number, subjects=["dave"])
            assert memory.read("tz", namespace="users/bob") == "Oslo"
            assert memory.forget_subject("dave").status == "erased"

    child = start_child(work)
    assert [restore(cli, saved).code for _ in range(4)] == [0] * 4
    assert (exit_code(child), contents(memory), len(memory.receipts()), problems(memory)) == (0, EVERYONE, 60, [])


def test_it_asks_first_and_a_dry_run_changes_nothing(saved, memory, cli, home):
    assert cli("restore", saved).code == 0  # There is nothing to undo.
    memory.write("late", 1)
    mark = memory.mark()
    assert "--yes" in cli("restore", saved).err
    assert counts(cli("restore", saved, "--dry-run", "--json")) == {"restored": 3, "removed": 1}
    with (
        restoring.checked(locations.locate(home, None), saved, time.time) as source,
        pytest.raises(unghost.InvalidInput),
    ):
        restoring.restore(source, may_undo=False)
    assert (memory.read("late"), memory.mark(), replaced(home).exists()) == (1, mark, False)


def test_a_forget_reaches_what_only_the_replaced_data_has(saved, memory, cli, home):
    source = memory.get("tz", namespace="users/alice").ref
    memory.write("summary", "In Denver", derived_from=[source])
    memory.write("late", "Dave's", subjects=["dave"])
    memory.write("tz", "Lima, with Erin", namespace="users/carol", subjects=["erin"])
    restore(cli, saved)
    assert memory.get("tz", namespace="users/carol").subjects == ("carol", "erin")
    receipts = [memory.forget("tz", namespace="users/alice"), *map(memory.forget_subject, ("dave", "erin"))]
    assert [receipt.status for receipt in receipts] == ["erased"] * 3
    assert values_in(next(replaced(home).iterdir()), home) == values_in(saved, home) == ["Oslo"]


def test_a_hold_loses_nothing(saved, memory, cli, home):
    memory.write("tz", "Boulder", namespace="users/alice")
    memory.write("late", "Evidence", subjects=["alice"])
    memory.write("late", "More", namespace="users/bob", subjects=["bob"])
    held = [memory.hold(subject=person, reference=f"CASE-{n}") for n, person in enumerate(("alice", "bob"))]
    assert memory.forget_subject("bob").status == "held"
    before = memory.export(), memory.holds(), memory.cases()
    assert counts(restore(cli, saved)) == {"restored": 1, "kept_for_holds": 4}
    assert (memory.export(), memory.holds(), memory.cases()) == before
    assert [(receipt.status, receipt.count) for receipt in memory.release(held[1])] == [("erased", 2)]
    assert values_in(saved, home) == ["Denver", "Lima"]


def test_redacted_and_rekeyed_records_stay_whole(memory, cli):
    memory.write("card", {"name": "Ann", "phone": "1", "mail": "2"}, namespace="a")
    memory.write("note", "Call Carol Jones", namespace="a")
    memory.write("bystander", "Carol Jones at first", namespace="a")
    memory.write("bystander", "second", namespace="a")
    cli("backup", "saved.db")
    memory.write("late", {"x": 1, "y": 2})
    for key, field, namespace in (("card", "phone", "a"), ("card", "mail", "a"), ("late", "x", ())):
        memory.redact(key, [field], namespace=namespace)
    memory.forget_mentions(["Carol Jones"], namespace="a")
    before = contents(memory, "a")
    assert counts(restore(cli, "saved.db")) == {"kept_redacted": 3, "removed": 1}
    assert (contents(memory), before["a/card"], before["a/bystander"]) == (before, {"name": "Ann"}, "second")


def test_a_sweep_does_not_follow_from_an_undone_renewal(memory, cli, clock):
    memory.write_many([(key, 1) for key in ("renewed", "promoted", "left")], ttl="1d")
    cli("backup", "saved.db")
    memory.renew("renewed", "9d")
    memory.write("promoted", 2)
    memory.renew("promoted", None)
    assert counts(restore(cli, "saved.db")) == {"restored": 3, "renewals_kept": 2, "changes_undone": 1}
    clock.advance(2 * DAY)
    assert (memory.sweep().expired, contents(memory)) == (1, {"promoted": 1, "renewed": 1})


@pytest.mark.parametrize("lose_data", [False, True])
def test_a_mention_in_an_undone_version_is_forgotten(saved, memory, cli, home, lose_data):
    memory.write("tz", "With Carol Jones", namespace="users/bob")
    cli("backup", "newer.db")
    if lose_data:
        lose(home / "data")
    for _ in range(2):
        cli("restore", saved, "--yes", "--finish")
    assert memory.forget_mentions(["Carol Jones"], namespace="users/bob").complete
    assert (values_in(saved.with_name("newer.db"), home), contents(memory)) == (["Denver", "Lima"], EVERYONE)


def test_discarding_the_newer_records_closes_a_case_of_mentions(saved, memory, cli, home):
    memory.write("late", "Call Carol Jones")
    restore(cli, saved)
    assert memory.forget_mentions(["Carol Jones"], everywhere=True).status == "unverified"
    discard = ("restore", "--finish", "--discard-newer", "--json")
    assert (cli(*discard).code, cli(*discard, "--dry-run").json["discarded"], len(memory.cases())) == (2, 1, 1)
    hold = memory.hold(subject="bob", reference="CASE-1")
    assert "legal hold" in cli(*discard, "--yes").err
    memory.release(hold)
    assert (cli(*discard, "--yes").code, memory.cases(), contents(memory)) == (0, [], EVERYONE)
    assert values_in(next(replaced(home).iterdir()), home) == sorted(EVERYONE.values())


def test_a_guards_open_case_goes_on(saved, cli, home, tmp_path):
    store = Journaled(tmp_path / "store")
    store.write("k", "12 Alder Lane, Denver")
    with unghost.Guard(store, home=home, backups=[]) as guard:
        assert guard.forget("k").status == "ghost"
        assert counts(restore(cli, saved)) == {"restored": 3}
        guard.purge()
        assert (guard.cases(), cli("receipts", "--json").out.count('"status": "erased"')) == ([], 1)


# Over lost, damaged or older data


@posix_only
def test_with_the_data_gone_it_claims_no_more_than_it_can_show(saved, memory, cli, home):
    for value in ("With Carol Jones", "Bergen"):
        memory.write("tz", value, namespace="users/bob")
    cli("backup", "newer.db")
    memory.forget_mentions(["Carol Jones"], namespace="users/bob")  # It gives Bob's record a new key.
    memory.forget_subject("alice")
    memory.hold(subject="carol", reference="CASE-1")
    lose(home / "data")
    assert (cli("restore", "newer.db", "--dry-run").code, files(home / "data")) == (0, {})
    ran = cli("restore", "newer.db", "--json")
    assert (ran.code, ran.json["found"], ran.json["pending"], ran.json["ledger_lost"]) == (1, "missing", True, 5)
    assert counts(ran) == {"kept_for_holds": 1, "still_forgotten": 1, "remainders_lost": 1}
    assert (contents(memory), len(memory.holds()), memory.receipts()) == ({"users/carol/tz": "Lima"}, 1, [])
    memory.write("k", 1)
    assert codes(memory.forget("k")) == ["restore-pending"]
    assert (cli("restore", "--finish").code, problems(memory)) == (0, [])


@pytest.fixture
def eventful(saved, memory, home):
    memory.write("card", {"name": "Ann", "phone": "1"})
    memory._home.read(lambda sides: backup.write(sides, saved.with_name("eventful.db")))
    memory.redact("card", ["phone"])
    memory.forget_subject("alice")
    memory.write("late", "Evidence", subjects=["bob"])
    memory.write("tz", "Cusco", namespace="users/carol")
    memory.hold(subject="bob", reference="CASE-1")
    memory.forget_subject("bob")
    memory.close()
    return saved.with_name("eventful.db")


def assert_all_kept(home):
    with unghost.open(home) as memory:
        memory.finish_restore()
        assert contents(memory) == {"card": {"name": "Ann"}, "users/carol/tz": "Lima"}
        assert [line["value"] for line in memory.export(subject="bob")] == ["Evidence", "Oslo"]
        assert [case.status for case in memory.cases()] == ["held"]
        assert [receipt.status for receipt in memory.release(memory.holds()[0].id)] == ["erased"]
        assert (problems(memory), memory.export(subject="bob")) == ([], [])
        return len(memory.receipts())


@pytest.mark.parametrize("table", [table.name for table in dump.TABLES if table is not dump.RECORDS])
@IN_A_FILE
def test_one_ruined_table_costs_no_held_or_redacted_record(eventful, cli, home, table):
    ruin(home, table)
    assert cli("restore", eventful).code == 2
    ran = restore(cli, eventful)
    assert (ran.json["found"], ran.json["pending"]) == ("damaged", True)
    assert bool(ran.json["ledger_lost"]) == (table in ("ledger", "receipts"))
    assert len(list(replaced(home).glob("*/memory.db"))) == 1
    assert_all_kept(home)


@IN_A_FILE
def test_ruined_records_cost_no_receipt_and_the_loss_is_told(eventful, cli, home):
    ruin(home, "records")
    ran = restore(cli, eventful)
    assert counts(ran) == {"restored": 1, "kept_for_holds": 1, "still_forgotten": 1, "remainders_lost": 1}
    with unghost.open(home) as memory:
        assert [receipt.status for receipt in memory.receipts()][:3] == ["erased", "erased", "held"]
        assert [hold.reference for hold in memory.holds()] == ["CASE-1"]


def test_one_damaged_row_is_mended(saved, memory, cli, home):
    sql(home, "UPDATE records SET sealed = ? WHERE slot = (SELECT min(slot) FROM records)", bytes(99))
    assert cli("backup", "flawed.db").code == 0
    assert counts(restore(cli, "flawed.db")) == {"restored": 2, "unreadable": 1}
    assert (restore(cli, saved).code, restore(cli, "flawed.db").code) == (0, 0)
    assert (contents(memory), problems(memory)) == (EVERYONE, [])


@pytest.mark.parametrize("seed", range(6))
@IN_A_FILE
def test_damage_anywhere_leaves_a_home_that_works(eventful, cli, home, seed):
    chance, database = random.Random(seed), home / "data/memory.db"
    used = [at for at, byte in enumerate(database.read_bytes()) if byte and at >= 100]
    for at in chance.sample(used, 6):
        overwrite(database, at, chance.randbytes(chance.choice([1, 1, 40])))
    if seed % 4 == 0:
        os.truncate(database, chance.choice(used))
    assert cli("restore", eventful, "--yes", "--finish").err == ""
    with unghost.open(home) as memory:
        found = contents(memory)
        assert (found.pop("card", {"name": "Ann"}), found) == ({"name": "Ann"}, {"users/carol/tz": "Lima"})
        assert "Oslo" in [line["value"] for line in memory.export(subject="bob")]
        assert problems(memory) == ["cases"]


@pytest.mark.parametrize("opened", [False, True])
def test_a_newer_backup_follows_a_rollback(saved, memory, cli, home, opened):
    old = copy_of(home / "data")
    memory.write("late", 1, namespace="new/place", subjects=["dave"])
    receipt = memory.forget_subject("alice")
    memory.hold(subject="bob", reference="CASE-1")
    before = contents(memory)
    cli("backup", "newer.db")
    memory.close()
    put_back(old, home / "data")
    if opened:
        cli("list")
    assert cli("restore", "newer.db", "--finish").code == 0
    with unghost.open(home) as memory:
        assert (contents(memory), problems(memory), memory.holds()[0].reference) == (before, [], "CASE-1")
        assert memory.receipts() == ([] if opened else [receipt])
        assert memory.forget_namespace("new").count == 1


@pytest.mark.parametrize("branched", [False, True])
def test_a_backup_that_knows_a_forget_destroys_the_revived_key(saved, memory, cli, home, branched):
    old = [copy_of(home / side) for side in ("data", "keys")]
    memory.forget_subject("alice")
    cli("backup", "newer.db")
    memory.close()
    for copy, side in zip(old, ("data", "keys"), strict=True):
        put_back(copy, home / side)
    if branched:
        cli("forget", "nothing")
    restore(cli, "newer.db")
    assert values_in(saved, home) == ["Lima", "Oslo"]


@posix_only
@pytest.mark.parametrize("damaged", [False, True])
def test_a_crash_at_any_point_loses_nothing(eventful, home, damaged):
    def work(folder):
        with restoring.checked(locations.locate(folder, None), eventful, time.time) as source:
            restoring.restore(source, may_undo=True)

    if damaged:
        sql(home, "DELETE FROM state") if on_server("data") else ruin(home, "members")
    for folder, died in each_crash(home, work):
        if on_server("data"):
            swapped = bool(sql(folder, "SELECT 1 FROM state"))
        else:
            swapped = replaced(folder).exists() and (folder / "data/memory.db").exists()
        if died:
            work(folder)
        assert assert_all_kept(folder) >= 4
        assert any("Cusco" in values_in(file, folder) for file in list(replaced(folder).glob("*.db")))
        if damaged and swapped:
            break  # From here on the data is whole, as in the other run.
