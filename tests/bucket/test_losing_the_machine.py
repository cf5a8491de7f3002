"""What a bucket is for, and how little it is asked."""

import logging
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest

import unghost
from unghost import KeyringError, admin

from support import DAY, bucket, codes, contents, copy_of, exit_code, posix_only, problems, put_back, start_child
from support.stores.langgraph_postgres import wait_for

pytestmark = posix_only


def test_a_new_machine_has_everyone_but_her(place, cli, tmp_path):
    here, there = (("--home", home, "--keys", place.keys) for home in (place.home, tmp_path / "new"))
    for name in ("alice", "bob", "carol"):
        cli("write", "city", f"{name} lives here", "--ns", f"users/{name}", "--subject", name, *here)
    cli("backup", "monday.db", *here)
    (tmp_path / "receipt.json").write_text(cli("forget", "--subject", "alice", "--yes", "--json", *here).out)
    shutil.rmtree(place.home)

    assert "unghost restore" in cli("write", "k", "v", *there).err
    assert "1 of the backup still forgotten" in cli("restore", "monday.db", *there).out
    assert cli("restore", "--finish", *there).code == 0
    with unghost.open(tmp_path / "new", keys=place.keys) as memory:
        assert contents(memory) == {"users/bob/city": "bob lives here", "users/carol/city": "carol lives here"}
        assert problems(memory) == []
        assert memory.forget_subject("bob").status == "erased"
    assert cli("verify", "receipt.json", "--require", "erased", *there).code == 0


def test_a_case_that_was_lost_with_the_machine_is_opened_again(place, clock, tmp_path):
    with place.open("snapshots=7d", clock=clock) as memory:
        memory.write("k", "secret", subjects=["alice"])
        admin.backup(place.home, tmp_path / "monday.db", keys=place.keys)
        assert memory.forget_subject("alice").status == "ghost"
    shutil.rmtree(place.home)
    admin.restore(place.home, tmp_path / "monday.db", keys=place.keys)
    clock.now = time.time()
    with place.open(clock=clock) as memory:
        memory.finish_restore()
        assert [codes(case) for case in memory.cases()] == [["backup-retained"]]
        assert memory.forget_subject("alice").status == "ghost"
        clock.advance(8 * DAY)
        assert [receipt.status for receipt in memory.sweep().receipts] == ["erased", "erased"]


def test_so_is_one_that_waited_for_a_setting(place, filled, proxy, tmp_path):
    admin.backup(place.home, tmp_path / "monday.db", keys=place.keys)
    with proxy.answering("GET", "?replication", bucket.error(403, "AccessDenied")):
        assert filled.forget("a").status == "unverified"
        filled.close()
        shutil.rmtree(place.home)
        admin.restore(place.home, tmp_path / "monday.db", keys=place.keys)
        with place.open() as memory:
            memory.finish_restore()
            assert codes(memory.forget("a")) == ["backups-unknown"]


def test_a_record_whose_writer_died_is_found_in_a_newer_backup(place, cli):
    at = ("--keys", place.keys)
    cli("write", "b", "bystander", *at)
    cli("backup", "monday.db", *at)
    assert exit_code(start_child(lambda: (place.open().write("k", "secret"), os._exit(0)))) == 0
    cli("backup", "tuesday.db", *at)
    shutil.rmtree(place.home)
    cli("restore", "monday.db", "--finish", *at)
    assert cli("forget", "k", "--json", *at).json["status"] == "erased"
    cli("restore", "tuesday.db", "--yes", *at)
    with place.open() as memory:
        assert contents(memory) == {"b": "bystander"}


def test_the_old_machine_serves_nothing_that_the_new_one_forgot(place, proxy, monkeypatch, tmp_path):
    bucket.use(proxy.port, monkeypatch, trust=0.4, takeover=0.5, linger=0)
    with place.open() as old:
        old.write("a", "secret")
        shutil.copytree(place.home, tmp_path / "new")
        assert old.read("a")
        with unghost.open(tmp_path / "new", keys=place.keys) as new:
            assert new.forget("a").status == "erased"
            assert old.read("a") is None


@pytest.mark.parametrize("part", ["data", "."])
def test_a_copy_that_lacks_only_a_write_still_finds_its_key(place, part, tmp_path):
    with place.open() as memory:
        memory.write("a", 1)
    older = shutil.copytree(place.home / part, tmp_path / "older")
    with place.open() as memory:
        memory.write("later", "secret")
    newer = copy_of(place.home / "data")
    shutil.copytree(older, place.home / part, dirs_exist_ok=True)  # In place, so every file keeps its inode.
    with place.open() as memory:
        assert memory.forget("later").status == "erased"
    put_back(newer, place.home / "data")
    with place.open() as memory:
        assert contents(memory) == {"a": 1}


@pytest.mark.parametrize("data", ["sqlite", "postgres"])
def test_an_ordinary_write_and_a_warm_read_ask_the_bucket_nothing(place, proxy, monkeypatch, request, data):
    bucket.use(proxy.port, monkeypatch, trust=3600, labels=3600)
    home = place.home if data == "sqlite" else f"{request.getfixturevalue('postgres').dsn}?schema=b{place.bucket[7:]}"
    with unghost.open(home, keys=place.keys) as memory:
        memory.write("first", 0, namespace="users/alice", subjects=["alice"])
        memory.read("first", namespace="users/alice")
        proxy.requests.clear()
        for number in range(20):
            memory.write(str(number), number, namespace="users/alice", subjects=["alice"])
            assert memory.read(str(number), namespace="users/alice") == number
        assert proxy.requests == []


def test_nor_does_a_read_after_a_pause(place, proxy, monkeypatch):
    from unghost.keyring.bucket.client import Bucket

    bucket.use(proxy.port, monkeypatch, trust=1.0)
    with place.open() as memory:
        memory.write("k", 1)
        before = len(heads := memory._home._storage.keyring.lock._readings)
        proxy.requests.clear()
        wait_for(lambda: sum(each.is_a("GET", "head") for each in proxy.requests) > 2 and len(heads) > before)
        with mock.patch.object(Bucket, "read", side_effect=KeyringError("It is away.")):
            assert memory.read("k") == 1


def test_a_program_that_never_closes_sends_its_labels_as_it_ends(place):
    program = "import sys, unghost; memory = unghost.open(sys.argv[1], keys=sys.argv[2]); memory.write('k', 1)"
    subprocess.run([sys.executable, "-c", program, place.home, place.keys], check=True)
    assert any(place.objects.slot(0)[40:])


def test_no_key_reaches_a_debug_log(place, caplog):
    with caplog.at_level(logging.DEBUG), place.open() as memory:
        memory.write("k", 1)
        memory.forget("k")
    assert "PutObject" in caplog.text
    secrets = place.objects.read("head")["root_key"], place.objects.read("signing")["private"]
    assert not any(each in caplog.text for each in (*secrets, place.objects.read("pages/0")["slots"][-400:-300]))


def test_a_key_folder_that_came_back_with_a_copy_of_the_home_earns_no_erased(place, cli):
    cli("write", "a", "secret")
    before = copy_of(place.home / "keys")
    cli("move", "--to-keys", place.keys)
    put_back(before, place.home / "keys")
    with place.open() as memory:
        assert codes(memory.forget("a")) == ["key-retained"]
        assert "stray keyring" in problems(memory)
        shutil.rmtree(place.home / "keys")
        assert [receipt.status for receipt in memory.sweep().receipts] == ["erased"]


def test_a_hold_outlives_a_rollback_of_the_bucket(place):
    with place.open() as memory:
        memory.write("k", "hers")
    earlier = place.objects.dump()
    with place.open() as memory:
        memory.hold(key="k")
    place.objects.load(earlier)
    with place.open() as memory:
        assert (len(memory.holds()), memory.forget("k").status) == (1, "held")
