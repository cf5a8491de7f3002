"""A home or its keys in the wrong place: a slip in a setting, a folder that gets copied, a keyring left behind."""

import os
import shutil
from pathlib import Path

import pytest

import unghost
from unghost import admin

from support import codes, contents, copy_of, everything_in, overwrite, posix_only, problems
from support.reader import recoverable
from support.sides import needs_folder

pytestmark = [posix_only, needs_folder("data", "folders' names"), needs_folder("keys", "folders' names")]

SLIPS = [
    "${PROJECT_DIR}/secret",
    "$HOME/secret",
    "app/secret-$USER",
    "$(pwd)/secret",
    "%APPDATA%/secret",
    "{{ data_dir }}/secret",
    "secret/{user_id}",
    "<your-path>/secret",
    "~nobody-at-all/secret",
    "host=db password=secret",
    "user=app password = secret",
    "Server=db;Pwd=secret",
    "app:secret@db/agents",
    "db:5432/secret",
    "jdbc:postgresql:secret",
    Path("postgresql+psycopg://app:secret@db/agents"),
    ":memory:",
    "None",
    '"./secret"',
    "./secret\r",
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("slip", SLIPS, ids=str)
def test_a_slip_in_a_setting_makes_no_folder_and_is_not_repeated(here, slip):
    for home, keys in ((slip, None), ("home", slip)):
        with pytest.raises(unghost.InvalidInput) as caught:
            unghost.open(home, keys=keys)
        assert "secret" not in everything_in(caught.value)
    assert os.listdir(here) == []


@pytest.mark.parametrize("name", ["${PROJECT_DIR}/mem", "host=db password=x"])
def test_a_home_that_has_such_a_name_still_opens_and_can_move(here, name):
    with unghost.open("plain") as memory:
        memory.write("k", "kept")
    for administer in (admin.move, admin.mirror):
        with pytest.raises(unghost.InvalidInput, match="make it first"):
            administer("plain", name)
    os.renames("plain", name)
    with unghost.open(name) as memory:
        assert memory.read("k") == "kept"
    assert admin.move(name, "better").home == str(here / "better")


@pytest.mark.parametrize("name", ["my memory", "tenant=7/mem", "ann@example.com", "2026-03-01T10:30", "$odd/mem", "5%"])
def test_an_unusual_name_is_no_slip(here, name):
    os.mkdir("$odd")
    unghost.open(name).close()
    assert (here / name / "data").is_dir()


@pytest.mark.parametrize(("folder", "told"), [("project/.git", "git clean -fdx"), ("Dropbox/x", "a Dropbox folder")])
def test_a_home_that_is_made_where_it_gets_copied_warns_once(here, caplog, folder, told):
    (marker := here / folder).mkdir(parents=True)
    for _ in range(2):
        unghost.open(marker.parent / "memory").close()
    unghost.open(marker.parent / "second", keys=here / "apart").close()
    assert len([line for line in caplog.messages if told in line]) == 1


@pytest.fixture
def copied(home, cli):
    """The home opened with a copy of its keys, and a backup of its data."""
    with unghost.open(home) as memory:
        memory.write("a", "secret", subjects=["ann"])
        memory.write("b", "bystander")
    backup = copy_of(home / "data")
    shutil.copytree(home / "keys", "elsewhere")
    with unghost.open(home, keys="elsewhere") as memory:
        yield memory, backup


@pytest.mark.parametrize("way", ["drop", "mirror", "by hand"])
def test_a_stray_keyring_keeps_the_case_open_until_it_is_dealt_with(copied, cli, home, way):
    memory, backup = copied
    receipt = memory.forget_subject("ann")
    assert receipt.status == "ghost"
    assert codes(receipt) == ["backup-retained"]
    assert str(home) not in receipt.to_json()
    assert recoverable(backup, home / "keys") == ["bystander", "secret"]
    assert memory.forget_subject("ann").status == "ghost"
    memory.sweep()
    assert problems(memory) == ["stray keyring", "cases"]
    assert cli("keys", "list", "--keys", "elsewhere").code == 1
    assert "stray" in cli("move", "away", "--keys", "elsewhere").err
    assert "stray" in cli("keys", "rotate", "--keys", "elsewhere").out
    if way == "by hand":
        shutil.rmtree(home / "keys")
        memory.sweep()
    else:
        assert cli("keys", way, home / "keys", "--keys", "elsewhere").code == 0
    assert memory.receipts()[-1].status == "erased"
    assert problems(memory) == []
    assert contents(memory) == {"b": "bystander"}
    left = recoverable(backup, home / "keys") if (home / "keys/keyring").exists() else ["bystander"]
    assert left == ["bystander"]


def test_a_stray_keyring_that_never_had_the_key_leaves_the_forget_complete(copied):
    memory, _ = copied
    memory.write("later", 1)
    assert memory.forget("later").status == "erased"
    assert problems(memory) == ["stray keyring"]


def test_a_stray_keyring_that_cannot_be_read_counts(copied, home):
    overwrite(home / "keys/keyring", 0, bytes(8192))
    assert "cannot be read" in copied[0].forget("a").signals[0].reason


@pytest.mark.parametrize("what", ["a link", "another home's"])
def test_what_is_no_second_copy_is_no_stray(copied, home, what):
    shutil.rmtree(home / "keys")
    if what == "a link":
        (home / "keys").symlink_to(Path("elsewhere").resolve())
    else:
        unghost.open("other", keys=home / "keys").close()
    assert copied[0].forget("a").status == "erased"
    assert problems(copied[0]) == []


def test_the_keyring_that_reads_newer_data_is_not_dropped_as_a_stray(copied, cli, home):
    memory, backup = copied
    memory.close()
    cli("write", "newer", "kept")
    cli("backup", "newer.db")
    shutil.rmtree(home / "data")
    shutil.copytree(backup, home / "data")
    assert "--gone" in cli("keys", "drop", home / "keys", "--keys", "elsewhere").err
    cli("restore", "newer.db", "--yes")
    assert cli("read", "newer").out == "kept\n"
