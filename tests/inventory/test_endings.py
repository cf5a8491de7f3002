"""Every case can end: backups age out, a hosted server does what it may, and the rest is waived."""

import json
from contextlib import closing

import pytest

import unghost
from unghost import admin
from unghost.testing import FakeClock

from support import codes
from support.estate import estate, rows, secret, sql

DAY = 86400


def swept(made, clock, **options):
    with made.open(clock=clock) as stores:
        return [receipt.status for receipt in stores.sweep(**options).receipts if receipt.stores]


def test_backups_that_are_kept_for_a_time_close_the_case_when_they_have_aged_out(made):
    made, clock = made("tickets", "traces"), FakeClock()
    made.write(tickets={"backups": "35d"})
    assert made.forget("u1041", clock, purge=False).status == "ghost"
    clock.sleep(10 * DAY)  # Backups of these days still have her, so they do not count.
    waiting = made.forget("u1041", clock)
    assert (codes(waiting), rows(waiting)["traces"]) == (["backup-retained"], ("erased", 2))
    assert waiting.stores[0].declared == ("backups are kept for 35 days",)
    with made.open(clock=clock) as stores:
        assert secret("u1041", "tickets")[:30] not in made.in_home()
        with pytest.raises(unghost.InvalidInput, match="ghost"):
            stores.waive(stores.memory.cases()[0].id, reason="It takes too long")
    clock.sleep(35 * DAY - 60)
    assert swept(made, clock, purge=True) == []
    clock.sleep(120)
    assert swept(made, clock) == ["erased"]
    assert "u1041" not in made.in_home()


def test_a_waiver_closes_an_unverified_case_and_destroys_its_witnesses(made, cli):
    made = made("tickets", "traces")
    made.write(tickets={"backups": None})
    first = made.forget("u1041", reference="DSR-7")
    assert "u1041" in made.in_home()
    for case, reason, problem in [
        ("DSR-8", "Why", "No open case"),
        ("DSR-7", " ", "empty"),
        ("DSR-7", "For U1041", "name"),
    ]:
        assert problem in cli("waive", case, "--reason", reason).err
    ran = cli("waive", "DSR-7", "--reason", "The vendor will not say", "--json")
    assert (ran.code, ran.json["status"], ran.json["complete"], ran.json["supersedes"]) == (0, "waived", True, first.id)
    assert (ran.json["waiver"], "eras" in ran.json["summary"]) == ("The vendor will not say", False)
    assert [each["status"] for each in ran.json["stores"]] == ["waived", "erased", "absent"]
    assert (cli("cases").code, cli("verify", "-", "--require", "erased", stdin=ran.out.encode()).code) == (0, 1)
    assert "u1041" not in made.in_home()
    edited = json.dumps(ran.json | {"waiver": "Another reason"})
    assert "Invalid" in cli("verify", "-", stdin=edited.encode()).out


def test_a_standing_reason_waits_for_the_purge_and_covers_only_its_own_store(made):
    made = made("traces", "tickets")
    made.write(traces={"backups": None, "waiver": "The log service keeps copies"}, tickets={"backups": None})
    assert rows(made.forget("u1041", purge=False))["traces"] == ("unverified", 2)
    second = made.forget("u1041")
    assert (second.status, rows(second)["traces"], rows(second)["tickets"]) == (
        "unverified",
        ("waived", 2),
        ("unverified", 2),
    )
    made.write(traces={"backups": None, "waiver": "The log service keeps copies"})
    third = made.forget("u1041")
    assert (third.status, third.waiver) == ("waived", "traces: The log service keeps copies")


def test_a_guards_own_case_is_waived_and_reopens_when_the_record_is_back(made, home):
    made = made("notes")
    database = made.data / "notes.db"
    saved = sql(database, "SELECT * FROM store WHERE prefix = 'notes.u1041'")
    with (
        closing(unghost.connect(f"langgraph+sqlite://{database}")) as backend,
        unghost.Guard(backend, home=home) as guard,
    ):
        assert guard.forget_namespace("notes/u1041", purge=True).status == "unverified"
        assert guard.forget("fact-0", namespace="notes/u1041", reference="DSR-8").status == "unverified"
        waived = admin.waive(home, guard.cases()[0].id[:8], reason="Nobody knows of its backups")
        assert (waived.status, [case.reference for case in guard.cases()], guard.sweep()) == ("waived", ["DSR-8"], [])
        sql(database, ("INSERT INTO store VALUES (?, ?, ?, ?, ?, ?, ?)", saved[1]))
        assert [(each.status, each.supersedes) for each in guard.sweep()] == [("ghost", waived.id)]
        assert backend.read("fact-1", namespace=("notes", "u1041"))


def test_a_case_of_the_homes_own_is_waived(cluster_home):
    keys = cluster_home.keys.partition("?")[0]  # Nothing is said of snapshots.
    with unghost.open(cluster_home.home, keys=keys) as memory:
        memory.write("k", "A value")
        assert memory.forget("k", reference="DSR-7").status == "unverified"
        receipt = admin.waive(cluster_home.home, "DSR-7", reason="The provider will not say", keys=keys)
        assert (receipt.status, receipt.count, memory.cases(), memory.sweep().receipts) == ("waived", 1, [], ())


def test_the_home_is_a_row_like_any_other_when_its_keys_have_snapshots(made, cluster_home):
    made, clock = made("traces"), FakeClock()
    keys = f"{cluster_home.keys.partition('?')[0]}?snapshots=7d"
    with unghost.Stores(made.file, home=cluster_home.home, keys=keys, clock=clock) as stores:
        stores.memory.write("k", "A value", subjects=["u1041"])
        receipt = stores.forget_subject("u1041", purge=True)
        assert (codes(receipt), rows(receipt)["home"], len(stores.memory.cases())) == (
            ["backup-retained"],
            ("ghost", 1),
            1,
        )
        clock.sleep(8 * DAY)
        assert [(each.status, each.count) for each in stores.sweep().receipts] == [("erased", 3)]


def test_on_a_hosted_postgresql_the_owner_does_all_that_it_may(tmp_path):
    with estate(tmp_path, ("crm", "chats")) as made:
        made.fill("u1041", "u2000")
        server, clock = made.postgres, FakeClock()
        server.sql("CREATE USER app; CREATE TABLE audit AS SELECT body FROM messages WHERE user_id = 'u1041'; ANALYZE")
        for table in ("messages", "checkpoints", "checkpoint_blobs", "checkpoint_writes", "audit"):
            server.sql(f"ALTER TABLE {table} OWNER TO app")
        server.sql("REVOKE EXECUTE ON FUNCTION pg_control_system(), pg_current_wal_flush_lsn() FROM PUBLIC")
        server.sql("SELECT pg_create_physical_replication_slot('the_providers')")
        hosted = {name: {"url": made.entries[name]["url"].replace("postgres@", "app@")} for name in made.names}
        made.write(crm=hosted["crm"], chats=hosted["chats"] | {"waiver": "The provider's contract covers its disks"})
        with made.open() as stores:
            assert [(each.ok, each.best) for each in stores.doctor()] == [(True, "unverified"), (True, "waived")]

        first = made.forget("u1041", clock, reference="DSR-7")
        assert rows(first) == {"crm": ("ghost", 2), "chats": ("waived", 2), "home": ("absent", 0)}
        assert "the table audit" in first.signals[0].reason
        server.sql("DROP TABLE audit")
        second = made.forget("u1041", clock, reference="DSR-7")
        assert (second.status, codes(second)) == ("unverified", ["scan-inconclusive"])
        for said in ("files of crm cannot be read", "the WAL and the old statistics", "the_providers"):
            assert said in second.signals[0].reason
        assert ("crm", "purge, in part") in [(check.copy, check.how) for check in second.checked]
        server.sql("CHECKPOINT")
        for table in ("messages", "checkpoint_blobs"):
            ((path,),) = server.sql("SELECT pg_relation_filepath(%s)", table)
            assert [each in (server.folder / path).read_bytes() for each in (b"ubaeb", b"ucaaa")] == [False, True]
        assert "ubaeb" not in repr(
            server.sql("SELECT histogram_bounds::text FROM pg_stats WHERE tablename = 'messages'")
        )
        with made.open(clock=clock) as stores:
            assert stores.waive("DSR-7", reason="The provider gives no access").status == "waived"
