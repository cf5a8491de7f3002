"""A restore is noticed, and a person who returns is left alone."""

import json
import shutil
import time

import pytest

from support import cautions
from support.estate import GREETING, ON_DISK, email, secret, session, sql

SWEEP = ["sweep", "--stores", "stores.toml"]


class Copy:
    def __init__(self, estate):
        self._estate, self._copy = estate, shutil.copytree(estate.data, estate.folder / "copy")

    def restore(self):
        shutil.rmtree(self._estate.data)
        shutil.copytree(self._copy, self._estate.data)


def sweep(estate, **options):
    with estate.open() as stores:
        return stores.sweep(**options)


def test_a_sweep_reopens_the_request_and_erases_again_only_when_told(made, cli):
    estate = made(*ON_DISK)
    copy, before = Copy(estate), estate.counts("u1041")
    first = estate.forget("u1041", reference="DSR-7")
    assert "u1041" not in estate.in_home()
    assert cli(*SWEEP).code == 0
    (estate.folder / "first.json").write_text(first.to_json())
    verify = ["verify", str(estate.folder / "first.json"), "--home", str(estate.home), "--require", "erased", "--json"]
    assert cli(*verify).code == 0
    copy.restore()

    noticed = cli(*SWEEP, "--purge", "--json")
    [receipt] = noticed.json["receipts"]
    assert (noticed.code, receipt["status"], receipt["supersedes"], receipt["reference"]) == (
        1,
        "ghost",
        first.id,
        "DSR-7",
    )
    assert [each["status"] for each in receipt["stores"]] == ["ghost"] * len(ON_DISK) + ["absent"]
    assert estate.counts("u1041") == before
    outdated = cli(*verify)
    assert (outdated.code, outdated.json["in_ledger"]) == (1, "reopened")
    again = cli(*SWEEP)
    assert (again.code, "--erase-restored" in again.out) == (1, True)
    assert cli("waive", "DSR-7", "--reason", "Never mind").code == 2

    [last] = cli(*SWEEP, "--erase-restored", "--purge", "--json").json["receipts"]
    assert (last["status"], last["count"], last["cautions"][0]["code"]) == ("erased", first.count, "restored")
    assert (estate.left_of("u1041"), estate.counts("u10410")) == (set(), before)
    assert "u1041" not in estate.in_home()
    assert cli(*SWEEP).code == 0


def test_a_person_who_returns_under_the_same_names_is_left_alone(made):
    estate = made(*ON_DISK, "cache")
    estate.forget("u1041")
    for name in estate.names:
        estate.add(
            name, [("u1041", number, f"Since her return she has said thing {number} in {name}") for number in (0, 1)]
        )
    before = estate.counts("u1041")
    result = sweep(estate, erase_restored=True, purge=True)
    assert (result.receipts, result.cases, result.restored, result.newer) == ((), (), 0, 11)
    assert estate.counts("u1041") == before


def test_the_same_words_in_a_new_conversation_are_no_restore(made):
    estate = made("threads", "sessions")
    estate.forget("u1041")
    assert sweep(estate.fill("u1041")).restored == 0


def test_rows_and_lines_that_she_wrote_after_a_restore_stay(made):
    estate = made("tickets", "traces", "notes")
    copy = Copy(estate)
    estate.forget("u1041")
    copy.restore()
    time.sleep(1.1)  # LangGraph's store dates its items to the second.
    estate.fill("u1041", numbers=[7])
    result = sweep(estate, erase_restored=True, purge=True)
    assert ([each.status for each in result.receipts], result.restored, result.newer) == (["erased"], 6, 3)
    assert (estate.counts("u1041"), estate.left_of("u1041")) == (dict.fromkeys(estate.names, 1), set())
    assert estate.left_of("u1041", numbers=[7]) == set(estate.names)


def test_an_older_backup_is_noticed_though_the_request_saw_other_versions(made):
    estate = made("notes", "sessions", "threads")
    copy = Copy(estate)
    time.sleep(1.1)
    estate.add("notes", [("u1041", 0, "It has been changed since the backup")])
    sql(estate.data / "notes.db", "DELETE FROM store WHERE prefix = 'notes.u1041' AND key = 'fact-1'")
    session(estate.data / "sessions.db", "u1041", "One more turn")
    estate.add("threads", [("u1041", 0, "One more turn")])
    estate.forget("u1041")
    copy.restore()
    assert sweep(estate, erase_restored=True, purge=True).restored == 5
    assert estate.left_of("u1041") == set()


def test_a_list_that_was_restored_and_has_gone_on_is_noticed_by_its_texts(made):
    estate = made("cache")
    key, client = "message_store:u1041:s0", estate.redis.client
    client.lpush(key, json.dumps({"data": {"content": "A second text that only she has written"}}))
    saved = client.dump(key)
    estate.forget("u1041")
    client.restore(key, 0, saved)
    client.lpush(key, "A later message")
    client.lpush("message_store:u1041:s1", json.dumps({"data": {"content": GREETING}}))
    [receipt] = sweep(estate, erase_restored=True, purge=True).receipts
    assert client.keys("message_store:u1041:*") == [b"message_store:u1041:s1"]
    # Nothing dates that one, and it has the name of an erased record in a store that was restored.
    assert (receipt.status, "may be an earlier version" in receipt.signals[0].reason) == ("unverified", True)
    assert estate.forget("u1041").status == "erased"


def test_a_row_that_was_deleted_before_the_request_is_dated_by_its_serial(made):
    estate = made("tickets", people=[])
    database = estate.data / "tickets.db"
    sql(
        database,
        "DROP TABLE tickets",
        "CREATE TABLE tickets (id INTEGER PRIMARY KEY AUTOINCREMENT, sender, body, state)",
    )
    estate.fill("u1041", "u2000")
    copy = Copy(estate)
    sql(database, "DELETE FROM tickets WHERE id = 1", "UPDATE tickets SET body = 'It has been edited' WHERE id = 3")
    estate.forget("u1041")
    copy.restore()
    estate.fill("u1041", numbers=[7])
    sweep(estate, erase_restored=True, purge=True)
    assert sql(database, ("SELECT body FROM tickets WHERE sender = ?", [email("u1041")])) == [
        (secret("u1041", "tickets", 7),)
    ]


@pytest.mark.parametrize("settings", [{"backups": None, "waiver": "Nobody knows of its backups"}, {"backups": "35d"}])
def test_a_request_that_was_waived_or_still_waits_is_reopened_too(made, settings):
    estate = made("tickets")
    estate.write(tickets=settings)
    copy = Copy(estate)
    estate.forget("u1041")
    copy.restore()
    [receipt] = sweep(estate).receipts
    assert (receipt.status, receipt.signals[0].code, cautions(receipt)) == ("ghost", "readable", {"restored": 1})


def test_a_legal_hold_keeps_restored_rows(made):
    estate = made("traces")
    copy = Copy(estate)
    estate.forget("u1041")
    copy.restore()
    estate.fill("u1041", numbers=[7])
    with estate.open() as stores:
        stores.memory.hold(subject="u1041")
        assert [each.status for each in stores.sweep(erase_restored=True, purge=True).receipts] == ["held"]
    assert estate.counts("u1041") == {"traces": 3}


def test_a_store_that_cannot_be_looked_at_fails_the_sweep(made, cli):
    estate = made("tickets")
    estate.forget("u1041")
    (estate.data / "tickets.db").unlink()
    ran = cli(*SWEEP)
    assert (ran.code, "tickets could not be asked" in ran.out) == (1, True)


def test_an_earlier_version_of_her_row_is_known_by_its_serial_unless_it_is_dated_later(made):
    estate, path = made("tickets", people=[]), "tickets.db"
    table = "CREATE TABLE tickets (id INTEGER PRIMARY KEY AUTOINCREMENT, sender TEXT, logins INTEGER, created_at TEXT)"
    put = "REPLACE INTO tickets VALUES (1, 'u1041@example.com', ?, ?)"
    sql(estate.data / path, "DROP TABLE tickets", table, (put, [5, None]))
    assert estate.forget("u1041").status == "erased"
    sql(estate.data / path, (put, [1, "2099-01-01T10:00:00Z"]))
    assert (sweep(estate).restored, sweep(estate).newer) == (0, 1)
    sql(estate.data / path, (put, [4, None]))
    assert sweep(estate).restored == 1


@pytest.mark.parametrize(
    ("moment", "restored"), [("2020-11-01T10:00:00Z", 1), (1604224800000, 1), ("2099-11-01 10:00:00", 0), (None, 0)]
)
def test_a_line_that_the_request_never_saw_is_dated_by_its_own_time(made, moment, restored):
    estate = made("traces")
    estate.forget("u1041")
    (estate.traces / "old.jsonl").write_text(json.dumps({"ts": moment, "user": "u1041", "input": "Other words"}))
    result = sweep(estate)
    assert (result.restored, result.newer) == (restored, 1 - restored)
