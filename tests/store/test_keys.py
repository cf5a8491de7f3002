"""Rotating the signing key, accepting a loss, and what `doctor` and `cases` say."""

import base64
import os
import shutil
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

import unghost
from unghost.cli.keys import COMMANDS
from unghost.keyring import places
from unghost.store import locations
from unghost.store.key_admin import rotation

from support import DAY, ROOT, all_bytes, contents, copy_of, exists, posix_only, problems, put_back, set_policy
from support.crashes import each_crash
from support.reader import recoverable
from support.sides import needs_folder, remote

MIRRORS = needs_folder("keys", "only a key folder has mirrors")


def private_key(home):
    """As it is stored, and as a key."""
    if secrets := remote(home / "keys"):
        stored = secrets.read("signing")["private"].encode()
        return stored, Ed25519PrivateKey.from_private_bytes(base64.b64decode(stored))
    stored = (home / "keys/signing-key.pem").read_bytes()
    return stored, load_pem_private_key(stored, None)


def erase(memory):
    memory.write("k", 1)
    return memory.forget("k")


def finding(memory, check):
    return next(each for each in memory.doctor() if each.check == check)


def test_after_a_rotation_every_receipt_verifies(cli, home, memory):
    first, old_public = erase(memory), memory.public_key()
    old_private, _ = private_key(home)
    assert old_private in all_bytes(home)
    assert cli("keys", "rotate").code == 0
    second, pem = erase(memory), memory.public_key()  # It was open all along.
    assert [unghost.verify_receipt(each, pem) for each in (first, second)] == memory.receipts()
    with pytest.raises(unghost.InvalidReceipt):
        unghost.verify_receipt(second, old_public)
    _, private = private_key(home)
    assert load_pem_public_key(pem.encode()) == private.public_key()
    assert (cli("pubkey").out, old_private in all_bytes(home), problems(memory)) == (pem, False, [])
    told = [cli("verify", "-", "--json", stdin=each.to_json().encode()).json for each in (first, second)]
    assert [(each["valid"], each["earlier_key"]) for each in told] == [(True, True), (True, False)]


@posix_only
def test_data_from_before_a_rotation_opens(cli, home, memory):
    receipt, old = erase(memory), copy_of(home / "data")
    cli("keys", "rotate")
    put_back(old, home / "data")
    memory.finish_restore()
    assert (memory.receipts(), problems(memory)) == ([receipt], [])


@posix_only
@MIRRORS
def test_a_rotation_reaches_a_mirror_when_it_is_back(cli, home, memory):
    cli("keys", "mirror", "mirror")
    old = (home / "keys/signing-key.pem").read_bytes()
    os.rename("mirror", "away")
    ran = cli("keys", "rotate")
    assert (ran.code, "key mirror 1 is away" in ran.out) == (1, True)
    os.rename("away", "mirror")
    assert cli("keys", "list", "--keys", "mirror").code == 0  # The newer key wins, also from this side.
    assert Path("mirror/signing-key.pem").read_bytes() == (home / "keys/signing-key.pem").read_bytes() != old
    assert cli("keys", "rotate").code == 0
    assert cli("pubkey", "--keys", "mirror").out == memory.public_key()
    assert Path("mirror/signing-key.pem").read_bytes() == (home / "keys/signing-key.pem").read_bytes()


@posix_only
def test_a_rotation_survives_a_crash(home):
    def rotate(home):
        rotation.rotate(locations.locate(home, None), time.time)

    with unghost.open(home) as memory:
        erase(memory)
    seen = set()
    for crashed, _ in each_crash(home, rotate):
        with unghost.open(crashed) as memory:
            erase(memory)
            seen.add(tuple(problems(memory)))
            rotate(crashed)
            assert (len(memory.receipts()), problems(memory)) == (2, [])
    assert seen == {(), ("signing key",)}


@needs_folder("keys", "the key folder as the first releases left it")
def test_a_released_home_outlives_its_signing_key(cli, home):
    with unghost.open(home) as memory:
        receipt = erase(memory)
    next((home / "keys").glob("public-*")).unlink()  # As the first releases left it.
    unghost.open(home).close()
    (home / "keys/signing-key.pem").unlink()
    assert "unghost keys rotate" in cli("list").err
    assert cli("keys", "rotate").code == 0
    with unghost.open(home) as memory:
        assert (memory.receipts(), problems(memory)) == ([receipt], [])


@posix_only
def test_a_key_folder_from_before_a_rotation(cli, home, memory):
    erase(memory)
    old = copy_of(home / "keys")
    cli("keys", "rotate")
    erase(memory)
    put_back(old, home / "keys")
    assert problems(memory) == ["signing key", "receipts"]
    assert "1 public key" in cli("keys", "accept-loss").out
    assert [cli("keys", *step).code for step in (["accept-loss", "--yes"], ["rotate"])] == [0, 0]
    assert (len(memory.receipts()), problems(memory)) == (2, [])


def test_accepting_an_older_keyring(cli, home):
    with unghost.open(home) as memory:
        memory.write_many([("kept", 1), ("forgotten", "secret"), ("moved", 2)])
        first, old = copy_of(home / "data"), copy_of(home / "keys")
        memory.forget("forgotten")
    with unghost.open(home) as memory:
        memory.write_many([(str(n), n) for n in range(300)], namespace="filler")  # Past the keys made ahead.
        memory.forget_namespace("filler")
        memory.write_many([(str(n), n) for n in range(50)], namespace="late")
        memory.write("moved", 3, subjects=["carol"])
        memory.hold(key="kept")
    backup = copy_of(home / "data")
    put_back(old, home / "keys")
    assert "accept-loss" in cli("list").err
    asked = cli("keys", "accept-loss")
    assert (asked.code, "Would be lost: 51 records" in asked.out, cli("list").code) == (1, True, 2)
    done = cli("keys", "accept-loss", "--yes")
    assert (done.code, "Lost: 51 records" in done.out, "erased" in done.out) == (0, True, False)
    with unghost.open(home) as memory:
        assert (contents(memory), problems(memory), len(memory.receipts())) == ({"kept": 1}, [], 2)
        memory.write("0", "anew", namespace="late", subjects=["carol"])
        assert memory.forget("kept").status == "held"
    assert "secret" not in recoverable(first, home / "keys")
    assert cli("keys", "accept-loss", "--json").json["lost"]["records"] == 0
    put_back(backup, home / "data")
    assert cli("keys", "accept-loss", "--json").json["lost"]["records"] == 51


@MIRRORS
def test_doctor_advises_a_mirror_without_failing(cli, memory):
    ran = cli("doctor")
    assert (ran.code, "advice" in ran.out, "unghost keys mirror DIR" in ran.out) == (0, True, True)
    assert "same disk" in cli("keys", "mirror", "mirror").err
    assert "own disk" in finding(memory, "key mirrors").detail


@posix_only
@MIRRORS
def test_doctor_and_the_list_fail_for_a_mirror_that_is_away(cli, memory):
    cli("keys", "mirror", "mirror")
    shutil.rmtree("mirror")
    assert [cli("doctor").code, cli("keys", "list").code, cli("keys", "drop", "1").code] == [1, 1, 2]
    assert [cli("keys", "drop", which, "--gone").code for which in ("0", "7", "1")] == [2, 2, 0]
    assert [each["state"] for each in cli("keys", "list", "--json").json] == ["open", "abandoned"]
    assert cli("doctor").code == 0


@pytest.mark.parametrize(
    ("folder", "marker", "word"),
    [
        ("project", ".git", "git"),
        ("shared", ".stfolder", "Syncthing"),
        ("Dropbox (Acme)", "", "Dropbox"),
        ("OneDrive - Acme", "", "OneDrive"),
        ("Library/Mobile Documents", "", "iCloud"),
        ("volume", ".snapshots", "snapshots"),
    ],
)
def test_doctor_advises_against_a_folder_that_is_copied(tmp_path, folder, marker, word):
    (tmp_path / folder / marker).mkdir(parents=True)
    with unghost.open(tmp_path / folder / "agent/memory") as memory:
        found = finding(memory, "key location")
    assert (found.ok, found.advice, word in found.detail) == (True, True, True)
    assert not any(word in phrase for phrase in places.copiers(tmp_path))


@posix_only
def test_the_nearest_mount_decides_the_filesystem(tmp_path, monkeypatch):
    mounts = tmp_path / "mounts"
    mounts.write_text("a / btrfs rw 0 0\nb /my\\040pool zfs rw 0 0\nc /plain ext4 rw 0 0\n")
    monkeypatch.setattr(places, "MOUNTS", mounts)
    told = [" ".join(places.copiers(Path(each, "keys"))) for each in ("/srv", "/my pool", "/plain")]
    assert [("btrfs" in each, "ZFS" in each) for each in told] == [(True, False), (False, True), (False, False)]


def test_doctor_counts_held_records_and_ttl_shadows_apart(memory, clock):
    memory.write_many([("live", 1), ("forgotten", 2)])
    memory.write_many([("shadow", 3), ("kept", 4)], ttl="1d")
    for key in ("forgotten", "kept"):
        memory.hold(key=key)
    memory.forget("forgotten")
    clock.advance(2 * DAY)
    found = finding(memory, "records")
    assert found.detail.startswith("1 live, 1 forgotten and 1 expired but kept by a legal hold, 1 expired and not")
    assert (found.ok, found.advice, "TTL shadows" in found.detail) == (True, True, True)
    assert found.detail.endswith("Run: unghost sweep")
    memory.sweep()
    assert not finding(memory, "records").advice


def test_cases_shows_which_deadlines_have_passed(cli, home, clock):
    set_policy(home, 'deadline = "30d"')
    with unghost.open(home, clock=clock) as memory:
        for key, age in (("late", 31), ("recent", 29)):
            clock.now = time.time() - age * DAY
            memory.write(key, 1)
            memory.hold(key=key)
            memory.forget(key)
    assert [(bool(case["deadline"]), case["overdue"]) for case in cli("cases", "--json").json] == [
        (True, True),
        (True, False),
    ]
    assert cli("cases").out.count("OVERDUE") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_every_keys_command_has_an_example_and_needs_a_home(cli, home, command):
    assert f"  unghost keys {command}" in cli("keys", command, "--help").out.partition("Examples:")[2]
    assert f"`keys {command}" in (ROOT / "docs/how-to/keys.md").read_text(encoding="utf-8")
    ran = cli("keys", command, *["1"] * (command in ("mirror", "drop")))
    assert (ran.code, "no unghost home" in ran.err, exists(home)) == (2, True, False)
