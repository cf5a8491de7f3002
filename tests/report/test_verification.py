"""A damaged or restored home never reports more than it can show, and still gets its report."""

from hashlib import sha256

import msgspec
import pytest

from unghost.ledger.receipts import Envelope

from support import DAY, copy_of, posix_only, put_back, sql
from support.faults import failing


@pytest.fixture
def second(memory, home):
    """Of four erased requests, the positions of the second's intent and outcome."""
    for number in range(4):
        memory.write(f"k{number}", "v")
        memory.forget(f"k{number}", reference=f"T-{number}")
    return sql(home, "SELECT intent, position FROM receipts WHERE reference = 'T-1'")[0]


def failed(report):
    return [check.name for check in report.ledger.checks if check.result == "failed"]


def erased(report):
    return [each.reference for each in report.requests if each.outcome == "erased"]


def edit_receipt(home, position, old, new):
    ((stored,),) = sql(home, "SELECT envelope FROM receipts WHERE position = ?", position)
    envelope = msgspec.msgpack.decode(stored, type=Envelope)
    assert old in envelope.payload
    changed = msgspec.structs.replace(envelope, payload=envelope.payload.replace(old, new))
    sql(home, "UPDATE receipts SET envelope = ? WHERE position = ?", msgspec.msgpack.encode(changed), position)


@pytest.mark.parametrize(
    ("damage", "checks"),
    [
        ("UPDATE receipts SET envelope = x'00' WHERE position = {outcome}", ["Signatures"]),
        ("UPDATE receipts SET envelope = 7 WHERE position = {outcome}", ["Signatures"]),
        ("DELETE FROM receipts WHERE position = {outcome}", ["Signatures"]),
        (
            "UPDATE receipts SET envelope = (SELECT envelope FROM receipts WHERE reference = 'T-0') "
            "WHERE position = {outcome}",
            ["Signatures"],
        ),
        ("UPDATE ledger SET body = x'00' WHERE position = {intent}", ["Hash chain"]),
        ("UPDATE ledger SET body = 'text' WHERE position = {outcome}", ["Hash chain", "Signatures"]),
    ],
)
def test_damage_fails_its_own_request_and_no_other(second, home, made, damage, checks):
    sql(home, damage.format(intent=second[0], outcome=second[1]))
    report = made()
    assert (failed(report), erased(report), report.complete) == (checks, ["T-0", "T-2", "T-3"], False)
    assert [(each.reference, each.status) for each in report.requests if each.outcome == "failed"] == [("T-1", None)]
    assert report.request_totals["erased"].records == 3


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM ledger WHERE position = {intent}",
        "DELETE FROM ledger WHERE position = {outcome}",
        "DELETE FROM ledger WHERE position <= {outcome}",
        "UPDATE ledger SET hash = 'text' WHERE position = {outcome}",
        "UPDATE ledger SET hash = x'00', body = 7 WHERE position >= {intent}",
        "DELETE FROM ledger",
    ],
)
def test_a_broken_chain_is_reported(second, home, made, damage):
    sql(home, damage.format(intent=second[0], outcome=second[1]))
    report = made()
    assert "Hash chain" in failed(report)
    assert "T-1" not in erased(report)
    assert [each.reference for each in report.requests] == ["T-0", "T-1", "T-2", "T-3"]


def test_an_entry_rewritten_with_its_hash_is_caught(second, home, made):
    ((body,),) = sql(home, "SELECT body FROM ledger WHERE position = ?", second[0])
    body = body.replace(b"T-1", b"T-9")
    sql(home, "UPDATE ledger SET body = ?, hash = ? WHERE position = ?", body, sha256(body).digest(), second[0])
    report = made()
    assert ("Hash chain" in failed(report), erased(report)) == (True, ["T-0", "T-2", "T-3"])


def test_a_receipt_edited_to_say_erased_is_not_believed(guard, home, made):
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address")
    edit_receipt(home, sql(home, "SELECT max(position) FROM receipts")[0][0], b'"ghost"', b'"erased"')
    sql(home, "UPDATE cases SET open = 0")
    report = made()
    assert ([each.outcome for each in report.requests], failed(report)) == (["failed"], ["Signatures"])


def test_a_case_closed_without_a_receipt_is_not_complete(guard, home, made):
    guard.write("address", "12 Alder Lane, Denver")
    guard.forget("address")
    sql(home, "UPDATE cases SET open = 0")
    report = made()
    assert ([each.outcome for each in report.requests], report.complete) == (["failed"], False)


def test_damage_that_stops_every_change_does_not_stop_the_report(second, memory, home, made):
    memory.write("k", "v")
    with failing("write"):
        memory.forget("k", reference="T-4")
    sql(home, "UPDATE ledger SET body = x'00' WHERE position = (SELECT max(intent) FROM cases)")
    report = made()
    assert "Reading the home" in failed(report)
    assert [each.outcome for each in report.requests] == [*["erased"] * 4, "failed"]


@posix_only
def test_a_restore_shows_while_pending_and_its_loss_for_good(second, memory, home, clock, made, tmp_path):
    memory.write_many([("a", "v"), ("b", "v")])
    backup = copy_of(home / "data")
    ((last,),) = sql(home, "SELECT max(position) FROM ledger")
    clock.sleep(DAY)
    memory.forget("a", reference="T-lost")
    put_back(backup, home / "data")
    memory.forget("b", reference="T-later")
    report = made()
    assert (report.ledger.restore_pending, failed(report), report.complete) == (True, ["Restore"], False)
    assert [(each.reference, each.outcome) for each in report.requests[4:]] == [("T-later", "open")]
    memory.finish_restore()
    report = made()
    assert (failed(report), erased(report)[4:], report.complete) == ([], ["T-later"], True)
    (warning,) = [check.detail for check in report.ledger.checks if check.result == "warning"]
    assert f"lost at least ledger entry {last + 1}, made after 2027-01-15 08:00 UTC" in warning
    assert "lost part of the ledger" in (tmp_path / "report.html").read_text()


@posix_only
def test_an_older_keyring_is_a_warning(memory, home, made):
    memory.write("k", "v")
    older = copy_of(home / "keys")
    memory.forget("k")
    put_back(older, home / "keys")
    assert [check.name for check in made().ledger.checks if check.result == "warning"] == ["Older keyring"]


@posix_only
def test_a_held_forget_that_a_restore_lost_is_still_held(memory, home, made):
    memory.write_many([("a", "v"), ("b", "v")], subjects=["ann"])
    backup = copy_of(home / "data")
    hold = memory.hold(subject="ann", reference="LEGAL-1")
    memory.forget_subject("ann", reference="T-1")
    put_back(backup, home / "data")
    memory.finish_restore()
    report = made()
    assert [(each.operation, each.outcome, each.records) for each in report.requests] == [("held-over", "held", 2)]
    assert [(each.id, each.reference) for each in report.holds] == [(hold, None)]
    memory.release(hold)
    report = made()
    assert (report.request_totals["erased"].records, report.time_to_erasure) == (2, None)


def test_receipts_from_before_a_rotation_verify(second, cli, made):
    before = made().ledger.signer
    assert cli("keys", "rotate").code == 0
    report = made()
    assert (failed(report), len(erased(report)), report.ledger.signer == before) == ([], 4, False)


@posix_only
def test_an_abandoned_mirror_is_a_warning(memory, cli, made, tmp_path):
    assert cli("keys", "mirror", tmp_path / "mirror").code == 0
    (tmp_path / "mirror").rename(tmp_path / "unplugged")
    assert cli("keys", "drop", "1", "--gone").code == 0
    assert [check.name for check in made().ledger.checks if check.result == "warning"] == ["Abandoned mirror"]


@posix_only
def test_lost_keys_are_a_warning_and_no_erasure(memory, home, cli, made):
    older = copy_of(home / "keys")
    memory.write_many([("a", "v"), ("b", "v")])
    put_back(older, home / "keys")
    assert cli("keys", "accept-loss", "--yes").code == 0
    report = made()
    assert ("Lost keys" in [check.name for check in report.ledger.checks], erased(report)) == (True, [])


@posix_only
def test_a_restore_that_keeps_the_newer_ledger_loses_no_request(second, memory, cli, made, tmp_path):
    memory.write_many([("a", "v"), ("b", "v")])
    assert cli("backup", tmp_path / "backup").code == 0
    memory.forget("a", reference="T-4")
    assert cli("restore", tmp_path / "backup", "--yes").code == 0
    report = made()
    assert erased(report) == ["T-0", "T-1", "T-2", "T-3", "T-4"]
    assert {check.result for check in report.ledger.checks} == {"passed"}
