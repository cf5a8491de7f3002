"""One request over every store of a stores file."""

import csv
import json
import sqlite3
import uuid
from contextlib import closing

import pytest

import unghost
from unghost.backends.sql.adapter import Rows

from support import cautions, codes
from support.estate import EVERY, GREETING, chat, email, rows, secret, session, sql, sqlite_saver

ANN = ["--subject", "u1041", "--id", "email=u1041@example.com", "--stores", "stores.toml"]


def test_one_command_closes_a_request_over_stores_that_their_own_clients_filled(made, cli):
    estate = made(*EVERY)
    for person in ("u1041", "u10410"):
        cli("write", "note", secret(person, "home"), "--ns", f"users/{person}", "--subject", person)
    others = {person: estate.counts(person) for person in ("u10410", "u2000")}
    assert all(estate.counts("u1041").values())
    assert estate.left_of("u1041") == set(EVERY)

    planned = cli("forget", *ANN, "--dry-run", "--json").json
    expected = dict.fromkeys(EVERY, 2) | {"sessions": 1, "home": 1}
    assert {each["name"]: each["count"] for each in planned["stores"]} == expected
    exported = cli("export", *ANN)
    assert {json.loads(line)["store"] for line in exported.out.splitlines()} == set(expected)
    assert [name for name in (*EVERY, "home") if secret("u1041", name)[:-8] not in exported.out] == []
    assert "u10410" not in exported.out

    ran = cli("forget", *ANN, "--reference", "DSR-7", "--purge", "--yes", "--json")
    assert (ran.code, ran.json["status"], ran.json["count"]) == (0, "erased", 18)
    assert {each["name"]: (each["status"], each["count"]) for each in ran.json["stores"]} == {
        name: ("erased", count) for name, count in expected.items()
    }
    assert "cautions" not in ran.json
    assert [each["id"] for each in cli("receipts", "--json").json] == [ran.json["id"]]
    verified = cli("verify", "-", "--require", "erased", "--strict", "--json", stdin=ran.out.encode())
    assert verified.code == 0
    assert "u1041" not in verified.out

    assert not any(estate.counts("u1041").values())
    assert estate.left_of("u1041") == set()
    assert b"u1041@" not in estate.bytes_of()
    assert {person: estate.counts(person) for person in others} == others
    assert estate.left_of("u10410") >= set(EVERY) - {"cache"}  # Redis has compressed its files.
    assert cli("read", "note", "--ns", "users/u10410").code == 0


def test_a_row_of_a_receipt_cannot_be_edited(made):
    estate = made("traces")
    shown = json.loads(estate.forget("u1041", purge=False).to_json())
    shown["stores"][0]["status"] = "erased"
    with estate.open() as stores, pytest.raises(unghost.InvalidReceipt, match="'stores'"):
        unghost.verify_receipt(json.dumps(shown), stores.memory.public_key())


def test_running_it_again_continues_it_and_then_repeats_its_receipt(made):
    estate = made("threads", "traces")
    first = estate.forget("u1041", reference="DSR-7", purge=False)
    assert rows(first) == {"threads": ("ghost", 2), "traces": ("unverified", 2), "home": ("absent", 0)}
    second = estate.forget("u1041", reference="DSR-7")
    assert (second.status, second.count, second.supersedes) == ("erased", 4, first.id)
    assert estate.forget("u1041", reference="DSR-7").id == second.id
    estate.fill("u1041", numbers=[5], names=["traces"])
    later = estate.forget("u1041", reference="DSR-7")
    assert (later.status, later.count, later.supersedes) == ("erased", 1, None)


def test_running_it_again_looks_again_and_a_backup_that_turns_up_reopens_it(made, tmp_path):
    estate = made("tickets")
    (tmp_path / "dumps").mkdir()
    old = (estate.data / "tickets.db").read_bytes()
    estate.write(tickets={"backups": ["dumps"]})
    first = estate.forget("u1041")
    (tmp_path / "dumps/monday.db").write_bytes(old)
    again = estate.forget("u1041")
    assert (first.status, again.status, again.supersedes) == ("erased", "ghost", first.id)
    with estate.open() as stores:
        assert [case.status for case in stores.memory.cases()] == ["ghost"]
        (tmp_path / "dumps/monday.db").unlink()
        assert [(each.status, each.count) for each in stores.sweep(purge=True).receipts] == [("erased", 2)]


def test_a_store_that_is_down_leaves_its_row_open_and_a_sweep_finishes_it(made, cli):
    estate = made("cache", "tickets")
    estate.redis.process.terminate()  # A kill can lose the writes that wait for the last second's sync.
    estate.redis.process.wait()
    estate.redis.stop()
    assert "cache cannot be asked" in cli("forget", *ANN, "--dry-run").out
    assert cli("export", *ANN).code == 2
    ran = cli("forget", *ANN, "--purge", "--yes", "--json")
    assert (ran.code, [each["status"] for each in ran.json["stores"]]) == (1, ["quarantined", "erased", "absent"])
    assert "cautions" not in ran.json
    assert cli("waive", cli("cases", "--json").json[0]["id"], "--reason", "It is down").code == 2
    assert cli("sweep", "--stores", "stores.toml").code == 1
    with estate.redis:
        assert estate.counts("u1041")["cache"] == 2
        swept = cli("sweep", "--stores", "stores.toml", "--purge", "--json")
        assert (swept.code, [(each["status"], each["count"]) for each in swept.json["receipts"]]) == (
            0,
            [("erased", 4)],
        )
        assert (estate.counts("u1041"), estate.counts("u10410")["cache"]) == ({"cache": 0, "tickets": 0}, 2)


def test_a_store_that_fails_while_it_is_listed_does_not_stop_the_rest(made, monkeypatch):
    estate = made("threads", "traces")
    with monkeypatch.context() as patch:
        patch.setattr(Rows, "traces", lambda *_: 1 / 0)
        assert rows(estate.forget("u1041")) == {
            "threads": ("quarantined", 0),
            "traces": ("erased", 2),
            "home": ("absent", 0),
        }
    assert estate.forget("u1041").status == "erased"


def test_a_store_that_is_gone_for_good_is_retired_and_then_waived(made, cli):
    estate = made("tickets", "traces")
    assert estate.forget("u1041", reference="DSR-7", purge=False).status == "ghost"
    assert cli("sweep", "--stores", "stores.toml", "--retire", "tickets").code == 2  # It still answers.
    (estate.data / "tickets.db").unlink()
    cli("sweep", "--stores", "stores.toml", "--retire", "tickets", "--purge")
    waived = cli("waive", "DSR-7", "--reason", "The disk was destroyed", "--json").json
    assert [each["status"] for each in waived["stores"]] == ["waived", "erased", "absent"]


def test_residue_is_named_by_store_table_and_backup_file(made, tmp_path):
    estate = made("tickets")
    database = estate.data / "tickets.db"
    sql(database, "CREATE TABLE audit_log AS SELECT body FROM tickets")
    (tmp_path / "dumps/old").mkdir(parents=True)
    for name in ("old/monday.db", "export-U1041.db"):
        (tmp_path / "dumps" / name).write_bytes(database.read_bytes())
    estate.write(tickets={"backups": ["dumps"]})
    receipt = estate.forget("u1041")
    reasons = {signal.code: signal.reason for signal in receipt.signals}
    assert "tickets (rows of the table audit_log, which no entry covers)" in reasons["residue"]
    assert "backup 1 of tickets (the file old/monday.db)" in reasons["backup-retained"]
    assert "a file that is named after the person" in reasons["backup-retained"]
    assert "u1041" not in repr(receipt._statement).lower()


def test_a_table_of_nobodys_texts_is_no_residue(made):
    estate = made("tickets")
    product = "A desk lamp with a brass foot and a green shade"
    sql(
        estate.data / "tickets.db",
        ("INSERT INTO tickets VALUES (NULL, ?, ?, 'Premium plan')", [email("u1041"), product]),
        "CREATE TABLE plans AS SELECT 'Premium plan' AS name",
        ("CREATE TABLE products AS SELECT ? AS name", [product]),
    )
    first = estate.forget("u1041")
    assert (first.status, "products" in first.signals[0].reason, "plans" in first.signals[0].reason) == (
        "ghost",
        True,
        False,
    )
    estate.write(tickets={"ordinary_tables": ["products"]})
    second = estate.forget("u1041")
    assert (second.status, "products" in second.stores[0].declared[-1]) == ("erased", True)


def test_two_stores_in_one_file_excuse_each_others_bystanders(made):
    estate = made("threads", people=["u1041"])
    session(estate.data / "threads.db", "u2000", "Hi")
    estate.names += ("sessions",)
    estate.write(sessions={"url": f"openai-sessions+sqlite://{estate.data}/threads.db"})
    receipt = estate.forget("u1041")  # Only the session has the greeting now.
    assert rows(receipt) == {"threads": ("erased", 2), "sessions": ("absent", 0), "home": ("absent", 0)}
    assert cautions(receipt) == {"nothing-in-store": 1}
    assert session(estate.data / "threads.db", "u2000") == ["Hi", GREETING]


def test_rows_that_the_application_deleted_earlier_are_found_by_the_id(made):
    estate = made("tickets")
    sql(estate.data / "tickets.db", ("DELETE FROM tickets WHERE sender = ?", [email("u1041")]))
    assert estate.forget("u1041", purge=False).status == "ghost"
    assert (estate.forget("u1041").status, estate.left_of("u1041")) == ("erased", set())
    assert (estate.forget("u7777").status, estate.forget("u7777").cautions) == ("absent", ())
    # It is only the start of another's address. Without a purge, a row that has lost its header may hide hers.
    unpurged = estate.forget("u8888", ids={"email": "u2000@example.co"}, purge=False)
    assert (unpurged.status, cautions(unpurged)) == ("absent", {"not-searched": 1})
    assert estate.forget("u8888", ids={"email": "u2000@example.co"}).cautions == ()


def test_cautions_of_the_stores_are_in_the_dry_run_and_in_the_receipt(made):
    estate = made("threads", "sessions")
    with sqlite_saver(estate.data / "threads.db") as saver:
        chat(saver, "together", "u1041", "Shall we meet?")
        chat(saver, "together", "u2000", "Gladly.")
        chat(saver, "anonymous", None, "What time is it?")
    session(estate.data / "sessions.db", "U1041", "Hello")
    expected = {"unattributed": 1, "shared": 1, "similar-name": 1}
    assert cautions(estate.forget("u1041", dry_run=True)) == expected
    assert cautions(estate.forget("u1041")) == expected
    assert session(estate.data / "sessions.db", "U1041") == ["Hello", GREETING]


def test_a_field_that_no_record_has_is_never_absent(made):
    estate = made("threads", "traces")
    estate.write(threads={"field": "userid"}, traces={"field": "usr"})
    receipt = estate.forget("u1041")
    assert [status for status, _ in rows(receipt).values()] == ["unverified", "unverified", "absent"]
    estate.write()
    assert (estate.forget("u1041").status, estate.left_of("u1041")) == ("erased", set())


@pytest.mark.parametrize("subject", ["*", "u104?", "u1041*", "[u]1041", "u104%", "u104_", "' OR 1=1 --", "u1041\\"])
def test_an_id_is_text_in_every_store(made, subject):
    estate = made("cache", "sessions", "tickets", "notes", people=["u1041"])
    before = estate.counts("u1041")
    assert estate.forget(subject, ids={"email": subject}, purge=False).count == 0
    assert estate.counts("u1041") == before


def test_patterns_match_the_id_whole_wherever_it_stands(made):
    estate = made("cache", people=[])
    hers = ["chat-u1041-a", "chat-u1041-b", "eu:7:u1041", "{u1041}:cart"]
    theirs = [key.replace("u1041", other) for key in hers for other in ("u10410", "xu1041")]
    estate.redis.client.mset({key: f"The value number {n} is this one" for n, key in enumerate([*hers, *theirs])})
    estate.redis.client.set("chat-u1041-old", "It was deleted before the request")
    estate.redis.client.delete("chat-u1041-old")
    estate.write(cache={"keys": ["chat-{id}-*", "*:{id}", "{{{id}}}:cart"]})
    assert (estate.forget("u1041").status, b"before the request" in estate.bytes_of()) == ("erased", False)
    assert sorted(key.decode() for key in estate.redis.client.keys("*")) == sorted(theirs)


@pytest.mark.parametrize("knows_her", ["traces", "notes", "sessions"])
def test_a_pattern_spares_the_keys_of_a_longer_id_that_some_store_knows(made, knows_her):
    estate = made("cache", knows_her, people=[])
    estate.fill("annie", "annie-marie", names=[knows_her])
    estate.redis.client.mset({f"chat-{name}-1": secret(name, "cache") for name in ("annie", "annie-marie")})
    estate.write(cache={"keys": ["chat-{id}-*"]})
    with estate.open() as stores:
        assert [item["key"] for item in stores.export("annie") if item["store"] == "cache"] == ["chat-annie-1"]
    assert rows(estate.forget("annie"))["cache"] == ("erased", 1)
    assert estate.redis.client.keys("*") == [b"chat-annie-marie-1"]


def test_a_key_that_was_deleted_earlier_is_found_by_its_pattern(made):
    estate = made("cache", people=[])
    for key in ("chat-u1041-old", "chat-u20000-old"):
        estate.redis.client.set(key, "It was deleted before the request")
        estate.redis.client.delete(key)
    estate.write(cache={"keys": ["chat-{id}-*"]})
    assert estate.forget("u2000", purge=False).status == "absent"
    assert estate.forget("u1041", purge=False).status == "ghost"


def test_a_legal_hold_keeps_its_subject_in_every_store_and_nobody_else(made, cli):
    estate = made("notes", "tickets", "sessions")
    cli("write", "note", "Her own", "--subject", "u1041")
    hold = cli("hold", "--subject", "u1041", "--reference", "CASE-1", "--json").json["id"]
    before = estate.counts("u1041")
    assert estate.forget("u2000").status == "erased"
    assert {status for status, _ in rows(estate.forget("u1041")).values()} == {"held"}
    assert (estate.counts("u1041"), len(cli("cases", "--json").json)) == (before, 1)
    released = cli("release", hold, "--json")
    assert (released.code, released.json["receipts"]) == (1, [])
    swept = cli("sweep", "--stores", "stores.toml", "--json")
    assert (swept.code, [(each["status"], each["count"]) for each in swept.json["receipts"]]) == (0, [("erased", 6)])
    assert estate.left_of("u1041") == set()


def test_the_home_loses_the_subject_and_an_email_address_but_no_other_kind_of_id(made, memory):
    estate = made("traces")
    for subject in ("u1041", "u1041@example.com", "77"):
        memory.write(subject[::-1], "A note", subjects=[subject])
    receipt = estate.forget("u1041", ids={"email": "u1041@example.com", "customer": "77"})
    assert (rows(receipt)["home"], [record.key for record in memory.records()]) == (("erased", 2), ["77"])


def test_a_person_who_was_only_in_other_stores_stays_out_of_a_later_import(made, memory, tmp_path):
    made("traces").forget("u1041")
    (tmp_path / "old.jsonl").write_text('{"key": "k", "value": 1, "subjects": ["u1041"]}')
    assert memory.import_file(tmp_path / "old.jsonl").skipped == 1


def test_a_sheet_shares_one_purge_and_takes_ids_from_its_columns(made, cli, monkeypatch, tmp_path):
    estate = made("tickets", "threads")
    lines = ["Subject;EMAIL;reference", "u1041;u1041@example.com;DSR-1", "u2000;u2000@example.com;DSR-2", "u9;;DSR-3"]
    (tmp_path / "asked.csv").write_text("\r\n".join(lines), "utf-8-sig")
    purges, purge = [], Rows.purge
    monkeypatch.setattr(Rows, "purge", lambda self: purges.append(self.name) or purge(self))
    command = ["forget", "--from", "asked.csv", "--stores", "stores.toml", "--purge"]
    assert [row["count"] for row in cli(*command, "--dry-run", "--json").json["rows"]] == [4, 4, 0]
    assert cli(*command).code == 2
    ran = cli(*command, "--yes", "--json")
    assert (ran.code, [row["status"] for row in ran.json["rows"]], len(purges)) == (
        0,
        ["erased", "erased", "absent"],
        2,
    )
    assert (estate.left_of("u1041"), estate.left_of("u2000"), estate.counts("u10410")["tickets"]) == (set(), set(), 2)
    assert cli(*command, "--yes").code == 0
    with (tmp_path / "asked.result.csv").open(encoding="utf-8-sig") as result:
        assert [(row["status"], row["earlier"]) for row in csv.DictReader(result)][:2] == [("erased", "yes")] * 2


def test_a_sheet_that_is_run_again_does_not_take_what_a_person_stored_since(made, cli, tmp_path):
    estate = made("traces")
    (tmp_path / "asked.csv").write_text("subject,reference\nu1041,DSR-1\n")
    command = ["forget", "--from", "asked.csv", "--stores", "stores.toml", "--purge", "--yes"]
    assert cli(*command).code == 0
    estate.fill("u1041", numbers=[5])
    ran = cli(*command)
    assert (ran.code, "DSR-1 is closed" in ran.err, "same command again" in ran.err) == (2, True, False)
    assert estate.counts("u1041") == {"traces": 1}


def test_a_uuid_is_found_as_the_store_spells_it(made):
    hers, his = uuid.UUID(int=0xABC << 99), uuid.UUID(int=0xABD << 99)
    estate = made("traces", people=[hers.hex, str(hers).upper(), his.hex])
    assert rows(estate.forget(str(hers)))["traces"] == ("erased", 4)
    assert estate.counts(his.hex) == {"traces": 2}


def test_a_number_in_a_column_of_people_that_no_entry_covers_is_residue(made):
    estate = made("tickets", people=[])
    sql(
        estate.data / "tickets.db",
        "DROP TABLE tickets",
        "CREATE TABLE tickets (sender INTEGER, body TEXT)",
        "CREATE TABLE notes (user_id INTEGER, body TEXT)",
        "CREATE TABLE stock (pieces INTEGER)",
        *(f"INSERT INTO tickets VALUES ({each}, '{secret(str(each), 'tickets')}')" for each in (1041, 2000)),
        "INSERT INTO notes VALUES (1041, 'Hers')",
        "INSERT INTO stock VALUES (2000)",
    )
    estate.write(tickets={"value": None})
    hers, his = estate.forget("1041"), estate.forget("2000")
    assert (hers.status, his.status) == ("ghost", "erased")
    assert "rows of the table notes, which no entry covers" in hers.signals[0].reason


def test_a_key_that_may_be_of_a_longer_id_stays_and_keeps_the_request_open(made):
    estate = made("sessions", people=["ann_1", "ann_lee_1"])
    estate.write(sessions={"keys": ["{id}_*"]})
    receipt = estate.forget("ann")
    assert (receipt.status, "may be of a longer id" in receipt.signals[0].reason) == ("unverified", True)
    assert [estate.counts(each)["sessions"] for each in ("ann_1", "ann_lee_1")] == [0, 4]


@pytest.mark.parametrize(
    ("people", "left", "status"),
    [
        (["u1041", "u10410"], b"\x08\xb3u1041\x01\x1f", "erased"),
        (["u1041", "u10410"], b"\x08\xb3u1041\x01\x1f \x01\xa5u1041\x01", "ghost"),
        (["u1041", "u2000"], b"\x08\xb3u1041\x01\x1f", "ghost"),
    ],
)
def test_what_compression_cut_from_a_bystanders_id_is_not_hers(made, tmp_path, people, left, status):
    estate = made("traces", people=people)
    (tmp_path / "dumps").mkdir()
    (tmp_path / "dumps/statistics").write_bytes(bytes(20) + left + bytes(20))
    estate.write(traces={"backups": ["dumps"]})
    assert estate.forget("u1041").status == status


def test_an_export_marks_a_conversation_that_is_another_persons_too(made, cli):
    estate = made("threads")
    with sqlite_saver(estate.data / "threads.db") as saver:
        for person in ("u2000", "u1041"):
            chat(saver, "team", person, secret(person, "team"))
    ran = cli("export", "--subject", "u1041", "--stores", "stores.toml")
    assert [each["key"] for each in map(json.loads, ran.out.splitlines()) if each.get("shared")] == ["team"]
    assert "another person has a part in 1 of them" in ran.err


def test_one_refused_delete_keeps_nobody_else_of_the_batch_waiting(made):
    estate = made("tickets")
    sql(
        estate.data / "tickets.db",
        "CREATE TABLE invoices (ticket REFERENCES tickets)",
        "INSERT INTO invoices VALUES (1)",
    )
    with estate.open() as stores:
        asked = [{"subject": each, "ids": {"email": email(each)}} for each in ("u1041", "u2000")]
        hers, his = stores.forget_subjects(asked, purge=True, max_wait_ms=0)
    assert (hers.status, his.status) == ("quarantined", "erased")
    assert "A foreign key forbids the delete while there is 1 row of the table invoices" in hers.signals[0].reason


def test_a_purge_that_a_reader_holds_up_leaves_only_that_row_open(made, monkeypatch):
    estate = made("threads", "tickets")
    monkeypatch.setattr("unghost.backends.sqlite_file.BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(estate.data / "threads.db")) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM checkpoints").fetchone()
        receipt = estate.forget("u1041")
    assert rows(receipt) == {"threads": ("ghost", 2), "tickets": ("erased", 2), "home": ("absent", 0)}
    assert "scan-inconclusive" in codes(receipt)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--subject", "u1041"], "needs {email}"),
        (["--subject", "u1041", "--id", "email="], "NAME=VALUE"),
        (["--subject", "u1041", "--id", "id=7"], "the subject's own"),
        (["--subject", "u1041", "--id", "email=a@b.org", "--reference", "for a@b.org"], "ticket number"),
        (["--subject", "u1041", "--id", "email=a@b.org", "--also", "7"], "three letters"),
        (["--subject", "a.b", "--id", "email=a@b.org"], "'notes' cannot have this id"),
        (["--subject", "u1041", "--no-backups"], "takes no --backend or --backup"),
        (["--ns", "notes/u1041"], "either --subject or --from"),
        (["--subject", "u1041", "--block"], "either --subject or --from"),
    ],
)
def test_a_request_that_some_store_cannot_take_changes_nothing(made, cli, arguments, problem):
    estate = made("notes", "tickets", people=["u1041"])
    ran = cli("forget", "--stores", "stores.toml", "--yes", *arguments)
    assert (ran.code, problem in ran.err) == (2, True)
    assert estate.counts("u1041") == {"notes": 2, "tickets": 2}
