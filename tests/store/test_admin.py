"""`unghost.admin` as a program uses it. The commands' tests cover each operation in depth."""

import shutil

import pytest

import unghost
from unghost import admin

from support import contents, problems
from support.sides import needs_folder

pytestmark = [needs_folder("data", "it names folders"), needs_folder("keys", "it names folders")]


@pytest.fixture
def saved(home, memory, tmp_path):
    memory.write("tz", "America/Denver", subjects=["alice"])
    memory.write("city", "Oslo", subjects=["bob"])
    return admin.backup(home, tmp_path / "monday.db")


def test_a_backup_says_what_it_wrote(saved, tmp_path):
    assert saved.file == tmp_path / "monday.db"
    assert saved.rows == 2
    assert saved.size == saved.file.stat().st_size


def test_a_restore_undoes_a_write_and_no_forget(home, memory, saved):
    memory.forget_subject("alice")
    memory.write("city", "Bergen")
    done = admin.restore(home, saved.file)
    assert contents(memory) == {"city": "Oslo"}
    assert done.counts == admin.Counts(restored=1, changes_undone=1, still_forgotten=1)
    assert [path.exists() for path in done.saved] == [True]


def test_a_dry_run_and_a_refusal_change_nothing(home, memory, saved):
    memory.write("city", "Bergen")
    shown = []
    planned = admin.restore(home, saved.file, dry_run=True)
    with pytest.raises(unghost.InvalidInput, match="not confirmed"):
        admin.restore(home, saved.file, confirm=lambda plan: bool(shown.append(plan)))
    assert shown == [planned]
    assert memory.read("city") == "Bergen"


def test_a_restore_that_undoes_nothing_does_not_ask(home, saved):
    assert admin.restore(home, saved.file, confirm=pytest.fail).found is admin.Found.WHOLE


def test_after_a_loss_of_the_data_the_restore_is_pending(home, memory, saved):
    shutil.rmtree(home / "data")
    assert admin.restore(home, saved.file).pending
    assert memory.forget_subject("alice").status == "unverified"
    assert [receipt.status for receipt in memory.finish_restore()] == ["erased"]


def test_a_mirror_that_is_away_keeps_a_case_open_until_it_is_dropped(home, memory, saved, tmp_path):
    added = admin.mirror(home, tmp_path / "mirror")
    assert "same disk" in added.warnings[0]
    shutil.rmtree(tmp_path / "mirror")
    assert memory.forget_subject("alice").status == "ghost"
    assert [folder.state for folder in admin.key_folders(home)] == ["open", "away"]
    dropped = admin.drop_mirror(home, added.folder.number, gone=True)
    assert dropped.folder.state == "abandoned"
    assert [receipt.status for receipt in dropped.receipts] == ["erased"]


def test_a_rotation_keeps_earlier_receipts_valid(home, memory, saved):
    before, old_key = memory.forget_subject("alice"), memory.public_key()
    assert admin.rotate(home).old_key_remains == ()
    with pytest.raises(unghost.InvalidReceipt):
        unghost.verify_receipt(memory.forget_subject("bob"), old_key)
    assert unghost.verify_receipt(before, memory.public_key()) == before


def test_a_move_leaves_no_keys_behind(home, saved, tmp_path):
    moved = admin.move(home, tmp_path / "new")
    assert moved.keys_moved
    assert not (home / "keys").exists()
    with unghost.open(moved.home, create=False) as there:
        assert contents(there) == {"tz": "America/Denver", "city": "Oslo"}
        assert problems(there) == []


@pytest.mark.parametrize("call", [admin.backup, admin.restore, admin.mirror, admin.drop_mirror, admin.move])
def test_a_wrong_home_is_an_error_and_none_is_made(call, saved, tmp_path):
    with pytest.raises(unghost.Error):
        call(tmp_path / "typo", saved.file)
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("call", [admin.backup, admin.restore, admin.mirror, admin.drop_mirror, admin.move])
def test_what_is_no_path_is_refused(call, home, saved):
    with pytest.raises(unghost.InvalidInput):
        call(home, None)
