"""`forget --from`."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import unghost
from unghost.cli import main

from support import all_bytes, copy_of, exit_code, posix_only, put_back, start_child
from support.faults import failing, watched
from support.journal_store import Journaled
from support.reader import recoverable

PEOPLE = ("007", "rachel", "omar")
RUN = ("forget", "--from", "requests.csv", "--yes")


def requests(*lines, name="requests.csv"):
    Path(name).write_text("\n".join(["subject,reference", *lines]), encoding="utf-8")


def result():
    with open("requests.result.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def statuses(ran):
    return [(row["status"], row["count"], row["earlier"]) for row in ran.json["rows"]]


def receipts(ran):
    return [row["receipt"]["id"] for row in ran.json["rows"]]


@pytest.fixture
def store(cli, home):
    with unghost.open(home) as memory:
        for subject in (*PEOPLE, "7"):
            memory.write_many([(f"{subject}-{n}", f"about {subject}") for n in range(2)], subjects=[subject])
        requests("007,DSR-1", "rachel,DSR-2", "omar,")
        yield memory


def test_a_receipt_a_row_and_no_name_in_any_output(cli, home, store):
    old = copy_of(home / "data")
    requests("007,DSR-1", "rachel,=1;=2", "nobody,DSR-3", "omar,")
    ran = cli(*RUN, "--reference", "BATCH")
    assert (ran.code, "3 erased, 0 held, 0 open, 1 absent" in ran.out) == (0, True)
    assert [line.split()[:2] for line in ran.out.splitlines() if "MATCHED NOTHING" in line] == [["4", "DSR-3"]]
    assert "still holds the names" in ran.err
    assert [(row["row"], row["reference"], row["status"], row["count"]) for row in result()] == [
        ("2", "DSR-1", "erased", "2"),
        ("3", "'=1;'=2", "erased", "2"),
        ("4", "DSR-3", "absent", "0"),
        ("5", "BATCH", "erased", "2"),
    ]
    assert [row["receipt"] for row in result()] == [receipt.id for receipt in store.receipts()]
    assert recoverable(old, home / "keys") == ["about 7"] * 2
    left = (ran.out + ran.err + cli(*RUN, "--json").out).encode() + Path("requests.result.csv").read_bytes()
    assert not any(name in left + all_bytes(home) for name in (b"rachel", b"nobody"))


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["-y", "--subject", "omar"],
        ["-y", ""],
        ["-y", "--idempotency-token", "t"],
        ["-y", "--purge"],
        ["-y", "--from", "requests.csv"],
        ["-y", "--reference", "for omar"],
        ["-y", "--result", "requests.csv"],
        ["-y", "--result", "no/such/folder.csv"],
    ],
)
def test_unclear_or_unconfirmed_it_forgets_nothing(cli, store, arguments):
    before = Path("requests.csv").read_bytes()
    assert cli("forget", "--from", "requests.csv", *arguments).code == 2
    assert (store.receipts(), Path("requests.csv").read_bytes()) == ([], before)


@pytest.mark.parametrize("last", ["1.23E+11,DSR-9", " padded ,DSR-9"])
def test_a_bad_last_row_stops_the_first(cli, store, last):
    store.write("k", "v", subjects=[" padded "])
    requests("rachel,DSR-1", last)
    ran = cli(*RUN)
    assert (ran.code, "Row 3" in ran.err, store.receipts()) == (2, True, [])


def test_a_dry_run_points_at_what_a_spreadsheet_changed(cli, store):
    store.write("k", "v", subjects=["0042"])
    requests("42,", "Rachel,", "omar,", "omar,again")
    plan = cli("forget", "--from", "requests.csv", "--dry-run", "--json").json
    assert (plan["count"], [row["count"] for row in plan["rows"]]) == (2, [0, 0, 2, 2])
    shown = cli("forget", "--from", "requests.csv", "--dry-run").out
    assert ("leading zeros" in shown, "letter case" in shown, "2 matching nothing" in shown) == (True, True, True)
    assert (store.receipts(), list(Path().glob("*result*"))) == ([], [])


def test_repeated_and_overlapping_rows_are_told_from_those_that_match_nothing(cli, store):
    store.write("chat", "both", subjects=["omar", "guest"])
    ran = cli("forget", "--from", "-", "-y", "--json", stdin=b"subject,reference\nomar,A\nomar,A\nomar,B\nguest,C")
    assert [row["status"] for row in ran.json["rows"]] == ["erased", "erased", "absent", "absent"]
    assert [row["note"] for row in ran.json["rows"][2:]] == [
        "The same subject as row 2.",
        "Its records went with an earlier row.",
    ]
    assert (ran.json["count"], ran.json["result"], len(store.receipts())) == (3, None, 3)


def test_a_corrected_file_keeps_the_receipts_of_its_finished_rows(cli, store):
    requests("rachel,DSR-2", "Omar,DSR-3")
    first = cli(*RUN, "--json")
    requests("omar,DSR-3", "rachel,DSR-2")
    second = cli(*RUN, "--json")
    assert (statuses(second), receipts(second)[1]) == ([("erased", 2, False), ("erased", 2, True)], receipts(first)[0])


def test_a_second_run_still_tells_finished_rows_from_unmatched_ones(cli, store):
    requests("7,DSR-X", "nobody,DSR-Y")
    cli(*RUN)
    for again in (cli(*RUN, "--json"), cli(*RUN, "--json", "--dry-run")):
        assert [row["note"] for row in again.json["rows"]] == ["", "MATCHED NOTHING."]


def test_new_data_is_never_answered_with_an_old_receipt(cli, home, store):
    requests("rachel,DSR-2", "omar,", "nobody,")
    seen = set(receipts(cli(*RUN, "--json")))
    for month in range(2):
        for subject in ("rachel", "omar", "nobody"):
            store.write(subject, f"month {month}", subjects=[subject])
        old = copy_of(home / "data")
        ran = cli(*RUN, "--json")
        assert (statuses(ran), seen & set(receipts(ran))) == ([("erased", 1, False)] * 3, set())
        assert recoverable(old, home / "keys") == ["about 007"] * 2 + ["about 7"] * 2
        assert receipts(cli(*RUN, "--json")) == receipts(ran)
        seen |= set(receipts(ran))


@posix_only
def test_nor_is_new_data_that_only_a_backup_has(cli, home, store):
    cli(*RUN)
    before = copy_of(home / "data")
    store.write("new", "only in the backup", subjects=["omar"])
    backup = copy_of(home / "data")
    put_back(before, home / "data")
    assert "only in the backup" in recoverable(backup, home / "keys")
    assert [row["earlier"] for row in cli(*RUN, "--json").json["rows"]] == [True, True, False]
    assert "only in the backup" not in recoverable(backup, home / "keys")


def test_rows_keep_their_receipts_through_a_restore(cli, store):
    store.close()
    cli("backup", "night.db")
    first = cli(*RUN, "--json")
    assert cli("restore", "night.db", "--yes").code == 0
    assert receipts(cli(*RUN, "--json")) == receipts(first)


def test_a_block_that_was_lifted_is_placed_again(cli, store):
    for _ in range(2):
        assert cli(*RUN, "--block").code == 0
        assert cli("write", "k", "v", "--subject", "omar").code == 2
        assert store.unblock(subject="omar")


@posix_only
def test_killed_at_any_step_it_goes_on_with_one_receipt_a_row(cli, home, store, monkeypatch):
    store.close()
    requests("rachel,DSR-2", "omar,")
    template, done = copy_of(home), set()
    for point in range(200):
        put_back(template, home)
        monkeypatch.setattr(sys, "argv", ["unghost", *RUN])
        if exit_code(start_child(lambda point=point: run_until(point))) == 0:
            break
        ran = cli(*RUN, "--json")
        assert (ran.code, [each[:2] for each in statuses(ran)]) == (0, [("erased", 2)] * 2)
        assert [receipt["id"] for receipt in cli("receipts", "--json").json] == receipts(ran)
        done.add(sum(row["earlier"] for row in ran.json["rows"]))
    assert done == {0, 1, 2}


def run_until(point):
    steps = iter(range(10**6))
    with watched(lambda name: next(steps) == point and os.kill(os.getpid(), signal.SIGKILL)), pytest.raises(SystemExit):
        main()


def test_a_failing_disk_leaves_a_result_that_says_how_far_it_got(cli, store):
    with failing("commit", after=2):
        ran = cli(*RUN)
    assert (ran.code, "Stopped after 1 of 3 rows" in ran.err) == (2, True)
    assert [row["status"] for row in result()] == ["erased", "pending", "pending"]
    assert statuses(cli(*RUN, "--json")) == [("erased", 2, True), ("erased", 2, False), ("erased", 2, False)]


def test_held_and_open_rows_are_counted_apart_and_move_on(cli, home, store):
    hold = store.hold(subject="omar", reference="CASE-1")
    old = copy_of(home / "data")
    store.forget("7-0")
    store.close()
    put_back(old, home / "data")
    ran = cli(*RUN, "--json")
    assert (ran.code, ran.json["statuses"]) == (1, {"erased": 0, "hidden": 0, "held": 1, "open": 2, "absent": 0})
    assert receipts(cli(*RUN, "--json")) == receipts(ran)
    cli("restore", "--finish")
    cli("release", hold)
    ran = cli(*RUN, "--json")
    assert (ran.code, statuses(ran)) == (0, [("erased", 2, True)] * 3)


def test_a_write_after_a_held_forget_is_forgotten_too(cli, store):
    store.hold(subject="omar", reference="CASE-1")
    cli(*RUN)
    store.write("new", "later", subjects=["omar"])
    status, _, earlier = statuses(cli(*RUN, "--json"))[2]
    assert (status, earlier, store.read("new")) == ("held", False, None)


def test_a_back_end_is_purged_once_for_all_rows(cli, tmp_path, monkeypatch):
    class Closable(Journaled):
        identity = "journal"

        def close(self):
            pass

    foreign = Closable(tmp_path / "foreign")
    monkeypatch.setattr("unghost.connect", lambda url: foreign)
    for subject in ("rachel-green", "omar-little", "bystander"):
        foreign.write(f"k{len(subject)}", {"about": subject, "text": f"The secret of {subject[::-1]}"})
    requests("rachel-green,DSR-1", "omar-little,DSR-2", "nobody,DSR-3")
    run = (*RUN, "--backend", "journal://", "--no-backups", "--json")
    ran = cli(*run)
    assert (ran.code, [row["status"] for row in ran.json["rows"]]) == (1, ["ghost", "ghost", "absent"])
    ran = cli(*run, "--purge")
    assert (ran.code, foreign.purges, ran.json["count"]) == (0, 1, 2)
    assert statuses(ran) == [("erased", 1, True), ("erased", 1, True), ("absent", 0, True)]
    foreign.write("new", {"about": "omar-little", "text": "Written a month later"})
    assert statuses(cli(*run, "--purge"))[:2] == [("erased", 1, True), ("erased", 1, False)]
    assert [value["about"] for value in foreign.state().values()] == ["bystander"]


@posix_only
def test_on_a_terminal_it_asks_and_shows_progress(cli, store):
    ours, theirs = os.openpty()
    os.write(ours, b"y\n")
    command, shown = [sys.executable, "-m", "unghost", *RUN[:-1]], b""
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(theirs)
        while b"Delete it" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert (child.returncode, b"6 records for good, for 3 rows" in shown, b"3/3" in shown) == (0, True, True)
