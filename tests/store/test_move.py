"""Moving a home: everything arrives, and no second keyring stays behind."""

import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest

import unghost
from unghost.store import locations
from unghost.store.key_admin import folder_move

from support import contents, copy_of, posix_only, problems
from support.crashes import killed_at
from support.faults import failing
from support.reader import recoverable
from support.sides import needs_folder

FOLDERS = "from one folder to another; tests/cluster has the move to servers"
pytestmark = [posix_only, needs_folder("data", FOLDERS), needs_folder("keys", FOLDERS)]

BOTH = {"a": "secret", "b": "bystander"}


@pytest.fixture
def filled(home, memory):
    memory.write_many(BOTH.items())  # It stays open, so these are only in SQLite's log.
    (home / "unghost.toml").write_text('owner = "privacy"')
    return home


def move(source, target):
    return folder_move.move(locations.locate(source, None), target, time.time)


def test_everything_arrives_and_the_old_keyring_is_overwritten(cli, filled, memory, tmp_path):
    (filled / "notes.txt").write_text("not ours")
    os.link(filled / "keys/keyring", "blocks")
    assert [cli("move", "new").code for _ in range(2)] == [0, 0]
    assert set(Path("blocks").read_bytes()) == {0}
    assert set(os.listdir(filled)) - {"move.lock"} == {"moved-to.json", "notes.txt"}
    assert Path("new/unghost.toml").read_text() == 'owner = "privacy"'
    for call in (lambda: memory.read("a"), lambda: memory.write("c", 1), lambda: unghost.open(filled)):
        with pytest.raises(unghost.StorageError, match="was moved to"):
            call()
    assert "was moved to" in cli("move", "elsewhere").err
    with unghost.open("new") as moved:
        assert (contents(moved), problems(moved)) == (BOTH, [])
    assert cli("move", filled, "--home", "new").code == 2  # The notes are in the way.
    (filled / "notes.txt").unlink()
    assert cli("move", filled, "--home", "new").code == 0
    assert contents(memory) == BOTH


def test_keys_that_lie_apart_stay(cli):
    cli("write", "k", "v", "--keys", "apart")
    assert cli("move", "new", "--keys", "apart", "--json").json["keys_moved"] is False
    assert cli("read", "k", "--home", "new", "--keys", "apart").out == "v\n"
    assert "was moved" in cli("write", "k", "v", "--keys", "apart").err


def test_a_link_to_the_keys_moves_with_the_home(cli, home):
    cli("write", "k", "v", "--keys", "apart")
    (home / "keys").symlink_to("../apart")
    cli("move", "deep/new")
    assert cli("read", "k", "--home", "deep/new").out == "v\n"


def test_a_mirror_learns_the_new_place(cli, filled):
    backup = copy_of(filled / "data")
    cli("keys", "mirror", "mirror")
    cli("move", "new")
    assert cli("keys", "list", "--home", "new").code == 0
    assert cli("forget", "a", "--home", "new", "--keys", "mirror", "--json").json["status"] == "erased"
    assert recoverable(backup, Path("new/keys")) == ["bystander"]


@pytest.mark.parametrize("place", ["home", "home/inside", ".", "file", "file/in", "papers"])
def test_a_place_that_will_not_do_changes_nothing(cli, filled, memory, place):
    Path("file").write_text("mine")
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("mine")
    assert (cli("move", place).code, contents(memory)) == (2, BOTH)


@pytest.mark.parametrize("then", ["home", "other"])
def test_a_move_that_cannot_finish_can_be_undone_or_sent_elsewhere(cli, filled, then):
    with failing("sync", after=8):
        assert cli("move", "small").code == 2
    assert "being moved" in cli("list").err
    assert cli("move", then).code == 0
    assert os.listdir("small") == []
    with unghost.open(then, create=False) as memory:
        assert contents(memory) == BOTH


def test_a_new_disk_that_went_away_costs_nothing(cli, filled):
    with failing("sync", after=8):
        cli("move", "new")
    os.rename("new", "unplugged")
    assert ["mounted" in cli("move", place).err for place in ("new", "other")] == [True, True]
    os.rename("unplugged", "new")
    assert (cli("move", "new").code, cli("read", "b", "--home", "new").out) == (0, "bystander\n")


def test_after_a_crash_no_home_opens_beside_a_second_keyring(filled, memory, tmp_path):
    memory.close()
    for point in itertools.count(step=2):
        old, new = shutil.copytree(filled, tmp_path / f"old-{point}"), tmp_path / f"new-{point}"
        died = killed_at(point, lambda old=old, new=new: move(old, new))
        for one, other in ((old, new), (new, old)):
            with suppress(unghost.StorageError), unghost.open(one, create=one is old) as opened:
                assert (contents(opened), (other / "keys/keyring").exists()) == (BOTH, False)
        move(old, new)
        with unghost.open(new) as moved:
            assert (contents(moved), problems(moved), (old / "keys").exists()) == (BOTH, [], False)
        if not died:
            break
    assert point > 20
