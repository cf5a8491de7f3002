"""Lineage, redaction, mentions, holds and export, from the command line."""

import json
from pathlib import Path

import pytest

import unghost

from support import copy_of
from support.journal_store import Journaled
from support.reader import recoverable

PROFILE = {"phone": "555 0142 998", "address": {"street": "Elm", "city": "Oslo"}}


@pytest.fixture
def alice(home):
    with unghost.open(home) as memory:
        profile = memory.write("profile", PROFILE, namespace="u/alice", subjects=["alice"])
        memory.write("chat", "Ring Marguerite on 555-0142-998", namespace="u/alice", subjects=["alice"])
        memory.write("summary", "Lives in Oslo", namespace="u/alice", derived_from=[profile])
        memory.write("chat", "Marguerite is Grüße", namespace="u/bob", subjects=["bob"])


def stored(cli):
    return {"/".join([*r["namespace"][1:], r["key"]]): r["value"] for r in cli("list", "--json").json}


def test_a_source_is_named_by_key_or_by_id(cli, alice):
    root = cli("write", "root", "r", "--json").json
    assert cli("write", "a", "1", "--ns", "u/alice", "--derived-from", "summary").code == 0
    assert cli("write", "b", "2", "--ns", "u/x", "--derived-from", "root", "--source-ns", "/").code == 0
    assert cli("write", "c", "3", "--derived-from", f"{root['id']}:{root['version']}").code == 0
    assert cli("forget", "root", "-y", "--json").json["count"] == 3
    assert cli("forget", "--subject", "alice", "-y", "--json").json["count"] == 4
    for gone in ("root", f"{root['id']}:1"):
        assert cli("write", "d", "4", "--derived-from", gone).code == 2
    assert list(stored(cli)) == ["bob/chat"]


def test_a_dry_run_says_what_would_go_and_why(cli, alice):
    cli("hold", "summary", "--ns", "u/alice", "--reference", "CASE-1")
    shown = cli("forget", "profile", "--ns", "u/alice", "--dry-run").out
    assert ("derived from u/alice/profile; held" in shown, "Would forget 2 records." in shown) == (True, True)
    plan = cli("forget", "profile", "--ns", "u/alice", "--dry-run", "--json").json
    source, summary = plan["steps"]
    assert (summary["key"], summary["derived_from"], summary["held"]) == ("summary", source["id"], True)
    assert (len(plan["records"]), len(stored(cli))) == (2, 4)


def test_a_long_dry_run_is_cut_short_except_as_json(cli):
    cli(
        "import",
        "-",
        "--ns",
        "n",
        stdin="\n".join(json.dumps({"key": f"k{n}", "value": n}) for n in range(50)).encode(),
    )
    shown = cli("forget", "--ns", "n", "--dry-run").out
    assert (shown.count("matches"), "30 more" in shown) == (20, True)
    assert len(cli("forget", "--ns", "n", "--dry-run", "--json").json["steps"]) == 50


def test_redact(cli, home, alice):
    old, command = copy_of(home / "data"), ("redact", "profile", "phone", "address.street", "--ns", "u/alice")
    assert "Would redact 1 record and forget 1 record." in cli(*command, "--dry-run").out
    assert (cli(*command).code, stored(cli)["alice/profile"]) == (2, PROFILE)
    ran = cli(*command, "-y", "--reference", "DSR-1", "--json")
    assert (ran.code, ran.json["status"], ran.json["count"], ran.json["reference"]) == (0, "erased", 2, "DSR-1")
    assert (stored(cli)["alice/profile"], "alice/summary" in stored(cli)) == ({"address": {"city": "Oslo"}}, False)
    assert "Elm" not in str(recoverable(old, home / "keys"))
    assert "--ns" in cli("redact", "profile", "phone").err


def test_mentions_from_standard_input_stay_in_their_scope(cli, alice):
    texts = "marguerite\r\n\r\n5550142998\r\n".encode("utf-8-sig")
    ran = cli("forget", "--mentions", "-", "--subject", "alice", "-y", "--json", stdin=texts)
    assert (ran.code, ran.json["status"], ran.json["count"]) == (0, "erased", 3)
    left = stored(cli)
    assert (left.pop("bob/chat"), left["alice/chat"].startswith("Ring ")) == ("Marguerite is Grüße", True)
    assert ("Marguerite" in str(left), "0142" in str(left)) == (False, False)


def test_mentions_whole_and_near_misses(cli, alice):
    cli("write", "close", "All the Marguerites", "--ns", "u/carol")
    command = ("forget", "--mentions", "Marguerite", "--everywhere", "--whole")
    assert len(cli(*command, "--dry-run", "--json").json["near_misses"]) == 1
    ran = cli(*command, "-y")
    assert (ran.code, "Near misses" in ran.err, "u/carol/close" in ran.err) == (0, True, True)
    assert list(stored(cli)) == ["alice/profile", "alice/summary", "carol/close"]


def test_a_short_mention_needs_leave(cli, alice):
    command = ("forget", "--mentions", "is", "--ns", "u/bob", "--json")
    assert (cli(*command).code, cli(*command, "--allow-short").json["count"]) == (2, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        "forget -y --mentions Marguerite",
        "forget --mentions Marguerite --everywhere",
        "forget -y --mentions Marguerite --everywhere --ns u/bob",
        "forget -y --mentions Marguerite --everywhere --max-records 1",
        "forget -y chat --mentions Marguerite --ns u/bob",
        "forget -y --mentions Marguerite --ns u/bob --block",
        "forget -y --mentions Marguerite --ns u/bob --backend nothing://",
        "forget -y --mentions - --everywhere",
        "forget -y --ns u/bob --whole",
        "forget -y --ns u/bob --max-records 1",
        "forget -y --ns u/bob --result r.csv",
        "write k v --source-ns u/bob",
        "redact profile --ns u/alice",
        "hold --subject alice",
        "hold --reference CASE-1",
        "hold --subject alice --ns u/alice --reference CASE-1",
        "hold --subject alice --reference alice",
        "release unknown",
    ],
)
def test_what_is_unclear_changes_nothing(cli, alice, memory, arguments):
    before = memory.records()
    assert (cli(*arguments.split()).code, memory.records(), memory.holds()) == (2, before, [])


def test_hold_export_and_release(cli, home, alice, tmp_path):
    placed = cli("hold", "--subject", "alice", "--reference", "CASE-1", "--json")
    [listed] = cli("holds", "--json").json
    assert (listed["id"], listed["covers"], listed["reference"]) == (placed.json["id"], "subject", "CASE-1")
    assert (listed["id"] in cli("holds").out, placed.err) == (True, "")
    ran = cli("forget", "--subject", "alice", "-y", "--json")
    assert (ran.code, ran.json["status"]) == (1, "held")

    exported = cli("export")
    assert [json.loads(line).get("held") for line in exported.out.splitlines()] == [True, True, True, None]
    assert ("plaintext" in exported.err, "3 of them held" in exported.err) == (True, True)
    Path("all.jsonl").write_text(exported.out, encoding="utf-8")
    other = ("--home", tmp_path / "other")
    assert "Skipped 3 lines" in cli("import", "all.jsonl", *other).out
    assert cli("export", *other).out == cli("export", "--subject", "bob").out

    old = copy_of(home / "data")
    ran = cli("release", listed["id"])
    assert (ran.code, ran.out.startswith("erased"), "finished 1 request. 0 cases open" in ran.out) == (0, True, True)
    assert recoverable(old, home / "keys") == ["Marguerite is Grüße"]
    assert (cli("export", "--subject", "alice").code, cli("holds").out) == (1, "No holds.\n")


def test_a_hold_on_a_name_with_no_records_says_so(cli, alice):
    assert "spelling" in cli("hold", "--subject", "Alice", "--reference", "CASE-1").err


@pytest.mark.parametrize("at_once", [True, False])
def test_a_hold_binds_a_back_end_until_release_and_sweep(cli, alice, tmp_path, monkeypatch, at_once):
    foreign = Journaled(tmp_path / "foreign")
    foreign.identity, foreign.close = "journal", lambda: None
    monkeypatch.setattr("unghost.connect", lambda url: foreign)
    foreign.write("k", {"about": "carol-king", "text": "A secret of some length"})
    backend = ("--backend", "journal://", "--purge", "--no-backups", "--json")
    hold = cli("hold", "--subject", "carol-king", "--reference", "CASE-1", "--json").json["id"]
    assert cli("forget", "--subject", "carol-king", *backend).json["status"] == "held"
    if not at_once:
        ran = cli("release", hold)
        assert (ran.code, "sweep --backend" in ran.err) == (1, True)
    assert foreign.state()
    ran = cli("release", hold, *backend)
    assert (ran.code, [receipt["status"] for receipt in ran.json["receipts"]]) == (0, ["erased"])
    assert foreign.log.read_text() == ""
