"""Tickets, the stores that a request covered, what was only declared, and waivers."""

import csv
import json

import pytest

import unghost
from unghost import admin
from unghost.ledger.receipts import Check
from unghost.report import coverage, write

from support import sql
from support.journal_store import Journaled


def counts(report):
    return {outcome: total.forgets for outcome, total in report.request_totals.items() if total.forgets}


def test_a_ticket_is_only_as_complete_as_its_worst_request(memory, guard, made):
    memory.write_many([("a", 1), ("b", 2), ("c", 3), ("d", 4)])
    memory.write("draft", 1, namespace="drafts")
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address", reference="T-1")
    memory.forget("a", reference="T-2")
    memory.forget("b", reference="T-1")
    memory.forget("a", reference="T-2")
    memory.forget("draft", namespace="drafts", reference="T-3")
    memory.forget("c", reference="T-3")
    memory.forget("d")
    report = made()
    tickets = [(each.reference, each.outcome, each.records) for each in report.tickets]
    assert tickets == [("T-1", "open", 2), ("T-2", "erased", 1), ("T-3", "hidden", 2)]
    assert report.tickets[0].requests == (report.requests[0].position, report.requests[2].position)


def test_a_plain_receipt_says_what_it_covered_and_what_was_declared(memory, guard, made):
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address", purge=True)
    memory.forget("key")
    guard.forget("nothing")
    guarded, own, absent = made().requests
    assert absent.covered == ("Journaled",)
    assert guarded.covered == ("Journaled",)
    assert guarded.declared == ("backups of Journaled: there are no backups",)
    assert own.covered == ("home",)
    assert own.declared == ()


@pytest.mark.parametrize(
    ("result", "is_declared"),
    [("declared as none", True), ("1 declared gone by the owner", True), ("not declared", False)],
)
def test_the_homes_own_declarations_count(result, is_declared):
    assert bool(coverage.telling((Check("a copy", "not read", result),))) is is_declared


def test_a_waiver_is_counted_apart_and_never_timed(memory, home, clock, made, tmp_path):
    with unghost.Guard(Journaled(tmp_path / "store"), home=home, clock=clock) as guard:
        guard.write("address", "12 Alder Lane, Denver")
        guard.forget("address", reference="T-1", purge=True)
    memory.write("key", "v")
    admin.waive(home, "T-1", reason="=No list of backups")
    report = made()
    assert counts(report) == {"waived": 1}
    assert report.time_to_erasure is None
    assert report.requests[0].waivers == ("=No list of backups",)
    assert "Closed, with waivers" in (tmp_path / "report.html").read_text(encoding="utf-8")
    write(memory, tmp_path / "r.csv")
    assert "'=No list of backups" in (tmp_path / "r.csv").read_text(encoding="utf-8")


def test_a_reopened_case_is_open_before_it_has_a_new_receipt(guard, home, made):
    guard.write("address", "12 Alder Lane, Denver")
    assert guard.forget("address", reference="T-1", purge=True).status == "erased"
    sql(home, "UPDATE cases SET open = 1")
    report = made()
    (request,) = report.requests
    assert (request.outcome, request.status, request.receipt) == ("open", "quarantined", None)
    assert request.reopened
    assert report.time_to_erasure is None
    assert not report.complete


def test_a_request_across_stores_counts_once_with_its_rows(across, made):
    report = made()
    assert counts(report) == {"erased": 1}
    (request,) = report.requests
    rows = [(row.name, row.status, row.count, row.declared) for row in request.stores]
    no_backups = ("there are no backups",)
    assert rows == [
        ("tickets", "erased", 2, no_backups),
        ("traces", "erased", 2, no_backups),
        ("home", "erased", 1, ()),
    ]
    assert request.declared == ()
    assert report.request_totals["erased"].records == 5


def test_json_and_csv_have_the_tickets_and_the_rows(across, memory, tmp_path):
    write(memory, tmp_path / "r.json")
    write(memory, tmp_path / "r.csv")
    document = json.loads((tmp_path / "r.json").read_bytes())
    assert [(each["reference"], each["outcome"]) for each in document["tickets"]] == [("T-across", "erased")]
    assert document["requests"][0]["stores"][0]["declared"] == ["there are no backups"]
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["reference"] == "T-across"]
    assert [(row["kind"], row["stores"], row["records"], row["declared"]) for row in rows] == [
        ("ticket", "", "5", ""),
        ("request", "tickets; traces; home", "5", "tickets: there are no backups; traces: there are no backups"),
        ("store", "tickets", "2", "there are no backups"),
        ("store", "traces", "2", "there are no backups"),
        ("store", "home", "1", ""),
    ]


def test_records_that_come_back_reopen_the_ticket(across, made):
    across.fill("zq-cat", names=["traces"])
    with across.open() as stores:
        stores.sweep()
    report = made()
    assert [each.outcome for each in report.tickets] == ["open"]
    assert report.requests[0].reopened
    assert report.time_to_erasure is None


@pytest.mark.parametrize(
    ("damage", "outcome"),
    [
        ("DELETE FROM receipts WHERE intent = {part}", "failed"),
        ("UPDATE ledger SET body = x'00' WHERE position = {part}", "failed"),
        ("INSERT INTO cases VALUES ({part}, 1, 0, 0)", "open"),
    ],
)
def test_the_homes_share_is_no_request_but_its_trouble_shows(across, home, made, damage, outcome):
    ((part,),) = sql(home, "SELECT position FROM ledger WHERE CAST(body AS TEXT) LIKE '%part_of%'")
    sql(home, damage.format(part=part))
    report = made()
    assert [(each.reference, each.outcome) for each in report.requests] == [("T-across", outcome)]
    assert not report.complete
